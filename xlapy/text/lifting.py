"""Reads a file of MLIR text with its large constants lifted out, so that it is never held whole."""

from __future__ import annotations

import binascii
import re
from collections.abc import Iterator
from typing import IO

from xlapy.ir import Array
from xlapy.ir.mapping import CHUNK_BYTES, MIN_MAPPED_BYTES, store

#: A resource's data starts with its alignment, as a 32-bit number.
RESOURCE_HEADER = 4
_LITERAL = re.compile(rb'(?:dense<|(?P<resource>: ))"0x(?=[0-9A-Fa-f]{%d})' % MIN_MAPPED_BYTES)


def lift_literals(file: IO[bytes]) -> tuple[bytes, dict[str, Array]]:
    """The text with a short mark for the digits of each large constant, and the data by mark."""
    kept, lifted = bytearray(), dict[str, Array]()
    while chunk := file.read(CHUNK_BYTES):
        if not (file.seekable() and (found := _LITERAL.search(chunk))):
            kept += chunk
            continue
        kept += chunk[: found.end()]
        start = file.tell() - len(chunk) + found.end()
        first = start + (2 * RESOURCE_HEADER if found["resource"] else 0)
        size = sum(map(len, _digits(file, first)))
        try:
            data = store(size // 2, map(binascii.unhexlify, _digits(file, first)))
        except ValueError:
            file.seek(start)  # The parser says what is wrong, and where.
        else:
            lifted[mark := f"#{len(lifted)}"] = data
            kept += mark.encode()
            file.seek(first + size)
    return bytes(kept), lifted


def _digits(file: IO[bytes], start: int) -> Iterator[bytes]:
    """Up to the closing quote."""
    file.seek(start)
    while chunk := file.read(CHUNK_BYTES):
        digits, is_closed, _ = chunk.partition(b'"')
        yield digits
        if is_closed:
            return
