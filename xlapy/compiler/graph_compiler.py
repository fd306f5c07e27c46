"""Calls a vendor's graph compiler, and saves the partition if that crashes or hangs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from xlapy.backend import (
    Backend,
    BackendError,
    Compiler,
    OutOfMemoryError,
    RejectedError,
)
from xlapy.backend.compiler import compile_whole
from xlapy.backend.errors import describe_exception
from xlapy.backend.partition import Code, checked_executable
from xlapy.compiler.guarded_compile import compile_elsewhere
from xlapy.compiler.reproducers import save_partition
from xlapy.errors import LimitError, UnsupportedError
from xlapy.ir import Function


def compile_graph(
    backend: Backend, compiler: Compiler, function: Function, aliases: Mapping[int, int]
) -> Code:
    try:
        return _compile(backend, compiler, function, aliases)
    except (UnsupportedError, LimitError, OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        reproducer = save_partition(function, backend.spec)
        raise BackendError(f"{describe_exception(error)}; {reproducer}") from error


def _compile(
    backend: Backend, compiler: Compiler, function: Function, aliases: Mapping[int, int]
) -> Code:
    timeout = compiler.compile_timeout
    job = function, aliases
    match None if timeout is None else compile_elsewhere(backend, compiler, job, timeout):
        case "compiled", code, constants, scratch_size:
            executable = checked_executable(compiler.load_executable(code))
            # So that it is whole for whoever looks at this stage, unless its class forbids that.
            with contextlib.suppress(AttributeError):
                object.__setattr__(executable, "constants", constants)
                object.__setattr__(executable, "scratch_size", scratch_size)
            return Code(executable, constants, scratch_size)
        case "rejected", reason, place:
            raise RejectedError(reason, None if place is None else function.nodes[place])
        case "unsupported", reason:
            raise UnsupportedError(reason)
        case "failed", reason:
            raise BackendError(reason)
    return Code.of(compile_whole(compiler, *job))
