"""Models from the signatures of a SavedModel folder."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf
from attrs import evolve, frozen

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.lfs import refuse_lfs_pointer_at
from xlapy.importers.model import Model
from xlapy.importers.tensorflow.bridge import Computation, declared_types, model_of
from xlapy.importers.tensorflow.graphs import Body, port_of
from xlapy.importers.tensorflow.markers import Markers
from xlapy.importers.tensorflow.order import in_source_order
from xlapy.importers.tensorflow.parsers import PARSERS, Examples
from xlapy.importers.tensorflow.session import Restored, restore
from xlapy.importers.tensorflow.strings import Labels
from xlapy.importers.tensorflow.translation import explained
from xlapy.importers.tensorflow.variables import read_variables, sources
from xlapy.ir import Array

DEFAULT_SIGNATURE = "serving_default"


@frozen(eq=False)
class SavedSignature:
    """A model, and what a server needs besides to answer as TensorFlow Serving does."""

    model: Model
    #: The SavedModel's own `SignatureDef`, serialized.
    definition: bytes
    #: The value of each input that a request may leave out.
    defaults: Mapping[str, Array]
    #: The outputs that are strings. The model gives codes for them, which `labels` decodes.
    string_outputs: tuple[str, ...]
    labels: Labels
    #: The name of the input, if it is serialized `tf.Example`s. The model takes their features.
    examples_input: str | None
    #: The flat value of each feature that an example may lack.
    feature_defaults: Mapping[str, Array]


def load_saved_model(folder: Path, signature: str | None = None) -> Model:
    """`signature` defaults to `serving_default`, or else to the only one."""
    signatures = load_signatures(folder)
    if signature is None:
        signature = next(iter(signatures)) if len(signatures) == 1 else DEFAULT_SIGNATURE
    if signature not in signatures:
        known = ", ".join(map(repr, signatures))
        raise XlapyError(f"{folder} has no signature {signature!r}; choose one of {known}")
    saved = signatures[signature]()
    for name in saved.string_outputs:
        what = f"output {name!r} of {folder} ({signature})"
        raise UnsupportedError(f"{what} is a string tensor, which only xlapy serve can give")
    return saved.model


def load_signatures(folder: Path) -> Mapping[str, Callable[[], SavedSignature]]:
    """A way to read each signature. One that xlapy cannot run spoils no other."""
    for path in (folder / "saved_model.pb", *sorted((folder / "variables").glob("*"))):
        refuse_lfs_pointer_at(path)
    with explained(f"cannot load the SavedModel {folder}, which may be truncated or incomplete"):
        restored = restore(folder)
    if not restored.signatures:
        advice = "save it with tf.saved_model.save(..., signatures=...) or Keras's model.export"
        raise XlapyError(f"the SavedModel {folder} has no signatures: {advice}")
    return {name: partial(_signature, restored, folder, name) for name in restored.signatures}


def _signature(restored: Restored, folder: Path, name: str) -> SavedSignature:
    definition = restored.signatures[name]
    computation, feature_defaults = _computation(restored, folder, name)
    _refuse_lost_writes(computation, restored, folder)
    outputs = definition.outputs.items()
    return SavedSignature(
        model_of(computation, folder.name),
        definition.SerializeToString(),
        {key: tf.make_ndarray(value) for key, value in definition.defaults.items()},
        tuple(key for key, info in outputs if restored.specs[info.name].dtype == tf.string),
        restored.graph.labels,
        next(iter(definition.inputs)) if computation.takes_examples else None,
        feature_defaults,
    )


def _computation(
    restored: Restored, folder: Path, name: str
) -> tuple[Computation, Mapping[str, Array]]:
    """It, and the defaults of its features."""
    definition, origin, specs = restored.signatures[name], f"{folder} ({name})", restored.specs
    for role, infos in (("input", definition.inputs), ("output", definition.outputs)):
        for key in (key for key, info in infos.items() if not info.name):
            problem = "is a sparse or ragged tensor, and xlapy takes dense tensors"
            raise UnsupportedError(f"{role} {key!r} of {origin} {problem}")
    # With TensorFlow 1, the only order is that in which the graph's author made the inputs.
    places = {node: place for place, node in enumerate(restored.steps)}
    fed = {key: info.name for key, info in sorted(definition.inputs.items())}
    fed = dict(sorted(fed.items(), key=lambda pair: places[port_of(pair[1])[0]]))
    fetched = {key: info.name for key, info in sorted(definition.outputs.items())}
    ports = [tuple(map(port_of, each.values())) for each in (fed, fetched)]
    body = Body(restored.steps, ports[0], ports[1])
    inputs = tuple((key, specs[tensor]) for key, tensor in fed.items())
    outputs = tuple((key, _as_codes(specs[tensor])) for key, tensor in fetched.items())
    with explained(origin):
        computation = in_source_order(Computation(origin, restored.graph, body, inputs, outputs))
        takes_strings = [spec.dtype for _, spec in inputs] == [tf.string]
        if takes_strings and any(x.op in PARSERS for x in restored.graph.library.needed(body)):
            return _after_parser(computation)
    declared_types(origin, inputs, outputs)
    return computation, {}


def _as_codes(spec: Any) -> Any:
    return tf.TensorSpec(spec.shape, tf.int64) if spec.dtype == tf.string else spec


def _after_parser(whole: Computation) -> tuple[Computation, Mapping[str, Array]]:
    """Its inputs are the features that matter."""
    if whole.inputs[0][1].shape.rank not in (None, 1):
        problem = "only tf.io.parse_example may read its list of strings"
        raise UnsupportedError(f"{whole.origin}: {problem}")
    features: list[tuple[str, Any, Any]] = []

    def supply(key: str, spec: Any) -> Any:
        features.append((key, spec, tf.raw_ops.Placeholder(dtype=spec.dtype, shape=spec.shape)))
        return features[-1][2]

    examples = Examples(supply)
    replay = partial(whole.replay, Markers(whole.origin), examples)
    needed = sources(tf.function(lambda: replay(), autograph=False).get_concrete_function())
    specs = {key: spec for key, spec, tensor in features if tensor.ref() in needed}
    inputs = tuple((key, specs[key]) for key in sorted(specs))
    return evolve(whole, inputs=inputs, takes_examples=True), examples.defaults


def _refuse_lost_writes(writer: Computation, restored: Restored, folder: Path) -> None:
    """A write may be dropped only if no signature that runs could tell."""
    written = writer.assigned_variables()
    for other in restored.signatures if written else ():
        try:
            reader, _ = _computation(restored, folder, other)
            # One that assigns a variable too is refused, unless the old value does not matter.
            lost = (written - reader.assigned_variables()) & read_variables(reader.trace())
        except XlapyError:
            continue
        for handle in lost:
            variable = restored.graph.weights.variable_name(handle)
            problem = f"it assigns to the variable {variable!r}, which {other!r} reads"
            raise UnsupportedError(f"{writer.origin}: {problem}, and variables become constants")
