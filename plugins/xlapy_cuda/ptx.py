"""What is NVPTX's own in a kernel: its signature, special registers, shared memory and barrier."""

from __future__ import annotations

import re
from collections.abc import Mapping

from xlapy.codegen import (
    Arithmetic,
    Body,
    Pointer,
    Target,
    Term,
    compile_assembly,
    constant,
    render_routine,
)
from xlapy.ir import BF16, F16, F32, I8, I32, U8, Op, ops
from xlapy.kernels import Routine
from xlapy_cuda.tensor_cores import TensorCoreArithmetic

_GLOBAL, _SHARED = 1, 3
_MMA_VARIANTS = {
    (F16, F16): "m16n8k16.row.col.f32.f32",
    (BF16, BF16): "m16n8k16.row.col.bf16",
    (I8, I8): "m16n8k32.row.col.s8",
    (U8, U8): "m16n8k32.row.col.u8",
    (I8, U8): "m16n8k32.row.col.s8.u8",
    (U8, I8): "m16n8k32.row.col.u8.s8",
}
_NEGATION = re.compile(r"^\tneg\.s(16|32)\s+(%\w+), (%\w+);$", re.MULTILINE)
#: Grids have one dimension, so the block's y is a zero that ptxas cannot see through.
_SUBTRACTION = r"\t{ .reg .b\1 zero; mov.u\1 zero, %ctaid.y; sub.s\1 \2, zero, \3; }"


def nvptx_target(arch: str) -> Target:
    """With the oldest PTX version that has every architecture on offer, for old drivers' sake."""
    return Target("nvptx64-nvidia-cuda", arch, "+ptx78")


def compile_ptx(ir: str, arch: str) -> str:
    """With no integer `neg`: CUDA 13.0's ptxas drops one that feeds a three-way min or max."""
    return _NEGATION.sub(_SUBTRACTION, compile_assembly(ir, nvptx_target(arch)))


class GpuArithmetic(Arithmetic):
    def calculate(self, op: Op, *operands: Term) -> Term:
        # `max.NaN.f32` is IEEE maximum in one instruction.
        if isinstance(op, ops.Maximum | ops.Minimum) and operands[0].element == F32:
            return self.intrinsic(op.name, *operands)
        if isinstance(op, ops.ShiftLeft | ops.ShiftRightLogical) and operands[0].element.bits == 64:
            # LLVM turns a guarded shift into PTX's own, which sees only 32 bits of the amount.
            value, amount = operands
            limit = constant(64, amount.element, amount.lanes)
            return super().calculate(op, value, self.intrinsic("umin", amount, limit))
        return super().calculate(op, *operands)


class _PtxArithmetic(TensorCoreArithmetic, GpuArithmetic):
    """With the instructions that the emulator's host lacks, or may lack."""

    converts_f16 = True

    def mma(self, lhs: Term, rhs: Term, total: Term) -> Term:
        body, registers = self.body, []
        for factor in (lhs, rhs):
            for word in self._parts(self.reinterpret(factor, I32)):
                type_ = "<2 x half>" if factor.element == F16 else "i32"
                registers.append((type_, body.assign(f"bitcast {word} to {type_}")))
        registers += [(each.type, each.text) for each in self._parts(total)]
        name = f"llvm.nvvm.mma.{_MMA_VARIANTS[lhs.element, rhs.element]}"
        return self._call_for_vector(total, name, *registers)

    def ldmatrix(self, line: Pointer, count: int, transposed: bool) -> Term:
        name = (
            f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.b16.p{_SHARED}"
        )
        return self._call_for_vector(Term("", I32, count), name, (line.type, line.text))

    def _parts(self, vector: Term) -> list[Term]:
        return [self.pick_lanes(vector, [lane]) for lane in range(vector.lanes)]

    def _call_for_vector(self, model: Term, name: str, *arguments: tuple[str, str]) -> Term:
        """Call an intrinsic that gives a structure, with a member for each lane of `model`."""
        body, scalar = self.body, Term("", model.element).type
        structure = f"{{{', '.join([scalar] * model.lanes)}}}"
        members = body.assign(body.call(structure, name, *arguments))
        vector = Term("poison", model.element, model.lanes)
        for lane in range(model.lanes):
            member = body.term(model.element, 1, f"extractvalue {structure} {members}, {lane}")
            text = f"insertelement {vector}, {member}, i32 {lane}"
            vector = body.term(model.element, model.lanes, text)
        return vector


def nvptx_module(routines: Mapping[str, Routine]) -> str:
    """LLVM IR with a kernel for each routine, which takes the addresses of its `used_operands`."""
    declarations: dict[str, str] = {}
    kernels = [_define(name, routine, Body(declarations)) for name, routine in routines.items()]
    return "\n".join((*kernels, *declarations.values()))


def _define(name: str, routine: Routine, body: Body) -> str:
    used = routine.used_operands()
    pointers = {routine.operands[number]: Pointer(f"%operand{number}", _GLOBAL) for number in used}
    parameters = ", ".join(f"{pointer.type} {pointer.text}" for pointer in pointers.values())
    shared = []
    for number, memory in enumerate(routine.local_memories):
        pointers[memory] = Pointer(f"@{name}_shared{number}", _SHARED)
        array = f"[{memory.size * memory.element.itemsize} x i8] undef, align {memory.alignment}"
        shared.append(f"{pointers[memory].text} = internal addrspace({_SHARED}) global {array}\n")
    block, thread = (
        body.term(I32, 1, body.call("i32", f"llvm.nvvm.read.ptx.sreg.{register}.x"))
        for register in ("ctaid", "tid")
    )

    def barrier() -> None:
        body.line(body.call("void", "llvm.nvvm.barrier0"))

    render_routine(routine, _PtxArithmetic(body), pointers, block, thread, barrier)
    bounds = f'"nvvm.maxntid"="{routine.threads}"'
    if routine.keeps_tiles_in_registers:
        # Otherwise ptxas guesses at an occupancy, and spills to reach it.
        bounds += ' "nvvm.minctasm"="1"'
    header = f"define ptx_kernel void @{name}({parameters}) nounwind {bounds}"
    return f"{''.join(shared)}{header} {{\n{body}\n  ret void\n}}\n"
