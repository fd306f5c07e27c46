"""sin, cos and tan, and their inverses."""

from __future__ import annotations

import math

from xlapy.ir import ops
from xlapy.ir.op import Op
from xlapy.ir.types import F32
from xlapy.passes.lowering.scalar import coefficients
from xlapy.passes.lowering.scalar.angle_reduction import half_turns, quarter_turns
from xlapy.passes.lowering.scalar.double_word import PI, Pair, exact_sum, high_half, split_constant
from xlapy.passes.lowering.scalar.term import (
    Term,
    double_or_native,
    flip_sign,
    formula,
    has_sign,
    is_f32,
    polynomial,
    round_by_adding,
    sign_bit,
    where,
    with_sign_of,
)
from xlapy.passes.rewrite import Rule


def _sin_pi(parts: list[Term], *, plus_half: bool = False) -> Term:
    """sin(pi t), where t is the sum that `half_turns` gives."""
    first, second, third = parts
    rough = first + second + third
    n, word = round_by_adding(rough + 0.5 if plus_half else rough)
    t = ((first - (n - 0.5 if plus_half else n)) + second) + third
    return flip_sign(polynomial(t * t, coefficients.SIN_PI) * t, word << 63)


def sine_through_f64(x: Term) -> Term:
    return _sin_pi(half_turns(x)).to(F32)


def cosine_through_f64(x: Term) -> Term:
    return _sin_pi(half_turns(x), plus_half=True).to(F32)


def tan_through_f64(x: Term) -> Term:
    parts = half_turns(x)
    return (_sin_pi(parts) / _sin_pi(parts, plus_half=True)).to(F32)


def _sine_and_cosine(angle: Pair) -> tuple[Pair, Pair]:
    r, tail = angle
    square = r * r
    near_one = exact_sum(r.like(1), square * -0.5)
    sine_rest = polynomial(square, coefficients.SIN) * (square * r) + tail * near_one.high
    cosine_rest = polynomial(square, coefficients.COS) * (square * square) - tail * r
    return Pair(r, sine_rest), Pair(near_one.high, near_one.low + cosine_rest)


def _sine_in_quadrant(quadrant: Term, angle: Pair) -> Term:
    sine, cosine = (high + low for high, low in _sine_and_cosine(angle))
    chosen = where((quadrant & 1).equals(0), sine, cosine)
    return flip_sign(chosen, (quadrant >> 1) << (quadrant.width - 1))


def sine(x: Term) -> Term:
    return flip_sign(_sine_in_quadrant(*quarter_turns(abs(x))), sign_bit(x))


def cosine(x: Term) -> Term:
    quadrant, angle = quarter_turns(abs(x))
    return _sine_in_quadrant(quadrant + 1, angle)


def tan(x: Term) -> Term:
    quadrant, angle = quarter_turns(abs(x))
    sine, cosine = (high + low for high, low in _sine_and_cosine(angle))
    even = (quadrant & 1).equals(0)
    return flip_sign(where(even, sine, -cosine) / where(even, cosine, sine), sign_bit(x))


def _plus_eighth_turns(count: Term, angle: Pair) -> Term:
    """`count * pi / 4 + angle`, for a count from 0 to 4."""
    high, low = split_constant(PI / 4, count.mantissa_bits - 1)
    total, error = exact_sum(count * high, angle.high)
    return total + (error + (count * low + angle.low))


def _negated_if(condition: Term, angle: Pair) -> Pair:
    return Pair(*(where(condition, -part, part) for part in angle))


def _lost_in_division(numerator: Term, denominator: Term, ratio: Term) -> Term:
    """What rounding took from the ratio, or zero where products near it would not be exact."""
    head, divisor_head = high_half(ratio), high_half(denominator)
    rest = (numerator - head * divisor_head) - head * (denominator - divisor_head)
    lost = (rest - (ratio - head) * denominator) / denominator
    return where((abs(numerator) > 2.0**-90) & (abs(ratio) > 2.0**-90), lost, 0)


def atan2(y: Term, x: Term) -> Term:
    rise, run = abs(y), abs(x)
    steep = rise > run
    lesser, greater = where(steep, run, rise), where(steep, rise, run)
    # Near the diagonal, measure from it. Halving keeps the sum finite.
    diagonal = lesser * 2 > greater
    scale = where(greater > 1, x.like(0.5), 1)
    numerator = where(diagonal, (lesser - greater) * scale, lesser)
    denominator = where(diagonal, lesser * scale + greater * scale, greater)
    ratio = numerator / denominator
    equal = lesser.equals(greater)
    ratio = where(equal, 0, ratio)
    square = ratio * ratio
    series = polynomial(square, coefficients.ATAN) * (square * ratio)
    if x.width == 32:
        series = series + _lost_in_division(numerator, denominator, ratio)
    angle = Pair(ratio, series)

    eighths = where(diagonal | (equal & (greater > 0)), x.like(1), 0)
    eighths = where(steep, 2 - eighths, eighths)
    eighths = where(has_sign(x), 4 - eighths, eighths)
    return with_sign_of(y, _plus_eighth_turns(eighths, _negated_if(steep ^ has_sign(x), angle)))


def _asin_or_acos(size: Term) -> tuple[Term, Pair]:
    """Whether `size` is at most 1/2, with its asin if so and otherwise its acos."""
    small = size <= 0.5
    square = where(small, size * size, (1 - size) * 0.5)
    root = square.sqrt()
    root_high = high_half(root)
    root_low = where(root > 0, (square - root_high * root_high) / (root + root_high), 0)
    series = polynomial(square, coefficients.ASIN) * square
    low = where(small, series * size, (series * root + root_low) * 2)
    return small, Pair(where(small, size, root_high * 2), low)


def asin(x: Term) -> Term:
    small, angle = _asin_or_acos(abs(x))
    eighths = where(small, x.like(0), 2)
    return with_sign_of(x, _plus_eighth_turns(eighths, _negated_if(~small, angle)))


def acos(x: Term) -> Term:
    small, angle = _asin_or_acos(abs(x))
    negative = x < 0
    eighths = where(small, 2, where(negative, x.like(4), 0))
    return _plus_eighth_turns(eighths, _negated_if(small ^ negative, angle))


def sine_and_cosine_of_half_turns(x: Term) -> tuple[Term, Term]:
    """sin(pi x) and cos(pi x), or both negated, with no loss of accuracy near their zeros."""
    offset = x - x.rint()
    size = abs(offset)
    near = size <= 0.25
    angle = Pair(where(near, size, 0.5 - size) * math.pi, x.like(0))
    sine, cosine = (high + low for high, low in _sine_and_cosine(angle))
    return with_sign_of(offset, where(near, sine, cosine)), where(near, cosine, sine)


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {
    ops.Sine: (formula(sine_through_f64, is_f32), formula(sine)),
    ops.Cosine: (formula(cosine_through_f64, is_f32), formula(cosine)),
    ops.Tan: (formula(tan_through_f64, is_f32), formula(tan)),
    ops.Atan2: double_or_native(atan2),
    ops.Atan: double_or_native(lambda x: atan2(x, x.like(1))),
    ops.Asin: double_or_native(asin),
    ops.Acos: double_or_native(acos),
}
