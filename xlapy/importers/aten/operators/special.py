"""The gamma family, the normal quantile, and orthogonal polynomials."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from xlapy.importers.aten.operators.bessel import scaled_erfc
from xlapy.importers.aten.promotion import pointwise, promoted
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.arithmetic import copy_sign, is_nan
from xlapy.importers.tracing.loops import repeat_while_any
from xlapy.importers.tracing.tensor import Tensor, broadcast, where
from xlapy.ir import F32, I32, ops
from xlapy.ir.special_functions import BERNOULLI


@pointwise("erfinv", "prims.erf_inv")
def inverse_erf(x: Tensor) -> Tensor:
    return x.apply(ops.ErfInv())


@pointwise("special_ndtri", "prims.ndtri")
def normal_quantile(p: Tensor) -> Tensor:
    """`2 * p - 1` loses a small p. There Newton's method solves for the tail's logarithm."""
    tail = p.minimum(1 - p)
    target = tail.log()
    x = (-2 * target - (-4 * math.pi * target).log()).sqrt()
    for _ in range(3 if p.element == F32 else 4):
        scaled = scaled_erfc(x * math.sqrt(0.5))
        x = x + ((scaled / 2).log() - x * x / 2 - target) * scaled * math.sqrt(math.pi / 2)
    central = inverse_erf(2 * p - 1) * math.sqrt(2)
    result = where((tail > 0) & (tail < 0.1), where(p < 0.5, -x, x), central)
    return where(tail < 0, math.nan, result)


@pointwise("digamma", "prims.digamma")
def digamma(x: Tensor) -> Tensor:
    return where(x.equals(0), -1 / x, x.apply(ops.Digamma()))


@pointwise("special_zeta", "prims.zeta")
def zeta(s: Tensor, q: Tensor) -> Tensor:
    is_pole = (q <= 0) & q.floor().equals(q)
    return where(s < 1, math.nan, where(is_pole, math.inf, s.apply(ops.Zeta(), q)))


def _zeta_of_small_integer(s: int, q: Tensor) -> Tensor:
    """With products for powers, it compiles and runs many times faster than the op."""

    def power(x: Tensor, exponent: int) -> Tensor:
        return reduce(Tensor.__mul__, [x] * exponent)

    def of_positive(q: Tensor) -> Tensor:
        """The first terms, and the Euler-Maclaurin formula for the rest."""
        is_f32 = q.element == F32
        count, series = 8 if is_f32 else 16, q.like(0)
        inverse = 1 / (q + count)
        for k, bernoulli in reversed(list(enumerate(BERNOULLI[: 5 if is_f32 else 11], 1))):
            weight = math.perm(s + 2 * k - 2, 2 * k - 1) / math.factorial(2 * k)
            series = series * inverse * inverse + bernoulli * weight
        rest = ((series * inverse + 0.5) * inverse + 1 / (s - 1)) * power(inverse, s - 1)
        return sum((power(1 / (q + k), s) for k in reversed(range(count))), rest)

    # The terms below zero are a difference of two sums over positive numbers.
    above = of_positive(where(q > 0, q, q - q.floor()))
    below = of_positive(q.floor() + 1 - q) - of_positive(1 - q)
    return where(q > 0, above, above + below * (-1) ** s)


@aten("polygamma")
def polygamma(order: int, x: Tensor, *, node: Call) -> Tensor:
    (x,) = promoted(node, x)
    if order == 0:
        return digamma(x)
    total = _zeta_of_small_integer(order + 1, x) if order < 8 else zeta(x.like(order + 1), x)
    return (total if order % 2 else -total) * math.gamma(order + 1)


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    """`x ** a * exp(-x) / gamma(a)`. Near its peak, Stirling's series cancels the large terms."""
    excess, correction = (x - a) / a, a.like(0)
    for k, bernoulli in reversed(list(enumerate(BERNOULLI[:8], 1))):
        correction = correction / (a * a) + bernoulli / (2 * k * (2 * k - 1))
    peaked = a * (excess.log1p() - excess) + (a / (2 * math.pi)).log() / 2 - correction / a
    plain = a * x.log() - x - a.apply(ops.Lgamma())
    return where((a > 8) & (excess > -0.5), peaked, plain).exp()


def _share_near_peak(a: Tensor, x: Tensor, side: Tensor) -> Tensor:
    """The first term of Temme's expansion, for an `a` at which the sums would take too long."""
    excess = (x - a) / a
    eta = copy_sign((2 * (excess - excess.log1p())).maximum(0).sqrt(), excess)
    skew = eta * (eta * (eta / 864 - 2 / 135) + 1 / 12) - 1 / 3
    normal = (side * eta * (a / 2).sqrt()).apply(ops.Erfc()) / 2
    return normal + side * skew * _gamma_density(a, x) / a


