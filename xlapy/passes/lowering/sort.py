"""Lowers a sort to a bitonic network in a few loops."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias, cast

from xlapy.ir import BF16, F16, F32, F64, I32, Builder, Function, Node, Op, TensorType, Value, ops
from xlapy.ir.ops.contraction import other_axes
from xlapy.ir.ops.reduction import combiner_of
from xlapy.ir.types import integer_type
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.lowering.arranging import (
    MAX_ROWS,
    element_at,
    flatten,
    merge_axes,
    pad_axes,
    repeat,
    scaled,
    unmerge_axes,
)
from xlapy.passes.rewrite import Replacement, Rule, rewrite

RANKED_FLOATS = (BF16, F16, F32, F64)
#: Fewer lines than this fill no vector, so each is cut into this many runs that lie side by side.
_RUNS = 8
#: A shorter line is not worth cutting.
_MIN_CUT_LENGTH = 128

#: Gives a step's new tables from (builder, own tables, the partners', where the lesser belongs).
_Exchange: TypeAlias = Callable[[Builder, Sequence[Value], Sequence[Value], Value], list[Value]]


def sort_by_network(node: Node, build: Builder) -> Replacement:
    """Sorts the keys with their positions, then fetches each operand once in the order found."""
    op, shape = cast(ops.Sort, node.op), node.type.shape
    if shape[op.axis] == 1:
        return node.operands
    if node.type.size > MAX_ROWS // 2:
        return None
    # With the sorted axis first, each step moves whole rows and works on all lines at once.
    groups = (op.axis,), other_axes(len(shape), (op.axis,))
    tables = [merge_axes(build, operand, *groups) for operand in node.operands]
    (length, lines), element = tables[0].shape, tables[0].element
    is_cut = lines < _RUNS and length >= _MIN_CUT_LENGTH
    spare = (1 << (length - 1).bit_length()) - length if is_cut else 0
    plain = _plain_direction(op.comparator)
    if plain and element.is_integer:
        # Equal integers cannot be told apart, so they need no positions.
        last = element.integer_range[plain == "LT"]
        padded = pad_axes(build, tables[0], last, {0: (0, spare)})
        (table,) = _run_network(build, [padded], partial(_exchange_integers, plain), is_cut)
        return unmerge_axes(build, build.slice_axis(table, 0, 0, length), shape, *groups)

    make_keys, less = _split_comparator(op.comparator)
    keys = [
        pad_axes(build, x, 0, {0: (0, spare)}) for x in build.inline_at_each(make_keys, *tables)
    ]
    exchange = partial(_exchange_stably, less, length if spare else None)
    order = _run_network(build, [build.iota(keys[0].shape, I32), *keys], exchange, is_cut)[0]
    order = build.slice_axis(order, 0, 0, length)
    at = build.add(scaled(build, order, lines), build.iota(order.shape, I32, 1))
    columns = [build.reshape(table, (table.type.size, 1)) for table in tables]
    fetched = [build.apply(ops.Take(), column, flatten(build, at)) for column in columns]
    return [unmerge_axes(build, each, shape, *groups) for each in fetched]


def _plain_direction(comparator: Function) -> str | None:
    """LT or GT, if the comparator is just that comparison of one operand."""
    compare = combiner_of(comparator)
    is_strict = isinstance(compare, ops.Compare) and compare.direction in ("LT", "GT")
    return cast(ops.Compare, compare).direction if is_strict else None


def _exchange_integers(
    direction: str, build: Builder, mine: Sequence[Value], theirs: Sequence[Value], is_lower: Value
) -> list[Value]:
    ends = build.minimum(*mine, *theirs), build.maximum(*mine, *theirs)
    return [build.select(is_lower, *(ends if direction == "LT" else ends[::-1]))]


def _exchange_stably(
    less: Function,
    padding_start: int | None,
    build: Builder,
    mine: Sequence[Value],
    theirs: Sequence[Value],
    is_lower: Value,
) -> list[Value]:
    """The first table holds the position at which each element began, and the others its keys."""
    # Both rows ask the same question, whether the element that began later is less. So ties
    # keep their order, and no element is lost even if the comparator is no order at all.
    began_first = build.compare("LT", mine[0], theirs[0])
    pairs = [
        build.select(began_first, *choices)
        for own, other in zip(mine[1:], theirs[1:])
        for choices in ((other, own), (own, other))
    ]
    (overtakes,) = build.inline_at_each(less, *pairs)
    if padding_start is not None:
        is_real = build.compare("LT", build.maximum(mine[0], theirs[0]), padding_start)
        overtakes = build.and_(overtakes, is_real)
    swap = build.xor(build.xor(began_first, overtakes), is_lower)
    return [build.select(swap, other, own) for own, other in zip(mine, theirs)]


def _run_network(
    build: Builder, tables: Sequence[Value], exchange: _Exchange, is_cut: bool
) -> Sequence[Value]:
    """Sorts every column of the tables.

    In a step, row `i` meets row `i ^ mask`, and the lower row gets the lesser element. Rows past
    the end would hold the greatest elements and never move, so any length works unpadded.
    """
    length, lines = tables[0].shape
    masks = []
    for level in range(1, (length - 1).bit_length() + 1):
        masks += [(1 << level) - 1, *[1 << bit for bit in reversed(range(level - 1))]]
    if not is_cut:
        return _run_steps(build, tables, masks, exchange)

    def reshaped(tables: Sequence[Value], *shape: int) -> list[Value]:
        return [build.reshape(table, shape) for table in tables]

    def transposed(tables: Sequence[Value], first: int, second: int) -> list[Value]:
        return [build.transpose(x, (1, 0, 2)) for x in reshaped(tables, first, second, lines)]

    # Only the few steps that reach from one run into another move less than whole rows of runs.
    run = length // _RUNS
    tables = transposed(tables, _RUNS, run)
    for stays_in_run, steps in itertools.groupby(masks, lambda mask: mask < run):
        if stays_in_run:
            tables = _run_steps(build, reshaped(tables, run, _RUNS * lines), list(steps), exchange)
        else:
            moved = [mask % run * _RUNS + mask // run for mask in steps]
            tables = _run_steps(build, reshaped(tables, length, lines), moved, exchange, _RUNS)
    return reshaped(transposed(tables, run, _RUNS), length, lines)


def _run_steps(
    build: Builder, tables: Sequence[Value], masks: list[int], exchange: _Exchange, runs: int = 0
) -> Sequence[Value]:
    """With `runs`, row `i` belongs to run `i % runs`, and the row of the lower run is the lower."""
    shape = tables[0].shape

    def step(inner: Builder, mine: Sequence[Value], mask: Value) -> list[Value]:
        row = inner.iota(shape[:1], I32)
        partner = inner.xor(row, inner.broadcast_to(mask, row.shape))
        partner = inner.select(inner.compare("LT", partner, shape[0]), partner, row)
        theirs = [inner.apply(ops.Take(), table, partner) for table in mine]
        places = [inner.and_(each, runs - 1) if runs else each for each in (row, partner)]
        is_lower = inner.broadcast_in_dim(inner.compare("LT", *places), shape, (0,))
        return exchange(inner, mine, theirs, is_lower)

    def two_steps(
        inner: Builder, i: Value, mine: Sequence[Value], fixed: Sequence[Value]
    ) -> Sequence[Value]:
        # A step cannot work in place. The second brings the tables back, which spares a copy.
        for each in fixed:
            mine = step(inner, mine, element_at(inner, each, i))
        return mine

    if len(masks) % 2:
        tables, masks = step(build, tables, build.constant(masks[0], I32)), masks[1:]
    halves = [build.constant(masks[first::2], I32) for first in (0, 1)]
    return repeat(build, len(masks) // 2, tables, halves, two_steps) if masks else tables


def total_order_rank(build: Builder, floats: Value) -> Value:
    """Signed integers that compare as the floats do in total order."""
    integer = integer_type(floats.element.bits, signed=True)
    return flip_negatives(build, build.bitcast(floats, integer))


def flip_negatives(build: Builder, bits: Value) -> Value:
    """Between a float's bits and its rank, in either direction."""
    flipped = build.xor(bits, bits.element.integer_range[1])
    return build.select(build.compare("LT", bits, 0), flipped, bits)


