"""Kernels that stop at run-time lengths give the reference's values, and do no more work."""

import ctypes
import random

import numpy as np
import pytest

import xlapy
from tests.support.texts import FULL, main_of
from xlapy.backend import get_backend
from xlapy.codegen import JitCompiler, host_target
from xlapy.errors import UnsupportedError
from xlapy.instructions import Compute, Copy, build_program, walk
from xlapy.ir import BF16, F32, I8, I32, Builder, TensorType, evaluate, ops
from xlapy.kernels import (
    GridMachine,
    Machine,
    Memory,
    describe,
    interpret_routine,
    print_kernel,
    schedule_grid,
    schedule_tiles,
    schedule_vectors,
)
from xlapy.passes import fuse
from xlapy.passes.demand import find_demand
from xlapy.text import print_module
from xlapy_conformance.interface import PROPERTIES, Subject
from xlapy_conformance.interface.lengths import SAMPLES, PaddedProgram, mismatches
from xlapy_conformance.interface.properties import BrokenPromiseError
from xlapy_cpu.compiler import CpuExecutable
from xlapy_cuda import compiler as cuda

LIVE_GRID = "cuda:mode=emulate,live_extents=true"


def random_step(program, rng, x, names):
    """One op on a value whose axes have these sizes or names. It keeps the padding out."""
    build, rank = program.build, len(names)
    axis = rng.randrange(rank)

    def masked(value, axes, fill=0, own=names):
        for each in axes:
            if isinstance(own[each], str):
                value = program.mask(value, each, own[each], fill)
        return value

    def without(axes):
        return [name for each, name in enumerate(names) if each not in axes]

    def along(amount, otherwise=0):
        return [amount if each == axis else otherwise for each in range(rank)]

    match rng.choice(
        ["map", "turn", "sum", "centre", "dot", "gram", "pool", "shift", "join", "conv", "scan"]
    ):
        case "turn":
            order = rng.sample(range(rank), rank)
            return build.transpose(x, order), [names[each] for each in order]
        case "sum" if rank > 1:
            axes = sorted(rng.sample(range(rank), rng.randrange(1, rank)))
            return build.reduce_sum(masked(x, axes), axes), without(axes)
        case "centre":
            peak = build.maximum(build.reduce_max(masked(x, [axis], -np.inf), axis), 0)
            others = [each for each in range(rank) if each != axis]
            return build.subtract(x, build.broadcast_in_dim(peak, x.shape, others)), names
        case "dot" | "gram" as kind:
            axes = rng.sample(range(rank), rng.choice([1, 1, min(rank, 2)]))
            new = rng.sample(["m", "n", 5, 24], 1 + (kind == "gram" and rank - len(axes) < 2))
            own = [names[each] for each in axes] + new
            order = rng.sample(range(len(own)), len(own)) if len(new) == 1 else range(len(own))
            own, depth = [own[each] for each in order], [order.index(n) for n in range(len(axes))]
            is_fixed = all(isinstance(name, int) for name in own)
            other = program.weights(*own) if is_fixed else program.input(*own)
            dot = ops.DotGeneral((), (), axes, depth, F32)
            return build.apply(dot, masked(x, axes), masked(other, depth, own=own)), without(
                axes
            ) + new
        case "pool" | "scan" as kind:
            size = 3 if kind == "pool" else x.shape[axis]
            low = 1 if kind == "pool" else rng.choice([0, size - 1])
            body, ones = Builder.trace([TensorType((), F32)] * 2, Builder.add), [1] * rank
            op = ops.ReduceWindow(
                along(size, 1), ones, ones, ones, along(low), along(size - 1 - low), body
            )
            return build.apply(op, masked(x, [axis]), build.constant(0, F32)), names
        case "shift":
            wide = build.pad(masked(x, [axis]), 0, along(2), along(3), along(rng.randrange(2)))
            sizes, starts = (
                x.shape,
                along(build.remainder(program.lengths["m"], 5), build.constant(0, I32)),
            )
            if rng.randrange(2):
                return build.apply(ops.DynamicSlice(sizes), wide, *starts), names
            return build.slice_axis(wide, axis, 4, 4 + x.shape[axis]), names
        case "join":
            both = build.concatenate([x, build.negate(x)], axis)
            flat = build.abs(build.reshape(both, (both.type.size,)))
            return build.slice_axis(build.reshape(flat, both.shape), axis, 0, x.shape[axis]), names
        case "conv" if rank == 3 and isinstance(names[1], int):
            features, hop = rng.choice([2, 16]), rng.choice([1, 1, 2])
            op = ops.Convolution([1], [2], [2], [hop], [2], [0], *[(0, 1, 2)] * 3, 1, 1, F32)
            y = build.apply(op, masked(x, [2]), program.weights(features, names[1], 3))
            return build.slice_axis(y, 2, 0, x.shape[2]), [names[0], features, names[2]]
    return build.maximum(build.multiply(x, 0.5), -1), names


