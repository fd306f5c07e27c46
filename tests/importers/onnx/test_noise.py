"""ONNX's random operators: their distributions, and when draws repeat."""

import math

import numpy as np
import onnx
import pytest

import xlapy
from tests.support.onnx_models import node_model, parse_model
from xlapy.importers.onnx import from_onnx
from xlapy.ir import TensorType
from xlapy.text.printer import print_module

COUNT = 20_000
#: A true sample exceeds this Kolmogorov-Smirnov distance about once in a million.
DISTANCE = 2.7 / math.sqrt(COUNT)
X = np.zeros(6, np.float32)


def draw(kind, *inputs, outputs=1, **attributes):
    model = from_onnx(node_model(kind, inputs, outputs=outputs, **attributes))
    return list(map(np.asarray, xlapy.compile(model, "reference", seed=0)(*inputs)))


def calls(model, backend="reference", **options):
    run = xlapy.compile(model, backend, fallback=False, **options)
    return np.array([run(X) for _ in range(3)])


def noise(attributes=""):
    text = f"g (float[N] x) => (float[N] y) {{ y = RandomNormalLike {attributes} (x) }}"
    return from_onnx(parse_model(text))


def assert_uniform(units):
    assert np.abs(np.sort(units, None) - np.linspace(0, 1, COUNT)).max() < DISTANCE
    for lag in (1, 200):
        assert abs(np.corrcoef(units.flat[lag:], units.flat[:-lag])[0, 1]) < 5 / math.sqrt(COUNT)


def assert_all_differ(values):
    assert len(np.unique(values)) == values.size


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_normal_and_uniform_distributions(dtype):
    like = np.zeros((100, 200), dtype)
    typed = {"shape": like.shape, "dtype": onnx.helper.np_dtype_to_tensor_dtype(like.dtype)}
    for suffix, inputs, attributes in (("Like", [like], {}), ("", [], typed)):
        (normal,) = draw(f"RandomNormal{suffix}", *inputs, mean=1.0, scale=2.0, **attributes)
        (uniform,) = draw(f"RandomUniform{suffix}", *inputs, low=-1.0, high=3.0, **attributes)
        assert (normal.dtype, normal.shape) == (uniform.dtype, uniform.shape) == (dtype, like.shape)
        assert_uniform((np.vectorize(math.erf)((normal.astype("f8") - 1) / math.sqrt(8)) + 1) / 2)
        assert_uniform((uniform.astype("f8") + 1) / 4)
        assert uniform.min() >= -1 and uniform.max() < 3


def test_bernoulli_gives_one_with_the_given_chance():
    chances = np.float32([0, 0.1, 0.7, 1])
    (drawn,) = draw("Bernoulli", np.tile(chances, (COUNT, 1)), dtype=onnx.TensorProto.BOOL)
    assert drawn.dtype == bool and drawn[:, 3].all() and not drawn[:, 0].any()
    np.testing.assert_allclose(drawn.mean(0), chances, atol=DISTANCE)


def test_multinomial_follows_the_logits():
    chances = np.float32([[0, 0.2, 0.8, 0], [0.5, 0, 0.25, 0.25]])
    logits = np.log(chances, where=chances > 0, out=np.full_like(chances, -np.inf)) + 1000
    (drawn,) = draw("Multinomial", logits, sample_size=COUNT)
    shares = np.array([np.bincount(row, minlength=4) / COUNT for row in drawn])
    assert drawn.dtype == np.int32 and not shares[chances == 0].any()
    np.testing.assert_allclose(shares, chances, atol=DISTANCE)


@pytest.mark.parametrize("training", [False, True])
def test_dropout_scales_what_it_keeps(training):
    x, chance = np.arange(COUNT, dtype="f4"), 0.75 if training else 1
    y, mask = draw("Dropout", x, np.array(0.25, "f4"), np.array(training), outputs=2)
    assert abs(mask.mean() - chance) <= DISTANCE * training
    np.testing.assert_allclose(y, x * mask / chance, rtol=1e-6)


def test_a_seed_repeats_the_sequence_of_calls():
    assert not np.array_equal(calls(noise()), calls(noise()))
    own, whole = calls(noise("<seed = 1.0>")), calls(noise(), seed=1)
    assert np.array_equal(own, calls(noise("<seed = 1.0>"), seed=2))
    assert np.array_equal(whole, calls(noise(), seed=1))
    others = calls(noise("<seed = 1.5>")), calls(noise(), seed=2)
    assert_all_differ(np.array([own, whole, *others]))


def test_a_draw_depends_on_the_number_of_the_call_and_the_position_alone():
    run = xlapy.compile(noise("<seed = 1.0>"), "reference")
    run(X[:2])
    assert run(X[:4])[0].tolist() == calls(noise("<seed = 1.0>"))[1, 0, :4].tolist()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_seeded_and_unseeded_nodes_in_a_loop(backend):
    model = from_onnx(
        parse_model("""g (float[6] x) => (float[2, 6] a, float[2, 6] b, float[2, 6] c) {
            n = Constant <value = int64 {2}> ()
            a, b, c = Loop(n, "") <body = step (int64 i, bool going) => (going, u, v, w) {
                u = RandomNormalLike <seed = 3.0> (x)
                v = RandomNormalLike <seed = 3.0> (x)
                w = RandomNormalLike(x)
            }>
        }""")
    )
    drawn, other = calls(model, backend, seed=1), calls(model, seed=2)
    assert_all_differ(np.array([drawn[:, 1], drawn[:, 2], other[:, 2]]))
    assert np.array_equal(drawn[:, 0], drawn[:, 1])
    np.testing.assert_allclose(drawn[:, 0], other[:, 0], atol=1e-5)


def test_text_and_saved_files_keep_a_nodes_seed(tmp_path):
    model = noise("<seed = 1.0>")
    module = model.specialize([TensorType.of(X)])
    assert np.array_equal(calls(xlapy.parse(print_module(module))), calls(model))
    xlapy.compile(module, "cpu").save(tmp_path / "noise.xlapy")
    saved = calls(xlapy.load(tmp_path / "noise.xlapy"), "cpu")
    np.testing.assert_allclose(saved, calls(model), atol=1e-5)


@pytest.mark.parametrize("seed", [-1, 0.5, "7"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(xlapy.XlapyError, match="seed must be a whole number"):
        xlapy.compile(noise(), seed=seed)
