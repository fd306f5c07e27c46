"""Predict requests and replies in JSON, in row and column form."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np

from xlapy.ir import Array
from xlapy.serving.protocol.json_parts import LargeList, stack
from xlapy.serving.protocol.json_text import PIECE_VALUES, dump, excerpt, list_pieces, numbers
from xlapy.serving.servables.interface import STRING, SignatureDef, Tensors
from xlapy.serving.status import invalid

_JSON_TYPES = {
    bool: "Boolean",
    int: "Number",
    float: "Number",
    str: "String",
    bytes: "String",
    list: "Array",
    LargeList: "Array",
    dict: "Object",
    type(None): "Null",
}
_TYPE_NAMES = {"float32": "float", "float64": "double", "float16": "half", "object": "string"}


def read_inputs(document: Mapping[str, Any], signature: SignatureDef) -> Tensors:
    if ("instances" in document) == ("inputs" in document):
        if "inputs" in document:
            raise invalid("Not formatted correctly expecting only one of 'inputs' or 'instances'")
        raise invalid("Missing 'inputs' or 'instances' key")
    if "instances" in document:
        return _read_rows(document["instances"], signature)
    if _is_named(columns := document["inputs"]):
        # TensorFlow Serving ignores other keys here, though not in a row.
        for name in signature.inputs.keys() - columns.keys():
            raise invalid(f"Missing named input: {name} in 'inputs' object.")
    else:
        columns = {_only_input(signature, "inputs is a plain value or list"): columns}
    return {name: to_array(name, columns[name], x.dtype) for name, x in signature.inputs.items()}


def _read_rows(rows: Any, signature: SignatureDef) -> Tensors:
    if not isinstance(rows, list | LargeList):
        raise invalid(f"Expecting 'instances' to be a list, not {excerpt(rows)}")
    if not rows:
        raise invalid("No values in 'instances' array")
    if not _is_named((rows if isinstance(rows, list) else next(rows.parts()))[0]):
        name = _only_input(signature, "instances is a plain list")
        return {name: to_array(name, rows, signature.inputs[name].dtype)}
    if isinstance(rows, list):
        return _read_named_rows(signature, rows, 0)
    return stack(rows, partial(_read_named_rows, signature), len(rows.text))


def _read_named_rows(signature: SignatureDef, rows: list[Any], start: int) -> Tensors:
    specs = signature.inputs
    for index, row in enumerate(rows, start):
        if not isinstance(row, dict):
            raise invalid(f"Expecting object but got {excerpt(row)} at item {index} of 'instances'")
        if row.keys() != specs.keys():
            raise invalid(
                f"Failed to process element: {index} of 'instances' list. Its keys are "
                f"{excerpt(list(row))}, and must be equal to: {','.join(specs)}"
            )
    return {name: to_array(name, [row[name] for row in rows], x.dtype) for name, x in specs.items()}


def _only_input(signature: SignatureDef, found: str) -> str:
    if len(signature.inputs) != 1:
        names = ",".join(signature.inputs)
        raise invalid(f"{found}, but expecting an object with the named inputs {{{names}}}")
    return next(iter(signature.inputs))


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not _is_base64(value)


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def to_array(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """Strict, where NumPy would turn a string, a null or a fraction into a number."""
    shape, items = [], [value]
    while items and isinstance(items[0], list):
        shape.append(size := len(items[0]))
        if set(map(type, items)) != {list} or set(map(len, items)) != {size}:
            odd = next(x for x in items if not isinstance(x, list) or len(x) != size)
            level = f"at level {len(shape) - 1}, expected a list of size {size}"
            raise invalid(f"input {name!r} is ragged: {level} but got {excerpt(odd)}")
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
    if len(items) == 1 and isinstance(large := items[0], LargeList):
        arrays = stack(large, lambda part, _: {name: to_array(name, part, dtype)}, len(large.text))
        return arrays[name].reshape(*shape, *arrays[name].shape)
    if dtype == STRING:
        return np.array([_to_bytes(name, item) for item in items], STRING).reshape(shape)
    is_integer = "int" in dtype.name
    allowed = {bool} if dtype == np.bool_ else {int} if is_integer else {int, float}
    if not set(map(type, items)) <= allowed:
        raise _wrong_type(name, next(x for x in items if type(x) not in allowed), dtype)
    if is_integer and items:
        limits = ml_dtypes.iinfo(dtype)
        for extreme in (min(items), max(items)):
            if not limits.min <= extreme <= limits.max:
                raise invalid(f"input {name!r}: {excerpt(extreme)} is out of range for {dtype}")
    if is_integer or dtype == np.bool_:
        return np.array(items, dtype).reshape(shape)
    try:
        with np.errstate(over="ignore"):
            return np.array(items, np.float64).astype(dtype).reshape(shape)
    except OverflowError:
        raise invalid(f"input {name!r} has an integer that is out of range for {dtype}") from None


def _to_bytes(name: str, item: Any) -> bytes:
    try:
        if _is_base64(item):
            return base64.b64decode(item["b64"] + "=" * (-len(item["b64"]) % 4), validate=True)
        if isinstance(item, str):
            return item.encode()
        if isinstance(item, bytes):
            return item
    except ValueError as error:
        raise invalid(f"input {name!r}: unable to decode {excerpt(item)}: {error}") from None
    raise _wrong_type(name, item, STRING)


def _wrong_type(name: str, item: Any, dtype: np.dtype[Any]) -> Exception:
    return invalid(
        f"input {name!r}: JSON Value: {excerpt(item)} Type: {_JSON_TYPES[type(item)]} "
        f"is not of expected type: {_TYPE_NAMES.get(dtype.name, dtype.name)}"
    )


def write_outputs(outputs: Tensors, as_rows: bool) -> Iterator[bytes]:
    """The text of the reply, in pieces."""
    if as_rows:
        _check_rows(outputs)
    yield b'{"predictions":' if as_rows else b'{"outputs":'
    if len(outputs) == 1:
        yield from write_tensor(*next(iter(outputs.items())))
    elif not as_rows:
        yield from _write_named(outputs)
    else:
        yield from list_pieces(
            min(map(len, outputs.values()), default=0),
            sum(_values(array.shape[1:]) for array in outputs.values()),
            lambda rows: _write_rows({name: array[rows] for name, array in outputs.items()}),
            lambda row: _write_named({name: array[row, ...] for name, array in outputs.items()}),
        )
    yield b"}"


def write_tensor(name: str, array: Array) -> Iterator[bytes]:
    if _values(array.shape) <= PIECE_VALUES:
        yield dump(_to_json(name, array))
    else:
        yield from list_pieces(
            len(array),
            _values(array.shape[1:]),
            lambda rows: dump(_to_json(name, array[rows])),
            lambda row: write_tensor(name, array[row]),
        )


def _values(shape: tuple[int, ...]) -> int:
    """An empty list counts as one."""
    return math.prod(filter(None, shape))


def _write_named(tensors: Tensors) -> Iterator[bytes]:
    yield b"{"
    for index, (name, array) in enumerate(tensors.items()):
        yield b"%b%b:" % (b"," if index else b"", dump(name))
        yield from write_tensor(name, array)
    yield b"}"


def _write_rows(tensors: Tensors) -> bytes:
    template = b"{%b}" % b",".join(dump(name).replace(b"%", b"%%") + b":%b" for name in tensors)
    columns = [row_texts(name, array) for name, array in tensors.items()]
    return b"[%b]" % b",".join([template % row for row in zip(*columns)])


def row_texts(name: str, array: Array) -> list[bytes]:
    if array.dtype == STRING or not array.size:
        return [dump(_to_json(name, array[row, ...])) for row in range(len(array))]
    # It is many times quicker to write all rows at once, and then cut between them.
    end, start = b"]" * (array.ndim - 1), b"[" * (array.ndim - 1)
    text = dump(_to_json(name, array))[1:-1]
    return text.replace(end + b"," + start, end + b"\n" + start).split(b"\n")


def _check_rows(outputs: Tensors) -> None:
    advice = "send 'inputs' in place of 'instances' to get whole tensors"
    rows = None
    for name, array in outputs.items():
        if not array.ndim:
            raise invalid(f"Tensor name: {name} has no shape information: {advice}")
        if rows not in (None, len(array)):
            problem = f"has inconsistent batch size: {len(array)} expecting: {rows}"
            raise invalid(f"Tensor name: {name} {problem}: {advice}")
        rows = len(array)


def _to_json(name: str, array: Array) -> Any:
    if array.dtype.kind == "c":
        raise invalid(f"Failed to write JSON value for tensor type: {array.dtype}; use gRPC")
    if array.dtype != STRING:
        return numbers(array)
    texts = np.empty(array.size, STRING)
    texts[:] = [_to_text(item, name.endswith("_bytes")) for item in array.flat]
    return texts.reshape(array.shape).tolist()


def _to_text(data: bytes, is_binary: bool) -> Any:
    """What is not UTF-8 has no JSON string, so it is sent as binary whatever its name."""
    if not is_binary:
        try:
            return data.decode()
        except UnicodeDecodeError:
            pass
    return {"b64": base64.b64encode(data).decode()}
