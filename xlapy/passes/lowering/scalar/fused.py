"""`a * b + c` with one rounding, from ops that each round.

The method is Boldo and Melquiond's: split the product and the sum into exact parts, and round
the small parts to odd. It needs no wider type, and holds whether or not a backend fuses products.
"""

from __future__ import annotations

import math

from xlapy.passes.lowering.scalar.double_word import Pair, exact_sum, half_precision
from xlapy.passes.lowering.scalar.term import Term, where


def fma(a: Term, b: Term, c: Term) -> Term:
    """For f32 and f64."""
    precision, product = a.mantissa_bits + 1, a * b
    is_ordered = abs(a) >= abs(b)
    large, small = where(is_ordered, a, b), where(is_ordered, b, a)

    # Scale by a power of two, so that no part overflows and none that matters underflows.
    lift, near_overflow = 2.0 ** (3 * precision + 8), 2.0 ** (a.bias - 2)
    size = abs(product) + abs(c)
    is_tiny, is_huge = size < 2.0 ** (2 * precision + 8 - a.bias), size > near_overflow
    # Splitting rounds up, so a factor near overflow gives way even if the product is modest.
    is_lowered = is_huge | (abs(large) > near_overflow)
    large = where(is_lowered, large * 0.25, large)
    small = where(is_tiny, small * lift, where(is_lowered & ~is_huge, small * 4, small))
    # Beside a huge product, a small addend only breaks ties, and must not vanish.
    addend = where(is_tiny, c * lift, where(is_huge & (abs(c) > 1), c * 0.25, c))

    high, low = _exact_product(large, small)
    leading, rest = _two_sum(addend, high)
    total, error = _two_sum(leading, _sum_to_odd(rest, low))
    result = where(is_tiny, _unlifted(total, error, lift), where(is_huge, total * 4, total))
    return where(_is_ordinary(total), result, _special(a, b, c))


def narrow_fma(a: Term, b: Term, c: Term) -> Term:
    """For narrow floats held in f32, where their product is exact. The caller rounds the result."""
    total = _sum_to_odd(a * b, c)
    return where(_is_ordinary(total), total, _special(a, b, c))


def _is_ordinary(x: Term) -> Term:
    return (abs(x) > 0) & (abs(x) < math.inf)


def _special(a: Term, b: Term, c: Term) -> Term:
    """The result if it is zero, infinite or NaN. The product may have overflowed or underflowed."""
    has_product = _is_ordinary(a) & _is_ordinary(b)
    result = where(has_product & c.equals(0), a * b, a * b + c)
    return where(has_product & abs(c).equals(math.inf), c, result)


def _exact_product(a: Term, b: Term) -> Pair:
    (a_high, a_low), (b_high, b_low) = _rounded_halves(a), _rounded_halves(b)
    high, low = exact_sum(a_high * b_high, a_high * b_low + a_low * b_high)
    return exact_sum(high, low + a_low * b_low)


def _rounded_halves(x: Term) -> Pair:
    """Rounding puts one bit in the low half's sign, so that every product of halves is exact."""
    unit = 1 << (x.mantissa_bits + 1 - half_precision(x))
    high = ((x.as_unsigned() + unit // 2) & -unit).as_float()
    return Pair(high, x - high)


def _two_sum(x: Term, y: Term) -> Pair:
    """A rounded sum and its error, whichever term is larger."""
    total = x + y
    share = total - x
    return Pair(total, (x - (total - share)) + (y - share))


def _sum_to_odd(x: Term, y: Term) -> Term:
    """If inexact, the neighbour whose last bit is set. A later, coarser rounding is then right."""
    total, error = _two_sum(x, y)
    bits = total.as_unsigned()
    was_rounded_outward = (bits ^ error.as_unsigned()) >> (x.width - 1)
    return where(abs(error) > 0, ((bits - was_rounded_outward) | 1).as_float(), total)


def _unlifted(total: Term, error: Term, lift: float) -> Term:
    """`(total + error) / lift`. A subnormal result is rounded again, so `error` must break ties."""
    dropped = total - total * (1 / lift) * lift
    half_step = math.ldexp(lift, -total.bias - total.mantissa_bits)
    is_past_tie = (dropped.equals(half_step) & (error > 0)) | (
        dropped.equals(-half_step) & (error < 0)
    )
    return where(is_past_tie, total + dropped, total) * (1 / lift)
