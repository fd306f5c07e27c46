"""Fallback, its report, and what a vendor can add to the pipeline."""

import json

import numpy as np
import pytest
from attrs import evolve, frozen
from hypothesis import given
from hypothesis import strategies as st

import xlapy
from tests.support.backends import host_backend, remote_backend
from tests.support.programs import counted_loop, seeded, traced
from xlapy.backend import BackendError, Capabilities
from xlapy.ir import F32, F64, Location, TensorType, evaluate, ops
from xlapy.passes import is_primitive
from xlapy.runtime import UnsupportedNodesError
from xlapy_conformance.strategies import assert_conforms, programs

VECTOR = TensorType((4,), F32)
X = np.array([1, 4, 9, 16], np.float32)
LINEAR = (ops.Add, ops.Multiply, ops.BroadcastInDim, ops.DotGeneral)


def linear(node):
    return isinstance(node.op, LINEAR)


def checked(function, backend, *arguments):
    run = xlapy.compile(function, backend)
    np.testing.assert_allclose(run(*arguments), evaluate(function, arguments), rtol=1e-5)
    return run.report


def places(report):
    return [placement.backend for placement in report.placements]


def sandwich(build, x):
    build.location = Location("model.mlir", 2, 5)
    root = build.sqrt(x)
    build.location = Location("model.mlir", 3, 5)
    middle = build.matmul(root, root) if x.type.rank == 2 else build.add(root, root)
    build.location = Location("model.mlir", 4, 5)
    return build.sqrt(middle)


def test_independent_branches_share_their_partitions():
    def body(build, x):
        return [build.add(build.sqrt(build.add(x, n + 1)), x) for n in range(5)]

    report = checked(traced(body, VECTOR), remote_backend(linear), X)
    assert places(report) == ["remote", "cpu", "remote"]
    assert (report.transfers, report.transfer_bytes) == (10, 160)
    assert report.counters["uploads"] <= 1 + 5 + 5  # The input goes up once, for both partitions.


def test_the_order_of_the_source_does_not_force_an_extra_partition():
    function = traced(lambda b, x: b.multiply(b.add(x, x), b.sqrt(x)), VECTOR)
    assert places(checked(function, remote_backend(linear), X)) == ["cpu", "remote"]


def test_a_broadcast_is_made_where_it_is_used():
    def body(build, x, scale):
        wide, splat = build.broadcast_to(scale, (4,)), build.full(VECTOR, 3)
        return build.multiply(build.divide(splat, build.add(x, splat)), wide)

    report = checked(traced(body, VECTOR, VECTOR.with_shape(())), remote_backend(linear), X, X[1])
    assert [each.output_bytes for each in report.placements] == [16, 16, 16]


def test_a_tiny_island_is_not_worth_a_round_trip():
    report = checked(traced(sandwich, VECTOR), remote_backend(linear), X)
    assert places(report) == ["cpu"]
    assert [(note.op, note.location) for note in report.fallbacks if "worth" in note.reason] == [
        ("add", "model.mlir:3:5")
    ]


def test_a_heavy_island_stays_unless_the_backend_says_that_it_is_slow():
    matrix = np.ones((256, 256), np.float32)
    function = traced(sandwich, TensorType.of(matrix))
    assert places(checked(function, remote_backend(linear), matrix)) == ["cpu", "remote", "cpu"]
    slow = remote_backend(linear, estimate_cost=lambda node: 1.0)
    assert places(checked(function, slow, matrix)) == ["cpu"]


@pytest.mark.parametrize(("size", "host_steps"), [(2, []), (256, ["while"])])
def test_a_loop_that_needs_the_fallback_goes_there_whole_unless_it_is_heavy(size, host_steps):
    def body(build, x):
        return counted_loop(build, 3, lambda b, _, x: [b.sqrt(b.matmul(x, x))], x)

    matrix = np.ones((size, size), np.float32)
    backend = remote_backend(lambda node: linear(node) or isinstance(node.op, ops.Compare))
    report = checked(traced(body, TensorType.of(matrix)), backend, matrix)
    assert [note.op for note in report.host_steps] == host_steps
    assert ("remote" in places(report)) == bool(host_steps)
    assert "sqrt" in [note.op for note in report.fallbacks]


