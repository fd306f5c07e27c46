"""Random ops as TensorFlow's CPU kernels define them, which is not as XLA's do.

XLA has another generator for the stateless ops, and fixes the seed of the others when it compiles.
The formulas are those of `philox_random.h` and `random_distributions.h`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from xlapy.errors import UnsupportedError
from xlapy.importers.tensorflow.graphs import Step

_PHILOX, _THREEFRY = 1, 2
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_SCRAMBLING_KEY = 0x02461E29_3EC8F720
#: A truncated normal sets this many words aside for each number, as it may reject some.
_RESERVED_WORDS = 256
#: Fewer than 4 of 20 normal numbers lie within 2 deviations once in 10**20 times.
_CANDIDATES = 20
_MANTISSA_BITS = {tf.float16: 10, tf.bfloat16: 7, tf.float32: 23}
_Draw: TypeAlias = Callable[..., Any]
_xor = tf.bitwise.bitwise_xor


def _halves(wide: Any) -> list[Any]:
    """The low word, then the high one."""
    return [tf.cast(wide, tf.uint32), tf.cast(tf.bitwise.right_shift(wide, 32), tf.uint32)]


def _joined(low: Any, high: Any) -> Any:
    return tf.bitwise.left_shift(tf.cast(high, tf.uint64), 32) | tf.cast(low, tf.uint64)


def _philox(key: Any, counter: Any, blocks: Any) -> Any:
    """Philox4x32-10: four words, on a new last axis, for each block number."""
    blocks = tf.cast(blocks, tf.uint64)
    return tf.ensure_shape(_rounds(key, counter, blocks), blocks.shape.concatenate([4]))


# Tracing its hundreds of ops takes a while, so it is done once for all shapes.
@tf.function(input_signature=[tf.TensorSpec(None, tf.uint64)] * 3, autograph=False)  # type: ignore[untyped-decorator]
def _rounds(key: Any, counter: Any, blocks: Any) -> Any:
    low = counter[0] + blocks
    high = counter[1] + tf.cast(low < counter[0], tf.uint64)
    words, keys = [*_halves(low), *_halves(high)], _halves(key[0])
    for _ in range(10):
        low0, high0 = _halves(tf.cast(words[0], tf.uint64) * _MULTIPLIERS[0])
        low1, high1 = _halves(tf.cast(words[2], tf.uint64) * _MULTIPLIERS[1])
        words = [_xor(high1, _xor(words[1], keys[0])), low1, _xor(high0, _xor(words[3], keys[1]))]
        words.append(low0)
        keys = [each + step for each, step in zip(keys, _KEY_STEPS)]
    return tf.stack(words, -1)


def _key_and_counter(seed: Any) -> list[Any]:
    counter = tf.bitcast(tf.cast(seed, tf.int64), tf.uint64)
    mixed = tf.unstack(_philox(tf.constant([_SCRAMBLING_KEY], tf.uint64), counter, 0), 4)
    zero = tf.constant(0, tf.uint64)
    return [tf.stack([_joined(*mixed[:2])]), tf.stack([zero, _joined(*mixed[2:])])]


def _words_for(dtype: Any) -> int:
    return 2 if dtype.size == 8 else 1


def _stream(key: Any, counter: Any, count: Any, dtype: Any) -> Any:
    """Whole blocks with enough words for `count` numbers."""
    blocks = (count * _words_for(dtype) + 3) // 4
    return tf.reshape(_philox(key, counter, tf.range(blocks)), [-1])


def _unit(words: Any, dtype: Any) -> Any:
    """Numbers in [0, 1), from the low bits of each word or pair of words."""
    if dtype == tf.float64:
        bits, mantissa = 52, _joined(words[1::2], words[::2])
    else:
        bits, mantissa = _MANTISSA_BITS[dtype], words
    exact = tf.float64 if dtype == tf.float64 else tf.float32
    return tf.cast(tf.cast(mantissa & ((1 << bits) - 1), exact) * 2.0**-bits, dtype)


def _gaussian(words: Any, dtype: Any) -> Any:
    """The Box-Muller transform, in f32 for the narrower types."""
    unit = _unit(words, tf.float64 if dtype == tf.float64 else tf.float32)
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(unit[::2], 1e-7)))
    angle = 2 * math.pi * unit[1::2]
    return tf.reshape(tf.stack([tf.sin(angle) * radius, tf.cos(angle) * radius], -1), [-1])


def _uniform(key: Any, counter: Any, count: Any, dtype: Any) -> Any:
    return _unit(_stream(key, counter, count, dtype), dtype)


def _normal(key: Any, counter: Any, count: Any, dtype: Any) -> Any:
    return tf.cast(_gaussian(_stream(key, counter, count, dtype), dtype), dtype)


def _truncated_normal(key: Any, counter: Any, count: Any, dtype: Any) -> Any:
    """Each group of numbers takes the first in range from a stream of its own."""
    group = 4 // _words_for(dtype)
    starts = tf.range(tf.cast((count + group - 1) // group, tf.int64))
    starts *= group * _RESERVED_WORDS // 4
    blocks = starts[:, None] + tf.range(_CANDIDATES // group, dtype=tf.int64)
    words = tf.reshape(_philox(key, counter, blocks), [-1])
    candidates = tf.reshape(_gaussian(words, dtype), [-1, 1, _CANDIDATES])
    is_inside = tf.abs(candidates) < 2
    places = tf.cumsum(tf.cast(is_inside, tf.int32), -1, exclusive=True)
    is_chosen = is_inside & tf.equal(places, tf.range(group)[:, None])
    return tf.cast(tf.reshape(tf.reduce_sum(tf.where(is_chosen, candidates, 0), -1), [-1]), dtype)


def _integers(key: Any, counter: Any, count: Any, dtype: Any, *bounds: Any) -> Any:
    words = _stream(key, counter, count, dtype)
    bits = _joined(words[::2], words[1::2]) if dtype.size == 8 else words
    if bounds:
        low, high = (tf.bitcast(each, bits.dtype) for each in bounds)
        bits = low + bits % (high - low)
    return tf.bitcast(bits, dtype)


def _multinomial(step: Step, logits: Any, samples: Any, seed: Any) -> Any:
    """The CPU kernel's numbers on one thread. On several, its own depend on how many there are."""
    count = tf.shape(logits)[0] * samples
    key, counter = _key_and_counter(seed)
    drawn = _uniform(key, counter, count, tf.float64)[:count]
    logits = tf.cast(logits, tf.float64)
    logits = tf.where(tf.math.is_finite(logits), logits, tf.constant(-math.inf, tf.float64))
    totals = tf.cumsum(tf.exp(logits - tf.reduce_max(logits, 1, keepdims=True)), 1)
    sought = tf.reshape(drawn, [tf.shape(logits)[0], samples]) * totals[:, -1:]
    is_passed = ~(totals[:, None, :] > sought[..., None])
    return tf.reduce_sum(tf.cast(is_passed, step.attributes["output_dtype"].type), -1)


