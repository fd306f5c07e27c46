"""Cancels the host ops that fitting leaves between nodes, and folds those of constants."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import accumulate

from xlapy.ir import BOOL, Builder, Function, Node, TensorType, Value, ops
from xlapy.ir.ops.quantized_group import computed_by
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.packing import derive_from
from xlapy.passes.rebuild import Rebuilder, bottom_up
from xlapy.passes.rewrite import Replacement, rewrite


def recast(build: Builder, value: Value, type_: TensorType) -> Value:
    return value if value.type == type_ else build.apply(ops.HostCast(type_), value)


def viewed(build: Builder, value: Value, shape: Iterable[int]) -> Value:
    return recast(build, value, value.type.with_shape(shape))


def is_pointwise(node: Node) -> bool:
    op = computed_by(node.op)
    if isinstance(op, ops.UniformQuantize | ops.QuantizeLinear | ops.UniformDequantize):
        return op.quantized.axis is None
    if isinstance(op, ops.Rescale):
        return len(op.multipliers) == 1
    return isinstance(op, ops.Elementwise | ops.Gelu | ops.CompareAs | ops.SelectNonzero)


def fold_rearranged_constant(node: Node, build: Builder) -> Replacement:
    """Of any size: a graph compiler wants each weight as a plain constant in its own layout."""
    if not isinstance(node.op, ops.HostOp | ops.Transpose | ops.Reshape):
        return None
    known = [each.op.value for each in node.operands if isinstance(each.op, ops.Constant)]
    if len(known) < len(node.operands):
        return None
    if len(known) > 1:
        return build.constant(node.op.evaluate(*known))
    return build.constant(derive_from(node.operands[0], node.op, node.op.evaluate))


def _merge_casts(node: Node, build: Builder) -> Replacement:
    if not isinstance(node.op, ops.HostCast):
        return None
    (middle,), wanted = node.operands, node.type
    if not isinstance(middle.op, ops.HostCast | ops.Reshape):
        return None
    (source,) = middle.operands
    # A number that was cast to a boolean was a stored boolean, so it is 0 or 1 already.
    round_trip = source.element == wanted.element and BOOL in (source.element, middle.element)
    if round_trip or middle.element in (source.element, wanted.element):
        return recast(build, source, wanted)
    return None


def _slice_joined(node: Node, build: Builder) -> Replacement:
    cut = node.op
    if not isinstance(cut, ops.HostSlice) or not isinstance(
        join := node.operands[0].op, ops.HostJoin
    ):
        return None
    pieces = node.operands[0].operands
    if join.axis != cut.axis:
        return build.apply(join, *[build.apply(cut, piece) for piece in pieces])
    starts = accumulate((piece.shape[cut.axis] for piece in pieces), initial=0)
    whole = (x for x, at in zip(pieces, starts) if at == cut.start and x.type == node.type)
    return next(whole, None)


def settle_host_ops(function: Function, supports: Callable[[Node], bool]) -> Function:
    """Leave on the host only what neither the device nor a neighbouring fallback can take over."""

    def reshape_on_device(node: Node, build: Builder) -> Replacement:
        if not isinstance(node.op, ops.HostCast) or len(node.elements) > 1:
            return None
        reshaped = build.reshape(node.operands[0], node.type.shape)
        return reshaped if all(map(supports, build.nodes)) else None

    if not any(isinstance(node.op, ops.HostOp) for node in function.walk()):
        return function
    rules = [fold_rearranged_constant, _merge_casts, _slice_joined, reshape_on_device]
    function = eliminate_dead_code(rewrite(function, rules))
    return bottom_up(function, lambda each: _join_fallback(each, supports))


def _join_fallback(function: Function, supports: Callable[[Node], bool]) -> Function:
    """A host op beside a declined node becomes a plain op, so that it cuts no partition in two."""
    host = [node for node in function.nodes if isinstance(node.op, ops.HostOp)]
    # Only the host checks that an index fits.
    movable = [node for node in host if sum(each.is_integer for each in node.elements) < 2]
    if not movable:
        return function
    others = (
        x for x in function.nodes if not (isinstance(x.op, ops.HostOp) or x.op.takes_any_type)
    )
    declined, users = {node for node in others if not supports(node)}, function.users()
    for node in movable:
        if all(operand.node in declined for operand in node.operands):
            declined.add(node)
    for node in reversed(movable):
        if users[node.result] and declined.issuperset(users[node.result]):
            declined.add(node)
    build = Rebuilder(function)
    for node in function.nodes:
        if node in declined and isinstance(node.op, ops.HostOp):
            build.bind(node.results, [node.op.decompose(build, *build.refreshed(node).operands)])
        else:
            build.keep(node)
    return build.done()
