"""Convolution and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from xlapy.importers.aten.registry import aten
from xlapy.importers.tracing.tensor import Tensor
from xlapy.importers.tracing.windows import Slide, convolve, convolve_transposed
from xlapy.ir import ops

Ints = Sequence[int]


def per_axis(numbers: Ints | int, count: int) -> list[int]:
    """One number stands for every axis."""
    given = list(numbers) if isinstance(numbers, Sequence) else [numbers]
    return [int(each) for each in (given * count if len(given) == 1 else given)]


def slides(lengths: Ints, sizes: Ints, stride: Ints, padding: Ints, dilation: Ints) -> list[Slide]:
    sizes, stride, padding, dilation = (
        per_axis(each, len(lengths)) for each in (sizes, stride or sizes, padding, dilation)
    )
    return list(map(Slide, lengths, sizes, stride, dilation, padding, padding))


@aten("convolution", "convolution_overrideable", "_convolution.default")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *hints: bool,
) -> Tensor:
    axes = slides(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    if not transposed:
        return convolve(x, weight, bias, axes, int(groups))
    extras = per_axis(output_padding, len(axes))
    axes = [evolve(axis, high=axis.high - extra) for axis, extra in zip(axes, extras)]
    return convolve_transposed(x, weight, bias, axes, int(groups))


@aten("conv_tbc")
def convolve_time_first(x: Tensor, weight: Tensor, bias: Tensor, pad: int) -> Tensor:
    axes = slides(x.shape[:1], weight.shape[:1], [1], [pad], [1])
    y = convolve(x.transpose(1, 2, 0), weight.transpose(2, 1, 0), bias, axes, 1)
    return y.transpose(2, 0, 1)


@aten("convolution_backward")
def convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias_sizes: Ints | None, *settings: Any
) -> list[Tensor | None]:
    return _gradients(gradient, x, weight, *settings)


@aten("convolution_backward_overrideable")
def _gradients(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    # A transposed convolution is the gradient of a plain one, from its result to its input.
    image, result = (gradient, x) if transposed else (x, gradient)
    plain = slides(image.shape[2:], weight.shape[2:], stride, padding, dilation)
    # Each ends where its last window does.
    axes = [
        evolve(axis, high=(count - 1) * axis.stride + axis.span - axis.low - axis.length)
        for axis, count in zip(plain, result.shape[2:])
    ]
    of_input = convolve if transposed else convolve_transposed
    return [
        of_input(gradient, weight, None, axes, int(groups)) if wanted[0] else None,
        _of_weight(image, result, axes, int(groups)) if wanted[1] else None,
        gradient.sum([0, *range(2, x.rank)], keep=False) if wanted[2] else None,
    ]


def _of_weight(image: Tensor, gradient: Tensor, axes: Sequence[Slide], groups: int) -> Tensor:
    """The gradient is the window, and the batch is summed as features are."""
    swapped = (1, 0, *range(2, image.rank))
    op = ops.Convolution(
        window_strides=[axis.dilation for axis in axes],
        padding_low=[axis.low for axis in axes],
        padding_high=[axis.high for axis in axes],
        lhs_dilation=[1] * len(axes),
        rhs_dilation=[axis.stride for axis in axes],
        window_reversal=[False] * len(axes),
        input_axes=swapped,
        kernel_axes=swapped,
        output_axes=swapped,
        feature_group_count=1,
        batch_group_count=groups,
        element=image.element,
    )
    return image.op(op, gradient)
