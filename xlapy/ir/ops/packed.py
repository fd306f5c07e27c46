"""A product and a gather on weights that are quantized by groups and packed in bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
from attrs import field, frozen

from xlapy.ir import ops
from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.graph import Value
from xlapy.ir.ops.composite import Composite
from xlapy.ir.types import F32, F64, I32, U8, Array, ElementType, TensorType

if TYPE_CHECKING:
    from xlapy.ir.builder import Builder


def pack_bits(integers: Array, bits: int) -> Array:
    """Each row's low `bits` bits end to end, the lowest first. Zeros fill its last byte."""
    *rows, count = integers.shape
    if 8 % bits == 0 and count * bits % 8 == 0:
        fields, together = integers.astype(np.uint8) & (1 << bits) - 1, 8 // bits
        return reduce(
            np.bitwise_or, [fields[..., x::together] << x * bits for x in range(together)]
        )
    each = np.unpackbits(integers.astype(np.uint8)[..., None], -1, bits, "little")
    return np.packbits(each.reshape(*rows, count * bits), -1, "little")


def unpack_bits(packed: Array, bits: int) -> Array:
    """The inverse of `pack_bits`, for rows with no bits to spare."""
    if 8 % bits == 0:
        fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, -1).reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)
    each = np.unpackbits(packed, -1, bitorder="little").reshape(*packed.shape[:-1], -1, bits)
    return np.packbits(each, -1, "little")[..., 0]


def unpacked(build: Builder, packed: Value, bits: int) -> Value:
    """`unpack_bits` of a matrix, as i32. It takes only views and elementwise ops, which fuse."""
    rows, length = packed.shape
    # Give each byte once for each of its pieces. Every integer is then a run of `stride` pieces.
    piece = math.gcd(bits, 8)
    pieces, stride, count = 8 // piece, bits // piece, length * 8 // bits
    repeated = build.broadcast_in_dim(packed, (rows, length, pieces), (0, 1))
    repeated = build.reshape(repeated, (rows, length * pieces))

    def byte_of(number: int) -> Value:
        return build.convert(build.slice_axis(repeated, 1, number, count * stride, stride), I32)

    word = byte_of(0)
    if bits == 8:
        return word
    if stride > 1:
        word = build.or_(word, build.shift_left(byte_of(stride - 1), 8))
    shift = build.and_(build.multiply(build.iota((rows, count), I32, 1), bits), 7)
    return build.and_(build.shift_right_logical(word, shift), (1 << bits) - 1)