def check_random_program(seed, backend=None):
    rng = random.Random(seed)
    capacities = {"m": rng.choice([2, 5, 16, 43]), "n": rng.choice([7, 64, 150])}
    program = PaddedProgram(capacities)
    names = rng.sample(["m", "n", 8, 35], rng.randrange(1, 4))
    x = program.input(*names)
    for _ in range(4):
        if x.type.size < 300_000:
            x, names = random_step(program, rng, x, names)
    program.output(x, *names)
    backend = backend or f"cpu:threads={rng.choice([1, 3])}"
    run = xlapy.compile(program.finish(), backend, False, poison=True)
    calls = [
        [rng.choice([0, 1, n, *rng.choices(range(n), k=3)]) for n in capacities.values()]
        for _ in range(4)
    ]
    assert not list(mismatches(program, run, calls))


@pytest.mark.parametrize("seed", range(16))
def test_random_programs_agree_with_the_reference(seed):
    check_random_program(seed)


@pytest.mark.parametrize("seed", range(200 if FULL else 8))
def test_random_programs_agree_on_a_grid(seed, monkeypatch):
    threads, blocks = (256, 16, 24, 4)[seed % 4], (128, 0, 1)[seed % 3]
    monkeypatch.setattr(cuda, "MACHINE", GridMachine(threads, resident_blocks=blocks))
    check_random_program(seed, LIVE_GRID)


def test_a_grid_passes_the_kits_check():
    PROPERTIES["live_extents"](Subject(get_backend(LIVE_GRID), "0", 1))


@pytest.mark.parametrize("element", [BF16, I8])
def test_tensor_cores_stop_at_the_depth(element):
    program = PaddedProgram({"m": 70, "n": 150})
    build = program.build
    x, y = program.input("m", "n"), program.input("n", 48)
    x, y = (build.add(build.convert(build.multiply(each, 4), element), 1) for each in (x, y))
    x, y = program.mask(x, 1, "n"), program.mask(y, 0, "n")
    product = ops.DotGeneral((), (), (1,), (0,), F32 if element == BF16 else I32)
    program.output(build.apply(product, x, y), "m", 48)
    run = xlapy.compile(program.finish(), LIVE_GRID, False, poison=True)
    assert "mma.sync" in run.stages().partitions[0].executable.listings()["assembly"]
    assert not list(mismatches(program, run, [(70, 150), (13, 37), (1, 64), (5, 0)]))


def only_kernel(program):
    (node,) = [x for x in fuse(program.finish()).nodes if len(x.type.shape) > 1]
    (kernel,) = describe(node.op, node.operand_types)
    return kernel, node


def masked_product():
    program = PaddedProgram({"m": 200, "n": 256})
    x, y = program.input("m", "n"), program.input("n", 48)
    program.output(program.build.matmul(program.mask(x, 1, "n"), program.mask(y, 0, "n")), "m", 48)
    return program


def test_a_product_stops_at_its_depth_and_selects_nothing():
    text = print_kernel(only_kernel(masked_product())[0])
    assert "i0 < clamp(" in text and "k0 < clamp(" in text and "select" not in text


@pytest.mark.parametrize(("m", "n"), [(0, 0), (7, 5), (190, 200)])
def test_tasks_follow_the_work_and_leave_the_padding_alone(m, n):
    kernel, node = only_kernel(masked_product())
    memories = [Memory(x.element, x.type.size, 4) for x in (*node.operands, node.result)]
    routine = schedule_vectors(kernel, memories, Machine(threads=4))
    x, y, out = (np.ones(value.shape, np.float32) for value in (*node.operands[:2], node.result))
    interpret_routine(routine, [x, y, np.array(n, np.int32), np.array(m, np.int32), out])
    assert (out[:m] == n).all() and (out[m:] == 1).all()


@pytest.mark.parametrize(("m", "n"), [(0, 0), (7, 5), (40, 33)])
def test_blocks_of_padding_do_nothing(m, n):
    kernel, node = only_kernel(masked_product())
    memories = [Memory(x.element, x.type.size, 4) for x in (*node.operands, node.result)]
    routine = schedule_grid(kernel, memories, GridMachine())
    x, y, out = (np.ones(value.shape, np.float32) for value in (*node.operands[:2], node.result))
    interpret_routine(routine, [x, y, np.array(n, np.int32), np.array(m, np.int32), out])
    assert (out[:m] == n).all() and (out[m + -m % 32 :] == 1).all()


def test_a_short_call_launches_one_task_and_a_long_one_many(monkeypatch):
    pointer, number, launched = ctypes.c_void_p, ctypes.c_int64, []

    @ctypes.CFUNCTYPE(None, pointer, pointer, pointer, pointer, number, pointer, number)
    def launch(context, routine, buffers, slots, tasks, workspace, size):
        launched.append(tasks)
        for task in reversed(range(tasks)):
            ctypes.CFUNCTYPE(None, pointer, pointer, number, pointer)(routine)(
                buffers, slots, task, workspace
            )

    address = ctypes.cast(launch, pointer).value
    monkeypatch.setattr(CpuExecutable, "launcher", lambda _: (address, None))
    program = masked_product()
    run = xlapy.compile(program.finish(), "cpu:threads=2")
    assert not list(mismatches(program, run, [(6, 20)])) and not launched
    assert not list(mismatches(program, run, [(130, 250)])) and min(launched) >= 8


