"""Whole models: open sizes, shared weights, and the files that ONNX and its users publish."""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import xlapy
from tests.support.minilm import minilm_path
from tests.support.onnx_models import by_onnx_runtime, parse_model
from xlapy import onnx_backend
from xlapy.importers.onnx import from_onnx, support_table
from xlapy.ir import TensorType, ops

LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
FULL = os.environ.get("XLAPY_FULL") == "1"


def sentences(batch, length):
    tokens = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    mask = np.arange(length) < np.linspace(length, 2, batch)[:, np.newaxis]
    return tokens, mask.astype(np.int64), np.zeros_like(tokens)


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["reference", "cpu", *["npu"] * FULL])
def test_minilm_matches_onnx_runtime_at_three_sizes(backend):
    path = minilm_path()
    run = xlapy.compile(xlapy.load(path), backend, fallback=False)
    for inputs in (sentences(1, 5), sentences(2, 16), sentences(3, 37)):
        (expected,) = by_onnx_runtime(path, inputs)
        assert np.abs(np.asarray(run(*inputs)[0]) - expected).max() < 1e-4 * np.ptp(expected)


@pytest.mark.integration
def test_quantized_minilm_points_the_same_way():
    path, inputs = (
        minilm_path("model_quantized"),
        sentences(2, 16),
    )
    actual = np.ravel(xlapy.compile(xlapy.load(path), fallback=False)(*inputs)[0])
    expected = np.ravel(by_onnx_runtime(path, inputs)[0])
    assert actual @ expected >= 0.99 * np.linalg.norm(actual) * np.linalg.norm(expected)


@pytest.mark.integration
@pytest.mark.parametrize(
    "path", [x for x in LIGHT if FULL or "squeezenet" in x.name], ids=lambda path: path.stem
)
def test_light_models(path):
    model = xlapy.load(path)
    (type_,) = (each.type for each in model.signature.inputs)
    image = (np.arange(type_.size).reshape(type_.shape) / type_.size).astype("f4")
    expected = onnx.numpy_helper.to_array(
        onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb"))
    )
    (actual,) = xlapy.compile(model, fallback=False)(image)
    np.testing.assert_allclose(actual, expected, rtol=2e-3)


def test_shape_arithmetic_is_folded_and_weights_are_shared():
    model = from_onnx(
        parse_model("""g (float[N, 2] x) => (float[2, N] y) <float[2] w = {1, 2}> {
            s = Shape(x)
            order = Constant<value_ints = [1, 0]>()
            t = Gather(s, order)
            n = LayerNormalization(x, w)
            p = Softmax(n)
            y = Reshape(p, t)
        }""")
    )
    small, large = (model.specialize([TensorType((rows, 2), "f4")]).main for rows in (3, 5))
    kinds = [type(node.op) for node in small.nodes]
    assert ops.Gather not in kinds
    assert {ops.LayerNorm, ops.Softmax} <= set(kinds)
    assert large.result_types == (TensorType((2, 5), "f4"),)
    assert np.shares_memory(small.nodes[0].op.value, large.nodes[0].op.value)


def test_only_an_input_that_decides_a_shape_is_specialised_on_its_value():
    model = from_onnx(
        parse_model("""g (float[6] x, int64[1] k, int64[1] shift) => (int64[K] y) {
            best, places = TopK(x, k)
            y = Add(places, shift)
        }""")
    )
    assert [each.is_static for each in model.signature.inputs] == [False, True, False]
    run, x = xlapy.compile(model), np.arange(6, dtype="f4")
    for k, expected in ((1, [15]), (3, [15, 14, 13])):
        np.testing.assert_array_equal(run(x=x, k=[k], shift=[10])[0], expected)


def test_the_manual_lists_each_operator_under_the_right_heading():
    # Another version of onnx knows other operators, so only those that both name are compared.
    def rows(text):
        found = re.findall(r"^\| (.*) \(\d+\) \| (.*) \|$", text, re.MULTILINE)
        return {
            (kind, "microsoft" in how): how for how, kinds in found for kind in kinds.split(", ")
        }

    manual = rows((Path(__file__).parents[3] / "docs/onnx.md").read_text("utf-8"))
    actual = rows(support_table())
    shared = manual.keys() & actual.keys()
    assert len(shared) > 190
    assert [kind for kind in shared if manual[kind] != actual[kind]] == []


def test_the_backend_interface():
    model = parse_model("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    x = np.ones(2, "f4")
    assert onnx_backend.is_compatible(model)
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("TPU")
    np.testing.assert_array_equal(onnx_backend.prepare(model).run({"x": x})["y"], -x)
    np.testing.assert_array_equal(onnx_backend.run_node(model.graph.node[0], [x])[0], -x)
