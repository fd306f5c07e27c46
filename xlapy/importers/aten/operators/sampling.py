"""Reading images at the places that a grid gives, and the gradients of that."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.indexing import put_along, take_along
from xlapy.importers.tracing.interpolation import cubic_weights
from xlapy.importers.tracing.tensor import Tensor, stack, where
from xlapy.ir import BOOL, I32, ops
from xlapy.ir.sizes import maximum

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Taps(NamedTuple):
    """Along one axis. Each is [batch, tap, point]."""

    pixels: Tensor
    weights: Tensor
    #: The weights' derivatives by the grid's coordinate.
    slopes: Tensor


def _brought_inside(
    place: Tensor, size: int, padding: int, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """The place to read instead, and its derivative."""
    slope = place.like(1)
    if padding == _REFLECTION:
        low, extent = (0.0, size - 1) if align_corners else (-0.5, size)
        phase = abs(place - low).apply(ops.Remainder(), maximum(2 * extent, 1))
        is_flipped = phase > extent
        slope = where(is_flipped ^ (place < low), -slope, slope)
        place = where(is_flipped, 2 * extent - phase, phase) + low
    if padding != _ZEROS:
        slope = where((place > 0) & (place < size - 1), slope, 0)
        place = where(place > 0, place.minimum(size - 1), 0)
    return place, slope


def _taps(coordinate: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> _Taps:
    half = coordinate.like(size - 1 if align_corners else size) / 2
    place = (coordinate + 1) * half - (0 if align_corners else 0.5)
    if mode == _CUBIC:
        below, a = place.floor(), -0.75
        t = place - below
        near = (((3 * a + 6) * x - (2 * a + 6)) * x for x in (t, 1 - t))
        far = ((3 * a * x - 10 * a) * x + 8 * a for x in (t + 1, 2 - t))
        slopes = stack([next(far), next(near), -next(near), -next(far)], 1) * half
        around = stack([below + step for step in range(-1, 3)], 1)
        pixels, _ = _brought_inside(around, size, padding, align_corners)
        return _Taps(pixels, stack(cubic_weights(t, a), 1), slopes)
    place, slope = _brought_inside(place.unsqueeze(1), size, padding, align_corners)
    if mode == _NEAREST:
        return _Taps(place.rint(), *[place.like(x).broadcast_to(place.shape) for x in (1, 0)])
    below, step = place.floor(), place.iota(2, place.element).unsqueeze(1)
    weights = where(step > 0, place - below, 1 - (place - below))
    return _Taps(below + step, weights, (slope * half * (2 * step - 1)).broadcast_to(weights.shape))


def _corners(tables: Sequence[Tensor]) -> list[Tensor]:
    """With an axis for the taps of each, so that they broadcast to every corner of a cell."""
    return [
        x.reshape((x.shape[0], 1, *[1] * at, x.shape[1], *[1] * (len(tables) - 1 - at), x.shape[2]))
        for at, x in enumerate(tables)
    ]


def _product(tables: Sequence[Tensor]) -> Tensor:
    return functools.reduce(Tensor.__mul__, _corners(tables))


def _read(
    x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> tuple[list[_Taps], Tensor, Tensor]:
    """The taps, and [batch, channel, *taps, point] of the flat positions and of their pixels."""
    lengths = x.shape[2:]
    points = grid.widened().reshape((grid.shape[0], math.prod(grid.shape[1:-1]), len(lengths)))
    taps = [
        _taps(points.at(2, len(lengths) - 1 - at), size, mode, padding, align_corners)
        for at, size in enumerate(lengths)
    ]
    places, is_inside = x.like(0, I32), x.like(True, BOOL)
    for pixels, size in zip(_corners([each.pixels for each in taps]), lengths):
        is_inside &= (pixels >= 0) & (pixels < size)
        places = places * size + pixels.to(I32)
    # Writing to a position past the end is skipped.
    places = where(is_inside, places, math.prod(lengths))
    places = places.broadcast_to((*x.shape[:2], *places.shape[2:]))
    found = take_along(x.widened().flatten(2), 2, places.flatten(2)).reshape(places.shape)
    return taps, places, where(is_inside, found, 0)


@aten("grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback")
def grid_sample(
    x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, *, node: Call
) -> Tensor:
    taps, _, pixels = _read(x, grid, mode, padding, align_corners)
    blend = pixels * _product([each.weights for each in taps])
    return blend.sum(range(2, x.rank), keep=False).reshape(node.shape)


@aten(
    "grid_sampler_2d_backward", "grid_sampler_3d_backward", "_grid_sampler_2d_cpu_fallback_backward"
)
def grid_sample_backward(
    gradient: Tensor,
    x: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    align_corners: bool,
    wanted: Sequence[bool] = (True, True),
) -> tuple[Tensor | None, Tensor]:
    taps, places, pixels = _read(x, grid, mode, padding, align_corners)
    gradient = gradient.widened().reshape((*x.shape[:2], *[1] * len(taps), places.shape[-1]))
    of_weights = (pixels * gradient).sum([1])
    of_axes = [
        (of_weights * _product([each.slopes if each is own else each.weights for each in taps]))
        for own in reversed(taps)
    ]
    of_grid = stack([each.sum(range(1, x.rank), keep=False) for each in of_axes], -1)
    shares = (gradient * _product([each.weights for each in taps])).flatten(2)
    blank = shares.like(0).broadcast_to(x.shape).flatten(2)
    of_image = put_along(blank, 2, places.flatten(2), shares, ops.Add()).reshape(x.shape)
    return of_image if wanted[0] else None, of_grid.reshape(grid.shape)
