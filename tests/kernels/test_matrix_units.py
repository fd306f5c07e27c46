"""Any matrix unit that can be described gives right results, and its misuse is reported."""

import os
import random

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.attention import random_attention
from tests.support.machines import VectorCompiler, backend_for
from tests.support.matrix_units import check, convolution, dot, interpreted, routine_of, values
from xlapy.codegen import JitCompiler, host_target
from xlapy.ir import BF16, F16, F32, F64, I8, I16, I32, U8, Builder, TensorType, evaluate, ops
from xlapy.kernels import (
    FragmentLayout,
    GridMachine,
    Machine,
    MatrixUnit,
    Memory,
    RoutineError,
    Writer,
    interpret_routine,
    print_routine,
    schedule_grid,
    schedule_vectors,
    unroll_lanes,
)
from xlapy.kernels.routine import Barrier, For, MultiplyAccumulate, all_statements
from xlapy_cuda.tensor_cores import UNITS

SEEDS = [
    pytest.param(seed, marks=[pytest.mark.integration] if seed >= 3 else [])
    for seed in range(600 if os.environ.get("XLAPY_FULL") else 16)
]
SMMLA = MatrixUnit(name="smmla", rows=2, columns=2, depth=8, lhs=I8, rhs=I8, total=I32)
MMA = next(unit for unit in UNITS if unit.lhs == BF16)


def any_layout(rng, first, second, threads):
    bits = [(2, 1 << n, 0) for n in range(first.bit_length() - 1)]
    bits += [(2, 0, 1 << n) for n in range(second.bit_length() - 1)]
    rng.shuffle(bits)
    count = threads.bit_length() - 1
    return FragmentLayout(bits[count:], bits[:count])


def any_unit(rng, threads=1):
    sizes = [1, 2, 4, 8] if threads == 1 else [4, 8, 16]
    rows, columns, depth = (rng.choice(sizes) for _ in range(3))
    lhs, rhs = rng.choice([(I8, I8), (U8, I8), (I16, I16), (BF16, BF16), (F16, F16)])
    return MatrixUnit(
        name="any",
        rows=rows,
        columns=columns,
        depth=depth,
        lhs=lhs,
        rhs=rhs,
        total=F32 if lhs.is_float else I32,
        lhs_layout=any_layout(rng, rows, depth, threads),
        rhs_layout=any_layout(rng, columns, depth, threads),
        total_layout=any_layout(rng, rows, columns, threads),
        loads_transposed=rng.random() < 0.5,
    )


def any_product(rng, unit):
    types = [rng.choice([I8, U8, I16]) if x == I16 else x for x in (unit.lhs, unit.rhs)]
    weights = rng.random() < 0.5
    if rng.random() < 0.3:
        channels, features = rng.choice([1, 3, 8, 16]), rng.choice([8, 13, 32])
        return convolution(
            channels, features, *types, weights=weights, groups=rng.choice([1, 1, 2])
        )
    m, k, n = rng.choice([1, 9, 16, 37]), rng.choice([8, 31, 64, 80]), rng.choice([8, 21, 48])
    transposed, batch = rng.choice(["", "l", "r", "lr"]), rng.choice([0, 0, 2])
    return dot(m, k, n, *types, weights=weights, transposed=transposed, batch=batch)


def vector_machine(rng, unit):
    width, registers = rng.choice([4, 16, 32]), rng.choice([4, 16, 32])
    cache, threads = rng.choice([256, 2048, 1 << 18]), rng.choice([1, 3])
    machine = Machine(width, registers, l2_bytes=cache, threads=threads, narrow_storage=True)
    return evolve(machine, matrix_units=[unit])


class LiveCompiler(JitCompiler):
    live_extents = fuses_attention = True


