import numpy as np
import pytest

from xlapy.ir import F32, Builder, evaluate, ops
from xlapy.ir.weights import hold
from xlapy.passes import PassOptions, optimize

RANDOM = np.random.default_rng(0)
KERNEL = RANDOM.normal(size=(4, 3, 2)).astype(np.float32)
KERNEL.flags.writeable = False
VECTORS = RANDOM.uniform(0.5, 2, (5, 4)).astype(np.float32)


def convolved(after, batch=2, kernel=KERNEL):
    build, axes = Builder(), (0, 1, 2)
    op = ops.Convolution([1], [1], [1], [1], [1], [0], axes, axes, axes, 1, 1, F32)
    y = build.apply(op, build.input((batch, 3, kernel.shape[2] + 1), F32), build.constant(kernel))
    results = after(build, y)
    return build.finish(*(results if isinstance(results, tuple) else (results,)))


def channels(build, y, vector, axis=1):
    return build.broadcast_in_dim(build.constant(vector, F32), y.shape, [axis])


def batch_norm(build, y):
    y = build.add(y, channels(build, y, VECTORS[4]))
    return build.apply(ops.BatchNormInference(1e-3, 1), y, *map(build.constant, VECTORS[:4]))


def spelt_out(build, y):
    y = build.subtract(channels(build, y, VECTORS[0]), y)
    return build.multiply(3, build.divide(y, channels(build, y, VECTORS[1])))


def work(function):
    """The ops that do arithmetic after optimising, which must keep the values."""
    optimized = optimize(function)
    x = RANDOM.normal(size=function.parameters[0].shape).astype(np.float32)
    for actual, expected in zip(evaluate(optimized, [x]), evaluate(function, [x])):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    free = ("constant", "broadcast_in_dim", "reshape")
    return [node.op.name for node in optimized.nodes if node.op.name not in free]


@pytest.mark.parametrize("after", [batch_norm, spelt_out])
def test_scales_go_into_the_weights_and_leave_one_bias(after):
    assert work(convolved(after)) == ["convolution", "add"]
    unfolded = optimize(convolved(after), PassOptions(disabled="fold_scales"))
    assert any(getattr(node.op, "value", None) is KERNEL for node in unfolded.nodes)


@pytest.mark.parametrize("side", [0, 1])
def test_a_dot_takes_scales_along_a_free_axis_of_its_weights(side):
    def function(axis):
        build = Builder()
        factors = [build.input((4, 4), F32), build.constant(VECTORS[:4])]
        y = build.matmul(*(factors if side else factors[::-1]))
        return build.finish(build.multiply(y, channels(build, y, VECTORS[4], axis)))

    assert work(function(side)) == ["dot_general"]
    assert work(function(1 - side)) == ["dot_general", "multiply"]


@pytest.mark.parametrize(
    ("after", "kernel"),
    [
        (lambda b, y: b.multiply(y, channels(b, y, VECTORS[0], 2)), KERNEL),
        (lambda b, y: (b.multiply(y, 3), y), KERNEL),
        (lambda b, y: b.multiply(y, np.inf), KERNEL),
        (lambda b, y: b.multiply(y, 3e38), KERNEL),
        (lambda b, y: b.multiply(y, 1e-37), KERNEL),
        (lambda b, y: b.multiply(y, 3), np.where(KERNEL > 1, np.inf, KERNEL)),
    ],
    ids=["spatial", "shared", "infinite", "overflow", "underflow", "infinite weights"],
)
def test_what_would_change_a_value_or_repeat_work_stays(after, kernel):
    assert work(convolved(after, kernel=kernel)) == ["convolution", "multiply"]


def test_specialisations_share_the_folded_weights_and_drop_the_old():
    kernel = hold(np.tile(KERNEL, (1, 1, 500)))
    functions = [optimize(convolved(batch_norm, batch, kernel)) for batch in (1, 2)]
    (first,), (second,) = (
        [n.op.value for n in each.nodes if n.op.name == "constant" and n.type.shape == kernel.shape]
        for each in functions
    )
    assert np.shares_memory(first, second) and not np.shares_memory(first, kernel)


def test_a_weight_of_rank_zero():
    build = Builder()
    outer = ops.DotGeneral((), (), (), (), F32)
    y = build.apply(outer, build.input([3], F32), build.constant(2, F32))
    assert work(build.finish(build.multiply(y, 3))) == ["dot_general"]