@frozen
class GroupQuantized(Composite):
    """An op on a matrix of floats, whose rows are cut into groups of `group_size`.

    Its last operands are (packed[N, B], scales[N, G]) and perhaps offsets[N, G], where a row has
    `G` groups, the last of which may be partly unused. `packed` is ui8, and holds each row's
    integers `q >= 0` as `pack_bits` lays them out. A weight is, in f32 (f64 for f64 results):

    - `(q - zero_point) * scale` with no offsets;
    - `(q - zero_point) * scale + offset` with float offsets;
    - `(q - zero_point - offset) * scale` with ui8 offsets.
    """

    bits: int
    group_size: int
    zero_point: int = field(default=0, kw_only=True)

    def check_weights(self, given: Sequence[TensorType], width: int) -> None:
        """`given` are all the operands, and `width` is the number of weights in a row."""
        bits, size = self.bits, self.group_size
        self.require(len(given) in (3, 4), given, "inputs", "it takes 3 or 4 operands")
        self.require(2 <= bits <= 8, given, "bits", "a weight must have from 2 to 8 bits")
        problem = f"a group of {size} weights of {bits} bits must fill whole bytes"
        self.require(size > 0 and size * bits % 8 == 0, given, "group_size", problem)
        problem = f"it must be from 0 to {(1 << bits) - 1}"
        self.require(0 <= self.zero_point < 1 << bits, given, "zero_point", problem)
        _, packed, scales, *offsets = given
        is_matrix = packed.rank == 2 and packed.element == U8 and packed.size > 0
        self.require(is_matrix, given, "packed", "the packed weights must be a matrix of ui8")
        groups = -(-width // size)
        length = groups * size * bits // 8
        problem = f"a row of {width} weights of {bits} bits in groups of {size} is {length} bytes"
        self.require(packed.shape[1] == length, given, "packed", problem)
        shape = (packed.shape[0], groups)
        fits = scales.shape == shape and scales.element.is_float
        self.require(fits, given, "scales", f"the scales must be floats of shape {list(shape)}")
        fits = all(x.shape == shape and (x.element.is_float or x.element == U8) for x in offsets)
        problem = f"the offsets must be floats or ui8 of shape {list(shape)}"
        self.require(fits, given, "offsets", problem)

    def dequantized(
        self, build: Builder, integers: Value, scales: Value, *offsets: Value, element: ElementType
    ) -> Value:
        """The weights that whole groups of i32 `integers` stand for, to give `element` results."""
        (rows, groups), element = scales.shape, F64 if element == F64 else F32

        def spread(each: Value, element: ElementType) -> Value:
            shape = (rows, groups, self.group_size)
            stretched = build.broadcast_in_dim(build.convert(each, element), shape, (0, 1))
            return build.reshape(stretched, integers.shape)

        if self.zero_point:
            integers = build.subtract(integers, self.zero_point)
        if offsets and offsets[0].element == U8:
            integers, offsets = build.subtract(integers, spread(offsets[0], I32)), ()
        weights = build.multiply(build.convert(integers, element), spread(scales, element))
        return build.add(weights, spread(offsets[0], element)) if offsets else weights

    @staticmethod
    def multiplied(build: Builder, x: Value, weights: Value, depth_axes: int) -> Value:
        """A product over the last axes of both, which is rounded once, to the type of `x`."""
        left, right = (range(each.type.rank - depth_axes, each.type.rank) for each in (x, weights))
        dot = ops.DotGeneral((), (), left, right, x.element)
        return build.apply(dot, build.convert(x, weights.element), weights)


@frozen
class PackedDot(GroupQuantized):
    """`x[..., K]` times the transpose of weights [N, K], which gives [..., N] in the type of `x`.

    Operands are (x, packed, scales) and perhaps offsets. With `may_round_input`, a backend may
    first move each element of `x` by up to 1/254 of the largest in its group, as rounding the
    group to 8 bits does. A group that is not all finite may then give NaN. The reference does not.
    """

    may_round_input: bool = field(default=False, kw_only=True)

    def result_type(self, *given: TensorType) -> TensorType:
        is_input = bool(given) and given[0].rank > 0 and given[0].element.is_float
        self.require(is_input, given, "x", "the input must be floats with at least one axis")
        self.check_weights(given, given[0].shape[-1])
        return given[0].with_shape((*given[0].shape[:-1], given[1].shape[0]))

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        last = operands[0].rank - 1
        columns = AxisLoop(dict.fromkeys(range(1, len(operands)), 0), last)
        return [*shared_loops(range(last)), columns]

    def decompose(self, build: Builder, x: Value, packed: Value, *scaling: Value) -> Value:
        integers = unpacked(build, packed, self.bits)
        weights = self.dequantized(build, integers, *scaling, element=x.element)
        (*rows, depth), (columns, length) = x.shape, weights.shape
        if depth < length:
            x = build.pad(x, 0, [0] * x.type.rank, [0] * len(rows) + [length - depth])
        # With an axis for the groups and one for what shares a byte, a tile loads each only once.
        together = 8 // math.gcd(self.bits, 8)
        axes = length // self.group_size, self.group_size // together, together
        x, weights = build.reshape(x, (*rows, *axes)), build.reshape(weights, (columns, *axes))
        return self.multiplied(build, x, weights, len(axes))


@frozen
class PackedTake(GroupQuantized):
    """Rows of weights [N, width], in the type of the scales: row `i` is `clamp(indices[i])`.

    Operands are (indices[M], packed, scales) and perhaps offsets.
    """

    width: int

    def result_type(self, *given: TensorType) -> TensorType:
        is_vector = bool(given) and given[0].rank == 1 and given[0].element.is_integer
        self.require(is_vector, given, "indices", "the indices must be a vector of integers")
        self.check_weights(given, self.width)
        return given[2].with_shape((given[0].shape[0], self.width))

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops([0])

    def decompose(self, build: Builder, indices: Value, *tables: Value) -> Value:
        packed, *scaling = (ops.Take().decompose(build, table, indices) for table in tables)
        element = scaling[0].element
        integers = unpacked(build, packed, self.bits)
        weights = self.dequantized(build, integers, *scaling, element=element)
        return build.convert(build.slice_axis(weights, 1, 0, self.width), element)
