"""Renders a matrix unit as the target's own instruction, where it is one."""

from __future__ import annotations

from xlapy.codegen.arithmetic import Arithmetic
from xlapy.codegen.byte_dots import byte_dots
from xlapy.codegen.processor_units import instructions, pair_dot
from xlapy.codegen.target import Target
from xlapy.codegen.text import Body, Term, constant, vector_type
from xlapy.ir import I16, I32, Op
from xlapy.ir.ops.interleaved import ByteDots
from xlapy.kernels import MatrixUnit
from xlapy.kernels.matrix_unit import byte_dot_units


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
        if instruction is None and unit in byte_dot_units(total.lanes):
            return self._by_halves(lhs, rhs, total)
        if instruction is None:
            return super().multiply_accumulate(unit, lhs, rhs, total)
        body, (scalar, bits) = self.body, instruction.operand
        if unit.rows == 1:
            lhs = self._for_each_column(lhs, total.lanes)
        type_ = vector_type(scalar, 32 * total.lanes // bits)
        factors = [(type_, body.assign(f"bitcast {each} to {type_}")) for each in (lhs, rhs)]
        sums = [(total.type, total.text)] if instruction.accumulates else []
        like = constant(1, I16, 2 * total.lanes) if instruction.widened_by else total
        call = body.call(like.type, instruction.intrinsic, *sums, *factors)
        result = body.term(like.element, like.lanes, call)
        if instruction.widened_by:
            result = self.call_like(total, instruction.widened_by, result, like)
        return result if instruction.accumulates else self.binary("add", total, result)

    def _for_each_column(self, row: Term, columns: int) -> Term:
        """These instructions give each column a left factor of its own. It may have one already."""
        words = self.reinterpret(row, I32)
        return words if words.lanes == columns else self.pick_lanes(words, [0] * columns)

    def _by_halves(self, lhs: Term, rhs: Term, total: Term) -> Term:
        """Shifts turn the even bytes, then the odd ones, into 16-bit numbers with no shuffle."""
        words = self._for_each_column(lhs, total.lanes)
        for is_even in (True, False):
            factors = []
            for value, element in ((words, lhs.element), (rhs, rhs.element)):
                halves = self.reinterpret(value, I16)
                eight = constant(8, I16, halves.lanes)
                halves = self.binary("shl", halves, eight) if is_even else halves
                factors.append(self.binary("ashr" if element.is_signed else "lshr", halves, eight))
            total = self.multiply_accumulate(pair_dot(total.lanes), factors[0], factors[1], total)
        return total
