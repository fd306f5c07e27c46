"""Products of narrow factors in every arrangement, with inputs whose sums are exact."""

import numpy as np

import xlapy
from xlapy.ir import F32, I32, Builder, TensorType, evaluate, ops
from xlapy.kernels import Memory, describe, interpret_routine


def values(rng, shape, element, limit=None):
    """Integers fill their type. Floats are small whole numbers."""
    low, high = element.integer_range if element.is_integer else (-3, 3)
    if limit:
        low, high = max(low, -limit), min(high, limit)
    return rng.integers(low, high + 1, shape).astype(element.dtype)


def _function(op, lhs, rhs, weights, limit):
    """With an epilogue. With `weights`, the right factor is a constant."""

    def body(build, x, y=None):
        if weights:
            y = build.constant(values(np.random.default_rng(1), rhs.shape, rhs.element, limit))
        return build.maximum(build.apply(op, x, y), -5)

    return Builder.trace([lhs] if weights else [lhs, rhs], body, "main")


def dot(m, k, n, lhs, rhs, *, weights=False, limit=None, transposed="", batch=0, total=None):
    """`transposed` holds "l" or "r" for each factor that is stored the other way round."""
    left, right, outer = (m, k), (k, n), (batch,) * bool(batch)
    shapes = [x[::-1] if side in transposed else x for side, x in zip("lr", (left, right))]
    axes = len(outer) + ("l" not in transposed), len(outer) + ("r" in transposed)
    shared, total = (0,) * len(outer), total or (F32 if lhs.is_float else I32)
    op = ops.DotGeneral(shared, shared, axes[:1], axes[1:], total)
    types = [TensorType(outer + shape, x) for shape, x in zip(shapes, (lhs, rhs))]
    return _function(op, *types, weights, limit)


def convolution(channels, features, lhs, rhs, *, weights=True, limit=None, groups=1, side=6):
    axes, total = (0, 3, 1, 2), F32 if lhs.is_float else I32
    ones = (1, 1)
    op = ops.Convolution(
        (2, 1), ones, (1, 0), ones, ones, (0, 0), axes, (3, 2, 0, 1), axes, groups, 1, total
    )
    image = TensorType((1, side, side + 1, channels * groups), lhs)
    return _function(
        op, image, TensorType((3, 3, channels, features * groups), rhs), weights, limit
    )


def inputs_of(function):
    rng = np.random.default_rng(0)
    return [values(rng, each.shape, each.element) for each in function.parameters]


def check(function, backend):
    """Require the reference's results, and give what was compiled."""
    inputs = inputs_of(function)
    run = xlapy.compile(function, backend, fallback=False, poison=True)
    for actual, expected in zip(run(*inputs), evaluate(function, inputs), strict=True):
        np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)
    return run


def assembly(run):
    return "".join(each.executable.listings()["assembly"] for each in run.stages().partitions)


def routine_of(function, schedule, machine):
    (kernel,) = describe(ops.Fusion("contraction", function), function.parameter_types)
    types = [*function.parameter_types, *function.result_types]
    return schedule(kernel, [Memory(x.element, x.size, 16) for x in types], machine)


def interpreted(routine, function):
    inputs, (type_,) = inputs_of(function), function.result_types
    result = np.empty(type_.shape, type_.element.dtype)
    interpret_routine(routine, [*inputs, result], unwritten=[len(inputs)])
    return np.array_equal(result, evaluate(function, inputs)[0])
