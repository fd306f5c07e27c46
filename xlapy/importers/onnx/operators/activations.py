"""Activation functions. Those not written here come from the standard's function bodies."""

from __future__ import annotations

from collections.abc import Callable

from xlapy.importers.onnx.operators.registry import Context, choose, operator
from xlapy.importers.tracing.reductions import log_sum_exp, position_of
from xlapy.importers.tracing.tensor import Tensor, composite, where
from xlapy.ir import F16, F64, ops

#: The sum of a longer row of weights could overflow f16.
_LARGEST_F16 = 65504


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return x.maximum(0)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return where(x < 0, x * alpha, x)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * slope, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return where(x.widened() > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return where(x < 0, x.apply(ops.Expm1()) * alpha, x)


@operator("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    """Before opset 28 the standard's body turns a scalar into a vector."""
    return where(x > 0, x, ((x.widened() / alpha).apply(ops.Expm1()) * alpha).to(x.element))


@operator("Shrink")
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    """The standard's body casts the bounds to the input's type, which is wrong for integers."""
    wide = x.widened() if x.element.is_float else x.to(F64)
    return where(wide < -lambd, wide + bias, where(wide > lambd, wide - bias, 0)).to(x.element)


@operator("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return (elu(x.widened(), alpha) * gamma).to(x.element)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clip(0, 1)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return x.maximum(0) + (-abs(x)).exp().apply(ops.Log1p())


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (abs(x) + 1)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return x.op(ops.Gelu(choose("approximate", approximate, {"none": False, "tanh": True})))


def _along_rows(
    x: Tensor, axis: int, node: Context, rule: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Before opset 13, a row is all the axes from `axis` on."""
    axis = x.axis(axis)
    return rule(x if node.opset >= 13 else x.flatten(axis), axis).reshape(x.shape)


@operator("Softmax")
def softmax(x: Tensor, *, axis: int, node: Context) -> Tensor:
    def rule(rows: Tensor, axis: int) -> Tensor:
        if rows.element != F16 or rows.shape[axis] > _LARGEST_F16:
            return rows.op(ops.Softmax(axis))
        return rows.wrap(*composite(rows.build, "onnx.Softmax", _in_steps, rows.value, axis=axis))

    return _along_rows(x, axis, node, rule)


def _in_steps(rows: Tensor, *, axis: int) -> list[Tensor]:
    """Softmax as the standard defines it, rounding each step. In f16 that shows in the result."""
    weights = (rows - rows.max([axis])).exp()
    return [weights / weights.sum([axis])]


@operator("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int, node: Context) -> Tensor:
    def rule(rows: Tensor, axis: int) -> Tensor:
        shifted = rows - rows.max([axis])
        return shifted - log_sum_exp(shifted, [axis])

    return _along_rows(x.widened(), axis, node, rule).to(x.element)


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int, node: Context) -> Tensor:
    def rule(rows: Tensor, axis: int) -> Tensor:
        return rows.positions(axis).equals(position_of(rows.max([axis]), rows, axis))

    return _along_rows(x, axis, node, rule).to(x.element)
