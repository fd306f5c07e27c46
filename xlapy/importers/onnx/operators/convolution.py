"""Convolution and pooling. Tensors are laid out as (batch, channel, *spatial)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from xlapy.importers.onnx.operators.indexing import flat_positions, scatter
from xlapy.importers.onnx.operators.registry import Context, choose, operator
from xlapy.importers.tracing.indexing import check_range
from xlapy.importers.tracing.tensor import Tensor, ints, read_sizes, require, stack
from xlapy.importers.tracing.windows import (
    Slide,
    convolve,
    convolve_transposed,
    pool,
    pool_greatest,
    window_areas,
)
from xlapy.ir import extremes, ops
from xlapy.ir.sizes import maximum

_AUTO_PADS = dict.fromkeys(("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def _padded_by(axis: Slide, total: int, auto_pad: str) -> Slide:
    low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return evolve(axis, low=low, high=total - low)


def window_axes(
    lengths: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Slide]:
    choose("auto_pad", auto_pad or "NOTSET", _AUTO_PADS)
    rank = len(lengths)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad != "VALID" else [0] * (2 * rank)
    complete = len(kernel_shape) == len(strides) == len(dilations) == rank == len(pads) / 2
    require(complete, f"the kernel, strides, dilations and pads must be for {rank} spatial axes")
    require(min((*strides, *dilations), default=1) > 0, "strides and dilations must be positive")
    axes = list(map(Slide, lengths, kernel_shape, strides, dilations, pads, pads[rank:]))
    for at, axis in enumerate(axes):
        if auto_pad.startswith("SAME"):
            total = axis.span - 1 - (axis.length - 1) % axis.stride
            axes[at] = _padded_by(axis, maximum(total, 0), auto_pad)
        elif ceil_mode:
            axes[at] = axis.rounded_up()
    return axes


@operator("Conv")
def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int, **attributes: Any
) -> Tensor:
    axes = window_axes(x.shape[2:], **{**attributes, "kernel_shape": w.shape[2:]})
    return convolve(x, w, bias, axes, group)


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
                _padded_by(axis, total, auto_pad) if total >= 0 else evolve(axis, low=0, high=total)
            )
        axes[at] = evolve(axis, high=axis.high - extra)
    return convolve_transposed(x, w, bias, axes, group)


@operator("AveragePool")
def average_pool(x: Tensor, *, count_include_pad: int, **attributes: Any) -> Tensor:
    axes = window_axes(x.shape[2:], **attributes)
    # PyTorch leaves the overhang out. It has no dilated windows, where ONNX's tests count it.
    if any(each.dilation > 1 for each in axes):
        axes = [evolve(each, high=each.high + each.overhang, overhang=0) for each in axes]
    total = pool(x.widened(), ops.Add(), 0, axes)
    return (total / window_areas(total, axes, bool(count_include_pad))).to(x.element)


def _root(total: Tensor, p: int) -> Tensor:
    return total.sqrt() if p == 2 else total.apply(ops.Power(), 1 / p)


@operator("LpPool")
def lp_pool(x: Tensor, *, p: int, **attributes: Any) -> Tensor:
    powers = abs(x.widened()).apply(ops.Power(), p)
    return _root(pool(powers, ops.Add(), 0, window_axes(x.shape[2:], **attributes)), p).to(
        x.element
    )


@operator("MaxPool")
def max_pool(
    x: Tensor, *, storage_order: int, node: Context, **attributes: Any
) -> tuple[Tensor, ...]:
    axes, least = window_axes(x.shape[2:], **attributes), extremes(x.element)[0]
    if not node.wants(1):
        return (pool(x, ops.Maximum(), least, axes),)
    spatial = range(2, x.rank)
    places = flat_positions(x, [0, 1, *(reversed(spatial) if storage_order else spatial)])
    return pool_greatest(x, places, axes)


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
