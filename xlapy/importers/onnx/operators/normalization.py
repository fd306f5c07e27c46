"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.errors import UnsupportedError
from xlapy.importers.onnx.operators.registry import Context, operator
from xlapy.importers.onnx.weights import element_of
from xlapy.importers.tracing.tensor import Tensor, require, where
from xlapy.importers.tracing.windows import fold_windows
from xlapy.ir import ops


def _standardised(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """Zero mean and unit variance over all the axes from `axis` on."""
    return x.flatten(axis).op(ops.LayerNorm(epsilon)).reshape(x.shape)


def _scaled_and_shifted(
    x: Tensor, axis: int, epsilon: float, scale: Tensor, bias: Tensor
) -> Tensor:
    """In f32 at least, since the product may overflow a narrow float that the sum fits."""
    y = _standardised(x.widened(), axis, epsilon) * scale.widened() + bias.widened()
    return y.to(x.element)


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance."""
    centred = x - (mean := x.mean(axes))
    return mean, (centred * centred).mean(axes)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    node: Context,
) -> tuple[Tensor, ...]:
    if bias is None:
        y = _standardised(x, x.axis(axis), epsilon) * scale
    else:
        y = _scaled_and_shifted(x, x.axis(axis), epsilon, scale, bias)
    if not any(node.outputs[1:]):
        return (y,)
    mean, variance = _moments(x.widened(), range(x.axis(axis), x.rank))
    stash = element_of(stash_type)
    return y, mean.to(stash), (1 / (variance + epsilon).sqrt()).to(stash)


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: Sequence[int], epsilon: float = 1e-9) -> Tensor:
    """Before opset 29 the standard's body works in f32 only, and cancels if the mean is large."""
    mean, variance = _moments(x.widened(), axes or range(x.rank))
    return ((x.widened() - mean) / (variance.sqrt() + epsilon)).to(x.element)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return _scaled_and_shifted(x, 2, epsilon, scale.along(1, x.rank), bias.along(1, x.rank))


@operator("GroupNormalization", ignored=("stash_type",))
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int
) -> Tensor:
    grouped = x.reshape((x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    # The scale and bias are per group in opset 18, and per channel from opset 21 on.
    shape = (num_groups, scale.size // num_groups, *[1] * (x.rank - 2))
    y = _scaled_and_shifted(grouped, 2, epsilon, scale.reshape(shape), bias.reshape(shape))
    return y.reshape(x.shape)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    *vectors: Tensor,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    node: Context,
) -> tuple[Tensor, ...]:
    # A batch's variance may overflow a narrow float that the running variance fits.
    alike = all(vector.element == x.element for vector in vectors)
    wide = x if alike and not training_mode else x.widened()
    wide = wide.unsqueeze(1) if x.rank == 1 else wide
    scale, bias, *held = (vector.to(wide.element) for vector in vectors)
    if not training_mode:
        if any(node.outputs[1:]):
            raise UnsupportedError("training statistics need opset 14 or later")
        y = wide.op(ops.BatchNormInference(epsilon, 1), scale, bias, *held)
        return (y.to(x.element).reshape(x.shape),)
    op = ops.BatchNormTraining(epsilon, 1)
    y, *seen = map(x.wrap, x.build.apply_all(op, wide.value, scale.value, bias.value))
    running = [old * momentum + new * (1 - momentum) for old, new in zip(held, seen)]
    return y.to(x.element).reshape(x.shape), *(each.to(vectors[2].element) for each in running)


@operator("LRN")
def local_response_norm(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    wide, ones, rest = x.widened(), [1] * x.rank, x.rank - 2
    low, high = ([0, reach, *[0] * rest] for reach in ((size - 1) // 2, size // 2))
    energy = fold_windows(wide * wide, ops.Add(), 0, [1, size, *[1] * rest], ones, ones, low, high)
    return (wide / (energy * (alpha / size) + bias).apply(ops.Power(), beta)).to(x.element)


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    require(p in (1, 2), "p must be 1 or 2")
    wide = x.widened()
    norm = abs(wide).sum([axis]) if p == 1 else (wide * wide).sum([axis]).sqrt()
    return where(norm.equals(0), 0, wide / norm).to(x.element)
