"""QR, Hermitian eigenproblems, singular values, and functions of a matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from xlapy.importers.aten.registry import aten
from xlapy.importers.tracing.factorizations import q_columns, qr, times_q
from xlapy.importers.tracing.jacobi import eigh, svd
from xlapy.importers.tracing.loops import repeat, repeat_while
from xlapy.importers.tracing.matrices import adjoint_of, identity, magnitude, upper_triangle
from xlapy.importers.tracing.products import matmul
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import ops

aten("geqrf")(qr)


@aten("linalg_householder_product")
def householder_product(packed: Tensor, factors: Tensor) -> Tensor:
    return q_columns(packed, factors, packed.shape[-1])


@aten("ormqr")
def ormqr(packed: Tensor, factors: Tensor, b: Tensor, left: bool, transpose: bool) -> Tensor:
    if left:
        return times_q(packed, factors, b, adjoint=transpose)
    return adjoint_of(times_q(packed, factors, adjoint_of(b), adjoint=not transpose))


@aten("linalg_qr")
def qr_unpacked(a: Tensor, mode: str) -> list[Tensor]:
    packed, factors = qr(a)
    count = a.shape[-2] if mode == "complete" else factors.shape[-1]
    q = a.like([]) if mode == "r" else q_columns(packed, factors, count)
    return [q, upper_triangle(packed).slice(-2, 0, count)]


@aten("_linalg_eigh")
def eigenpairs(a: Tensor, triangle: str, with_vectors: bool) -> list[Tensor]:
    vectors, values = eigh(a, lower=triangle.upper() == "L")
    if a.shape[-1] > 2:  # LAPACK has a formula for smaller ones, which passes NaN on.
        values.equals(values).check("linalg.eigh: the matrix must be finite")
    return [values, vectors if with_vectors else a.like([])]


@aten("_linalg_svd")
def singular_triples(a: Tensor, full: bool, with_vectors: bool) -> list[Tensor]:
    a.equals(a).check("linalg.svd: the matrix must not hold NaN")
    u, values, vh = svd(a, full=full and with_vectors)
    return [u, values, vh] if with_vectors else [a.like([]), values, a.like([])]


@aten("linalg_pinv.atol_rtol_tensor")
def pseudoinverse(
    a: Tensor, *, atol: Tensor | None, rtol: Tensor | None, hermitian: bool
) -> Tensor:
    if not a.size:
        return adjoint_of(a)
    if hermitian:
        values, u = eigenpairs(a, "L", with_vectors=True)
        vh = adjoint_of(u)
    else:
        u, values, vh = singular_triples(a, full=False, with_vectors=True)
    absolute = values.like(0) if atol is None else atol.to(values.element)
    rounding = values.like(float(np.finfo(a.element.dtype).eps) * int(max(a.shape[-2:])))
    relative = where(absolute > 0, 0, rounding) if rtol is None else rtol.to(values.element)
    cutoff = absolute.maximum(relative * abs(values).max([-1], keep=False)).unsqueeze(-1)
    reciprocals = where(abs(values) > cutoff, 1 / values, 0).to(a.element)
    return matmul(adjoint_of(vh) * reciprocals.unsqueeze(-2), adjoint_of(u))


def _growth(a: Tensor) -> Tensor:
    """Al-Mohy and Higham's bound on how fast the powers grow. The norm would halve too often."""
    scale = magnitude(a, [-2, -1])
    unit = a / scale.to(a.element)
    square = matmul(unit, unit)
    second, third = (abs(x).sum([-2]).max([-1]) for x in (square, matmul(square, unit)))
    return second.sqrt().maximum(third.apply(ops.Power(), 1 / 3)) * scale


@aten("linalg_matrix_exp")
def matrix_exp(matrices: Tensor) -> Tensor:
    """Halve a matrix until it is small, sum Taylor's series, and square as often."""
    a = matrices.widened()
    if not a.size or a.shape[-1] == 1:
        return a.exp()
    # If the powers grow by at most 3 each, the first term left out is below the rounding.
    degree = 18 if a.element.real.bits == 32 else 28
    growth = _growth(a)
    halvings = ((growth / 3).log() / math.log(2)).apply(ops.Ceil()).maximum(0)
    halvings = where(growth < math.inf, halvings, 0)
    small = a * growth.like(0.5).apply(ops.Power(), halvings).to(a.element)

    def horner(index: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return [matmul(small, state[0]) / (degree - index).to(a.element) + identity(a)]

    def square(index: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return [where(index.to(growth.element) < halvings, matmul(state[0], state[0]), state[0])]

    most = halvings.max(range(a.rank), keep=False)
    series = repeat(degree, [identity(a)], horner)
    (result,) = repeat_while(lambda index, _: index.to(most.element) < most, series, square)
    return where(growth < math.inf, result, math.nan)
