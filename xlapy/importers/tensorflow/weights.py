"""The variables and large constants of a graph, which stay out of the program's text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from xlapy.importers.tensorflow.graphs import Step
from xlapy.ir import Array

#: A float constant with more elements is a weight.
LARGEST_LITERAL = 1024


class Weights:
    """The value of each eager tensor that a translation may capture. All translations share it."""

    def __init__(self) -> None:
        self._arrays: dict[Any, Array] = {}
        self._variables: dict[Any, Any] = {}
        self._constants: dict[Step, Any] = {}

    def add(self, holder: Any, array: Array | None = None) -> Any:
        """Read a variable or an eager tensor now. Returns the tensor that stands for it."""
        tensor = holder.handle if isinstance(holder, tf.Variable) else holder
        if tensor is not holder:
            self._variables[tensor.ref()] = holder
        array = self._arrays[tensor.ref()] = np.array(holder.numpy()) if array is None else array
        array.flags.writeable = False
        return tensor

    def constant(self, step: Step, read: Callable[[], Array]) -> Any:
        """A node's value: an eager tensor for a weight, and otherwise the array."""
        if step not in self._constants:
            array = read()
            is_weight = array.size > LARGEST_LITERAL and tf.as_dtype(array.dtype).is_floating
            with tf.init_scope():
                self._constants[step] = self.add(tf.constant(array), array) if is_weight else array
        return self._constants[step]

    def array(self, tensor: Any) -> Array:
        return self._arrays[tensor.ref()]

    def variable_name(self, reference: Any) -> str:
        return str(self._variables[reference].name)
