"""Recasts the folds that find a float maximum, or its place, as ones that suit vectors."""

from __future__ import annotations

import itertools

import numpy as np

from xlapy.ir import F32, F64, Builder, Function, Node, Value, extremes, ops
from xlapy.ir.interpreter import evaluate_at_each
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.matching import number_of
from xlapy.passes.rebuild import Rebuilder, bottom_up
from xlapy.passes.rewrite import rewrite

#: A body of only these sees no more of its operands than their order.
_ORDER_OPS = (ops.Compare, ops.Select, ops.And, ops.Or, ops.Not)
#: Two of these can stand in every relation that a comparison of floats tells apart.
_ORDER_SAMPLES = (-np.nan, -1.0, -0.0, 0.0, 1.0, np.nan)


def recast_maxima(function: Function) -> Function:
    return rewrite(bottom_up(function, _search_in_two_sweeps), [_as_minimum])


def _as_minimum(node: Node, build: Builder) -> Value | None:
    """With NaN and both zeros in their places, a minimum takes half a maximum's instructions."""
    op = node.op
    if not isinstance(op, ops.Reduce) or not isinstance(op.combiner, ops.Maximum):
        return None
    operand, init = node.operands
    if not operand.element.is_float or not isinstance(init.op, ops.Constant):
        return None
    return build.negate(build.reduce(ops.Minimum(), build.negate(operand), -init.op.value, op.axes))


def _search_in_two_sweeps(function: Function) -> Function:
    """An argmax folds pairs in order. The best value, and then its first place, need no order."""
    searches = {node: found for node in function.nodes if (found := _extremum_sought(node))}
    if not searches:
        return function
    build, users = Rebuilder(function), function.users()
    for node in function.nodes:
        if (
            node not in searches
            or users.get(node.results[0])
            or node.results[0] in function.results
        ):
            build.keep(node)
            continue
        assert isinstance(node.op, ops.Reduce)
        (values, places), (axis,) = build.current(node.operands[:2]), node.op.axes
        reduce = build.reduce_max if searches[node] == "max" else build.reduce_min
        kept = [each for each in range(values.type.rank) if each != axis]
        best = build.broadcast_in_dim(reduce(values, axis), values.shape, kept)
        is_best = build.or_(build.compare("EQ", values, best), build.compare("NE", values, values))
        first = build.reduce_min(build.select(is_best, places, values.shape[axis] - 1), axis)
        build.bind(node.results[1:], [first])
    return eliminate_dead_code(build.done())


def _extremum_sought(node: Node) -> str | None:
    """Whether it finds the place of the first "max" or "min" of an axis, where a NaN wins."""
    op = node.op
    if not isinstance(op, ops.Reduce) or len(node.results) != 2 or len(op.axes) != 1:
        return None
    values, places, start, first_place = node.operands
    is_iota = isinstance(places.op, ops.Iota) and places.op.axis == op.axes[0]
    if not is_iota or not places.element.is_integer or number_of(first_place) != 0:
        return None
    if (
        values.element not in (F32, F64)
        or not 0 < values.type.size <= places.element.integer_range[1]
    ):
        return None
    if not all(isinstance(inner.op, _ORDER_OPS) for inner in op.body.nodes):
        return None
    held, new = np.array(list(itertools.product(_ORDER_SAMPLES, repeat=2)), values.type.dtype).T
    earlier, later = (np.full(held.shape, place, places.type.dtype) for place in (0, 1))
    value, place = evaluate_at_each(op.body, (held, earlier, new, later))
    for name, worst, holds in zip(
        ("max", "min"), extremes(values.element), (held >= new, held <= new)
    ):
        keeps = holds | np.isnan(held)
        picks_so = np.array_equal(value, np.where(keeps, held, new), equal_nan=True)
        if picks_so and np.array_equal(place, ~keeps) and number_of(start) == worst:
            return name
    return None
