"""Adds up long f32 sums piece by piece, those of narrower floats among them.

Each addition rounds by an amount that grows with the total, so the error of one long chain grows
with its length. That of a tree of short chains grows only with the logarithm.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from xlapy.ir import F32, Builder, Function, Node, Value, ops
from xlapy.ir.algebra import total_type
from xlapy.ir.ops.contraction import pick
from xlapy.passes.fusion import MAX_FUSED_ROW
from xlapy.passes.lowering.arranging import merge_axes
from xlapy.passes.matching import dispatch
from xlapy.passes.packing import known_array
from xlapy.passes.rewrite import rewrite
from xlapy.passes.splitting import cut_axis

#: A chain of this many equal terms is off by about 3 parts in a million.
_PIECE = 256
#: The longest sum down columns that stays whole. A row is shared among lanes, and may be longer.
_MAX_COLUMN = 1024
#: The deepest dot that stays whole.
_MAX_DEPTH = 4096 + _PIECE
#: The same where pieces cost much: for weights, which are packed whole, and for large results.
_MAX_LAYER_DEPTH = 32768


def sum_in_pieces(function: Function, supports: Callable[[Node], bool]) -> Function:
    """A sum stays whole if the backend would decline its pieces."""
    rules = {ops.Reduce: (_reduce_in_pieces,), ops.DotGeneral: (_dot_in_pieces,)}

    def allows(node: Node) -> bool:
        return isinstance(node.op, ops.Constant) or supports(node)

    return rewrite(function, [dispatch([rules], allows)])


def _piece_count(length: int, longest: int = _PIECE) -> int:
    """Prefers pieces that divide the length, and of those the ones made of whole vectors."""
    sizes = [size for size in range(longest // 2, longest + 1) if length % size == 0]
    return -(-length // max(sizes, key=lambda size: (math.gcd(size, 32), size), default=longest))


def _add_up(build: Builder, terms: Value, axis: int) -> Value:
    zero = build.constant(-0.0, F32)
    while terms.shape[axis] > _PIECE:
        pieces = cut_axis(build, terms, axis, _piece_count(terms.shape[axis]), zero)
        terms = build.reduce(ops.Add(), pieces, -0.0, axis + 1)
    return terms


def _reduce_in_pieces(node: Node, build: Builder) -> Value | None:
    op = node.op
    assert isinstance(op, ops.Reduce)
    element = node.type.element
    if not isinstance(op.combiner, ops.Add) or total_type(element) != F32 or not node.type.size:
        return None
    (terms, init), axes = node.operands, sorted(op.axes)
    is_row = math.prod(terms.shape[max(axes, default=0) + 1 :]) == 1
    if math.prod(pick(terms.shape, op.axes)) <= (MAX_FUSED_ROW if is_row else _MAX_COLUMN):
        return None
    if element != F32:
        wide = [build.convert(each, F32) for each in node.operands]
        body = Builder.trace([wide[1].type] * 2, Builder.add)
        return build.convert(build.apply(ops.Reduce(op.axes, body), *wide), element)
    # The last axes that lie together become one. Any others are summed afterwards.
    first, end = axes[-1], axes[-1] + 1
    while first - 1 in axes:
        first -= 1
    shape = terms.shape
    terms = build.reshape(terms, (*shape[:first], math.prod(shape[first:end]), *shape[end:]))
    terms, others = _add_up(build, terms, first), [axis for axis in axes if axis < first]
    if not others:
        return build.apply(ops.Reduce([first], op.body), terms, init)
    return build.apply(
        ops.Reduce(others, op.body), build.reduce(ops.Add(), terms, -0.0, first), init
    )


def _dot_in_pieces(node: Node, build: Builder) -> Value | None:
    op, (lhs, rhs) = node.op, node.operands
    assert isinstance(op, ops.DotGeneral)
    depth = math.prod(pick(lhs.shape, op.lhs_contracting))
    if total_type(op.element) != F32 or depth <= _MAX_DEPTH or not node.type.size:
        return None
    # The partial results may take no more room than the larger factor.
    most_pieces = max(lhs.type.size, rhs.type.size) // node.type.size
    is_costly = known_array(rhs) is not None or most_pieces * _PIECE < 8 * depth
    if most_pieces < 2 or (is_costly and depth <= _MAX_LAYER_DEPTH):
        return None
    count = _piece_count(depth, max(_PIECE, -(-depth // most_pieces)))
    left = merge_axes(build, lhs, op.lhs_batch, op.lhs_free(lhs.type.rank), op.lhs_contracting)
    right = merge_axes(build, rhs, op.rhs_batch, op.rhs_contracting, op.rhs_free(rhs.type.rank))
    left, right = (
        cut_axis(build, x, axis, count, build.constant(0, x.element))
        for x, axis in ((left, 2), (right, 1))
    )
    partials = build.apply(ops.DotGeneral((0, 2), (0, 1), (3,), (2,), F32), left, right)
    total = build.reduce_sum(_add_up(build, partials, 1), 1)
    return build.convert(build.reshape(total, node.type.shape), op.element)
