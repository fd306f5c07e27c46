"""Tells PyTorch which function is the device's kernel for each op."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from xlapy.importers.aten.registry import OPERATORS
from xlapy_torch.device import internals, optimizers, tensors
from xlapy_torch.device.calls import call
from xlapy_torch.device.internals import Op, schema_of
from xlapy_torch.device.layouts import contiguous, layout_of
from xlapy_torch.device.recording import allocate, recorder
from xlapy_torch.device.steps import Iota, simple_step

aten = torch.ops.aten

#: PyTorch's own kernels for these come down to views, `empty` and `copy_`, and know the strides.
_LEFT_TO_PYTORCH = {
    "clone", "copy", "lift", "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set",
    "resize", "resize_as", "as_strided_scatter", "_pin_memory", "_lazy_clone", "_convolution",
    "_assert_tensor_metadata", "_assert_scalar", "_print", "sym_constrain_range",
}  # fmt: skip


def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if target.is_meta:
        return target
    if target.device.type != internals.NAME:
        tensors.download(target, source)
    elif source.device.type != internals.NAME:
        tensors.upload(target, source.cpu())
    elif source.dtype != torch.uint8 or not tensors.copy_storage(target, source):
        value = _unflagged(source)
        if source.is_conj() != target.is_conj():
            value = value.conj_physical()
        value = -value if source.is_neg() != target.is_neg() else value
        call(aten.copy_.default, _unflagged(target), value)
    return target


def _to_copy(source: torch.Tensor, *, non_blocking: bool = False, **options: Any) -> Any:
    """PyTorch's own asks for pinned memory if the copy need not block."""
    return torch.empty_like(source, **options | {"pin_memory": False}).copy_(source)


def _unflagged(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements as they are stored, with no lazy conjugation or negation."""
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return aten._neg_view(tensor) if tensor.is_neg() else tensor


def _set_to_storage(tensor: torch.Tensor, storage: Any) -> Any:
    return tensors.set_(tensor, storage, 0, [storage.nbytes() // tensor.itemsize])


def _set_to_tensor(tensor: torch.Tensor, source: torch.Tensor) -> Any:
    _, shape, strides, offset = layout_of(source)
    return tensors.set_(tensor, source.untyped_storage(), offset, shape, strides)


def _arange(start: Any, end: Any, step: Any = 1, *, out: torch.Tensor) -> Any:
    """Written so that a range of integers may start anywhere, and have any length."""
    if not (all(type(x) is int for x in (start, end, step)) and (end - start) * step > 0):
        return call(aten.arange.start_out, start, end, step, out=out)
    layout = contiguous(torch.int64, [len(range(start, end, step))])
    counts, memory = allocate(layout)
    with recorder.lock:
        recorder.assign(memory, recorder.add(simple_step(Iota(), layout.shape)), layout)
    counts = counts if step == 1 else counts * step
    if out.numel() != len(counts):
        out.resize_(counts.shape)
    return out.copy_((counts + start if start else counts).view(out.shape))


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> Any:
    """Its own schema hides that it writes to the running statistics."""
    if mean is None:
        return call(aten._native_batch_norm_legit.no_stats, x, weight, bias, training, *rest)
    if training:
        return call(
            aten._native_batch_norm_legit.default, x, weight, bias, mean, variance, True, *rest
        )
    return call(
        aten._native_batch_norm_legit_no_training.default, x, weight, bias, mean, variance, *rest
    )


def _index_put(
    x: Any, indices: Any, values: Any, accumulate: bool = False, unsafe: bool = False
) -> Any:
    return call(
        aten.index_put_.default,
        x,
        indices,
        values.to(x.device) if values.ndim else values,
        accumulate,
    )


def _random(x: torch.Tensor, low: int, high: int | None, *, generator: Any = None) -> Any:
    """FX cannot print a graph that has the overload `from`, which is a keyword."""
    if high is None:
        is_float = x.is_floating_point()
        high = int(2 / torch.finfo(x.dtype).eps) + 1 if is_float else torch.iinfo(x.dtype).max
    drawn = call(
        aten.randint.low_generator, low, high, list(x.shape), generator=generator, dtype=x.dtype
    )
    return x.copy_(drawn)


def _check_factorization(status: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    """As on other accelerators, it waits for the result, and raises `LinAlgError` at once."""
    aten._linalg_check_errors(status.cpu(), *args, **kwargs)


def _equal(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.shape == y.shape and bool((x == y).all())


_KERNELS: dict[str, Callable[..., Any]] = {
    "empty.memory_format": tensors.empty,
    "empty_strided": tensors.empty_strided,
    "_efficientzerotensor": torch.zeros,
    "resize_": tensors.resize_,
    "set_": lambda tensor: _set_to_storage(tensor, tensors.new_storage(0)),
    "set_.source_Storage": _set_to_storage,
    "set_.source_Storage_storage_offset": tensors.set_,
    "set_.source_Tensor": _set_to_tensor,
    "_to_copy": _to_copy,
    "copy_": _copy,
    "_copy_from": lambda source, target, non_blocking=False: _copy(target, source),
    "_local_scalar_dense": tensors.item,
    "equal": _equal,
    "record_stream": lambda *_: None,
    "arange.start_out": _arange,
    "random_.from": _random,
    "_linalg_check_errors": _check_factorization,
    # So `nn.TransformerEncoder` keeps its padding, and makes no nested tensor.
    "_nested_tensor_from_mask_left_aligned": lambda *_: False,
    "native_batch_norm": _batch_norm,
    "index_put_": _index_put,
    "_index_put_impl_": _index_put,
}


def _is_taken_whole(op: Op, translated: set[str]) -> bool:
    """Of an op that PyTorch could otherwise run as other ops."""
    schema = schema_of(op)
    name = schema.name.rstrip("_")
    is_known = name in translated or internals.has_decomposition(op)
    is_movement = schema.is_view or (name.endswith("_copy") and name != "index_copy")
    is_left = (
        name in _LEFT_TO_PYTORCH or name.startswith("_foreach") or "device" in schema.arguments
    )
    return is_known and schema.gives_tensors and not (is_movement or is_left or schema.outs)


def register_kernels() -> None:
    translated = {name.partition(".")[0] for name in OPERATORS}
    composite = internals.ops_with_kernel("CompositeExplicitAutograd")
    composite |= internals.ops_with_kernel("CompositeExplicitAutogradNonFunctional")
    composite["_fused_rms_norm"] = aten._fused_rms_norm.default
    whole = {x: partial(call, op) for x, op in composite.items() if _is_taken_whole(op, translated)}
    for name, kernel in (whole | _KERNELS | optimizers.KERNELS).items():
        internals.register(name, kernel)
    internals.register_fallback(call)
    internals.serve_storages(tensors.new_storage)
    internals.print_from_host()
    internals.serve_generators()
