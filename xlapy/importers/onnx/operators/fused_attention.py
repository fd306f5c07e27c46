"""ONNX Runtime's own attention operators and rotary embedding, in its domain com.microsoft.

Inside, queries, keys and values are `[batch, heads, sequence, depth]`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from xlapy.errors import UnsupportedError
from xlapy.importers.onnx.operators.fused import biased, refuse, scaled_integer_matmul
from xlapy.importers.onnx.operators.products import gemm
from xlapy.importers.onnx.operators.registry import Context, operator
from xlapy.importers.onnx.operators.transformer import split_heads
from xlapy.importers.tracing.indexing import check_range
from xlapy.importers.tracing.tensor import Tensor, concatenate, read_sizes, require, stack, where
from xlapy.ir import F32, I32, ops
from xlapy.ir.ops.attention import MAX_POSITION
from xlapy.ir.sizes import is_open, is_same, minimum

#: What is added to the score of a masked key, unless `mask_filter_value` says otherwise.
_MASK_FILTER = -10000.0
#: The inputs of `GroupQueryAttention` that are not supported.
_OTHER_INPUTS = "head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"
#: Its attributes that are not supported, where a value other than 0 switches them off.
_SWITCHED_OFF = ("smooth_softmax", -1), ("k_quant_type", "NONE"), ("v_quant_type", "NONE")


def _by_head(x: Tensor, heads: int) -> Tensor:
    require(x.rank == 3, f"a query, key or value must have 3 axes, not {x.rank}")
    return split_heads(x, heads).transpose(0, 2, 1, 3)


def _cut(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    """Along the last axis."""
    fits = min(widths) > 0 and sum(widths) == x.shape[-1]
    require(fits, f"{x.shape[-1]} features do not make parts of {list(widths)}")
    return [x.slice(-1, sum(widths[:at]), sum(widths[: at + 1])) for at in range(len(widths))]


def _steps(x: Tensor, count: int) -> Tensor:
    return x.wrap(x.build.iota((count,), I32))


def _attend(op: ops.Attention, query: Tensor, **operands: Tensor | None) -> Tensor:
    """The result is `[batch, queries, heads * width]`. A scale of 0 stands for the usual one."""
    op = evolve(op, scale=op.scale or 1 / math.sqrt(query.shape[3] or 1))
    given = {name: each.value for name, each in operands.items() if each is not None}
    y = query.wrap(op.on(query.build, query=query.value, **given))
    return y.transpose(0, 2, 1, 3).flatten(2)


def _seen_keys(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Booleans of 4 axes, from ones and zeros or from the ends and then the starts of each row."""
    if mask.rank == 1 and (mask.size == batch or mask.size == 2 * batch):
        places, limits = _steps(mask, keys), mask.to(I32).reshape((mask.size, 1, 1, 1))
        is_seen = places < limits.slice(0, 0, batch)
        if mask.size == batch:
            return is_seen
        return is_seen & (places >= limits.slice(0, batch, 2 * batch))
    if mask.rank not in (2, 3):
        raise UnsupportedError(f"a mask of shape {list(mask.shape)} is not supported")
    return (mask > 0).unsqueeze(1) if mask.rank == 3 else (mask > 0).unsqueeze(1).unsqueeze(1)


def _masked_attention(
    factors: Sequence[Tensor],
    held: int,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float,
    unidirectional: int,
    mask_filter_value: float,
) -> Tensor:
    """The keys and values begin with `held` from the past. A mask only lowers scores."""
    query, key, value = factors
    require(bias is None or bias.rank == 4, "attention_bias must have 4 axes")
    if mask is not None:
        is_seen = _seen_keys(mask, query.shape[0], key.shape[2])
        penalty = where(is_seen, 0, mask.like(mask_filter_value, F32))
        bias = penalty if bias is None else penalty + bias.to(F32)
    is_causal = bool(unidirectional) and key.shape[2] == held + query.shape[2]
    # A lone query sees every key, however many of them are new.
    if unidirectional and not is_causal and query.shape[2] > 1:
        raise UnsupportedError("unidirectional = 1 needs as many new keys as queries")
    op = ops.Attention(scale, causal=is_causal, offset=held if is_causal else 0)
    return _attend(op, query, key=key, value=value, bias=bias)


def _self_attention(
    parts: Sequence[Tensor],
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    node: Context,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER,
    **others: Any,
) -> tuple[Tensor, ...]:
    """The past and the present hold the keys and then the values along a first axis."""
    refuse(**others)
    query, key, value = (_by_head(each, num_heads) for each in parts)
    present, held = [], 0
    if past is not None:
        require(past.rank == 5, "the past must have 5 axes")
        present, held = [concatenate([past, stack([key, value], 0)], 3)], past.shape[3]
        key, value = present[0].at(0, 0), present[0].at(0, 1)
    elif node.wants(1):
        present = [stack([key, value], 0)]
    y = _masked_attention(
        (query, key, value),
        held,
        mask,
        bias,
        scale=scale,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
    )
    return y, *present


