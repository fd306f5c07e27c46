"""The int8 dot-product instructions of x86 and ARM, and an exact stand-in for other targets."""

from __future__ import annotations

from xlapy.codegen.arithmetic import Arithmetic
from xlapy.codegen.byte_dots import byte_dots
from xlapy.codegen.target import Target
from xlapy.codegen.text import Body, Term, constant
from xlapy.ir import I8, I16, I32, U8, ElementType, Op, ops
from xlapy.ir.ops.interleaved import ByteDots
from xlapy.kernels.vector.int8_dot import Int8Dot

#: By lanes: the feature that it needs, and the intrinsic.
_PMADDWD = {
    4: ("sse2", "sse2.pmadd.wd"),
    8: ("avx2", "avx2.pmadd.wd"),
    16: ("avx512bw", "avx512.pmaddw.d.512"),
}


def preferred_bytes(target: Target) -> ElementType:
    """The type that the left factor must have to meet signed weights in one instruction."""
    return U8 if target.triple.startswith("x86_64") else I8


def _instruction(target: Target, lanes: int, lhs_signed: bool) -> str | None:
    features = target.features.split(",")
    if lhs_signed:
        has_sdot = target.triple.startswith(("aarch64", "arm64")) and "+dotprod" in features
        return "llvm.aarch64.neon.sdot.v4i32.v16i8" if has_sdot and lanes == 4 else None
    has_vnni = "+avx512vnni" in features and (lanes == 16 or "+avx512vl" in features)
    has_vnni |= "+avxvnni" in features and lanes <= 8
    return f"llvm.x86.avx512.vpdpbusd.{32 * lanes}" if has_vnni and lanes in (4, 8, 16) else None


def _pair_sum_instruction(target: Target, lanes: int) -> str | None:
    """A `Machine` may be wider than the processor, and LLVM aborts rather than split these."""
    is_x86_vector = target.triple.startswith("x86_64") and lanes == target.machine.lanes(4)
    if not is_x86_vector or lanes not in _PMADDWD:
        return None
    feature, name = _PMADDWD[lanes]
    return None if f"-{feature}" in target.features.split(",") else f"llvm.x86.{name}"


class DotProductArithmetic(Arithmetic):
    def __init__(self, body: Body, target: Target) -> None:
        super().__init__(body)
        self._target = target
        is_arm = target.triple.startswith(("aarch64", "arm64"))
        self.converts_f16 = is_arm or "+f16c" in target.features.split(",")
        #: For each product so far: its instruction and operands, so that a sum can take it in.
        self._products: dict[str, tuple[str, Term, Term]] = {}

    def calculate(self, op: Op, *operands: Term) -> Term:
        if isinstance(op, ops.Add) and operands[1].text in self._products:
            return self._accumulate(operands[0], *self._products[operands[1].text])
        if isinstance(op, ByteDots) and (dots := byte_dots(self, self._target, op.bits, operands)):
            return dots
        if not isinstance(op, Int8Dot):
            return super().calculate(op, *operands)
        lhs, rhs = operands
        instruction = _instruction(self._target, lhs.lanes, op.lhs_signed)
        if instruction is None:
            return self._widened(lhs, rhs, op.lhs_signed)
        product = self._accumulate(constant(0, I32, lhs.lanes), instruction, lhs, rhs)
        self._products[product.text] = instruction, lhs, rhs
        return product

    def _accumulate(self, total: Term, instruction: str, lhs: Term, rhs: Term) -> Term:
        # x86's intrinsic took words before LLVM 22, which still reads that form.
        factors = (x if ".x86." in instruction else self.reinterpret(x, I8) for x in (lhs, rhs))
        return self.call_like(total, instruction, total, *factors)

    def _widened(self, lhs: Term, rhs: Term, lhs_signed: bool) -> Term:
        """Even and odd bytes as 16-bit numbers, multiplied and summed in pairs."""
        sums = []
        for even in (True, False):
            factors = []
            for value, signed in ((lhs, lhs_signed), (rhs, True)):
                halves = self.reinterpret(value, I16)
                eight = constant(8, I16, halves.lanes)
                halves = self.binary("shl", halves, eight) if even else halves
                factors.append(self.binary("ashr" if signed else "lshr", halves, eight))
            sums.append(self._pair_sums(*factors))
        return self.binary("add", *sums)

    def _pair_sums(self, lhs: Term, rhs: Term) -> Term:
        lanes = lhs.lanes // 2
        if instruction := _pair_sum_instruction(self._target, lanes):
            return self.call_like(Term("", I32, lanes), instruction, lhs, rhs)
        products = self.binary("mul", self.convert(lhs, I32), self.convert(rhs, I32))
        evens, odds = (self.pick_lanes(products, range(first, lhs.lanes, 2)) for first in (0, 1))
        return self.binary("add", evens, odds)
