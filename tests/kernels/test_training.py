"""The layouts and schedules that a backward pass needs."""

import numpy as np
import pytest

import xlapy
from xlapy.ir import F32, Builder, TensorType, evaluate, ops
from xlapy.passes import eliminate_dead_code, lower
from xlapy.passes.layout import layout_for_vectors

PLAIN, SWAPPED = (0, 1, 2, 3), (1, 0, 2, 3)


def arrays_for(function):
    """Small whole numbers, so that any order of addition is exact, and windows have ties."""
    random = np.random.default_rng(0)
    return [random.integers(-3, 4, x.shape).astype(x.dtype) for x in function.parameter_types]


def assert_runs(function):
    arrays = arrays_for(function)
    results = xlapy.compile(function, "cpu:threads=2")(*arrays)
    np.testing.assert_equal([np.asarray(x) for x in results], list(evaluate(function, arrays)))


def saved_image(build, batch, features, side):
    return build.transpose(build.input((batch, side, side, features), F32), (0, 3, 1, 2))


def convolved(build, features=8, side=12):
    op = ops.Convolution(*[(1, 1)] * 5, (0, 0), PLAIN, PLAIN, PLAIN, 1, 1, F32)
    weights = build.input((features, features, 3, 3), F32)
    return build.apply(op, saved_image(build, 2, features, side), weights)


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "stride", "groups"),
    [
        (16, 24, 3, 1, 1),
        (256, 260, 3, 2, 1),
        (259, 256, 1, 1, 1),
        (44, 44, 3, 2, 44),
        (8, 16, 3, 1, 2),
    ],
)
def test_a_weight_gradient_reads_images_where_they_lie(inputs, outputs, size, stride, groups):
    build, ones, padding = Builder(), (1, 1), [size // 2] * 2
    motion = ones, padding, padding, ones, (stride, stride), (0, 0)
    op = ops.Convolution(*motion, SWAPPED, SWAPPED, SWAPPED, 1, groups, F32)
    image, gradient = (
        saved_image(build, 3, inputs, 6 * stride + 1),
        saved_image(build, 3, outputs, 7),
    )
    function = build.finish(build.apply(op, image, gradient))
    assert (
        eliminate_dead_code(layout_for_vectors(function)).nodes[0].operands == function.parameters
    )
    assert_runs(function)


def test_a_product_with_a_transposed_left_factor():
    types = TensorType((301, 263), F32), TensorType((301, 270), F32)
    product = ops.DotGeneral((), (), (0,), (0,), F32)
    assert_runs(Builder.trace(types, lambda build, *pair: build.apply(product, *pair)))


def test_weights_are_transposed_with_their_taps():
    build = Builder()
    first, last = build.input((35, 19, 3, 3), F32), build.input((3, 3, 19, 35), F32)
    assert_runs(
        build.finish(build.transpose(first, (2, 3, 1, 0)), build.transpose(last, (3, 2, 0, 1)))
    )


@pytest.mark.parametrize(
    "shape",
    [(2, 8, 144), (2, 8, 9, 16), (2, 2, 4, 12, 1, 12), (1, 2, 8, 144, 1), (16, 144), (2, 96, 12)],
)
def test_reshapes_and_broadcasts_of_an_image_keep_their_meaning(shape):
    build = Builder()
    merged = build.reshape(convolved(build), shape)
    spread = build.broadcast_in_dim(
        merged, (3, *shape[:2], 2, *shape[2:]), (1, 2, *range(4, len(shape) + 2))
    )
    function = build.finish(merged, spread)
    arrays = arrays_for(function)
    np.testing.assert_equal(
        evaluate(layout_for_vectors(function), arrays), evaluate(function, arrays)
    )


def test_the_gradient_of_a_pool_stays_channels_last_and_needs_no_scatter():
    build, pair = Builder(), [TensorType((), F32)] * 2
    select = Builder.trace(pair, lambda inner, a, b: inner.compare("GE", a, b))
    ends = (0, 0, 1, 1)
    op = ops.SelectAndScatter(
        (1, 1, 3, 3), (1, 1, 2, 2), ends, ends, select, Builder.trace(pair, Builder.add)
    )
    result = build.apply(op, convolved(build), saved_image(build, 2, 8, 6), build.constant(0, F32))
    function = build.finish(build.transpose(result, (0, 2, 3, 1)))
    lowered = lower(function, lambda node: not isinstance(node.op, ops.SelectAndScatter))
    laid = eliminate_dead_code(layout_for_vectors(lowered))
    assert laid.results[0].op.name != "transpose"
    assert not any(isinstance(node.op, ops.Scatter) for node in laid.nodes)
    assert_runs(function)
