"""Expresses one element of any value in a fused graph in terms of the graph's operands."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from attrs import frozen

from xlapy.ir import (
    F32,
    I32,
    I64,
    Array,
    Builder,
    ElementType,
    Function,
    Op,
    TensorType,
    Value,
    element_type,
    ops,
)
from xlapy.ir.algebra import identity, sums_narrow_floats, total_type
from xlapy.ir.ops.indexing import Addressing
from xlapy.ir.ops.reduction import COMMUTATIVE, combiner_of
from xlapy.kernels.index import Axis, Guard, Index, flatten, unflatten, within
from xlapy.kernels.kernel import (
    Apply,
    Expr,
    Holds,
    IndexValue,
    Literal,
    Lookup,
    Read,
    Reduction,
    Widened,
)
from xlapy.kernels.scalar import FusibleProduct, result_element

T = TypeVar("T")
Coordinates: TypeAlias = tuple[Index, ...]


@frozen(cache_hash=True)
class Position:
    """A place in a tensor of `shape`, or the same row-major place in any reshape of it.

    Where `guard` fails the coordinates may be out of range, and the element may be anything.
    """

    coordinates: Coordinates
    shape: tuple[int, ...]
    guard: Guard = ()

    @property
    def offset(self) -> Index:
        return flatten(self.coordinates, self.shape)

    def in_shape(self, shape: tuple[int, ...]) -> Coordinates:
        if [size for size in shape if size != 1] != [size for size in self.shape if size != 1]:
            return unflatten(self.offset, shape)
        moving = iter([index for index, size in zip(self.coordinates, self.shape) if size != 1])
        return tuple(Index.of(0) if size == 1 else next(moving) for size in shape)


#: A recipe asks for the elements that it needs by yielding, so a long chain needs no recursion.
Recipe: TypeAlias = Generator[tuple[Value, Position], Expr, T]


def new_axes(shape: Iterable[int]) -> tuple[Axis, ...]:
    return tuple(map(Axis, shape))


def live_axis(extent: int, length: Value | None, ordered: bool = False) -> Recipe[Axis]:
    if length is None or extent < 2:
        return Axis(extent, ordered)
    return Axis(extent, ordered, length=Lookup((yield length, Position((), ())), 0, extent).index)


def _unmasked(
    value: Value, axes: Sequence[int], combiner: Op | None
) -> tuple[Value, dict[int, Value]]:
    """What lies under the masks that a fold along `axes` can skip, and their lengths by axis."""
    lengths: dict[int, Value] = {}
    while isinstance(op := value.op, ops.Mask) and isinstance(combiner, COMMUTATIVE):
        source, length, fill = value.operands
        neutral = isinstance(fill.op, ops.Constant) and fill.op.value == identity(
            combiner, fill.element
        )
        if not neutral or op.axis not in axes or op.axis in lengths or value.shape[op.axis] < 2:
            break
        value, lengths[op.axis] = source, length
    return value, lengths


def indices_of(axes: Iterable[Axis]) -> Coordinates:
    return tuple(axis.index for axis in axes)


def literal(value: Array) -> Literal:
    return Literal(element_type(value.dtype), value.reshape(()))


def zero(element: ElementType) -> Literal:
    return literal(np.zeros((), element.dtype))


def apply(op: Op, *operands: Expr) -> Apply:
    return Apply(result_element(op, [operand.element for operand in operands]), op, operands)


class Elements:
    """The elements of a function's values. Its parameters are read from memory."""

    def __init__(self, function: Function) -> None:
        self._operands = {parameter: number for number, parameter in enumerate(function.parameters)}
        self._known: dict[tuple[Value, Position], Expr] = {}

    def at(self, value: Value, position: Position) -> Expr:
        return self._answer((value, position))

    def run(self, recipe: Recipe[T]) -> T:
        try:
            request = next(recipe)
            while True:
                request = recipe.send(self._answer(request))
        except StopIteration as finished:
            result: T = finished.value
            return result

    def _answer(self, wanted: tuple[Value, Position]) -> Expr:
        stack = [] if wanted in self._known else [(wanted, self._recipe(*wanted))]
        answer = None
        while stack:
            key, recipe = stack[-1]
            try:
                request = next(recipe) if answer is None else recipe.send(answer)
            except StopIteration as finished:
                answer = self._known[key] = finished.value
                stack.pop()
                continue
            answer = self._known.get(request)
            if answer is None:
                stack.append((request, self._recipe(*request)))
        return self._known[wanted]

    def _recipe(self, value: Value, position: Position) -> Recipe[Expr]:
        op, operands = value.op, value.operands
        if not value.type.size:
            return zero(value.element)
        if value in self._operands:
            if value.type.size == 1:
                position = Position((), ())
            return Read(value.element, self._operands[value], position.offset, position.guard)
        if isinstance(op, ops.Constant):
            return literal(op.value)
        if isinstance(op, ops.Reshape | ops.Live):
            return (yield operands[0], position)
        if isinstance(op, ops.Elementwise):
            return apply(op, *(yield from _each(operands, position)))
        at, guard = position.in_shape(value.shape), position.guard
        match op:
            case ops.Iota():
                index = IndexValue(I32 if value.shape[op.axis] < 2**31 else I64, at[op.axis])
                return apply(ops.Convert(value.element), index)
            case ops.Mask():
                length, fill = yield from _each(operands[1:], Position((), ()))
                is_live = apply(ops.Compare("LT"), IndexValue(I32, at[op.axis]), length)
                return apply(ops.Select(), is_live, (yield operands[0], position), fill)
            case ops.Pad():
                return (yield from _pad(op, operands, at, guard))
            case ops.DynamicSlice():
                starts = yield from clamped_starts(operands[1:], operands[0].shape, op.sizes)
                return (yield _place(operands[0], map(Index.__add__, at, starts), guard))
            case ops.Gather():
                return (yield from _gather(op, operands, at, guard))
            case ops.DotGeneral():
                return (yield from _dot(op, operands, at, guard))
            case ops.Convolution():
                return (yield from _convolution(op, operands, at, guard))
            case ops.Reduce() | ops.ReduceWindow():
                return (yield from fold(op, operands, at, guard))[value.index]
        return (yield _place(operands[0], _moved(op, operands[0].shape, at), guard))


