"""An ONNX graph as plain values, so that the file's message can be freed once it is read."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from attrs import field, frozen

from xlapy.errors import XlapyError
from xlapy.importers.onnx.message import ModelFile
from xlapy.importers.onnx.weights import read_sparse_tensor, read_tensor
from xlapy.ir import Array


@frozen
class Reference:
    """In a function's body, an attribute that takes the value of one of the caller's."""

    name: str


@frozen(eq=False)
class Operation:
    """One ONNX node. An input or output that is left out has the empty name."""

    domain: str
    kind: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    #: The `AttributeProto.AttributeType` of each attribute.
    attribute_types: Mapping[str, int]
    #: The version of `domain` in force, or 0 if the model imports none.
    opset: int
    overload: str = ""

    @property
    def function_key(self) -> tuple[str, str, str]:
        return self.domain, self.kind, self.overload

    @property
    def full_kind(self) -> str:
        return f"{self.domain}.{self.kind}" if self.domain else self.kind

    @property
    def label(self) -> str:
        output = next(iter(self.outputs), "")
        return f"node {self.name!r}" if self.name else f"the node that gives {output!r}"

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]


@frozen(eq=False)
class Graph:
    """A graph or a function's body, with its operations in an order that can run."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operations: tuple[Operation, ...]
    constants: Mapping[str, Array] = field(factory=dict)
    #: A function's attribute values for callers that give none.
    defaults: Mapping[str, Any] = field(factory=dict)

    def walk(self) -> Iterator[Operation]:
        pending = [self]
        while pending:
            for operation in pending.pop().operations:
                yield operation
                pending.extend(operation.subgraphs)


#: A model's own functions, by `Operation.function_key`.
Functions: TypeAlias = Mapping[tuple[str, str, str], Graph]


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in imports}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


@frozen
class GraphReader:
    opsets: Mapping[str, int]
    #: The model's file, if it came from one.
    file: ModelFile | None = None

    def graph(self, graph: onnx.GraphProto) -> Graph:
        constants = {each.name: read_tensor(each, self.file) for each in graph.initializer}
        for sparse in graph.sparse_initializer:
            constants[sparse.values.name] = read_sparse_tensor(sparse, self.file)
        # Old exporters list every weight as an input too.
        inputs = tuple(each.name for each in graph.input if each.name not in constants)
        outputs = tuple(each.name for each in graph.output)
        return Graph(inputs, outputs, self._operations(graph.node), constants)

    def function(self, function: onnx.FunctionProto) -> Graph:
        reader = GraphReader({**self.opsets, **opsets_of(function.opset_import)}, self.file)
        defaults = {each.name: reader.attribute(each) for each in function.attribute_proto}
        operations = reader._operations(function.node)
        return Graph(tuple(function.input), tuple(function.output), operations, {}, defaults)

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        return self._plain(onnx.helper.get_attribute_value(attribute))

    def _plain(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._plain, value))
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        if isinstance(value, onnx.TensorProto):
            return read_tensor(value, self.file)
        if isinstance(value, onnx.SparseTensorProto):
            return read_sparse_tensor(value, self.file)
        return self.graph(value) if isinstance(value, onnx.GraphProto) else value

    def _operations(self, nodes: Iterable[onnx.NodeProto]) -> tuple[Operation, ...]:
        return _in_order([self._operation(node) for node in nodes])

    def _operation(self, node: onnx.NodeProto) -> Operation:
        domain = domain_of(node.domain)
        return Operation(
            domain,
            node.op_type,
            node.name,
            tuple(node.input),
            tuple(node.output),
            {each.name: self.attribute(each) for each in node.attribute},
            {each.name: each.type for each in node.attribute},
            self.opsets.get(domain, 0),
            node.overload,
        )


def _names_read(operation: Operation) -> set[str]:
    names = set(operation.inputs)
    for graph in operation.subgraphs:
        read = set(graph.outputs).union(*map(_names_read, graph.operations))
        made = [name for inner in graph.operations for name in inner.outputs]
        names |= read - {*graph.inputs, *graph.constants, *made}
    return names


def _in_order(operations: Sequence[Operation]) -> tuple[Operation, ...]:
    """The format asks for sorted nodes, but graph editors often leave them unsorted."""
    producers: dict[str, int] = {}
    for index, operation in enumerate(operations):
        for name in filter(None, operation.outputs):
            if producers.setdefault(name, index) != index:
                raise XlapyError(f"the value {name!r} is the output of two nodes")
    waits = [{producers[name] for name in _names_read(x) if name in producers} for x in operations]
    users: list[list[int]] = [[] for _ in operations]
    for index, sources in enumerate(waits):
        for source in sources:
            users[source].append(index)
    ready, ordered = [index for index, sources in enumerate(waits) if not sources], []
    while ready:
        ordered.append(operations[index := heapq.heappop(ready)])
        for user in users[index]:
            waits[user].remove(index)
            if not waits[user]:
                heapq.heappush(ready, user)
    for operation, sources in zip(operations, waits):
        if sources:
            raise XlapyError(f"{operation.label} waits on a cycle in the graph")
    return tuple(ordered)
