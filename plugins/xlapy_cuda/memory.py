"""Device memory from a pool, and copies through pinned staging buffers."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from xlapy.ir import Array
from xlapy_cuda.context import Context
from xlapy_cuda.driver import ALIGNMENT, OUT_OF_MEMORY, Driver, DriverError, Handle

_STAGE_BYTES = 2 << 20


def _size_class(size: int) -> int:
    """Rounded up by at most a sixteenth, so that similar sizes share their blocks."""
    step = max(ALIGNMENT, 1 << max(size.bit_length() - 5, 0))
    return max(size + -size % step, ALIGNMENT)


class MemoryPool:
    """Keeps freed blocks, since the driver is slow to allocate and waits for the GPU to free."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._spare: dict[int, list[int]] = defaultdict(list)
        context.destroy_with(self, partial(_free_all, context.driver, self._spare))

    def take(self, size: int) -> int:
        size = _size_class(size)
        try:
            return self._spare[size].pop()
        except IndexError:
            pass
        with self._context as driver:
            self._context.sweep()
            try:
                return driver.allocate(size)
            except DriverError as error:
                if error.name != OUT_OF_MEMORY:
                    raise
            _free_all(driver, self._spare)
            return driver.allocate(size)

    def give_back(self, address: int, size: int) -> None:
        """Takes no lock and calls no driver, as the garbage collector may call it."""
        self._spare[_size_class(size)].append(address)


def _free_all(driver: Driver, spare: dict[int, list[int]]) -> None:
    for blocks in list(spare.values()):
        with suppress(IndexError):  # Another thread may take the last one first.
            while blocks:
                driver.free(blocks.pop())


class Staging:
    """Blocking copies. Two pinned buffers take turns: the host fills one as the other moves."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        with context as driver:
            self._stages = [
                (driver.allocate_pinned(_STAGE_BYTES), driver.create_stream()) for _ in range(2)
            ]
        for address, stream in self._stages:
            context.destroy_with(self, partial(driver.destroy_stream, stream))
            context.destroy_with(self, partial(driver.free_pinned, address))

    def _pieces(self, size: int) -> list[tuple[int, int, int, Handle]]:
        """The offset, length, staging address and stream of each piece."""
        starts = enumerate(range(0, size, _STAGE_BYTES))
        return [(at, min(_STAGE_BYTES, size - at), *self._stages[n % 2]) for n, at in starts]

    def copy_in(self, target: int, data: Array) -> None:
        pieces, source = self._pieces(data.size), data.ctypes.data
        with self._lock, self._context as driver:
            for offset, length, stage, stream in pieces:
                driver.synchronize_stream(stream)
                ctypes.memmove(stage, source + offset, length)
                driver.copy_in(target + offset, stage, length, stream)
            for *_, stream in pieces[-2:]:
                driver.synchronize_stream(stream)

    def copy_out(self, data: Array, source: int) -> None:
        pieces, target = self._pieces(data.size), data.ctypes.data
        with self._lock, self._context as driver:
            for offset, length, stage, stream in pieces[:2]:
                driver.copy_out(stage, source + offset, length, stream)
            for number, (offset, length, stage, stream) in enumerate(pieces):
                driver.synchronize_stream(stream)
                ctypes.memmove(target + offset, stage, length)
                for later, later_length, _, _ in pieces[number + 2 : number + 3]:
                    driver.copy_out(stage, source + later, later_length, stream)

    def run(self, submit: Callable[[Handle], None]) -> None:
        """Call `submit` with a stream, and wait for the work that it puts there."""
        _, stream = self._stages[0]
        with self._lock, self._context as driver:
            submit(stream)
            driver.synchronize_stream(stream)
