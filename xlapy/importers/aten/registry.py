"""How an ATen op's function is declared and called.

It takes the schema's positional arguments by position, with their defaults filled in, and those
keyword-only ones that it names. It gives a tensor, or a sequence for several results. Each is
then converted to the type that PyTorch gives it, so narrow floats may be computed in f32.

A SymInt is an int or an open `Size`. A Scalar may also be a tensor of rank 0.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from attrs import frozen

from xlapy.errors import UnsupportedError
from xlapy.importers.aten.elements import element_of
from xlapy.importers.tracing.tensor import Tensor
from xlapy.importers.tracing.tracer import Tracer
from xlapy.ir import ElementType, TensorType

F = TypeVar("F", bound=Callable[..., Any])


class StorageError(UnsupportedError):
    """An op needs more of a tensor's storage than its values, so it cannot fall back alone."""


@frozen
class Call:
    """Given to a function that has a parameter named `node`."""

    build: Tracer
    fx: torch.fx.Node
    #: The size that a SymInt of a fake tensor, or a scalar of the graph, stands for.
    size: Callable[[Any], int]
    #: Builds a subgraph on the given arguments.
    run: Callable[[torch.fx.GraphModule, Sequence[Any]], list[Any]]
    #: What an earlier node of the same graph gave.
    value_of: Callable[[torch.fx.Node], Any]

    @property
    def fakes(self) -> Sequence[Any]:
        """What PyTorch knows of each result."""
        fake = self.fx.meta.get("val")
        return fake if isinstance(fake, tuple | list) else [fake]

    @property
    def element(self) -> ElementType:
        """Of the first result. It follows PyTorch's type promotion."""
        return element_of(self.fakes[0].dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(self.size, self.fakes[0].shape))

    @property
    def results(self) -> list[Any]:
        """The `TensorType` of each result, or None for one that is no tensor."""
        return [
            TensorType(map(self.size, each.shape), element_of(each.dtype))
            if isinstance(each, torch.Tensor)
            else None
            for each in self.fakes
        ]

    def wants(self, result: int) -> bool:
        """Whether anything reads this one of several results."""
        return any(user.args[1:] == (result,) and user.users for user in self.fx.users)

    def constant(self, value: Any, element: ElementType | None = None) -> Tensor:
        """By default in the first result's type. A tensor is converted."""
        element = element or self.element
        if isinstance(value, Tensor):
            return value.to(element)
        return Tensor(self.build, self.build.constant(value, element))


@frozen
class Operator:
    function: Callable[..., Any]
    parameters: frozenset[str]
    #: The module that registered it, which need not be the one that defines its function.
    family: str


#: By names such as "add", "add.Tensor", "prims.iota" and "higher_order.cond".
OPERATORS: dict[str, Operator] = {}


def aten(*names: str) -> Callable[[F], F]:
    """A name with no overload stands for all that write to no argument."""

    def register(function: F) -> F:
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        module = next(x.f_globals["__name__"] for x in frames if x.f_code.co_name == "<module>")
        parameters = frozenset(inspect.signature(function).parameters)
        entry = Operator(function, parameters, module.rpartition(".")[2])
        for name in names:
            assert name not in OPERATORS, f"{name} has two functions"
            OPERATORS[name] = entry
        return function

    return register


def name_of(target: Any) -> str:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(target) if isinstance(target, torch._ops.OpOverload) else target.__name__


def op_in(node: torch.fx.Node) -> Any:
    """The op that the user called. PyTorch wraps one that writes, or has effects, in another."""
    return next((x for x in node.args if isinstance(x, torch._ops.OpOverload)), node.target)


def operator_for(target: Any) -> Operator | None:
    name = name_of(target).removeprefix("aten.")
    if not isinstance(target, torch._ops.OpOverload):
        return OPERATORS.get(name) if name.startswith("higher_order.") else None
    if name in OPERATORS or target._schema.is_mutable:
        return OPERATORS.get(name)
    return OPERATORS.get(name.rpartition(".")[0])
