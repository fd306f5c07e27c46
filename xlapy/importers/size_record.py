"""What an importer does with the sizes of tensors, which its static graph does not show.

In such a graph `x / len(x)` is a division by a constant. So while a record is being kept, the
importers say which constants are sizes, and mark each value that they read as a number.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np
from attrs import define, evolve, field, frozen

from xlapy.ir import I64, Array, Builder, ElementType, Function, Module, MultiResultOp, Value, ops
from xlapy.ir.types import TensorType
from xlapy.passes import eliminate_dead_code, rewrite

#: Whether numbers that are read only set the length of an axis: all, none, or a test of each.
Shaping: TypeAlias = bool | Callable[[Array], Array]


@frozen
class Read(MultiResultOp):
    """The importer read its operand as numbers. Only a `SizeRecord` holds one."""

    dialect = "xlapy"

    #: For each element, or one for all: whether it did no more than set the length of an axis.
    is_shaping: tuple[bool, ...]

    @property
    def has_effects(self) -> bool:
        return True

    def result_type(self, operand: TensorType) -> tuple[()]:
        return ()

    def evaluate(self, operand: Array) -> tuple[()]:
        return ()


@define
class SizeRecord:
    """Of one `Model.specialize`."""

    #: The axes that vary, each as the position of an input and one of its axes.
    places: Sequence[tuple[int, int]]
    #: The constants that hold sizes, in the order in which they were made.
    sizes: list[ops.Constant] = field(factory=list)
    #: The graphs as the importers made them, with each `Read`.
    graphs: list[Function] = field(factory=list)
    #: From an importer that follows sizes itself: the nodes at which one becomes a value.
    value_uses: list[str] = field(factory=list)
    #: From the same: the nodes at which one is the end of a slice.
    slice_ends: list[str] = field(factory=list)
    #: From the same: the means along an axis that may have it.
    means: list[str] = field(factory=list)


_record: ContextVar[SizeRecord | None] = ContextVar("size_record", default=None)


def current_record() -> SizeRecord | None:
    return _record.get()


@contextmanager
def recording(places: Sequence[tuple[int, int]]) -> Iterator[SizeRecord]:
    token = _record.set(record := SizeRecord(places))
    try:
        yield record
    finally:
        _record.reset(token)


def size_constant(build: Builder, sizes: int | Sequence[int], element: ElementType) -> Value:
    value = build.constant(np.array(sizes, np.int64), element)
    if record := current_record():
        assert isinstance(value.op, ops.Constant)
        record.sizes.append(value.op)
    return value


def note_read(build: Builder, value: Value, array: Array, shaping: Shaping = False) -> None:
    """The importer has worked out that `value` is `array`, and builds on that."""
    if current_record():
        flags = np.ravel(shaping(np.asarray(array)) if callable(shaping) else shaping)
        build.apply_all(Read(tuple(flags.tolist())), value)


def note_size_as_value(build: Builder, size: int) -> None:
    """The importer's own formula uses this size as a number."""
    if current_record():
        build.apply_all(Read((False,)), size_constant(build, size, I64))


def unmarked(module: Module) -> Module:
    """The module as it is when no record is kept. The record gets the marked one."""
    if not (record := current_record()):
        return module
    record.graphs.append(module.main)
    plain = rewrite(module.main, [lambda node, _: () if isinstance(node.op, Read) else None])
    return evolve(module, main=eliminate_dead_code(plain))
