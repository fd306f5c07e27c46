"""Emulates floats under 32 bits and integers under 8: moved as bits, computed in a wider type."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
from attrs import evolve

from xlapy.ir import Builder, Node, Op, ops
from xlapy.ir.types import I32
from xlapy.passes.lowering.carriers import Carrier, carry_through_regions, data_operands, move_parts
from xlapy.passes.lowering.narrow_conversion import decode, encode, extend, is_narrow, widened
from xlapy.passes.lowering.scalar.bits import carrier, from_stored_bits, stored_bits
from xlapy.passes.lowering.scalar.exact import total_order_key
from xlapy.passes.lowering.scalar.term import Term, formula, is_nan, terms, where, with_sign_of
from xlapy.passes.rewrite import Replacement, Rule

_AS_BITS = Carrier(
    is_narrow,
    split=lambda build, x: [build.apply(ops.Reinterpret(carrier(x.element)), x)],
    join=lambda build, parts, element: build.apply(ops.Reinterpret(element), *parts),
)
_WIDENED = Carrier(
    is_narrow,
    split=lambda build, x: [build.convert(x, widened(x.element))],
    join=lambda build, parts, element: build.convert(parts[0], element),
    # Sums and products are rounded once, at the end. The others are exact anyway.
    partwise=(ops.Add, ops.Multiply, ops.Maximum, ops.Minimum, ops.And, ops.Or, ops.Xor),
)
_WITH_RESULT_ELEMENT = (ops.DotGeneral, ops.Convolution)
_FORMULAS = (ops.Softmax, ops.LayerNorm, ops.RmsNorm, ops.Gelu, ops.RotaryEmbedding)
_SAME_WHEN_WIDER = (ops.Elementwise, ops.Put, ops.TopK, ops.PackedDot, *_FORMULAS)
#: Elementwise ops whose result depends on the width or the encoding.
_WIDTH_DEPENDENT = (
    ops.Bitcast,
    ops.Convert,
    ops.CountLeadingZeros,
    ops.Mulhi,
    ops.NextAfter,
    ops.Popcnt,
    ops.ReducePrecision,
    ops.ShiftRightArithmetic,
    ops.ShiftRightLogical,
)


def _touches_narrow(node: Node) -> bool:
    elements = node.elements
    return any(map(is_narrow, elements)) and not any(each.is_complex for each in elements)


def _widen(x: Term) -> Term:
    return x.to(widened(x.element))


def move_as_bits(node: Node, build: Builder) -> Replacement:
    """Keeps every bit, NaN payloads included, and moves the fewest bytes."""
    only_moves = isinstance(node.op, ops.Scatter) and not node.op.body.nodes
    if only_moves or isinstance(node.op, ops.Sort):
        return carry_through_regions(node, build, _AS_BITS)
    return move_parts(node, build, _AS_BITS)


def compute_widened(node: Node, build: Builder) -> Replacement:
    op = node.op
    if op.regions:
        return carry_through_regions(node, build, _WIDENED)
    reads_bits = isinstance(op, _WIDTH_DEPENDENT) or (
        isinstance(op, ops.Compare) and op.total_order
    )
    # These types keep their one NaN where -0 would be, and widening would move it in the order.
    reorders = isinstance(op, ops.TopK) and node.operands[0].element.name.endswith("FNUZ")
    if reads_bits or reorders or not _touches_narrow(node):
        return None
    if isinstance(op, _WITH_RESULT_ELEMENT):
        op = evolve(op, element=widened(op.element))
    elif isinstance(op, ops.Iota):
        op = evolve(op, type=op.type.with_element(I32))
    elif not (isinstance(op, _SAME_WHEN_WIDER) or data_operands(node)):
        return None
    results = build.apply_all(op, *_WIDENED.spread(build, node.operands))
    return [build.convert(wide, result.element) for wide, result in zip(results, node.results)]


def widen_indices(node: Node, build: Builder) -> Replacement:
    operands = list(node.operands)
    if isinstance(node.op, ops.Scatter):
        positions: Sequence[int] = (len(operands) // 2,)
    else:
        data = data_operands(node)
        positions = [at for at in range(len(operands)) if data and at not in data]
    narrow = [at for at in positions if is_narrow(operands[at].element)]
    for at in narrow:
        operands[at] = build.convert(operands[at], I32)
    return build.apply_all(node.op, *operands) if narrow else None


def convert(node: Node, build: Builder) -> Replacement:
    (x,), target = terms(build, node.operands), node.type.element
    if x.element == target:
        return x.value
    if is_narrow(x.element):
        return (decode(x) if target == widened(x.element) else _widen(x).to(target)).value
    return encode(x, target).value


def bitcast(node: Node, build: Builder) -> Replacement:
    (x,) = terms(build, node.operands)
    return from_stored_bits(stored_bits(x), node.type.element).value


def compare_in_total_order(node: Node, build: Builder) -> Replacement:
    assert isinstance(node.op, ops.Compare)
    if not node.op.total_order:
        return None
    lhs, rhs = map(stored_bits, terms(build, node.operands))
    element = node.operands[0].element
    if ml_dtypes.finfo(element.dtype).min < 0:
        lhs, rhs = total_order_key(lhs, element.bits), total_order_key(rhs, element.bits)
    return lhs.apply(ops.Compare(node.op.direction), rhs).value


def on_extended_bits(node: Node, build: Builder) -> Replacement:
    """Right shifts and bit counts, which read a narrow integer's bits whatever its signedness."""
    first, *rest = terms(build, node.operands)
    extended = extend(first, signed=isinstance(node.op, ops.ShiftRightArithmetic))
    result = extended.apply(node.op, *map(_widen, rest))
    if isinstance(node.op, ops.CountLeadingZeros):
        result = result - (result.width - first.width)
    return result.to(first.element).value


