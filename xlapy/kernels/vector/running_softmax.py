"""A softmax over keys that arrive in blocks, with a running maximum and a running total."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from xlapy.ir import F32, I32, ops
from xlapy.kernels.index import Index
from xlapy.kernels.routine import Memory, Register
from xlapy.kernels.scalar import FusibleProduct
from xlapy.kernels.writer import Lane, Writer

#: `2**x` from -1/2 to 1/2, highest power first: within 1.2e-7 of it, and exact at 0.
_POWER_OF_TWO = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0)
#: Adding this rounds to a whole number, and leaves a float's biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
#: A lower score has a weight that is no normal number, and counts for nothing beside a weight of 1.
_LEAST_SCORE = -87.0

#: From a step, the number of a vector and its products, to its scores.
Scoring = Callable[[Index, int, Register], Register]


def multiply_add(writer: Writer, lhs: Register, rhs: Register, addend: Register) -> Register:
    return writer.apply(ops.Add(), writer.apply(FusibleProduct(), lhs, rhs), addend)


def across_lanes(writer: Writer, combine: Callable[..., Register], value: Register) -> Register:
    """The lanes combined, in every lane."""
    for bit in range(value.lanes.bit_length() - 1):
        swapped = writer.shuffle([value], [lane ^ 1 << bit for lane in range(value.lanes)])
        value = combine(value, swapped)
    return value


class RunningSoftmax:
    """Has a peak and a total for each lane of `slots` vectors, and the weights of one block."""

    def __init__(self, writer: Writer, lanes: int, slots: int, block_size: int) -> None:
        self.writer, self.lanes = writer, lanes
        self._peaks, self._totals = (writer.local(F32, slots * lanes) for _ in range(2))
        self.weights: Memory = writer.local(F32, block_size)

    def _number(self, value: float) -> Register:
        return self.writer.constant(value, F32, self.lanes)

    def _place(self, slot: Index) -> Index:
        return slot * self.lanes + Lane(self.lanes).index

    def start(self, slot: Index) -> None:
        self.writer.store(self._peaks, self._place(slot), self._number(-math.inf))
        self.writer.store(self._totals, self._place(slot), self._number(0))

    def weigh(
        self, slots: Sequence[Index], steps: Index, score: Scoring, *, lanes_are_keys: bool
    ) -> list[Register]:
        """Turn the products in `weights`, a vector for each step and slot, into weights.

        Gives, for each slot, the factor that puts earlier blocks' sums on the same scale.
        """
        writer = self.writer
        earlier = [writer.load(self._peaks, self._place(slot)) for slot in slots]
        running = [writer.variable(peak) for peak in earlier]
        with writer.loop(steps) as step:
            for vector, peak in enumerate(running):
                place = self._place(step * len(slots) + vector)
                scores = score(step, vector, writer.load(self.weights, place))
                writer.store(self.weights, place, scores)
                writer.set(peak, self._greater(scores, writer.get(peak)))
        peaks = [writer.get(peak) for peak in running]
        if lanes_are_keys:
            peaks = [across_lanes(writer, self._greater, peak) for peak in peaks]
        # Until a row has seen a key, its weights are 0 and not NaN.
        shifts = [self._replace(peak, -math.inf, 0) for peak in peaks]
        sums = [writer.variable(self._number(0)) for _ in slots]
        with writer.loop(steps) as step:
            for vector, (shift, total) in enumerate(zip(shifts, sums)):
                place = self._place(step * len(slots) + vector)
                weights = self._weight(writer.load(self.weights, place), shift)
                writer.store(self.weights, place, weights)
                writer.set(total, writer.apply(ops.Add(), writer.get(total), weights))
        factors = [self._weight(old, shift) for old, shift in zip(earlier, shifts)]
        for place, highest, factor, total in zip(map(self._place, slots), peaks, factors, sums):
            writer.store(self._peaks, place, highest)
            old = writer.load(self._totals, place)
            writer.store(self._totals, place, multiply_add(writer, old, factor, writer.get(total)))
        return factors

    def normaliser(
        self, slot: Index, op: ops.Attention, *, lanes_are_keys: bool
    ) -> Callable[[Register], Register]:
        """From a row's weighted sums to its results. Its total is 0 if it saw no key."""
        apply, zero = self.writer.apply, self._number(0)
        total = self.writer.load(self._totals, self._place(slot))
        if lanes_are_keys:
            total = across_lanes(self.writer, partial(apply, ops.Add()), total)
        inverse = apply(ops.Divide(), self._number(1), total)
        if not (op.zero_masked_rows or op.zero_nan_rows):
            return partial(apply, ops.Multiply(), inverse)
        is_kept = apply(ops.Compare("GT" if op.zero_nan_rows else "NE"), total, zero)
        return lambda sums: apply(ops.Select(), is_kept, apply(ops.Multiply(), sums, inverse), zero)

    def _replace(self, value: Register, old: float, new: float) -> Register:
        matches = self.writer.apply(ops.Compare("EQ"), value, self._number(old))
        return self.writer.apply(ops.Select(), matches, self._number(new), value)

    def _greater(self, new: Register, old: Register) -> Register:
        """One instruction, as it passes over a NaN. That reaches the total through its weight."""
        is_greater = self.writer.apply(ops.Compare("GT"), new, old)
        return self.writer.apply(ops.Select(), is_greater, new, old)

    def _weight(self, score: Register, peak: Register) -> Register:
        """`exp(score - peak)`. It is never above 1, which saves half of the general formula."""
        writer, apply, number = self.writer, self.writer.apply, self._number
        below = apply(ops.Subtract(), score, peak)
        power = apply(ops.Multiply(), below, number(math.log2(math.e)))
        rounded = apply(ops.Add(), power, number(_ROUNDER))
        fraction = apply(ops.Subtract(), power, apply(ops.Subtract(), rounded, number(_ROUNDER)))
        mantissa = number(_POWER_OF_TWO[0])
        for coefficient in _POWER_OF_TWO[1:]:
            mantissa = multiply_add(writer, mantissa, fraction, number(coefficient))
        bits = apply(ops.ShiftLeft(), apply(ops.Bitcast(I32), rounded), writer.constant(23, I32))
        weight = apply(ops.Multiply(), mantissa, apply(ops.Bitcast(F32), bits))
        vanishes = apply(ops.Compare("LT"), below, number(_LEAST_SCORE))
        return apply(ops.Select(), vanishes, number(0), weight)