def _compare_as_integers(node: Node, build: Builder) -> Replacement:
    """Spells out a total-order comparison, so that its work on each side becomes part of a key."""
    op = node.op
    if not (isinstance(op, ops.Compare) and op.total_order):
        return None
    if node.operands[0].element not in RANKED_FLOATS:
        return None
    return build.compare(op.direction, *[total_order_rank(build, x) for x in node.operands])


def _split_comparator(comparator: Function) -> tuple[Function, Function]:
    """Two functions: the keys of one element, and a comparator of those keys.

    A key is whatever the comparator works out from one side alone. It is then worked out once per
    element, not in every step, and operands that the comparator ignores stay out of the network.
    """
    comparator = eliminate_dead_code(rewrite(comparator, [_compare_as_integers]))
    keys = Builder("keys")
    elements = [keys.parameter(type_) for type_ in comparator.parameter_types[::2]]
    sides = {value: {i % 2} for i, value in enumerate(comparator.parameters)}
    # What each one-sided value is as a function of one element, the same for either side.
    as_key = {value: elements[i // 2] for i, value in enumerate(comparator.parameters)}
    made: dict[tuple[Op, tuple[Value, ...]], tuple[Value, ...]] = {}
    rest = []
    for node in comparator.nodes:
        reads = {side for operand in node.operands for side in sides[operand]}
        sides.update(dict.fromkeys(node.results, reads))
        if len(reads) != 1:
            rest.append(node)
        if len(reads) != 2:
            operands = tuple(as_key[operand] for operand in node.operands)
            if (node.op, operands) not in made:
                made[node.op, operands] = keys.apply_all(node.op, *operands)
            as_key.update(zip(node.results, made[node.op, operands]))

    used = [*[operand for node in rest for operand in node.operands], *comparator.results]
    one_sided = [value for value in used if len(sides[value]) == 1]
    found = list(dict.fromkeys(as_key[value] for value in one_sided))
    scalars = all(isinstance(key.any_type, TensorType) and not key.shape for key in found)
    if not (found and scalars):
        return eliminate_dead_code(keys.finish(*elements)), comparator
    less = Builder("less")
    pairs = {(key, side): less.parameter(key.type) for key in found for side in (0, 1)}
    values = {value: pairs[as_key[value], min(sides[value])] for value in one_sided}
    for node in rest:
        results = less.apply_all(node.op, *[values[operand] for operand in node.operands])
        values.update(zip(node.results, results))
    result = values[comparator.results[0]]
    return eliminate_dead_code(keys.finish(*found)), eliminate_dead_code(less.finish(result))


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {
    ops.Sort: (sort_by_network,),
}
