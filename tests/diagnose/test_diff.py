import json

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.backends import all_but, everything, host_backend
from tests.support.programs import counted_loop, op_names, traced
from xlapy.backend import Capabilities, Deviation
from xlapy.ir import Builder, Location, TensorType, ops
from xlapy.passes import is_primitive, rewrite
from xlapy.runtime.diff import diff

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4, 8)).astype(np.float32)


def deep_model():
    """25 layers of 4 nodes. Each is located at its own number, and has a width of its own."""
    random, build = np.random.default_rng(1), Builder()
    x = build.parameter(TensorType.of(X), "x")
    for layer in range(25):
        weights = random.normal(size=(x.shape[1], 9 + layer)) / x.shape[1] ** 0.5
        steps = (
            lambda x, weights=weights: build.matmul(x, build.constant(weights, np.float32)),
            lambda x: build.multiply(x, 1.25),
            lambda x: build.add(x, 0.125),
            build.tanh,
        )
        for number, step in enumerate(steps, start=4 * layer + 1):
            build.location = Location("model.mlir", number, 1)
            x = step(x)
    return build.finish(x)


def spoiling(name, spoil, width=None):
    def kernel(op, *inputs):
        (result,) = op.compute(inputs)
        hit = op.name == name and width in (None, *result.shape[-1:])
        return spoil(np.array(result)) if hit else result

    return kernel


def wrong_tail(result):
    result[-1, -1] = 0
    return result


def crash(result):
    raise RuntimeError("bad opcode")


@pytest.mark.parametrize(
    ("name", "layer", "line", "spoil"),
    [
        ("dot_general", 0, 1, wrong_tail),
        ("dot_general", 14, 57, lambda result: result * np.float32(1.001)),
        ("multiply", 7, 30, lambda result: result.astype(np.float16).astype(np.float32)),
        ("add", 20, 83, crash),
        ("tanh", 24, 100, lambda result: np.where(result > 0, result, np.float32("nan"))),
    ],
)
def test_one_broken_kernel_in_a_hundred_nodes_is_named(name, layer, line, spoil):
    backend = host_backend(kernel=spoiling(name, spoil, 9 + layer))
    found = diff(deep_model(), backend, [X])
    assert (found.verdict, found.culprit, found.node.location.line) == ("bad kernel", name, line)
    assert f"model.mlir:{line}:1" in str(found)
    assert json.loads(json.dumps(found.to_json()))["verdict"] == "bad kernel"

    reproducer = found.reproducer
    assert op_names(reproducer.function) == [name]
    replayed = xlapy.parse(reproducer.text)
    assert diff(replayed, backend, reproducer.inputs).is_fault
    assert not diff(replayed, host_backend(), reproducer.inputs).is_fault


@pytest.mark.parametrize("backend", ["cpu", host_backend(is_primitive)])
def test_a_sound_backend_is_cleared(backend):
    found = diff(deep_model(), backend, {"x": X})
    assert (found.is_fault, found.reproducer) == (False, None)


def one_ulp_up(result):
    return np.nextafter(result, np.float32(np.inf))


def test_rounding_that_a_model_magnifies_is_not_a_fault():
    def chaotic(build, x):
        for _ in range(30):
            x = build.multiply(build.multiply(x, build.subtract(1, x)), 3.9)
        return x

    given = RANDOM.uniform(0.1, 0.9, 64).astype(np.float32)
    backend = host_backend(kernel=spoiling("subtract", one_ulp_up))
    found = diff(traced(chaotic, TensorType.of(given)), backend, [given])
    assert (found.verdict, found.is_fault) == ("rounding", False)
    assert found.node is not None


def test_a_declared_deviation_is_allowed_for():
    backend = host_backend(kernel=spoiling("tanh", lambda result: result * np.float32(1.00002)))
    assert diff(deep_model(), backend, [X]).is_fault
    declared = Capabilities(deviations=[Deviation("accuracy", ops=["tanh"], ulps=400)])
    assert not diff(deep_model(), evolve(backend, capabilities=declared), [X]).is_fault


def distribute_badly(node, build):
    """Fires only where two ops meet, so that each is right alone."""
    source = node.operands[0] if node.operands else None
    if isinstance(node.op, ops.Tanh) and isinstance(source.op, ops.Add) and 20 in source.shape:
        return build.add(*map(build.tanh, source.operands))
    return None


@pytest.mark.parametrize(
    ("culprit", "method"),
    [
        ("patterns", lambda: [distribute_badly]),
        ("run_passes", lambda function, options: rewrite(function, [distribute_badly])),
    ],
)
def test_a_bad_pass_is_told_from_a_bad_kernel(culprit, method):
    found = diff(deep_model(), host_backend(everything, **{culprit: method}), [X])
    assert (found.verdict, found.culprit, found.node.location.line) == ("bad pass", culprit, 48)
    assert op_names(found.reproducer.function) == ["add", "tanh"]


def test_a_bad_lowering_is_told_from_a_bad_kernel_that_a_lowering_uses():
    function = traced(lambda build, x: build.apply(ops.Softmax(1), x), TensorType.of(X))
    wrong = {ops.Softmax: [lambda node, build: build.exp(*node.operands)]}
    found = diff(function, host_backend(all_but(ops.Softmax), lowerings=lambda: wrong), [X])
    assert (found.verdict, found.culprit) == ("bad pass", "lower")
    backend = host_backend(all_but(ops.Softmax), spoiling("exponential", wrong_tail))
    found = diff(function, backend, [X])
    assert (found.verdict, found.node.op.name) == ("bad kernel", "softmax")
    assert found.culprit == "exponential"


def test_a_kernel_inside_a_loop_is_named():
    def looping(build, x):
        return counted_loop(build, 5, lambda b, _, x: [b.tanh(b.add(x, x))], x)

    backend = host_backend(kernel=spoiling("tanh", wrong_tail))
    assert diff(traced(looping, TensorType.of(X)), backend, [X]).node.op.name == "tanh"
