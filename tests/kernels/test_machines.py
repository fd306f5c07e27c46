"""Any machine that can be described gives right results, within the limits that it states."""

import os
import random
from functools import partial

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.kernel_cases import inputs_for
from tests.support.machines import check_grid_limits, run_on, vector_machine
from xlapy.codegen import launch_compiler
from xlapy.ir import BF16, F16, F32, F64, I8, I16, I32, I64, U8, Builder, TensorType, evaluate, ops
from xlapy.kernels import GridMachine, LocalMemoryError, Machine, TileMachine
from xlapy_cuda import compiler as cuda

#: The quick suite draws each kind of program once.
SEEDS = [
    pytest.param(seed, marks=[pytest.mark.integration] if seed >= 12 else [])
    for seed in range(1000 if os.environ.get("XLAPY_FULL") else 100)
]
K = 1024
UNITS = {I8: (I32, 1), BF16: (F32, 1), F32: (F32, 4)}
TILES = TileMachine(64 * K, 32, 32, 100, 32, 32, 16, 4096, UNITS)


def grid_machine(rng):
    return GridMachine(
        block_threads=rng.choice([1, 2, 3, 8, 16, 24, 32, 48, 64, 100, 192, 256, 768, 1024, 4096]),
        access_bytes=rng.choice([1, 2, 4, 8, 16, 16, 32, 64]),
        shared_bytes=rng.choice([0, 100, 512, 1000, 4096, 10000, 16 * K, 48 * K, 227 * K]),
        resident_blocks=rng.choice([0, 1, 1, 2, 7, 132]),
        subgroup_threads=rng.choice([1, 1, 2, 8, 32, 128]),
    )


def tile_machine(rng):
    products = {factor: unit for factor, unit in UNITS.items() if rng.random() < 0.6}
    return TileMachine(
        local_bytes=rng.choice([200, 1000, 4096, 5000, 64 * K, 1024 * K]),
        alignment=rng.choice([1, 4, 8, 24, 32, 128]),
        bandwidth=rng.choice([0.5, 4, 12.8, 1024]),
        latency=rng.choice([0, 1, 200, 10**5]),
        burst=rng.choice([1, 24, 64, 4096]),
        lanes=rng.choice([1, 3, 32, 1024]),
        array=rng.choice([1, 3, 8, 24, 256]) if products else 0,
        accumulators=rng.choice([1, 7, 100, 4096, 64 * K]) if products else 0,
        products=products,
    )


