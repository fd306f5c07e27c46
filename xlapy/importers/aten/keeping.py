"""Keeps whole some ops that PyTorch expands in every trace, whatever table it is given."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch.fx.experimental.symbolic_shapes import free_symbols

aten = torch.ops.aten

_RESIZING = (
    *[getattr(aten, f"upsample_nearest{rank}d").default for rank in (1, 2, 3)],
    *[getattr(aten, f"_upsample_nearest_exact{rank}d").default for rank in (1, 2, 3)],
    aten.upsample_linear1d.vec,
    aten.upsample_bilinear2d.default,
    aten.upsample_bilinear2d.vec,
    aten.upsample_bicubic2d.default,
    aten.upsample_trilinear3d.vec,
)
_EXPANDING = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
_lock = threading.RLock()


@contextmanager
def _replaced(kernels: Mapping[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """These ops have another expansion meanwhile, or none."""

    def install(op: Any, table: Mapping[Any, Any]) -> None:
        op.py_kernels.clear()
        op.py_kernels.update(table)
        op._dispatch_cache.clear()

    with _lock:
        before = {op: dict(op.py_kernels) for op in kernels}
        try:
            for op, kernel in kernels.items():
                others = {key: each for key, each in before[op].items() if key not in _EXPANDING}
                install(op, others | dict.fromkeys(_EXPANDING if kernel else (), kernel))
            yield
        finally:
            for op, table in before.items():
                install(op, table)


def whole_resizing(fakes: Iterable[Any]) -> AbstractContextManager[None]:
    """Unless a size is open: for that, PyTorch has no rule for the shapes of their gradients."""
    tensors = (each for each in fakes if isinstance(each, torch.Tensor | torch.SymInt))
    return _replaced({} if any(map(free_symbols, tensors)) else dict.fromkeys(_RESIZING))


_library = torch.library.Library("xlapy", "FRAGMENT")
_library.define(
    "recurrent(str kind, Tensor x, Tensor[] start, Tensor[] weights, int directions) -> Tensor[]"
)


def _recurrent_fakes(kind: str, x: Any, start: Any, weights: Any, directions: int) -> list[Any]:
    shapes = (*x.shape[:2], directions * start[0].shape[2]), *[each.shape for each in start]
    return list(map(x.new_empty, shapes))


torch.library.register_fake("xlapy::recurrent", _recurrent_fakes, lib=_library)


def _recurrent(kind: str, unrolled: Callable[..., Any], *arguments: Any) -> Sequence[Any]:
    x, start, weights, _, _, dropout, is_training, is_bidirectional, batch_first = arguments
    if dropout and is_training:
        return unrolled(*arguments)  # type: ignore[no-any-return]
    x, start = x.transpose(0, int(batch_first)), start if kind == "lstm" else [start]
    y, *last = torch.ops.xlapy.recurrent(kind, x, start, weights, 1 + is_bidirectional)
    return y.transpose(0, int(batch_first)), *last


def whole_recurrence() -> AbstractContextManager[None]:
    """Recurrent layers become one op of ours, which has no gradient. PyTorch unrolls them."""
    layers = {kind: getattr(aten, kind).input for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
    return _replaced(
        {op: partial(_recurrent, kind, decomposition_table[op]) for kind, op in layers.items()}
    )