def on_this_processor(machine):
    target = evolve(host_target(), machine=machine)
    return xlapy.Backend(
        name="described", api_version=1, make_compiler=lambda: LiveCompiler(target)
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_any_unit_of_one_thread(seed):
    rng = random.Random(seed)
    unit = any_unit(rng)
    machine, function = vector_machine(rng, unit), any_product(rng, unit)
    check(function, backend_for(machine) if seed % 2 else on_this_processor(machine))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_unit_of_a_team(seed):
    rng = random.Random(seed)
    unit = any_unit(rng, threads=rng.choice([4, 8, 16]))
    machine = GridMachine(
        block_threads=rng.choice([16, 64, 256]),
        access_bytes=rng.choice([4, 16, 16]),
        shared_bytes=rng.choice([8192, 48 * 1024]),
        resident_blocks=rng.choice([1, 128]),
        matrix_units=[unit],
    )
    check(any_product(rng, unit), backend_for(machine))


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_unit_stops_at_live_extents(seed):
    rng, data = random.Random(seed), np.random.default_rng(seed)
    unit = evolve(any_unit(rng), lhs=BF16, rhs=BF16, total=F32)
    weights, rhs_axis = values(data, (72, 24), BF16), rng.choice([0, 1])

    def body(build, x, y, rows, depth):
        def mask(value, axis, length):
            return build.apply(ops.Mask(axis), value, length, build.constant(0, value.element))

        def product(lhs, rhs, axis):
            return mask(build.apply(ops.DotGeneral((), (), (1,), (axis,), F32), lhs, rhs), 0, rows)

        x = mask(x, 1, depth)
        return product(x, mask(y, rhs_axis, depth), rhs_axis), product(
            x, build.constant(weights), 0
        )

    x, y = values(data, (20, 72), BF16), values(data, (72, 72), BF16)
    function = Builder.trace(
        [*map(TensorType.of, (x, y)), *[TensorType((), I32)] * 2], body, "main"
    )
    run = xlapy.compile(function, on_this_processor(vector_machine(rng, unit)), False, poison=True)
    for rows, depth in [(20, 72), (13, 37), (1, 3), (5, 0)]:
        x[rows:], x[:, depth:], y.swapaxes(0, rhs_axis)[depth:] = np.nan, np.nan, np.nan
        x[:rows, :depth] = values(data, (rows, depth), BF16)
        inputs = x, y, np.array(rows, np.int32), np.array(depth, np.int32)
        for actual, expected in zip(run(*inputs), evaluate(function, inputs), strict=True):
            np.testing.assert_array_equal(np.asarray(actual), expected)


@pytest.mark.integration
@pytest.mark.parametrize("seed", SEEDS[::4])
def test_narrow_attention_uses_the_unit(seed):
    rng = random.Random(seed)
    rows, columns, depth = rng.choice([(1, 4, 2), (2, 2, 4), (2, 4, 1)])
    unit = MatrixUnit(
        name="any",
        rows=rows,
        columns=columns,
        depth=depth,
        lhs=BF16,
        rhs=BF16,
        total=F32,
        rhs_layout=any_layout(rng, columns, depth, 1),
    )
    machine = Machine(
        16, rng.choice([16, 32]), l2_bytes=4096, narrow_storage=True, matrix_units=[unit]
    )
    function, arguments, expected = random_attention(seed, (5, 9, 18), (1, 7, 30), BF16.dtype)
    compiler = VectorCompiler(machine)
    compiler.cpu.fuses_attention = True
    interpreting = xlapy.Backend(name="machine", api_version=1, make_compiler=lambda: compiler)
    run = xlapy.compile(
        function, interpreting if seed % 16 == 12 else on_this_processor(machine), False
    )
    # A weight and a result each round to 8 bits, and no value is above 5.
    np.testing.assert_allclose(np.asarray(run(*arguments)[0], float), expected, atol=5 * 2**-7)
    assert units_in(routine_of(function, schedule_vectors, machine)) == {unit}


def units_in(routine):
    return {x.unit for x in all_statements(routine.body) if isinstance(x, MultiplyAccumulate)}


def test_only_a_machine_that_lists_a_unit_is_given_it():
    function = dot(16, 32, 16, I8, I8)
    assert not units_in(routine_of(function, schedule_vectors, Machine()))
    assert not units_in(routine_of(function, schedule_grid, GridMachine()))
    routine = routine_of(function, schedule_vectors, Machine(matrix_units=[SMMLA]))
    assert units_in(routine) == {SMMLA}
    assert ": i32x4 = multiply_accumulate(smmla) %" in print_routine(routine)


def test_a_shallow_transposed_factor_is_not_taken_for_padded_panels():
    check(dot(9, 8, 21, I8, I8, transposed="r"), backend_for(Machine(matrix_units=[SMMLA])))


def test_an_f32_product_of_widened_factors_does_not_ask_for_the_unit():
    def body(build, x):
        return build.matmul(build.convert(x, F32), build.convert(x, F32))

    machine = GridMachine(matrix_units=[MMA])
    widened = Builder.trace([TensorType((32, 32), BF16)], body)
    assert not units_in(routine_of(widened, schedule_grid, machine))
    assert units_in(routine_of(dot(32, 32, 32, BF16, BF16), schedule_grid, machine)) == {MMA}


def test_unrolling_spells_a_unit_out_in_scalars():
    function = dot(5, 20, 6, I8, I8)
    routine = unroll_lanes(routine_of(function, schedule_vectors, Machine(matrix_units=[SMMLA])))
    assert not units_in(routine) and interpreted(routine, function)


@pytest.mark.parametrize(("flushes", "expected"), [(False, 2.0**-30), (True, 0)])
def test_the_plain_meaning_flushes_only_if_declared(flushes, expected):
    unit = evolve(MMA, flushes_subnormals=flushes)
    lhs, rhs = np.full((32, 8), 2.0**-130, BF16.dtype), np.full((32, 4), 2.0**96, BF16.dtype)
    assert (unit.evaluate(lhs, rhs, np.zeros((32, 4), np.float32)) == expected).all()


def test_the_race_checker_follows_the_loads_of_fragments():
    function = dot(32, 96, 32, BF16, BF16)
    routine = routine_of(function, schedule_grid, GridMachine(matrix_units=[MMA]))
    assert interpreted(routine, function)

    def hasty(body):
        return tuple(each for each in body if not isinstance(each, Barrier))

    with pytest.raises(RoutineError, match=r"load_fragment local\d.*race on local"):
        interpreted(evolve(routine, body=hasty(routine.body)), function)
    in_loop = [evolve(x, body=hasty(x.body)) if isinstance(x, For) else x for x in routine.body]
    with pytest.raises(RoutineError, match="race on local"):
        interpreted(evolve(routine, body=tuple(in_loop)), function)


def divergent(writer, tile):
    zeros = [writer.constant(0, element) for element in (BF16, BF16, F32)]
    with writer.loop(writer.thread):
        writer.multiply_accumulate(MMA, *zeros)


def scattered(writer, tile):
    writer.load_fragment(MMA.lhs_layout, tile, writer.thread % 2 * 8, 16, False)


def beyond(writer, tile):
    writer.load_fragment(MMA.lhs_layout, tile, writer.task, 24, False)


def unwritten(writer, tile):
    lhs = writer.load_fragment(MMA.lhs_layout, tile, writer.task, 16, False)
    total = writer.multiply_accumulate(MMA, lhs, writer.constant(1, BF16), writer.constant(0, F32))
    writer.store(writer.operands[0], writer.thread, writer.shuffle([total], [0]))


@pytest.mark.parametrize(
    ("misuse", "problem"),
    [
        (divergent, "thread 0: it skips what 32 threads must do together"),
        (scattered, "thread 1: the 32 threads must give one address"),
        (beyond, r"out of bounds: local0\[\d+\], of 264 elements"),
        (unwritten, "unwritten memory: line .*load_fragment"),
    ],
)
def test_the_interpreter_reports_misuse(misuse, problem):
    writer = Writer([Memory(F32, 32, 4)], tasks=1, threads=32)
    misuse(writer, writer.local(BF16, 264))
    with pytest.raises(RoutineError, match=problem):
        interpret_routine(writer.finish(), [np.zeros(32, np.float32)])


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"depth": 6}, "depth must be a power of two, not 6"),
        ({"total": F64}, "total must be i32 or f32, not f64"),
        ({"rhs": BF16}, "rhs must have 8 to 32 bits and the kind of i32, unlike bf16"),
        ({"rows": 4}, "lhs_layout must hold each element of a 4 by 8 matrix once"),
        ({"rhs_layout": FragmentLayout([(8, 0, 1), (2, 0, 1)])}, "rhs_layout must hold each"),
        ({"lhs_layout": FragmentLayout([(8, 0, 1)], [(2, 1, 0)])}, "lhs_layout must have as many"),
    ],
)
def test_an_impossible_unit_is_refused_with_its_rule(change, problem):
    with pytest.raises(xlapy.XlapyError, match=f"the matrix unit smmla: {problem}"):
        evolve(SMMLA, **change)


def test_a_processor_cannot_list_a_unit_of_several_threads():
    with pytest.raises(xlapy.XlapyError, match="matrix_units must be MatrixUnits that one thread"):
        Machine(matrix_units=[MMA])
