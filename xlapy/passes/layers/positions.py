"""Reads a mask of attention as limits on the keys' positions, which a kernel can skip by."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from attrs import define, field, frozen

from xlapy.ir import I32, I64, Array, Builder, Node, Value, ops
from xlapy.ir.numerics import widen
from xlapy.ir.ops.attention import MAX_POSITION
from xlapy.passes.layers.factors import Axis, Indexed, extent, finest
from xlapy.passes.matching import is_plain, number_of

#: A larger table is not worked out at compile time.
_MAX_KNOWN_ELEMENTS = 1 << 24
_MAX_KNOWN_NODES = 32
_MAX_TERM_DEPTH = 8


@frozen
class Sum:
    """`query * i + key * j + constant`, plus or minus some numbers known only at run time."""

    query: int = 0
    key: int = 0
    constant: int = 0
    terms: tuple[tuple[int, Indexed], ...] = ()

    def plus(self, other: Sum, sign: int = 1) -> Sum:
        return Sum(
            self.query + sign * other.query,
            self.key + sign * other.key,
            self.constant + sign * other.constant,
            (*self.terms, *[(sign * each, term) for each, term in other.terms]),
        )

    def same_as(self, other: Sum) -> bool:
        terms = [[(sign, x.value, x.factors) for sign, x in each.terms] for each in (self, other)]
        return self.plus(other, -1).constant == 0 and terms[0] == terms[1]


@define
class Limits:
    """Key `j` is seen by query `i` if `i + front <= j <= i + back` and `j < length`."""

    front: Sum | None = None
    back: Sum | None = None
    length: Sum | None = None
    #: Whether a row with no keys gives zeros, as it does under a `length`.
    may_have_length: bool = False

    def add(self, rule: Sum, queries: int) -> bool:
        """Take in the rule that a sum is at least 0, if there is a place for it."""
        rest = Sum(constant=rule.constant, terms=rule.terms)
        if abs(rest.constant) > MAX_POSITION // 2:
            return False
        if (rule.query, rule.key) == (0, -1) and self.length is None and self.may_have_length:
            self.length = rest.plus(Sum(constant=1))
        elif rule.key == -1 and (rule.query == 1 or queries == 1):
            if self.back and (self.back.terms or rest.terms):
                return False
            self.back = min(rest, self.back or rest, key=lambda each: each.constant)
        elif rule.key == 1 and (rule.query == -1 or queries == 1) and self.front is None:
            self.front = Sum().plus(rest, -1)
        else:
            return False
        if self.front is None or self.back is None:
            return True
        alike = Sum(terms=self.front.terms).same_as(Sum(terms=self.back.terms))
        return alike and self.front.constant <= self.back.constant


def leave_a_key(rules: Sequence[Sum], queries: int, keys: int) -> bool:
    """Whether every query is sure to see a key under these rules."""
    rows, first, last = np.arange(queries), np.zeros(1), np.full(1, keys - 1)
    for rule in rules:
        bound = rule.query * rows + rule.constant
        if rule.terms:
            return False
        if rule.key == 1:
            first = np.maximum(first, -bound)
        else:
            last = np.minimum(last, bound)
    return bool((first <= last).all())


@define
class Tables:
    """Works out the tables that depend on no input, each once."""

    _arrays: dict[Value, Array | None] = field(factory=dict)

    def known(self, value: Value) -> Array | None:
        if value not in self._arrays:
            self._arrays[value] = _work_out(value)
        return self._arrays[value]


def _work_out(root: Value) -> Array | None:
    order: dict[Node, None] = {}

    def visit(node: Node, depth: int) -> bool:
        if node in order:
            return True
        if isinstance(node.op, ops.Placeholder) or node.op.has_effects or not is_plain(node.op):
            return False
        small = all(each.type.size <= _MAX_KNOWN_ELEMENTS for each in node.results)
        cheap = isinstance(node.op, ops.Elementwise) or not node.op.regions
        if not (small and cheap) or max(depth, len(order)) > _MAX_KNOWN_NODES:
            return False
        found = all(visit(operand.node, depth + 1) for operand in node.operands)
        order[node] = None
        return found

    if not visit(root.node, 0):
        return None
    arrays: dict[Value, Array] = {}
    with np.errstate(all="ignore"):
        for node in order:
            arrays.update(zip(node.results, node.op.compute([arrays[x] for x in node.operands])))
    return np.asarray(arrays[root])


@frozen
class Positions:
    """Knows which factors count the rows of a batch, the queries and the keys."""

    batch: Axis
    queries: Axis
    keys: Axis
    tables: Tables

    def conditions(self, mask: Indexed, depth: int = 0) -> Iterator[Indexed]:
        """Those that must all hold for the mask to."""
        mask = mask.source()
        op, numbers = mask.value.op, [number_of(each) for each in mask.value.operands]
        if isinstance(op, ops.And) and depth < _MAX_TERM_DEPTH:
            yield from self.conditions(mask.operand(0), depth + 1)
            yield from self.conditions(mask.operand(1), depth + 1)
        elif isinstance(op, ops.Select) and numbers[1:] == [True, False]:
            yield from self.conditions(mask.operand(0), depth + 1)
        else:
            yield mask

    def rules(self, condition: Indexed, holds: bool = True) -> list[Sum] | None:
        """Sums that are all at least 0 just where the condition is `holds`."""
        op = condition.value.op
        if isinstance(op, ops.Compare) and op.direction in ("LT", "LE", "GT", "GE"):
            lhs, rhs = (self._sum(condition.operand(side), 0) for side in (0, 1))
            if lhs and rhs:
                greater, lesser = (lhs, rhs) if (op.direction[0] == "G") == holds else (rhs, lhs)
                is_strict = (op.direction[1] == "T") == holds
                return [greater.plus(lesser, -1).plus(Sum(constant=-is_strict))]
        table = self.table(condition)
        return None if table is None else _band(table if holds else ~table)

    def table(self, table: Indexed) -> Array | None:
        """By query and key, if it depends on nothing else and is known."""
        own, wanted = table.factors, finest(self.queries, self.keys)
        if (array := self.tables.known(table.value)) is None:
            return None
        others = [at for at, each in enumerate(own) if each not in wanted]
        order = [*others, *[own.index(each) for each in wanted if each in own]]
        array = array.reshape([each.size for each in own]).transpose(order)
        copies = array.reshape([-1, *[each.size if each in own else 1 for each in wanted]])
        if (copies[1:] != (array := copies[0])).any():
            return None
        if extent(wanted) > _MAX_KNOWN_ELEMENTS:
            return None
        array = np.broadcast_to(array, [each.size for each in wanted])
        return array.reshape(extent(self.queries), extent(self.keys))

    def additive_rules(self, bias: Indexed) -> tuple[list[Sum], float] | None:
        """For a known table of zeros and one other number: where the zeros are, and that number."""
        if (table := self.table(bias)) is None:
            return None
        wide = widen(table)
        is_zero, fill = wide == 0, float(wide.min())
        rules = _band(is_zero) if (is_zero | (wide == fill)).all() else None
        return None if rules is None else (rules, fill)

    def _sum(self, term: Indexed, depth: int) -> Sum | None:
        term = term.source()
        op, factors = term.value.op, term.factors
        if term.value.element not in (I32, I64) or depth > _MAX_TERM_DEPTH:
            return None
        if (number := number_of(term.value)) is not None:
            return Sum(constant=number)
        if isinstance(op, ops.Iota):
            return self._counting(term.axes[op.axis], 0)
        if isinstance(op, ops.Constant):
            start = int(op.value.flat[0])
            if np.array_equal(op.value.ravel() - start, np.arange(op.value.size)):
                return self._counting(factors, start)
        if set(factors) <= set(finest(self.batch)):
            return Sum(terms=((1, term),))
        if isinstance(op, ops.Convert) and op.element == I64:
            return self._sum(term.operand(0), depth + 1)
        if isinstance(op, ops.Add | ops.Subtract):
            lhs, rhs = (self._sum(term.operand(side), depth + 1) for side in (0, 1))
            return lhs and rhs and lhs.plus(rhs, 1 if isinstance(op, ops.Add) else -1)
        return None

    def _counting(self, axis: Axis, start: int) -> Sum | None:
        if not axis:
            return Sum(constant=start)
        if finest(axis) == finest(self.keys):
            return Sum(key=1, constant=start)
        return Sum(query=1, constant=start) if finest(axis) == finest(self.queries) else None


def _band(table: Array) -> list[Sum] | None:
    """The rules for a table that holds just between two diagonals."""
    queries, keys = table.shape
    rows = np.flatnonzero(table.any(1))
    if not rows.size:
        return None
    front = int((table.argmax(1)[rows] - rows).min())
    back = int((keys - 1 - table[:, ::-1].argmax(1)[rows] - rows).max())
    every_row = np.arange(queries)
    inside = np.minimum(every_row + back + 1, keys) - np.maximum(every_row + front, 0)
    if inside.clip(0).sum() != np.count_nonzero(table):
        return None
    limits = ((Sum(1, -1, back), back < keys - 1), (Sum(-1, 1, -front), front > 1 - queries))
    return [rule for rule, hides_some in limits if hides_some]


def per_batch(build: Builder, total: Sum, batch: Axis, current: dict[Value, Value]) -> Value:
    """A sum with no positions in it, as i32 for each row of the batch."""
    elements = {term.value.element for _, term in total.terms}
    element, value = I64 if I64 in elements else I32, None
    for sign, term in total.terms:
        rows = build.convert(term.arranged(build, current[term.value], [batch]), element)
        rows = rows if sign > 0 else build.negate(rows)
        value = rows if value is None else build.add(value, rows)
    if value is None:
        return build.constant(np.full(extent(batch), total.constant), I32)
    value = build.add(value, total.constant) if total.constant else value
    if element == I64:
        value = build.minimum(build.maximum(value, -MAX_POSITION), MAX_POSITION)
    return build.convert(value, I32)
