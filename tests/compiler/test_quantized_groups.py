"""A dequantize, compute and quantize group reaches `supports` as one op, whoever wrote it."""

from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from attrs import evolve
from onnxruntime import quantization

import xlapy
from tests.support.float_networks import NETWORKS, rows_for
from tests.support.mlir import through_mlir
from tests.support.onnx_models import node_model, parse_model
from tests.support.strict_device import StrictCompiler, strict_backend
from tests.support.texts import main_of
from xlapy.backend import BackendError, Capabilities, ConvolutionLayout, RescaleRule, get_backend
from xlapy.importers.onnx import from_onnx
from xlapy.ir import F32, I8, I32, Builder, QuantizedType, TensorType, evaluate, ops
from xlapy.passes import PassOptions, is_free
from xlapy.quantize import quantize
from xlapy.text import print_module
from xlapy.text.syntax import SourceError

EDGES = (ops.UniformQuantize, ops.QuantizeLinear, ops.UniformDequantize)
MOVES = (ops.Reshape, ops.Transpose, ops.Slice, ops.Pad, ops.BroadcastInDim)
NHWC = ConvolutionLayout("NHWC", "OHWI")


class Int8Compiler(xlapy.Compiler):
    """Like a microcontroller's NPU, it has quantized ops and no plain arithmetic."""

    def supports(self, node):
        return isinstance(node.op, (ops.Quantized, *EDGES, *MOVES))

    def compile(self, function):
        assert all(is_free(node) or self.supports(node) for node in function.nodes)
        return get_backend("reference").create_compiler().compile(function)


def int8_backend(**declared):
    limits = Capabilities(**declared)
    return xlapy.Backend(
        name="int8", api_version=1, make_compiler=Int8Compiler, capabilities=limits
    )


def groups_of(run, *inputs):
    return [x for x in run.stages(*inputs).lowered.nodes if isinstance(x.op, ops.Quantized)]


