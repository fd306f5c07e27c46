"""Ops whose results have a size that comes from data."""

from __future__ import annotations

from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.arranging import diagonal_numbers
from xlapy.importers.tracing.indexing import put
from xlapy.importers.tracing.selection import coordinates, packed, running_sum, true_positions
from xlapy.importers.tracing.sorting import equal_runs, lexical_order, sort_keys
from xlapy.importers.tracing.tensor import Tensor, broadcast, read_sizes, where
from xlapy.ir import I32, I64, ops
from xlapy.ir.sizes import maximum


def _indices(positions: Tensor, x: Tensor) -> Tensor:
    if not x.rank:
        return positions.like(0).broadcast_to((positions.size, 0))
    return coordinates(positions, x.shape, 1)


@aten("nonzero")
def nonzero(x: Tensor) -> Tensor:
    return _indices(true_positions(x.differs(0).flatten()), x)


@aten("nonzero_static")
def nonzero_static(x: Tensor, *, size: int, fill_value: int) -> Tensor:
    holds = x.differs(0).flatten()
    positions = packed(holds, holds.positions(0, I32), x.like(-1, I32).broadcast_to([size]))
    return where(positions.unsqueeze(1) < 0, fill_value, _indices(positions, x).to(I64))


@aten("tril_indices", "triu_indices")
def triangle_indices(rows: int, columns: int, offset: int, *, node: Call) -> Tensor:
    numbers = diagonal_numbers(node.constant(0, I32).broadcast_to((rows, columns)))
    holds = numbers <= offset if "tril" in str(node.fx.target) else numbers >= offset
    return nonzero_static(holds, size=node.shape[1], fill_value=0).transpose(1, 0)


@aten("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = broadcast(x, mask)
    return x.flatten().take(0, true_positions(mask.flatten()))


def _unique(x: Tensor, dim: int | None, sorts: bool) -> list[Tensor]:
    """The distinct items, which of those each item is, and their counts. No NaN equals another."""
    items, axis = (x.flatten(), 0) if dim is None else (x, x.axis(dim))
    columns = items.move_axis(axis, 0).flatten(1).transpose(1, 0)
    order = lexical_order(sort_keys(columns)) if sorts else x.iota(columns.shape[1])
    firsts, groups, counts = equal_runs(columns, order)
    return [items.take(axis, firsts), groups.reshape(x.shape) if dim is None else groups, counts]


def _as_asked(results: list[Tensor], *wanted: bool) -> list[Tensor]:
    """One that is not asked for is empty."""
    empty = results[0].iota(0)
    return [x if is_wanted else empty for x, is_wanted in zip(results, (True, *wanted))]


@aten("_unique", "_unique2")
def unique(x: Tensor, _: bool, *wanted: bool) -> list[Tensor]:
    return _as_asked(_unique(x, None, sorts=True), *wanted)


@aten("unique_dim")
def unique_dim(x: Tensor, dim: int, *_: bool) -> list[Tensor]:
    return _unique(x, dim, sorts=True)


@aten("unique_consecutive")
def unique_consecutive(x: Tensor, groups: bool, counts: bool, dim: int | None) -> list[Tensor]:
    results = _unique(x, dim, sorts=False)
    return _as_asked(results, groups, counts) if dim is None else results


@aten("unique_dim_consecutive")
def unique_dim_consecutive(x: Tensor, dim: int, *_: bool) -> list[Tensor]:
    return _unique(x, dim, sorts=False)


@aten("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, *, output_size: int | None) -> Tensor:
    (repeats >= 0).check("a count of repeats must not be negative", repeats)
    total = repeats.maximum(0).sum([0], keep=False)
    if output_size is None:
        output_size = maximum(read_sizes(total)[0], 0)
    else:
        total.equals(output_size).check(f"the repeats must add up to {output_size}", total)
    blank = repeats.like(0, I32).broadcast_to([output_size])
    return running_sum(put(blank, 0, running_sum(repeats, 0), blank.like(1), ops.Add()), 0)


@aten("bincount")
def bincount(x: Tensor, weights: Tensor | None, least: int, *, node: Call) -> Tensor:
    x = x.to(I64)
    (x >= 0).check("bincount's elements must not be negative", x)
    (needed,) = read_sizes(x.reduce(ops.Maximum(), -1, [0], keep=False) + 1)
    blank = node.constant(0, node.element).broadcast_to([maximum(needed, least)])
    return put(
        blank, 0, x, blank.like(1) if weights is None else weights.to(node.element), ops.Add()
    )
