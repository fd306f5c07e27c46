"""Batch normalisation: statistics are taken over every axis but `feature_index`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from attrs import field, frozen

from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.numerics import convert, widest
from xlapy.ir.op import MultiResultOp, Op
from xlapy.ir.types import Array, TensorType, element_type


def _single_precision(value: float) -> float:
    """StableHLO holds epsilon as an f32."""
    with np.errstate(over="ignore"):
        return float(np.float32(value))


@frozen
class _BatchNorm(Op):
    epsilon: float = field(converter=_single_precision)
    feature_index: int = field(converter=int)

    def other_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(rank) if axis != self.feature_index)

    def _feature_type(self, given: Sequence[TensorType], count: int) -> TensorType:
        """Check the operand and the `count` per-feature vectors after it, and give their type."""
        operand = given[0]
        self.require(operand.element.is_float, given, "I1", "elements must be float")
        inside = 0 <= self.feature_index < operand.rank
        self.require(inside, given, "C1", "the feature index is out of range")
        same = all(each.element == operand.element for each in given)
        self.require(same, given, "C2", "element types must match")
        vector = operand.with_shape((operand.shape[self.feature_index],))
        fits = all(each == vector for each in given[1 : 1 + count])
        self.require(fits, given, "C3-C6", f"each per-feature operand must be {vector}")
        return vector

    def _spread(self, operand: Array, *vectors: Array) -> list[Array]:
        return [np.expand_dims(widest(each), self.other_axes(operand.ndim)) for each in vectors]

    def _mean(self, array: Array) -> Array:
        axes = self.other_axes(array.ndim)
        count = np.prod([array.shape[axis] for axis in axes])
        return np.asarray(array.sum(axes, keepdims=True) / count)


@frozen
class BatchNormInference(_BatchNorm):
    """Operands are (operand, scale, offset, mean, variance)."""

    arity = 5

    def result_type(self, *operands: TensorType) -> TensorType:
        self._feature_type(operands, 4)
        return operands[0]

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        features = AxisLoop({0: self.feature_index, 1: 0, 2: 0, 3: 0, 4: 0}, self.feature_index)
        return [*shared_loops(self.other_axes(operands[0].rank)), features]

    def evaluate(self, operand: Array, *vectors: Array) -> Array:
        scale, offset, mean, variance = self._spread(operand, *vectors)
        normalised = (widest(operand) - mean) / np.sqrt(variance + self.epsilon)
        return convert(normalised * scale + offset, element_type(operand.dtype))


@frozen
class BatchNormTraining(_BatchNorm, MultiResultOp):
    """Operands are (operand, scale, offset). Results are (output, mean, variance)."""

    arity = 3

    def result_type(self, *operands: TensorType) -> tuple[TensorType, ...]:
        vector = self._feature_type(operands, 2)
        return operands[0], vector, vector

    def evaluate(self, operand: Array, scale: Array, offset: Array) -> tuple[Array, ...]:
        mean = self._mean(widest(operand))
        variance = self._mean((widest(operand) - mean) ** 2)
        statistics = mean.ravel(), variance.ravel()
        normalise = BatchNormInference(self.epsilon, self.feature_index)
        output = normalise.evaluate(operand, scale, offset, *statistics)
        return output, *(convert(each, element_type(operand.dtype)) for each in statistics)


@frozen
class BatchNormGrad(_BatchNorm, MultiResultOp):
    """Operands are (operand, scale, mean, variance, gradient of the output).

    Results are the gradients of the operand, the scale and the offset.
    """

    arity = 5

    def result_type(self, *operands: TensorType) -> tuple[TensorType, ...]:
        vector = self._feature_type(operands, 3)
        fits = operands[4] == operands[0]
        self.require(fits, operands, "C3", "the gradient must have the operand's shape")
        return operands[0], vector, vector

    def evaluate(self, operand: Array, *others: Array) -> tuple[Array, ...]:
        scale, mean, variance = self._spread(operand, *others[:3])
        gradient, axes = widest(others[3]), self.other_axes(operand.ndim)
        deviation = np.sqrt(variance + self.epsilon)
        normalised = (widest(operand) - mean) / deviation
        projected = gradient - self._mean(gradient) - normalised * self._mean(gradient * normalised)
        results = (
            projected * scale / deviation,
            (gradient * normalised).sum(axes),
            gradient.sum(axes),
        )
        return tuple(convert(each, element_type(operand.dtype)) for each in results)
