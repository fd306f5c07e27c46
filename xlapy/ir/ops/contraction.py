"""Sums of products."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from attrs import field, frozen

from xlapy.ir.axes import AxisLoop
from xlapy.ir.numerics import convert
from xlapy.ir.op import Op
from xlapy.ir.ops.elementwise import Add
from xlapy.ir.types import C128, F64, I64, Array, ElementType, TensorType, int_tuple


def as_factor(operand: Array, result: ElementType) -> Array:
    """An operand in the type that the reference multiplies and sums in, given the result's type.

    Integer sums wrap the same way in 64 bits as in fewer, so they too are narrowed only once.
    """
    if result.is_bool:
        return convert(operand, result)
    if result.is_integer:
        return convert(convert(operand, result), I64)
    return convert(operand, C128 if result.is_complex else F64)


@frozen
class DotGeneral(Op):
    """The result's axes are the batch axes, then the free axes of `lhs`, then those of `rhs`.

    The operands' element types may differ from each other and from `element`, the result's.
    """

    arity = 2

    lhs_batch: tuple[int, ...] = field(converter=int_tuple)
    rhs_batch: tuple[int, ...] = field(converter=int_tuple)
    lhs_contracting: tuple[int, ...] = field(converter=int_tuple)
    rhs_contracting: tuple[int, ...] = field(converter=int_tuple)
    element: ElementType

    def lhs_free(self, rank: int) -> tuple[int, ...]:
        """The axes of `lhs` that are neither batch nor contracting axes."""
        return other_axes(rank, self.lhs_batch + self.lhs_contracting)

    def rhs_free(self, rank: int) -> tuple[int, ...]:
        return other_axes(rank, self.rhs_batch + self.rhs_contracting)

    def result_type(self, lhs: TensorType, rhs: TensorType) -> TensorType:
        given = (lhs, rhs)
        for side, rank, batch, contracting, (unique, batch_rule, contracting_rule) in (
            ("lhs", lhs.rank, self.lhs_batch, self.lhs_contracting, ("C3", "C5", "C6")),
            ("rhs", rhs.rank, self.rhs_batch, self.rhs_contracting, ("C4", "C7", "C8")),
        ):
            axes = batch + contracting
            self.require(len(set(axes)) == len(axes), given, unique, f"an axis of {side} repeats")
            for group, rule in ((batch, batch_rule), (contracting, contracting_rule)):
                inside = all(0 <= axis < rank for axis in group)
                self.require(inside, given, rule, f"an axis of {side} is out of range")
        for kind, left, right, (count_rule, size_rule) in (
            ("batch", self.lhs_batch, self.rhs_batch, ("C1", "C9")),
            ("contracting", self.lhs_contracting, self.rhs_contracting, ("C2", "C10")),
        ):
            self.require(len(left) == len(right), given, count_rule, f"{kind} axes must pair up")
            sizes = pick(lhs.shape, left), pick(rhs.shape, right)
            problem = f"{kind} sizes {sizes[0]} and {sizes[1]} must match"
            self.require(sizes[0] == sizes[1], given, size_rule, problem)
        shape = pick(lhs.shape, self.lhs_batch + self.lhs_free(lhs.rank))
        return TensorType(shape + pick(rhs.shape, self.rhs_free(rhs.rank)), self.element)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        places = [{0: left, 1: right} for left, right in zip(self.lhs_batch, self.rhs_batch)]
        places += ({0: axis} for axis in self.lhs_free(operands[0].rank))
        places += ({1: axis} for axis in self.rhs_free(operands[1].rank))
        sums = zip(self.lhs_contracting, self.rhs_contracting)
        return [
            *(AxisLoop(each, axis) for axis, each in enumerate(places)),
            *(AxisLoop({0: left, 1: right}, None, Add()) for left, right in sums),
        ]

    def evaluate(self, lhs: Array, rhs: Array) -> Array:
        shape = self.result_type(TensorType.of(lhs), TensorType.of(rhs)).shape
        lhs, rhs = as_factor(lhs, self.element), as_factor(rhs, self.element)
        left = _merge_axes(lhs, self.lhs_batch, self.lhs_free(lhs.ndim), self.lhs_contracting)
        right = _merge_axes(rhs, self.rhs_batch, self.rhs_contracting, self.rhs_free(rhs.ndim))
        return convert(np.matmul(left, right), self.element).reshape(shape)


def other_axes(rank: int, axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis not in axes)


def pick(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in axes)


def _merge_axes(array: Array, *groups: tuple[int, ...]) -> Array:
    """One axis for each group of axes."""
    ordered = array.transpose([axis for group in groups for axis in group])
    return ordered.reshape([math.prod(pick(array.shape, group)) for group in groups])
