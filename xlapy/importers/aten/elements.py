"""PyTorch's dtypes as element types, and its tensors in host memory as arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from xlapy.errors import UnsupportedError
from xlapy.ir import ELEMENT_TYPES, Array, ElementType

#: NumPy, with ml_dtypes, has the same names for them. Its 4-bit types are not packed, as these are.
DTYPES = {
    element: getattr(torch, element.dtype.name)
    for element in ELEMENT_TYPES.values()
    if hasattr(torch, element.dtype.name) and (element.bits >= 8 or element.is_bool)
}
_ELEMENTS = {dtype: element for element, dtype in DTYPES.items()}


def element_of(dtype: torch.dtype) -> ElementType:
    if dtype not in _ELEMENTS:
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    return _ELEMENTS[dtype]


class _Memory:
    """Shows NumPy a dense tensor's bytes, and keeps them alive.

    `Tensor.numpy` would lack bf16, count as a write, and forbid resizing the tensor for good.
    """

    __slots__ = ("__array_interface__", "_storage")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (tensor.nbytes,),
            "data": (tensor.const_data_ptr(), False),
        }


def array_of(tensor: torch.Tensor) -> Array:
    """Its values, on the same memory if it is contiguous and on the CPU. Only read them."""
    dtype = element_of(tensor.dtype).dtype
    if tensor.is_meta:
        raise UnsupportedError("a tensor on the device 'meta' has no data")
    # The gradient of an op such as `sgn` is a tensor of zeros that has no memory.
    if not tensor.numel() or tensor._is_zerotensor():
        return np.zeros(tensor.shape, dtype)
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return np.ndarray(tensor.shape, dtype, np.asarray(_Memory(tensor)))


def tensor_of(array: Any) -> torch.Tensor:
    """A tensor on the memory of a writable array."""
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    dtype = getattr(torch, array.dtype.name)
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(dtype).detach()
