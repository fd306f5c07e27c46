"""Promises of a device that shares its memory with other libraries through DLPack."""

from __future__ import annotations

import gc
from typing import Any

import numpy as np

import xlapy
from xlapy.errors import UnsupportedError
from xlapy.ir import Array, TensorType
from xlapy.runtime import Device, DeviceArray
from xlapy.runtime.dlpack import tensor_in
from xlapy_conformance.interface.execution import compiled_samples, require_right
from xlapy_conformance.interface.properties import Subject, require


class _Foreign:
    """Stands for another library's tensor: an array of ours, less its first `skipped` elements."""

    def __init__(self, array: DeviceArray, skipped: int = 0) -> None:
        self._array, self._skipped = array, skipped

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options, copy=False)
        if self._skipped:
            tensor_in(capsule).byte_offset += self._skipped * self._array.dtype.itemsize
            tensor_in(capsule).shape[0] -= self._skipped
        return capsule


def _ramp(subject: Subject, length: int, start: int = 0) -> Array:
    return ((np.arange(length) + start) % 101).astype(subject.element.dtype)


def dlpack(subject: Subject) -> None:
    device = Device(subject.backend)
    if device.dlpack_device is None:
        raise UnsupportedError("it shares no memory of its own: see StreamExecutor.dlpack_device")
    aligned = max(device.executor.description.alignment // subject.element.dtype.itemsize, 1)
    values = _ramp(subject, 3 * aligned + 5)
    whole = device.put(values)
    for skipped in (0, 1, aligned):
        borrowed = device.borrow(_Foreign(whole, skipped))
        # A driver may be unable to start a buffer inside another.
        require(borrowed is not None or skipped, "it did not import a buffer that it had exported")
        is_right = borrowed is None or np.array_equal(borrowed.copy(), values[skipped:])
        require(is_right, f"a buffer imported {skipped} element(s) in holds other values")

    borrowed = device.borrow(_Foreign(whole))
    assert borrowed is not None
    changed = _ramp(subject, values.size, 7)
    device.transfer_manager.to_device(device.executor, changed, whole.buffer)
    require(np.array_equal(borrowed, changed), "an exported and imported buffer is only a copy")
    del whole
    gc.collect()
    device.close()
    other = device.empty(TensorType.of(values))
    device.executor.memset(other.buffer, 0xEE)
    require(np.array_equal(borrowed, changed), "an exported buffer did not outlive its array")

    for case, run in compiled_samples(subject, device=device):
        donating = xlapy.compile(case.function, fallback=False, donate=[0], device=device)
        theirs = [device.put(each) for each in case.arguments]
        for program in (run, donating):
            require_right(subject, case, program(*map(_Foreign, theirs)), "on imported buffers")
            is_unchanged = all(map(np.array_equal, theirs, case.arguments))
            require(is_unchanged, "a program wrote to an imported buffer")
