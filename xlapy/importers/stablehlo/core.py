"""Converters for the ops that map to one op of the graph."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.importers.stablehlo.site import Converted, Converter, Site
from xlapy.ir import I32, Builder, Function, Op, TensorType, Value, ops


def plain(op_class: type[Op]) -> Converter:
    """For an op whose fields all come straight from its attributes and result type."""

    def convert(site: Site, *operands: Value) -> Converted:
        site.blocks(0)
        return site.build.apply_all(site.make(op_class), *operands)

    return convert


def identity(site: Site, *operands: Value) -> Converted:
    return operands


def _hint(site: Site, operand: Value) -> Converted:
    return ()


def _constant(site: Site) -> Value:
    dense = site.dense("value")
    if dense.type.size == 1:
        return site.build.apply(ops.Constant(dense.array.reshape(dense.type.shape)))
    return site.build.broadcast_to(site.build.apply(ops.Constant(dense.array)), dense.type.shape)


def _spread(site: Site, operand: Value, like: Value) -> Value:
    return operand if operand.shape else site.build.broadcast_to(operand, like.shape)


def select(site: Site, predicate: Value, on_true: Value, on_false: Value) -> Value:
    return site.build.apply(ops.Select(), _spread(site, predicate, on_true), on_true, on_false)


def _clamp(site: Site, low: Value, operand: Value, high: Value) -> Value:
    low, high = _spread(site, low, operand), _spread(site, high, operand)
    return site.build.apply(ops.Clamp(), low, operand, high)


def compare(site: Site, lhs: Value, rhs: Value) -> Value:
    order, element = site.get("compare_type", str, "NOTYPE"), lhs.element
    if element.is_integer:
        allowed = ["SIGNED" if element.is_signed else "UNSIGNED", "TOTALORDER"]
    else:
        allowed = ["UNSIGNED", "SIGNED"] if element.is_bool else ["FLOAT", "TOTALORDER"]
    site.require(order in (*allowed, "NOTYPE"), f"{element} compares as {allowed[0]} (C3)")
    total = order == "TOTALORDER" and not element.is_integer
    return site.build.apply(ops.Compare(site.get("comparison_direction", str), total), lhs, rhs)


def _bitcast_convert(site: Site, operand: Value) -> Value:
    element = site.result_element
    op_class = ops.Bitcast if element.bits == operand.element.bits else ops.BitcastResize
    return site.build.apply(op_class(element), operand)


def _cholesky(site: Site, operand: Value) -> Value:
    return site.build.apply(ops.Cholesky(site.get("lower", bool, False)), operand)


def convolution(
    site: Site, lhs: Value, rhs: Value, *, padding: Sequence[int] | None = None
) -> Value:
    rank = max(lhs.type.rank - 2, 0)
    steps = ("window_strides", "lhs_dilation", "rhs_dilation")
    op = site.make(
        ops.Convolution,
        **{name: site.ints(name, ()) or (1,) * rank for name in steps},
        **(site.padding(rank) if padding is None else site.split_padding(padding, rank)),
        window_reversal=site.ints("window_reversal", ()) or (0,) * rank,
    )
    return site.build.apply(op, lhs, rhs)


def promote(site: Site, operands: Sequence[Value], body: Function) -> list[Value]:
    """A body may work in wider types than its op's operands: one for each of its parameters."""
    promoted = list(operands)
    for index, (operand, parameter) in enumerate(zip(operands, body.parameters)):
        source, target = operand.element, parameter.element
        alike = source.kind == target.kind or (source.is_integer and target.is_integer)
        if alike and source.bits <= target.bits:
            promoted[index] = site.build.convert(operand, target)
    return promoted


def _reduce(site: Site, *operands: Value) -> Converted:
    body = site.body()
    return site.build.apply_all(site.make(ops.Reduce, body=body), *promote(site, operands, body))


def _reduce_window(site: Site, first: Value, *others: Value) -> Converted:
    body, rank = site.body(), first.type.rank
    steps = ("window_strides", "base_dilations", "window_dilations")
    window = {name: site.ints(name, (1,) * rank) for name in steps} | site.padding(rank)
    op = site.make(ops.ReduceWindow, body=body, **window)
    return site.build.apply_all(op, *promote(site, (first, *others), body))


