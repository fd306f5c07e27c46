"""Linear systems, inverses and determinants, by triangular factors.

PyTorch counts pivots from 1, as LAPACK does. `info` is 0, or from 1 the first pivot that failed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xlapy.errors import UnsupportedError
from xlapy.importers.aten.registry import Call, aten, name_of
from xlapy.importers.tracing.branches import one_of
from xlapy.importers.tracing.factorizations import determinant, exchanged, lu, signed_pivots
from xlapy.importers.tracing.loops import repeat
from xlapy.importers.tracing.matrices import (
    adjoint_of,
    diagonal,
    first_true,
    hermitian,
    identity,
    line,
    offsets,
    rows_at,
    transposed,
    upper_triangle,
)
from xlapy.importers.tracing.tensor import Tensor, broadcast_shapes, where
from xlapy.ir import I32, ops


@aten("_linalg_check_errors")
def check_errors(info: Tensor, name: str, *, is_matrix: bool = True) -> None:
    is_factoring = "cholesky" in name and "inverse" not in name
    problem = "not positive-definite" if is_factoring else "singular"
    info.equals(0).check(f"{name}: the matrix is {problem}: LAPACK's info must be 0", info)


@aten("higher_order.with_effects")
def with_effects(token: Tensor, op: Any, *arguments: Any, **keywords: Any) -> list[Tensor | None]:
    """PyTorch keeps the op above in order by a token. Our checks stay in order without one."""
    if name_of(op) != "aten._linalg_check_errors.default":
        raise UnsupportedError("xlapy has no translation of it")
    check_errors(*arguments, **keywords)
    return [token, None]


def info_of(has_failed: Tensor, name: str, is_checked: bool) -> Tensor:
    """From a verdict on each pivot."""
    first = first_true(has_failed, -1).squeeze(-1)
    info = where(first < has_failed.shape[-1], first + 1, 0)
    if is_checked:
        check_errors(info, name)
    return info


def in_one_batch(*matrices: Tensor) -> list[Tensor]:
    batch = broadcast_shapes(*[x.shape[:-2] for x in matrices])
    return [x.broadcast_to((*batch, *x.shape[-2:])) for x in matrices]


@aten("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a, b = in_one_batch(a, b)
    return a.op(ops.TriangularSolve(left, not upper, unitriangular, "NO_TRANSPOSE"), b)


@aten("triangular_solve")
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool, transpose: bool, unitriangular: bool
) -> list[Tensor]:
    a, b = in_one_batch(a, b)
    form = "TRANSPOSE" if transpose else "NO_TRANSPOSE"
    return [a.op(ops.TriangularSolve(True, not upper, unitriangular, form), b), a]


@aten("linalg_cholesky_ex")
def cholesky_ex(a: Tensor, *, upper: bool, check_errors: bool) -> list[Tensor]:
    factor = a.op(ops.Cholesky(not upper))
    has_failed = ~(diagonal(factor.real()) > 0)

    def located() -> Tensor:
        # The factor is NaN throughout, but elimination meets the same pivots, squared.
        packed, _ = lu(hermitian(a, lower=not upper), pivoting=False)
        is_last = has_failed.positions(-1, I32).equals(a.shape[-1] - 1)
        return has_failed & (~(diagonal(packed.real()) > 0) | is_last)

    anywhere = has_failed.reduce(ops.Or(), False, range(has_failed.rank), keep=False)
    (first,) = one_of(anywhere, lambda fails: [located() if fails else has_failed])
    return [factor, info_of(first, "linalg.cholesky_ex", check_errors)]


@aten("cholesky")
def cholesky(a: Tensor, upper: bool) -> Tensor:
    return cholesky_ex(a, upper=upper, check_errors=True)[0]


@aten("cholesky_solve", "_cholesky_solve_helper")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = adjoint_of(factor) if upper else factor
    return solve_triangular(adjoint_of(lower), solve_triangular(lower, b, upper=False), upper=True)


@aten("cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    info_of(diagonal(factor).equals(0), "cholesky_inverse", is_checked=True)
    return hermitian(cholesky_solve(identity(factor), factor, upper), lower=True)


@aten("linalg_lu_factor_ex")
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> list[Tensor]:
    packed, pivots = lu(a, pivoting=pivot)
    return [packed, pivots + 1, info_of(diagonal(packed).equals(0), "linalg", check_errors)]


def row_order(pivots: Tensor, size: int, *, is_undone: bool = False) -> Tensor:
    """Where each row comes from after the swaps, or after they are undone."""
    ((pivots >= 1) & (pivots <= size)).check("a pivot must be the number of a row, from 1", pivots)
    count = pivots.shape[-1]

    def step(index: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        j = index if is_undone else count - 1 - index
        return [exchanged(state[0], j, line(pivots, -1, j) - 1)]

    order = pivots.iota(size).broadcast_to((*pivots.shape[:-1], size))
    return repeat(count, [order], step)[0] if pivots.size else order


def permuted(b: Tensor, order: Tensor) -> Tensor:
    b, order = in_one_batch(b, order.unsqueeze(-1))
    return rows_at(b, order.squeeze(-1))


@aten("lu_unpack")
def lu_unpack(
    packed: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> list[Tensor]:
    size, count = packed.shape[-2], min(packed.shape[-2:])
    results = [packed.like([])] * 3
    if unpack_pivots:
        results[0] = permuted(
            identity(packed, (size, size)), row_order(pivots, size, is_undone=True)
        )
    if unpack_data:
        results[1] = where(offsets(packed) < 0, packed, identity(packed)).slice(-1, 0, count)
        results[2] = upper_triangle(packed).slice(-2, 0, count)
    return results


@aten("linalg_lu")
def lu_unpacked(a: Tensor, *, pivot: bool) -> list[Tensor]:
    packed, pivots, _ = lu_factor(a, pivot=pivot)
    return lu_unpack(packed, pivots, unpack_pivots=pivot)


@aten("linalg_lu_solve")
def lu_solve(
    packed: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return adjoint_of(lu_solve(packed, pivots, adjoint_of(b), adjoint=not adjoint))
    order = row_order(pivots, packed.shape[-1], is_undone=adjoint)
    if adjoint:
        b = solve_triangular(adjoint_of(packed), b, upper=False)
        b = solve_triangular(adjoint_of(packed), b, upper=True, unitriangular=True)
        return permuted(b, order)
    b = solve_triangular(packed, permuted(b, order), upper=False, unitriangular=True)
    return solve_triangular(packed, b, upper=True)


@aten("_linalg_solve_ex")
def solve(a: Tensor, b: Tensor, *, left: bool, check_errors: bool, node: Call) -> list[Tensor]:
    packed, pivots, info = lu_factor(a, check_errors=check_errors)
    # Whether `b` holds vectors goes by its shape, and PyTorch has already decided.
    is_vector = b.rank == 1 or (b.rank == len(node.shape) == a.rank - 1)
    x = lu_solve(packed, pivots, b.unsqueeze(-1) if is_vector else b, left=left)
    return [x.squeeze(-1) if is_vector else x, packed, pivots, info]


@aten("linalg_inv_ex")
def inverse(a: Tensor, *, check_errors: bool) -> list[Tensor]:
    packed, pivots, info = lu_factor(a, check_errors=check_errors)
    return [lu_solve(packed, pivots, identity(a)), info]


def _lu_for_determinant(a: Tensor, node: Call) -> list[Tensor]:
    """PyTorch factors the transpose where that saves it a copy, and its gradient counts on it."""
    is_transposed = node.fx.args[0].meta["val"].is_contiguous() and not a.element.is_complex
    return lu(transposed(a) if is_transposed else a)


@aten("_linalg_det")
def det(a: Tensor, *, node: Call) -> list[Tensor]:
    packed, pivots = _lu_for_determinant(a, node)
    return [determinant(packed, pivots), packed, pivots + 1]


@aten("_linalg_slogdet")
def slogdet(a: Tensor, *, node: Call) -> list[Tensor]:
    packed, pivots = _lu_for_determinant(a, node)
    factors = signed_pivots(packed, pivots)
    signs = where(abs(factors) > 0, factors.apply(ops.Sign()), 0)
    sign = signs.reduce(ops.Multiply(), 1, [-1], keep=False) + 0
    return [sign, abs(factors).log().sum([-1], keep=False), packed, pivots + 1]
