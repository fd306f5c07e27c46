"""`DriverApi` with no GPU: kernels compiled for the host, under the real driver's rules.

Work on a stream is put off until something waits for it. That is the worst that a real device may
do, so memory that is freed or refilled too early gives an error or a wrong value on every run.
"""

from __future__ import annotations

import bisect
import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from attrs import define, field

from xlapy.ir import Array
from xlapy_cuda.driver import ALIGNMENT, OUT_OF_MEMORY, DriverError, Grid, Handle, Properties

if TYPE_CHECKING:
    from xlapy.codegen import LoadedObject

MAX_BLOCKS = 2**31 - 1
MAX_THREADS = 1024
MAX_PARAMETER_BYTES = 4096

_GridFunction = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)
_INVALID_VALUE = "CUDA_ERROR_INVALID_VALUE"
_ILLEGAL_ADDRESS = "CUDA_ERROR_ILLEGAL_ADDRESS"
_GUARD_BYTE = 0xDB


class _Heap:
    """Live allocations. Each is followed by guard bytes, which show a write past its end."""

    def __init__(self, capacity: int | None = None) -> None:
        self._room = capacity
        self._starts: list[int] = []
        self._blocks: dict[int, Array] = {}

    def allocate(self, size: int) -> int:
        if size <= 0:
            raise DriverError(_INVALID_VALUE, "allocating no bytes")
        if self._room is not None:
            if size > self._room:
                raise DriverError(OUT_OF_MEMORY, "cuMemAlloc")
            self._room -= size
        raw = np.empty(size + 2 * ALIGNMENT, np.uint8)
        block = raw[-raw.ctypes.data % ALIGNMENT :][: size + ALIGNMENT]
        block[size:] = _GUARD_BYTE
        bisect.insort(self._starts, block.ctypes.data)
        self._blocks[block.ctypes.data] = block
        return int(block.ctypes.data)

    def free(self, address: int) -> None:
        if address not in self._blocks:
            raise DriverError(_INVALID_VALUE, "freeing memory that is not allocated")
        self._starts.remove(address)
        size = self._blocks.pop(address).size - ALIGNMENT
        if self._room is not None:
            self._room += size

    def holds(self, address: int, size: int = 0) -> bool:
        """Whether the range lies in one allocation, whose guard bytes are whole."""
        position = bisect.bisect_right(self._starts, address)
        if not position:
            return False
        start = self._starts[position - 1]
        block = self._blocks[start]
        inside = address + size <= start + block.size - ALIGNMENT
        return inside and bool((block[-ALIGNMENT:] == _GUARD_BYTE).all())


#: An address, and the heap that must hold it.
_Place = tuple[_Heap, int]


@define(eq=False)
class _Context:
    memory: _Heap
    pinned: _Heap = field(factory=_Heap)
    streams: list[_Stream] = field(factory=list)
    #: The name of the fault that has ruined it, if any.
    fault: str | None = None
    users: int = 0


@define(eq=False)
class _Stream:
    context: _Context
    pending: deque[Callable[[], object]] = field(factory=deque)


@define(eq=False)
class _Event:
    stream: _Stream
    time: float | None = None


@define(eq=False)
class _Module:
    context: _Context
    code: LoadedObject | None


@define(eq=False)
class _Graph:
    context: _Context
    #: For each launch, the memory that it needs and its work. None once the graph is destroyed.
    nodes: list[tuple[list[tuple[_Heap, int, int]], Callable[[], None]]] | None
    #: Its latest launch, behind which the next one is ordered on any stream.
    launched: _Event | None = None


