"""ONNX's quantized operators, as arithmetic on plain integer tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from xlapy.errors import XlapyError
from xlapy.importers.onnx.operators import integer_products
from xlapy.importers.onnx.operators.blocks import dequantize_blocks
from xlapy.importers.onnx.operators.casting import convert
from xlapy.importers.onnx.operators.registry import operator
from xlapy.importers.onnx.weights import element_of
from xlapy.importers.tracing.products import matmul
from xlapy.importers.tracing.tensor import Tensor, require, where
from xlapy.ir import F32, I8, I16, I32, U8, U16, ElementType, QuantizedType, ops
from xlapy.ir.sizes import example


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point that is per tensor, per axis or per block, shaped to fit `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.take(axis, x.iota(x.shape[axis]) / block_size)
    return parameter.along(x.axis(axis), x.rank) if parameter.rank == 1 else parameter


def centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    wide = I32 if x.element.is_integer else F32
    return x.to(wide) if zero is None else x.to(wide) - _spread(zero.to(wide), x, axis, block_size)


def rounded(scaled: Tensor, zero: Tensor | None, target: ElementType, saturate: int = 1) -> Tensor:
    scaled = scaled.widened().rint() if target.is_integer else scaled.widened()
    shifted = scaled if zero is None else scaled + zero.to(scaled.element)
    return shifted.to(target) if target.is_integer else convert(shifted, target, saturate)


def _quantized_type(
    x: Tensor, storage: ElementType, scale: Tensor, zero: Tensor | None, axis: int
) -> QuantizedType | None:
    """For constant parameters of the usual kind. Backends then see which values are quantized."""
    if scale.element != F32 or scale.rank > 1 or storage not in (I8, U8, I16, U16, I32):
        return None
    scales = x.build.frame.constant(scale.value)
    zeros = (
        np.zeros(example(scale.size), int) if zero is None else x.build.frame.constant(zero.value)
    )
    if scales is None or zeros is None:
        return None
    try:
        along = x.axis(axis) if scale.size > 1 else None
        type_ = QuantizedType(storage, F32, scales.reshape(-1), zeros.reshape(-1), along)
    except XlapyError:  # A scale is not positive.
        return None
    return type_ if type_.fits(x.shape) and not (storage == I32 and zeros.any()) else None


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    target = zero.element if zero is not None else element_of(output_dtype) if output_dtype else U8
    usual = scale.element if scale.element.is_float and scale.element.bits > 8 else F32
    working = element_of(precision) if precision else usual
    type_ = None if block_size or working != F32 else _quantized_type(x, target, scale, zero, axis)
    if type_:
        kind = ops.QuantizeLinear if any(type_.zero_points) else ops.UniformQuantize
        return x.to(F32).op(kind(type_))
    scaled = x.to(working) / _spread(scale.to(working), x, axis, block_size)
    return rounded(
        scaled, None if zero is None else _spread(zero, x, axis, block_size), target, saturate
    )


@operator("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    element = element_of(output_dtype) if output_dtype else scale.element
    may_stay_packed = block_size > 0 and element == scale.element
    if may_stay_packed and (y := dequantize_blocks(x, scale, zero, axis, block_size)) is not None:
        return y
    if not block_size and (type_ := _quantized_type(x, x.element, scale, zero, axis)):
        y = x.op(ops.UniformDequantize(type_))
    else:
        y = centred(x, zero, axis, block_size).to(F32) * _spread(scale.to(F32), x, axis, block_size)
    return y.to(element)


@operator("DynamicQuantizeLinear")
def quantize_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    axes = range(x.rank)
    low, high = x.min(axes, keep=False).minimum(0), x.max(axes, keep=False).maximum(0)
    scale = where(high.equals(low), 1, (high - low) / 255)
    zero = rounded(-low / scale, None, U8)
    return rounded(x / scale, zero, U8), scale, zero


@operator("MatMulInteger")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    if integer_products.are_bytes(a, b):
        return integer_products.multiply(a, b, a_zero, b_zero)
    return matmul(centred(a, a_zero, -2), centred(b, b_zero, -1))


@operator("ConvInteger")
def integer_conv(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    require(integer_products.are_bytes(x, w), "the input and the weights must be 8-bit integers")
    return integer_products.convolve(x, w, x_zero, w_zero, **attributes)


@operator("QLinearMatMul")
def quantized_matmul(*inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    total = integer_matmul(a, b, a_zero, b_zero).to(F32)
    a_scale, b_scale, scale = (each.to(F32) for each in (a_scale, b_scale, scale))
    factor = _spread(a_scale, total, -2) * _spread(b_scale, total, -1) / _spread(scale, total, -2)
    return rounded(total * factor, _spread(zero, total, -2), zero.element)


@operator("QLinearConv")
def quantized_conv(*inputs: Any, **attributes: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    sums = integer_conv(x, w, x_zero, w_zero, **attributes)
    total = sum((each.along(1, x.rank) for each in bias if each is not None), sums).to(F32)
    factor = x_scale.reshape(()) * _spread(w_scale, total, 1) / scale.reshape(())
    return rounded(total * factor, zero.reshape(()), zero.element)
