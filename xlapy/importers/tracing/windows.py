"""Convolution and pooling. Tensors are laid out as (batch, channel, *spatial)."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from attrs import evolve, frozen

from xlapy.importers.tracing.tensor import Tensor, widened
from xlapy.ir import F64, Builder, Op, Value, extremes, ops
from xlapy.ir.ops.window import WindowAxis
from xlapy.ir.sizes import is_open, maximum, minimum


@frozen
class Slide:
    """How a window moves along one spatial axis."""

    length: int
    size: int
    stride: int
    dilation: int
    low: int
    high: int
    #: More padding at the end, to make room for the last window in ceil mode.
    overhang: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def room(self) -> int:
        return self.low + self.length + self.high + self.overhang - self.span

    @property
    def count(self) -> int:
        return WindowAxis(self.span, self.stride).count(self.room + self.span)

    def taps(self, like: Tensor) -> Tensor:
        """The position read by each window, at each place in it."""
        starts = like.iota(self.count) * self.stride - self.low
        return starts.unsqueeze(1) + like.iota(self.size) * self.dilation

    def rounded_up(self) -> Slide:
        """In ceil mode, where a last window counts if it starts before the input ends."""
        overhang = -self.room % self.stride
        counts = minimum(maximum(self.span - self.high - overhang, 0), 1)
        return evolve(self, overhang=overhang * counts)


def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    axes: Sequence[Slide],
    groups: int,
    spreads: bool = False,
) -> Tensor:
    """If it `spreads`, the strides part the input's pixels, and the window is reversed."""
    order, ones = range(x.rank), [1] * len(axes)
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    low, high = [axis.low for axis in axes], [axis.high for axis in axes]
    step, spread = (ones, strides) if spreads else (strides, ones)
    reversal = [spreads] * len(axes)
    element = x.element if bias is None else widened(x.element)
    op = ops.Convolution(
        step, low, high, spread, dilations, reversal, order, order, order, groups, 1, element
    )
    y = x.op(op, w)
    return y if bias is None else (y + bias.to(element).along(1, x.rank)).to(x.element)


def convolve_transposed(
    x: Tensor, w: Tensor, bias: Tensor | None, axes: Sequence[Slide], groups: int
) -> Tensor:
    """The weights are (input, output of its group, *spatial). Padding is cut from the result."""
    axes = [evolve(a, low=a.span - 1 - a.low, high=a.span - 1 - a.high) for a in axes]
    inputs, outputs, *sizes = w.shape
    grouped = w.reshape((groups, inputs // groups, outputs, *sizes)).move_axis(2, 1)
    kernel = grouped.reshape((groups * outputs, inputs // groups, *sizes))
    return convolve(x, kernel, bias, axes, groups, spreads=True)


def fold_windows(
    x: Tensor,
    op: Op,
    initial: float,
    sizes: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    low: Sequence[int],
    high: Sequence[int],
) -> Tensor:
    scalar = x.value.type.with_shape(())
    body = Builder.trace((scalar, scalar), lambda build, a, b: build.apply(op, a, b))
    fold = ops.ReduceWindow(sizes, strides, [1] * x.rank, dilations, low, high, body)
    return x.op(fold, x.like(initial))


def motion(axes: Sequence[Slide], rank: int) -> list[list[int]]:
    """The sizes, strides, dilations, low padding and high padding along every axis."""
    rows = [(x.size, x.stride, x.dilation, x.low, x.high + x.overhang) for x in axes]
    return [list(column) for column in zip(*[(1, 1, 1, 0, 0)] * (rank - len(axes)), *rows)]


def pool(x: Tensor, op: Op, initial: float, axes: Sequence[Slide]) -> Tensor:
    """Over the last axes."""
    return fold_windows(x, op, initial, *motion(axes, x.rank))


def pool_greatest(
    x: Tensor, places: Tensor, axes: Sequence[Slide], last_nan_wins: bool = False
) -> tuple[Tensor, ...]:
    """The first greatest element of each window, and its entry in `places`. NaN beats the rest."""

    def first_greatest(build: Builder, a: Value, i: Value, b: Value, j: Value) -> list[Value]:
        greater = build.and_(build.not_(build.compare("LE", b, a)), build.compare("EQ", a, a))
        later = build.or_(greater, build.compare("LT", i, 0))
        later = build.or_(later, build.compare("NE", b, b)) if last_nan_wins else later
        return [build.select(later, b, a), build.select(later, j, i)]

    starts = x.like(extremes(x.element)[0]).value, places.like(-1).value
    body = Builder.trace([start.type for start in starts] * 2, first_greatest)
    sizes, strides, dilations, low, high = motion(axes, x.rank)
    op = ops.ReduceWindow(sizes, strides, [1] * x.rank, dilations, low, high, body)
    return tuple(map(x.wrap, x.build.apply_all(op, x.value, places.value, *starts)))


def window_areas(like: Tensor, axes: Sequence[Slide], counts_padding: bool) -> Tensor:
    """How many places each window averages. The overhang never counts."""
    counts = []
    for axis in axes:
        low, high = (axis.low, axis.high) if counts_padding else (0, 0)
        counts.append(_taps_within(like, axis, -low, axis.length + high))
    count = functools.reduce(lambda outer, inner: outer.unsqueeze(-1) * inner, counts)
    if any(is_open(axis.length) for axis in axes):
        return count.to(like.element)
    # A backend knows a pool by its constant divisor.
    table = count.to(F64).known()
    return like.like(table.max() if table.size and np.ptp(table) == 0 else table)


def _taps_within(x: Tensor, axis: Slide, start: int, limit: int) -> Tensor:
    """For each window, how many of its places lie from `start` up to `limit`."""
    first = x.iota(axis.count) * axis.stride - axis.low

    def before(edge: int) -> Tensor:
        return ((edge - first + (axis.dilation - 1)) / axis.dilation).clip(0, axis.size)

    return before(limit) - before(start)
