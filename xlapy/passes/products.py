"""Questions about the weights of dots and convolutions, and the constants applied after them."""

from __future__ import annotations

from xlapy.ir import Array, Node, Value, ops
from xlapy.ir.ops.quantized_group import product_axis
from xlapy.passes.matching import broadcast_of
from xlapy.passes.packing import known_array


def result_axis(product: Node, axis: int, side: int = 1) -> int | None:
    """Where an axis of one factor lies in the result. None if it is summed over or slides."""
    op = product.op
    assert isinstance(op, ops.DotGeneral | ops.Convolution)
    lhs, rhs = (operand.type.rank for operand in product.operands)
    return product_axis(op, (lhs, rhs), axis, side)


def per_channel(value: Value) -> tuple[int | None, Array] | None:
    """For a constant that varies along at most one axis: that axis, and its values along it."""
    axes = tuple(range(value.type.rank))
    while (array := known_array(value)) is None:
        if (inner := broadcast_of(value)) is None:
            return None
        value, axes = inner[0], tuple(axes[axis] for axis in inner[1])
    varying = [axis for axis, size in zip(axes, array.shape) if size != 1]
    if len(varying) > 1 or not array.size:
        return None
    return (varying[0] if varying else None), array.reshape(-1)


def along(vector: Array, axis: int | None, rank: int) -> Array:
    """`vector` shaped to broadcast along one axis of an array."""
    return vector.reshape([-1 if each == axis else 1 for each in range(rank)])


def root_constant(value: Value) -> Value:
    """The constant that `known_array` reads."""
    while value.operands:
        value = value.operands[0]
    return value
