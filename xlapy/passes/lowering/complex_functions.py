"""Lowers the functions of complex numbers to the formulas on their parts."""

from __future__ import annotations

from collections.abc import Callable

from xlapy.ir import C64, F64, Builder, ElementType, Node, Op, Value, ops
from xlapy.passes.lowering import complex_formulas as formulas
from xlapy.passes.lowering.complex_formulas import Pair
from xlapy.passes.lowering.complex_numbers import PAIRS
from xlapy.passes.lowering.scalar.term import Term, terms
from xlapy.passes.rewrite import Rule


def _rotated(function: Callable[[Term, Term], Pair]) -> Callable[[Term, Term], Pair]:
    """`-i * function(i * z)`, which trades a circular function for its hyperbolic twin."""

    def twin(x: Term, y: Term) -> Pair:
        real, imag = function(-y, x)
        return imag, -real

    return twin


_FORMULAS: dict[type[Op], Callable[..., tuple[Term, ...]]] = {
    ops.Abs: lambda x, y: (formulas.hypot(x, y),),
    ops.Sign: formulas.sign,
    ops.Divide: formulas.divide,
    ops.Sqrt: formulas.sqrt,
    ops.Rsqrt: formulas.rsqrt,
    ops.Cbrt: formulas.cbrt,
    ops.Exp: formulas.exp,
    ops.Expm1: formulas.expm1,
    ops.Log: formulas.log,
    ops.Log1p: formulas.log1p,
    ops.Logistic: formulas.logistic,
    ops.Power: formulas.power,
    ops.Atan2: formulas.atan2,
    ops.Sinh: formulas.sinh,
    ops.Cosh: formulas.cosh,
    ops.Tanh: formulas.tanh,
    ops.Sine: _rotated(formulas.sinh),
    ops.Cosine: lambda x, y: formulas.cosh(-y, x),
    ops.Tan: _rotated(formulas.tanh),
    ops.Asin: formulas.asin,
    ops.Acos: formulas.acos,
    ops.Atan: _rotated(formulas.atanh),
    ops.Asinh: _rotated(formulas.asin),
    ops.Acosh: formulas.acosh,
    ops.Atanh: formulas.atanh,
}


def in_double_precision(node: Node, build: Builder) -> Value | None:
    """Rounds complex64 only once, so that a part much smaller than the other is still accurate."""
    return by_formula(node, build, F64) if C64 in node.elements else None


def by_formula(node: Node, build: Builder, working: ElementType | None = None) -> Value | None:
    formula = _FORMULAS.get(type(node.op))
    if formula is None or not node.operands[0].element.is_complex:
        return None
    part = node.type.element.real
    parts = [build.convert(each, working or part) for each in PAIRS.spread(build, node.operands)]
    results = [build.convert(x.value, part) for x in formula(*terms(build, parts))]
    return build.complex(*results) if len(results) == 2 else results[0]


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {Op: (in_double_precision, by_formula)}
