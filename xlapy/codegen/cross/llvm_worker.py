"""The job of the worker in which LLVM compiles for cross targets, and is free to abort.

It imports nothing of xlapy, so that it starts quickly.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm


def _compile(request: dict[str, Any], ir: bytes) -> tuple[dict[str, str], bytes]:
    machine = llvm.Target.from_triple(request["triple"]).create_target_machine(
        opt=2, **request["machine"]
    )
    layout = str(machine.target_data)
    if not ir:
        return {"layout": layout}, b""
    module = llvm.parse_assembly(ir.decode(), llvm.create_context())
    module.triple, module.data_layout = request["triple"], layout
    module.verify()
    if request["assembly"]:
        return {"layout": layout}, machine.emit_assembly(module).encode()
    return {"layout": layout}, machine.emit_object(module)


def _answer(request: bytes, ir: bytes) -> tuple[bytes, bytes]:
    try:
        reply, code = _compile(json.loads(request), ir)
    except RuntimeError as error:
        reply, code = {"error": str(error)}, b""
    return json.dumps(reply).encode(), code


def start() -> Callable[..., tuple[bytes, bytes]]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return _answer
