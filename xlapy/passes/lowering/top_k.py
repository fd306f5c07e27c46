"""Lowers top-k to a selection, so that only the elements that are wanted are sorted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from xlapy.ir import I32, Builder, Node, Op, TensorType, Value, ops
from xlapy.passes.lowering.arranging import (
    flatten,
    is_too_large_to_index,
    pad_axes,
    repeat,
    scaled,
    slice_all,
)
from xlapy.passes.lowering.sort import RANKED_FLOATS, flip_negatives, total_order_rank
from xlapy.passes.rewrite import Replacement, Rule

#: Up to this many elements are found one after another, each with a pass over the row.
_MAX_ROUNDS = 8
#: With fewer elements than this for each one wanted, sorting the whole row is as quick.
_MIN_LENGTH_PER_K = 2
#: Fewer elements in all are just sorted, which takes fewer ops.
_MIN_ELEMENTS = 1024
#: Shorter blocks rule out too little to repay a selection among their maxima.
_MIN_BLOCK = 4
#: Comparing all pairs beats a sorting network up to this length. Unfused, the pairs take memory.
_MAX_COUNTED = 512
_MAX_PAIRS = 1 << 22


def top_k_by_selection(node: Node, build: Builder) -> Replacement:
    k, (operand,) = cast(ops.TopK, node.op).k, node.operands
    element, length = operand.element, operand.shape[-1]
    ranked = element in RANKED_FLOATS or element.is_integer
    if not ranked or length < _MIN_LENGTH_PER_K * k or is_too_large_to_index(node):
        return None
    if operand.type.size < _MIN_ELEMENTS:
        return None
    ranks = build.reshape(operand, (operand.type.size // length, length))
    ranks = total_order_rank(build, ranks) if element.is_float else ranks
    # This size of block leaves about as many maxima as candidates.
    size = 1 << math.isqrt(length // k).bit_length() - 1
    if k == 1 or size < _MIN_BLOCK:
        best, places = _best(build, ranks, k)
    else:
        candidates, blocks = _best_blocks(build, ranks, k, size)
        best, at = _best(build, candidates, k)
        starts = scaled(build, _pick(build, blocks, build.divide(at, size)), size)
        places = build.add(starts, build.remainder(at, size))
    best = build.bitcast(flip_negatives(build, best), element) if element.is_float else best
    return [build.reshape(each, node.type.shape) for each in (best, places)]


def _best_blocks(build: Builder, ranks: Value, k: int, size: int) -> tuple[Value, Value]:
    """The best `k` elements lie in the `k` blocks with the best maxima. Gives those, and which."""
    (rows, length), lowest = ranks.shape, ranks.element.integer_range[0]
    count = -(-length // size)
    # Padding has the lowest rank and the highest positions, so it loses every tie too.
    padded = pad_axes(build, ranks, lowest, {1: (0, count * size - length)})
    table = build.reshape(padded, (rows * count, size))
    maxima = build.reshape(build.reduce_max(table, 1), (rows, count))
    if k <= _MAX_ROUNDS:
        chosen = _best_in_rounds(build, maxima, k)[1]
        chosen = _order_by(build, "LT", chosen, chosen)
    else:
        chosen = _places_above_threshold(build, maxima, k)
    candidates = build.apply(ops.Take(), table, _flat_places(build, chosen, count))
    return build.reshape(candidates, (rows, k * size)), chosen


def _best(build: Builder, ranks: Value, k: int) -> Sequence[Value]:
    """The `k` greatest of each row, greatest first, and their places."""
    if k <= _MAX_ROUNDS:
        return _best_in_rounds(build, ranks, k)
    places = _places_above_threshold(build, ranks, k)
    places = _order_by(build, "GT", _pick(build, ranks, places), places)
    return _pick(build, ranks, places), places


def _order_by(build: Builder, direction: str, keys: Value, values: Value) -> Value:
    """Each row of values in the order of its integer keys. Ties keep their order."""
    rows, length = keys.shape
    pairs = (rows, length, length)
    if length > _MAX_COUNTED or math.prod(pairs) > _MAX_PAIRS:
        return _sort_rows(build, direction, keys, values)[1]
    # An element's slot is the number of elements that go before it.
    other, own = (build.broadcast_in_dim(keys, pairs, (0, axis)) for axis in (1, 2))
    is_earlier = build.compare("LT", build.iota(pairs, I32, 1), build.iota(pairs, I32, 2))
    wins_tie = build.and_(is_earlier, build.compare("EQ", other, own))
    goes_before = build.or_(build.compare(direction, other, own), wins_tie)
    slots = build.reduce_sum(build.convert(goes_before, I32), 1)
    return _place(build, values, _flat_places(build, slots, length), length)


def _best_in_rounds(build: Builder, ranks: Value, k: int) -> Sequence[Value]:
    """Each round finds the best of the elements that come after the last round's in the order."""
    (rows, length), (lowest, highest) = ranks.shape, ranks.element.integer_range

    def first_place(inner: Builder, found: Value) -> Value:
        return inner.reduce_min(inner.select(found, inner.iota(found.shape, I32, 1), length), 1)

    if k == 1:
        best = build.reduce_max(ranks, 1)
        place = first_place(build, _against(build, "EQ", ranks, best))
        return [build.reshape(each, (rows, 1)) for each in (best, place)]

    def round_(
        inner: Builder, i: Value, held: Sequence[Value], fixed: Sequence[Value]
    ) -> list[Value]:
        (last, last_place, *lists), (ranks,) = held, fixed

        def later(rank: Value) -> Value:
            """Where an element of this rank would not have been found yet."""
            is_tie = inner.compare("EQ", rank, last)
            start = inner.select(is_tie, last_place, -1)
            return _against(inner, "GT", inner.iota(ranks.shape, I32, 1), start)

        ties = inner.and_(_against(inner, "EQ", ranks, last), later(last))
        is_left = inner.or_(_against(inner, "LT", ranks, last), ties)
        best = inner.reduce_max(inner.select(is_left, ranks, lowest), 1)
        place = first_place(inner, inner.and_(_against(inner, "EQ", ranks, best), later(best)))
        corner = i, inner.constant(0, I32)
        news = [inner.reshape(each, (1, rows)) for each in (best, place)]
        longer = [inner.apply(ops.DynamicUpdateSlice(), *x, *corner) for x in zip(lists, news)]
        return [best, place, *longer]

    starts = (ranks.element, highest), (I32, -1)
    state = [build.full(TensorType(s, e), x) for s in ((rows,), (k, rows)) for e, x in starts]
    return [build.transpose(each, (1, 0)) for each in repeat(build, k, state, [ranks], round_)[2:]]


