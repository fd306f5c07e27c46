"""Converters for the elementwise ops that are formulas in others: `exp2`, `log2` and `fma`."""

from __future__ import annotations

import math

from xlapy.importers.stablehlo.site import Converter, Site
from xlapy.ir import F32, Value, ops
from xlapy.passes.lowering.scalar.fused import fma, narrow_fma
from xlapy.passes.lowering.scalar.term import Term, terms, where

_LOG2_E = math.log2(math.e)


def _widened(site: Site, *operands: Value) -> list[Term]:
    site.require(len({each.type for each in operands}) == 1, "operands must have one type (C1)")
    site.require(operands[0].element.is_float, "elements must be float")
    return [each.to(F32) if each.width < 32 else each for each in terms(site.build, operands)]


def _exp2(site: Site, operand: Value) -> Value:
    """`exp(x log 2)` would magnify the product's rounding, and miss the powers of two."""
    element = operand.element
    site.require(element.is_float or element.is_complex, "elements must be float or complex")
    return site.build.apply(ops.Power(), site.build.full(operand.type, 2), operand)


def _log2(site: Site, operand: Value) -> Value:
    build = site.build
    if operand.element.is_complex:
        natural = build.apply(ops.Log(), operand)
        parts = build.real(natural), build.imag(natural)
        return build.complex(*[build.multiply(part, _LOG2_E) for part in parts])
    (x,) = _widened(site, operand)
    result = x.log() * _LOG2_E
    # Programs take the floor of it, so a power of two must give its exponent exactly.
    normal = where(x < 1, x * 2.0**x.mantissa_bits, x)
    is_power = (normal.as_unsigned() & ((1 << x.mantissa_bits) - 1)).equals(0)
    return where(is_power, (result + 0.5).floor(), result).to(operand.element).value


def _fma(site: Site, a: Value, b: Value, c: Value) -> Value:
    formula = narrow_fma if a.element.bits < 32 else fma
    return formula(*_widened(site, a, b, c)).to(a.element).value


CONVERTERS: dict[str, Converter] = {
    "stablehlo.exp2": _exp2,
    "stablehlo.fma": _fma,
    "stablehlo.log2": _log2,
}
