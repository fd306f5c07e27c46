"""Pooling and its gradients. An index is a flat position among the pooled axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from attrs import evolve

from xlapy.importers.aten.operators.convolution import Ints, per_axis, slides
from xlapy.importers.aten.registry import Call, F, aten
from xlapy.importers.tracing.indexing import put, put_along, take_along
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.importers.tracing.windows import Slide, motion, pool, pool_greatest, window_areas
from xlapy.ir import I32, I64, Builder, Value, extremes, ops
from xlapy.ir.ops.window import WindowAxis
from xlapy.ir.sizes import example, is_same


def _pooling(*names: str) -> Callable[[F], F]:
    """Registers the ops for two axes and for three. The function is first told which it is."""

    def register(function: F) -> F:
        for rank in (2, 3):
            aten(*[name.format(rank) for name in names])(partial(function, rank))
        return function

    return register


def _windows(
    rank: int, x: Tensor, sizes: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> list[Slide]:
    axes = slides(x.shape[-rank:], sizes, stride, padding, dilation)
    return [axis.rounded_up() for axis in axes] if ceil_mode else axes


def _flat_places(like: Tensor, lengths: Ints) -> Tensor:
    element = I32 if math.prod(map(example, lengths)) < 1 << 31 else I64
    places = like.like(0, element)
    for length in lengths:
        places = places.unsqueeze(-1) * length + like.iota(length, element)
    return places


def _greatest(x: Tensor, places: Tensor, axes: Sequence[Slide]) -> tuple[Tensor, Tensor]:
    """The values have a fold of their own, which is all that runs if no one reads the indices."""
    _, indices = pool_greatest(x, places.broadcast_to(x.shape), axes, last_nan_wins=True)
    return pool(x, ops.Maximum(), extremes(x.element)[0], axes), indices


@_pooling("max_pool{}d_with_indices")
def _max_pool(rank: int, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return _greatest(x, _flat_places(x, x.shape[-rank:]), _windows(rank, x, *settings))


@_pooling(
    "adaptive_max_pool{}d_backward",
    "fractional_max_pool{}d_backward",
)
def _to_indices(rank: int, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """The gradient of any pool that gives indices, which are the last argument."""
    first = x.rank - rank
    blank = gradient.like(0).broadcast_to(x.shape).flatten(first)
    total = put_along(blank, first, rest[-1].flatten(first), gradient.flatten(first), ops.Add())
    return total.reshape(x.shape)


@_pooling("max_pool{}d_with_indices_backward")
def _max_pool_backward(rank: int, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """If the indices are those of this very pool, it finds each window's greatest again."""
    *settings, indices = rest
    axes, source = _windows(rank, x, *settings), indices.value
    source = source.operands[0] if isinstance(source.op, ops.Convert) else source
    sizes, strides, dilations, low, high = motion(axes, x.rank)
    undilated = tuple(map(WindowAxis, sizes, strides, low, high))
    is_own = isinstance(source.op, ops.ReduceWindow) and source.op.window == undilated
    if not (is_own and source.operands[0] is x.value and max(dilations) == 1):
        return _to_indices(rank, gradient, x, indices)

    def keeps(build: Builder, held: Value, new: Value) -> Value:
        return build.or_(
            build.compare("GE", held, new),
            build.and_(build.compare("NE", held, held), build.compare("EQ", new, new)),
        )

    x, gradient = x.widened(), gradient.widened()
    pair = [x.value.type.with_shape(())] * 2
    select, add = Builder.trace(pair, keeps), Builder.trace(pair, Builder.add)
    return x.op(ops.SelectAndScatter(sizes, strides, low, high, select, add), gradient, x.like(0))


