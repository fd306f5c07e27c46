"""Renders a matrix unit as the target's own instruction, where it is one."""

from __future__ import annotations

from xlapy.codegen.arithmetic import Arithmetic
from xlapy.codegen.byte_dots import byte_dots
from xlapy.codegen.processor_units import instructions
from xlapy.codegen.target import Target
from xlapy.codegen.text import Body, Term, constant, vector_type
from xlapy.ir import I16, I32, Op
from xlapy.ir.ops.interleaved import ByteDots
from xlapy.kernels import MatrixUnit


class UnitArithmetic(Arithmetic):
    def __init__(self, body: Body, target: Target) -> None:
        super().__init__(body)
        self._target = target
        self.converts_f16 = target.triple.startswith(("aarch64", "arm64")) or target.has("f16c")

    def calculate(self, op: Op, *operands: Term) -> Term:
        if isinstance(op, ByteDots) and (dots := byte_dots(self, self._target, op.bits, operands)):
            return dots
        return super().calculate(op, *operands)

    def multiply_accumulate(self, unit: MatrixUnit, lhs: Term, rhs: Term, total: Term) -> Term:
        # A `Machine` may list what its processor lacks, and LLVM would abort on the intrinsic.
        instruction = instructions(self._target.triple, total.lanes, self._target.has).get(unit)
        if instruction is None:
            return super().multiply_accumulate(unit, lhs, rhs, total)
        body, (scalar, bits) = self.body, instruction.operand
        if unit.rows == 1:
            # The instruction gives each column a left factor of its own.
            lhs = self.pick_lanes(self.reinterpret(lhs, I32), [0] * total.lanes)
        type_ = vector_type(scalar, 32 * total.lanes // bits)
        factors = [(type_, body.assign(f"bitcast {each} to {type_}")) for each in (lhs, rhs)]
        sums = [(total.type, total.text)] if instruction.accumulates else []
        like = constant(1, I16, 2 * total.lanes) if instruction.widened_by else total
        call = body.call(like.type, instruction.intrinsic, *sums, *factors)
        result = body.term(like.element, like.lanes, call)
        if instruction.widened_by:
            result = self.call_like(total, instruction.widened_by, result, like)
        return result if instruction.accumulates else self.binary("add", total, result)
