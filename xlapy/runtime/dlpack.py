"""DLPack for what NumPy lacks: the narrow float types, and a device's memory.

NumPy makes every capsule, and its fields are then corrected. So the deleter is NumPy's, in C, and
is safe on any thread and while Python exits.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from attrs import frozen

from xlapy.ir import ELEMENT_TYPES, Array, TensorType, element_type

CPU_DEVICE = (1, 0)
_VERSION = (1, 1)
#: The values of `DLDeviceType` that the host can read: its own, pinned, and managed memory.
_HOST_TYPES = (1, 3, 11, 13)
#: What names the default stream of CUDA and of ROCm. Other devices have no streams in DLPack.
_DEFAULT_STREAMS = {2: 1, 10: 0}
_IS_COPIED = 1 << 1

#: The values of `DLDataTypeCode`, in dlpack.h.
_UNSIGNED = 1
_NAMES = {
    4: "bf16",
    7: "f8E3M4",
    8: "f8E4M3",
    9: "f8E4M3B11FNUZ",
    10: "f8E4M3FN",
    11: "f8E4M3FNUZ",
    12: "f8E5M2",
    13: "f8E5M2FNUZ",
    14: "f8E8M0FNU",
}
_DTYPES = {code: ELEMENT_TYPES[name].dtype for code, name in _NAMES.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_KIND_CODES = {"i": 0, "u": _UNSIGNED, "f": 2, "c": 5, "b": 6}
#: By code and bits.
_ALL_DTYPES = {
    (_CODES.get(dtype) or _KIND_CODES[dtype.kind], 8 * dtype.itemsize): dtype
    for dtype in (each.dtype for each in ELEMENT_TYPES.values())
    if dtype in _CODES or dtype.isbuiltin == 1
}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """`DLTensor`, which is also the start of a `DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _versioned(capsule: Any) -> _Versioned | None:
    if (name := _capsule_name(capsule)) != b"dltensor_versioned":
        return None
    return _Versioned.from_address(_capsule_pointer(capsule, name))


def tensor_in(capsule: Any) -> _Tensor:
    """In place."""
    if (managed := _versioned(capsule)) is None:
        return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if managed.major != _VERSION[0]:
        raise BufferError(f"its capsule is of DLPack {managed.major}, not {_VERSION[0]}")
    tensor: _Tensor = managed.tensor
    return tensor


def to_capsule(array: Array, **options: Any) -> Any:
    """`array.__dlpack__(**options)`."""
    if array.dtype not in _CODES:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    tensor_in(capsule).code = _CODES[array.dtype]
    return capsule


def from_dlpack(tensor: Any) -> Array:
    """`np.from_dlpack(tensor)`. One on a device is asked for a copy on the host."""
    disguised = _AsUnsigned(tensor)
    array = np.from_dlpack(disguised)
    return array.view(_DTYPES.get(disguised.code, array.dtype))


class _AsUnsigned:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.code = _UNSIGNED

    def __dlpack__(self, **options: Any) -> Any:
        if (device_of(self._tensor) or CPU_DEVICE)[0] not in _HOST_TYPES:
            options["dl_device"] = CPU_DEVICE
        capsule = self._tensor.__dlpack__(**options)
        self.code = tensor_in(capsule).code
        if self.code in _DTYPES:
            tensor_in(capsule).code = _UNSIGNED
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()


def device_of(tensor: Any) -> tuple[int, int] | None:
    """None for what has no one device, such as a number or a sharded array."""
    try:
        type_, number = tensor.__dlpack_device__()
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return None
    return int(type_), int(number)


@frozen
class Borrowed:
    """A dense tensor on a device."""

    type: TensorType
    data: int
    byte_offset: int
    #: It is never marked as used, so its own destructor calls the deleter.
    capsule: object


def borrow(tensor: Any) -> Borrowed | None:
    """It is ready on the device's default stream. None if it is not dense, or will not be lent."""
    place = device_of(tensor)
    stream = place and _DEFAULT_STREAMS.get(place[0])
    try:
        try:
            capsule = tensor.__dlpack__(stream=stream, max_version=_VERSION)
        except TypeError:  # It is older than DLPack 1.0.
            capsule = tensor.__dlpack__(stream=stream)
        found = tensor_in(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None
    dtype = _ALL_DTYPES.get((found.code, found.bits))
    if dtype is None or found.lanes != 1 or (found.device_type, found.device_id) != place:
        return None
    shape = [found.shape[axis] for axis in range(found.ndim)]
    for axis, size in enumerate(shape) if found.strides and all(shape) else ():
        if size > 1 and found.strides[axis] != math.prod(shape[axis + 1 :]):
            return None
    return Borrowed(TensorType(shape, element_type(dtype)), found.data, found.byte_offset, capsule)


def wants_device_memory(place: tuple[int, int], options: Mapping[str, Any]) -> bool:
    """Whether a consumer that passes these to `__dlpack__` should get memory on that device."""
    if (asked := options.get("dl_device")) is not None:
        return tuple(asked) == place
    # A GPU's libraries all name a stream. NumPy names none, and can read only a copy on the host.
    return place[0] not in _DEFAULT_STREAMS or "stream" in options or options.get("copy") is False


def lend(
    owner: object,
    type_: TensorType,
    place: tuple[int, int],
    memory: tuple[int, int],
    max_version: tuple[int, int] | None,
    *,
    is_copy: bool,
) -> Any:
    """A capsule that holds `owner`. `memory` is the `data` and `byte_offset` of a dense tensor."""
    room = np.empty(type_.dtype.itemsize, np.uint8)
    holder = SimpleNamespace(__array_interface__=room.__array_interface__, held=(room, owner))
    stand_in = np.ndarray(type_.shape, type_.dtype, np.asarray(holder), 0, (0,) * type_.rank)
    # NumPy before 2.1 has no such argument, and a consumer then tries again without it.
    capsule = to_capsule(stand_in, **({"max_version": max_version} if max_version else {}))
    tensor = tensor_in(capsule)
    tensor.device_type, tensor.device_id = place
    tensor.data, tensor.byte_offset = memory if type_.size else (0, 0)
    for axis in range(type_.rank) if tensor.strides else ():
        tensor.strides[axis] = math.prod(type_.shape[axis + 1 :])
    if is_copy and (managed := _versioned(capsule)):
        managed.flags |= _IS_COPIED
    return capsule
