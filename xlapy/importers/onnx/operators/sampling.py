"""Reading images at positions that are computed at run time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xlapy.errors import UnsupportedError
from xlapy.importers.onnx.operators.convolution import window_axes
from xlapy.importers.onnx.operators.indexing import check_range, gather_nd
from xlapy.importers.onnx.operators.products import matmul
from xlapy.importers.onnx.operators.registry import choose, operator
from xlapy.importers.onnx.operators.resize import cubic_far, cubic_near
from xlapy.importers.tracing.tensor import Tensor, broadcast, ints, require, stack, where
from xlapy.ir import I32, ops

#: Whole-numbered positions along one axis, each with its weight.
_Taps = list[tuple[Tensor, Tensor]]


def _nearest_taps(place: Tensor) -> _Taps:
    return [(place.rint(), place.like(1))]


def _linear_taps(place: Tensor) -> _Taps:
    below = place.floor()
    return [(below, 1 - (place - below)), (below + 1, place - below)]


def _cubic_taps(place: Tensor) -> _Taps:
    below, a = place.floor(), -0.75
    t = place - below
    weights = cubic_far(t + 1, a), cubic_near(t, a), cubic_near(1 - t, a), cubic_far(2 - t, a)
    return [(below + offset, weight) for offset, weight in enumerate(weights, -1)]


_TAPS = {
    "nearest": _nearest_taps,
    "linear": _linear_taps,
    "bilinear": _linear_taps,
    "cubic": _cubic_taps,
    "bicubic": _cubic_taps,
}


def _sample(images: Tensor, image: Tensor, taps: Sequence[_Taps]) -> Tensor:
    """Blend the pixels of `images[image]` that the taps name. Channels come last in the result."""
    pixels, terms = images.move_axis(1, -1), []
    for corner in itertools.product(*taps):
        places = [place.clip(0, size - 1) for (place, _), size in zip(corner, images.shape[2:])]
        coordinates = stack(broadcast(image.to(I32), *[place.to(I32) for place in places]), -1)
        weight = functools.reduce(Tensor.__mul__, [weight for _, weight in corner]).unsqueeze(-1)
        terms.append(where(weight.equals(0), 0, gather_nd(pixels, coordinates) * weight))
    return functools.reduce(Tensor.__add__, terms)


def _zero_outside(taps: _Taps, size: int) -> _Taps:
    return [(tap, where((tap >= 0) & (tap < size), weight, 0)) for tap, weight in taps]


def _reflected(place: Tensor, low: float, high: float) -> Tensor:
    if high == low:
        return place * 0
    phase = abs(place - low).apply(ops.Remainder(), 2 * (high - low))
    return high - abs(phase - (high - low))


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> Tensor:
    choose("padding_mode", padding_mode, dict.fromkeys(("zeros", "border", "reflection")))
    require(grid.rank == x.rank == grid.shape[-1] + 2, "the grid does not fit the input's rank")
    grid, taps = grid.widened(), []
    for at, size in enumerate(x.shape[2:]):
        low, high = (0.0, size - 1.0) if align_corners else (-0.5, size - 0.5)
        place = (grid.at(-1, x.rank - 3 - at) + 1) * ((high - low) / 2) + low
        if mode == "nearest" and padding_mode == "reflection":
            place = _reflected(place, low, high)
        found = choose("mode", mode, _TAPS)(place)
        if padding_mode == "zeros":
            found = _zero_outside(found, size)
        elif padding_mode == "reflection":
            found = [(_reflected(tap, low, high), weight) for tap, weight in found]
        taps.append(found)
    image = x.like(np.arange(x.shape[0]), I32).along(0, x.rank - 1)
    return _sample(x.to(grid.element), image, taps).move_axis(-1, 1).to(x.element)


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    """The standard's body counts the points by a `Range` of floats, which can give one too many."""
    lengths = ints(size, shaping=lambda sizes: np.arange(sizes.size) < 2)[2:]
    lines = [
        np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in lengths
    ]
    wide, rank = theta.widened(), len(lengths)
    require(theta.shape[1:] == (rank, rank + 1), f"theta must hold {rank}x{rank + 1} matrices")
    columns = wide.reshape((theta.shape[0], *[1] * rank, rank, rank + 1))
    grid = columns.at(-1, rank)
    for at, line in enumerate(lines):
        grid = grid + columns.at(-1, rank - 1 - at) * wide.like(line).along(1 + at, rank + 2)
    return grid.to(theta.element)


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    image: Tensor,
    *,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    if sampling_ratio <= 0:
        raise UnsupportedError("sampling_ratio must be set, or the work depends on computed data")
    check_range(image, "a batch index", 0, x.shape[0] - 1)
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = choose("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    corners, taps = boxes.widened() * spatial_scale - shift, []
    for at, (size, bins) in enumerate(zip(x.shape[2:], (output_height, output_width))):
        start, end = (corners.slice(1, column, column + 1) for column in (1 - at, 3 - at))
        extent = (end - start).maximum(-math.inf if shift else 1)
        count = bins * sampling_ratio
        place = (start + extent * ((np.arange(count) + 0.5) / count)).unsqueeze(2 - at)
        inside = (place >= -1) & (place <= size)
        taps.append(
            [(tap, where(inside, w, 0)) for tap, w in _linear_taps(place.clip(0, size - 1))]
        )
    samples = _sample(x.widened(), image.along(0, 3), taps)
    shape = (
        boxes.shape[0],
        output_height,
        sampling_ratio,
        output_width,
        sampling_ratio,
        x.shape[1],
    )
    return samples.reshape(shape).mean([2, 4], keep=False).move_axis(-1, 1).to(x.element)


@operator("DeformConv")
def deformable_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    **attributes: Any,
) -> Tensor:
    """Samples every window at its shifted places, and multiplies the columns by the weights."""
    (batch, channels, *lengths), (outputs, _, *kernel) = x.shape, w.shape
    axes, sizes = window_axes(lengths, **{**attributes, "kernel_shape": kernel}), offsets.shape[2:]
    require(sizes == tuple(len(axis.taps()) for axis in axes), "the offsets do not fit the windows")
    grid = (batch * offset_group, math.prod(kernel), math.prod(sizes))
    shifts = offsets.widened().reshape((*grid[:2], len(axes), grid[2]))
    cells, windows = (np.indices(each).reshape(len(axes), -1) for each in (kernel, sizes))
    places = [
        shifts.at(2, at) + axis.taps()[windows[at], cells[at, :, np.newaxis]]
        for at, axis in enumerate(axes)
    ]
    taps = [_zero_outside(_linear_taps(place), size) for place, size in zip(places, lengths)]
    images = x.widened().reshape((grid[0], channels // offset_group, *lengths))
    samples = _sample(images, x.like(np.arange(grid[0]), I32).along(0, 3), taps).move_axis(-1, 1)
    samples = samples if mask is None else samples * mask.widened().reshape(grid).unsqueeze(1)
    columns = samples.reshape((batch, group, channels // group * grid[1], grid[2]))
    y = matmul(w.widened().reshape((group, outputs // group, columns.shape[2])), columns)
    y = y.reshape((batch, outputs, *sizes))
    return (y if bias is None else y + bias.widened().along(1, x.rank)).to(x.element)
