"""Every use of llvmlite's private API: its lock, and one call that goes round it."""

from __future__ import annotations

import ctypes
import os
import threading
from typing import Any

import llvmlite
from llvmlite.binding import ffi

#: On any other version, code is emitted through the public API, one module at a time.
KNOWN_VERSIONS = ("0.50",)

#: llvmlite holds this re-entrant lock during each of its calls.
llvm_lock: Any = getattr(ffi.lib, "_lock", None) or threading.RLock()

#: A held lock for each call that is inside LLVM without `llvm_lock`, and the gate to join them.
_emitting: set[threading.Lock] = set()
_gate = threading.Lock()


def emit_object(machine: Any, module: Any) -> bytes:
    """May run on several threads at once, if each has its own machine and the module's context."""
    if ".".join(llvmlite.__version__.split(".")[:2]) not in KNOWN_VERSIONS:
        with llvm_lock:
            return bytes(machine.emit_object(module))
    with ffi.OutputString() as problem:
        if not (buffer := _emit_unlocked(machine, module, problem)):
            raise RuntimeError(str(problem))
    start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def _emit_unlocked(machine: Any, module: Any, problem: Any) -> Any:
    with (busy := threading.Lock()):
        with _gate:
            _emitting.add(busy)
        try:
            return ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, problem)
        finally:
            _emitting.discard(busy)


def _before_fork() -> None:
    """Wait until no thread is inside LLVM: in the child, nobody would release what it holds."""
    _gate.acquire()
    for busy in _emitting.copy():
        with busy:
            pass
    llvm_lock.__enter__()


def _after_fork() -> None:
    llvm_lock.__exit__(None, None, None)
    _gate.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
