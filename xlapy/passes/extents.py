"""Upper bounds on how much of an axis matters, as functions of run-time lengths."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import reduce
from typing import NamedTuple, TypeAlias

from attrs import frozen

from xlapy.ir import I32, I64, Builder, Value

#: A bound of more formulas than this is given up.
_MAX_FORMULAS = 6


class Scalar(NamedTuple):
    """An integer in the graph. The start of a window is clamped into `0..most`."""

    value: Value
    most: int | None = None


_Terms: TypeAlias = tuple[tuple[Scalar, Fraction], ...]


@frozen
class Extent:
    """The greatest of some formulas, rounded down. Each is a weighted sum plus a constant."""

    formulas: Mapping[_Terms, Fraction]

    @staticmethod
    def of(length: Scalar | int) -> Extent:
        if isinstance(length, int):
            return Extent({(): Fraction(length)})
        return Extent({((length, Fraction(1)),): Fraction(0)})

    @property
    def values(self) -> list[Value]:
        return [scalar.value for terms in self.formulas for scalar, _ in terms]

    def renamed(self, new: Callable[[Value], Value]) -> Extent:
        return Extent(
            {
                tuple((Scalar(new(x.value), x.most), weight) for x, weight in terms): rest
                for terms, rest in self.formulas.items()
            }
        )

    def scaled(self, factor: Fraction | int, shift: Fraction | int = 0) -> Extent:
        """`self * factor + shift`. Only a lone scalar may be given a negative factor."""
        return Extent(
            {
                tuple((scalar, weight * factor) for scalar, weight in terms): rest * factor + shift
                for terms, rest in self.formulas.items()
            }
        )

    def steps(self, size: int) -> Extent:
        """How many steps of `size` it takes to cover it."""
        covered = self.scaled(Fraction(1, size))
        # Whole numbers need no rounding, so a length that is merged and split again stays itself.
        is_whole = all(_whole(*formula)[0] == 1 for formula in covered.formulas.items())
        return covered if is_whole else covered.scaled(1, Fraction(size - 1, size))

    def __or__(self, other: Extent) -> Extent:
        if other is self:
            return self
        formulas = dict(self.formulas)
        for terms, rest in other.formulas.items():
            formulas[terms] = max(rest, formulas.get(terms, rest))
        return Extent(formulas)

    def __add__(self, other: Extent) -> Extent:
        sums = []
        for first, first_rest in self.formulas.items():
            for second, second_rest in other.formulas.items():
                weights = dict(first)
                weights.update({x: weights.get(x, 0) + weight for x, weight in second})
                terms = tuple(term for term in weights.items() if term[1])
                sums.append(Extent({terms: first_rest + second_rest}))
        return reduce(Extent.__or__, sums)

    def is_useful(self, size: int) -> bool:
        """Whether it may be below `size`, and is cheap and safe to calculate in 64 bits."""
        return (
            len(self.formulas) <= _MAX_FORMULAS
            and self.formulas.get((), 0) < size < 2**31
            and all(
                len(terms) <= _MAX_FORMULAS and max(map(abs, _whole(terms, rest))) < 2**28
                for terms, rest in self.formulas.items()
            )
        )

    def calculate(self, build: Builder, read: Callable[[Value], Value]) -> Value:
        """As an i32 scalar. `read` gives what stands for each of its `values`."""
        if self.values and self == Extent.of(Scalar(self.values[0])):
            return read(self.values[0])
        candidates = []
        for terms, rest in self.formulas.items():
            divisor, constant, *weights = _whole(terms, rest)
            total = build.constant(constant, I64)
            for (scalar, _), weight in zip(terms, weights):
                term = build.convert(read(scalar.value), I64)
                if scalar.most is not None:
                    term = build.minimum(build.maximum(term, 0), scalar.most)
                total = build.add(total, build.multiply(term, weight))
            candidates.append(build.divide(total, divisor) if divisor > 1 else total)
        greatest = reduce(build.maximum, candidates, build.constant(0, I64))
        return build.convert(build.minimum(greatest, 2**31 - 1), I32)


def _whole(terms: _Terms, rest: Fraction) -> list[int]:
    """A common denominator, then the numerators of the constant and of each weight."""
    parts = [rest, *[weight for _, weight in terms]]
    divisor = math.lcm(*[part.denominator for part in parts])
    return [divisor, *[part.numerator * (divisor // part.denominator) for part in parts]]


#: For some axes of a tensor, an extent. The others count whole.
Prefix: TypeAlias = dict[int, Extent]


def reshape_groups(old: tuple[int, ...], new: tuple[int, ...]) -> list[tuple[list[int], list[int]]]:
    """The least sets of axes, before and after a reshape, that hold the same elements."""
    before, after = ([axis for axis, size in enumerate(x) if size > 1] for x in (old, new))
    groups = []
    while before and after and 0 not in old:
        left, right = [before.pop(0)], [after.pop(0)]
        while gap := math.prod(old[x] for x in left) - math.prod(new[x] for x in right):
            if gap < 0:
                left.append(before.pop(0))
            else:
                right.append(after.pop(0))
        groups.append((left, right))
    return groups


def reshaped(prefix: Prefix, old: tuple[int, ...], new: tuple[int, ...]) -> Prefix:
    """A prefix of a tensor of shape `new` that holds all of one of shape `old`."""
    found = {}
    for sources, (target, *inner) in reshape_groups(old, new) if prefix else ():
        if sources[0] not in prefix:
            continue
        # One more than the offset of the last element.
        end, stride = Extent.of(1), 1
        for axis in reversed(sources):
            end += prefix.get(axis, Extent.of(old[axis])).scaled(stride, -stride)
            stride *= old[axis]
        found[target] = end.steps(math.prod(new[axis] for axis in inner))
    return found
