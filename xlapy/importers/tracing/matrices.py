"""Pieces of matrices. They lie along a tensor's last two axes, and any others are a batch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import I32, ops
from xlapy.ir.sizes import minimum


def transposed(a: Tensor) -> Tensor:
    return a.move_axis(-1, -2)


def adjoint_of(a: Tensor) -> Tensor:
    return transposed(a).conj()


def offsets(a: Tensor) -> Tensor:
    """How far each element lies to the right of the diagonal."""
    return a.positions(-1, I32) - a.positions(-2, I32)


def identity(a: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Of the type and batch of `a`, and of its rows and columns unless `shape` gives them."""
    model = a.like(0).broadcast_to((*a.shape[:-2], *(shape or a.shape[-2:])))
    return offsets(model).equals(0).to(a.element)


def diagonal(a: Tensor, offset: int = 0) -> Tensor:
    rows = a.slice(-2, 0, minimum(a.shape[-2], a.shape[-1] - offset))
    return where(offsets(rows).equals(offset), rows, 0).sum([-1], keep=False)


def upper_triangle(a: Tensor) -> Tensor:
    return where(offsets(a) >= 0, a, 0)


def hermitian(a: Tensor, *, lower: bool) -> Tensor:
    """The whole matrix, of which one triangle is given."""
    triangle = where(offsets(a) < 0 if lower else offsets(a) > 0, a, 0)
    return where(offsets(a).equals(0), a.real().to(a.element), triangle + adjoint_of(triangle))


def line(a: Tensor, axis: int, index: Tensor) -> Tensor:
    """One row or column, the same of each matrix. The axis stays."""
    return a.take(axis, index).unsqueeze(axis)


def rows_at(a: Tensor, indices: Tensor) -> Tensor:
    """The rows that a vector lists. Each matrix has its own vector."""
    axis, batch = a.rank - 2, range(a.rank - 2)
    sizes = [*(minimum(size, 1) for size in a.shape[:-1]), a.shape[-1]]
    return a.op(ops.Gather((axis + 1,), (axis,), batch, batch, (axis,), axis + 1, sizes), indices)


def first_true(holds: Tensor, axis: int) -> Tensor:
    """The first index at which it holds, or else the size of the axis. The axis stays."""
    size = holds.shape[axis]
    return where(holds, holds.positions(axis, I32), size).min([axis]).minimum(size)


def magnitude(x: Tensor, axes: Sequence[int]) -> Tensor:
    """What to divide by before squaring, so that the squares neither overflow nor vanish."""
    return abs(x).max(axes).maximum(float(np.finfo(x.element.dtype).tiny))


def squares(x: Tensor) -> Tensor:
    """Of the absolute values."""
    return (x * x.conj()).real()
