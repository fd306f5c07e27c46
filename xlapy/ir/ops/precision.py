"""Ops that change how many bits an element has."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np
from attrs import field, frozen

from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.numerics import convert, from_bits, to_bits, widest
from xlapy.ir.op import Op
from xlapy.ir.ops.elementwise import Unary
from xlapy.ir.types import Array, ElementType, Kind, TensorType, element_type


@frozen
class ReducePrecision(Unary):
    """Rounds to a smaller float format, ties to even, and keeps the operand's type.

    With fewer exponent bits than the operand, what would be subnormal in that format becomes zero.
    As in XLA, NaN stays NaN unless there are no mantissa bits, when it becomes infinity.
    """

    kinds = Kind.FLOAT

    exponent_bits: int = field(converter=int)
    mantissa_bits: int = field(converter=int)

    def result_type(self, *operands: TensorType) -> TensorType:
        self.require(self.exponent_bits >= 1, operands, "C2", "it needs at least 1 exponent bit")
        self.require(self.mantissa_bits >= 0, operands, "C3", "mantissa bits cannot be negative")
        return super().result_type(*operands)

    def evaluate(self, *operands: Array) -> Array:
        (operand,) = operands
        element = element_type(operand.dtype)
        info = ml_dtypes.finfo(element.dtype)
        original = value = widest(operand)
        if self.mantissa_bits < info.nmant:
            exponent = np.maximum(np.frexp(value)[1] - 1, info.minexp)
            scaled = np.ldexp(value, self.mantissa_bits - exponent)
            rounded = np.rint(scaled)
            if (
                self.mantissa_bits == 0
            ):  # The last bit kept is the exponent's, so that is made even.
                down = (np.abs(scaled) == 1.5) & (exponent % 2 == 1)
                rounded = np.where(down, np.trunc(scaled), rounded)
            value = np.ldexp(rounded, exponent - self.mantissa_bits)
        if self.exponent_bits < info.nexp:
            bias = (1 << (self.exponent_bits - 1)) - 1
            value = np.where(np.abs(value) >= 2.0 ** (bias + 1), value * np.inf, value)
            value = np.where(np.abs(value) < 2.0 ** (1 - bias), value * 0, value)
        if self.mantissa_bits == 0 < info.nmant:
            value = np.where(np.isnan(original), np.inf, value)
        return convert(value, element)


@frozen
class BitcastResize(Op):
    """StableHLO's bitcast_convert between widths. A last axis holds the pieces, lowest first."""

    name = "bitcast_convert"
    arity = 1

    element: ElementType = field(converter=element_type)

    def result_type(self, operand: TensorType) -> TensorType:
        source, target, operands = operand.element, self.element, (operand,)
        same_family = source.is_complex == target.is_complex
        self.require(same_family, operands, "C2", "complex types cast only to complex types")
        narrow, wide = sorted((source.bits, target.bits))
        divides = narrow < wide and wide % narrow == 0
        self.require(divides, operands, "C1", "one width must be a larger multiple of the other")
        pieces = wide // narrow
        if target.bits == narrow:
            return TensorType((*operand.shape, pieces), target)
        fits = operand.shape[-1:] == (pieces,)
        self.require(fits, operands, "C1", f"the last axis must have size {pieces}")
        return TensorType(operand.shape[:-1], target)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(min(operands[0].rank, self.result_type(*operands).rank)))

    def evaluate(self, operand: Array) -> Array:
        source, target = element_type(operand.dtype), self.element
        if source.is_complex:
            shape = self.result_type(TensorType.of(operand)).shape
            return operand.flatten().view(target.dtype).reshape(shape)
        narrow, wide = sorted((source.bits, target.bits))
        shifts = np.arange(0, wide, narrow, dtype=np.uint64)
        bits = to_bits(operand).astype(np.uint64)
        if target.bits == narrow:
            return from_bits(bits[..., np.newaxis] >> shifts, target)
        return from_bits(np.bitwise_or.reduce(bits << shifts, axis=-1), target)
