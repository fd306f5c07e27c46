"""Makes a `Model` of a TensorFlow computation.

A graph of fixed shapes goes through TensorFlow's own XLA bridge whole. One whose sizes are open, or
come from data, is translated node by node.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import tensorflow as tf
from attrs import frozen

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.model import Input, Model, Signature
from xlapy.importers.tensorflow.control_flow import Unusable, usable
from xlapy.importers.tensorflow.graphs import Body, Library
from xlapy.importers.tensorflow.markers import Markers
from xlapy.importers.tensorflow.nodes import NodeTranslator
from xlapy.importers.tensorflow.parsers import Examples
from xlapy.importers.tensorflow.replay import Graph, Replay
from xlapy.importers.tensorflow.strings import Strings
from xlapy.importers.tensorflow.translation import ComputedShapeError, explained, translate
from xlapy.importers.tensorflow.variables import is_write, written_variables
from xlapy.importers.trace import current_trace
from xlapy.importers.tracing.tensor import Tensor
from xlapy.importers.tracing.tracer import Tracer
from xlapy.ir import Array, Builder, Function, Module, TensorType, Type, Value, element_type
from xlapy.ir.ops.sizes import map_sizes, open_sizes_in
from xlapy.ir.sizes import is_open
from xlapy.passes import eliminate_dead_code, flatten_tuples
from xlapy.text.syntax import DeclaredType, OpenTensorType

#: An integer input with more elements is data, and never a shape.
_MAX_SHAPE_ELEMENTS = 32


@frozen
class Computation:
    """`body` takes a tensor for each of `inputs`, and gives one for each of `outputs`."""

    #: Where it came from, for messages.
    origin: str
    graph: Graph
    body: Body
    #: Each is a name and a `tf.TensorSpec`.
    inputs: tuple[tuple[str, Any], ...]
    outputs: tuple[tuple[str, Any], ...]
    #: If so, `body` takes serialized examples instead, and `inputs` are their features.
    takes_examples: bool = False

    def run(self, markers: Markers, *tensors: Any) -> list[Any]:
        if not self.takes_examples:
            return self.replay(markers, *tensors)
        given = {key: tensor for (key, _), tensor in zip(self.inputs, tensors)}
        unread = Unusable(("it reads a feature that is no input",))
        return self.replay(markers, Examples(lambda key, _: given.get(key, unread)))

    def replay(self, markers: Markers, *arguments: Any) -> list[Any]:
        """The results of `body`, with codes for strings."""
        try:
            results = list(map(usable, Replay(self.graph, markers).call(self.body, *arguments)))
        except UnsupportedError as error:
            raise UnsupportedError(f"{self.origin}: {error}") from None
        for (name, _), result in zip(self.outputs, results):
            if not (isinstance(result, Strings) or tf.is_tensor(result)):
                raise UnsupportedError(f"{self.origin}: XLA cannot compile the output {name!r}")
        return [each.codes if isinstance(each, Strings) else each for each in results]

    def trace(self) -> Any:
        """A concrete function for the declared inputs, to be studied and never run."""
        with explained(self.origin):
            function = tf.function(partial(self.run, Markers(self.origin)), autograph=False)
            return function.get_concrete_function(*[spec for _, spec in self.inputs])

    def assigned_variables(self) -> set[Any]:
        """References to their handles."""
        if not any(is_write(step.op) for step in self.graph.library.needed(self.body)):
            return set()
        return written_variables(self.trace())


def model_of(computation: Computation, name: str) -> Model:
    """Translation waits until the shapes are known."""
    inputs, outputs = declared_types(computation.origin, computation.inputs, computation.outputs)
    named = tuple(Input(label, type_) for (label, _), type_ in zip(computation.inputs, inputs))
    signature = Signature(named, outputs, tuple(label for label, _ in computation.outputs))
    return Model(name, signature, _Source(computation, name).build).with_static_inputs_found()


def declared_types(
    origin: str, inputs: Sequence[tuple[str, Any]], outputs: Sequence[tuple[str, Any]]
) -> list[tuple[DeclaredType, ...]]:
    """Those of the inputs, and those of the outputs. It refuses what xlapy cannot hold."""
    return [
        tuple(_declared_type(spec, f"{role} {label!r} of {origin}") for label, spec in specs)
        for role, specs in (("input", inputs), ("output", outputs))
    ]


def _declared_type(spec: Any, what: str) -> DeclaredType:
    if not isinstance(spec, tf.TensorSpec | tf.Tensor):
        raise UnsupportedError(f"{what} is a {type(spec).__name__}, and xlapy takes dense tensors")
    if spec.dtype in (tf.string, tf.resource, tf.variant) or spec.dtype.is_quantized:
        raise UnsupportedError(f"{what} is a {spec.dtype.name} tensor, which xlapy cannot hold")
    element = element_type(spec.dtype.as_numpy_dtype)
    if spec.shape.is_fully_defined():
        return TensorType(spec.shape.as_list(), element)
    return OpenTensorType(None if spec.shape.rank is None else tuple(spec.shape.as_list()), element)


@frozen(eq=False)
class _Source:
    computation: Computation
    name: str

    def build(self, types: tuple[Type, ...], _: Mapping[int, Array]) -> Module:
        tensors, trace = cast(tuple[TensorType, ...], types), current_trace()
        failure = None
        if not open_sizes_in(types):
            try:
                return self._whole(tensors, {})
            except XlapyError as error:  # XLA fails in many ways on a size from data.
                failure = error
        try:
            module = self._by_nodes(tensors)
        except UnsupportedError as error:
            if trace.symbols.from_data:
                raise
            return self._whole_instead(tensors, error)
        is_explained = isinstance(failure, UnsupportedError) or trace.symbols.from_data
        if failure and not (is_explained or trace.compiled_in):
            raise failure
        return module

    def _whole_instead(self, types: tuple[TensorType, ...], refusal: UnsupportedError) -> Module:
        """For one shape, and with the node that refused as the reason."""
        trace = current_trace()
        trace.symbols.move_to(getattr(refusal, "location", self.computation.origin))
        types = map_sizes(types, int)
        with suppress(ComputedShapeError):
            return self._whole(types, {})
        # XLA does not say which input it needs to know, so all that could be a shape count.
        integers = [at for at, each in enumerate(types) if each.element.is_integer]
        shapes = [at for at in integers if types[at].size <= _MAX_SHAPE_ELEMENTS]
        try:
            return self._whole(types, {at: trace.compile_in(at) for at in shapes})
        except ComputedShapeError as error:
            raise UnsupportedError(f"{refusal}, but a shape depends on computed data") from error

    def _whole(self, types: Sequence[TensorType], known: Mapping[int, Array]) -> Module:
        computation, build = self.computation, Builder()
        markers = Markers(computation.origin)
        made = translate(computation.origin, partial(computation.run, markers), types, known)
        arguments = self._arguments(build, types, made.captured)
        results = build.inline(flatten_tuples(markers.resolve(made.function)), *arguments)
        assigned = {arguments[at]: made.captured[at - len(types)] for at in made.assigned}
        return self._module(build.finish(*results[: len(computation.outputs)]), assigned)

    def _by_nodes(self, types: Sequence[TensorType]) -> Module:
        origin, build = self.computation.origin, Tracer()
        markers = Markers(origin)
        with explained(origin):
            specs = [
                tf.TensorSpec([None if is_open(n) else n for n in x.shape], tf.as_dtype(x.dtype))
                for x in types
            ]
            function = tf.function(partial(self.computation.run, markers), autograph=False)
            concrete = function.get_concrete_function(*specs)
            definitions = concrete.graph.as_graph_def().library
            definitions.function.append(concrete.function_def)
        library, captured = Library(definitions), concrete.captured_inputs
        arguments = self._arguments(build, types, captured)
        build.frame.inputs = {each: at for at, each in enumerate(build.parameters)}
        nodes, body = (
            NodeTranslator(origin, library, markers, build),
            library[concrete.name.decode()],
        )
        results = cast(list[Tensor], nodes.call(body, *[Tensor(build, x) for x in arguments]))
        assigned = {
            x: held for x, held in zip(arguments[len(types) :], captured) if x in nodes.assigned
        }
        return self._module(build.finish(*[each.value for each in results]), assigned)

    def _arguments(
        self, build: Builder, types: Sequence[TensorType], captured: Sequence[Any]
    ) -> list[Value]:
        computation = self.computation
        inputs = [build.parameter(x, label) for x, (label, _) in zip(types, computation.inputs)]
        return inputs + [build.constant(computation.graph.weights.array(x)) for x in captured]

    def _module(self, function: Function, assigned: Mapping[Value, Any]) -> Module:
        """Keras advances dropout's seeds even in inference, but no output then depends on them."""
        function = eliminate_dead_code(function)
        read = {id(node.op) for node in function.walk()}
        for value, handle in assigned.items():
            if id(value.op) in read:
                name = self.computation.graph.weights.variable_name(handle.ref())
                problem = f"it assigns to a variable that it reads, {name!r}"
                origin = self.computation.origin
                raise UnsupportedError(f"{origin}: {problem}, and variables become constants")
        return Module(function, self.name)
