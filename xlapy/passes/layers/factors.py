"""Follows the axes of a tensor through transposes, reshapes and broadcasts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from attrs import define, frozen

from xlapy.ir import Builder, Value, ops

#: A transpose keeps the axes that it was given, unless that takes more than many devices have.
_USUAL_RANK = 4


@define(eq=False)
class Factor:
    """An index that runs over more than one place. A reshape may show it to be two."""

    size: int
    parts: tuple[Factor, ...] = ()


#: The factors that an axis counts through, slowest first. An axis of size 1 has none.
Axis: TypeAlias = Sequence[Factor]


def new_axis(size: int) -> Axis:
    return [Factor(size)] if size != 1 else []


def finest(*axes: Axis) -> list[Factor]:
    return [leaf for axis in axes for each in axis for leaf in finest(each.parts) or [each]]


def extent(axis: Iterable[Factor]) -> int:
    return math.prod(each.size for each in axis)


def reshaped(axes: Sequence[Axis], shape: Sequence[int]) -> list[Axis] | None:
    """The axes of a reshape to `shape`, if each is made of whole factors."""
    pending, result = finest(*axes)[::-1], list[Axis]()
    for size in shape:
        axis = []
        while size != 1:
            factor = pending.pop()
            if factor.size > size and factor.size % size == 0:
                factor.parts = (Factor(size), Factor(factor.size // size))
                pending += factor.parts[::-1]
            elif size % factor.size == 0:
                axis.append(factor)
                size //= factor.size
            else:
                return None
        result.append(axis)
    return result


def moved_axes(axes: Sequence[Axis], source: Value, result: Value) -> Sequence[Axis] | None:
    """The axes of a transpose or a reshape of `source`, or of anything else of its shape."""
    if isinstance(op := result.op, ops.Transpose):
        return [axes[axis] for axis in op.permutation]
    return axes if source.shape == result.shape else reshaped(axes, result.shape)


@frozen(eq=False)
class Indexed:
    """A value, with the factors of each axis. It is the same along any other factor."""

    value: Value
    axes: Sequence[Axis]

    @property
    def factors(self) -> list[Factor]:
        return finest(*self.axes)

    def operand(self, number: int) -> Indexed:
        """Of an elementwise op."""
        operand = self.value.operands[number]
        return Indexed(operand, self.axes if operand.shape else [])

    def source(self) -> Indexed:
        """What it is a view of."""
        here = self
        while (axes := here._axes_before()) is not None:
            here = Indexed(here.value.operands[0], axes)
        return here

    def _axes_before(self) -> Sequence[Axis] | None:
        match self.value.op:
            case ops.Transpose(permutation):
                return [self.axes[permutation.index(axis)] for axis in range(len(permutation))]
            case ops.Live():
                return self.axes
            case ops.Reshape():
                return reshaped(self.axes, self.value.operands[0].shape)
            case ops.BroadcastInDim(axes=axes):
                sizes = self.value.operands[0].shape
                return [self.axes[axis] if size != 1 else [] for axis, size in zip(axes, sizes)]
        return None

    def arranged(self, build: Builder, value: Value, axes: Sequence[Axis]) -> Value:
        """`value`, which stands for this one, with the given axes. They hold all its factors."""
        own, wanted = self.factors, finest(*axes)
        kept = [each for each in wanted if each in own]
        starts = {axis[0] for axis in map(finest, (*self.axes, *axes)) if axis}
        runs = _runs(own, kept, starts)
        runs = runs if len(runs) <= _USUAL_RANK else _runs(own, kept, set())
        moved = sorted(runs, key=lambda run: kept.index(run[0]))
        if moved != runs:
            value = build.reshape(value, map(extent, runs))
            value = build.transpose(value, map(runs.index, moved))
        if kept != wanted:
            places = [wanted.index(each) for each in kept]
            value = build.reshape(value, [each.size for each in kept])
            value = build.broadcast_in_dim(value, [each.size for each in wanted], places)
        return build.reshape(value, map(extent, axes))


def _runs(
    order: Sequence[Factor], other: Sequence[Factor], starts: set[Factor]
) -> list[list[Factor]]:
    """`order`, cut before `starts`, and where two neighbours are not neighbours in `other`."""
    runs: list[list[Factor]] = []
    for factor in order:
        if runs and factor not in starts and other.index(factor) == other.index(runs[-1][-1]) + 1:
            runs[-1].append(factor)
        else:
            runs.append([factor])
    return runs
