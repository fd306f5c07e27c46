"""Converters for ops that take sizes as operands. Each becomes its static form."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.errors import LimitError
from xlapy.importers.stablehlo import bounded, core
from xlapy.importers.stablehlo.site import Converted, Converter, Site
from xlapy.ir import I32, Op, TensorType, Value, ops
from xlapy.ir.sizes import example, maximum


def _get_dimension_size(site: Site, operand: Value) -> Value:
    size = operand.shape[site.axis_of(operand)]
    if example(size) > I32.integer_range[1]:
        raise LimitError(f"{site.op.name}: the size {size} does not fit its i32 result")
    return site.build.constant(size, I32)


def _select(site: Site, predicate: Value, on_true: Value, on_false: Value) -> Value:
    """JAX floors a quotient by tests of signs, which would hide how two sizes are related."""
    pair = _floor_divided(predicate, on_true, on_false)
    sizes = [site.known(each) for each in pair]
    if not pair or any(each is None for each in sizes):
        return core.select(site, predicate, on_true, on_false)
    dividend, divisor = (site.sizes(each, "a size")[0] for each in pair)
    if not divisor > 0:
        return core.select(site, predicate, on_true, on_false)
    return site.build.constant(dividend // divisor, on_false.element)


def _floor_divided(predicate: Value, less: Value, quotient: Value) -> Sequence[Value]:
    """`a` and `b`, of `select(sign(a) != sign(b) & a % b != 0, a / b - 1, a / b)` on integers."""

    def parts(value: Value, op: Op, count: int) -> Sequence[Value]:
        return value.operands if value.op == op else [value] * count

    def holds(value: Value, number: int) -> bool:
        return isinstance(value.op, ops.Constant) and value.op.value.item() == number

    if quotient.op != ops.Divide() or quotient.shape or not quotient.element.is_signed:
        return ()
    if not quotient.element.is_integer or predicate.op != ops.And() or less.op != ops.Subtract():
        return ()
    signs, (rest, zero) = (parts(each, ops.Compare("NE"), 2) for each in predicate.operands)
    signed = tuple(each.operands[0] for each in signs if each.op == ops.Sign())
    is_alike = rest.op == ops.Remainder() and signed == rest.operands == quotient.operands
    is_one_less = less.operands[0] is quotient and holds(less.operands[1], 1)
    return quotient.operands if is_alike and is_one_less and holds(zero, 0) else ()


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
        # From a fixed start, the limit says how large the result is.
        first = site.sizes(start, "the start", are_positions=True)
        last = site.sizes(limit, "the limit", are_positions=site.known(start) is None)
        return build.slice(operand, first, last, steps)
    starts = [build.reshape(build.slice_axis(start, 0, i, i + 1), ()) for i in range(rank)]
    window = build.apply(ops.DynamicSlice(spans), operand, *starts)
    return window if set(steps) <= {1} else build.slice(window, (0,) * rank, spans, steps)


def _spans(site: Site, start: Value, limit: Value, steps: Sequence[int]) -> Sequence[int] | None:
    """How far the slice reaches along each axis, if that does not depend on where it starts."""
    if isinstance(site.declared, TensorType):
        return [maximum((size - 1) * step + 1, 0) for size, step in zip(site.declared.shape, steps)]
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
    # A scan of an open axis can be padded only if its init is seen to change nothing.
    for at in range(len(operands) // 2, len(operands)):
        if (init := site.known(operands[at])) is not None and init.dtype != object:
            operands[at] = site.build.constant(init)
    return site.build.apply_all(op, *core.promote(site, operands, body))


def rng_bit_generator(site: Site, state: Value, shape: Value) -> Converted:
    op = site.make(ops.RngBitGenerator, type=site.type_with_shape(shape))
    return site.build.apply_all(op, state)


def top_k(site: Site, operand: Value, k: Value) -> Converted:
    site.require(k.type.size == 1, "k must be one number")
    return site.build.apply_all(ops.TopK(*site.sizes(k, "k")), operand)


CONVERTERS: dict[str, Converter] = {
    "stablehlo.dynamic_broadcast_in_dim": _broadcast_in_dim,
    "stablehlo.dynamic_conv": _convolution,
    "stablehlo.dynamic_gather": _gather,
    "stablehlo.dynamic_iota": _iota,
    "stablehlo.dynamic_pad": _pad,
    "stablehlo.dynamic_reshape": _reshape,
    "stablehlo.dynamic_update_slice": bounded.dynamic_update_slice,
    "stablehlo.get_dimension_size": _get_dimension_size,
    "stablehlo.real_dynamic_slice": _real_dynamic_slice,
    "stablehlo.select": _select,
    "stablehlo.set_dimension_size": bounded.set_dimension_size,
}
