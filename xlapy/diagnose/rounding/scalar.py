"""How uncertainty passes through elementwise ops, and what each adds of its own."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from xlapy.diagnose.rounding.budgets import Rules, budget_of
from xlapy.diagnose.rounding.estimate import (
    TINY,
    UNKNOWN,
    Estimate,
    distance,
    epsilon,
    finite,
    largest,
    smallest_normal,
    ulp,
)
from xlapy.ir import Array, ElementType, Kind, Op, element_type, ops
from xlapy.ir.numerics import convert, to_bits, widen, widest

# Over a range of one operand, these stray furthest from their value at one end of the range.
_MONOTONIC = {
    *("multiply", "maximum", "minimum", "clamp", "negate", "abs", "sign", "square", "convert"),
    *("floor", "ceil", "round_nearest_even", "round_nearest_afz", "reduce_precision", "compare"),
    *("is_finite", "is_inf", "is_pos_inf", "is_neg_inf", "real", "imag", "conj", "sqrt", "cbrt"),
    *("exponential", "exponential_minus_one", "log", "log_plus_one", "logistic", "tanh", "sinh"),
    *("cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh", "erf", "erfc", "erf_inv"),
}
# The same, while the operand at this position keeps clear of zero.
_MONOTONIC_AWAY_FROM_ZERO = {"divide": 1, "rsqrt": 0, "atan2": 0, "power": 0}
# These move no further than their operands do, complex ones included.
_CONTRACTING = {"add", "subtract", "complex"}
_CONTRACTING_REAL = {"sine", "cosine"}
_CONTRACTING_COMPLEX = {"negate", "conj", "real", "imag", "abs"}
_SHIFTS = (ops.ShiftLeft, ops.ShiftRightLogical, ops.ShiftRightArithmetic)


def elementwise(op: Op, operands: Sequence[Estimate], rules: Rules, feeds_others: bool) -> Estimate:
    value = np.asarray(op.evaluate(*[operand.value for operand in operands]))
    if isinstance(op, ops.Select):
        return _select(value, *operands)
    element, source = element_type(value.dtype), operands[0].element
    exact = all(operand.is_exact for operand in operands)
    slack = np.zeros(value.shape) if exact else _carried(op, operands, value)
    if element.kind in Kind.INEXACT:
        size = np.abs(widest(value))
        if source.is_complex and rules.ulps(op, source):
            slack = slack + _complex_error(op, operands, value, rules.ulps(op, source))
        elif element.is_float and (ulps := rules.ulps(op, element)):
            slack = slack + _real_error(op, operands, value, slack, ulps)
        if feeds_others and isinstance(op, ops.Multiply | ops.Square) and element.is_float:
            slack = slack + _fusion_error(operands, value)
        slack = np.where(np.isnan(size), np.maximum(slack, TINY), slack)
    result = Estimate.of(value, slack)
    return result if rules.conventions else result.opened(_open_in_spec(op, operands, element))


def _select(value: Array, predicate: Estimate, on_true: Estimate, on_false: Estimate) -> Estimate:
    either = distance(on_true.value, on_false.value) + np.maximum(on_true.slack, on_false.slack)
    chosen = np.where(predicate.value, on_true.slack, on_false.slack)
    return Estimate.of(value, np.where(predicate.unknown, either, chosen))


def _carried(op: Op, operands: Sequence[Estimate], value: Array) -> Array:
    """How far the operands' slack can move the result."""
    total = reduce(np.add, [operand.slack for operand in operands])
    source, element = operands[0].element, element_type(value.dtype)
    contracting = _CONTRACTING_COMPLEX if source.is_complex else _CONTRACTING_REAL
    if source.kind not in Kind.INEXACT:
        return total
    if op.name in _CONTRACTING or op.name in contracting:
        size = np.abs(widest(value))
        # An infinity that finite operands made might not have been made.
        overflowed = ~np.isfinite(size) & _all(np.isfinite(each.wide) for each in operands)
        moved = np.where(overflowed, UNKNOWN, total + ulp(size + total, element))
        return np.where(total > 2 * TINY, moved, np.minimum(total, TINY))
    if source.is_complex and isinstance(op, ops.Multiply):
        a, b = operands
        return np.asarray(a.slack * (b.magnitude + b.slack) + b.slack * a.magnitude + total * TINY)
    if source.is_float and (op.name in _MONOTONIC or op.name in _MONOTONIC_AWAY_FROM_ZERO):
        unbounded = (total == UNKNOWN) | _hides_a_jump(op, operands)
        return np.where(unbounded, UNKNOWN, _furthest_corner(op, operands, value))
    return np.where(total > 0, UNKNOWN, 0.0)


def _furthest_corner(op: Op, operands: Sequence[Estimate], value: Array) -> Array:
    def ends(operand: Estimate) -> list[Array]:
        if operand.is_exact:
            return [operand.value]
        wide, slack = operand.wide, operand.slack
        moved = (convert(wide + sign * slack, operand.element) for sign in (-1, 1))
        return [np.where(slack > 0, end, operand.value) for end in moved]

    corners = itertools.product(*map(ends, operands))
    return reduce(np.maximum, [distance(value, np.asarray(op.evaluate(*at))) for at in corners])


