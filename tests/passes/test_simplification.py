import itertools
import math
import random

import numpy as np
import pytest

from tests.support.programs import assert_same_bits, op_names, traced
from xlapy.ir import (
    BOOL,
    ELEMENT_TYPES,
    F32,
    I8,
    I32,
    U8,
    Builder,
    TensorType,
    evaluate,
    extremes,
    ops,
)
from xlapy.passes import optimize
from xlapy.passes.folding import MAX_FOLDED_ELEMENTS
from xlapy_conformance.strategies.values import special_values

MATRIX = TensorType((4, 6), F32)


def assert_optimizing_keeps_bits(function, *arguments):
    assert_same_bits(evaluate(optimize(function), arguments), evaluate(function, arguments))


def move_somehow(rng, build, x):
    """One random op of the kinds that simplification merges."""
    shape, rank = x.shape, x.type.rank
    match rng.randrange(9):
        case 0:
            return build.apply(ops.Transpose(rng.sample(range(rank), rank)), x)
        case 1:
            sizes = [size for size in shape if size != 1] + [1] * rng.randrange(3)
            if rng.random() < 0.5:
                return build.apply(ops.Reshape(rng.sample(sizes, len(sizes))), x)
            at = rng.randint(0, rank)
            return build.apply(ops.Reshape((*shape[:at], 1, *shape[at:])), x)
        case 2:
            start = [rng.randint(0, size // 2) for size in shape]
            limit = [rng.randint(max(low, size - 1), size) for low, size in zip(start, shape)]
            return build.slice(x, start, limit, [rng.choice([1, 1, 2, 3]) for _ in shape])
        case 3:
            edges = [[rng.randint(-(size // 2), 1) for size in shape] for _ in range(2)]
            interior = [rng.choice([0, 0, 0, 1]) for _ in shape]
            return build.pad(x, rng.choice([0.0, 0.0, -0.0]), *edges, interior)
        case 4:
            target = [rng.randint(1, 2) for _ in range(rank + rng.randrange(2))]
            axes = rng.sample(range(len(target)), rank)
            axes = sorted(axes) if rng.random() < 0.7 else axes
            for axis, size in zip(axes, shape):
                target[axis] = target[axis] if size == 1 else size
            return build.apply(ops.BroadcastInDim(target, axes), x)
        case 5:
            return build.apply(ops.Reverse(rng.sample(range(rank), rng.randint(0, rank))), x)
        case 6 if rank:
            return build.concatenate([x, build.negate(x)], rng.randrange(rank))
        case 7:
            element, starts = rng.choice([(I8, [-128, -1, 1, 127]), (U8, [0, 1, 200])])
            indices = [build.constant(rng.choice(starts), element) for _ in shape]
            sizes = [rng.randint(min(size, 1), size) for size in shape]
            return build.apply(ops.DynamicSlice(sizes), x, *indices)
    axes = sorted(rng.sample(range(rank), rng.randint(0, rank)))
    ramp = np.arange(math.prod(shape[axis] for axis in axes)).reshape([shape[a] for a in axes])
    return build.subtract(x, build.broadcast_in_dim(build.constant(ramp, F32), shape, axes))


def test_chains_of_data_movement_keep_every_bit():
    for seed in range(1500):
        rng, build = random.Random(seed), Builder()
        shape = [rng.choice([1, 2, 3, 7]) for _ in range(rng.randrange(4))]
        value = build.input(shape, F32)
        for _ in range(rng.randint(2, 5)):
            # Two steps from one seed are of one kind, which is what most merges need.
            step = rng.random()
            for _ in range(rng.randint(1, 2) if value.type.size < 500 else 0):
                value = move_somehow(random.Random(step), build, value)
        argument = np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)
        assert_optimizing_keeps_bits(build.finish(value), argument)


@pytest.mark.parametrize("source", ELEMENT_TYPES.values(), ids=str)
def test_two_converts_in_a_row_keep_every_bit(source):
    values, build = special_values(source), Builder()
    x = build.input(values.shape, source)
    pairs = itertools.product(ELEMENT_TYPES.values(), repeat=2)
    results = [build.convert(build.convert(x, middle), last) for middle, last in pairs]
    assert_optimizing_keeps_bits(build.finish(*results), values)


@pytest.mark.parametrize("element", ELEMENT_TYPES.values(), ids=str)
def test_ops_with_a_special_constant_keep_every_bit(element):
    values, build = special_values(element), Builder()
    x = build.input(values.shape, element)
    kinds = [ops.Add, ops.Subtract, ops.Multiply, ops.Divide, ops.Maximum, ops.Minimum, ops.Power]
    kinds += [ops.And, ops.Or, ops.Xor, ops.ShiftLeft, ops.ShiftRightArithmetic]
    numbers = [0.0, -0.0, 1, -1, 2, 0.5, 5, 2.0**127, 2.0**-140, *extremes(element.real)]
    results = []
    for kind, number in itertools.product(kinds, numbers):
        if element.kind in kind.kinds:
            constant = build.full(x.type, number)
            results += [build.apply(kind(), x, constant), build.apply(kind(), constant, x)]
    results += [
        build.apply(op, build.apply(op, x))
        for op in (ops.Negate(), ops.Not())
        if element.kind in op.kinds
    ]
    assert_optimizing_keeps_bits(build.finish(*results), values)


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (lambda b, x: b.multiply(b.add(x, -0.0), 1), []),
        (lambda b, x: b.add(x, 0.0), ["add"]),
        (lambda b, x: b.multiply(x, 0), ["multiply"]),
        (lambda b, x: b.log(b.exp(x)), ["exponential", "log"]),
        (lambda b, x: b.power(x, 2), ["multiply"]),
        (lambda b, x: b.power(x, 0.5), ["power"]),
        (lambda b, x: b.divide(x, 3), ["divide"]),
        (lambda b, x: b.convert(b.convert(x, np.float64), F32), []),
        (lambda b, x: b.convert(b.convert(x, np.float16), F32), ["convert", "convert"]),
        (lambda b, x: b.transpose(b.transpose(x, (1, 0)), (1, 0)), []),
        (lambda b, x: b.reshape(b.reshape(x, (24,)), (2, 12)), ["reshape"]),
        (lambda b, x: b.slice_axis(b.slice_axis(x, 1, 1, 6, 2), 1, 1, 3), ["slice"]),
        (lambda b, x: b.pad(b.pad(x, 0, (1, 0), (0, 0)), 0, (0, 0), (2, 2)), ["pad"]),
        (lambda b, x: b.pad(b.pad(x, 0, (-1, 0), (0, 1)), 0, (1, 0), (0, 0)), ["pad", "pad"]),
        (lambda b, x: b.slice_axis(b.concatenate([b.exp(x), x], 0), 0, 4, 8), []),
        (lambda b, x: b.select(b.full(x.type.with_element(BOOL), True), x, b.exp(x)), []),
        (lambda b, x: b.add(b.exp(x), b.exp(x)), ["exponential", "add"]),
    ],
)
def test_what_is_left_after_simplification(body, left):
    assert op_names(optimize(traced(body, MATRIX))) == left


def test_a_cube_is_two_products_within_two_ulp():
    values = np.float32([*special_values(F32), *np.random.default_rng(0).normal(0, 99, 1000)])
    function = traced(lambda b, x: b.power(x, 3), TensorType.of(values))
    optimized = optimize(function)
    (got,), (wanted,) = evaluate(optimized, [values]), evaluate(function, [values])
    assert op_names(optimized) == ["multiply", "multiply"]
    np.testing.assert_array_max_ulp(got[~np.isnan(values)], wanted[~np.isnan(values)], 2)


def test_an_op_of_broadcasts_runs_before_the_broadcast():
    function = traced(lambda b, x: b.exp(b.add(b.broadcast_to(x, (99, 4, 6)), 2)), MATRIX)
    assert [node.type for node in optimize(function).nodes if node.op == ops.Exp()] == [MATRIX]


def test_known_values_fold_to_one_constant():
    function = traced(lambda b: b.reduce_sum(b.multiply(b.iota((5,), I32), 3), 0))
    assert [node.op for node in optimize(function).nodes] == [ops.Constant(np.array(30, np.int32))]


def test_a_broadcast_or_iota_never_becomes_a_large_constant():
    huge = TensorType((2**20, 2**20), F32)
    function = traced(lambda b: b.add(b.exp(b.full(huge, 1)), b.iota(huge.shape, F32)))
    constants = [node for node in optimize(function).nodes if isinstance(node.op, ops.Constant)]
    assert [node.type.size for node in constants] == [1]


def test_a_weight_is_never_copied():
    weight = np.arange(2 * MAX_FOLDED_ELEMENTS, dtype=np.float32).reshape(-1, 4)
    weight.flags.writeable = False
    function = traced(lambda b: b.negate(b.transpose(b.constant(weight), (1, 0))))
    assert optimize(function).nodes[0].op.value is weight


def test_nothing_is_folded_through_a_barrier():
    function = traced(lambda b: b.exp(b.apply(ops.OptimizationBarrier(), b.constant(1, F32))))
    assert optimize(function) == function
