"""The base of all elementwise ops, and those whose result is exact or correctly rounded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from attrs import frozen

from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.numerics import convert, to_bits, widen, widest
from xlapy.ir.op import Op, OpTypeError
from xlapy.ir.types import BOOL, C64, C128, F32, F64, Array, ElementType, Kind, TensorType
from xlapy.ir.types import element_type as element_of


@frozen
class Elementwise(Op):
    """Each result element depends only on the operands' elements at the same position.

    All operands have the result's shape. `evaluate` also accepts arrays that merely broadcast.
    """

    kinds: ClassVar[Kind] = Kind.ANY
    #: The NumPy meaning, on operands that `widen` has been applied to.
    formula: ClassVar[Callable[..., Any]]

    def result_element(self, operand: ElementType) -> ElementType:
        return operand

    def result_type(self, *operands: TensorType) -> TensorType:
        first = operands[0]
        for operand in operands[1:]:
            if operand != first:
                raise OpTypeError(self, operands, "C1", "operands must have the same type")
        if first.element.kind not in self.kinds:
            kinds = " or ".join(str(kind.name).lower() for kind in self.kinds)
            raise OpTypeError(self, operands, "I1", f"elements must be {kinds}")
        element = self.result_element(first.element)
        return first if element is first.element else first.with_element(element)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(operands[0].rank), len(operands))

    def evaluate(self, *operands: Array) -> Array:
        result = self.formula(*map(widen, operands))
        return convert(result, self.result_element(element_of(operands[0].dtype)))


@frozen
class Unary(Elementwise):
    arity = 1


@frozen
class Binary(Elementwise):
    arity = 2


@frozen
class Add(Binary):
    """On booleans, logical or."""

    formula = np.add


@frozen
class Subtract(Binary):
    kinds = Kind.NUMBER
    formula = np.subtract


@frozen
class Multiply(Binary):
    """On booleans, logical and."""

    formula = np.multiply


def _truncated_remainder(lhs: Array, rhs: Array) -> Array:
    # Any number is a multiple of -1, and MIN % -1 must not reach the hardware.
    harmless = (rhs == 0) | (rhs == -1) if rhs.dtype.kind == "i" else rhs == 0
    return np.where(rhs == 0, lhs, np.fmod(lhs, np.where(harmless, rhs.dtype.type(1), rhs)))


@frozen
class Divide(Binary):
    """Integers round toward zero. As in XLA, x / 0 has all bits set and MIN / -1 is MIN."""

    kinds = Kind.NUMBER

    def formula(self, lhs: Array, rhs: Array) -> Any:
        if lhs.dtype.kind == "f":
            return lhs / rhs
        if lhs.dtype.kind == "c":
            return widest(lhs) / widest(rhs)
        one = rhs.dtype.type(1)
        quotient = (lhs - _truncated_remainder(lhs, rhs)) // np.where(rhs == 0, one, rhs)
        return np.where(rhs == 0, ~(one - one), quotient)


@frozen
class Remainder(Binary):
    """Has the sign of the dividend. As in XLA, an integer x % 0 is x."""

    kinds = Kind.INTEGER | Kind.FLOAT

    def formula(self, lhs: Array, rhs: Array) -> Any:
        return np.fmod(lhs, rhs) if lhs.dtype.kind == "f" else _truncated_remainder(lhs, rhs)


def _exceeds(lhs: Array, rhs: Array) -> Any:
    """`lhs > rhs`, with +0 above -0 and complex numbers in lexicographic order."""
    if lhs.dtype.kind == "c":
        return np.where(lhs.real == rhs.real, lhs.imag > rhs.imag, lhs.real > rhs.real)
    if lhs.dtype.kind == "f":
        return (lhs > rhs) | ((lhs == rhs) & np.signbit(rhs))
    return lhs > rhs


def _is_real_nan(operand: Array) -> Any:
    return np.isnan(operand) if operand.dtype.kind == "f" else False


@frozen
class Maximum(Binary):
    """IEEE maximum: NaN if either is, and +0 above -0."""

    def formula(self, lhs: Array, rhs: Array) -> Any:
        keep_lhs = _exceeds(lhs, rhs) | _is_real_nan(lhs)
        return np.where(keep_lhs, lhs, rhs)


@frozen
class Minimum(Binary):
    """IEEE minimum: NaN if either is, and -0 below +0."""

    def formula(self, lhs: Array, rhs: Array) -> Any:
        keep_lhs = _exceeds(rhs, lhs) | _is_real_nan(lhs)
        return np.where(keep_lhs, lhs, rhs)


@frozen
class Negate(Unary):
    kinds = Kind.NUMBER
    formula = np.negative


@frozen
class Abs(Unary):
    kinds = Kind.SIGNED | Kind.INEXACT

    def result_element(self, operand: ElementType) -> ElementType:
        return operand.real

    def formula(self, operand: Array) -> Any:
        return np.abs(widest(operand))


@frozen
class Sign(Unary):
    """Zeros keep their sign. A complex number is scaled to magnitude 1."""

    kinds = Kind.SIGNED | Kind.INEXACT

    def formula(self, operand: Array) -> Any:
        if operand.dtype.kind != "c":
            return np.where(operand == 0, operand, np.sign(operand))
        wide = widest(operand)
        unit = _make_complex(wide.real / np.abs(wide), wide.imag / np.abs(wide))
        return np.where(wide == 0, wide, unit)


@frozen
class Floor(Unary):
    kinds = Kind.FLOAT
    formula = np.floor


@frozen
class Ceil(Unary):
    kinds = Kind.FLOAT
    formula = np.ceil


@frozen
class RoundNearestEven(Unary):
    kinds = Kind.FLOAT
    formula = np.rint


@frozen
class RoundNearestAfz(Unary):
    """Ties round away from zero."""

    kinds = Kind.FLOAT

    def formula(self, operand: Array) -> Any:
        whole = np.trunc(operand)
        return np.where(np.abs(operand - whole) >= 0.5, whole + np.sign(operand), whole)


@frozen
class IsFinite(Unary):
    kinds = Kind.FLOAT
    formula = np.isfinite

    def result_element(self, operand: ElementType) -> ElementType:
        return BOOL


@frozen
class Clamp(Elementwise):
    """Operands are (low, operand, high): `minimum(maximum(operand, low), high)`."""

    arity = 3

    def formula(self, low: Array, operand: Array, high: Array) -> Any:
        return Minimum().formula(Maximum().formula(operand, low), high)


@frozen
class Select(Elementwise):
    """Operands are (predicate, on_true, on_false)."""

    arity = 3

    def result_type(self, *operands: TensorType) -> TensorType:
        predicate, on_true, on_false = operands
        self.require(predicate.element.is_bool, operands, "I1", "the predicate must be boolean")
        self.require(predicate.shape == on_true.shape, operands, "C1", "shapes must match")
        self.require(on_true == on_false, operands, "C2", "both choices must have the same type")
        return on_true

    def evaluate(self, *operands: Array) -> Array:
        return np.where(operands[0], operands[1], operands[2])


_COMPARISONS: dict[str, np.ufunc] = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


@frozen
class Compare(Binary):
    """`total_order` ranks floats -NaN < -inf < -0 < +0 < inf < NaN."""

    direction: str
    total_order: bool = False

    def result_element(self, operand: ElementType) -> ElementType:
        return BOOL

    def result_type(self, *operands: TensorType) -> TensorType:
        known = self.direction in _COMPARISONS
        self.require(known, operands, "I3", "the direction must be EQ, NE, LT, LE, GT or GE")
        fits = not self.total_order or operands[0].element.is_float
        self.require(fits, operands, "C3", "TOTALORDER compares floats only")
        return super().result_type(*operands)

    def evaluate(self, *operands: Array) -> Array:
        keys = map(_total_order_key if self.total_order else widen, operands)
        return np.asarray(_COMPARISONS[self.direction](*keys))


def _total_order_key(operand: Array) -> Array:
    element = element_of(operand.dtype)
    bits = to_bits(operand).astype(np.uint64)
    if element.name == "f8E8M0FNU":  # It has no sign bit.
        return bits
    sign = np.uint64(1 << (element.bits - 1))
    magnitude = (bits & (sign - np.uint64(1))).astype(np.int64)
    return np.where(bits & sign, -1 - magnitude, magnitude)


@frozen
class Convert(Unary):
    """Rounds to nearest even. Float to integer truncates and saturates, and NaN becomes 0."""

    element: ElementType

    def result_element(self, operand: ElementType) -> ElementType:
        return self.element

    def evaluate(self, *operands: Array) -> Array:
        return convert(operands[0], self.element)


def _make_complex(real: Array, imag: Array) -> Array:
    # Not real + 1j * imag, which turns an infinite part into NaN.
    real, imag = np.broadcast_arrays(real, imag)
    result = np.empty(real.shape, np.result_type(real, np.complex64))
    result.real, result.imag = real, imag
    return result


@frozen
class Complex(Binary):
    kinds = Kind.FLOAT

    def result_element(self, operand: ElementType) -> ElementType:
        return C64 if operand == F32 else C128

    def result_type(self, *operands: TensorType) -> TensorType:
        self.require(operands[0].element in (F32, F64), operands, "I1", "parts are f32 or f64")
        return super().result_type(*operands)

    def formula(self, real: Array, imag: Array) -> Any:
        return _make_complex(real, imag)


@frozen
class Real(Unary):
    kinds = Kind.INEXACT

    def result_element(self, operand: ElementType) -> ElementType:
        return operand.real

    def formula(self, operand: Array) -> Any:
        return operand.real


@frozen
class Imag(Unary):
    kinds = Kind.INEXACT

    def result_element(self, operand: ElementType) -> ElementType:
        return operand.real

    def formula(self, operand: Array) -> Any:
        return operand.imag
