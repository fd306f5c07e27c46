"""Finds the matrix product in a kernel, be it a dot or a convolution."""

from __future__ import annotations

from attrs import field, frozen

from xlapy.ir import Op, ops
from xlapy.kernels.kernel import Apply, Expr, Kernel, Reduced
from xlapy.kernels.reductions import span_of
from xlapy.kernels.scalar import FusibleProduct
from xlapy.kernels.space import Span


@frozen
class Contraction:
    """`total[batch, row, column]` is the sum over `depth` of `lhs[.., row] * rhs[.., column]`.

    The columns hold the kernel's last axis. The factors are any expressions, so a padded window
    or a transposed operand needs no copy in memory; the rest of the kernel is the epilogue.
    """

    total: Reduced
    lhs: Expr
    rhs: Expr
    batch: Span
    rows: Span
    columns: Span
    depth: Span
    multiply: Op = field(factory=FusibleProduct)


def find_contraction(kernel: Kernel, *, needs_rows: bool = True) -> Contraction | None:
    """Without `needs_rows`, a vector times a matrix counts too."""
    if len(kernel.reductions) != 1 or not kernel.axes:
        return None
    (reduction,) = kernel.reductions
    product = reduction.inputs[0]
    if not (isinstance(product, Apply) and isinstance(product.op, ops.Multiply)):
        return None
    if not isinstance(reduction.combiner, ops.Add) or not reduction.axes:
        return None
    lhs, rhs = product.operands
    shared = lhs.axes & rhs.axes
    sided = [axis for axis in kernel.axes if axis in reduction.free_axes and axis not in shared]
    if not sided:
        return None
    if sided[-1] in lhs.axes:
        lhs, rhs = rhs, lhs
    rows = [axis for axis in sided if axis in lhs.axes]
    columns = [axis for axis in sided if axis in rhs.axes]
    if (needs_rows and not rows) or reduction.initial[0].axes:
        return None
    batch = [axis for axis in kernel.axes if axis not in sided]
    b, m, n = (Span.of(axes, kernel.expressions) for axes in (batch, rows, columns))
    return Contraction(reduction.results[0], lhs, rhs, b, m, n, span_of(reduction))


def unconverted(factor: Expr) -> Expr:
    converts = isinstance(factor, Apply) and isinstance(factor.op, ops.Convert)
    return factor.needs[0] if converts else factor
