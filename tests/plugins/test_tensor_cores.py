"""`mma.sync` and `ldmatrix`, in the emulator and on a GPU."""

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.gpu import CUDA_MODES, GPU
from tests.support.matrix_units import (
    assembly,
    check,
    convolution,
    dot,
    interpreted,
    routine_of,
    values,
)
from xlapy.backend import DeviceError, get_backend
from xlapy.ir import BF16, F16, F32, I8, U8
from xlapy.kernels import FragmentLayout, Writer, interpret_routine, interpreter, schedule_grid
from xlapy.kernels.routine import Load
from xlapy.runtime import Device
from xlapy_cuda import compiler
from xlapy_cuda.tensor_cores import UNITS
from xlapy_cuda.warp_model import mma_model

EMULATE = "cuda:mode=emulate"
QUICK = {
    "bf16": lambda: dot(40, 72, 48, BF16, BF16, total=BF16),
    "bytes": lambda: dot(40, 144, 48, U8, I8),
}
PRODUCTS = {
    **QUICK,
    "f16 of odd sizes": lambda: dot(33, 37, 19, F16, F16, transposed="lr", batch=2),
    "bytes of odd sizes": lambda: dot(35, 70, 21, I8, U8, transposed="l"),
    "convolution": lambda: convolution(8, 24, BF16, BF16),
    "convolution of bytes": lambda: convolution(3, 16, I8, I8, groups=2),
}


def named(products):
    marks = {name: [] if name in QUICK else [pytest.mark.integration] for name in products}
    return [pytest.param(make, id=name, marks=marks[name]) for name, make in products.items()]


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.name)
def test_each_record_means_what_the_manuals_layouts_do(unit):
    rng, layouts = np.random.default_rng(0), (unit.lhs_layout, unit.rhs_layout, unit.total_layout)
    elements = unit.lhs, unit.rhs, unit.total
    fragments = [values(rng, (32, at.lane_count), x) for at, x in zip(layouts, elements)]
    result = np.empty_like(fragments[2])
    interpret_routine(mma_model(unit.lhs, unit.rhs), [*fragments, result], unwritten=[3])
    np.testing.assert_array_equal(unit.evaluate(*fragments), result)


@pytest.mark.parametrize("backend", CUDA_MODES)
@pytest.mark.parametrize("make", named(PRODUCTS))
def test_narrow_products_use_tensor_cores(make, backend):
    assert "mma.sync.aligned" in assembly(check(make(), backend))


@pytest.mark.integration
@pytest.mark.parametrize("backend", CUDA_MODES)
@pytest.mark.parametrize(("element", "depth"), [(BF16, 72), (I8, 144), (F16, 67)])
def test_the_largest_tiles(element, depth, backend, monkeypatch):
    monkeypatch.setattr(compiler, "MACHINE", evolve(compiler.MACHINE, resident_blocks=1))
    check(dot(136, depth, 144, element, element), backend)


@pytest.mark.parametrize("backend", [GPU])
def test_a_large_product_on_a_gpu(backend):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((4096, 4096), np.float32).astype(BF16.dtype) for _ in range(2))
    run = xlapy.compile(dot(4096, 4096, 4096, BF16, BF16), backend, fallback=False)
    expected = np.maximum(x.astype(np.float64) @ y.astype(np.float64), -5)
    np.testing.assert_allclose(np.asarray(run(x, y)[0]), expected, rtol=0, atol=0.02)


@pytest.mark.parametrize(("backend", "element"), [("cuda:arch=sm_75", BF16), ("cuda", F32)])
def test_f32_and_turing_take_the_plain_path(backend, element):
    run = xlapy.compile(dot(40, 72, 48, element, element), backend, fallback=False, lazy=True)
    assert "fma.rn.f32" in assembly(run) and "mma.sync" not in assembly(run)


@pytest.mark.parametrize(
    "mistake",
    [
        {"total_layout": FragmentLayout([(2, 8, 0), (2, 0, 1)], [(4, 0, 2), (8, 1, 0)])},
        {"lhs_layout": FragmentLayout([(2, 0, 1), (2, 0, 8), (2, 8, 0)], [(4, 0, 2), (8, 1, 0)])},
    ],
    ids=["sums", "left factor"],
)
def test_a_wrong_record_gives_wrong_results(mistake, monkeypatch):
    wrong = [evolve(unit, **mistake) for unit in UNITS if unit.lhs == BF16]
    monkeypatch.setattr(compiler, "MACHINE", evolve(compiler.MACHINE, matrix_units=wrong))
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check(QUICK["bf16"](), EMULATE)


@pytest.mark.parametrize("dropped", [0, 1])
def test_a_warps_own_meetings_do_not_stand_in_for_a_barrier(dropped, monkeypatch):
    barrier, numbers = Writer.barrier, iter(range(2))
    monkeypatch.setattr(Writer, "barrier", lambda x: next(numbers) == dropped or barrier(x))
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check(QUICK["bytes"](), EMULATE)


def test_an_instruction_that_part_of_a_warp_skips_is_a_fault(monkeypatch):
    def diverge(self, kernel, operands):
        writer, unit = Writer(operands, 1, 32, narrow_indices=True), UNITS[-1]
        with writer.loop(writer.thread):
            zeros = [writer.constant(0, x) for x in (unit.lhs, unit.rhs, unit.total)]
            writer.multiply_accumulate(unit, *zeros)
        return writer.finish()

    monkeypatch.setattr(compiler.CudaCompiler, "schedule", diverge)
    run = xlapy.compile(dot(8, 8, 8, I8, I8), EMULATE, device=Device(get_backend(EMULATE)))
    with pytest.raises(DeviceError, match="CUDA_ERROR_LAUNCH_FAILED"):
        run(*[np.zeros((8, 8), np.int8)] * 2)


@pytest.mark.integration
@pytest.mark.parametrize(("element", "transposed"), [(BF16, ""), (BF16, "lr"), (I8, "")])
def test_shared_memory_has_no_bank_conflicts(element, transposed, monkeypatch):
    """Eight threads, or the eight lines of a matrix, must cover all 32 banks of 4 bytes."""
    access, checked = interpreter._Interpreter._access, set()

    def watch(self, statement, lanes, active):
        found = memory, _, places, _ = access(self, statement, lanes, active)
        if memory.is_local:
            assert not isinstance(statement, Load)
            banks = (places * element.itemsize // 4 % 32).reshape(-1, lanes)
            if hasattr(statement, "pitch"):
                by_word = banks.reshape(
                    -1, 32, lanes * element.itemsize // 4, 4 // element.itemsize
                )
                phases = by_word.swapaxes(1, 2).reshape(-1, 128 // element.itemsize)
            else:
                phases = banks.reshape(-1, 8 * lanes)
            assert all(len(set(phase)) == 32 for phase in phases.tolist())
            checked.add(type(statement).__name__)
        return found

    monkeypatch.setattr(interpreter._Interpreter, "_access", watch)
    function = dot(128, 64, 128, element, element, transposed=transposed)
    machine = evolve(compiler.MACHINE, resident_blocks=1)
    assert interpreted(routine_of(function, schedule_grid, machine), function)
    assert checked == {"Store", "LoadFragment"}
