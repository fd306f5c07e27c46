"""Sorting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from attrs import frozen

from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.graph import Function
from xlapy.ir.interpreter import evaluate_at_each
from xlapy.ir.op import MultiResultOp
from xlapy.ir.ops.elementwise import Compare
from xlapy.ir.ops.reduction import check_body, scalars_of
from xlapy.ir.types import BOOL, I32, Array, TensorType, element_type


def _stable_order(shape: tuple[int, ...], less: Callable[[Array, Array], Array]) -> Array:
    """The flat indices that sort the last axis of `shape`. `less` compares two flat indices.

    A quicksort of all rows at once. It ends with a permutation even if `less` is no order.
    """
    order = np.arange(math.prod(shape))
    # The places that are not settled yet, and a label that those of one partition share.
    places, labels = order.copy(), order // max(shape[-1], 1)
    random = np.random.default_rng(0)
    while places.size:
        starts = np.flatnonzero(np.diff(labels, prepend=-1))
        sizes = np.diff(starts, append=places.size)
        items = order[places]
        pivots = np.repeat(items[starts + random.integers(sizes)], sizes)
        # The later of two elements goes first only if it is less, which keeps ties in order.
        overtakes = less(np.maximum(items, pivots), np.minimum(items, pivots))
        side = np.where(items == pivots, 1, np.where(overtakes == (items > pivots), 0, 2))
        labels = 3 * np.repeat(starts, sizes) + side
        moves = np.argsort(labels, kind="stable")
        order[places], labels = items[moves], labels[moves]
        unsettled = np.bincount(labels)[labels] > 1
        places, labels = places[unsettled], labels[unsettled]
    return order.reshape(shape)


@frozen
class Sort(MultiResultOp):
    """Sorts all operands together along `axis`, and keeps ties in their order.

    `comparator(a0, b0, a1, b1, ...)` says whether position `a` belongs before position `b`.
    """

    region_fields = ("comparator",)

    axis: int
    comparator: Function

    def result_type(self, *operands: TensorType) -> tuple[TensorType, ...]:
        self.require(bool(operands), operands, "C1", "it needs at least one operand")
        same = all(operand.shape == operands[0].shape for operand in operands)
        self.require(same, operands, "C3", "the operands must have one shape")
        self.require(0 <= self.axis < operands[0].rank, operands, "C4", "the axis is out of range")
        pairs = tuple(scalar for scalar in scalars_of(operands) for _ in range(2))
        check_body(self, operands, "C5", self.comparator, pairs, (TensorType((), BOOL),))
        return operands

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops((x for x in range(operands[0].rank) if x != self.axis), len(operands))

    def evaluate(self, *operands: Array) -> tuple[Array, ...]:
        rows = [np.moveaxis(operand, self.axis, -1) for operand in operands]
        flat = [each.reshape(-1) for each in rows]

        def less(a: Array, b: Array) -> Array:
            return evaluate_at_each(self.comparator, [x[at] for x in flat for at in (a, b)])[0]

        order = _stable_order(rows[0].shape, less)
        return tuple(np.moveaxis(x[order], -1, self.axis) for x in flat)


@frozen
class TopK(MultiResultOp):
    """The `k` greatest elements along the last axis, greatest first, and their i32 indices.

    Floats rank in total order. Of equal elements, the one with the lower index comes first.
    """

    dialect = "chlo"
    name = "top_k"
    arity = 1

    k: int

    def result_type(self, operand: TensorType) -> tuple[TensorType, TensorType]:
        given = (operand,)
        self.require(operand.rank > 0, given, "operand", "it needs at least one axis")
        self.require(not operand.element.is_complex, given, "operand", "elements must be real")
        fits = 0 <= self.k <= operand.shape[-1]
        self.require(fits, given, "k", "k must be from 0 to the size of the last axis")
        values = operand.with_shape((*operand.shape[:-1], self.k))
        return values, values.with_element(I32)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(operands[0].rank - 1))

    def evaluate(self, operand: Array) -> tuple[Array, Array]:
        greater = Compare("GT", total_order=element_type(operand.dtype).is_float)
        flat = operand.reshape(-1)
        order = _stable_order(operand.shape, lambda a, b: greater.evaluate(flat[a], flat[b]))
        best = order[..., : self.k]
        return flat[best], (best % max(operand.shape[-1], 1)).astype(np.int32)
