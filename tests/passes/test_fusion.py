import functools

import numpy as np
import pytest

import xlapy
from tests.support.kernel_cases import CASES, inputs_for
from xlapy.ir import F32, Builder, TensorType, evaluate, ops, verify
from xlapy.passes import fuse, split_reductions
from xlapy.passes.fusion import MAX_FUSED_NODES


def kernels_of(body, *shapes):
    fused = fuse(Builder.trace([TensorType(shape, F32) for shape in shapes], body))
    bodies = [
        node.op.body.nodes if isinstance(node.op, ops.Fusion) else [node] for node in fused.nodes
    ]
    return [[node.op.name for node in nodes] for nodes in bodies]


@pytest.mark.parametrize("change", [fuse, lambda function: split_reductions(function, 32768)])
def test_values_are_kept(change):
    for make in CASES.values():
        function = make()
        changed, inputs = change(function), inputs_for(function)
        verify(changed)
        for actual, expected in zip(evaluate(changed, inputs), evaluate(function, inputs)):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_softmax_is_one_kernel():
    assert len(kernels_of(ops.Softmax(1).decompose, (8, 100))) == 1


def test_a_product_takes_its_transposed_operand_and_its_epilogue():
    def body(build, x, y):
        return build.tanh(build.matmul(build.exp(x), build.transpose(y, (1, 0))))

    expected = [["exponential"], ["transpose", "dot_general", "tanh"]]
    assert kernels_of(body, (4, 5), (6, 5)) == expected


def test_work_is_not_repeated_down_a_broadcast():
    def body(build, x, y):
        return build.add(x, build.broadcast_to(build.exp(y), x.shape))

    assert kernels_of(body, (4, 5), (5,))[0] == ["exponential"]


def test_a_stencil_does_not_grow_exponentially():
    def body(build, x):
        for _ in range(30):
            x = build.add(
                build.slice_axis(x, 0, 1, x.shape[0]), build.slice_axis(x, 0, 0, x.shape[0] - 1)
            )
        return x

    assert [kernel.count("add") for kernel in kernels_of(body, (100,))] == [1] * 30


def test_kernels_stay_bounded():
    def body(build, x):
        for _ in range(1000):
            x = build.negate(x)
        return x

    assert max(map(len, kernels_of(body, (4,)))) == MAX_FUSED_NODES


def test_a_product_shared_by_a_maximum_rounds_once_for_both():
    def body(build, x):
        return build.apply(ops.Softmax(1), build.multiply(x, 0.3))

    x = np.random.default_rng(0).uniform(1e11, 1e12, (16, 40)).astype(np.float32)
    function = Builder.trace([TensorType.of(x)], body)
    (actual,) = xlapy.compile(function, "cpu")(x)
    np.testing.assert_array_equal(np.asarray(actual), evaluate(function, [x])[0])


def test_a_chain_of_shuffles_is_cut_before_its_indices_explode():
    def body(build, x):
        for shape in [(6, 35), (10, 21), (14, 15)] * 8:
            x = build.transpose(build.reshape(x, shape), (1, 0))
        return x

    assert max(names.count("reshape") for names in kernels_of(body, (210,))) <= 4
    function, x = Builder.trace([TensorType((210,), F32)], body), np.arange(210, dtype="f4")
    np.testing.assert_array_equal(xlapy.compile(function)(x), evaluate(function, [x]))


def test_layers_that_share_a_constant_become_equal_fusions():
    def layers(build, x, weights):
        half = None
        for _ in range(3):
            x = build.tanh(build.apply(ops.DotGeneral((), (), (1,), (0,), F32), x, weights))
            half = half or build.full(x.type, 0.5)
            x = build.multiply(x, half)
        return x

    fused = fuse(Builder.trace([TensorType((8, 8), F32)] * 2, layers))
    assert len(fused.nodes) == 3 and len({node.op for node in fused.nodes}) == 1


def test_no_fusion_reads_more_inputs_than_the_limit():
    def body(build, *terms):
        return functools.reduce(build.add, [build.multiply(x, 2.0) for x in terms])

    function = Builder.trace([TensorType((4,), F32)] * 40, body)
    assert max(len(node.operands) for node in fuse(function).nodes) == 40
    fused, inputs = fuse(function, max_inputs=8), inputs_for(function)
    assert max(len(node.operands) for node in fused.nodes) == 8
    assert len(fused.nodes) <= 12
    np.testing.assert_array_equal(evaluate(fused, inputs), evaluate(function, inputs))
