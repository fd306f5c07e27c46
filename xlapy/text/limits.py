"""How large and how deep a program may be. docs/formats.md states the same numbers."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from xlapy.errors import LimitError
from xlapy.ir import TensorType, TupleType, Type
from xlapy.ir.sizes import example

#: Regions and calls inside one another, counted together. Also attributes, and tuple types.
MAX_NESTING = 64
MAX_RANK = 32
MAX_TUPLE_MEMBERS = 100_000
#: Ops in the program once every call is inlined.
MAX_OPERATIONS = 5_000_000


@cache
def host_memory() -> int:
    """Bytes of physical memory, or a generous guess where the system does not say."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return 1 << 40


_sizes_allowed: ContextVar[int] = ContextVar("sizes_allowed", default=1)


@contextmanager
def allowing_larger(factor: int) -> Iterator[None]:
    """For a graph that is only studied: its tensors may be this many times the machine's memory."""
    token = _sizes_allowed.set(factor)
    try:
        yield
    finally:
        _sizes_allowed.reset(token)


def check_size(type_: Type) -> None:
    """Refuse a type that could never be held, before anything tries to allocate it."""
    if isinstance(type_, TupleType):
        for member in type_.members:
            check_size(member)
    elif isinstance(type_, TensorType):
        if type_.rank > MAX_RANK:
            raise LimitError(f"a tensor has {type_.rank} axes; the limit is {MAX_RANK}")
        # An empty tensor's other axes count too: strides and index ranges are built from them.
        extent = math.prod(filter(None, map(example, type_.shape))) * type_.element.itemsize
        if extent > host_memory() * _sizes_allowed.get():
            raise LimitError(
                f"{type_} spans {extent:,} bytes, more than this machine's"
                f" {host_memory():,} bytes of memory"
            )
