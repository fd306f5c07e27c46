"""Graphs whose sizes are open, or come from data, with plain TensorFlow's results as expected."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import xlapy
from tests.importers.tensorflow.test_meaning import as_array, assert_same, traced
from tests.support.texts import FULL

pytestmark = pytest.mark.integration

KERNEL = np.random.default_rng(0).normal(size=(3, 2, 4, 4)).astype(np.float32) / 8
#: The last three share their capacities.
SIZES = [(2, 5), (3, 14), (4, 13), (3, 16)]


def rows(batch, length):
    return np.random.default_rng(length).normal(size=(batch, length, 4)).astype(np.float32)


def opened(body):
    spec = tf.TensorSpec([None, None, 4])
    return tf.function(body, input_signature=[spec], autograph=False)


def assert_runs_open(model, draw, backend):
    run = xlapy.compile(model, backend, fallback=False)
    for sizes in SIZES:
        assert_same(run(draw(*sizes)), model(draw(*sizes)))
    assert (run.compilations, run.report.specialized) == (2, ())


def length(x):
    return tf.shape(x)[1]


def labels(x):
    return tf.argmax(x, 2, tf.int32)


def windows(x):
    image = tf.stack([x, -x, x * x], 2)
    shape = [tf.shape(x)[0], 2 * length(x), 3, 4]
    return (
        tf.nn.conv2d(image, KERNEL, [2, 1], "SAME"),
        tf.nn.conv2d(image, KERNEL[:, :, :2], 1, [[0, 0], [2, 1], [0, 0], [0, 0]]),
        tf.nn.depthwise_conv2d(image, KERNEL, [1, 1, 1, 1], "VALID"),
        tf.nn.conv1d(x, KERNEL[:, 0], 1, "SAME", dilations=2),
        tf.nn.atrous_conv2d(image, KERNEL, 2, "SAME"),
        tf.nn.conv2d_transpose(image, KERNEL, shape, [2, 1], "SAME"),
        tf.nn.avg_pool2d(image, 3, 2, "SAME"),
        tf.nn.max_pool2d(image, 2, 2, "VALID"),
        tf.image.resize(image, shape[1:3]),
        tf.image.resize(image, [7, 5], "nearest"),
    )


def summed_in_a_loop(x):
    def step(i, total):
        return i + 1, total + tf.reduce_sum(x[:, i : i + 2], 1) * x[:, i]

    return tf.while_loop(lambda i, _: i < length(x), step, (0, x[:, 0]))[1]


FUNCTIONS = {
    "reductions": lambda x: (
        *[f(x, 1) for f in (tf.reduce_mean, tf.reduce_max, tf.reduce_prod, tf.argmin)],
        tf.reduce_any(x > 2, [0, 1], keepdims=True),
        tf.nn.softmax(x, 1),
        tf.nn.log_softmax(x, 1),
        tf.cumsum(x, 1, exclusive=True, reverse=True),
        tf.sort(x, 1),
        tf.einsum("bik,bjk->bij", x, x) - tf.matmul(x, x, transpose_b=True) / 2,
    ),
    "sizes": lambda x: (
        tf.reshape(x, [-1, 2]) / tf.cast(tf.size(x), tf.float32),
        tf.range(1, length(x), 3) + length(x) % 3,
        tf.range(tf.cast(length(x), tf.float32)),
        x[:, : length(x) // 2],
        tf.tile(x, [1, 2, 1]),
        tf.linalg.band_part(tf.ones([length(x)] * 2), -1, 0),
        tf.cond(length(x) > 13, lambda: x + 1, lambda: -x),
    ),
    "moves": lambda x: (
        *(x[:, :-1], x[-1], x[..., None, ::-2], x[:, -3:, 1], x[:, -2:0:-3]),
        tf.slice(x, [0, 1, 1], [-1, 2, -1]),
        tf.concat([x, tf.reverse(x, [1])], 1),
        *tf.split(x, [2, -1], 1),
        tf.pad(x, [[0, 1], [2, length(x)], [0, 0]], constant_values=3),
        tf.pad(x, [[0, 0], [2, 1], [1, 0]], "REFLECT"),
        tf.gather(x, labels(x), axis=1, batch_dims=1),
        tf.gather_nd(x, [[1, 2], [0, 4]]),
        tf.one_hot(labels(x), 4, axis=1),
        tf.math.unsorted_segment_sum(x, labels(x), 4),
        tf.tensor_scatter_nd_update(x, [[1, length(x) - 1]], tf.ones([1, 4])),
    ),
    "windows": windows,
    "rows": lambda x: (
        tf.eye(length(x)),
        tf.reverse_sequence(x, labels(x)[:, 0], 1, 0),
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels(-x), x),
        tf.nn.softmax_cross_entropy_with_logits(tf.abs(x), x),
        tf.nn.lrn(x[:, :, None], 1, 2.0, 0.5, 0.75),
        wide := tf.nn.depth_to_space(x[:, :, None], 2),
        tf.nn.space_to_depth(tf.tile(wide, [1, 1, 2, 1]), 2),
        *tf.unique(labels(x)[0]),
    ),
    "loops": lambda x: (summed_in_a_loop(x), tf.map_fn(tf.nn.gelu, x)),
    "noise": lambda x: tf.random.stateless_normal(tf.shape(x), [1, 2]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_compiles_for_capacities(name):
    assert_runs_open(opened(FUNCTIONS[name]), rows, "cpu" if FULL else "reference")


def test_fresh_noise_has_an_open_shape():
    function = opened(lambda x: tf.random.uniform(tf.shape(x), 2, 5, tf.int32))
    run = xlapy.compile(function, "reference", buckets={"x:0": [4], "x:1": [16]})
    first, second = (np.asarray(run(rows(3, 13))[0]) for _ in range(2))
    assert first.shape == (3, 13, 4) and set(first.flat) == {2, 3, 4} and (first != second).any()
    assert (run.compilations, run.report.specialized) == (1, ())


def test_a_keras_saved_model_compiles_for_capacities(tmp_path):
    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int32")
    x = layers.Conv1D(4, 3, 2, "same", activation="relu")(layers.Embedding(9, 4)(ids))
    x = layers.MaxPool1D(2, padding="same")(layers.BatchNormalization()(x))
    x = layers.LSTM(4, return_sequences=True, dropout=0.1, go_backwards=True)(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True))
    model = keras.Model(ids, layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(x)))
    model.export(tmp_path, verbose=False)
    run = xlapy.compile(xlapy.load(tmp_path), fallback=False)
    for sizes in SIZES:
        tokens = np.random.default_rng(0).integers(0, 9, sizes, np.int32)
        np.testing.assert_allclose(run(tokens)[0], model(tokens), atol=1e-4)
    assert (run.compilations, run.report.specialized) == (2, ())
    with pytest.raises(xlapy.CheckError, match=r"embedding.*got 9"):
        run(np.full((3, 13), 9, np.int32))


@pytest.mark.parametrize(
    ("body", "node"),
    [
        (lambda x: tf.roll(x[0], 1, 0) + tf.reduce_sum(x), r"\(Roll\) needs x:1"),
        (
            lambda x: tf.TensorArray(x.dtype, tf.shape(x)[0]).unstack(x).concat(),
            r"\(TensorListConcat",
        ),
    ],
)
def test_an_op_with_no_rule_is_compiled_for_each_size_and_named(body, node):
    run = xlapy.compile(function := opened(body), "reference")
    for sizes in SIZES[:3]:
        assert_same(run(rows(*sizes)), function(rows(*sizes)))
    assert run.compilations == 3
    assert any(re.search(node, each) for each in run.report.specialized)


def test_sizes_that_disagree_are_an_error_with_open_sizes_too():
    run = xlapy.compile(opened(lambda x: tf.reshape(x, [-1, 8]) + x[0, 4, 0]), "reference")
    for sizes in [(2, 5), (4, 14)]:
        run(rows(*sizes))
    for sizes, message in [((3, 13), "Reshape"), ((4, 4), "out of bounds")]:
        with pytest.raises(xlapy.XlapyError, match=message):
            run(rows(*sizes))


BOXES = np.float32([[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]] * 2)
FROM_DATA = {
    "mask": lambda x: (tf.reverse(y := tf.boolean_mask(x, x > 0), [0]), tf.tile(y, [2]), y[1:]),
    "repeat": lambda x: tf.sort(tf.repeat(x, tf.cast(x > 0, tf.int32) * 2)),
    "where": lambda x: tf.where(tf.reshape(x, [2, 3]) > 0),
    "unique": lambda x: (*tf.unique_with_counts(x), *tf.unique(tf.cast(x > 0, tf.int64))),
    "range": lambda x: tf.range(tf.cast(tf.abs(x[0]), tf.int32)) * 2,
    "suppression": lambda x: tf.image.non_max_suppression(BOXES, x, 4, score_threshold=0.0),
    "branch": lambda x: tf.cond(x[0] > 0, lambda: x[:2], lambda: x),
}


@pytest.mark.parametrize("name", FROM_DATA)
def test_a_size_may_come_from_data(name):
    samples = as_array([[3, 2, 1, -4, 2.5, 1], [-5, 0, -0.0, -1, -5, -2], [1, 2, 3, 4, 5, 6]])
    run = xlapy.compile(function := traced(FROM_DATA[name], samples[0]), fallback=False)
    for x in samples:
        assert_same(run(x), function(x))
    assert run.compilations <= 2


def test_the_mean_of_a_selection():
    function = tf.function(
        lambda x: tf.reduce_mean(x[x > 0]), input_signature=[tf.TensorSpec([None])]
    )
    run = xlapy.compile(function, fallback=False)
    for repeats in (22, 19, 20):
        assert float(np.asarray(run(np.float32([1, -2, 3] * repeats))[0])) == 2
    assert run.compilations == 2


def test_a_slice_at_a_computed_start_compiles_once():
    function = traced(lambda i: tf.range(6.0)[i : i + 2], 0)
    run = xlapy.compile(function, fallback=False)
    for i in np.int32([1, 0, 4, 5, 9, -3, -1, -9]):
        assert_same(run(i), function(i))
    assert run.compilations == 1
