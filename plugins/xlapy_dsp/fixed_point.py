"""Saturating fixed-point ops, and the patterns that find them in ordinary integer arithmetic."""

from __future__ import annotations

import numpy as np
from attrs import frozen

from xlapy.ir import (
    I16,
    I32,
    Array,
    Builder,
    ElementType,
    Kind,
    Node,
    TensorType,
    Value,
    evaluate,
    integer_type,
    ops,
)


@frozen
class Saturating(ops.Binary):
    """Computes exactly in twice the width, and clamps to the operands' range."""

    dialect = "dsp"
    kinds = Kind.INTEGER

    def exact(self, build: Builder, lhs: Value, rhs: Value) -> Value:
        raise NotImplementedError

    def decompose(self, build: Builder, lhs: Value, rhs: Value) -> Value:
        wide = integer_type(2 * lhs.element.bits, signed=True)
        exact = self.exact(build, build.convert(lhs, wide), build.convert(rhs, wide))
        low, high = lhs.element.integer_range
        return build.convert(build.minimum(build.maximum(exact, low), high), lhs.element)

    def evaluate(self, *operands: Array) -> Array:
        operands = tuple(np.broadcast_arrays(*operands))
        function = Builder.trace(list(map(TensorType.of, operands)), self.decompose)
        return np.asarray(evaluate(function, operands)[0])


@frozen
class SaturatingAdd(Saturating):
    def exact(self, build: Builder, lhs: Value, rhs: Value) -> Value:
        return build.add(lhs, rhs)


@frozen
class SaturatingSubtract(Saturating):
    def exact(self, build: Builder, lhs: Value, rhs: Value) -> Value:
        return build.subtract(lhs, rhs)


@frozen
class FractionalMultiply(Saturating):
    """The rounded product of two Q15 or two Q31 fractions."""

    def exact(self, build: Builder, lhs: Value, rhs: Value) -> Value:
        point = lhs.element.bits // 2 - 1
        rounded = build.add(build.multiply(lhs, rhs), 1 << (point - 1))
        return build.apply(ops.ShiftRightArithmetic(), *build.alike(rounded, point))


def recognise_saturation(node: Node, build: Builder) -> Value | None:
    """A wide sum, difference or rounded product that is clamped to a narrow type and converted."""
    if not isinstance(node.op, ops.Convert):
        return None
    narrow, wide = node.type.element, node.operands[0].element
    is_exact = wide.is_integer and wide.is_signed and wide.bits >= 2 * narrow.bits
    if not (narrow.is_integer and narrow.bits >= 8 and is_exact):
        return None
    exact, low, high = _unclamp(node.operands[0])
    op: Saturating
    if isinstance(exact.op, ops.Add | ops.Subtract):
        adds = isinstance(exact.op, ops.Add)
        op, factors = SaturatingAdd() if adds else SaturatingSubtract(), exact.operands
        # Unsigned sums only ever overflow, and unsigned differences only ever underflow.
        can_fall, can_rise = narrow.is_signed or not adds, narrow.is_signed or adds
    elif narrow in (I16, I32) and (product := _rounded_product(exact, narrow.bits - 1)):
        op, factors, can_fall, can_rise = FractionalMultiply(), product.operands, False, True
    else:
        return None
    least, most = narrow.integer_range
    if low > least or high < most or (can_fall and low < least) or (can_rise and high > most):
        return None
    lhs, rhs = (_narrowed(build, factor, narrow) for factor in factors)
    return None if lhs is None or rhs is None else build.apply(op, lhs, rhs)


def _uniform(value: Value) -> int | None:
    """The one number that fills a constant."""
    while isinstance(value.op, ops.BroadcastInDim):
        value = value.operands[0]
    is_scalar = isinstance(value.op, ops.Constant) and value.type.size == 1
    return int(value.op.value.item()) if is_scalar and isinstance(value.op, ops.Constant) else None


def _with_number(value: Value) -> tuple[Value, int | None]:
    """The operands of a commutative op: one that varies, and a number if the other is one."""
    lhs, rhs = value.operands
    return (lhs, _uniform(rhs)) if _uniform(lhs) is None else (rhs, _uniform(lhs))


def _unclamp(value: Value) -> tuple[Value, int, int]:
    """What lies under any clamps to numbers, and the tightest of their bounds."""
    low, high = value.element.integer_range
    while True:
        floor: int | None = low
        ceiling: int | None = high
        if isinstance(value.op, ops.Clamp):
            inner = value.operands[1]
            floor, ceiling = _uniform(value.operands[0]), _uniform(value.operands[2])
        elif isinstance(value.op, ops.Maximum):
            inner, floor = _with_number(value)
        elif isinstance(value.op, ops.Minimum):
            inner, ceiling = _with_number(value)
        else:
            return value, low, high
        if floor is None or ceiling is None:
            return value, low, high
        value, low, high = inner, max(low, floor), min(high, ceiling)


def _rounded_product(value: Value, point: int) -> Value | None:
    if not isinstance(value.op, ops.ShiftRightArithmetic) or _uniform(value.operands[1]) != point:
        return None
    if not isinstance(value.operands[0].op, ops.Add):
        return None
    product, half = _with_number(value.operands[0])
    return product if isinstance(product.op, ops.Multiply) and half == 1 << (point - 1) else None


def _narrowed(build: Builder, value: Value, element: ElementType) -> Value | None:
    """The same numbers in `element`, if they came from it."""
    number, (least, most) = _uniform(value), element.integer_range
    if number is not None:
        fits = least <= number <= most
        return build.full(value.type.with_element(element), number) if fits else None
    widens = isinstance(value.op, ops.Convert) and value.operands[0].element == element
    return value.operands[0] if widens else None
