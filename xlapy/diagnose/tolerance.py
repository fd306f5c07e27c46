"""Tells rounding from a fault, in a graph of any depth.

The worst case of `xlapy.diagnose.rounding` soon allows anything there. So each node gets that
model's typical error, and the reference is run with those errors added at random.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from xlapy.backend import Deviation
from xlapy.compiler.costs import operation_count
from xlapy.diagnose.rounding.budgets import Rules, margin, typical_growth
from xlapy.diagnose.rounding.estimate import (
    TINY,
    UNKNOWN,
    Estimate,
    epsilon,
    finite,
    smallest_normal,
)
from xlapy.diagnose.rounding.propagation import Oracle
from xlapy.ir import Array, Function, Kind, Node, TensorType, evaluate, ops
from xlapy.ir.accuracy import ULP_BOUNDS
from xlapy.ir.numerics import convert, widest

#: The model holds these to the nearest float, but a compiler may fuse or reorder them.
_ARITHMETIC = (ops.Add, ops.Subtract, ops.Multiply, ops.Divide, ops.Square, ops.Sqrt, ops.Convert)
_TRIALS = 3


def _is_inexact(type_: object) -> bool:
    return isinstance(type_, TensorType) and type_.element.kind in Kind.INEXACT


def _magnitude(array: Array) -> Array:
    return finite(np.abs(widest(np.asarray(array))))


def errors(actual: Array, expected: Array) -> Array:
    """The distance at each element. It is 0 between equal values or NaNs, and else never 0."""
    got, want = widest(np.asarray(actual)), widest(np.asarray(expected))
    with np.errstate(all="ignore"):
        if got.dtype.kind not in "fc":
            gap = np.maximum(np.abs(got.astype(np.float64) - want.astype(np.float64)), 1)
            return np.where(got == want, 0.0, gap)
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        return np.where(same, 0.0, np.nan_to_num(np.abs(got - want), nan=np.inf, posinf=np.inf))


def allowed_errors(
    function: Function,
    arguments: Sequence[Any],
    expected: Sequence[Any],
    deviations: Sequence[Deviation],
) -> list[float]:
    """For each result, the largest error that rounding could explain."""
    reach = [0.0] * len(expected)
    for seed in range(_TRIALS):
        noisy = _run_noisy(function, arguments, deviations, np.random.default_rng(seed))
        for index, result in enumerate(function.results):
            if isinstance(result.any_type, TensorType):
                moved = float(errors(noisy[index], expected[index]).max(initial=0.0))
                scale = margin(result.element) if _is_inexact(result.any_type) else 1.0
                reach[index] = max(reach[index], moved * scale)
    return reach


def typical_errors(
    node: Node, operands: Sequence[Any], values: Sequence[Any], deviations: Sequence[Deviation]
) -> list[Array | float]:
    """The error that a sound kernel typically makes at each element of each result."""
    if not any(map(_is_inexact, node.result_types)):
        return [0.0] * len(values)
    slacks: list[Any] = [UNKNOWN] * len(values)  # The model knows nothing of a vendor's own op.
    if type(node.op).__module__.startswith(ops.__name__):
        rules = Rules(deviations=tuple(deviations), worst_case=False)
        exact = [x if x is None or isinstance(x, tuple) else Estimate.of(x) for x in operands]
        results = Oracle(rules).apply(node, exact, feeds_others=True)
        slacks = [getattr(each, "slack", 0.0) for each in results]
    declared = sum(each.ulps for each in deviations if each.applies_to(node))
    return [
        _typical_error(node, value, slack, declared) if _is_inexact(type_) else 0.0
        for type_, value, slack in zip(node.result_types, values, slacks)
    ]


def _typical_error(node: Node, value: Array, slack: Any, declared_ulps: float) -> Array | float:
    op, element = node.op, TensorType.of(value).element
    rounds = (slack > smallest_normal(element)) | isinstance(op, _ARITHMETIC)
    if not np.any(rounds | (slack > TINY)):
        return 0.0
    one_rounding = _magnitude(value) * epsilon(element)
    # The model allows anything in places. For complex functions and for whole algorithms, such as
    # a transform, its bounds are far from tight.
    if isinstance(op, ops.Elementwise):
        bound, is_tight = ULP_BOUNDS.get(type(op)), not element.is_complex
        ceiling = one_rounding * (bound.ulps(element.real, has_f64=False) if bound else 1)
    else:
        combiner = getattr(op, "combiner", None)
        is_tight = isinstance(op, ops.DotGeneral | ops.Convolution) or isinstance(combiner, ops.Add)
        growth = typical_growth(operation_count(node) / max(value.size, 1), element)
        ceiling = (one_rounding + one_rounding.max(initial=0.0)) * growth
    ceiling = ceiling * (1 + declared_ulps / 2) + smallest_normal(element)
    if is_tight:
        ceiling = np.where(slack == UNKNOWN, ceiling, UNKNOWN)
    typical = np.minimum(slack / margin(element), ceiling)
    return np.asarray(np.maximum(typical, one_rounding * rounds))


def visible_error(expected: Array) -> float:
    """An error below this is too small to mention."""
    type_ = TensorType.of(expected)
    if not _is_inexact(type_):
        return 0.0
    largest = float(_magnitude(expected).max(initial=0.0))
    return margin(type_.element) ** 2 * epsilon(type_.element) * largest


def _run_noisy(
    function: Function,
    arguments: Sequence[Any],
    deviations: Sequence[Deviation],
    random: np.random.Generator,
) -> Sequence[Any]:
    values = dict(zip(function.parameters, arguments, strict=True))
    for node in function.nodes:
        op, operands = node.op, [values[operand] for operand in node.operands]
        results: Sequence[Any]
        if isinstance(op, ops.While):
            # The exact state decides when to stop, since noise might keep a loop from converging.
            results = exact = operands
            while evaluate(op.condition, exact)[0]:
                results, exact = (
                    _run_noisy(op.body, results, deviations, random),
                    list(evaluate(op.body, exact)),
                )
        elif isinstance(op, ops.Case):
            results = _run_noisy(op.branch_at(int(operands[0])), operands[1:], deviations, random)
        else:
            results = op.compute(operands)
            sizes = typical_errors(node, operands, results, deviations)
            results = [_disturb(value, size, random) for value, size in zip(results, sizes)]
        values.update(zip(node.results, results))
    return [values[result] for result in function.results]


def _disturb(value: Any, size: Array | float, random: np.random.Generator) -> Any:
    if isinstance(size, float):
        return value
    array = np.asarray(value)
    noise = np.where(array == 0, 0.0, size * random.choice([-1.0, 1.0], array.shape))
    return convert(np.asarray(widest(array) + noise), TensorType.of(array).element)
