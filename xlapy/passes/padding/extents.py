"""Which calls a padded graph serves, and how their real sizes go in and come out. Plain data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from attrs import field, frozen

from xlapy.ir import Array, TensorType, Type
from xlapy.ir.formulas import OPERATIONS, RELATIONS, Definition, Formula, Guard, evaluate


def outgrown(name: str) -> str:
    """The message of the check that a size from data fails, if its graph is wrong for it."""
    return f"{name} is outside what the model was compiled for"


@frozen(eq=False, kw_only=True)
class Extents:
    #: The inputs as the graph takes them, with each open axis at its capacity.
    types: tuple[Type, ...]
    #: The symbol of each open axis, by the input's position and the axis.
    places: Mapping[tuple[int, int], int] = field(factory=dict)
    #: By position, the inputs that must have these values.
    values: Mapping[int, Array] = field(factory=dict)
    #: How to work out each atom that is no symbol, in order.
    steps: tuple[tuple[int, Definition], ...] = ()
    guards: tuple[Guard, ...] = ()
    #: The i32 scalars that the graph takes after the model's inputs.
    lengths: tuple[Formula, ...] = ()
    #: The sizes from data that it gives after the model's results: each symbol, by its name.
    measures: Mapping[str, int] = field(factory=dict)
    #: The names of the sizes from data that it checks, within loops too.
    checked: tuple[str, ...] = ()
    #: By position, the real shape of each result that has padding.
    shapes: Mapping[int, tuple[Formula, ...]] = field(factory=dict)
    #: For each input that the graph only appends to, the result that is made in its memory.
    appends: Mapping[int, int] = field(factory=dict)

    @cached_property
    def volume(self) -> int:
        return sum(each.size for each in self.types if isinstance(each, TensorType))

    def bind(self, types: Sequence[Type], read: Callable[[int], object]) -> dict[int, int] | None:
        """The value of each atom that the inputs settle, or None if it does not serve them."""
        sizes: dict[int, int] = {}
        for index, (given, padded) in enumerate(zip(types, self.types)):
            if not isinstance(given, TensorType) or not isinstance(padded, TensorType):
                if given != padded:
                    return None
                continue
            if given.rank != padded.rank:
                return None
            for axis, (size, capacity) in enumerate(zip(given.shape, padded.shape)):
                symbol = self.places.get((index, axis))
                if size != (capacity if symbol is None else sizes.setdefault(symbol, size)):
                    return None
        if not self.admits(sizes):
            return None
        is_same = (np.asarray(read(at)).tobytes() == x.tobytes() for at, x in self.values.items())
        return sizes if all(is_same) else None

    def admits(self, sizes: dict[int, int]) -> bool:
        """Adds the atoms that follow from `sizes`, and tests the guards that those settle."""
        for number, (operation, left, right) in self.steps:
            if number not in sizes and _is_settled((left, right), sizes):
                sizes[number] = OPERATIONS[operation](evaluate(left, sizes), evaluate(right, sizes))
        return all(
            RELATIONS[relation](evaluate(formula, sizes), 0)
            for formula, relation in self.guards
            if _is_settled((formula,), sizes)
        )


def _is_settled(formulas: Iterable[Formula], sizes: Mapping[int, int]) -> bool:
    return all(number in sizes for each in formulas for term, _ in each for number in term)
