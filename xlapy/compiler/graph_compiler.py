"""Calls a vendor's graph compiler, and saves the partition if that crashes or hangs."""

from __future__ import annotations

import contextlib
import os
import shlex
import tempfile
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
from xlapy.errors import LimitError, UnsupportedError, XlapyError
from xlapy.ir import Function
from xlapy.text import print_module


def compile_graph(
    backend: Backend, compiler: Compiler, function: Function, aliases: Mapping[int, int]
) -> Code:
    try:
        return _compile(backend, compiler, function, aliases)
    except (UnsupportedError, LimitError, OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise BackendError(f"{describe_exception(error)}; {_save(function, backend)}") from error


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


def _save(function: Function, backend: Backend) -> str:
    try:
        text = print_module(function)
        folder = os.environ.get("XLAPY_REPRODUCERS") or None
        if folder:
            os.makedirs(folder, exist_ok=True)
        handle, path = tempfile.mkstemp(".mlir", "xlapy-partition-", folder)
        with open(handle, "w", encoding="utf-8") as file:
            file.write(text)
    except (OSError, XlapyError) as error:
        return f"the partition could not be saved ({error})"
    command = ["xlapy", "run", "--random", "--backend", backend.spec, path]
    return f"to reproduce it: {shlex.join(command)}"
