"""Models from a `tf.function`, a concrete function or a Keras model."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from attrs import evolve

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.model import Model
from xlapy.importers.tensorflow.bridge import Computation, declared_types, model_of
from xlapy.importers.tensorflow.graphs import Body, Library, port_of, steps_of
from xlapy.importers.tensorflow.order import in_source_order
from xlapy.importers.tensorflow.replay import Graph
from xlapy.importers.tensorflow.translation import explained
from xlapy.importers.tensorflow.variables import read_variables
from xlapy.importers.tensorflow.weights import LARGEST_LITERAL


def from_tensorflow(source: Any, *specs: Any) -> Model:
    """`specs` are `tf.TensorSpec`s, or examples, for a source that does not declare its inputs."""
    name = getattr(source, "__name__", None) or getattr(source, "name", "")
    name = name.decode() if isinstance(name, bytes) else str(name)
    origin = f"the TensorFlow model {name!r}"
    with explained(origin):
        given = tf.nest.map_structure(_spec_of, specs)
        if any(base.__module__.startswith(("keras.", "tf_keras.")) for base in type(source).mro()):
            computation = _keras_computation(source, given, origin)
        else:
            computation = _computation_of(_concrete(source, given, origin), origin)
    _refuse_writes(computation)
    return model_of(computation, name)


def _refuse_writes(computation: Computation) -> None:
    """The program around the model could read the variable. Only Keras reads Keras's seeds."""
    for handle in computation.assigned_variables():
        name = computation.graph.weights.variable_name(handle)
        if "seed_generator" not in name:
            which = " that it reads" * (handle in read_variables(computation.trace()))
            problem = f"it assigns to a variable{which}, {name!r}, and variables become constants"
            raise UnsupportedError(f"{computation.origin}: {problem}")


def _computation_of(concrete: Any, origin: str) -> Computation:
    """The inputs are the tensors among a concrete function's arguments, however they nest."""
    structure = concrete.structured_input_signature
    positional, named = structure
    leaves = [
        *(pair for i, each in enumerate(positional) for pair in _leaves(each, f"arg{i}")),
        *_leaves(named, ""),
    ]
    is_input = [isinstance(leaf, tf.TypeSpec) for _, leaf in leaves]

    def call(*tensors: Any) -> list[Any]:
        supply = iter(tensors)
        flat = [next(supply) if taken else leaf for (_, leaf), taken in zip(leaves, is_input)]
        arguments, keywords = tf.nest.pack_sequence_as(structure, flat)
        results = tf.nest.flatten(concrete(*arguments, **keywords))
        return [each for each in results if each is not None]

    inputs = [pair for pair, taken in zip(leaves, is_input) if taken]
    # An argument's own name is better than its place, unless the members of one all share it.
    own = [getattr(spec, "name", None) for _, spec in inputs]
    inputs = [(n if n and own.count(n) == 1 else path, s) for n, (path, s) in zip(own, inputs)]
    outputs = [pair for pair in _leaves(concrete.structured_outputs, "") if pair[1] is not None]
    outputs = [(_output_name(path, index), spec) for index, (path, spec) in enumerate(outputs)]
    declared_types(origin, inputs, outputs)
    traced = tf.function(call, autograph=False).get_concrete_function(*[x for _, x in inputs])
    return in_source_order(
        Computation(origin, *_read(traced, origin), tuple(inputs), tuple(outputs))
    )


def _read(traced: Any, origin: str) -> tuple[Graph, Body]:
    """A concrete function's graph. The variables and tensors that it closes over are read now."""
    definition = traced.graph.as_graph_def()
    graph, steps = Graph(Library(definition.library)), steps_of(definition.node)
    variables = {variable.handle.ref(): variable for variable in traced.variables}
    count = len(traced.inputs) - len(traced.captured_inputs)
    for captured, inner in zip(traced.captured_inputs, traced.inputs[count:]):
        holder = variables.get(captured.ref(), captured)
        if holder.dtype in (tf.resource, tf.string, tf.variant):
            what = "a lookup table or the like" if holder.dtype == tf.resource else "such a tensor"
            problem = f"it holds a {holder.dtype.name} ({what}), which XLA cannot compile"
            raise UnsupportedError(f"{origin}: {problem}")
        # A small constant may be a shape, which XLA must see.
        is_literal = holder is captured and captured.shape.num_elements() <= LARGEST_LITERAL
        value = np.array(holder.numpy()) if is_literal else graph.weights.add(holder)
        graph.state[steps[inner.op.name]] = value
    parameters = tuple(port_of(each.name) for each in traced.inputs[:count])
    results = tuple(port_of(each.name) for each in traced.outputs)
    effects = tuple(op.name for op in traced.graph.control_outputs)
    return graph, Body(steps, parameters, results, effects)


def _output_name(path: str, index: int) -> str:
    """As in a SavedModel's signature."""
    return f"output_{index}" if not path or path[0].isdigit() else path


def _leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted path, in the order of `tf.nest.flatten`."""
    if not tf.nest.is_nested(tree):
        yield path, tree
        return
    if isinstance(tree, Mapping):
        members = [(key, tree[key]) for key in sorted(tree)]
    elif isinstance(tree, list | tuple):
        members = list(zip(getattr(tree, "_fields", range(len(tree))), tree))
    else:
        members = list(enumerate(tf.nest.flatten(tree)))
    for key, member in members:
        yield from _leaves(member, f"{path}.{key}" if path else str(key))


def _spec_of(example: Any) -> Any:
    if isinstance(example, tf.TypeSpec) or not hasattr(example, "shape"):
        return example
    return tf.TensorSpec(example.shape, example.dtype)


def _concrete(source: Any, specs: tuple[Any, ...], origin: str) -> Any:
    if hasattr(source, "structured_input_signature"):
        return source
    if not hasattr(source, "get_concrete_function"):
        kinds = "a tf.function, a concrete function or a Keras model"
        raise XlapyError(f"expected {kinds}, not a {type(source).__name__}")
    if not specs and source.input_signature is None:
        parameters = inspect.signature(source.python_function).parameters.values()
        if any(each.default is each.empty for each in parameters):
            advice = "give it an input_signature, or pass its get_concrete_function(...)"
            raise XlapyError(f"{origin} does not declare its inputs: {advice}")
    return source.get_concrete_function(*specs)


def _keras_computation(model: Any, specs: tuple[Any, ...], origin: str) -> Computation:
    import keras

    if (backend := keras.backend.backend()) != "tensorflow":
        raise UnsupportedError(f"{origin} uses Keras on {backend}: set KERAS_BACKEND=tensorflow")
    if not specs:
        if not getattr(model, "inputs", None):
            advice = "start it with keras.Input, or call from_tensorflow(model, spec)"
            raise XlapyError(f"{origin} does not declare its inputs: {advice}")
        declared = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        specs = (
            tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), declared),
        )

    @tf.function  # type: ignore[untyped-decorator]
    def infer(*inputs: Any) -> Any:
        results = model(*inputs, training=False)
        return tuple(results) if isinstance(results, list) else results

    computation = _computation_of(infer.get_concrete_function(*specs), origin)
    names = getattr(model, "output_names", None) or ()
    if len(set(names)) != len(computation.outputs) or isinstance(model.output, Mapping):
        return computation
    outputs = tuple((name, spec) for name, (_, spec) in zip(names, computation.outputs))
    return evolve(computation, outputs=outputs)
