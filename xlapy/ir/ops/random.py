"""Counter-based random bits (Salmon and others, 2011), laid out exactly as XLA:CPU does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from attrs import frozen

from xlapy.ir import ops
from xlapy.ir.graph import Value
from xlapy.ir.op import MultiResultOp
from xlapy.ir.ops.control import run_region
from xlapy.ir.types import U32, U64, Array, Kind, TensorType, integer_type

if TYPE_CHECKING:
    from xlapy.ir.builder import Builder

_STATE_SIZES = {"THREE_FRY": (2,), "PHILOX": (2, 3), "DEFAULT": (2, 3)}


@frozen
class RngBitGenerator(MultiResultOp):
    """Takes the state, a ui64 key followed by a counter. Results are (next state, bits).

    `algorithm` is THREE_FRY, PHILOX or DEFAULT, which means PHILOX.
    """

    arity = 1

    algorithm: str
    type: TensorType

    def result_type(self, state: TensorType) -> tuple[TensorType, TensorType]:
        given = (state,)
        known = self.algorithm in _STATE_SIZES
        self.require(known, given, "I1", "the algorithm must be DEFAULT, THREE_FRY or PHILOX")
        vector = state.rank == 1 and state.element == U64
        self.require(vector, given, "I2", "the state must be a vector of ui64")
        sizes = _STATE_SIZES[self.algorithm]
        problem = f"the state must have {' or '.join(map(str, sizes))} elements"
        self.require(state.size in sizes, given, "C2", problem)
        element = self.type.element
        plain = element.kind in Kind.INTEGER | Kind.FLOAT and element.bits != 6
        self.require(plain, given, "output", f"it cannot give {element} elements")
        return state, self.type

    def evaluate(self, state: Array) -> tuple[Array, ...]:
        from xlapy.ir.builder import Builder  # The builder imports the ops.

        return run_region(Builder.trace([TensorType.of(state)], self.decompose), [state])

    def decompose(self, build: Builder, state: Value) -> tuple[Value, Value]:
        """The generator in 32-bit arithmetic. Wider numbers are lists of words, lowest first."""
        flat = build.reshape(build.apply(ops.BitcastResize(U32), state), (2 * state.type.size,))
        words = [
            build.reshape(build.slice_axis(flat, 0, i, i + 1), ()) for i in range(flat.type.size)
        ]
        key, counter = words[:2], words[2:]
        element, shape = self.type.element, self.type.shape
        word_shape = (*shape, 2) if element.bits == 64 else shape
        if self.algorithm == "THREE_FRY":
            blocks, axis = _threefry_blocks(word_shape, element.bits)
            lanes = threefry(build, key, _count_from(build, counter, blocks))
            bits = _interleave(build, lanes, axis, word_shape or (1,))
        else:
            blocks = (-(-math.prod(word_shape) // 4),)
            # A short state has no upper half to its counter, and the key stands in for it.
            lanes = _philox(build, key, _count_from(build, (counter + key)[:4], blocks))
            bits = _interleave(build, lanes, 0, (math.prod(word_shape),))
        bits = build.reshape(bits, word_shape)
        if element.bits == 64:
            bits = build.apply(ops.BitcastResize(U64), bits)
        bits = build.convert(bits, integer_type(element.bits, signed=False))
        advanced = key + _add_word(build, counter, build.constant(math.prod(blocks), U32))
        pairs = build.concatenate([build.reshape(word, (1,)) for word in advanced], 0)
        next_state = build.apply(ops.BitcastResize(U64), build.reshape(pairs, (*state.shape, 2)))
        return next_state, build.bitcast(bits, element)


def _threefry_blocks(word_shape: tuple[int, ...], bits: int) -> tuple[tuple[int, ...], int]:
    """The grid of two-word blocks, and the axis along which a block's words are neighbours."""
    sizes = word_shape or (1,)
    even = [axis for axis, size in enumerate(sizes) if size % 2 == 0]
    axis = (even[-1] if bits == 64 else even[0]) if even else sizes.index(max(sizes))
    return (*sizes[:axis], -(-sizes[axis] // 2), *sizes[axis + 1 :]), axis


def _interleave(build: Builder, lanes: Sequence[Value], axis: int, shape: Sequence[int]) -> Value:
    """Take from each lane in turn along `axis`, until `shape` is full."""
    blocks = lanes[0].shape
    before, after = blocks[:axis], blocks[axis + 1 :]
    columns = [build.reshape(lane, (*before, blocks[axis], 1, *after)) for lane in lanes]
    joined = build.concatenate(columns, axis + 1)
    merged = build.reshape(joined, (*before, blocks[axis] * len(lanes), *after))
    return build.slice_axis(merged, axis, 0, shape[axis])


def _add_word(build: Builder, number: Sequence[Value], carry: Value) -> list[Value]:
    total = []
    for word in number:
        total.append(build.add(build.broadcast_to(word, carry.shape), carry))
        carry = build.convert(build.compare("LT", total[-1], carry), U32)
    return total


def _count_from(build: Builder, counter: Sequence[Value], shape: Sequence[int]) -> list[Value]:
    return _add_word(build, counter, build.reshape(build.iota((math.prod(shape),), U32), shape))


def threefry(build: Builder, key: Sequence[Value], counter: Sequence[Value]) -> list[Value]:
    """Threefry-2x32 with 20 rounds."""
    schedule = [*key, build.xor(build.xor(*key), 0x1BD11BDA)]
    schedule = [build.broadcast_to(word, counter[0].shape) for word in schedule]
    low, high = build.add(counter[0], schedule[0]), build.add(counter[1], schedule[1])
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            low = build.add(low, high)
            parts = build.shift_left(high, turn), build.shift_right_logical(high, 32 - turn)
            high = build.xor(build.or_(*parts), low)
        low = build.add(low, schedule[group % 3])
        high = build.add(build.add(high, schedule[(group + 1) % 3]), group)
    return [low, high]


def _philox(build: Builder, key: Sequence[Value], counter: Sequence[Value]) -> list[Value]:
    """Philox-4x32 with 10 rounds."""

    def mix(factor: Value, multiplier: int, other: Value, key_word: Value) -> list[Value]:
        upper = build.apply(ops.Mulhi(), *build.alike(factor, multiplier))
        keyed = build.xor(other, build.broadcast_to(key_word, other.shape))
        return [build.xor(upper, keyed), build.multiply(factor, multiplier)]

    words = list(counter)
    for _ in range(10):
        a, b, c, d = words
        words = mix(c, 0xCD9E8D57, b, key[0]) + mix(a, 0xD2511F53, d, key[1])
        key = build.add(key[0], 0x9E3779B9), build.add(key[1], 0xBB67AE85)
    return words
