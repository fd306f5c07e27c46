"""Writes at indices. As on PyTorch's CPU, the last of several writes to one place wins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from xlapy.importers.aten.operators.indexing import (
    Indices,
    Subscript,
    at_least_vector,
    checked,
    checked_from_either_end,
    is_mask,
    with_rank,
)
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.indexing import put, put_along
from xlapy.importers.tracing.selection import packed, running_count
from xlapy.importers.tracing.tensor import Tensor, require, where
from xlapy.ir import BOOL, I32, Op, ops
from xlapy.ir.algebra import identity
from xlapy.ir.sizes import is_same

COMBINERS: dict[str | None, Op | None] = {
    None: None,
    **dict.fromkeys(("add", "sum", "mean"), ops.Add()),
    **dict.fromkeys(("multiply", "prod"), ops.Multiply()),
    **dict.fromkeys(("amax", "max"), ops.Maximum()),
    **dict.fromkeys(("amin", "min"), ops.Minimum()),
}

#: `put` or `put_along`.
_Put: TypeAlias = Callable[[Tensor, int, Tensor, Tensor, Op | None], Tensor]


@aten("index_put", "_index_put_impl")
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool, *_: Any) -> Tensor:
    values = values.to(x.element)
    (axis, first), *others = [(at, each) for at, each in enumerate(indices) if each is not None]
    if is_mask(first) and not others:
        mask = first.to(BOOL)
        new = _under_mask(mask, axis, with_rank(values, x.rank - mask.rank + 1))
        mask = mask.reshape([*mask.shape, *[1] * (x.rank - mask.rank - axis)])
        return where(mask, x + new if accumulate else new, x)
    return Subscript.of(x, indices).write(x, values, ops.Add() if accumulate else None)


def _under_mask(mask: Tensor, axis: int, values: Tensor) -> Tensor:
    """One axis of the values, dealt out to where a mask holds. This needs no size from data."""
    length = values.shape[axis]
    if is_same(length, 1):
        return values.reshape([*values.shape[:axis], *[1] * mask.rank, *values.shape[axis + 1 :]])
    count, given = _count(mask), mask.like(length, I32)
    fits = count.equals(given) | given.equals(1)
    fits.check(f"the mask must pick as many places as there are values, {length}", count)
    return values.take(axis, _ordinals(mask))


def _count(mask: Tensor) -> Tensor:
    return mask.to(I32).sum(range(mask.rank), keep=False)


def _ordinals(mask: Tensor) -> Tensor:
    """For each true element, how many come before it."""
    return (running_count(mask.flatten()) - 1).reshape(mask.shape)


@aten("_unsafe_index_put")
def unsafe_index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    return Subscript.of(x, indices, checks=False).write(
        x, values, ops.Add() if accumulate else None
    )


@aten("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor, *, node: Call) -> Tensor:
    mask = mask.broadcast_to(node.shape)
    count = _count(mask)
    (count <= source.size).check(f"the mask may pick at most {source.size} places", count)
    return where(mask, source.flatten().take(0, _ordinals(mask)), x)


@aten("masked_scatter_backward")
def masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    blank = gradient.like(0).broadcast_to(shape).flatten()
    mask = mask.broadcast_to(gradient.shape)
    return packed(mask.flatten(), gradient.flatten(), blank).reshape(shape)


@aten("put")
def put_flat(x: Tensor, indices: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    places = checked_from_either_end(indices.flatten(), x.size)
    combine = ops.Add() if accumulate else None
    return put(x.flatten(), 0, places, source.flatten(), combine).reshape(x.shape)


def _reduced(
    write: _Put,
    x: Tensor,
    dim: int,
    indices: Tensor,
    updates: Tensor,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    require(reduce in COMBINERS, f"there is no reduction '{reduce}'")
    table, combine = at_least_vector(x), COMBINERS[reduce]
    checked(indices, table.shape[dim])
    if reduce == "mean":
        table, updates = table.widened(), updates.widened()
    if combine and not include_self:
        table = write(table, dim, indices, table.like(identity(combine, table.element)), None)
    table = write(table, dim, indices, updates, combine)
    if reduce == "mean":
        start = x.like(int(include_self), I32).broadcast_to(table.shape)
        counts = write(start, dim, indices, start.like(1), ops.Add()).maximum(1).to(table.element)
        mean = table / counts
        table = where(mean * counts > table, mean - 1, mean) if x.element.is_integer else mean
    return table.reshape(x.shape)


@aten("index_reduce")
def index_reduce(
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Tensor,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Tensor:
    return _reduced(put, x, dim, indices.flatten(), source, reduce, include_self)


aten("index_copy")(index_reduce)


@aten("index_add")
def index_add(x: Tensor, dim: int, indices: Tensor, source: Tensor, *, alpha: Any) -> Tensor:
    if not (type(alpha) is int and alpha == 1):
        source = source * x.like(alpha).to(x.element)
    return index_reduce(x, dim, indices, source, "add")


@aten("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(x: Tensor, dim: int, indices: Tensor, value: Any) -> Tensor:
    table = at_least_vector(x)
    places = checked_from_either_end(indices.flatten(), table.shape[dim])
    return put(table, dim, places, x.like(value).to(x.element)).reshape(x.shape)


@aten("scatter_reduce")
def scatter_reduce(
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Any,
    reduce: str | None,
    *,
    include_self: bool = True,
) -> Tensor:
    if is_same(indices.size, 0):
        return x
    indices, source = at_least_vector(indices), x.like(source).to(x.element)
    for axis in range(source.rank):
        source = source.slice(axis, 0, indices.shape[axis])
    return _reduced(put_along, x, dim, indices, source, reduce, include_self)


@aten("scatter")
def scatter(
    x: Tensor, dim: int, indices: Tensor, source: Any, *, reduce: str | None = None
) -> Tensor:
    return scatter_reduce(x, dim, indices, source, reduce)


aten("scatter_add")(partial(scatter_reduce, reduce="add"))


@aten("max_unpool2d", "max_unpool3d")
def max_unpool(x: Tensor, indices: Tensor, sizes: Sequence[int], *_: Any, node: Call) -> Tensor:
    planes = x.rank - len(sizes)
    blank = x.like(0).broadcast_to(node.shape).flatten(planes)
    return scatter(blank, planes, indices.flatten(planes), x.flatten(planes)).reshape(node.shape)