def test_the_report_says_what_ran_where_and_why():
    backend = evolve(host_backend(), capabilities=Capabilities(elements=[F32]))
    function = traced(lambda b, x, y: (b.add(x, x), b.sqrt(y)), VECTOR, VECTOR.with_element(F64))
    report = checked(function, backend, X, X.astype(float))
    assert "sqrt(f64[4]) -> f64[4]: the device has no f64" in str(report)
    data = json.loads(json.dumps(report.to_json()))
    assert {each["backend"]: each["ops"] for each in data["placements"]} == {
        "toy": {"add": 1},
        "cpu": {"sqrt": 1},
    }


def test_without_fallback_every_unsupported_node_is_listed():
    with pytest.raises(UnsupportedNodesError, match="'toy' cannot run 2 node") as caught:
        xlapy.compile(traced(sandwich, VECTOR), host_backend(linear), fallback=False)
    assert [line.split(": ")[:2] for line in str(caught.value).splitlines()[1:]] == [
        ["  model.mlir:2:5", "sqrt(f32[4]) -> f32[4]"],
        ["  model.mlir:4:5", "sqrt(f32[4]) -> f32[4]"],
    ]


def test_a_misspelt_fallback_is_named():
    with pytest.raises(BackendError, match="did you mean 'cpu'"):
        xlapy.compile(traced(sandwich, VECTOR), host_backend(linear), fallback="cup")


def test_missing_ops_are_ranked_with_the_primitives_that_would_do():
    def body(build, x, large):
        pooled = build.reduce_max(build.negate(large), 0)
        return (
            build.sqrt(x),
            build.sqrt(build.add(x, x)),
            pooled,
            build.apply(ops.Softmax(0), large),
        )

    backend = host_backend(
        lambda node: is_primitive(node) and not isinstance(node.op, ops.Sqrt | ops.Divide)
    )
    function = traced(body, VECTOR, VECTOR.with_shape((1000,)))
    ranked = xlapy.compile(function, backend, lazy=True).stages().missing_ops()
    assert [(each.op, each.nodes, each.falls_back, each.needs) for each in ranked] == [
        ("softmax", 1, True, ("divide on f32",)),
        ("sqrt", 2, True, ("sqrt on f32",)),
        ("negate", 1, False, ()),
    ]


@frozen
class MultiplyAdd(ops.Composite):
    dialect = "acme"

    def result_type(self, a, b, c):
        return a

    def decompose(self, build, a, b, c):
        return build.add(build.multiply(a, b), c)


def claim_multiply_add(node, build):
    if isinstance(node.op, ops.Add) and isinstance(node.operands[0].op, ops.Multiply):
        return build.apply(MultiplyAdd(), *node.operands[0].operands, node.operands[1])
    return None


def test_a_vendor_adds_an_op_by_pattern_lowering_and_custom_call():
    def body(build, x):
        fused = build.add(build.multiply(x, x), x)
        return build.apply(ops.CustomCall("acme.grow", [VECTOR]), build.subtract(fused, x))

    def subtract(node, build):
        lhs, rhs = node.operands
        return build.apply(MultiplyAdd(), rhs, build.constant([-1] * 4, F32), lhs)

    backend = host_backend(
        lambda node: isinstance(node.op, MultiplyAdd),
        patterns=lambda: [claim_multiply_add],
        lowerings=lambda: {ops.Subtract: [subtract]},
        custom_call_targets=lambda: {
            "acme.grow": lambda node, build: build.apply(MultiplyAdd(), *node.operands * 3)
        },
    )
    run = xlapy.compile(traced(body, VECTOR), backend, fallback=False)
    np.testing.assert_array_equal(run(X)[0], X**4 + X**2)
    assert [each.ops for each in run.report.placements] == [{"multiply_add": 3}]


def test_a_vendor_lowering_that_fails_is_blamed():
    backend = host_backend(linear, lowerings=lambda: {ops.Sqrt: [lambda node, build: 1 / 0]})
    with pytest.raises(BackendError, match="'toy' failed while lowering sqrt"):
        xlapy.compile(traced(sandwich, VECTOR), backend)


@seeded(60)
@given(programs(), st.integers(0, 1 << 16))
def test_any_split_of_any_program_keeps_its_values(case, choice):
    def supports(node):
        return sum(node.op.name.encode()) * choice % 7 < 4

    run = xlapy.compile(case.function, remote_backend(supports), "reference", poison=True)
    assert_conforms(case, [np.asarray(each) for each in run(*case.arguments)])
