"""Ops for which XLA's kernel gives other values than TensorFlow's CPU kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from xlapy.errors import UnsupportedError
from xlapy.importers.tensorflow.graphs import Step

#: Makes the op itself, for these inputs.
_Create: TypeAlias = Callable[[list[Any]], list[Any]]


def _top_k(step: Step, create: _Create, numbers: Any, *rest: Any) -> list[Any]:
    """The two zeros tie, where XLA puts -0 last."""
    if numbers.dtype.is_floating:
        numbers = tf.where(tf.equal(numbers, 0), tf.zeros([], numbers.dtype), numbers)
    return create([numbers, *rest])


def _shift(step: Step, create: _Create, numbers: Any, count: Any) -> list[Any]:
    """The count is clamped, where XLA shifts every bit out."""
    return create([numbers, tf.minimum(tf.maximum(count, 0), 8 * count.dtype.size - 1)])


def _cast(step: Step, create: _Create, numbers: Any) -> list[Any]:
    """A float wraps around in a narrow integer type, where XLA saturates."""
    dtype = tf.as_dtype(step.attributes["DstT"].type)
    if numbers.dtype.is_floating and dtype.is_integer and dtype.size < tf.int32.size:
        return [tf.cast(tf.cast(numbers, tf.int32), dtype)]
    return create([numbers])


def _bucketize(step: Step, create: _Create, numbers: Any) -> list[Any]:
    """A NaN falls in the last bucket."""
    last = len(step.attributes["boundaries"].list.f)
    return [tf.where(tf.equal(numbers, numbers), create([numbers])[0], last)]


def _suppression(step: Step, create: _Create, *inputs: Any) -> list[Any]:
    """The padding is zeros."""
    chosen, count = create(list(inputs))
    return [tf.where(tf.range(tf.size(chosen)) < count, chosen, 0), count]


def _stack(step: Step, create: _Create, items: Any, shape: Any) -> list[Any]:
    """XLA would stack the whole capacity of a list that grows."""
    source = items
    while source.op.type in ("Identity", "While", "StatelessWhile"):
        source = source.op.inputs[source.value_index]
    if source.op.type in ("EmptyTensorList", "TensorListPushBack", "TensorListPopBack"):
        raise UnsupportedError(f"{step} reads a list that grows, and xlapy needs its size ahead")
    return create([items, shape])


#: By op: takes the step, a way to make the op, and the inputs.
CORRECTIONS: dict[str, Callable[..., list[Any]]] = {
    "Bucketize": _bucketize,
    "Cast": _cast,
    "LeftShift": _shift,
    "NonMaxSuppressionV4": _suppression,
    "RightShift": _shift,
    "TensorListStack": _stack,
    "TopKV2": _top_k,
}
