"""`L @ D @ L^T` of a symmetric matrix, or `L @ D @ L^H` of a Hermitian one, as LAPACK's sytrf.

D has blocks of one or two rows. Both pivots of a block of two are negative, and name the row that
its second was swapped with. A swap leaves the columns before its block alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xlapy.importers.aten.operators.linalg_solving import (
    info_of,
    lu_factor,
    lu_solve,
    permuted,
    row_order,
    solve_triangular,
)
from xlapy.importers.aten.registry import aten
from xlapy.importers.tracing.factorizations import exchanged, pivot_size
from xlapy.importers.tracing.loops import repeat
from xlapy.importers.tracing.matrices import (
    adjoint_of,
    diagonal,
    first_true,
    line,
    offsets,
    rows_at,
    transposed,
)
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import I32

#: Bunch and Kaufman's threshold, which gives the least bound on the growth of entries.
_ALPHA = (1 + 17**0.5) / 8


def _symmetric(a: Tensor, mirror: Callable[[Tensor], Tensor]) -> Tensor:
    """From the lower triangle. The diagonal of a Hermitian matrix is real."""
    whole = where(offsets(a) <= 0, a, mirror(a))
    return where(offsets(a).equals(0), (a + mirror(a)) * 0.5, whole)


def _pivot(a: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
    """The row to swap in at column `j`, and whether it makes a block of two."""
    column = pivot_size(a.take(-1, j))
    places = column.positions(-1, I32)
    corner, below = line(column, -1, j), where(places > j, column, 0).max([-1])
    best = first_true((places > j) & column.equals(below), -1)
    row = pivot_size(rows_at(a, best).squeeze(-2))
    across = where((places >= j) & places.differs(best), row, 0).max([-1])
    swaps = (corner < below * _ALPHA) & (corner < below * _ALPHA * (below / across))
    is_pair = swaps & (where(places.equals(best), row, 0).sum([-1]) < across * _ALPHA)
    return where(swaps, best, j), is_pair


@aten("linalg_ldl_factor_ex")
def ldl_factor(matrices: Tensor, *, hermitian: bool, check_errors: bool) -> list[Tensor]:
    mirror = adjoint_of if hermitian else transposed
    places = diagonal(offsets(matrices)).positions(-1, I32)
    rows, columns = matrices.positions(-2, I32), matrices.positions(-1, I32)

    def step(j: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        before, pivots = state
        partner, is_pair = _pivot(before, j)
        last = j + is_pair.to(I32)
        order = exchanged(places, last, partner)
        a = transposed(rows_at(transposed(rows_at(before, order)), order))
        # A block of one is taken as one of two, with a piece of the identity.
        in_two = is_pair.unsqueeze(-1)
        first, second = line(a, -1, j), where(in_two, line(a, -1, j + 1), 0)
        d11, d12 = line(first, -2, j), line(second, -2, j)
        d21, d22 = mirror(d12), where(in_two, line(second, -2, j + 1), 1)
        scale = where(in_two, d21, 1)
        divisor = d11 * (d22 / scale) - d12
        divisor = where(divisor.equals(0), 1, divisor)
        left = (first * (d22 / scale) - second) / divisor
        right = (second * (d11 / scale) - first * (d12 / scale)) / divisor
        rest = a - left * mirror(first) - right * mirror(second)
        end = last.unsqueeze(-1)
        a = where(rows > end, where(columns > end, rest, where(columns > j, right, left)), a)
        # The second row of a block was done with the first.
        is_due = line(pivots, -1, j).equals(0)
        numbers = where(is_pair, -partner - 1, partner + 1)
        return [
            where(is_due.unsqueeze(-1) & (rows.minimum(columns) >= j), a, before),
            where(is_due & (places >= j) & (places <= last), numbers, pivots),
        ]

    state = [_symmetric(matrices, mirror), places * 0]
    packed, pivots = repeat(matrices.shape[-1], state, step) if matrices.size else state
    info = info_of(diagonal(packed).equals(0) & (pivots > 0), "linalg.ldl_factor", check_errors)
    return [where(rows >= columns, packed, 0), pivots, info]


@aten("linalg_ldl_solve")
def ldl_solve(packed: Tensor, pivots: Tensor, b: Tensor, *, hermitian: bool) -> Tensor:
    mirror, size = adjoint_of if hermitian else transposed, packed.shape[-1]
    pivots, places = pivots.to(I32), pivots.positions(-1, I32)
    in_pair = pivots < 0
    so_far = ((offsets(packed) <= 0) & in_pair.unsqueeze(-2)).to(I32).sum([-1], keep=False)
    is_first = in_pair & (so_far & 1).equals(1)
    partners = where(is_first, places + 1, abs(pivots))
    in_d = offsets(packed).equals(0) | (offsets(packed).equals(-1) & is_first.unsqueeze(-2))

    def swap_earlier_columns(j: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        swapped = rows_at(state[0], exchanged(places, j, line(partners, -1, j) - 1))
        start = j - line(in_pair, -1, j).to(I32).unsqueeze(-1)
        return [where(packed.positions(-1, I32) < start, swapped, state[0])]

    lower = where(in_d, 0, packed)
    lower = repeat(size, [lower], swap_earlier_columns)[0] if packed.size else lower
    b = permuted(b, row_order(partners, size))
    b = solve_triangular(lower, b, upper=False, unitriangular=True)
    d, d_pivots, _ = lu_factor(_symmetric(where(in_d, packed, 0), mirror))
    b = solve_triangular(mirror(lower), lu_solve(d, d_pivots, b), upper=True, unitriangular=True)
    return permuted(b, row_order(partners, size, is_undone=True))
