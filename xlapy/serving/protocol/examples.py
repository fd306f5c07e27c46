"""Classify and regress: `tf.Example`s to a signature's inputs, and its outputs to results."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from xlapy.ir import Array
from xlapy.serving.protocol.json_tensors import to_array
from xlapy.serving.protocol.json_text import excerpt
from xlapy.serving.protocol.messages import TYPES, Message
from xlapy.serving.servables.interface import STRING, SignatureDef, Tensors, TensorSpec, describe
from xlapy.serving.status import Code, ServingError, invalid


def examples_from_json(document: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The examples, and the context that they share."""
    examples, context = document.get("examples"), document.get("context", {})
    if not isinstance(examples, list):
        raise invalid("key 'examples' is expected, with a list of objects")
    for each in (*examples, context):
        if not isinstance(each, dict):
            raise invalid(f"Example must be JSON object but got {excerpt(each)}")
    return examples, context


def examples_from_proto(given: Message) -> tuple[list[Any], dict[str, Any]]:
    listed = getattr(given, given.WhichOneof("kind") or "example_list")
    return list(map(_features, listed.examples)), _features(given.example_list_with_context.context)


def _features(example: Message) -> dict[str, Any]:
    return {
        name: list(getattr(feature, kind).value)
        for name, feature in example.features.feature.items()
        if (kind := feature.WhichOneof("kind"))
    }


def parse(serialized: Iterable[bytes]) -> list[dict[str, Any]]:
    parsed = []
    for index, data in enumerate(serialized):
        try:
            parsed.append(_features(TYPES["Example"].FromString(data)))
        except DecodeError:
            raise invalid(f"Could not parse example input {index}, as a tf.Example") from None
    return parsed


def _serialize(features: Mapping[str, Any]) -> bytes:
    """A list with any fraction in it is of floats, since JSON may write 1.0 as 1."""
    example = TYPES["Example"]()
    for name, given in features.items():
        values = given if isinstance(given, list) else [given]
        kinds = set(map(type, values))
        if kinds <= {int, bool}:
            kind, array = "int64_list", to_array(name, list(map(int, values)), np.dtype(np.int64))
        elif kinds & {int, float}:
            kind, array = "float_list", to_array(name, values, np.dtype(np.float32))
        else:
            kind, array = "bytes_list", to_array(name, values, STRING)
        if array.ndim != 1:
            raise invalid(f"the feature {name!r} must be a flat list, not {excerpt(given)}")
        try:
            getattr(example.features.feature[name], kind).value.extend(array.tolist())
        except ValueError:
            raise invalid(f"the feature name {name!r} is not valid Unicode") from None
    return bytes(example.SerializeToString())


def example_inputs(
    examples: Sequence[Mapping[str, Any]],
    context: Mapping[str, Any],
    signature: SignatureDef,
    max_bytes: int,
) -> Tensors:
    """A signature whose only input is of strings gets the examples themselves, serialized."""
    if not examples or [spec.dtype for spec in signature.inputs.values()] != [STRING]:
        return feature_tensors(examples, context, signature, max_bytes)
    shared = _serialize(context)
    if len(shared) * len(examples) > max_bytes:
        raise _over_the_limit()
    # Messages merge when they are joined, and the later feature of a name wins.
    serialized = np.array([shared + _serialize(each) for each in examples], STRING)
    return dict.fromkeys(signature.inputs, serialized)


def _over_the_limit() -> ServingError:
    return ServingError(Code.RESOURCE_EXHAUSTED, "the examples are over the request limit")


def feature_tensors(
    examples: Sequence[Mapping[str, Any]],
    context: Mapping[str, Any],
    signature: SignatureDef,
    max_bytes: int,
) -> Tensors:
    """Each feature is a row of the input of its name. Others are ignored, as a parser would."""
    if not examples:
        raise invalid("Input is empty: there are no examples")
    inputs = {}
    for name, spec in signature.inputs.items():
        rows = []
        for index, example in enumerate(examples):
            if (values := example.get(name, context.get(name))) is None:
                raise invalid(f"example {index} lacks the feature {name!r}")
            rows.append(values if isinstance(values, list) else [values])
        # The context is sent once, and repeated for every example.
        if (max_bytes := max_bytes - sum(map(len, rows)) * spec.dtype.itemsize) < 0:
            raise _over_the_limit()
        inputs[name] = _shaped(name, _feature_array(name, rows, spec), spec)
    return inputs


def _feature_array(name: str, rows: list[Any], spec: TensorSpec) -> Array:
    # An example has no booleans of its own, only integers.
    if spec.dtype == np.bool_:
        rows = [[int(x) if isinstance(x, bool) else x for x in row] for row in rows]
        return to_array(name, rows, np.dtype(np.int64)).astype(np.bool_)
    return to_array(name, rows, spec.dtype)


def _shaped(name: str, array: Array, spec: TensorSpec) -> Array:
    if spec.shape is None or array.ndim != 2:
        return array
    try:
        return array.reshape(len(array), *[-1 if x is None else x for x in spec.shape[1:]])
    except ValueError:
        problem = f"has {array.shape[1]} value(s), which do not make a row of {spec}"
        raise invalid(f"the feature {name!r} {problem}") from None


def classifications(outputs: Tensors, count: int) -> tuple[list[list[str]], Array]:
    """A label and a score for each example and class. Either output may be missing."""
    classes = outputs.get("classes")
    if classes is not None and classes.dtype == STRING and len(outputs) == 1:
        outputs = {"scores": np.zeros(classes.shape)}
    scores = _numeric(outputs, "scores", "classify")
    if scores.ndim != 2 or len(scores) != count:
        found = describe(scores.dtype, scores.shape)
        raise invalid(f"classify needs scores of shape [{count},classes], and got {found}")
    if classes is None or classes.shape != scores.shape:
        return [[""] * scores.shape[1]] * count, scores
    if classes.dtype == STRING:
        return [[x.decode(errors="replace") for x in row] for row in classes], scores
    return classes.astype(str).tolist(), scores


def regressions(outputs: Tensors, count: int) -> Array:
    values = _numeric(outputs, "outputs", "regress")
    if values.shape[:1] != (count,) or math.prod(values.shape[1:]) != 1:
        found = describe(values.dtype, values.shape)
        raise invalid(f"regress needs an output of shape [{count}] or [{count},1], and got {found}")
    return values.reshape(count)


def _numeric(outputs: Tensors, name: str, method: str) -> Array:
    found = outputs.get(name, next(iter(outputs.values())) if len(outputs) == 1 else None)
    if found is None or found.dtype.kind in "Oc":
        problem = f"needs a sole numeric output, or one named {name!r}"
        raise invalid(f"{method} {problem}; the outputs are {{{','.join(outputs)}}}")
    return found.astype(np.float32)
