"""One run of an importer over a model, for inputs some of whose sizes are left open."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from attrs import field, frozen

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.ir import Array, Builder, Module, Type
from xlapy.ir.symbols import Range, Symbols

#: The position of an input or output, and one of its axes.
Place: TypeAlias = tuple[int, int]


@frozen(eq=False)
class Request:
    """All that decides what a trace gives."""

    types: tuple[Type, ...]
    open_axes: frozenset[Place] = field(default=frozenset(), kw_only=True)
    #: Open axes that are known to have one size, with the least and the greatest that it can be.
    ranges: Mapping[frozenset[Place], Range] = field(factory=dict, kw_only=True)
    #: By position, the values of small inputs, in case they decide a shape.
    values: Mapping[int, Array] = field(factory=dict, kw_only=True)
    #: The inputs that give another size in each call, and so are read on the device.
    varying: frozenset[int] = field(default=frozenset(), kw_only=True)
    #: What a run has found for sizes from data, by their names.
    measured: Mapping[str, int] = field(factory=dict, kw_only=True)
    #: Whether no size may come from data inside a loop or a branch, so that loops are unrolled.
    unrolls: bool = field(default=False, kw_only=True)


class NotKnownError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("it needs a number that is known only while a loop or a branch runs")


class NeedsValueError(XlapyError):
    def __init__(self, subject: str) -> None:
        super().__init__(f"{subject} decides a shape, so its value is needed to compile")


class SizeMismatchError(XlapyError):
    def __init__(self, message: str, mended: Mapping[Place, int] = {}) -> None:
        super().__init__(message)
        #: Sizes for some axes with which the two would agree.
        self.mended = mended


class Trace:
    """Importers reach it through `current_trace`, and `Frame` fills it in."""

    def __init__(
        self, request: Request, describe_input: Callable[[int], str] = "input {}".format
    ) -> None:
        self.request, self.symbols = request, Symbols()
        self._describe_input = describe_input
        #: The symbol of each open axis of the inputs.
        self.places: dict[Place, int] = {}
        #: The inputs that it is right for one value of, and that value.
        self.compiled_in: dict[int, Array] = {}
        #: The symbols from data whose examples are only guesses.
        self.guessed: set[int] = set()
        #: The builder of the whole function, once a size from data has been read in it.
        self.top: Builder | None = None
        #: How many loops and branches the importer is inside.
        self.depth = 0
        self.module: Module
        #: If set, a guess led to this error, and `module` does no more than measure the sizes.
        self.error: XlapyError | None = None
        self._names: Counter[str] = Counter()

    def compile_in(self, index: int) -> Array:
        if index not in self.request.values:
            raise NeedsValueError(self._describe_input(index))
        return self.compiled_in.setdefault(index, self.request.values[index])

    def new_name(self) -> str:
        """For a size from data. It is the same in each trace of the model."""
        self._names[place := self.symbols.place] += 1
        return f"size {self._names[place]}" + (f" of {place}" if place else "")

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current_trace() -> Trace:
    return _current.get() or Trace(Request(()))
