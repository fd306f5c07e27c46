"""The rules that spare large ops work keep their meaning, over odd attributes and values."""

import math
import random

import numpy as np
import pytest

import xlapy
from tests.support.programs import assert_same_bits
from xlapy.ir import F32, Builder, TensorType, element_type, evaluate, ops
from xlapy.passes import is_primitive, lower, scans
from xlapy.passes.lowering import overlap_add
from xlapy.passes.maxima import recast_maxima

SPECIALS = [np.nan, np.inf, -np.inf, -0.0]


def whole_numbers(seed, shape, dtype=np.float32, specials=2):
    """Sums of these are exact in any order."""
    rng = np.random.default_rng(seed)
    array = rng.integers(-3, 4, shape).astype(dtype)
    if array.size and np.issubdtype(dtype, np.floating):
        array.flat[rng.integers(array.size, size=specials)] = rng.choice(SPECIALS, specials)
    return array


def traced(body, *arrays):
    return Builder.trace([TensorType.of(array) for array in arrays], body)


def check(function, arrays, backend):
    """On a backend, or with None as the reference runs its lowering to the primitives."""
    with np.errstate(all="ignore"):
        expected = evaluate(function, arrays)
        if backend is None:
            actual = evaluate(lower(function, is_primitive), arrays)
        else:
            actual = xlapy.compile(function, backend, fallback=False)(*arrays)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(got), wanted, strict=True)


def on(**counts):
    """Seeds for each backend, where `lowered` stands for None."""
    specs = {"lowered": None, "cuda": "cuda:mode=emulate", "threads": "cpu:threads=3"}
    seeds = iter(range(sum(counts.values())))
    cases = [(specs.get(name, name), next(seeds)) for name, n in counts.items() for _ in range(n)]
    return pytest.mark.parametrize(("backend", "seed"), cases)


