"""Recipes for the ops on weights that are quantized by groups and packed in bytes."""

from __future__ import annotations

import numpy as np

from xlapy.ir import F16, F32, U8, ElementType, Kind, Value, ops
from xlapy.ir.numerics import convert
from xlapy_conformance.strategies.draft import Draft, Recipe
from xlapy_conformance.strategies.values import Fill


def _weights(
    draft: Draft, rows: int, width: int, element: ElementType
) -> tuple[int, int, int, list[Value]]:
    """The bits, the size of a group, the zero point, and the operands."""
    choose, random = draft.choose, draft.random()
    bits, size = choose.one_of((4, 4, 4, 8, 2, 3, 5, 6, 7)), choose.one_of((32, 32, 16, 128, 8, 24))
    shape = (rows, -(-width // size))
    tables = [random.integers(0, 256, (rows, shape[1] * size * bits // 8), np.uint8)]
    tables.append(convert(random.uniform(-4, 4, shape) / 2**bits, element))
    zero_point, offsets = choose.one_of((1 << (bits - 1), 0)), choose.one_of((None, element, U8))
    if offsets == U8:
        tables.append(random.integers(0, 1 << bits, shape, np.uint8))
    elif offsets:
        tables.append(convert(random.uniform(-2, 2, shape), offsets))
    # A backend lays out the weights of a model ahead of time, and that is the usual case.
    bind = draft.bind if choose.chance(4) else draft.build.constant
    return bits, size, zero_point, [bind(table) for table in tables]


def _input(draft: Draft, element: ElementType) -> Value:
    rows = draft.choose.one_of(((1,), (1,), (), (2,), (3,), (1, 7), (2, 19), (0,)))
    depth = draft.choose.integer(1, 300, (32, 40, 64, 96, 256, 300))
    return draft.operand((*rows, depth), element)


def _dot(draft: Draft, x: Value) -> Value:
    element = F16 if F16 in draft.elements and draft.choose.chance(3) else F32
    columns = draft.choose.integer(1, 130, (1, 8, 17, 48, 65, 130))
    bits, size, zero_point, tables = _weights(draft, columns, x.shape[-1], element)
    op = ops.PackedDot(bits, size, zero_point=zero_point, may_round_input=draft.choose.chance())
    return draft.build.apply(op, x, *tables)


def _scale(draft: Draft, element: ElementType) -> Value:
    """It only carries the type of the scales."""
    return draft.build.constant(draft.tensor((), element, Fill.SMOOTH))


def _take(draft: Draft, scale: Value) -> Value:
    rows, width = draft.choose.integer(1, 40), draft.choose.integer(1, 200, (32, 40, 64, 200))
    bits, size, zero_point, tables = _weights(draft, rows, width, scale.element)
    indices = draft.indices([draft.choose.integer(1, 9)], rows - 1, draft.element(Kind.INTEGER))
    op = ops.PackedTake(bits, size, width, zero_point=zero_point)
    return draft.build.apply(op, draft.bind(indices), *tables)


RECIPES = (
    Recipe("packed_dot", _dot, Kind.FLOAT, first=_input),
    Recipe("packed_take", _take, Kind.FLOAT, first=_scale),
)
