"""Arithmetic, rounding and the elementary functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from xlapy.importers.aten.promotion import pointwise, promoted
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing import arithmetic
from xlapy.importers.tracing.arithmetic import copy_sign, divisor, is_nan
from xlapy.importers.tracing.loops import repeat_while_any
from xlapy.importers.tracing.tensor import Tensor, broadcast, require, where
from xlapy.ir import I32, Op, integer_type, ops

#: Each has the same name in `aten` and in `prims`.
_SAME_AS: dict[str, Op] = {
    "acos": ops.Acos(),
    "acosh": ops.Acosh(),
    "asin": ops.Asin(),
    "asinh": ops.Asinh(),
    "atan": ops.Atan(),
    "atan2": ops.Atan2(),
    "atanh": ops.Atanh(),
    "bitwise_and": ops.And(),
    "bitwise_not": ops.Not(),
    "bitwise_or": ops.Or(),
    "bitwise_xor": ops.Xor(),
    "cos": ops.Cosine(),
    "cosh": ops.Cosh(),
    "erf": ops.Erf(),
    "erfc": ops.Erfc(),
    "exp": ops.Exp(),
    "expm1": ops.Expm1(),
    "lgamma": ops.Lgamma(),
    "log": ops.Log(),
    "log1p": ops.Log1p(),
    "maximum": ops.Maximum(),
    "minimum": ops.Minimum(),
    "mul": ops.Multiply(),
    "neg": ops.Negate(),
    "rsqrt": ops.Rsqrt(),
    "sin": ops.Sine(),
    "sinh": ops.Sinh(),
    "sqrt": ops.Sqrt(),
    "tan": ops.Tan(),
    "tanh": ops.Tanh(),
}


def _applying(op: Op) -> Callable[..., Tensor]:
    return (lambda x: x.apply(op)) if op.arity == 1 else (lambda a, b: a.apply(op, b))


for _name, _op in _SAME_AS.items():
    pointwise(_name, f"prims.{_name}")(_applying(_op))
pointwise("prims.cbrt")(_applying(ops.Cbrt()))
pointwise("bitwise_left_shift", "__lshift__", "prims.shift_left")(_applying(ops.ShiftLeft()))
pointwise("bitwise_right_shift", "__rshift__", "prims.shift_right_arithmetic")(
    arithmetic.shift_right
)
pointwise("remainder", "prims.remainder")(arithmetic.floored_remainder)
pointwise("floor_divide")(arithmetic.floor_divide)
pointwise("copysign")(copy_sign)
aten("abs", "prims.abs")(arithmetic.absolute)


def _scaled(x: Tensor, factor: Any) -> Tensor:
    if isinstance(factor, Tensor):
        return x * factor.to(x.element)
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


@pointwise("add.Tensor", "add.Scalar", "prims.add")
def add(a: Tensor, b: Tensor, scale: Tensor | None = None, *, alpha: Any = 1) -> Tensor:
    """The overload for a scalar has `alpha` as a third positional argument."""
    return a + _scaled(b, alpha if scale is None else scale)


@pointwise("sub.Tensor", "sub.Scalar", "prims.sub")
def subtract(a: Tensor, b: Tensor, scale: Tensor | None = None, *, alpha: Any = 1) -> Tensor:
    return a - _scaled(b, alpha if scale is None else scale)


@pointwise("rsub")
def subtract_from(a: Tensor, b: Tensor, scale: Tensor | None = None, *, alpha: Any = 1) -> Tensor:
    return subtract(b, a, scale, alpha=alpha)


@pointwise("addcmul")
def add_product(x: Tensor, a: Tensor, b: Tensor, *, value: Any) -> Tensor:
    return x + _scaled(a, value) * b


@pointwise("prims.fma")
def multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a * b + c


@pointwise("addcdiv")
def add_quotient(x: Tensor, a: Tensor, b: Tensor, *, value: Any) -> Tensor:
    return x + _scaled(a, value) / b


@pointwise("lerp")
def interpolate(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """From the nearer end, so that both ends are exact."""
    is_near = abs(weight) < 0.5
    return where(is_near, start, end) + where(is_near, weight, weight - 1) * (end - start)


@pointwise("div", "true_divide", "prims.div")
def divide(a: Tensor, b: Tensor, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return arithmetic.floor_divide(a, b)
    return truncate(a / divisor(b)) if rounding_mode else a / divisor(b)


@pointwise("fmod", "prims.fmod")
def truncated_remainder(a: Tensor, b: Tensor) -> Tensor:
    return a.apply(ops.Remainder(), divisor(b))


@pointwise("reciprocal", "prims.reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


#: Eager has these too, and they differ from `pow` at -0 and -inf.
_POWERS: dict[complex, Callable[[Tensor], Tensor]] = {
    0: lambda x: x.like(1).broadcast_to(x.shape),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: Tensor.sqrt,
    -0.5: lambda x: x.apply(ops.Rsqrt()),
    -1: reciprocal,
    -2: lambda x: 1 / (x * x),
}


@aten("pow", "prims.pow")
def power(base: Any, exponent: Any, *, node: Call) -> Tensor:
    x, y = promoted(node, base, exponent)
    if isinstance(exponent, int | float):
        require(exponent >= 0 or not x.element.is_integer, "an integer has no negative powers")
        if exponent in _POWERS:
            return _POWERS[exponent](x)
    return x | ~y if x.element.is_bool else x.apply(ops.Power(), y)


@pointwise("exp2", "prims.exp2")
def exp2(x: Tensor) -> Tensor:
    return x.like(2).apply(ops.Power(), x)


@aten("ldexp")
def ldexp(x: Tensor, exponent: Tensor, *, node: Call) -> Tensor:
    wide, count = promoted(node, x, exponent)
    if not exponent.element.is_integer or wide.element.is_complex:
        return wide * exp2(count)
    # In three steps, since the whole power may be out of range when the product is not.
    count = count.clip(-_EXPONENT_SPAN[count.element.bits], _EXPONENT_SPAN[count.element.bits])
    third = truncate(count / 3)
    return wide * exp2(count - 2 * third) * exp2(third) * exp2(third)


#: By a float's width: more doublings than lie between its least and its greatest number.
_EXPONENT_SPAN = {32: 300, 64: 2200}


@aten("frexp", "prims.frexp")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.widened()
    digits, bias = (23, 126) if x.element.bits == 32 else (52, 1022)
    is_subnormal = abs(x) < 2.0**-bias
    normal = where(is_subnormal, x * 2.0**digits, x)
    bits = normal.op(ops.Bitcast(integer_type(x.element.bits, signed=True)))
    exponent = (bits << 1 >> (digits + 1)) - bias
    mantissa = (bits - (exponent << digits)).op(ops.Bitcast(x.element))
    exponent = where(is_subnormal, exponent - digits, exponent).to(I32)
    is_plain = x.differs(0) & x.apply(ops.IsFinite())
    return where(is_plain, mantissa, x), where(is_plain, exponent, 0)


@aten("nextafter", "prims.nextafter")
def next_after(a: Tensor, b: Tensor, *, node: Call) -> Tensor:
    return a.to(node.element).apply(ops.NextAfter(), b.to(node.element))


def _complex_logarithm(z: Tensor, base: int) -> Tensor:
    """Each part is scaled alone, since a complex product with the infinity at 0 has a NaN."""
    real, imag = (part * (1 / math.log(base)) for part in (z.log().real(), z.log().imag()))
    return real.apply(ops.Complex(), imag)


@pointwise("log2", "prims.log2")
def log2(x: Tensor) -> Tensor:
    if x.element.is_complex:
        return _complex_logarithm(x, 2)
    # The exponent is kept apart, so that a power of two gives a whole number.
    mantissa, exponent = frexp(x)
    is_low = mantissa < math.sqrt(0.5)
    near_one, exponent = where(is_low, mantissa * 2, mantissa), exponent - is_low.to(I32)
    return near_one.log() * (1 / math.log(2)) + exponent.to(x.element)


@pointwise("log10", "prims.log10")
def log10(x: Tensor) -> Tensor:
    if x.element.is_complex:
        return _complex_logarithm(x, 10)
    result = x.log() * (1 / math.log(10))
    # Code that counts digits needs a power of ten to give a whole number.
    return where(x.like(10).apply(ops.Power(), result.rint()).equals(x), result.rint(), result)


@pointwise("hypot", "prims.hypot")
def hypot(a: Tensor, b: Tensor) -> Tensor:
    large, small = abs(a).maximum(abs(b)), abs(a).minimum(abs(b))
    ratio = small / large
    length = where(large.equals(0), 0, large * (ratio * ratio + 1).sqrt())
    return where(abs(a).equals(math.inf) | abs(b).equals(math.inf), math.inf, length)


@pointwise("floor", "prims.floor")
def floor(x: Tensor) -> Tensor:
    return x.floor() if x.element.is_float else x


@pointwise("ceil", "prims.ceil")
def ceil(x: Tensor) -> Tensor:
    return x.apply(ops.Ceil()) if x.element.is_float else x


@pointwise("trunc", "prims.trunc")
def truncate(x: Tensor) -> Tensor:
    return where(x < 0, ceil(x), x.floor()) if x.element.is_float else x


@pointwise("frac")
def fraction(x: Tensor) -> Tensor:
    return x - truncate(x)


@pointwise("round", "prims.round")
def round_to(x: Tensor, *, decimals: int = 0) -> Tensor:
    if not x.element.is_float:
        return x
    scale = 10.0 ** abs(decimals)
    return (x / scale).rint() * scale if decimals < 0 else (x * scale).rint() / scale


@pointwise("sign", "sgn", "prims.sign")
def sign(x: Tensor) -> Tensor:
    """Of a real NaN it is 0."""
    if x.element.is_complex:
        return x.apply(ops.Sign())
    return x if x.element.is_bool else (x > 0).to(x.element) - (x < 0).to(x.element)


@pointwise("clamp")
def clamp(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


pointwise("clamp_min")(_applying(ops.Maximum()))
pointwise("clamp_max")(_applying(ops.Minimum()))


@pointwise("fmax", "prims.fmax")
def greater_number(a: Tensor, b: Tensor) -> Tensor:
    return where(is_nan(b) | (a > b), a, b)


@pointwise("fmin", "prims.fmin")
def lesser_number(a: Tensor, b: Tensor) -> Tensor:
    return where(is_nan(b) | (a < b), a, b)


@pointwise("gcd", "prims.gcd")
def greatest_common_divisor(a: Tensor, b: Tensor) -> Tensor:
    def step(_: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        is_pending, a, b = state
        rest = where(is_pending, a.apply(ops.Remainder(), b), 0)
        return [rest.differs(0), where(is_pending, b, a), rest]

    start = broadcast(b.differs(0), arithmetic.absolute(a), arithmetic.absolute(b))
    return repeat_while_any(start, step)[1]
