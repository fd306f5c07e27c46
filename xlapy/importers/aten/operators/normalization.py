"""Normalisation layers and their gradients. Narrow floats are computed in f32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.tensor import Tensor
from xlapy.ir import ops

Maybe: TypeAlias = "Tensor | None"
Results: TypeAlias = "list[Tensor | None]"


def _affine(x: Tensor, weight: Maybe, bias: Maybe) -> Tensor:
    x = x if weight is None else x * weight.to(x.element)
    return x if bias is None else x + bias.to(x.element)


def _row_mean(x: Tensor) -> Tensor:
    return x.sum([-1], keep=False) / x.shape[-1]


def _along_rows(numbers: Tensor, rows: Tensor) -> Tensor:
    column = numbers.to(rows.element).reshape(rows.shape[:-1])
    return column.op(ops.BroadcastInDim(rows.shape, range(column.rank)))


def _standardized(rows: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and the inverse deviation, spelt as in the op so that they share its work."""
    mean = _row_mean(rows)
    centred = rows - _along_rows(mean, rows)
    scale = (_row_mean(centred * centred) + epsilon).apply(ops.Rsqrt())
    return rows.op(ops.LayerNorm(epsilon)), mean, scale


def _through_norm(gradient: Tensor, normal: Tensor, scale: Tensor, centres: bool = True) -> Tensor:
    """The gradient of some rows, from that of the `normal` rows that were made of them."""
    projected = gradient - normal * _along_rows(_row_mean(gradient * normal), normal)
    if centres:
        projected -= _along_rows(_row_mean(gradient), normal)
    return projected * _along_rows(scale, normal)


def _shaped(results: Sequence[Maybe], node: Call, wanted: Sequence[bool] = ()) -> Results:
    return [
        None if x is None or (wanted and not wanted[at]) else x.reshape(node.results[at].shape)
        for at, x in enumerate(results)
    ]


@aten("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Maybe, bias: Maybe, epsilon: float, *, node: Call
) -> Results:
    y, *statistics = _standardized(x.widened().flatten(x.rank - len(shape)), epsilon)
    if math.prod(shape) == 0:
        statistics[0] = y.like(0).broadcast_to(y.shape[:-1])
    return _shaped([_affine(y.reshape(x.shape), weight, bias), *statistics], node)


def normalize_rows(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return _affine(x.widened().op(ops.LayerNorm(epsilon)), weight, bias).to(x.element)


@aten("native_layer_norm_backward")
def layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Maybe,
    scale: Tensor,
    weight: Maybe,
    bias: Maybe,
    wanted: Sequence[bool],
    *,
    node: Call,
) -> Results:
    """With no `mean`, it is the gradient of an RMS norm."""
    leading = range(x.rank - len(shape))
    rows, of_rows = (each.widened().flatten(len(leading)) for each in (x, gradient))
    normal = (rows if mean is None else rows - _along_rows(mean, rows)) * _along_rows(scale, rows)
    of_normal = of_rows if weight is None else of_rows * weight.to(rows.element).flatten()
    results = [
        _through_norm(of_normal, normal, scale, centres=mean is not None),
        None if weight is None else (of_rows * normal).sum(leading, keep=False),
        None if bias is None else of_rows.sum(leading, keep=False),
    ]
    return _shaped(results[: len(wanted)], node, wanted)


@aten("_fused_rms_norm")
def rms_norm(
    x: Tensor, shape: Sequence[int], weight: Maybe, epsilon: float | None, *, node: Call
) -> Results:
    rows = x.widened().flatten(x.rank - len(shape))
    epsilon = float(np.finfo(rows.element.dtype).eps) if epsilon is None else epsilon
    scale = (_row_mean(rows * rows) + epsilon).apply(ops.Rsqrt())
    y = rows.op(ops.RmsNorm(epsilon))
    return _shaped([_affine(y.reshape(x.shape), weight, None), scale], node)


@aten("_fused_rms_norm_backward")
def rms_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    scale: Tensor,
    weight: Maybe,
    wanted: Sequence[bool],
    *,
    node: Call,
) -> Results:
    return layer_norm_backward(gradient, x, shape, None, scale, weight, None, wanted, node=node)


def _by_group(x: Tensor, groups: int) -> Tensor:
    return x.widened().reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])).flatten(2)


def _by_channel(vector: Maybe, x: Tensor) -> Maybe:
    return None if vector is None else vector.along(1, x.rank)


@aten("native_group_norm")
def group_norm(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    epsilon: float,
    *,
    node: Call,
) -> Results:
    y, *statistics = _standardized(_by_group(x, groups), epsilon)
    y = _affine(y.reshape(x.shape), _by_channel(weight, x), _by_channel(bias, x))
    return _shaped([y, *statistics], node)


