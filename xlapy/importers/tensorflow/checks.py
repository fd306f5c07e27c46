"""The values on which TensorFlow's CPU kernels raise, and which XLA's let pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from xlapy.importers.tensorflow.control_flow import Guard, loop
from xlapy.importers.tensorflow.graphs import Step
from xlapy.importers.tensorflow.strings import Strings


class Condition(NamedTuple):
    message: str
    holds: Any
    #: The numbers to blame, in the shape of `holds`.
    value: Any = None


Conditions = Iterator[Condition]


def _size(tensor: Any, axis: Any) -> Any:
    known = tf.get_static_value(axis)
    size = None if known is None or tensor.shape.rank is None else tensor.shape[int(known)]
    return tf.shape(tensor)[axis] if size is None else size


def _within(what: str, index: Any, stop: Any, start: Any = 0) -> Conditions:
    """A `start` of None sets no lower bound."""
    known, bound = tf.get_static_value(index), tf.get_static_value(stop)
    if known is not None and bound is not None and np.all((known >= 0) & (known < bound)):
        return
    index = tf.cast(index, tf.int32) if index.dtype.size < tf.int32.size else index
    holds = index < tf.cast(stop, index.dtype)
    if start is not None:
        holds &= index >= tf.cast(start, index.dtype)
    if bound is None:
        limits = "in range"
    elif start is None:
        limits = f"below {np.asarray(bound).tolist()}"
    else:
        limits = f"in [{tf.get_static_value(start)}, {np.asarray(bound).tolist()})"
    yield Condition(f"{what} must be {limits}", holds, index)


def _read(step: Step, variable: Any) -> Any:
    dtype = step.attributes.get("dtype") or step.attributes["T"]
    return tf.raw_ops.ReadVariableOp(resource=variable, dtype=dtype.type)


def _gather(step: Step, source: Any, indices: Any, axis: Any = 0) -> Conditions:
    return _within("an index", indices, _size(source, axis))


def _variable_rows(step: Step, variable: Any, indices: Any, *_: Any) -> Conditions:
    axis = step.attributes["batch_dims"].i if step.op == "ResourceGather" else 0
    return _gather(step, _read(step, variable), indices, axis)


def _points(step: Step, shape: Any, indices: Any) -> Conditions:
    """Each row of `indices` is a point in the leading axes of `shape`."""
    policy = step.attributes.get("bad_indices_policy")
    if policy is None or policy.s != b"IGNORE":
        # A scatter takes a list of numbers as so many points on the first axis.
        is_list = indices.shape.rank == 1 and "Gather" not in step.op
        depth, known = 1 if is_list else _size(indices, -1), tf.get_static_value(shape)
        is_known = known is not None and isinstance(depth, int)
        yield from _within("an index", indices, (known if is_known else shape)[:depth])


def _tensor_points(step: Step, source: Any, indices: Any, *_: Any) -> Conditions:
    source = _read(step, source) if source.dtype == tf.resource else source
    return _points(step, tf.shape(source), indices)


def _slice(step: Step, source: Any, begin: Any, size: Any) -> Conditions:
    # Shape inference has already refused a constant that is out of range.
    if tf.get_static_value(begin) is None:
        room = tf.shape(source, begin.dtype) - tf.maximum(size, 0)
        yield Condition("a slice must lie within its tensor", (begin >= 0) & (begin <= room), begin)


def _strided_slice(step: Step, source: Any, begin: Any, *_: Any) -> Conditions:
    """A range is clamped, so only a single index can be wrong."""
    if tf.get_static_value(begin) is not None:
        return
    single, new, ellipsis = (
        step.attributes[f"{name}_mask"].i for name in ("shrink_axis", "new_axis", "ellipsis")
    )
    entries = [at for at in range(begin.shape[0]) if not new >> at & 1]
    for axis, at in enumerate(entries):
        if single >> at & 1:
            follows_ellipsis = 0 < ellipsis < 1 << at
            size = _size(source, axis - len(entries) if follows_ellipsis else axis)
            yield from _within("an index", begin[at], size, -size)


def _list_item(step: Step, items: Any, index: Any, *_: Any) -> Conditions:
    grows = step.attributes.get("resize_if_index_out_of_bounds")
    what = "xlapy cannot grow a TensorArray, so an index" if grows and grows.b else "an index"
    return _within(what, index, tf.raw_ops.TensorListLength(input_handle=items))


def _array_item(step: Step, handle: Any, index: Any, *rest: Any) -> Conditions:
    size = tf.raw_ops.TensorArraySizeV3(handle=handle, flow_in=rest[-1])
    return _within("an index", index, size)


def _unsorted_segments(step: Step, data: Any, ids: Any, count: Any) -> Conditions:
    """A negative id leaves its row out."""
    return _within("a segment id", ids, count, start=None)


def _permutation(step: Step, order: Any) -> Conditions:
    yield from _within("an index", order, _size(order, 0))
    ordered = tf.sort(order)
    yield Condition("an index must not repeat", ordered[1:] != ordered[:-1], ordered[1:])


def _lengths(step: Step, source: Any, lengths: Any) -> Conditions:
    return _within("a length", lengths, _size(source, step.attributes["seq_dim"].i) + 1)


def _sparse_points(step: Step, indices: Any, shape: Any, *_: Any) -> Conditions:
    yield from _within("an index", indices, shape)
    if step.attributes["validate_indices"].b and indices.shape.rank:
        strides = tf.math.cumprod(shape, exclusive=True, reverse=True)
        flat = tf.reduce_sum(indices * strides, 1) if indices.shape.rank == 2 else indices
        yield Condition("indices must be in order, and not repeat", flat[1:] > flat[:-1])


def _divisor(step: Step, dividend: Any, divisor: Any) -> Conditions:
    known = tf.get_static_value(divisor)
    if divisor.dtype.is_integer and (known is None or not np.all(known)):
        yield Condition("an integer divisor must not be zero", tf.not_equal(divisor, 0), divisor)


def _not_negative(what: str, numbers: Any) -> Conditions:
    if numbers.dtype.is_integer and not numbers.dtype.is_unsigned:
        yield Condition(f"{what} must not be negative", numbers >= 0, numbers)


def _bounds(step: Step, *inputs: Any) -> Conditions:
    low, high = inputs[-2:]
    yield Condition("maxval must be above minval", high > low, high)


def _band(step: Step, matrix: Any, lower: Any, upper: Any) -> Conditions:
    """A negative count keeps the whole triangle."""
    for count, axis in ((lower, -2), (upper, -1)):
        yield from _within("a count of diagonals", count, _size(matrix, axis) + 1, start=None)


def _invertible(step: Step, matrix: Any, *_: Any) -> Conditions:
    """TensorFlow raises where elimination meets a pivot of zero. XLA's method has no pivots."""

    def eliminate(at: Any, rest: Any, holds: Any) -> list[Any]:
        column = tf.gather(rest, at, axis=-1)
        largest = tf.argmax(tf.abs(column), -1, tf.int32)
        is_pivot = tf.equal(tf.range(size), largest[..., None])
        row = tf.reduce_sum(tf.where(is_pivot[..., None], rest, 0), -2)
        pivot = tf.gather(row, at, axis=-1)
        rest -= (column / pivot[..., None])[..., None] * row[..., None, :]
        return [at + 1, rest, holds & (tf.abs(pivot) > 0)]

    size = _size(matrix, -1)
    if matrix.shape.num_elements() == 0:
        return
    start = [tf.constant(0), matrix, tf.ones(tf.shape(matrix)[:-2], tf.bool)]
    end = loop(lambda at, *_: [at < size], eliminate, start, [False] * len(start), Guard())
    yield Condition("the matrix must be invertible", end[2])


