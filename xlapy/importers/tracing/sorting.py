"""Sorts in NumPy's order: the two zeros tie, and so do all NaNs, which are the greatest."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xlapy.importers.tracing.indexing import put, take_along
from xlapy.importers.tracing.loops import repeat, row
from xlapy.importers.tracing.selection import running_count, true_positions
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import I32, I64, Builder, ops
from xlapy.ir.sizes import is_same
from xlapy.passes.lowering.sort import total_order_rank


def sort_keys(x: Tensor) -> Tensor:
    """Integers in the same order."""
    if not x.element.is_float:
        return x.to(I32) if x.element.bits < 32 else x
    x = x.widened()
    x = where(x.differs(x), math.nan, where(x.equals(0), 0, x))
    return x.wrap(total_order_rank(x.build, x.value))


def sorted_by(
    keys: Tensor, *values: Tensor, axis: int = 0, descending: bool = False
) -> list[Tensor]:
    """Each of `values` in the order of the integer keys. Ties keep their order."""
    operands, direction = [x.value for x in (keys, *values)], "GT" if descending else "LT"
    pairs = [each.type.with_shape(()) for each in operands for _ in range(2)]
    is_before = Builder.trace(pairs, lambda build, a, b, *_: build.compare(direction, a, b))
    results = keys.build.apply_all(ops.Sort(keys.axis(axis), is_before), *operands)
    return list(map(keys.wrap, results[1:]))


def top_k(x: Tensor, count: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The values, and their i64 indices. Of equal elements the earlier comes first."""
    rows = x.move_axis(axis, -1)
    keys = rows if largest else -rows if x.element.is_float else ~rows
    if x.element.is_float:
        # The op ranks in total order.
        nan = math.copysign(math.nan, 1 if largest else -1)
        keys = where(rows.differs(rows), nan, where(rows.equals(0), 0, keys))
    indices = x.wrap(x.build.apply_all(ops.TopK(count), keys.value)[1])
    values = take_along(rows, -1, indices)
    return values.move_axis(-1, axis), indices.to(I64).move_axis(-1, axis)


def lexical_order(keys: Tensor) -> Tensor:
    """Of the columns of a matrix. It sorts by each row in turn, from the last."""
    count, places = keys.shape[0], keys.iota(keys.shape[1])

    def by_row(step: Tensor, held: Sequence[Tensor]) -> list[Tensor]:
        return sorted_by(row(keys, count - 1 - step).take(0, held[0]), held[0])

    if is_same(count, 1):
        return sorted_by(keys.squeeze(0), places)[0]
    return places if is_same(count, 0) else repeat(count, [places], by_row)[0]


def equal_runs(columns: Tensor, order: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Finds the runs of equal columns, when those are taken in this order.

    It gives the first column of each run, the run of each column, and the length of each run.
    """
    in_order, places = columns.take(1, order), order.positions(0, I32)
    is_new = in_order.differs(in_order.take(1, places - 1)).reduce(ops.Or(), False, [0], keep=False)
    is_new = is_new | places.equals(0)
    starts = true_positions(is_new)
    runs = put(order, 0, order, running_count(is_new) - 1)
    return order.take(0, starts), runs, starts.pad(0, -1, 1, order.size) - starts
