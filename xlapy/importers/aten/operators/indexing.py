"""Reads at indices. One that is out of range fails the call, and only some ops wrap negatives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from attrs import frozen

from xlapy.importers.aten.registry import aten
from xlapy.importers.tracing.indexing import check_range, put_at, take_along, take_at, wrapped
from xlapy.importers.tracing.selection import coordinates, true_positions
from xlapy.importers.tracing.tensor import Tensor, broadcast, stack, where
from xlapy.ir import BOOL, U8, Op, ops
from xlapy.ir.sizes import is_same

#: What stands between the brackets. None keeps an axis whole, and a mask covers several.
Indices: TypeAlias = Sequence[Tensor | None]


def checked(indices: Tensor, length: int) -> Tensor:
    """Indices that are expanded are checked once each."""
    is_expanded = isinstance(indices.value.op, ops.BroadcastInDim) and not is_same(indices.size, 0)
    distinct = indices.wrap(indices.value.operands[0]) if is_expanded else indices
    check_range(distinct, "an index", 0, length - 1)
    return indices


def checked_from_either_end(indices: Tensor, length: int) -> Tensor:
    check_range(indices, "an index", -length, length - 1)
    return wrapped(indices, length)


def at_least_vector(x: Tensor) -> Tensor:
    """PyTorch lets a scalar be indexed, sorted or searched along an axis 0 of size 1."""
    return x if x.rank else x.reshape([1])


def is_mask(index: Tensor) -> bool:
    return index.element in (BOOL, U8)


@frozen(eq=False)
class Subscript:
    """Indices as coordinates along some axes of a tensor."""

    places: Tensor
    axes: Sequence[int]
    #: Where the indices' own axes stand in what is read: in place, if the indexed axes adjoin.
    first: int

    @staticmethod
    def of(x: Tensor, indices: Indices, *, checks: bool = True) -> Subscript:
        columns: dict[int, Tensor] = {}
        given, axis = [], 0
        for index in indices:
            if index is not None and is_mask(index):
                found = coordinates(true_positions(index.flatten()), index.shape)
                columns |= {axis + at: found.at(0, at) for at in range(index.rank)}
                axis += index.rank
                continue
            if index is not None:
                columns[axis] = index
                given.append(axis)
            axis += 1
        is_empty = any(is_same(each.size, 0) for each in columns.values())
        for axis in given:
            resolve = checked_from_either_end if checks and not is_empty else wrapped
            columns[axis] = resolve(columns[axis], x.shape[axis])
        element = max((each.element for each in columns.values()), key=lambda each: each.bits)
        places, axes = broadcast(*[each.to(element) for each in columns.values()]), list(columns)
        adjoin = axes[-1] - axes[0] == len(axes) - 1
        return Subscript(stack(places, -1), axes, axes[0] if adjoin else 0)

    def read(self, x: Tensor) -> Tensor:
        return take_at(x, self.places, self.axes, self.first)

    def write(self, x: Tensor, values: Tensor, combine: Op | None) -> Tensor:
        shape = [size for axis, size in enumerate(x.shape) if axis not in self.axes]
        shape[self.first : self.first] = self.places.shape[:-1]
        values = with_rank(values, len(shape)).broadcast_to(shape)
        return put_at(x, self.places, values, combine, self.axes, self.first)


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Leading axes of size 1 are added or dropped."""
    shape = (1,) * rank + x.shape
    return x.reshape(shape[len(shape) - rank :])


@aten("index.Tensor")
def index(x: Tensor, indices: Indices) -> Tensor:
    return Subscript.of(x, indices).read(x)


@aten("_unsafe_index")
def unsafe_index(x: Tensor, indices: Indices) -> Tensor:
    return Subscript.of(x, indices, checks=False).read(x)


@aten("_unsafe_masked_index")
def unsafe_masked_index(x: Tensor, mask: Tensor, indices: Indices, fill: Any) -> Tensor:
    return where(mask, unsafe_index(x, indices), x.like(fill).to(x.element))


@aten("embedding")
def embedding(table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return table.take(0, checked(indices, table.shape[0]))


@aten("index_select")
def index_select(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    table = at_least_vector(x)
    taken = table.take(dim, checked(indices.flatten(), table.shape[dim]))
    return taken if x.rank else taken.reshape(())


@aten("gather")
def gather(x: Tensor, dim: int, indices: Tensor, *, sparse_grad: bool) -> Tensor:
    if is_same(indices.size, 0):
        return x.like(0).broadcast_to(indices.shape)
    x = at_least_vector(x)
    return take_along(x, dim, checked(at_least_vector(indices), x.shape[dim])).reshape(
        indices.shape
    )


@aten("take")
def take(x: Tensor, indices: Tensor) -> Tensor:
    return x.flatten().take(0, checked_from_either_end(indices, x.size))
