"""Ops that tell a backend with live extents how much of an axis holds data.

Only a backend that sets `Compiler.live_extents` is given them. A length is an i32 scalar.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from attrs import frozen

from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.graph import Value
from xlapy.ir.ops.composite import Composite
from xlapy.ir.types import I32, TensorType

if TYPE_CHECKING:
    from xlapy.ir.builder import Builder

LENGTH_TYPE = TensorType((), I32)


@frozen
class _UpToLength(Composite):
    axis: int

    def result_type(self, operand: TensorType, length: TensorType, *rest: TensorType) -> TensorType:
        given = (operand, length, *rest)
        self.require(0 <= self.axis < operand.rank, given, "axis", "the axis is out of range")
        self.require(length == LENGTH_TYPE, given, "length", "the length must be an i32 scalar")
        scalar = all(fill == operand.with_shape(()) for fill in rest)
        self.require(scalar, given, "fill", "the fill must be a scalar of the operand's type")
        return operand

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return [
            *shared_loops(x for x in range(operands[0].rank) if x != self.axis),
            AxisLoop({0: self.axis}, self.axis, reads_index=True),
        ]


@frozen
class Mask(_UpToLength):
    """Operands are (operand, length, fill). Positions from `length` on along `axis` are `fill`."""

    arity = 3

    def decompose(self, build: Builder, operand: Value, length: Value, fill: Value) -> Value:
        shape = operand.shape
        is_live = build.compare(
            "LT", build.iota(shape, I32, self.axis), build.broadcast_to(length, shape)
        )
        return build.select(is_live, operand, build.broadcast_to(fill, shape))


@frozen
class Live(_UpToLength):
    """Operands are (operand, length). Along `axis`, positions from `length` on may hold anything.

    So a backend need not compute them, in this value or in those that only it reads.
    """

    arity = 2

    def decompose(self, build: Builder, operand: Value, length: Value) -> Value:
        return operand
