"""Drops the data movement that moves nothing, and merges steps that one op can take."""

from __future__ import annotations

from operator import add

from xlapy.ir import Builder, Node, Value, ops
from xlapy.passes.matching import RuleTable, number_of

#: Each slice of a concatenation searches its operands, which must not become quadratic.
_MAX_SEARCHED_PIECES = 64


def drop_whole_selection(node: Node, build: Builder) -> Value | None:
    """A reshape or slice that gives its operand's shape is that operand."""
    return node.operands[0] if node.operands[0].type == node.type else None


def merge_reshapes(node: Node, build: Builder) -> Value | None:
    (operand,) = node.operands
    nested = isinstance(operand.op, ops.Reshape)
    return build.reshape(operand.operands[0], node.type.shape) if nested else None


def merge_transposes(node: Node, build: Builder) -> Value | None:
    match node.op, node.operands[0]:
        case ops.Transpose(outer), Value(op=ops.Transpose(inner), operands=(source,)):
            return build.transpose(source, [inner[axis] for axis in outer])
    return None


def reshape_if_order_is_kept(node: Node, build: Builder) -> Value | None:
    assert isinstance(node.op, ops.Transpose)
    (operand,) = node.operands
    long_axes = [axis for axis in node.op.permutation if operand.shape[axis] != 1]
    return build.reshape(operand, node.type.shape) if long_axes == sorted(long_axes) else None


def merge_reversals(node: Node, build: Builder) -> Value | None:
    assert isinstance(node.op, ops.Reverse)
    (source,), axes = node.operands, set(node.op.axes)
    if isinstance(source.op, ops.Reverse):
        axes ^= set(source.op.axes)
        (source,) = source.operands
    elif any(source.shape[axis] > 1 for axis in axes):
        return None
    long_axes = sorted(axis for axis in axes if source.shape[axis] > 1)
    return build.apply(ops.Reverse(long_axes), source) if long_axes else source


def _slice_by_count(
    build: Builder, source: Value, start: list[int], strides: list[int], counts: tuple[int, ...]
) -> Value | None:
    if 0 in counts:
        return None
    # An unused stride is dropped, since a product of such can outgrow 64 bits.
    strides = [stride if count > 1 else 1 for stride, count in zip(strides, counts)]
    limit = [low + (count - 1) * stride + 1 for low, count, stride in zip(start, counts, strides)]
    return build.slice(source, start, limit, strides)


def merge_slices(node: Node, build: Builder) -> Value | None:
    match node.op, node.operands[0]:
        case ops.Slice() as outer, Value(op=ops.Slice() as inner, operands=(source,)):
            start = [a + b * step for a, b, step in zip(inner.start, outer.start, inner.strides)]
            strides = [a * b for a, b in zip(inner.strides, outer.strides)]
            return _slice_by_count(build, source, start, strides, node.type.shape)
    return None


def slice_one_piece(node: Node, build: Builder) -> Value | None:
    """A slice that lies within one operand of a concatenation is a slice of that operand."""
    match node.op, node.operands[0]:
        case ops.Slice() as op, Value(op=ops.Concatenate(axis), operands=pieces):
            start, shape = list(op.start), node.type.shape
            reach = (shape[axis] - 1) * op.strides[axis]
            for piece in pieces[:_MAX_SEARCHED_PIECES]:
                # Chasing a slice down a long chain of concatenations would be quadratic too.
                nested = isinstance(piece.op, ops.Concatenate)
                if 0 <= start[axis] < piece.shape[axis] - reach and not nested:
                    return _slice_by_count(build, piece, start, list(op.strides), shape)
                start[axis] -= piece.shape[axis]
    return None


def drop_empty_pieces(node: Node, build: Builder) -> Value | None:
    assert isinstance(node.op, ops.Concatenate)
    pieces = [piece for piece in node.operands if piece.type.size]
    fewer = len(pieces) == 1 or 0 < len(pieces) < len(node.operands)
    return build.concatenate(pieces, node.op.axis) if fewer else None


def slice_if_nothing_is_added(node: Node, build: Builder) -> Value | None:
    assert isinstance(node.op, ops.Pad)
    op, (operand, fill) = node.op, node.operands
    if not operand.type.size:
        return build.broadcast_to(fill, node.type.shape)
    if max(op.low + op.high + op.interior, default=0) > 0:
        return None
    start = [-low for low in op.low]
    return _slice_by_count(build, operand, start, [1] * len(start), node.type.shape)


def merge_pads(node: Node, build: Builder) -> Value | None:
    """What the inner pad cut off must not come back, and the outer must not spread its fill."""
    match node.op, node.operands:
        case ops.Pad() as outer, (Value(op=ops.Pad() as inner, operands=(source, first)), fill):
            same_fill = fill is first or (isinstance(fill.op, ops.Constant) and fill.op == first.op)
            crops = min(inner.low + inner.high, default=0) < 0
            if same_fill and not crops and not any(outer.interior):
                low, high = map(add, inner.low, outer.low), map(add, inner.high, outer.high)
                return build.pad(source, fill, low, high, inner.interior)
    return None


def slice_at_known_start(node: Node, build: Builder) -> Value | None:
    operand, *starts = node.operands
    start = []
    for index, extent, size in zip(starts, operand.shape, node.type.shape):
        if (known := 0 if size == extent else number_of(index)) is None:
            return None
        start.append(min(max(known, 0), extent - size))
    return _slice_by_count(build, operand, start, [1] * len(start), node.type.shape)


def resolve_whole_or_empty_update(node: Node, build: Builder) -> Value | None:
    operand, update = node.operands[:2]
    if update.type == operand.type:
        return update
    return None if update.type.size else operand


RULES: RuleTable = {
    ops.Reshape: (drop_whole_selection, merge_reshapes),
    ops.Transpose: (merge_transposes, reshape_if_order_is_kept),
    ops.Reverse: (merge_reversals,),
    ops.Slice: (drop_whole_selection, merge_slices, slice_one_piece),
    ops.Concatenate: (drop_empty_pieces,),
    ops.Pad: (slice_if_nothing_is_added, merge_pads),
    ops.DynamicSlice: (drop_whole_selection, slice_at_known_start),
    ops.DynamicUpdateSlice: (resolve_whole_or_empty_update,),
}
