"""Tells when a weight has changed, so that copies of it are made once and are never stale.

A tensor's version counter misses writes through `.data`. So its storage is marked copy-on-write
instead. With no second owner the next write copies nothing, and only takes the mark away.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from xlapy.importers.aten.elements import array_of
from xlapy.ir import Array
from xlapy.ir.weights import hold, same_bytes
from xlapy.runtime.device import Device, DeviceArray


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


def can_watch(tensor: torch.Tensor) -> bool:
    """Memory that NumPy, a file or another process shares can change with no sign."""
    storage = tensor.untyped_storage()
    return bool(tensor.is_cpu and storage.resizable() and not storage.is_shared())


def snapshot_of(tensor: torch.Tensor) -> Snapshot:
    """Where a write may have happened, the bytes decide: some ops only read, but ask to write."""
    views: dict[Any, Snapshot] = vars(tensor.untyped_storage()).setdefault("_xlapy_snapshots", {})
    if not torch._C._is_cow_tensor(tensor):
        for each in views.values():
            each.version = None
        if can_watch(tensor):
            with suppress(RuntimeError):  # Another allocator's memory cannot have the mark.
                torch._lazy_clone(tensor.detach())
    version = 0 if tensor.is_inference() else tensor._version
    key = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    snapshot = views.get(key)
    if snapshot is None or snapshot.version != version:
        if snapshot is None or not snapshot.matches(tensor):
            snapshot = views[key] = Snapshot()
        snapshot.version = version if torch._C._is_cow_tensor(tensor) else None
    return snapshot
