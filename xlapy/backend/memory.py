"""Handles to device memory, and the count of how much is in use."""

from __future__ import annotations

import threading
from typing import Any

from attrs import frozen

from xlapy.backend.errors import OutOfMemoryError
from xlapy.threads import fork_safe


@frozen(eq=False)
class DeviceBuffer:
    """`size` bytes on a device. Only the backend that made `handle` knows what it means."""

    handle: Any
    size: int


@frozen
class MemoryStatistics:
    bytes_in_use: int = 0
    peak_bytes_in_use: int = 0
    live_allocations: int = 0


class MemoryLedger:
    """Counts allocations from any thread, and refuses those past `capacity`."""

    def __init__(self, capacity: int | None = None, device: str = "the device") -> None:
        self._capacity = capacity
        self._device = device
        # Reentrant, because the garbage collector may free a buffer at any point.
        self._lock = fork_safe(threading.RLock())
        self._bytes = self._peak = self._count = 0

    def add(self, size: int) -> None:
        with self._lock:
            if self._capacity is not None and self._bytes + size > self._capacity:
                raise OutOfMemoryError(size, self._capacity - self._bytes, self._device)
            self._bytes += size
            self._count += 1
            self._peak = max(self._peak, self._bytes)

    def remove(self, size: int) -> None:
        with self._lock:
            self._bytes -= size
            self._count -= 1

    def statistics(self) -> MemoryStatistics:
        with self._lock:
            return MemoryStatistics(self._bytes, self._peak, self._count)
