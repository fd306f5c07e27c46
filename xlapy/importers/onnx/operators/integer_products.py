"""Products of 8-bit integers with zero points, which reach a backend as 8-bit products.

A factor less its zero point needs nine bits. So the product is taken of the integers as they are
stored: `sum((a - y) * (b - z)) = sum(a * b) - y * sum(b - z) - z * sum(a)`. Both sides wrap around
alike in i32, so the result is exact.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xlapy.importers.onnx.operators.blocks import derived
from xlapy.importers.onnx.operators.convolution import window_axes
from xlapy.importers.tracing.tensor import Tensor, broadcast_shapes, require
from xlapy.ir import I8, I32, U8, Array, ops
from xlapy.ir.sizes import is_same
from xlapy.passes.packing import derive_from, known_array


def are_bytes(*factors: Tensor) -> bool:
    return all(each.element in (I8, U8) for each in factors)


def multiply(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """NumPy's matmul. A zero point is one number, or one for each row of `a` or column of `b`."""
    require(a.rank and b.rank, "it cannot multiply scalars")
    if a.rank == 1:
        return multiply(a.unsqueeze(0), b, a_zero, b_zero).squeeze(-min(b.rank, 2))
    if b.rank == 1:
        return multiply(a, b.unsqueeze(1), a_zero, b_zero).squeeze(-1)
    a_zero, b_zero = _zero_point(a_zero, a, -2, [-1]), _zero_point(b_zero, b, -1, [-2])
    b, b_zero = _as_signed(b, b_zero)
    if b.rank == 2:
        total = a.op(ops.DotGeneral((), (), (a.rank - 1,), (0,), I32), b)
    else:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        left, right = (each.broadcast_to(batch + each.shape[-2:]) for each in (a, b))
        outer = range(len(batch))
        total = left.op(ops.DotGeneral(outer, outer, (len(batch) + 1,), (len(batch),), I32), right)
    if a_zero is not None:
        total -= a_zero * _centred_sums(b, b_zero, [b.rank - 2])
    return total if b_zero is None else total - b_zero * a.to(I32).sum([-1])


def convolve(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    *,
    group: int,
    **attributes: Any,
) -> Tensor:
    """`w_zero` is one number, or one for each output channel."""
    axes = window_axes(x.shape[2:], **{**attributes, "kernel_shape": w.shape[2:]})
    window = range(1, w.rank)
    x_zero, w_zero = _zero_point(x_zero, x, 0, range(x.rank)), _zero_point(w_zero, w, 0, window)
    w, w_zero = _as_signed(w, w_zero)
    low, high = [axis.low for axis in axes], [axis.high for axis in axes]
    none, ones, order = [0] * len(axes), [1] * len(axes), range(x.rank)
    if x_zero is not None:
        # What lies outside the image stands for 0, which is stored as the zero point.
        if not all(is_same(each, 0) for each in low + high):
            x = x.op(ops.Pad([0, 0, *low], [0, 0, *high], [0] * x.rank), x_zero.to(x.element))
        low = high = none
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    op = ops.Convolution(
        strides, low, high, ones, dilations, [False] * len(axes), order, order, order, group, 1, I32
    )
    total = x.op(op, w)
    if x_zero is not None:
        total -= x_zero * _centred_sums(w, w_zero, window).along(1, x.rank)
    if w_zero is None:
        return total
    by_group = x.op(op, w.like(np.ones((group, *w.shape[1:]), np.int8), I8))
    channels = w.shape[0]
    if group not in (1, channels):
        by_group = by_group.take(1, np.arange(channels) // (channels // group))
    return total - w_zero.along(1, x.rank) * by_group


def _zero_point(zero: Tensor | None, x: Tensor, axis: int, depth: Sequence[int]) -> Tensor | None:
    """In i32, shaped to fit `x`. None if it is known to be 0."""
    if zero is None:
        return None
    require(zero.element == x.element, f"a zero point of {x.element} cannot be {zero.element}")
    if zero.size == 1:
        zero = zero.reshape(())
    else:
        given = list(zero.shape)
        zero = zero.along(x.axis(axis), x.rank) if zero.rank == 1 else zero
        zero = zero.reshape((1,) * (x.rank - zero.rank) + zero.shape)
        fits = zero.rank == x.rank and broadcast_shapes(zero.shape, x.shape) == x.shape
        fits = fits and all(zero.shape[each] == 1 for each in depth)
        require(fits, f"zero points of shape {given} do not fit a factor of {list(x.shape)}")
    known = known_array(zero.value)
    if known is None:
        return zero.to(I32)
    return zero.like(known, I32) if known.any() else None


def _as_signed(weights: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Constant weights in i8, as instructions want them, and with no zero point if they fit so."""
    stored = known_array(weights.value)
    if stored is None or not stored.size:
        return weights, zero

    def less(amount: Array) -> Tensor:
        how = "less", amount.shape, amount.tobytes()
        return derived(weights, how, lambda x: (x - amount.astype(x.dtype)).view(np.int8))

    if zero is not None and (known := known_array(zero.value)) is not None:
        shape = (1,) * (stored.ndim - known.ndim) + known.shape
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
        least, most = derive_from(
            weights.value,
            ("ends", axes),
            lambda x: np.stack([x.min(axes, keepdims=True), x.max(axes, keepdims=True)]),
        )
        if (least - known).min() >= -128 and (most - known).max() <= 127:
            return less(known), None
    if weights.element == I8:
        return weights, zero
    return less(np.array(128)), weights.like(-128, I32) if zero is None else zero - 128


def _centred_sums(x: Tensor, zero: Tensor | None, axes: Sequence[int]) -> Tensor:
    """The sums of `x - zero` along `axes`, which are kept."""
    if known_array(x.value) is None:
        sums = x.to(I32).sum(axes)
    else:
        along = tuple(axes)
        sums = derived(x, ("sums", along), lambda each: each.sum(along, np.int32, keepdims=True))
    return sums if zero is None else sums - zero * math.prod(x.shape[axis] for axis in axes)