def size(rng, most):
    """Odd sizes as often as powers of two, and now and then a tiny one."""
    return rng.choice(
        [rng.randint(1, 4), *[rng.randint(most // 4, most), 1 << most.bit_length() - 1] * 2]
    )


def elementwise(rng, element):
    shape, wide = (size(rng, 40), size(rng, 140)), rng.choice([F32, F64, I32])
    return [shape, shape[1:]], lambda b, x, y: b.convert(b.add(x, b.broadcast_to(y, shape)), wide)


def transpose(rng, element):
    shape, order = (
        (rng.randint(1, 3), size(rng, 70), size(rng, 70)),
        rng.choice([(0, 2, 1), (2, 1, 0), (2, 0, 1)]),
    )
    return [shape, shape], lambda b, x, y: b.add(b.transpose(x, order), b.transpose(y, order))


def reduction(rng, element):
    shape = rng.sample([size(rng, 3), size(rng, 40), size(rng, 140)], 3)
    fold, axes = (
        rng.choice([Builder.reduce_sum, Builder.reduce_max]),
        rng.choice([0, 1, 2, (0, 1), (0, 2), (0, 1, 2)]),
    )
    return [shape], lambda b, x: fold(b, x, axes)


def rows(rng, element):
    def centred(b, x):
        for fold in (b.reduce_max, b.reduce_max, b.reduce_sum):
            x = b.subtract(x, b.broadcast_in_dim(fold(x, 1), x.shape, [0]))
        return x

    return [(size(rng, 9), size(rng, 300))], centred


def product(rng, element, side=20):
    batch, m, k, n = rng.randint(1, 2), size(rng, side), size(rng, 40), size(rng, side + 16)
    left, right = rng.choice([1, 2]), rng.choice([1, 2])
    op = ops.DotGeneral((0,), (0,), (left,), (right,), element)
    shapes = [(batch, k, x) if axis == 1 else (batch, x, k) for axis, x in ((left, m), (right, n))]
    return shapes, lambda b, x, y: b.maximum(b.apply(op, x, y), 0)


def layer(rng, element):
    """Constant weights are packed, and bytes are multiplied four at a time."""
    m, k, n = size(rng, 16), size(rng, 40), size(rng, 70)
    weights = np.random.default_rng(rng.randrange(99)).integers(-3, 4, (k, n))
    stored, total = (I8, I32) if element in (I8, U8) else (element, element)
    op = ops.DotGeneral((), (), (1,), (0,), total)
    return [(m, k)], lambda b, x: b.apply(op, x, b.constant(weights, stored))


def convolution(rng, element):
    groups, window, stride = rng.choice([1, 1, 2, 9]), rng.randint(1, 3), rng.randint(1, 2)
    depth, features = (1, 1) if groups == 9 else (rng.randint(1, 4), size(rng, 10))
    image, weights = (
        [1, groups * depth, rng.randint(3, 6), rng.randint(3, 9)],
        [groups * features, depth, window, window],
    )
    axes = rng.choice([(0, 1, 2, 3), (0, 3, 1, 2)])
    low, dilation = (rng.randint(0, 1), rng.randint(0, 2)), (1, rng.choice([1, 1, 2]))
    op = ops.Convolution(
        (stride, 1),
        low,
        (1, 0),
        dilation,
        (1, 1),
        (0, 0),
        axes,
        (0, 1, 2, 3),
        axes,
        groups,
        1,
        element,
    )
    return [[image[axes.index(axis)] for axis in range(4)], weights], lambda b, x, w: b.apply(
        op, x, w
    )


def window(rng, element):
    """A pool, or a scan that is long enough to become a recurrence."""
    length = rng.randint(70, 100)
    extent, stride, low = rng.choice([(3, 2, 1), (2, 3, 0), (length, 1, length - 1)])
    body = Builder.trace([TensorType((), element)] * 2, rng.choice([Builder.add, Builder.maximum]))
    order = rng.choice([1, -1])
    sizes = [pair[::order] for pair in ((extent, 1), (stride, 1), (1, 1), (1, 1), (low, 0), (0, 0))]
    op = ops.ReduceWindow(*sizes, body)
    return [(length, rng.randint(14, 21))[::order]], lambda b, x: b.apply(
        op, x, b.constant(0, element)
    )


def gather(rng, element):
    indices = TensorType((size(rng, 40),), I32)
    return [(rng.randint(1, 5), size(rng, 70)), indices], lambda b, x, i: b.apply(ops.Take(), x, i)


def scatter(rng, element):
    count, width, op = size(rng, 20), size(rng, 70), ops.Put(rng.choice(["add", "replace"]))
    shapes = [(rng.randint(1, 5), width), TensorType((count,), I32), (count, width)]
    return shapes, lambda b, *operands: b.apply(op, *operands)


PROGRAMS = [
    elementwise,
    transpose,
    reduction,
    rows,
    product,
    layer,
    convolution,
    window,
    gather,
    scatter,
]


def program(rng, kind):
    element = rng.choice([F32, F32, F32, F64, F64, F16, BF16, I8, U8, I16, I32, I64])
    shapes, body = kind(rng, element)
    types = [s if isinstance(s, TensorType) else TensorType(s, element) for s in shapes]
    return Builder.trace(types, body, "main")


def check(machine, function, **options):
    inputs = inputs_for(function)
    for actual, expected in zip(
        run_on(machine, function, inputs, **options), evaluate(function, inputs), strict=True
    ):
        np.testing.assert_array_equal(actual, expected, strict=True, err_msg=str(machine))


def drawn(seed, make_machine, kinds=PROGRAMS):
    rng = random.Random(seed)
    return make_machine(rng), program(rng, kinds[seed % len(kinds)])


@pytest.mark.parametrize("seed", SEEDS)
def test_any_vector_machine(seed):
    check(*drawn(seed, vector_machine), local_bytes=[None, None, 2 * K][seed % 3])


@pytest.mark.parametrize("seed", SEEDS)
def test_any_grid_machine(seed):
    check(*drawn(seed, grid_machine, [*PROGRAMS, reduction, partial(product, side=140)]))


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_any_tile_machine(seed):
    check_tiles(*drawn(seed, tile_machine))


def test_a_local_memory_that_is_too_small_names_a_size_that_works():
    function = Builder.trace([TensorType((3, 3), F32)] * 2, Builder.matmul, "main")
    assert check_tiles(evolve(TILES, local_bytes=16), function) > 16


def check_tiles(machine, function):
    """Gives the size of local memory with which it ran."""
    while True:
        try:
            check(machine, function)
            return machine.local_bytes
        except xlapy.XlapyError as error:
            if not isinstance(error.__cause__, LocalMemoryError):
                raise
            # How much is enough depends on the program, so this refusal cannot come earlier.
            needed = error.__cause__.needed
        assert machine.local_bytes < needed <= 32 * max(machine.alignment, 32)
        machine = evolve(machine, local_bytes=needed)


@pytest.mark.parametrize("seed", SEEDS[:10])
def test_a_kernel_means_what_its_graph_means(seed):
    check(*drawn(seed, lambda rng: None))


@pytest.mark.parametrize(
    ("machine", "name", "value", "rule"),
    [
        (Machine(), "threads", 0, "a whole number of at least 1"),
        (Machine(), "vector_bytes", -16, "a whole number of at least 0"),
        (Machine(), "l1_bytes", "32K", "a whole number of at least 0"),
        (Machine(), "l2_bytes", float("inf"), "a whole number of at least 0"),
        (GridMachine(), "block_threads", 0, "a whole number of at least 1"),
        (GridMachine(), "shared_bytes", 0.5, "a whole number of at least 0"),
        (GridMachine(), "access_bytes", 12, "a power of two"),
        (GridMachine(), "subgroup_threads", 24, "a power of two"),
        (TILES, "alignment", 0, "a whole number of at least 1"),
        (TILES, "accumulators", 0, "a whole number of at least 1"),
        (TILES, "bandwidth", 0, "above 0"),
        (TILES, "latency", float("nan"), "at least 0"),
        (TILES, "products", {F32: F32}, "a mapping from each type of factor"),
    ],
)
def test_an_impossible_machine_is_refused_with_its_rule(machine, name, value, rule):
    with pytest.raises(xlapy.XlapyError, match=f"{type(machine).__name__}.{name} must be {rule}"):
        evolve(machine, **{name: value})


@pytest.mark.parametrize(
    ("limits", "element"),
    [
        *[({"block_threads": threads}, F32) for threads in (192, 768, 16, 32)],
        ({"shared_bytes": 4096}, F32),
        ({"access_bytes": 4}, F64),
        ({"access_bytes": 8}, F32),
    ],
    ids=str,
)
def test_an_unfriendly_grid_as_machine_code(limits, element, monkeypatch):
    def body(b, x, y):
        return b.transpose(x, (1, 0)), b.matmul(x, y), b.reduce_sum(x, 0), b.reduce_max(x, 1)

    def schedule(kernel, operands, machine, schedule=launch_compiler.schedule_grid):
        routine = schedule(kernel, operands, machine)
        check_grid_limits(routine, GridMachine(**limits))
        return routine

    monkeypatch.setattr(cuda, "MACHINE", GridMachine(**limits))
    monkeypatch.setattr(launch_compiler, "schedule_grid", schedule)
    function = Builder.trace(
        [TensorType((128, 128), element), TensorType((128, 35), element)], body
    )
    inputs = inputs_for(function)
    run = xlapy.compile(function, "cuda:mode=emulate", fallback=False, poison=True)
    for actual, expected in zip(run(*inputs), evaluate(function, inputs), strict=True):
        np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)
