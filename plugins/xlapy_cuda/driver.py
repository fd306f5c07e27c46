"""The part of the CUDA driver API that the backend uses, from a GPU or from the emulator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from attrs import frozen

from xlapy.backend import DeviceError

#: A context, stream, event, module, function or graph. Only its driver knows what it is.
Handle: TypeAlias = Any
#: One launch: a function, its numbers of blocks and of threads, and the addresses that it takes.
Grid: TypeAlias = tuple[Handle, int, int, Sequence[int]]

OUT_OF_MEMORY = "CUDA_ERROR_OUT_OF_MEMORY"
#: What the driver's allocations are aligned to.
ALIGNMENT = 256


class DriverError(DeviceError):
    """`name` is the driver's own, and `during` says what was asked of it."""

    def __init__(self, name: str, during: str) -> None:
        super().__init__(name, during)
        self.name = name
        self.during = during

    def __str__(self) -> str:
        return f"{self.name} in {self.during}"


@frozen
class Properties:
    name: str
    memory_bytes: int


class DriverApi(Protocol):
    """Every call after `open_context` acts on the calling thread's current context.

    Addresses are integers. Copies, fills and launches only join a stream, so their memory must
    stay as it is until the stream has passed them. A fault in a kernel is reported by some later
    call, and then by every call on that context.
    """

    def device_count(self) -> int: ...
    def properties(self, ordinal: int) -> Properties: ...
    def architecture(self, ordinal: int) -> int:
        """The compute capability, as the number in `sm_86`."""

    def open_context(self, ordinal: int) -> Handle: ...
    def close_context(self, ordinal: int) -> None: ...
    def push_context(self, context: Handle) -> None: ...
    def pop_context(self) -> None: ...
    def synchronize_context(self) -> None: ...

    def allocate(self, size: int) -> int: ...
    def free(self, address: int) -> None: ...
    def allocate_pinned(self, size: int) -> int: ...
    def free_pinned(self, address: int) -> None: ...
    def copy_in(self, target: int, source: int, size: int, stream: Handle) -> None: ...
    def copy_out(self, target: int, source: int, size: int, stream: Handle) -> None: ...
    def copy_within(self, target: int, source: int, size: int, stream: Handle) -> None: ...
    def fill(self, target: int, byte: int, size: int, stream: Handle) -> None: ...

    def create_stream(self) -> Handle: ...
    def destroy_stream(self, stream: Handle) -> None: ...
    def synchronize_stream(self, stream: Handle) -> None: ...
    def wait_event(self, stream: Handle, event: Handle) -> None: ...

    def record_event(self, stream: Handle) -> Handle: ...
    def destroy_event(self, event: Handle) -> None: ...
    def event_is_done(self, event: Handle) -> bool: ...
    def synchronize_event(self, event: Handle) -> None: ...
    def seconds_between(self, start: Handle, end: Handle) -> float: ...

    def load_module(self, image: bytes, kernels: Sequence[str]) -> tuple[Handle, list[Handle]]:
        """The module, and the function for each name."""

    def unload_module(self, module: Handle) -> None: ...
    def launch(
        self, function: Handle, blocks: int, threads: int, addresses: Sequence[int], stream: Handle
    ) -> None: ...

    def create_graph(self, grids: Sequence[Grid]) -> Handle:
        """An executable graph that runs these in order. Their arguments are copied."""

    def launch_graph(self, graph: Handle, stream: Handle) -> None: ...
    def destroy_graph(self, graph: Handle) -> None:
        """If it has been launched, that still runs."""
