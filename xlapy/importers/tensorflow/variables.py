"""Which inputs a traced function depends on, and which variables it assigns."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs

#: How the names start of the ops that assign to a variable. A generator's state is one.
_WRITES = (
    *("Assign", "ResourceApply", "ResourceScatter", "ResourceStridedSliceAssign"),
    *("Rng", "StatefulStandardNormal", "StatefulTruncatedNormal", "StatefulUniform"),
)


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


def read_variables(concrete: Any) -> set[Any]:
    """References to the handles of those whose values matter."""
    return _variables_among(concrete, sources(concrete))


def written_variables(concrete: Any) -> set[Any]:
    ops = [op for op in concrete.graph.get_operations() if op.type != "Identity"]
    found = {x.ref() for op in ops for x in get_read_write_resource_inputs(op)[1]}
    return _variables_among(concrete, found)


def _variables_among(concrete: Any, tensors: set[Any]) -> set[Any]:
    captures = concrete.graph.captures
    return {x.ref() for x, inner in captures if x.dtype == tf.resource and inner.ref() in tensors}
