"""The container of everything that xlapy saves: a header, a JSON index, and aligned blobs.

The header has the digest of the index, and the index has that of each blob.
"""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xlapy.archive.encoding import Decoder, Encoder, digest_of
from xlapy.errors import XlapyError
from xlapy.ir import Array, aligned_empty

MAGIC = b"\x89XLAPY\r\n"
FORMAT_VERSION = 1
_ALIGNMENT = 64
#: The magic, the version, the size of the whole, and the size and digest of the index.
_HEADER = struct.Struct("<8sIQQ64s")


class ArchiveError(XlapyError):
    """Saved data is truncated, altered, or made for something else."""


def read_aligned(path: Path) -> Array:
    """A copy of a file, which no later change to the file can reach."""
    with path.open("rb") as file:
        data = aligned_empty([os.fstat(file.fileno()).st_size])
        return data[: file.readinto(data.data)]


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def assemble(tree: Any, blobs: Mapping[str, Array]) -> bytes:
    """An archive of what an `Encoder` made."""
    sizes = [[digest, blob.size] for digest, blob in blobs.items()]
    index = json.dumps({"blobs": sizes, "value": tree}, separators=(",", ":")).encode()
    pieces: list[Any] = [index, bytes(-(_HEADER.size + len(index)) % _ALIGNMENT)]
    for blob in blobs.values():
        pieces += (blob.data, bytes(-blob.size % _ALIGNMENT))
    size = _HEADER.size + sum(map(len, pieces))
    header = _HEADER.pack(MAGIC, FORMAT_VERSION, size, len(index), digest_of(index).encode())
    return b"".join([header, *pieces])


def pack(value: Any) -> bytes:
    """Numbers, strings, bytes, arrays, tuples, dicts, graphs and attrs values as checked bytes."""
    encoder = Encoder()
    return assemble(encoder.encode(value), encoder.blobs)


def unpack(
    data: bytes | Array,
    classes: Iterable[type] = (),
    missing: Callable[[str], Array] | None = None,
) -> Any:
    """The inverse of `pack`. Lists come back as tuples, and arrays are read-only.

    `classes` are the attrs classes that it may hold besides the IR's. `missing` gives any blob
    that is stored elsewhere.
    """
    if not isinstance(data, np.ndarray):
        given, data = data, aligned_empty([len(data)])
        data[...] = np.frombuffer(given, np.uint8)
    index, start = _read_index(data)
    try:
        content = json.loads(index)
        blobs = _read_blobs(data[start:], content["blobs"])

        def fetch(digest: str) -> Array:
            return blobs[digest] if digest in blobs or missing is None else missing(digest)

        return Decoder(fetch, classes).decode(content["value"])
    except ArchiveError:
        raise
    except (
        XlapyError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RecursionError,
    ) as error:
        raise ArchiveError(
            f"another version of xlapy or of the backend wrote it ({error})"
        ) from None


def _read_index(data: Array) -> tuple[bytes, int]:
    """The index, and where the blobs start."""
    head = data[: _HEADER.size].tobytes()
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise ArchiveError("it is not in xlapy's compiled format")
    if len(head) < _HEADER.size:
        raise ArchiveError(f"it is truncated to {len(head)} bytes")
    _, version, size, index_size, digest = _HEADER.unpack(head)
    if version != FORMAT_VERSION:
        raise ArchiveError(f"its format version is {version}; this xlapy reads {FORMAT_VERSION}")
    if data.size < size:
        raise ArchiveError(f"it is truncated to {data.size:,} of its {size:,} bytes")
    if data.size > size:
        raise ArchiveError(f"it was altered: it has {data.size:,} bytes instead of {size:,}")
    start = _padded(_HEADER.size + index_size)
    index = data[_HEADER.size :][:index_size].tobytes()
    if digest_of(index).encode() != digest or data[_HEADER.size + index_size : start].any():
        raise ArchiveError("it was altered or damaged: its index does not match its checksum")
    return index, start


def _read_blobs(rest: Array, sizes: Iterable[tuple[str, int]]) -> dict[str, Array]:
    blobs = {}
    for digest, size in sizes:
        blobs[digest], padding, rest = (
            rest[:size],
            rest[size : _padded(size)],
            rest[_padded(size) :],
        )
        if digest_of(blobs[digest]) != digest or padding.any():
            raise ArchiveError("it was altered or damaged: its data does not match its checksum")
    return blobs
