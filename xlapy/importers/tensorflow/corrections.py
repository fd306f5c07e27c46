"""Ops for which XLA's kernel gives other values than TensorFlow's CPU kernel."""

from __future__ import annotations

import math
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
    """The padding is zeros. XLA's kernel is sound only with padding, so that is cut off after."""
    boxes, scores, most, overlap, least = (*inputs, -math.inf)[:5]
    chosen, count = tf.raw_ops.NonMaxSuppressionV4(
        boxes=boxes,
        scores=scores,
        max_output_size=most,
        iou_threshold=overlap,
        score_threshold=least,
        pad_to_max_output_size=True,
        name=step.name,
    )
    if step.op == "NonMaxSuppressionV4" and step["pad_to_max_output_size"]:
        return [tf.where(tf.range(tf.size(chosen)) < count, chosen, 0), count]
    return [chosen[:count], count][: len(step.definition.output_arg)]


def _stack(step: Step, create: _Create, items: Any, shape: Any) -> list[Any]:
    """XLA would stack the whole capacity of a list that grows."""
    source = items
    while source.op.type in ("Identity", "While", "StatelessWhile"):
        source = source.op.inputs[source.value_index]
    if source.op.type in ("EmptyTensorList", "TensorListPushBack", "TensorListPopBack"):
        raise UnsupportedError(f"{step} reads a list that grows, and xlapy needs its size ahead")
    return create([items, shape])


def _arg_extreme(step: Step, create: _Create, numbers: Any, axis: Any) -> list[Any]:
    """A NaN is passed over, where XLA forgets what came before it."""
    if numbers.dtype.is_floating:
        worst = tf.constant(-math.inf if step.op == "ArgMax" else math.inf, numbers.dtype)
        numbers = tf.where(tf.math.is_nan(numbers), worst, numbers)
    return create([numbers, axis])


def _power(step: Step, create: _Create, base: Any, exponent: Any) -> list[Any]:
    """TensorFlow's graph optimizer takes a root for a constant half, which differs at -inf."""
    known = tf.get_static_value(exponent) if exponent.shape.rank == 0 else None
    if known is not None and base.dtype.is_floating and abs(known) == 0.5:
        return [(tf.sqrt if known > 0 else tf.math.rsqrt)(base, name=step.name)]
    return create([base, exponent])


def _cross_entropy(step: Step, create: _Create, logits: Any, labels: Any) -> list[Any]:
    """A label of 0 times a logit of -inf is NaN, where XLA leaves that class out."""
    loss, gradient = create([logits, labels])
    is_undefined = tf.reduce_any(tf.equal(labels, 0) & tf.equal(logits, -math.inf), -1)
    return [tf.where(is_undefined, tf.constant(math.nan, loss.dtype), loss), gradient]


def _strided_slice(step: Step, create: _Create, source: Any, *bounds: Any) -> list[Any]:
    """Beside a computed index, as in `x[i, 1:]`, XLA starts each range at 0 and steps by 1.

    So the indices are taken first, and the ranges from what is left.
    """
    masks = {name: value.i for name, value in step.attributes.items() if name.endswith("_mask")}
    single, new = masks["shrink_axis_mask"], masks["new_axis_mask"]
    if not single or tf.get_static_value(bounds[0]) is not None:
        return create([source, *bounds])
    entries = [x.op.inputs if x.op.type == "Pack" else tf.unstack(x) for x in bounds]
    places = range(len(entries[0]))
    kept = [at for at in places if not single >> at & 1]
    if not (ranges := sum(1 << at for at in kept) & ~new & ~masks["ellipsis_mask"]):
        return create([source, *bounds])
    whole = [
        tf.stack([each[at] if single >> at & 1 else tf.constant(fill, x.dtype) for at in places])
        for x, each, fill in zip(bounds, entries, (0, 0, 1))
    ]
    picked = tf.strided_slice(source, *whole, **masks | {"begin_mask": ranges, "end_mask": ranges})
    # Each new axis is there by now, and is taken whole.
    left = {name: masks[name] | new for name in ("begin_mask", "end_mask")}
    left["ellipsis_mask"] = masks["ellipsis_mask"]
    left = {
        name: sum((mask >> at & 1) << place for place, at in enumerate(kept))
        for name, mask in left.items()
    }
    rest = [tf.stack([each[at] for at in kept]) for each in entries]
    return [tf.strided_slice(picked, *rest, **left, name=step.name)]


#: By op: takes the step, a way to make the op, and the inputs.
CORRECTIONS: dict[str, Callable[..., list[Any]]] = {
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "Bucketize": _bucketize,
    "Cast": _cast,
    "LeftShift": _shift,
    **{f"NonMaxSuppressionV{version}": _suppression for version in (2, 3, 4)},
    "Pow": _power,
    "RightShift": _shift,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "StridedSlice": _strided_slice,
    "TensorListStack": _stack,
    "TopKV2": _top_k,
}
