"""Functional graphs of an exported program, each right for the sizes that its guards admit.

PyTorch takes every symbol to be 2 or more, and an op's expansion may assume more of it. So
there is a graph for each case that is met, and a trace takes on the guards of the one it uses.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import sympy
import torch
from attrs import define, field
from torch._C import _functorch
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.aten.capture import capture
from xlapy.importers.aten.exported.guards import guard_holds
from xlapy.importers.aten.exported.program import IntInput, Program, TensorInput, Weight, Write
from xlapy.importers.aten.exported.replay import default_dtype, replay
from xlapy.importers.aten.sizes import Bindings
from xlapy.importers.aten.translation import refuse_unsupported
from xlapy.ir.sizes import example, is_open
from xlapy.threads import fork_safe

#: The size of each of a program's symbols.
Sizes: TypeAlias = Mapping[sympy.Symbol, int]

_MAX_KEPT = 16
#: PyTorch's tracer keeps its state in globals.
_tracing = fork_safe(threading.RLock())


@define(eq=False)
class Capture:
    """Its graph takes the program's tensors and ints, and then the size of each of `symbols`."""

    #: The program's symbols that are numbers here, and PyTorch's own symbol for each other one.
    fixed: Sizes
    symbols: dict[sympy.Symbol, sympy.Symbol] = field(factory=dict)
    guards: Sequence[sympy.Basic] = ()
    #: Or why there is none at these sizes.
    graph: torch.fx.GraphModule | XlapyError = field(init=False)
    #: The positions of the arguments that it writes to. Their new values are its last results.
    written: Sequence[int] = ()

    def admits(self, sizes: Sizes) -> bool:
        """Comparing open sizes makes each answer a guard of the present trace."""
        bindings = Bindings({ours: sizes[theirs] for theirs, ours in self.symbols.items()})
        return (
            all(sizes[symbol] == size for symbol, size in self.fixed.items())
            and all(sizes[symbol] >= 2 for symbol in self.symbols)
            and all(map(bindings.evaluate, self.guards))
        )


class Captures:
    def __init__(self, program: Program) -> None:
        self._program, self._kept = program, deque[Capture](maxlen=_MAX_KEPT)

    def at(self, sizes: Sizes, *, keeps_open: bool = False) -> Capture:
        """A size that is a plain number is fixed, which is quicker, unless it `keeps_open`."""
        examples = {symbol: example(size) for symbol, size in sizes.items()}
        wanted = {x for x in sizes if examples[x] >= 2 and (keeps_open or is_open(sizes[x]))}
        with _tracing:
            fitting = (x for x in self._kept if wanted <= x.symbols.keys() and x.admits(examples))
            if (found := next(fitting, None)) is None:
                found = self._capture(examples, wanted)
                try:
                    found.admits(examples)
                except UnsupportedError:
                    # A guard that we cannot evaluate is known to hold only at these sizes.
                    found = self._capture(examples, set())
                if not isinstance(found.graph, XlapyError):
                    self._kept.append(found)
        # A failure has guards too, which tell the sizes that would fail like it.
        found.admits(sizes)
        if isinstance(found.graph, XlapyError):
            raise found.graph
        return found

    def _capture(self, examples: Sizes, wanted: set[sympy.Symbol]) -> Capture:
        program, environment = self._program, ShapeEnv()
        made = Capture({x: size for x, size in examples.items() if x not in wanted})
        for symbol in sorted(wanted, key=str):
            source = ConstantSource(str(symbol))
            made.symbols[symbol] = environment.create_symbol(
                examples[symbol], source, DimDynamic.DYNAMIC
            )
        numbers = {symbol: sympy.Integer(size) for symbol, size in made.fixed.items()}

        def size(formula: sympy.Expr) -> Any:
            hint = Bindings(examples).evaluate(formula)
            ours = formula.xreplace(numbers | made.symbols)
            return environment.create_symintnode(ours, hint=hint) if ours.free_symbols else hint

        def run(*taken: Any) -> list[Any]:
            made.written, results = _run(program, taken)
            return results

        try:
            with _isolated():
                with FakeTensorMode(shape_env=environment):
                    fakes = [_fake(x, size) for x in program.arguments if is_taken(x)]
                _check_guards(program, fakes)
                made.graph = capture(run, [*fakes, *map(size, made.symbols)])
            refuse_unsupported(made.graph, program.name)
        except XlapyError as error:
            made.graph = error
        made.guards = [guard.expr for guard in environment.guards]
        return made


