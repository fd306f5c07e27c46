"""A ready-made StreamExecutor over a `Driver`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress

from xlapy.backend.errors import BackendError
from xlapy.backend.executor import DeviceDescription, StreamExecutor
from xlapy.backend.launching.driver import Driver
from xlapy.backend.launching.lifetimes import Lifetimes
from xlapy.backend.launching.modules import Modules
from xlapy.backend.launching.pool import MemoryPool
from xlapy.backend.launching.recordings import Recordings
from xlapy.backend.launching.stream import DriverStream, suspecting
from xlapy.backend.memory import DeviceBuffer
from xlapy.backend.stream import Stream
from xlapy.ir import Array


class DriverExecutor(StreamExecutor):
    """Streams, events, pooled memory and a cache of loaded code. A buffer's handle is the driver's.

    With `blocking` it waits after each launch, so that a fault names exactly one kernel.
    `blocking_option` tells a user how to ask for that, as in "cuda:blocking=true".
    """

    def __init__(
        self, driver: Driver, *, blocking: bool = False, blocking_option: str = ""
    ) -> None:
        if not isinstance(getattr(driver, "description", None), DeviceDescription):
            raise BackendError(f"{type(driver).__name__}.description must be a DeviceDescription")
        self.driver, self.blocking = driver, blocking
        self.fault_hint = f" ({blocking_option} tells which)" if blocking_option else ""
        self.has_events = type(driver).record_event is not Driver.record_event
        self.replays = type(driver).record is not Driver.record and not blocking
        self.lifetimes = Lifetimes(driver)
        self.recordings = Recordings(driver)
        self.modules = Modules(driver, self.lifetimes, self.recordings.forget)
        self._streams = weakref.WeakSet[DriverStream]()
        self._pool = MemoryPool(driver, self.recordings.forget)
        self.lifetimes.destroy_with(self, self._pool.free_spare_blocks)

    @property
    def description(self) -> DeviceDescription:
        return self.driver.description

    def allocate(self, size: int) -> DeviceBuffer:
        with suspecting([f"an allocation of {size:,} bytes"]), self.driver.active():
            self.lifetimes.sweep()
            return DeviceBuffer(self._pool.take(size), size)

    def deallocate(self, buffer: DeviceBuffer) -> None:
        self._pool.give_back(buffer.handle, buffer.size)

    def free_spare_memory(self) -> None:
        with suppress(Exception), self.driver.active():  # A faulted device refuses everything.
            self.lifetimes.sweep()
            self._pool.free_spare_blocks()

    def copy_to_device(self, buffer: DeviceBuffer, data: Array) -> None:
        self._move(data.size, "copy", "to", self.driver.copy_in, buffer.handle, data)

    def copy_from_device(self, buffer: DeviceBuffer, data: Array) -> None:
        self._move(data.size, "copy", "from", self.driver.copy_out, buffer.handle, 0, data)

    def copy_on_device(self, target: DeviceBuffer, source: DeviceBuffer) -> None:
        size = source.size
        self._move(size, "copy", "on", self.driver.copy_within, target.handle, source.handle, size)

    def memset(self, buffer: DeviceBuffer, byte: int) -> None:
        self._move(buffer.size, "fill", "on", self.driver.fill, buffer.handle, byte, buffer.size)

    def _move(
        self, size: int, what: str, where: str, call: Callable[..., None], *arguments: object
    ) -> None:
        if size:
            work = f"a {what} of {size:,} bytes {where} the device"
            with suspecting([work]), self.driver.active():
                call(*arguments)

    def create_stream(self) -> Stream:
        stream = DriverStream(self)
        with self._streams_lock:
            self._streams.add(stream)
        return stream

    def synchronize(self) -> None:
        with self._streams_lock:
            streams = list(self._streams)
        for stream in streams:
            stream.wait_until_idle()
        with suppress(Exception), self.driver.active():  # The next call reports a sticky fault.
            self.driver.wait_for_device()

    def reset(self) -> None:
        with self._streams_lock:
            self._streams.clear()  # Or `synchronize` would wait for one that has hung.

    def counters(self) -> Mapping[str, float]:
        return {"modules_built": self.modules.built, "modules_from_cache": self.modules.cached}

    def dlpack_device(self) -> tuple[int, int] | None:
        return self.driver.dlpack_device()

    def import_buffer(self, data: int, byte_offset: int, size: int) -> DeviceBuffer | None:
        return DeviceBuffer(data + byte_offset, size) if self.dlpack_device() else None

    def export_buffer(self, buffer: DeviceBuffer) -> tuple[int, int] | None:
        return (buffer.handle, 0) if self.dlpack_device() else None
