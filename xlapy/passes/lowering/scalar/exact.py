"""Signs, rounding, tests and comparisons: the float and number ops with one right answer."""

from __future__ import annotations

import math

from xlapy.ir import Builder, Node, ops
from xlapy.ir.op import Op
from xlapy.passes.lowering.scalar.term import (
    Term,
    formula,
    has_sign,
    is_nan,
    is_wide_float,
    is_wide_integer,
    sign_bit,
    terms,
    where,
    with_sign_of,
)
from xlapy.passes.rewrite import Replacement, Rule


def negate_float(x: Term) -> Term:
    return (x.as_unsigned() ^ (1 << (x.width - 1))).as_float()


def abs_float(x: Term) -> Term:
    return (x.as_unsigned() & ((1 << (x.width - 1)) - 1)).as_float()


def abs_by_maximum(x: Term) -> Term:
    return x.apply(ops.Maximum(), -x)


def sign(x: Term) -> Term:
    return where(x > 0, 1, where(x < 0, -1, x))


def round_nearest_even(x: Term) -> Term:
    size, shifter = abs(x), 2.0**x.mantissa_bits
    return where(size < shifter, with_sign_of(x, (size + shifter) - shifter), x)


def round_nearest_afz(x: Term) -> Term:
    size = abs(x)
    whole = size.floor()
    return with_sign_of(x, where(size - whole >= 0.5, whole + 1, whole))


def clamp(low: Term, x: Term, high: Term) -> Term:
    return x.apply(ops.Maximum(), low).apply(ops.Minimum(), high)


def next_after(start: Term, goal: Term) -> Term:
    bits = start.as_unsigned()
    stepped = where((start < goal) ^ has_sign(start), bits + 1, bits - 1)
    moved = where(start.equals(0), sign_bit(goal) | 1, stepped).as_float()
    return where(is_nan(start) | is_nan(goal), math.nan, where(start.equals(goal), goal, moved))


def total_order_key(bits: Term, width: int) -> Term:
    """Unsigned integers in the total order of the floats whose `width` bits are given."""
    sign = 1 << (width - 1)
    return bits ^ where(bits >= sign, bits.like(2 * sign - 1), sign)


def compare_in_total_order(node: Node, build: Builder) -> Replacement:
    assert isinstance(node.op, ops.Compare)
    if not (node.op.total_order and is_wide_float(node.operands[0].element)):
        return None
    lhs, rhs = (total_order_key(x.as_unsigned(), x.width) for x in terms(build, node.operands))
    return lhs.apply(ops.Compare(node.op.direction), rhs).value


def round_off_bits(bits: Term, count: int) -> Term:
    """Rounds to a multiple of 2^count, ties to even."""
    return (bits + ((bits >> count) & 1) + ((1 << (count - 1)) - 1)) & -(1 << count)


def reduce_precision(node: Node, build: Builder) -> Replacement:
    op = node.op
    assert isinstance(op, ops.ReducePrecision)
    if not is_wide_float(node.type.element):
        return None
    (x,) = terms(build, node.operands)
    size = abs(x)
    if op.mantissa_bits < x.mantissa_bits:
        size = round_off_bits(size.as_unsigned(), x.mantissa_bits - op.mantissa_bits).as_float()
    if op.exponent_bits <= x.bias.bit_length():
        bias = (1 << (op.exponent_bits - 1)) - 1
        size = where(size >= 2.0 ** (bias + 1), math.inf, where(size < 2.0 ** (1 - bias), 0, size))
    return where(is_nan(x), x if op.mantissa_bits else math.inf, with_sign_of(x, size)).value


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {
    ops.Negate: (
        formula(negate_float),
        formula(lambda x: x * -1),
        formula(lambda x: 0 - x, is_wide_integer),
    ),
    ops.Abs: (formula(abs_float), formula(abs_by_maximum, lambda each: not each.is_complex)),
    ops.Sign: (formula(sign), formula(sign, is_wide_integer)),
    ops.Ceil: (formula(lambda x: -(-x).floor()),),
    ops.RoundNearestEven: (formula(round_nearest_even),),
    ops.RoundNearestAfz: (formula(round_nearest_afz),),
    ops.Clamp: (formula(clamp, lambda _: True),),
    ops.IsFinite: (formula(lambda x: abs(x) < math.inf),),
    ops.IsInf: (formula(lambda x: abs(x).equals(math.inf)),),
    ops.IsPosInf: (formula(lambda x: x.equals(math.inf)),),
    ops.IsNegInf: (formula(lambda x: x.equals(-math.inf)),),
    ops.Square: (formula(lambda x: x * x, lambda _: True),),
    ops.NextAfter: (formula(next_after),),
    ops.Compare: (compare_in_total_order,),
    ops.ReducePrecision: (reduce_precision,),
}
