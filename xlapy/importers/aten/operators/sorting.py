"""Sorts, what is picked from a sorted axis, and searches. NaN is the greatest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from xlapy.importers.aten.operators.indexing import at_least_vector, checked
from xlapy.importers.aten.promotion import common_element
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.indexing import take_along
from xlapy.importers.tracing.loops import repeat_while
from xlapy.importers.tracing.reductions import running
from xlapy.importers.tracing.sorting import sort_keys, sorted_by, top_k
from xlapy.importers.tracing.tensor import Tensor, require, where
from xlapy.ir import I32, extremes, ops
from xlapy.ir.sizes import is_open, range_of

#: `isin` compares each element with up to this many others, and searches among more.
_MAX_COMPARED = 64


def _sorted(x: Tensor, dim: int, descending: bool = False) -> list[Tensor]:
    x = at_least_vector(x)
    return sorted_by(sort_keys(x), x, x.positions(dim, I32), axis=dim, descending=descending)


@aten("sort.default")
def sort(x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    return [each.reshape(x.shape) for each in _sorted(x, dim, descending)]


@aten("sort.stable")
def stable_sort(x: Tensor, *, stable: bool | None, dim: int, descending: bool) -> list[Tensor]:
    return sort(x, dim, descending)


@aten("topk")
def topk(x: Tensor, count: int, dim: int, largest: bool, _: bool) -> Sequence[Tensor]:
    return top_k(x, count, dim, largest) if x.rank else (x, x.like(0, I32))


def _picked(tensors: Sequence[Tensor], dim: int, places: Tensor, node: Call) -> list[Tensor]:
    return [take_along(each, dim, places).reshape(node.shape) for each in tensors]


@aten("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int, _: bool, *, node: Call) -> list[Tensor]:
    return [each.at(dim, k - 1).reshape(node.shape) for each in _sorted(x, dim)]


def _middle(x: Tensor, dim: int, node: Call, skips_nan: bool) -> list[Tensor]:
    """The lower median. Unless NaNs are skipped, the first of them takes its place."""
    values, indices = _sorted(x, dim)
    numbers = values.equals(values).to(I32).sum([dim])
    middle = (numbers - 1) / 2
    if not skips_nan:
        middle = where(numbers < values.shape[dim], numbers, middle)
    return _picked((values, indices), dim, middle, node)


def _register_median(name: str, skips_nan: bool) -> None:
    @aten(f"{name}.dim")
    def along(x: Tensor, dim: int, _: bool, *, node: Call) -> list[Tensor]:
        return _middle(x, dim, node, skips_nan)

    @aten(f"{name}.default")
    def of_all(x: Tensor, *, node: Call) -> Tensor:
        if x.size == 0:
            return x.like(math.nan if x.element.is_float else x.element.integer_range[0])
        return _middle(x.flatten(), 0, node, skips_nan)[0]


_register_median("median", skips_nan=False)
_register_median("nanmedian", skips_nan=True)


@aten("mode")
def mode(x: Tensor, dim: int, _: bool, *, node: Call) -> list[Tensor]:
    """The least of the most frequent values, and its last index."""
    values, indices = _sorted(x, dim)
    places = values.positions(dim, I32)
    starts = where(values.differs(values.pad(dim, 1, -1)), places, 0)
    repeats = places - running(starts, ops.Maximum(), extremes(I32)[0], dim)
    ends = where(repeats.equals(repeats.max([dim])), places, values.shape[dim])
    return _picked((values, indices), dim, ends.min([dim]), node)


def search(table: Tensor, values: Tensor, right: bool) -> Tensor:
    """Bisects a vector, or each row of a table for the values in the same row."""
    length = table.shape[-1]
    read = partial(table.take, 0) if table.rank == 1 else partial(take_along, table, -1)

    def halve(_: Tensor, bounds: Sequence[Tensor]) -> Sequence[Tensor]:
        low, high = bounds
        middle = low + ((high - low) >> 1)
        # Asked in this way, a NaN goes after every number.
        is_before = (low >= high) | (read(middle) > values if right else read(middle) >= values)
        return where(is_before, low, middle + 1), where(is_before, middle, high)

    count = values.like(length, I32)
    bounds: Sequence[Tensor] = [x.broadcast_to(values.shape) for x in (count.like(0), count)]
    if is_open(length):
        return repeat_while(lambda step, _: (count >> step) > 0, bounds, halve)[0]
    for _ in range(int(length).bit_length()):
        bounds = halve(count, bounds)
    return bounds[0]


def _promoted(node: Call, first: Any, second: Any) -> tuple[Tensor, Tensor]:
    """The node's first two arguments, in either order, as tensors of their common type."""
    element = common_element(node)
    return node.constant(first, element), node.constant(second, element)


@aten("searchsorted")
def searchsorted(
    table: Tensor,
    values: Any,
    *,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Tensor | None,
    node: Call,
) -> Tensor:
    require(side in (None, "left", "right"), f"side must be 'left' or 'right', not '{side}'")
    if sorter is not None:
        table = take_along(table, -1, checked(sorter, table.shape[-1]))
    table, values = _promoted(node, table, values)
    return search(table, values, right or side == "right")


@aten("bucketize")
def bucketize(
    values: Any, boundaries: Tensor, *, out_int32: bool, right: bool, node: Call
) -> Tensor:
    return search(*_promoted(node, boundaries, values), right)


@aten("isin")
def isin(wanted: Any, among: Any, *, assume_unique: bool, invert: bool, node: Call) -> Tensor:
    elements, others = _promoted(node, wanted, among)
    others = others.flatten()
    if range_of(others.size)[1] <= _MAX_COMPARED:
        found = elements.unsqueeze(-1).equals(others).reduce(ops.Or(), False, [-1], keep=False)
    else:
        others, _ = _sorted(others, 0)
        places = search(sort_keys(others), sort_keys(elements), right=False)
        found = others.take(0, places).equals(elements) & (places < others.size)
    return ~found if invert else found
