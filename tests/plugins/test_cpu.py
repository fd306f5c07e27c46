import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xlapy
from tests.support.kernel_cases import CASES, inputs_for
from xlapy.backend import Backend
from xlapy.codegen import JitCompiler, Target, compile_assembly, host_target, render_program
from xlapy.ir import I32, Builder, TensorType, ops
from xlapy.kernels import Machine

_PRELUDE = """
import os, numpy as np, xlapy
build = xlapy.Builder()
x = build.input((512, 512), np.float32)
module, ones = build.module(build.matmul(x, x)), np.ones((512, 512), np.float32)
def is_right(run):
    return bool((np.asarray(run(ones)[0]) == 512).all())
def thread_count():
    return len(os.listdir("/proc/self/task"))
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def in_new_process(script):
    command = [sys.executable, "-W", "ignore", "-c", _PRELUDE + textwrap.dedent(script)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def test_results_do_not_depend_on_the_threads_or_on_a_busy_pool():
    function = CASES["dense259x260x261"]()
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(p.shape, np.float32) for p in function.parameters]
    expected = np.asarray(xlapy.compile(function, "cpu:threads=1")(*inputs)[0])
    run = xlapy.compile(function, "cpu:threads=3")
    with ThreadPoolExecutor(4) as callers:
        for (actual,) in callers.map(lambda _: run(*inputs), range(100)):
            np.testing.assert_array_equal(np.asarray(actual), expected)


@linux_only
def test_the_pool_follows_the_affinity_and_the_option():
    script = """
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        before = thread_count()
        print(is_right(xlapy.compile(module)), thread_count() - before)
        print(is_right(xlapy.compile(module, "cpu:threads=3")), thread_count() - before)
    """
    assert in_new_process(script).split() == ["True", "0", "True", "2"]


@linux_only
def test_a_forked_child_gets_workers_of_its_own():
    script = """
        run = xlapy.compile(module, "cpu:threads=2")
        is_right(run)
        if os.fork() == 0:
            os._exit(0 if is_right(run) and thread_count() == 2 else 1)
        print(os.wait()[1], is_right(run))
    """
    assert in_new_process(script).split() == ["0", "True"]


@pytest.mark.integration
@pytest.mark.skipif(os.name != "posix", reason="it uses mprotect")
def test_no_kernel_reads_outside_its_inputs():
    """Each input ends, and then starts, at a page that may not be touched."""
    script = """
        import ctypes, mmap
        from tests.support.kernel_cases import CASES, inputs_for
        protect = ctypes.CDLL(None).mprotect
        def fenced(array, at_end):
            page, inner = mmap.PAGESIZE, array.nbytes + -array.nbytes % mmap.PAGESIZE
            memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
            for fence in (0, page + inner):
                assert protect(ctypes.c_void_p(memory.ctypes.data + fence), page, 0) == 0
            start = page + (inner - array.nbytes) * at_end
            placed = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
            placed[...] = array
            return placed
        for make in CASES.values():
            function = make()
            run = xlapy.compile(function)
            for at_end in (False, True):
                run(*[fenced(array, at_end) for array in inputs_for(function)])
        print("survived")
    """
    assert in_new_process(script).strip() == "survived"


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target("aarch64-unknown-linux-gnu", machine=Machine(16, 32)), "fmla\tv"),
        (Target("x86_64-unknown-linux-gnu", "haswell", machine=Machine(32, 16)), "ps\t%ymm"),
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", machine=Machine(64, 32)), "ps\t%zmm"),
    ],
)
def test_vectors_are_sized_to_the_target(target, instruction):
    function = CASES["dense67x129x131"]()
    program = xlapy.compile(function, lazy=True).stages().partitions[0].program
    assert instruction in compile_assembly(render_program(program, target).ir, target)


def test_identical_kernels_compile_once():
    build = xlapy.Builder()
    x = weights = build.input((32, 32), np.float32)
    for _ in range(20):
        x = build.tanh(build.matmul(x, weights))
    function = build.finish(x)
    run = xlapy.compile(function)
    assert run.stages().partitions[0].executable.listings()["llvm"].count("void @k") <= 2
    assert np.isfinite(np.asarray(run(*inputs_for(function))[0])).all()


def assembly_for(function, target):
    backend = Backend(name="other", api_version=1, make_compiler=lambda: JitCompiler(target))
    program = xlapy.compile(function, backend, lazy=True).stages().partitions[0].program
    return compile_assembly(render_program(program, target).ir, target)


def test_a_costly_epilogue_leaves_the_sums_in_registers():
    types = [TensorType((128, 768), np.float32), TensorType((768, 96), np.float32)]
    function = Builder.trace(types, lambda build, x, w: build.tanh(build.matmul(x, w)))
    haswell = Target("x86_64-unknown-linux-gnu", "haswell", machine=Machine(32, 16))
    blocks = assembly_for(function, haswell).split("\n.LBB")
    (microkernel,) = [block for block in blocks if block.count("vfmadd231ps") >= 12]
    assert "(%rsp)" not in microkernel


def test_bytes_of_any_depth_use_the_dot_product_instruction():
    def layer(build, x):
        weights = build.constant(np.arange(3000).reshape(75, 40).astype(np.int8))
        return build.apply(ops.DotGeneral((), (), (1,), (0,), I32), x, weights)

    machine = Machine(16, 32, multiplies_bytes=True)
    arm = Target("aarch64-unknown-linux-gnu", features="+dotprod", machine=machine)
    assert "sdot" in assembly_for(Builder.trace([TensorType((20, 75), np.int8)], layer), arm)


def test_a_program_of_many_modules_is_saved_whole():
    function = CASES["residual_block"]()
    compiler = JitCompiler(host_target(threads=3))
    run = xlapy.compile(function, "cpu:threads=3", lazy=True)
    first, again = (compiler.run_backend(run.stages().partitions[0].program) for _ in range(2))
    assert len(first._images) > 3 and first.serialize() == again.serialize()
    assert compiler.load_executable(first.serialize()).serialize() == first.serialize()
