"""Small steps that the lowerings of structural ops share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from xlapy.ir import I32, Builder, Node, Value, ops
from xlapy.ir.ops.contraction import pick
from xlapy.ir.ops.convolution import inverse_permutation

#: `Take` and `Put` count rows in i32.
MAX_ROWS = 2**31 - 1


def is_too_large_to_index(node: Node) -> bool:
    return any(value.type.size > MAX_ROWS for value in (*node.operands, *node.results))


def merge_axes(build: Builder, operand: Value, *groups: Sequence[int]) -> Value:
    """One axis for each group of axes. Together the groups name every axis once."""
    ordered = build.transpose(operand, [axis for group in groups for axis in group])
    return build.reshape(ordered, [math.prod(pick(operand.shape, tuple(g))) for g in groups])


def unmerge_axes(
    build: Builder, merged: Value, shape: tuple[int, ...], *groups: Sequence[int]
) -> Value:
    """The tensor of `shape` that `merge_axes` would turn into `merged`."""
    order = tuple(axis for group in groups for axis in group)
    return build.transpose(build.reshape(merged, pick(shape, order)), inverse_permutation(order))


def slice_all(build: Builder, values: Sequence[Value], axis: int, where: slice) -> list[Value]:
    return [build.slice_axis(x, axis, *where.indices(x.shape[axis])) for x in values]


def pad_axes(
    build: Builder, operand: Value, fill: Value | float, amounts: Mapping[int, Sequence[int]]
) -> Value:
    """For some axes: the padding before, after and, if given, between the elements."""
    per_axis = [(*amounts.get(axis, ()), 0, 0, 0)[:3] for axis in range(operand.type.rank)]
    return build.pad(operand, fill, *zip(*per_axis)) if any(map(any, per_axis)) else operand


def stored(build: Builder, operand: Value) -> Value:
    """The same value, kept out of its readers' fusions."""
    return build.apply(ops.OptimizationBarrier(), operand)


def flatten(build: Builder, operand: Value) -> Value:
    return build.reshape(operand, (operand.type.size,))


def positions(build: Builder, shape: Sequence[int]) -> Value:
    """Each element's own row-major position, as i32."""
    return build.reshape(build.iota((math.prod(shape),), I32), shape)


def scaled(build: Builder, operand: Value, factor: int) -> Value:
    return operand if factor == 1 else build.multiply(operand, factor)


def clamp_index(build: Builder, index: Value, lowest: int, highest: int) -> Value:
    """An integer of any type as an i32 from `lowest <= 0` to `highest >= 0`."""
    if index.element.bits < 32:
        index = build.convert(index, I32)
    # Clamping comes before narrowing, which would wrap.
    if index.element.is_signed:
        index = build.maximum(index, lowest)
    return build.convert(build.minimum(index, highest), I32)


def element_at(build: Builder, vector: Value, index: Value) -> Value:
    return build.reshape(build.apply(ops.DynamicSlice((1,)), vector, index), ())


def repeat(
    build: Builder,
    count: int,
    state: Sequence[Value],
    captured: Sequence[Value],
    step: Callable[[Builder, Value, Sequence[Value], Sequence[Value]], Sequence[Value]],
) -> Sequence[Value]:
    """A loop of `state = step(builder, i, state, captured)`, for each i32 `i` below `count`."""

    def body(inner: Builder, i: Value, *values: Value) -> Sequence[Value]:
        changing, fixed = values[: len(state)], values[len(state) :]
        return (inner.add(i, 1), *step(inner, i, changing, fixed), *fixed)

    start = (build.constant(0, I32), *state, *captured)
    types = [value.type for value in start]
    condition = Builder.trace(types, lambda inner, i, *_: inner.compare("LT", i, count))
    loop = ops.While(condition, Builder.trace(types, body))
    return build.apply_all(loop, *start)[1 : 1 + len(state)]


def any_of(build: Builder, flags: Value) -> Value:
    return build.reduce_max(flags, range(flags.type.rank))
