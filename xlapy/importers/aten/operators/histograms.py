"""Histograms. A bin holds its left edge, and the last one its right edge too."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from xlapy.importers.aten.operators.sorting import search
from xlapy.importers.aten.registry import aten
from xlapy.importers.tracing.indexing import put
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import I32, ops


def _span(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """The outer edges for a vector. If they are equal, each moves out by the margin."""
    if given is None and x.size:
        low, high = x.min([0], keep=False), x.max([0], keep=False)
    else:
        low, high = (x.like(0) + edge for edge in given or (0, 1))
    for edge in (low, high):
        (abs(edge) < math.inf).check("the range of a histogram must be finite", edge)
    (low <= high).check("the range of a histogram must not end before it starts", high)
    room = where(low.equals(high), x.like(margin), 0)
    return low - room, high + room


def _even_edges(x: Tensor, count: int, given: Sequence[float] | None) -> Tensor:
    """As `linspace` has them: each is reckoned from the nearer end."""
    low, high = _span(x, given, 0.5)
    steps, width = x.iota(count + 1, x.element), (high - low) / count
    return where(steps < (count + 1) // 2, low + width * steps, high - width * (count - steps))


def _totals(bins: Tensor, count: int, weights: Tensor | None) -> Tensor:
    """A bin beyond the last is skipped."""
    terms = bins.like(1).broadcast_to(bins.shape) if weights is None else weights.flatten()
    return put(terms.like(0).broadcast_to((count,)), 0, bins, terms, ops.Add())


@aten("histc")
def histc(x: Tensor, count: int, low: float, high: float) -> Tensor:
    x = x.widened().flatten()
    start, end = _span(x, None if low == high else (low, high), 1)
    # A margin of 1 is lost on a large number, which still belongs in the middle.
    places = where(start < end, (x - start) * count / (end - start), count // 2)
    bins = where((x >= start) & (x <= end), places.to(I32).minimum(count - 1), count)
    return _totals(bins, count, None)


def _coordinates(points: Tensor) -> list[Tensor]:
    return [points.at(-1, axis).flatten() for axis in range(points.shape[-1])]


@aten("_histogramdd_from_bin_tensors")
def between_edges(
    points: Tensor, edges: Sequence[Tensor], *, weight: Tensor | None, density: bool
) -> Tensor:
    shape = [each.size - 1 for each in edges]
    bins, is_inside, volumes = points.like(0, I32), points.like(0).equals(0), points.like(1)
    for x, marks, count in zip(_coordinates(points), edges, shape):
        bins = bins * count + search(marks.slice(0, 1, count), x, right=True)
        is_inside = is_inside & (x >= marks.at(0, 0)) & (x <= marks.at(0, count))
        volumes = volumes.unsqueeze(-1) * (marks.slice(0, 1, count + 1) - marks.slice(0, 0, count))
    totals = _totals(where(is_inside, bins, math.prod(shape)), math.prod(shape), weight)
    totals = totals.to(points.element).reshape(shape)
    return totals / totals.sum(range(len(shape))) / volumes if density else totals


@aten("_histogramdd_bin_edges")
def even_edges(
    points: Tensor,
    counts: Sequence[int],
    *,
    range: Sequence[float] | None,
    weight: Tensor | None = None,
    density: bool = False,
) -> list[Tensor]:
    spans = [None] * len(counts) if range is None else np.reshape(range, (-1, 2)).tolist()
    return list(map(_even_edges, _coordinates(points), counts, spans))


@aten("_histogramdd_from_bin_cts")
def in_even_bins(
    points: Tensor,
    counts: Sequence[int],
    *,
    range: Sequence[float] | None,
    weight: Tensor | None,
    density: bool,
) -> Tensor:
    edges = even_edges(points, counts, range=range)
    return between_edges(points, edges, weight=weight, density=density)


@aten("histogram")
def histogram(
    x: Tensor,
    bins: Tensor | int,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None,
    density: bool,
) -> list[Tensor]:
    edges = bins if isinstance(bins, Tensor) else _even_edges(x.flatten(), bins, range)
    return [between_edges(x.unsqueeze(-1), [edges], weight=weight, density=density), edges]
