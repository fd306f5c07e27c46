"""Arithmetic that several frameworks define alike, and that is no single op."""

from __future__ import annotations

from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import integer_type, ops


def is_unsigned(x: Tensor) -> bool:
    return x.element.is_integer and not x.element.is_signed


def absolute(x: Tensor) -> Tensor:
    return x if is_unsigned(x) or x.element.is_bool else abs(x)


def is_nan(x: Tensor) -> Tensor:
    return x.differs(x)


def has_sign_bit(x: Tensor) -> Tensor:
    if not x.element.is_float:
        return x < 0
    return x.op(ops.Bitcast(integer_type(x.element.bits, signed=True))) < 0


def copy_sign(magnitude: Tensor, sign: Tensor) -> Tensor:
    return where(has_sign_bit(sign), -abs(magnitude), abs(magnitude))


def shift_right(x: Tensor, amount: Tensor) -> Tensor:
    op = ops.ShiftRightArithmetic() if x.element.is_signed else ops.ShiftRightLogical()
    return x.apply(op, amount)


def divisor(b: Tensor) -> Tensor:
    """The same, once it is checked."""
    if b.element.is_integer:
        b.differs(0).check("an integer divisor must not be zero", b)
    return b


def floored_remainder(a: Tensor, b: Tensor) -> Tensor:
    """Has the divisor's sign, unless it is zero."""
    rest = a.apply(ops.Remainder(), divisor(b))
    return where(rest.differs(0) & (rest < 0).differs(b < 0), rest + b, rest)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """As in Python, it agrees with the remainder: `1 // 0.1` is 9."""
    rest = a.apply(ops.Remainder(), divisor(b))
    quotient = a / b if a.element.is_integer else ((a - rest) / b).rint()
    quotient = where(rest.differs(0) & (rest < 0).differs(b < 0), quotient - 1, quotient)
    if a.element.is_integer:
        return quotient
    return where(
        b.equals(0), a / b, where(quotient.equals(0), copy_sign(quotient, a / b), quotient)
    )