def _incomplete_gamma(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and the upper share. The smaller is summed, and the other is what remains."""
    a, x = broadcast(a, x)
    epsilon, is_lower = float(np.finfo(a.element.dtype).eps), x < a + 1
    is_ordinary = (a > 0) & (a < math.inf) & (x > 0) & (x < math.inf)
    is_huge = (a > (1e3 if a.element == F32 else 1e8)) & (abs(x - a) < a / 10)
    is_summed = is_ordinary & ~is_huge

    def add_term(step: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        is_pending, total, term = state
        term = term * x / (a + step.to(a.element) + 1)
        return [is_pending & (term > total * epsilon / 2), total + term, term]

    def extend_fraction(step: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        """Legendre's continued fraction, by Lentz's method."""
        is_pending, value, above, below = state
        k = step.to(a.element) + 1
        numerator, denominator = k * (a - k), x - a + (2 * k + 1)
        above, below = denominator + numerator / above, denominator + numerator / below
        change = above / below
        is_moving = abs(change - 1) > epsilon
        return [is_pending & is_moving, where(is_pending, value * change, value), above, below]

    series = repeat_while_any([is_summed & is_lower, 1 / a, 1 / a], add_term)[1]
    start = broadcast(is_summed & ~is_lower, 1 / (x - a + 1), a.like(math.inf), x - a + 1)
    fraction = repeat_while_any(start, extend_fraction)[1]
    share = where(is_ordinary, _gamma_density(a, x) * where(is_lower, series, fraction), 0)
    share = where(is_huge, _share_near_peak(a, x, where(is_lower, a.like(-1), 1)), share)
    is_undefined = ~((a >= 0) & (x >= 0)) | (a.equals(x) & ~is_ordinary)
    share, is_lower = where(is_undefined, math.nan, share), is_lower & (a > 0)
    return where(is_lower, share, 1 - share), where(is_lower, 1 - share, share)


pointwise("igamma", "prims.igamma")(lambda a, x: _incomplete_gamma(a, x)[0])
pointwise("igammac", "prims.igammac")(lambda a, x: _incomplete_gamma(a, x)[1])

#: From x, k and the polynomials of degree k and k - 1, to that of degree k + 1.
_Recurrence = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def _polynomial(x: Tensor, degree: Tensor, linear: Tensor, recurrence: _Recurrence) -> Tensor:
    """The degree is truncated. One that is negative or not finite gives 0."""
    count = where(degree < math.inf, degree, -1).to(I32)

    def advance(step: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        is_pending, current, previous = state
        following = recurrence(x, (step + 1).to(x.element), current, previous)
        is_unfinished = is_pending & (count > step + 2) & ~is_nan(following)
        return [is_unfinished, where(is_pending, following, current), current]

    result = repeat_while_any(broadcast(count > 1, linear, x.like(1)), advance)[1]
    return where(count > 0, result, count.equals(0).to(x.element))


def _register_chebyshev(kind: str, slope: int, offset: int) -> None:
    @pointwise(f"special_chebyshev_polynomial_{kind}")
    def chebyshev(x: Tensor, degree: Tensor) -> Tensor:
        return _polynomial(x, degree, x * slope + offset, lambda x, _, p, q: 2 * x * p - q)

    pointwise(f"special_shifted_chebyshev_polynomial_{kind}")(lambda x, n: chebyshev(2 * x - 1, n))


_register_chebyshev("t", 1, 0)
_register_chebyshev("u", 2, 0)
_register_chebyshev("v", 2, -1)
_register_chebyshev("w", 2, 1)


@pointwise("special_hermite_polynomial_h")
def physicists_hermite(x: Tensor, degree: Tensor) -> Tensor:
    return _polynomial(x, degree, 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q)


@pointwise("special_hermite_polynomial_he")
def probabilists_hermite(x: Tensor, degree: Tensor) -> Tensor:
    return _polynomial(x, degree, x, lambda x, k, p, q: x * p - k * q)


@pointwise("special_laguerre_polynomial_l")
def laguerre(x: Tensor, degree: Tensor) -> Tensor:
    return _polynomial(
        x, degree, 1 - x, lambda x, k, p, q: ((2 * k + (1 - x)) * p - k * q) / (k + 1)
    )


@pointwise("special_legendre_polynomial_p")
def legendre(x: Tensor, degree: Tensor) -> Tensor:
    return _polynomial(x, degree, x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))
