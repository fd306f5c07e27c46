"""`PackedDot` on weights that are laid out for a SIMD processor, where a lane is a column.

The integers of a row lie in 32-bit words, `bits` words to each chunk of 32 integers. They are cut
into planes of 8, 4, 2 or 1 bits, so that no field straddles a byte. The four bytes of a word hold
fields of four neighbouring integers, which one shift and one mask therefore bring out together.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
from attrs import frozen

from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.graph import Value
from xlapy.ir.ops.elementwise import Elementwise
from xlapy.ir.ops.packed import GroupQuantized, unpack_bits
from xlapy.ir.types import F32, I32, U8, Array, Kind, TensorType

if TYPE_CHECKING:
    from xlapy.ir.builder import Builder

CHUNK = 32


def _planes(bits: int) -> Iterator[tuple[int, int]]:
    """Each plane's lowest bit and width. They are also its first word in a chunk, and its words."""
    first = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield first, width
            first += width


def interleave(packed: Array, bits: int) -> Array:
    """The words of each row of packed integers."""
    integers = unpack_bits(packed, bits)
    integers = np.pad(integers, ((0, 0), (0, -integers.shape[1] % CHUNK)))
    quads = integers.view("<u4").reshape(len(integers), -1, CHUNK // 4)
    words = np.zeros((*quads.shape[:2], bits), np.uint32)
    for first, width in _planes(bits):
        fields = quads >> first & ((1 << width) - 1) * 0x01010101
        for number, shift in enumerate(range(0, 8, width)):
            words[..., first : first + width] |= fields[..., number :: 8 // width] << shift
    return words.reshape(len(words), -1).view(np.int32)


def _integers(build: Builder, words: Value, bits: int, *, by_fours: bool) -> Value:
    """Each row's integers: one to an i32, or `by_fours`, one to each of its bytes."""
    rows, chunks = words.shape[0], words.shape[1] // bits
    words, places = build.reshape(words, (rows, chunks, bits)), 1 if by_fours else 4
    planes = []
    for first, width in _planes(bits):
        shape = (rows, chunks, width, 8 // width, places)
        own = build.slice_axis(words, 2, first, first + width)
        # As a view of an iota, a shift is a constant wherever a schedule unrolls the depth.
        shifts = build.slice(
            build.reshape(build.iota([32], I32), (4, 8)), (0, 0), (places, 8), (1, width)
        )
        fields = build.shift_right_logical(
            build.broadcast_in_dim(own, shape, (0, 1, 2)),
            build.broadcast_in_dim(build.transpose(shifts, (1, 0)), shape, (3, 4)),
        )
        fields = build.and_(fields, ((1 << width) - 1) * (0x01010101 if by_fours else 1))
        fields = build.shift_left(fields, first) if first else fields
        planes.append(build.reshape(fields, (rows, chunks * 8 * places)))
    return reduce(build.or_, planes)


@frozen
class ByteDots(Elementwise):
    """The sum of the products of the bytes of `n` words with those of `n` more.

    The first words hold unsigned bytes below `2**bits`, and the others signed bytes.
    """

    dialect = "xlapy"
    kinds = Kind.SIGNED

    bits: int

    def formula(self, *words: Array) -> Array:
        def bytes_of(some: Sequence[Array], dtype: type) -> Array:
            return np.stack(some, -1).view(dtype).astype(np.int32)

        half, words = len(words) // 2, np.broadcast_arrays(*words)
        products = bytes_of(words[:half], np.uint8) * bytes_of(words[half:], np.int8)
        return np.asarray(products.sum(-1, np.int32))

    def decompose(self, build: Builder, *words: Value) -> Value:
        products = [
            build.multiply(
                build.and_(build.shift_right_logical(unsigned, shift), 0xFF),
                build.shift_right_arithmetic(build.shift_left(signed, 24 - shift), 24),
            )
            for unsigned, signed in zip(words, words[len(words) // 2 :])
            for shift in range(0, 32, 8)
        ]
        return reduce(build.add, products)


@frozen
class InterleavedDot(GroupQuantized):
    """Operands are (x, words, scales) and perhaps offsets."""

    def result_type(self, x: TensorType, words: TensorType, *scaling: TensorType) -> TensorType:
        return x.with_shape((*x.shape[:-1], words.shape[0]))

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(operands[0].rank - 1))

    def decompose(self, build: Builder, x: Value, words: Value, *scaling: Value) -> Value:
        integers = _integers(build, words, self.bits, by_fours=False)
        integers = build.slice_axis(integers, 1, 0, scaling[0].shape[1] * self.group_size)
        weights = self.dequantized(build, integers, *scaling, element=x.element)
        return self.multiplied(build, x, build.slice_axis(weights, 1, 0, x.shape[-1]), 1)


@frozen
class RoundedDot(GroupQuantized):
    """An `InterleavedDot` of an input that has been rounded to 8 bits, which gives f32.

    The input comes as three operands: its bytes, four to a word, and then the scale and the sum of
    each run of `step` of them.
    """

    @property
    def step(self) -> int:
        return math.gcd(self.group_size, CHUNK)

    def result_type(self, x: TensorType, *rest: TensorType) -> TensorType:
        return TensorType((*x.shape[:-1], rest[2].shape[0]), F32)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(operands[0].rank - 1), 3)

    def decompose(self, build: Builder, x: Value, *rest: Value) -> Value:
        x_scales, x_sums, words, scales, *offsets = rest
        (*rows, runs), count = x_scales.shape, self.step // 4
        (columns, groups), last = scales.shape, len(rows)
        shape = (*rows, columns, runs)

        def of_row(value: Value) -> Value:
            return build.broadcast_in_dim(value, shape, (*range(last), last + 1))

        def of_column(value: Value) -> Value:
            return build.broadcast_to(value, shape)

        def of_group(value: Value) -> Value:
            stretched = build.broadcast_in_dim(value, (columns, groups, runs // groups), (0, 1))
            return of_column(build.reshape(stretched, (columns, runs)))

        def each_word(value: Value) -> list[Value]:
            axis = value.type.rank - 1
            return [build.slice_axis(value, axis, at, runs * count, count) for at in range(count)]

        fours = _integers(build, words, self.bits, by_fours=True)
        factors = *map(of_column, each_word(fours)), *map(of_row, each_word(x))
        dots, sums = build.apply(ByteDots(self.bits), *factors), of_row(x_sums)
        if offsets and offsets[0].element == U8:
            zeros = build.add(build.convert(offsets.pop(), I32), self.zero_point)
            dots = build.subtract(dots, build.multiply(of_group(zeros), sums))
        elif self.zero_point:
            dots = build.subtract(dots, build.multiply(sums, self.zero_point))
        terms = build.multiply(build.convert(dots, F32), of_group(build.convert(scales, F32)))
        for each in offsets:
            shifts = build.multiply(build.convert(sums, F32), of_group(build.convert(each, F32)))
            terms = build.add(terms, shifts)
        return build.reduce_sum(build.multiply(terms, of_row(x_scales)), -1)


#: Each is one kernel, which decodes the weights as it multiplies.
INTERLEAVED_DOTS = (InterleavedDot, RoundedDot)
