"""The container of everything that xlapy saves: a header, a JSON index, and aligned blobs.

The header has the digest of the index, and the index has that of each blob.
"""

from __future__ import annotations

import hashlib
import io
import json
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import metadata
from typing import Any, BinaryIO

import numpy as np

from xlapy.archive import version_1
from xlapy.archive.encoding import Decoder, Encoder, digest_of
from xlapy.errors import XlapyError
from xlapy.ir import Array, aligned_empty, weights
from xlapy.ir.mapping import chunks, freeze

MAGIC = b"\x89XLAPY\r\n"
FORMAT_VERSION = 2
#: The first release that reads `FORMAT_VERSION`. Every later format keeps it at the same place.
_FIRST_READER = b"0.2.0"
_ALIGNMENT = 64
#: The magic, the version, the size of the whole, and the size and digest of the index.
_HEADER = struct.Struct("<8sIQQ64s")
#: From version 2 on, the index starts with the first reader, padded with spaces to this size.
_READER_SIZE = 16
_DAMAGED = "it was altered or damaged: its {} does not match its checksum"


class ArchiveError(XlapyError):
    """Saved data is truncated, altered, or made for something else."""


def pieces(tree: Any, blobs: Mapping[str, Array]) -> Iterator[bytes | memoryview]:
    """An archive of what an `Encoder` made, in pieces that take little memory."""
    sizes = [[digest, blob.size] for digest, blob in blobs.items()]
    content = json.dumps({"blobs": sizes, "value": tree}, separators=(",", ":"))
    index = _FIRST_READER.ljust(_READER_SIZE) + content.encode()
    start = _HEADER.size + len(index)
    size = sum(each + -each % _ALIGNMENT for each in (start, *[x.size for x in blobs.values()]))
    yield _HEADER.pack(MAGIC, FORMAT_VERSION, size, len(index), digest_of(index).encode())
    yield index + bytes(-start % _ALIGNMENT)
    for blob in blobs.values():
        yield from (chunk.data for chunk in chunks(blob))
        yield bytes(-blob.size % _ALIGNMENT)


def pack(value: Any) -> bytes:
    """Numbers, strings, bytes, arrays, tuples, dicts, graphs and attrs values as checked bytes."""
    encoder = Encoder()
    return b"".join(pieces(encoder.encode(value), encoder.blobs))


def unpack(
    data: bytes | Array,
    classes: Iterable[type] = (),
    missing: Callable[[str], Array] | None = None,
) -> Any:
    """The inverse of `pack`. Lists come back as tuples, and arrays are read-only.

    `classes` are the attrs classes and enums that it may hold besides the IR's. `missing` gives
    any blob that is stored elsewhere.
    """
    return read(io.BytesIO(data.data if isinstance(data, np.ndarray) else data), classes, missing)


def read(
    file: BinaryIO, classes: Iterable[type] = (), missing: Callable[[str], Array] | None = None
) -> Any:
    """`unpack` of a whole file. No later change to the file can reach the result."""
    version, index = _read_index(file)
    try:
        content = json.loads(index)
        blobs = {}
        for digest, size in content["blobs"]:
            blobs[digest] = read_blob(file, size, digest, version)
            _skip_padding(file, "data")

        def fetch(digest: str) -> Array:
            return blobs[digest] if digest in blobs or missing is None else missing(digest)

        decoder, tree = Decoder(fetch, classes), content["value"]
        return decoder.decode(version_1.migrate(tree, decoder.fields_of) if version == 1 else tree)
    except ArchiveError:
        raise
    except (XlapyError, LookupError, TypeError, ValueError, AttributeError, RecursionError) as why:
        raise ArchiveError(f"another version of xlapy or of the backend wrote it ({why})") from None


def read_blob(file: BinaryIO, size: int, digest: str, version: int = FORMAT_VERSION) -> Array:
    """The next `size` bytes, checked, on the memory of any equal weights that are held already."""
    blob = aligned_empty([size])
    file.readinto(blob.data)  # type: ignore[attr-defined]
    freeze(blob)
    found = hashlib.sha256(blob.data).hexdigest() if version == 1 else weights.digest(blob)
    if found != digest:
        raise ArchiveError(_DAMAGED.format("data"))
    return weights.share(blob)


def _skip_padding(file: BinaryIO, part: str) -> None:
    if any(file.read(-file.tell() % _ALIGNMENT)):
        raise ArchiveError(_DAMAGED.format(part))


def _read_index(file: BinaryIO) -> tuple[int, bytes]:
    """The format version and the JSON. The file is left at the first blob."""
    actual = file.seek(0, io.SEEK_END)
    file.seek(0)
    head = file.read(_HEADER.size)
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise ArchiveError("it is not in xlapy's compiled format")
    if len(head) < _HEADER.size:
        raise ArchiveError(f"it is truncated to {len(head)} bytes")
    _, version, size, index_size, checksum = _HEADER.unpack(head)
    if version > FORMAT_VERSION:
        reader = file.read(_READER_SIZE).strip()
        is_stated = reader != _FIRST_READER and reader.replace(b".", b"").isdigit()
        needed = f"xlapy {reader.decode()} or later" if is_stated else "a newer xlapy"
        ours = f"xlapy {metadata.version('xlapy')} reads up to {FORMAT_VERSION}"
        raise ArchiveError(f"its format version is {version}, and {ours}: it needs {needed}")
    if actual < size:
        raise ArchiveError(f"it is truncated to {actual:,} of its {size:,} bytes")
    if actual > size:
        raise ArchiveError(f"it was altered: it has {actual:,} bytes instead of {size:,}")
    index = file.read(min(index_size, size))
    if not version or digest_of(index).encode() != checksum:
        raise ArchiveError(_DAMAGED.format("index"))
    _skip_padding(file, "index")
    return version, index if version == 1 else index[_READER_SIZE:]
