"""Tells which nodes of shape arithmetic are sure to give what an earlier one gave."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from xlapy.importers.onnx.graph import Operation
from xlapy.importers.tracing.tensor import Tensor
from xlapy.ir.sizes import Size

#: The results of each depend on its inputs and attributes alone.
_KINDS = frozenset(
    {"Add", "Cast", "Concat", "Constant", "ConstantOfShape", "Div", "Equal", "Gather", "Mul"}
    | {"Reshape", "Shape", "Slice", "Squeeze", "Sub", "Unsqueeze", "Where"}
)
_MAX_COMPARED_ELEMENTS = 64


def repeat_key(operation: Operation, values: Mapping[str, Any]) -> Hashable | None:
    """Nodes with equal keys have equal results. None is for a node that is not worth comparing."""
    if operation.domain or operation.kind not in _KINDS:
        return None
    inputs: list[Any] = [values.get(name) for name in operation.inputs]
    attributes = list(map(_attribute_key, operation.attributes.values()))
    if None in attributes or not all(isinstance(each, Tensor) for each in inputs):
        return None
    read = [_shape_key(each) if operation.kind == "Shape" else each.value for each in inputs]
    signature = operation.kind, len(operation.outputs), *operation.attribute_types.items()
    return signature, tuple(attributes), tuple(read)


def _attribute_key(value: Any) -> Hashable | None:
    if isinstance(value, np.ndarray) and value.size <= _MAX_COMPARED_ELEMENTS:
        return value.dtype, value.shape, value.tobytes()
    # As text, since the two zeros are equal as numbers.
    return repr(value) if isinstance(value, int | float) else None


def _shape_key(tensor: Tensor) -> Hashable:
    """By their formulas, since comparing open sizes would record an assumption."""
    return tuple(each.formula if type(each) is Size else each for each in tensor.shape)
