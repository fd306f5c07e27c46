"""Estimates how far rounding alone can move a graph's results, to tell that from a fault."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from xlapy.compiler.costs import operation_count
from xlapy.ir import Array, ElementType, Function, Kind, Node, TensorType, Value, evaluate, ops
from xlapy.ir.accuracy import ULP_BOUNDS
from xlapy.ir.numerics import convert, widest

_EXACT_OPS = (
    *(ops.Constant, ops.Iota, ops.BroadcastInDim, ops.Reshape, ops.Reinterpret, ops.Transpose),
    *(ops.Slice, ops.DynamicSlice, ops.DynamicUpdateSlice, ops.Concatenate, ops.Pad, ops.Reverse),
    *(ops.Gather, ops.Take, ops.Sort, ops.TopK, ops.Select, ops.Maximum, ops.Minimum, ops.Clamp),
    *(ops.Abs, ops.Negate, ops.Bitcast, ops.BitcastResize, ops.OptimizationBarrier, ops.Floor),
)
_TRIALS = 3


def _is_inexact(type_: object) -> bool:
    return isinstance(type_, TensorType) and type_.element.kind in Kind.INEXACT


def _epsilon(element: ElementType) -> float:
    return float(ml_dtypes.finfo(element.real.dtype).eps)


def _magnitude(array: Array) -> Array:
    return np.asarray(np.nan_to_num(np.abs(widest(np.asarray(array))), posinf=0.0))


def errors(actual: Array, expected: Array) -> Array:
    """The distance at each element. It is 0 between equal values or NaNs, and else never 0."""
    got, want = widest(np.asarray(actual)), widest(np.asarray(expected))
    with np.errstate(all="ignore"):
        if got.dtype.kind not in "fc":
            gap = np.maximum(np.abs(got.astype(np.float64) - want.astype(np.float64)), 1)
            return np.where(got == want, 0.0, gap)
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        return np.where(same, 0.0, np.nan_to_num(np.abs(got - want), nan=np.inf, posinf=np.inf))


def one_rounding(node: Node, operands: Sequence[Any], result: Value, value: Array) -> Array | float:
    """The error that a sound kernel typically makes at each element of one result."""
    op = node.op
    if isinstance(op, _EXACT_OPS) or not _is_inexact(result.any_type):
        return 0.0
    combiner = getattr(op, "combiner", None)
    if isinstance(combiner, ops.Maximum | ops.Minimum):
        return 0.0
    size = _magnitude(value)
    terms = max(operation_count(node) / max(value.size, 1), 1)
    growth = max(math.sqrt(terms) / 8, 1) if result.element.real.bits >= 32 else 1
    if isinstance(op, ops.DotGeneral | ops.Convolution) or isinstance(combiner, ops.Add):
        # A sum's error follows the size of its terms, however much they cancel.
        positive = [_absolute(operand) for operand in operands]
        size = np.maximum(size, _magnitude(op.compute(positive)[result.index])) * growth
    elif isinstance(op, ops.Elementwise):
        if bound := ULP_BOUNDS.get(type(op)):
            size = np.maximum(size, bound.floor) * bound.ulps(result.element.real, has_f64=False)
    else:
        size = (size + size.max(initial=0.0)) * growth
    tiny = float(ml_dtypes.finfo(result.element.real.dtype).smallest_normal)
    return np.asarray(size * _epsilon(result.element) + tiny * (size < tiny))


def _absolute(operand: Array) -> Array:
    if not _is_inexact(TensorType.of(operand)):
        return operand
    return convert(_magnitude(operand), TensorType.of(operand).element)


def margin(element: ElementType) -> float:
    """How many typical errors still count as rounding. Narrow floats have little room to spare."""
    return 16.0 if element.real.bits >= 32 else 3.0


def visible_error(expected: Array) -> float:
    """An error below this is too small to mention."""
    type_ = TensorType.of(expected)
    if not _is_inexact(type_):
        return 0.0
    largest = float(_magnitude(expected).max(initial=0.0))
    return margin(type_.element) ** 2 * _epsilon(type_.element) * largest


def rounding_reach(
    function: Function, arguments: Sequence[Any], expected: Sequence[Any]
) -> list[float]:
    """For each result, the largest error that rounding could explain.

    The reference is run a few times with a typical error added at random to every result.
    """
    reach = [0.0] * len(expected)
    for seed in range(_TRIALS):
        with np.errstate(all="ignore"):
            noisy = _run_noisy(function, arguments, np.random.default_rng(seed))
        for index, result in enumerate(function.results):
            if isinstance(result.any_type, TensorType):
                moved = float(errors(noisy[index], expected[index]).max(initial=0.0))
                scale = margin(result.element) if _is_inexact(result.any_type) else 1.0
                reach[index] = max(reach[index], moved * scale)
    return reach


def _run_noisy(
    function: Function, arguments: Sequence[Any], random: np.random.Generator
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
                    _run_noisy(op.body, results, random),
                    list(evaluate(op.body, exact)),
                )
        elif isinstance(op, ops.Case):
            results = _run_noisy(op.branch_at(int(operands[0])), operands[1:], random)
        else:
            results = [
                _disturb(value, one_rounding(node, operands, result, value), random)
                for result, value in zip(node.results, op.compute(operands))
            ]
        values.update(zip(node.results, results))
    return [values[result] for result in function.results]


def _disturb(value: Any, size: Array | float, random: np.random.Generator) -> Any:
    if isinstance(size, float):
        return value
    array = np.asarray(value)
    noise = np.where(array == 0, 0.0, size * random.choice([-1.0, 1.0], array.shape))
    return convert(np.asarray(widest(array) + noise), TensorType.of(array).element)
