"""A GraphDef and its functions in one form, in which every edge is a node's name and an index."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from attrs import evolve, frozen
from tensorflow.python.framework import op_def_registry

from xlapy.errors import UnsupportedError
from xlapy.ir import element_type

#: One result of a node, or an argument of a function.
Port: TypeAlias = tuple[str, int]


def port_of(tensor_name: str) -> Port:
    name, _, index = tensor_name.partition(":")
    return name, int(index or 0)


@frozen(eq=False)
class Step:
    """A node."""

    name: str
    op: str
    inputs: tuple[Port, ...]
    #: The nodes that must run first.
    after: tuple[str, ...]
    #: `AttrValue`s, with the op's defaults filled in.
    attributes: Mapping[str, Any]
    #: The `OpDef`. A node that names a function as its op has none.
    definition: Any

    def __str__(self) -> str:
        return f"{self.op} (node {self.name!r})"

    def __getitem__(self, name: str) -> Any:
        """An attribute as a Python value. A list is one of integers."""
        value = self.attributes[name]
        kind = value.WhichOneof("value") or "list"
        if kind == "type":
            return element_type(tf.as_dtype(value.type).as_numpy_dtype)
        held = getattr(value, kind)
        return list(held.i) if kind == "list" else held.decode() if kind == "s" else held

    def functions(self) -> list[str]:
        """The names of those that it calls."""
        if self.definition is None:
            return [self.op]
        named = [x for value in self.attributes.values() for x in (value.func, *value.list.func)]
        return [each.name for each in named if each.name]


@frozen(eq=False)
class Body:
    """A function, or the part of a graph between the tensors that are fed and fetched."""

    steps: Mapping[str, Step]
    parameters: tuple[Port, ...]
    results: tuple[Port, ...]
    #: The nodes that run for their effects.
    effects: tuple[str, ...] = ()
    #: Whether it has `jit_compile=True`, so that TensorFlow itself gives it XLA's meaning.
    is_compiled: bool = False

    def needed(self) -> Iterator[Step]:
        seen = {name for name, _ in self.parameters}
        pending = [*(name for name, _ in self.results), *self.effects]
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                yield (step := self.steps[name])
                pending += [*(source for source, _ in step.inputs), *step.after]

    def giving(self, places: Sequence[int]) -> Body:
        """With only these of its results."""
        return evolve(self, results=tuple(self.results[at] for at in places))

    def passes_on(self, place: int) -> bool:
        """Whether that result is that parameter."""
        port = self.results[place]
        while port[0] in self.steps and self.steps[port[0]].op == "Identity":
            port = self.steps[port[0]].inputs[0]
        return port == self.parameters[place]

    def used(self) -> set[Port]:
        return {*self.results, *(port for step in self.needed() for port in step.inputs)}


class Library:
    """A graph's functions, each read when it is first called."""

    def __init__(self, definition: Any) -> None:
        self.definition = definition
        self._functions = {each.signature.name: each for each in definition.function}
        self._bodies: dict[str, Body] = {}

    def __getitem__(self, name: str) -> Body:
        if name not in self._bodies:
            if name not in self._functions:
                raise UnsupportedError(f"this TensorFlow has no op or function {name!r}")
            self._bodies[name] = self._read(self._functions[name])
        return self._bodies[name]

    def result_count(self, step: Step) -> int:
        if step.definition is None:
            return len(self[step.op].results)
        return sum(count_of(each, step.attributes) for each in step.definition.output_arg)

    def needed(self, body: Body) -> Iterator[Step]:
        """What `body` may run, in its functions too."""
        pending, seen = [body], set()
        while pending:
            for step in pending.pop().needed():
                yield step
                pending += [self[name] for name in step.functions() if name not in seen]
                seen.update(step.functions())

    def _read(self, function: Any) -> Body:
        nodes = {node.name: node for node in function.node_def}

        def port(edge: str) -> Port:
            """An edge in a function is `argument` or `node:output:index`."""
            name, *rest = edge.split(":")
            return (name, self._offset(nodes[name], rest[0]) + int(rest[-1])) if rest else (name, 0)

        signature = function.signature
        return Body(
            steps_of(nodes.values(), port),
            tuple((each.name, 0) for each in signature.input_arg),
            tuple(port(function.ret[each.name]) for each in signature.output_arg),
            tuple(sorted(function.control_ret.values())),
            "_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b,
        )

    def _offset(self, node: Any, output: str) -> int:
        callee = self._functions.get(node.op)
        definition = callee.signature if callee else op_def_registry.get(node.op)
        offset = 0
        for each in definition.output_arg if definition else ():
            if each.name == output:
                break
            offset += count_of(each, _attributes(node, definition))
        return offset


def count_of(argument: Any, attributes: Mapping[str, Any]) -> int:
    """How many tensors an op's argument stands for."""
    if argument.number_attr:
        return int(attributes[argument.number_attr].i)
    return len(attributes[argument.type_list_attr].list.type) if argument.type_list_attr else 1


def steps_of(nodes: Iterable[Any], port: Any = port_of) -> dict[str, Step]:
    steps = {}
    for node in nodes:
        definition = op_def_registry.get(node.op)
        inputs = tuple(port(edge) for edge in node.input if not edge.startswith("^"))
        after = tuple(edge[1:] for edge in node.input if edge.startswith("^"))
        attributes = _attributes(node, definition)
        steps[node.name] = Step(node.name, node.op, inputs, after, attributes, definition)
    return steps


def _attributes(node: Any, definition: Any) -> dict[str, Any]:
    """Only those that the op declares: the others are hints, such as the shapes at export."""
    declared = definition.attr if definition else ()
    return {x.name: node.attr.get(x.name, x.default_value) for x in declared}