def _hides_a_jump(op: Op, operands: Sequence[Estimate]) -> Any:
    """Where the result may change inside the operands' ranges without showing at their ends."""

    def near_zero(operand: Estimate) -> Any:
        return (operand.slack > 0) & (operand.magnitude <= operand.slack)

    first = operands[0]
    if isinstance(op, ops.Compare):
        second = operands[1]
        reach = first.slack + second.slack
        if op.total_order:  # The sign of a computed NaN is open, and decides its place.
            apart = np.abs(first.wide - second.wide) > reach
            return (reach > 0) & ~apart
        return (reach > 2 * TINY) & (np.abs(first.wide - second.wide) <= reach)
    if isinstance(op, ops.Power):
        inexact = first.slack + operands[1].slack > 0
        return inexact & ~((first.wide > first.slack) & np.isfinite(first.wide))
    if isinstance(op, ops.Convert) and op.element.is_bool:
        return near_zero(first)
    if op.name in _MONOTONIC_AWAY_FROM_ZERO:
        return near_zero(operands[_MONOTONIC_AWAY_FROM_ZERO[op.name]])
    return False


def _real_error(
    op: Op, operands: Sequence[Estimate], value: Array, carried: Array, ulps: float
) -> Array:
    element, size = element_type(value.dtype), np.abs(widest(value))
    budget, allowed = budget_of(op), np.asarray(ulps)
    if budget.grows and element.bits > 16:
        allowed = allowed + np.fmin(operands[0].magnitude, np.log(largest(element)) + 1)
    error = allowed * ulp(np.fmax(size + carried, budget.floor), element)
    # IEEE 754 fixes what a function of a zero, an infinity or NaN is, when that is one too.
    fixed = _is_special(size) & _any(_is_special(each.magnitude) for each in operands)
    error = np.where(fixed & (carried == 0), 0.0, error)
    if element.bits < 64:
        unrounded = np.abs(op.evaluate(*[convert(x.value, element_type(float)) for x in operands]))
        margin = largest(element) * epsilon(element) * (allowed + 1)
        error = np.where(np.abs(unrounded - largest(element)) <= margin, UNKNOWN, error)
    return error


def _complex_error(op: Op, operands: Sequence[Estimate], value: Array, ulps: float) -> Array:
    """Normwise, and allowing the operands to be off by as much, which covers branch cuts."""
    element, size = operands[0].element, np.abs(widest(value))
    spread = np.zeros(size.shape)
    if isinstance(op, ops.Transcendental):
        wide = [operand.wide for operand in operands]
        for index, turn in itertools.product(range(len(wide)), (1, -1, 1j, -1j)):
            nudged = list(wide)
            nudged[index] = wide[index] * (1 + turn * ulps * epsilon(element))
            spread = spread + np.abs(op.evaluate(*nudged) - widest(value))
    # The spec defines atan2 as the logarithm of a number near 1, which has an absolute error.
    floor = 1 if isinstance(op, ops.Atan2) else 0
    if isinstance(op, ops.Atan2):  # Within that error of the logarithm's cut, either side may come.
        on_the_cut = np.pi - np.abs(widest(value).real) <= ulps * epsilon(element)
        spread = spread + 2 * np.pi * on_the_cut
    if isinstance(op, ops.Cbrt):  # As exp(log(z) / 3), it magnifies the logarithm's rounding.
        spread = spread + 2 * finite(np.abs(np.log(size))) * size * epsilon(element)
    error = spread + ulps * ulp(np.fmax(size + spread, floor), element)
    # No standard says what complex functions do at infinities, or where their squares overflow.
    low, high = smallest_normal(element) ** 0.5, largest(element) ** 0.5 / 2
    tame = [(x == 0) | ((low < x) & (x < high)) for x in (each.magnitude for each in operands)]
    return np.where(_all([*tame, size < high]), error, UNKNOWN)


def _fusion_error(operands: Sequence[Estimate], value: Array) -> Array:
    """A product that goes on to a sum may not have been rounded at all."""
    a, b, element = operands[0].wide, operands[-1].wide, operands[0].element
    product = widest(value)
    unchanged = a * b == product
    if element.bits == 64:
        unchanged &= (a == a.astype(np.float32)) & (b == b.astype(np.float32))
    error = np.where(np.isfinite(product), ulp(finite(np.abs(product)), element), UNKNOWN)
    return np.where(unchanged | ~np.isfinite(a) | ~np.isfinite(b), 0.0, error)


def _open_in_spec(op: Op, operands: Sequence[Estimate], element: ElementType) -> Any:
    """Where StableHLO leaves the result to the implementation."""
    first, last, source = operands[0].value, operands[-1].value, operands[0].element
    if isinstance(op, ops.Divide | ops.Remainder) and source.is_integer:
        overflows = (widen(first) == source.integer_range[0]) & (widen(last) == -1)
        return (widen(last) == 0) | overflows
    if isinstance(op, ops.Power) and source.is_integer:
        return widen(last) < 0
    if isinstance(op, _SHIFTS):
        return to_bits(last) >= source.bits
    if isinstance(op, ops.Convert) and source.kind in Kind.INEXACT and element.is_integer:
        whole, (low, high) = np.trunc(operands[0].wide.real), element.integer_range
        return ~((whole >= float(low)) & (whole < float(high + 1)))
    if isinstance(op, ops.Convert) and element.is_float and element.bits <= 8:
        return ~(np.abs(convert(first, element_type(float))) <= largest(element))
    return False


def _is_special(magnitude: Array) -> Any:
    return (magnitude == 0) | ~np.isfinite(magnitude)


def _all(masks: Any) -> Any:
    return reduce(np.logical_and, masks)


def _any(masks: Any) -> Any:
    return reduce(np.logical_or, masks)