def convolution(seed, *, lengths, hops, groups, depths, features, strides=(1, 1, 1, 2, 3)):
    rng = random.Random(seed)
    rank, group_count = rng.choice([1, 2, 2]), rng.choice(groups)

    def each(*choices):
        return [rng.choice(choices) for _ in range(rank)]

    def arranged(shape, axes):
        return [shape[axes.index(axis)] for axis in range(rank + 2)]

    plain, last = list(range(rank + 2)), [0, rank + 1, *range(1, rank + 1)]
    layouts = [rng.choice([plain, last, rng.sample(plain, rank + 2)]) for _ in range(3)]
    dtype, depth = rng.choice([np.float32] * 3 + [np.int32]), rng.choice(depths)
    padding, sizes = [each(-1, 0, 1, 2, 5) for _ in range(2)], each(1, 2, 3, 4, 5, 19 // rank**2)
    motion = each(*strides), *padding, each(*hops), each(1, 1, 1, 2, 3), each(0, 1)
    op = ops.Convolution(*motion, *layouts, group_count, 1, element_type(np.dtype(dtype)))
    image_shape = rng.choice([1, 2]), group_count * depth, *each(*lengths)
    kernel_shape = group_count * rng.choice(features), depth, *sizes
    image = whole_numbers(seed, arranged(image_shape, layouts[0]), dtype)
    kernel = whole_numbers(seed, arranged(kernel_shape, layouts[1]), dtype, specials=0)
    if rng.random() < 0.5:
        return traced(lambda b, x: b.apply(op, x, b.constant(kernel)), image), [image]
    return traced(lambda b, x, w: b.apply(op, x, w), image, kernel), [image, kernel]


@pytest.fixture
def small_ops_count_as_large(monkeypatch):
    monkeypatch.setattr(overlap_add, "_MIN_PRODUCTS", 1)
    monkeypatch.setattr(scans, "MIN_SHARED_WORK", 0)


@on(lowered=60, cpu=10, cuda=2, npu=2, dsp=1)
def test_transposed_convolutions(small_ops_count_as_large, backend, seed):
    sizes = {"groups": (1, 1, 3), "depths": (1, 5), "features": (1, 2, 9)}
    check(*convolution(seed, lengths=(0, 1, 4, 7, 9, 9), hops=(1, 2, 3, 4), **sizes), backend)


def test_a_transposed_convolution_multiplies_no_zeros():
    axes = (0, 1, 2)
    op = ops.Convolution([1], [1023], [1023], [256], [1], [1], axes, axes, axes, 1, 1, F32)
    types = TensorType((1, 514, 50), F32), TensorType((1, 514, 1024), F32)
    function = Builder.trace(types, lambda b, x, w: b.apply(op, x, w))
    for backend in ("cpu", "cuda:mode=emulate", "npu", "dsp"):
        nodes = list(xlapy.compile(function, backend, lazy=True).stages().lowered.walk())
        assert not any(isinstance(node.op, ops.Convolution) for node in nodes)
        assert [n.type.size for n in nodes if isinstance(n.op, ops.DotGeneral)] == [50 * 1024]


@on(cpu=8, cuda=2, npu=2)
def test_depthwise_transposed_convolutions(backend, seed):
    sizes = {"groups": (8, 11), "depths": (1,), "features": (1,)}
    check(*convolution(seed, lengths=(1, 4, 7), hops=(2, 3, 4), **sizes), backend)


@on(cpu=14, threads=4)
def test_convolutions_with_few_features(backend, seed):
    sizes = {"groups": (1, 1, 3), "depths": (1, 3, 6), "features": (1, 2, 5, 9)}
    check(*convolution(seed, lengths=(23, 37, 50), hops=(1,), **sizes), backend)


def scan(shape, axis, combiner, init, backward, dtype):
    sizes = [size if each == axis else 1 for each, size in enumerate(shape)]
    ones, none, reach = [1] * len(shape), [0] * len(shape), [size - 1 for size in sizes]
    scalar = TensorType((), element_type(np.dtype(dtype)))
    body = Builder.trace([scalar] * 2, lambda b, x, y: b.apply(combiner, x, y))
    op = ops.ReduceWindow(sizes, ones, ones, ones, *[reach, none][:: -1 if backward else 1], body)
    return lambda b, x: b.negate(b.apply(op, b.negate(x), b.constant(init, scalar.element)))


@on(lowered=40, cpu=14, threads=6, cuda=2, npu=2, dsp=1)
def test_scans(small_ops_count_as_large, backend, seed):
    rng = random.Random(seed)
    length = rng.choice([9, 64, 77, 300, 300] + [4099] * (backend in ("cpu", "cpu:threads=3")))
    shape = rng.choice([1, 3]), length, rng.choice([1, 1, 3, 9, 45, 600 // (length // 100 + 1)])
    combiner, init, dtype = rng.choice(
        [
            *[(ops.Add(), 0, np.float32)] * 3,
            (ops.Add(), 2, np.float32),
            (ops.Add(), 0, np.int8),
            (ops.Maximum(), -np.inf, np.float32),
            (ops.Minimum(), -1, np.float32),
            (ops.Multiply(), 3, np.int32),
            (ops.Xor(), 5, np.int32),
        ]
    )
    array = whole_numbers(seed, shape, dtype)
    array = array | 1 if isinstance(combiner, ops.Multiply) else array
    check(
        traced(scan(shape, 1, combiner, init, rng.random() < 0.5, dtype), array), [array], backend
    )


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("shape", [(2, 100_003, 1), (1, 1 << 17, 3)])
def test_a_long_running_sum_does_not_drift(shape, backward):
    tenths = np.full(shape, 0.1, np.float32)
    function = traced(scan(shape, 1, ops.Add(), 0, backward, np.float32), tenths)
    counts = np.arange(1, shape[1] + 1)[:: -1 if backward else 1, np.newaxis]
    (sums,) = xlapy.compile(function, "cpu")(tenths)
    np.testing.assert_allclose(np.asarray(sums) / counts, 0.1, rtol=2e-5)


@on(lowered=12, cpu=3, cuda=1)
def test_sorts_of_few_long_lines(backend, seed):
    rng = random.Random(seed)
    shape, direction = (rng.choice([1, 3]), rng.choice([128, 131, 700])), rng.choice(["LT", "GT"])
    if seed % 2:
        keys = whole_numbers(seed, shape, specials=9)
        arrays = [keys, np.arange(keys.size, dtype=np.int32).reshape(shape)]
    else:
        arrays = [whole_numbers(seed, shape, rng.choice([np.int8, np.uint32]))]
    before = ops.Compare(direction, total_order=len(arrays) == 2)
    scalars = [TensorType.of(array).with_shape(()) for array in arrays for _ in range(2)]
    sort = ops.Sort(1, Builder.trace(scalars, lambda b, x, y, *_: b.apply(before, x, y)))
    check(traced(lambda b, *given: b.apply_all(sort, *given), *arrays), arrays, backend)


@on(cpu=16)
def test_strided_and_repeated_reads_with_ragged_ends(backend, seed):
    rng = random.Random(seed)
    length, step, times = (
        rng.choice([3, 13, 30, 71]),
        rng.choice([1, 2, 3, 4]),
        rng.choice([1, 2, 4]),
    )
    array = whole_numbers(seed, (3, length), rng.choice([np.float32, np.float64, np.int8]))
    low, high = rng.choice([-1, 0, 3]), rng.choice([0, 2])

    def body(b, x):
        x = b.apply(ops.Reverse([1] * (seed % 2)), b.pad(x, 7, (0, low), (0, high)))
        x = b.slice_axis(x, 1, 0, x.shape[1], step)
        return b.reshape(b.broadcast_in_dim(x, (*x.shape, times), (0, 1)), (3, x.shape[1] * times))

    check(traced(body, array), [array], backend)


def test_a_maximum_keeps_nan_and_the_greater_zero():
    rows = np.array([[-0.0, 0.0, -1], [-0.0, -2, -0.0], [1, np.nan, np.inf]], np.float32).repeat(
        7, 1
    )
    (got,) = xlapy.compile(traced(lambda b, x: b.reduce_max(x, 1), rows), "cpu")(rows)
    assert_same_bits([np.asarray(got)[:2]], [np.array([0.0, -0.0], np.float32)])
    assert math.isnan(np.asarray(got)[2])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("direction", "tie"), [("GT", "LT"), ("LT", "LT"), ("GT", "GT")])
def test_the_place_of_an_extremum(direction, tie, axis):
    """As JAX writes it. One that prefers the last of equals must be left alone."""

    def pick(b, held, at, new, new_at):
        wins = b.or_(b.compare(direction, held, new), b.compare("NE", held, held))
        stays = b.or_(wins, b.and_(b.compare("EQ", held, new), b.compare(tie, at, new_at)))
        return b.select(wins, held, new), b.select(stays, at, new_at)

    def search(b, x):
        starts = b.constant(-np.inf if direction == "GT" else np.inf, F32), b.constant(0, np.int32)
        op = ops.Reduce([axis], Builder.trace([start.type for start in starts] * 2, pick))
        return b.apply_all(op, x, b.iota(x.shape, np.int32, axis), *starts)[1]

    rows = whole_numbers(axis, (19, 37), specials=40)
    rows[0], rows[1] = -np.inf, np.inf
    function = traced(search, rows)
    is_recast = all(len(node.results) == 1 for node in recast_maxima(function).nodes)
    assert is_recast == (tie == "LT")
    check(function, [rows], "cpu")


@pytest.mark.parametrize("backend", [None, "cpu"])
@pytest.mark.parametrize("combiner", [ops.Add(), ops.Maximum()])
def test_pools_with_wide_windows(combiner, backend):
    body = Builder.trace([TensorType((), F32)] * 2, lambda b, x, y: b.apply(combiner, x, y))
    op = ops.ReduceWindow((1, 3, 6), (2, 4, 7), (1, 1, 1), (1, 2, 1), (0, 0, 0), (0, 0, 0), body)
    image = whole_numbers(0, (13, 71, 83), specials=20)
    check(traced(lambda b, x: b.apply(op, x, b.constant(2, F32)), image), [image], backend)
