"""Ops that are taken before autograd, which records the ops that they are written in."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from xlapy_torch.device import internals

aten = torch.ops.aten

#: Autocast runs these in its narrow type, and its other ops in f32, as it does on the CPU.
_NARROWED = {
    "conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d",
    "conv_transpose3d", "_convolution", "bmm", "mm", "linalg_vecdot", "baddbmm", "addmm",
    "_addmm_activation", "addbmm", "linear", "matmul", "prelu", "scaled_dot_product_attention",
    "_native_multi_head_attention",
}  # fmt: skip
#: These get the widest type among their arguments.
_PROMOTED = {"cat", "stack", "index_copy"}


def _autocast(op: internals.Op, /, *args: Any, **kwargs: Any) -> Any:
    def is_cast(x: Any) -> bool:
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return is_float and x.dtype != torch.float64 and x.device.type == internals.NAME

    name, narrow = internals.schema_of(op).name, torch.get_autocast_dtype(internals.NAME)
    is_narrow = name in _NARROWED or (
        name in _PROMOTED and all(x.dtype == narrow for x in internals.leaves(args) if is_cast(x))
    )

    def cast(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(cast, x))
        return x.to(narrow if is_narrow else torch.float32) if is_cast(x) else x

    with internals.without_autocast():
        return op(*map(cast, args), **{key: cast(x) for key, x in kwargs.items()})


def _attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """As one op with one gradient op, wherever that op can serve. Otherwise it comes in pieces."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.full_like(mask, -math.inf, dtype=query.dtype).masked_fill(mask, 0)
    if mask is not None and mask.ndim < query.ndim:
        mask = mask[(None,) * (query.ndim - mask.ndim)]
    if 2 <= query.ndim == key.ndim == value.ndim < 4:
        query, key, value, mask = (x if x is None else x[None] for x in (query, key, value, mask))
        return _attention(
            query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    is_whole = (
        query.ndim == key.ndim == 4
        and key.shape == value.shape
        and query.dtype == key.dtype == value.dtype
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and query.numel() != 0 != key.numel()
        and (query.shape[1] == key.shape[1] or (enable_gqa and query.shape[1] % key.shape[1] == 0))
        and not dropout
        and (mask is None or (mask.ndim == 4 and not (mask.requires_grad or is_causal)))
    )
    if is_whole:
        whole = aten._scaled_dot_product_flash_attention_for_cpu
        return whole(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    return aten._scaled_dot_product_attention_math(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _biased(gates: Any, bias: Any) -> Any:
    return gates if bias is None else gates + bias


def _lstm_cell(
    given: Any, held: Any, cell: Any, given_bias: Any = None, held_bias: Any = None
) -> Any:
    gates = _biased(given, given_bias) + _biased(held, held_bias)
    admit, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates.new_empty(0)


def _gru_cell(
    given: Any, held: Any, state: Any, given_bias: Any = None, held_bias: Any = None
) -> Any:
    given, held = _biased(given, given_bias).chunk(3, 1), _biased(held, held_bias).chunk(3, 1)
    reset, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
    new = (given[2] + reset * held[2]).tanh()
    return new + keep * (state - new), state.new_empty(0)


def register_layers() -> None:
    for name, op in internals.ops_with_kernel("AutocastCPU").items():
        internals.register(name, partial(_autocast, op), "Autocast")
    kernels: dict[str, Callable[..., Any]] = {
        "scaled_dot_product_attention": _attention,
        # PyTorch's recurrent layers expect these of every accelerator.
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_gru_cell": _gru_cell,
    }
    for name, kernel in kernels.items():
        internals.register(name, kernel, "Autograd")
        internals.register(name, kernel)  # Inference mode skips autograd.
