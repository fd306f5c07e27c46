"""Convolution with every StableHLO attribute."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from attrs import field, frozen

from xlapy.ir.axes import AxisLoop
from xlapy.ir.numerics import convert
from xlapy.ir.op import Op
from xlapy.ir.ops.contraction import as_factor, pick
from xlapy.ir.ops.elementwise import Add
from xlapy.ir.ops.window import WindowAxis, check_window, window_counts, window_padding, window_taps
from xlapy.ir.types import Array, ElementType, TensorType, int_tuple


def inverse_permutation(permutation: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


@frozen
class Convolution(Op):
    """Operands are (input, kernel). Padding and the holes of `lhs_dilation` hold zeros.

    `input_axes` and `output_axes` say where (batch, feature, *spatial) lie, and `kernel_axes`
    where (output feature, input feature, *spatial) do. `element` is the result's element type.
    """

    arity = 2

    window_strides: tuple[int, ...] = field(converter=int_tuple)
    padding_low: tuple[int, ...] = field(converter=int_tuple)
    padding_high: tuple[int, ...] = field(converter=int_tuple)
    lhs_dilation: tuple[int, ...] = field(converter=int_tuple)
    rhs_dilation: tuple[int, ...] = field(converter=int_tuple)
    window_reversal: tuple[int, ...] = field(converter=int_tuple)
    input_axes: tuple[int, ...] = field(converter=int_tuple)
    kernel_axes: tuple[int, ...] = field(converter=int_tuple)
    output_axes: tuple[int, ...] = field(converter=int_tuple)
    feature_group_count: int
    batch_group_count: int
    element: ElementType

    def window(self, kernel_shape: tuple[int, ...]) -> tuple[WindowAxis, ...]:
        """The window along each spatial axis."""
        sizes = pick(kernel_shape, self.kernel_axes[2:])
        motion = self.window_strides, self.padding_low, self.padding_high
        return tuple(map(WindowAxis, sizes, *motion, self.lhs_dilation, self.rhs_dilation))

    @property
    def reversed_kernel_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, flip in zip(self.kernel_axes[2:], self.window_reversal) if flip)

    def result_type(self, lhs: TensorType, rhs: TensorType) -> TensorType:
        given = (lhs, rhs)
        self.require(lhs.rank == rhs.rank >= 2, given, "C1", "ranks must match and be at least 2")
        check_window(
            self,
            given,
            lhs.rank - 2,
            window_strides=("C2", "C3"),
            padding_low=("C4",),
            padding_high=("C4",),
            lhs_dilation=("C5", "C6"),
            rhs_dilation=("C7", "C8"),
            window_reversal=("C9",),
        )
        for name, rule in (("input_axes", "C13"), ("kernel_axes", "C18"), ("output_axes", "C20")):
            valid = sorted(getattr(self, name)) == list(range(lhs.rank))
            self.require(valid, given, rule, f"{name} must give each axis exactly once")
        batch, features, *lengths = pick(lhs.shape, self.input_axes)
        outputs, depth = pick(rhs.shape, self.kernel_axes[:2])
        by_feature, by_batch = self.feature_group_count, self.batch_group_count
        self.require(by_feature > 0, given, "C21", "feature_group_count must be positive")
        self.require(by_batch > 0, given, "C22", "batch_group_count must be positive")
        self.require(1 in (by_feature, by_batch), given, "C23", "one group count must be 1")
        for size, groups, rule, what in (
            (batch, by_batch, "C10", "batch entries"),
            (features, by_feature, "C11", "input features"),
            (outputs, by_batch, "C15", "output features"),
            (outputs, by_feature, "C16", "output features"),
        ):
            problem = f"{size} {what} do not split into {groups} groups"
            self.require(size % groups == 0, given, rule, problem)
        problem = f"the kernel must have {features // by_feature} input features, not {depth}"
        self.require(depth == features // by_feature, given, "C14", problem)
        shape = (batch // by_batch, outputs, *window_counts(self.window(rhs.shape), lengths))
        return TensorType(pick(shape, inverse_permutation(self.output_axes)), self.element)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        features = AxisLoop({0: self.input_axes[1], 1: self.kernel_axes[1]}, None, Add())
        if self.batch_group_count > 1:
            return [features]
        loops = [AxisLoop({0: self.input_axes[0]}, self.output_axes[0])]
        if self.feature_group_count == 1:
            loops.append(AxisLoop({1: self.kernel_axes[0]}, self.output_axes[1]))
            loops.append(features)
        spatial = zip(self.input_axes[2:], self.output_axes[2:], self.window(operands[1].shape))
        return loops + [
            AxisLoop({0: source}, x) for source, x, each in spatial if each.is_pointwise
        ]

    def evaluate(self, lhs: Array, rhs: Array) -> Array:
        result = self.result_type(TensorType.of(lhs), TensorType.of(rhs))
        if not result.size:
            return np.empty(result.shape, result.dtype)
        batch, outputs, *counts = pick(result.shape, self.output_axes)
        groups = self.feature_group_count * self.batch_group_count
        window, depth = self.window(rhs.shape), rhs.shape[self.kernel_axes[1]]

        # The image as [group, batch, *spatial, input feature].
        image = as_factor(lhs, self.element).transpose(self.input_axes)
        lengths = image.shape[2:]
        image = image.reshape(
            self.batch_group_count, batch, self.feature_group_count, depth, *lengths
        )
        image = np.moveaxis(image, (2, 3), (1, -1)).reshape(groups, batch, *lengths, depth)
        still = WindowAxis(1)
        pad = window_padding((still, still, *window, still))
        image = pad.evaluate(image, np.zeros((), image.dtype))

        # The kernel as [place in the window, group, input feature, output feature].
        taps = window_taps(window, counts)
        kernel = np.flip(as_factor(rhs, self.element), self.reversed_kernel_axes)
        kernel = kernel.transpose(self.kernel_axes)
        kernel = kernel.reshape(groups, outputs // groups, depth, len(taps)).transpose(3, 0, 2, 1)

        rows = batch * math.prod(counts)
        total = np.zeros((groups, rows, outputs // groups), image.dtype)
        for tap, weights in zip(taps, np.ascontiguousarray(kernel)):
            total += image[:, :, *tap].reshape(groups, rows, depth) @ weights
        total = np.moveaxis(total.transpose(1, 0, 2).reshape(batch, *counts, outputs), -1, 1)
        return convert(total, self.element).transpose(inverse_permutation(self.output_axes))
