"""Keeps large arrays in private files, so that they take memory only while they are being read.

A user's own file is never mapped: rewriting it would change the array, and truncating it would
crash the process. Its bytes are copied to a temporary file that has no name.
"""

from __future__ import annotations

import ctypes
import io
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import IO, Any

import numpy as np

from xlapy.ir.alignment import aligned_empty
from xlapy.ir.types import Array
from xlapy.threads import map_copies

#: Anything smaller is not worth a file.
MIN_MAPPED_BYTES = 1 << 16
#: How much of a mapped array a loop reads before it gives the pages back.
CHUNK_BYTES = 1 << 22
#: What passes through a buffer on its way to a file does so in pieces that stay in the cache.
PIECE_BYTES = 1 << 18
#: Linux's MADV_POPULATE_WRITE. Kernels before 5.14 refuse it, which does no harm.
_POPULATE_WRITE = 23
#: A quarter of the mappings that Linux allows a process by default.
_MAX_MAPPINGS = 1 << 14


@cache
def _libc() -> ctypes.CDLL:
    # Python's own `mmap` keeps a descriptor open for each mapping, and a process has only 1,024.
    libc, pointer, size, number = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = pointer, size, number, number, number, ctypes.c_long
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes, libc.madvise.argtypes = (pointer, size), (pointer, size, number)
    return libc


class _Mapping:
    def __init__(self, file: IO[bytes], size: int) -> None:
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise OSError("the file cannot be mapped")
        self.span = address, size
        interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}
        self.__array_interface__ = interface
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
        _mappings.add(self)


_mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()
_frozen: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def owner_of(array: Array) -> Array:
    """The array that it is a view of, or else itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def freeze(array: Array) -> Array:
    """Make read-only an array whose memory nothing else refers to."""
    owner = owner_of(array)
    owner.flags.writeable = array.flags.writeable = False
    _frozen[id(owner)] = owner
    return array


def is_frozen(array: Array) -> bool:
    """Whether it can never change. A user's read-only array can: they may switch the flag back."""
    owner = owner_of(array)
    # NumPy unpickles an array as a writable view of `bytes`.
    is_sealed = isinstance(owner.base, bytes | _Mapping) and not owner.flags.writeable
    return is_sealed or id(owner) in _frozen


def store(size: int, pieces: Iterable[Any]) -> Array:
    """Read-only bytes, from buffers whose sizes add up to `size`. With no room on disk, in RAM."""
    if size >= MIN_MAPPED_BYTES and len(_mappings) < _MAX_MAPPINGS:
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            os.posix_fallocate(file.fileno(), 0, size)
            mapping = _Mapping(file, size)
        except (OSError, AttributeError):
            pass
        else:
            with file:
                for piece in pieces:
                    file.write(piece)
            return np.asarray(mapping)
    data, start = aligned_empty([size]), 0
    for piece in pieces:
        data[start : (start := start + len(piece))] = np.frombuffer(piece, np.uint8)
    return freeze(data)


def store_from(stream: io.BufferedIOBase, spans: Sequence[range]) -> list[Array]:
    """The bytes of a file at each range of positions."""
    reading = threading.Lock()

    def pieces(span: range) -> Iterator[memoryview]:
        buffer = np.empty(min(len(span), PIECE_BYTES), np.uint8).data
        for start in span[::PIECE_BYTES]:
            piece = buffer[: span.stop - start]
            with reading:
                stream.seek(start)
                if stream.readinto(piece) < len(piece):
                    raise OSError("the file was cut short while it was being read")
            yield piece

    return map_copies(lambda span: store(len(span), pieces(span)), spans, sum(map(len, spans)))


def populate(array: Array) -> None:
    """Get the pages of a new array in one system call, which costs half as much as their faults."""
    if sys.platform == "linux" and array.nbytes >= MIN_MAPPED_BYTES:
        before = array.ctypes.data % mmap.PAGESIZE
        _libc().madvise(array.ctypes.data - before, before + array.nbytes, _POPULATE_WRITE)


def evict(array: Array) -> None:
    """Give back the memory of a mapped array. Reading it again brings the pages back."""
    if isinstance(mapping := owner_of(array).base, _Mapping):
        _libc().madvise(*mapping.span, mmap.MADV_DONTNEED)


def flat_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def chunks(array: Array) -> Iterator[Array]:
    """The bytes of a dense array, of which only one chunk need be in memory at a time."""
    flat = flat_bytes(array)
    for start in range(0, flat.size, CHUNK_BYTES):
        yield flat[start : start + CHUNK_BYTES]
        evict(array)