def _select_and_scatter(site: Site, operand: Value, source: Value, init: Value) -> Converted:
    select, scatter = map(site.scope.scalar_region, site.blocks(2))
    narrow, rank = operand.element, operand.type.rank
    source, init = promote(site, (source, init), scatter)
    if source.element != narrow and select.parameter_types == (TensorType((), narrow),) * 2:
        operand, written = site.build.convert(operand, source.element), select

        def select_narrow(build: Builder, *pair: Value) -> Converted:
            return build.inline(written, *[build.convert(each, narrow) for each in pair])

        select = Builder.trace([operand.type.with_shape(())] * 2, select_narrow)
    window = {
        name: site.ints(name, (1,) * rank) for name in ("window_dimensions", "window_strides")
    }
    op = site.make(
        ops.SelectAndScatter, select=select, scatter=scatter, **window, **site.padding(rank)
    )
    return site.build.apply_all(op, operand, source, init)


def _scatter(site: Site, first: Value, *others: Value) -> Converted:
    body, operands = site.body(), [first, *others]
    count = len(operands) // 2
    indices = operands.pop(count)
    operands = promote(site, operands, body)
    operands.insert(count, indices)
    op = site.make(ops.Scatter, body=body)
    if site.scope.translator.source.is_for_xla:
        op.infer([each.any_type for each in operands])  # What follows relies on the type rule.
        operands[count] = _drop_partial_windows(site.build, op, operands)
    return site.build.apply_all(op, *operands)


def _drop_partial_windows(build: Builder, op: ops.Scatter, operands: Sequence[Value]) -> Value:
    """The indices, with each window that sticks out of the input moved wholly outside it.

    StableHLO skips only the elements that are out of bounds, where XLA skips their whole window.
    """
    shape, indices = operands[0].shape, operands[len(operands) // 2]
    window, axes = op.window_sizes(len(shape), operands[-1].shape), op.scatter_dims_to_operand_dims
    if all(window[axis] <= 1 for axis in axes):
        return indices
    if indices.element.bits < I32.bits:  # A narrow type may hold no index past the end.
        indices = build.convert(indices, I32)

    def for_each_entry(numbers: Sequence[int]) -> Value:
        if op.index_vector_dim == indices.type.rank:
            return build.full(indices.type, numbers[0])
        vector = build.constant(numbers, indices.element)
        return build.broadcast_in_dim(vector, indices.shape, (op.index_vector_dim,))

    outside = for_each_entry([shape[axis] for axis in axes])
    last_start = for_each_entry([shape[axis] - window[axis] for axis in axes])
    indices = build.select(build.compare("LT", indices, 0), outside, indices)
    return build.select(build.compare("GT", indices, last_start), outside, indices)


def _sort(site: Site, first: Value, *others: Value) -> Converted:
    axis, rank = site.get("dimension", int, -1), first.type.rank
    op = ops.Sort(axis + rank if -rank <= axis < 0 else axis, site.body())
    return site.build.apply_all(op, first, *others)


def _map(site: Site, first: Value, *others: Value) -> Converted:
    every = tuple(range(first.type.rank))
    site.require(site.ints("dimensions") == every, "dimensions must list every axis in order (C3)")
    return site.build.apply(ops.Map(site.body()), first, *others)


CONVERTERS: dict[str, Converter] = {
    "chlo.constant": _constant,
    "mhlo.copy": identity,
    "sdy.reshard": identity,
    "sdy.sharding_constraint": identity,
    "sdy.sharding_group": _hint,
    "stablehlo.bitcast_convert": _bitcast_convert,
    "stablehlo.cholesky": _cholesky,
    "stablehlo.clamp": _clamp,
    "stablehlo.compare": compare,
    "stablehlo.constant": _constant,
    "stablehlo.convolution": convolution,
    "stablehlo.map": _map,
    "stablehlo.reduce": _reduce,
    "stablehlo.reduce_window": _reduce_window,
    "stablehlo.scatter": _scatter,
    "stablehlo.select_and_scatter": _select_and_scatter,
    "stablehlo.sort": _sort,
}
