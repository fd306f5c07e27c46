"""Ops that give booleans, and those that choose by them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from xlapy.importers.aten.operators.conversions import convert
from xlapy.importers.aten.promotion import common_element
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.arithmetic import has_sign_bit, is_nan
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import BOOL, Op, ops


def _comparing(direction: str) -> Callable[..., Tensor]:
    def compare(a: Any, b: Any, *, node: Call) -> Tensor:
        """Unlike arithmetic, it rounds a scalar to a narrow type, so that `x == 0.1` can hold."""
        element = common_element(node)
        return node.constant(a, element).apply(ops.Compare(direction), node.constant(b, element))

    return compare


def _logical(op: Op) -> Callable[..., Tensor]:
    return lambda x, *others: convert(x, BOOL).apply(op, *[convert(y, BOOL) for y in others])


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    aten(_name, f"prims.{_name}")(_comparing(_name.upper()))
for _op in (ops.And(), ops.Or(), ops.Xor(), ops.Not()):
    aten(f"logical_{_op.name}")(_logical(_op))
aten("isnan")(is_nan)
aten("signbit", "prims.signbit")(has_sign_bit)


def _equals_infinity(x: Tensor, infinity: float) -> Tensor:
    return x.widened().equals(infinity) if x.element.is_float else is_nan(x)


@aten("isposinf")
def is_positive_infinity(x: Tensor) -> Tensor:
    return _equals_infinity(x, math.inf)


@aten("isneginf")
def is_negative_infinity(x: Tensor) -> Tensor:
    return _equals_infinity(x, -math.inf)


@aten("isinf")
def is_infinite(x: Tensor) -> Tensor:
    if x.element.is_complex:
        return is_infinite(x.real()) | is_infinite(x.imag())
    return is_positive_infinity(x) | is_negative_infinity(x)


@aten("prims.isfinite")
def is_finite(x: Tensor) -> Tensor:
    return ~(is_infinite(x) | is_nan(x))


@aten("where.self", "prims.where")
def select(condition: Tensor, a: Any, b: Any, *, node: Call) -> Tensor:
    return where(condition, node.constant(a), node.constant(b))


@aten("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Any, *, node: Call) -> Tensor:
    return where(mask, node.constant(value), x)
