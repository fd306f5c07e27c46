"""Tells whether memory that is mapped from a file, as `safetensors` gives, has been written to.

In a private mapping, a write swaps the file's page for an anonymous copy. Linux shows which kind
each page is: see `Documentation/admin-guide/mm/pagemap.rst` in its source.
"""

from __future__ import annotations

import mmap
import os
import sys
from pathlib import Path

import numpy as np

_PAGEMAP = "/proc/self/pagemap"
#: An entry's top three bits say that its page is present, is swapped out, and is a file's.
_KIND_SHIFT, _ANONYMOUS_KINDS = 61, (0b100, 0b010)


def is_private_file(address: int, size: int) -> bool:
    """Whether these bytes lie in one private mapping of a file, and `is_unwritten` can tell."""
    if sys.platform != "linux" or not os.access(_PAGEMAP, os.R_OK):
        return False
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, inode, *_ = line.split(maxsplit=5)
        start, end = (int(each, 16) for each in span.split(b"-"))
        if start <= address < end:
            return address + size <= end and permissions.endswith(b"p") and inode != b"0"
    return False


def is_unwritten(address: int, size: int) -> bool:
    first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
    file = os.open(_PAGEMAP, os.O_RDONLY)
    try:
        entries = os.pread(file, 8 * (last - first + 1), 8 * first)
    finally:
        os.close(file)
    kinds = (np.frombuffer(entries, np.uint64) >> _KIND_SHIFT).astype(np.uint8).tobytes()
    return len(kinds) > last - first and not any(each in kinds for each in _ANONYMOUS_KINDS)
