"""The answer to each message of PredictionService, for gRPC clients and for warm-up."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.serving.calls import Call, convert, total_bytes
from xlapy.serving.protocol import examples
from xlapy.serving.protocol.messages import PACKAGE, TYPES, Message
from xlapy.serving.protocol.tensor_proto import data_type, fill_proto, from_proto
from xlapy.serving.servables.interface import DEFAULT_SIGNATURE, Tensors, TensorSpec
from xlapy.serving.status import Code, ServingError, invalid

_PREDICT, _CLASSIFY, _REGRESS = (
    f"tensorflow/serving/{name}" for name in ("predict", "classify", "regress")
)
SIGNATURE_DEF = "signature_def"


def version_of(spec: Message) -> int | str | None:
    choice = spec.WhichOneof("version_choice")
    return choice and (spec.version.value if choice == "version" else spec.version_label)  # type: ignore[no-any-return]


def _reply(type_name: str, call: Call, signature: str) -> Message:
    reply = TYPES[type_name]()
    spec = reply.model_spec
    spec.name, spec.signature_name, spec.version.value = call.name, signature, call.version
    return reply


async def predict(call: Call, request: Message) -> Message:
    name = request.model_spec.signature_name or DEFAULT_SIGNATURE
    signature = call.signature(name, Code.FAILED_PRECONDITION)
    given = request.inputs
    signature.check_names({**signature.defaults, **given})
    wanted = request.output_filter[:]
    for index, alias in enumerate(wanted):
        if alias not in signature.outputs:
            expected = f"Outputs expected to be in the set {{{','.join(signature.outputs)}}}."
            raise invalid(f"output tensor alias not found in signature: {alias} {expected}")
        if alias in wanted[:index]:
            raise invalid(f"duplicate output tensor alias: {alias}")
    inputs, room = dict(signature.defaults), call.options.max_request_bytes
    for alias in filter(given.__contains__, signature.inputs):
        inputs[alias] = from_proto(alias, given[alias], room)
        room -= inputs[alias].nbytes
    outputs = await call.predict(name, inputs)
    as_content = call.options.enable_serialization_as_tensor_content

    def write() -> Message:
        reply = _reply("PredictResponse", call, name)
        for alias in wanted or signature.outputs:
            fill_proto(reply.outputs[alias], alias, outputs[alias], as_content)
        return reply

    return await convert(total_bytes(outputs), write)


async def classify(call: Call, request: Message) -> Message:
    reply = _reply("ClassificationResponse", call, _signature_name(request))
    _fill_classes(reply.result, *await _run_examples(call, request, request.input))
    return reply


async def regress(call: Call, request: Message) -> Message:
    reply = _reply("RegressionResponse", call, _signature_name(request))
    _fill_regressions(reply.result, *await _run_examples(call, request, request.input))
    return reply


def common_spec(request: Message) -> Message:
    """The model that a request is for. A multi-inference request names it in each task."""
    if not isinstance(request, TYPES["MultiInferenceRequest"]):
        if not (spec := request.model_spec).name:
            raise invalid("Missing ModelSpec with a model name")
        return spec
    if len({task.model_spec.name for task in request.tasks}) != 1:
        raise invalid("A MultiInferenceRequest needs tasks, which must all access the same model")
    return common_spec(request.tasks[0])


async def multi_inference(call: Call, request: Message) -> Message:
    reply, seen = TYPES["MultiInferenceResponse"](), set()
    for task in request.tasks:
        if (name := _signature_name(task)) in seen:
            raise invalid(f"Duplicate evaluation of signature: {name}")
        seen.add(name)
        if task.method_name not in (_CLASSIFY, _REGRESS):
            problem = f"Unsupported signature method_name: {task.method_name}"
            raise ServingError(Code.UNIMPLEMENTED, problem)
        result = _reply("InferenceResult", call, name)
        found = await _run_examples(call, task, request.input)
        if task.method_name == _CLASSIFY:
            _fill_classes(result.classification_result, *found)
        else:
            _fill_regressions(result.regression_result, *found)
        reply.results.append(result)
    return reply


async def model_metadata(call: Call, request: Message) -> Message:
    _check_metadata_fields(request.metadata_field)
    reply = _reply("GetModelMetadataResponse", call, "")
    packed = reply.metadata[SIGNATURE_DEF]
    packed.type_url = f"type.googleapis.com/{PACKAGE}.SignatureDefMap"
    packed.value = signature_map(call).SerializeToString()
    return reply


def signature_map(call: Call) -> Message:
    found = TYPES["SignatureDefMap"]()
    for name, signature in call.servable.signatures.items():
        entry = found.signature_def[name]
        if signature.metadata:
            entry.MergeFromString(signature.metadata)
            continue
        entry.method_name = _PREDICT
        for infos, specs in ((entry.inputs, signature.inputs), (entry.outputs, signature.outputs)):
            for alias, spec in specs.items():
                _fill_info(infos[alias], alias, spec)
    return found


def _fill_info(info: Message, alias: str, spec: TensorSpec) -> None:
    info.name, info.dtype = f"{alias}:0", data_type(spec.dtype)
    info.tensor_shape.unknown_rank = spec.shape is None
    for size in spec.shape or ():
        info.tensor_shape.dim.add(size=-1 if size is None else size)


def _check_metadata_fields(names: Sequence[str]) -> None:
    if not names:
        raise invalid("GetModelMetadataRequest must specify at least one metadata_field")
    for name in set(names) - {SIGNATURE_DEF}:
        raise invalid(f"Metadata field {name} is not supported")


def _signature_name(request: Message) -> str:
    return str(request.model_spec.signature_name or DEFAULT_SIGNATURE)


async def _run_examples(call: Call, request: Message, given: Message) -> tuple[Tensors, int]:
    name, limit = _signature_name(request), call.options.max_request_bytes
    rows, context = examples.examples_from_proto(given)
    inputs = examples.example_inputs(rows, context, call.signature(name), limit)
    return await call.predict(name, inputs), len(rows)


def _fill_classes(result: Message, outputs: Tensors, count: int) -> None:
    labels, scores = examples.classifications(outputs, count)
    for row_labels, row_scores in zip(labels, scores.tolist()):
        classes = result.classifications.add().classes
        for label, score in zip(row_labels, row_scores):
            classes.add(label=label, score=score)


def _fill_regressions(result: Message, outputs: Tensors, count: int) -> None:
    for value in examples.regressions(outputs, count).tolist():
        result.regressions.add(value=value)