@operator("com.microsoft.Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    node: Context,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    refuse(past_sequence_length=past_sequence_length, rotary_embedding_dim=rotary_embedding_dim)
    projected = gemm(x, weights, bias, alpha=1.0, beta=1.0, transA=0, transB=0)
    parts = _cut(projected, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    return _self_attention(parts, mask, past, attention_bias, node, **attributes)


@operator("com.microsoft.QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    node: Context,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    projected = scaled_integer_matmul(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    parts = _cut(projected, [projected.shape[-1] // 3] * 3)
    return _self_attention(parts, mask, past, None, node, **attributes)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER,
    node: Context,
) -> tuple[Tensor, ...]:
    """A key and a value of 4 axes are by head already, and have had their bias."""
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if node.wants(3):
        raise UnsupportedError("the output qk is not supported")
    require((past_key is None) == (past_value is None), "it needs both past inputs, or neither")
    if key is None:
        query, key, value = _unpacked(query, 3)
    elif value is None:
        key, value = _unpacked(key, 2)
    factors = [query, key, value]
    if bias is not None:
        width = query.shape[-1]
        biases = _cut(bias, (width, width, bias.size - 2 * width))
        factors = [
            x if x.rank == 4 else biased(x, b).to(x.element) for x, b in zip(factors, biases)
        ]
    query = _by_head(factors[0], num_heads)
    key, value = (x if x.rank == 4 else _by_head(x, num_heads) for x in factors[1:])
    held = 0
    if past_key is not None and past_value is not None:
        require(factors[1].rank == 3, "a key of 4 axes cannot go with a past")
        key, value = concatenate([past_key, key], 2), concatenate([past_value, value], 2)
        held = past_key.shape[2]
    y = _masked_attention(
        (query, key, value),
        held,
        mask,
        attention_bias,
        scale=scale,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
    )
    return y, key, value


def _unpacked(x: Tensor, count: int) -> list[Tensor]:
    fits = x.rank == 5 and x.shape[3] == count
    require(fits, f"a packed input must be [batch, sequence, heads, {count}, depth]")
    return [x.at(3, index).flatten(2) for index in range(count)]


def _positions(ids: Tensor, batch: int, count: int) -> Tensor:
    """A single id is that of the first token in every row."""
    if ids.rank <= 1 and ids.size == 1:
        return (ids.reshape(()) + _steps(ids, count).to(ids.element)).unsqueeze(0)
    require(ids.shape == (batch, count), "position_ids must be one number, or one for each token")
    return ids


def _angles(caches: Sequence[Tensor], positions: Tensor, head_axis: int) -> list[Tensor]:
    cosines, sines = caches
    fits = cosines.rank == 2 and cosines.shape == sines.shape
    require(fits, "cos_cache and sin_cache must be matrices of one shape")
    check_range(positions, "a position", 0, cosines.shape[0] - 1)
    return [each.take(0, positions).unsqueeze(head_axis) for each in caches]


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    refuse(is_packed_batching=is_packed_batching, scale=scale if scale != 1 else None)
    require(x.rank in (3, 4), "the input must have 3 or 4 axes")
    require(num_heads or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    by_head, pairs = x, cosines.shape[-1]
    if x.rank == 3:
        by_head = split_heads(x, num_heads if rotary_embedding_dim else x.shape[2] // (2 * pairs))
    turned = rotary_embedding_dim or by_head.shape[3]
    fits = pairs in (turned // 2, by_head.shape[3] // 2) and turned <= by_head.shape[3]
    require(fits, f"the caches must have {turned // 2} angles for each position")
    positions = _positions(position_ids, x.shape[0], x.shape[-2])
    tables = _angles((cosines, sines), positions, 2 if x.rank == 3 else 1)
    tables = [each.slice(3, 0, turned // 2) for each in tables]
    return by_head.op(ops.RotaryEmbedding(bool(interleaved)), *tables).reshape(x.shape)


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *others: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Row `b` has `seqlens_k[b] + 1` keys, of which the last are this call's."""
    refuse(**dict(zip(_OTHER_INPUTS, others)))
    refuse(**{name: x for name, x in attributes.items() if (name, x) not in _SWITCHED_OFF})
    require((past_key is None) == (past_value is None), "it needs both past inputs, or neither")
    require((key is None) == (value is None), "it needs both key and value, or neither")
    require(local_window_size == -1 or local_window_size > 0, "the window must be positive, or -1")
    require(causal or local_window_size == -1, "a window needs causal = 1")
    if key is None or value is None:
        depth = query.shape[-1] // (num_heads + 2 * kv_num_heads)
        query, key, value = _cut(query, [num_heads * depth, *[kv_num_heads * depth] * 2])
    query = _by_head(query, num_heads)
    key, value = _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    batch, _, count, _ = query.shape
    require(key.shape[2] == count, "there must be as many keys as queries")
    require(seqlens_k.size == batch, "seqlens_k must have one number for each row")
    require(total_sequence_length.size == 1, "total_sequence_length must be one number")
    require(attention_bias is None or attention_bias.rank == 4, "attention_bias must have 4 axes")
    total = total_sequence_length.to(I32).reshape(())
    held = 0 if past_key is None else past_key.shape[2]
    room = _present_length(total, held, count, attention_bias)

    lengths = seqlens_k.to(I32).reshape((batch,)) + 1
    # In a first prompt that is padded on the right, a row has fewer keys than there are queries.
    starts = (lengths - count).maximum(0)
    fits = (lengths > 0) & (lengths <= room) & (starts <= minimum(held, room - count))
    fits.check("seqlens_k must lie within the past and the new keys", lengths - 1)
    if do_rotary:
        require(cosines is not None and sines is not None, "do_rotary needs both caches")
        assert cosines is not None and sines is not None
        if position_ids is None:
            positions = starts.unsqueeze(1) + _steps(starts, count)
        else:
            require(position_ids.shape == (batch, count), "it needs a position for each token")
            # A first prompt counts on from its first id.
            counted = _positions(position_ids.at(0, 0).at(0, 0), batch, count)
            positions = where(total.equals(count), counted, position_ids)
        turn = ops.RotaryEmbedding(bool(rotary_interleaved))
        tables = _angles((cosines, sines), positions, 1)
        query, key = query.op(turn, *tables), key.op(turn, *tables)

    if past_key is None or past_value is None:
        key, value = (each.pad(2, 0, room - count) for each in (key, value))
    elif is_open(held) and is_same(room, held + count) and _all_hold(starts.equals(held)):
        key, value = concatenate([past_key, key], 2), concatenate([past_value, value], 2)
    else:
        key, value = (
            _written(past_key, key, starts, room),
            _written(past_value, value, starts, room),
        )
    if attention_bias is not None:
        total.equals(attention_bias.shape[3]).check("attention_bias needs a column for each key")
        attention_bias = attention_bias.pad(3, 0, room - attention_bias.shape[3])
    window = None if local_window_size < 0 else min(local_window_size - 1, MAX_POSITION)
    op = ops.Attention(scale, causal=bool(causal), left_window=window, soft_cap=max(softcap, 0))
    # A query in the padding may have no key in its window.
    op = evolve(op, zero_masked_rows=window is not None)
    limits = {"lengths": lengths, "offsets": starts if causal else None}
    return _attend(op, query, key=key, value=value, bias=attention_bias, **limits), key, value


def _present_length(total: Tensor, held: int, count: int, bias: Tensor | None) -> int:
    """The greater of `total` and the past's length. Most caches grow by `count`, or have room."""
    if bias is None and total.build.frame.folded(total.value) is None:
        if _all_hold(total.equals(held + count)):
            return held + count
        if _all_hold(total <= held):
            return held
    (size,) = read_sizes(total, are_positions=True) if bias is None else bias.shape[3:]
    return held + count if size == held + count else held if size <= held else size


def _all_hold(conditions: Tensor) -> bool:
    """Taken to be so until a call finds otherwise, which then gets a program of its own."""
    verdict = conditions.to(I32).min(range(conditions.rank), keep=False)
    return conditions.build.frame.count(verdict.minimum(1).value, 1) > 0


def _written(past: Tensor, new: Tensor, starts: Tensor, room: int) -> Tensor:
    """Row `b` of the past up to `starts[b]`, then the new entries, then zeros up to `room`."""
    _, heads, count, depth = new.shape
    require(past.rank == 4, "the past must have 4 axes")
    fits = (*past.shape[:2], past.shape[3]) == (*new.shape[:2], depth)
    require(fits, f"a past of shape {list(past.shape)} does not fit entries of {list(new.shape)}")
    places = _steps(starts, room) - starts.unsqueeze(1)
    moved = new.op(ops.Gather((1, 3), (2,), (0,), (0,), (2,), 2, (1, heads, 1, depth)), places)
    places = places.unsqueeze(1).unsqueeze(3)
    recent = where(places < count, moved, 0)
    return where(places < 0, past.pad(2, 0, room - past.shape[2]), recent)
