"""Convolution and pooling. Tensors are laid out as (batch, channel, *spatial)."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import evolve, frozen

from xlapy.importers.onnx.operators.indexing import flat_positions, scatter
from xlapy.importers.onnx.operators.registry import Context, choose, operator
from xlapy.importers.tracing.indexing import check_range
from xlapy.importers.tracing.tensor import Tensor, ints, read_sizes, require, stack, widened
from xlapy.importers.tracing.windows import fold_windows
from xlapy.ir import F64, Array, Builder, Op, Value, extremes, ops
from xlapy.ir.ops.window import WindowAxis
from xlapy.ir.sizes import is_open, maximum, minimum

_AUTO_PADS = dict.fromkeys(("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


@frozen
class _Axis:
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

    def padded_by(self, total: int, auto_pad: str) -> _Axis:
        low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return evolve(self, low=low, high=total - low)


def window_axes(
    lengths: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[_Axis]:
    choose("auto_pad", auto_pad or "NOTSET", _AUTO_PADS)
    rank = len(lengths)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad != "VALID" else [0] * (2 * rank)
    complete = len(kernel_shape) == len(strides) == len(dilations) == rank == len(pads) / 2
    require(complete, f"the kernel, strides, dilations and pads must be for {rank} spatial axes")
    require(min((*strides, *dilations), default=1) > 0, "strides and dilations must be positive")
    axes = list(map(_Axis, lengths, kernel_shape, strides, dilations, pads, pads[rank:]))
    for at, axis in enumerate(axes):
        if auto_pad.startswith("SAME"):
            total = axis.span - 1 - (axis.length - 1) % axis.stride
            axes[at] = axis.padded_by(maximum(total, 0), auto_pad)
        elif ceil_mode:
            overhang = -axis.room % axis.stride
            # The extra window counts only if it starts before the input ends.
            counts = minimum(maximum(axis.span - axis.high - overhang, 0), 1)
            axes[at] = evolve(axis, overhang=overhang * counts)
    return axes


def _convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, axes: Sequence[_Axis], group: int, transposed: bool
) -> Tensor:
    order, ones = range(x.rank), [1] * len(axes)
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    low, high = [axis.low for axis in axes], [axis.high for axis in axes]
    step, spread = (ones, strides) if transposed else (strides, ones)
    reversal = [transposed] * len(axes)
    element = x.element if bias is None else widened(x.element)
    op = ops.Convolution(
        step, low, high, spread, dilations, reversal, order, order, order, group, 1, element
    )
    y = x.op(op, w)
    return y if bias is None else (y + bias.widened().along(1, x.rank)).to(x.element)


@operator("Conv")
def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int, **attributes: Any
) -> Tensor:
    axes = window_axes(x.shape[2:], **{**attributes, "kernel_shape": w.shape[2:]})
    return _convolve(x, w, bias, axes, group, transposed=False)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    auto_pad: str,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Tensor:
    axes = window_axes(x.shape[2:], **{**attributes, "kernel_shape": w.shape[2:]})
    for at, axis in enumerate(axes):
        extra = output_padding[at] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[at - len(axes)] if output_shape else axis.length * axis.stride
            total = (axis.length - 1) * axis.stride + axis.span + extra - wanted
            axis = (
                axis.padded_by(total, auto_pad) if total >= 0 else evolve(axis, low=0, high=total)
            )
        axes[at] = evolve(
            axis, low=axis.span - 1 - axis.low, high=axis.span - 1 - axis.high + extra
        )
    inputs, outputs, *sizes = w.shape
    grouped = w.reshape((group, inputs // group, outputs, *sizes)).move_axis(2, 1)
    kernel = grouped.reshape((group * outputs, inputs // group, *sizes))
    return _convolve(x, kernel, bias, axes, group, transposed=True)


def _motion(axes: Sequence[_Axis]) -> list[list[int]]:
    """The sizes, strides, dilations, low padding and high padding along every axis."""
    rows = [(x.size, x.stride, x.dilation, x.low, x.high + x.overhang) for x in axes]
    return [list(column) for column in zip(*[(1, 1, 1, 0, 0)] * 2, *rows)]


def _pool(x: Tensor, op: Op, initial: float, axes: Sequence[_Axis]) -> Tensor:
    return fold_windows(x, op, initial, *_motion(axes))


@operator("AveragePool")
def average_pool(x: Tensor, *, count_include_pad: int, **attributes: Any) -> Tensor:
    axes, counts = window_axes(x.shape[2:], **attributes), []
    total = _pool(x.widened(), ops.Add(), 0, axes)
    for axis in axes:
        low, high = (axis.low, axis.high) if count_include_pad else (0, 0)
        # PyTorch leaves the overhang out. It has no dilated windows, where ONNX's tests count it.
        if count_include_pad and any(each.dilation > 1 for each in axes):
            high += axis.overhang
        counts.append(_taps_within(x, axis, -low, axis.length + high))
    count = functools.reduce(lambda outer, inner: outer.unsqueeze(-1) * inner, counts)
    if any(map(is_open, x.shape[2:])):
        return (total / count.to(total.element)).to(x.element)
    # A backend knows a pool by its constant divisor.
    table = count.to(F64).known()
    divisor: Array = table.max() if table.size and np.ptp(table) == 0 else table
    return (total / divisor).to(x.element)


def _taps_within(x: Tensor, axis: _Axis, start: int, limit: int) -> Tensor:
    """For each window, how many of its places lie from `start` up to `limit`."""
    first = x.iota(axis.count) * axis.stride - axis.low

    def before(edge: int) -> Tensor:
        return ((edge - first + (axis.dilation - 1)) / axis.dilation).clip(0, axis.size)

    return before(limit) - before(start)


def _root(total: Tensor, p: int) -> Tensor:
    return total.sqrt() if p == 2 else total.apply(ops.Power(), 1 / p)


@operator("LpPool")
def lp_pool(x: Tensor, *, p: int, **attributes: Any) -> Tensor:
    powers = abs(x.widened()).apply(ops.Power(), p)
    return _root(_pool(powers, ops.Add(), 0, window_axes(x.shape[2:], **attributes)), p).to(
        x.element
    )


@operator("MaxPool")
def max_pool(
    x: Tensor, *, storage_order: int, node: Context, **attributes: Any
) -> tuple[Tensor, ...]:
    axes, least = window_axes(x.shape[2:], **attributes), extremes(x.element)[0]
    if not node.wants(1):
        return (_pool(x, ops.Maximum(), least, axes),)

    def first_greatest(build: Builder, a: Value, i: Value, b: Value, j: Value) -> list[Value]:
        # The first NaN wins, as in ArgMax.
        greater = build.and_(build.not_(build.compare("LE", b, a)), build.compare("EQ", a, a))
        later = build.or_(greater, build.compare("LT", i, 0))
        return [build.select(later, b, a), build.select(later, j, i)]

    spatial = range(2, x.rank)
    places = flat_positions(x, [0, 1, *(reversed(spatial) if storage_order else spatial)])
    starts = x.like(least).value, places.like(-1).value
    body = Builder.trace([start.type for start in starts] * 2, first_greatest)
    sizes, strides, dilations, low, high = _motion(axes)
    op = ops.ReduceWindow(sizes, strides, [1] * x.rank, dilations, low, high, body)
    return tuple(map(x.wrap, x.build.apply_all(op, x.value, places.value, *starts)))


@operator("MaxUnpool")
def max_unpool(x: Tensor, places: Tensor, shape: Tensor | None = None, **attributes: Any) -> Tensor:
    axes = window_axes(x.shape[2:], **attributes)
    inferred = [*x.shape[:2], *((a.length - 1) * a.stride + a.span - a.low - a.high for a in axes)]
    sizes = inferred if shape is None else read_sizes(shape)
    check_range(places, "an index", 0, math.prod(sizes) - 1)
    blank = x.like(0).broadcast_to([math.prod(sizes)])
    return scatter(blank, places.unsqueeze(-1), x, "none").reshape(sizes)


@operator("Col2Im")
def columns_to_image(x: Tensor, image: Tensor, block: Tensor, **attributes: Any) -> Tensor:
    lengths, kernel = read_sizes(image), ints(block)
    axes = window_axes(lengths, kernel, **attributes)
    grid, spread = (*kernel, *[axis.count for axis in axes]), []
    for at, axis in enumerate(axes):
        spread.append(axis.taps(x).op(ops.BroadcastInDim(grid, (len(axes) + at, at))))
    leading = (x.shape[0], x.shape[1] // math.prod(kernel))
    updates = x.reshape((math.prod(leading), *grid)).move_axis(0, -1)
    blank = x.like(0).broadcast_to((*lengths, math.prod(leading)))
    y = scatter(blank, stack(spread, -1), updates, "add")
    return y.move_axis(-1, 0).reshape((*leading, *lengths))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(range(2, x.rank))


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return _root(abs(x.widened()).apply(ops.Power(), p).sum(range(2, x.rank)), p).to(x.element)
