"""One device: its DRAM, and the driver call that starts a program.

Streams and events are xlapy's own, on worker threads: a launch is work that blocks its stream.
"""

from __future__ import annotations

import mmap
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from xlapy import StreamExecutor
from xlapy.backend import (
    DeviceBuffer,
    DeviceDescription,
    DeviceError,
    MemoryStatistics,
    raise_if_stopped,
)
from xlapy.ir import Array
from xlapy_npu.allocator import ALIGNMENT, Allocator
from xlapy_npu.machine import Config, simulate
from xlapy_npu.machine.simulator import Run

_LINUX_MAP_NORESERVE = 0x4000


def _reserve(size: int) -> Array:
    """The host gives it pages only as they are touched, so a device may be larger than the host."""
    if sys.platform != "linux":
        return np.empty(size, np.uint8)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _LINUX_MAP_NORESERVE), np.uint8)


class NpuExecutor(StreamExecutor):
    """A buffer's handle is its address in DRAM."""

    def __init__(self, options: Config, ordinal: int = 0) -> None:
        self.config = options
        self._name = f"npu {ordinal}"
        self._dram = _reserve(options.memory)
        self._allocator = Allocator(options.memory, self._name)
        #: There is one chip, so launches from different streams take turns.
        self._chip = threading.Lock()
        self._counters: dict[str, float] = defaultdict(int)

    @property
    def description(self) -> DeviceDescription:
        return DeviceDescription(self._name, self.config.memory, ALIGNMENT)

    def allocate(self, size: int) -> DeviceBuffer:
        return DeviceBuffer(self._allocator.take(size), size)

    def deallocate(self, buffer: DeviceBuffer) -> None:
        self._allocator.give_back(buffer.handle)

    def memory_statistics(self) -> MemoryStatistics:
        return self._allocator.statistics()

    def _bytes(self, buffer: DeviceBuffer, size: int) -> Array:
        if size > buffer.size:
            raise DeviceError(f"cannot copy {size:,} bytes: the buffer has {buffer.size:,}")
        return self._dram[buffer.handle : buffer.handle + size]

    def copy_to_device(self, buffer: DeviceBuffer, data: Array) -> None:
        self._bytes(buffer, data.size)[...] = data

    def copy_from_device(self, buffer: DeviceBuffer, data: Array) -> None:
        data[...] = self._bytes(buffer, data.size)

    def copy_on_device(self, target: DeviceBuffer, source: DeviceBuffer) -> None:
        self.copy_to_device(target, self._bytes(source, source.size))

    def memset(self, buffer: DeviceBuffer, byte: int) -> None:
        self._bytes(buffer, buffer.size).fill(byte)

    def launch(self, binary: bytes, buffers: Sequence[DeviceBuffer], trace: bool = False) -> Run:
        """Run to the end, with a window onto each buffer. Raises `FaultError`."""
        windows = [(buffer.handle, buffer.size) for buffer in buffers]
        with self._chip:
            run = simulate(self.config, binary, self._dram, windows, trace, raise_if_stopped)
            # Whatever the schedule, all that a program takes or gives crosses the bus once.
            least_bytes = min(sum(size for _, size in windows[:-1]), sum(run.bytes_moved.values()))
            bound = max(run.matrix_peak_cycles, least_bytes / self.config.bandwidth)
            counts = {
                "cycles": run.cycles,
                "roofline_cycles": round(bound),
                **{f"{engine}_cycles": busy for engine, busy in run.busy_cycles.items()},
                **{f"{engine}_bytes": moved for engine, moved in run.bytes_moved.items()},
            }
            totals = self._counters.copy()
            for name, count in counts.items():
                totals[f"simulated_{name}"] += count
            self._counters = totals
        return run

    def counters(self) -> Mapping[str, float]:
        return dict(self._counters)
