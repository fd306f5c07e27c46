"""A case under construction, and the shapes and operands that it hands to each op's recipe."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
from attrs import frozen

from xlapy.ir import ELEMENT_TYPES, Array, Builder, ElementType, Kind, TensorType, Value
from xlapy.ir.numerics import convert
from xlapy_conformance.case import Case
from xlapy_conformance.strategies.choices import Choices
from xlapy_conformance.strategies.values import Fill, make_tensor, special_values

TILE_EDGES = (7, 8, 9, 15, 16, 17, 23, 31, 32, 33, 47, 63, 64, 65, 127, 128, 129, 255, 257)
#: No recipe makes a tensor much larger than this out of a smaller one.
ROOM = 40_000


class Extent(enum.IntEnum):
    SMALL = 0
    SCALAR = 1
    EMPTY = 2
    #: Sizes on and beside the widths of vectors and tiles.
    TILED = 3
    #: One axis above 4,096.
    LONG = 4
    #: Enough elements that a backend shares the work between threads.
    HUGE = 5


class Binding(enum.IntEnum):
    ARGUMENTS = 0
    #: The first operand is an argument; each other is an argument, a constant or a splat.
    MIXED = 1
    CONSTANTS = 2


@frozen
class Style:
    """The broad kind of a case. Its fields are the first three choices."""

    extent: Extent
    fill: Fill
    binding: Binding = Binding.ARGUMENTS

    @staticmethod
    def choose(choose: Choices, largest: Extent) -> Style:
        return Style(
            Extent(choose.integer(0, largest, (0, 0, 0, 0, 0, 0, 1, 2, 3, 3, 3, 3, 4, 4, 5))),
            choose.one_of(list(Fill)),
            Binding(choose.integer(0, 2, (0, 0, 0, 0, 1, 1, 1, 2))),
        )


class Draft:
    """`elements` are the types that recipes may bring in, as indices or conversion targets."""

    def __init__(self, choose: Choices, style: Style, elements: Sequence[ElementType]) -> None:
        self.choose = choose
        self.style = style
        self.elements = elements
        self.build = Builder()
        self.arguments: list[Array] = []
        self._made = 0

    def finish(self, results: Iterable[Value]) -> Case:
        return Case(self.build.finish(*results), tuple(self.arguments))

    def shape(self, ranks: tuple[int, int] = (0, 4)) -> tuple[int, ...]:
        """A shape in the style's extent, with a rank in the given inclusive range."""
        choose, extent = self.choose, self.style.extent
        if extent is Extent.SCALAR:
            return (1,) * ranks[0]
        rank = choose.integer(max(ranks[0], 1), ranks[1], (1, 2, 2, 2, 3, 3, 4, 5))
        sizes = [0] if extent is Extent.EMPTY else []
        if extent is Extent.LONG:
            sizes = [choose.integer(1, 8193, (4097, 4099, 4111, 5003, 8193))]
        elif extent is Extent.HUGE:
            sizes = [choose.integer(1, 131_075, (131_075,) if rank == 1 else (257, 515))]
        while len(sizes) < rank:
            room = (4 * ROOM if extent is Extent.HUGE else ROOM // 3) // max(math.prod(sizes), 1)
            if extent is Extent.HUGE:
                sizes.append(choose.integer(1, max(min(room, 263), 1), (263,)))
            else:
                sizes.append(self.size(room))
        return tuple(choose.shuffled(sizes))

    def size(self, room: int) -> int:
        """The size of one more axis: from 1 to `room`, and in keeping with the style."""
        if self.style.extent in (Extent.TILED, Extent.HUGE):
            return self.choose.integer(1, max(min(room, 257), 1), (1, 3, *TILE_EDGES))
        return self.choose.integer(1, max(min(room, 6), 1), (1, 2, 2, 3, 3, 4, 5, 6))

    def element(self, kinds: Kind) -> ElementType:
        fitting = [element for element in self.elements if element.kind in kinds]
        return self.choose.one_of(fitting or [ELEMENT_TYPES["i32"]])

    def random(self) -> np.random.Generator:
        return np.random.default_rng(self.choose.integer(0, 999))

    def tensor(self, shape: Iterable[int], element: ElementType, fill: Fill | None = None) -> Array:
        self._made += 1
        fill = self.style.fill if fill is None else fill
        return make_tensor(tuple(shape), element, fill, self.choose.integer(0, 999), self._made - 1)

    def operand(self, shape: Iterable[int], element: ElementType) -> Value:
        """A value of this type whose contents do not matter to the recipe."""
        if self.style.binding is Binding.MIXED and self.arguments and self.choose.chance():
            return self.splat(TensorType(shape, element))
        return self.bind(self.tensor(shape, element))

    def splat(self, type_: TensorType) -> Value:
        """One constant everywhere: most often one that tempts a compiler to simplify."""
        tempting = convert(np.array([0, 1, -1, 2, -0.0, 3, 8]), type_.element)
        values = special_values(type_.element) if self.choose.chance(3) else tempting
        return self.build.full(type_, values[self.choose.integer(0, len(values) - 1)])

    def bind(self, array: Array) -> Value:
        """Exactly these contents, as an argument or a constant."""
        binding = self.style.binding
        mixed = binding is Binding.MIXED and bool(self.arguments)
        if binding is Binding.CONSTANTS or (mixed and self.choose.chance()):
            return self.build.constant(array)
        self.arguments.append(np.asarray(array))
        return self.build.parameter(TensorType.of(array))

    def indices(self, shape: Iterable[int], bounds: Array | int, element: ElementType) -> Array:
        """Mostly from 0 to `bounds`, and otherwise just outside, or extreme for their type."""
        random, shape = self.random(), tuple(shape)
        inside = random.integers(0, np.asarray(bounds) + 1, shape)
        if self.style.fill is Fill.SMOOTH:
            return convert(inside, element)
        near = np.where(random.random(shape) < 0.5, bounds + random.integers(1, 4, shape), -1)
        stray = np.where(
            random.random(shape) < 0.5,
            convert(near, element),
            random.choice(special_values(element), shape),
        )
        return np.where(random.random(shape) < 0.35, stray, convert(inside, element))


#: Applies one op to the given first operand, choosing attributes and other operands to fit.
Apply: TypeAlias = Callable[[Draft, Value], Value | Sequence[Value]]


@frozen
class Recipe:
    """How to make valid uses of the op called `name`."""

    name: str
    apply: Apply
    kinds: Kind = Kind.ANY
    ranks: tuple[int, int] = (0, 4)
    #: The only element types it takes, if `kinds` is too wide.
    only: tuple[ElementType, ...] = ()
    #: Makes the first operand, for an op that needs particular contents or sizes. Such an op is
    #: left out of generated programs.
    first: Callable[[Draft, ElementType], Value] | None = None
    elementwise: bool = False
    #: Each makes a whole use of the op, which every run tries on f32.
    probes: tuple[Callable[[Draft, ElementType], Value], ...] = ()

    def takes(self, element: ElementType) -> bool:
        return element.kind in self.kinds and (not self.only or element in self.only)

    def results(self, draft: Draft, first: Value) -> tuple[Value, ...]:
        made = self.apply(draft, first)
        return (made,) if isinstance(made, Value) else tuple(made)
