"""Random operators."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from xlapy.importers import distributions
from xlapy.importers.onnx.operators.registry import Context, operator
from xlapy.importers.onnx.weights import element_of
from xlapy.importers.tracing.noise import draw_bits, draw_unit
from xlapy.importers.tracing.reductions import running
from xlapy.importers.tracing.tensor import Tensor, require, where
from xlapy.ir import BOOL, F32, I32, I64, ElementType, ops


def _seed(node: Context, seed: float | None) -> Tensor:
    fresh = ops.FreshSeed()
    if seed is not None:
        # Dropout's seed is an integer, and the others' is a float.
        word = seed % 2**32 if isinstance(seed, int) else int(np.float32(seed).view(np.uint32))
        fresh = ops.FreshSeed(seed=word, stream=node.label)
    return Tensor(node.build, node.build.apply(fresh))


def _result_type(
    like: Tensor | None, shape: Sequence[int], dtype: int
) -> tuple[Sequence[int], ElementType]:
    element = like.element if like is not None and not dtype else element_of(dtype)
    require(element.is_float, f"it draws floats, not {element}")
    require(min(shape, default=0) >= 0, f"the shape {list(shape)} has a negative size")
    return shape if like is None else like.shape, element


@operator("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Tensor | None = None,
    *,
    mean: float,
    scale: float,
    shape: Sequence[int] = (),
    dtype: int = 0,
    seed: float | None = None,
    node: Context,
) -> Tensor:
    shape, element = _result_type(like, shape, dtype)
    moments = [node.constant(each, element).broadcast_to(shape).value for each in (mean, scale)]
    bits = draw_bits(_seed(node, seed), shape, element)
    return Tensor(node.build, distributions.normal(node.build, *bits, *moments))


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Tensor | None = None,
    *,
    low: float,
    high: float,
    shape: Sequence[int] = (),
    dtype: int = 0,
    seed: float | None = None,
    node: Context,
) -> Tensor:
    shape, element = _result_type(like, shape, dtype)
    ends = [node.constant(each, element).broadcast_to(shape).value for each in sorted((low, high))]
    bits = draw_bits(_seed(node, seed), shape, element)[0]
    return Tensor(node.build, distributions.uniform(node.build, bits, *ends))


@operator("Bernoulli")
def bernoulli(
    chance: Tensor, *, dtype: int = 0, seed: float | None = None, node: Context
) -> Tensor:
    """As the standard's text says. Its function body gives 1 with the opposite chance."""
    is_one = draw_unit(_seed(node, seed), chance.shape, chance.element) < chance.widened()
    return is_one.to(element_of(dtype) if dtype else chance.element)


@operator("Multinomial")
def multinomial(
    logits: Tensor, *, sample_size: int, dtype: int, seed: float | None = None, node: Context
) -> Tensor:
    require(logits.rank == 2 and logits.shape[1] > 0, "the input must be [batch, classes]")
    require(sample_size > 0, f"sample_size must be at least 1, not {sample_size}")
    require(element_of(dtype) in (I32, I64), "dtype must be int32 or int64")
    # ONNX Runtime passes over a class whose logit is not finite.
    logits = where(abs(logits) < math.inf, logits, -math.inf).widened()
    weights = (logits - logits.max([1])).exp().unsqueeze(1)
    totals = running(weights, ops.Add(), 0, 2)
    unit = draw_unit(_seed(node, seed), (logits.shape[0], sample_size), logits.element)
    is_reached = totals > unit.unsqueeze(2) * totals.max([2])
    # Rounding in the totals must never pick a class that has no chance.
    classes, is_possible = weights.positions(2, I32), weights > 0
    last = where(is_possible, classes, 0).max([2])
    return where(is_reached & is_possible, classes, last).min([2], False).to(element_of(dtype))


@operator("Dropout")
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None = None,
    node: Context,
) -> tuple[Tensor, Tensor]:
    if isinstance(ratio, Tensor):
        ((ratio >= 0) & (ratio < 1)).check("the ratio must be at least 0 and below 1", ratio)
    ratio = x.like(0.5 if ratio is None else ratio, F32).widened()
    if training is None or training.is_constant(False) or ratio.is_constant(0):
        return x, node.constant(1, BOOL if node.opset >= 10 else x.element).broadcast_to(x.shape)
    ratio, wide = where(training.reshape(()), ratio.reshape(()), 0), x.widened()
    is_kept = draw_unit(_seed(node, seed), x.shape, ratio.element) >= ratio
    scale = 1 / (1 - ratio.to(wide.element))
    return (wide * is_kept.to(wide.element) * scale).to(x.element), is_kept
