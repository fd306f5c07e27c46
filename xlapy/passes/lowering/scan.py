"""Lowers a running sum, product or extremum to work that is linear in its length."""

from __future__ import annotations

import math
from typing import cast

from xlapy.ir import I32, Builder, Node, Op, Value, ops
from xlapy.ir.algebra import identity
from xlapy.passes.lowering.arranging import is_too_large_to_index, pad_axes
from xlapy.passes.rewrite import Replacement, Rule
from xlapy.passes.scans import SHORT_SCAN, scan_along, scanned_axis

_IDEMPOTENT = (ops.Maximum, ops.Minimum, ops.And, ops.Or)


def scan_in_blocks(node: Node, build: Builder) -> Replacement:
    op, axis = cast(ops.ReduceWindow, node.op), scanned_axis(node)
    if axis is None or is_too_large_to_index(node):
        return None
    (operand, init), shape, combiner = node.operands, node.type.shape, cast(Op, op.combiner)
    if operand.element.is_float and operand.element.bits < 32:
        return None
    length, backward = shape[axis], op.padding_high[axis] > 0
    lines = build.reshape(operand, (math.prod(shape[:axis]), length, math.prod(shape[axis + 1 :])))
    totals = _scan(build, op, lines)
    # The init counts once, and once more for each place of padding in the window.
    inits = build.broadcast_to(init, (1, length, 1))
    if isinstance(combiner, ops.Add) and not init.element.is_complex:
        place = build.iota(inits.shape, I32, 1)
        repeats = build.add(place, 1) if backward else build.subtract(length, place)
        inits = build.multiply(inits, build.convert(repeats, init.element))
    elif not isinstance(combiner, _IDEMPOTENT):
        inits = build.apply(ops.Reverse((1,)), _scan(build, op, inits))
    return build.reshape(
        build.apply(combiner, build.broadcast_to(inits, lines.shape), totals), shape
    )


def _scan(build: Builder, op: ops.ReduceWindow, lines: Value) -> Value:
    """Along the middle one of three axes: within each block, plus a scan of the blocks' totals."""
    outer, length, inner = lines.shape
    combiner, size = cast(Op, op.combiner), min(length, SHORT_SCAN)
    neutral, count = build.constant(identity(combiner, lines.element)), -(-length // size)
    padded = pad_axes(build, lines, neutral, {1: (0, count * size - length)})
    blocks = build.reshape(padded, (outer, count, size, inner))
    running = build.apply(scan_along(op, blocks.shape, 2), blocks, neutral)
    if count > 1:
        totals = _scan(build, op, build.apply(ops.Reduce((2,), op.body), blocks, neutral))
        carried = pad_axes(
            build, totals, neutral, {1: (-1, 1) if any(op.padding_high) else (1, -1)}
        )
        running = build.apply(
            combiner, build.broadcast_in_dim(carried, blocks.shape, (0, 1, 3)), running
        )
    return build.slice_axis(build.reshape(running, padded.shape), 1, 0, length)


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {
    ops.ReduceWindow: (scan_in_blocks,),
}
