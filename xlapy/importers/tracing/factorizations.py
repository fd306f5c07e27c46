"""LU and QR factorizations, stored as LAPACK stores them.

Each is a loop over whole matrices, so its size in the graph does not depend on theirs.
"""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.importers.tracing.loops import repeat
from xlapy.importers.tracing.matrices import (
    diagonal,
    first_true,
    identity,
    line,
    magnitude,
    rows_at,
    squares,
)
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import I32, ops


def lu(matrices: Tensor, *, pivoting: bool = True) -> list[Tensor]:
    """As LAPACK's getrf: U with L below it, and the row, from 0, that each was swapped with."""
    count = min(matrices.shape[-2:])

    def step(j: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        a, pivots = state
        rows, columns = a.positions(-2, I32), a.positions(-1, I32)
        if pivoting:
            column = a.take(-1, j)
            places = column.positions(-1, I32)
            sizes = where(places >= j, pivot_size(column), -1)
            best = first_true((places >= j) & ~(sizes < sizes.max([-1])), -1)
            a = rows_at(a, exchanged(places, j, best))
            pivots = where(pivots.positions(-1, I32).equals(j), best, pivots)
        row = line(a, -2, j)
        pivot = line(row, -1, j)
        factors = line(a, -1, j) / where(pivot.equals(0), 1, pivot)
        below = where(columns > j, a - factors * row, factors)
        return [where((rows > j) & (columns >= j), below, a), pivots]

    state = [matrices.widened(), matrices.iota(count).broadcast_to((*matrices.shape[:-2], count))]
    return list(repeat(count, state, step)) if matrices.size else state


def pivot_size(x: Tensor) -> Tensor:
    """What LAPACK chooses pivots by."""
    return abs(x.real()) + abs(x.imag())


def exchanged(indices: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """With each of two numbers in place of the other."""
    return where(indices.equals(first), second, where(indices.equals(second), first, indices))


def signed_pivots(packed: Tensor, pivots: Tensor) -> Tensor:
    """From the results of `lu`, the numbers whose product is the determinant."""
    entries = diagonal(packed)
    return where(pivots.equals(pivots.positions(-1, I32)), entries, -entries)


def determinant(packed: Tensor, pivots: Tensor) -> Tensor:
    # The sum turns the -0 of a singular matrix into 0.
    return signed_pivots(packed, pivots).reduce(ops.Multiply(), 1, [-1], keep=False) + 0


def _reflected(a: Tensor, vector: Tensor, factor: Tensor) -> Tensor:
    """`(I - factor * vector @ vector^H) @ a`"""
    return a - vector * factor * (vector.conj() * a).sum([-2])


def qr(matrices: Tensor) -> list[Tensor]:
    """As LAPACK's geqrf: R with Householder's vectors below it, and the factor of each."""
    whole, count = matrices.widened(), min(matrices.shape[-2:])

    def step(j: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        a, factors = state
        column = line(a, -1, j)
        rows = column.positions(-2, I32)
        scale = magnitude(where(rows >= j, column, 0), [-2]).to(a.element)
        ratios = where(rows >= j, column, 0) / scale
        head = line(ratios, -2, j)
        is_done = abs(where(rows > j, column, 0)).max([-2]).equals(0) & head.imag().equals(0)
        length = squares(ratios).sum([-2]).sqrt()
        corner = where(head.real() < 0, length, -length).to(a.element)
        factor = where(is_done, 0, (corner - head) / corner)
        vector = where((rows > j) & ~is_done, ratios / (head - corner), 0)
        stored = where((rows < j) | is_done, column, where(rows > j, vector, corner * scale))
        later = _reflected(a, where(rows.equals(j), 1, vector), factor.conj())
        columns = a.positions(-1, I32)
        a = where(columns < j, a, where(columns > j, later, stored))
        return [a, where(factors.positions(-1, I32).equals(j), factor.squeeze(-1), factors)]

    state = [whole, whole.like(0).broadcast_to((*whole.shape[:-2], count))]
    return [x.to(matrices.element) for x in (repeat(count, state, step) if whole.size else state)]


def times_q(packed: Tensor, factors: Tensor, b: Tensor, *, adjoint: bool = False) -> Tensor:
    """As LAPACK's ormqr: `Q @ b` or `Q^H @ b`, from the results of `qr`."""
    packed, count = packed.widened(), factors.shape[-1]
    factors = factors.widened().unsqueeze(-2)

    def step(index: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        j = index if adjoint else count - 1 - index
        column, factor = line(packed, -1, j), line(factors, -1, j)
        rows = column.positions(-2, I32)
        vector = where(rows > j, column, rows.equals(j).to(column.element))
        return [_reflected(state[0], vector, factor.conj() if adjoint else factor)]

    return repeat(count, [b.widened()], step)[0].to(b.element) if b.size and count else b


def q_columns(packed: Tensor, factors: Tensor, count: int) -> Tensor:
    """As LAPACK's orgqr: the first columns of Q, from the results of `qr`."""
    return times_q(packed, factors, identity(packed, (packed.shape[-2], count)))