def mulhi(lhs: Term, rhs: Term) -> Term:
    return ((_widen(lhs) * _widen(rhs)) >> lhs.width).to(lhs.element)


def next_after(start: Term, goal: Term) -> Term:
    here, there, bits = _widen(start), _widen(goal), stored_bits(start)
    stepped = where((here < there) ^ (here < 0), bits + 1, bits - 1)
    least = (stored_bits(goal) & (1 << (start.width - 1))) | 1
    moved = _widen(from_stored_bits(where(here.equals(0), least, stepped), start.element))
    # A type with no -0 keeps its NaN where -0 would be.
    result = where(here.equals(there), there, where(is_nan(moved), 0, moved))
    return where(is_nan(here) | is_nan(there), math.nan, result).to(start.element)


def reduce_precision(node: Node, build: Builder) -> Replacement:
    op, element = node.op, node.type.element
    assert isinstance(op, ops.ReducePrecision)
    info = ml_dtypes.finfo(element.dtype)
    (x,) = map(_widen, terms(build, node.operands))
    # This type's subnormals are normal in f32, yet must round to a fixed place, and may survive.
    shifter = 2.0 ** (int(info.minexp) - min(op.mantissa_bits, info.nmant) + x.mantissa_bits)
    subnormal = with_sign_of(x, (abs(x) + shifter) - shifter)
    if op.mantissa_bits < info.nmant:
        x = where(abs(x) < float(info.smallest_normal), subnormal, x)
    exponent_bits = op.exponent_bits if op.exponent_bits < info.nexp else 8
    mantissa_bits = op.mantissa_bits if info.nmant else x.mantissa_bits
    return x.apply(ops.ReducePrecision(exponent_bits, mantissa_bits)).to(element).value


def _if_narrow(rule: Rule) -> tuple[Rule]:
    return (lambda node, build: rule(node, build) if _touches_narrow(node) else None,)


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {
    Op: (widen_indices, move_as_bits, compute_widened),
    ops.Convert: _if_narrow(convert),
    ops.Bitcast: _if_narrow(bitcast),
    ops.Compare: _if_narrow(compare_in_total_order),
    ops.ShiftRightLogical: _if_narrow(on_extended_bits),
    ops.ShiftRightArithmetic: _if_narrow(on_extended_bits),
    ops.Popcnt: _if_narrow(on_extended_bits),
    ops.CountLeadingZeros: _if_narrow(on_extended_bits),
    ops.Mulhi: (formula(mulhi, is_narrow),),
    ops.NextAfter: (formula(next_after, is_narrow),),
    ops.ReducePrecision: _if_narrow(reduce_precision),
}
