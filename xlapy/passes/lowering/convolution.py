"""Lowers any convolution to a plain channels-last one, and that to a matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from attrs import evolve

from xlapy.ir import I32, Builder, ElementType, Node, Op, Value, ops
from xlapy.ir.ops.convolution import inverse_permutation
from xlapy.ir.ops.window import WindowAxis, window_padding, window_taps
from xlapy.passes.lowering.arranging import (
    MAX_ROWS,
    flatten,
    merge_axes,
    repeat,
    scaled,
)
from xlapy.passes.lowering.contraction import (
    convert_to_one_element_type,
    count_true_products,
    sum_of_no_products,
)
from xlapy.passes.lowering.overlap_add import convolve_by_overlap_add
from xlapy.passes.rewrite import Replacement, Rule

#: A window of up to this many places is cut out with one slice for each; a larger one is gathered.
MAX_SLICED_TAPS = 9
#: The most patch elements that exist at once. More are worked through in a loop.
MAX_PATCH_ELEMENTS = 1 << 25


def _plain(op: ops.Convolution) -> ops.Convolution:
    """The nearest op in NHWC and HWIO layout that has only what most libraries offer."""
    count = len(op.window_strides)
    image_axes = (0, count + 1, *range(1, count + 1))
    plain = evolve(
        op,
        window_reversal=(0,) * count,
        input_axes=image_axes,
        kernel_axes=(count + 1, count, *range(count)),
        output_axes=image_axes,
        feature_group_count=op.feature_group_count * op.batch_group_count,
        batch_group_count=1,
    )
    if not _has_unusual_padding(op):
        return plain
    none = (0,) * count
    return evolve(plain, padding_low=none, padding_high=none, lhs_dilation=(1,) * count)


def _has_unusual_padding(op: ops.Convolution) -> bool:
    removes = any(amount < 0 for amount in op.padding_low + op.padding_high)
    return removes or any(dilation > 1 for dilation in op.lhs_dilation)


def _padded(build: Builder, image: Value, window: Sequence[WindowAxis]) -> Value:
    pad = window_padding((WindowAxis(1), *window, WindowAxis(1)))
    if not any(pad.low + pad.high + pad.interior):
        return image
    return build.apply(pad, image, build.constant(0, image.element))


def make_convolution_plain(node: Node, build: Builder) -> Replacement:
    op, (image, kernel) = cast(ops.Convolution, node.op), node.operands
    plain = _plain(op)
    if plain == op:
        return None
    window = op.window(kernel.shape)
    image = build.transpose(image, (op.input_axes[0], *op.input_axes[2:], op.input_axes[1]))
    if (groups := op.batch_group_count) > 1:
        batch, *lengths, features = image.shape
        grouped = build.reshape(image, (groups, batch // groups, math.prod(lengths), features))
        grouped = build.transpose(grouped, (1, 2, 0, 3))
        image = build.reshape(grouped, (batch // groups, *lengths, groups * features))
    if _has_unusual_padding(op):
        image = _padded(build, image, window)
    if op.reversed_kernel_axes:
        kernel = build.apply(ops.Reverse(op.reversed_kernel_axes), kernel)
    kernel = build.transpose(kernel, (*op.kernel_axes[2:], op.kernel_axes[1], op.kernel_axes[0]))
    order = [plain.output_axes[role] for role in inverse_permutation(op.output_axes)]
    return build.transpose(build.apply(plain, image, kernel), order)


def convolve_by_patches(node: Node, build: Builder) -> Replacement:
    """Each result position is a row that holds its window's pixels, times the kernel."""
    op, (image, kernel) = cast(ops.Convolution, node.op), node.operands
    if _plain(op) != op or not kernel.type.size or not node.type.size:
        return None
    window, groups = op.window(kernel.shape), op.feature_group_count
    *places, outputs = node.type.shape
    rows, taps, features = math.prod(places), math.prod(kernel.shape[:-2]), image.shape[-1]
    image = _padded(build, image, window)
    weights = build.reshape(kernel, (taps * features // groups, groups, outputs // groups))
    weights = build.transpose(weights, (1, 0, 2))
    rows_at_once = max(MAX_PATCH_ELEMENTS // (taps * features), 1)
    if taps == 1 or (taps <= MAX_SLICED_TAPS and rows <= rows_at_once):
        patches = _sliced_patches(build, image, window, places[1:])
        return build.reshape(_multiply(build, patches, weights, op.element), node.type.shape)
    if image.type.size > MAX_ROWS or node.type.size > MAX_ROWS:
        return None

    pixels = build.reshape(image, (image.type.size // features, features))
    image_pitch, *pitches = (math.prod(image.shape[axis + 1 : -1]) for axis in range(len(places)))
    moves = [axis.stride * pitch for axis, pitch in zip(window, pitches)]
    corners = _grid(build, places, (image_pitch, *moves))
    offsets = _grid(build, kernel.shape[:-2], [a.dilation * p for a, p in zip(window, pitches)])
    if rows <= rows_at_once:
        patches = _gathered_patches(build, pixels, corners, offsets)
        return build.reshape(_multiply(build, patches, weights, op.element), node.type.shape)

    def step(
        inner: Builder, i: Value, done: Sequence[Value], fixed: Sequence[Value]
    ) -> list[Value]:
        # The last start is clamped alike for reading and writing, so some rows are just redone.
        pixels, corners, offsets, weights = fixed
        start = inner.multiply(i, rows_at_once)
        corners = inner.apply(ops.DynamicSlice((rows_at_once,)), corners, start)
        patches = _gathered_patches(inner, pixels, corners, offsets)
        part = _multiply(inner, patches, weights, op.element)
        return [inner.apply(ops.DynamicUpdateSlice(), *done, part, start, inner.constant(0, I32))]

    blank = build.full(node.type.with_shape((rows, outputs)), 0)
    steps = -(-rows // rows_at_once)
    (product,) = repeat(build, steps, [blank], (pixels, corners, offsets, weights), step)
    return build.reshape(product, node.type.shape)


def _grid(build: Builder, shape: Sequence[int], steps: Sequence[int]) -> Value:
    """The flat i32 vector of `sum(index[d] * steps[d])` for each index of `shape`."""
    total = build.broadcast_to(build.constant(0, I32), shape)
    for axis, step in enumerate(steps):
        if shape[axis] > 1:
            total = build.add(total, scaled(build, build.iota(shape, I32, axis), step))
    return flatten(build, total)


def _sliced_patches(
    build: Builder, image: Value, window: Sequence[WindowAxis], counts: Sequence[int]
) -> Value:
    """The windows as [result position, place in the window, feature]."""
    columns = []
    for tap in window_taps(window, counts):
        bounds = map(slice.indices, (slice(None), *tap, slice(None)), image.shape)
        column = build.slice(image, *zip(*bounds))
        columns.append(build.reshape(column, (math.prod(column.shape[:-1]), 1, image.shape[-1])))
    return build.concatenate(columns, 1)


def _gathered_patches(build: Builder, pixels: Value, corners: Value, offsets: Value) -> Value:
    shape = corners.shape + offsets.shape
    at = build.add(build.broadcast_in_dim(corners, shape, (0,)), build.broadcast_to(offsets, shape))
    patches = build.apply(ops.Take(), pixels, flatten(build, at))
    return build.reshape(patches, (*shape, pixels.shape[1]))


def _multiply(build: Builder, patches: Value, weights: Value, element: ElementType) -> Value:
    """[row, place, feature] times [group, place and group feature, group output]: [row, output]."""
    (rows, taps, features), groups = patches.shape, weights.shape[0]
    grouped = build.reshape(patches, (rows, taps, groups, features // groups))
    by_group = merge_axes(build, grouped, (2,), (0,), (1, 3))
    product = build.apply(ops.DotGeneral((0,), (0,), (2,), (1,), element), by_group, weights)
    return merge_axes(build, product, (1,), (0, 2))


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {
    ops.Convolution: (
        sum_of_no_products,
        convolve_by_overlap_add,
        convert_to_one_element_type,
        count_true_products,
        make_convolution_plain,
        convolve_by_patches,
    )
}
