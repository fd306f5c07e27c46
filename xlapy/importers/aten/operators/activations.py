"""Activation functions and their gradients."""

from __future__ import annotations

import math
from typing import Any

from xlapy.importers.aten.operators.conversions import conjugate
from xlapy.importers.aten.operators.reductions import axes_of
from xlapy.importers.aten.promotion import pointwise, promoted
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import ops


@aten("relu")
def relu(x: Tensor) -> Tensor:
    return x.maximum(0)


@pointwise("threshold")
def threshold(x: Tensor, limit: Tensor, value: Tensor) -> Tensor:
    return where(x <= limit, value, x)


@pointwise("threshold_backward")
def threshold_backward(grad: Tensor, x: Tensor, limit: Tensor) -> Tensor:
    return where(x <= limit, 0, grad)


@pointwise("leaky_relu", "_prelu_kernel")
def leaky_relu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x > 0, x, x * slope)


@pointwise("hardtanh")
def hardtanh(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return x.clip(low, high)


@pointwise("softshrink")
def softshrink(x: Tensor, limit: Tensor) -> Tensor:
    return x - x.clip(-limit, limit)


@pointwise("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Tensor, x: Tensor, limit: Tensor) -> Tensor:
    return where(abs(x) <= limit, 0, grad)


@pointwise("sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return x.sigmoid()


@pointwise("sigmoid_backward")
def sigmoid_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * conjugate((1 - y) * y)


@pointwise("tanh_backward")
def tanh_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * conjugate(1 - y * y)


@pointwise("silu")
def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


@pointwise("silu_backward")
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return grad * conjugate(gate * (x * (1 - gate) + 1))


@aten("gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return x.op(ops.Gelu(approximate == "tanh"))


@pointwise("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    square = x * x
    if approximate == "tanh":
        scale, cubic = math.sqrt(2 / math.pi), 0.044715
        tanh = (x * (square * (cubic * scale) + scale)).tanh()
        cdf, density = (
            (tanh + 1) * 0.5,
            (1 - tanh * tanh) * (square * (1.5 * cubic * scale) + scale / 2),
        )
    else:
        cdf = ((x * math.sqrt(0.5)).apply(ops.Erf()) + 1) * 0.5
        density = (square * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (cdf + x * density)


@aten("_softmax")
def softmax(x: Tensor, dim: int, *_: Any, node: Call) -> Tensor:
    rows = x.to(node.element).reshape(x.shape or (1,))
    return rows.op(ops.Softmax(rows.axis(dim))).reshape(x.shape)


@aten("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, *_: Any, node: Call) -> Tensor:
    """A row that is all masked out gives zeros."""
    x = x.to(node.element)
    return where(x.max(axes_of(x, dim)).equals(-math.inf), 0, softmax(x, dim, node=node))


@aten("_log_softmax")
def log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    x, axes = x.widened(), axes_of(x, dim)
    shifted = x - x.max(axes)
    return shifted - shifted.exp().sum(axes).log()


@aten("_softmax_backward_data")
def softmax_backward(grad: Tensor, y: Tensor, dim: int, _: Any) -> Tensor:
    grad, y = grad.widened(), y.widened()
    return y * (grad - (grad * y).sum(axes_of(y, dim)))


@aten("_log_softmax_backward_data")
def log_softmax_backward(grad: Tensor, y: Tensor, dim: int, _: Any) -> Tensor:
    grad, y = grad.widened(), y.widened()
    return grad - y.exp() * grad.sum(axes_of(y, dim))


@aten("log_sigmoid_forward")
def log_sigmoid(x: Tensor, *, node: Call) -> tuple[Tensor, Tensor]:
    """The second result is for the gradient."""
    (x,) = promoted(node, x)
    decay = (-abs(x)).exp()
    return x.minimum(0) - decay.log1p(), decay
