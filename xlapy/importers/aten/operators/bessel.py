"""Bessel's functions and their relatives.

Each is a power series up to `_NEAR`. Beyond, it is an elementary function times a factor that
varies slowly, whose polynomial is fitted to an integral when it is first needed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from xlapy.importers.aten.operators.factories import window
from xlapy.importers.aten.promotion import pointwise
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import Array, ops

_NEAR = 2


def _needed(x: Tensor, coefficients: Sequence[float], reach: float = 1) -> list[float]:
    """Without the last terms, which the precision of `x` would not show up to `reach`."""
    least = np.finfo(x.element.dtype).eps / 4
    count = max(k for k, each in enumerate(coefficients) if abs(each) * reach**k > least) + 1
    return list(coefficients[:count])


def _series(x: Tensor, term: Callable[[int], float], reach: float = 1) -> Tensor:
    *rest, last = _needed(x, [term(k) for k in range(20)], reach)
    total = x.like(last)
    for coefficient in reversed(rest):
        total = total * x + coefficient
    return total


@cache
def _fit(shape: float, power: float, direction: complex) -> Array:
    # The trapezoidal rule converges geometrically in the logarithm of t.
    t = np.exp(np.arange(-80, 5, 1 / 8))[:, None]
    weights = np.exp(-t) * t**shape
    weights /= weights.sum()

    def mean(position: Array) -> Any:
        return (weights * (1 + t * direction * (position + 1) / (4 * _NEAR)) ** power).sum(0)

    return np.asarray(chebyshev.chebinterpolate(mean, 32))


def _slow_factor(z: Tensor, shape: float, power: float, direction: complex = 1) -> list[Tensor]:
    """The mean of `(1 + t * direction / (2 * z)) ** power` over the gamma distribution of `shape`.

    It gives the real part, and the imaginary one if there is any. Clenshaw's rule sums the fit.
    """
    fit, position, parts = _fit(shape, power, direction), 2 * _NEAR / z - 1, []
    for coefficients in (fit.real, fit.imag) if direction.imag else (fit,):
        first, *rest = _needed(z, coefficients.tolist())
        later = last = z.like(0)
        for coefficient in reversed(rest):
            later, last = position * 2 * later - last + coefficient, later
        parts.append(position * later - last + first)
    return parts


def _decaying(order: float, z: Tensor) -> Tensor:
    """K of this order, over `sqrt(pi / (2 * z)) * exp(-z)`."""
    return _slow_factor(z, order + 0.5, order - 0.5)[0]


def _waves(order: float, z: Tensor) -> tuple[Tensor, Tensor]:
    """The parts of Hankel's slow factor times `exp(i * (z - pi / 4)) * sqrt(2)`."""
    p, q = _slow_factor(z, order + 0.5, order - 0.5, 1j)
    sine, cosine = z.apply(ops.Sine()), z.apply(ops.Cosine())
    return p * (cosine + sine) - q * (sine - cosine), p * (sine - cosine) + q * (cosine + sine)


def _harmonic(n: int) -> float:
    return sum(1 / k for k in range(1, n + 1))


def _near(order: int, x: Tensor, sign: int, weight: Callable[[int], float] = lambda _: 1) -> Tensor:
    """The series of I, or with a negative sign of J, with each term weighted."""
    total = _series(
        x * x * (sign / 4), lambda k: weight(k) / (math.factorial(k) * math.factorial(k + order))
    )
    return total * x / 2 if order else total


def _near_second_kind(order: int, x: Tensor, sign: int) -> Tensor:
    """K but for its sign, or with a negative sign `Y * pi / 2`."""
    rest = _near(order, x, sign, lambda k: (_harmonic(k) + _harmonic(k + order)) / 2)
    total = ((x / 2).log() + np.euler_gamma) * _near(order, x, sign) - rest
    return where(x.equals(0), sign * math.inf, total + sign / x) if order else total


