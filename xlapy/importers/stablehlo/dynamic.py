"""Converters for ops that take sizes as operands. Each becomes its static form."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.errors import LimitError
from xlapy.importers.stablehlo import core
from xlapy.importers.stablehlo.site import Converted, Converter, Site
from xlapy.ir import I32, TensorType, Value, ops
from xlapy.ir.sizes import example


def _axis(site: Site, operand: Value) -> int:
    axis = site.get("dimension", int)
    site.require(0 <= axis < operand.type.rank, f"{operand.type} has no axis {axis} (C1)")
    return axis


def _get_dimension_size(site: Site, operand: Value) -> Value:
    size = operand.shape[_axis(site, operand)]
    if example(size) > I32.integer_range[1]:
        raise LimitError(f"{site.op.name}: the size {size} does not fit its i32 result")
    return site.build.constant(size, I32)


def _set_dimension_size(site: Site, operand: Value, size: Value) -> Value:
    site.require(size.type.size == 1, "the size must be one number")
    return site.build.slice_axis(operand, _axis(site, operand), 0, *site.sizes(size, "the size"))


def known_int(site: Site, value: Value, what: str) -> int:
    site.require(value.type.size == 1, f"{what} must be one number")
    return site.known_ints(value, what)[0]


def _broadcast_in_dim(site: Site, operand: Value, shape: Value) -> Value:
    op = site.make(ops.BroadcastInDim, shape=site.type_with_shape(shape).shape)
    return site.build.apply(op, operand)


def _iota(site: Site, shape: Value) -> Value:
    return site.build.apply(site.make(ops.Iota, type=site.type_with_shape(shape)))


def _reshape(site: Site, operand: Value, shape: Value) -> Value:
    return site.build.apply(ops.Reshape(site.type_with_shape(shape).shape), operand)


def _pad(site: Site, operand: Value, fill: Value, low: Value, high: Value, gaps: Value) -> Value:
    amounts = [site.sizes(each, "the padding") for each in (low, high, gaps)]
    return site.build.apply(ops.Pad(*amounts), operand, fill)


def _gather(site: Site, operand: Value, indices: Value, sizes: Value) -> Value:
    op = site.make(ops.Gather, slice_sizes=site.sizes(sizes, "slice_sizes"))
    return site.build.apply(op, operand, indices)


def _convolution(site: Site, lhs: Value, rhs: Value, padding: Value) -> Value:
    return core.convolution(site, lhs, rhs, padding=site.sizes(padding, "the padding"))


def _real_dynamic_slice(
    site: Site, operand: Value, start: Value, limit: Value, strides: Value
) -> Value:
    build, rank = site.build, operand.type.rank
    complete = start.shape == limit.shape == strides.shape == (rank,)
    site.require(complete, "give one start, limit and stride per axis")
    steps = site.known_ints(strides, "the strides")
    is_known = site.known(start) is not None and site.known(limit) is not None
    spans = None if is_known else _spans(site, start, limit, steps)
    if spans is None:
        bounds = site.sizes(start, "the start"), site.sizes(limit, "the limit")
        return build.slice(operand, *bounds, steps)
    starts = [build.reshape(build.slice_axis(start, 0, i, i + 1), ()) for i in range(rank)]
    window = build.apply(ops.DynamicSlice(spans), operand, *starts)
    return window if set(steps) <= {1} else build.slice(window, (0,) * rank, spans, steps)


def _spans(site: Site, start: Value, limit: Value, steps: Sequence[int]) -> Sequence[int] | None:
    """How far the slice reaches along each axis, if that does not depend on where it starts."""
    if isinstance(site.declared, TensorType):
        return [max((size - 1) * step + 1, 0) for size, step in zip(site.declared.shape, steps)]
    if isinstance(limit.op, ops.Add) and start in limit.operands:
        sizes = limit.operands[limit.operands[0] is start]
        return site.sizes(sizes, "the slice's size")
    return None


def reduce_window(site: Site, first: Value, *others: Value) -> Converted:
    site.require(len(others) >= 6, "it needs inputs, inits and five operands for the window")
    *operands, sizes, strides, base, window, padding = first, *others
    body = site.scope.scalar_function(site.callee("called_computations"))
    steps = [site.sizes(each, "the window") for each in (sizes, strides, base, window)]
    sides = site.split_padding(site.sizes(padding, "the padding"), first.type.rank)
    op = ops.ReduceWindow(steps[0], steps[1], steps[2], steps[3], **sides, body=body)
    return site.build.apply_all(op, *core.promote(site, operands, body))


def rng_bit_generator(site: Site, state: Value, shape: Value) -> Converted:
    op = site.make(ops.RngBitGenerator, type=site.type_with_shape(shape))
    return site.build.apply_all(op, state)


def top_k(site: Site, operand: Value, k: Value) -> Converted:
    return site.build.apply_all(ops.TopK(known_int(site, k, "k")), operand)


CONVERTERS: dict[str, Converter] = {
    "stablehlo.dynamic_broadcast_in_dim": _broadcast_in_dim,
    "stablehlo.dynamic_conv": _convolution,
    "stablehlo.dynamic_gather": _gather,
    "stablehlo.dynamic_iota": _iota,
    "stablehlo.dynamic_pad": _pad,
    "stablehlo.dynamic_reshape": _reshape,
    "stablehlo.get_dimension_size": _get_dimension_size,
    "stablehlo.real_dynamic_slice": _real_dynamic_slice,
    "stablehlo.set_dimension_size": _set_dimension_size,
}
