"""Distances between the rows of matrices, and their gradients."""

from __future__ import annotations

import math

from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.indexing import put
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import ops


def _differences(a: Tensor, b: Tensor) -> Tensor:
    return a.widened().unsqueeze(-2) - b.widened().unsqueeze(-3)


@aten("_cdist_forward")
def cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    gaps = abs(_differences(a, b))
    if p == math.inf:
        return gaps.reduce(ops.Maximum(), 0, [-1], keep=False)
    if p == 2:
        return (gaps * gaps).sum([-1], keep=False).sqrt()
    if p in (0, 1):
        return (gaps if p else gaps.apply(ops.Sign())).sum([-1], keep=False)
    return gaps.apply(ops.Power(), p).sum([-1], keep=False).apply(ops.Power(), 1 / p)


@aten("_cdist_backward")
def cdist_backward(
    grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor, *, node: Call
) -> Tensor:
    """For `a`. Where a distance has no slope, it is taken as 0."""
    differences, distances = _differences(a, b), distances.widened().unsqueeze(-1)
    gaps, slopes = abs(differences), differences.apply(ops.Sign())
    if p == 0 or not gaps.size:
        return a.like(0).broadcast_to(node.shape)
    if p == math.inf:
        slopes = where(gaps.equals(distances), slopes, 0)
    elif p != 1:
        ratios = gaps / distances
        slopes = slopes * (ratios if p == 2 else ratios.apply(ops.Power(), p - 1))
        slopes = where(gaps.equals(0) | distances.equals(0), 0, slopes)
    return (slopes * grad.widened().unsqueeze(-1)).sum([-2], keep=False)


def _places(x: Tensor) -> Tensor:
    """For each two rows, their place in the list of pairs. A row with itself is beyond the list."""
    count = x.shape[0]
    rows, columns = x.iota(count).unsqueeze(1), x.iota(count)
    low, high = rows.minimum(columns), rows.maximum(columns)
    places = low * (2 * count - 3 - low) / 2 + high - 1
    return where(low < high, places, count * (count - 1) // 2)


@aten("_pdist_forward")
def pdist(x: Tensor, p: float, *, node: Call) -> Tensor:
    square = cdist(x, x, p)
    return put(square.like(0).broadcast_to(node.shape), 0, _places(x), square)


@aten("_pdist_backward")
def pdist_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor, *, node: Call) -> Tensor:
    grad, distances = (each.pad(0, 0, 1).take(0, _places(x)) for each in (grad, distances))
    return cdist_backward(grad, x, x, p, distances, node=node)
