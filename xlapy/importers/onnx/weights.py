"""ONNX's element types and stored tensors, inside the file or beside it."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.lfs import refuse_lfs_pointer_at
from xlapy.importers.onnx.message import ModelFile
from xlapy.ir import ELEMENT_TYPES, Array, ElementType
from xlapy.ir.mapping import store_from
from xlapy.ir.weights import hold

#: By the numbers of `TensorProto.DataType`.
_ELEMENT_NAMES = {
    1: "f32",
    11: "f64",
    10: "f16",
    16: "bf16",
    14: "complex<f32>",
    15: "complex<f64>",
    9: "i1",
    26: "i2",
    22: "i4",
    3: "i8",
    5: "i16",
    6: "i32",
    7: "i64",
    25: "ui2",
    21: "ui4",
    2: "ui8",
    4: "ui16",
    12: "ui32",
    13: "ui64",
    17: "f8E4M3FN",
    18: "f8E4M3FNUZ",
    19: "f8E5M2",
    20: "f8E5M2FNUZ",
    24: "f8E8M0FNU",
    23: "f4E2M1FN",
    27: "f6E2M3FN",
    28: "f6E3M2FN",
}
_CODES = {name: code for code, name in _ELEMENT_NAMES.items()}


def element_of(code: int) -> ElementType:
    if code == onnx.TensorProto.STRING:
        raise UnsupportedError("string tensors are not supported")
    if code not in _ELEMENT_NAMES:
        raise UnsupportedError(f"the ONNX element type {code} is not known")
    return ELEMENT_TYPES[_ELEMENT_NAMES[code]]


def code_of(element: ElementType) -> int:
    return _CODES[element.name]


def read_tensor(tensor: onnx.TensorProto, file: ModelFile | None) -> Array:
    """A frozen array. External data must lie beside the model's `file`."""
    try:
        element, shape = element_of(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise XlapyError(f"its shape {list(shape)} has a negative size")
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            array = numpy_helper.to_array(tensor)
        else:
            bits = 8 if element.is_bool else element.bits
            data = _read_external(tensor, file, (math.prod(shape) * bits + 7) // 8)
            if bits < 8:
                packed = onnx.TensorProto(data_type=tensor.data_type, dims=shape)
                packed.raw_data = data.tobytes()
                array = numpy_helper.to_array(packed)
            else:
                array = data.view(element.dtype).reshape(shape)
    except XlapyError as error:
        raise type(error)(f"the tensor {tensor.name!r}: {error}") from None
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise XlapyError(f"the data of the tensor {tensor.name!r} is damaged: {error}") from None
    # Generated code relies on each boolean being 0 or 1.
    array = np.asarray(array.view(np.uint8) != 0 if element.is_bool else array.view(element.dtype))
    return hold(array)


def read_sparse_tensor(tensor: onnx.SparseTensorProto, file: ModelFile | None) -> Array:
    values, indices = read_tensor(tensor.values, file), read_tensor(tensor.indices, file)
    try:
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (ValueError, IndexError, MemoryError) as error:
        raise XlapyError(f"the sparse tensor {tensor.values.name!r} is damaged: {error}") from None
    return hold(dense)


def _read_external(tensor: onnx.TensorProto, model: ModelFile | None, size: int) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset") or 0)
    if model is None:
        raise XlapyError(f"its data is in the file {location!r}, so load the model by its path")
    if (data := model.lifted.get(location)) is not None:
        if data.size != size:
            raise ValueError(f"its shape needs {size} bytes, but it has {data.size}")
        return data
    path = model.path
    file = _beside(path, location)
    if not file.is_file():
        raise XlapyError(f"its external data file {location!r} is missing from {path.parent}")
    refuse_lfs_pointer_at(file)
    model.external.add(file)
    with file.open("rb") as stream:
        if int(entries.get("length") or size) != size:
            raise XlapyError(f"its shape needs {size} bytes, but its length is {entries['length']}")
        if offset < 0 or offset + size > file.stat().st_size:
            raise XlapyError(f"{file} is truncated: it needs bytes {offset} to {offset + size}")
        return store_from(stream, [range(offset, offset + size)])[0]


def _beside(model: Path, location: str) -> Path:
    """The file that `location` names, which may not lie outside the model's folder."""
    relative = Path(location.replace("\\", "/"))
    # Before Python 3.13, Path.resolve raises a RuntimeError for a loop of links.
    file = Path(os.path.realpath(model.parent / relative))
    # A download cache links a model and its weights into one store, so that folder counts too.
    folders = (model.parent.resolve(), model.resolve().parent)
    if (
        relative.is_absolute()
        or ".." in relative.parts
        or not any(map(file.is_relative_to, folders))
    ):
        raise XlapyError(f"its external data {location!r} points outside the model's folder")
    if file.is_symlink():
        raise XlapyError(f"its external data {location!r} is a loop of symbolic links")
    return file
