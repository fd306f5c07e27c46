"""Makes a `Model` of a TensorFlow computation, through TensorFlow's own XLA bridge."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import tensorflow as tf
from attrs import frozen
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.model import Input, Model, Signature
from xlapy.importers.size_record import SizeRecord, current_record
from xlapy.importers.stablehlo.entry import model_from_source
from xlapy.importers.tensorflow.control_flow import Unusable, usable
from xlapy.importers.tensorflow.graphs import Body
from xlapy.importers.tensorflow.markers import Markers
from xlapy.importers.tensorflow.open_sizes import SizeReplay, SizeUses
from xlapy.importers.tensorflow.parsers import Examples
from xlapy.importers.tensorflow.replay import Graph, Replay
from xlapy.importers.tensorflow.strings import Strings
from xlapy.importers.tensorflow.variables import is_write, written_variables
from xlapy.ir import Array, Builder, Module, TensorType, Type, element_type
from xlapy.passes import eliminate_dead_code, flatten_tuples, inline_calls
from xlapy.text.parser import parse_source
from xlapy.text.syntax import DeclaredType, OpenTensorType

#: An integer input with more elements is data, and never a shape.
_MAX_SHAPE_ELEMENTS = 32
_NEEDS_CONSTANT = "must be a compile-time constant"
_COMPUTED_SHAPE = "a shape depends on computed data"

_Replayer: TypeAlias = Callable[[Graph, Markers], Replay]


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

    def run(self, markers: Markers, *tensors: Any, how: _Replayer = Replay) -> list[Any]:
        if not self.takes_examples:
            return self.replay(markers, *tensors, how=how)
        given = {key: tensor for (key, _), tensor in zip(self.inputs, tensors)}
        unread = Unusable(("it reads a feature that is no input",))
        return self.replay(markers, Examples(lambda key, _: given.get(key, unread)), how=how)

    def replay(self, markers: Markers, *arguments: Any, how: _Replayer = Replay) -> list[Any]:
        """The results of `body`, with codes for strings."""
        try:
            results = list(map(usable, how(self.graph, markers).call(self.body, *arguments)))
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

    def record_sizes(self, record: SizeRecord, specs: Sequence[Any]) -> None:
        """Say what becomes of the record's open size, in inputs that are otherwise like these."""
        shapes, uses = [spec.shape.as_list() for spec in specs], SizeUses()
        for index, axis in record.places:
            shapes[index][axis] = None

        def study(*tensors: Any) -> None:
            results = self.run(Markers(self.origin), *tensors, how=partial(SizeReplay, uses=uses))
            causes = map(uses.origin, results, [name for name, _ in self.outputs])
            record.value_uses += (f"the node at {self.origin} ({x})" for x in causes if x)

        opened = [tf.TensorSpec(shape, spec.dtype) for shape, spec in zip(shapes, specs)]
        tf.function(study, autograph=False).get_concrete_function(*opened)
        record.slice_ends += (f"the node at {self.origin} ({x})" for x in uses.slice_ends)
        record.means += (f"the node at {self.origin} ({x})" for x in uses.means)

    def assigned_variables(self) -> set[Any]:
        """References to their handles."""
        if not any(is_write(step.op) for step in self.graph.library.needed(self.body)):
            return set()
        return written_variables(self.trace())


def model_of(computation: Computation, name: str) -> Model:
    """Translation waits until the shapes are known."""
    inputs, outputs = declared_types(computation.origin, computation.inputs, computation.outputs)
    source = _Source(computation, name)
    static = source.static_inputs()
    named = [
        Input(label, type_, index in static)
        for index, ((label, _), type_) in enumerate(zip(computation.inputs, inputs))
    ]
    names = tuple(label for label, _ in computation.outputs)
    return Model(name, Signature(tuple(named), outputs, names), source.build)


def declared_types(
    origin: str, inputs: Sequence[tuple[str, Any]], outputs: Sequence[tuple[str, Any]]
) -> list[tuple[DeclaredType, ...]]:
    """Those of the inputs, and those of the outputs. It refuses what xlapy cannot hold."""
    return [
        tuple(_declared_type(spec, f"{role} {label!r} of {origin}") for label, spec in specs)
        for role, specs in (("input", inputs), ("output", outputs))
    ]


@contextlib.contextmanager
def explained(origin: str) -> Iterator[None]:
    """TensorFlow raises every kind of exception, often with a Python stack in the text."""
    try:
        yield
    except (XlapyError, MemoryError):
        raise
    except Exception as error:
        text = str(getattr(error, "message", error))
        if _NEEDS_CONSTANT in text:
            text = f"{_COMPUTED_SHAPE}. {text}"
        lines = [line for line in text.splitlines() if not line.lstrip().startswith("File ")]
        raise XlapyError(f"{origin}: {' '.join(' '.join(lines).split())[:600]}") from error