def bessel_j(order: int, x: Tensor) -> Tensor:
    size = abs(x)
    far = _waves(order, size)[order] / (size * math.pi).sqrt()
    return where(size <= _NEAR, _near(order, x, -1), where(x < 0, -far, far) if order else far)


def bessel_y(order: int, x: Tensor) -> Tensor:
    real, imag = _waves(order, x)
    far = (-real if order else imag) / (x * math.pi).sqrt()
    return where(x <= _NEAR, _near_second_kind(order, x, -1) * (2 / math.pi), far)


def _far_scaled_k(order: int, x: Tensor) -> Tensor:
    return _decaying(order, x) * (math.pi / 2 / x).sqrt()


def scaled_k(order: int, x: Tensor) -> Tensor:
    near = _near_second_kind(order, x, 1) * x.exp()
    return where(x <= _NEAR, near if order else -near, _far_scaled_k(order, x))


def scaled_i(order: int, x: Tensor) -> Tensor:
    if order:
        return x.apply(ops.BesselI1e())
    # By the Wronskian, I0 K1 + I1 K0 = 1 / x.
    size = abs(x)
    rest = (2 / math.pi / size).sqrt() - size.apply(ops.BesselI1e()) * _decaying(0, size)
    return where(size <= _NEAR, _near(0, x, 1) * (-size).exp(), rest / _decaying(1, size))


def bessel_i(order: int, x: Tensor) -> Tensor:
    return scaled_i(order, x) * abs(x).exp()


def bessel_k(order: int, x: Tensor) -> Tensor:
    return scaled_k(order, x) * (-x).exp()


for _n in (0, 1):
    pointwise(f"special_bessel_j{_n}", f"prims.bessel_j{_n}")(partial(bessel_j, _n))
    pointwise(f"special_bessel_y{_n}")(partial(bessel_y, _n))
    pointwise(f"special_modified_bessel_i{_n}", f"prims.bessel_i{_n}")(partial(bessel_i, _n))
    pointwise(f"special_i{_n}e", f"prims.bessel_i{_n}e")(partial(scaled_i, _n))
    pointwise(f"special_modified_bessel_k{_n}")(partial(bessel_k, _n))
    pointwise(f"special_scaled_modified_bessel_k{_n}")(partial(scaled_k, _n))


@window("kaiser")
def kaiser(x: Tensor, beta: float = 12) -> Tensor:
    return bessel_i(0, (1 - x * x).maximum(0).sqrt() * beta) / bessel_i(0, x.like(beta))


@pointwise("special_spherical_bessel_j0", "prims.spherical_bessel_j0")
def spherical_j0(x: Tensor) -> Tensor:
    return where(x.equals(0), 1, where(abs(x).equals(math.inf), 0, x.apply(ops.Sine()) / x))


@pointwise("special_airy_ai")
def airy(x: Tensor) -> Tensor:
    def solution(lowest: int) -> Tensor:
        """Of `y'' = x y`, divided by its first term `x ** lowest`."""
        steps = [(3 * k + lowest) * (3 * k + lowest - 1) for k in range(1, 20)]
        return _series(x * x * x, lambda k: 1 / math.prod(steps[:k]), (1.5 * _NEAR) ** 2)

    value, slope = 3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3)
    root = abs(x).sqrt()
    z = abs(x) * root * (2 / 3)
    far = where(x > 0, _decaying(1 / 3, z) * (-z).exp(), _waves(1 / 3, z)[0] * math.sqrt(2))
    near = solution(0) * value + solution(1) * x * slope
    result = where(z <= _NEAR, near, far / (root * (4 * math.pi)).sqrt())
    return where(x.equals(math.inf), math.nan, result)  # As in eager.


@pointwise("special_erfcx", "prims.erfcx")
def scaled_erfc(x: Tensor) -> Tensor:
    far = _slow_factor(x * x / 2, 1, -0.5)[0] / x * (1 / math.sqrt(math.pi))
    return where(x <= _NEAR, (x * x).exp() * x.apply(ops.Erfc()), far)
