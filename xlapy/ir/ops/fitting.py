"""Ops that fit a graph to a device that lacks some types or shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from attrs import frozen

from xlapy.errors import XlapyError
from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.graph import Value
from xlapy.ir.numerics import convert
from xlapy.ir.ops.composite import Composite
from xlapy.ir.types import Array, ElementType, TensorType

if TYPE_CHECKING:
    from xlapy.ir.builder import Builder


@frozen
class CompareAs(Composite):
    """A comparison that gives 1 or 0 of the type `element`, for a device with no booleans."""

    arity = 2

    direction: str
    element: ElementType

    def result_type(self, lhs: TensorType, rhs: TensorType) -> TensorType:
        self.require(lhs == rhs, (lhs, rhs), "C1", "operands must have the same type")
        return lhs.with_element(self.element)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(operands[0].rank), len(operands))

    def decompose(self, build: Builder, lhs: Value, rhs: Value) -> Value:
        return build.convert(build.compare(self.direction, lhs, rhs), self.element)


@frozen
class SelectNonzero(Composite):
    """A select whose predicate is a number, for a device with no booleans."""

    arity = 3

    def result_type(
        self, mask: TensorType, on_true: TensorType, on_false: TensorType
    ) -> TensorType:
        alike = mask.shape == on_true.shape and on_true == on_false
        self.require(alike, (mask, on_true, on_false), "C1", "the operands must be alike")
        return on_true

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(operands[0].rank), len(operands))

    def decompose(self, build: Builder, mask: Value, on_true: Value, on_false: Value) -> Value:
        return build.select(build.compare("NE", mask, 0), on_true, on_false)


@frozen
class HostOp(Composite):
    """Done by the host, to a tensor that the device cannot hold. No backend sees one."""


@frozen
class HostCast(HostOp):
    """A reshape and a conversion. An integer that does not fit is an error, and never wraps."""

    arity = 1

    type: TensorType

    def result_type(self, operand: TensorType) -> TensorType:
        self.require(operand.size == self.type.size, (operand,), "size", "the sizes must be equal")
        return self.type

    def decompose(self, build: Builder, operand: Value) -> Value:
        return build.reshape(build.convert(operand, self.type.element), self.type.shape)

    def evaluate(self, *operands: Array) -> Array:
        (operand,), element = operands, self.type.element
        if element.is_integer and operand.dtype.kind in "iu" and operand.size:
            low, high = element.integer_range
            for extreme in (int(operand.min()), int(operand.max())):
                if not low <= extreme <= high:
                    raise XlapyError(f"the index {extreme} does not fit the device's {element}")
        with np.errstate(all="ignore"):
            return np.asarray(convert(operand, element)).reshape(self.type.shape)


@frozen
class HostSlice(HostOp):
    arity = 1

    axis: int
    start: int
    limit: int

    def result_type(self, operand: TensorType) -> TensorType:
        (result,) = self.decomposition([operand]).results
        return result.type

    def decompose(self, build: Builder, operand: Value) -> Value:
        return build.slice_axis(operand, self.axis, self.start, self.limit)


@frozen
class HostJoin(HostOp):
    axis: int

    def result_type(self, *operands: TensorType) -> TensorType:
        (result,) = self.decomposition(operands).results
        return result.type

    def decompose(self, build: Builder, *operands: Value) -> Value:
        return build.concatenate(operands, self.axis)
