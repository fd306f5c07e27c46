"""Lowers a transposed convolution to a matrix product and an overlap-add, which skip its zeros.

Each pixel times the whole kernel is a patch of the result. Neighbouring pixels' patches lie
`lhs_dilation` apart, and are added where they overlap.
"""

from __future__ import annotations

import math
from typing import cast

from xlapy.ir import Builder, Node, Value, ops
from xlapy.ir.ops.contraction import pick
from xlapy.ir.ops.convolution import inverse_permutation
from xlapy.ir.ops.window import WindowAxis
from xlapy.passes.lowering.arranging import merge_axes, pad_axes, stored
from xlapy.passes.rewrite import Replacement

#: Fewer multiplications than this do not repay the further kernels.
_MIN_PRODUCTS = 1 << 16
#: An axis this long fills a vector.
_LONG_AXIS = 8
#: At most so many shifted parts are added at once.
_MAX_TERMS = 8


def is_mostly_zeros(node: Node) -> bool:
    """Whether it is a large convolution whose windows hold far more holes and padding than data."""
    op = node.op
    if not isinstance(op, ops.Convolution) or op.batch_group_count > 1:
        return False
    image, kernel = node.operands
    pixels, places = pick(image.shape, op.input_axes[2:]), pick(node.type.shape, op.output_axes[2:])
    is_large = math.prod(places) * image.shape[op.input_axes[0]] * kernel.type.size >= _MIN_PRODUCTS
    # Padding alone may double the places, as a full correlation does.
    least_spread = 1.5 if max(op.lhs_dilation, default=1) > 1 else 2.5
    return is_large and 0 < least_spread * math.prod(pixels) < math.prod(places)


def convolve_by_overlap_add(node: Node, build: Builder) -> Replacement:
    op, (image, kernel) = cast(ops.Convolution, node.op), node.operands
    # A narrow float would be rounded again at each overlap.
    if not is_mostly_zeros(node) or (op.element.is_float and op.element.bits < 32):
        return None
    window, groups = op.window(kernel.shape), op.feature_group_count
    _, features, *counts = pick(node.type.shape, op.output_axes)
    # Vectors run along a patch's rows if those are long enough, and else along the image's.
    features_last = features // groups * window[-1].base_dilation >= _LONG_AXIS
    sums, axes = _patches(build, op, image, kernel, features_last)
    for number, axis in enumerate(window):
        sums = _add_overlaps(
            build, sums, axes.index(f"pixel{number}"), axes.index(f"tap{number}"), axis
        )

    spatial = [[axes.index(f"{kind}{n}") for kind in ("pixel", "tap")] for n in range(len(window))]
    batch_axes, feature_axes = [axes.index("batch")], [axes.index("group"), axes.index("feature")]
    # Otherwise the sums would be fused with the reordering, and each term would be gathered.
    has_rows_of_features = features // groups >= _LONG_AXIS
    if not has_rows_of_features:
        sums = stored(build, sums)
    result = merge_axes(build, sums, batch_axes, *spatial, feature_axes)
    for number, (axis, count) in enumerate(zip(window, counts), 1):
        low, length = axis.low - (axis.span - 1), (count - 1) * axis.stride + 1
        result = pad_axes(build, result, 0, {number: (low, length - low - result.shape[number])})
        result = build.slice_axis(result, number, 0, length, axis.stride)
    last = len(window) + 1
    if has_rows_of_features and op.output_axes[1] != last:
        result = stored(build, result)
    roles = (0, last, *range(1, last))
    return build.transpose(result, pick(roles, inverse_permutation(op.output_axes)))


def _patches(
    build: Builder, op: ops.Convolution, image: Value, kernel: Value, features_last: bool
) -> tuple[Value, list[str]]:
    """Every pixel times every tap, summed over the input features, and the names of its axes."""
    groups, spatial = op.feature_group_count, range(len(op.window_strides))
    batch, _, *lengths = pick(image.shape, op.input_axes)
    features, depth, *sizes = pick(kernel.shape, op.kernel_axes)
    # The last tap of a window is the first of a patch.
    if flips := [axis for axis in op.kernel_axes[2:] if axis not in op.reversed_kernel_axes]:
        kernel = build.apply(ops.Reverse(flips), kernel)
    outputs, inputs, *taps = op.kernel_axes
    kernel = build.transpose(kernel, (inputs, *taps, outputs))
    kernel = build.reshape(kernel, (depth, math.prod(sizes), groups, features // groups))
    kernel = merge_axes(build, kernel, (2,), (0,), (1, 3))
    image = build.transpose(image, (op.input_axes[0], *op.input_axes[2:], op.input_axes[1]))
    image = build.reshape(image, (batch, *lengths, groups, depth))
    of_image = {"batch": batch} | {f"pixel{n}": lengths[n] for n in spatial}
    of_kernel = {f"tap{n}": sizes[n] for n in spatial} | {"feature": features // groups}
    last = image.type.rank - 1
    if not features_last:
        product = ops.DotGeneral((0,), (last - 1,), (1,), (last,), op.element)
        patches, extents = build.apply(product, kernel, image), of_kernel | of_image
    elif groups > 1:
        product = ops.DotGeneral((last - 1,), (0,), (last,), (1,), op.element)
        patches, extents = build.apply(product, image, kernel), of_image | of_kernel
    else:
        # With no batch axis, constant weights can be packed.
        product = ops.DotGeneral((), (), (last,), (0,), op.element)
        weights = build.reshape(kernel, kernel.shape[1:])
        patches, extents = build.apply(product, image, weights), of_image | of_kernel
    return build.reshape(patches, (groups, *extents.values())), ["group", *extents]


def _add_overlaps(build: Builder, patches: Value, pixel: int, tap: int, axis: WindowAxis) -> Value:
    """Along one axis. Afterwards place `i * hop + j` of the sum is at pixel `i` and tap `j`."""
    hop = axis.base_dilation
    parts = -(-axis.span // hop)
    patches = pad_axes(build, patches, 0, {tap: (0, parts * hop - axis.span, axis.dilation - 1)})
    # Each patch is now `parts` hops long, and part `m` belongs `m * shift` pixels further on.
    patches = build.reshape(patches, (*patches.shape[:tap], parts, hop, *patches.shape[tap + 1 :]))
    pixel, shift = pixel + (pixel > tap), 1
    while parts > 1:
        terms = min(parts, _MAX_TERMS)
        left, total = -(-parts // terms), None
        for first in range(terms):
            term = build.slice_axis(patches, tap, first, parts, terms)
            ends = first * shift, (terms - 1 - first) * shift
            term = pad_axes(build, term, 0, {pixel: ends, tap: (0, left - term.shape[tap])})
            total = term if total is None else build.add(total, term)
        assert total is not None
        patches, parts, shift = total, left, shift * terms
    return build.reshape(patches, (*patches.shape[:tap], *patches.shape[tap + 1 :]))
