"""Executable: compiled code, ready to launch."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from attrs import field, frozen

from xlapy.backend.executor import StreamExecutor
from xlapy.backend.memory import DeviceBuffer
from xlapy.backend.stream import Stream
from xlapy.errors import UnsupportedError
from xlapy.instructions.program import Program
from xlapy.ir import Array
from xlapy.lazy import lazy

if TYPE_CHECKING:
    _default = property
else:
    # Unlike a property, it also gives way to a plain assignment in a subclass's `__init__`.
    _default = lazy


@frozen
class ProfileEvent:
    """A span of work on one lane (an engine, a thread), in seconds from the launch's start."""

    name: str
    start: float
    duration: float
    lane: str = "device"
    details: Mapping[str, float | str] = field(factory=dict)


class Executable(ABC):
    """Immutable, and may run on several streams at once.

    `buffers` holds the inputs, the outputs, one buffer per entry of `constants`, and last a scratch
    buffer of `scratch_size` bytes. It may write only the outputs and the scratch, which start
    uninitialised and overlap nothing else. They all stay alive until the work is done.

    The exception is an output in the `aliases` of its program, or of `Compiler.compile_in_place`:
    it is the same buffer as that input.
    """

    def load_on(self, executor: StreamExecutor) -> None:  # noqa: B027
        """Have the device's driver build the code now, so that no run waits for that.

        The runtime calls it once for each device, and counts the time as compiling. It may be
        called again or from several threads, and a run must work without it. `RejectedError` and
        other errors are treated as those of `Compiler.compile`. Raise `BackendUnavailableError`
        if the code is sound, but for another device.
        """

    @abstractmethod
    def execute_async(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> None:
        """Put one run on `stream`."""

    def execute(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> None:
        """Run once, after the stream's earlier work, and return when done."""
        stream.run(lambda: self.execute_async(stream, buffers))

    @_default
    def constants(self) -> Sequence[Array]:
        """What the runtime uploads once for it. By default those of its `program`, if any."""
        program: Program | None = getattr(self, "program", None)
        return program.constant_values if isinstance(program, Program) else ()

    @_default
    def scratch_size(self) -> int:
        """By default the size of its `program`'s arena, if it has one."""
        program: Program | None = getattr(self, "program", None)
        return program.arena.size if isinstance(program, Program) else 0

    def listings(self) -> Mapping[str, str]:
        """Its code as text, by names such as "llvm" and "assembly". Called only on request."""
        return {}

    def profile(self, stream: Stream, buffers: Sequence[DeviceBuffer]) -> Sequence[ProfileEvent]:
        """`execute`, and say where the time went. By default one event, timed on the host."""
        start = time.perf_counter()
        self.execute(stream, buffers)
        return (ProfileEvent("launch", 0.0, time.perf_counter() - start),)

    def serialize(self) -> bytes:
        """Bytes that `Compiler.load_executable` accepts, in any process."""
        raise UnsupportedError(f"{type(self).__name__} cannot be serialised")

    def serialize_code(self) -> bytes:
        """`serialize`, but it may leave out `constants`: the runtime stores those itself, once."""
        return self.serialize()
