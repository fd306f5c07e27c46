"""Operators and cases that the generated nodes do not reach."""

import statistics

import numpy as np
import pytest
from onnx.numpy_helper import from_array
from onnx.reference import ReferenceEvaluator

import xlapy
from tests.support.algebra import normal
from tests.support.onnx_models import (
    assert_matches_onnx_runtime,
    by_onnx_runtime,
    node_model,
    parse_model,
)
from xlapy.importers.onnx import from_onnx
from xlapy.importers.onnx.operators.packed import FORMATS

IMAGE = normal((2, 2, 5, 4), "f4")


def run(model, *inputs, backend="reference"):
    return list(map(np.asarray, xlapy.compile(from_onnx(model), backend, fallback=False)(*inputs)))


def by_reference(model, *inputs):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, {f"x{at}": x for at, x in enumerate(inputs)})


@pytest.mark.parametrize("name", FORMATS)
def test_packed_formats_decode_exactly(name):
    elements, size, _ = FORMATS[name]
    data = np.random.default_rng(0).integers(0, 256, 12 * size, np.uint8)
    model = node_model("DequantizePacked", [data], 29, format=name, shape=[6, 2 * elements])
    np.testing.assert_array_equal(run(model, data)[0], by_reference(model, data)[0], strict=True)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_with_boxes_that_are_empty_reversed_or_far_outside(mode):
    boxes = np.float32([[1, 1, 1, 1], [3, 3, 0, 0], [-41, -2, 31, 6], [9, 9, 12, 59], [0, 0, 3, 4]])
    inputs = -abs(IMAGE), boxes, np.int64([0, 1, 0, 1, 1])
    model = node_model("RoiAlign", inputs, mode=mode, output_height=2, output_width=3)
    assert_matches_onnx_runtime(model, *inputs, backend="reference")


@pytest.mark.parametrize("corner", [1e30, np.inf, np.nan])
def test_the_work_on_a_box_is_bounded_by_the_image(corner):
    inputs = IMAGE[..., :1, :1].copy(), np.float32([[0, 0, corner, 1]]), np.int64([0])
    np.testing.assert_allclose(run(node_model("RoiAlign", inputs), *inputs)[0], 0, atol=1e-20)


def test_scan_of_opset_8_with_lengths_and_directions():
    text = """g (int64[3] n, float[3, 2] s, float[3, 4, 2] x) => (float[3, 2] t, float[3, 4, 2] y) {
        t, y = Scan(n, s, x, x) <num_scan_inputs = 2, directions = [0, 1], body =
            step (float[2] held, float[2] a, float[2] b) => (float[2] new, float[2] out) {
                out = Mul(held, a)
                new = Add(out, b)
            }>
    }"""
    inputs = np.int64([4, 1, 3]), normal((3, 2), "f4"), normal((3, 4, 2), "f4")
    assert_matches_onnx_runtime(parse_model(text, 8), *inputs, backend="reference")


@pytest.mark.parametrize(
    ("kind", "states", "attributes"),
    [
        ("Adagrad", 1, {"decay_factor": 0.2}),
        ("Adam", 2, {"alpha": 0.8, "beta": 0.7, "norm_coefficient_post": 0.1}),
        ("Momentum", 1, {"alpha": 0.8, "beta": 0.7, "mode": "nesterov"}),
    ],
)
def test_optimisers_after_their_first_step(kind, states, attributes):
    inputs = np.array(0.1, "f4"), np.array(3), *abs(normal((4 + 2 * states, 3), "f4"))
    kind, attributes = f"ai.onnx.preview.training.{kind}", attributes | {"norm_coefficient": 0.3}
    model = node_model(kind, inputs, 1, 2 + 2 * states, **attributes)
    np.testing.assert_allclose(run(model, *inputs), by_reference(model, *inputs), rtol=1e-5)


def forest(x, **changes):
    """Seven trees of three nodes, each with another mode at its root."""
    random, modes = np.random.default_rng(0), [[mode, 0, 3] for mode in range(7)]
    attributes = {
        "tree_roots": range(0, 21, 3),
        "nodes_modes": from_array(np.uint8(modes).ravel()),
        "nodes_featureids": random.integers(0, 3, 21).tolist(),
        "nodes_splits": from_array(random.integers(1, 3, 21).astype("f4")),
        "nodes_missing_value_tracks_true": random.integers(0, 2, 21).tolist(),
        "nodes_truenodeids": [at for t in range(7) for at in (3 * t + 1, 4 * t, 4 * t + 1)],
        "nodes_falsenodeids": [at for t in range(7) for at in (3 * t + 2, 4 * t + 2, 4 * t + 3)],
        "nodes_trueleafs": [0, 1, 1] * 7,
        "nodes_falseleafs": [0, 1, 1] * 7,
        "membership_values": from_array(np.float32([1, 3, np.nan])),
        "leaf_targetids": random.integers(0, 4, 28).tolist(),
        "leaf_weights": from_array(random.uniform(0.01, 0.14, 28).astype("f4")),
        "n_targets": 4,
    }
    return node_model("ai.onnx.ml.TreeEnsemble", [x], 5, **attributes | changes)


FEATURES = np.random.default_rng(1).choice(np.float32([0, 1, 2, 3, np.nan]), (50, 3))


@pytest.mark.parametrize(("aggregate", "transform"), [(0, 0), (1, 1), (2, 2), (3, 3)])
def test_tree_ensemble(aggregate, transform):
    model = forest(FEATURES, aggregate_function=aggregate, post_transform=transform)
    # ONNX Runtime swaps the standard's numbers for SOFTMAX and LOGISTIC.
    twin = forest(FEATURES, aggregate_function=aggregate, post_transform=[0, 2, 1, 3][transform])
    np.testing.assert_allclose(run(model, FEATURES), by_onnx_runtime(twin, [FEATURES]), atol=1e-6)


def test_probit_inverts_the_normal_distribution():
    (scores,), (probits,) = (run(forest(FEATURES, post_transform=x), FEATURES) for x in (0, 4))
    chances = np.vectorize(statistics.NormalDist().cdf)(probits)
    np.testing.assert_allclose(chances, scores, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0] * 21}, "a tree has a cycle"),
        ({"nodes_truenodeids": [21] * 21}, "a branch has a value that is out of range"),
        ({"nodes_featureids": [3] * 21}, "the trees read feature 3"),
        ({"n_targets": 2}, "leaf_targetids has a value that is out of range"),
    ],
)
def test_malformed_trees_are_refused(changes, message):
    with pytest.raises(xlapy.XlapyError, match=message):
        run(forest(FEATURES, **changes), FEATURES)
