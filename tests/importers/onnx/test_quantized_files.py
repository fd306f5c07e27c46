"""The files that ONNX Runtime's quantizers write, which use operators of its own domain."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import xlapy
from tests.support.algebra import normal
from tests.support.onnx_models import (
    assert_matches_onnx_runtime,
    by_onnx_runtime,
    node_model,
    parse_model,
)
from xlapy.importers.onnx import from_onnx

NETWORK = """g (float[N, 3, 9, 8] x, bool[N, 8, 1, 1] keep) => (float[N, 5] scores, float[N, 5] p) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w, b)
    gate = Sigmoid(a)
    gated = Mul(a, gate)
    leaky = LeakyRelu<alpha = 0.2>(a)
    sum = Add(gated, leaky)
    joined = Concat<axis = 1>(sum, a)
    pooled = AveragePool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0]>(joined)
    mean = GlobalAveragePool(pooled)
    other = Sigmoid(mean)
    chosen = Where(keep, mean, other)
    flat = Flatten(chosen)
    scores = Gemm<transB = 1>(flat, v, c)
    p = Softmax(scores)
}"""
WEIGHTS = {"w": (4, 3, 3, 3), "b": (4,), "v": (5, 8), "c": (5,)}


def samples(batch):
    return {"x": normal((batch, 3, 9, 8), "f4", batch), "keep": normal((batch, 8, 1, 1), "f4") > 0}


def of_microsoft(model):
    model.graph.node[0].domain = "com.microsoft"
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize(
    ("form", "activations", "own_operators"),
    [("QOperator", "QUInt8", 10), ("QOperator", "QInt8", 10), ("QDQ", "QInt16", 2)],
)
def test_a_statically_quantized_network(form, activations, own_operators, tmp_path):
    model, path = parse_model(NETWORK, opset=17), tmp_path / "int8.onnx"
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(normal(shape, "f4") / 3, name))
    del model.opset_import[1]
    batches = iter([samples(16), None])
    quantization.quantize_static(
        model,
        path,
        SimpleNamespace(get_next=lambda: next(batches)),
        quantization.QuantFormat[form],
        per_channel=True,
        # Without VNNI, ONNX Runtime's products of full-range bytes saturate.
        reduce_range=True,
        activation_type=quantization.QuantType[activations],
        extra_options={"UseQDQContribOps": True, "ForceQuantizeNoInputCheck": True},
    )
    assert len({x.op_type for x in onnx.load(path).graph.node if x.domain}) == own_operators
    inputs = list(samples(7).values())
    actual = xlapy.compile(xlapy.load(path), fallback=False)(*inputs)
    for ours, theirs in zip(actual, by_onnx_runtime(str(path), inputs), strict=True):
        # A tie may round either way, which moves a result by a step.
        assert np.abs(np.asarray(ours) - theirs).max() <= 2 / 255 * np.ptp(theirs)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", ["none", "packed"])
def test_weights_packed_in_blocks(bits, zeros):
    random, sizes = np.random.default_rng(0), {"K": 40, "N": 5, "block_size": 16, "bits": bits}
    packed = random.integers(0, 256, (5, 3, 2 * bits), np.uint8)
    points = random.integers(0, 256, (5, -(-3 * bits // 8)), np.uint8)
    inputs = [normal((2, 3, 40), "f4"), packed, normal((5, 3), "f4") / 2**bits]
    inputs += [points if zeros == "packed" else None, None, normal((5,), "f4")]
    assert_matches_onnx_runtime(of_microsoft(node_model("MatMulNBits", inputs, **sizes)), *inputs)


@pytest.mark.parametrize(
    ("kind", "count", "attributes", "message"),
    [
        ("QLinearAdd", 3, {}, r"it takes 8 inputs\s+in com.microsoft.QLinearAdd"),
        ("QLinearSigmoid", 5, {"slope": 2}, "the attribute slope = 2 is not supported"),
        ("MatMulNBits", 3, {"K": 4}, "needs the attribute N"),
        ("QMoE", 3, {}, r"not supported:\s+com.microsoft.QMoE \(opset 1\)"),
    ],
)
def test_a_malformed_or_unknown_node_is_named(kind, count, attributes, message):
    model = of_microsoft(node_model(kind, [np.ones((), "f4")] * count, **attributes))
    with pytest.raises(xlapy.XlapyError, match=message):
        from_onnx(model).specialize()
