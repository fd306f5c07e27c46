"""Reads an ONNX file's message, with its large tensors lifted out on the way.

The protobuf library would hold the weights three times: as the file, in the message and as arrays.
So this follows the wire format down to each large tensor, and makes it external data.
"""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import onnx
from attrs import field, frozen
from google.protobuf.message import DecodeError

from xlapy.errors import XlapyError
from xlapy.importers.lfs import refuse_lfs_pointer_at
from xlapy.ir import Array
from xlapy.ir.mapping import MIN_MAPPED_BYTES, store_from

_VARINT, _DELIMITED = 0, 2
#: The bytes of a field of each other wire type.
_FIXED_SIZES = {1: 8, 5: 4}
#: On the wire, each is the little-endian bytes of the elements.
_DATA_FIELDS = {f"onnx.TensorProto.{name}_data" for name in ("raw", "float", "double")}
#: Protobuf's own limit.
_MAX_DEPTH = 100


@frozen(eq=False)
class ModelFile:
    path: Path
    #: The data of each large tensor, by the location that the message now gives for it.
    lifted: dict[str, Array] = field(factory=dict)
    #: The files that its external data has been read from.
    external: set[Path] = field(factory=set)


def read_message(path: Path) -> tuple[onnx.ModelProto, ModelFile]:
    refuse_lfs_pointer_at(path)
    spans: dict[str, range] = {}
    with path.open("rb") as opened:
        stream = opened if opened.seekable() else io.BytesIO(opened.read())
        if not (size := stream.seek(0, io.SEEK_END)):
            raise XlapyError(f"{path} is empty")
        stream.seek(0)
        try:
            data = _without_weights(stream, size, onnx.ModelProto.DESCRIPTOR, spans, 0)
            message = onnx.load_model_from_string(data)
        except DecodeError:
            raise XlapyError(f"{path} is truncated, damaged or not an ONNX model") from None
        return message, ModelFile(path, dict(zip(spans, store_from(stream, [*spans.values()]))))


def _without_weights(
    stream: io.BufferedIOBase, end: int, kind: Any, spans: dict[str, range], depth: int
) -> bytes:
    """The fields up to position `end` of a message that the descriptor `kind` describes.

    `spans` gains the place in the file of each large tensor's data, by its new location.
    """
    kept, external = bytearray(), b""
    while stream.tell() < end:
        key = _read_varint(stream)
        number, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            kept += _varint(key) + _varint(_read_varint(stream))
            continue
        size = _read_varint(stream) if wire_type == _DELIMITED else _FIXED_SIZES.get(wire_type)
        if size is None or stream.tell() + size > end or depth > _MAX_DEPTH:
            raise DecodeError
        large = kind.fields_by_number.get(number) if size >= MIN_MAPPED_BYTES else None
        if large and large.full_name in _DATA_FIELDS:
            # No file has a NUL in its name.
            location = f"\0{len(spans)}"
            spans[location] = range(stream.tell(), stream.seek(size, io.SEEK_CUR))
            moved = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
            moved.external_data.add(key="location", value=location)
            external = moved.SerializeToString()
            continue
        if large and large.message_type:
            body = _without_weights(
                stream, stream.tell() + size, large.message_type, spans, depth + 1
            )
        else:
            body = stream.read(size)
        kept += _varint(key) + (_varint(len(body)) if wire_type == _DELIMITED else b"") + body
    # Last, since a later field overrides an earlier one.
    return bytes(kept + external)


def _read_varint(stream: io.BufferedIOBase) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError


def _varint(value: int) -> bytes:
    shifts = range(0, value.bit_length() or 1, 7)
    return bytes((value >> shift) & 0x7F | (0x80 if value >> shift + 7 else 0) for shift in shifts)
