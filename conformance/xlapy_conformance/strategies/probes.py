"""Cases of a fixed shape, tried under every seed, for faults that random ones rarely show."""

from __future__ import annotations

from functools import partial

import numpy as np

from xlapy.ir import Array, ElementType, Value, ops
from xlapy.ir.numerics import convert
from xlapy_conformance.strategies.draft import Draft


def _hard_rows(draft: Draft, length: int) -> Array:
    """Scores for a softmax that works in blocks, and must rescale as its maximum grows."""
    random, place = draft.random(), np.linspace(0, 1, length)
    rows = random.standard_normal((7, length))
    rows[0] += 12 * place
    rows[1] += 4 * np.floor(4 * place)
    rows[2, -1] = 9
    # Enough to overflow, from a stale maximum; and so low that a maximum from 0 loses them all.
    rows[3, length * 2 // 3 :] += 120
    rows[4] -= 200
    rows[5, : length // 2] = -np.inf
    rows[6, 0] = 9
    return rows


def _late_maxima(draft: Draft, element: ElementType) -> Value:
    return draft.build.apply(ops.Softmax(1), draft.bind(convert(_hard_rows(draft, 8209), element)))


def _longest_row(draft: Draft, element: ElementType) -> Value:
    """As long as a vocabulary, with a larger maximum near its end."""
    row = draft.random().standard_normal((1, 131_072))
    row[0, -77] = 12
    return draft.build.apply(ops.Softmax(1), draft.bind(convert(row, element)))


def _late_keys(queries: int, draft: Draft, element: ElementType) -> Value:
    """Each head has one of the hard rows, as the first feature of its keys."""
    random, rows = draft.random(), _hard_rows(draft, 1100)
    query, key, value = (random.standard_normal((1, 7, n, 8)) / 4 for n in (queries, 1100, 1100))
    query[..., 0], key[..., 0] = 1, np.nan_to_num(rows, neginf=0)
    value += np.linspace(-1, 1, 1100)[:, None]
    query, key, value = (convert(each, element) for each in (query, key, value))
    given = {"query": query, "key": key, "value": value, "mask": np.isfinite(rows)[None, :, None]}
    return ops.Attention(1).on(draft.build, **{name: draft.bind(x) for name, x in given.items()})


def _every_edge(op: ops.Attention, queries: int, draft: Draft, element: ElementType) -> Value:
    """Grouped heads over a cache, with each limit hiding some keys that the others do not."""
    query = draft.tensor((2, 4, queries, 16), element)
    key, value = (draft.tensor((2, 2, 150, 16), element) for _ in range(2))
    key[0, :, 133:] = value[0, :, 133:] = np.nan
    lengths, offsets = np.array([[133, 150], [135 - queries, 120 - queries]], np.int32)
    given = {"query": query, "key": key, "value": value, "lengths": lengths, "offsets": offsets}
    return op.on(draft.build, **{name: draft.bind(x) for name, x in given.items()})


def _dense_and_sparse(
    draft: Draft, element: ElementType, shape: tuple[int, ...], depth: int, columns: int
) -> tuple[Array, Array]:
    """Factors with every bit in use, the second with one number in each column.

    A result is then one product, so a rounded factor cannot hide in the error of a sum.
    """
    random, sparse = draft.random(), np.zeros((depth, columns))
    sparse[random.integers(depth, size=columns), np.arange(columns)] = random.uniform(1, 2, columns)
    return convert(random.uniform(1, 2, shape), element), convert(sparse, element)


def _full_tiles(side: int, is_constant: bool, draft: Draft, element: ElementType) -> Value:
    """Large enough for a matrix unit, which may not be used on anything smaller."""
    lhs, rhs = _dense_and_sparse(draft, element, (side, side), side, side)
    build = draft.build
    return build.matmul(draft.bind(lhs), build.constant(rhs) if is_constant else draft.bind(rhs))


def _full_convolution(draft: Draft, element: ElementType) -> Value:
    image, weights = _dense_and_sparse(draft, element, (1, 16, 16, 64), 9 * 64, 64)
    ones, layout = (1, 1), ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
    same = ops.Convolution(ones, ones, ones, ones, ones, (False, False), *layout, 1, 1, element)
    kernel = draft.build.constant(weights.reshape(3, 3, 64, 64))
    return draft.build.apply(same, draft.bind(image), kernel)


SOFTMAX = (_late_maxima, _longest_row)
ATTENTION = (
    partial(_late_keys, 1),
    partial(_late_keys, 19),
    partial(_every_edge, ops.Attention(0.25, causal=True, left_window=40), 1),
    partial(_every_edge, ops.Attention(0.25, left_window=33, right_window=5), 70),
)
DOT = (partial(_full_tiles, 128, True), partial(_full_tiles, 256, False))
CONVOLUTION = (_full_convolution,)
