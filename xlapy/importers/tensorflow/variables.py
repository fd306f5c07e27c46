"""Which inputs a traced function depends on, and which variables it assigns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs

_WRITES = ("Assign", "ResourceApply", "ResourceScatter", "ResourceStridedSliceAssign", "Rng")
_WRITES += ("StatefulStandardNormal", "StatefulTruncatedNormal", "StatefulUniform")


def is_write(op: str) -> bool:
    return op.startswith(_WRITES)


def sources(concrete: Any) -> set[Any]:
    """References to the tensors on which the results or the checks depend."""
    checks = [op for op in concrete.graph.get_operations() if op.type == "Assert"]
    pending, found = [*concrete.outputs, *(x for op in checks for x in op.inputs)], set()
    while pending:
        if (tensor := pending.pop()).ref() not in found:
            found.add(tensor.ref())
            pending += tensor.op.inputs
    return found


def read_variables(concrete: Any) -> Iterator[Any]:
    """The handles of those whose values matter."""
    found = sources(concrete)
    return (outer for outer, inner in _handles(concrete) if inner.ref() in found)


def written_variables(concrete: Any) -> Iterator[Any]:
    ops = [op for op in concrete.graph.get_operations() if op.type != "Identity"]
    found = {x.ref() for op in ops for x in get_read_write_resource_inputs(op)[1]}
    return (outer for outer, inner in _handles(concrete) if inner.ref() in found)


def _handles(concrete: Any) -> list[tuple[Any, Any]]:
    return [pair for pair in concrete.graph.captures if pair[0].dtype == tf.resource]
