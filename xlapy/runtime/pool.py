"""Keeps freed device buffers for the next call, since fresh memory is slow on every device."""

from __future__ import annotations

import gc
import threading

from xlapy.backend import DeviceBuffer, HostMemoryExecutor, OutOfMemoryError, StreamExecutor
from xlapy.threads import fork_safe

#: The idle bytes that a pool may keep, unless one launch needs more.
DEFAULT_IDLE_LIMIT = 256 << 20


class BufferPool:
    """Free lists by exact size. Past `idle_limit`, the sizes seen first are freed."""

    def __init__(self, executor: StreamExecutor) -> None:
        self.idle_limit = DEFAULT_IDLE_LIMIT
        self._executor = executor
        self._idle: dict[int, list[DeviceBuffer]] = {}
        self._idle_bytes = 0
        # Buffers come back from finalisers, which may interrupt any code on any thread. So the
        # lock is reentrant, and a vendor's allocator is entered only from `take`.
        self._lock = fork_safe(threading.RLock())
        self._frees_at_any_time = type(executor).deallocate is HostMemoryExecutor.deallocate
        self._latest_return = self._awaited_return = object()

    def expect_foreign_work(self) -> None:
        """Another library has let go of a buffer, but may still have work queued on it."""
        self._latest_return = object()

    def _wait_for_foreign_work(self) -> None:
        if (latest := self._latest_return) is not self._awaited_return:
            self._executor.synchronize()
            self._awaited_return = latest

    @property
    def idle_bytes(self) -> int:
        return self._idle_bytes

    def take(self, size: int) -> DeviceBuffer:
        if self._idle_bytes > self.idle_limit:
            self.shrink(self.idle_limit)
        with self._lock:
            buffer = idle.pop() if (idle := self._idle.get(size)) else None
            self._idle_bytes -= 0 if buffer is None else size
        # Every launch takes a buffer, so this also guards one that it overwrites by donation.
        self._wait_for_foreign_work()
        if buffer is not None:
            return buffer
        try:
            return self._executor.acquire(size)
        except OutOfMemoryError:
            gc.collect()  # Arrays in reference cycles may be all that holds the memory.
            self.shrink(0)
        return self._executor.acquire(size)

    def give_back(self, size: int, buffer: DeviceBuffer) -> None:
        with self._lock:
            self._idle.setdefault(size, []).append(buffer)
            self._idle_bytes += size
        if self._idle_bytes > self.idle_limit and self._frees_at_any_time:
            self.shrink(self.idle_limit)

    def shrink(self, limit: int) -> None:
        """Free idle buffers until at most `limit` bytes are left; with 0, free them all."""
        doomed = []
        with self._lock:
            for size in list(self._idle):
                if limit and self._idle_bytes <= limit:
                    break
                buffers = self._idle.pop(size, [])
                self._idle_bytes -= size * len(buffers)
                doomed += buffers
        self._wait_for_foreign_work()
        for buffer in doomed:
            self._executor.release(buffer)
