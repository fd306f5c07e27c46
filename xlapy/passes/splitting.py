"""Cuts a long sum with few results in two, so that a wide machine has enough to do at once."""

from __future__ import annotations

import math

from xlapy.ir import Builder, Function, Node, Value, ops
from xlapy.ir.algebra import identity, sums_narrow_floats, total_type
from xlapy.ir.ops.reduction import COMMUTATIVE
from xlapy.passes.packing import known_array
from xlapy.passes.rewrite import rewrite

#: A piece shorter than this does not repay the second kernel.
_MIN_PIECE = 128
#: Along memory a whole block of threads shares each result, so a piece must be this much longer.
_ROW_SHARERS = 64
#: Below this many rows or columns a product runs as a reduction, not in tiles.
_MIN_TILE = 8
#: How many pieces would do, across memory and along it.
_Wanted = tuple[int, int]


def split_reductions(
    function: Function,
    results: int,
    *,
    column_results: int | None = None,
    packed: bool = False,
    min_elements: int = 0,
) -> Function:
    """Give reductions and thin products about `results` partial results, then fold those.

    `column_results` is the number for one that runs across memory, if that differs. One that reads
    fewer than `min_elements` stays whole. If constants are to be `packed`, so do their products.
    """
    kinds = (ops.Reduce, ops.DotGeneral)
    # Regions and operands may be rebuilt, so the stages of a split are told by op and types.
    stages: set[tuple[object, ...]] = set()

    def split(node: Node, build: Builder) -> Value | None:
        if not isinstance(node.op, kinds) or not node.type.size:
            return None
        if max(operand.type.size for operand in node.operands) < min_elements:
            return None
        if (node.op, *node.operand_types) in stages:
            return None
        wanted = (column_results or results) // node.type.size, results // node.type.size
        if isinstance(node.op, ops.Reduce):
            total = _split_reduce(node.op, node, wanted, build)
        else:
            assert isinstance(node.op, ops.DotGeneral)
            if packed and known_array(node.operands[1]) is not None:
                return None
            total = _split_dot(node.op, node, wanted, build)
        stages.update((new.op, *new.operand_types) for new in build.nodes)
        return total

    return rewrite(function, [split])


def _piece_count(length: int, wanted: _Wanted, along_memory: bool) -> int | None:
    """Prefers a count that divides the length, which needs no padding."""
    most = min(wanted[along_memory], length // _MIN_PIECE) // (_ROW_SHARERS if along_memory else 1)
    if most < 4:
        return None
    return next((count for count in range(most, most // 2, -1) if length % count == 0), most)


def cut_axis(build: Builder, value: Value, axis: int, pieces: int, fill: Value) -> Value:
    """`value` with `axis` replaced by two: the piece, and the place in it."""
    shape = value.shape
    if missing := -shape[axis] % pieces:
        high = [missing * (each == axis) for each in range(len(shape))]
        value = build.pad(value, fill, [0] * len(shape), high)
    length = value.shape[axis] // pieces
    return build.reshape(value, (*shape[:axis], pieces, length, *shape[axis + 1 :]))


def _split_reduce(op: ops.Reduce, node: Node, wanted: _Wanted, build: Builder) -> Value | None:
    if not isinstance(op.combiner, COMMUTATIVE) or not op.axes:
        return None
    operand, initial = node.operands
    axes, shape = sorted(op.axes), operand.shape
    first, end = axes[0], axes[-1] + 1
    if end - first == len(axes):
        shape, axes = (*shape[:first], math.prod(shape[first:end]), *shape[end:]), [first]
    pieces = _piece_count(shape[first], wanted, along_memory=first == len(shape) - 1)
    if pieces is None:
        return None
    element, body = operand.element, op.body
    if sums_narrow_floats(body):
        wide = total_type(element)
        operand, initial = build.convert(operand, wide), build.convert(initial, wide)
        combiner = op.combiner
        body = Builder.trace([initial.type] * 2, lambda b, *pair: b.apply(combiner, *pair))
    neutral = build.constant(identity(op.combiner, operand.element))
    cut = cut_axis(build, build.reshape(operand, shape), first, pieces, neutral)
    partials = build.apply(ops.Reduce([axis + 1 for axis in axes], body), cut, neutral)
    return build.convert(build.apply(ops.Reduce([first], body), partials, initial), element)


def _split_dot(op: ops.DotGeneral, node: Node, wanted: _Wanted, build: Builder) -> Value | None:
    if len(op.lhs_contracting) != 1 or op.lhs_batch or len(node.elements) > 1:
        return None
    axes = (op.lhs_contracting[0], op.rhs_contracting[0])
    small, large = sorted(zip(node.operands, axes), key=lambda pair: pair[0].type.size)
    length = small[0].shape[small[1]]
    if small[0].type.size >= _MIN_TILE * length:
        return None
    pieces = _piece_count(length, wanted, along_memory=large[1] == large[0].type.rank - 1)
    if pieces is None:
        return None
    zero = build.constant(0, op.element)
    factors = [
        cut_axis(build, value, axis, pieces, zero) for value, axis in zip(node.operands, axes)
    ]
    wide = total_type(op.element)
    by_piece = ops.DotGeneral([axes[0]], [axes[1]], [axes[0] + 1], [axes[1] + 1], wide)
    return build.convert(build.reduce_sum(build.apply(by_piece, *factors), 0), op.element)
