"""Makes, resizes and copies the device's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from xlapy.errors import XlapyError
from xlapy.importers.aten.elements import DTYPES, array_of, element_of
from xlapy_torch.device import internals, views
from xlapy_torch.device.layouts import Layout, contiguous, flat, layout_of
from xlapy_torch.device.programs import Programs
from xlapy_torch.device.recording import Memory, allocate, memory_of, recorder


def check_device(device: Any) -> None:
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index not in (None, -1, 0):
        raise XlapyError(
            f"there is no {internals.NAME}:{index}: the only device is {internals.NAME}:0"
        )


def _formatted(dtype: torch.dtype, shape: Sequence[int], memory_format: Any) -> Layout:
    if memory_format in (None, torch.contiguous_format) and min(shape, default=0) >= 0:
        return contiguous(dtype, shape)
    return layout_of(torch.empty(shape, dtype=dtype, device="meta", memory_format=memory_format))


def empty(
    shape: Sequence[int], *, dtype: Any = None, memory_format: Any = None, **place: Any
) -> Any:
    layout = _formatted(dtype or torch.get_default_dtype(), shape, memory_format)
    return empty_strided(shape, layout.strides, dtype=layout.dtype, **place)


def empty_strided(
    shape: Sequence[int], strides: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    check_device(device)
    element_of(dtype := dtype or torch.get_default_dtype())
    if len(shape) != len(strides) or min((*shape, *strides), default=0) < 0:
        raise RuntimeError(f"no tensor has the shape {shape} and the strides {strides}")
    return allocate(Layout(dtype, tuple(shape), tuple(strides)))[0]


def new_storage(nbytes: int) -> torch.UntypedStorage:
    return allocate(flat(torch.uint8, nbytes))[0].untyped_storage()


def resize(tensor: torch.Tensor, layout: Layout) -> None:
    set_(tensor, tensor.untyped_storage(), tensor.storage_offset(), layout.shape, layout.strides)


def resize_(tensor: torch.Tensor, shape: Sequence[int], *, memory_format: Any = None) -> Any:
    if tensor.shape != tuple(shape) or memory_format is not None:
        resize(tensor, _formatted(tensor.dtype, shape, memory_format))
    return tensor


def set_(
    tensor: torch.Tensor,
    storage: Any,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int] = (),
) -> Any:
    storage = storage.untyped()
    if storage.device != tensor.device:
        raise RuntimeError(f"a tensor on {tensor.device} cannot have a storage on {storage.device}")
    strides = strides or contiguous(tensor.dtype, shape).strides
    view = Layout(tensor.dtype, tuple(shape), tuple(strides), offset)
    if view.nbytes > storage.nbytes():
        internals.set_storage_size(storage, view.nbytes)
    internals.set_view(tensor, storage, offset, view.shape, view.strides)
    with recorder.lock:
        memory = storage.memory
        if memory.slot is None and memory.array is None:
            whole = flat(view.dtype, storage.nbytes())
            memory.layout = view if views.covers(whole, view) else whole
        elif memory.layout.dtype == torch.uint8 != view.dtype and memory.slot is None:
            _give_type(memory, view)
    return tensor


def _give_type(memory: Memory, view: Layout) -> None:
    """`torch.load` uploads bytes, which every op would otherwise have to convert."""
    base = memory.layout
    if view.dtype != torch.bool or views.covers(base, view):
        layout = view if views.covers(base, view) else flat(view.dtype, base.nbytes)
        store(memory, layout, _on_host(memory, layout))


def store(memory: Memory, layout: Layout, value: torch.Tensor) -> None:
    """Replace all that it holds by a CPU tensor."""
    memory.array, memory.layout, memory.slot = recorder.upload(array_of(value)), layout, None


def _on_host(memory: Memory, view: Layout) -> torch.Tensor:
    """Copy it before the lock is let go."""
    array = recorder.fetch(memory)
    if array is None or not view.size:
        return torch.zeros(view.shape, dtype=view.dtype, device="cpu")
    return views.on_host(array.numpy(), memory.layout, view)


def download(target: torch.Tensor, source: torch.Tensor) -> None:
    with recorder.lock:
        value = _on_host(memory_of(source), layout_of(source))
        value = value.conj() if source.is_conj() else value
        target.copy_(-value if source.is_neg() else value)


def item(tensor: torch.Tensor) -> Any:
    if not tensor.numel():
        raise RuntimeError("a tensor with no elements cannot be converted to a number")
    with recorder.lock:
        return _on_host(memory_of(tensor), layout_of(tensor)).item()


def upload(target: torch.Tensor, source: torch.Tensor) -> None:
    value = source.to(target.dtype).expand(target.shape)
    memory, view = memory_of(target), layout_of(target)
    with recorder.lock:
        if views.covers(memory.layout, view) and not (target.is_conj() or target.is_neg()):
            store(memory, view, value)
        elif view.size:
            part, held = allocate(contiguous(view.dtype, view.shape))
            store(held, held.layout, value)
            target.copy_(part)


def copy_storage(target: torch.Tensor, source: torch.Tensor) -> bool:
    """If they are all the bytes of two storages, as in `deepcopy`: copy the value as it is."""
    view, origin, memory = layout_of(source), memory_of(source), memory_of(target)
    is_whole = view == layout_of(target) == flat(torch.uint8, origin.layout.nbytes)
    with recorder.lock:
        if not (is_whole and origin.layout != view and views.covers(memory.layout, view)):
            return False
        array = recorder.fetch(origin)
        memory.array = None if array is None else array.copy()
        memory.layout, memory.slot = origin.layout, None
    return True


def compute_now(first: int, count: int, programs: Programs | None = None) -> list[torch.Tensor]:
    """Tensors for the last step's results, whose sizes only a run can give."""
    memories = [Memory(flat(torch.uint8, 0)) for _ in range(count)]
    for slot, memory in enumerate(memories, first):
        recorder.assign(memory, slot, memory.layout)
    recorder.flush(programs)
    recorder.raise_failure()
    tensors = []
    for each in memories:
        array: Any = each.array
        tensor, memory = allocate(contiguous(DTYPES[array.type.element], array.shape))
        memory.array = array
        tensors.append(tensor)
    return tensors
