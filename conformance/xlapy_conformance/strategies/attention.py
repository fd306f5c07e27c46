"""Recipes for attention and rotary embedding."""

from __future__ import annotations

import math

import numpy as np

from xlapy.ir import BF16, F16, F32, F64, ElementType, Value, ops
from xlapy.ir.numerics import convert
from xlapy_conformance.strategies import probes
from xlapy_conformance.strategies.draft import ROOM, Draft, Extent, Recipe
from xlapy_conformance.strategies.values import Fill

_FLOATS = (BF16, F16, F32, F64)


def _query(draft: Draft, element: ElementType) -> Value:
    choose, extent = draft.choose, draft.style.extent
    # One query is a step of decoding, which kernels treat apart.
    queries = 1 if choose.chance(4) else draft.size(3 if extent is Extent.LONG else 129)
    depth = choose.integer(1, 80, (1, 3, 8, 16, 20, 32, 64, 80))
    shape = (choose.integer(1, 2), choose.one_of((1, 2, 3, 4, 6)), queries, depth)
    return draft.bind(draft.tensor(shape, element, _tame(draft)))


def _tame(draft: Draft) -> Fill:
    """Scores that are all huge or NaN would leave nothing to compare."""
    return Fill.SMOOTH if draft.style.fill is Fill.EDGES else draft.style.fill


def _key_count(draft: Draft, rows: int) -> int:
    if draft.style.extent is Extent.LONG:
        return draft.choose.integer(1, 4111, (1031, 4099))
    return draft.size(2 * ROOM // rows)


def _use(draft: Draft, query: Value, may_page: bool) -> tuple[ops.Attention, dict[str, Value]]:
    choose, random, element = draft.choose, draft.random(), query.element
    batch, heads, queries, depth = query.shape
    key_heads = choose.one_of([n for n in range(heads, 0, -1) if heads % n == 0])
    keys, width = _key_count(draft, batch * heads * queries), choose.one_of((depth, depth, 5))
    given, pool = {}, (batch, key_heads, keys)
    if may_page and choose.chance(4):
        page = choose.one_of((16, 1, 5))
        count = math.ceil(keys / page)
        keys, pool = count * page, (count + 1, key_heads, page)
        given["pages"] = random.integers(-1, count + 2, (batch, count), np.int32)
    given["key"] = draft.tensor((*pool, depth), element, _tame(draft))
    given["value"] = draft.tensor((*pool, width), element, min(draft.style.fill, Fill.SMOOTH))
    is_empty = draft.style.extent is Extent.EMPTY
    if is_empty or choose.chance():
        given["lengths"] = random.integers(0, 1 if is_empty else keys + 2, batch, np.int32)
        for row, length in enumerate(() if "pages" in given else given["lengths"]):
            given["key"][row, :, length:] = given["value"][row, :, length:] = np.nan

    def table() -> list[int]:
        return [1 if choose.chance(3) else size for size in (batch, heads, queries, keys)]

    if choose.chance(3):
        shape = table()
        # Some rows are wholly masked.
        given["mask"] = random.random(shape) < random.choice([0, 0.3, 0.9, 1], (*shape[:3], 1))
    if choose.chance(3):
        bias = 3 * random.standard_normal(table())
        given["bias"] = convert(np.where(bias < -3, -np.inf, bias), element)
    if choose.chance(4):
        given["offsets"] = random.integers(-1, keys + 1, batch, np.int32)
    op = ops.Attention(
        choose.one_of((1, depth**-0.5, depth**-0.5)),
        causal=choose.chance(),
        offset=choose.one_of((0, keys - queries)),
        left_window=choose.integer(0, 200, (0, 2, 17, 100)) if choose.chance(3) else None,
        right_window=choose.integer(0, 200, (0, 2, 17)) if choose.chance(6) else None,
        soft_cap=2 * choose.chance(5),
        mask_fill=choose.one_of((-math.inf, -math.inf, -30000)),
        zero_masked_rows=choose.chance(),
        zero_nan_rows=choose.chance(6),
    )
    return op, {"query": query} | {name: draft.bind(x) for name, x in given.items()}


def _attention(draft: Draft, query: Value) -> Value:
    op, given = _use(draft, query, may_page=True)
    return op.on(draft.build, **given)


def _attention_grad(draft: Draft, query: Value) -> tuple[Value, ...]:
    op, given = _use(draft, query, may_page=False)
    shape = (*query.shape[:3], given["value"].shape[3])
    gradient = draft.bind(draft.tensor(shape, query.element, _tame(draft)))
    return ops.AttentionGrad(op).on(draft.build, gradient, **given)


def _rotary_embedding(draft: Draft, x: Value) -> Value:
    choose, (*rows, depth) = draft.choose, x.shape
    pairs = choose.integer(0, depth // 2, (depth // 2, depth // 2, depth // 4))
    shape = (*[1 if choose.chance(3) else size for size in rows], pairs)
    tables = [draft.operand(shape, x.element) for _ in range(2)]
    return draft.build.apply(ops.RotaryEmbedding(choose.chance()), x, *tables)


RECIPES = (
    Recipe("attention", _attention, only=_FLOATS, first=_query, probes=probes.ATTENTION),
    Recipe("attention_grad", _attention_grad, only=_FLOATS, first=_query),
    Recipe("rotary_embedding", _rotary_embedding, ranks=(1, 4), only=_FLOATS),
)
