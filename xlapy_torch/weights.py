"""Tells when a weight has changed, so that copies of it are made once and are never stale.

A tensor's version counter misses writes through `.data`. So its storage is marked copy-on-write
instead. With no second owner the next write copies nothing, and only takes the mark away.
Memory that is mapped from a file cannot have the mark, and there the system tells.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any

import torch

from xlapy.importers.aten.elements import array_of
from xlapy.ir import Array
from xlapy.ir.weights import hold, same_bytes
from xlapy.runtime.device import Device, DeviceArray
from xlapy.threads import fork_safe
from xlapy_torch.file_pages import is_private_file, is_unwritten

#: PyTorch swaps a storage's owner to mark it, with no lock of its own and without the GIL.
_marking = fork_safe(threading.Lock())


class Snapshot:
    """One value of a weight. `snapshot_of` gives the same one for as long as it has that value."""

    def __init__(self) -> None:
        #: The tensor's version when it was last known to have this value.
        self.version: int | None = None
        self._held: Array | None = None
        self._copies: dict[Device, DeviceArray] = {}

    def held(self, tensor: torch.Tensor) -> Array:
        """A copy that never changes, for the compiler to fold and pack."""
        if self._held is None:
            self._held = hold(array_of(tensor))
        return self._held

    def on(self, device: Device, tensor: torch.Tensor) -> DeviceArray:
        if device not in self._copies:
            is_watched = self.version is not None
            self._copies[device] = device.put(array_of(tensor) if is_watched else self.held(tensor))
        return self._copies[device]

    def matches(self, tensor: torch.Tensor) -> bool:
        return self._held is not None and same_bytes(self._held, array_of(tensor))


class _Watch:
    """Kept on a storage, and so shared by all its tensors and all the graphs that read them."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.snapshots: dict[Any, Snapshot] = {}
        self._span = _span_of(tensor)
        is_foreign = tensor.is_cpu and not tensor.untyped_storage().resizable()
        self._is_file = is_foreign and is_private_file(*self._span)

    def is_unwritten(self, tensor: torch.Tensor) -> bool:
        """Since it was mapped or last marked."""
        if self._is_file:
            self._is_file = self._span == _span_of(tensor) and is_unwritten(*self._span)
            return self._is_file
        return bool(torch._C._is_cow_tensor(tensor))

    def mark(self, tensor: torch.Tensor) -> bool:
        """Whether it could: memory that NumPy or another process shares changes with no sign."""
        storage = tensor.untyped_storage()
        if tensor.is_cpu and storage.resizable() and not storage.is_shared():
            # Another allocator's memory cannot have the mark.
            with _marking, suppress(RuntimeError):
                torch._lazy_clone(tensor.detach())
        return bool(torch._C._is_cow_tensor(tensor))


def _span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Of its whole storage. Asking the storage for its address would count as a write."""
    start = tensor.const_data_ptr() - tensor.storage_offset() * tensor.itemsize
    return start, tensor.untyped_storage().nbytes()


def snapshot_of(tensor: torch.Tensor, *, only_watched: bool = False) -> Snapshot | None:
    """Where a write may have happened, the bytes decide: some ops only read, but ask to write.

    With `only_watched` it is None for a tensor whose bytes would be compared in every call.
    """
    held = vars(tensor.untyped_storage())
    watch: _Watch = held.get("_xlapy_watch") or held.setdefault("_xlapy_watch", _Watch(tensor))
    if not (is_watched := watch.is_unwritten(tensor)):
        for each in watch.snapshots.values():
            each.version = None
        is_watched = watch.mark(tensor)
    if only_watched and not is_watched:
        return None
    version = 0 if tensor.is_inference() else tensor._version
    key = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    snapshot = watch.snapshots.get(key)
    if snapshot is None or snapshot.version != version:
        if snapshot is None or not snapshot.matches(tensor):
            snapshot = watch.snapshots[key] = Snapshot()
        snapshot.version = version if is_watched else None
    return snapshot
