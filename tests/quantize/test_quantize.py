from functools import cache

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.float_networks import NETWORKS, model_of, rows_for
from tests.support.mlir import through_mlir
from tests.support.texts import main_of
from xlapy.backend import Capabilities, get_backend
from xlapy.ir import F32, I8, I32, Builder, TensorType, evaluate, ops
from xlapy.quantize import RescaleRule, quantize
from xlapy.quantize.options import METHODS, SCHEMAS
from xlapy.quantize.recording import record_profile
from xlapy.text import print_module


@cache
def profile_of(model):
    return record_profile(model, rows_for(model))


def graph(model, batch=32):
    return model.specialize([TensorType.of(rows_for(model, batch))]).main


def quantized(model, **options):
    types = [TensorType.of(rows_for(model, 2))]
    return quantize(model, profile=profile_of(model), types=types, **options)


def error_of(model, result):
    x = rows_for(model)
    (expected,), (actual,) = (evaluate(graph(each), [x]) for each in (model, result.model))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def of_kind(function, kind):
    return [node for node in function.nodes if isinstance(node.op, kind)]


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.04), (16, 2e-4)])
@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("name", NETWORKS)
def test_every_schema_stays_near_the_float_model(name, schema, bits, limit):
    result = quantized(NETWORKS[name], schema=schema, bits=bits)
    assert not any(layer.kept_in_float for layer in result.report.layers)
    # Each of the other schemas may leave one more bit unused.
    assert 0 < error_of(NETWORKS[name], result) < limit * (1, 1.5, 2.5)[SCHEMAS.index(schema)]


@pytest.mark.parametrize("name", ["perceptron", "residual", "branching"])
def test_a_chain_of_layers_stays_in_32_bit_integers(name):
    function = graph(quantized(NETWORKS[name]).model)
    first, *between, last = [n for n in function.nodes if not isinstance(n.op, ops.Constant)]
    assert isinstance(first.op, ops.UniformQuantize) and isinstance(last.op, ops.UniformDequantize)
    assert set().union(*(node.elements for node in between)) == {I8, I32}
    for node in of_kind(function, ops.DotGeneral | ops.Convolution):
        assert isinstance(node.operands[1].op, ops.Constant)


def test_bias_and_relu_fold_into_one_rescale():
    assert len(of_kind(graph(quantized(NETWORKS["perceptron"]).model), ops.Rescale)) == 1


@pytest.mark.parametrize("name", NETWORKS)
def test_the_file_is_stablehlo_and_cpu_gives_the_references_values(name):
    function, x = graph(quantized(NETWORKS[name]).model, 3), rows_for(NETWORKS[name], 3)
    text = print_module(function)
    through_mlir(text)
    assert main_of(text) == function
    (actual,) = xlapy.compile(function, "cpu", fallback=False)(x)
    np.testing.assert_array_equal(np.asarray(actual), evaluate(function, [x])[0])


def test_powers_of_two_need_only_shifts():
    function = graph(quantized(NETWORKS["residual"], schema="power-of-two").model)
    assert {m for node in of_kind(function, ops.Rescale) for m in node.op.multipliers} == {1 << 14}


def test_a_declared_rescale_rule_is_followed():
    model = NETWORKS["residual"]
    declared = Capabilities(rescale=RescaleRule("double", 31), schemas=["symmetric"])
    backend = evolve(get_backend("reference"), capabilities=declared)
    with pytest.raises(xlapy.XlapyError, match="takes only the schema symmetric"):
        quantized(model, backend=backend, schema="asymmetric")
    result = quantized(model, backend=backend)
    rescales = [node.op for node in of_kind(graph(result.model), ops.Rescale)]
    assert {(x.rounding, x.multiplier_bits, x.zero_point) for x in rescales} == {("double", 31, 0)}
    assert error_of(model, result) < 0.04


def test_a_scale_for_each_channel_saves_small_channels():
    def uneven(net, x):
        weights = net.random.normal(size=(16, 4)) * [1, 1e-3, 0, 1e-30]
        return net.matmul(x, net.constant(weights, F32))

    model, errors = model_of(uneven, 16), {}
    (expected,) = evaluate(graph(model), [rows_for(model)])
    for per_channel in (True, False):
        (actual,) = evaluate(
            graph(quantized(model, per_channel=per_channel).model), [rows_for(model)]
        )
        errors[per_channel] = np.abs(actual - expected).max(0)
    assert errors[True][1] < errors[False][1] / 20 and errors[True][2] == 0


