"""Reads a file of MLIR text with its large constants lifted out, so that it is never held whole."""

from __future__ import annotations

import binascii
import os
import re
from collections.abc import Iterator, Mapping
from typing import IO

from xlapy.ir import Array
from xlapy.ir.mapping import MIN_MAPPED_BYTES, store

#: A resource's data starts with its alignment, as a 32-bit number.
RESOURCE_HEADER = 4
_LITERAL = re.compile(rb'(?:dense<|(?P<resource>: ))"0x(?=[0-9A-Fa-f]{%d})' % MIN_MAPPED_BYTES)
#: Small, since the search starts again after each constant.
_READ_BYTES = 4 * MIN_MAPPED_BYTES
#: Each read overlaps the last by more than a match, so that no constant falls between two.
_OVERLAP = MIN_MAPPED_BYTES + 16
_MARK = re.compile(r'("0x[0-9A-Fa-f]*)(#[0-9]+)"')


def lift_literals(file: IO[bytes]) -> tuple[bytes, dict[str, Array]]:
    """The text with a short mark for the digits of each large constant, and the data by mark."""
    if not file.seekable():
        return file.read(), {}
    kept, lifted = bytearray(), dict[str, Array]()
    while chunk := file.read(_READ_BYTES):
        if not (found := _LITERAL.search(chunk)):
            back = _OVERLAP if len(chunk) == _READ_BYTES else 0
            kept += chunk[: len(chunk) - back]
            file.seek(-back, os.SEEK_CUR)
            continue
        end = found.end() + (2 * RESOURCE_HEADER if found["resource"] else 0)
        kept += chunk[:end]
        first = file.tell() - len(chunk) + end
        size = sum(map(len, _digits(file, first)))
        try:
            data = store(size // 2, map(binascii.unhexlify, _digits(file, first)))
        except ValueError:
            file.seek(first)  # The parser says what is wrong, and where.
        else:
            lifted[mark := f"#{len(lifted)}"] = data
            kept += mark.encode()
            file.seek(first + size)
    return bytes(kept), lifted


def restore_literals(text: str, lifted: Mapping[str, Array]) -> str:
    """For text that is kept as it stands, such as a vendor's own attribute."""
    return _MARK.sub(
        lambda x: f'{x[1]}{lifted[x[2]].data.hex().upper()}"' if x[2] in lifted else x[0], text
    )


def _digits(file: IO[bytes], start: int) -> Iterator[bytes]:
    """Up to the closing quote."""
    file.seek(start)
    while chunk := file.read(_READ_BYTES):
        digits, is_closed, _ = chunk.partition(b'"')
        yield digits
        if is_closed:
            return
