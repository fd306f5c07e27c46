"""Runs a function on the reference, carrying with each value how far rounding may move it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from attrs import evolve, frozen

from xlapy.diagnose.rounding import softmax, sums
from xlapy.diagnose.rounding.budgets import Rules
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
    unknown_of,
)
from xlapy.diagnose.rounding.scalar import elementwise
from xlapy.errors import LimitError
from xlapy.ir import F32, Array, Builder, Function, Kind, Node, Op, TensorType, Value, ops
from xlapy.ir.interpreter import is_scalar_function
from xlapy.ir.numerics import widest
from xlapy.ir.ops.reduction import combiner_of
from xlapy.passes import lower

MAX_ITERATIONS = 1000

# For ops that only move elements: how many leading operands are data. The rest say where.
_MOVERS: dict[type[Op], int | None] = {
    **dict.fromkeys((ops.BroadcastInDim, ops.Reshape, ops.Transpose, ops.Reverse, ops.Slice)),
    **dict.fromkeys((ops.Concatenate, ops.Pad)),
    **dict.fromkeys((ops.DynamicSlice, ops.Gather, ops.Take), 1),
    ops.DynamicUpdateSlice: 2,
}
_BATCH_NORMS = (ops.BatchNormInference, ops.BatchNormTraining, ops.BatchNormGrad)
_PLUMBING = (ops.Tuple, ops.GetTupleElement, ops.OptimizationBarrier)


@frozen
class Oracle:
    rules: Rules

    def run(self, function: Function, arguments: Sequence[Any], nested: bool = True) -> list[Any]:
        values = self.trace(function, arguments, nested)
        return [values[result] for result in function.results]

    def trace(self, function: Function, arguments: Sequence[Any], nested: bool) -> dict[Value, Any]:
        """An `Estimate` of every value. The results of a `nested` function go on to other ops."""
        values = dict(zip(function.parameters, arguments, strict=True))
        read = {operand for node in function.nodes for operand in node.operands}
        group_ends = _ends_of_groups(function)
        with np.errstate(all="ignore"):
            for node in function.nodes:
                operands = [values[operand] for operand in node.operands]
                feeds_others = nested or not read.isdisjoint(node.results)
                results = self.apply(node, operands, feeds_others)
                if node in group_ends:
                    results = [results[0].off_by_one(feeds_others)]
                values.update(zip(node.results, results, strict=True))
        return values

    def apply(self, node: Node, operands: list[Any], feeds_others: bool) -> Sequence[Any]:
        op = node.op
        if isinstance(op, _PLUMBING):
            return op.compute(operands)
        if isinstance(op, ops.While):
            return self._loop(op, operands)
        if isinstance(op, ops.Case):
            index, *captures = operands
            results = self.run(op.branch_at(int(index.value)), captures)
            return results if index.is_exact else _forget(results)
        if isinstance(op, ops.Call | ops.NamedComposite | ops.Fusion):
            return self.run(op.regions[0], operands)
        if type(op) in _MOVERS:
            return [_move(op, operands, _MOVERS[type(op)])]
        if not self.rules.deviations or isinstance(op, ops.Constant):
            return self._compute(node, operands, feeds_others)
        computed = self._compute(node, [self._deviate(op, x) for x in operands], feeds_others)
        return [self._deviate(op, result) for result in computed]

    def _deviate(self, op: Op, given: Estimate) -> Estimate:
        element = given.element
        if element.kind not in Kind.INEXACT:
            return given
        wide, normal = given.wide, smallest_normal(element)
        parts = (wide.real, wide.imag) if element.is_complex else (wide,)
        for part in map(np.abs, parts):
            if self.rules.declared("flushes_subnormals", op, element):
                small = part - given.slack <= normal
                lost = np.minimum(part + given.slack, normal)
                given = Estimate.of(given.value, given.slack + np.where(small, lost, 0))
            if self.rules.declared("ignores_zero_sign", op, element):
                given = given.loosened((part == 0) * TINY)
            if self.rules.declared("loses_nans", op, element):
                given = given.loosened(np.where(np.isnan(part), UNKNOWN, 0))
        return given

    def _loop(self, op: ops.While, state: list[Any]) -> list[Any]:
        for _ in range(MAX_ITERATIONS):
            (going,) = self.run(op.condition, state)
            if not going.is_exact:
                return _forget(state)
            if not going.value:
                return state
            state = self.run(op.body, state)
        raise LimitError(f"a loop in a checked program may run at most {MAX_ITERATIONS:,} times")

    def _compute(self, node: Node, operands: list[Estimate], feeds: bool) -> Sequence[Estimate]:
        op, rules = node.op, self.rules
        match op:
            case ops.Elementwise():
                return [elementwise(op, operands, rules, feeds)]
            case ops.DotGeneral() | ops.Convolution():
                result = sums.contraction(op, operands[0], operands[1], rules, feeds)
                return [self._widen_sum(op, result, operands)]
            case ops.Fft():
                return [sums.transform(op, operands[0])]
            case ops.Cholesky() | ops.TriangularSolve():
                return [sums.solve(op, operands, rules)]
            case ops.Map(body) if is_scalar_function(body):
                spread = _traced(node, lambda build, *given: build.inline_at_each(body, *given))
                return self.run(spread, operands)
            case ops.Put():
                return self.run(_traced(node, op.decompose), operands)
        values = [np.asarray(x) for x in op.compute([operand.value for operand in operands])]
        if isinstance(op, ops.Quantized):
            result = Estimate.of(values[0]).opened(not all(x.is_exact for x in operands))
            return [result if op.is_exact else result.off_by_one(feeds)]
        if isinstance(op, ops.PackedDot) and op.may_round_input:
            operands[0] = _rounded_by_groups(operands[0], op.group_size)
        if isinstance(op, (ops.Composite, *_BATCH_NORMS)):
            return self._formula(node, operands, values)
        if isinstance(op, ops.Reduce | ops.ReduceWindow | ops.Scatter | ops.SelectAndScatter):
            return _fold(op, operands, values, rules)
        order = _order_of_first_operand(op)
        if order and not order.total_order:
            # NaN makes a plain comparison no order at all.
            operands[0] = operands[0].opened(np.isnan(operands[0].wide))
        exact = all(operand.is_exact for operand in operands)
        if not exact and (isinstance(op, ops.TopK) or order):
            return _sorted(op, operands, values)
        is_open = isinstance(op, ops.RngBitGenerator) and not rules.conventions
        return [Estimate.of(value, 0 if exact and not is_open else UNKNOWN) for value in values]

    def _widen_sum(
        self, op: ops.DotGeneral | ops.Convolution, result: Estimate, operands: list[Estimate]
    ) -> Estimate:
        """Each product and partial sum is one more chance for a declared deviation."""
        element = result.element
        if element.kind not in Kind.INEXACT or not self.rules.deviations:
            return result
        slack = result.slack * max(self.rules.ulps(op, element), 1)
        flushes = partial(self.rules.declared, "flushes_subnormals", op)
        shape = operands[1].value.shape
        folded = op.rhs_contracting if isinstance(op, ops.DotGeneral) else op.kernel_axes[1:]
        steps = math.prod(shape[axis] for axis in folded) * (4 if element.is_complex else 1)
        if flushes(element):
            slack = slack + 2 * steps * smallest_normal(element)
        elif all(flushes(each.element) for each in operands):
            # What multiplies narrow factors also keeps their sums, in f32.
            slack = slack + 2 * steps * smallest_normal(F32)
        return result.loosened(slack)

    def _formula(self, node: Node, operands: list[Estimate], values: list[Array]) -> list[Estimate]:
        """A whole op may be as far off as twice what its formula in simpler ops may be."""
        op = node.op
        if isinstance(op, ops.Composite):
            formula = op.decomposition(node.operand_types)
        else:
            whole = _traced(node, lambda build, *given: build.apply_all(op, *given))
            formula = lower(whole, lambda each: not isinstance(each.op, _BATCH_NORMS))
        bounds_own_sum = isinstance(op, ops.Softmax) and self.rules.worst_case
        oracle = Oracle(evolve(self.rules, worst_case=False)) if bounds_own_sum else self
        results = []
        for value, steps in zip(values, oracle.run(formula, operands)):
            result = Estimate.of(value, 2 * steps.slack + distance(value, steps.value))
            if result.element.is_float:
                size, element = finite(result.magnitude), result.element
                slack = result.slack + max(self.rules.ulps(op, element), 1) * ulp(size, element)
                if isinstance(op, ops.Gelu):  # 1 + erf(x) is as fair a formula as erfc(-x).
                    slack = slack + 4 * epsilon(element) * finite(operands[0].magnitude)
                elif isinstance(op, ops.Softmax) and bounds_own_sum:
                    slack = slack + softmax.lost_in_total(op, result)
                elif isinstance(op, ops.Attention):
                    slack = slack + softmax.lost_in_blocks(op, operands)
                    slack = slack + softmax.lost_in_narrow_weights(op, operands)
                result = result.loosened(slack)
            results.append(result)
        return results


def _ends_of_groups(function: Function) -> set[Node]:
    """The quantizers of dequantized values, which a backend may be given as `Quantized` ops."""
    after = set[Node]()
    for node in function.nodes:
        if isinstance(node.op, ops.UniformDequantize) or any(
            x.node in after for x in node.operands
        ):
            after.add(node)
    return {node for node in after if isinstance(node.op, ops.UniformQuantize | ops.QuantizeLinear)}


def _rounded_by_groups(x: Estimate, size: int) -> Estimate:
    """Each group of `size` along the last axis may be rounded to 8 bits."""
    length = x.value.shape[-1]
    peak = np.maximum.reduceat(x.magnitude + x.slack, np.arange(0, length, size), axis=-1)
    # The step itself is an f32, and so is no finer than the least of those.
    error = np.repeat(peak, size, axis=-1)[..., :length] / 254 + smallest_normal(F32)
    return Estimate(x.value, x.slack + np.where(error < largest(F32) / 254, error, UNKNOWN))


def _traced(node: Node, body: Callable[..., Any]) -> Function:
    return Builder.trace(node.operand_types, body)


def _forget(results: Sequence[Any]) -> list[Any]:
    return [
        tuple(_forget(each)) if isinstance(each, tuple) else unknown_of(TensorType.of(each.value))
        for each in results
    ]


def _move(op: Op, operands: list[Estimate], data_count: int | None) -> Estimate:
    value = np.asarray(op.evaluate(*[operand.value for operand in operands]))
    data = operands[:data_count]
    places = operands[len(data) :]
    if not all(place.is_exact for place in places):
        return Estimate.of(value, UNKNOWN)
    if all(operand.is_exact for operand in data):
        return Estimate.of(value)
    slack = op.evaluate(*[each.slack for each in data], *[place.value for place in places])
    return Estimate(value, np.asarray(slack))


def _fold(op: Op, operands: list[Estimate], values: list[Array], rules: Rules) -> list[Estimate]:
    body, count = op.regions[-1], len(values)
    if isinstance(op, ops.SelectAndScatter):
        return [_select_and_scatter(op, operands, values[0], rules)]
    indices = [operands[count]] if isinstance(op, ops.Scatter) else []
    terms = [*operands[:count], *operands[-count:]]
    if not all(index.is_exact for index in indices):
        return [Estimate.of(value, UNKNOWN) for value in values]

    def fold_with(f64_body: Function, arrays: Sequence[Array]) -> Array:
        given = [arrays[0], *[index.value for index in indices], arrays[1]]
        return np.asarray(op.with_regions([f64_body]).compute(given)[0])

    def add_up(arrays: Sequence[Array]) -> Array:
        return fold_with(sums.F64_SUM, arrays)

    combiner, element = combiner_of(body), terms[0].element
    if element.kind in Kind.INEXACT and isinstance(combiner, ops.Add):
        return [sums.fold_sum(values[0], terms, add_up, rules)]
    if element.kind in Kind.INEXACT and isinstance(combiner, ops.Multiply):
        return [sums.fold_product(values[0], terms, add_up)]
    slack: Any = 0.0
    if not all(term.is_exact for term in terms):
        halves = [
            np.max([x.slack for x in half], axis=0) for half in (terms[:count], terms[count:])
        ]
        slack = fold_with(sums.F64_MAXIMUM, halves)
    if isinstance(combiner, ops.Maximum | ops.Minimum) and element.is_float:
        return [Estimate.of(values[0], np.maximum(slack, np.isnan(widest(values[0])) * TINY))]
    is_open = slack > 0
    if indices and combiner is None:  # Updates of one place may land in any order.
        shapes = terms[0].value.shape, terms[-1].value.shape
        is_open = is_open | (add_up([np.zeros(shapes[0]), np.ones(shapes[1])]) > 1)
    return [Estimate.of(value).opened(is_open | _rounds(body)) for value in values]


def _rounds(body: Function) -> bool:
    rounding = (ops.Add, ops.Subtract, ops.Multiply, ops.Divide, ops.Transcendental)
    return any(
        isinstance(n.op, rounding) and n.type.element.kind in Kind.INEXACT for n in body.nodes
    )


def _select_and_scatter(
    op: ops.SelectAndScatter, operands: list[Estimate], value: Array, rules: Rules
) -> Estimate:
    operand, source, initial = operands
    adds = isinstance(combiner_of(op.scatter), ops.Add)
    # Which element a window picks depends on the order of asking, once there is a NaN.
    if not (adds and operand.is_exact) or np.isnan(operand.wide).any():
        return Estimate.of(value, UNKNOWN)
    if not operand.element.is_float:
        return Estimate.of(value).opened(not (source.is_exact and initial.is_exact))
    keys = operand.wide
    select = Builder.trace(
        [TensorType((), keys.dtype)] * 2,
        lambda build, *pair: build.inline(
            op.select, *[build.convert(each, operand.element) for each in pair]
        ),
    )
    wide = evolve(op, select=select, scatter=sums.F64_SUM)
    return sums.fold_sum(
        value, (source, initial), lambda arrays: wide.evaluate(keys, *arrays), rules
    )


def _order_of_first_operand(op: Op) -> ops.Compare | None:
    """The comparison, if `op` is a sort by nothing else."""
    if not isinstance(op, ops.Sort) or len(op.comparator.nodes) != 1:
        return None
    (node,) = op.comparator.nodes
    by_keys = node.operands == op.comparator.parameters[:2]
    return node.op if by_keys and isinstance(node.op, ops.Compare) else None


def _sorted(op: Op, operands: list[Estimate], values: list[Array]) -> list[Estimate]:
    """A sorted key is as certain as the least certain of its row, and so is what rides along."""
    keys, axis = operands[0], op.axis if isinstance(op, ops.Sort) else -1

    def worst(slack: Array) -> Any:
        return np.max(slack, axis, keepdims=True, initial=0.0)

    # The sign of a computed NaN is open, and decides which end it goes to.
    spread = worst(np.where(np.isnan(keys.wide) & (keys.slack > 0), UNKNOWN, keys.slack))
    riders = [worst(each.slack) for each in operands[1:]] or [0.0]
    rest = [Estimate.of(x, slack).opened(spread > 0) for x, slack in zip(values[1:], riders)]
    return [Estimate.of(values[0], spread), *rest]
