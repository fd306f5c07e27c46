"""Recognises running sums, products and extrema, and prepares them to be run in order."""

from __future__ import annotations

import math

import numpy as np

from xlapy.ir import Builder, Function, Node, Value, ops
from xlapy.ir.ops.reduction import COMMUTATIVE
from xlapy.ir.ops.window import WindowAxis
from xlapy.passes.lowering.arranging import pad_axes
from xlapy.passes.rewrite import rewrite

#: A scan up to this long may fold every window afresh.
SHORT_SCAN = 8
#: So may one with no more work than this, which would not repay a lowering's further kernels.
MIN_SHARED_WORK = 1 << 16
#: A longer running sum of floats would drift, so it starts afresh after every `_PIECE` elements.
_MAX_RUN = 4096
_PIECE = 256


def scanned_axis(node: Node) -> int | None:
    """The axis of a long window that folds all up to each element, or all from it on."""
    op = node.op
    if not isinstance(op, ops.ReduceWindow) or not isinstance(op.combiner, COMMUTATIVE):
        return None
    moving = [axis for axis, window in enumerate(op.window) if window != WindowAxis(1)]
    if len(moving) != 1 or (length := node.operands[0].shape[moving[0]]) <= SHORT_SCAN:
        return None
    scans = WindowAxis(length, low=length - 1), WindowAxis(length, high=length - 1)
    is_large = node.type.size * length > MIN_SHARED_WORK
    return moving[0] if is_large and op.window[moving[0]] in scans else None


def is_recurrence(node: Node) -> bool:
    """Whether it is a scan in which each result is the one before it, joined with one element.

    The padding holds the init, so that must be a constant that may be folded in again and again.
    """
    if scanned_axis(node) is None or not isinstance(init := node.operands[1].op, ops.Constant):
        return False
    assert isinstance(node.op, ops.ReduceWindow) and node.op.combiner
    with np.errstate(all="ignore"):
        (twice,) = node.op.combiner.compute((init.value, init.value))
    return bool(twice.tobytes() == init.value.tobytes())


def scan_along(op: ops.ReduceWindow, shape: tuple[int, ...], axis: int) -> ops.ReduceWindow:
    """A scan with the body and the direction of `op`, along an axis of another shape."""
    ones, none = (1,) * len(shape), (0,) * len(shape)
    sizes = [size if each == axis else 1 for each, size in enumerate(shape)]
    reach = tuple(size - 1 for size in sizes)
    low, high = (none, reach) if any(op.padding_high) else (reach, none)
    return ops.ReduceWindow(sizes, ones, ones, ones, low, high, op.body)


def split_scans(function: Function) -> Function:
    """Cut each long running sum of floats in pieces, which start from the totals before them."""

    def split(node: Node, build: Builder) -> Value | None:
        op, axis = node.op, scanned_axis(node)
        if axis is None or not is_recurrence(node) or node.type.shape[axis] <= _MAX_RUN:
            return None
        assert isinstance(op, ops.ReduceWindow)
        if not isinstance(op.combiner, ops.Add) or not node.type.element.is_float:
            return None
        (operand, init), shape = node.operands, node.type.shape
        length, backward = shape[axis], any(op.padding_high)
        count = -(-length // _PIECE)
        padded = pad_axes(build, operand, init, {axis: (0, count * _PIECE - length)})
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        pieces = build.reshape(padded, (outer, count, _PIECE, inner))
        totals = build.apply(ops.Reduce((2,), op.body), pieces, init)
        totals = build.apply(scan_along(op, totals.shape, 1), totals, init)
        ends = {1: (-1, 1), 2: (_PIECE - 1, 0)} if backward else {1: (1, -1), 2: (0, _PIECE - 1)}
        starts = pad_axes(build, build.reshape(totals, (outer, count, 1, inner)), init, ends)
        running = build.apply(scan_along(op, pieces.shape, 2), build.add(pieces, starts), init)
        return build.slice_axis(build.reshape(running, padded.shape), axis, 0, length)

    return rewrite(function, [split])
