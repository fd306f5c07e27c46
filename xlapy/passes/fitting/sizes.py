"""Splits an op along an axis that is too long for the device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from attrs import evolve

from xlapy.ir import I32, Builder, Node, Value, ops
from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.passes.fitting.host_ops import is_pointwise, viewed
from xlapy.passes.rewrite import Replacement

#: An op that would need more pieces than this along one axis is left whole.
MAX_PIECES = 256
#: With the pointwise ops, those that `_piece` can make a part of.
_SPLITTABLE = (
    ops.BroadcastInDim,
    ops.Concatenate,
    ops.Convolution,
    ops.DotGeneral,
    ops.Iota,
    ops.LayerNorm,
    ops.Reduce,
    ops.Rescale,
    ops.RmsNorm,
    ops.Softmax,
    ops.Take,
    ops.Transpose,
)


def split_long_axis(node: Node, build: Builder, limit: int) -> Replacement:
    op = node.op
    if op.takes_any_type or isinstance(op, ops.HostOp) or len(node.results) != 1:
        return None
    if all(size <= limit for each in (*node.operands, node.result) for size in each.shape):
        return None
    if isinstance(op, ops.Reshape):
        return viewed(build, node.operands[0], op.shape)
    if isinstance(op, ops.Concatenate) and node.type.shape[op.axis] > limit:
        return joined(build, node.operands, op.axis)
    if isinstance(op, ops.Take) and limit < node.operands[0].shape[0] <= limit * MAX_PIECES:
        return _take_from_pieces(build, node.operands[0], node.operands[1], limit)
    for loop in _loops(node):
        sizes = [node.operands[at].shape[axis] for at, axis in loop.operands.items()]
        size = sizes[0] if loop.result is None else node.type.shape[loop.result]
        if limit < size <= limit * MAX_PIECES:
            spans = ((start, min(start + limit, size)) for start in range(0, size, limit))
            pieces = [_piece(node, build, loop, *span) for span in spans]
            if loop.result is not None:
                return joined(build, pieces, loop.result)
            assert loop.combine is not None
            return reduce(partial(build.apply, loop.combine), pieces)
    return None


def joined(build: Builder, pieces: Sequence[Value], axis: int) -> Value:
    return build.apply(ops.HostJoin(axis), *pieces) if len(pieces) > 1 else pieces[0]


def _take_from_pieces(build: Builder, table: Value, indices: Value, limit: int) -> Value:
    """Each piece answers every index, and the last that starts at or before it is right."""
    rows = None
    for start in range(0, table.shape[0], limit):
        piece = build.apply(ops.HostSlice(0, start, min(start + limit, table.shape[0])), table)
        own = build.apply(ops.Take(), piece, build.subtract(indices, start) if start else indices)
        if rows is not None:
            is_here = build.broadcast_in_dim(build.compare("GE", indices, start), own.shape, [0])
            own = build.select(is_here, own, rows)
        rows = own
    assert rows is not None
    return rows


def _piece(node: Node, build: Builder, loop: AxisLoop, start: int, limit: int) -> Value:
    op, operands = node.op, list(node.operands)
    for at, axis in loop.operands.items():
        operands[at] = build.apply(ops.HostSlice(axis, start, limit), operands[at])
    shape = [limit - start if at == loop.result else x for at, x in enumerate(node.type.shape)]
    if isinstance(op, ops.Iota):
        counts = build.iota(shape, I32, op.axis)
        counts = build.add(counts, start) if start and op.axis == loop.result else counts
        return build.convert(counts, op.type.element)
    if isinstance(op, ops.BroadcastInDim):
        op = evolve(op, shape=shape)
    elif isinstance(op, ops.Rescale) and len(op.shifts) > 1 and loop.result == op.axis:
        op = evolve(op, multipliers=op.multipliers[start:limit], shifts=op.shifts[start:limit])
    elif isinstance(op, ops.Reduce) and isinstance(loop.combine, ops.Add) and start:
        operands[1] = build.constant(-0.0, operands[1].element)  # The first piece has the init.
    return build.apply(op, *operands)


def _loops(node: Node) -> Sequence[AxisLoop]:
    if is_pointwise(node):
        return shared_loops(range(node.type.rank), len(node.operands))
    if not isinstance(node.op, _SPLITTABLE):
        return ()
    loops = node.op.axis_loops(*[operand.type for operand in node.operands])
    joins = ops.Add | ops.Maximum | ops.Minimum
    return [x for x in loops if x.result is not None or isinstance(x.combine, joins)]
