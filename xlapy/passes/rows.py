"""Proves from a graph with open sizes that each row of its results depends on that row alone.

An axis holds the rows if its size has their symbol, so no fixed size can be mistaken for it. Each
node must run that axis as one of its op's loops. The number of rows, and a row's own number, may
pass through index arithmetic, but must not reach a result or a check.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from attrs import evolve, frozen

from xlapy.errors import XlapyError
from xlapy.ir import Builder, Function, Node, Op, Value, formulas, ops
from xlapy.ir.axes import AxisLoop
from xlapy.ir.ops.sizes import SizeValue, open_sizes_in
from xlapy.ir.sizes import Size, formula_of, is_open, is_same, maximum, minimum, range_of, size_of
from xlapy.ir.symbols import Range, Symbols
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.inlining import inline_calls
from xlapy.passes.tuples import flatten_tuples

BECOMES_A_VALUE = "uses an open size as a value"
_MIXES = "mixes rows"
_FAILS = "fails its check at some number of rows"
_COUNTS = "uses the position of a row"
#: A longer vector is data, and never a shape or an index into several axes.
_MAX_FOLLOWED = 64


class NotProvenError(XlapyError):
    """Names the node at which a proof about an open size fails."""

    def __init__(self, node: Node | str, problem: str) -> None:
        if isinstance(node, Node):
            place = node.location
            which = "" if place and place.name else f" {node!r}"
            node = f"the node{which} at {place}" if place else f"the node{which}"
        super().__init__(f"{node} {problem}")
        self.problem = problem


@frozen
class _Spoiled:
    """Of elements that may differ in a batch from what a request gets alone."""

    node: Node
    problem: str
    #: Whether it has met the rows' data. Until then, the blame moves on to each node that uses it.
    is_placed: bool = True
    #: Whether it says that all rows pass a test. If a batch fails that, it runs again in parts.
    is_all: bool = False


#: An integer, which may be a formula of the sizes and the row's number. None is ordinary data.
_Element: TypeAlias = "int | _Spoiled | None"


@frozen(eq=False)
class Rows:
    """Where the rows lie in a tensor. A tensor with no such axis cannot depend on their data."""

    axis: int | None = None
    #: Position `p` belongs to row `p // run % rows`. None if all positions hold the same values.
    run: int | None = None
    #: What it holds at each position of the axis `along`, or else everywhere.
    elements: Sequence[_Element] = (None,)
    along: int | None = None


def flattened(function: Function) -> Function:
    """With no calls and tuples."""
    whole = inline_calls(function, (ops.Call, ops.NamedComposite, ops.Fusion))
    return eliminate_dead_code(flatten_tuples(whole))


def symbols_in(size: int) -> frozenset[int]:
    if type(size) is not Size:
        return frozenset()
    return size.symbols.symbols_of(size.symbols.normal(size.formula))


def prove_rows(function: Function, symbols: Symbols, symbol: int) -> dict[Value, Rows]:
    """Of a `flattened` function, for every number of rows in the symbol's range.

    Gives where the rows lie in each value, or raises `NotProvenError`.
    """
    _refuse_guards(symbols, symbol)
    prover = _Prover(symbols, symbol)
    given = [Rows(x, None if x is None else 1) for x in map(prover.axis_of, function.parameters)]
    states = prover.visit(function, given)
    for result in function.results:
        prover.require_plain(result.node, states[result])
    _refuse_guards(symbols, symbol)
    return states


def _refuse_guards(symbols: Symbols, symbol: int) -> None:
    for (formula, _), place in symbols.guards.items():
        if symbol in symbols.symbols_of(formula):
            raise NotProvenError(f"the node at {place}" if place else "it", BECOMES_A_VALUE)


class _Prover:
    def __init__(self, symbols: Symbols, symbol: int) -> None:
        self._symbols, self._symbol = symbols, symbol
        self._rows = size_of(formulas.atom(symbol), symbols)
        self._position = symbols.new("row", 0)
        symbols.atoms[self._position].bound = formula_of(self._rows - 1, symbols)
        self._own_number = size_of(formulas.atom(self._position), symbols)

    def _has_rows(self, size: int) -> bool:
        return self._symbol in symbols_in(size)

    def axis_of(self, value: Value) -> int | None:
        axes = [
            at for at, x in enumerate(getattr(value.any_type, "shape", ())) if self._has_rows(x)
        ]
        if not axes:
            return None
        per_row = self._quotient(value.shape[axes[0]], self._rows)
        if len(axes) > 1 or per_row is None or self._has_rows(per_row):
            raise NotProvenError(value.node, _MIXES)
        return axes[0]

    def _quotient(self, dividend: int, divisor: int) -> int | None:
        symbols = self._symbols
        left, right = (symbols.normal(formula_of(each, symbols)) for each in (dividend, divisor))
        whole = formulas.divide_exactly(left, right) if right else None
        return None if whole is None else size_of(whole, symbols)

    def _spoiled(self, node: Node, elements: Sequence[_Element]) -> _Spoiled | None:
        """What `node` makes of these elements, if it treats them as data."""
        for each in elements:
            if isinstance(each, _Spoiled):
                return evolve(each, is_all=False, node=each.node if each.is_placed else node)
            if each is not None and self._position in symbols_in(each):
                return _Spoiled(node, _COUNTS, is_placed=False)
            if each is not None and self._has_rows(each):
                return _Spoiled(node, BECOMES_A_VALUE, is_placed=False)
        return None

    def require_plain(self, node: Node, state: Rows) -> None:
        if spoiled := self._spoiled(node, state.elements):
            raise NotProvenError(spoiled.node, spoiled.problem)

    def visit(self, function: Function, given: Sequence[Rows]) -> dict[Value, Rows]:
        states = dict(zip(function.parameters, given))
        for node in function.nodes:
            self._symbols.move_to(node.location or node.op.name)
            results = self._step(node, [states[each] for each in node.operands])
            states.update(zip(node.results, results, strict=True))
        return states

    def _results(self, function: Function, given: Sequence[Rows]) -> list[Rows]:
        return list(map(self.visit(function, given).__getitem__, function.results))

    def _step(self, node: Node, operands: Sequence[Rows]) -> Sequence[Rows]:
        op = node.op
        if isinstance(op, ops.While):
            return self._loop(node, op, operands)
        if isinstance(op, ops.Case):
            self.require_plain(node, operands[0])
            branches = [self._results(each, operands[1:]) for each in op.regions]
            return [self._common(node, column) for column in zip(*branches)]
        if isinstance(op, ops.Check):
            tested = [x for x in operands[0].elements if not getattr(x, "is_all", False)]
            if spoiled := self._spoiled(node, tested):
                is_size = spoiled.problem == BECOMES_A_VALUE
                raise NotProvenError(
                    *((node, _FAILS) if is_size else (spoiled.node, spoiled.problem))
                )
            return ()
        if isinstance(op, ops.OptimizationBarrier):
            return operands
        if isinstance(op, ops.FreshSeed):
            raise NotProvenError(node, "draws random numbers, which requests must not share")
        if op.has_effects or isinstance(op, ops.CustomCall):
            raise NotProvenError(node, "does what the graph does not show")
        try:
            return self._pure(node, operands)
        except NotProvenError as error:
            # It does no harm if only the message of a check needs it.
            held = [each for operand in operands for each in operand.elements]
            is_all = isinstance(op, ops.Reduce) and op.combiner == ops.And()
            earlier = self._spoiled(node, [x for x in held if not getattr(x, "is_all", False)])
            spoiled = earlier if earlier and earlier.is_placed else _Spoiled(node, error.problem)
            return [Rows(elements=[evolve(spoiled, is_all=is_all and not earlier)])] * len(
                node.results
            )

    def _pure(self, node: Node, operands: Sequence[Rows]) -> Sequence[Rows]:
        op, axes = node.op, set(map(self.axis_of, node.results))
        if isinstance(op, SizeValue | ops.Constant):
            return [self._literal(node)]
        held = {at: each.axis for at, each in enumerate(operands) if each.axis is not None}
        inside = tuple(each.op for region in op.regions for each in region.walk())
        uses = list(filter(self._has_rows, open_sizes_in((op, inside))))
        with self._symbols.assuming_nothing():
            loops = op.axis_loops(*[value.type for value in node.operands])
        axis, run = axes.pop(), None
        if held or axis is not None:
            loops, operands = self._numbers_as_batching(node, loops, operands)
            loop = next((x for x in loops if x.result == axis and x.operands == held), None)
            if isinstance(op, ops.Composite) and not loops:
                return self._composite(node, operands)
            if axes or axis is None or not (loop or (isinstance(op, ops.Reshape) and held)):
                raise NotProvenError(node, _MIXES)
            size = node.results[0].shape[axis]
            uses = uses[1:] if uses and is_same(uses[0], size) else uses
            if loop and loop.reads_index:
                counts = isinstance(op, ops.Iota) and _is_wide(node.result)
                if not (counts and is_same(size, self._rows)):
                    raise NotProvenError(node, _COUNTS)
                return [Rows(axis, 1, [self._own_number])]
            run = _common_run(node, operands) if loop else self._reshaped(node, operands[0], axis)
        if uses:
            raise NotProvenError(node, BECOMES_A_VALUE)
        return [Rows(axis, run, *self._elements(node, loops, operands))] * len(node.results)

    def _literal(self, node: Node) -> Rows:
        op, type_ = node.op, node.type
        is_followed = type_.size <= _MAX_FOLLOWED and max(type_.shape, default=1) == type_.size
        is_whole = _is_wide(node.result) or (type_.element.is_bool and isinstance(op, ops.Constant))
        sizes = op.sizes if isinstance(op, SizeValue) else ()
        if not (is_followed and is_whole and type_.size):
            return Rows(elements=[self._spoiled(node, sizes)])
        numbers = sizes or list(map(int, np.ravel(op.value)))  # type: ignore[attr-defined]
        return Rows(None, None, numbers, type_.shape.index(type_.size) if numbers[1:] else None)

    def _elements(
        self, node: Node, loops: Sequence[AxisLoop], operands: Sequence[Rows]
    ) -> tuple[Sequence[_Element], int | None]:
        op, held = node.op, [each for operand in operands for each in operand.elements]
        if all(each is None for each in held):
            return [None], None
        if isinstance(op, ops.Concatenate) and all(x.along in (None, op.axis) for x in operands):
            sizes = [each.shape[op.axis] for each in node.operands]
            if not any(map(is_open, sizes)) and 0 < sum(sizes) <= _MAX_FOLLOWED:
                parts = (
                    [*x.elements] * (n if x.along is None else 1) for x, n in zip(operands, sizes)
                )
                return [each for part in parts for each in part], op.axis
        first, listed = (
            operands[0],
            {at: x.along for at, x in enumerate(operands) if x.elements[1:]},
        )
        if isinstance(op, ops.Slice) and first.along is not None:
            picks = op.start[first.along], op.limit[first.along], op.strides[first.along]
            if not any(map(is_open, picks)):
                return first.elements[slice(*picks)] or [None], first.along
        is_pick = isinstance(op, ops.Gather | ops.DynamicSlice) and first.along is not None
        if is_pick and (picked := _picked(node, operands)):
            return picked, node.type.shape.index(len(picked)) if picked[1:] else None
        along = next((x.result for x in loops if listed.items() <= x.operands.items()), None)
        if along is not None or not listed:
            if isinstance(op, ops.Reshape | ops.BroadcastInDim | ops.Transpose | ops.Slice):
                return first.elements, along if listed else None
            if isinstance(op, ops.Elementwise):
                count = max(len(each.elements) for each in operands)
                columns = zip(*[[*x.elements] * (count // len(x.elements)) for x in operands])
                return [
                    self._computed(node, operands, x) for x in columns
                ], along if listed else None
        return [self._placed(node, operands, held)], None

    def _placed(self, node: Node, operands: Sequence[Rows], held: Sequence[_Element]) -> _Element:
        spoiled = self._spoiled(node, held)
        meets_data = any(
            x is None for each in operands if each.run is not None for x in each.elements
        )
        return evolve(spoiled, is_placed=True) if spoiled and meets_data else spoiled

    def _computed(self, node: Node, operands: Sequence[Rows], given: Sequence[Any]) -> _Element:
        op = node.op
        if isinstance(op, ops.Select) and type(given[0]) is int:
            return given[1 if given[0] else 2]  # type: ignore[no-any-return]
        if isinstance(op, ops.And):
            rest = [each for each in given if not getattr(each, "is_all", False)]
            if len(rest) < len(given) and not self._spoiled(node, rest):
                return next(each for each in given if isinstance(each, _Spoiled))
        are_known = all(type(each) in (int, Size) for each in given)
        if are_known and (number := settle(op, node.result, given)) is not None:
            return number
        return self._placed(node, operands, given)

    def _common(self, node: Node, states: Sequence[Rows]) -> Rows:
        """Of values of one type, any of which may be the one that is taken."""
        spoiled = self._spoiled(node, [each for state in states for each in state.elements])
        return Rows(states[0].axis, _common_run(node, states), [spoiled])

    def _loop(self, node: Node, op: ops.While, given: Sequence[Rows]) -> Sequence[Rows]:
        stays = [old is new for old, new in zip(op.body.parameters, op.body.results)]

        def joined(before: Sequence[Rows], after: Sequence[Rows]) -> list[Rows]:
            pairs = zip(before, after, stays)
            return [old if kept else self._common(node, (old, new)) for old, new, kept in pairs]

        def progress(states: Sequence[Rows]) -> list[tuple[bool, bool]]:
            return [(each.run is None, each.elements[0] is None) for each in states]

        state = joined(given, given)
        while progress(after := joined(state, self._results(op.body, state))) != progress(state):
            state = after
        self.require_plain(node, self._results(op.condition, state)[0])
        return state

    def _composite(self, node: Node, operands: Sequence[Rows]) -> list[Rows]:
        results = self._results(flattened(decomposed(node)), operands)
        held = [each for result in results for each in result.elements]
        if spoiled := self._spoiled(node, held):
            inner = NotProvenError(spoiled.node, spoiled.problem)
            raise NotProvenError(node, f"is a composite in which {inner}")
        return results

    def _reshaped(self, node: Node, source: Rows, axis: int) -> int | None:
        """The run after a reshape that merges or splits the axis of the rows."""
        assert source.axis is not None
        old, new, divide = node.operands[0].shape, node.type.shape, self._quotient
        old_stride, stride = math.prod(old[source.axis + 1 :]), math.prod(new[axis + 1 :])
        if is_same(stride, 0) or is_same(old_stride, 0):
            return None
        old_span, span = old_stride * old[source.axis], stride * new[axis]
        is_within = divide(stride, old_stride) is not None and divide(old_span, span) is not None
        if source.run is None and is_within:
            return None
        per_row = divide(old[source.axis], self._rows)
        runs = [source.run] if source.run is not None else [divide(stride, old_stride), 1, per_row]
        for run in (each for each in runs if each is not None):
            # In the flat order, the row changes after this many elements.
            elements = run * old_stride
            spans = (divide(each, elements * self._rows) for each in (span, old_span))
            if (
                all(x is not None for x in spans)
                and (result := divide(elements, stride)) is not None
            ):
                return result
        raise NotProvenError(node, _MIXES)

    def _numbers_as_batching(
        self, node: Node, loops: Sequence[AxisLoop], operands: Sequence[Rows]
    ) -> tuple[Sequence[AxisLoop], Sequence[Rows]]:
        """In `x[arange(len(x)), i]` each row indexes itself, just as along a batching axis."""
        op = node.op
        if not isinstance(op, ops.Gather | ops.Scatter):
            return loops, operands
        at, addressing = len(operands) // 2, op.addressing
        indices, axis = operands[at], operands[0].axis
        if axis not in addressing.dropped_axes or axis not in addressing.index_map:
            return loops, operands
        entry, elements = addressing.index_map.index(axis), list(indices.elements)
        is_listed = len(elements) == len(addressing.index_map)
        if not is_listed or (elements[1:] and indices.along != addressing.vector_axis):
            return loops, operands
        own, elements[entry] = elements[entry], None
        is_own = type(own) is Size and is_same(own, self._own_number)
        if not is_own or not is_same(node.operands[0].shape[axis], self._rows):
            return loops, operands
        tables = dict.fromkeys(range(at), axis)
        paired = [
            AxisLoop({**x.operands, **tables}, axis if x.result is None else x.result)
            for x in loops
            if x.operands.get(at) == indices.axis and 0 not in x.operands
        ]
        return paired, [*operands[:at], evolve(indices, elements=elements), *operands[at + 1 :]]


def decomposed(node: Node) -> Function:
    """Not through the op's own cache, whose keys cannot be open sizes."""
    return Builder.trace(node.operand_types, node.op.decompose)  # type: ignore[attr-defined]