def _averaging(
    rank: int,
    x: Tensor,
    sizes: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> tuple[list[Slide], Tensor]:
    """The windows, and what their sums are divided by."""
    axes, wide = _windows(rank, x, sizes, stride, padding, [1], ceil_mode), x.widened()
    return axes, wide.like(divisor) if divisor else window_areas(wide, axes, counts_padding)


@_pooling("avg_pool{}d")
def _average_pool(rank: int, x: Tensor, *settings: Any) -> Tensor:
    axes, divisor = _averaging(rank, x, *settings)
    return pool(x.widened(), ops.Add(), 0, axes) / divisor


@_pooling("avg_pool{}d_backward")
def _average_pool_backward(rank: int, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    axes, divisor = _averaging(rank, x, *settings)
    return _over_windows(gradient.widened() / divisor, axes)


def _over_windows(shares: Tensor, axes: Sequence[Slide]) -> Tensor:
    """For each element, the sum of the shares of the windows that hold it."""
    for at, axis in enumerate(axes, shares.rank - len(axes)):
        before, count, after = shares.shape[:at], shares.shape[at], shares.shape[at + 1 :]
        if axis.size == axis.stride:
            tiles = shares.unsqueeze(at + 1).broadcast_to((*before, count, axis.size, *after))
            shares = tiles.reshape((*before, count * axis.size, *after))
            shares = shares.pad(at, -axis.low, axis.low + axis.length - count * axis.size)
            continue
        high = axis.low + axis.length - (count - 1) * axis.stride - 1
        gaps = [(axis.stride - 1) * (each == at) for each in range(shares.rank)]
        spread = shares.op(ops.Pad([0] * shares.rank, [0] * shares.rank, gaps), shares.like(0))
        back = evolve(axis, stride=1, low=axis.size - 1 - axis.low, high=high, overhang=0)
        shares = pool(spread, ops.Add(), 0, [back, *[Slide(n, 1, 1, 1, 0, 0) for n in after]])
    return shares


def _tiles(lengths: Ints, counts: Ints) -> list[Slide] | None:
    """The windows of an adaptive pool, if they lie side by side."""
    if not all(count and length % count == 0 for length, count in zip(lengths, counts)):
        return None
    sizes = [length // count for length, count in zip(lengths, counts)]
    return slides(lengths, sizes, sizes, [0], [1])


def _adaptive_taps(like: Tensor, length: int, count: int) -> tuple[Tensor, Tensor]:
    """The positions that each window reads, and where it ends. A short one reads beyond that."""
    index = like.iota(count, I32 if example(length) * example(count) < 1 << 30 else I64)
    start = (index * length / count).unsqueeze(1)
    end = (((index + 1) * length + (count - 1)) / count).unsqueeze(1)
    return start + like.iota((length + count - 1) // count + 1, index.element), end


@_pooling("_adaptive_avg_pool{}d")
def _adaptive_average(rank: int, x: Tensor, sizes: Ints, *, node: Call) -> Tensor:
    x, counts, pooled = x.widened(), node.shape[-rank:], range(x.rank - rank, x.rank)
    if is_same(math.prod(counts), 0):
        return x.like(0).broadcast_to(node.shape)
    if is_same(math.prod(counts), 1):
        return x.mean(pooled)
    if tiles := _tiles(x.shape[-rank:], counts):
        return pool(x, ops.Add(), 0, tiles) / math.prod(each.size for each in tiles)
    for axis, count in zip(pooled, counts):
        taps, end = _adaptive_taps(x, x.shape[axis], count)
        is_inside = (taps < end).reshape((*taps.shape, *[1] * (x.rank - 1 - axis)))
        total = where(is_inside, x.take(axis, taps), 0).sum([axis + 1], keep=False)
        x = total / (end - taps).at(1, 0).to(x.element).along(axis, x.rank)
    return x


@_pooling("_adaptive_avg_pool{}d_backward")
def _adaptive_average_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    shares, counts = gradient.widened(), gradient.shape[-rank:]
    if is_same(gradient.size, 0):
        return shares.like(0).broadcast_to(x.shape)
    if is_same(math.prod(counts), 1):
        return (shares / math.prod(x.shape[-rank:])).broadcast_to(x.shape)
    if tiles := _tiles(x.shape[-rank:], counts):
        return _over_windows(shares / math.prod(each.size for each in tiles), tiles)
    for axis, count in enumerate(counts, x.rank - rank):
        taps, end = _adaptive_taps(x, x.shape[axis], count)
        shares /= (end - taps).at(1, 0).to(shares.element).along(axis, x.rank)
        blank = shares.like(0).broadcast_to((*x.shape[: axis + 1], *shares.shape[axis + 1 :]))
        # A place past the axis is skipped.
        places = where(taps < end, taps, x.shape[axis])
        shares = put(blank, axis, places, shares.unsqueeze(axis + 1), ops.Add())
    return shares


def _greatest_at(x: Tensor, taps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """For each pooled axis, `taps[..., window, place]` are the positions that the windows read."""
    first, counts = x.rank - len(taps), [each.shape[-2] for each in taps]
    places = x.like(0, I64)
    for at, (each, length) in enumerate(zip(taps, x.shape[first:])):
        leading = each.shape[:-2]
        line = each.to(I64).reshape((*leading, *[1] * at, math.prod(each.shape[-2:])))
        places = (places * length).unsqueeze(-1) + line
    places = places.broadcast_to((*x.shape[:first], *places.shape[-len(taps) :]))
    tiled = take_along(x.flatten(first), first, places.flatten(first)).reshape(places.shape)
    sizes = [length // count for length, count in zip(places.shape[first:], counts)]
    return _greatest(tiled, places, slides(places.shape[first:], sizes, sizes, [0], [1]))


@_pooling("adaptive_max_pool{}d")
def _adaptive_max(rank: int, x: Tensor, sizes: Ints, *, node: Call) -> Sequence[Tensor | None]:
    lengths, counts = x.shape[-rank:], node.shape[-rank:]
    if is_same(math.prod(counts), 0):
        return [x.like(0).broadcast_to(node.shape)] * 2
    if is_same(math.prod(counts), 1) and not node.wants(1):
        return x.max(range(-rank, 0)), None
    if tiles := _tiles(lengths, counts):
        return _greatest(x, _flat_places(x, lengths), tiles)
    windows = map(partial(_adaptive_taps, x), lengths, counts)
    return _greatest_at(x, [taps.minimum(end - 1) for taps, end in windows])


@_pooling("fractional_max_pool{}d")
def _fractional_max(
    rank: int, x: Tensor, sizes: Ints, counts: Ints, samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Each plane has a random number for each axis, which shifts its windows."""
    samples = samples if x.rank == rank + 2 else samples.at(0, 0)
    samples = samples.slice(0, 0, x.shape[0])
    taps = []
    for at, (size, count) in enumerate(zip(per_axis(sizes, rank), per_axis(counts, rank))):
        # In two dimensions, the width's number comes first.
        shift = samples.at(-1, 1 - at if rank == 2 else at).unsqueeze(-1)
        last, index = x.shape[at - rank] - size, x.iota(count)
        pace = shift.like(last) / max(count - 1, 1)
        start = ((index.to(shift.element) + shift) * pace).to(I32) - (shift * pace).to(I32)
        taps.append(where(index < count - 1, start, last).unsqueeze(-1) + x.iota(size))
    return _greatest_at(x, taps)