def _places_above_threshold(build: Builder, ranks: Value, k: int) -> Value:
    """The places of the `k` greatest of each row, in the row's order."""
    rows, element = ranks.shape[0], ranks.element

    def count(inner: Builder, flags: Value) -> Value:
        return inner.reduce_sum(inner.convert(flags, I32), 1)

    def try_bit(
        inner: Builder, _: Value, held: Sequence[Value], fixed: Sequence[Value]
    ) -> list[Value]:
        threshold, bit = held
        # Flipping the top bit of the lowest signed value raises it too.
        raised = inner.xor(threshold, inner.broadcast_to(bit, (rows,)))
        enough = inner.compare("GE", count(inner, _against(inner, "GE", fixed[0], raised)), k)
        return [inner.select(enough, raised, threshold), inner.shift_right_logical(bit, 1)]

    # The rank of the k-th greatest is the highest that k elements reach. Find it bit by bit.
    lowest, highest = element.integer_range
    top_bit = build.constant(lowest or highest // 2 + 1, element)
    start = build.full(TensorType((rows,), element), lowest), top_bit
    threshold = repeat(build, element.bits, start, [ranks], try_bit)[0]

    # Those above the threshold take the first slots. Ties follow, until the slots run out.
    above, tied = (_against(build, direction, ranks, threshold) for direction in ("GT", "EQ"))
    room = build.subtract(k, count(build, above))
    kept = build.or_(
        above, build.and_(tied, _against(build, "LE", _running_count(build, tied), room))
    )
    slots = _flat_places(build, build.subtract(_running_count(build, kept), 1), k)
    slots = build.select(flatten(build, kept), slots, -1)
    return _place(build, build.iota(ranks.shape, I32, 1), slots, k)


def _place(build: Builder, values: Value, slots: Value, length: int) -> Value:
    """Rows of `length` that hold each value at its flat slot, unless that is -1."""
    rows = values.shape[0]
    blank = build.full(values.type.with_shape((rows * length, 1)), 0)
    column = build.reshape(values, (values.type.size, 1))
    return build.reshape(build.apply(ops.Put(), blank, slots, column), (rows, length))


def _running_count(build: Builder, flags: Value) -> Value:
    length, ones = flags.shape[1], (1, 1)
    add = Builder.trace([TensorType((), I32)] * 2, Builder.add)
    scan = ops.ReduceWindow((1, length), ones, ones, ones, (0, length - 1), (0, 0), add)
    return build.apply(scan, build.convert(flags, I32), build.constant(0, I32))


def _against(build: Builder, direction: str, rows: Value, bounds: Value) -> Value:
    """Compares each row's elements with that row's bound."""
    return build.compare(direction, rows, build.broadcast_in_dim(bounds, rows.shape, (0,)))


def _flat_places(build: Builder, places: Value, length: int) -> Value:
    """Places in rows of `length`, as places in all the rows laid end to end."""
    return flatten(build, build.add(places, scaled(build, build.iota(places.shape, I32), length)))


def _pick(build: Builder, rows: Value, places: Value) -> Value:
    column = build.reshape(rows, (rows.type.size, 1))
    picked = build.apply(ops.Take(), column, _flat_places(build, places, rows.shape[1]))
    return build.reshape(picked, places.shape)


def _sort_rows(build: Builder, direction: str, keys: Value, *others: Value) -> Sequence[Value]:
    before = ops.Compare(direction, total_order=keys.element.is_float)
    scalars = [each.type.with_shape(()) for each in (keys, *others) for _ in range(2)]
    comparator = Builder.trace(scalars, lambda inner, a, b, *_: inner.apply(before, a, b))
    return build.apply_all(ops.Sort(1, comparator), keys, *others)


def top_k_by_sorting(node: Node, build: Builder) -> Replacement:
    if is_too_large_to_index(node):
        return None
    k, (operand,) = cast(ops.TopK, node.op).k, node.operands
    rows = build.reshape(operand, (operand.type.size // operand.shape[-1], operand.shape[-1]))
    in_order = _sort_rows(build, "GT", rows, build.iota(rows.shape, I32, 1))
    return [build.reshape(x, node.type.shape) for x in slice_all(build, in_order, 1, slice(k))]


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {
    ops.TopK: (top_k_by_selection, top_k_by_sorting),
}
