"""Gathers and scatters. An index that a model gives is checked against its axis."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xlapy.importers.onnx.operators.blocks import packed_matrix
from xlapy.importers.onnx.operators.registry import choose, operator
from xlapy.importers.tracing.indexing import check_range, put_at, take_along, wrapped
from xlapy.importers.tracing.selection import true_positions
from xlapy.importers.tracing.tensor import Tensor, integer_mean, require, stack, where
from xlapy.ir import I64, Op, ops
from xlapy.ir.sizes import minimum

_REDUCTIONS: dict[str, Op | None] = {
    "none": None,
    "add": ops.Add(),
    "mul": ops.Multiply(),
    "max": ops.Maximum(),
    "min": ops.Minimum(),
}


def _checked(indices: Tensor, size: int) -> Tensor:
    check_range(indices, "an index", -size, size - 1)
    return indices


def _checked_coordinates(indices: Tensor, sizes: Sequence[int]) -> Tensor:
    for column, size in zip(range(indices.shape[-1]), sizes):
        _checked(indices.at(-1, column), size)
    return indices


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    length = x.shape[x.axis(axis)]
    if x.axis(axis) == 0 and (table := packed_matrix(x, 0)):
        return table.rows(wrapped(_checked(indices, length), length))
    if not indices.rank and isinstance(indices.value.op, ops.Constant):
        index = indices.known().item()
        require(-length <= index < length, f"the index {index} is outside an axis of size {length}")
        return x.at(axis, index + length if index < 0 else index)
    return x.take(axis, wrapped(_checked(indices, length), length))


@operator("GatherElements")
def checked_gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return gather_elements(x, _checked(indices, x.shape[x.axis(axis)]), axis=axis)


def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return take_along(x, axis, wrapped(indices, x.shape[axis]))


@operator("GatherND")
def checked_gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return gather_nd(x, _checked_coordinates(indices, x.shape[batch_dims:]), batch_dims=batch_dims)


def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    last, end = indices.rank - 1, batch_dims + indices.shape[-1]
    batch, indexed = range(batch_dims), range(batch_dims, end)
    sizes = [minimum(size, 1) if axis < end else size for axis, size in enumerate(x.shape)]
    op = ops.Gather(range(last, last + x.rank - end), indexed, batch, batch, indexed, last, sizes)
    return x.op(op, wrapped(indices, x.shape[batch_dims:end]))


def scatter(x: Tensor, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """The last axis of `places` holds coordinates along the first axes of `x`."""
    if reduction == "mean":
        return _scatter_mean(x, places, updates)
    return put_at(x, places, updates, choose("reduction", reduction, _REDUCTIONS))


def _scatter_mean(x: Tensor, places: Tensor, updates: Tensor) -> Tensor:
    def add_up(held: Tensor, new: Tensor) -> Tensor:
        return scatter(held, places, new, "add")

    count = add_up(*[x.like(1, I64).broadcast_to(each.shape) for each in (x, updates)])
    if not x.element.is_float:
        return integer_mean(add_up, [x, updates], count)[0]
    total = add_up(x.widened(), updates.widened())
    return (total / count.to(total.element)).to(x.element)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    sizes = x.shape[: indices.shape[-1]]
    return scatter(x, wrapped(_checked_coordinates(indices, x.shape), sizes), updates, reduction)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    others = [each for each in range(x.rank) if each != x.axis(axis)]
    fits = all(indices.shape[each] <= x.shape[each] for each in others)
    require(fits, f"indices of shape {list(indices.shape)} do not fit in {list(x.shape)}")
    places = [indices.positions(each, indices.element) for each in range(x.rank)]
    places[x.axis(axis)] = wrapped(_checked(indices, x.shape[axis]), x.shape[axis])
    return scatter(x, stack(places, -1), updates, reduction)


@operator("TensorScatter")
def write_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    axis = cache.axis(axis)
    grid = update.like(0, I64).broadcast_to(update.shape[: axis + 1])
    places = [grid.positions(each) for each in range(axis + 1)]
    wraps = choose("mode", mode, {"linear": False, "circular": True})
    if starts is not None:
        if wraps:
            (starts >= 0).check("a write index must not be negative", starts)
        else:
            check_range(starts, "a write index", 0, cache.shape[axis] - update.shape[axis])
        places[-1] = places[-1] + starts.along(0, axis + 1)
    if wraps:
        places[-1] = places[-1].apply(ops.Remainder(), cache.shape[axis])
    return scatter(cache, stack(places, -1), update, "none")


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    # ONNX Runtime ignores the part of a condition that is beyond the axis.
    length = minimum(condition.size, x.shape[x.axis(axis)])
    return x.take(axis, true_positions(condition.flatten().slice(0, 0, length)))


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    check_range(lengths, "a length", 0, x.shape[x.axis(time_axis)])
    time, end = x.positions(time_axis), lengths.to(I64).along(x.axis(batch_axis), x.rank)
    return gather_elements(x, where(time < end, end - 1 - time, time), axis=time_axis)


def flat_positions(x: Tensor, order: Sequence[int]) -> Tensor:
    """Each element's offset if the axes were stored in the given order."""
    stored = x.transpose(*order)
    return stored.flatten().positions(0).reshape(stored.shape).transpose(*np.argsort(order))