FLOAT_MODEL = """
net (float[2, 3, 8, 8] x) => (float[2, 5] y) {
  a = Conv<pads = [1, 1, 1, 1]>(x, first, first_bias)
  b = Relu(a)
  c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
  d = Conv<pads = [1, 1, 1, 1], group = 4>(c, depthwise)
  n = BatchNormalization(d, gain, offset, mean, variance)
  e = Add(n, c)
  f = Sigmoid(e)
  g = Mul(e, f)
  h = Concat<axis = 1>(g, c)
  i = AveragePool<kernel_shape = [2, 2]>(h)
  j = GlobalAveragePool(i)
  k = Flatten(j)
  y = Gemm<transB = 1>(k, last, last_bias)
}"""
SHAPES = {
    "first": (4, 3, 3, 3),
    "first_bias": (4,),
    "depthwise": (4, 1, 3, 3),
    "last": (5, 8),
    "last_bias": (5,),
    **dict.fromkeys(("gain", "offset", "mean", "variance"), (4,)),
}
IMAGE = np.random.default_rng(0).normal(size=(2, 3, 8, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def qdq_model(tmp_path_factory):
    """As ONNX Runtime's own quantizer writes it."""

    @cache
    def make(activations="QInt8", float_weights=False):
        model, random = parse_model(FLOAT_MODEL), np.random.default_rng(1)
        for name, shape in SHAPES.items():
            weights = random.normal(0, 0.3, shape).astype(np.float32)
            weights = weights + 1 if name == "variance" else weights
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
        path, batches = tmp_path_factory.mktemp("qdq") / "model.onnx", [{"x": IMAGE}]
        reader = type("Reader", (), {"get_next": lambda _: batches.pop() if batches else None})
        quantization.quantize_static(
            *(model, path, reader()),
            per_channel=True,
            activation_type=quantization.QuantType[activations],
            extra_options={"AddQDQPairToWeight": float_weights},
        )
        return onnx.load(path)

    return make


def assert_near_onnx_runtime(run, model):
    step = next(x for x in model.graph.initializer if x.name == "y_scale")
    options = onnxruntime.SessionOptions()
    # Its fused int8 kernels saturate on some processors, so it computes the formulas in float.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (expected,) = session.run(None, {"x": IMAGE})
    difference = np.abs(np.asarray(run(IMAGE)[0]) - expected)
    assert difference.max() < 1.5 * onnx.numpy_helper.to_array(step)


@pytest.mark.parametrize("layout", [None, NHWC, ConvolutionLayout("CHWN", "HWIO")])
@pytest.mark.parametrize("form", [("QInt8", False), ("QUInt8", False), ("QInt8", True)])
def test_each_group_of_an_onnx_model_is_one_op(qdq_model, form, layout):
    model = qdq_model(*form)
    run = xlapy.compile(from_onnx(model), int8_backend(convolution_layout=layout), fallback=False)
    groups = groups_of(run)
    assert [node.op.op.name for node in groups] == [
        *("convolution", "reduce_window", "convolution", "convolution", "add", "logistic"),
        *("multiply", "concatenate", "reduce_window", "reduce", "dot_general"),
    ]
    first = groups[0]
    assert [type(each.op) for each in first.operands[1:]] == [ops.Constant] * 2
    assert len(first.op.inputs[1].scales) == 4
    assert [node.op.divisor for node in groups[-3:-1]] == [4, 9]
    nodes = run.stages().lowered.nodes
    assert sum(isinstance(node.op, EDGES) for node in nodes) == 2
    if layout == NHWC:
        assert sum(isinstance(node.op, ops.Transpose) for node in nodes) == 1
    assert_near_onnx_runtime(run, model)


def test_a_backend_with_floats_that_takes_no_group_gets_the_graph_as_it_is(qdq_model):
    run = xlapy.compile(from_onnx(qdq_model()), "cpu", fallback=False)
    stages = run.stages()
    assert stages.narrowed is stages.optimized
    assert_near_onnx_runtime(run, qdq_model())


def test_the_pass_can_be_switched_off(qdq_model):
    options = PassOptions(disabled="group_quantized")
    run = xlapy.compile(from_onnx(qdq_model()), int8_backend(), passes=options, lazy=True)
    assert not groups_of(run)


def test_a_device_with_no_f32_computes_declined_groups_in_integers(qdq_model):
    model = from_onnx(qdq_model())
    with pytest.raises(xlapy.XlapyError, match=r"(?s)cannot run 3 node.*quantized logistic"):
        xlapy.compile(model, strict_backend(), fallback=False)  # That, and the two ends.
    eager = type("Eager", (StrictCompiler,), {"estimate_transfer_cost": lambda *_: 0})
    run = xlapy.compile(model, evolve(strict_backend(), make_compiler=eager))
    assert len(run.report.fallbacks) == 3
    assert_near_onnx_runtime(run, qdq_model())


def test_declared_rules_shape_the_groups_of_a_model(qdq_model):
    rule = RescaleRule("double", 31)
    backend = int8_backend(rescale=rule, shared_scales=["concatenate", "add"])
    run = xlapy.compile(from_onnx(qdq_model()), backend)
    groups = [node.op for node in groups_of(run)]
    assert [rule.allows(each.rescale) for each in groups if each.is_product] == [True] * 4
    assert [each.shares_one_scale for each in groups if each.op.name == "concatenate"] == [True]
    (fallback,) = run.report.fallbacks
    assert "quantized add has one scale" in fallback.reason
    assert_near_onnx_runtime(run, qdq_model())


def test_onnx_rounds_before_it_adds_the_zero_point():
    x = np.float32([0.5, 1.5, -0.5, 300])
    model = node_model("QuantizeLinear", [x, np.float32(1), np.int8(1)])
    for name, value in (("x1", np.float32(1)), ("x2", np.int8(1))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    del model.graph.input[1:]
    function = from_onnx(model).specialize().main
    assert isinstance(function.results[0].op, ops.QuantizeLinear)
    assert evaluate(function, [x])[0].tolist() == [1, 3, 1, 127]


def tensor(shape, parameters, storage="i8"):
    return f"tensor<{shape}x!quant.uniform<{storage}:f32{parameters}>>"


def test_a_stablehlo_layer_is_one_op_with_its_own_scales():
    x, w = tensor("1x2", ", 0.5:-1"), tensor("2x2", ":1, {0.25, 2.0}")
    total, y = tensor("1x2", ":1, {0.125, 1.0}", "i32"), tensor("1x2", ", 4.0:3")
    text = f"""func.func @main(%x: {x}) -> {y} {{
      %w = "stablehlo.constant"() {{value = dense<[[7, 1], [3, -4]]> : tensor<2x2xi8>}} : () -> {w}
      %b = "stablehlo.constant"() {{value = dense<[[32, 9]]> : tensor<1x2xi32>}} : () -> {total}
      %p = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : ({x}, {w}) -> {total}
      %s = stablehlo.add %p, %b : {total}
      %y = stablehlo.uniform_quantize %s : ({total}) -> {y}
      return %y : {y}
    }}"""
    run = xlapy.compile(xlapy.parse(text), int8_backend(), fallback=False)
    (layer,) = [node for node in run.stages().lowered.nodes if not is_free(node)]
    described = [(x.scales, x.zero_points) for x in (*layer.op.inputs, layer.op.output)]
    assert described == [((0.5,), (-1,)), ((0.25, 2), (0, 0)), ((4,), (3,))]
    assert layer.operands[2].op.value.tolist() == [32, 9]
    # (128 * 7 + 2 * 3 + 32) / 32 + 3, and (128 - 8 + 9) / 4 + 3.
    assert run(np.int8([[127, 1]]))[0].tolist() == [[32, 35]]


def layer_with(after):
    build, type_ = Builder(), QuantizedType(I8, F32, [0.5], [-3])
    x = build.apply(ops.UniformDequantize(type_), build.input((4, 4), I8))
    real = build.multiply(x, x)
    results = after(build, real)
    return build.finish(build.apply(ops.UniformQuantize(type_), results[0]), *results[1:])


@pytest.mark.parametrize(
    ("after", "limits"),
    [
        (lambda b, x: [b.minimum(b.maximum(x, 0), 6)], [(-3, 9)]),
        (lambda b, x: [b.maximum(x, 2)], []),  # No type's limits may leave out its zero point.
        (lambda b, x: [b.maximum(x, 0), x], []),
        (lambda b, x: [b.add(x, 1)], []),
    ],
)
def test_a_group_takes_a_relu_but_no_value_that_is_needed_as_a_float(after, limits):
    function, x = layer_with(after), np.arange(-8, 8, dtype=np.int8).reshape(4, 4)
    run = xlapy.compile(function, int8_backend())
    assert [node.op.output.limits for node in groups_of(run)] == limits
    np.testing.assert_array_equal(np.asarray(run(x)[0]), evaluate(function, [x])[0])


@pytest.mark.parametrize(("middle", "bias", "count"), [(1, 2, 1), (16, 2, 0), (None, 0.4, 0)])
def test_a_product_is_not_grouped_if_its_sum_would_round_otherwise(middle, bias, count):
    build, unit = Builder(), QuantizedType(I8, F32, [1], [0])
    x = build.apply(ops.UniformDequantize(unit), build.input((2, 2), I8))
    total = build.matmul(x, x)
    if middle:
        wide = QuantizedType(I32, F32, [middle], [0])
        stored = build.apply(ops.UniformQuantize(wide), total)
        total = build.apply(ops.UniformDequantize(wide), stored)
    fine = ops.UniformQuantize(evolve(unit, scales=[0.125]))
    function, given = build.finish(build.apply(fine, build.add(total, bias))), np.int8([[1, 2]] * 2)
    run = xlapy.compile(function, int8_backend(), "reference")
    assert len(groups_of(run)) == count
    np.testing.assert_array_equal(np.asarray(run(given)[0]), evaluate(function, [given])[0])


def quantized_graph(name, **options):
    model, x = NETWORKS[name], rows_for(NETWORKS[name], 8)
    result = quantize(model, x, **options)
    return result, result.model.specialize([TensorType.of(x)]).main, x


@pytest.mark.parametrize(("name", "count"), [("perceptron", 2), ("residual", 4)])
def test_the_quantizers_integer_layers_are_grouped_and_keep_every_bit(name, count):
    _, function, x = quantized_graph(name)
    run = xlapy.compile(function, int8_backend(convolution_layout=NHWC), "reference")
    assert len(groups_of(run)) == count
    np.testing.assert_array_equal(np.asarray(run(x)[0]), evaluate(function, [x])[0])


@pytest.mark.parametrize("shared", [(), ("add", "subtract", "concatenate", "reduce_window")])
@pytest.mark.parametrize("name", ["perceptron", "residual", "branching"])
def test_the_quantizer_writes_groups_for_a_backend_that_takes_them(name, shared):
    backend = int8_backend(convolution_layout=NHWC, shared_scales=shared)
    result, function, x = quantized_graph(name, backend=backend)
    assert not any(layer.kept_in_float for layer in result.report.layers)
    assert 0 < result.report.outputs[0].relative_error < 0.1
    run = xlapy.compile(function, backend, fallback=False)
    assert len(groups_of(run)) == sum(isinstance(x.op, ops.Quantized) for x in function.nodes)
    np.testing.assert_array_equal(np.asarray(run(x)[0]), evaluate(function, [x])[0])
    through_mlir(text := print_module(function))
    assert main_of(text) == function


def test_shared_scales_hold_for_layers_in_plain_integers_too():
    def factors_of_the_addends(**options):
        _, function, _ = quantized_graph("residual", **options)
        scaled = [x for x in function.nodes if isinstance(x.op, ops.Multiply)]
        return [int(x.operands[1].operands[0].op.value.max()) for x in scaled]

    left, right, *_ = factors_of_the_addends(shared_scales="add")
    assert left == right
    assert len(set(factors_of_the_addends()[:2])) == 2


def test_an_unknown_op_cannot_share_scales():
    with pytest.raises(BackendError, match=r"'concat'.*concatenate"):
        Capabilities(shared_scales=["concat"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('kind = "multiply"', 'kind = "cholesky", lower = true', "no quantized form"),
        ('kind = "multiply"', 'kind = "while"', "cannot be an attribute"),
        ('kind = "multiply"', 'kind = "negate"', "takes 1 operand"),
        ("limits = [-128 : i64, 127 : i64]", "limits = [3]", "two integers"),
        ("storage = i8", "storage = i16", "does not hold"),
        ("inputs = [", "inputs = [4, ", "must be of type dict"),
    ],
)
def test_a_damaged_quantized_op_is_refused(old, new, message):
    run = xlapy.compile(layer_with(lambda b, x: [x]), int8_backend())
    text = print_module(run.stages().lowered)
    with pytest.raises(SourceError, match=message):
        main_of(text.replace(old, new, 1))
