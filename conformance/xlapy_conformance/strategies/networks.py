"""Small whole models, with generated sizes and weights."""

from __future__ import annotations

import math
from collections.abc import Callable

from xlapy.ir import F32, I32, Builder, TensorType, Value, ops
from xlapy_conformance.strategies.draft import Draft
from xlapy_conformance.strategies.folds import max_pool
from xlapy_conformance.strategies.quantized import quantized_network
from xlapy_conformance.strategies.values import Fill


def _width(draft: Draft) -> int:
    return draft.choose.integer(1, 33, (5, 8, 16, 17, 24, 33))


def _input(draft: Draft, *shape: int) -> Value:
    return draft.bind(draft.tensor(shape, F32, Fill.SMOOTH))


def _weights(draft: Draft, *shape: int) -> Value:
    scale = 1 / math.sqrt(math.prod(shape[:-1]))
    return draft.build.constant(draft.tensor(shape, F32, Fill.SMOOTH) * scale, F32)


def _biased(draft: Draft, x: Value) -> Value:
    return draft.build.add(x, draft.build.broadcast_to(_weights(draft, x.shape[-1]), x.shape))


def _dense(draft: Draft, x: Value, width: int) -> Value:
    return _biased(draft, draft.build.matmul(x, _weights(draft, x.shape[-1], width)))


def _softmax(build: Builder, logits: Value) -> Value:
    """Spelt out, as an exporter writes it."""
    return ops.Softmax(logits.type.rank - 1).decompose(build, logits)


def _perceptron(draft: Draft) -> list[Value]:
    build = draft.build
    hidden = build.maximum(_dense(draft, _input(draft, _width(draft), 19), _width(draft)), 0)
    return [_softmax(build, _dense(draft, hidden, 10))]


def _convolutional(draft: Draft) -> list[Value]:
    build, batch, channels = draft.build, draft.choose.integer(1, 3), _width(draft)
    image = _input(draft, batch, 9, 10, 3)
    ones, layout = (1, 1), ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
    same = ops.Convolution(ones, ones, ones, ones, ones, (False, False), *layout, 1, 1, F32)
    features = build.apply(same, image, _weights(draft, 3, 3, 3, channels))
    active = build.maximum(_biased(draft, features), 0)
    pooled = max_pool(build, active)
    return [pooled, _dense(draft, build.divide(build.reduce_sum(pooled, (1, 2)), 20), 10)]


def _transformer(draft: Draft) -> list[Value]:
    build, length, heads, size = draft.build, _width(draft), 2, 6
    width = heads * size
    tokens = draft.bind(draft.indices((length,), 29, I32))
    x = ops.Take().decompose(build, _weights(draft, 30, width), tokens)
    normal = ops.LayerNorm(1e-5).decompose(build, x)
    query, key, value = (
        build.transpose(build.reshape(_dense(draft, normal, width), (length, heads, size)), order)
        for order in ((1, 0, 2), (1, 2, 0), (1, 0, 2))
    )
    scores = build.multiply(build.matmul(query, key), size**-0.5)
    rows, columns = (build.iota(scores.shape, I32, axis) for axis in (1, 2))
    weights = _softmax(build, build.select(build.compare("GE", rows, columns), scores, -1e9))
    mixed = build.reshape(build.transpose(build.matmul(weights, value), (1, 0, 2)), x.shape)
    x = build.add(x, _dense(draft, mixed, width))
    hidden = ops.Gelu(True).decompose(build, _dense(draft, x, 17))
    return [x, build.add(x, _dense(draft, hidden, width))]


def _recurrent(draft: Draft) -> list[Value]:
    steps, width = draft.choose.integer(1, 5), _width(draft)
    zeros = draft.build.full(TensorType((1, width), F32), 0)
    sequence, weights = _input(draft, steps, width), _weights(draft, width, width)
    state = [draft.build.constant(0, I32), zeros, sequence, weights]

    def step(build: Builder, at: Value, hidden: Value, rows: Value, weights: Value) -> list[Value]:
        zero = build.constant(0, I32)
        row = build.apply(ops.DynamicSlice((1, width)), rows, at, zero)
        hidden = build.tanh(build.add(build.matmul(hidden, weights), row))
        rows = build.apply(ops.DynamicUpdateSlice(), rows, hidden, at, zero)
        return [build.add(at, 1), hidden, rows, weights]

    types = [value.type for value in state]
    condition = Builder.trace(types, lambda build, at, *_: build.compare("LT", at, steps))
    return list(
        draft.build.apply_all(ops.While(condition, Builder.trace(types, step)), *state)[1:3]
    )


def _training_step(draft: Draft) -> list[Value]:
    build, batch, features = draft.build, _width(draft), _width(draft)
    x, weights = _input(draft, batch, features), _input(draft, features, 7)
    labels = build.broadcast_in_dim(draft.bind(draft.indices((batch,), 6, I32)), (batch, 7), (0,))
    wanted = build.convert(build.compare("EQ", labels, build.iota((batch, 7), I32, 1)), F32)
    likelihood = _softmax(build, build.matmul(x, weights))
    loss = build.negate(build.reduce_sum(build.multiply(wanted, build.log(likelihood)), (0, 1)))
    gradient = build.matmul(build.transpose(x, (1, 0)), build.subtract(likelihood, wanted))
    return [loss, build.subtract(weights, build.multiply(gradient, 0.1))]


MODELS: dict[str, Callable[[Draft], list[Value]]] = {
    "perceptron": _perceptron,
    "convolutional": _convolutional,
    "transformer": _transformer,
    "recurrent": _recurrent,
    "training_step": _training_step,
    "quantized": quantized_network,
}
