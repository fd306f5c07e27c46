"""A compiled program: one module of kernels, and the steps that launch them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from attrs import evolve, field, frozen

from xlapy import Executable
from xlapy.backend import (
    BackendError,
    DeviceBuffer,
    ProfileEvent,
    Stream,
    pack,
    raise_if_stopped,
    unpack,
)
from xlapy.ir import Array
from xlapy_cuda.driver import Driver, Handle
from xlapy_cuda.executor import CudaExecutor
from xlapy_cuda.steps import BranchStep, LaunchStep, LoopStep, Steps
from xlapy_cuda.stream import CudaStream


@frozen(eq=False, slots=False)
class CudaExecutable(Executable):
    """It belongs to no device: each one that runs it loads `image` for itself."""

    steps: Steps
    kernels: tuple[str, ...]
    image: bytes
    scratch_size: int = field()
    constants: Sequence[Array] = field()
    make_listings: Callable[[], Mapping[str, str]] = dict

    def serialize(self) -> bytes:
        return pack((self.steps, self.kernels, self.image, self.scratch_size, self.constants))

    def serialize_code(self) -> bytes:
        return evolve(self, constants=()).serialize()

    @staticmethod
    def load(data: bytes) -> CudaExecutable:
        return CudaExecutable(*unpack(data, (LaunchStep, LoopStep, BranchStep)))

    def execute_async(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> None:
        cuda = _as_cuda(stream)
        cuda.submit(lambda _: _Run(self, cuda, buffers).follow(self.steps))

    def profile(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> Sequence[ProfileEvent]:
        """One event for each launch, timed by the GPU's own clock."""
        cuda, events = _as_cuda(stream), list[ProfileEvent]()

        def run(driver: Driver) -> None:
            timed = _TimedRun(self, cuda, buffers)
            timed.follow(self.steps)
            cuda.drain(driver)
            events.extend(timed.events(driver))

        cuda.run(lambda: cuda.submit(run))
        return events

    def listings(self) -> Mapping[str, str]:
        return self.make_listings()


def _as_cuda(stream: Stream) -> CudaStream:
    if not isinstance(stream, CudaStream):
        raise BackendError("a cuda executable runs only on a stream of a cuda device")
    return stream


class _Run:
    """Walks the steps. Only a loop or a branch makes the host wait, to read its condition."""

    def __init__(
        self, executable: CudaExecutable, stream: CudaStream, buffers: Sequence[DeviceBuffer]
    ) -> None:
        assert isinstance(stream.executor, CudaExecutor)
        self.stream, self.addresses = stream, [buffer.handle for buffer in buffers]
        names = executable.kernels
        loaded = stream.executor.functions(executable, executable.image, names) if names else ()
        self.functions = dict(zip(names, loaded))

    def follow(self, steps: Steps) -> None:
        for step in steps:
            if isinstance(step, LaunchStep):
                self.launch(step)
            elif isinstance(step, LoopStep):
                self.follow(step.condition)
                while self._read(step.predicate, np.uint8):
                    raise_if_stopped()
                    self.follow(step.body)
                    self.follow(step.condition)
            else:
                index = self._read(step.index, np.int32)
                self.follow(step.branches[index if 0 <= index < len(step.branches) else -1])

    def launch(self, step: LaunchStep) -> None:
        addresses = [self.addresses[number] + offset for number, offset in step.slots]
        function = self.functions[step.kernel]
        self.stream.launch(step.label, function, step.blocks, step.threads, addresses)

    def _read(self, slot: tuple[int, int], dtype: type[np.integer]) -> int:
        self.stream.drain(self.stream.context.driver)
        value = np.empty(1, dtype)
        source = DeviceBuffer(self.addresses[slot[0]] + slot[1], value.nbytes)
        self.stream.executor.copy_from_device(source, value.view(np.uint8))
        return int(value[0])


class _TimedRun(_Run):
    def __init__(
        self, executable: CudaExecutable, stream: CudaStream, buffers: Sequence[DeviceBuffer]
    ) -> None:
        super().__init__(executable, stream, buffers)
        self.marks: list[tuple[LaunchStep, Handle, Handle]] = []

    def launch(self, step: LaunchStep) -> None:
        driver = self.stream.context.driver
        start = driver.record_event(self.stream.handle)
        super().launch(step)
        self.marks.append((step, start, driver.record_event(self.stream.handle)))

    def events(self, driver: Driver) -> list[ProfileEvent]:
        events = [
            ProfileEvent(
                step.kernel,
                driver.seconds_between(self.marks[0][1], start),
                driver.seconds_between(start, end),
                details={"blocks": step.blocks, "threads": step.threads},
            )
            for step, start, end in self.marks
        ]
        for _, start, end in self.marks:
            driver.destroy_event(start)
            driver.destroy_event(end)
        return events
