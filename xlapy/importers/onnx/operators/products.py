"""Matrix products and determinants."""

from __future__ import annotations

from xlapy.importers.onnx.operators.blocks import packed_matrix
from xlapy.importers.onnx.operators.registry import operator
from xlapy.importers.tracing.factorizations import determinant, lu
from xlapy.importers.tracing.products import einsum, matmul
from xlapy.importers.tracing.tensor import Tensor, require, widened
from xlapy.ir import ops

operator("Einsum")(einsum)


@operator("MatMul")
def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    weights = packed_matrix(b, 1) if a.element == b.element else None
    return weights.multiply(a) if weights else matmul(a, b)


@operator("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, **attributes: int
) -> Tensor:
    require(a.rank and b.rank == 2, "A must have an axis, and B must be a matrix")
    left, right = (
        max(a.rank - (2 if attributes["transA"] else 1), 0),
        int(bool(attributes["transB"])),
    )
    c = c if beta else None
    element = a.element if c is None and alpha == 1 else widened(a.element)
    if left == a.rank - 1 and (weights := packed_matrix(b, 1 - right)):
        y = _scaled(weights.multiply(a.to(element)), alpha)
    else:
        y = _scaled(a.op(ops.DotGeneral((), (), (left,), (right,), element), b), alpha)
    y = y if c is None else y + _scaled(c.widened(), beta).broadcast_to(y.shape)
    return y.to(a.element)


def _scaled(x: Tensor, factor: float) -> Tensor:
    require(x.element.is_float or factor.is_integer(), f"it cannot scale integers by {factor}")
    return x if factor == 1 else x * factor


@operator("Det")
def det(x: Tensor) -> Tensor:
    require(x.rank >= 2 and x.shape[-1] == x.shape[-2], "the matrices must be square")
    return determinant(*lu(x)).to(x.element)
