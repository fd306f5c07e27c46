"""From PyTorch code to the graphs that we translate: functional, and only in ops that we have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from xlapy.importers.aten.keeping import whole_recurrence, whole_resizing
from xlapy.importers.aten.registry import operator_for

#: Its entry gives probabilities where the gradient's op expects their logarithmic sum.
_MISEXPANDED = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default}


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, for the ops that have no function here."""
    return {
        op: expand
        for op, expand in decomposition_table.items()
        if not (operator_for(op) or op in _MISEXPANDED)
    } | {torch.ops.aten.unique_consecutive.default: _with_axis_from_start}


def _with_axis_from_start(
    x: Any, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """For a negative axis, PyTorch's fake result of this op has a wrong rank."""
    if dim is None or dim >= 0 or not x.ndim:
        return NotImplemented
    return torch.ops.aten.unique_consecutive(x, return_inverse, return_counts, dim + x.ndim)


def capture(function: Callable[..., Sequence[Any]], fakes: Sequence[Any]) -> torch.fx.GraphModule:
    """The graph of `function(*fakes)`, for fake tensors of one mode and for numbers.

    The function may write to tensors that it made, so it clones an argument that it changes.
    """
    mode = torch._guards.detect_fake_mode(fakes) or torch._subclasses.FakeTensorMode()
    functional_mode = FunctionalTensorMode()

    def with_token(*arguments: Any) -> Sequence[Any]:
        # An op with effects, such as the check that a matrix has an inverse, asks for one.
        functional_mode._tokens[EffectType.ORDERED] = torch.empty(0, device="cpu")
        return function(*arguments)

    functional = dispatch_functionalize(with_token, functional_mode)
    with (
        torch.no_grad(),
        mode,
        enable_python_dispatcher(),
        preserve_node_meta(),
        whole_resizing(fakes),
        whole_recurrence(),
    ):
        return make_fx(lambda *each: functional(*each), decompositions())(*fakes)
