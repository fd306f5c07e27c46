"""Attention as a kernel of its own: what it reads at each place, for a schedule that knows it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from xlapy.ir import F32, Node, Value, ops
from xlapy.ir.ops.attention import MAX_POSITION
from xlapy.ir.types import HALF_FLOATS
from xlapy.kernels.elemental import Elements, Position, apply, converted, literal, new_axes, zero
from xlapy.kernels.index import Axis, Index, flatten
from xlapy.kernels.kernel import Expr, Kernel, Lookup, Provided, Write

#: A task keeps a few rows of this depth in its cache.
_MAX_DEPTH = 1024


@frozen(eq=False, kw_only=True)
class AttentionKernel(Kernel):
    """Its write stores `result`, which the schedule provides. Every float in it is f32.

    The operands are any expressions, so a transposed, sliced or paged one needs no copy.
    """

    op: ops.Attention
    batch: Axis
    key_head: Axis
    #: The query heads that share a key head.
    group: Axis
    queries: Axis
    keys: Axis
    depth: Axis
    width: Axis

    query: Expr
    key: Expr
    value: Expr
    #: 1 where the mask holds, and 0 elsewhere.
    mask: Expr | None
    bias: Expr | None
    result: Expr
    #: How many keys there are to see, and the position of the first query.
    length: Index
    offset: Index


def has_attention_kernel(node: Node) -> bool:
    if not isinstance(node.op, ops.Attention) or node.type.element not in HALF_FLOATS | {F32}:
        return False
    is_empty = not all(operand.type.size for operand in node.operands)
    is_deep = max(node.operands[0].shape[3], node.type.shape[3]) > _MAX_DEPTH
    is_long = max(node.op.key_count(*[x.type for x in node.operands]), node.type.shape[2]) >> 28
    return not (is_empty or is_deep or is_long)


def describe_attention(
    root: Node, axes: Sequence[Axis], elements: Elements, output: int
) -> AttentionKernel:
    """`axes` are the result's. Those of the batch and the queries may have lengths."""
    op, (batch, heads, queries, _) = root.op, axes
    assert isinstance(op, ops.Attention)
    given = op.named(root.operands)
    page_count, key_heads, page_size, width_size = given["value"].shape
    key_count = op.key_count(*[operand.type for operand in root.operands])
    key_head, group, keys, depth, width = new_axes(
        (key_heads, heads.extent // key_heads, key_count, given["key"].shape[3], width_size)
    )

    def read(value: Value, *at: Index) -> Expr:
        place = (Index.of(0) if size == 1 else index for index, size in zip(at, value.shape))
        return elements.at(value, Position(tuple(place), value.shape))

    def per_batch(name: str, low: int, high: int, default: int) -> Index:
        if name not in given:
            return Index.of(default)
        return Lookup(read(given[name], batch.index), low, high).index

    row = (batch.index, key_head.index * group.extent + group.index, queries.index)
    entry = (batch.index, key_head.index, keys.index)
    if pages := given.get("pages"):
        page = Lookup(read(pages, batch.index, keys.index // page_size), 0, page_count - 1)
        entry = (page.index, key_head.index, keys.index % page_size)
    mask, bias = (
        read(given[name], *row, keys.index) if name in given else None for name in ("mask", "bias")
    )
    result, element = Provided(F32, (width,)), root.type.element
    place = flatten((*row, width.index), root.type.shape)
    return AttentionKernel(
        tuple(axis for axis in (batch, key_head, group, queries, width) if axis.extent > 1),
        (Write(element, output, place, converted(result, element)),),
        op=op,
        batch=batch,
        key_head=key_head,
        group=group,
        queries=queries,
        keys=keys,
        depth=depth,
        width=width,
        query=converted(read(given["query"], *row, depth.index), F32),
        key=converted(read(given["key"], *entry, depth.index), F32),
        value=converted(read(given["value"], *entry, width.index), F32),
        mask=mask and apply(ops.Select(), mask, literal(np.ones((), np.float32)), zero(F32)),
        bias=bias and converted(bias, F32),
        result=result,
        length=per_batch("lengths", 0, key_count, key_count),
        offset=per_batch("offsets", -MAX_POSITION, MAX_POSITION, 0) + op.offset,
    )
