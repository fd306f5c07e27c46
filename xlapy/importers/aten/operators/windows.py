"""Sliding windows and diagonals, with their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import add

from xlapy.importers.aten.operators.shapes import spread
from xlapy.importers.aten.registry import aten
from xlapy.importers.tracing.indexing import put, put_at, take_at
from xlapy.importers.tracing.tensor import Tensor, concatenate, stack
from xlapy.ir import ops
from xlapy.ir.sizes import maximum, minimum

#: A window that spans more steps than this is gathered, and not joined from slices.
_MAX_SPAN = 16


def _window_places(x: Tensor, count: int, size: int, step: int) -> Tensor:
    return x.iota(count).unsqueeze(1) * step + x.iota(size)


def windows(x: Tensor, count: int, size: int, step: int) -> Tensor:
    """The last axis becomes `count` windows, `step` apart, of `size` elements each."""
    if size > _MAX_SPAN * step:
        return x.take(-1, _window_places(x, count, size, step))
    # Cut into blocks of one step, a window is a few consecutive blocks.
    span = 1 if size <= step else int(-(-size // step))
    total = count + span - 1
    blocks = x.pad(-1, 0, total * step - x.shape[-1]).reshape((*x.shape[:-1], total, step))
    shifted = [blocks.slice(-2, at, at + count) for at in range(span)]
    return concatenate(shifted, -1).slice(-1, 0, size)


def _overlap_add(x: Tensor, length: int, step: int) -> Tensor:
    """The gradient of `windows`, for an axis of this length."""
    *leading, count, size = x.shape
    if size > _MAX_SPAN * step:
        blank = x.like(0).broadcast_to((*leading, length))
        return put(blank, -1, _window_places(x, count, size, step), x, ops.Add())
    span = max(-(-size // step), 1)
    x = x.pad(-1, 0, span * step - size)
    blocks = [x.slice(-1, at * step, (at + 1) * step) for at in range(span)]
    shifted = [block.pad(-2, at, span - 1 - at) for at, block in enumerate(blocks)]
    line = reduce(add, shifted).flatten(len(leading))
    return line.pad(-1, 0, length - line.shape[-1])


@aten("unfold", "unfold_copy")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.rank:
        return x.flatten().slice(0, 0, size)
    count = (x.shape[dim] - size) // step + 1
    return windows(x.move_axis(dim, -1), count, size, step).move_axis(-2, x.axis(dim))


@aten("unfold_backward")
def unfold_backward(gradient: Tensor, shape: Sequence[int], dim: int, _: int, step: int) -> Tensor:
    if not shape:
        return gradient.sum([0], keep=False)
    axis = dim % len(shape)
    sums = _overlap_add(gradient.widened().move_axis(axis, -2), shape[axis], step)
    return sums.move_axis(-1, axis).broadcast_to(shape)  # istft has one window for a batch.


def _patch_count(length: int, size: int, dilation: int, padding: int, step: int) -> int:
    return (length + 2 * padding - dilation * (size - 1) - 1) // step + 1


@aten("im2col")
def im2col(x: Tensor, *window: Sequence[int]) -> Tensor:
    """The window is given by its sizes, dilations, padding and steps."""
    channels = x.rank - 3
    # Each step puts an axis of taps before those of the image.
    for axis, motion in zip((-2, -1), zip(*window)):
        size, dilation, padding, step = motion
        reach = (_patch_count(x.shape[axis], *motion) - 1) * step + 1
        x = x.pad(axis, padding, padding)
        taps = [x.slice(axis, at * dilation, at * dilation + reach, step) for at in range(size)]
        x = stack(taps, -3)
    rows, columns = math.prod(x.shape[channels:-2]), math.prod(x.shape[-2:])
    return x.reshape((*x.shape[:channels], rows, columns))


@aten("col2im")
def col2im(x: Tensor, image: Sequence[int], *window: Sequence[int]) -> Tensor:
    motions = list(zip(image, *window))
    grid = [*window[0], *[_patch_count(*each) for each in motions]]
    x = x.widened().reshape((*x.shape[:-2], x.shape[-2] // math.prod(window[0]), *grid))
    for axis, (length, size, dilation, padding, step) in zip((-1, -2), reversed(motions)):
        starts = [at * dilation - padding for at in range(size)]
        taps = [spread(x.at(-3, at), axis, length, start, step) for at, start in enumerate(starts)]
        x = reduce(add, taps)
    return x


def _diagonal(x: Tensor, offset: int, first: int, second: int) -> tuple[Tensor, list[int], int]:
    """The arguments with which `take_at` finds a diagonal, and makes it the last axis."""
    starts = {x.axis(first): max(-offset, 0), x.axis(second): max(offset, 0)}
    axes = sorted(starts)
    steps = x.iota(maximum(minimum(*[x.shape[axis] - starts[axis] for axis in axes]), 0))
    return stack([steps + starts[axis] for axis in axes], 1), axes, x.rank - 2


@aten("diagonal.default", "diagonal_copy")
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    return take_at(x, *_diagonal(x, offset, first, second))


@aten("diagonal_scatter")
def diagonal_scatter(x: Tensor, values: Tensor, offset: int, first: int, second: int) -> Tensor:
    places, axes, last = _diagonal(x, offset, first, second)
    return put_at(x, places, values.to(x.element), None, axes, last)


@aten("diagonal_backward")
def diagonal_backward(gradient: Tensor, shape: Sequence[int], *which: int) -> Tensor:
    return diagonal_scatter(gradient.like(0).broadcast_to(shape), gradient, *which)
