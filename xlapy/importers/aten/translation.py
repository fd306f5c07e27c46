"""Walks a functional ATen graph, and builds each node by its op's function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule, Node

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.aten.elements import array_of, element_of
from xlapy.importers.aten.locations import location_of
from xlapy.importers.aten.registry import (
    Call,
    Operator,
    StorageError,
    name_of,
    op_in,
    operator_for,
)
from xlapy.importers.aten.sizes import ARITHMETIC, Bindings, calculate, element_of_number
from xlapy.importers.model import Input, Model, Signature
from xlapy.importers.trace import NotKnownError
from xlapy.importers.tracing.entry import trace_model
from xlapy.importers.tracing.tensor import Tensor
from xlapy.importers.tracing.tracer import Tracer
from xlapy.ir import Array, Location, Module, TensorType, Type
from xlapy.text.syntax import DeclaredType, OpenTensorType

#: Builds a node that we lack, from its arguments, its keywords and the reason.
Fallback: TypeAlias = Callable[[Call, Sequence[Any], Mapping[str, Any], str], Any]

#: Keywords that the result's type already shows, or that cannot change a value.
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
#: Integer arguments that are a place along an axis, and not its length.
_POSITIONS = {"start", "end", "index"}
_INTEGERS = {"int", "Optional[int]", "List[int]", "Optional[List[int]]"}


class Translator:
    """A value is a `Tensor`, a number, a subgraph, None, or a sequence of those."""

    def __init__(self, build: Tracer, name: str, fallback: Fallback | None = None) -> None:
        self.build, self._name, self._fallback = build, name, fallback
        self.bindings = Bindings()

    def run(
        self, graph: GraphModule, arguments: Sequence[Any], wanted: Sequence[Node] | None = None
    ) -> list[Any]:
        """The values of the wanted nodes: by default the graph's results, flat."""
        values = dict(zip(placeholders(graph), arguments, strict=True))
        self._bind_arguments(values)
        outer, symbols = self.build.location, self.build.frame.trace.symbols
        for node in graph.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(graph)
                is_tensor = isinstance(held, torch.Tensor)
                values[node] = self.tensor(array_of(held)) if is_tensor else held
            elif node.op == "call_function":
                self.build.location = location_of(node, self._name)
                symbols.move_to(self.build.location)
                try:
                    values[node] = self._node(node, values.__getitem__)
                except XlapyError as error:
                    error.add_note(f"in {name_of(op_in(node))}, at {self.build.location}")
                    raise
                finally:
                    self.build.location = outer
        symbols.move_to(outer)
        results = results_of(graph) if wanted is None else wanted
        return [values[x] if isinstance(x, Node) else x for x in results]

    def tensor(self, value: Any) -> Tensor:
        """Of an array, or of a number of the graph."""
        return (
            value if isinstance(value, Tensor) else Tensor(self.build, self.build.constant(value))
        )

    def _bind_arguments(self, values: dict[Node, Any]) -> None:
        """Tensors go first, since a SymInt argument mostly repeats one of their sizes."""
        fakes = {node: node.meta.get("val") for node in values}
        for node in sorted(values, key=lambda x: not isinstance(fakes[x], torch.Tensor)):
            fake = fakes[node]
            if isinstance(fake, torch.SymInt) and self.bindings.gives(fake.node.expr):
                values[node] = self.bindings.size(fake)
            elif values[node] is not None:
                self.bindings.bind(fake, values[node])

    def _run_region(self, graph: GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """With bindings of its own: a size that is read inside a region ends with it."""
        return Translator(self.build, self._name, self._fallback).run(graph, arguments)

    def _node(self, node: Node, look_up: Callable[[Node], Any]) -> Any:
        arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), look_up)
        call = Call(self.build, node, self.bindings.size, self._run_region, look_up)
        if node.target is operator.getitem:
            return arguments[0][arguments[1]]
        fake = node.meta.get("val")
        if name_of(node.target) in ARITHMETIC:
            return calculate(self.build, name_of(node.target), arguments, fake)
        try:
            if not (found := operator_for(node.target)):
                raise UnsupportedError("xlapy has no translation of it")
            return self._conformed(self._apply(found, call, arguments, keywords), fake)
        except UnsupportedError as error:
            if not self._fallback or isinstance(error, NotKnownError | StorageError):
                raise
            return self._conformed(self._fallback(call, arguments, keywords, str(error)), fake)

    def _apply(
        self, found: Operator, call: Call, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        context = {"node": call} if "node" in found.parameters else {}
        if not isinstance(target := call.fx.target, torch._ops.OpOverload):
            return found.function(*arguments, **keywords, **context)
        positional, named = [], {}
        for at, (name, kind, default, is_keyword) in enumerate(_schema(target)):
            value = arguments[at] if at < len(arguments) else keywords.get(name, default)
            if kind in _INTEGERS:
                value = self._as_sizes(value, is_position=name in _POSITIONS)
            if not is_keyword:
                positional.append(value)
            elif name in found.parameters:
                named[name] = value
            elif name not in _PLACEMENT and (isinstance(value, Tensor) or value != default):
                # Passing over an argument could give a wrong value.
                raise UnsupportedError(f"its argument {name} is not supported")
        return found.function(*positional, **named, **context)

    def _as_sizes(self, value: Any, *, is_position: bool) -> Any:
        if isinstance(value, list | tuple):
            return [self.bindings.size(each) for each in value]
        return self.bindings.size(value, is_position=is_position)

    def _conformed(self, result: Any, fake: Any) -> Any:
        """In the types that PyTorch gives it. Its sizes from data get their symbols."""
        if isinstance(fake, tuple | list) and result is not None:
            return [self._conformed(*pair) for pair in zip(result, fake, strict=True)]
        if isinstance(fake, torch.Tensor) and result is not None:
            if fake.layout != torch.strided:
                raise UnsupportedError(f"tensors of {fake.layout} are not supported")
            fixed = [x for x in zip(result.shape, fake.shape) if type(x[0]) is type(x[1]) is int]
            if result.rank != fake.ndim or any(ours != theirs for ours, theirs in fixed):
                raise XlapyError(f"it gives {list(result.shape)}, not {list(fake.shape)}")
            result = result.to(element_of(fake.dtype))
        if result is not None:
            self.bindings.bind(fake, result)
        return result


@cache
def _schema(op: torch._ops.OpOverload) -> list[tuple[str, str, Any, bool]]:
    """Each argument's name, type and default, and whether it is keyword-only."""
    return [(x.name, str(x.type), x.default_value, x.kwarg_only) for x in op._schema.arguments]


def placeholders(graph: GraphModule) -> list[Node]:
    return list(graph.graph.find_nodes(op="placeholder"))


def results_of(graph: GraphModule) -> list[Any]:
    """Nodes, and the numbers and Nones among them."""
    return list(torch.utils._pytree.tree_leaves(graph.graph.output_node().args[0]))


def missing_ops(graph: GraphModule) -> Iterator[Node]:
    """The nodes, in subgraphs too, whose ops have no function."""
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if node.op != "call_function" or node.target is operator.getitem:
                continue
            is_known = operator_for(node.target) and operator_for(op_in(node))
            if not (is_known or name_of(node.target) in ARITHMETIC):
                yield node


def refuse_unsupported(graph: GraphModule, name: str) -> None:
    """Name every op that has no translation, in one message."""
    refuse_ops((name_of(op_in(node)), location_of(node, name)) for node in missing_ops(graph))


def refuse_ops(uses: Iterable[tuple[str, Location]]) -> None:
    missing: dict[str, dict[str, None]] = {}
    for op, location in uses:
        missing.setdefault(op, {})[str(location)] = None
    lines = [
        f"  {op}: {', '.join(list(places)[:3])}"
        + f" and {len(places) - 3} more" * (len(places) > 3)
        for op, places in sorted(missing.items())
    ]
    if lines:
        raise UnsupportedError("\n".join(["these PyTorch ops are not supported:", *lines]))


def declared_type(fake: Any) -> DeclaredType:
    """A number is a tensor of rank 0."""
    if not isinstance(fake, torch.Tensor):
        return TensorType((), element_of_number(fake))
    shape = tuple(int(x) if _expression(x).isdigit() else None for x in fake.shape)
    kind: Any = OpenTensorType if None in shape else TensorType
    return kind(shape, element_of(fake.dtype))  # type: ignore[no-any-return]


def _expression(size: Any) -> str:
    return str(size.node.expr if isinstance(size, torch.SymInt) else size)


def input_for(fake: Any, name: str) -> Input:
    """Axes that have one expression have one name, and so one open size."""
    sizes = map(_expression, fake.shape if isinstance(fake, torch.Tensor) else ())
    names = tuple("" if size.isdigit() else size for size in sizes)
    return Input(name, declared_type(fake), dimension_names=names)


def model_from(
    name: str,
    signature: Signature,
    body: Callable[..., Sequence[Any]],
    fallback: Fallback | None = None,
) -> Model:
    """`body(translator, *inputs)` gives the results: tensors, and numbers of the graph."""
    names = [each.name for each in signature.inputs]

    def translate(build: Tracer, inputs: list[Tensor]) -> list[Tensor]:
        translator = Translator(build, name, fallback)
        return list(map(translator.tensor, body(translator, *inputs)))

    def build(types: tuple[Type, ...], _: Mapping[int, Array]) -> Module:
        return Module(
            trace_model(name, types, names, translate), output_names=signature.output_names
        )

    return Model(name, signature, build)
