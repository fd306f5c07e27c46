"""Fits products of known weights to instructions that take several steps of depth at once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from xlapy.ir import I8, I32, U8, Builder, ElementType, Function, Node, Value, ops
from xlapy.passes.packing import derive_from, known_array
from xlapy.passes.rewrite import rewrite


def is_byte_product(node: Node) -> bool:
    """Whether it is a dot or a convolution of 8-bit integers that sums in i32."""
    if not isinstance(node.op, ops.DotGeneral | ops.Convolution) or node.op.element != I32:
        return False
    return all(operand.element in (I8, U8) for operand in node.operands)


def fit_byte_products(function: Function, lhs_element: ElementType) -> Function:
    """Where the weights are known and signed, give the left factor this type and a depth of 4n.

    Run it after `pad_images`, since a convolution's own padding would change its meaning.
    """

    def wanted(node: Node) -> tuple[ElementType, int] | None:
        is_signed = is_byte_product(node) and node.operands[1].element == I8
        return (lhs_element, 4) if is_signed else None

    return fit_products(function, wanted)


def fit_products(
    function: Function, wanted: Callable[[Node], tuple[ElementType, int] | None]
) -> Function:
    """`wanted` gives a product's left factor a type, and its depth a number to be a multiple of.

    The type is its own, or for bytes the other kind of byte.
    """

    def fit(node: Node, build: Builder) -> Value | None:
        if not isinstance(node.op, ops.DotGeneral | ops.Convolution) or not (wish := wanted(node)):
            return None
        op, (lhs, rhs), (lhs_element, steps) = node.op, node.operands, wish
        weights, axes = known_array(rhs), _axes(node)
        if weights is None or axes is None or not weights.size:
            return None
        lhs_depth, rhs_depth, rhs_columns, columns = axes
        if missing := -weights.shape[rhs_depth] % steps:
            high = [missing * (axis == lhs_depth) for axis in range(lhs.type.rank)]
            ends = [(0, missing * (axis == rhs_depth)) for axis in range(weights.ndim)]
            padded = build.pad(lhs, 0, [0] * len(high), high)
            longer = derive_from(rhs, ("padded", *ends), lambda array: np.pad(array, ends))
            return build.apply(op, padded, build.constant(longer))
        if lhs.element == lhs_element:
            return None
        # Flipping the top bit adds 128 to a signed byte, and takes 128 from an unsigned one.
        flipped = build.bitcast(build.xor(build.bitcast(lhs, U8), 0x80), lhs_element)
        others = tuple(axis for axis in range(weights.ndim) if axis != rhs_columns)
        sums = derive_from(rhs, ("summed", others), lambda array: array.sum(others, np.int64))
        excess = sums * (128 if lhs_element == U8 else -128)
        correction = build.broadcast_in_dim(build.constant(excess, I32), node.type.shape, [columns])
        return build.subtract(build.apply(op, flipped, rhs), correction)

    return rewrite(function, [fit])


def _axes(node: Node) -> tuple[int, int, int, int] | None:
    """The depth axis of each factor, and the column axis of the weights and of the result."""
    op = node.op
    if isinstance(op, ops.DotGeneral):
        plain = (
            node.operands[1].type.rank == 2 and len(op.rhs_contracting) == 1 and not op.rhs_batch
        )
        if not plain:
            return None
        return (
            op.lhs_contracting[0],
            op.rhs_contracting[0],
            1 - op.rhs_contracting[0],
            node.type.rank - 1,
        )
    assert isinstance(op, ops.Convolution)
    has_zeros = any(op.padding_low + op.padding_high) or any(step != 1 for step in op.lhs_dilation)
    if has_zeros or op.feature_group_count * op.batch_group_count > 1:
        return None
    return op.input_axes[1], op.kernel_axes[1], op.kernel_axes[0], op.output_axes[1]
