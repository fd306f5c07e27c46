"""Factorising and solving with batches of matrices, which lie along the last two axes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.numerics import convert, widest
from xlapy.ir.op import Op
from xlapy.ir.types import Array, Kind, TensorType, element_type


@frozen
class Cholesky(Op):
    """Reads one triangle of a Hermitian matrix. The factor's other triangle is zero.

    As in XLA, a matrix that is not positive definite gives NaN everywhere.
    """

    arity = 1

    lower: bool

    def result_type(self, a: TensorType) -> TensorType:
        self.require(a.element.kind in Kind.INEXACT, (a,), "I1", "elements are float or complex")
        self.require(a.rank >= 2, (a,), "C2", "the operand needs at least two axes")
        self.require(a.shape[-1] == a.shape[-2], (a,), "C3", "the matrices must be square")
        return a

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(operands[0].rank - 2))

    def evaluate(self, a: Array) -> Array:
        # Plain transposes suffice: the transpose of a Hermitian matrix is Hermitian.
        matrix = widest(a if self.lower else a.mT)
        factor = np.zeros(matrix.shape, matrix.dtype)
        for j in range(matrix.shape[-1]):
            known = (factor[..., j:, :j] * factor[..., j : j + 1, :j].conj()).sum(-1)
            column = matrix[..., j:, j] - known
            pivot = np.sqrt(column[..., :1].real)
            factor[..., j : j + 1, j] = pivot
            factor[..., j + 1 :, j] = column[..., 1:] / pivot
        factor[np.isnan(factor.diagonal(0, -2, -1)).any(-1)] = np.nan
        return convert(factor if self.lower else factor.mT, element_type(a.dtype))


@frozen
class TriangularSolve(Op):
    """Operands are (a, b). Solves `op(a) @ x = b`, or `x @ op(a) = b` if not `left_side`.

    `transpose_a` is NO_TRANSPOSE, TRANSPOSE or ADJOINT. Only one triangle of `a` is read.
    """

    arity = 2

    left_side: bool
    lower: bool
    unit_diagonal: bool
    transpose_a: str

    def result_type(self, a: TensorType, b: TensorType) -> TensorType:
        given = (a, b)
        known = self.transpose_a in ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT")
        self.require(known, given, "I6", "transpose_a must be NO_TRANSPOSE, TRANSPOSE or ADJOINT")
        self.require(a.element.kind in Kind.INEXACT, given, "I1", "elements are float or complex")
        self.require(a.element == b.element, given, "C1", "element types must match")
        self.require(2 <= a.rank == b.rank, given, "C2", "ranks must be equal and at least 2")
        size = b.shape[-2 if self.left_side else -1]
        expected = (*b.shape[:-2], size, size)
        self.require(a.shape == expected, given, "C3", f"a must have the shape {expected}")
        return b

    @property
    def transposes_a(self) -> bool:
        """Whether `a` is transposed once the system is written with the matrix on the left."""
        return (self.transpose_a != "NO_TRANSPOSE") == self.left_side

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        rank = operands[0].rank
        right_hand_sides = rank - 1 if self.left_side else rank - 2
        return [
            *shared_loops(range(rank - 2), 2),
            AxisLoop({1: right_hand_sides}, right_hand_sides),
        ]

    def evaluate(self, a: Array, b: Array) -> Array:
        matrix = widest(a.mT if self.transposes_a else a)
        matrix = matrix.conj() if self.transpose_a == "ADJOINT" else matrix
        x = np.array(widest(b if self.left_side else b.mT))
        order = slice(None, None, 1 if self.lower != self.transposes_a else -1)
        matrix, rows = matrix[..., order, order], x[..., order, :]
        for i in range(matrix.shape[-1]):
            rows[..., i, :] -= (matrix[..., i, :i, np.newaxis] * rows[..., :i, :]).sum(-2)
            if not self.unit_diagonal:
                rows[..., i, :] /= matrix[..., i, i, np.newaxis]
        return convert(x if self.left_side else x.mT, element_type(b.dtype))
