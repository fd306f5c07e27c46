"""Arithmetic, comparisons and logic, with broadcasting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from xlapy.importers.onnx.operators.registry import choose, operator
from xlapy.importers.tracing.arithmetic import (
    absolute,
    divisor,
    floored_remainder,
    is_nan,
    is_unsigned,
    shift_right,
)
from xlapy.importers.tracing.tensor import Tensor, broadcast, where
from xlapy.ir import F64, Op, ops

_SAME_AS: dict[str, Op] = {
    "Acos": ops.Acos(),
    "Acosh": ops.Acosh(),
    "Asin": ops.Asin(),
    "Asinh": ops.Asinh(),
    "Atan": ops.Atan(),
    "Atanh": ops.Atanh(),
    "BitwiseNot": ops.Not(),
    "Ceil": ops.Ceil(),
    "Cos": ops.Cosine(),
    "Cosh": ops.Cosh(),
    "Erf": ops.Erf(),
    "Exp": ops.Exp(),
    "Expm1": ops.Expm1(),
    "Floor": ops.Floor(),
    "Log1p": ops.Log1p(),
    "Neg": ops.Negate(),
    "Not": ops.Not(),
    "Round": ops.RoundNearestEven(),
    "Sigmoid": ops.Logistic(),
    "Sin": ops.Sine(),
    "Sinh": ops.Sinh(),
    "Sqrt": ops.Sqrt(),
    "Tan": ops.Tan(),
    "Tanh": ops.Tanh(),
    "Add": ops.Add(),
    "And": ops.And(),
    "BitwiseAnd": ops.And(),
    "BitwiseOr": ops.Or(),
    "BitwiseXor": ops.Xor(),
    "Equal": ops.Compare("EQ"),
    "Greater": ops.Compare("GT"),
    "GreaterOrEqual": ops.Compare("GE"),
    "Less": ops.Compare("LT"),
    "LessOrEqual": ops.Compare("LE"),
    "Max": ops.Maximum(),
    "Min": ops.Minimum(),
    "Mul": ops.Multiply(),
    "Or": ops.Or(),
    "Sub": ops.Subtract(),
    "Xor": ops.Xor(),
}


def _applying(op: Op) -> Callable[..., Tensor]:
    if op.arity == 1:
        return lambda x: x.apply(op)
    return lambda *operands: functools.reduce(lambda a, b: a.apply(op, b), operands)


for _kind, _op in _SAME_AS.items():
    operator(_kind)(_applying(_op))


operator("Abs")(absolute)
operator("IsNaN")(is_nan)


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    return x.minimum(1) if is_unsigned(x) else x.apply(ops.Sign())


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


def _wide_total(operands: Sequence[Tensor]) -> Tensor:
    return functools.reduce(Tensor.__add__, map(Tensor.widened, operands))


@operator("Sum")
def total(first: Tensor, *rest: Tensor) -> Tensor:
    # One addition rounds once in any type.
    return first + rest[0] if len(rest) == 1 else _wide_total([first, *rest]).to(first.element)


@operator("Mean")
def mean(*operands: Tensor) -> Tensor:
    return (_wide_total(operands) / len(operands)).to(operands[0].element)


@operator("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    # Exporters write variances and the tanh form of gelu with these powers.
    for count in (2, 3):
        if exponent.is_constant(count):
            return functools.reduce(Tensor.__mul__, [broadcast(base, exponent)[0]] * count)
    wide = base.widened()
    if base.element.is_integer and exponent.element.is_float:
        wide = base.to(F64)
    return wide.apply(ops.Power(), exponent.to(wide.element)).to(base.element)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a.apply(ops.Divide(), divisor(b))


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    if fmod or is_unsigned(a):
        return a.apply(ops.Remainder(), divisor(b))
    rest = floored_remainder(a, b)
    return where(rest.equals(0), where(b < 0, a.like(-0.0), 0), rest)


@operator("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    is_left = choose("direction", direction, {"LEFT": True, "RIGHT": False})
    return x << amount if is_left else shift_right(x, amount)


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    x = x.widened()  # Some narrow floats have no infinity to compare with.
    return (x.equals(-math.inf) & bool(detect_negative)) | (
        x.equals(math.inf) & bool(detect_positive)
    )


@operator("Where")
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return where(condition, x, y)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)
