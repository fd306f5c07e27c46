"""Restores a SavedModel as TensorFlow Serving does, and reads the state that this leaves."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from attrs import frozen
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

from xlapy.importers.tensorflow.graphs import Body, Library, Step, port_of, steps_of
from xlapy.importers.tensorflow.replay import Graph
from xlapy.importers.tensorflow.strings import Table

_SERVING_TAG = "serve"
#: The entries among the signatures that name ops to run at load, or to train.
_NOT_SIGNATURES = ("__saved_model_init_op", "__saved_model_train_op")


@frozen(eq=False)
class Restored:
    graph: Graph
    steps: Mapping[str, Step]
    #: The `SignatureDef`s.
    signatures: Mapping[str, Any]
    #: The `tf.TensorSpec` of each tensor that they name. Their own word on it may be wrong.
    specs: Mapping[str, Any]


def restore(folder: Path) -> Restored:
    loader = SavedModelLoader(str(folder))
    # Nothing is run twice, so optimising it would only take time.
    options = {"rewrite_options": {"disable_meta_optimizer": True}}
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True, graph_options=options)
    with tf.Graph().as_default() as loaded, tf.compat.v1.Session(config=config) as session:
        stored = loader.load(session, _tags(loader.saved_model), clear_devices=True)
        signatures = {k: v for k, v in stored.signature_def.items() if k not in _NOT_SIGNATURES}
        infos = [x for s in signatures.values() for x in (*s.inputs.values(), *s.outputs.values())]
        names = [each.name for each in infos if each.name]
        tensors = {name: loaded.as_graph_element("{}:{}".format(*port_of(name))) for name in names}
        specs = {name: tf.TensorSpec(x.shape, x.dtype.base_dtype) for name, x in tensors.items()}
        steps = steps_of(stored.graph_def.node)
        needed = Body(steps, (), tuple(map(port_of, names))).needed()
        readers = {x: r for x in needed if (r := _reader(loaded.get_operation_by_name(x.name)))}
        is_set = session.run([is_set for is_set, _ in readers.values()])
        ready = [step for step, flag in zip(readers, is_set) if flag]
        values = session.run([readers[step][1] for step in ready])
    graph = Graph(Library(stored.graph_def.library))
    for step, value in zip(ready, values):
        graph.state[step] = _held(graph, step, value)
    return Restored(graph, steps, dict(sorted(signatures.items())), specs)


def _tags(saved_model: Any) -> list[str]:
    """A model from TensorFlow 1 may hold a graph for training beside the one for serving."""
    tag_sets = [list(graph.meta_info_def.tags) for graph in saved_model.meta_graphs]
    serving = [tags for tags in tag_sets if _SERVING_TAG in tags or len(tag_sets) == 1]
    if not serving:
        raise ValueError(f"it has no graph with the tag {_SERVING_TAG!r}")
    return min(serving, key=len)


def _reader(op: Any) -> tuple[Any, Any] | None:
    """For a variable or a table: whether it has a value, and that value."""
    raw, handle = tf.raw_ops, op.outputs[0] if op.outputs else None
    if op.type in ("Variable", "VariableV2"):
        return raw.IsVariableInitialized(ref=handle), handle
    if op.type == "VarHandleOp":
        value = raw.ReadVariableOp(resource=handle, dtype=op.get_attr("dtype"))
        return raw.VarIsInitializedOp(resource=handle), value
    if op.type == "HashTableV2" and op.get_attr("key_dtype").is_integer:
        types = {"Tkeys": op.get_attr("key_dtype"), "Tvalues": op.get_attr("value_dtype")}
        entries = raw.LookupTableExportV2(table_handle=handle, **types)
        return raw.LookupTableSizeV2(table_handle=handle), list(entries)
    return None


def _held(graph: Graph, step: Step, value: Any) -> Any:
    if step.op == "HashTableV2":
        return Table(*value)
    array = np.asarray(value, object if step.attributes["dtype"].type == tf.string else None)
    if step.op != "VarHandleOp" or array.dtype == object:
        return array
    with tf.init_scope():
        return graph.weights.add(tf.Variable(array, name=step.name), array)
