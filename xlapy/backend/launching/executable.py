"""Runs a launch list on a `DriverExecutor`."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby

import numpy as np
from attrs import evolve, field, frozen

from xlapy.archive.container import ArchiveError, pack, unpack
from xlapy.backend.errors import BackendError
from xlapy.backend.executable import Executable, ProfileEvent
from xlapy.backend.executor import StreamExecutor
from xlapy.backend.launching.driver import Handle
from xlapy.backend.launching.executor import DriverExecutor
from xlapy.backend.launching.launch_list import (
    DeviceCode,
    KernelLaunch,
    LaunchBranch,
    LaunchList,
    LaunchLoop,
    Slot,
    Steps,
)
from xlapy.backend.launching.recordings import Run, arguments_of
from xlapy.backend.launching.stream import DriverStream, suspecting
from xlapy.backend.memory import DeviceBuffer
from xlapy.backend.stream import Stream
from xlapy.ir import Array
from xlapy.lazy import lazy
from xlapy.stopping import raise_if_stopped

FORMAT_VERSION = 1
_CLASSES = (LaunchList, DeviceCode, KernelLaunch, LaunchLoop, LaunchBranch)
_WRONG_DEVICE = "a launch list runs only on a DriverExecutor"


@frozen(eq=False, slots=False)
class LaunchExecutable(Executable):
    """It belongs to no device: each one that runs it loads the code for itself."""

    launches: LaunchList
    constants: Sequence[Array] = field(default=())
    make_listings: Callable[[], Mapping[str, str]] = dict
    scratch_size: int = field(init=False)

    @scratch_size.default
    def _scratch_size(self) -> int:
        return self.launches.scratch_size

    def serialize(self) -> bytes:
        return pack((FORMAT_VERSION, self.launches, self.constants))

    def serialize_code(self) -> bytes:
        return evolve(self, constants=()).serialize()

    @staticmethod
    def load(data: bytes) -> LaunchExecutable:
        match unpack(data, _CLASSES):
            case int(version), *_ if version > FORMAT_VERSION:
                ours = f"this xlapy reads up to {FORMAT_VERSION}"
                raise ArchiveError(f"its launch list has version {version}, and {ours}")
            case int(), LaunchList() as launches, constants:
                return LaunchExecutable(launches, constants)
        raise ArchiveError("it holds no launch list")

    def listings(self) -> Mapping[str, str]:
        return self.make_listings()

    def load_on(self, executor: StreamExecutor) -> None:
        if not isinstance(executor, DriverExecutor):
            raise BackendError(_WRONG_DEVICE)
        if self.launches.code.kernels:
            with suspecting([]), executor.driver.active():
                executor.modules.get(self, self.launches.code)

    def execute_async(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> None:
        walk = _Walk(self, stream, buffers)
        walk.stream.submit(lambda: walk.follow(self.launches.steps))

    def profile(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> Sequence[ProfileEvent]:
        """One event for each launch, by the device's clock if its driver has events."""
        walk = _TimedWalk(self, stream, buffers)
        stream.run(lambda: walk.stream.submit(lambda: walk.measure(self.launches.steps)))
        return walk.events

    @lazy
    def _grouped(self) -> dict[int, Sequence[Run | LaunchLoop | LaunchBranch]]:
        """Each block of steps that has run, by its id, with its launches gathered into runs."""
        return {}


def _group(steps: Steps) -> Sequence[Run | LaunchLoop | LaunchBranch]:
    grouped: list[Run | LaunchLoop | LaunchBranch] = []
    for _, group in groupby(steps, type):
        members = list(group)
        if launches := tuple(each for each in members if isinstance(each, KernelLaunch)):
            grouped.append(Run(launches))
        grouped += (each for each in members if not isinstance(each, KernelLaunch))
    return grouped


class _Walk:
    """One run. Only a loop or a branch makes the host wait, to read its condition."""

    def __init__(
        self, executable: LaunchExecutable, stream: Stream, buffers: Sequence[DeviceBuffer]
    ) -> None:
        if not isinstance(stream, DriverStream):
            raise BackendError(_WRONG_DEVICE)
        self.executable, self.stream = executable, stream
        self.executor, self.driver = stream.executor, stream.driver
        self.memories = [buffer.handle for buffer in buffers]

    def follow(self, steps: Steps) -> None:
        blocks = self.executable._grouped
        for step in blocks.get(id(steps)) or blocks.setdefault(id(steps), _group(steps)):
            if isinstance(step, Run):
                module = self.executor.modules.get(self.executable, self.executable.launches.code)
                self.stream.modules.add(module)
                self.run(module.handle, step)
            elif isinstance(step, LaunchLoop):
                self.follow(step.condition)
                while self._read(step.predicate, np.uint8):
                    raise_if_stopped()
                    self.follow(step.body)
                    self.follow(step.condition)
            else:
                index = self._read(step.index, np.int32)
                self.follow(step.branches[index if 0 <= index < len(step.branches) else -1])

    def run(self, module: Handle, run: Run) -> None:
        stream, executor = self.stream, self.executor
        may_replay = executor.replays and len(run.launches) > 1
        if may_replay and executor.recordings.replay(stream.queue, module, run, self.memories):
            stream.unfinished.extend(run.labels)
            return
        for launch in run.launches:
            self.launch(module, launch)
            if executor.blocking:
                stream.drain()

    def launch(self, module: Handle, launch: KernelLaunch) -> None:
        self.stream.unfinished.append(launch.label)
        self.driver.launch(self.stream.queue, module, launch, arguments_of(launch, self.memories))

    def _read(self, slot: Slot, dtype: type[np.integer]) -> int:
        self.stream.drain()
        value = np.empty(1, dtype)
        self.driver.copy_out(self.memories[slot[0]], slot[1], value.view(np.uint8))
        return int(value[0])


class _TimedWalk(_Walk):
    def __init__(
        self, executable: LaunchExecutable, stream: Stream, buffers: Sequence[DeviceBuffer]
    ) -> None:
        super().__init__(executable, stream, buffers)
        self.events: list[ProfileEvent] = []
        self._launched: list[KernelLaunch] = []
        #: Before and after each launch: the driver's event, or else the host's time.
        self._marks: list[Handle] = []

    def run(self, module: Handle, run: Run) -> None:
        for launch in run.launches:
            self._launched.append(launch)
            self._mark()
            self.launch(module, launch)
            self._mark()

    def _mark(self) -> None:
        if self.executor.has_events:
            self._marks.append(self.driver.record_event(self.stream.queue))
        else:
            self.stream.drain()
            self._marks.append(time.perf_counter())

    def _seconds(self, start: Handle, end: Handle) -> float:
        has_events = self.executor.has_events
        return float(self.driver.seconds_between(start, end) if has_events else end - start)

    def measure(self, steps: Steps) -> None:
        marks = self._marks
        try:
            self.follow(steps)
            self.stream.drain()
            for launch, start, end in zip(self._launched, marks[::2], marks[1::2]):
                times = self._seconds(marks[0], start), self._seconds(start, end)
                details = {"blocks": launch.tasks, "threads": launch.threads}
                self.events.append(ProfileEvent(launch.kernel, *times, details=details))
        finally:
            for event in marks if self.executor.has_events else ():
                self.executor.lifetimes.destroy_with(
                    self, partial(self.driver.destroy_event, event)
                )
