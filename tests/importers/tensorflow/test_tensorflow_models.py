import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import xlapy
from tests.support.texts import FULL
from xlapy.importers.tensorflow import from_tensorflow, load_signatures
from xlapy.ir import ops
from xlapy.text import print_module

pytestmark = pytest.mark.integration


def assert_close(actual, expected):
    expected = np.asarray(expected)
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=1e-4 * np.ptp(expected))


def mobilenet():
    model = keras.applications.MobileNetV2(
        (96, 96, 3), alpha=0.35, weights=None, classes=10, classifier_activation=None
    )
    if not FULL:
        head = keras.layers.GlobalAveragePooling2D()(model.get_layer("block_4_add").output)
        model = keras.Model(model.input, keras.layers.Dense(10)(head))
    # With the initial statistics the activations vanish, and any answer would be close.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images(8), training=True)
    return model


def images(batch):
    return np.random.default_rng(batch).normal(size=(batch, 96, 96, 3)).astype(np.float32)


def lstm():
    ids = keras.Input((12,), dtype="int32", name="ids")
    x = keras.layers.Embedding(50, 8)(ids)
    x = keras.layers.Bidirectional(keras.layers.LSTM(16, dropout=0.1))(x)
    return keras.Model(ids, keras.layers.Dense(3, activation="softmax")(x))


def attention():
    ids = keras.Input((12,), dtype="int32", name="ids")
    x = keras.layers.Embedding(50, 16)(ids)
    y = keras.layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x, use_causal_mask=True)
    x = keras.layers.LayerNormalization()(x + y)
    x = keras.layers.GlobalAveragePooling1D()(keras.layers.Dense(32, activation="gelu")(x))
    return keras.Model(ids, keras.layers.Dense(3)(x))


def tokens(batch):
    return np.random.default_rng(batch).integers(0, 50, (batch, 12), np.int32)


@pytest.mark.parametrize(
    ("make", "draw"), [(mobilenet, images), (lstm, tokens), (attention, tokens)]
)
def test_a_keras_saved_model_agrees_with_tensorflow(make, draw, tmp_path):
    keras.utils.set_random_seed(0)
    model = make()
    model.export(str(tmp_path / "saved"), verbose=False)
    run = xlapy.compile(xlapy.load(tmp_path / "saved"), "cpu", fallback=False)
    for batch in (1, 3):
        assert_close(run(draw(batch))[0], model(draw(batch)))


class Scaler(tf.Module):
    def __init__(self):
        self.weights = tf.Variable(np.arange(6, dtype=np.float32).reshape(3, 2))
        self.unused = tf.Variable(np.ones(1000, np.float32))
        self.table = tf.constant(np.arange(400, dtype=np.float32).reshape(200, 2))

    @tf.function(
        input_signature=[tf.TensorSpec([None, 3], name="x"), tf.TensorSpec([], name="gain")]
    )
    def score(self, x, gain):
        _ = self.unused + 1
        scores = x @ self.weights * gain + self.table[7]
        return {"scores": scores, "best": tf.argmax(scores, 1), "version": tf.constant(3)}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="text")])
    def read(self, text):
        return tf.strings.length(text)

    @tf.function(input_signature=[tf.TensorSpec([2], name="x")])
    def double(self, x):
        return 2 * x


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, scaler = tmp_path_factory.mktemp("tensorflow") / "scaler", Scaler()
    signatures = {"serving_default": scaler.score, "read": scaler.read, "double": scaler.double}
    tf.saved_model.save(scaler, str(folder), signatures=signatures)
    return folder


def test_signatures_names_and_open_sizes_are_kept(saved):
    assert set(load_signatures(saved)) == {"serving_default", "read", "double"}
    model = xlapy.load(saved)
    assert str(model.signature) == "(x: f32[?,3], gain: f32[]) -> (i64[?], f32[?,2], i32[])"
    assert model.signature.output_names == ("best", "scores", "version")
    best, scores, version = xlapy.compile(model)(x=np.eye(3, dtype="f4"), gain=np.float32(2))
    assert np.asarray(scores).tolist() == [[14, 17], [18, 21], [22, 25]]
    assert (np.asarray(best).tolist(), int(np.asarray(version))) == ([1, 1, 1], 3)
    (doubled,) = xlapy.compile(xlapy.load(saved, "double"))(np.ones(2, np.float32))
    assert np.asarray(doubled).tolist() == [2, 2]


def test_sizes_share_the_weights_and_drop_the_unused(saved):
    model, found = xlapy.load(saved), []
    for batch in (1, 2):
        types = [xlapy.ir.TensorType(shape, np.float32) for shape in ((batch, 3), ())]
        nodes = model.specialize(types).main.nodes
        arrays = {n.type.shape: n.op.value for n in nodes if isinstance(n.op, ops.Constant)}
        assert (1000,) not in arrays
        found.append(arrays[3, 2])
    assert found[0] is found[1]


