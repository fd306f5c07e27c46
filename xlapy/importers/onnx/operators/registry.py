"""How an ONNX operator's function is declared and called.

It takes the node's inputs by position and its attributes by keyword, with the defaults of the
model's opset filled in. It gives a tensor, a list for a sequence, or a tuple for several outputs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from attrs import frozen

from xlapy.errors import XlapyError
from xlapy.importers.onnx.graph import Graph
from xlapy.importers.tracing.tensor import Tensor, require
from xlapy.importers.tracing.tracer import Tracer
from xlapy.ir import ElementType

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


@frozen
class Context:
    """Given to a function that has a parameter named `node`."""

    build: Tracer
    opset: int
    #: Whether each output of the node has a name.
    outputs: tuple[bool, ...]
    #: Builds a subgraph on the given inputs, with the values around the node in scope.
    run: Callable[[Graph, Sequence[Any]], list[Any]]
    label: str

    def constant(self, value: Any, element: ElementType | None = None) -> Tensor:
        return Tensor(self.build, self.build.constant(value, element))

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])


@frozen
class Operator:
    function: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]
    #: Attributes that cannot change the result.
    ignored: tuple[str, ...]

    def takes(self, attribute: str) -> bool:
        return attribute in self.parameters or "attributes" in self.parameters

    def check_signature(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> None:
        """For an operator with no schema, whose function alone says what it needs."""
        for at, (name, each) in enumerate(self.parameters.items()):
            if each.default is not each.empty or name == "node":
                continue
            if each.kind == each.KEYWORD_ONLY:
                require(name in attributes, f"it needs the attribute {name}")
            elif each.kind == each.POSITIONAL_OR_KEYWORD and "None" not in each.annotation:
                is_given = at < len(inputs) and inputs[at] is not None
                require(is_given, f"its input {at} ({name}) is missing")


OPERATORS: dict[str, Operator] = {}


def operator(*kinds: str, ignored: tuple[str, ...] = ()) -> Callable[[F], F]:
    def register(function: F) -> F:
        entry = Operator(function, inspect.signature(function).parameters, ignored)
        OPERATORS.update(dict.fromkeys(kinds, entry))
        return function

    return register


def choose(what: str, name: str, choices: Mapping[str, T]) -> T:
    if name not in choices:
        raise XlapyError(f"{what} must be one of {', '.join(choices)}, not {name!r}")
    return choices[name]
