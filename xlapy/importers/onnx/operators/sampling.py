"""Reading images at positions that are computed at run time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from xlapy.importers.onnx.operators.convolution import window_axes
from xlapy.importers.onnx.operators.indexing import gather_nd
from xlapy.importers.onnx.operators.registry import choose, operator
from xlapy.importers.tracing.interpolation import cubic_weights
from xlapy.importers.tracing.products import matmul
from xlapy.importers.tracing.tensor import Tensor, broadcast, read_sizes, require, stack, where
from xlapy.ir import I32, Op, ops
from xlapy.ir.sizes import maximum

#: Whole-numbered positions along one axis, each with its weight.
Taps = list[tuple[Tensor, Tensor]]
_ADD = ops.Add()


def _nearest_taps(place: Tensor) -> Taps:
    return [(place.rint(), place.like(1))]


def linear_taps(place: Tensor) -> Taps:
    below = place.floor()
    return [(below, 1 - (place - below)), (below + 1, place - below)]


def _cubic_taps(place: Tensor) -> Taps:
    below = place.floor()
    return [(below + at, weight) for at, weight in enumerate(cubic_weights(place - below), -1)]


_TAPS = {
    "nearest": _nearest_taps,
    "linear": linear_taps,
    "bilinear": linear_taps,
    "cubic": _cubic_taps,
    "bicubic": _cubic_taps,
}


def sample(
    images: Tensor, taps: Sequence[Taps], image: Tensor | None = None, blend: Op = _ADD
) -> Tensor:
    """Blend the pixels that the taps name, in `images[image]` or else in each row's own image.

    Channels come last in the result.
    """
    pixels, terms = images.move_axis(1, -1), []
    chosen = [] if image is None else [image]
    for corner in itertools.product(*taps):
        places = [place.clip(0, size - 1) for (place, _), size in zip(corner, images.shape[2:])]
        coordinates = stack(broadcast(*[each.to(I32) for each in (*chosen, *places)]), -1)
        weight = functools.reduce(Tensor.__mul__, [weight for _, weight in corner]).unsqueeze(-1)
        found = gather_nd(pixels, coordinates, batch_dims=int(image is None))
        terms.append(where(weight.equals(0), 0, found * weight))
    return functools.reduce(lambda total, term: total.apply(blend, term), terms)


def _zero_outside(taps: Taps, size: int) -> Taps:
    return [(tap, where((tap >= 0) & (tap < size), weight, 0)) for tap, weight in taps]


def _reflected(place: Tensor, low: float, extent: int) -> Tensor:
    """Mirrored into the stretch of this extent that starts at `low`."""
    phase = abs(place - low).apply(ops.Remainder(), maximum(2 * extent, 1))
    return (place.like(extent) + low - abs(phase - extent)).maximum(low)


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> Tensor:
    choose("padding_mode", padding_mode, dict.fromkeys(("zeros", "border", "reflection")))
    require(grid.rank == x.rank == grid.shape[-1] + 2, "the grid does not fit the input's rank")
    grid, taps = grid.widened(), []
    for at, size in enumerate(x.shape[2:]):
        low, extent = (0.0, size - 1) if align_corners else (-0.5, size)
        place = (grid.at(-1, x.rank - 3 - at) + 1) * (grid.like(extent) / 2) + low
        if mode == "nearest" and padding_mode == "reflection":
            place = _reflected(place, low, extent)
        found = choose("mode", mode, _TAPS)(place)
        if padding_mode == "zeros":
            found = _zero_outside(found, size)
        elif padding_mode == "reflection":
            found = [(_reflected(tap, low, extent), weight) for tap, weight in found]
        taps.append(found)
    return sample(x.to(grid.element), taps).move_axis(-1, 1).to(x.element)


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    """The standard's body counts the points by a `Range` of floats, which can give one too many."""
    lengths, wide = read_sizes(size)[2:], theta.widened()
    rank, lines = len(lengths), []
    for n in lengths:
        gaps = maximum(n - 1, 1) if align_corners else n
        lines.append((wide.iota(n, wide.element) * 2 - maximum(n - 1, align_corners)) / gaps)
    require(theta.shape[1:] == (rank, rank + 1), f"theta must hold {rank}x{rank + 1} matrices")
    columns = wide.reshape((theta.shape[0], *[1] * rank, rank, rank + 1))
    grid = columns.at(-1, rank)
    for at, line in enumerate(lines):
        grid = grid + columns.at(-1, rank - 1 - at) * line.along(1 + at, rank + 2)
    return grid.to(theta.element)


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
    require(sizes == tuple(axis.count for axis in axes), "the offsets do not fit the windows")
    grid = (batch * offset_group, math.prod(kernel), math.prod(sizes))
    shifts = offsets.widened().reshape((*grid[:2], len(axes), grid[2]))
    places = []
    for at, axis in enumerate(axes):
        plain = axis.taps(x).op(ops.BroadcastInDim((*kernel, *sizes), (len(axes) + at, at)))
        places.append(shifts.at(2, at) + plain.reshape(grid[1:]).to(shifts.element))
    taps = [_zero_outside(linear_taps(place), size) for place, size in zip(places, lengths)]
    images = x.widened().reshape((grid[0], channels // offset_group, *lengths))
    samples = sample(images, taps).move_axis(-1, 1)
    samples = samples if mask is None else samples * mask.widened().reshape(grid).unsqueeze(1)
    columns = samples.reshape((batch, group, channels // group * grid[1], grid[2]))
    y = matmul(w.widened().reshape((group, outputs // group, columns.shape[2])), columns)
    y = y.reshape((batch, outputs, *sizes))
    return (y if bias is None else y + bias.widened().along(1, x.rank)).to(x.element)
