"""Error bounds for ops that combine many elements, valid for any order of combining them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from attrs import evolve

from xlapy.diagnose.rounding.budgets import FFT_EPSILONS, SOLVE_EPSILONS, Rules
from xlapy.diagnose.rounding.estimate import (
    TINY,
    UNKNOWN,
    Estimate,
    epsilon,
    finite,
    largest,
    smallest_normal,
    ulp,
)
from xlapy.ir import F32, F64, Array, Builder, ElementType, Kind, Op, TensorType, element_type, ops
from xlapy.ir.numerics import convert, widest

#: Adds up, for each result element, the given f64 stand-ins for the elements that go into it.
Summation: TypeAlias = Callable[[Sequence[Array]], Array]

F64_SUM = Builder.trace([TensorType((), F64)] * 2, Builder.add)
F64_MAXIMUM = Builder.trace([TensorType((), F64)] * 2, Builder.maximum)


def _are_whole(terms: Sequence[Estimate]) -> bool:
    return all(
        (term.slack <= TINY).all() and (finite(term.wide) == np.round(finite(term.wide))).all()
        for term in terms
    )


def _rounding(count: Any, total: Array, accumulator: ElementType, whole: bool) -> Array:
    """The error of `count` additions whose terms' magnitudes add up to `total`."""
    eps = epsilon(accumulator)
    # Half of it is the backend's, and half the reference's own.
    bound = np.expm1(count * eps) * total + count * eps * smallest_normal(accumulator)
    bound = np.where(whole & (total * eps <= 2), 0.0, bound)
    return np.where(total + bound <= largest(accumulator), bound, UNKNOWN)


def _with_open_zeros(value: Array, slack: Array) -> Estimate:
    wide = widest(value)
    unsigned = (wide.real == 0) | np.isnan(wide) | (wide.dtype.kind == "c" and wide.imag == 0)
    return Estimate.of(value, np.maximum(slack, unsigned * TINY))


def fold_sum(value: Array, terms: Sequence[Estimate], add_up: Summation, rules: Rules) -> Estimate:
    carried = add_up([term.slack for term in terms])
    total = add_up([finite(term.magnitude) for term in terms]) + carried
    count = rules.roundings(add_up([np.ones(term.value.shape) for term in terms]), terms[0].element)
    error = _rounding(count, total, terms[0].element, _are_whole(terms))
    return _with_open_zeros(value, np.where(carried < 1e-320, 0, carried) + error)


def fold_product(value: Array, factors: Sequence[Estimate], add_up: Summation) -> Estimate:
    element = factors[0].element
    count = add_up([np.ones(factor.value.shape) for factor in factors])
    # If no partial product can leave the normal range, each step's error is relative.
    reach = add_up([finite(np.abs(np.log(factor.magnitude))) for factor in factors])
    growth = np.expm1((4 if element.is_complex else 1) * count * epsilon(element))
    limit = min(math.log(largest(element)), -math.log(smallest_normal(element)))
    safe = (reach + np.log1p(growth) < limit) & (add_up([x.slack for x in factors]) == 0)
    if element.is_complex:
        safe &= add_up([1.0 * ~np.isfinite(factor.wide) for factor in factors]) == 0
    return _with_open_zeros(value, np.where(safe, growth * finite(np.abs(widest(value))), UNKNOWN))


