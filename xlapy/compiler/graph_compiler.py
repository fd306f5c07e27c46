"""Calls a vendor's graph compiler, and saves the partition if that crashes or hangs."""

from __future__ import annotations

import os
import shlex
import tempfile

from xlapy.backend import BackendError, Executable, OutOfMemoryError, RejectedError
from xlapy.backend.errors import describe_exception
from xlapy.compiler.guarded_compile import compile_elsewhere
from xlapy.compiler.restored import restore_executable
from xlapy.compiler.target import Target
from xlapy.errors import LimitError, UnsupportedError, XlapyError
from xlapy.ir import Function
from xlapy.text import print_module


def compile_graph(target: Target, function: Function) -> Executable:
    try:
        return _compile(target, function)
    except (UnsupportedError, LimitError, OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise BackendError(f"{describe_exception(error)}; {_save(function, target)}") from error


def _compile(target: Target, function: Function) -> Executable:
    timeout = target.compiler.compile_timeout
    match None if timeout is None else compile_elsewhere(target, function, timeout):
        case "compiled", code, constants, scratch_size:
            return restore_executable(target, code, constants, scratch_size)
        case "rejected", reason, place:
            raise RejectedError(reason, None if place is None else function.nodes[place])
        case "unsupported", reason:
            raise UnsupportedError(reason)
        case "failed", reason:
            raise BackendError(reason)
    return target.compiler.compile(function)


def _save(function: Function, target: Target) -> str:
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
    command = ["xlapy", "run", "--random", "--backend", target.name, path]
    return f"to reproduce it: {shlex.join(command)}"
