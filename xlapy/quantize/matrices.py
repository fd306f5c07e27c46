"""Rounds matrices of weights to integers, with a scale for each group along a row."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from attrs import frozen

from xlapy.ir import Array
from xlapy.ir.ops.packed import pack_bits
from xlapy.ir.weights import hold
from xlapy.quantize.report import relative

#: So many weights are worked on at a time, which keeps the temporaries in the cache.
_BLOCK = 1 << 16
#: The group sizes to choose from, by bits. Kernels work on runs of 32 weights.
_GROUP_SIZES = {4: (32,), 8: (32, 64, 96, 128)}
#: The integers that a group's largest weight may be scaled to, by bits. Beyond 8, it is clipped.
_PEAKS = {4: (8.0, 6.8, 7.2, 7.6, 8.4, 8.8, 9.3), 8: (127.0,)}
_SCALE_BYTES = 4


@frozen(eq=False)
class QuantizedMatrix:
    """The operands and attributes of a `GroupQuantized` op."""

    packed: Array
    scales: Array
    bits: int
    group_size: int
    relative_error: float

    @property
    def zero_point(self) -> int:
        return 1 << self.bits - 1


def row_bytes(width: int, bits: int, group_size: int) -> int:
    return math.ceil(width / group_size) * (group_size * bits // 8 + _SCALE_BYTES)


def choose_group_size(width: int, bits: int, wanted: int | None) -> int:
    """The one that takes the fewest bytes, since zeros fill the last group of a row."""
    sizes = (wanted,) if wanted else _GROUP_SIZES[bits]
    return min(min(sizes, key=lambda size: row_bytes(width, bits, size)), width + -width % 4)


def row_blocks(matrix: Array) -> Iterator[slice]:
    step = max(_BLOCK // matrix.shape[1], 1)
    return (slice(top, top + step) for top in range(0, len(matrix), step))


def pack_matrix(matrix: Array, bits: int, group_size: int) -> QuantizedMatrix | None:
    """None if a weight is not finite."""
    (rows, width), working = matrix.shape, np.float64 if matrix.itemsize > 4 else np.float32
    groups, lost, whole = math.ceil(width / group_size), 0.0, 0.0
    packed = np.empty((rows, groups * group_size * bits // 8), np.uint8)
    scales = np.empty((rows, groups), working)
    for block in row_blocks(matrix):
        weights = np.zeros((len(packed[block]), groups * group_size), working)
        weights[:, :width] = matrix[block]
        if not np.isfinite(weights).all():
            return None
        # With a group in each column, NumPy's loops are long ones.
        columns = np.ascontiguousarray(weights.reshape(-1, group_size).T)
        integers, steps, errors = _round_columns(columns, bits)
        unsigned = (integers + (1 << bits - 1)).astype(np.uint8)
        packed[block] = pack_bits(unsigned.T.reshape(weights.shape), bits)
        scales[block] = steps.reshape(-1, groups)
        lost, whole = lost + errors[0], whole + errors[1]
    return QuantizedMatrix(hold(packed), hold(scales), bits, group_size, relative(lost, whole))


def _round_columns(columns: Array, bits: int) -> tuple[Array, Array, tuple[float, float]]:
    """The integers, each column's scale, and the summed squares of the errors and of the weights.

    There is one more negative integer than positive, so a scale has the sign that makes the largest
    weight negative. Each way to round gets its least-squares scale, and the best is kept.
    """
    low, high = columns.min(0), columns.max(0)
    peaks = np.where(high > -low, -high, -low)
    unit, middle = columns / np.where(peaks == 0, 1, peaks), 1 << bits - 1

    def rounded(peak: Array | float) -> Array:
        return np.asarray(np.rint(unit * peak).clip(-middle, middle - 1))

    def fitted(integers: Array) -> tuple[Array, Array]:
        """The best scale, and how much of the column's summed squares it accounts for."""
        products = np.einsum("ij,ij->j", unit, integers)
        scale = products / np.maximum(np.einsum("ij,ij->j", integers, integers), 1)
        return scale, scale * products

    choices, best = np.array(_PEAKS[bits], unit.dtype), np.intp(0)
    if len(choices) > 1:
        best = np.argmax([fitted(rounded(each))[1] for each in choices], 0)
    integers = rounded(choices[best])
    scales = fitted(integers)[0]
    with np.errstate(over="ignore"):
        squares = np.square(peaks.astype(np.float64))
        lost, whole = (np.square(x).sum(0) @ squares for x in (unit - integers * scales, unit))
    return integers, scales * peaks, (float(lost), float(whole))
