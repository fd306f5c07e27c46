"""Arrays to and from TensorProto."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from xlapy.ir import Array
from xlapy.serving.protocol.messages import SCHEMA, Message
from xlapy.serving.servables.interface import STRING
from xlapy.serving.status import Code, ServingError, invalid

MAX_RANK = 32
_NUMBERS = {each.name: each.number for each in SCHEMA.enum_types_by_name["DataType"].values}

#: For each type, its dtype, the field that lists its values, and what that field holds.
_LAYOUTS: dict[int, tuple[np.dtype[Any], str, np.dtype[Any]]] = {
    _NUMBERS[name]: (np.dtype(dtype), field, np.dtype(listed))
    for name, dtype, field, listed in (
        ("DT_FLOAT", np.float32, "float_val", np.float32),
        ("DT_DOUBLE", np.float64, "double_val", np.float64),
        ("DT_HALF", np.float16, "half_val", np.uint16),
        ("DT_BFLOAT16", ml_dtypes.bfloat16, "half_val", np.uint16),
        ("DT_COMPLEX64", np.complex64, "scomplex_val", np.float32),
        ("DT_COMPLEX128", np.complex128, "dcomplex_val", np.float64),
        ("DT_INT8", np.int8, "int_val", np.int8),
        ("DT_INT16", np.int16, "int_val", np.int16),
        ("DT_INT32", np.int32, "int_val", np.int32),
        ("DT_INT64", np.int64, "int64_val", np.int64),
        ("DT_UINT8", np.uint8, "int_val", np.uint8),
        ("DT_UINT16", np.uint16, "int_val", np.uint16),
        ("DT_UINT32", np.uint32, "uint32_val", np.uint32),
        ("DT_UINT64", np.uint64, "uint64_val", np.uint64),
        ("DT_BOOL", np.bool_, "bool_val", np.bool_),
        ("DT_STRING", STRING, "string_val", STRING),
    )
}
_BY_DTYPE = {dtype: number for number, (dtype, _, _) in _LAYOUTS.items()}


def data_type(dtype: np.dtype[Any]) -> int:
    """The protocol's number for a dtype, or 0 if it has none."""
    return _BY_DTYPE.get(dtype, 0)


def from_proto(name: str, tensor: Message, max_bytes: int) -> Array:
    """As in TensorFlow, a list of values that is too short repeats its last one."""
    if tensor.dtype not in _LAYOUTS:
        raise invalid(f"input {name!r} has the unknown or unsupported dtype {tensor.dtype}")
    dtype, field, listed = _LAYOUTS[tensor.dtype]
    declared = tensor.tensor_shape
    if len(dims := declared.dim) > MAX_RANK:
        raise invalid(f"input {name!r} has more than {MAX_RANK} dimensions")
    shape = [dim.size for dim in dims[:]]
    if declared.unknown_rank or min(shape, default=0) < 0:
        raise invalid(f"input {name!r} has a shape that is not fully known: {shape}")
    if math.prod(filter(None, shape)) * dtype.itemsize > max_bytes:
        problem = f"input {name!r} of shape {shape} is over the limit of {max_bytes:,} bytes"
        raise ServingError(Code.RESOURCE_EXHAUSTED, problem)
    size = math.prod(shape)
    if content := tensor.tensor_content:
        if dtype == STRING:
            raise invalid(f"input {name!r} must have its strings in string_val")
        if len(content) != size * dtype.itemsize:
            needed = f"shape {shape} needs {size * dtype.itemsize}"
            raise invalid(f"input {name!r} has {len(content)} bytes of content, and {needed}")
        if dtype == np.bool_:
            return np.frombuffer(content, np.uint8).astype(dtype).reshape(shape)
        return np.frombuffer(content, dtype).reshape(shape)
    try:
        values = np.array(list(getattr(tensor, field)), listed)
        values = values if listed == dtype else values.view(dtype)
    except (OverflowError, ValueError):
        raise invalid(f"input {name!r} has {field} that are not {dtype.name} values") from None
    if values.size > size:
        raise invalid(f"input {name!r} has {values.size} values, and shape {shape} takes {size}")
    if values.size < size:
        last = values[-1:] if values.size else np.full(1, b"" if dtype == STRING else 0, dtype)
        values = np.concatenate([values, np.repeat(last, size - values.size)])
    return values.reshape(shape)


def fill_proto(tensor: Message, name: str, array: Array, as_content: bool = False) -> None:
    if not (number := data_type(array.dtype)):
        problem = f"output {name!r} is {array.dtype.name}, which the protocol cannot carry"
        raise ServingError(Code.UNIMPLEMENTED, problem)
    _, field, listed = _LAYOUTS[number]
    tensor.dtype = number
    tensor.tensor_shape.SetInParent()
    dims = tensor.tensor_shape.dim
    for size in array.shape:
        dims.add().size = size
    if as_content and array.dtype != STRING:
        tensor.tensor_content = array.tobytes()
    else:
        values = array.ravel()
        getattr(tensor, field).extend(
            (values if listed == array.dtype else values.view(listed)).tolist()
        )
