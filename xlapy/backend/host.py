"""A ready-made StreamExecutor for devices that compute in the host's own memory."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from attrs import frozen

from xlapy.backend.errors import BackendError, OutOfMemoryError
from xlapy.backend.executor import DeviceDescription, StreamExecutor
from xlapy.backend.memory import DeviceBuffer, MemoryLedger, MemoryStatistics
from xlapy.ir import Array, TensorType
from xlapy.lazy import lazy

HOST_ALIGNMENT = 64

_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__


def _address_of(array: Array) -> int:
    """`array.ctypes.data` in a tenth of the time: NumPy's C ABI puts it after the object header."""
    return _pointer_at(id(array) + _DATA_FIELD).value


@frozen(eq=False)
class HostBuffer(DeviceBuffer):
    """Host memory at `address`. `handle` is a dense NumPy array, of any dtype, that holds it."""

    address: int

    @property
    def bytes(self) -> Array:
        flat: Array = self.handle.reshape(-1).view(np.uint8)
        return flat

    def view(self, type_: TensorType, offset: int = 0) -> Array:
        """The dense tensor that starts `offset` bytes in. Writing to it writes the buffer."""
        return np.ndarray(type_.shape, type_.dtype, self.bytes, offset)

    def write(self, type_: TensorType, value: Array, offset: int = 0) -> None:
        """Store a result, refusing one that NumPy would silently broadcast or convert."""
        store_result(self.view(type_, offset), value, "the executable")


def store_result(target: Array, value: Array, producer: str) -> None:
    check_result(value, target.shape, target.dtype, producer)
    target[...] = value


def check_result(
    value: object, shape: tuple[int, ...], dtype: np.dtype[Any], producer: str
) -> None:
    if not isinstance(value, np.ndarray | np.generic):
        given = f"a {type(value).__name__}"
    elif value.shape != shape or value.dtype != dtype:
        given = _describe(value.shape, value.dtype)
    else:
        return
    raise BackendError(f"{producer} gave {given} where {_describe(shape, dtype)} was expected")


def _describe(shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


def as_host(buffer: DeviceBuffer) -> HostBuffer:
    if not isinstance(buffer, HostBuffer):
        raise BackendError("this needs a buffer in host memory, from a HostMemoryExecutor")
    return buffer


@cache
def host_memory_bytes() -> int | None:
    """The machine's memory, or the container's limit if that is less."""
    if not hasattr(os, "sysconf"):
        return None
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return physical


class HostMemoryExecutor(StreamExecutor):
    """Gives `HostBuffer`s. Override `description` to name the device or to bound its memory."""

    #: Inputs and constants are read where they lie if aligned to this and to their element.
    borrowed_alignment: ClassVar[int] = 1

    @property
    def description(self) -> DeviceDescription:
        return DeviceDescription("host", host_memory_bytes(), HOST_ALIGNMENT)

    def allocate(self, size: int) -> DeviceBuffer:
        alignment = self.description.alignment
        self._allocations.add(size)
        try:
            block = np.empty(size + alignment, np.uint8)
        except (MemoryError, ValueError):
            self._allocations.remove(size)
            raise OutOfMemoryError(size, None, self.description.name) from None
        start = -_address_of(block) % alignment
        return HostBuffer(block[start : start + size], size, _address_of(block) + start)

    def deallocate(self, buffer: DeviceBuffer) -> None:
        self._allocations.remove(buffer.size)

    def borrow(self, array: Array) -> HostBuffer | None:
        """A buffer, only to be read, on the array's own memory; or None if it needs a copy."""
        if not isinstance(array, np.ndarray):
            return None
        flags = array.flags
        if not (flags.c_contiguous and flags.aligned):
            return None
        address = _address_of(array)
        if address % self.borrowed_alignment:
            return None
        return HostBuffer(array, array.nbytes, address)

    def copy_to_device(self, buffer: DeviceBuffer, data: Array) -> None:
        as_host(buffer).bytes[: data.size] = data

    def copy_from_device(self, buffer: DeviceBuffer, data: Array) -> None:
        data[...] = as_host(buffer).bytes[: data.size]

    def copy_on_device(self, target: DeviceBuffer, source: DeviceBuffer) -> None:
        self.copy_to_device(target, as_host(source).bytes)

    def memset(self, buffer: DeviceBuffer, byte: int) -> None:
        as_host(buffer).bytes.fill(byte)

    def memory_statistics(self) -> MemoryStatistics:
        return self._allocations.statistics()

    @lazy
    def _allocations(self) -> MemoryLedger:
        return MemoryLedger(self.description.memory_bytes, self.description.name)