def _uncompilable(concrete: Any) -> list[str]:
    """Each kind of op that XLA has no kernel for, with a node. XLA itself stops at the first."""
    graph = concrete.graph.as_graph_def()
    inner = [node for function in graph.library.function for node in function.node_def]
    first = {node.op: node.name for node in reversed([*graph.node, *inner])}
    calls = {"Placeholder", *(function.signature.name for function in graph.library.function)}
    return [
        f"{op} (node {name!r})"
        for op, name in sorted(first.items())
        if op not in calls
        if all(x.device_type != "XLA_CPU_JIT" for x in get_registered_kernels_for_op(op).kernel)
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

    def static_inputs(self) -> list[int]:
        """XLA does not say which input it needs to know, so all that could be a shape count."""
        specs = [spec for _, spec in self.computation.inputs]
        candidates = [
            index
            for index, spec in enumerate(specs)
            if spec.dtype.is_integer and spec.shape.is_fully_defined() and spec.shape.rank <= 2
            if spec.shape.num_elements() <= _MAX_SHAPE_ELEMENTS
        ]
        if not candidates or any(spec.shape.rank is None for spec in specs):
            return []
        sized = [tf.TensorSpec([n or 1 for n in spec.shape], spec.dtype) for spec in specs]
        try:
            with explained(self.computation.origin):
                self._translate(sized, {}, Markers(self.computation.origin))
        except XlapyError as error:  # Any other cause may come from the made-up sizes.
            return candidates if _NEEDS_CONSTANT in str(error) else []
        return []

    def _translate(
        self, specs: Sequence[Any], known: Mapping[int, Array], markers: Markers
    ) -> tuple[str, list[Any]]:
        """StableHLO that takes the inputs and then some weights, and the tensors of those."""

        def call(*given: Any) -> Sequence[Any]:
            inputs = [tf.constant(known[i]) if i in known else x for i, x in enumerate(given)]
            return self.computation.run(markers, *inputs)

        compiled = tf.function(call, jit_compile=True, autograph=False)
        concrete = compiled.get_concrete_function(*specs)
        try:
            text = compiled.experimental_get_compiler_ir(*specs)(stage="stablehlo")
        except Exception as error:
            if "unsupported operations" in str(error) and (listed := _uncompilable(concrete)):
                problem = f"XLA cannot compile {', '.join(listed)}"
                raise UnsupportedError(f"{self.computation.origin}: {problem}") from error
            raise
        return text, concrete.captured_inputs

    def build(self, types: tuple[Type, ...], known: Mapping[int, Array]) -> Module:
        origin, computation = self.computation.origin, self.computation
        tensors = [each for each in types if isinstance(each, TensorType)]
        markers, held = Markers(origin), computation.graph.weights
        with explained(origin):
            specs = [tf.TensorSpec(each.shape, tf.as_dtype(each.dtype)) for each in tensors]
            text, captured = self._translate(specs, known, markers)
            if record := current_record():
                computation.record_sizes(record, specs)
        weights = list(map(held.array, captured))
        build = Builder()
        arguments = [build.parameter(t, label) for t, (label, _) in zip(types, computation.inputs)]
        arguments += map(build.constant, weights)
        source = parse_source(text, f"<StableHLO of {origin}>")
        translated = model_from_source(source)
        values = dict(enumerate(weights, len(types))) | dict(known)
        inputs = translated.signature.inputs
        if any(each.is_static and index not in values for index, each in enumerate(inputs)):
            examples = "as with tf.where, tf.unique and tf.boolean_mask"
            raise UnsupportedError(f"{origin}: {_COMPUTED_SHAPE}, {examples}")
        module = translated.specialize([each.type for each in arguments], values)
        # The new value of each assigned variable follows the outputs.
        whole = flatten_tuples(markers.resolve(inline_calls(module.main)))
        results = build.inline(whole, *arguments)[: len(computation.outputs)]
        function = eliminate_dead_code(build.finish(*results))
        # Keras advances dropout's seeds even in inference, but no output then depends on them.
        aliases = source.attributes.get("mhlo.input_output_alias", ())
        read = {id(node.op) for node in function.nodes}
        for index in (each["alias"]["parameter_number"] for each in aliases):
            if id(arguments[index].op) in read:
                name = held.variable_name(captured[index - len(types)].ref())
                problem = f"it assigns to a variable that it reads, {name!r}"
                raise UnsupportedError(f"{origin}: {problem}, and variables become constants")
        return Module(function, self.name)
