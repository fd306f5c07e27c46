"""xlapy's `Driver` for one GPU, on the calls of `DriverApi`."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from xlapy.backend import DeviceCode, DeviceDescription, Driver, KernelLaunch, OutOfMemoryError
from xlapy.ir import Array
from xlapy_cuda.driver import ALIGNMENT, OUT_OF_MEMORY, DriverApi, DriverError, Grid, Handle
from xlapy_cuda.options import CudaOptions
from xlapy_cuda.staging import Staging

_DLPACK_CUDA = 2
_Arguments = Sequence[tuple[int, int]]


class CudaDriver(Driver):
    """A block of memory is its address. A module is the driver's, with its functions by name."""

    def __init__(self, api: DriverApi, ordinal: int, options: CudaOptions) -> None:
        self.api, self._ordinal, self._options = api, ordinal, options
        properties = api.properties(ordinal)
        self.description = DeviceDescription(properties.name, properties.memory_bytes, ALIGNMENT)
        self._context = api.open_context(ordinal)
        with self.active():
            self._staging = Staging(api)
        # At exit the driver frees everything, and may already have.
        weakref.finalize(self, _close, api, ordinal, self._context, self._staging).atexit = False

    @contextmanager
    def active(self) -> Iterator[None]:
        self.api.push_context(self._context)
        try:
            yield
        finally:
            self.api.pop_context()

    def allocate(self, size: int) -> int:
        try:
            return self.api.allocate(size)
        except DriverError as error:
            if error.name == OUT_OF_MEMORY:
                raise OutOfMemoryError(size) from None
            raise

    def free(self, memory: int) -> None:
        self.api.free(memory)

    def copy_in(self, memory: int, data: Array) -> None:
        self._staging.copy_in(memory, data)

    def copy_out(self, memory: int, offset: int, data: Array) -> None:
        self._staging.copy_out(data, memory + offset)

    def copy_within(self, target: int, source: int, size: int) -> None:
        self._staging.run(partial(self.api.copy_within, target, source, size))

    def fill(self, memory: int, byte: int, size: int) -> None:
        self._staging.run(partial(self.api.fill, memory, byte, size))

    def load(self, code: DeviceCode) -> Handle:
        module, functions = self.api.load_module(code.image, code.kernels)
        return module, dict(zip(code.kernels, functions))

    def unload(self, module: Handle) -> None:
        self.api.unload_module(module[0])

    def create_queue(self) -> Handle:
        return self.api.create_stream()

    def destroy_queue(self, queue: Handle) -> None:
        self.api.destroy_stream(queue)

    def launch(
        self, queue: Handle, module: Handle, launch: KernelLaunch, arguments: _Arguments
    ) -> None:
        self.api.launch(*_grid(module, launch, arguments), queue)

    def wait(self, queue: Handle) -> None:
        self.api.synchronize_stream(queue)

    def record_event(self, queue: Handle) -> Handle:
        return self.api.record_event(queue)

    def event_is_done(self, event: Handle) -> bool:
        return self.api.event_is_done(event)

    def wait_for_event(self, event: Handle) -> None:
        self.api.synchronize_event(event)

    def seconds_between(self, start: Handle, end: Handle) -> float:
        return self.api.seconds_between(start, end)

    def queue_after(self, queue: Handle, event: Handle) -> None:
        self.api.wait_event(queue, event)

    def destroy_event(self, event: Handle) -> None:
        self.api.destroy_event(event)

    def record(self, module: Handle, launches: Sequence[tuple[KernelLaunch, _Arguments]]) -> Handle:
        if not self._options.graphs:
            return None
        return self.api.create_graph([_grid(module, *each) for each in launches])

    def replay(self, queue: Handle, recording: Handle) -> None:
        self.api.launch_graph(recording, queue)

    def destroy_recording(self, recording: Handle) -> None:
        self.api.destroy_graph(recording)

    def dlpack_device(self) -> tuple[int, int] | None:
        return (_DLPACK_CUDA, self._ordinal) if self._options.mode == "gpu" else None

    def wait_for_device(self) -> None:
        self.api.synchronize_context()


def _grid(module: Handle, launch: KernelLaunch, arguments: _Arguments) -> Grid:
    addresses = [address + offset for address, offset in arguments]
    return module[1][launch.kernel], launch.tasks, launch.threads, addresses


def _close(api: DriverApi, ordinal: int, context: Handle, staging: Staging) -> None:
    with suppress(DriverError):
        api.push_context(context)
        with suppress(DriverError):  # A ruined context refuses everything.
            staging.close()
        api.pop_context()
        api.close_context(ordinal)