_DISTRIBUTIONS: dict[str, _Draw] = {
    "StatelessRandomUniform": _uniform,
    "StatelessRandomNormal": _normal,
    "StatelessTruncatedNormal": _truncated_normal,
    "StatelessRandomUniformInt": _integers,
    "StatelessRandomUniformFullInt": _integers,
}


def stateless(step: Step, inputs: list[Any]) -> list[Any] | None:
    """The results of a stateless random op. None for any other, and where XLA's are right."""
    if step.op == "StatelessRandomGetAlg":
        return [tf.constant(_PHILOX)]
    if step.op == "StatelessRandomGetKeyCounter":
        return _key_and_counter(*inputs)
    if step.op == "StatelessRandomGetKeyCounterAlg":
        return [*_key_and_counter(*inputs), tf.constant(_PHILOX)]
    if step.op == "StatelessMultinomial":
        return [_multinomial(step, *inputs)]
    if step.op == "StatelessParameterizedTruncatedNormal":
        raise UnsupportedError(f"xlapy cannot draw the numbers that TensorFlow does for {step}")
    if (draw := _DISTRIBUTIONS.get(step.op.removesuffix("V2"))) is None:
        return None
    if step.op.endswith("V2"):
        shape, key, counter, algorithm, *bounds = inputs
        if tf.get_static_value(algorithm) == _THREEFRY:  # Only XLA has it.
            return None
    else:
        shape, seed, *bounds = inputs
        key, counter = _key_and_counter(seed)
    return [_drawn(draw, step.attributes["dtype"].type, shape, key, counter, *bounds)]


def _drawn(draw: _Draw, dtype: int, shape: Any, key: Any, counter: Any, *bounds: Any) -> Any:
    count = tf.cast(tf.reduce_prod(shape), tf.int32)
    return tf.reshape(draw(key, counter, count, tf.as_dtype(dtype), *bounds)[:count], shape)


def _shuffled(step: Step, seed: Any, rows: Any) -> Any:
    if rows.shape.rank == 0:
        return rows
    keys = tf.raw_ops.StatelessRandomUniformFullInt(
        shape=tf.shape(rows)[:1], seed=seed, dtype=tf.int32
    )
    return tf.gather(rows, tf.raw_ops.TopKV2(input=keys, k=tf.shape(rows)[0]).indices)


def _seeded(op: str, *names: str) -> _Draw:
    """The stateless `op`, which has these names for the stateful one's inputs."""

    def draw(step: Step, seed: Any, *inputs: Any) -> Any:
        if op in _DISTRIBUTIONS and tf.get_static_value(inputs[0]) is None:
            # XLA's generators need the shape as numbers.
            dtype = (step.attributes.get("dtype") or step.attributes["Tout"]).type
            return _drawn(
                _DISTRIBUTIONS[op], dtype, inputs[0], *_key_and_counter(seed), *inputs[1:]
            )
        given = dict(zip(names, inputs, strict=True))
        if "means" not in given:  # There, the parameters give the type.
            given |= {k: v.type for k, v in step.attributes.items() if k.endswith("dtype")}
        return getattr(tf.raw_ops, op)(seed=seed, **given)

    return draw


def _parameterized(step: Step, seed: Any, shape: Any, *parameters: Any) -> Any:
    """The stateful op has parameters for each row, and the stateless one broadcasts them."""
    column = tf.concat([[-1], tf.ones_like(shape[1:], tf.int32)], 0)
    draw = _seeded(f"Stateless{step.op}", "shape", "means", "stddevs", "minvals", "maxvals")
    return draw(step, seed, shape, *[tf.reshape(each, column) for each in parameters])


#: By op: takes the step, a fresh seed and the inputs. Any generator will do for these.
STATEFUL: dict[str, Any] = {
    "Multinomial": _seeded("StatelessMultinomial", "logits", "num_samples"),
    "ParameterizedTruncatedNormal": _parameterized,
    "RandomShuffle": _shuffled,
    "RandomStandardNormal": _seeded("StatelessRandomNormal", "shape"),
    "RandomUniform": _seeded("StatelessRandomUniform", "shape"),
    "RandomUniformInt": _seeded("StatelessRandomUniformInt", "shape", "minval", "maxval"),
    "TruncatedNormal": _seeded("StatelessTruncatedNormal", "shape"),
}
