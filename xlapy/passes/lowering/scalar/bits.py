"""Bit counting, shifts, wide products, boolean arithmetic and casts between widths."""

from __future__ import annotations

import functools
import operator

from xlapy.ir import Builder, Node, Value, ops
from xlapy.ir.op import Op
from xlapy.ir.types import BOOL, U8, ElementType, integer_type
from xlapy.passes.lowering.scalar.term import Term, formula, has_sign, is_wide_integer, terms, where
from xlapy.passes.rewrite import Replacement, Rule


def _is_bool(element: ElementType) -> bool:
    return element.is_bool


def not_(x: Term) -> Term:
    return x ^ -1


def shift_right_arithmetic(x: Term, amount: Term) -> Term:
    fill = 0 - (x >> (x.width - 1))
    return ((x ^ fill) >> amount) ^ fill


def popcnt(x: Term) -> Term:
    """Sums neighbouring bits, then pairs and nibbles. The product gathers the bytes' counts."""
    ones = (1 << x.width) - 1
    x = x - ((x >> 1) & (ones // 3))
    x = (x & (ones // 5)) + ((x >> 2) & (ones // 5))
    x = (x + (x >> 4)) & (ones // 17)
    return (x * (ones // 255)) >> (x.width - 8)


def count_leading_zeros(x: Term) -> Term:
    for level in range(x.width.bit_length() - 1):
        x = x | (x >> (1 << level))
    return (~x).apply(ops.Popcnt())


def mulhi_by_widening(lhs: Term, rhs: Term) -> Term:
    wide = integer_type(2 * lhs.width, signed=lhs.element.is_signed)
    return ((lhs.to(wide) * rhs.to(wide)) >> lhs.width).to(lhs.element)


def mulhi_by_halves(lhs: Term, rhs: Term) -> Term:
    half = lhs.width // 2
    mask = (1 << half) - 1
    lhs_low, lhs_high, rhs_low, rhs_high = lhs & mask, lhs >> half, rhs & mask, rhs >> half
    first = lhs_high * rhs_low + ((lhs_low * rhs_low) >> half)
    second = lhs_low * rhs_high + (first & mask)
    upper = lhs_high * rhs_high + (first >> half) + (second >> half)
    if not lhs.element.is_signed:
        return upper
    return upper - where(has_sign(lhs), rhs, 0) - where(has_sign(rhs), lhs, 0)


def carrier(element: ElementType) -> ElementType:
    """The unsigned integer type with the storage size of a real type."""
    return integer_type(8 * element.itemsize, signed=False)


def stored_bits(x: Term) -> Term:
    """The bit pattern of any real element, in the low bits of its carrier."""
    if x.element.is_bool:
        return x.to(U8)
    if x.element == carrier(x.element):
        return x
    if x.width >= 32 or is_wide_integer(x.element):
        return x.as_unsigned()
    return x.apply(ops.Reinterpret(carrier(x.element)))


def from_stored_bits(bits: Term, element: ElementType) -> Term:
    """The elements with the patterns in the low bits of any unsigned integers."""
    bits = bits.to(carrier(element))
    if element.bits < 8:
        bits = bits & ((1 << element.bits) - 1)
    if element.bits >= 32 or is_wide_integer(element):
        return bits.bitcast(element)
    return bits.to(BOOL) if element.is_bool else bits.apply(ops.Reinterpret(element))


def _split(x: Term, count: int, target: ElementType) -> Value:
    build, shape = x.build, (*x.value.shape, count)
    bits = stored_bits(x)
    spread = x.wrap(build.broadcast_in_dim(bits.value, shape, range(len(shape) - 1)))
    shifts = x.wrap(build.iota(shape, bits.element, len(shape) - 1)) * target.bits
    return from_stored_bits(spread >> shifts, target).value


def _join(x: Term, target: ElementType) -> Value:
    build, (*shape, count) = x.build, x.value.shape
    bits = stored_bits(x).to(carrier(target)).value
    pieces = (
        build.reshape(build.slice_axis(bits, len(shape), k, k + 1), shape) for k in range(count)
    )
    shifted = (x.wrap(piece) << (k * x.width) for k, piece in enumerate(pieces))
    return from_stored_bits(functools.reduce(operator.or_, shifted), target).value


def bitcast_resize(node: Node, build: Builder) -> Replacement:
    (x,) = terms(build, node.operands)
    target = node.type.element
    if target.is_complex:
        return None
    return _split(x, node.type.shape[-1], target) if target.bits < x.width else _join(x, target)


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {
    ops.Not: (formula(not_, is_wide_integer), formula(not_, _is_bool)),
    ops.Add: (formula(operator.or_, _is_bool),),
    ops.Maximum: (formula(operator.or_, _is_bool),),
    ops.Multiply: (formula(operator.and_, _is_bool),),
    ops.Minimum: (formula(operator.and_, _is_bool),),
    ops.ShiftRightArithmetic: (formula(shift_right_arithmetic, is_wide_integer),),
    ops.Popcnt: (formula(popcnt, is_wide_integer),),
    ops.CountLeadingZeros: (formula(count_leading_zeros, is_wide_integer),),
    ops.Mulhi: (
        formula(mulhi_by_widening, lambda element: is_wide_integer(element) and element.bits < 64),
        formula(mulhi_by_halves, is_wide_integer),
    ),
    ops.BitcastResize: (bitcast_resize,),
}
