"""Keeps freed blocks, since drivers are slow to allocate, and some wait for the device to free."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from xlapy.backend.errors import OutOfMemoryError
from xlapy.backend.launching.driver import Driver, Handle

_SMALLEST_BLOCK = 256
#: A request that no spare block suits frees them all, if together they are larger than this.
SPARE_LIMIT = 256 << 20


class MemoryPool:
    """`before_freeing` is called before any block goes back to the driver."""

    def __init__(self, driver: Driver, before_freeing: Callable[[], object]) -> None:
        self._driver, self._before_freeing = driver, before_freeing
        self._spare: dict[int, list[Handle]] = defaultdict(list)
        limits = driver.largest_allocation, driver.description.memory_bytes
        self._largest = min(filter(None, limits), default=None)

    def _block_size(self, size: int) -> int:
        """Rounded up by at most a sixteenth, so that similar sizes share their blocks."""
        step = max(_SMALLEST_BLOCK, 1 << max(size.bit_length() - 5, 0))
        rounded = max(size + -size % step, _SMALLEST_BLOCK)
        return min(rounded, self._largest or rounded)

    def take(self, size: int) -> Handle:
        """The driver must be active."""
        device = self._driver.description.name
        if self._largest and size > self._largest:
            raise OutOfMemoryError(size, None, device, largest=self._largest)
        block_size = self._block_size(size)
        with suppress(IndexError):
            return self._spare[block_size].pop()
        if sum(each * len(blocks) for each, blocks in list(self._spare.items())) > SPARE_LIMIT:
            self.free_spare_blocks()
        with suppress(OutOfMemoryError, MemoryError):
            return self._driver.allocate(block_size)
        self.free_spare_blocks()
        try:
            return self._driver.allocate(block_size)
        except (OutOfMemoryError, MemoryError):
            raise OutOfMemoryError(size, None, device) from None

    def give_back(self, memory: Handle, size: int) -> None:
        """Takes no lock and calls no driver, as the garbage collector may call it."""
        self._spare[self._block_size(size)].append(memory)

    def free_spare_blocks(self) -> None:
        doomed = []
        for blocks in list(self._spare.values()):
            with suppress(IndexError):  # Another thread may take the last one first.
                while blocks:
                    doomed.append(blocks.pop())
        if doomed:
            self._before_freeing()
        for memory in doomed:
            self._driver.free(memory)
