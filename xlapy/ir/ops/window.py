"""Ops that slide a window over a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from attrs import field, frozen

from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.graph import Function
from xlapy.ir.interpreter import evaluate_at_each
from xlapy.ir.op import MultiResultOp, Op
from xlapy.ir.ops.indexing import scatter_in_order
from xlapy.ir.ops.reduction import Accumulator, check_body, check_fold, combiner_of
from xlapy.ir.ops.shape import Pad
from xlapy.ir.sizes import maximum
from xlapy.ir.types import BOOL, Array, TensorType, int_tuple

T = TypeVar("T")


@frozen
class WindowAxis:
    """How a window moves along one axis, after the operand is dilated and then padded."""

    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        """The distance that one window covers."""
        return maximum((self.size - 1) * self.dilation + 1, 0)

    @property
    def is_pointwise(self) -> bool:
        """Whether window `i` is just element `i`."""
        return self.size == self.stride == self.base_dilation == 1 and self.low == self.high == 0

    def padded(self, length: int) -> int:
        holes = max(length - 1, 0) * (self.base_dilation - 1) if self.base_dilation > 1 else 0
        return self.low + length + holes + self.high

    def count(self, length: int) -> int:
        """How many windows fit."""
        padded = self.padded(length)
        count = maximum((padded - self.span) // self.stride + 1, 0)
        return count if self.span > 0 or padded > 0 else 0

    def tap(self, offset: int, count: int) -> slice:
        """Element `offset` of each of `count` windows, as a slice of the padded axis."""
        start = offset * self.dilation
        return slice(start, start + (count - 1) * self.stride + 1, self.stride)


def window_counts(window: Sequence[WindowAxis], shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis.count(length) for axis, length in zip(window, shape, strict=True))


def window_padding(window: Sequence[WindowAxis]) -> Pad:
    gaps = [axis.base_dilation - 1 for axis in window]
    return Pad([axis.low for axis in window], [axis.high for axis in window], gaps)


def window_taps(window: Sequence[WindowAxis], counts: Sequence[int]) -> list[tuple[slice, ...]]:
    """For each place in the window, in row-major order: that element of every window."""
    places = np.ndindex(*[axis.size for axis in window])
    return [tuple(map(WindowAxis.tap, window, place, counts)) for place in places]


def check_window(
    op: Op, operands: Sequence[TensorType], rank: int, **constraints: tuple[str, ...]
) -> None:
    """Each attribute has one entry per axis. If it has a second constraint, they are positive."""
    for name, (count_rule, *sign_rules) in constraints.items():
        values = getattr(op, name)
        op.require(len(values) == rank, operands, count_rule, f"{name} needs {rank} entries")
        for rule in sign_rules:
            op.require(all(each > 0 for each in values), operands, rule, f"{name} must be positive")


def fold_runs(
    values: T,
    length: int,
    window: WindowAxis,
    part: Callable[[T, slice], T],
    combine: Callable[[T, T], T],
) -> T:
    """Fold every window along one padded axis, in steps logarithmic in the window's size.

    Each step doubles the length of the run that an element stands for, and a window is the runs
    that the binary digits of its size call for. `part` slices along the axis.
    """
    count = (length - window.span) // window.stride + 1
    total, covered, run = None, 0, 1
    while True:
        if window.size & run:
            piece = part(values, window.tap(covered, count))
            total = piece if total is None else combine(total, piece)
            covered += run
        if total is not None and covered == window.size:
            return total
        shift = run * window.dilation
        early, late = slice(0, length - shift, 1), slice(shift, length, 1)
        values = combine(part(values, early), part(values, late))
        length, run = length - shift, 2 * run


@frozen
class ReduceWindow(MultiResultOp):
    """Operands are (*inputs, *inits). A `Reduce` of each window; padding holds the init."""

    region_fields = ("body",)

    window_dimensions: tuple[int, ...] = field(converter=int_tuple)
    window_strides: tuple[int, ...] = field(converter=int_tuple)
    base_dilations: tuple[int, ...] = field(converter=int_tuple)
    window_dilations: tuple[int, ...] = field(converter=int_tuple)
    padding_low: tuple[int, ...] = field(converter=int_tuple)
    padding_high: tuple[int, ...] = field(converter=int_tuple)
    body: Function

    @property
    def combiner(self) -> Op | None:
        """The op, if the body is one binary op of its two parameters."""
        return combiner_of(self.body)

    @property
    def window(self) -> tuple[WindowAxis, ...]:
        motion = self.window_dimensions, self.window_strides, self.padding_low, self.padding_high
        return tuple(map(WindowAxis, *motion, self.base_dilations, self.window_dilations))

    def result_type(self, *operands: TensorType) -> tuple[TensorType, ...]:
        inputs = check_fold(self, operands, self.body, ("C1", "C2", "C3", "C13"))
        check_window(
            self,
            operands,
            inputs[0].rank,
            window_dimensions=("C4", "C5"),
            window_strides=("C6", "C7"),
            base_dilations=("C8", "C9"),
            window_dilations=("C10", "C11"),
            padding_low=("C12",),
            padding_high=("C12",),
        )
        return tuple(each.with_shape(window_counts(self.window, each.shape)) for each in inputs)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        axes = (axis for axis, each in enumerate(self.window) if each.is_pointwise)
        return shared_loops(axes, len(operands) // 2)

    def evaluate(self, *operands: Array) -> tuple[Array, ...]:
        fold, count = Accumulator(self.body), len(operands) // 2
        shape = window_counts(self.window, operands[0].shape)
        if 0 in shape:
            return tuple(np.empty(shape, x.dtype) for x in operands[:count])
        wide = fold.enter(operands)
        inits = wide[count:]
        values: Sequence[Array] = list(map(window_padding(self.window).evaluate, wide, inits))
        # The last axis first, which keeps the elements in row-major order.
        for axis, window in reversed(list(enumerate(self.window))):

            def part(arrays: Sequence[Array], where: slice, axis: int = axis) -> Sequence[Array]:
                return [x[(slice(None),) * axis + (where,)] for x in arrays]

            values = fold_runs(values, values[0].shape[axis], window, part, fold.combine)
        return fold.leave(fold.combine(inits, values))


@frozen
class SelectAndScatter(Op):
    """Operands are (operand, source, init). It is the gradient of pooling.

    Each window picks one element, never padding: the one held is kept while `select(held, next)`.
    The result starts as the init, and `scatter` joins each source element in at its window's pick.
    """

    arity = 3
    region_fields = ("select", "scatter")

    window_dimensions: tuple[int, ...] = field(converter=int_tuple)
    window_strides: tuple[int, ...] = field(converter=int_tuple)
    padding_low: tuple[int, ...] = field(converter=int_tuple)
    padding_high: tuple[int, ...] = field(converter=int_tuple)
    select: Function
    scatter: Function

    @property
    def window(self) -> tuple[WindowAxis, ...]:
        motion = self.window_dimensions, self.window_strides, self.padding_low, self.padding_high
        return tuple(map(WindowAxis, *motion))

    def result_type(self, operand: TensorType, source: TensorType, init: TensorType) -> TensorType:
        given, scalar = (operand, source, init), operand.with_shape(())
        self.require(source.element == operand.element, given, "C1", "element types must match")
        self.require(init == scalar, given, "C3", "the init must be a scalar of the operand's type")
        check_window(
            self,
            given,
            operand.rank,
            window_dimensions=("C4", "C5"),
            window_strides=("C6", "C7"),
            padding_low=("C8",),
            padding_high=("C8",),
        )
        counts = window_counts(self.window, operand.shape)
        self.require(source.shape == counts, given, "C2", f"the source must have shape {counts}")
        check_body(self, given, "C9", self.select, (scalar, scalar), (TensorType((), BOOL),))
        check_body(self, given, "C10", self.scatter, (scalar, scalar), (scalar,))
        return operand

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops((x for x, each in enumerate(self.window) if each.is_pointwise), 2)

    def evaluate(self, operand: Array, source: Array, init: Array) -> Array:
        start = np.full(operand.shape, init, operand.dtype)
        if not source.size:
            return start
        pad, nowhere = window_padding(self.window), np.asarray(-1)
        values = pad.evaluate(operand, init)
        places = pad.evaluate(np.arange(math.prod(operand.shape)).reshape(operand.shape), nowhere)
        held, held_at = source, np.full(source.shape, nowhere)
        for tap in window_taps(self.window, source.shape):
            (keep,) = evaluate_at_each(self.select, (held, values[tap]))
            keep = (keep & (held_at >= 0)) | (places[tap] < 0)
            held, held_at = np.where(keep, held, values[tap]), np.where(keep, held_at, places[tap])
        picked = held_at >= 0
        return scatter_in_order(self.scatter, [start], held_at[picked], [source[picked]])[0]
