"""Complex functions in terms of real ones, free of needless overflow and cancellation.

Each takes and gives (real, imaginary) parts, in f32 or f64. The inverse functions follow Kahan,
"Branch cuts for complex elementary functions" (1987).
"""

from __future__ import annotations

import math
from typing import TypeAlias

from xlapy.ir import ops
from xlapy.passes.lowering.scalar.term import Term, where, with_sign_of

Pair: TypeAlias = tuple[Term, Term]

_LN2 = math.log(2)


def _by_width(x: Term, single: float, double: float) -> float:
    return single if x.width == 32 else double


def _larger(x: Term, y: Term) -> Term:
    return abs(x).apply(ops.Maximum(), abs(y))


def _is_infinite(x: Term, y: Term) -> Term:
    return abs(x).equals(math.inf) | abs(y).equals(math.inf)


def _rescaling(x: Term, y: Term, power: float = 1) -> Term:
    """A power of two that makes `x * x + y * y` safe, itself raised to `power`."""
    limit, step = 2.0 ** _by_width(x, 50, 500), 2.0 ** round(_by_width(x, 90, 600) * power)
    size = _larger(x, y)
    return where(size > limit, 1 / step, where(size < 1 / limit, step, x.like(1)))


def _scaled_hypot(x: Term, y: Term) -> Term:
    scale = _rescaling(x, y)
    u, v = x * scale, y * scale
    return where(_is_infinite(x, y), math.inf, (u * u + v * v).sqrt())


def hypot(x: Term, y: Term) -> Term:
    return _scaled_hypot(x, y) * _rescaling(x, y, -1)


def _log_hypot(x: Term, y: Term) -> Term:
    limit, step = 2.0 ** _by_width(x, 50, 500), _by_width(x, 90, 600) * _LN2
    size = _larger(x, y)
    shift = where(size > limit, step, where(size < 1 / limit, -step, x.like(0)))
    return _scaled_hypot(x, y).log() + shift


def _log_hypot_near_one(x: Term, y: Term, offset: int) -> Term:
    """`log(hypot(x + offset, y))`, which keeps its precision close to the unit circle."""
    grid = 2.0 ** _by_width(x, 10, 24)
    # The heads have so few bits that their share of (x + offset)^2 + y^2 - 1 is exact.
    x_head, y_head = ((part * grid + 0.5).floor() * (1 / grid) for part in (x, y))
    shifted = x_head + offset
    heads = shifted * shifted + y_head * y_head - 1
    x_tail, y_tail = x - x_head, y - y_head
    excess = (
        heads + (2 * shifted * x_tail + 2 * y_head * y_tail) + (x_tail * x_tail + y_tail * y_tail)
    )
    near = (heads > -0.75) & (heads < 3)
    return where(near, excess.log1p() * 0.5, _log_hypot(x + offset, y))


def sign(x: Term, y: Term) -> Pair:
    scale, size = _rescaling(x, y), _scaled_hypot(x, y)
    size = where(size.equals(0), 1, size)
    return x * scale / size, y * scale / size


def multiply(a: Term, b: Term, c: Term, d: Term) -> Pair:
    return a * c - b * d, a * d + b * c


def divide(a: Term, b: Term, c: Term, d: Term) -> Pair:
    """Smith's method. Huge operands are halved first, so that its sums cannot overflow."""
    huge, tiny = 2.0 ** _by_width(a, 126, 1022), 2.0 ** _by_width(a, -100, -960)
    up, down = (
        where(size > huge, 0.5, where(size < tiny, 2.0 ** _by_width(a, 24, 53), a.like(1)))
        for size in (_larger(a, b), _larger(c, d))
    )
    a, b, c, d = a * up, b * up, c * down, d * down
    wide, zero = abs(c) >= abs(d), c.equals(0) & d.equals(0)
    major, minor = where(wide, c, d), where(wide, d, c)
    ratio = minor / major
    denominator = where(zero, 0, major + minor * ratio)
    real = where(zero, a, where(wide, a + b * ratio, a * ratio + b))
    imag = where(zero, b, where(wide, b - a * ratio, b * ratio - a))
    return real / denominator * (down / up), imag / denominator * (down / up)