def _finite(step: Step, numbers: Any) -> Conditions:
    message = step.attributes["message"].s.decode(errors="replace")
    yield Condition(f"{message}: a number must be finite", tf.math.is_finite(numbers), numbers)


def _assertion(step: Step, holds: Any, *data: Any) -> Conditions:
    # `tf.debugging` reduces its test, which hides the element that failed.
    while tf.is_symbolic_tensor(holds) and holds.op.type in ("Identity", "All", "Squeeze"):
        holds = holds.op.inputs[0]
    literals = [each.literal for each in data if isinstance(each, Strings)]
    texts = [text for each in literals if each is not None for text in each.flat]
    # A text such as "x = " introduces a tensor, which the message leaves out.
    words = b" ".join(text for text in texts if not text.endswith(b" = "))
    message = " ".join(["assertion failed:", *words.decode(errors="replace").split()])
    numbers = [
        each
        for each in data
        if tf.is_tensor(each) and (each.dtype.is_integer or each.dtype.is_floating)
        if each.shape.is_fully_defined() and each.shape == holds.shape
    ]
    yield Condition(message.rstrip(" :"), holds, numbers[0] if numbers else None)


def _each(pattern: str, names: str, rule: Callable[..., Conditions]) -> dict[str, Any]:
    return {pattern.format(name): rule for name in names.split()}


#: By op: takes the step and its inputs.
CHECKS: dict[str, Callable[..., Conditions]] = {
    **_each("{}", "Gather GatherV2", _gather),
    **_each("{}", "Div FloorDiv FloorMod Mod TruncateDiv TruncateMod", _divisor),
    **_each("{}", "StridedSlice TensorStridedSliceUpdate", _strided_slice),
    **_each("{}", "CheckNumerics CheckNumericsV2", _finite),
    **_each(
        "{}", "RandomUniformInt StatelessRandomUniformIntV2 StatelessRandomUniformInt", _bounds
    ),
    **_each("{}", "Bincount DenseBincount", lambda _, x, *__: _not_negative("a value", x)),
    **_each("Matrix{}", "Inverse Solve", _invertible),
    **_each("ResourceScatter{}", "Add Sub Mul Div Min Max Update", _variable_rows),
    **_each("ResourceScatterNd{}", "Add Sub Update", _tensor_points),
    **_each("TensorArray{}V3", "Read Write Gather Scatter", _array_item),
    **_each("TensorList{}", "GetItem SetItem Gather", _list_item),
    **_each("TensorScatter{}", "Add Sub Min Max Update", _tensor_points),
    **_each("UnsortedSegment{}", "Sum Prod Min Max", _unsorted_segments),
    "Assert": _assertion,
    "GatherNd": _tensor_points,
    "InvertPermutation": _permutation,
    "MatrixBandPart": _band,
    "Pow": lambda _, base, exponent: _not_negative("an integer exponent", exponent),
    "ResourceGather": _variable_rows,
    "ReverseSequence": _lengths,
    "ScatterNd": lambda step, indices, _, shape: _points(step, shape, indices),
    "Slice": _slice,
    "SparseSoftmaxCrossEntropyWithLogits": lambda _, logits, labels: _within(
        "a label", labels, _size(logits, -1)
    ),
    "SparseToDense": _sparse_points,
    "UnravelIndex": lambda _, index, shape: _within("an index", index, tf.reduce_prod(shape)),
}