class EmulatedDriver:
    def __init__(self, devices: int, memory_bytes: int) -> None:
        self._devices, self._memory_bytes = devices, memory_bytes
        self._contexts: dict[int, _Context] = {}
        self._thread = threading.local()
        self._lock = threading.RLock()

    def device_count(self) -> int:
        return self._devices

    def properties(self, ordinal: int) -> Properties:
        return Properties(f"emulated GPU {ordinal}", self._memory_bytes)

    def architecture(self, ordinal: int) -> int:
        return 90  # The newest that `arch` can name.

    def open_context(self, ordinal: int) -> Handle:
        context = self._contexts.setdefault(ordinal, _Context(_Heap(self._memory_bytes)))
        context.users += 1
        return context

    def close_context(self, ordinal: int) -> None:
        self._contexts[ordinal].users -= 1
        if not self._contexts[ordinal].users:
            self._contexts.pop(ordinal).fault = "CUDA_ERROR_CONTEXT_IS_DESTROYED"

    def push_context(self, context: Handle) -> None:
        self._thread.__dict__.setdefault("stack", []).append(context)

    def pop_context(self) -> None:
        self._thread.stack.pop()

    def _current(self, call: str, *owned: _Stream | _Module | _Graph) -> _Context:
        stack: list[_Context] = getattr(self._thread, "stack", [])
        if not stack:
            raise DriverError("CUDA_ERROR_INVALID_CONTEXT", call)
        if stack[-1].fault:
            raise DriverError(stack[-1].fault, call)
        if any(each.context is not stack[-1] for each in owned):
            raise DriverError("CUDA_ERROR_INVALID_HANDLE", call)
        return stack[-1]

    def _advance(self, stream: _Stream, until: _Event | None = None) -> None:
        with self._lock:
            while stream.pending and not stream.context.fault and not (until and until.time):
                stream.pending.popleft()()

    def synchronize_context(self) -> None:
        for stream in list(self._current("cuCtxSynchronize").streams):
            self._advance(stream)
        self._current("cuCtxSynchronize")

    def allocate(self, size: int) -> int:
        with self._lock:
            return self._current("cuMemAlloc").memory.allocate(size)

    def free(self, address: int) -> None:
        with self._lock:
            self._current("cuMemFree").memory.free(address)

    def allocate_pinned(self, size: int) -> int:
        with self._lock:
            return self._current("cuMemHostAlloc").pinned.allocate(size)

    def free_pinned(self, address: int) -> None:
        with self._lock:
            self._current("cuMemFreeHost").pinned.free(address)

    def _submit(
        self,
        call: str,
        stream: _Stream,
        ranges: Sequence[tuple[_Heap, int, int]],
        work: Callable[[], object],
    ) -> None:
        """Queue work on memory that must be allocated both when it starts and when it ends."""
        context = self._current(call, stream)

        def run() -> None:
            for action in (work, None):
                if not all(heap.holds(address, size) for heap, address, size in ranges):
                    context.fault = _ILLEGAL_ADDRESS
                    return
                if action:
                    action()

        stream.pending.append(run)

    def _copy(self, call: str, stream: _Stream, size: int, target: _Place, source: _Place) -> None:
        ranges = [(*target, size), (*source, size)]
        with self._lock:
            if not all(heap.holds(address, size) for heap, address, _ in ranges):
                raise DriverError(_INVALID_VALUE, call)
        self._submit(call, stream, ranges, lambda: ctypes.memmove(target[1], source[1], size))

    def copy_in(self, target: int, source: int, size: int, stream: Handle) -> None:
        ends = (stream.context.memory, target), (stream.context.pinned, source)
        self._copy("cuMemcpyHtoDAsync", stream, size, *ends)

    def copy_out(self, target: int, source: int, size: int, stream: Handle) -> None:
        ends = (stream.context.pinned, target), (stream.context.memory, source)
        self._copy("cuMemcpyDtoHAsync", stream, size, *ends)

    def copy_within(self, target: int, source: int, size: int, stream: Handle) -> None:
        ends = (stream.context.memory, target), (stream.context.memory, source)
        self._copy("cuMemcpyDtoDAsync", stream, size, *ends)

    def fill(self, target: int, byte: int, size: int, stream: Handle) -> None:
        ranges = [(stream.context.memory, target, size)]
        self._submit("cuMemsetD8Async", stream, ranges, lambda: ctypes.memset(target, byte, size))

    def create_stream(self) -> Handle:
        stream = _Stream(self._current("cuStreamCreate"))
        stream.context.streams.append(stream)
        return stream

    def destroy_stream(self, stream: Handle) -> None:
        self._advance(stream)
        self._current("cuStreamDestroy", stream).streams.remove(stream)

    def synchronize_stream(self, stream: Handle) -> None:
        self._advance(stream)
        self._current("cuStreamSynchronize", stream)

    def wait_event(self, stream: Handle, event: Handle) -> None:
        self._submit("cuStreamWaitEvent", stream, (), lambda: self._advance(event.stream, event))

    def record_event(self, stream: Handle) -> Handle:
        event = _Event(stream)
        self._submit(
            "cuEventRecord", stream, (), lambda: setattr(event, "time", time.perf_counter())
        )
        return event

    def destroy_event(self, event: Handle) -> None:
        self._current("cuEventDestroy", event.stream)

    def event_is_done(self, event: Handle) -> bool:
        self.synchronize_event(event)  # Or a loop that polls would never end.
        return True

    def synchronize_event(self, event: Handle) -> None:
        self._advance(event.stream, event)
        self._current("cuEventSynchronize", event.stream)

    def seconds_between(self, start: Handle, end: Handle) -> float:
        if start.time is None or end.time is None:
            raise DriverError("CUDA_ERROR_NOT_READY", "cuEventElapsedTime")
        return float(end.time - start.time)

    def load_module(self, image: bytes, kernels: Sequence[str]) -> tuple[Handle, list[Handle]]:
        from xlapy.codegen import LoadedObject  # Here, so that listing backends loads no LLVM.

        code = LoadedObject(image, kernels)
        module = _Module(self._current("cuModuleLoadDataEx"), code)
        return module, [(module, _GridFunction(code.address(name))) for name in kernels]

    def unload_module(self, module: Handle) -> None:
        self._current("cuModuleUnload", module)
        module.code = None

    def launch(
        self, function: Handle, blocks: int, threads: int, addresses: Sequence[int], stream: Handle
    ) -> None:
        call = "cuLaunchKernel"
        self._submit(call, stream, *self._kernel(call, function, blocks, threads, addresses))

    def _kernel(
        self, call: str, function: Handle, blocks: int, threads: int, addresses: Sequence[int]
    ) -> tuple[list[tuple[_Heap, int, int]], Callable[[], None]]:
        module, run_grid = function
        context = self._current(call, module)
        within_limits = 1 <= blocks <= MAX_BLOCKS and 1 <= threads <= MAX_THREADS
        if not within_limits or 8 * len(addresses) > MAX_PARAMETER_BYTES:
            raise DriverError(_INVALID_VALUE, call)
        arguments = (ctypes.c_void_p * len(addresses))(*addresses)

        def run() -> None:
            if module.code is None or run_grid(arguments, blocks, threads):
                context.fault = "CUDA_ERROR_LAUNCH_FAILED"

        return [(context.memory, address, 0) for address in addresses], run

    def create_graph(self, grids: Sequence[Grid]) -> Handle:
        nodes = [self._kernel("cuGraphAddKernelNode", *each) for each in grids]
        return _Graph(self._current("cuGraphInstantiate"), nodes)

    def launch_graph(self, graph: Handle, stream: Handle) -> None:
        self._current("cuGraphLaunch", graph, stream)
        if graph.nodes is None:
            raise DriverError(_INVALID_VALUE, "cuGraphLaunch")
        if graph.launched and graph.launched.stream is not stream:
            self.wait_event(stream, graph.launched)
        for ranges, work in graph.nodes:
            self._submit("cuGraphLaunch", stream, ranges, work)
        graph.launched = self.record_event(stream)

    def destroy_graph(self, graph: Handle) -> None:
        self._current("cuGraphExecDestroy", graph)
        if graph.nodes is None:
            raise DriverError(_INVALID_VALUE, "cuGraphExecDestroy")
        graph.nodes = None
