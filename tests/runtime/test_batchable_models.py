"""Real models, and those of JAX and TensorFlow, are batched if and only if they may be."""

import numpy as np
import pytest

import xlapy
from tests.support.minilm import minilm_path, padded_sentences
from tests.support.open_programs import objection
from xlapy.importers.onnx import from_onnx
from xlapy.runtime import Device
from xlapy.serving import BatchQueue, Scheduler
from xlapy.serving.batch_sizes import BatchingParameters
from xlapy.serving.servables.endpoint import Endpoint
from xlapy.serving.servables.interface import LoadContext

pytestmark = pytest.mark.integration


def test_a_server_batches_minilms_sentences_of_different_lengths():
    import onnxruntime

    parameters = BatchingParameters(max_batch_size=3, batch_timeout_micros=10**9)
    model, sizes = xlapy.load(minilm_path()), []
    endpoint = Endpoint(model, LoadContext(Device("cpu:threads=1"), batching=parameters))
    queue = BatchQueue(scheduler := Scheduler(1), parameters, observe=lambda x, _: sizes.append(x))
    requests = [dict(zip(endpoint.signature.inputs, padded_sentences(n))) for n in (5, 19, 12)]

    def ask():
        return [each.result() for each in [endpoint.submit(queue, x) for x in requests]]

    replies = ask() and ask()
    scheduler.close()
    assert sizes[-1] == 3
    peer = onnxruntime.InferenceSession(minilm_path())
    for request, reply in zip(requests, replies):
        (actual,), (expected,) = reply.values(), peer.run(None, request)
        np.testing.assert_allclose(actual, expected, atol=2e-5, strict=True)


def test_minilm_with_dynamic_quantization_is_not_batched():
    assert "mixes rows" in objection(xlapy.load(minilm_path("model_quantized")))


def test_resnet50_is_batched():
    from benchmarks.vision_models import resnet50

    assert objection(from_onnx(resnet50()), 10_000) is None


def exported(function, *shapes):
    import jax

    scope = jax.export.SymbolicScope()
    sizes = [jax.export.symbolic_shape(each, scope=scope) for each in shapes]
    specs = [jax.ShapeDtypeStruct(each, np.float32) for each in sizes]
    return xlapy.parse(jax.export.export(jax.jit(function))(*specs).mlir_module())


def test_a_jax_lstm_is_batched_if_its_first_axis_is_not_time():
    import jax
    import jax.numpy as jnp

    weights = np.ones((7, 16), np.float32)

    def cell(state, x):
        i, f, g, o = jnp.split(jnp.concatenate([x, state[0]], 1) @ weights, 4, 1)
        memory = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        hidden = jax.nn.sigmoid(o) * jnp.tanh(memory)
        return (hidden, memory), hidden

    def over_time(x):
        return jax.lax.scan(cell, (jnp.zeros((x.shape[1], 4)),) * 2, x)[1]

    batch_major = exported(lambda x: over_time(x.swapaxes(0, 1)).swapaxes(0, 1), "b, t, 3")
    assert objection(batch_major) is None
    assert objection(exported(over_time, "t, 2, 3"))


def test_jax_sizes():
    import jax
    import jax.numpy as jnp

    def ids(x):
        return x.astype(int)

    for function in (
        lambda x: jax.nn.softmax(x.reshape(-1, 2)).reshape(x.shape) / x.shape[1],
        lambda x: jnp.take_along_axis(x, ids(x), 1),
        lambda x: jnp.arange(9.0)[ids(x)] + jnp.cumsum(x, 1) + jnp.sort(x, 1),
        lambda x: x.at[:, 1].set(x[:, 2]) + jnp.argmax(x, 1)[:, None],
        lambda x: x[jnp.arange(x.shape[0]), ids(x[:, 0])],
        jax.vmap(lambda row: row.at[ids(row[0])].add(row[ids(row[1])])),
    ):
        assert objection(exported(function, "b, 4")) is None
    for function in (
        lambda x: x / x.shape[0],
        lambda x: x - x.mean(0),
        lambda x: x * jnp.minimum(x.shape[0], 2),
        lambda x: jax.lax.cond(jnp.equal(x.shape[0], 3), jnp.sin, jnp.cos, x),
    ):
        assert objection(exported(function, "b, 4"))
    assert objection(exported(lambda x: x + jnp.arange(x.shape[0])[:, None], "b, 4"))


def test_keras_models_are_batched(tmp_path):
    import keras
    from keras import layers

    words = keras.Input((None,), dtype="int32")
    x = layers.LSTM(4, return_sequences=True)(layers.Embedding(9, 4)(words))
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(x, x))
    text = keras.Model(words, layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(x)))
    stack = [
        layers.Conv2D(2, 3),
        layers.BatchNormalization(),
        layers.MaxPool2D(),
        layers.Dropout(0.5),
    ]
    images = keras.Sequential([keras.Input((8, 8, 3)), *stack, layers.Flatten(), layers.Dense(2)])
    images.export(tmp_path, verbose=False)
    assert objection(xlapy.load(text)) is None
    assert objection(xlapy.load(tmp_path)) is None


def test_tensorflow_sizes():
    import tensorflow as tf

    def model(function):
        spec = tf.TensorSpec([None, 4])
        return xlapy.load(tf.function(function, autograph=False).get_concrete_function(spec))

    def rows(x):
        return tf.shape(x)[0]

    def times(x, number):
        return x * tf.cast(number, tf.float32)

    def asserting(holds):
        def function(x):
            tf.debugging.Assert(holds(x), ["no"])
            return -x

        return function

    def checked(x):
        tf.debugging.assert_positive(x)
        tf.debugging.assert_greater(rows(x), 0)
        return x

    for function in (
        lambda x: times(x, tf.shape(x)[1]) + tf.zeros([rows(x), 1]),
        lambda x: tf.reshape(tf.nn.softmax(tf.reshape(x, [rows(x) * 2, 2])), tf.shape(x)),
        lambda x: tf.gather(x, tf.cast(x, tf.int32), batch_dims=1),
        checked,
    ):
        assert objection(model(function)) is None
    for function in (
        lambda x: times(x, tf.minimum(rows(x), 2)),
        lambda x: times(x, rows(x[:2])),
        lambda x: x + tf.reduce_sum(tf.ones([rows(x)])[:2]),
        lambda x: tf.cond(tf.equal(rows(x), 3), lambda: -x, lambda: x),
    ):
        assert objection(model(function))
    assert objection(model(lambda x: x - tf.reduce_mean(x, 0)))
    assert objection(model(lambda x: x + tf.random.normal([])))
    assert objection(model(lambda x: times(x, tf.reduce_sum(tf.range(0, rows(x), 8)))))
    assert "mixes rows" in objection(model(asserting(lambda x: tf.reduce_sum(x) > 0)))
    assert "fails its check" in objection(model(asserting(lambda x: rows(x) < 4)))