def contraction(
    op: ops.DotGeneral | ops.Convolution,
    lhs: Estimate,
    rhs: Estimate,
    rules: Rules,
    feeds_others: bool,
) -> Estimate:
    value, element = op.evaluate(lhs.value, rhs.value), op.element
    products = evolve(op, element=F64).evaluate
    exact = lhs.is_exact and rhs.is_exact
    if element.kind not in Kind.INEXACT and exact:
        return Estimate.of(value)
    ones = np.ones(lhs.value.shape), np.ones(rhs.value.shape)

    def touched(left: Array, right: Array) -> Array:
        return np.asarray(products(1.0 * left, ones[1]) + products(ones[0], 1.0 * right) > 0)

    unknown = False if exact else touched(lhs.unknown, rhs.unknown)
    if element.kind not in Kind.INEXACT:
        return Estimate.of(value).opened(unknown)
    a, b = (finite(np.abs(widest(convert(x.value, _wide(x.element))))) for x in (lhs, rhs))
    da, db = finite(lhs.slack), finite(rhs.slack)
    carried = 0.0 if exact else products(da, b + db) + products(a, db)
    total = products(a, b) + carried
    if not (np.isfinite(lhs.wide).all() and np.isfinite(rhs.wide).all()):
        special = touched(~np.isfinite(lhs.wide), ~np.isfinite(rhs.wide))
        if element.is_complex or not exact:
            unknown = unknown | special
        if isinstance(op, ops.Convolution) and not np.isfinite(rhs.wide).all():
            # Whether a padding zero meets an infinite weight depends on the algorithm.
            counts = products(*ones)
            unknown = unknown | (counts < rhs.value.size // rhs.value.shape[op.kernel_axes[0]])
    accumulator = max(element, F32, key=lambda each: each.bits)
    if not rules.conventions:
        accumulator = max(element, lhs.element, key=lambda x: x.kind in Kind.INEXACT and epsilon(x))
    elif not rules.worst_case:
        accumulator = element  # Many devices add in the result's type, however narrow.
    count = products(*ones) * (4 if element.is_complex else 1) + 2
    # A constant scale that follows may be folded into the weights, which are then not whole.
    whole = not feeds_others and _are_whole((lhs, rhs))
    error = carried + _rounding(rules.roundings(count, accumulator), total, accumulator, whole)
    if accumulator != element:
        error = error + (error > 0) * ulp(np.abs(widest(value)) + error, element)
        borderline = (error > 0) & ~np.isfinite(widest(value)) & (total > largest(element))
        unknown = unknown | borderline
    return _with_open_zeros(value, error).opened(unknown)


def _wide(element: ElementType) -> ElementType:
    return element if element.is_complex else F64


def _are_tame(operands: Sequence[Estimate]) -> bool:
    high = largest(operands[0].element) ** 0.25
    return all(operand.is_exact and (operand.magnitude < high).all() for operand in operands)


def transform(op: ops.Fft, signal: Estimate) -> Estimate:
    value = op.evaluate(signal.value)
    if not _are_tame([signal]):
        return Estimate.of(value, UNKNOWN)
    axes = tuple(range(-len(op.fft_length), 0))
    total = signal.magnitude.sum(axes, keepdims=True)
    scale = 2 / max(math.prod(op.fft_length), 1) if op.fft_type.startswith("I") else 1
    return Estimate.of(value, FFT_EPSILONS * epsilon(signal.element) * scale * total + TINY)


def solve(op: Op, operands: Sequence[Estimate], rules: Rules) -> Estimate:
    """Cholesky and triangular solve, with the classical normwise bound."""
    assert isinstance(op, ops.Cholesky | ops.TriangularSolve)
    value = op.evaluate(*[operand.value for operand in operands])
    wide, order = widest(value), operands[0].value.shape[-1]
    if not value.size or not _are_tame(operands) or not np.isfinite(wide).all():
        return Estimate.of(value, UNKNOWN)
    read = np.tri(order, dtype=bool) if op.lower else np.tri(order, dtype=bool).T
    triangle = wide if isinstance(op, ops.Cholesky) else operands[0].wide * read
    if isinstance(op, ops.TriangularSolve) and op.unit_diagonal:
        triangle = np.where(np.eye(order), 1, triangle)
    condition = np.linalg.cond(triangle)[..., None, None] ** 2
    scale = np.abs(wide).max((-2, -1), keepdims=True) * epsilon(element_type(value.dtype))
    result = Estimate.of(value, SOLVE_EPSILONS * order * condition * scale + TINY)
    return result.opened(isinstance(op, ops.Cholesky) and not rules.conventions and ~read)
