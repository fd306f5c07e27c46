"""Hands out the device's DRAM."""

from __future__ import annotations

import bisect
import threading

from xlapy.backend import DeviceError, MemoryLedger, MemoryStatistics, OutOfMemoryError

ALIGNMENT = 64


class Allocator:
    """Best fit from a list of free ranges, which merge again when their neighbours are freed."""

    def __init__(self, capacity: int, device: str) -> None:
        self._capacity, self._device = capacity - capacity % ALIGNMENT, device
        #: (address, size), by address.
        self._free = [(0, self._capacity)]
        self._sizes: dict[int, int] = {}
        self._ledger = MemoryLedger()
        self._lock = threading.RLock()

    def take(self, size: int) -> int:
        """The address of `size` bytes. Even none get an address of their own."""
        needed = max(size + -size % ALIGNMENT, ALIGNMENT)
        with self._lock:
            fitting = [(room, at) for at, (_, room) in enumerate(self._free) if room >= needed]
            if not fitting:
                free = self._capacity - self.statistics().bytes_in_use
                scattered = f" (in {len(self._free)} pieces)" if free >= needed else ""
                raise OutOfMemoryError(needed, free, self._device + scattered)
            room, at = min(fitting)
            address = self._free[at][0]
            self._free[at : at + 1] = [(address + needed, room - needed)] if room > needed else []
            self._sizes[address] = needed
            self._ledger.add(needed)
            return address

    def give_back(self, address: int) -> None:
        with self._lock:
            if address not in self._sizes:
                raise DeviceError(f"nothing is allocated at {address:#x} on {self._device}")
            size, free = self._sizes.pop(address), self._free
            self._ledger.remove(size)
            at = bisect.bisect(free, (address, 0))
            if at < len(free) and free[at][0] == address + size:
                size += free.pop(at)[1]
            if at and sum(free[at - 1]) == address:
                free[at - 1] = free[at - 1][0], free[at - 1][1] + size
            else:
                free.insert(at, (address, size))

    def statistics(self) -> MemoryStatistics:
        return self._ledger.statistics()
