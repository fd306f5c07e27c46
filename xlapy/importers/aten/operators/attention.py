"""Attention and its gradient, and the fused layers of `torch.nn`'s transformers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xlapy.errors import UnsupportedError
from xlapy.importers.aten.operators.normalization import normalize_rows
from xlapy.importers.aten.operators.products import linear
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.tensor import Tensor, where, widened
from xlapy.ir import Value, ops
from xlapy.ir.sizes import is_same

#: What `mask_type` says of a mask that has two axes: they are the batch and the keys.
_KEY_PADDING = 1


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[ops.Attention, dict[str, Value]]:
    """The op, and its operands by name."""
    if dropout:
        raise UnsupportedError("fused attention takes no dropout")
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
    given = {"query": query, "key": key, "value": value}
    if mask is not None:
        mask = _as_booleans(mask.reshape((*[1] * (4 - mask.rank), *mask.shape)))
        given["mask" if mask.element.is_bool else "bias"] = mask
    op = ops.Attention(scale, causal=is_causal, zero_masked_rows=True)
    return op, {name: each.value for name, each in given.items()}


def _as_booleans(mask: Tensor) -> Tensor:
    """PyTorch turns a mask into a bias of 0 and minus infinity. A kernel can skip a mask's keys."""
    bias = mask.value
    while isinstance(bias.op, ops.Reshape):
        bias = bias.operands[0]
    if not isinstance(bias.op, ops.Select) or bias.operands[0].shape != bias.shape:
        return mask
    for choice, number in zip(bias.operands[1:], (0, -math.inf)):
        while isinstance(choice.op, ops.BroadcastInDim):
            choice = choice.operands[0]
        if not mask.wrap(choice).is_constant(number):
            return mask
    return mask.wrap(bias.operands[0]).reshape(mask.shape)


def _attend(op: ops.Attention, given: dict[str, Value], node: Call) -> list[Any]:
    """The result, and the logarithm of each row's sum."""
    result = Tensor(node.build, op.on(node.build, **given))
    if not node.wants(1):
        return [result, None]
    scores = result.wrap(op.scores(node.build, given, widened(result.element)))
    peak = scores.max([3])
    total = peak + (scores - peak).exp().sum([3]).log()
    return [result, where(peak.equals(-math.inf), 0, total).squeeze(3)]


@aten("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
    node: Call,
) -> list[Tensor]:
    return _attend(*_attention(query, key, value, attn_mask, dropout, is_causal, scale), node)


@aten("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor | None,
    logsumexp: Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
) -> list[Tensor]:
    op, given = _attention(query, key, value, attn_mask, dropout, is_causal, scale)
    return list(map(query.wrap, ops.AttentionGrad(op).on(query.build, gradient.value, **given)))


@aten("_scaled_dot_product_fused_attention_overrideable")
def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None,
    node: Call,
) -> list[Any]:
    results = _attend(*_attention(query, key, value, bias, dropout, is_causal, scale), node)
    # The random state, which nothing reads with no dropout.
    state = [query.like(0).broadcast_to(each.shape) for each in node.results[6:8]]
    return [*results, None, None, query.shape[2], key.shape[2], *state, None]


@aten("_scaled_dot_product_fused_attention_overrideable_backward")
def fused_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    wanted: Sequence[bool],
    *saved: Any,
    scale: float | None,
) -> list[Tensor | None]:
    dropout, is_causal = saved[6:8]
    forward, given = _attention(query, key, value, bias, dropout, is_causal, scale)
    op, build = ops.AttentionGrad(forward.taking(given)[0]), query.build
    results = list(map(query.wrap, op.on(build, gradient.value, **given)))
    if bias is None or not wanted[3]:
        return [*results, None]
    _, slopes = op.of_scores(build, given | {"gradient": gradient.value}, widened(query.element))
    sizes = (*[1] * (4 - bias.rank), *bias.shape)
    repeated = [axis for axis, size in enumerate(sizes) if is_same(size, 1)]
    return [*results, query.wrap(slopes).sum(repeated).reshape(bias.shape)]


@aten("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weights: Tensor,
    biases: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    hidden: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    given = {}
    for at, (name, x) in enumerate({"query": query, "key": key, "value": value}.items()):
        own = [each.slice(0, at * width, (at + 1) * width) for each in (weights, biases)]
        by_head = linear(x, *own).reshape((*x.shape[:2], heads, width // heads))
        given[name] = by_head.transpose(0, 2, 1, 3).value
    if hidden is not None:
        is_padding = hidden.rank == 2 and mask_type == _KEY_PADDING
        seen = hidden.equals(0)
        seen = seen.unsqueeze(1).unsqueeze(1) if is_padding else seen
        given["mask"] = seen.reshape((*[1] * (4 - seen.rank), *seen.shape)).value
    op, build = ops.Attention(1 / math.sqrt(width // heads)), query.build
    mixed = query.wrap(op.on(build, **given)).transpose(0, 2, 1, 3).flatten(2)
    result = linear(mixed, out_weight, out_bias)
    if not need_weights:
        return result, None
    shares = query.wrap(op.weights(build, op.scores(build, given, widened(query.element))))
    return result, shares.mean([1], keep=False) if average_weights else shares


@aten("_transformer_encoder_layer_fwd")
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    weights: Tensor,
    biases: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    *rest: Any,
) -> Tensor:
    first_norm, second_norm, widening, narrowing = (rest[at : at + 2] for at in range(0, 8, 2))
    hidden, mask_type = rest[8:]

    def attend(y: Tensor) -> Tensor:
        layer = width, heads, weights, biases, out_weight, out_bias
        return multi_head_attention(y, y, y, *layer, hidden, False, False, mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        y = linear(y, *widening)
        return linear(y.op(ops.Gelu(False)) if use_gelu else y.maximum(0), *narrowing)

    for layer, (gain, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x += layer(normalize_rows(x, gain, shift, epsilon))
        else:
            x = normalize_rows(x + layer(x), gain, shift, epsilon)
    return x
