"""Chooses scales and zero points, for activations from a profile and for weights from values."""

from __future__ import annotations

import numpy as np

from xlapy.ir import F32, Array, QuantizedType, Value
from xlapy.passes.packing import derive_from, known_array
from xlapy.passes.products import along
from xlapy.quantize.histogram import Histogram
from xlapy.quantize.options import QuantizeOptions

#: Two scales this small still have a product that is a normal f32.
_LEAST_SCALE = 2.0**-50
#: How much finer one channel's scale may be than the coarsest.
_CHANNEL_SPREAD = 2.0**-16


def _usable(scales: Array, options: QuantizeOptions) -> Array:
    """As f32 holds them. A range of only zeros may take any scale, and takes the least."""
    scales = np.maximum(scales, _LEAST_SCALE)
    if options.schema == "power-of-two":
        scales = np.exp2(np.ceil(np.log2(scales)))
    return np.asarray(scales.astype(np.float32), np.float64)


def calibrated_range(histogram: Histogram, options: QuantizeOptions) -> tuple[float, float]:
    """It always holds zero, so that padding and relu are exact."""
    low, high = histogram.low, histogram.high
    if options.method == "percentile":
        low, high = histogram.percentile_range(options.percentile)
    elif options.method == "kl":
        one_sided = options.schema == "asymmetric" and (low >= 0 or high <= 0)
        low, high = histogram.kl_range(1 << (options.bits - 1 + one_sided))
    if low == high == 0:  # Clipping must not take away every value that is not zero.
        low, high = histogram.low, histogram.high
    return (min(low, 0.0), max(high, 0.0)) if low or high else (-1.0, 1.0)


def activation_type(
    span: tuple[float, float], options: QuantizeOptions, symmetric: bool = False
) -> QuantizedType:
    (low, high), (least, greatest) = span, options.storage.integer_range
    if symmetric or options.schema != "asymmetric":
        scales = _usable(np.array([max(-low, high) / greatest]), options)
        return QuantizedType(options.storage, F32, scales, [0])
    scales = _usable(np.array([(high - low) / (greatest - least)]), options)
    zero_point = min(least + round(-low / scales[0]), greatest)
    return QuantizedType(options.storage, F32, scales, [zero_point])


def quantize_weights(
    weights: Value, axis: int | None, options: QuantizeOptions, least: Array | None = None
) -> tuple[Array, QuantizedType]:
    """The integers and their type. The most negative is never used, nor a scale below `least`."""
    array = known_array(weights)
    assert array is not None
    axis = axis if options.per_channel else None
    others = tuple(each for each in range(array.ndim) if each != axis)
    peaks = np.maximum(array.max(others), -array.min(others)).astype(np.float64).reshape(-1)
    greatest = options.storage.integer_range[1]
    peaks = np.maximum(peaks, peaks.max() * _CHANNEL_SPREAD) if peaks.any() else peaks + 1
    floor = 0 if least is None else least.max() if axis is None else least
    scales = _usable(np.maximum(peaks / greatest, floor), options)
    divisor = along(scales.astype(np.float32), axis, array.ndim)

    def make(array: Array) -> Array:
        rounded = np.clip(np.rint(array.astype(np.float32) / divisor), -greatest, greatest)
        return np.asarray(rounded, options.storage.dtype)

    stored = derive_from(weights, (options.storage, axis, scales.tobytes()), make)
    return stored, QuantizedType(options.storage, F32, scales, [0] * len(scales), axis)