def _common_run(node: Node, states: Sequence[Rows]) -> int | None:
    runs = [each.run for each in states if each.axis is not None and each.run is not None]
    if not all(is_same(each, runs[0]) for each in runs):
        raise NotProvenError(node, _MIXES)
    return runs[0] if runs else None


def _picked(node: Node, operands: Sequence[Rows]) -> list[_Element] | None:
    """The elements that constant indices take from a vector, such as a size from a shape."""
    table, types = operands[0].elements, [each.type for each in (*node.operands, node.result)]
    if any(map(is_open, open_sizes_in(tuple(types)))):
        return None
    indices = [each.elements for each in operands[1:]]
    are_vectors = all(0 < each.size == max(each.shape, default=1) for each in types)
    if not are_vectors or not all(type(x) is int for each in indices for x in each):
        return None
    given = [np.resize(np.array(x), y.shape) for x, y in zip([range(len(table)), *indices], types)]
    return [table[at] for at in np.ravel(node.op.compute(given)[0])]


def _is_wide(value: Value) -> bool:
    """Whether it can hold any size."""
    return value.element.is_integer and value.element.bits >= 32


_ARITHMETIC: dict[type[Op], Callable[..., int]] = {
    ops.Add: lambda a, b: a + b,
    ops.Subtract: lambda a, b: a - b,
    ops.Multiply: lambda a, b: a * b,
    ops.Negate: lambda a: -a,
    ops.Minimum: minimum,
    ops.Maximum: maximum,
    ops.Clamp: lambda low, a, high: minimum(maximum(a, low), high),
    ops.Convert: lambda a: a,
}
_LOGIC: dict[type[Op], Callable[..., int]] = {ops.And: min, ops.Or: max, ops.Not: lambda a: 1 - a}
#: The signs of `left - right` for which each comparison holds.
_SIGNS = {"EQ": {0}, "NE": {-1, 1}, "LT": {-1}, "LE": {-1, 0}, "GT": {1}, "GE": {0, 1}}


def settle(
    op: Op, result: Value, given: Sequence[int], range_of: Callable[[int], Range] = range_of
) -> int | None:
    """An elementwise op on sizes, or None unless their ranges settle it."""
    if isinstance(op, ops.Compare):
        low, high = range_of(given[0] - given[1])
        signs = {x for x, may in ((-1, low < 0), (0, low <= 0 <= high), (1, high > 0)) if may}
        holding = signs & _SIGNS[op.direction]
        return 1 if holding == signs else None if holding else 0
    if result.element.is_bool:
        return _LOGIC[type(op)](*given) if type(op) in _LOGIC else None
    if type(op) not in _ARITHMETIC or not _is_wide(result):
        return None
    number, (least, most) = _ARITHMETIC[type(op)](*given), result.element.integer_range
    low, high = range_of(number)
    return number if least <= low and high <= most else None
