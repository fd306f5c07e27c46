"""What the ONNX standard says of an operator: its signature, defaults and function body."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import onnx

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.onnx.graph import Graph, GraphReader, Operation
from xlapy.importers.onnx.weights import code_of
from xlapy.importers.tracing.tensor import Tensor, require
from xlapy.ir.sizes import is_open

#: An `onnx.defs.OpSchema`, whose type stubs leave out the function bodies.
OpSchema: TypeAlias = Any
#: ONNX Runtime's optimizer writes these into the default domain, whatever the model's opset.
#: Each has the signature of a standard operator, from the opset that brought that.
RUNTIME_OPERATORS = {
    "LayerNormalization": ("LayerNormalization", 17),
    "SimplifiedLayerNormalization": ("RMSNormalization", 23),
}


@lru_cache(maxsize=4096)
def find_schema(domain: str, kind: str, opset: int) -> OpSchema | None:
    if not domain and kind in RUNTIME_OPERATORS:
        kind, first_opset = RUNTIME_OPERATORS[kind]
        opset = max(opset, first_opset)
    try:
        return onnx.defs.get_schema(kind, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def has_body(schema: OpSchema) -> bool:
    """Whether it is defined by other operators, in a way that needs no graph from the caller."""
    takes_graph = any(
        each.type == onnx.defs.OpSchema.AttrType.GRAPH for each in schema.attributes.values()
    )
    return bool(schema.has_function or schema.has_context_dependent_function) and not takes_graph


def rounds_once(schema: OpSchema) -> bool:
    """Whether its body runs in f32 for narrow floats, so that no step inside it overflows.

    The operators whose outputs have types of their own state a precision for each step.
    """
    return all(output.type_str == schema.inputs[0].type_str for output in schema.outputs)


@lru_cache(maxsize=4096)
def default_attributes(schema: OpSchema) -> dict[str, Any]:
    given = {name: each.default_value for name, each in schema.attributes.items()}
    return {name: GraphReader({}).attribute(value) for name, value in given.items() if value.type}


def check_signature(operation: Operation, schema: OpSchema, attributes: Mapping[str, Any]) -> None:
    given, types = tuple(map(bool, operation.inputs)), tuple(operation.attribute_types.items())
    _check(schema, operation.opset, given, len(operation.outputs), tuple(attributes), types)


@lru_cache(maxsize=4096)
def _check(
    schema: OpSchema,
    opset: int,
    given_inputs: tuple[bool, ...],
    output_count: int,
    attributes: tuple[str, ...],
    attribute_types: tuple[tuple[str, int], ...],
) -> None:
    """A schema is slow to read, and a model repeats a few signatures thousands of times."""
    for what, count, low, high in (
        ("inputs", len(given_inputs), schema.min_input, schema.max_input),
        ("outputs", output_count, schema.min_output, schema.max_output),
    ):
        require(count >= low, f"it has {count} {what} and needs at least {low}")
        require(count <= high, f"it has {count} {what} and takes at most {high}")
    for formal, is_given in zip(schema.inputs, given_inputs):
        optional = formal.option == onnx.defs.OpSchema.FormalParameterOption.Optional
        require(is_given or optional, f"its input {formal.name} is missing")
    declared = schema.attributes
    for name, formal_attribute in declared.items():
        require(
            name in attributes or not formal_attribute.required, f"it needs the attribute {name}"
        )
    for name, kind in attribute_types:
        require(name in declared, f"it has no attribute {name!r} in opset {opset}")
        expected = declared[name].type
        require(kind == int(expected), f"the attribute {name} must be of type {expected.name}")


def body_of(
    operation: Operation, schema: OpSchema, attributes: Mapping[str, Any], inputs: Sequence[Any]
) -> Graph:
    """The standard's definition of the operator, for these attributes and input types."""
    if schema.has_function:
        version = _nearest(schema.function_opset_versions, operation.opset)
        data = schema.get_function_with_opset_version(version)
    else:
        node = onnx.helper.make_node(operation.kind, operation.inputs, operation.outputs)
        for name, value in attributes.items():
            kind: Any = int(schema.attributes[name].type)
            node.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
        types = [_type_proto(each).SerializeToString() for each in inputs]
        version = _nearest(schema.context_dependent_function_opset_versions, operation.opset)
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except (
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
            RuntimeError,
        ) as error:
            raise XlapyError(str(error)) from None
    if not data:
        raise UnsupportedError("ONNX does not define it for these attributes and input types")
    return _read_body(data, version)


@lru_cache(maxsize=256)
def _read_body(data: bytes, opset: int) -> Graph:
    return GraphReader({"": opset}).function(onnx.FunctionProto.FromString(data))


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_proto(value: Any) -> onnx.TypeProto:
    if isinstance(value, Tensor):
        shape = [None if is_open(size) else int(size) for size in value.shape]
        return onnx.helper.make_tensor_type_proto(code_of(value.element), shape)
    return onnx.TypeProto()