def is_taken(argument: Any) -> bool:
    """Whether a captured graph has a placeholder for this argument of the program."""
    return isinstance(argument, TensorInput | IntInput | Weight)


def _fake(argument: TensorInput | IntInput | Weight, size: Any) -> Any:
    """In the layout that it was exported with, since a `view` in the graph may rely on that."""
    if isinstance(argument, IntInput):
        return size(argument.symbol)
    if isinstance(argument, Weight):
        return torch.empty_strided(argument.shape, argument.strides, dtype=argument.dtype)
    order = list(range(len(argument.shape)))
    places = [axis for axis in order if argument.strides[axis] and argument.example[axis] > 1]
    for place, axis in zip(places, sorted(places, key=lambda axis: -argument.strides[axis])):
        order[place] = axis
    return torch.empty_permuted(list(map(size, argument.shape)), order, dtype=argument.dtype)


def _all_arguments(program: Program, taken: Sequence[Any]) -> list[Any]:
    given = iter(taken)
    return [next(given) if is_taken(each) else each for each in program.arguments]


def _check_guards(program: Program, fakes: Sequence[Any]) -> None:
    """A branch that Python took on a size leaves no other trace in the program."""
    pairs = zip(program.arguments, _all_arguments(program, fakes))
    inputs = [value for argument, value in pairs if not isinstance(argument, Weight)]
    named = {f"flat_args_{index}": value for index, value in enumerate(inputs)}
    named.update(zip(map("_".join, program.input_paths), inputs))
    for guard in program.guards:
        if not guard_holds(guard, named):
            raise XlapyError(f"it was exported only for sizes where {guard}")


def _run(program: Program, taken: Sequence[Any]) -> tuple[list[int], list[Any]]:
    """The positions of the arguments that it writes to, and its outputs and then their values."""
    arguments = _all_arguments(program, taken)
    results = list(zip(program.results, replay(program.graph, arguments, program)))
    # A program that is functional already gives each new value as a result.
    stated = {kind: value for kind, value in results if isinstance(kind, Write)}
    written = {}
    for index, (argument, value) in enumerate(zip(program.arguments, arguments)):
        if not isinstance(value, torch.Tensor):
            continue
        if (write := Write(argument.name, isinstance(argument, Weight))) in stated:
            written[index] = stated[write].to(value.dtype).expand(value.shape)
        elif torch._functionalize_has_data_mutation(value.elem):
            written[index] = value
    # An autocast around the exporter leaves no trace but the types that the program states.
    outputs = [
        value.to(kind.dtype) if isinstance(value, torch.Tensor) else value
        for kind, value in results
        if kind and not isinstance(kind, Write)
    ]
    return list(written), [*outputs, *written.values()]


@contextmanager
def _isolated() -> Iterator[None]:
    """From the caller's modes. Nothing is logged, and whatever fails is an `XlapyError`."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    depth = _functorch.get_dynamic_layer_stack_depth()
    was_disabled, log.disabled = log.disabled, True
    try:
        with (
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            default_dtype(torch.float32),
        ):
            yield
    except XlapyError:
        raise
    except Exception as error:
        raise XlapyError(f"PyTorch cannot trace it: {type(error).__name__}: {error}") from error
    finally:
        log.disabled = was_disabled
        # A graph that fails inside a `vmap` never leaves it.
        _functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
