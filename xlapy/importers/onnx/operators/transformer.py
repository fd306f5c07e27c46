"""The standard's operators for transformers, as composites that a backend can take whole."""

from __future__ import annotations

import math

from attrs import evolve

from xlapy.importers.onnx.operators.registry import Context, operator
from xlapy.importers.onnx.weights import element_of
from xlapy.importers.tracing.indexing import check_range
from xlapy.importers.tracing.tensor import Tensor, concatenate, require
from xlapy.ir import F64, I32, ops
from xlapy.ir.ops.attention import MAX_POSITION


@operator("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    wide = x.to(F64) if element_of(stash_type) == F64 else x
    rows = wide if wide.element == scale.element else wide.widened()
    normal = rows.flatten(x.axis(axis)).op(ops.RmsNorm(epsilon)).reshape(x.shape)
    return normal.to(scale.element) * scale.broadcast_to(x.shape)


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """From `[batch, sequence, heads * depth]` to `[batch, sequence, heads, depth]`."""
    require(heads and heads > 0, "an input of 3 axes needs a positive number of heads")
    assert heads
    require(x.shape[2] % heads == 0, f"{x.shape[2]} features do not make {heads} heads")
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads))


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    require(x.rank in (3, 4), "the input must have 3 or 4 axes")
    by_head = split_heads(x, num_heads) if x.rank == 3 else x
    pairs = (rotary_embedding_dim or by_head.shape[3]) // 2
    tables = [cosines, sines]
    if positions is not None:
        check_range(positions, "a position", 0, cosines.shape[0] - 1)
        tables = [each.take(0, positions) for each in tables]
    fits = all(each.rank == 3 and each.shape[2] == pairs for each in tables)
    require(fits, f"the caches must have {pairs} angles for each position")
    tables = [each.unsqueeze(2 if x.rank == 3 else 1) for each in tables]
    return by_head.op(ops.RotaryEmbedding(interleaved), *tables).reshape(x.shape)


@operator("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    node: Context,
) -> tuple[Tensor, ...]:
    is_packed, element = query.rank == 3, query.element
    require(query.rank == key.rank == value.rank in (3, 4), "Q, K and V must all have 3 axes, or 4")
    require((past_key is None) == (past_value is None), "it needs both past inputs, or neither")
    require(past_key is None or lengths is None, "nonpad_kv_seqlen cannot go with a past")
    require(min(left_window_size, right_window_size) >= -1, "a window must be -1 or more")
    if is_packed:
        query, key, value = (
            split_heads(x, heads).transpose(0, 2, 1, 3)
            for x, heads in ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
        )
    batch, _, queries, depth = query.shape
    left, right = (
        None if size < 0 else min(size, MAX_POSITION)
        for size in (left_window_size, right_window_size)
    )
    op = ops.Attention(
        1 / math.sqrt(depth or 1) if scale is None else scale,
        causal=is_causal,
        left_window=left,
        right_window=right,
        soft_cap=max(softcap, 0),
        zero_masked_rows=True,
    )
    extras: dict[str, Tensor] = {}
    if past_key is not None and past_value is not None:
        key, value = concatenate([past_key, key], 2), concatenate([past_value, value], 2)
        op = evolve(op, offset=past_key.shape[2] if op.uses_positions else 0)
    if lengths is not None:
        check_range(lengths, "a length", 0, key.shape[2])
        extras["lengths"] = lengths.to(I32).broadcast_to((batch,))
        if op.uses_positions:
            extras["offsets"] = extras["lengths"] - node.constant(queries, I32)
    if mask is not None:
        require(1 <= mask.rank <= 4, "the mask must have from 1 to 4 axes")
        name, hidden = ("mask", False) if mask.element.is_bool else ("bias", -math.inf)
        mask = mask if mask.element.is_bool or mask.element.is_float else mask.to(element)
        if mask.shape[-1] != key.shape[2]:
            require(mask.shape[-1] < key.shape[2], "the mask is longer than the keys")
            mask = mask.pad(-1, 0, key.shape[2] - mask.shape[-1], hidden)
        extras[name] = mask.reshape((*[1] * (4 - mask.rank), *mask.shape))

    is_double = softmax_precision and element_of(softmax_precision) == F64
    wide = F64 if is_double or value.element == F64 else element
    if value.element != element:
        wide = max(wide, query.widened().element, key=lambda each: each.bits)
    factors = {"query": query.to(wide), "key": key.to(wide), "value": value.to(wide)}
    operands = {name: each.value for name, each in (factors | extras).items()}
    y = query.wrap(op.on(node.build, **operands)).to(element)
    results = (y.transpose(0, 2, 1, 3).flatten(2) if is_packed else y, key, value)
    if not node.wants(3):
        return results
    return *results, _scores(op, factors | extras, qk_matmul_output_mode).to(element)


def _scores(op: ops.Attention, given: dict[str, Tensor], mode: int) -> Tensor:
    """As far as the product (0), the cap (1), the masks (2) or the softmax (3)."""
    require(0 <= mode <= 3, "qk_matmul_output_mode must be from 0 to 3")
    query = given["query"]
    if mode < 2:
        op = ops.Attention(op.scale, soft_cap=op.soft_cap * mode)
        given = {name: given[name] for name in ("query", "key")}
    operands = {name: each.value for name, each in given.items()}
    scores = op.scores(query.build, operands, query.widened().element)
    return query.wrap(op.weights(query.build, scores) if mode == 3 else scores)
