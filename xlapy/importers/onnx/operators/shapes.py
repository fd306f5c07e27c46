"""Operators that rearrange elements by their positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xlapy.importers.onnx.operators.registry import Context, choose, operator
from xlapy.importers.tracing.arranging import diagonal_numbers, split_by_sizes, tile
from xlapy.importers.tracing.tensor import (
    Ints,
    Tensor,
    broadcast_shapes,
    concatenate,
    ints,
    read_sizes,
    require,
    where,
)
from xlapy.ir import ops
from xlapy.ir.sizes import is_open, is_same, maximum, minimum

_UNLIMITED = (1 << 31) - 1


@operator("Identity")
def identity(x: Any) -> Any:
    return x


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    asked = read_sizes(shape)
    problem = f"cannot reshape {list(x.shape)} to {asked}"
    sizes, inferred = list(asked), []
    for axis, size in enumerate(asked):
        keeps = axis < x.rank and is_same(size, x.shape[axis])
        if size < 0:
            require(size == -1, problem)
            inferred.append(axis)
        elif not (keeps or allowzero or size):
            require(axis < x.rank, problem)
            sizes[axis] = x.shape[axis]
    if inferred:
        rest = math.prod(size for axis, size in enumerate(sizes) if axis != inferred[0])
        require(len(inferred) == 1 and rest > 0, problem)
        sizes[inferred[0]] = x.size // rest
    require(math.prod(sizes) == x.size, problem)
    return x.reshape(sizes)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if axes is None:
        return x.reshape(size for size in x.shape if size != 1)
    dropped = {x.axis(axis) for axis in ints(axes)}
    return x.reshape(size for axis, size in enumerate(x.shape) if axis not in dropped)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    added, shape = ints(axes), list(x.shape)
    places = {x.axis(axis, len(added)) for axis in added}
    require(len(places) == len(added), f"the axes {added} repeat")
    for axis in sorted(places):
        shape.insert(axis, 1)
    return x.reshape(shape)


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.transpose(*(reversed(range(x.rank)) if perm is None else perm))


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast_to(broadcast_shapes(x.shape, read_sizes(shape)))


@operator("Tile")
def tiled(x: Tensor, repeats: Tensor) -> Tensor:
    return tile(x, read_sizes(repeats))


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    # Exporters start a growing tensor from an empty one of any shape.
    filled = [part for part in parts if not is_same(part.size, 0)]
    return concatenate(filled or parts, axis)


@operator("Split", ignored=("num_outputs",))
def split(x: Tensor, split: Ints | None = None, *, axis: int, node: Context) -> tuple[Tensor, ...]:
    length, count = x.shape[x.axis(axis)], len(node.outputs)
    if split is not None:
        return tuple(split_by_sizes(x, axis, read_sizes(split)))
    most = -(-length // count)
    edges = [*(minimum(most * part, length) for part in range(count)), length]
    return tuple(x.slice(axis, start, limit) for start, limit in itertools.pairwise(edges))


@operator("Slice")
def strided_slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    firsts, lasts = (read_sizes(each, are_positions=True) for each in (starts, ends))
    chosen = range(len(firsts)) if axes is None else ints(axes)
    strides = [1] * len(firsts) if steps is None else ints(steps)
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        require(step, "a step cannot be 0")
        x = _sliced(x, axis, start, end, step)
    return x


def _from_start(position: int, length: int) -> int:
    """A negative position counts from the end."""
    return position - length * maximum(minimum(position, 0), -1)


def _clamped(position: int, low: int, high: int) -> int:
    # Exporters write the end of an axis as the greatest i32 or i64, which no axis outgrows.
    if not is_open(position) and abs(position) >= _UNLIMITED:
        return high if position > 0 else low
    return maximum(minimum(position, high), low)


def _sliced(x: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    length, distance = x.shape[x.axis(axis)], (end - start) * (1 if step > 0 else -1)
    first, last = (
        each if not is_open(each) and abs(each) >= _UNLIMITED else _from_start(each, length)
        for each in (start, end)
    )
    if is_same(start, -1):
        first = max(first, 0)  # Assuming that the axis is not empty makes `x[-1:]` static.
    if step < 0:
        # Unlike Python, a backward slice that starts before the axis begins at its first element.
        low = _clamped(last, -1, length - 1) + 1
        high = minimum(_clamped(first, 0, length - 1) + 1, length)
    else:
        low, high = _clamped(first, 0, length), _clamped(last, 0, length)
    span = maximum(high - low, 0)
    if is_open(start) and not is_open(distance) and distance > 0 < step:
        span = minimum(span, distance)
    stride = min(abs(step), _UNLIMITED)
    if step > 0:
        return x.slice(axis, low, low + span, stride)
    backward = x.slice(axis, low, low + span).reverse(axis)
    return backward.slice(axis, 0, span, stride)


def _reflected(places: Tensor, length: int) -> Tensor:
    period = maximum(2 * length - 2, 1)
    phase = abs(places).apply(ops.Remainder(), period)
    return phase.minimum(period - phase)


def _wrapped_around(places: Tensor, length: int) -> Tensor:
    return (places.apply(ops.Remainder(), length) + length).apply(ops.Remainder(), length)


#: Where each position beyond an axis reads. A take clamps its indices, which repeats the edge.
_PAD_SOURCES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "reflect": _reflected,
    "wrap": _wrapped_around,
    "edge": lambda places, _: places,
}


@operator("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: str,
) -> Tensor:
    choose("mode", mode, {"constant": None, **_PAD_SOURCES})
    chosen, amounts = range(x.rank) if axes is None else ints(axes), read_sizes(pads)
    require(len(amounts) == 2 * len(chosen), f"it needs {2 * len(chosen)} pads")
    fill = x.like(0) if value is None or not x.like(value).size else x.like(value).reshape(())
    for axis, low, high in zip(chosen, amounts, amounts[len(chosen) :]):
        if mode == "constant":
            x = x.pad(axis, low, high, fill)
        elif not (is_same(low, 0) and is_same(high, 0)):
            x.pad(axis, low, high)  # Refuses a size that cannot be held, before a table is made.
            x = x.pad(axis, minimum(low, 0), minimum(high, 0))
            low, high, length = maximum(low, 0), maximum(high, 0), x.shape[axis]
            require(
                length > 0 or low + high == 0, "an empty axis can only be padded with a constant"
            )
            places = x.iota(low + length + high) - low
            x = x.take(axis, _PAD_SOURCES[mode](places, length))
    return x


_TO_SPACE = {"DCR": (0, 3, 4, 1, 5, 2), "CRD": (0, 1, 4, 2, 5, 3)}


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    depth = channels // side**2
    split = choose("mode", mode, {"DCR": (side, side, depth), "CRD": (depth, side, side)})
    blocks = x.reshape((batch, *split, height, width)).transpose(*_TO_SPACE[mode])
    return blocks.reshape((batch, depth, height * side, width * side))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    blocks = x.reshape((batch, channels, height // side, side, width // side, side))
    blocks = blocks.transpose(*np.argsort(choose("mode", mode, _TO_SPACE)))
    return blocks.reshape((batch, channels * side**2, height // side, width // side))


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    offset, diagonal = diagonal_numbers(x), 0 if k is None else k.reshape(())
    return where(offset >= diagonal if upper else offset <= diagonal, x, 0)
