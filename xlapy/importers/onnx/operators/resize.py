"""Resizing, one axis at a time, with tables of positions and weights worked out in advance."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from attrs import frozen

from xlapy.errors import LimitError
from xlapy.importers.onnx.operators.registry import Context, choose, operator
from xlapy.importers.tracing.frame import MAX_KNOWN_SIZE
from xlapy.importers.tracing.tensor import Tensor, read_sizes, require, where
from xlapy.ir import BOOL, F32, F64, Array, ops

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
#: The greatest relative error of a number that was rounded to f32.
_F32_ROUNDING = 2.0**-24
#: An f32 whose numerator is below this, such as 3 or 0.75, is taken to be exact.
_FEW_DIGITS = 1 << 12


@frozen
class _Stretch:
    axis: int
    length: int
    size: int
    #: A fraction if the node gives sizes, or else the f32 that it gives.
    scale: Fraction | float
    #: The part of the axis to read, as fractions of it.
    region: tuple[float, float]

    def sources(self, mode: str) -> Array:
        """Where on the input each output element lies.

        Each place is one quotient, so one that is a whole number or a half comes out exactly.
        """
        if self.size > MAX_KNOWN_SIZE:
            raise LimitError(f"a resized axis may have at most {MAX_KNOWN_SIZE} elements")
        index, (start, end), last = np.arange(float(self.size)), self.region, self.length - 1
        outputs, inputs = map(float, self.scale.as_integer_ratio())
        centre, steps = index + 0.5, max(self.size - 1, 1)
        half_pixel = (centre * inputs - outputs / 2, outputs)
        from_middle = (centre - self.size / 2) * inputs
        crop_step = index if self.size > 1 else centre
        quotients = {
            "half_pixel": half_pixel,
            "half_pixel_symmetric": (from_middle + outputs * last / 2, outputs),
            "pytorch_half_pixel": half_pixel if self.size > 1 else (index, 1),
            "align_corners": (index * last, steps),
            "asymmetric": (index * inputs, outputs),
            "tf_half_pixel_for_nn": (centre * inputs, outputs),
            "tf_crop_and_resize": ((start * (steps - crop_step) + end * crop_step) * last, steps),
        }
        return np.asarray(np.divide(*choose("coordinate_transformation_mode", mode, quotients)))

    def settled(self, places: Array, mode: str) -> Array:
        """Move each place onto a pixel or a tie, if only the rounding of an f32 keeps it off.

        A scale of 1/3 is stored a little too large, which puts output 1 at 2.9999999, not at 3.
        """
        is_exact = (
            isinstance(self.scale, Fraction) or self.scale.as_integer_ratio()[0] < _FEW_DIGITS
        )
        if mode == "tf_crop_and_resize":
            magnitude: Array | float = max(map(abs, self.region)) * self.length
        elif is_exact or mode == "align_corners":
            return places
        else:
            magnitude = self.length if mode == "half_pixel_symmetric" else abs(places) + 0.5
        nearby = np.round(2 * places) / 2
        return np.where(abs(places - nearby) <= magnitude * _F32_ROUNDING, nearby, places)


def _floats(values: Tensor | Sequence[float] | None) -> list[float]:
    if isinstance(values, Tensor):
        return [float(each) for each in values.known().ravel()] if values.size else []
    return list(values or ())


def _stretches(
    x: Tensor,
    roi: list[float],
    scales: list[float],
    sizes: list[int],
    axes: Sequence[int],
    policy: str,
) -> list[_Stretch]:
    lengths = [x.shape[axis] for axis in axes]
    require(len(sizes or scales) == len(axes), f"it needs {len(axes)} scales or sizes")
    require(min(sizes, default=0) >= 0, "a size cannot be negative")
    require(min(scales, default=1) > 0, "a scale must be above 0")
    ratios: Sequence[Fraction | float] = scales
    if not sizes:
        sizes = [int(np.float32(length) * np.float32(s)) for length, s in zip(lengths, scales)]
    else:
        ratios = [Fraction(size, length) if length else 1.0 for size, length in zip(sizes, lengths)]
        policies: dict[str, Any] = {"stretch": None, "not_larger": min, "not_smaller": max}
        if pick := choose("keep_aspect_ratio_policy", policy, policies):
            ratios = [pick(ratios)] * len(axes)
            sizes = [int(length * ratios[0] + Fraction(1, 2)) for length in lengths]
    regions = zip(roi, roi[len(axes) :]) if roi else [(0.0, 1.0)] * len(axes)
    stretches = map(_Stretch, axes, lengths, sizes, ratios, regions)
    # Shrinking first leaves less for the other axes to do.
    return sorted(stretches, key=lambda stretch: stretch.scale)


def _nearest(x: Tensor, axis: int, places: Array) -> Tensor:
    length = x.shape[axis]
    chosen, repeats = np.clip(places, 0, length - 1).astype(np.int64), len(places) // max(length, 1)
    if not np.array_equal(chosen, np.arange(length).repeat(repeats)):
        return x.take(axis, chosen)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    spread = x.unsqueeze(axis + 1).broadcast_to((*before, length, repeats, *after))
    return spread.reshape((*before, length * repeats, *after))


def cubic_near(distance: Any, a: float) -> Any:
    """Keys's cubic kernel, up to a distance of 1."""
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def cubic_far(distance: Any, a: float) -> Any:
    """Keys's cubic kernel, at distances from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * a


def _blend(
    x: Tensor, axis: int, places: Array, a: float | None, squeeze: float, exclude_outside: int
) -> Tensor:
    """Linear interpolation, or cubic with coefficient `a`. `squeeze` under 1 widens the filter."""
    reach, length = math.ceil((1 if a is None else 2) / squeeze), x.shape[axis]
    taps = np.floor(places).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, np.newaxis]
    distance = np.abs(taps - places) * squeeze
    if a is None:
        weights = np.maximum(1 - distance, 0)
    else:
        weights = np.where(
            distance <= 1, cubic_near(distance, a), cubic_far(distance, a) * (distance < 2)
        )
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < length))
    weights = weights / np.where(weights.sum(0) == 0, 1, weights.sum(0))
    taps = np.clip(taps, 0, length - 1)
    if len(taps) > 4:
        table = x.like(weights).reshape((*weights.shape, *[1] * (x.rank - 1 - axis)))
        return (x.take(axis, taps) * table).sum([axis], keep=False)
    terms = [x.take(axis, tap) * x.like(w).along(axis, x.rank) for tap, w in zip(taps, weights)]
    return functools.reduce(Tensor.__add__, terms)


def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | Sequence[float] | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    a = choose("mode", mode, {"nearest": None, "linear": None, "cubic": cubic_coeff_a})
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    chosen = [x.axis(axis) for axis in axes or range(x.rank)]
    wanted = read_sizes(sizes) if sizes is not None and sizes.size else []
    region, factors = _floats(roi if crops else None), _floats(None if wanted else scales)
    y = x if mode == "nearest" else x.widened()
    if mode != "nearest" and not x.element.is_float:
        y = x.to(F32 if x.element.bits <= 16 else F64)
    outside = []
    for stretch in _stretches(x, region, factors, wanted, chosen, keep_aspect_ratio_policy):
        if stretch.scale == 1 and stretch.region == (0, 1):
            continue
        if not stretch.size:
            y = y.slice(stretch.axis, 0, 0)
            continue
        places = stretch.sources(coordinate_transformation_mode)
        places = stretch.settled(places, coordinate_transformation_mode)
        if mode == "nearest":
            rounding = nearest_mode or ("ceil" if stretch.scale < 1 else "floor")
            y = _nearest(y, stretch.axis, choose("nearest_mode", rounding, _ROUNDINGS)(places))
        else:
            squeeze = min(float(stretch.scale), 1) if antialias else 1
            y = _blend(y, stretch.axis, places, a, squeeze, exclude_outside)
        beyond = (places < 0) | (places > stretch.length - 1)
        outside.append(x.like(beyond, BOOL).along(stretch.axis, x.rank))
    for mask in outside if crops else ():
        y = where(mask, extrapolation_value, y)
    return (
        y if y.element == x.element or x.element.is_float else y.apply(ops.RoundNearestEven())
    ).to(x.element)


@operator("Resize")
def resize(x: Tensor, *others: Tensor | None, node: Context, **attributes: Any) -> Tensor:
    # Opset 10 has no roi.
    return _resize(x, *((None, *others) if node.opset < 11 else others), **attributes)


@operator("Upsample")
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str) -> Tensor:
    return _resize(x, None, scales, mode=mode)