def sqrt(x: Term, y: Term) -> Pair:
    size = (abs(x) * _rescaling(x, y) + _scaled_hypot(x, y)) * 0.5
    major = size.sqrt() * _rescaling(x, y, -0.5)
    minor = where(major.equals(0), 0, abs(y) / (2 * major))
    real, imag = where(x < 0, minor, major), where(x < 0, major, minor)
    endless = abs(y).equals(math.inf)
    return where(endless, math.inf, real), where(endless, y, with_sign_of(y, imag))


def rsqrt(x: Term, y: Term) -> Pair:
    real, imag = sqrt(x, y)
    size, scale, endless = _scaled_hypot(x, y), _rescaling(x, y), _is_infinite(x, y)
    real, imag = (where(endless, 0, part * scale / size) for part in (real, abs(imag)))
    return where(size.equals(0), math.inf, real), with_sign_of(-y, imag)


def cbrt(x: Term, y: Term) -> Pair:
    size = _scaled_hypot(x, y).apply(ops.Cbrt()) * _rescaling(x, y, -1 / 3)
    angle = y.apply(ops.Atan2(), x) / 3
    real = size * angle.apply(ops.Cosine())
    return real, where(angle.equals(0), y, size * angle.apply(ops.Sine()))


def _overflows(x: Term) -> Term:
    return x > _by_width(x, 80, 700)


def exp(x: Term, y: Term) -> Pair:
    # exp(x) may overflow though its product with a sine does not, so it comes in two factors.
    first = where(_overflows(x), x * 0.5, x).exp()
    second = where(_overflows(x), first, 1)
    y = where(x.equals(-math.inf) & (y - y).differs(0), 0, y)
    real, imag = (first * y.apply(wave) * second for wave in (ops.Cosine(), ops.Sine()))
    return real, where(y.equals(0), y, imag)


def expm1(x: Term, y: Term) -> Pair:
    real, imag = exp(x, y)
    half = (y * 0.5).apply(ops.Sine())
    close = x.apply(ops.Expm1()) * y.apply(ops.Cosine()) - 2 * half * half
    return where(abs(x) < 1, close, real - 1), imag


def log(x: Term, y: Term) -> Pair:
    return _log_hypot_near_one(x, y, 0), y.apply(ops.Atan2(), x)


def log1p(x: Term, y: Term) -> Pair:
    return _log_hypot_near_one(x, y, 1), y.apply(ops.Atan2(), x + 1)


def logistic(x: Term, y: Term) -> Pair:
    left = x < 0
    real, imag = exp(-abs(x), where(left, y, -y))
    return divide(where(left, real, 1), where(left, imag, 0), real + 1, imag)


def power(a: Term, b: Term, c: Term, d: Term) -> Pair:
    real, imag = exp(*multiply(*log(a, b), c, d))
    vanishes, one = a.equals(0) & b.equals(0) & (c > 0), c.equals(0) & d.equals(0)
    return where(one, 1, where(vanishes, 0, real)), where(one | vanishes, 0, imag)


def atan2(a: Term, b: Term, c: Term, d: Term) -> Pair:
    """`-i log((x + iy) / sqrt(x^2 + y^2))`, where y is (a, b) and x is (c, d)."""
    size = _larger(_larger(a, b), _larger(c, d))
    scale = _rescaling(size, size)
    a, b, c, d = a * scale, b * scale, c * scale, d * scale
    x_plus_iy = c - b, d + a
    real, imag = log(*divide(*x_plus_iy, *sqrt(*multiply(*x_plus_iy, c + b, d - a))))
    # Near zero that takes the logarithm of a rounded 1, while atan(y / x) keeps its digits.
    across, along = divide(a, b, c, d)
    small_real, small_imag = atanh(-along, across)
    small = (abs(real) < 0.5) & (abs(imag) < 0.5)
    # Near -1 the logarithm may round to the wrong side of its cut, and atan(y / x) knows which.
    is_tilted = (abs(small_imag) > 0) | d.differs(0)
    opposite = (abs(real) < 0.5) & (abs(imag) > math.pi - 0.5) & is_tilted
    imag = where(opposite, small_imag + where(small_imag > 0, -math.pi, imag.like(math.pi)), imag)
    return where(small, small_imag, imag), -where(small | opposite, small_real, real)