@pytest.mark.parametrize("gain", [0, 1e-30, 1e-6, 1e6])
@pytest.mark.parametrize("bits", [8, 16])
def test_a_residual_add_of_very_different_sizes(gain, bits):
    def body(net, x):
        x = net.maximum(net.dense(x, 8), 0)
        weights = net.random.normal(size=(8, 8)) * ([gain] * 4 + [1] * 4)
        return net.dense(net.add(net.bias(net.matmul(x, net.constant(weights, F32))), x), 4)

    model = model_of(body, 16)
    assert error_of(model, quantized(model, bits=bits)) < (0.03 if bits == 8 else 2e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("schema", SCHEMAS)
def test_ranges_of_only_zero_divide_by_nothing(schema, method):
    def dead(net, x):
        x = net.matmul(x, net.constant(np.zeros((16, 80)), F32))
        return net.dense(net.maximum(x, 0), 3)

    model, zeros = model_of(dead, 16), np.zeros((2, 16), np.float32)
    with np.errstate(all="raise"):
        result = quantize(model, zeros, schema=schema, method=method)
    assert result.report.outputs[0].max_error < 1e-3


@pytest.mark.parametrize("method", ["percentile", "kl"])
def test_calibration_can_ignore_an_outlier(method):
    model = NETWORKS["perceptron"]
    data = rows_for(model, 512)
    data[0, 0] = 60
    profile, types = record_profile(model, data), [TensorType.of(data)]
    plain, clipped = (
        error_of(model, quantize(model, profile=profile, types=types, method=each, percentile=99.9))
        for each in ("min-max", method)
    )
    assert clipped < plain / 2


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [("last", ["last"]), ("h*", ["hidden"]), ("dot_general", ["hidden", "last"])],
)
def test_ops_and_nodes_stay_in_float_on_request(patterns, kept):
    result = quantized(NETWORKS["perceptron"], keep_float=patterns)
    assert [layer.name for layer in result.report.layers if layer.kept_in_float] == kept
    assert sum(n.op.element == F32 for n in of_kind(graph(result.model), ops.DotGeneral)) == len(
        kept
    )
    with pytest.raises(xlapy.XlapyError, match=r"no op or node matches 'lats'.*last"):
        quantized(NETWORKS["perceptron"], keep_float="lats")


def backend_that(supports):
    reference = get_backend("reference")

    class Picky(type(reference.create_compiler())):
        def supports(self, node):
            return supports(node)

    return evolve(reference, name="picky", make_compiler=lambda *_: Picky())


def test_only_what_a_backend_accepts_is_quantized():
    def no_integer_dots(node):
        products = ops.DotGeneral | ops.Multiply | ops.Quantized
        return F32 in node.elements or not isinstance(node.op, products)

    backend = backend_that(no_integer_dots)
    result = quantized(NETWORKS["residual"], backend=backend)
    reasons = {layer.op: layer.kept_in_float for layer in result.report.layers}
    assert reasons["convolution"] == "" and "the backend declines" in reasons["dot_general"]
    xlapy.compile(graph(result.model), backend, fallback=False)
    assert error_of(NETWORKS["residual"], result) < 0.04


def test_a_backend_with_only_integer_ops_runs_the_layers():
    def integers(node):
        return node.elements <= {I8, I32} and not isinstance(node.op, ops.Composite)

    result = quantized(NETWORKS["residual"], backend=backend_that(integers))
    report = xlapy.compile(graph(result.model), backend_that(integers)).report
    assert [each.op for each in report.fallbacks] == ["uniform_quantize", "uniform_dequantize"]


def test_the_report_blames_the_layer_that_loses():
    def body(net, x):
        x = net.dense(x, 8, "fine")
        weights = net.random.normal(size=(8, 4))
        weights[0] = 0
        net.location = xlapy.ir.Location("network", name="lossy")
        x = net.add(x, net.broadcast_to(net.constant([99] + [0] * 7, F32), x.shape))
        return net.matmul(x, net.constant(weights, F32))

    model = model_of(body, 16)
    result = quantize(model, rows_for(model))
    assert [layer.name for layer in result.report.worst_layers] == ["lossy", "fine"]
    assert result.report.outputs[0].relative_error == pytest.approx(error_of(model, result), 1e-3)


@pytest.mark.parametrize("mask", [-np.inf, -1e9])
def test_branches_and_masked_values_stay_in_float(mask):
    def body(net, x):
        masked = net.select(net.compare("GT", x, 2), mask, x)
        branch = Builder.trace([x.type], lambda b, y: b.matmul(y, b.constant(np.eye(4), F32)))
        index = net.convert(net.reduce_sum(x, (0, 1)), I32)
        (inner,) = net.apply_all(ops.Case([branch, branch]), index, x)
        return net.add(net.dense(masked, 4), inner)

    reasons = {layer.kept_in_float for layer in quantized(model_of(body, 4)).report.layers}
    assert reasons == {
        "it is inside a case",
        "its values are infinite, huge, or not in the profile",
    }
