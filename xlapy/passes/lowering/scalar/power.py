"""Powers and roots."""

from __future__ import annotations

import math

from xlapy.ir import ops
from xlapy.ir.op import Op
from xlapy.ir.types import F32, F64
from xlapy.passes.lowering.scalar.double_word import halves, high_half, multiply
from xlapy.passes.lowering.scalar.exponential import bounded_exp, exp_limit
from xlapy.passes.lowering.scalar.logarithm import precise_log
from xlapy.passes.lowering.scalar.term import (
    Term,
    formula,
    is_f32,
    is_nan,
    is_wide_integer,
    where,
    with_sign_of,
)
from xlapy.passes.rewrite import Rule


def cbrt(x: Term) -> Term:
    size = abs(x)
    # The guess is cut short so that its square is exact. A series then corrects it.
    guess = high_half((size.log() * (1 / 3)).exp())
    excess = size / (guess * guess) - guess
    ratio = excess / guess
    root = guess + excess * ((ratio * (5 / 81) - 1 / 9) * ratio + 1 / 3)
    return where((size > 0) & (size < math.inf), with_sign_of(x, root), x)


def _with_special_cases(base: Term, exponent: Term, magnitude: Term) -> Term:
    """C's rules for pow, given `abs(base) ** exponent` for a nonzero exponent and base not 1."""
    whole, half = exponent.floor().equals(exponent), exponent * 0.5
    magnitude = where(abs(base).equals(1), 1, magnitude)
    result = where(whole & half.floor().differs(half), with_sign_of(base, magnitude), magnitude)
    result = where((base < 0) & (base > -math.inf) & ~whole, math.nan, result)
    return where(exponent.equals(0), 1, result)


def power_through_f64(base: Term, exponent: Term) -> Term:
    magnitude = (abs(base).to(F64).log() * exponent.to(F64)).exp().to(F32)
    return _with_special_cases(base, exponent, magnitude)


def power(base: Term, exponent: Term) -> Term:
    size = abs(base)
    product = multiply(halves(*precise_log(size)), halves(exponent))
    ordinary = bounded_exp(*product)
    overflows = where(size > 1, exponent > 0, exponent < 0)
    extreme = where(
        is_nan(base) | is_nan(exponent), math.nan, where(overflows, size.like(math.inf), 0)
    )
    in_range = (abs(product.high) < 0.9 * exp_limit(base)) & (size > 0) & (size < math.inf)
    return _with_special_cases(base, exponent, where(in_range, ordinary, extreme))


def integer_power(base: Term, exponent: Term) -> Term:
    """Squares and multiplies for the lower half of the exponent's bits.

    By then an odd base has become 1 + t, with t^2 = 0 after wrap-around, so that its nth power is
    1 + n t. An even base has become 0.
    """
    steps = base.width // 2
    result, square = base.like(1), base
    for step in range(steps):
        result = where((exponent & (1 << step)).differs(0), result * square, result)
        square = square * square
    rest = exponent >> steps
    result = where(square.equals(0) & rest.differs(0), 0, result * (rest * (square - 1) + 1))
    if not base.element.is_signed:
        return result
    return where((exponent < 0) & base.differs(1) & base.differs(-1), 0, result)


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {
    ops.Rsqrt: (formula(lambda x: 1 / x.sqrt()),),
    ops.Cbrt: (formula(cbrt),),
    ops.Power: (
        formula(power_through_f64, is_f32),
        formula(power),
        formula(integer_power, is_wide_integer),
    ),
}