@aten("native_group_norm_backward")
def group_norm_backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Maybe,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    wanted: Sequence[bool],
    *,
    node: Call,
) -> Results:
    rows, gradient, others = _by_group(x, groups), gradient.widened(), [0, *range(2, x.rank)]
    normal = (rows - _along_rows(mean, rows)) * _along_rows(scale, rows)
    of_normal = _by_group(_affine(gradient, _by_channel(weight, x), None), groups)
    results = [
        _through_norm(of_normal, normal, scale),
        (gradient * normal.reshape(x.shape)).sum(others, keep=False),
        gradient.sum(others, keep=False),
    ]
    return _shaped(results, node, wanted)


def _per_feature(vector: Maybe, x: Tensor, default: float = 0) -> Tensor:
    return x.like(default).broadcast_to(x.shape[1:2]) if vector is None else vector.to(x.element)


@aten(
    "native_batch_norm", "_native_batch_norm_legit.default", "_native_batch_norm_legit_functional"
)
def batch_norm(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    running_mean: Maybe,
    running_variance: Maybe,
    training: bool,
    momentum: float,
    epsilon: float,
    *,
    node: Call,
) -> Results:
    """The result, the batch's mean and inverse deviation, and the running statistics if asked."""
    x = x.widened()
    affine = _per_feature(weight, x, 1), _per_feature(bias, x)
    running = [_per_feature(running_mean, x), _per_feature(running_variance, x)]
    if training:
        operands = [each.value for each in (x, *affine)]
        op = ops.BatchNormTraining(epsilon, 1)
        y, mean, variance = map(x.wrap, x.build.apply_all(op, *operands))
        count = x.like(math.prod((x.shape[0], *x.shape[2:])))
        seen = mean, variance * (count / (count - 1))
        running = [old * (1 - momentum) + new * momentum for old, new in zip(running, seen)]
    else:
        y, (mean, variance) = x.op(ops.BatchNormInference(epsilon, 1), *affine, *running), running
    # Outside training, the CPU saves nothing.
    saved = mean, (variance + epsilon).apply(ops.Rsqrt())
    results: Results = [y, *[each.slice(0, 0, node.results[1].size) for each in saved]]
    if len(node.results) % 2 == 0:
        results.append(x.like(0).broadcast_to(node.results[3].shape))  # Room for cuDNN.
    return [*results, *running][: len(node.results)]


@aten("_native_batch_norm_legit.no_stats")
def batch_norm_alone(
    x: Tensor, weight: Maybe, bias: Maybe, training: bool, *settings: float, node: Call
) -> Results:
    return batch_norm(x, weight, bias, None, None, training, *settings, node=node)


@aten("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def batch_norm_inference(*given: Any, node: Call) -> Results:
    arguments: list[Any] = [*given[:5], False, *given[5:]]
    return batch_norm(*arguments, node=node)


@aten("_batch_norm_with_update_functional")
def batch_norm_training(*given: Any, node: Call) -> Results:
    arguments: list[Any] = [*given[:5], True, *given[5:]]
    return batch_norm(*arguments, node=node)


@aten("native_batch_norm_backward", "batch_norm_backward")
def batch_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Maybe,
    running_mean: Maybe,
    running_variance: Maybe,
    mean: Maybe,
    scale: Maybe,
    training: bool,
    epsilon: float,
    wanted: Sequence[bool],
    reserve: Maybe = None,
    *,
    node: Call,
) -> Results:
    x, gradient, others = x.widened(), gradient.widened(), [0, *range(2, x.rank)]
    weight = _per_feature(weight, x, 1)
    if training:
        scale = _per_feature(scale, x)
        # The saved inverse deviation holds epsilon already.
        operands = x, weight, _per_feature(mean, x), 1 / (scale * scale), gradient
        results = x.build.apply_all(ops.BatchNormGrad(0, 1), *[each.value for each in operands])
        return _shaped(list(map(x.wrap, results)), node, wanted)
    scale = (_per_feature(running_variance, x) + epsilon).apply(ops.Rsqrt())
    centred = x - _per_feature(running_mean, x).along(1, x.rank)
    gradients = [
        gradient * (weight * scale).along(1, x.rank),
        (gradient * centred).sum(others, keep=False) * scale,
        gradient.sum(others, keep=False),
    ]
    return _shaped(gradients, node, wanted)


@aten("_weight_norm_interface")
def weight_norm(direction: Tensor, length: Tensor, dim: int, *, node: Call) -> Results:
    v = direction.widened()
    norm = (v * v).sum(set(range(v.rank)) - {v.axis(dim)}).sqrt()
    return _shaped([v * (length.to(v.element).reshape(norm.shape) / norm), norm], node)


@aten("_weight_norm_interface_backward")
def weight_norm_backward(
    gradient: Tensor, direction: Tensor, length: Tensor, norm: Tensor, dim: int, *, node: Call
) -> Results:
    v, gradient = direction.widened(), gradient.widened()
    along = (gradient * v).sum(set(range(v.rank)) - {v.axis(dim)})
    length, norm = (each.to(v.element).reshape(along.shape) for each in (length, norm))
    return _shaped([(gradient - v * (along / (norm * norm))) * (length / norm), along / norm], node)
