"""From a `Program` to a `Model`: its names, its open sizes, its weights and its state.

A model is a pure function. So a buffer that the program writes to is one more input, and the
new value of that, or of an input that it writes to, is one more output, named `NAME.next`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import sympy
import torch
from attrs import evolve

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.aten.exported.captures import Captures, Sizes, is_taken
from xlapy.importers.aten.exported.program import (
    IntInput,
    Port,
    Program,
    TensorInput,
    Weight,
    unique,
)
from xlapy.importers.aten.sizes import Bindings
from xlapy.importers.aten.translation import Translator, model_from
from xlapy.importers.model import Input, Model, Signature
from xlapy.importers.tracing.entry import placed
from xlapy.importers.tracing.tensor import Tensor, read_sizes, require
from xlapy.ir import Array
from xlapy.ir.sizes import example
from xlapy.ir.weights import share

#: An axis of an input, or an int: how to name it, its formula, and its size in one call.
_Axis: TypeAlias = tuple[str, sympy.Expr, int]


def model_of(program: Program, read: Callable[[Weight], Array]) -> Model:
    """`read` gives a frozen array. It is called at once, and only for the weights in use."""
    with placed(program.name):
        source = _Source(program, read)
    model = model_from(program.name, source.signature, source.translate)
    model = evolve(model, name=Path(program.name).stem.strip("<>"))
    # Finding them takes a trace, and only an int can decide a shape without being data.
    has_ints = any(isinstance(each, IntInput) for each in program.arguments)
    return model.with_static_inputs_found() if has_ints else model


class _Source:
    def __init__(self, program: Program, read: Callable[[Weight], Array]) -> None:
        arguments, self._captures = program.arguments, Captures(program)
        inputs = [at for at, x in enumerate(arguments) if isinstance(x, TensorInput | IntInput)]
        examples = (x for at in inputs for x in _axes(arguments[at], arguments[at].example))
        first = self._captures.at(_sizes(program, list(examples)), keeps_open=True)
        self._written = first.written
        state = [at for at in first.written if at not in inputs]
        #: The position among the program's arguments of each of the model's inputs.
        self._inputs = inputs + state
        nodes = list(program.graph.find_nodes(op="placeholder"))
        used = {
            at: each
            for at, each in enumerate(arguments)
            if isinstance(each, Weight) and (nodes[at].users or at in state)
        }
        sharers = Counter(each.storage for each in used.values())
        for each in (used[at] for at in state if sharers[used[at].storage] > 1):
            raise UnsupportedError(
                f"it writes to {each.name!r}, whose memory another weight shares"
            )
        self._weights: dict[int, Array] = {
            at: share(read(each)) for at, each in used.items() if at not in state
        }
        self._program, self.signature = program, self._signature(program)

    def _signature(self, program: Program) -> Signature:
        ports = {at: _port(program.arguments[at]) for at in self._inputs}
        names = dict(zip(ports, unique([each.name for each in ports.values()])))
        inputs = [
            Input(names[at], x.type, dimension_names=tuple(_spelt(program, y) for y in x.shape))
            for at, x in ports.items()
        ]
        updates = [evolve(ports[at], name=f"{names[at]}.next") for at in self._written]
        outputs = [*_outputs(program), *updates]
        require(outputs, "it has no output that is a tensor or a number")
        types, output_names = [x.type for x in outputs], unique([x.name for x in outputs])
        return Signature(tuple(inputs), tuple(types), tuple(output_names))

    def translate(self, translator: Translator, *tensors: Tensor) -> list[Any]:
        arguments, axes = self._program.arguments, list[_Axis]()
        values: dict[int, Any] = dict(zip(self._inputs, tensors))
        for at, tensor in zip(self._inputs, tensors):
            if isinstance(arguments[at], IntInput):
                values[at] = read_sizes(tensor)[0]
                axes += _axes(arguments[at], values[at])
            elif isinstance(arguments[at], TensorInput):
                axes += _axes(arguments[at], tensor.shape)
        found = self._captures.at(sizes := _sizes(self._program, axes))
        values.update((at, translator.tensor(array)) for at, array in self._weights.items())
        taken = [values.get(at) for at, each in enumerate(arguments) if is_taken(each)]
        results = translator.run(found.graph, [*taken, *[sizes[x] for x in found.symbols]])
        count = len(results) - len(found.written)
        require({*found.written} <= {*self._written}, "what it writes to depends on the sizes")
        values.update(zip(found.written, results[count:]))
        return [*results[:count], *[values[at] for at in self._written]]


def _port(argument: TensorInput | IntInput | Weight) -> Port:
    if isinstance(argument, Weight):
        return Port(argument.name, argument.dtype, tuple(map(sympy.Integer, argument.shape)))
    return Port(argument.name, torch.int64) if isinstance(argument, IntInput) else argument


def _outputs(program: Program) -> Iterator[Port]:
    """One that lies in a dict or a field is named by its keys, and any other by its node."""
    results = [each for each in program.results if each is None or isinstance(each, Port)]
    paths = program.output_paths if len(program.output_paths) == len(results) else ()
    for index, result in enumerate(results):
        path = paths[index] if paths else ()
        if result and not all(key.isdigit() for key in path):
            yield evolve(result, name=".".join(path))
        elif result:
            yield evolve(result, name=result.name or f"output_{index}")


def _spelt(program: Program, formula: sympy.Expr) -> str:
    names = {x: program.dimension_names.get(str(x), str(x)) for x in formula.free_symbols}
    return str(formula.xreplace({x: sympy.Symbol(y) for x, y in names.items()})) if names else ""


def _axes(argument: TensorInput | IntInput, given: Any) -> list[_Axis]:
    if isinstance(argument, IntInput):
        return [(repr(argument.name), argument.symbol, given)]
    places = (f"axis {axis} of {argument.name!r}" for axis in range(len(given)))
    return [each for each in zip(places, argument.shape, given) if not each[1].is_Integer]


def _sizes(program: Program, axes: Sequence[_Axis]) -> Sizes:
    """The size of each symbol. Sizes that the program was not exported for are refused."""
    sizes: dict[sympy.Symbol, int] = {}
    origins: dict[sympy.Symbol, str] = {}
    for place, formula, size in sorted(
        axes, key=lambda x: (len(x[1].free_symbols), not x[1].is_Symbol)
    ):
        found = f"{place} is {example(size)}"
        if unknown := list(formula.free_symbols - sizes.keys()):
            symbol, scale = unknown[0], formula.coeff(unknown[0])
            rest = formula - scale * symbol
            if not (scale.is_Integer and scale and rest.free_symbols <= sizes.keys()):
                raise UnsupportedError(f"{place} has the size {formula}, which no input decides")
            sizes[symbol] = (size - Bindings(sizes).evaluate(rest)) // int(scale)
            origins[symbol] = place
            _check_range(program, symbol, sizes[symbol], found)
        if size != Bindings(sizes).evaluate(formula):
            given = " and ".join(
                f"{_spelt(program, x)} is {example(sizes[x])} in {origins[x]}"
                for x in sorted(formula.free_symbols.difference(unknown), key=str)
            )
            problem = f"{found}, but it was exported as {_spelt(program, formula)}"
            raise XlapyError(problem + (given and f", and {given}"))
    return sizes


def _check_range(program: Program, symbol: sympy.Symbol, size: int, found: str) -> None:
    low, high = program.ranges.get(str(symbol), (0, math.inf))
    # PyTorch writes 2 where it was given no least size, and itself lets 0 and 1 pass.
    low = 0 if low == 2 else low
    if (low > -math.inf and size < int(low)) or (high < math.inf and size > int(high)):
        limits = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        raise XlapyError(f"{found}, but it was exported for {_spelt(program, symbol)} {limits}")
