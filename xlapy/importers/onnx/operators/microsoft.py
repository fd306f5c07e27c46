"""The operators of the domain com.microsoft that ONNX Runtime's quantizers write.

ONNX has no schemas for these, so each function gives the defaults of its attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from attrs import evolve

from xlapy.importers.onnx.operators import activations, convolution
from xlapy.importers.onnx.operators.quantization import (
    dequantize,
    integer_matmul,
    quantize,
    rounded,
)
from xlapy.importers.onnx.operators.registry import Context, operator
from xlapy.importers.tracing.tensor import Tensor, concatenate, require, where
from xlapy.ir import F32

operator("com.microsoft.QuantizeLinear")(quantize)
operator("com.microsoft.DequantizeLinear")(dequantize)


def _in_float(formula: Callable[..., Tensor], count: int, inputs: Sequence[Any]) -> Tensor:
    """The inputs are `count` triples of integers, scale and zero point, then the result's two."""
    require(len(inputs) - 3 * count in (1, 2), f"it takes {3 * count + 2} inputs")
    scale, zero, *_ = *inputs[3 * count :], None
    result = formula(*[dequantize(*inputs[at : at + 3]) for at in range(0, 3 * count, 3)])
    return quantize(result, scale, inputs[0].like(0) if zero is None else zero)


@operator("com.microsoft.QLinearAdd")
def add(*inputs: Tensor | None) -> Tensor:
    return _in_float(Tensor.__add__, 2, inputs)


@operator("com.microsoft.QLinearMul")
def multiply(*inputs: Tensor | None) -> Tensor:
    return _in_float(Tensor.__mul__, 2, inputs)


@operator("com.microsoft.QLinearSigmoid")
def sigmoid(*inputs: Tensor | None) -> Tensor:
    return _in_float(Tensor.sigmoid, 1, inputs)


@operator("com.microsoft.QLinearLeakyRelu")
def leaky_relu(*inputs: Tensor | None, alpha: float = 0.01) -> Tensor:
    return _in_float(lambda x: activations.leaky_relu(x, alpha), 1, inputs)


@operator("com.microsoft.QLinearSoftmax")
def softmax(*inputs: Tensor | None, opset: int, axis: int = -1, node: Context) -> Tensor:
    standard = evolve(node, opset=opset)
    return _in_float(lambda x: activations.softmax(x, axis=axis, node=standard), 1, inputs)


@operator("com.microsoft.QLinearWhere")
def select(condition: Tensor, *inputs: Tensor | None) -> Tensor:
    return _in_float(lambda x, y: where(condition, x, y), 2, inputs)


@operator("com.microsoft.QLinearConcat")
def concat(scale: Tensor, zero: Tensor, *inputs: Tensor | None, axis: int) -> Tensor:
    count = len(inputs) // 3
    return _in_float(lambda *parts: concatenate(parts, axis), count, [*inputs, scale, zero])


def _pooled(pool: Callable[[Tensor], Tensor], inputs: Sequence[Any], channels_last: int) -> Tensor:
    channels = -1 if channels_last else 1
    return _in_float(lambda x: pool(x.move_axis(channels, 1)).move_axis(1, channels), 1, inputs)


@operator("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(*inputs: Tensor | None, channels_last: int = 0) -> Tensor:
    return _pooled(convolution.global_average_pool, inputs, channels_last)


@operator("com.microsoft.QLinearAveragePool")
def average_pool(*inputs: Tensor | None, channels_last: int = 0, **attributes: Any) -> Tensor:
    window = {"count_include_pad": 0, **attributes}
    return _pooled(lambda x: convolution.average_pool(x, **window), inputs, channels_last)


@operator("com.microsoft.QGemm")
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """The result is float if it has no scale."""
    require(a.rank == b.rank == 2, "A and B must be matrices")
    left, right = (x.transpose(1, 0) if flip else x for x, flip in ((a, transA), (b, transB)))
    total = integer_matmul(left, right, a_zero, b_zero)
    total = total if bias is None else total + bias.broadcast_to(total.shape)
    factor = a_scale * b_scale * alpha
    if scale is None:
        return total.to(F32) * factor
    target = a.element if zero is None else zero.element
    return rounded(total.to(F32) * (factor / scale), zero, target)