def test_a_converted_file_runs_without_tensorflow(saved, tmp_path):
    types = [xlapy.ir.TensorType(shape, np.float32) for shape in ((3, 3), ())]
    (tmp_path / "m.mlir").write_text(print_module(xlapy.load(saved).specialize(types)))
    script = (
        "import sys; sys.modules['tensorflow'] = None\n"
        "import numpy as np, xlapy\n"
        "run = xlapy.compile(xlapy.load('m.mlir'))\n"
        "scores = run(x=np.eye(3, dtype='f4'), gain=np.float32(2))[1]\n"
        "print(run.signature.output_names, np.asarray(scores).sum())\n"
        f"try: xlapy.load({str(saved)!r})\n"
        "except xlapy.XlapyError as error: print(error)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b"('best', 'scores', 'version') 117.0" in done.stdout, done.stderr
    assert b"pip install 'xlapy[tensorflow]'" in done.stdout


def test_a_keras_model_compiles_as_it_is():
    left, right = keras.Input((4,), name="left"), keras.Input((2,), name="right")
    total = keras.layers.Dense(2, name="dense")(left) + right
    model = keras.Model([left, right], [keras.layers.Softmax(name="p")(total), total])
    x, y = np.arange(12, dtype="f4").reshape(3, 4), np.ones((3, 2), "f4")
    run = xlapy.compile(model)
    assert run.signature.output_names[0] == "p"
    for actual, expected in zip(run(right=y, left=x), model([x, y]), strict=True):
        assert_close(actual, expected)
    sequential = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    assert_close(xlapy.compile(sequential)(x)[0], sequential(x))


def test_a_function_may_nest_its_arguments_and_loop():
    @tf.function
    def halve(pair, limit, label):
        x = pair["a"] + pair["b"]
        while tf.reduce_sum(x) > limit:
            x = x / 2
        return x

    spec = tf.TensorSpec([None])
    model = from_tensorflow(halve, {"a": spec, "b": spec}, tf.TensorSpec([]), "unused")
    x = np.array([4, 12], np.float32)
    (result,) = xlapy.compile(model)(x, x, limit=np.float32(3))
    assert np.asarray(result).tolist() == [0.5, 1.5]
    with pytest.raises(xlapy.XlapyError, match="does not declare its inputs"):
        xlapy.load(halve)


def test_an_input_that_decides_a_shape_is_specialised_on():
    specs = [tf.TensorSpec([6]), tf.TensorSpec([2], tf.int32)]
    run = xlapy.compile(tf.function(lambda x, shape: tf.reshape(x, shape), input_signature=specs))
    for shape in ((2, 3), (6, 1)):
        assert np.asarray(run(np.ones(6, "f4"), np.array(shape, "i4"))[0]).shape == shape


def test_a_captured_constant_may_be_a_shape():
    shape = tf.constant([2, 3])
    function = tf.function(lambda x: tf.reshape(x, shape), input_signature=[tf.TensorSpec([6])])
    assert np.asarray(xlapy.compile(function)(np.ones(6, "f4"))[0]).shape == (2, 3)


def test_linear_algebra_runs_on_the_backend():
    @tf.function(input_signature=[tf.TensorSpec([None, 5, 5])])
    def algebra(a):
        values, vectors = tf.linalg.eigh(a)
        solved = tf.linalg.solve(a, a[..., :2] + 1)
        factors = (*tf.linalg.qr(a[..., :3]), *tf.linalg.qr(a[..., :3], full_matrices=True))
        return *factors, tf.linalg.inv(a), tf.linalg.det(a), solved, values, tf.abs(vectors)

    a = np.random.default_rng(0).normal(size=(3, 5, 5)).astype("f4")
    actual = xlapy.compile(algebra, fallback=False)(a)
    for ours, theirs in zip(actual, algebra(a), strict=True):
        assert_close(ours, theirs)


COUNTER = tf.Variable(0.0, name="calls")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            lambda x: tf.strings.to_number(tf.as_string(x)),
            "compile AsString.*, StringToNumber",
        ),
        (lambda x: tf.as_string(x), "output 'output_0' .* is a string tensor"),
        (lambda x: x + COUNTER.assign_add(1.0), "assigns to a variable that it reads, 'calls"),
    ],
)
def test_what_cannot_be_compiled_is_named(body, message):
    with pytest.raises(xlapy.XlapyError, match=message):
        xlapy.compile(tf.function(body, input_signature=[tf.TensorSpec([3])], autograph=False))


def test_a_bad_signature_is_named(saved):
    with pytest.raises(xlapy.XlapyError, match=r"input 'text' of .* is a string tensor"):
        xlapy.load(saved, "read")
    with pytest.raises(xlapy.XlapyError, match=r"no signature 'x'; choose one of .*'double'"):
        xlapy.load(saved, "x")


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("saved_model.pb", lambda data: data[: len(data) // 2], "truncated"),
        ("saved_model.pb", lambda data: b"", "truncated"),
        ("saved_model.pb", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("variables/variables.data-00000-of-00001", lambda data: data[:9], "truncated"),
        ("variables/variables.data-00000-of-00001", lambda data: b"version https://git-lfs", "LFS"),
        ("variables/variables.index", None, "incomplete.*variables"),
    ],
)
def test_a_damaged_folder_is_refused(saved, tmp_path, file, damage, message):
    shutil.copytree(saved, tmp_path / "copy")
    path = tmp_path / "copy" / file
    if damage is None:
        path.unlink()
    else:
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(xlapy.XlapyError, match=message):
        xlapy.load(tmp_path / "copy")
