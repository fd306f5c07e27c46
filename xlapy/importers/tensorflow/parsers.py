"""A signature that parses `tf.Example`s, made to start from the parser's results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from attrs import field, frozen

from xlapy.importers.tensorflow.control_flow import Unusable
from xlapy.importers.tensorflow.graphs import Step
from xlapy.ir import Array

PARSERS = ("ParseExample", "ParseExampleV2")


@frozen(eq=False)
class Examples:
    """Stands for the list of serialized examples."""

    #: Gives the tensor for a feature, from its key and its spec.
    supply: Callable[[str, Any], Any]
    #: The flat value of each feature that an example may lack, as the parsers show them.
    defaults: dict[str, Array] = field(factory=dict)

    def parse(self, parser: Step, inputs: list[Any], result_count: int) -> list[Any]:
        attributes = parser.attributes
        shapes = list(map(tf.TensorShape, attributes["dense_shapes"].list.shape))
        if parser.op == "ParseExample":
            sparse = attributes["Nsparse"].i
            keys = [each.literal.item() for each in inputs[2 + sparse :][: len(shapes)]]
        else:
            sparse, keys = attributes["num_sparse"].i, inputs[3].literal
        problem = "it reads a feature of variable length, and xlapy takes only FixedLenFeature"
        results: list[Any] = [Unusable((problem,))] * result_count
        for index, default in enumerate(inputs[len(inputs) - len(shapes) :]):
            key, at = keys[index].decode(), 3 * sparse + index
            if not tf.is_tensor(default):
                results[at] = Unusable((f"it reads the feature {key!r}, which is of strings",))
            elif shapes[index].is_fully_defined():
                results[at] = self.supply(key, tf.TensorSpec([None, *shapes[index]], default.dtype))
                if (value := _static(default)).size:
                    self.defaults[key] = value
        return results


def _static(tensor: Any) -> Any:
    """`parse_example` reshapes a default, which `get_static_value` does not see through."""
    while tf.is_symbolic_tensor(tensor) and tensor.op.type == "Reshape":
        tensor = tensor.op.inputs[0]
    return tf.get_static_value(tensor).ravel()
