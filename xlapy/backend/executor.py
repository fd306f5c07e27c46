"""StreamExecutor: one device's memory and streams."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
from attrs import frozen

from xlapy.backend.memory import DeviceBuffer, MemoryLedger, MemoryStatistics
from xlapy.backend.stream import Stream, WorkerStream
from xlapy.ir import Array
from xlapy.lazy import lazy
from xlapy.threads import fork_safe


@frozen
class DeviceDescription:
    name: str
    #: All the memory that the device has, or None if that is not known.
    memory_bytes: int | None = None
    #: Every allocation starts at a multiple of this many bytes.
    alignment: int = 64


class StreamExecutor(ABC):
    """One device. Any method may be called from any thread.

    `data` is always a dense one-dimensional uint8 array, no longer than the buffer. A copy starts
    at the buffer's first byte, and is complete when the method returns.
    """

    @property
    @abstractmethod
    def description(self) -> DeviceDescription: ...

    @abstractmethod
    def allocate(self, size: int) -> DeviceBuffer:
        """Uninitialised memory, possibly of zero bytes. Raises `OutOfMemoryError`."""

    @abstractmethod
    def deallocate(self, buffer: DeviceBuffer) -> None:
        """Called once per buffer, after all the work that uses it is done."""

    @abstractmethod
    def copy_to_device(self, buffer: DeviceBuffer, data: Array) -> None: ...

    @abstractmethod
    def copy_from_device(self, buffer: DeviceBuffer, data: Array) -> None:
        """Fill `data` from the buffer."""

    def copy_on_device(self, target: DeviceBuffer, source: DeviceBuffer) -> None:
        """Copy all of `source` to the start of `target`."""
        staged = np.empty(source.size, np.uint8)
        self.copy_from_device(source, staged)
        self.copy_to_device(target, staged)

    def memset(self, buffer: DeviceBuffer, byte: int) -> None:
        self.copy_to_device(buffer, np.full(buffer.size, byte, np.uint8))

    def free_spare_memory(self) -> None:  # noqa: B027
        """Give the driver back what `deallocate` has kept for reuse, as others may need it."""

    def create_stream(self) -> Stream:
        """Override this, and `synchronize`, to use a driver's own streams and events."""
        stream = WorkerStream(self)
        with self._streams_lock:
            self._worker_streams.add(stream)
        return stream

    def synchronize(self) -> None:
        """Block until every stream is idle. Errors stay with their streams."""
        with self._streams_lock:
            streams = list(self._worker_streams)
        for stream in streams:
            stream.wait_until_idle()

    def reset(self) -> None:
        """Bring the device back after a fault or a hang. Older streams are not used again."""
        with self._streams_lock:
            self._worker_streams.clear()

    def memory_statistics(self) -> MemoryStatistics:
        """By default, a count of what went through `acquire` and `release`."""
        return self._ledger.statistics()

    def counters(self) -> Mapping[str, float]:
        """Totals since the device was opened, such as cycles or bytes moved, for reports."""
        return {}

    def dlpack_device(self) -> tuple[int, int] | None:
        """DLPack's device type and number, as (2, 0) for the first CUDA GPU, to share its memory.

        With one, `synchronize` must also wait for what other libraries have queued on the device.
        """
        return None

    def import_buffer(self, data: int, byte_offset: int, size: int) -> DeviceBuffer | None:
        """Another library's memory, from those fields of its `DLTensor`, or None if it is unusable.

        The buffer is only read, and never deallocated. It may be less aligned than an allocation,
        and xlapy then gives it to `copy_on_device` and `copy_from_device` alone.
        """
        return None

    def export_buffer(self, buffer: DeviceBuffer) -> tuple[int, int] | None:
        """The `data` and `byte_offset` of a `DLTensor` for it, or None to go through the host."""
        return None

    def acquire(self, size: int) -> DeviceBuffer:
        """`allocate`, counted and checked against the device's size. xlapy allocates by this."""
        self._ledger.add(size)
        try:
            buffer = self.allocate(size)
        except BaseException:
            self._ledger.remove(size)
            raise
        self._acquired_sizes[id(buffer)] = size
        return buffer

    def release(self, buffer: DeviceBuffer) -> None:
        """`deallocate` for a buffer from `acquire`."""
        self._ledger.remove(self._acquired_sizes.pop(id(buffer)))
        self.deallocate(buffer)

    # State is made on first use, so that a subclass may be frozen and need not call `__init__`.

    @lazy
    def _ledger(self) -> MemoryLedger:
        return MemoryLedger(self.description.memory_bytes, self.description.name)

    @lazy
    def _acquired_sizes(self) -> dict[int, int]:
        """A buffer's own `size` may have been rounded up by the allocator."""
        return {}

    @lazy
    def _worker_streams(self) -> weakref.WeakSet[WorkerStream]:
        return weakref.WeakSet()

    @lazy
    def _streams_lock(self) -> threading.Lock:
        return fork_safe(threading.Lock())
