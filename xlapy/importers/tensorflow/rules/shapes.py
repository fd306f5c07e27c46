"""Ops that measure, make and rearrange tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from xlapy.importers.tensorflow.graphs import Step
from xlapy.importers.tensorflow.rules.registry import rule
from xlapy.importers.tracing.tensor import (
    Tensor,
    broadcast_shapes,
    concatenate,
    integer,
    ints,
    read_sizes,
    require,
    stack,
)
from xlapy.ir import I32, ops
from xlapy.ir.sizes import are_sizes, is_same


def read_shape(shape: Tensor) -> list[int]:
    sizes = read_sizes(shape)
    require(are_sizes(sizes), f"the shape {sizes} has a negative size")
    return sizes


def read_pairs(pairs: Tensor) -> list[tuple[int, int]]:
    flat = read_shape(pairs)
    return list(zip(flat[::2], flat[1::2]))


@rule("Identity", "IdentityN", "PreventGradient", "ReadVariableOp", "Snapshot", "StopGradient")
def _identity(_: Step, *inputs: Tensor) -> Sequence[Tensor]:
    return inputs


@rule("Shape", "ShapeN", "VariableShape")
def _shape(step: Step, *inputs: Tensor) -> list[Tensor]:
    return [x.like(np.array(x.shape or np.zeros(0)), step["out_type"]) for x in inputs]


@rule("Size")
def _size(step: Step, x: Tensor) -> Tensor:
    return x.like(x.size, step["out_type"])


@rule("Rank")
def _rank(_: Step, x: Tensor) -> Tensor:
    return x.like(x.rank, I32)


@rule("EnsureShape")
def _ensure_shape(step: Step, x: Tensor) -> Tensor:
    wanted = [each.size for each in step["shape"].dim]
    fits = len(wanted) == x.rank and all(n < 0 or n == size for n, size in zip(wanted, x.shape))
    require(fits or step["shape"].unknown_rank, f"the shape {list(x.shape)} must be {wanted}")
    return x


@rule("BroadcastArgs")
def _broadcast_args(_: Step, left: Tensor, right: Tensor) -> Tensor:
    return left.like(np.array(broadcast_shapes(read_shape(left), read_shape(right))))


@rule("Fill")
def _fill(_: Step, shape: Tensor, value: Tensor) -> Tensor:
    return value.broadcast_to(read_shape(shape))


@rule("ZerosLike", "OnesLike")
def _filled_like(step: Step, x: Tensor) -> Tensor:
    return x.like(int(step.op == "OnesLike")).broadcast_to(x.shape)


@rule("BroadcastTo")
def _broadcast_to(_: Step, x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast_to(read_shape(shape))


@rule("Range")
def _range(_: Step, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor | None:
    step = delta.known().item()
    if start.element.is_integer:
        span = limit - start
    elif isinstance(limit.value.op, ops.Convert) and start.is_constant(0) and step == 1:
        span = limit.wrap(limit.value.operands[0])  # As in `tf.range(tf.cast(n, tf.float32))`.
    else:
        return None
    if not span.element.is_integer:
        return None
    require(step != 0, "its step is zero")
    (distance,) = read_sizes(span if step > 0 else span * -1)
    require(distance >= 0, "its limit lies behind its start")
    count = (distance + int(abs(step)) - 1) // int(abs(step))
    return start.wrap(start.build.iota((count,), start.element)) * delta + start


@rule("Reshape")
def _reshape(_: Step, x: Tensor, shape: Tensor) -> Tensor | None:
    sizes = read_sizes(shape)
    if -1 in sizes:
        if is_same(rest := math.prod(each for each in sizes if each != -1), 0):
            return None
        sizes[sizes.index(-1)] = x.size // rest
    require(are_sizes(sizes), f"the shape {sizes} has a negative size")
    return x.reshape(sizes)


@rule("ExpandDims")
def _expand_dims(_: Step, x: Tensor, axis: Tensor) -> Tensor:
    return x.unsqueeze(integer(axis))


@rule("Squeeze")
def _squeeze(step: Step, x: Tensor) -> Tensor:
    axes = [*map(x.axis, step["squeeze_dims"])] or [at for at, n in enumerate(x.shape) if n == 1]
    require(all(x.shape[axis] == 1 for axis in axes), "only an axis of size 1 can be squeezed")
    return x.reshape(size for axis, size in enumerate(x.shape) if axis not in axes)


@rule("Transpose")
def _transpose(_: Step, x: Tensor, order: Tensor) -> Tensor:
    return x.transpose(*map(x.axis, ints(order)))


@rule("ReverseV2")
def _reverse(_: Step, x: Tensor, axes: Tensor) -> Tensor:
    return x.op(ops.Reverse(sorted(map(x.axis, ints(axes)))))


@rule("Pack")
def _pack(step: Step, *inputs: Tensor) -> Tensor:
    return stack(inputs, step["axis"])


@rule("Unpack")
def _unpack(step: Step, x: Tensor) -> list[Tensor]:
    axis, count = step["axis"], step["num"]
    require(x.shape[axis] == count, f"axis {axis} must have size {count}")
    return [x.at(axis, index) for index in range(count)]


@rule("ConcatV2")
def _concatenate(_: Step, *inputs: Tensor) -> Tensor:
    return concatenate(inputs[:-1], integer(inputs[-1]))


def _pieces(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    require(sum(sizes) == x.shape[axis], f"the pieces {sizes} do not make up {x.shape[axis]}")
    return [x.slice(axis, end - size, end) for size, end in zip(sizes, accumulate(sizes))]


@rule("Split")
def _split(step: Step, along: Tensor, x: Tensor) -> list[Tensor]:
    axis, count = x.axis(integer(along)), step["num_split"]
    return _pieces(x, axis, [x.shape[axis] // count] * count)


@rule("SplitV")
def _split_by_sizes(_: Step, x: Tensor, pieces: Tensor, along: Tensor) -> list[Tensor]:
    axis, sizes = x.axis(integer(along)), read_sizes(pieces)
    return _pieces(x, axis, [x.shape[axis] - sum(sizes) - 1 if n == -1 else n for n in sizes])


@rule("Tile")
def _tile(_: Step, x: Tensor, multiples: Tensor) -> Tensor:
    pairs = list(zip(read_shape(multiples), x.shape, strict=True))
    spread = ops.BroadcastInDim([n for pair in pairs for n in pair], range(1, 2 * x.rank, 2))
    return x.op(spread).reshape(count * size for count, size in pairs)


@rule("Pad", "PadV2")
def _pad(_: Step, x: Tensor, paddings: Tensor, fill: Tensor | int = 0) -> Tensor:
    for axis, (low, high) in enumerate(read_pairs(paddings)):
        x = x.pad(axis, low, high, fill)
    return x


@rule("MirrorPad")
def _mirror_pad(step: Step, x: Tensor, paddings: Tensor) -> Tensor:
    edge = int(step["mode"] == "REFLECT")
    for axis, (low, high) in enumerate(read_pairs(paddings)):
        if not is_same(low + high, 0):
            end = x.shape[axis] - edge
            before, after = x.slice(axis, edge, edge + low), x.slice(axis, end - high, end)
            x = concatenate([before.reverse(axis), x, after.reverse(axis)], axis)
    return x


@rule("DepthToSpace", "SpaceToDepth")
def _move_blocks(step: Step, x: Tensor) -> Tensor | None:
    if step["data_format"] != "NHWC":
        return None
    (batch, rows, columns, depth), n = x.shape, step["block_size"]
    if step.op == "DepthToSpace":
        split, whole = (rows, columns, n, n, depth // n**2), (rows * n, columns * n, depth // n**2)
    else:
        split, whole = (
            (rows // n, n, columns // n, n, depth),
            (rows // n, columns // n, depth * n**2),
        )
    return x.reshape((batch, *split)).transpose(0, 1, 3, 2, 4, 5).reshape((batch, *whole))


@rule("SpaceToBatchND")
def _space_to_batch(_: Step, x: Tensor, block: Tensor, paddings: Tensor) -> Tensor:
    blocks, split = ints(block), list[int]()
    for axis, (size, (low, high)) in enumerate(zip(blocks, read_pairs(paddings)), 1):
        x = x.pad(axis, low, high)
        split += [x.shape[axis] // size, size]
    batch, rest, end = x.shape[0], x.shape[1 + len(blocks) :], 1 + len(split)
    order = *range(2, end, 2), 0, *range(1, end, 2), *range(end, end + len(rest))
    moved = x.reshape((batch, *split, *rest)).transpose(*order)
    return moved.reshape((batch * math.prod(blocks), *split[::2], *rest))


@rule("BatchToSpaceND")
def _batch_to_space(_: Step, x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
    count = len(blocks := ints(block))
    batch, rest = x.shape[0] // math.prod(blocks), x.shape[1 + count :]
    pairs = [axis for at in range(count) for axis in (count + 1 + at, at)]
    moved = x.reshape((*blocks, batch, *x.shape[1:]))
    moved = moved.transpose(count, *pairs, *range(2 * count + 1, moved.rank))
    x = moved.reshape((batch, *[n * size for n, size in zip(x.shape[1:], blocks)], *rest))
    for axis, (low, high) in enumerate(read_pairs(crops), 1):
        x = x.slice(axis, low, x.shape[axis] - high)
    return x
