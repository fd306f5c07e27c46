"""Random tensors from a seed, which is four ui32 words as `ops.FreshSeed` gives.

An element's bits depend on the seed and on its flat position alone, so they are the same however
the tensor is padded or divided among tasks.
"""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.importers import distributions
from xlapy.importers.tracing.tensor import Tensor, widened
from xlapy.ir import F64, U32, U64, ElementType, Value
from xlapy.ir.ops.random import threefry


def _positions(seed: Tensor, shape: Sequence[int]) -> Tensor:
    position = seed.like(0).broadcast_to(shape)
    for axis, size in enumerate(shape):
        position = position * position.like(size) + position.positions(axis, U32)
    return position


def draw_bits(seed: Tensor, shape: Sequence[int], element: ElementType) -> list[Value]:
    """Two independent tensors of bits, each enough for one float of this type."""
    position = _positions(seed, shape)
    counter = (position + seed.at(0, 2)).value, seed.at(0, 3).broadcast_to(shape).value

    def block(first_key_word: Tensor) -> list[Value]:
        return threefry(seed.build, (first_key_word.value, seed.at(0, 1).value), counter)

    if element != F64:
        return block(seed.at(0, 0))
    halves = zip(block(seed.at(0, 0)), block(~seed.at(0, 0)))
    return [(seed.wrap(a).to(U64) << 32 | seed.wrap(b).to(U64)).value for a, b in halves]


def draw_unit(seed: Tensor, shape: Sequence[int], element: ElementType) -> Tensor:
    """Numbers in [0, 1), in f64 for that type and otherwise in f32."""
    return seed.wrap(distributions.unit_interval(seed.build, draw_bits(seed, shape, element)[0]))


def draw_normal(seed: Tensor, shape: Sequence[int], element: ElementType) -> Tensor:
    """With mean 0 and deviation 1, in the type that `draw_unit` gives."""
    moments = [seed.like(each, widened(element)).broadcast_to(shape).value for each in (0, 1)]
    return seed.wrap(distributions.normal(seed.build, *draw_bits(seed, shape, element), *moments))


def draw_rough_unit(seed: Tensor, shape: Sequence[int]) -> Tensor:
    """Like `draw_unit` in f32, with a fifth of the work. It is good enough for a dropout's mask."""
    bits = _positions(seed, shape)
    for key in (0, 1):
        # MurmurHash3's last step, in which each bit of the input reaches every bit of the result.
        bits = bits + seed.at(0, key)
        bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
        bits = bits ^ (bits >> 16)
    return seed.wrap(distributions.unit_interval(seed.build, bits.value))


def fork(seed: Tensor, number: Tensor | int) -> Tensor:
    """Another seed, which is unrelated for each number. Draw nothing from the first as well."""
    return seed.wrap(draw_bits(seed ^ seed.like(number).to(U32), seed.shape, U32)[0])
