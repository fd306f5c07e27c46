"""Lowerings of pooling, cumulative ops and the gradient of pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, cast

import numpy as np
from attrs import evolve

from xlapy.ir import BOOL, I32, Builder, Function, Node, Op, Value, ops
from xlapy.ir.algebra import identity
from xlapy.ir.ops.reduction import COMMUTATIVE, combiner_of
from xlapy.ir.ops.window import WindowAxis, fold_runs, window_padding, window_taps
from xlapy.passes.lowering.arranging import (
    flatten,
    is_too_large_to_index,
    pad_axes,
    positions,
    repeat,
    slice_all,
    stored,
)
from xlapy.passes.lowering.reduction import halves
from xlapy.passes.rewrite import Replacement, Rule
from xlapy.passes.scans import MIN_SHARED_WORK

#: Along one axis, a window of up to this size is folded one element after another.
MAX_UNROLLED_WINDOW = 8
#: Elements no further apart than this are read with whole vectors.
MAX_NEAR_STRIDE = 4
#: The gradient of a pool with a window of up to so many places is written out for each.
MAX_GATHERED_TAPS = 9


def _is_padded(op: ops.ReduceWindow) -> bool:
    pad = window_padding(op.window)
    return any(pad.low + pad.high + pad.interior)


def pad_before_reduce_window(node: Node, build: Builder) -> Replacement:
    op, (inputs, inits) = cast(ops.ReduceWindow, node.op), halves(node.operands)
    if not _is_padded(op):
        return None
    padded = [build.apply(window_padding(op.window), *pair) for pair in zip(inputs, inits)]
    rank = len(op.window)
    plain = evolve(
        op, base_dilations=(1,) * rank, padding_low=(0,) * rank, padding_high=(0,) * rank
    )
    return build.apply_all(plain, *padded, *inits)


def has_wide_tiles(node: Node) -> bool:
    """Whether it is a large pool whose windows lie too far apart in a row to share a vector."""
    op = cast(ops.ReduceWindow, node.op)
    if not isinstance(op.combiner, COMMUTATIVE) or node.type.element.bits < 32 or not op.window:
        return False
    *others, last = op.window
    is_wide = last.size > 1 and last.stride > MAX_NEAR_STRIDE and any(x.size > 1 for x in others)
    return is_wide and node.operands[0].type.size > MIN_SHARED_WORK and not _is_padded(op)


def reduce_columns_first(node: Node, build: Builder) -> Replacement:
    """Whole rows are folded into one, which leaves little to fold along the row."""
    if not has_wide_tiles(node):
        return None
    op, (operand, init) = cast(ops.ReduceWindow, node.op), node.operands
    names, ones = ("window_dimensions", "window_strides", "window_dilations"), op.base_dilations
    down: dict[str, Any] = {name: (*getattr(op, name)[:-1], 1) for name in names}
    along: dict[str, Any] = {name: (*ones[:-1], getattr(op, name)[-1]) for name in names}
    neutral = build.constant(identity(cast(Op, op.combiner), init.element))
    return build.apply(evolve(op, **along), build.apply(evolve(op, **down), operand, neutral), init)


def reduce_tiles(node: Node, build: Builder) -> Replacement:
    """Windows that lie side by side are new axes to reduce."""
    op, (inputs, inits) = cast(ops.ReduceWindow, node.op), halves(node.operands)
    if _is_padded(op):
        return None
    limits, shape, axes = [], [], []
    for window, count in zip(op.window, node.type.shape):
        if window.span != window.size or (count > 1 and window.stride != window.size):
            return None
        limits.append(count * window.size)
        if count > 1:
            shape.append(count)
        if window.size > 1:
            axes.append(len(shape))
            shape.append(window.size)
    tiles = [build.reshape(build.slice(x, (0,) * len(limits), limits), shape) for x in inputs]
    results = build.apply_all(ops.Reduce(axes, op.body), *tiles, *inits)
    return [build.reshape(result, node.type.shape) for result in results]


def reduce_window_axis_by_axis(node: Node, build: Builder) -> Replacement:
    op, (values, inits) = cast(ops.ReduceWindow, node.op), halves(node.operands)
    if _is_padded(op):
        return None
    # The last axis first, which keeps the elements in row-major order.
    for axis, window in reversed(list(enumerate(op.window))):
        values = _fold_axis(build, op.body, values, axis, window)
    starts = [build.broadcast_to(init, node.type.shape) for init in inits]
    return build.inline_at_each(op.body, *starts, *values)


def _fold_axis(
    build: Builder, body: Function, values: Sequence[Value], axis: int, window: WindowAxis
) -> Sequence[Value]:
    def part(values: Sequence[Value], where: slice) -> Sequence[Value]:
        return slice_all(build, values, axis, where)

    def combine(left: Sequence[Value], right: Sequence[Value]) -> Sequence[Value]:
        return build.inline_at_each(body, *left, *right)

    length = values[0].shape[axis]
    if window.size > MAX_UNROLLED_WINDOW:
        return fold_runs(values, length, window, part, combine)
    taps = (window.tap(offset, window.count(length)) for offset in range(window.size))
    return reduce(combine, (part(values, tap) for tap in taps))


def select_then_gather(node: Node, build: Builder) -> Replacement:
    """Each element adds up the few windows that picked it, so nothing needs a scatter."""
    op, (operand, source, init) = cast(ops.SelectAndScatter, node.op), node.operands
    taps_and_strides = max(math.prod(op.window_dimensions), math.prod(op.window_strides))
    is_small = bool(op.window) and taps_and_strides <= MAX_GATHERED_TAPS
    is_exact = operand.element.bits >= 32 and isinstance(combiner_of(op.scatter), ops.Add)
    if not (is_small and is_exact and source.type.size and operand.type.size):
        return None
    # An axis is cut into strides, of which a window covers `reach`.
    window, reach = op.window, [-(-axis.size // axis.stride) for axis in op.window]
    steps = [math.prod(op.window_dimensions[axis + 1 :]) for axis in range(len(window))]
    picks = _pick_a_tap(build, op, operand, source.shape, init)
    shape, axes = list[int](), list[int]()
    for axis, count, covered in zip(window, source.shape, reach):
        axes.append(len(shape))
        shape += [count + covered - 1, *[axis.stride] * (axis.stride > 1)]
    phases = [axis.stride for axis in window if axis.stride > 1]
    phase_axes = [axis for axis in range(len(shape)) if axis not in axes]
    total, zero = build.broadcast_to(init, shape), identity(ops.Add(), operand.element).item()
    for shifts in np.ndindex(*reach):
        # For each place in a stride: the tap that it is of the window that starts `shifts` before.
        places = np.indices(op.window_strides).T + np.multiply(shifts, op.window_strides)
        taps = np.where((places < op.window_dimensions).all(-1), places @ steps, -2).T
        wanted = build.constant(taps.reshape(phases), I32)
        ends = {at: (shift, reach[at] - 1 - shift) for at, shift in enumerate(shifts)}
        picked, share = (
            build.broadcast_in_dim(pad_axes(build, each, fill, ends), shape, axes)
            for each, fill in ((picks, -1), (source, 0))
        )
        is_picked = build.compare("EQ", picked, build.broadcast_in_dim(wanted, shape, phase_axes))
        total = build.add(total, build.select(is_picked, share, zero))
    lengths = [shape[at] * axis.stride for at, axis in zip(axes, window)]
    ends = {
        at: (-axis.low, axis.low + operand.shape[at] - lengths[at])
        for at, axis in enumerate(window)
    }
    # Fused with the merging of the axes, each term would take divisions.
    return pad_axes(build, stored(build, build.reshape(total, lengths)), init, ends)


def _pick_a_tap(
    build: Builder, op: ops.SelectAndScatter, operand: Value, counts: Sequence[int], init: Value
) -> Value:
    """For each window, the row-major number of the place in it that is picked, or -1."""
    padded = pad_axes(build, operand, init, dict(enumerate(zip(op.padding_low, op.padding_high))))
    held: list[Value] = []
    for number, tap in enumerate(window_taps(op.window, counts)):
        value = build.slice(padded, *zip(*map(slice.indices, tap, padded.shape)))
        new = [value, build.full(value.type.with_element(I32), number)]
        for at, (where, low) in enumerate(zip(tap, op.padding_low)):
            places = np.arange(where.start, where.stop, where.step) - low
            if not (is_real := (places >= 0) & (places < operand.shape[at])).all():
                mask = build.broadcast_in_dim(build.constant(is_real), counts, [at])
                new[1] = build.select(mask, new[1], -1)
        if held:
            (prefers_held,) = build.inline_at_each(op.select, held[0], value)
            new = _keep_or_replace(build, prefers_held, held, new)
        held = new
    return held[1]


def select_then_scatter(node: Node, build: Builder) -> Replacement:
    """Finds the flat position that each window picks, or -1, and scatters the source there."""
    op, (operand, source, init) = cast(ops.SelectAndScatter, node.op), node.operands
    if not (source.type.size and operand.type.size):
        return build.broadcast_to(init, operand.shape)
    if is_too_large_to_index(node):
        return None
    select = combiner_of(op.select)
    ranks = isinstance(select, ops.Compare) and select.direction not in ("EQ", "NE")
    if ranks and not operand.element.is_complex:
        picks = _pick_by_reduce_window(build, op, operand, init)
    else:
        picks = _pick_in_a_loop(build, op, operand, source, init)
    scatter = ops.Scatter((), (0,), (), (), (0,), 1, op.scatter)
    start = build.broadcast_to(init, (operand.type.size,))
    result = build.apply(scatter, start, flatten(build, picks), flatten(build, source))
    return build.reshape(result, operand.shape)


def _keep_or_replace(
    build: Builder, prefers_held: Value, held: Sequence[Value], new: Sequence[Value]
) -> list[Value]:
    """Chooses between two (value, position) pairs. Padding, at position -1, never wins."""
    is_real = build.compare("GE", held[1], 0)
    keep = build.or_(build.and_(prefers_held, is_real), build.compare("LT", new[1], 0))
    return [build.select(keep, *pair) for pair in zip(held, new)]


def _pick_by_reduce_window(
    build: Builder, op: ops.SelectAndScatter, operand: Value, init: Value
) -> Value:
    """A comparison picks the same under any bracketing, once NaN is accounted for.

    No comparison with NaN holds, so a NaN wipes out whatever came before it in the window. A third
    input therefore records whether a run of elements holds one.
    """
    inputs = [operand, positions(build, operand.shape)]
    inits = [init, build.constant(-1, I32)]
    if operand.element.is_float and not cast(ops.Compare, combiner_of(op.select)).total_order:
        inputs.append(build.compare("NE", operand, operand))
        inits.append(build.constant(False, BOOL))

    def body(inner: Builder, *parameters: Value) -> list[Value]:
        held, new = halves(parameters)
        (prefers_held,) = inner.inline(op.select, held[0], new[0])
        if len(held) == 2:
            return _keep_or_replace(inner, prefers_held, held, new)
        prefers_held = inner.and_(prefers_held, inner.not_(new[2]))
        return [
            *_keep_or_replace(inner, prefers_held, held[:2], new[:2]),
            inner.or_(held[2], new[2]),
        ]

    ones = (1,) * operand.type.rank
    motion = op.window_dimensions, op.window_strides, ones, ones, op.padding_low, op.padding_high
    pick = ops.ReduceWindow(*motion, Builder.trace([x.type for x in inits] * 2, body))
    return build.apply_all(pick, *inputs, *inits)[1]


def _pick_in_a_loop(
    build: Builder, op: ops.SelectAndScatter, operand: Value, source: Value, init: Value
) -> Value:
    """Any other `select` meets the places of the window in order, for all windows at once."""
    pad, nowhere = window_padding(op.window), build.constant(-1, I32)
    padded = (
        build.apply(pad, operand, init),
        build.apply(pad, positions(build, operand.shape), nowhere),
    )
    reach = [window.tap(0, count).stop for window, count in zip(op.window, source.shape)]

    def step(
        inner: Builder, i: Value, held: Sequence[Value], fixed: Sequence[Value]
    ) -> list[Value]:
        starts: list[Value] = []
        for size in reversed(op.window_dimensions):
            starts.insert(0, inner.remainder(i, size))
            i = inner.divide(i, size)
        shifted = [inner.apply(ops.DynamicSlice(reach), x, *starts) for x in fixed]
        new = [inner.slice(x, (0,) * len(reach), reach, op.window_strides) for x in shifted]
        (prefers_held,) = inner.inline_at_each(op.select, held[0], new[0])
        return _keep_or_replace(inner, prefers_held, held, new)

    nothing_yet = source, build.broadcast_to(nowhere, source.shape)
    return repeat(build, math.prod(op.window_dimensions), nothing_yet, padded, step)[1]


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {
    ops.ReduceWindow: (
        pad_before_reduce_window,
        reduce_columns_first,
        reduce_tiles,
        reduce_window_axis_by_axis,
    ),
    ops.SelectAndScatter: (select_then_gather, select_then_scatter),
}
