"""One kernel per primitive. NumPy stands in for your device's library."""

import numpy as np

from xlapy.ir import Array, Op, ops


def run_kernel(op: Op, *inputs: Array) -> Array:
    x = inputs[0] if inputs else None
    match op:
        case ops.Iota(type=result, axis=axis):
            counts = np.indices(result.shape, sparse=True)[axis]
            return np.broadcast_to(counts.astype(result.dtype), result.shape)
        case ops.BroadcastInDim(shape=shape, axes=axes):
            new_axes = [axis for axis in range(len(shape)) if axis not in axes]
            return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(axes)), new_axes), shape)
        case ops.Reshape(shape=shape):
            return x.reshape(shape)
        case ops.Transpose(permutation=permutation):
            return x.transpose(permutation)
        case ops.Slice(start=start, limit=limit, strides=strides):
            return x[tuple(map(slice, start, limit, strides))]
        case ops.Concatenate(axis=axis):
            return np.concatenate(inputs, axis)
        case ops.Take():
            return x[np.clip(inputs[1], 0, len(x) - 1)]
        case ops.Put(combine=combine):
            return put(COMBINERS[combine], *inputs)
        case ops.Reduce(axes=(axis,)):
            return reduce(SCALAR[type(op.combiner)], np.moveaxis(x, axis, 0), inputs[1])
        case ops.DotGeneral():
            return np.matmul(*inputs)
        case ops.Compare(direction=direction):
            return COMPARISONS[direction](*inputs)
        case ops.Convert(element=element):
            truncates = x.dtype.kind == "f" and element.is_integer
            return saturate(x, element.dtype) if truncates else x.astype(element.dtype)
        case ops.Bitcast(element=element):
            return x.view(element.dtype)
    return SCALAR[type(op)](*inputs)


def put(combine, table, indices, rows):
    """In place, since the table is also the output; and in order, since indices may repeat."""
    for index, row in zip(indices.tolist(), rows):
        if 0 <= index < len(table):
            table[index] = combine(table[index], row)
    return table


def reduce(combine, rows, initial):
    """Fold the first axis in halves, which keeps the rounding error of a long sum small."""
    rows = np.concatenate([np.full((1, *rows.shape[1:]), initial), rows])
    while half := len(rows) // 2:
        rows = np.concatenate([combine(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    return rows[0]


def saturate(x, dtype):
    """A float out of the integer's range becomes the nearest end of it, and NaN becomes 0."""
    low, high = dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)
    inside = np.where(np.isnan(x), 0, x).astype(dtype)
    return np.where(x <= float(low), low, np.where(x >= float(high), high, inside))


def divide(x, y):
    """Integers round toward zero, and x / 0 has every bit set."""
    if x.dtype.kind == "f":
        return x / y
    return np.where(y == 0, ~x.dtype.type(0), (x - np.fmod(x, y)) // y)


def remainder(x, y):
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def maximum(x, y):
    """NumPy's maximum keeps NaN, as it must, but does not rank +0 above -0."""
    return np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y))


def minimum(x, y):
    return np.where(x == y, np.where(np.signbit(x), x, y), np.minimum(x, y))


def on_bits(shift):
    """Both operands count as unsigned. NumPy gives 0 for a shift by the width or more."""
    return lambda x, y: shift(x.view(f"u{x.itemsize}"), y.view(f"u{x.itemsize}")).view(x.dtype)


SCALAR = {
    ops.Add: np.add,
    ops.Subtract: np.subtract,
    ops.Multiply: np.multiply,
    ops.Divide: divide,
    ops.Remainder: remainder,
    ops.Maximum: maximum,
    ops.Minimum: minimum,
    ops.Select: np.where,
    ops.And: np.bitwise_and,
    ops.Or: np.bitwise_or,
    ops.Xor: np.bitwise_xor,
    ops.ShiftLeft: on_bits(np.left_shift),
    ops.ShiftRightLogical: on_bits(np.right_shift),
    ops.Floor: np.floor,
    ops.Sqrt: np.sqrt,
    ops.Exp: np.exp,
    ops.Log: np.log,
}
COMBINERS = {"replace": lambda held, new: new, "add": np.add, "max": maximum, "min": minimum}
COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
