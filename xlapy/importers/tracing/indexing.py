"""Reads and writes at places that a tensor gives. A read is clamped, and a write may be skipped."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.importers.tracing.tensor import Tensor, require, stack, where, widened
from xlapy.ir import Builder, Op, Value, ops
from xlapy.ir.sizes import are_same, is_same, minimum


def check_range(values: Tensor, what: str, least: int, greatest: int) -> None:
    holds = (values >= least) & (values <= greatest)
    holds.check(f"{what} must be from {least} to {greatest}", values)


def wrapped(indices: Tensor, sizes: int | Sequence[int]) -> Tensor:
    """A negative index counts from the end."""
    require(indices.element.is_integer, f"indices must be integers, not {indices.element}")
    return where(indices < 0, indices + indices.like(sizes), indices)


def _for_rows(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Without the last axes, if the indices are broadcast along those. Whole rows then move."""
    if not isinstance(op := indices.value.op, ops.BroadcastInDim):
        return indices
    source = indices.wrap(indices.value.operands[0])
    varying = {at: size for at, size in zip(op.axes, source.shape) if not is_same(size, 1)}
    rank = max([axis, *varying]) + 1
    if not are_same(indices.shape[rank:], x.shape[rank:]):
        return indices
    return source.reshape(varying.values()).op(ops.BroadcastInDim(indices.shape[:rank], varying))


def take_along(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """NumPy's take_along_axis. Along the other axes `indices` may be the shorter."""
    axis = x.axis(axis)
    indices = _for_rows(x, axis, indices)
    rank = indices.rank
    others = [each for each in range(rank) if each != axis]
    for other in others:
        x = x.slice(other, 0, indices.shape[other])
    sizes = [*[minimum(size, 1) for size in x.shape[:rank]], *x.shape[rank:]]
    op = ops.Gather(range(rank, x.rank), (axis,), others, others, (axis,), rank, sizes)
    return x.op(op, indices)


def take_at(x: Tensor, places: Tensor, axes: Sequence[int], first: int = 0) -> Tensor:
    """The last axis of `places` holds coordinates along `axes`, which ascend.

    In the result, the other axes of `places` stand together from axis `first` on.
    """
    last = places.rank - 1
    whole = [*range(first), *range(first + last, last + x.rank - len(axes))]
    sizes = [minimum(size, 1) if axis in axes else size for axis, size in enumerate(x.shape)]
    return x.op(ops.Gather(whole, axes, (), (), axes, last, sizes), places)


def put_at(
    x: Tensor,
    places: Tensor,
    updates: Tensor,
    combine: Op | None = None,
    axes: Sequence[int] | None = None,
    first: int = 0,
) -> Tensor:
    """Writes where `take_at` reads, by default along the first axes. The last update wins."""
    if isinstance(combine, ops.Add | ops.Multiply) and widened(x.element) != x.element:
        return put_at(x.widened(), places, updates.widened(), combine, axes, first).to(x.element)

    def body(build: Builder, held: Value, new: Value) -> Value:
        return new if combine is None else build.apply(combine, held, new)

    axes, last = range(places.shape[-1]) if axes is None else axes, places.rank - 1
    whole = [*range(first), *range(first + last, updates.rank)]
    region = Builder.trace([x.value.type.with_shape(())] * 2, body)
    return x.op(ops.Scatter(whole, axes, (), (), axes, last, region), places, updates)


def put(
    x: Tensor, axis: int, indices: Tensor, updates: Tensor, combine: Op | None = None
) -> Tensor:
    """Writes where `x.take(axis, indices)` reads. The updates broadcast."""
    axis = x.axis(axis)
    updates = updates.broadcast_to((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return put_at(x, indices.unsqueeze(-1), updates, combine, (axis,), axis)


def put_along(
    x: Tensor, axis: int, indices: Tensor, updates: Tensor, combine: Op | None = None
) -> Tensor:
    """Writes where `take_along` reads. The updates broadcast."""
    axis, updates = x.axis(axis), updates.broadcast_to(indices.shape)
    indices = _for_rows(x, axis, indices)
    places = [indices.positions(each, indices.element) for each in range(indices.rank)]
    places[axis] = indices
    return put_at(x, stack(places, -1), updates, combine)
