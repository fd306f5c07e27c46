"""Makes one `Attention` of a product, a softmax and a second product, in any layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce

from attrs import define, evolve, field

from xlapy.ir import BF16, F16, F32, F64, ElementType, Function, Node, Value, ops
from xlapy.passes.layers.chains import Kind, Step, chains_to, scaling
from xlapy.passes.layers.factors import (
    Axis,
    Indexed,
    extent,
    finest,
    moved_axes,
    new_axis,
    reshaped,
)
from xlapy.passes.layers.positions import Limits, Positions, Sum, Tables, leave_a_key, per_batch
from xlapy.passes.matching import number_of
from xlapy.passes.rebuild import Rebuilder

#: A score this low has no weight beside any that is within reason.
_NEGLIGIBLE = -1e30
_LEAST_F16 = -65504.0


class _MismatchError(Exception):
    """The steps are no attention."""


def _expect(holds: object) -> None:
    if not holds:
        raise _MismatchError


def find_attention(function: Function, wanted: Callable[[Node], bool]) -> Function:
    products = [node for node in function.nodes if isinstance(node.op, ops.DotGeneral)]
    if len(products) < 2:
        return function
    build, users, tables = Rebuilder(function), function.users(), Tables()
    returned = set(function.results)

    #: For each value that is a view of a new node's result: that result, and the view's axes.
    views: dict[Value, tuple[Indexed, Sequence[Axis]]] = {}

    def recognize(root: Node) -> tuple[Indexed, Sequence[Axis]] | None:
        for side, weights in enumerate(root.operands if root.type.size else ()):
            for steps in chains_to(weights) if weights.type.size else ():
                mark = len(build.nodes)
                try:
                    _expect(_is_self_contained(root, steps, users, returned))
                    return _Match(build, tables, root, side, steps).emit(wanted)
                except _MismatchError:
                    del build.nodes[mark:]
        return None

    for node in function.nodes:
        build.location = node.location
        found = recognize(node) if isinstance(node.op, ops.DotGeneral) else None
        if isinstance(node.op, ops.Transpose | ops.Reshape) and node.operands[0] in views:
            whole, axes = views[node.operands[0]]
            after = moved_axes(axes, node.operands[0], node.result)
            found = None if after is None else (whole, after)
        if found:
            whole, axes = views[node.result] = found
            build.bind(node.results, [whole.arranged(build, whole.value, axes)])
        else:
            build.keep(node)
    return build.done()


def _is_self_contained(
    root: Node, steps: Sequence[Step], users: Mapping[Value, list[Node]], returned: set[Value]
) -> bool:
    """Whether nothing else, such as a gradient, reads the scores. They would be computed twice."""
    pending, seen = [steps[0].source], set[Node]()
    while pending:
        value = pending.pop()
        if value in returned or len(seen) > 4 * len(steps) + 16:
            return False
        for user in users[value]:
            if user is not root and user not in seen:
                seen.add(user)
                pending += user.results
    # Only a step's own formula may read what leads to it: not a bias, nor the values.
    others = [x for x in root.operands if x is not steps[-1].result]
    others += [s.result.operands[1 - s.place] for s in steps if s.kind is Kind.BIAS]
    others += [s.result.operands[0] for s in steps if s.kind is Kind.MASK and s.place]
    inside = {steps[0].source.node, *seen}
    return (
        root.operands[0] is not root.operands[1]
        and not any(node.op.has_effects for node in seen)
        and inside.isdisjoint(each.node for each in others)
    )


@define
class _Mask:
    """Keeps scores where all the conditions are `holds`. An `additive` one adds its fill."""

    conditions: list[Indexed]
    fill: float
    holds: bool = True
    additive: ElementType | None = None
    #: Rules on positions that it has beside its conditions.
    rules: list[Sum] = field(factory=list)


class _Match:
    def __init__(
        self, build: Rebuilder, tables: Tables, root: Node, side: int, steps: Sequence[Step]
    ) -> None:
        self.build, self.root, self.steps = build, root, steps
        self.element = self._element()
        self.op = ops.Attention(1)
        self.softmax = next(at for at, step in enumerate(steps) if step.kind is Kind.SOFTMAX)
        guards = (step.kind is not Kind.MOVE for step in steps[self.softmax + 1 :])
        self.limits = Limits(may_have_length=any(guards))
        query, key, self.value = self._follow_axes(side)
        self.positions = Positions(self.batch, self.queries, self.keys, tables)
        self.query, self.key = self._unscaled(query), self._unscaled(key)

    def _follow_axes(self, side: int) -> tuple[Indexed, Indexed, Indexed]:
        """Gives each factor its role, and the query, the key and the value."""
        root, steps, at = self.root, self.steps, self.softmax
        first, second = steps[0].source.node, root.op
        assert isinstance(first.op, ops.DotGeneral) and isinstance(second, ops.DotGeneral)
        _expect(all(each.type.size for each in first.operands))

        lhs = Indexed(first.operands[0], [new_axis(size) for size in first.operands[0].shape])
        rhs = _partner(first.op, lhs, 0, first.operands[1])
        axes: Sequence[Axis] = _product_axes(first.op, lhs, rhs)
        #: The axes of each step's source.
        self.axes: list[Sequence[Axis]] = []
        for step in steps:
            self.axes.append(axes)
            if (after := moved_axes(axes, step.source, step.result)) is None:
                raise _MismatchError
            axes = after
        weights = Indexed(steps[-1].result, axes)
        value = _partner(second, weights, side, root.operands[1 - side])
        self.result = _product_axes(second, *((value, weights) if side else (weights, value)))

        self.keys, scores = self.axes[at][steps[at].place], self.axes[at]
        summed = second.rhs_contracting if side else second.lhs_contracting
        _expect(set(finest(*[axes[axis] for axis in summed])) == set(finest(self.keys)))
        query, key = (rhs, lhs) if set(finest(self.keys)) & set(lhs.factors) else (lhs, rhs)
        self.depth = finest(*[lhs.axes[axis] for axis in first.op.lhs_contracting])
        shared = [lhs.axes[axis] for axis in first.op.lhs_batch]
        in_key = set(finest(*shared, self.depth, self.keys))
        _expect(set(key.factors) == in_key and set(finest(self.keys)).isdisjoint(finest(*shared)))
        self.width = [each for each in value.factors if each not in weights.factors]
        _expect(set(value.factors) == set(finest(*shared, self.keys, self.width)))

        # Any way to name the axes gives the same result. This one suits causal masks and vendors.
        if len(shared) == 1:
            shared = [[each] for each in finest(*shared)]
        self.batch, self.key_heads = finest(*shared[:-1]), finest(*shared[-1:])
        rows = [each for each in finest(*scores) if each not in in_key]
        last = [axis for number, axis in enumerate(scores) if number != steps[at].place][-1:]
        self.queries = [each for each in rows if each in finest(*last)]
        self.group = [each for each in rows if each not in self.queries]
        return query, key, value

    def _element(self) -> ElementType:
        """The operands' type. No step may have had more precision, nor been rounded on purpose."""
        (value,) = (each for each in self.root.operands if each is not self.steps[-1].result)
        ends = {each.element for each in (*self.steps[0].source.operands, value, self.root.result)}
        between = {each.element for step in self.steps for each in (step.source, step.result)}
        if ends | between == {F64}:
            return F64
        _expect(ends <= {F16, BF16, F32} and between <= ends | {F32})
        return next(iter(ends)) if len(ends) == 1 else F32

    def _unscaled(self, factor: Indexed) -> Indexed:
        factor = factor.source()
        while step := scaling(factor.value):
            self.op = evolve(self.op, scale=self.op.scale * step.number)
            factor = Indexed(step.source, factor.axes).source()
        return factor

    def _read_scores(self) -> list[_Mask | Indexed]:
        """Takes in the scales and the cap, and gives the masks and biases in order."""
        terms: list[_Mask | Indexed] = []
        cap: float | None = None
        scale = self.op.scale
        for step, axes in zip(self.steps[: self.softmax], self.axes):
            if step.kind is Kind.SCALE:
                _expect(not terms)
                scale, cap = scale * step.number, cap and cap * step.number
            elif step.kind is Kind.TANH:
                _expect(not terms and cap is None)
                cap = 1
            elif step.kind is Kind.BIAS:
                terms.append(self._bias(Indexed(step.result, axes).operand(1 - step.place)))
            elif step.kind is Kind.MASK:
                terms.append(self._mask(Indexed(step.result, axes), step.place, step.number))
        terms += [self._mask(each, 1, -math.inf) for each in self._softmax_masks()[:1]]
        _expect(1e-30 < abs(scale) < 1e30 and (cap is None or 1e-30 < cap < 1e30))
        self.op = evolve(self.op, scale=scale, soft_cap=cap or 0)
        return terms

    def _softmax_masks(self) -> list[Indexed]:
        axes, masks = self.axes[self.softmax], self.steps[self.softmax].masks
        return [Indexed(each, reshaped(axes, each.shape) or []) for each in masks]

    def _mask(self, masked: Indexed, place: int, fill: float) -> _Mask:
        """`masked` is a select that keeps its operand at `place`, or else an `ops.Mask`."""
        if isinstance(op := masked.value.op, ops.Mask):
            _expect(finest(masked.axes[op.axis]) == finest(self.keys))
            length = ((1, Indexed(masked.value.operands[1], []).source()),)
            return _Mask([], fill, rules=[Sum(0, -1, -1, length)])
        condition = masked.operand(0).source()
        if isinstance(condition.value.op, ops.Not):
            condition, place = condition.operand(0).source(), 3 - place
        if place == 2:
            return _Mask([condition], fill, holds=False)
        return _Mask(list(self.positions.conditions(condition)), fill)

    def _bias(self, bias: Indexed) -> _Mask | Indexed:
        bias = bias.source()
        numbers = [number_of(each) for each in bias.value.operands]
        if isinstance(bias.value.op, ops.Select) and None not in numbers[1:] and 0 in numbers[1:]:
            place = numbers.index(0, 1)
            return evolve(self._mask(bias, place, numbers[3 - place]), additive=bias.value.element)
        return bias

    def _take_limits(self, terms: list[_Mask | Indexed]) -> list[_Mask | Indexed]:
        """Moves what it can of the masks into `limits`, and gives the rest."""
        rest: list[_Mask | Indexed] = []
        # The length goes first: a lone query's causal mask could take its place.
        ends = [x for x in terms[-1:] if isinstance(x, _Mask) and x.fill == -math.inf]
        rules = self._all_rules(ends[0]) if ends and self.limits.may_have_length else None
        is_length = rules and [(x.query, x.key) for x in rules] == [(0, -1)]
        if rules and is_length and self._limit(rules, -math.inf, False):
            terms = terms[:-1]
        is_lone = len(terms) == 1
        for number, term in enumerate(terms):
            later = (x for x in terms[number + 1 :] if isinstance(x, _Mask) and not x.additive)
            if any(each.fill != -math.inf for each in later):
                rest.append(term)  # That mask would bring hidden keys back.
            elif isinstance(term, Indexed):
                found = self.positions.additive_rules(term)
                if not (found and self._limit(*found, is_lone)):
                    rest.append(term)
            elif not self._limit(self._all_rules(term), term.fill, is_lone):
                left = [
                    each
                    for each in term.conditions
                    if not self._limit(self.positions.rules(each, term.holds), term.fill, False)
                ]
                rest += [evolve(term, conditions=left)] if left or term.rules else []
        _expect(not any(isinstance(term, _Mask) and term.rules for term in rest))
        return rest

    def _all_rules(self, mask: _Mask) -> list[Sum] | None:
        rules = list(mask.rules)
        for condition in mask.conditions:
            if (found := self.positions.rules(condition, mask.holds)) is None:
                return None
            rules += found
        return rules

    def _limit(self, rules: Sequence[Sum] | None, fill: float, is_lone: bool) -> bool:
        """A finite fill hides a key only beside a key that nothing hides."""
        queries, limits = extent(self.queries), evolve(self.limits)
        if rules is None or not all(limits.add(rule, queries) for rule in rules):
            return False
        is_low = fill <= _NEGLIGIBLE or (self.element == F16 and fill <= _LEAST_F16)
        hides = fill == -math.inf or not rules
        # A length that is not 0 leaves the first key.
        keys = 1 if self.limits.length else extent(self.keys)
        if hides or (is_lone and is_low and leave_a_key(rules, queries, keys)):
            self.limits = limits
            return True
        return False

    def _only_hides_unseen_keys(self, masked: Indexed, place: int) -> bool:
        rules, probe = self._all_rules(self._mask(masked, place, 0)), Limits(may_have_length=True)
        fits = rules and len(rules) == 1 and probe.add(rules[0], extent(self.queries))
        length = self.limits.length
        return bool(fits and length and probe.length and length.same_as(probe.length))

    def _read_weights(self) -> None:
        later = list(zip(self.steps, self.axes))[self.softmax + 1 :]
        for step, axes in later:
            if step.kind is Kind.ZERO_NANS:
                self.op = evolve(self.op, zero_masked_rows=True, zero_nan_rows=True)
            elif step.kind is Kind.ZERO_MASKED_ROWS:
                self.op = evolve(self.op, zero_masked_rows=True)
            elif step.kind is Kind.MASK:
                _expect(self._only_hides_unseen_keys(Indexed(step.result, axes), step.place))
        # A softmax that masks only its reductions leaves weights in the padding.
        for mask in self._softmax_masks():
            _expect(self._only_hides_unseen_keys(mask, 1))
            _expect(any(step.kind is Kind.MASK for step, _ in later))

    def _unmasked(self, factor: Indexed) -> Indexed:
        """Keys and values past the length need no fill, so they can be read in place."""
        factor = factor.source()
        op, operands = factor.value.op, factor.value.operands
        if isinstance(op, ops.Mask):
            hides = finest(factor.axes[op.axis]) == finest(self.keys)
            if hides and self._only_hides_unseen_keys(factor, 0):
                return self._unmasked(Indexed(operands[0], factor.axes))
        elif isinstance(op, ops.Select) and self._only_hides_unseen_keys(factor, 1):
            return self._unmasked(factor.operand(1))
        return factor

    def emit(self, wanted: Callable[[Node], bool]) -> tuple[Indexed, Sequence[Axis]]:
        """Gives the new result, and the axes that the second product had."""
        terms = self._take_limits(self._read_scores())
        self._read_weights()
        key, value = self._unmasked(self.key), self._unmasked(self.value)
        # Two quantized factors are better off in an integer product.
        _expect(not all(isinstance(x.value.op, ops.UniformDequantize) for x in (self.query, key)))
        repeated = [x for x in finest(self.key_heads) if x not in (*key.factors, *value.factors)]
        self.key_heads = [each for each in finest(self.key_heads) if each not in repeated]
        heads = finest(self.key_heads, repeated, self.group)
        self.scores = (self.batch, heads, self.queries, self.keys)

        def operand(given: Indexed, *axes: Axis) -> Value:
            return self.build.convert(self._arranged(given, (self.batch, *axes)), self.element)

        operands: dict[str, Value | None] = {
            "query": operand(self.query, heads, self.queries, self.depth),
            "key": operand(key, self.key_heads, self.keys, self.depth),
            "value": operand(value, self.key_heads, self.keys, self.width),
            **self._tables(terms),
            **self._positions(),
        }
        # A backend with live extents need not compute what lies past the length.
        live = [x.result for x in self.steps[self.softmax :] if isinstance(x.result.op, ops.Mask)]
        for name, axis in (("key", 2), ("value", 2), ("mask", 3), ("bias", 3)):
            if live and (each := operands[name]) and each.shape[axis] > 1:
                (length,) = self.build.current(live[0].operands[1:2])
                operands[name] = self.build.apply(ops.Live(axis), each, length)
        whole = self.op.on(self.build, **operands)
        _expect(wanted(whole.node))
        result = self.build.convert(whole, self.root.type.element)
        return Indexed(result, (self.batch, heads, self.queries, self.width)), self.result

    def _arranged(self, given: Indexed, axes: Sequence[Axis]) -> Value:
        return given.arranged(self.build, self.build.current([given.value])[0], axes)

    def _table(self, given: Indexed) -> Value:
        varies = set(given.factors)
        return self._arranged(given, [x if varies & set(finest(x)) else [] for x in self.scores])

    def _alike(self, tables: Iterable[Value]) -> list[Value]:
        tables = list(tables)
        shape = [max(sizes) for sizes in zip(*[each.shape for each in tables])]
        return [self.build.broadcast_to(each, shape) for each in tables]

    def _tables(self, terms: Sequence[_Mask | Indexed]) -> dict[str, Value | None]:
        build = self.build
        mask = bias = None
        for term in terms:
            if isinstance(term, Indexed):
                added = self._table(term)
            else:
                keeps = reduce(build.and_, self._alike(map(self._table, term.conditions)))
                keeps = keeps if term.holds else build.not_(keeps)
                if not term.additive:
                    _expect(mask is None or term.fill == self.op.mask_fill)
                    self.op = evolve(self.op, mask_fill=term.fill)
                    mask = keeps if mask is None else build.and_(*self._alike([mask, keeps]))
                    # The op adds its bias after its mask.
                    if bias is not None:
                        keeps, bias = self._alike([keeps, bias])
                        bias = build.select(keeps, bias, 0)
                    continue
                zeros = build.full(keeps.type.with_element(term.additive), 0)
                added = build.select(keeps, zeros, term.fill)
            if bias is not None and bias.element != added.element:
                bias, added = build.convert(bias, F32), build.convert(added, F32)
            bias = added if bias is None else build.add(*self._alike([bias, added]))
        return {"mask": mask, "bias": bias}

    def _positions(self) -> dict[str, Value | None]:
        front, back, length = self.limits.front, self.limits.back, self.limits.length

        def rows(total: Sum) -> Value:
            values = [term.value for _, term in total.terms]
            current = dict(zip(values, self.build.current(values)))
            return per_batch(self.build, total, self.batch, current)

        if offset := back or front:
            window = offset.constant - front.constant if front else None
            self.op = evolve(self.op, causal=bool(back), offset=offset.constant, left_window=window)
        offsets = rows(Sum(terms=offset.terms)) if offset and offset.terms else None
        return {"lengths": rows(length) if length else None, "offsets": offsets}


def _partner(op: ops.DotGeneral, known: Indexed, side: int, other: Value) -> Indexed:
    """The other operand of a dot, given the one on `side`."""
    lhs, rhs = op.lhs_batch + op.lhs_contracting, op.rhs_batch + op.rhs_contracting
    pairs = dict(zip(lhs, rhs) if side else zip(rhs, lhs))
    axes = [
        known.axes[pairs[at]] if at in pairs else new_axis(n) for at, n in enumerate(other.shape)
    ]
    return Indexed(other, axes)


def _product_axes(op: ops.DotGeneral, lhs: Indexed, rhs: Indexed) -> list[Axis]:
    left = (*op.lhs_batch, *op.lhs_free(len(lhs.axes)))
    return [*[lhs.axes[at] for at in left], *[rhs.axes[at] for at in op.rhs_free(len(rhs.axes))]]
