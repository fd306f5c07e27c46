"""Emits work on tiles into a nest of loops, computing each distinct thing once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import TypeAlias

import numpy as np
from attrs import astuple, define, field, frozen

from xlapy.instructions.asynchronous import Start, Step
from xlapy.instructions.program import Buffer, Role
from xlapy.ir import BOOL, I32, I64, Array, ElementType, Op, TensorType, element_type, ops
from xlapy.kernels.index import Atom, Axis, Guard, Index, Modulo, Quotient
from xlapy.kernels.kernel import Expr, Lookup
from xlapy.kernels.scalar import result_element
from xlapy.kernels.tile_work import Count, Fold, Map, Region, Remote, Splat, Work
from xlapy.kernels.tiled.access import Dim, dense_offset, separate, shape_of, strides_of

#: Stands for the target while looking up whether the same work was done before.
_ANYWHERE = Buffer("anywhere", TensorType((), BOOL), Role.LOCAL)


@frozen
class Tile:
    """A value at each position of the dimensions in `offset`, which says where it lies."""

    buffer: Buffer
    element: ElementType
    offset: Index

    def over(self, dims: Sequence[Dim]) -> Region:
        return Region(self.buffer, self.element, strides_of(self.offset, dims))


Value: TypeAlias = Tile | Splat


def splat(value: Array) -> Splat:
    return Splat(element_type(value.dtype), int(value.view(f"u{value.itemsize}")))


def _integer(value: int, element: ElementType) -> Splat:
    return splat(np.asarray(value, element.dtype))


def index_element(indices: Sequence[Index]) -> ElementType:
    reach = (max(-part.low, part.high) for index in indices for part in index.sums())
    return I32 if max(reach, default=0) < 2**30 else I64


@define(eq=False)
class Level:
    """The body of the loop over `axis`, or of the whole kernel."""

    parent: Level | None = None
    axis: Axis | None = None
    names: Iterator[int] = field(factory=count)
    steps: list[Step] = field(factory=list)
    values: dict[Expr, Value] = field(factory=dict)
    _done: dict[Work, Buffer] = field(factory=dict)

    def home_of(self, expr: Expr) -> Level:
        """The outermost level at which `expr` can be computed."""
        level = self
        while level.parent is not None and level.axis not in expr.axes:
            level = level.parent
        return level

    def start(self, work: Work) -> None:
        target = getattr(work, "target", None)
        regions = [each for each in _regions(work) if each is not target or isinstance(work, Fold)]
        writes = (target.buffer,) if isinstance(target, Region) else ()
        reads = tuple(dict.fromkeys(each.buffer for each in regions))
        self.steps.append(Start(work.engine, work, reads, writes))

    def allocate(self, element: ElementType, dims: Sequence[Dim]) -> Buffer:
        type_ = TensorType([math.prod(dim.extent for dim in dims)], element)
        return Buffer(f"t{next(self.names)}", type_, Role.LOCAL)

    def once(
        self, element: ElementType, dims: Sequence[Dim], fill: Callable[[Buffer], Work]
    ) -> Buffer:
        """A buffer the size of `dims` that `fill` has filled, now or earlier at this level."""
        key = fill(_ANYWHERE)
        if key not in self._done:
            self._done[key] = self.allocate(element, dims)
            self.start(fill(self._done[key]))
        return self._done[key]

    def _dense(
        self, element: ElementType, dims: Sequence[Dim], fill: Callable[[Region], Work]
    ) -> Tile:
        offset = dense_offset(dims)
        strides = strides_of(offset, dims)
        buffer = self.once(element, dims, lambda target: fill(Region(target, element, strides)))
        return Tile(buffer, element, offset)

    def apply(self, op: Op, *operands: Value) -> Tile:
        dims = _dims_of([each.offset for each in operands if isinstance(each, Tile)])
        sources = tuple(each.over(dims) if isinstance(each, Tile) else each for each in operands)
        element = result_element(op, [each.element for each in operands])
        return self._dense(element, dims, lambda to: Map(shape_of(dims), to, op, sources))

    def in_memory(self, value: Value) -> Tile:
        return value if isinstance(value, Tile) else self.apply(ops.Convert(value.element), value)

    def index(self, index: Index, element: ElementType, looked_up: Mapping[Atom, Value]) -> Value:
        """`index` at each position. `looked_up` has the data for each of its `Lookup`s."""
        start, strided, rest = separate(index)
        terms: list[Value] = []
        if start.terms or strided.terms:
            dims = _dims_of([strided])
            shape, steps = shape_of(dims), strides_of(strided, dims)
            terms.append(self._dense(element, dims, lambda to: Count(shape, to, start, steps)))
        elif start.constant or not rest.terms:
            terms.append(_integer(start.constant, element))
        for atom, weight in rest.terms.items():
            term = self._atom(atom, element, looked_up)
            if weight != 1:
                term = self.apply(ops.Multiply(), term, _integer(weight, element))
            terms.append(term)
        return self._join(ops.Add(), terms)

    def _atom(self, atom: Atom, element: ElementType, looked_up: Mapping[Atom, Value]) -> Value:
        if isinstance(atom, Quotient | Modulo):
            op = ops.Divide() if isinstance(atom, Quotient) else ops.Remainder()
            base = self.index(atom.base, element, looked_up)
            return self.apply(op, base, _integer(atom.divisor, element))
        assert isinstance(atom, Lookup)
        value = looked_up[atom]
        least, most = value.element.integer_range
        if atom.low > least:
            value = self.apply(ops.Maximum(), value, _integer(atom.low, value.element))
        if atom.high < most:
            value = self.apply(ops.Minimum(), value, _integer(atom.high, value.element))
        return value if value.element == element else self.apply(ops.Convert(element), value)

    def holds(self, guard: Guard, looked_up: Mapping[Atom, Value]) -> Value:
        tests: list[Value] = []
        for bound in guard:
            element = index_element([bound.index, Index.of(bound.limit)])
            place = self.index(bound.index, element, looked_up)
            if bound.index.low < 0:
                tests.append(self.apply(ops.Compare("GE"), place, _integer(0, element)))
            if bound.index.high >= bound.limit:
                tests.append(self.apply(ops.Compare("LT"), place, _integer(bound.limit, element)))
        return self._join(ops.And(), tests or [Splat(BOOL, 1)])

    def index_tile(self, index: Index, guard: Guard, looked_up: Mapping[Atom, Value]) -> Tile:
        """`index`, which is never negative, and -1 where `guard` fails."""
        element = index_element([index])
        value = self.index(index, element, looked_up)
        if guard:
            holds = self.holds(guard, looked_up)
            value = self.apply(ops.Select(), holds, value, _integer(-1, element))
        return self.in_memory(value)

    def _join(self, op: Op, values: Sequence[Value]) -> Value:
        total = values[0]
        for value in values[1:]:
            total = self.apply(op, total, value)
        return total


def _dims_of(offsets: Sequence[Index]) -> list[Dim]:
    dims = {dim for offset in offsets for dim in offset.terms if isinstance(dim, Dim)}
    return sorted(dims, key=lambda dim: dim.order)


def _regions(work: Work) -> Iterator[Region]:
    for part in astuple(work, recurse=False):
        for each in part if isinstance(part, tuple) else (part,):
            region = each.index if isinstance(each, Remote) else each
            if isinstance(region, Region):
                yield region
