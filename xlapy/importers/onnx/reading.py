"""From an ONNX file or message to a `Model`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from attrs import frozen

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.model import Input, Model, Signature
from xlapy.importers.onnx.graph import Functions, Graph, GraphReader, domain_of, opsets_of
from xlapy.importers.onnx.message import ModelFile, read_message
from xlapy.importers.onnx.support import refuse_unsupported
from xlapy.importers.onnx.translation import Translator
from xlapy.importers.onnx.weights import element_of
from xlapy.importers.tracing.entry import placed, trace_model
from xlapy.importers.tracing.tensor import Tensor, require
from xlapy.importers.tracing.tracer import Tracer
from xlapy.ir import Array, Module, TensorType, Type
from xlapy.text.syntax import DeclaredType, Foreign, OpenTensorType


def load_onnx(path: Path) -> Model:
    return from_onnx(*read_message(path))


def from_onnx(message: onnx.ModelProto, file: ModelFile | None = None) -> Model:
    """Without `file`, the message must hold all its weights."""
    path = file.path if file else None
    filename = str(path or "<onnx>")
    with placed(filename):
        opsets = opsets_of(message.opset_import)
        require(message.graph.output, "it has no graph with outputs: it is truncated or not ONNX")
        require(opsets, "it names no opset: it is truncated or not ONNX")
        if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
            problem = f"it uses opset {opsets['']}, and the installed onnx package ends at {newest}"
            raise UnsupportedError(f"{problem}: upgrade it")
        reader = GraphReader(opsets, file)
        graph = reader.graph(message.graph)
        functions = {
            (domain_of(each.domain), each.name, each.overload): reader.function(each)
            for each in message.functions
        }
        refuse_unsupported(graph, functions)
        signature = Signature(
            _inputs(message.graph, graph),
            tuple(_declared_type(each, "output") for each in message.graph.output),
            tuple(each.name for each in message.graph.output),
        )
    build, external = _Source(graph, functions, filename).build, file.external if file else ()
    model = Model(path.stem if path else "", signature, build, external_files=frozenset(external))
    return model.with_static_inputs_found()


@frozen
class _Source:
    graph: Graph
    functions: Functions
    filename: str

    def build(self, types: Sequence[Type], static_values: Mapping[int, Array]) -> Module:
        return Module(trace_model(self.filename, types, self.graph.inputs, self._translate))

    def _translate(self, build: Tracer, inputs: list[Tensor]) -> list[Tensor]:
        results = Translator(build, self.functions, self.filename).run(self.graph, inputs)
        for name, result in zip(self.graph.outputs, results):
            require(isinstance(result, Tensor), f"the output {name!r} is not a tensor")
        return results


def _inputs(message: onnx.GraphProto, graph: Graph) -> tuple[Input, ...]:
    require(len(set(graph.inputs)) == len(graph.inputs), "two inputs have the same name")
    declared, inputs = {each.name: each for each in message.input}, []
    for name in graph.inputs:
        type_ = _declared_type(declared[name], "input")
        if not isinstance(type_, TensorType | OpenTensorType):
            raise XlapyError(f"the input {name!r} has no element type")
        names = tuple(str(x.dim_param) for x in declared[name].type.tensor_type.shape.dim)
        inputs.append(Input(name, type_, dimension_names=names))
    return tuple(inputs)


def _declared_type(value: onnx.ValueInfoProto, role: str) -> DeclaredType:
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    if kind not in (None, "tensor_type"):
        found = str(kind).removesuffix("_type").replace("_", " ")
        raise UnsupportedError(f"the {role} {value.name!r} is of type {found}, not a tensor")
    if not tensor.elem_type:
        return Foreign("tensor")
    try:
        element = element_of(tensor.elem_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"the {role} {value.name!r}: {error}") from None
    if not tensor.HasField("shape"):
        return OpenTensorType(None, element)
    # Some exporters write -1 for an open size.
    sizes = [x.dim_value if x.HasField("dim_value") else -1 for x in tensor.shape.dim]
    if min(sizes, default=0) >= 0:
        return TensorType(sizes, element)
    return OpenTensorType(tuple(None if size < 0 else size for size in sizes), element)