@pytest.mark.parametrize("sample", SAMPLES[1:3])
def test_results_do_not_depend_on_the_threads(sample):
    program = PaddedProgram({"m": 4, "n": 600})
    sample(program)
    runs = [xlapy.compile(program.finish(), f"cpu:threads={n}", poison=True) for n in (1, 3)]
    for lengths in ((1, 590), (3, 301)):
        arguments = [x * 0.37 if x.ndim > 1 else x for x in program.arguments(lengths)]
        one, many = (program.live_parts(run(*arguments), lengths) for run in runs)
        assert all(map(np.array_equal, one, many))


def test_a_masked_convolution_in_pieces_stays_channels_last():
    program = PaddedProgram({"n": 40_000})
    build, op = (
        program.build,
        ops.Convolution([1], [1], [1], [1], [1], [0], *[(0, 1, 2)] * 3, 1, 1, F32),
    )
    x = build.apply(op, program.mask(program.input(1, 24, "n"), 2, "n"), program.weights(8, 24, 3))
    program.output(build.reduce_sum(program.mask(x, 2, "n"), 2), 1, 8)
    run = xlapy.compile(program.finish(), "cpu", poison=True)
    assert not list(mismatches(program, run, [(777,)]))
    stored = [x.type.shape for x in run.stages().partitions[0].function.nodes]
    assert any(len(x) == 3 and x[1:] in [(n, 8) for n in range(100, 400)] for x in stored)


@pytest.mark.parametrize("shape", [("n",), ("n", 3), (2, "n")])
def test_a_sum_in_pieces_follows_its_length(shape):
    program = PaddedProgram({"n": 1 << 18})
    axis = shape.index("n")
    total = program.build.reduce_sum(program.mask(program.input(*shape), axis, "n"), axis)
    program.output(total, *total.shape)
    run = xlapy.compile(program.finish(), "cpu", poison=True)
    assert not list(mismatches(program, run, [(0,), (257,), (70_001,), (1 << 18,)]))


def test_a_length_that_comes_from_the_data_bounds_only_what_follows_it():
    build = Builder()
    x = build.abs(build.input((100,), F32))
    count = build.reduce_sum(build.convert(build.compare("GT", x, 2), I32), 0)
    function = build.finish(build.apply(ops.Live(0), build.negate(x), count))
    given = np.arange(100, dtype=np.float32) % 5
    (result,) = xlapy.compile(function, "cpu", poison=True)(given)
    assert np.array_equal(np.asarray(result)[:40], -given[:40])


def test_a_prefix_is_followed_through_a_scatter_and_a_barrier():
    program = PaddedProgram({"n": 64})
    build, x = program.build, program.input("n", 8)
    (table,) = build.apply_all(ops.OptimizationBarrier(), build.exp(x))
    rows = build.constant([2, 40], I32)
    program.output(build.apply(ops.Put("add"), table, rows, program.weights(2, 8)), "n", 8)
    demand = find_demand(program.finish())
    assert [list(demand.needed[x]) for x in demand.function.parameters] == [[], [0]]
    run = xlapy.compile(program.finish(), "cpu", poison=True)
    assert not list(mismatches(program, run, [(3,), (41,)]))


def test_a_live_update_of_a_donated_input_is_in_place():
    program = PaddedProgram({"n": 64})
    build, cache, new = program.build, program.input("n", 8), program.input(1, 8)
    starts = build.subtract(program.lengths["n"], 1), build.constant(0, I32)
    program.output(build.apply(ops.DynamicUpdateSlice(), cache, new, *starts), "n", 8)
    body = build_program(fuse(program.finish()), aliases={0: 1}).body
    work = [each for each in walk(body) if isinstance(each, Compute | Copy)]
    assert work and not any(isinstance(each, Copy) for each in work)


def test_other_compilers_and_schedules_decline_lengths():
    node = masked_product().results[0].node
    assert not JitCompiler(host_target()).supports(node)
    with pytest.raises(UnsupportedError, match="live_extents"):
        schedule_tiles(only_kernel(masked_product())[0], [], None)


def test_the_ops_print_and_parse():
    program = masked_product()
    module = program.build.module(*program.results)
    arguments = program.arguments((3, 4))
    (again,) = evaluate(main_of(print_module(module)), arguments)
    assert np.array_equal(again, evaluate(module.main, arguments)[0], equal_nan=True)


def test_the_kit_finds_a_sum_that_runs_into_the_padding(monkeypatch):
    subject = Subject(get_backend("cpu"), "0", 1)
    with pytest.raises(UnsupportedError, match="live_extents"):
        PROPERTIES["live_extents"](Subject(get_backend("reference"), "0", 1))
    monkeypatch.setattr("xlapy.kernels.reductions.within", lambda *_: ())
    with pytest.raises(BrokenPromiseError, match=r"in sums, result 1 is wrong"):
        PROPERTIES["live_extents"](subject)
