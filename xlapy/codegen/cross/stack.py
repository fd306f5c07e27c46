"""Bounds the stack that a module's entry uses, from the frame sizes that LLVM reports."""

from __future__ import annotations

import re

from xlapy.codegen.cross.target import SCALAR_BYTES, CrossTarget

_FRAME = re.compile(r"stack frame size \((\d+)\) exceeds limit \(0\) in (?:function )?'([^']+)'")
_KERNEL = re.compile(r"\.k\d+_")
#: The entry, the choice of a program, that program, two lists of steps, a kernel and a helper.
_DEPTH = 7
#: Per call, for a return address that the frame's size leaves out.
_CALL_BYTES = 16


def reporting_frames(ir: str) -> str:
    """IR for which LLVM warns of the size of every frame, and uses no stack beyond it."""
    return ir.replace(" nounwind", ' nounwind noredzone "warn-stack-size"="0"')


def stack_bound(ir: str, messages: str, target: CrossTarget) -> int | None:
    """In bytes, not counting the compiler's library. None if the compiler did not tell."""
    frames = {name: int(size) for size, name in _FRAME.findall(messages)}
    if not frames:
        return None
    kernels = [frames.pop(name) for name in list(frames) if _KERNEL.search(name)]
    realignment = max(target.machine.vector_bytes, _CALL_BYTES)
    total = sum(frames.values()) + max(kernels, default=0) + _DEPTH * (_CALL_BYTES + realignment)
    if target.parts.is_riscv and target.machine.vector_bytes > SCALAR_BYTES:
        return None if target.compiler_command else total + _vector_spills(ir, target)
    return total


def _vector_spills(ir: str, target: CrossTarget) -> int:
    """RISC-V counts these in registers of unknown length, and only its unwind tables show them."""
    listing = target.compile(ir.replace(" nounwind", " uwtable"), assembly=True).code.decode()
    registers = max(map(int, re.findall(r"(\d+) \* vlenb", listing)), default=0)
    return registers * target.machine.vector_bytes
