"""Files that ONNX Runtime's optimizer and its builder of language models write."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import xlapy
from tests.support import onnx_fused_recipes  # noqa: F401
from tests.support.minilm import minilm_path, padded_sentences
from tests.support.onnx_drafts import Draft
from tests.support.onnx_models import assert_matches_onnx_runtime, by_onnx_runtime, node_model
from tests.support.onnx_recipes import RECIPES
from xlapy.importers.onnx import from_onnx

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, "f4")


def model_of(text, **weights):
    head = '<ir_version: 10, opset_import: ["": 14, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(head + text)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=1e-4, atol=1e-4, strict=True)


#: One layer as the builder writes it. The lengths come from the mask's sums and its shape.
DECODER = model_of(
    """g (float[B, S, 32] x, int64[B, T] mask, float[B, 1, P, 16] keys, float[B, 1, P, 16] values)
        => (float[B, S, 32] y, float[B, 1, T, 16] new_keys, float[B, 1, T, 16] new_values)
        <int64[1] one = {1}, int64 last = {1}> {
    sums = ReduceSum(mask, one)
    less = Sub(sums, one)
    seqlens = Cast<to = 6>(less)
    shape = Shape(mask)
    length = Gather(shape, last)
    total = Cast<to = 6>(length)
    normal = SimplifiedLayerNormalization<epsilon = 1e-5>(x, gamma)
    qkv = MatMul(normal, w)
    mixed, new_keys, new_values = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1, do_rotary = 1, local_window_size = 6>
        (qkv, "", "", keys, values, seqlens, total, cos, sin)
    a, "", "", b = com.microsoft.SkipSimplifiedLayerNormalization(mixed, x, gamma)
    y = Add(a, b) }""",
    gamma=floats(32),
    w=floats(32, 64) / 6,
    cos=floats(40, 8),
    sin=floats(40, 8),
)


def generate(run, prompts, steps, room=0):
    """Gives the caches after each step. With `room`, they have that length all along."""
    mask = (np.arange(max(prompts)) < np.array(prompts)[:, None]).astype(np.int64)
    ours = theirs = [np.zeros((len(prompts), 1, room, 16), "f4")] * 2
    for step in range(steps):
        x = floats(len(prompts), 1 if step else max(prompts), 32)
        y, *ours = run(x, mask, *ours)
        expected, *theirs = by_onnx_runtime(DECODER, [x, mask, *theirs])
        assert_same([y, *ours], [expected, *theirs])
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        yield ours


def test_a_cache_grows_in_place():
    run = xlapy.compile(from_onnx(DECODER), "cpu", fallback=False)
    caches = list(generate(run, [5, 5], 9))
    assert (run.compilations, run.report.specialized) == (2, ())
    assert caches[-1][0].storage.whole.buffer is caches[-2][0].storage.whole.buffer


@pytest.mark.parametrize("room", [0, 12])
def test_rows_of_different_lengths(room):
    run = xlapy.compile(from_onnx(DECODER), "reference")
    list(generate(run, [5, 2, 3], 7, room))
    assert run.compilations <= 4


ENCODER = model_of(
    """g (int32[B, S] ids, int32[B, S] mask) => (float[B, S, 16] y) {
    x, ends = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", gamma, beta, mask)
    a = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, bias, ends)
    b = com.microsoft.MultiHeadAttention<num_heads = 2>(a, x, x, bias, mask)
    c = com.microsoft.SkipLayerNormalization(b, x, gamma, beta)
    d = com.microsoft.BiasGelu(c, beta)
    y = LayerNormalization(d, gamma, beta) }""",
    words=floats(9, 16),
    places=floats(20, 16),
    gamma=floats(16),
    beta=floats(16),
    w=floats(16, 48) / 4,
    bias=floats(48),
)


def test_an_encoder_keeps_its_sizes_open():
    run = xlapy.compile(from_onnx(ENCODER), "reference")
    for lengths in ((3, 2), (5, 4, 1), (7, 7, 3, 2), (6, 1, 2)):
        ids, mask, _ = (each.astype("i4") for each in padded_sentences(*lengths))
        assert_same(run(ids % 9, mask), by_onnx_runtime(ENCODER, [ids % 9, mask]))
    assert run.compilations == 2


def test_packed_inputs_of_multi_head_attention():
    """ONNX Runtime has no kernel for these on a CPU, so it is given the parts."""
    packed = floats(2, 3, 2, 3, 4)
    parts = [packed[:, :, :, at].reshape(2, 3, 8) for at in range(3)]
    kind = "com.microsoft.MultiHeadAttention"
    expected = by_onnx_runtime(node_model(kind, parts, 1, num_heads=2), parts)
    for inputs in ([packed], [parts[0], packed[:, :, :, 1:]]):
        model = from_onnx(node_model(kind, inputs, 1, num_heads=2))
        assert_same(xlapy.compile(model, "reference")(*inputs), expected)


@pytest.mark.parametrize("kind", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_norms_in_the_default_domain_of_an_old_opset(kind):
    inputs = floats(2, 3, 5), floats(3, 5)
    model = node_model(kind, inputs, 11, axis=1, epsilon=0.1)
    assert_matches_onnx_runtime(model, *inputs, backend="reference")


def drawn(kind):
    node = Draft(f"com.microsoft.{kind}", 0)
    RECIPES[node.name](node)
    return node


def run_node(node):
    model, inputs = node.model()
    return [np.asarray(y) for y in xlapy.compile(from_onnx(model), "reference")(*inputs)]


@pytest.mark.parametrize(
    ("kind", "at", "shift", "message"),
    [
        ("EmbedLayerNormalization", 0, 7, "an input id must be from 0 to 6"),
        ("EmbedLayerNormalization", 0, -7, "an input id must be from 0 to 6"),
        ("RotaryEmbedding", 1, 9, "a position must be from 0 to 8"),
        ("GroupQueryAttention", 5, 20, "seqlens_k must lie within"),
        ("GroupQueryAttention", 5, -20, "seqlens_k must lie within"),
    ],
)
def test_a_call_fails_where_onnx_runtime_does(kind, at, shift, message):
    node = drawn(kind)
    node.inputs[at] = node.inputs[at] + shift
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        by_onnx_runtime(*node.model())
    with pytest.raises(xlapy.XlapyError, match=message):
        run_node(node)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("GroupQueryAttention", {"smooth_softmax": 1}, "attribute smooth_softmax = 1 is not"),
        ("GroupQueryAttention", {"k_quant_type": "PER_TENSOR"}, "attribute k_quant_type"),
        ("GroupQueryAttention", {11: floats(2)}, "input head_sink is not supported"),
        ("GroupQueryAttention", {5: None}, r"input 5 \(seqlens_k\) is missing"),
        ("Attention", {"do_rotary": 1}, "attribute do_rotary = 1 is not"),
        ("Attention", {"window": 3}, "attribute window = 3 is not"),
        ("Attention", {3: np.ones((1, 1, 4, 4), "i4")}, r"mask of shape \[1, 1, 4, 4\]"),
        ("Attention", {"num_heads": 97}, "do not make 97 heads"),
        ("MultiHeadAttention", {9: np.ones(1, "i4")}, "input cache_indirection is not"),
        ("RotaryEmbedding", {"is_packed_batching": 1}, "attribute is_packed_batching"),
        ("SkipLayerNormalization", {2: floats(1)}, "gamma must have shape"),
        ("FusedGemm", {"activation": "Mish"}, "activation must be one of"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(kind, change, message):
    node = drawn(kind)
    ((place, value),) = change.items()
    if isinstance(place, str):
        node.attributes[place] = value
    else:
        node.inputs += [None] * (place + 1 - len(node.inputs))
        node.inputs[place] = value
    with pytest.raises(xlapy.XlapyError, match=message):
        run_node(node)


def at_the_extended_level(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = target
    onnxruntime.InferenceSession(source, options)


def by_the_transformer_optimizer(source, target):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(source, "bert", 12, 384, opt_level=0).save_model_to_file(target)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("variant", "optimize", "kind", "least_cosine"),
    [
        ("model", by_the_transformer_optimizer, "Attention", 0.999999),
        ("model", at_the_extended_level, "BiasGelu", 0.999999),
        ("model_quantized", at_the_extended_level, "DynamicQuantizeMatMul", 0.99),
    ],
)
def test_minilm_as_optimized(variant, optimize, kind, least_cosine, tmp_path):
    optimize(minilm_path(variant), path := str(tmp_path / "optimized.onnx"))
    assert kind in {node.op_type for node in onnx.load(path).graph.node}
    inputs = padded_sentences(11, 7)
    ours = np.asarray(xlapy.compile(xlapy.load(path), "cpu", fallback=False)(*inputs)[0])
    (theirs,) = by_onnx_runtime(path, inputs)
    ours, theirs = (each.astype("f8").ravel() for each in (ours, theirs))
    assert ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs) >= least_cosine
