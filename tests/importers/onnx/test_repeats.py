"""Shape arithmetic that repeats is imported once, and what only looks alike is not."""

import numpy as np

import xlapy
from tests.support.onnx_models import parse_model
from xlapy.importers.onnx import from_onnx
from xlapy.ir import ops


def test_a_repeated_node_is_built_once():
    text = """g (float[3] x) => (float[3] y) {
        a = Constant<value = float {2}>() b = Constant<value = float {2}>()
        p = Mul(x, a) q = Mul(x, b) y = Add(p, q)
    }"""
    nodes = from_onnx(parse_model(text)).specialize().main.nodes
    assert sum(isinstance(node.op, ops.Multiply) for node in nodes) == 1


def test_the_two_zeros_stay_apart():
    text = """g (float[1] x) => (float[1] p, float[1] q, float[1] r, float[1] s) {
        a = Constant<value_float = 0.0>() b = Constant<value_float = -0.0>()
        c = Constant<value = float {0.0}>() d = Constant<value = float {-0.0}>()
        p = Div(x, a) q = Div(x, b) r = Div(x, c) s = Div(x, d)
    }"""
    results = xlapy.compile(from_onnx(parse_model(text)), "reference")(np.ones(1, np.float32))
    np.testing.assert_array_equal(np.concatenate(results), [np.inf, -np.inf] * 2)


def test_open_sizes_that_are_equal_by_chance_stay_apart():
    text = "g (float[n] x, float[m] y) => (int64[1] a, int64[1] b) { a = Shape(x) b = Shape(y) }"
    run = xlapy.compile(from_onnx(parse_model(text)), "reference")
    for sizes in [(2, 2), (7, 7), (5, 6)]:
        results = run(*[np.zeros(size, np.float32) for size in sizes])
        np.testing.assert_array_equal(np.concatenate(results), sizes)
    assert run.compilations == 2


def test_a_branch_keeps_its_nodes_to_itself():
    text = """g (bool c, float[2] x) => (float[2] y) {
        p = If(c) <then_branch = t () => (float[2] a) { a = Mul(x, x) },
                   else_branch = e () => (float[2] b) { m = Mul(x, x) b = Neg(m) }>
        q = Mul(x, x) y = Add(p, q)
    }"""
    run, x = xlapy.compile(from_onnx(parse_model(text)), "reference"), np.float32([2, 3])
    np.testing.assert_array_equal(run(np.array(True), x)[0], [8, 18])
    np.testing.assert_array_equal(run(np.array(False), x)[0], [0, 0])
