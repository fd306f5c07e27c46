"""Every schedule's routines are right in C: on scalars, on vectors, and on blocks of threads."""

import random

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.attention import random_attention
from tests.support.c_kernels import (  # noqa: F401
    THREADS,
    backend_for,
    no_undefined_behaviour,
    run_routine,
    with_team_unit,
)
from tests.support.cross import FULL, needs, sample
from tests.support.kernel_cases import CASES, inputs_for
from tests.support.matrix_units import check, dot
from tests.support.packed import packed_product
from xlapy.codegen import Dialect, Vectors
from xlapy.ir import BF16, BOOL, F32, F64, I8, I32, Builder, TensorType, evaluate, ops
from xlapy.kernels import (
    FragmentLayout,
    GridMachine,
    Lane,
    Machine,
    MatrixUnit,
    Memory,
    Writer,
    interpret_routine,
)
from xlapy.kernels.index import within
from xlapy_conformance.interface.lengths import SAMPLES, PaddedProgram, mismatches

pytestmark = [needs("cc"), pytest.mark.usefixtures("no_undefined_behaviour")]

VECTORS = Dialect(vectors=Vectors())
DEVICES = {
    "scalars": (Machine(vector_bytes=8, threads=3, narrow_indices=True), Dialect()),
    "vectors": (Machine(threads=3), VECTORS),
    "grid": (
        GridMachine(block_threads=16, resident_blocks=2),
        evolve(THREADS, vectors=Vectors(lanes=2)),
    ),
}


def assert_as_the_reference(function, backend):
    inputs = inputs_for(function)
    run = xlapy.compile(function, backend, fallback=False, poison=True)
    for actual, expected in zip(run(*inputs), evaluate(function, inputs), strict=True):
        np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)
    return run


def source_of(run):
    return "".join(each.executable.listings()["source"] for each in run.stages().partitions)


def is_small(name):
    """Each block of a grid starts its threads anew."""
    function = CASES[name]()
    return all(x.size < 20_000 for x in (*function.parameter_types, *function.result_types))


@pytest.mark.parametrize("name", sample(filter(is_small, CASES), 1))
@pytest.mark.parametrize("device", DEVICES)
def test_the_shared_schedules(device, name):
    assert_as_the_reference(CASES[name](), backend_for(*DEVICES[device]))


@pytest.mark.parametrize("program", sample(SAMPLES, 1, seed=1))
def test_live_extents(program):
    padded = PaddedProgram({"m": 3, "n": 75})
    program(padded)
    run = xlapy.compile(padded.finish(), backend_for(*DEVICES["vectors"]), False, poison=True)
    assert not list(mismatches(padded, run, [(3, 75), (2, 37), (1, 1), (3, 0)]))


@pytest.mark.parametrize("seed", range(12 if FULL else 1))
def test_attention(seed):
    function, arguments, expected = random_attention(seed)
    (actual,) = xlapy.compile(function, backend_for(*DEVICES["vectors"]), False)(*arguments)
    np.testing.assert_allclose(np.asarray(actual), expected, atol=2e-5)


def test_narrow_storage():
    backend = backend_for(Machine(narrow_storage=True), VECTORS)
    assert "uint16_t *" in source_of(check(dot(3, 9, 10, BF16, BF16), backend))
    function, x, expected = packed_product(1, 32, 5, rounds=True)
    np.testing.assert_array_equal(xlapy.compile(function, backend, False)(x)[0], expected)


@pytest.mark.parametrize("seed", range(200 if FULL else 2))
def test_any_shuffle_of_any_mask(seed):
    """Odd widths, loads that cross either end of a memory, and lanes scattered under a mask."""
    rng = random.Random(seed)
    element, size = rng.choice([BOOL, I8, F32, F64]), 21
    memories = [Memory(element, size, element.itemsize) for _ in range(2)]
    writer, lanes, count = Writer(memories, tasks=1), *rng.choices([2, 3, 4, 6, 8, 16], k=2)
    with writer.loop(size + lanes) as step:
        at = step - lanes + Lane(lanes).index * rng.choice([1, 1, 2])
        loaded = writer.load(memories[0], at, within(at, size) + within(at % 5, 4))
        other = writer.apply(ops.Maximum(), loaded, writer.load(memories[0], step % size))
        mixed = writer.shuffle([loaded, other], rng.choices(range(2 * lanes), k=count))
        to = step - 2 + Lane(count).index * rng.choice([1, 1, 3])
        writer.store(memories[1], to, mixed, within(to, size))
    x = np.random.default_rng(seed).integers(-2, 3, size).astype(element.dtype)
    routine, actual, expected = writer.finish(), np.zeros_like(x), np.zeros_like(x)
    vectors = Vectors(lanes=rng.choice([2, 8]))
    vectors = rng.choice([vectors, vectors, evolve(vectors, shuffle=None), None])
    run_routine(routine, [x, actual], Dialect(vectors=vectors))
    interpret_routine(routine, [x, expected])
    np.testing.assert_array_equal(actual, expected)


def test_a_unit_of_one_thread_needs_no_spelling():
    unit = MatrixUnit(name="smmla", rows=2, columns=2, depth=4, lhs=I8, rhs=I8, total=I32)
    machine = Machine(vector_registers=6, matrix_units=[unit])
    check(dot(5, 11, 9, I8, I8), backend_for(machine, VECTORS))


@pytest.mark.parametrize("transposed", ["l", "r"] if FULL else ["l"])
def test_a_unit_of_a_team(transposed):
    layout = FragmentLayout([(2, 0, 1), (2, 1, 0)], [(2, 2, 0), (2, 0, 2)])
    layouts = dict.fromkeys(("lhs_layout", "rhs_layout", "total_layout"), layout)
    types = {"lhs": I8, "rhs": I8, "total": I32, "loads_transposed": True}
    unit = MatrixUnit(name="quad", rows=4, columns=4, depth=4, **layouts, **types)
    machine, function = (
        GridMachine(16, matrix_units=[unit]),
        dot(16, 32, 16, I8, I8, transposed=transposed),
    )
    assert "mma(job, " in source_of(
        check(function, backend_for(machine, with_team_unit(THREADS, unit)))
    )


def test_a_dialect_with_no_f64_never_spells_it():
    types = {element: name for element, name in Dialect().types.items() if element != F64}
    x = np.linspace(0.1, 9, 7, dtype=np.float32)
    function = Builder.trace([TensorType.of(x)], lambda build, x: build.power(x, x))
    assert "double" in source_of(
        xlapy.compile(function, backend_for(Machine(0), Dialect()), lazy=True)
    )
    run = xlapy.compile(function, backend_for(Machine(0), Dialect(types=types)), fallback=False)
    np.testing.assert_array_max_ulp(np.asarray(run(x)[0]), evaluate(function, [x])[0], 2)
    assert "double" not in source_of(run)
