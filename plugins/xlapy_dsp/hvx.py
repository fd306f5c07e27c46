"""HVX instructions as LLVM intrinsics, and as portable IR that means the same."""

from __future__ import annotations

from attrs import frozen

from xlapy.codegen import PortableArithmetic, Term
from xlapy.ir import I8, I32, U8, Builder, ElementType, Op, TensorType, ops
from xlapy_dsp.fixed_point import FractionalMultiply, Saturating, SaturatingAdd
from xlapy_dsp.options import VECTOR_BYTES, WORDS


@frozen
class DotOfFours(ops.Elementwise):
    """`vrmpy`, on (totals, four bytes, words): each total gains the bytes times its word's."""

    dialect = "dsp"

    #: The type of the bytes in the words.
    packed: ElementType


class ModelledArithmetic(PortableArithmetic):
    """Runs anywhere. On the DSP it serves scalars, and vectors that do not fill a register."""

    def calculate(self, op: Op, *operands: Term) -> Term:
        if isinstance(op, DotOfFours):
            return self.dot_of_fours(op.packed, *operands)
        if isinstance(op, Saturating):
            return self.saturating(op, *operands)
        return super().calculate(op, *operands)

    def dot_of_fours(self, packed: ElementType, totals: Term, four: Term, words: Term) -> Term:
        as_bytes = self.reinterpret(words, packed)
        for place in range(4):
            column = self.pick_lanes(as_bytes, range(place, VECTOR_BYTES, 4))
            spread = self.pick_lanes(four, [place] * WORDS)
            factors = [self.convert(x, I32) for x in (column, spread)]
            totals = self.binary("add", totals, self.binary("mul", *factors))
        return totals

    def saturating(self, op: Saturating, lhs: Term, rhs: Term) -> Term:
        if isinstance(op, FractionalMultiply):
            return self.inline(
                Builder.trace([TensorType((), lhs.element)] * 2, op.decompose), (lhs, rhs)
            )
        sign, name = "s" if lhs.element.is_signed else "u", _sum_name(op)
        return self.intrinsic(f"{sign}{name}.sat", lhs, rhs)


class HvxArithmetic(ModelledArithmetic):
    def binary(self, instruction: str, lhs: Term, rhs: Term) -> Term:
        result = super().binary(instruction, lhs, rhs)
        if instruction != "mul" or lhs.lanes == 1:
            return result
        # LLVM takes a shifted vector product for fixed point, and forgets that the product wraps.
        return self.body.term(result.element, result.lanes, f"freeze {result}")

    def dot_of_fours(self, packed: ElementType, totals: Term, four: Term, words: Term) -> Term:
        spread = self._hvx("lvsplatw", self.reinterpret(four, I32))
        if four.element == packed:
            return self._hvx({I8: "vrmpybv.acc", U8: "vrmpyubv.acc"}[packed], totals, spread, words)
        unsigned_first = (words, spread) if packed == U8 else (spread, words)
        return self._hvx("vrmpybusv.acc", totals, *unsigned_first)

    def saturating(self, op: Saturating, lhs: Term, rhs: Term) -> Term:
        element = lhs.element
        if lhs.lanes * element.itemsize != VECTOR_BYTES:
            return super().saturating(op, lhs, rhs)
        a, b = self.reinterpret(lhs, I32), self.reinterpret(rhs, I32)
        if not isinstance(op, FractionalMultiply):
            width = ("" if element.is_signed else "u") + {8: "b", 16: "h", 32: "w"}[element.bits]
            result = self._hvx(f"v{_sum_name(op)}{width}sat", a, b)
        elif element.bits == 16:
            result = self._hvx("vmpyhvsrs", a, b)
        else:
            # By the low half of each word of `b`, and then by the high half.
            result = self._hvx("vmpyowh.rnd.sacc", self._hvx("vmpyewuh", a, b), a, b)
        return self.reinterpret(result, element)

    def _hvx(self, name: str, *operands: Term) -> Term:
        return self.call_like(Term("", I32, WORDS), f"llvm.hexagon.V6.{name}.128B", *operands)


def _sum_name(op: Saturating) -> str:
    return "add" if isinstance(op, SaturatingAdd) else "sub"
