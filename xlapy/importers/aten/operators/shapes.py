"""Ops that rearrange elements by their positions. A view and its copy are the same here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.arranging import diagonal_numbers, split_by_sizes, tile
from xlapy.importers.tracing.indexing import check_range
from xlapy.importers.tracing.tensor import Tensor, concatenate, stack, where
from xlapy.ir import BOOL, I32, I64, ops
from xlapy.ir.sizes import are_same, is_open, is_same, maximum, minimum

#: The end of an axis is written as the greatest i64. No axis is even this long.
_UNLIMITED = (1 << 31) - 1
_AT_POSITION = (torch.ops.aten.slice.Tensor, torch.ops.aten.select.int)


@aten("alias", "alias_copy", "detach", "detach_copy", "lift", "lift_fresh", "lift_fresh_copy")
@aten("prims.view_of", "prims.copy_strided")
def alias(x: Tensor, *_: Any) -> Tensor:
    return x


@aten("view.default", "view_copy.default", "_unsafe_view", "reshape", "_reshape_copy")
@aten("_reshape_alias", "_reshape_alias_copy", "prims.reshape")
def reshape(x: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    given = math.prod(size for size in shape if not is_same(size, -1))
    return x.reshape(x.size // given if is_same(size, -1) else size for size in shape)


@aten("prims.collapse", "prims.collapse_view", "prims.split_dim")
def regroup(x: Tensor, *_: int, node: Call) -> Tensor:
    return x.reshape(node.shape)


@aten("unsqueeze", "unsqueeze_copy")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    return x.unsqueeze(dim)


@aten("squeeze", "squeeze_copy", "prims.squeeze")
def squeeze(x: Tensor, dims: int | Sequence[int] | None = None, *, node: Call) -> Tensor:
    """An axis that PyTorch leaves open is kept, even in a call in which its size is 1."""
    sizes = node.fx.args[0].meta["val"].shape
    listed = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    dropped = [x.axis(at) for at in listed if x.rank and statically_known_true(sizes[at] == 1)]
    return x.reshape(size for axis, size in enumerate(x.shape) if axis not in dropped)


@aten("expand", "expand_copy")
def expand(x: Tensor, shape: Sequence[int], *, implicit: bool) -> Tensor:
    axes = enumerate(shape, -len(shape))
    return x.broadcast_to([x.shape[axis] if is_same(size, -1) else size for axis, size in axes])


@aten("prims.broadcast_in_dim")
def broadcast_in_dim(x: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    return x.wrap(x.build.broadcast_in_dim(x.value, shape, axes))


@aten("permute", "permute_copy", "prims.transpose")
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.transpose(*map(x.axis, dims))


@aten("t", "t_copy", "transpose.int", "transpose_copy.int")
def transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.transpose(*order)


def _position(index: int, length: int) -> int:
    """As in a Python slice: a negative one counts from the end, and it is kept within the axis."""
    if not is_open(index) and abs(index) >= _UNLIMITED:
        return length if index > 0 else 0
    return maximum(index + length, 0) if index < 0 else minimum(index, length)


def _bounds(length: int, start: int | None, end: int | None, step: int) -> tuple[int, int, int]:
    low = 0 if start is None else _position(start, length)
    high = length if end is None else _position(end, length)
    return low, maximum(low, high), min(int(step), _UNLIMITED)


@aten("slice.Tensor", "slice_copy.Tensor")
def slice_(
    x: Tensor, dim: int, start: int | None, end: int | None, step: int, *, node: Call
) -> Tensor:
    low, high, step = _bounds(x.shape[dim], start, end, step)
    # PyTorch may know that a window at an open position is whole, and so of a fixed size.
    if step == 1 and type(count := node.fakes[0].shape[dim]) is int:
        high = low + count
    return x.slice(dim, low, high, step)


def _selected(x: Tensor, dim: int, index: int) -> int:
    length = x.shape[dim]
    if not -length <= index < length:
        # It came from data, so the call fails as it does for a tensor of indices.
        check_range(x.like(index, I64), "an index", -length, length - 1)
        return 0
    return index + length if index < 0 else index


@aten("select.int", "select_copy.int")
def select(x: Tensor, dim: int, index: int) -> Tensor:
    return x.at(dim, _selected(x, dim, index))


@aten("sym_storage_offset")
def storage_offset(_: Tensor, *, node: Call) -> int:
    """PyTorch has only a new symbol for that of a view at a position from data."""
    view = node.fx.args[0]
    if view.target not in _AT_POSITION or not isinstance(start := (*view.args, 0, 0)[2], Node):
        return node.size(node.fakes[0])
    base, dim = view.args[0].meta["val"], view.args[1]
    low = _position(node.size(node.value_of(start)), node.size(base.shape[dim]))
    return node.size(base.storage_offset()) + low * node.size(base.stride(dim))


@aten("split_with_sizes", "split_with_sizes_copy", "unsafe_split_with_sizes")
def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    return split_by_sizes(x, dim, sizes)


@aten("split.Tensor", "split_copy.Tensor", "unsafe_split.Tensor")
def split(x: Tensor, size: int, dim: int, *, node: Call) -> list[Tensor]:
    whole = len(node.fakes) - 1
    return split_by_sizes(x, dim, [*[size] * whole, x.shape[dim] - whole * size])


@aten("unbind.int", "unbind_copy.int")
def unbind(x: Tensor, dim: int) -> list[Tensor]:
    return [x.at(dim, index) for index in range(x.shape[dim])]


@aten("cat", "prims.cat")
def cat(parts: Sequence[Tensor], dim: int, *, node: Call) -> Tensor:
    # An empty vector may stand beside tensors of any shape.
    kept = [x.to(node.element) for x in parts if not are_same(x.shape, (0,))]
    return concatenate(kept, dim) if kept else parts[0]


@aten("stack", "_stack")
def stack_(parts: Sequence[Tensor], dim: int, *, node: Call) -> Tensor:
    return stack([x.to(node.element) for x in parts], dim)


def spread(x: Tensor, axis: int, length: int, start: int, step: int = 1) -> Tensor:
    """Among zeros along an axis of this length, where a slice from `start` on would find it."""
    count = x.shape[axis]
    end = start + count + maximum(count - 1, 0) * (step - 1)
    amounts = [(0, 0, 0)] * x.rank
    amounts[axis] = start, length - end, step - 1
    return x.op(ops.Pad(*zip(*amounts)), x.like(0))


def overwrite(x: Tensor, axis: int, start: int, part: Tensor) -> Tensor:
    """With `part` from `start` on. It is done in place, if nothing else needs `x`."""
    if is_same(part.shape[axis], x.shape[axis]):
        return part
    starts = [x.like(start if each == x.axis(axis) else 0, I32) for each in range(x.rank)]
    return x.op(ops.DynamicUpdateSlice(), part, *starts)


@aten("slice_scatter")
def slice_scatter(
    x: Tensor, part: Tensor, dim: int, start: int | None, end: int | None, step: int
) -> Tensor:
    length, part = x.shape[dim], part.to(x.element)
    low, _, step = _bounds(length, start, end, step)
    if step == 1 or is_same(part.shape[dim], 1):
        return overwrite(x, dim, low, part)
    is_written = spread(x.like(True, BOOL).broadcast_to([part.shape[dim]]), 0, length, low, step)
    return where(is_written.along(x.axis(dim), x.rank), spread(part, dim, length, low, step), x)


@aten("select_scatter")
def select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    return overwrite(x, dim, _selected(x, dim, index), part.to(x.element).unsqueeze(x.axis(dim)))


@aten("slice_backward")
def slice_backward(
    gradient: Tensor, shape: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    low, _, step = _bounds(shape[dim], start, end, step)
    return spread(gradient, dim, shape[dim], low, step)


@aten("select_backward")
def select_backward(gradient: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    length = shape[dim]
    return spread(gradient.unsqueeze(dim), dim, length, index + length if index < 0 else index)


@aten("flip", "prims.rev")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.op(ops.Reverse(sorted(map(x.axis, dims)))) if x.rank else x


@aten("repeat")
def repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    return tile(x.reshape([1] * (len(counts) - x.rank) + list(x.shape)), counts)


@aten("roll")
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    if not dims or not x.rank:
        return roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims):
        length = x.shape[dim]
        cut = minimum(-shift % maximum(length, 1), length)
        x = concatenate([x.slice(dim, cut, length), x.slice(dim, 0, cut)], dim)
    return x


@aten("tril")
def tril(x: Tensor, diagonal: int) -> Tensor:
    return where(diagonal_numbers(x) <= diagonal, x, 0)


@aten("triu")
def triu(x: Tensor, diagonal: int) -> Tensor:
    return where(diagonal_numbers(x) >= diagonal, x, 0)
