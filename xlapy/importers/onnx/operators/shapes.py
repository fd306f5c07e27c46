"""Operators that rearrange elements by their positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xlapy.importers.onnx.operators.registry import Context, choose, operator
from xlapy.importers.size_record import note_rounded
from xlapy.importers.tracing.tensor import (
    Ints,
    Tensor,
    broadcast_shapes,
    concatenate,
    ints,
    require,
    where,
)
from xlapy.ir import ops


@operator("Identity")
def identity(x: Any) -> Any:
    return x


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    asked = ints(shape, shaping=True)
    problem = f"cannot reshape {list(x.shape)} to {asked}"
    require(allowzero or 0 not in asked[x.rank :], problem)
    sizes = [x.shape[axis] if not (size or allowzero) else size for axis, size in enumerate(asked)]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = x.size // -math.prod(sizes)
    require(math.prod(sizes) == x.size and min(sizes, default=0) >= 0, problem)
    return x.reshape(sizes)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if axes is None:
        return x.reshape(size for size in x.shape if x.relies_on(size) != 1)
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
    return x.broadcast_to(broadcast_shapes(x.shape, ints(shape, shaping=True)))


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    pairs = list(zip(ints(repeats, shaping=True), x.shape, strict=True))
    spread = ops.BroadcastInDim(itertools.chain(*pairs), range(1, 2 * x.rank, 2))
    return x.op(spread).reshape(map(math.prod, pairs))


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    # Exporters start a growing tensor from an empty one of any shape.
    filled = [part for part in parts if part.size]
    return concatenate(filled or parts, axis)


def split_by_sizes(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    length = x.shape[x.axis(axis)]
    require(sum(sizes) == length, f"the sizes {list(sizes)} do not add up to {length}")
    edges = itertools.accumulate(sizes, initial=0)
    return [x.slice(axis, start, limit) for start, limit in itertools.pairwise(edges)]


@operator("Split", ignored=("num_outputs",))
def split(x: Tensor, split: Ints | None = None, *, axis: int, node: Context) -> tuple[Tensor, ...]:
    length, count = x.shape[x.axis(axis)], len(node.outputs)
    most = -(-length // count)
    even = [min(most, max(length - most * part, 0)) for part in range(count)]
    return tuple(split_by_sizes(x, axis, even if split is None else ints(split)))


@operator("Slice")
def strided_slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    count = len(ints(starts))
    chosen = range(count) if axes is None else ints(axes)
    strides = [1] * count if steps is None else ints(steps)
    lengths = [x.shape[x.axis(axis)] for axis in chosen]
    # An end beyond the axis is clamped, and so does not show in the result's shape.
    limits = ints(ends, shaping=lambda ends: ends.ravel() <= lengths)
    for axis, start, end, step in zip(chosen, ints(starts), limits, strides, strict=True):
        length = x.shape[x.axis(axis)]
        if start < 0 or step < 0:
            x.relies_on(length)
        # Unlike Python, a backward slice that starts before the axis begins at its first element.
        kept = range(length)[max(start, -length) : end : step]
        if not kept:
            x = x.slice(axis, 0, 0)
        elif step > 0:
            x = x.slice(axis, kept[0], kept[-1] + 1, min(step, length))
        else:
            x = x.slice(axis, kept[-1], kept[0] + 1, min(-step, length)).reverse(axis)
    if isinstance(ends, Tensor):
        is_rounded = [abs(step) != 1 or not x.shape[axis] for axis, step in zip(chosen, strides)]
        note_rounded(ends.build, ends.value, is_rounded)
    return x


@operator("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: str,
) -> Tensor:
    choose("mode", mode, dict.fromkeys(("constant", "reflect", "edge", "wrap")))
    chosen, amounts = range(x.rank) if axes is None else ints(axes), ints(pads)
    require(len(amounts) == 2 * len(chosen), f"it needs {2 * len(chosen)} pads")
    fill = x.like(0) if value is None or not x.like(value).size else x.like(value).reshape(())
    for axis, low, high in zip(chosen, amounts, amounts[len(chosen) :]):
        if mode == "constant":
            x = x.pad(axis, low, high, fill)
        elif low or high:
            x.pad(axis, low, high)  # Refuses a size that cannot be held, before a table is made.
            x = x.pad(axis, min(low, 0), min(high, 0))
            style: Any = mode
            x = x.take(axis, np.pad(np.arange(x.shape[axis]), (max(low, 0), max(high, 0)), style))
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
    offset, diagonal = x.positions(-1) - x.positions(-2), 0 if k is None else k.reshape(())
    return where(offset >= diagonal if upper else offset <= diagonal, x, 0)
