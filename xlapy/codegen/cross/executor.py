"""A StreamExecutor for any processor that can run a small program at the end of a pipe."""

from __future__ import annotations

import threading
import weakref
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from attrs import define, frozen

from xlapy.backend import (
    DeviceBuffer,
    DeviceDescription,
    DeviceError,
    OutOfMemoryError,
    PipeOptions,
    StreamExecutor,
)
from xlapy.child.supervisor import ChildError
from xlapy.codegen.cross import toolchain
from xlapy.codegen.cross.ports import RunnerPort
from xlapy.codegen.cross.runner import Runner
from xlapy.codegen.cross.target import describe_target
from xlapy.ir import Array

_PAGE = 4096
#: After each buffer, for targets whose partial vector loads read whole vectors.
_PADDING = 256


@frozen(eq=False)
class ObjectCode:
    """A program's object. A device keeps it loaded for as long as this lives."""

    content: bytes


@define(eq=False)
class _Pages:
    """Memory that is mapped again when its runner has been replaced."""

    size: int
    runner: Runner | None = None
    address: int = 0
    #: What the host put in them, or None if a program has written them since.
    content: bytes | None = b""


class PipeExecutor(StreamExecutor):
    """Starts the runner on first need, and again after it has died or hung.

    It keeps a copy of what the host uploads, so weights and inputs survive that. Results that
    were still on the device are lost, and reading one says so.
    """

    def __init__(self, options: PipeOptions, port: RunnerPort | None = None) -> None:
        self.options, self.target = options, describe_target(options.compilation)
        self._port = port or toolchain.choose_port(options, self.target)
        self._command = toolchain.start_command(options, self.target)
        self._linker = toolchain.linker_command(options)
        self._lock = threading.Lock()
        self._runner: Runner | None = None
        self._entries: weakref.WeakKeyDictionary[ObjectCode, int] = weakref.WeakKeyDictionary()
        # The garbage collector frees buffers at any point, so they wait here for the lock.
        self._unused: deque[_Pages] = deque()
        self._table = _Pages(_PAGE)
        self._counts: Counter[str] = Counter()

    @property
    def description(self) -> DeviceDescription:
        return DeviceDescription(self.target.triple, self.options.memory, _PAGE)

    @property
    def pid(self) -> int | None:
        """That of the command that runs the runner, while it does."""
        runner = self._runner
        return runner.child.pid if runner and runner.child.is_open else None

    def counters(self) -> Mapping[str, float]:
        return dict(self._counts)

    def allocate(self, size: int) -> DeviceBuffer:
        if size > self.options.memory:
            raise OutOfMemoryError(size, None, self.description.name)
        buffer = self.reserve(size)
        with self._session() as runner:
            self._locate(runner, buffer.handle)
        return buffer

    def reserve(self, size: int) -> DeviceBuffer:
        """A buffer that is mapped on first use, and is no part of the device's main memory."""
        return DeviceBuffer(_Pages(size + _PADDING), size)

    def deallocate(self, buffer: DeviceBuffer) -> None:
        buffer.handle.content = None
        self._unused.append(buffer.handle)

    def copy_to_device(self, buffer: DeviceBuffer, data: Array) -> None:
        pages, content = buffer.handle, data.tobytes()
        with self._session() as runner:
            earlier = pages.content
            runner.write(self._locate(runner, pages), content)
            is_known = earlier is not None or len(content) == buffer.size
            pages.content = content + (earlier or b"")[len(content) :] if is_known else None

    def copy_from_device(self, buffer: DeviceBuffer, data: Array) -> None:
        with self._session() as runner:
            runner.read(self._readable(runner, buffer.handle), data.view(np.uint8).data)

    def reset(self) -> None:
        # Not under the lock, which a hung launch holds.
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.child.interrupt()
            with self._lock:
                runner.child.close()
        super().reset()

    def launch(
        self, code: ObjectCode, buffers: Sequence[DeviceBuffer], written: Collection[int]
    ) -> None:
        """Call a program's entry, and wait. `written` has the positions of what it overwrites."""
        with self._session() as runner:
            addresses = [
                (self._locate if number in written else self._readable)(runner, buffer.handle)
                for number, buffer in enumerate(buffers)
            ]
            if self._table.size < 8 * len(buffers):
                self._unused.append(self._table)
                self._table = _Pages(8 * len(buffers))
            if code not in self._entries:
                self._entries[code] = self._load(runner, code)
            for number in written:
                buffers[number].handle.content = None
            counts = runner.call(self._entries[code], self._locate(runner, self._table), addresses)
            self._counts.update(dict(zip(self._port.counters if self._port else (), counts)))

    @contextmanager
    def _session(self) -> Iterator[Runner]:
        with self._lock:
            try:
                runner = self._runner
                if runner is None or not runner.child.is_open:
                    program = toolchain.build_runner(self.options, self.target, self._port)
                    runner = Runner(self._command, program, self.target, self.options.timeout)
                    self._runner = runner
                    self._entries.clear()
                while self._unused:
                    if (pages := self._unused.popleft()).runner is runner:
                        runner.unmap(pages.address, pages.size)
                yield runner
            except ChildError as error:
                advice = "; if it was only slow, raise the option timeout" * (
                    " hung: " in str(error)
                )
                raise DeviceError(f"{error}{advice}") from None

    def _locate(self, runner: Runner, pages: _Pages) -> int:
        if pages.runner is not runner:
            address = runner.map(pages.size)
            if address is None:
                raise OutOfMemoryError(pages.size, None, self.description.name)
            if pages.content:
                runner.write(address, pages.content)
            pages.runner, pages.address = runner, address
        return pages.address

    def _readable(self, runner: Runner, pages: _Pages) -> int:
        if pages.runner is not runner and pages.content is None:
            raise DeviceError("this result was lost when the device's runner ended")
        return self._locate(runner, pages)

    def _load(self, runner: Runner, code: ObjectCode) -> int:
        pages = _Pages(len(code.content) + _PAGE)
        while True:
            image = toolchain.link_at(self._linker, code.content, self._locate(runner, pages))
            if len(image.content) <= pages.size:
                break
            # The linker added code from a library.
            self._unused.append(pages)
            pages = _Pages(len(image.content) + _PAGE)
        weakref.finalize(code, self._unused.append, pages)
        runner.write(pages.address, image.content)
        if not runner.make_executable(pages.address, pages.size):
            raise DeviceError("the target's system does not let the runner execute loaded code")
        return image.entry
