"""A signature of a SavedModel. The host parses `tf.Example`s before it, and names labels after."""

from __future__ import annotations

from concurrent.futures import Future

from attrs import evolve

from xlapy.importers.model import Model
from xlapy.importers.tensorflow import SavedSignature
from xlapy.ir import TensorType
from xlapy.serving.batching import BatchQueue, then
from xlapy.serving.protocol import examples
from xlapy.serving.servables.endpoint import Endpoint
from xlapy.serving.servables.interface import STRING, LoadContext, SignatureDef, Tensors, TensorSpec
from xlapy.text.syntax import DeclaredType, OpenTensorType


class SavedModelEndpoint:
    """It has the methods of an `Endpoint`."""

    def __init__(self, saved: SavedSignature, context: LoadContext) -> None:
        self._saved, self._context = saved, context
        self._declared = Endpoint(saved.model, context)
        # TensorFlow Serving runs a request of any shape that the graph's ops accept.
        self._undeclared = Endpoint(_of_any_shape(saved.model), evolve(context, batching=None))
        self._feature_defaults = {k: value.tolist() for k, value in saved.feature_defaults.items()}
        inputs, outputs = self._declared.signature.inputs, dict(self._declared.signature.outputs)
        if saved.examples_input is not None:
            inputs = {saved.examples_input: TensorSpec(STRING, (None,))}
        for name in saved.string_outputs:
            outputs[name] = TensorSpec(STRING, outputs[name].shape)
        self.signature = SignatureDef(
            inputs,
            outputs,
            defaults=saved.defaults,
            checks_shapes=saved.examples_input is not None,
            metadata=saved.definition,
        )

    def estimate_memory(self) -> int | None:
        return self._declared.estimate_memory()

    def warm_up(self) -> None:
        self._declared.warm_up()

    def close(self) -> None:
        self._declared.close()
        self._undeclared.close()

    def predict(self, inputs: Tensors) -> Tensors:
        endpoint, tensors = self._route(inputs)
        return self._with_labels(endpoint.predict(tensors))

    def submit(self, queue: BatchQueue, inputs: Tensors) -> Future[Tensors]:
        def start() -> Future[Tensors]:
            endpoint, tensors = self._route(inputs)
            return endpoint.submit(queue, tensors)

        if self._saved.examples_input is not None:
            return then(queue.call(start), self._with_labels)
        return then(start(), self._with_labels) if self._saved.string_outputs else start()

    def _route(self, inputs: Tensors) -> tuple[Endpoint, Tensors]:
        """The endpoint that runs a request, and the tensors to give it."""
        declared = self._declared.signature
        if (name := self._saved.examples_input) is not None:
            parsed, limit = examples.parse(inputs[name]), self._context.options.max_request_bytes
            inputs = examples.feature_tensors(parsed, self._feature_defaults, declared, limit)
        fits = all(spec.admits(inputs[name]) for name, spec in declared.inputs.items())
        return self._declared if fits else self._undeclared, inputs

    def _with_labels(self, outputs: Tensors) -> Tensors:
        decode = self._saved.labels.decode
        return {**outputs, **{name: decode(outputs[name]) for name in self._saved.string_outputs}}


def _of_any_shape(model: Model) -> Model:
    def opened(type_: DeclaredType) -> DeclaredType:
        assert isinstance(type_, TensorType | OpenTensorType)
        return OpenTensorType(None, type_.element)

    inputs = tuple(evolve(each, type=opened(each.type)) for each in model.signature.inputs)
    outputs = tuple(map(opened, model.signature.outputs))
    return evolve(model, signature=evolve(model.signature, inputs=inputs, outputs=outputs))
