"""Resizing, one axis at a time, by tables of positions and weights.

The tables are worked out in advance, unless a size is open or a crop is computed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from attrs import evolve, frozen

from xlapy.errors import LimitError
from xlapy.importers.onnx.operators.registry import Context, choose, operator
from xlapy.importers.tracing.frame import MAX_KNOWN_SIZE
from xlapy.importers.tracing.interpolation import cubic
from xlapy.importers.tracing.tensor import Tensor, read_sizes, require, where
from xlapy.ir import BOOL, F32, F64, I32, I64, ElementType, ops
from xlapy.ir.sizes import are_sizes, example, is_open, is_same

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda place: (place - 0.5).apply(ops.Ceil()),
    "round_prefer_ceil": lambda place: (place + 0.5).floor(),
    "floor": Tensor.floor,
    "ceil": lambda place: place.apply(ops.Ceil()),
}
#: The greatest relative error of a number that was rounded to f32.
_F32_ROUNDING = 2.0**-24
#: An f32 whose numerator is below this, such as 3 or 0.75, is taken to be exact.
_FEW_DIGITS = 1 << 12
#: In these modes a place depends on the length of the axis.
_FROM_THE_ENDS = ("align_corners", "tf_crop_and_resize")


@frozen
class _Stretch:
    axis: int
    length: int
    size: int
    #: A fraction if the node gives sizes, or else the f32 that it gives. None if it is open.
    scale: Fraction | float | None
    #: The part of the axis to read, as fractions of it in f64. None is all of it.
    region: tuple[Tensor, Tensor] | None

    @property
    def is_open(self) -> bool:
        """Whether its tables differ from call to call."""
        ends = [each.build.frame.folded(each.value) for each in self.region or ()]
        return is_open(self.length) or is_open(self.size) or any(end is None for end in ends)

    def shrinkage(self) -> float:
        """The scale, if that is under 1, and otherwise 1."""
        if self.scale is None:
            return self.size / self.length if self.size < self.length else 1
        return min(float(self.scale), 1)

    def sources(self, x: Tensor, mode: str) -> Tensor:
        """Where on the input each output element lies.

        Each place is one quotient, so one that is a whole number or a half comes out exactly.
        """
        if example(self.size) > MAX_KNOWN_SIZE:
            raise LimitError(f"a resized axis may have at most {MAX_KNOWN_SIZE} elements")
        index = x.iota(self.size, F64)
        start, end = self.region or (index.like(0), index.like(1))
        ratio = (self.size, self.length) if self.scale is None else self.scale.as_integer_ratio()
        outputs, inputs = (index.like(x if is_open(x) else float(x)) for x in ratio)
        size, last = index.like(self.size), index.like(self.length - 1)
        centre, steps = index + 0.5, (size - 1).maximum(1)

        def half_pixel() -> Tensor:
            return (centre * inputs - outputs / 2) / outputs

        def cropped() -> Tensor:
            step = where(size > 1, index, centre)
            return (start * (steps - step) + end * step) * last / steps

        formulas: dict[str, Callable[[], Tensor]] = {
            "half_pixel": half_pixel,
            "half_pixel_symmetric": lambda: (
                ((centre - size / 2) * inputs + outputs * last / 2) / outputs
            ),
            "pytorch_half_pixel": lambda: where(size > 1, half_pixel(), index),
            "align_corners": lambda: index * last / steps,
            "asymmetric": lambda: index * inputs / outputs,
            "tf_half_pixel_for_nn": lambda: centre * inputs / outputs,
            "tf_crop_and_resize": cropped,
        }
        return self._settled(choose("coordinate_transformation_mode", mode, formulas)(), mode)

    def _settled(self, places: Tensor, mode: str) -> Tensor:
        """Move each place onto a pixel or a tie, if only the rounding of an f32 keeps it off.

        A scale of 1/3 is stored a little too large, which puts output 1 at 2.9999999, not at 3.
        """
        is_exact = (
            not isinstance(self.scale, float) or self.scale.as_integer_ratio()[0] < _FEW_DIGITS
        )
        magnitude = places.like(self.length)
        if mode == "tf_crop_and_resize":
            magnitude *= Tensor.maximum(*map(abs, self.region)) if self.region else 1
        elif is_exact or mode == "align_corners":
            return places
        elif mode != "half_pixel_symmetric":
            magnitude = abs(places) + 0.5
        nearby = (2 * places).rint() / 2
        return where(abs(places - nearby) <= magnitude * _F32_ROUNDING, nearby, places)

    def table(self, numbers: Tensor, element: ElementType) -> Tensor:
        if self.is_open:
            return numbers.to(element)
        return numbers.like(numbers.to(F64).known(), element)


def _floats(values: Tensor | Sequence[float] | None) -> list[float]:
    if isinstance(values, Tensor):
        return [float(each) for each in values.known().ravel()] if values.size else []
    return list(values or ())


def _stretches(
    x: Tensor,
    roi: list[Tensor],
    scales: list[float],
    sizes: list[int],
    axes: Sequence[int],
    policy: str,
) -> list[_Stretch]:
    lengths = [x.shape[axis] for axis in axes]
    require(len(sizes or scales) == len(axes), f"it needs {len(axes)} scales or sizes")
    require(are_sizes(sizes), "a size cannot be negative")
    require(min(scales, default=1) > 0, "a scale must be above 0")
    ratios: Sequence[Fraction | float | None] = scales
    policies: dict[str, Any] = {"stretch": None, "not_larger": min, "not_smaller": max}
    if not sizes:
        sizes = [_scaled(x, length, scale) for length, scale in zip(lengths, scales)]
    elif pick := choose("keep_aspect_ratio_policy", policy, policies):
        ratio = pick(_ratio(int(size), int(length)) for size, length in zip(sizes, lengths))
        ratios, sizes = [ratio] * len(axes), [int(int(n) * ratio + Fraction(1, 2)) for n in lengths]
    else:
        ratios = list(map(_ratio, sizes, lengths))
    regions = zip(roi, roi[len(axes) :]) if roi else [None] * len(axes)
    stretches = map(_Stretch, axes, lengths, sizes, ratios, regions)
    # Shrinking first leaves less for the other axes to do.
    return sorted(stretches, key=lambda x: x.scale or example(x.size) / max(example(x.length), 1))


def _scaled(x: Tensor, length: int, scale: float) -> int:
    """The product in f32, rounded down. One with a whole scale is exact for any size allowed."""
    if scale.is_integer():
        return length * int(scale)
    return read_sizes((x.like(length, F32) * scale).to(I64))[0]


def _ratio(size: int, length: int) -> Fraction | None:
    """None unless it is the same for every value of the open sizes."""
    ratio = Fraction(example(size), example(length)) if example(length) else Fraction(1)
    is_fixed = is_same(size * ratio.denominator, length * ratio.numerator)
    return ratio if is_fixed or not (is_open(size) or is_open(length)) else None


def _nearest(x: Tensor, stretch: _Stretch, mode: str, rounding: str) -> Tensor:
    def chosen(each: _Stretch) -> Tensor:
        places = choose("nearest_mode", rounding, _ROUNDINGS)(each.sources(x, mode))
        return places.clip(0, each.length - 1)

    axis, length, probe = stretch.axis, stretch.length, stretch
    repeats = example(stretch.size) // max(example(length), 1)
    # Where the places do not depend on the length, a short axis shows the pattern of them all.
    if stretch.is_open and stretch.scale == repeats and mode not in _FROM_THE_ENDS:
        probe = evolve(stretch, length=3, size=3 * repeats)
    repeated = None if probe.is_open else np.arange(int(probe.length)).repeat(repeats)
    if repeated is None or not np.array_equal(chosen(probe).known(), repeated):
        return x.take(axis, stretch.table(chosen(stretch), I32))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    spread = x.unsqueeze(axis + 1).broadcast_to((*before, length, repeats, *after))
    return spread.reshape((*before, length * repeats, *after))


def _blend(
    x: Tensor, stretch: _Stretch, mode: str, a: float | None, squeeze: float, exclude_outside: int
) -> Tensor:
    """Linear interpolation, or cubic with coefficient `a`. `squeeze` under 1 widens the filter."""
    reach, places = math.ceil((1 if a is None else 2) / squeeze), stretch.sources(x, mode)
    taps = places.floor() + (x.iota(2 * reach, F64) + (1 - reach)).unsqueeze(1)
    distance, axis = abs(taps - places) * squeeze, stretch.axis
    weights = (1 - distance).maximum(0) if a is None else cubic(distance, a)
    if exclude_outside:
        weights = where((taps >= 0) & (taps < stretch.length), weights, 0)
    total = weights.sum([0])
    weights = stretch.table(weights / where(total.equals(0), 1, total), x.element)
    taps = stretch.table(taps.clip(0, stretch.length - 1), I32)
    if reach > 2:
        table = weights.reshape((*weights.shape, *[1] * (x.rank - 1 - axis)))
        return (x.take(axis, taps) * table).sum([axis], keep=False)
    terms = [
        x.take(axis, stretch.table(taps.at(0, tap), I32))
        * stretch.table(weights.at(0, tap), x.element).along(axis, x.rank)
        for tap in range(2 * reach)
    ]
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
    transform = coordinate_transformation_mode
    crops = transform == "tf_crop_and_resize"
    chosen = [x.axis(axis) for axis in axes or range(x.rank)]
    wanted = read_sizes(sizes) if sizes is not None and sizes.size else []
    factors = _floats(None if wanted else scales)
    region = [roi.to(F64).at(0, at) for at in range(roi.size)] if crops and roi is not None else []
    y = x if mode == "nearest" else x.widened()
    if mode != "nearest" and not x.element.is_float:
        y = x.to(F32 if x.element.bits <= 16 else F64)
    outside = []
    for stretch in _stretches(x, region, factors, wanted, chosen, keep_aspect_ratio_policy):
        is_whole = all(map(Tensor.is_constant, stretch.region or (), (0, 1)))
        if stretch.scale == 1 and is_whole:
            continue
        if is_same(stretch.size, 0):
            y = y.slice(stretch.axis, 0, 0)
            continue
        if mode == "nearest":
            rounding = nearest_mode or ("ceil" if stretch.shrinkage() < 1 else "floor")
            y = _nearest(y, stretch, transform, rounding)
        else:
            squeeze = stretch.shrinkage() if antialias else 1
            y = _blend(y, stretch, transform, a, squeeze, exclude_outside)
        if crops:
            places = stretch.sources(x, transform)
            beyond = (places < 0) | (places > stretch.length - 1)
            outside.append(stretch.table(beyond, BOOL).along(stretch.axis, x.rank))
    for mask in outside:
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
