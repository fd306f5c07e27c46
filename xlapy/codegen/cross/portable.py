"""Arithmetic that calls no library: what a target lacks is built from what it has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from string import Template
from typing import Any

from xlapy.codegen.arithmetic import is_instruction
from xlapy.codegen.cross import substitutes
from xlapy.codegen.cross.target import CrossTarget
from xlapy.codegen.text import Body, Term, constant
from xlapy.codegen.unit_arithmetic import UnitArithmetic
from xlapy.ir import (
    F32,
    F64,
    Builder,
    ElementType,
    Function,
    Node,
    Op,
    TensorType,
    integer_type,
    ops,
)
from xlapy.kernels.scalar import mark_fusible_products
from xlapy.passes import expand
from xlapy.passes.lowering.scalar.term import terms

_FORMULAS: dict[type[Op], Callable[..., Any]] = {
    ops.Floor: substitutes.floor,
    ops.Ceil: substitutes.ceil,
    ops.RoundNearestEven: substitutes.rint,
    ops.Sqrt: substitutes.sqrt,
}


@cache
def _traced(formula: Callable[..., Any], element: ElementType, *more: ElementType) -> Function:
    return Builder.trace(
        [TensorType((), element)], lambda build, x: formula(terms(build, [x])[0], *more).value
    )


def _is_single_precision_instruction(node: Node) -> bool:
    return F64 not in node.elements and is_instruction(node)


@lru_cache(maxsize=1024)
def _recipe_without_f64(op: Op, elements: tuple[ElementType, ...]) -> Function | None:
    """None if the op is an instruction, or cannot do without f64."""
    types = [TensorType((), element) for element in elements]
    alone = Builder.trace(types, lambda build, *operands: build.apply(op, *operands))
    if is_instruction(alone.results[0].node):
        return None
    recipe = expand(op, types, _is_single_precision_instruction)
    return None if recipe is None else mark_fusible_products(recipe, {F32})


@cache
def _helper(name: str, bits: int) -> str:
    text = files(__package__).joinpath("helpers.ll").read_text()
    template = next(part for part in text.split("\n\n") if f"@{name}.$word" in part)
    return Template(template).substitute(
        word=f"i{bits}", top=bits - 1, fraction={32: 23, 64: 52}[bits]
    )


class PortableArithmetic(UnitArithmetic):
    """Replaces what is `missing` in the target. With no f64 in hardware, f32 does without it."""

    def __init__(self, body: Body, target: CrossTarget) -> None:
        super().__init__(body, target)
        self.missing = target.missing
        self._hides_selects = target.triple.startswith("hexagon")
        self._fences_conversions = target.parts.is_cortex_m

    def calculate(self, op: Op, *operands: Term) -> Term:
        first = operands[0]
        if isinstance(op, substitutes.RootOfSignificand):
            return self._call_on_lanes("root", first)
        formula = _FORMULAS.get(type(op))
        if formula and f"{formula.__name__}.f{first.element.bits}" in self.missing:
            return self.inline(_traced(formula, first.element), operands)
        if "fdiv.f64" in self.missing and first.element == F32:
            recipe = _recipe_without_f64(op, tuple(each.element for each in operands))
            if recipe is not None:
                return self.inline(recipe, operands)
        return super().calculate(op, *operands)

    def select(self, condition: Term, yes: Term, no: Term) -> Term:
        if not (self._hides_selects and yes.element.is_float):
            return super().select(condition, yes, no)
        # LLVM would turn a comparison and a select of floats into sfmax, which drops NaN.
        as_word = ops.Bitcast(integer_type(yes.element.bits, signed=False))
        word = super().select(condition, self.calculate(as_word, yes), self.calculate(as_word, no))
        return self.calculate(ops.Bitcast(yes.element), word)

    def convert(self, value: Term, target: ElementType) -> Term:
        source = value.element
        for integer, real, name, formula in (
            (target, source, "to_i64", substitutes.to_long_integer),
            (source, target, "from_i64", substitutes.from_long_integer),
        ):
            is_long = integer.is_integer and integer.bits == 64
            if is_long and real.is_float and f"{name}.f{real.bits}" in self.missing:
                return self.inline(_traced(formula, source, target), [value])
        result = super().convert(value, target)
        if self._fences_conversions and value.lanes > 1 and source.is_integer and target == F32:
            # LLVM would fold a scale of 2^-n into an MVE conversion, which it then cannot encode.
            return self.intrinsic("arithmetic.fence", result)
        return result

    def binary(self, instruction: str, lhs: Term, rhs: Term) -> Term:
        bits = max(lhs.element.bits, 32)
        divides = instruction in ("udiv", "urem", "sdiv", "srem")
        if not divides or f"udiv.i{bits}" not in self.missing or _needs_no_divider(rhs):
            return super().binary(instruction, lhs, rhs)
        wide = integer_type(bits, signed=lhs.element.is_signed)
        quotient = self.convert(
            self._quotient(*(self.convert(x, wide) for x in (lhs, rhs))), lhs.element
        )
        if instruction.endswith("div"):
            return quotient
        return self.binary("sub", lhs, self.binary("mul", quotient, rhs))

    def _quotient(self, lhs: Term, rhs: Term) -> Term:
        if not lhs.element.is_signed:
            return self._call_on_lanes("udiv", lhs, rhs)
        size = self._call_on_lanes("udiv", *(self.calculate(ops.Abs(), x) for x in (lhs, rhs)))
        zero = constant(0, lhs.element, lhs.lanes)
        is_negative = self.test("slt", self.binary("xor", lhs, rhs), zero)
        return self.select(is_negative, self.binary("sub", zero, size), size)

    def _call_on_lanes(self, helper: str, *operands: Term) -> Term:
        body, element, lanes = self.body, operands[0].element, operands[0].lanes
        word = f"i{element.bits}"
        body.define(f"{helper}.{word}", _helper(helper, element.bits))

        def call(arguments: Sequence[Term]) -> Term:
            return body.term(
                element, 1, f"call {word} @{helper}.{word}({', '.join(map(str, arguments))})"
            )

        if lanes == 1:
            return call(operands)
        result = Term("poison", element, lanes)
        for lane in range(lanes):
            parts = [body.term(element, 1, f"extractelement {x}, i32 {lane}") for x in operands]
            result = body.term(element, lanes, f"insertelement {result}, {call(parts)}, i32 {lane}")
        return result


def _needs_no_divider(divisor: Term) -> bool:
    """LLVM multiplies or shifts instead."""
    if divisor.known is None:
        return False
    return divisor.element.bits <= 32 or (
        int(divisor.known) > 0 and int(divisor.known).bit_count() == 1
    )
