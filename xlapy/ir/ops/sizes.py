"""Ops between open sizes and values. The padding pass removes them, so no backend sees one."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, cast

import numpy as np
from attrs import evolve, fields, frozen

from xlapy.ir.numerics import convert
from xlapy.ir.op import MultiResultOp, Op
from xlapy.ir.sizes import Size
from xlapy.ir.types import Array, TensorType, TupleType


@frozen
class SizeValue(Op):
    """Sizes as a tensor, in row-major order. `Builder.constant` makes one of open sizes."""

    dialect = "xlapy"
    arity = 0

    sizes: tuple[int, ...]
    type: TensorType

    def result_type(self) -> TensorType:
        return self.type

    def evaluate(self) -> Array:
        return convert(np.array(self.sizes, np.int64).reshape(self.type.shape), self.type.element)


@frozen
class DataSize(MultiResultOp):
    """From here on, the symbol with this number has the value of an integer scalar."""

    dialect = "xlapy"
    arity = 1

    symbol: int

    @property
    def has_effects(self) -> bool:
        return True  # Later nodes need it through their types, which no use shows.

    def result_type(self, value: TensorType) -> tuple[()]:
        is_scalar = value.rank == 0 and value.element.is_integer
        self.require(is_scalar, (value,), "inputs", "it takes an integer scalar")
        return ()


@cache
def _attribute_names(kind: type) -> list[tuple[str, str]]:
    return [(each.name, each.alias) for each in fields(kind) if each.init]


def open_sizes_in(held: Any) -> list[Size]:
    """Of an op's attributes, a type, or a tuple of those. It does not look into regions."""
    if type(held) is Size:
        return [held]
    if isinstance(held, Op):
        held = tuple(
            [getattr(held, name) for name, _ in _attribute_names(cast("type", type(held)))]
        )
    elif isinstance(held, TensorType | TupleType):
        held = held.shape if isinstance(held, TensorType) else held.members
    if not isinstance(held, tuple):
        return []
    return [size for each in held if type(each) is not int for size in open_sizes_in(each)]


def map_sizes(held: Any, change: Callable[[Size], int]) -> Any:
    """`held` with `change` applied to each of `open_sizes_in(held)`."""
    if type(held) is Size:
        return change(held)
    if type(held) is tuple:
        return tuple([x if type(x) is int else map_sizes(x, change) for x in held])
    if not open_sizes_in(held):
        return held
    if isinstance(held, Op):
        names = _attribute_names(cast("type", type(held)))
        return evolve(held, **{key: map_sizes(getattr(held, name), change) for name, key in names})
    if isinstance(held, TensorType):
        return held.with_shape(map_sizes(held.shape, change))
    if isinstance(held, TupleType):
        return TupleType(map_sizes(held.members, change))
    return map_sizes(tuple(held), change)