def _each(values: Sequence[Value], position: Position) -> Recipe[tuple[Expr, ...]]:
    found = []
    for value in values:
        found.append((yield value, position))
    return tuple(found)


def _place(value: Value, at: Iterable[Index], guard: Guard) -> tuple[Value, Position]:
    return value, Position(tuple(at), value.shape, guard)


def _moved(op: Op, shape: tuple[int, ...], at: Coordinates) -> Iterable[Index]:
    """Where an op that only moves elements takes one from."""
    match op:
        case ops.BroadcastInDim():
            return (Index.of(0) if size == 1 else at[axis] for size, axis in zip(shape, op.axes))
        case ops.Transpose():
            return (at[op.permutation.index(axis)] for axis in range(len(shape)))
        case ops.Slice():
            return (index * step + start for index, start, step in zip(at, op.start, op.strides))
        case ops.Reverse():
            flipped = (Index.of(size - 1) - index for index, size in zip(at, shape))
            return (flip if axis in op.axes else at[axis] for axis, flip in enumerate(flipped))
    raise NotImplementedError(f"no kernel computes {op.name}")


def _unpad(
    shifted: Iterable[Index], shape: Sequence[int], steps: Iterable[int]
) -> tuple[Coordinates, Guard]:
    """The source of each place in a dilated tensor, and the guard that it is no padding."""
    sources: list[Index] = []
    guard: Guard = ()
    for index, size, step in zip(shifted, shape, steps, strict=True):
        guard += within(index, max((size - 1) * step + 1, 0)) + within(index % step, 1)
        sources.append(index // step)
    return tuple(sources), guard


def _or_else(value: Expr, guard: Guard, fill: Expr) -> Expr:
    reads_zero = isinstance(value, Read) and set(guard) <= set(value.guard)
    if not guard or (reads_zero and isinstance(fill, Literal) and not any(fill.value.tobytes())):
        return value
    return apply(ops.Select(), Holds(guard), value, fill)


def _pad(op: ops.Pad, operands: Sequence[Value], at: Coordinates, guard: Guard) -> Recipe[Expr]:
    steps = [gap + 1 for gap in op.interior]
    source, present = _unpad(map(Index.__sub__, at, op.low), operands[0].shape, steps)
    value = yield _place(operands[0], source, guard + present)
    return _or_else(value, present, (yield operands[1], Position((), ())))


def clamped_starts(
    starts: Sequence[Value], shape: Sequence[int], sizes: Sequence[int]
) -> Recipe[Coordinates]:
    values = yield from _each(starts, Position((), ()))
    return tuple(Lookup(v, 0, n - size).index for v, n, size in zip(values, shape, sizes))


def window_element(
    addressing: Addressing,
    indices: Value,
    at: Coordinates,
    guard: Guard,
    start_ranges: Sequence[tuple[int, int]],
) -> Recipe[Coordinates]:
    """The place in the operand of element `at` of a gather's result or a scatter's update."""
    batch = [index for axis, index in enumerate(at) if axis not in addressing.window_axes]
    place = [Index.of(0)] * len(start_ranges)
    for entry, axis in enumerate(addressing.index_map):
        vector = [
            *batch[: addressing.vector_axis],
            Index.of(entry),
            *batch[addressing.vector_axis :],
        ]
        start = yield _place(indices, vector[: indices.type.rank], guard)
        place[axis] = Lookup(start, *start_ranges[axis]).index
    for axis, other in addressing.batch_pairs.items():
        place[axis] = batch[other]
    for axis, other in zip(addressing.kept_axes(len(place)), addressing.window_axes):
        place[axis] += at[other]
    return tuple(place)


def _gather(
    op: ops.Gather, operands: Sequence[Value], at: Coordinates, guard: Guard
) -> Recipe[Expr]:
    operand, indices = operands
    if 0 in op.slice_sizes:
        return zero(operand.element)
    ranges = [(0, extent - size) for extent, size in zip(operand.shape, op.slice_sizes)]
    place = yield from window_element(op.addressing, indices, at, guard, ranges)
    return (yield _place(operand, place, guard))


def _reduction(
    axes: Sequence[Axis], initial: Sequence[Expr], inputs: Sequence[Expr], body: Function
) -> Sequence[Expr]:
    combiner = _commutative_combiner(body)
    moving = tuple(axis for axis in axes if axis.extent > 1)
    if not sums_narrow_floats(body):
        return Reduction(moving, tuple(initial), tuple(inputs), body, combiner).results
    assert combiner
    start, term = (converted(each, F32) for each in (*initial, *inputs))
    (total,) = _reduction(axes, [start], [term], _body_of(combiner, F32))
    return [converted(total, inputs[0].element)]


def converted(value: Expr, element: ElementType) -> Expr:
    return value if value.element == element else apply(ops.Convert(element), value)


def _body_of(combiner: Op, element: ElementType) -> Function:
    scalar = TensorType((), element)
    return Builder.trace((scalar, scalar), lambda build, *pair: build.apply(combiner, *pair))


def _commutative_combiner(body: Function) -> Op | None:
    combiner = combiner_of(body)
    return combiner if isinstance(combiner, COMMUTATIVE) else None


def _sum_of_products(element: ElementType, axes: Sequence[Axis], *factors: Expr) -> Expr:
    wide = total_type(element)
    widened = [x if x.element == wide else Widened(wide, ops.Convert(wide), (x,)) for x in factors]
    product = apply(FusibleProduct(), *widened)
    (total,) = _reduction(axes, [zero(wide)], [product], _body_of(ops.Add(), wide))
    return converted(total, element)


def _dot(
    op: ops.DotGeneral, operands: Sequence[Value], at: Coordinates, guard: Guard
) -> Recipe[Expr]:
    if not operands[0].type.size:
        return zero(op.element)
    lhs, left = _unmasked(operands[0], op.lhs_contracting, ops.Add())
    rhs, right = _unmasked(operands[1], op.rhs_contracting, ops.Add())
    lengths = [left.get(axis) for axis in op.lhs_contracting]
    if lengths == [right.get(axis) for axis in op.rhs_contracting]:
        operands = lhs, rhs
    else:
        left = {}
    depth = []
    for axis in op.lhs_contracting:
        depth.append((yield from live_axis(lhs.shape[axis], left.get(axis))))
    shared = (*at[: len(op.lhs_batch)], *indices_of(depth))
    free = iter(at[len(op.lhs_batch) :])
    factors = []
    sides = (op.lhs_batch + op.lhs_contracting, op.rhs_batch + op.rhs_contracting)
    for operand, shared_axes in zip(operands, sides):
        fixed = dict(zip(shared_axes, shared))
        place = [fixed[axis] if axis in fixed else next(free) for axis in range(operand.type.rank)]
        factors.append((yield _place(operand, place, guard)))
    return _sum_of_products(op.element, depth, *factors)


def skips_holes(op: ops.Convolution, kernel_shape: tuple[int, ...]) -> bool:
    """Whether each result is summed over only those taps that meet a pixel.

    Then the taps differ from place to place, which suits only what is no matrix product anyway: a
    depthwise convolution, with enough features to fill a vector.
    """
    features, depth = (kernel_shape[axis] for axis in op.kernel_axes[:2])
    is_depthwise = depth == 1 and features == op.feature_group_count >= 8
    return is_depthwise and set(op.rhs_dilation) == {1} and max(op.lhs_dilation) > 1


def _convolution(
    op: ops.Convolution, operands: Sequence[Value], at: Coordinates, guard: Guard
) -> Recipe[Expr]:
    image, weights = operands
    if not weights.type.size:
        return zero(op.element)
    batch, feature, *spots = (at[axis] for axis in op.output_axes)
    batch_size, _, *lengths = (image.shape[axis] for axis in op.input_axes)
    features, depth_size, *window = (weights.shape[axis] for axis in op.kernel_axes)
    hops = op.lhs_dilation if skips_holes(op, weights.shape) else (1,) * len(window)
    taps, depth = new_axes(-(-size // hop) for size, hop in zip(window, hops)), Axis(depth_size)

    batch += (feature // (features // op.batch_group_count)) * (batch_size // op.batch_group_count)
    channel = (feature // (features // op.feature_group_count)) * depth_size + depth.index
    shifted, flipped = [], []
    in_window: Guard = ()
    motion = zip(spots, indices_of(taps), op.window(weights.shape), hops, op.window_reversal)
    for spot, step, axis, hop, flip in motion:
        # Round the window's start up to a multiple of the hop, where the first pixel lies.
        start = spot * axis.stride - axis.low + (hop - 1)
        tap = step * hop + (hop - 1) - start % hop
        shifted.append((start // hop + step * axis.dilation) * hop)
        flipped.append(Index.of(axis.size - 1) - tap if flip else tap)
        in_window += within(tap, axis.size)
    sources, present = _unpad(shifted, lengths, op.lhs_dilation)
    present += in_window
    pixel = yield _place(
        image, _arrange((batch, channel, *sources), op.input_axes), guard + present
    )
    weight = yield _place(
        weights, _arrange((feature, depth.index, *flipped), op.kernel_axes), guard + in_window
    )
    weight = _or_else(weight, in_window, zero(weight.element))
    in_image_order = sorted(zip(op.input_axes[1:], (depth, *taps)), key=lambda pair: pair[0])
    axes = [axis for _, axis in in_image_order]
    return _sum_of_products(op.element, axes, _or_else(pixel, present, zero(pixel.element)), weight)


def _arrange(indices: Sequence[Index], axes: Sequence[int]) -> Coordinates:
    return tuple(indices[axes.index(axis)] for axis in range(len(axes)))


def fold(
    op: ops.Reduce | ops.ReduceWindow, operands: Sequence[Value], at: Coordinates, guard: Guard
) -> Recipe[Sequence[Expr]]:
    """Every result of a reduction, at one place."""
    inputs = operands[: len(operands) // 2]
    initial = yield from _each(operands[len(inputs) :], Position((), ()))
    shape = inputs[0].shape
    present: Guard = ()
    if isinstance(op, ops.Reduce):
        if 0 in shape:
            return initial
        first, lengths = _unmasked(inputs[0], op.axes, op.combiner)
        inputs, folded = (first, *inputs[1:]), {}
        for axis in sorted(op.axes):
            folded[axis] = yield from live_axis(shape[axis], lengths.get(axis))
        axes, kept = tuple(folded.values()), iter(at)
        place = tuple(folded[a].index if a in folded else next(kept) for a in range(len(shape)))
    else:
        axes = new_axes(op.window_dimensions)
        steps = zip(at, op.window_strides, indices_of(axes), op.window_dilations, op.padding_low)
        shifted = [spot * stride + tap * gap - low for spot, stride, tap, gap, low in steps]
        place, present = _unpad(shifted, shape, op.base_dilations)
    values = yield from _each(inputs, Position(place, shape, guard + present))
    padded = [_or_else(value, present, fill) for value, fill in zip(values, initial)]
    return _reduction(axes, initial, padded, op.body)
