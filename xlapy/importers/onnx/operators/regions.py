"""Pooling over boxes in an image, each of which is divided into a grid of bins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from attrs import frozen

from xlapy.importers.onnx.operators.registry import choose, operator
from xlapy.importers.onnx.operators.sampling import Taps, linear_taps, sample
from xlapy.importers.tracing.indexing import check_range
from xlapy.importers.tracing.loops import repeat_while
from xlapy.importers.tracing.tensor import Tensor, require, where
from xlapy.ir import I32, Op, ops


def _fold_grid(
    counts: Sequence[Tensor], initial: Tensor, combine: Op, term: Callable[..., Tensor]
) -> Tensor:
    """Combines `term(row, column)` over as many rows and columns as any bin has."""
    rows, columns = (each.max(range(each.rank), False).maximum(0).to(I32) for each in counts)

    def step(index: Tensor, held: Sequence[Tensor]) -> list[Tensor]:
        row = index / columns
        offsets = (each.to(initial.element) for each in (row, index - row * columns))
        return [held[0].apply(combine, term(*offsets))]

    return repeat_while(lambda index, _: index < rows * columns, [initial], step)[0]


def _taps_near(place: Tensor, size: int) -> Taps:
    """A place more than a pixel outside the image reads zero."""
    inside = (place >= -1) & (place <= size)
    return [(tap, where(inside, w, 0)) for tap, w in linear_taps(place.clip(0, size - 1))]


@frozen
class _Side:
    """The boxes along one axis of the image. Tensors broadcast to (box, bin row, bin column)."""

    axis: int
    size: int
    bins: int
    start: Tensor
    extent: Tensor

    def steps(self, values: Sequence[float] | np.ndarray) -> Tensor:
        return self.start.like(np.asarray(values)).along(1 + self.axis, 3)

    def fixed_taps(self, ratio: int) -> Taps:
        count = self.bins * ratio
        fractions = self.steps((np.arange(count) + 0.5) / count)
        return _taps_near(self.start + self.extent * fractions, self.size)

    @property
    def grid(self) -> Tensor:
        """With no `sampling_ratio`, a bin has one sample for each pixel that it spans."""
        count = (self.extent / self.bins).apply(ops.Ceil())
        return where(count > 0, count, 0)

    def adaptive_taps(self, offset: Tensor) -> tuple[Taps, Tensor]:
        """One sample of each bin, and whether it has that many. Those far outside are skipped."""
        width, grid = self.extent / self.bins, self.grid
        edge = self.start + width * self.steps(range(self.bins))
        index = (((-1 - edge) * grid / width).floor() - 2).minimum(grid - 1).maximum(0) + offset
        return _taps_near(edge + (index + 0.5) * width / grid, self.size), index < grid

    @property
    def samples_to_visit(self) -> Tensor:
        """Samples lie over half a pixel apart, so these reach past both edges of the image."""
        return self.grid.minimum(2 * self.size + 10)


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    image: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    """The mode `max` takes the greatest weighted pixel, and so does not interpolate."""
    require(x.rank == 4 and boxes.shape[1:] == (4,), "it takes images, and rows of 4 coordinates")
    require(min(output_height, output_width) > 0, "the output's height and width must be positive")
    check_range(image, "a batch index", 0, x.shape[0] - 1)
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = choose("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    combine, initial = choose(
        "mode", mode, {"avg": (ops.Add(), 0), "max": (ops.Maximum(), -math.inf)}
    )
    corners, sides = (boxes.widened() * spatial_scale - shift).unsqueeze(2), []
    for at, bins in enumerate((output_height, output_width)):
        start, end = (corners.slice(1, column, column + 1) for column in (1 - at, 3 - at))
        extent = (end - start).maximum(-math.inf if shift else 1)
        sides.append(_Side(at, x.shape[2 + at], bins, start, extent))
    wide, image, (count, channels) = x.widened(), image.along(0, 3), (boxes.shape[0], x.shape[1])

    def term(*offsets: Tensor) -> Tensor:
        taps, exists = zip(*map(_Side.adaptive_taps, sides, offsets))
        found = sample(wide, taps, image, combine)
        return where((exists[0] & exists[1]).unsqueeze(3), found, initial)

    if (ratio := sampling_ratio) > 0:
        found = sample(wide, [side.fixed_taps(ratio) for side in sides], image, combine)
        found = found.reshape((count, output_height, ratio, output_width, ratio, channels))
        y, samples = found.reduce(combine, initial, [2, 4], False), wide.like(ratio * ratio)
    else:
        blank = wide.like(initial).broadcast_to((count, output_height, output_width, channels))
        y = _fold_grid([side.samples_to_visit for side in sides], blank, combine, term)
        samples = (sides[0].grid * sides[1].grid).unsqueeze(3)
    y = where(samples > 0, y / samples if mode == "avg" else y, 0)
    return y.move_axis(-1, 1).to(x.element)


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tensor, boxes: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float
) -> Tensor:
    require(x.rank == 4 and boxes.shape[1:] == (5,), "it takes images, and rows of 5 numbers")
    require(
        len(pooled_shape) == 2 and min(pooled_shape) > 0, "pooled_shape must be 2 positive sizes"
    )
    image = boxes.at(1, 0).to(I32)
    check_range(image, "a batch index", 0, x.shape[0] - 1)
    corners = (boxes.widened() * spatial_scale).apply(ops.RoundNearestAfz()).unsqueeze(2)
    firsts, counts = [], []
    for at, (size, bins) in enumerate(zip(x.shape[2:], pooled_shape)):
        start, end = (corners.slice(1, column, column + 1) for column in (2 - at, 4 - at))
        width = (end - start + 1).maximum(1) / bins
        number = start.like(np.arange(bins)).along(1 + at, 3)
        first = ((number * width).floor() + start).clip(0, size)
        limit = (((number + 1) * width).apply(ops.Ceil()) + start).clip(0, size)
        firsts.append(first)
        counts.append(where(limit > first, limit - first, 0))
    wide = x.widened()

    def term(*offsets: Tensor) -> Tensor:
        # A bin that has run out of pixels reads its last one again.
        places = [first + at.minimum(n - 1) for first, at, n in zip(firsts, offsets, counts)]
        return sample(wide, [[(place, place.like(1))] for place in places], image.along(0, 3))

    blank = wide.like(-math.inf).broadcast_to((boxes.shape[0], *pooled_shape, x.shape[1]))
    y = _fold_grid(counts, blank, ops.Maximum(), term)
    return where((counts[0] * counts[1] > 0).unsqueeze(3), y, 0).move_axis(-1, 1).to(x.element)
