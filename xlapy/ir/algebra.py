"""The binary ops that reductions are built from: their identities, and their totals' type."""

from __future__ import annotations

import numpy as np

from xlapy.ir import ops
from xlapy.ir.builder import extremes
from xlapy.ir.graph import Function, Node
from xlapy.ir.op import Op
from xlapy.ir.ops.reduction import combiner_of
from xlapy.ir.types import F32, Array, ElementType


def total_type(element: ElementType) -> ElementType:
    """The type of a running sum or product. In f16, adding 1 to 2048 would change nothing."""
    return F32 if element.is_float and element.bits < 32 else element


def sums_narrow_floats(body: Function) -> bool:
    """Whether it adds or multiplies in a type so narrow that a running total must be wider."""
    element = body.results[0].element
    return isinstance(combiner_of(body), ops.Add | ops.Multiply) and total_type(element) != element


def scatters_narrow_sums(node: Node) -> bool:
    """Whether it keeps running totals in a result that is too narrow for them."""
    op = node.op
    if isinstance(op, ops.Put):
        return op.combine == "add" and total_type(node.type.element) != node.type.element
    return isinstance(op, ops.Scatter) and not op.unique_indices and sums_narrow_floats(op.body)


def identity(combiner: Op, element: ElementType) -> Array:
    """The value that a commutative op ignores."""
    match combiner:
        case ops.Maximum() | ops.Minimum():
            return np.asarray(extremes(element)[isinstance(combiner, ops.Minimum)], element.dtype)
        case ops.Multiply():
            return np.ones((), element.dtype)
        case ops.And():
            return np.asarray(~np.zeros((), element.dtype))
    return np.asarray(-0.0).astype(element.dtype)
