"""Recipes for the ops of quantized models, and a small model made of them."""

from __future__ import annotations

from functools import partial

import numpy as np

from xlapy.ir import F32, I8, I16, I32, I64, U8, ElementType, QuantizedType, Value, ops
from xlapy.ir.ops.quantized import NARROW_MULTIPLIER_BITS, ROUNDINGS
from xlapy_conformance.strategies import groups
from xlapy_conformance.strategies.draft import Draft, Recipe
from xlapy_conformance.strategies.folds import max_pool

_STORAGE = (I8, U8, I16)


def _storage(draft: Draft) -> ElementType:
    return draft.choose.one_of([each for each in _STORAGE if each in draft.elements] or [I32])


def _channels(draft: Draft, x: Value) -> tuple[int | None, int]:
    """An axis and its size, or no axis and 1."""
    axes = [axis for axis, size in enumerate(x.shape) if 0 < size <= 300]
    axis = draft.choose.one_of([None, *axes])
    return axis, 1 if axis is None else x.shape[axis]


def _quantized_type(draft: Draft, x: Value, storage: ElementType) -> QuantizedType:
    (axis, count), random = _channels(draft, x), draft.random()
    # A power of two makes exact ties, which must go to the even integer.
    exponents = random.uniform(-6, 1, count)
    scales = np.exp2(exponents if draft.choose.chance() else np.rint(exponents))
    low, high = storage.integer_range
    has_zero_point = storage != I32 and draft.choose.chance()
    zero_points = random.integers(low + 1, high, count) * has_zero_point
    limits = low + (storage.is_signed and draft.choose.chance(4)), high
    return QuantizedType(storage, F32, scales, zero_points, axis, limits)


def _quantize(
    kind: type[ops.UniformQuantize | ops.QuantizeLinear], draft: Draft, x: Value
) -> Value:
    return draft.build.apply(kind(_quantized_type(draft, x, _storage(draft))), x)


def _dequantize(draft: Draft, x: Value) -> Value:
    return draft.build.apply(ops.UniformDequantize(_quantized_type(draft, x, x.element)), x)


def _rescale(draft: Draft, x: Value) -> Value:
    choose, (axis, count), element = draft.choose, _channels(draft, x), _storage(draft)
    is_wide = I64 in draft.elements and choose.chance(3)
    bits = choose.one_of((31, 24, 8)) if is_wide else NARROW_MULTIPLIER_BITS
    random, (low, high) = draft.random(), (I16 if element == I32 else element).integer_range
    multipliers = random.integers(1 << (bits - 1), 1 << bits, count)
    if choose.chance(3):
        multipliers = np.full(count, 1 << (bits - 1))
    shifts = bits + choose.one_of((1, 0, -3, 8, 23)) + random.integers(0, 3, count)
    zero_point = int(random.integers(low, high)) * choose.chance()
    limits = zero_point if choose.chance(3) else low, high
    rounding = choose.one_of(ROUNDINGS) if is_wide else "half_up"
    op = ops.Rescale(multipliers, shifts, axis or 0, zero_point, *limits, element, rounding)
    return draft.build.apply(op, x)


def quantized_network(draft: Draft) -> list[Value]:
    """As the quantizer writes it. Every integer must be exact."""
    build, random = draft.build, draft.random()
    batch, channels = draft.choose.integer(1, 3), draft.choose.integer(1, 33, (5, 16, 17, 33))

    def weights(*shape: int) -> Value:
        return build.constant(random.integers(-127, 128, shape), I8)

    def biased(total: Value) -> Value:
        bias = build.constant(random.integers(-9999, 9999, total.shape[-1]), I32)
        return build.add(total, build.broadcast_to(bias, total.shape))

    def rescaled(total: Value) -> Value:
        multipliers = random.integers(1 << 14, 1 << 15, channels)
        return build.apply(ops.Rescale(multipliers, [24] * channels, 3, -9, -9, 127, I8), total)

    def convolved(image: Value, groups: int) -> Value:
        ones, none, layout = (1, 1), (0, 0), ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
        op = ops.Convolution(ones, none, none, ones, ones, none, *layout, groups, 1, I32)
        padded = build.pad(image, -9, (0, 1, 1, 0), (0, 1, 1, 0))
        return biased(build.apply(op, padded, weights(3, 3, image.shape[3] // groups, channels)))

    # Extremes side by side overflow any kernel that adds pairs of products in 16 bits.
    pixels = random.choice([-128, 127, -128, 127, 0, 55], (batch, 8, 6, 3)).astype(np.int8)
    first = rescaled(convolved(draft.bind(pixels), 1))
    residual = build.multiply(build.convert(first, I32), 300)
    second = rescaled(build.add(convolved(first, channels), residual))
    pooled, dense = max_pool(build, second), ops.DotGeneral((), (), [1], [0], I32)
    flat = build.reshape(pooled, (batch, 12 * channels))
    return [pooled, biased(build.apply(dense, flat, weights(12 * channels, 10)))]


RECIPES = (
    Recipe("uniform_quantize", partial(_quantize, ops.UniformQuantize), only=(F32,)),
    Recipe("quantize_linear", partial(_quantize, ops.QuantizeLinear), only=(F32,)),
    Recipe("quantized", groups.apply_each, only=(I8, U8), first=groups.image),
    Recipe("uniform_dequantize", _dequantize, only=(*_STORAGE, I32)),
    Recipe("rescale", _rescale, only=(I32,)),
)
