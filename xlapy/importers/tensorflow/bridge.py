"""Makes a `Model` of a TensorFlow computation, through TensorFlow's own XLA bridge."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from attrs import evolve, field, frozen
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.model import Input, Model, Signature
from xlapy.importers.stablehlo.entry import model_from_source
from xlapy.ir import Array, Builder, Module, TensorType, Type, element_type
from xlapy.passes import eliminate_dead_code, flatten_tuples, inline_calls
from xlapy.text.parser import parse_source
from xlapy.text.syntax import DeclaredType, OpenTensorType

#: An integer input with more elements is data, and never a shape.
_MAX_SHAPE_ELEMENTS = 32
_NEEDS_CONSTANT = "must be a compile-time constant"
_COMPUTED_SHAPE = "a shape depends on computed data"


@frozen
class Computation:
    """`call` takes one tensor for each of `inputs`, and gives one for each of `outputs`."""

    #: Where it came from, for messages.
    origin: str
    call: Callable[..., Sequence[Any]]
    #: Each is a name and a `tf.TensorSpec`.
    inputs: tuple[tuple[str, Any], ...]
    outputs: tuple[tuple[str, Any], ...]


def model_of(computation: Computation, name: str) -> Model:
    """Variables are read now. Translation waits until the shapes are known."""
    inputs = [
        Input(label, _declared_type(spec, f"input {label!r} of {computation.origin}"))
        for label, spec in computation.inputs
    ]
    outputs = tuple(
        _declared_type(spec, f"output {label!r} of {computation.origin}")
        for label, spec in computation.outputs
    )
    with explained(computation.origin):
        traced = tf.function(computation.call, autograph=False).get_concrete_function(
            *[spec for _, spec in computation.inputs]
        )
        source = _Source(computation, name, _captured_values(traced, computation.origin))
    for index in source.static_inputs():
        inputs[index] = evolve(inputs[index], is_static=True)
    names = tuple(label for label, _ in computation.outputs)
    return Model(name, Signature(tuple(inputs), outputs, names), source.build)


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


def _captured_values(traced: Any, origin: str) -> dict[Any, Array]:
    """The value of each variable and tensor that a concrete function closes over."""
    variables = {variable.handle.ref(): variable for variable in traced.variables}
    values = {}
    for captured in traced.captured_inputs:
        holder = variables.get(captured.ref(), captured)
        if holder.dtype in (tf.resource, tf.string, tf.variant):
            what = "a lookup table or the like" if holder.dtype == tf.resource else "such a tensor"
            problem = f"it holds a {holder.dtype.name} ({what}), which XLA cannot compile"
            raise UnsupportedError(f"{origin}: {problem}")
        array = values[captured.ref()] = np.array(holder.numpy())
        array.flags.writeable = False
    return values


@frozen(eq=False)
class _Source:
    computation: Computation
    name: str
    #: Shared by every specialisation.
    captured: Mapping[Any, Array] = field(repr=False)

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
                self._translate(sized, {})
        except XlapyError as error:  # Any other cause may come from the made-up sizes.
            return candidates if _NEEDS_CONSTANT in str(error) else []
        return []

    def _translate(
        self, specs: Sequence[Any], known: Mapping[int, Array]
    ) -> tuple[str, list[Array], list[str]]:
        """StableHLO that takes the inputs and then some weights, those weights, and their names."""

        def call(*given: Any) -> Sequence[Any]:
            inputs = [tf.constant(known[i]) if i in known else x for i, x in enumerate(given)]
            return self.computation.call(*inputs)

        compiled = tf.function(call, jit_compile=True, autograph=False)
        concrete = compiled.get_concrete_function(*specs)
        try:
            text = compiled.experimental_get_compiler_ir(*specs)(stage="stablehlo")
        except Exception as error:
            if "unsupported operations" in str(error) and (listed := _uncompilable(concrete)):
                problem = f"XLA cannot compile {', '.join(listed)}"
                raise UnsupportedError(f"{self.computation.origin}: {problem}") from error
            raise
        # A function that is traced anew may make tensors of its own as it goes.
        weights = [
            self.captured[each.ref()] if each.ref() in self.captured else np.array(each.numpy())
            for each in concrete.captured_inputs
        ]
        names = {variable.handle.ref(): variable.name for variable in concrete.variables}
        return text, weights, [names.get(each.ref(), "") for each in concrete.captured_inputs]

    def build(self, types: tuple[Type, ...], known: Mapping[int, Array]) -> Module:
        origin, computation = self.computation.origin, self.computation
        tensors = [each for each in types if isinstance(each, TensorType)]
        with explained(origin):
            specs = [tf.TensorSpec(each.shape, tf.as_dtype(each.dtype)) for each in tensors]
            text, weights, names = self._translate(specs, known)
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
        whole = flatten_tuples(inline_calls(module.main))
        results = build.inline(whole, *arguments)[: len(computation.outputs)]
        function = eliminate_dead_code(build.finish(*results))
        # Keras advances dropout's seeds even in inference, but no output then depends on them.
        aliases = source.attributes.get("mhlo.input_output_alias", ())
        read = {id(node.op) for node in function.nodes}
        for index in (each["alias"]["parameter_number"] for each in aliases):
            if id(arguments[index].op) in read:
                problem = f"it assigns to a variable that it reads, {names[index - len(types)]!r}"
                raise UnsupportedError(f"{origin}: {problem}, and variables become constants")
        return Module(function, self.name)
