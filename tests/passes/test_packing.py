"""Weights that are large enough to be loaded, scaled and packed in blocks, on several threads."""

import numpy as np
import onnx
from onnx import numpy_helper

import xlapy
from tests.support.onnx_models import parse_model
from xlapy import threads


def test_large_weights_of_odd_sizes_keep_their_values(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 3)
    random = np.random.default_rng(0)
    shapes = {"x": (2, 1031), "w": (1031, 1043), "v": (1027, 1043), "s": (1043,), "t": (1027,)}
    x, w, v, s, t = (random.integers(1, 3, each).astype(np.float32) for each in shapes.values())
    model = parse_model("""g (float[2, 1031] x) => (float[2, 1027] y, float[2, 1027] z) {
        a = MatMul(x, w) b = Mul(a, s) c = Gemm<transB = 1>(b, v) y = Mul(c, t)
        z = Gemm<transB = 1>(a, u)
    }""")
    weights = {"w": w, "v": v, "u": -v, "s": s, "t": t}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, tmp_path / "model.onnx")
    y, z = xlapy.compile(xlapy.load(tmp_path / "model.onnx"))(x)
    np.testing.assert_array_equal(y, (x @ w * s) @ v.T * t)
    np.testing.assert_array_equal(z, x @ w @ -v.T)
