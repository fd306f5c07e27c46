"""Ops that move elements without computing on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from attrs import field, frozen

from xlapy.ir import ops
from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.numerics import convert, widen
from xlapy.ir.op import Op
from xlapy.ir.sizes import are_sizes, is_same, maximum
from xlapy.ir.types import U8, Array, ElementType, TensorType, int_tuple, integer_type

if TYPE_CHECKING:
    from xlapy.ir.builder import Builder
    from xlapy.ir.graph import Value


def are_distinct_axes(axes: tuple[int, ...], rank: int) -> bool:
    return len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)


def _stretches(size: int, wanted: int) -> bool:
    """Asked in the order that assumes the least of an open size."""
    return is_same(size, 1) or size in (wanted, 1)


def _whole_axes(window: tuple[int, ...], operand: TensorType) -> list[int]:
    return [axis for axis, size in enumerate(window) if size == operand.shape[axis]]


@frozen
class Iota(Op):
    """Each element is its own index along `axis`."""

    arity = 0

    type: TensorType
    axis: int

    def result_type(self) -> TensorType:
        self.require(0 <= self.axis < self.type.rank, (), "C1", "the axis is out of range")
        self.require(not self.type.element.is_bool, (), "output", "elements must be numbers")
        return self.type

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return [AxisLoop({}, x, reads_index=x == self.axis) for x in range(self.type.rank)]

    def evaluate(self) -> Array:
        line = convert(np.arange(self.type.shape[self.axis]), self.type.element)
        return BroadcastInDim(self.type.shape, (self.axis,)).evaluate(line)


@frozen
class BroadcastInDim(Op):
    """Operand axis `d` becomes result axis `axes[d]`; an axis of size 1 may stretch."""

    arity = 1

    shape: tuple[int, ...] = field(converter=int_tuple)
    axes: tuple[int, ...] = field(converter=int_tuple)

    def result_type(self, operand: TensorType) -> TensorType:
        given = (operand,)
        self.require(are_sizes(self.shape), given, "output", "a size is negative")
        self.require(len(self.axes) == operand.rank, given, "C2", "give one axis per operand axis")
        distinct = are_distinct_axes(self.axes, len(self.shape))
        self.require(distinct, given, "C3, C4", "axes must be distinct axes of the result")
        fits = all(
            _stretches(size, self.shape[axis]) for size, axis in zip(operand.shape, self.axes)
        )
        self.require(fits, given, "C5", "each operand size must be 1 or the result's")
        return operand.with_shape(self.shape)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        sources = {axis: at for at, axis in enumerate(self.axes) if operands[0].shape[at] != 1}
        return [
            AxisLoop({0: sources[x]} if x in sources else {}, x) for x in range(len(self.shape))
        ]

    def evaluate(self, operand: Array) -> Array:
        sizes = dict(zip(self.axes, operand.shape))
        ordered = operand.transpose(sorted(range(operand.ndim), key=self.axes.__getitem__))
        spread = ordered.reshape([sizes.get(axis, 1) for axis in range(len(self.shape))])
        return np.broadcast_to(spread, self.shape)


@frozen
class Reshape(Op):
    arity = 1

    shape: tuple[int, ...] = field(converter=int_tuple)

    def result_type(self, operand: TensorType) -> TensorType:
        fits = math.prod(self.shape) == operand.size and are_sizes(self.shape)
        self.require(fits, (operand,), "C2", "the number of elements must not change")
        return operand.with_shape(self.shape)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        """The axes that it neither splits nor merges."""

        def places(shape: tuple[int, ...]) -> list[tuple[int, int]]:
            return [(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)]

        sources = {place: axis for axis, place in enumerate(places(operands[0].shape))}
        kept = {sources[x]: axis for axis, x in enumerate(places(self.shape)) if x in sources}
        return [AxisLoop({0: source}, axis) for source, axis in kept.items() if operands[0].size]

    def evaluate(self, operand: Array) -> Array:
        return operand.reshape(self.shape)


@frozen
class Transpose(Op):
    """Result axis `d` is operand axis `permutation[d]`."""

    arity = 1

    permutation: tuple[int, ...] = field(converter=int_tuple)

    def result_type(self, operand: TensorType) -> TensorType:
        valid = sorted(self.permutation) == list(range(operand.rank))
        self.require(valid, (operand,), "C2", "give each operand axis exactly once")
        return operand.with_shape(operand.shape[axis] for axis in self.permutation)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return [AxisLoop({0: source}, axis) for axis, source in enumerate(self.permutation)]

    def evaluate(self, operand: Array) -> Array:
        return operand.transpose(self.permutation)


@frozen
class Reverse(Op):
    arity = 1

    axes: tuple[int, ...] = field(converter=int_tuple)

    def result_type(self, operand: TensorType) -> TensorType:
        distinct = are_distinct_axes(self.axes, operand.rank)
        self.require(distinct, (operand,), "C2, C3", "axes must be distinct and in range")
        return operand

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(x for x in range(operands[0].rank) if x not in self.axes)

    def evaluate(self, operand: Array) -> Array:
        return np.asarray(np.flip(operand, self.axes))


@frozen
class Slice(Op):
    """Keep every `strides[d]`-th index of `start[d] <= i < limit[d]` along each axis `d`."""

    arity = 1

    start: tuple[int, ...] = field(converter=int_tuple)
    limit: tuple[int, ...] = field(converter=int_tuple)
    strides: tuple[int, ...] = field(converter=int_tuple)

    def result_type(self, operand: TensorType) -> TensorType:
        given = (operand,)
        complete = len(self.start) == len(self.limit) == len(self.strides) == operand.rank
        self.require(complete, given, "C2", "give one start, limit and stride per axis")
        for axis, (low, high, size) in enumerate(zip(self.start, self.limit, operand.shape)):
            problem = f"axis {axis} needs 0 <= start <= limit <= {size}, got {low}:{high}"
            self.require(0 <= low <= high <= size, given, "C3", problem)
        self.require(min(self.strides, default=1) > 0, given, "C4", "strides must be positive")
        bounds = zip(self.start, self.limit, self.strides)
        return operand.with_shape((high - low + step - 1) // step for low, high, step in bounds)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(_whole_axes(self.result_type(*operands).shape, operands[0]))

    def evaluate(self, operand: Array) -> Array:
        return np.asarray(operand[tuple(map(slice, self.start, self.limit, self.strides))])


@frozen
class Concatenate(Op):
    axis: int

    def result_type(self, *operands: TensorType) -> TensorType:
        self.require(bool(operands), operands, "C3", "it needs at least one operand")
        first, axis = operands[0], self.axis
        self.require(0 <= axis < first.rank, operands, "C4", "the axis is out of range")
        same = all(operand.element == first.element for operand in operands)
        self.require(same, operands, "C1", "element types must match")
        rest = [(each.rank, each.shape[:axis], each.shape[axis + 1 :]) for each in operands]
        self.require(
            rest.count(rest[0]) == len(rest), operands, "C2", "shapes must match on the other axes"
        )
        total = sum(operand.shape[axis] for operand in operands)
        return first.with_shape((*first.shape[:axis], total, *first.shape[axis + 1 :]))

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops((x for x in range(operands[0].rank) if x != self.axis), len(operands))

    def evaluate(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


@frozen
class Pad(Op):
    """Operands are (operand, rank-0 fill). Negative `low` or `high` removes elements."""

    arity = 2

    low: tuple[int, ...] = field(converter=int_tuple)
    high: tuple[int, ...] = field(converter=int_tuple)
    interior: tuple[int, ...] = field(converter=int_tuple)

    def _padded_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(
            low + size + maximum(size - 1, 0) * gap + high
            for size, low, high, gap in zip(shape, self.low, self.high, self.interior)
        )

    def result_type(self, operand: TensorType, fill: TensorType) -> TensorType:
        given = (operand, fill)
        scalar = fill == operand.with_shape(())
        self.require(scalar, given, "C1", "the fill must be a scalar of the operand's type")
        complete = len(self.low) == len(self.high) == len(self.interior) == operand.rank
        self.require(complete, given, "C2", "give one low, high and interior amount per axis")
        self.require(min(self.interior, default=0) >= 0, given, "C3", "interior is negative")
        shape = self._padded_shape(operand.shape)
        self.require(are_sizes(shape), given, "C4", f"the result would be {shape}")
        return operand.with_shape(shape)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        amounts = zip(self.low, self.high, self.interior)
        return shared_loops(axis for axis, each in enumerate(amounts) if not any(each))

    def evaluate(self, operand: Array, fill: Array) -> Array:
        result = np.full(self._padded_shape(operand.shape), fill, operand.dtype)
        sources, targets = [], []
        for size, extent, low, gap in zip(operand.shape, result.shape, self.low, self.interior):
            step = gap + 1
            first = max(0, -(low // step))
            stop = min(size, -((low - extent) // step))
            if stop <= first:
                return result
            sources.append(slice(first, stop))
            targets.append(slice(low + first * step, low + (stop - 1) * step + 1, step))
        result[tuple(targets)] = operand[tuple(sources)]
        return result


def _check_starts(op: Op, operands: tuple[TensorType, ...], first_start: int) -> None:
    starts = operands[first_start:]
    complete = len(operands) >= first_start and len(starts) == operands[0].rank
    op.require(complete, operands, "C2", "give one start index per axis")
    scalars = len(set(starts)) <= 1 and all(s.rank == 0 and s.element.is_integer for s in starts)
    op.require(scalars, operands, "C3", "start indices must be integer scalars of one type")


def _clamped_window(
    shape: tuple[int, ...], sizes: tuple[int, ...], starts: tuple[Array, ...]
) -> tuple[slice, ...]:
    lows = [min(max(int(widen(s)), 0), n - size) for s, n, size in zip(starts, shape, sizes)]
    return tuple(slice(low, low + size) for low, size in zip(lows, sizes))


@frozen
class DynamicSlice(Op):
    """Operands are (operand, *starts). Starts are clamped so that the slice fits."""

    sizes: tuple[int, ...] = field(converter=int_tuple)

    def result_type(self, *operands: TensorType) -> TensorType:
        _check_starts(self, operands, 1)
        shape = operands[0].shape
        self.require(len(self.sizes) == len(shape), operands, "C2", "give one size per axis")
        fits = all(0 <= size <= extent for size, extent in zip(self.sizes, shape))
        self.require(fits, operands, "C4", "the slice must fit in the operand")
        return operands[0].with_shape(self.sizes)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(_whole_axes(self.sizes, operands[0]))

    def evaluate(self, operand: Array, *starts: Array) -> Array:
        return np.asarray(operand[_clamped_window(operand.shape, self.sizes, starts)])


@frozen
class DynamicUpdateSlice(Op):
    """Operands are (operand, update, *starts). Starts are clamped so that the update fits."""

    def result_type(self, *operands: TensorType) -> TensorType:
        _check_starts(self, operands, 2)
        operand, update = operands[:2]
        self.require(update.element == operand.element, operands, "C2", "element types must match")
        self.require(update.rank == operand.rank, operands, "C3", "ranks must match")
        fits = all(size <= extent for size, extent in zip(update.shape, operand.shape))
        self.require(fits, operands, "C6", "the update must fit in the operand")
        return operand

    def updated_operands(self, operand_count: int) -> tuple[int, ...]:
        return (0,)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(_whole_axes(operands[1].shape, operands[0]), 2)

    def evaluate(self, operand: Array, update: Array, *starts: Array) -> Array:
        result = np.array(operand)
        result[_clamped_window(operand.shape, update.shape, starts)] = update
        return result


@frozen
class Reinterpret(Op):
    """The same stored bytes as another element type: free, since only the label changes.

    A real type pairs with any other of its storage size, such as bf16 with ui16 or i4 with ui8
    (whose spare high bits are zero). A complex type pairs with its part type, and the parts lie
    along a last axis of size 2. Type emulation uses it to move data that a backend has no type for.
    """

    dialect = "xlapy"
    arity = 1

    element: ElementType

    def result_type(self, operand: TensorType) -> TensorType:
        source, target = operand.element, self.element
        if source.is_complex and target == source.real:
            return TensorType((*operand.shape, 2), target)
        if target.is_complex and source == target.real and operand.shape[-1:] == (2,):
            return TensorType(operand.shape[:-1], target)
        real = not (source.is_complex or target.is_complex or source.is_bool or target.is_bool)
        same_size = real and source.itemsize == target.itemsize
        self.require(same_size, (operand,), "storage", "the two types must share their storage")
        return operand.with_element(target)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(min(operands[0].rank, self.result_type(*operands).rank)))

    def evaluate(self, operand: Array) -> Array:
        source = TensorType.of(operand)
        flat = np.ascontiguousarray(operand).reshape(-1)
        if source.element.bits < 8:
            flat = flat.view(np.uint8) & ((1 << source.element.bits) - 1)
        return flat.view(self.element.dtype).reshape(self.result_type(source).shape)

    def decompose(self, build: Builder, operand: Value) -> Value:
        """The same in StableHLO's own ops, for printing."""
        source, target = operand.element, self.element
        if source.is_complex:
            parts = (build.real(operand), build.imag(operand))
            columns = [build.reshape(part, (*operand.shape, 1)) for part in parts]
            return build.concatenate(columns, operand.type.rank)
        if target.is_complex:
            columns = [build.slice_axis(operand, -1, part, part + 1) for part in (0, 1)]
            return build.complex(*[build.reshape(each, operand.shape[:-1]) for each in columns])
        if source.bits == target.bits:
            return build.bitcast(operand, target)
        return _from_byte(build, _to_byte(build, operand), target)


# Six-bit floats have no integer type of their width, so they go through a table of all 64 values.
_SIX_BIT_PATTERNS = np.arange(64, dtype=np.uint8)


def _to_byte(build: Builder, operand: Value) -> Value:
    element = operand.element
    if element.bits != 6:
        return build.convert(build.bitcast(operand, integer_type(element.bits, signed=False)), U8)
    shape, last = (*operand.shape, 64), operand.type.rank
    table = build.broadcast_to(build.constant(_SIX_BIT_PATTERNS.view(element.dtype)), shape)
    spread = build.broadcast_in_dim(operand, shape, range(last))
    found = build.apply(ops.Compare("EQ", total_order=True), spread, table)
    return build.reduce_max(build.select(found, build.iota(shape, U8, last), 0), last)


def _from_byte(build: Builder, byte: Value, element: ElementType) -> Value:
    if element.bits != 6:
        return build.bitcast(build.convert(byte, integer_type(element.bits, signed=False)), element)
    table = build.constant(_SIX_BIT_PATTERNS.view(element.dtype))
    lookup = ops.Gather((), (0,), (), (), (0,), byte.type.rank, (1,))
    return build.apply(lookup, table, build.and_(byte, 63))