def _real_hyperbolic(x: Term) -> Pair:
    """(sinh, cosh). CHLO's own round their argument once more, which loses digits for large x."""
    grown, excess = abs(x).exp(), abs(x).apply(ops.Expm1())
    return with_sign_of(x, (excess + excess / grown) * 0.5), (grown + 1 / grown) * 0.5


def _hyperbolic(x: Term, y: Term, odd: bool) -> Pair:
    far = _overflows(abs(x))
    half = (abs(x) * 0.5).exp()
    sinh, cosh = _real_hyperbolic(x)
    sinh, cosh = where(far, with_sign_of(x, half * 0.5), sinh), where(far, half * 0.5, cosh)
    rest = where(far, half, 1)
    cos, sin = y.apply(ops.Cosine()), y.apply(ops.Sine())
    # A zero factor wins over an infinite or undefined one.
    lost = x.equals(0) & cos.differs(cos)
    if odd:
        return where(lost, x, sinh * cos * rest), where(y.equals(0), y, cosh * sin * rest)
    imag = where(y.equals(0), with_sign_of(x, y), sinh * sin * rest)
    return cosh * cos * rest, where(lost, x, imag)


def sinh(x: Term, y: Term) -> Pair:
    return _hyperbolic(x, y, odd=True)


def cosh(x: Term, y: Term) -> Pair:
    return _hyperbolic(x, y, odd=False)


def tanh(x: Term, y: Term) -> Pair:
    sinh, cosh = _real_hyperbolic(x)
    sin, cos = y.apply(ops.Sine()), y.apply(ops.Cosine())
    denominator = sinh * sinh + cos * cos
    far = abs(x) > _by_width(x, 10, 22)
    tail = where(abs(x).equals(math.inf) & cos.differs(cos), 0, 4 * sin * cos)
    real = where(far, with_sign_of(x, x.like(1)), sinh * cosh / denominator)
    imag = where(far, tail * (-2 * abs(x)).exp(), sin * cos / denominator)
    return where(x.equals(0), x, real), where(y.equals(0), y, imag)


def _is_far(x: Term, y: Term) -> Term:
    """Whether 1 is lost in rounding beside the number."""
    return (_larger(x, y) > _by_width(x, 2**14, 2**28)) | _is_infinite(x, y)


def _arc_parts(x: Term, y: Term) -> tuple[Term, Term]:
    """The real part of `sqrt(1 - z^2)`, and the imaginary part of `asin(z)`."""
    # In the first quadrant, every sum below is of terms of one sign.
    (a, b), (c, d) = sqrt(1 - abs(x), abs(y)), sqrt(1 + abs(x), abs(y))
    far = _is_far(x, y)
    height = where(far, _log_hypot(x, y) + _LN2, (a * d + b * c).apply(ops.Asinh()))
    # That is a * c + b * d, but one root rounds less than a product of two.
    base, _ = sqrt((1 - abs(x)) * (1 + abs(x)) + y * y, 2 * abs(x) * abs(y))
    return where(far, abs(y), base), with_sign_of(y, height)


def asin(x: Term, y: Term) -> Pair:
    base, height = _arc_parts(x, y)
    return where(x.equals(0), x, x.apply(ops.Atan2(), base)), height


def acos(x: Term, y: Term) -> Pair:
    base, height = _arc_parts(x, y)
    return where(x.equals(0), math.pi / 2, base.apply(ops.Atan2(), x)), -height


def acosh(x: Term, y: Term) -> Pair:
    real, imag = acos(x, y)
    return abs(imag), with_sign_of(y, real)


def atanh(x: Term, y: Term) -> Pair:
    u, far = abs(x), _is_far(x, y)
    gap = (1 - u) * (1 - u) + y * y
    at_pole = (_LN2 - abs(y).log()) * 0.5
    real = where(gap < 2.0**-120, at_pole, (4 * u / gap).log1p() * 0.25)
    real = where(far, where(_is_infinite(x, y), 0, u / hypot(x, y) / hypot(x, y)), real)
    imag = (2 * abs(y)).apply(ops.Atan2(), (1 - u) * (1 + u) - y * y) * 0.5
    huge = (_larger(x, y) > 2.0**60) | (_is_infinite(x, y) & y.equals(y))
    real = where(x.equals(0), x, with_sign_of(x, real))
    return real, with_sign_of(y, where(huge, math.pi / 2, imag))
