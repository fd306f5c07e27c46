"""The parts of a recording. Each is a pure function from tensors to tensors.

A step keeps its sizes apart from its form, so that recordings which differ only in their sizes
can share a program.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from attrs import frozen

from xlapy.importers.aten.capture import capture
from xlapy.importers.aten.elements import DTYPES, element_of
from xlapy.importers.aten.sizes import Bindings
from xlapy.importers.aten.translation import Fallback, Translator
from xlapy.importers.tracing.tensor import Tensor, require, stack
from xlapy.importers.tracing.tracer import Tracer
from xlapy.ir import I64, Op, TensorType, Value, ops
from xlapy.ir.sizes import example, is_open, is_same
from xlapy.passes.hidden import SEED_STEP
from xlapy_torch.device import internals

#: How many signatures each of the device's caches keeps.
CACHE_SIZE = 1 << 14


class StepBuilder(Tracer):
    """A step draws from the seed that it was recorded with, and not from the call's."""

    def __init__(self) -> None:
        super().__init__()
        self.seed: Tensor | None = None
        #: Of the step in hand: the name of its nodes, and what builds an op that we lack.
        self.label = ""
        self.fallback: Fallback | None = None

    def apply_all(self, op: Op, *operands: Value) -> tuple[Value, ...]:
        # In a loop each pass needs another seed, which only the call's own state gives.
        if isinstance(op, ops.FreshSeed) and self.seed is not None and not self.frame.trace.depth:
            seed, self.seed = self.seed, self.seed + SEED_STEP
            return (seed.value,)
        return super().apply_all(op, *operands)

    def translator(self) -> Translator:
        return Translator(self, self.label, self.fallback)


class Form:
    """What a step does. Equal forms build equal graphs from equal sizes and operands."""

    __slots__ = ()

    #: For messages.
    name = "a view"
    #: Whether the sizes of its results follow from data.
    is_measured = False

    def build(self, build: StepBuilder, sizes: Sequence[int], *operands: Tensor) -> list[Tensor]:
        raise NotImplementedError


@frozen(eq=False)
class Step:
    form: Form
    sizes: tuple[int, ...] = ()
    result_count: int = 1
    #: Whether its last operands are the words of a seed.
    is_random: bool = False
    #: The file and line of the user's that first needed it.
    place: tuple[str, int] | None = None


@frozen
class Given(Form):
    """An array that is on the device already."""

    dtype: torch.dtype


@frozen
class Number(Form):
    """A Python number. It is compiled in until it has had two values, unless it `varies`."""

    dtype: torch.dtype
    varies: bool = False


@frozen
class Blank(Form):
    """Memory that nothing has written."""

    name = "a new tensor"

    dtype: torch.dtype

    def build(self, build: StepBuilder, sizes: Sequence[int], *_: Tensor) -> list[Tensor]:
        return [Tensor(build, build.full(TensorType(sizes, element_of(self.dtype)), 0))]


@frozen
class Iota(Form):
    name = "arange"

    def build(self, build: StepBuilder, sizes: Sequence[int], *_: Tensor) -> list[Tensor]:
        return [Tensor(build, build.iota(sizes, I64))]


@lru_cache(CACHE_SIZE)
def simple_step(form: Form, sizes: tuple[int, ...] = ()) -> Step:
    """Recordings compare their steps by identity."""
    return Step(form, sizes)


#: Where a view starts. Many devices lack i64, so only a very large storage gets that.
POSITION, FAR_POSITION = Step(Number(torch.int32)), Step(Number(torch.int64))
SEED_WORD = Step(Number(torch.uint32, varies=True))
SEED_WORDS = 4


def build_step(
    build: StepBuilder, step: Step, sizes: Sequence[int], operands: Sequence[Tensor]
) -> list[Tensor]:
    build.seed = stack(operands[-SEED_WORDS:], 0) if step.is_random else None
    return step.form.build(build, sizes, *operands[: -SEED_WORDS if step.is_random else None])


class Traced(Form):
    """A form that is written as PyTorch code."""

    __slots__ = ()

    def run(self, sizes: Sequence[Any], *operands: torch.Tensor) -> list[torch.Tensor]:
        raise NotImplementedError

    def build(self, build: StepBuilder, sizes: Sequence[int], *operands: Tensor) -> list[Tensor]:
        symbols: list[int] = []

        def describe(size: int) -> int | _Symbol:
            if not is_open(size) or example(size) < 2:
                return int(size)
            if not any(is_same(size, each) for each in symbols):
                symbols.append(size)
            return _Symbol([is_same(size, each) for each in symbols].index(True))

        types = tuple((DTYPES[x.element], tuple(map(describe, x.shape))) for x in operands)
        described = tuple(map(describe, sizes))
        graph, spellings, assumptions = trace(self, described, types, tuple(map(example, symbols)))
        bindings = Bindings(dict(zip(spellings, symbols)))
        for each in assumptions:
            # This makes it an assumption of the whole program.
            require(bindings.evaluate(each), f"{self.name} needs {each}")
        return build.translator().run(graph, [*symbols, *operands])


@frozen
class _Symbol:
    number: int


@lru_cache(CACHE_SIZE >> 4)
def trace(
    form: Traced,
    sizes: tuple[Hashable, ...],
    types: tuple[tuple[torch.dtype, tuple[Hashable, ...]], ...],
    examples: tuple[int, ...] = (),
) -> tuple[torch.fx.GraphModule, list[Any], list[Any]]:
    """A graph that takes the symbols and the operands, those symbols, and its assumptions."""
    fakes = internals.Fakes(has_symbols=bool(examples) or form.is_measured)
    symbols = list(map(fakes.symbol, examples))
    spellings = list(map(internals.first_spelling, symbols))

    def filled(shape: Sequence[Any], given: Sequence[Any]) -> list[Any]:
        return [given[x.number] if isinstance(x, _Symbol) else x for x in shape]

    count = len(symbols)
    run: Callable[..., Any] = lambda *given: form.run(filled(sizes, given), *given[count:])  # noqa: E731
    with fakes.running():
        operands = [fakes.tensor(dtype, filled(shape, symbols)) for dtype, shape in types]
        graph = capture(run, [*symbols, *operands])
    return graph, spellings, fakes.assumptions(symbols)
