"""A reference value together with how far a correct backend's may lie from it."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from attrs import frozen

from xlapy.ir import Array, ElementType, Kind, TensorType, element_type
from xlapy.ir.numerics import convert, to_bits, widest

#: The slack of a zero whose sign is open, and of a NaN whose bits are.
TINY = 5e-324
UNKNOWN = np.inf


@frozen(eq=False)
class Estimate:
    """Each element is within `slack` of `value`. A slack of 0 is bit for bit; inf is anything."""

    value: Array
    slack: Array

    @staticmethod
    def of(value: Array, slack: Any = 0.0) -> Estimate:
        value = np.asarray(value)
        slack = np.broadcast_to(np.asarray(slack, np.float64), value.shape)
        if not slack.any():
            return Estimate(value, slack)
        element = element_type(value.dtype)
        if element.kind not in Kind.INEXACT:
            return Estimate(value, np.where(slack == 0, 0.0, UNKNOWN))
        size = np.abs(widest(value))
        # Within reach of overflow, a result may be finite, infinite, or later NaN.
        at_risk = np.isfinite(size) & (slack > TINY) & (size + slack > largest(element))
        slack = np.where(np.isnan(slack) | at_risk, UNKNOWN, slack)
        if element.is_complex:
            return Estimate(value, np.where(np.isfinite(size) | (slack <= TINY), slack, UNKNOWN))
        settled = ~np.isfinite(size) & (slack < UNKNOWN)
        return Estimate(value, np.where(settled, np.minimum(slack, np.isnan(size) * TINY), slack))

    @property
    def element(self) -> ElementType:
        return element_type(self.value.dtype)

    @property
    def wide(self) -> Array:
        return np.asarray(widest(self.value))

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.abs(self.wide))

    @property
    def unknown(self) -> Array:
        return np.asarray(self.slack == UNKNOWN)

    @property
    def is_exact(self) -> bool:
        return not self.slack.any()

    def loosened(self, slack: Any) -> Estimate:
        return Estimate.of(self.value, np.maximum(self.slack, slack))

    def off_by_one(self, feeds_others: bool) -> Estimate:
        """For integers. Only a result keeps this slack: other ops take them as exact or unknown."""
        return Estimate(self.value, np.maximum(self.slack, UNKNOWN if feeds_others else 1.0))

    def opened(self, where: Any) -> Estimate:
        return self.loosened(np.where(where, UNKNOWN, 0.0))

    def rejects(self, actual: Array) -> Array:
        """Where `actual`, of the same type, is not a legal result. Any NaN matches any other."""
        with np.errstate(all="ignore"):
            gap = distance(self.value, actual)
        if self.element.is_integer and self.element.bits <= 32:
            gap = np.abs(self.value.astype(np.float64) - actual.astype(np.float64))
        return np.asarray((gap > self.slack) & ~self.unknown)


def unknown_of(type_: TensorType) -> Estimate:
    return Estimate.of(convert(np.zeros(type_.shape), type_.element), UNKNOWN)


def distance(a: Array, b: Array) -> Array:
    """0 for equal bits or two NaNs, `TINY` for opposite zeros, and inf if either is not finite."""
    element = element_type(a.dtype)
    if element.is_complex:
        return np.asarray(np.hypot(distance(a.real, b.real), distance(a.imag, b.imag)))
    # A boolean is the whole byte, so that poison does not pass for true.
    same = a.view(np.uint8) == b.view(np.uint8) if element.is_bool else to_bits(a) == to_bits(b)
    if not element.is_float:
        return np.where(same, 0.0, UNKNOWN)
    a, b = widest(a), widest(b)
    gap = np.where(np.isfinite(a) & np.isfinite(b), np.maximum(np.abs(a - b), TINY), UNKNOWN)
    return np.where(same | (np.isnan(a) & np.isnan(b)), 0.0, gap)


def epsilon(element: ElementType) -> float:
    return float(ml_dtypes.finfo(element.real.dtype).eps)


def largest(element: ElementType) -> float:
    return float(ml_dtypes.finfo(element.real.dtype).max)


def smallest_normal(element: ElementType) -> float:
    return float(ml_dtypes.finfo(element.real.dtype).smallest_normal)


def ulp(magnitude: Any, element: ElementType) -> Array:
    """The spacing of `element` at that magnitude."""
    bounded = np.fmin(np.fmax(magnitude, smallest_normal(element)), largest(element))
    return np.asarray(np.ldexp(epsilon(element), np.frexp(bounded)[1] - 1))


def finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0)
