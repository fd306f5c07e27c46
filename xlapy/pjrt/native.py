"""Makes the native side of the PJRT table with LLVM, so that no binary is shipped.

jaxlib calls some slots while it holds its own locks, while an exception is being raised, or after
Python has shut down, and it aborts if they fail. All those slots are native and take no GIL.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Mapping
from functools import cache
from importlib import resources
from typing import Any, TypeVar

from xlapy.codegen import host_target
from xlapy.codegen.native import LoadedObject, compile_object
from xlapy.pjrt import abi

T = TypeVar("T")

_SHARED_FUNCTIONS = {
    "succeed": (
        "Plugin_Initialize",
        "Error_ForEachPayload",
        "Event_Destroy",
        "Event_Error",
        "Event_Await",
        "Client_Destroy",
        "Executable_Destroy",  # It is the loaded executable's own handle.
    ),
    "destroy": ("Error_Destroy", "Buffer_Destroy", "LoadedExecutable_Destroy"),
    "delete": ("Buffer_Delete", "LoadedExecutable_Delete"),
    "is_deleted": ("Buffer_IsDeleted", "LoadedExecutable_IsDeleted"),
    "is_ready": ("Event_IsReady",),
    "on_ready": ("Event_OnReady",),
}
#: A function or variable that is not `internal`.
_EXPORT = re.compile(r"^define (?!internal)\w+ @(\w+)|^@(\w+) = global", re.MULTILINE)


def keep_for_ever(value: T) -> T:
    """jaxlib uses the table and its handles until the process ends, even after Python has."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _slot_body(number: int, slot: str) -> str:
    if slot in abi.ANSWER_OFFSETS:
        size = abi.used_size(abi.ARGS[slot]) - abi.ANSWER_START
        return f"%e = call ptr @answer(ptr %args, i64 {abi.ANSWER_OFFSETS[slot]}, i64 {size})"
    place = f"getelementptr (ptr, ptr @bindings, i64 {number})"
    return f"%f = load ptr, ptr {place}\n  %e = call ptr @enter(ptr %f, ptr %args)"


@cache
def _functions() -> dict[str, str]:
    """The name of the native function in each slot."""
    shared = {slot: name for name, slots in _SHARED_FUNCTIONS.items() for slot in slots}
    return {slot: shared.get(slot, slot) for slot in abi.SLOTS}


@cache
def _library() -> LoadedObject:
    parts = [resources.files("xlapy.pjrt").joinpath("native.ll").read_text()]
    parts.append(f"@bindings = global [{len(abi.SLOTS)} x ptr] zeroinitializer")
    for number, (slot, name) in enumerate(_functions().items()):
        if name == slot:
            body = _slot_body(number, slot)
            parts.append(f"define ptr @{slot}(ptr %args) nounwind {{\n  {body}\n  ret ptr %e\n}}")
    ir = "\n".join(parts)
    exports = [function or variable for function, variable in _EXPORT.findall(ir)]
    return keep_for_ever(LoadedObject(compile_object(ir, host_target()), exports))


def address(name: str) -> int:
    return _library().address(name)


def variable(name: str) -> ctypes.c_size_t:
    return ctypes.c_size_t.from_address(address(name))


def take_retired() -> Callable[[], int]:
    """A function that gives the next retired handle, or 0. It keeps the GIL."""
    return ctypes.PYFUNCTYPE(ctypes.c_size_t)(address("take_retired"))


def guard_daemon_threads() -> None:
    """Keep a daemon thread that is inside JAX at exit from aborting the process. See native.ll."""
    libc = ctypes.CDLL(None)
    push = getattr(libc, "_pthread_cleanup_push", None)
    if push and libc.pthread_key_create(ctypes.byref(variable("cleanup_key")), libc.free) == 0:
        variable("push_cleanup").value = ctypes.cast(push, ctypes.c_void_p).value or 0


def make_table(handlers: Mapping[str, Callable[[int], None]]) -> Any:
    """The capsule that jaxlib loads. Each slot that is not native calls its Python handler."""
    bindings = (ctypes.c_size_t * len(abi.SLOTS)).from_address(address("bindings"))
    bindings[:] = [id(keep_for_ever(handlers[slot])) for slot in abi.SLOTS]

    class Api(ctypes.Structure):
        _fields_ = (
            ("struct_size", ctypes.c_size_t),
            ("extension_start", ctypes.c_size_t),
            ("version", abi.Version),
            ("slots", ctypes.c_size_t * len(abi.SLOTS)),
        )

    version = abi.Version(abi.used_size(abi.Version), 0, *abi.VERSION)
    slots = tuple(map(address, _functions().values()))
    table = keep_for_ever(Api(ctypes.sizeof(Api), 0, version, slots))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    make_capsule = signature(("PyCapsule_New", ctypes.pythonapi))
    return make_capsule(ctypes.addressof(table), keep_for_ever(b"pjrt_c_api"), None)
