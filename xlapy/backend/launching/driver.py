"""Driver: the few calls through which xlapy reaches a device that launches kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from xlapy.backend.executor import DeviceDescription
from xlapy.backend.launching.launch_list import DeviceCode, KernelLaunch
from xlapy.ir import Array

#: A block of memory, a module, a queue, an event or a recording. Only its driver looks inside.
Handle: TypeAlias = Any
#: For each of a kernel's parameters, a block of memory and a byte offset into it.
Arguments: TypeAlias = Sequence[tuple[Handle, int]]


class Driver(ABC):
    """One open device. Set `description`, and write the seven abstract methods.

    Any thread may call any method, but only one at a time uses a queue. No size is 0, and nothing
    is freed while work needs it. Any exception becomes a `DeviceError` that names the work.
    """

    description: DeviceDescription
    #: The most bytes in one block, if that is less than the whole memory.
    largest_allocation: int | None = None
    #: With the device's name, all that a built binary depends on besides its code.
    version: str = ""

    @abstractmethod
    def allocate(self, size: int) -> Handle:
        """Raises `OutOfMemoryError` or `MemoryError` if there is no room."""

    @abstractmethod
    def free(self, memory: Handle) -> None: ...

    @abstractmethod
    def copy_in(self, memory: Handle, data: Array) -> None:
        """Copy a dense uint8 vector to the block's start, and return when that is done."""

    @abstractmethod
    def copy_out(self, memory: Handle, offset: int, data: Array) -> None:
        """Fill `data` from `offset` bytes into the block, and return when that is done."""

    @abstractmethod
    def load(self, code: DeviceCode) -> Handle:
        """A module that is ready to launch. If it does not build, raise the compiler's log."""

    @abstractmethod
    def launch(
        self, queue: Handle, module: Handle, launch: KernelLaunch, arguments: Arguments
    ) -> None:
        """Put a kernel on the queue, to run after its earlier work. It need not have started."""

    @abstractmethod
    def wait(self, queue: Handle) -> None:
        """Return when the queue's work is done, or raise its fault."""

    def active(self) -> AbstractContextManager[object]:
        """Every other call is made inside this. It may make a context current on the thread."""
        return nullcontext()

    def create_queue(self) -> Handle:
        """One for each stream. By default None: the device's only queue, which all threads use."""
        return None

    def destroy_queue(self, queue: Handle) -> None:
        return None

    def unload(self, module: Handle) -> None:
        return None

    def copy_within(self, target: Handle, source: Handle, size: int) -> None:
        """Between the starts of two blocks. It returns when done. By default through the host."""
        staged = np.empty(size, np.uint8)
        self.copy_out(source, 0, staged)
        self.copy_in(target, staged)

    def fill(self, memory: Handle, byte: int, size: int) -> None:
        self.copy_in(memory, np.full(size, byte, np.uint8))

    # Built binaries: write both or neither.

    def binary(self, module: Handle) -> bytes | None:
        """What `load` built, for the compile cache. It must leave no kernel to be built later."""
        return None

    def load_binary(self, code: DeviceCode, binary: bytes) -> Handle:
        """`load`, from what `binary` gave in any process. If it raises, `load` is called."""
        raise NotImplementedError

    # Events: write the first four or none. With none, the host waits for queues and times them.

    def record_event(self, queue: Handle) -> Handle | None:
        """A mark that is done when the queue's work so far is."""
        return None

    def event_is_done(self, event: Handle) -> bool:
        raise NotImplementedError

    def wait_for_event(self, event: Handle) -> None:
        raise NotImplementedError

    def seconds_between(self, start: Handle, end: Handle) -> float:
        """By the device's clock. Both events are done."""
        raise NotImplementedError

    def queue_after(self, queue: Handle, event: Handle) -> None:
        """Hold the queue's later work until the event is done. By default the host waits."""
        self.wait_for_event(event)

    def destroy_event(self, event: Handle) -> None:
        return None

    # Recordings, such as CUDA graphs. With them, the handles of memory must be hashable.

    def record(
        self, module: Handle, launches: Sequence[tuple[KernelLaunch, Arguments]]
    ) -> Handle | None:
        """These launches, in order, as one piece of work. Nothing runs. None if it cannot."""
        return None

    def replay(self, queue: Handle, recording: Handle) -> None:
        raise NotImplementedError

    def destroy_recording(self, recording: Handle) -> None:
        """Unlike anything else that is destroyed, it may still be on a queue."""
        return

    # Sharing memory with other libraries: write both or neither.

    def dlpack_device(self) -> tuple[int, int] | None:
        """DLPack's type and number of the device, if a block's handle is its address."""
        return None

    def wait_for_device(self) -> None:
        """Return when all work on the device is done, that of other libraries too."""
        return
