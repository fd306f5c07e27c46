"""DLPack for the float types that NumPy lacks: NumPy sees them as unsigned integers."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from xlapy.ir import ELEMENT_TYPES, Array

CPU_DEVICE = (1, 0)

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

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_capsule(array: Array, **options: Any) -> Any:
    """`array.__dlpack__(**options)`."""
    if array.dtype not in _CODES:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    _type_code(capsule).value = _CODES[array.dtype]
    return capsule


def from_dlpack(tensor: Any) -> Array:
    """`np.from_dlpack(tensor)`."""
    disguised = _AsUnsigned(tensor)
    array = np.from_dlpack(disguised)
    return array.view(_DTYPES.get(disguised.code, array.dtype))


class _AsUnsigned:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.code = _UNSIGNED

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        code = _type_code(capsule)
        self.code = code.value
        if self.code in _DTYPES:
            code.value = _UNSIGNED
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()


def _type_code(capsule: Any) -> ctypes.c_uint8:
    """`DLTensor.dtype.code`, in place."""
    name, pointer = _capsule_name(capsule), ctypes.sizeof(ctypes.c_void_p)
    tensor = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        tensor += 8 + 2 * pointer + 8  # The version, context, deleter and flags come first.
    return ctypes.c_uint8.from_address(tensor + pointer + 8 + 4)  # After data, device and ndim.
