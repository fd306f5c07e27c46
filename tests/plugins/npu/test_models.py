"""Whole models, and what the compiler makes of the machine. All cycles are simulated."""

import random

import numpy as np
import pytest

import xlapy
from tests.support.npu import benchmark, bf16_matmul, executable_of, measure, residual_block
from tests.support.texts import FULL
from xlapy.cli.demo import load_task
from xlapy_npu.machine import Config, FaultError, simulate
from xlapy_npu.machine.encoding import decode, encode
from xlapy_npu.machine.isa import Instruction, Register

pytestmark = pytest.mark.integration


def _demo():
    task = load_task()
    return task.model, [task.images]


MODELS = {"demo": _demo, "resnet": residual_block, "transformer": lambda: benchmark("transformer")}


@pytest.mark.parametrize("backend", ["npu", "npu:scratchpad=64KiB"])
@pytest.mark.parametrize("name", MODELS)
def test_the_model_runs_whole_on_the_device(name, backend):
    model, inputs = MODELS[name]()
    ((result,), _), (expected,) = measure(model, inputs, backend), xlapy.compile(model)(*inputs)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4)


def test_a_large_bf16_product_keeps_the_matrix_unit_busy():
    function, (x, y) = bf16_matmul(1024, 1024, 1024)
    (result,), counters = measure(function, (x, y))
    np.testing.assert_array_equal(result, (np.float32(x) @ np.float32(y)).astype(x.dtype))
    # Stricter than being busy: every cell does useful work for this share of the cycles.
    assert counters["roofline_cycles"] == 1024**3 // 32**2
    assert 0.8 * counters["cycles"] <= counters["roofline_cycles"] <= counters["matrix_cycles"]


def test_the_benchmarks_convolution_keeps_the_matrix_unit_busy():
    _, counters = measure(*benchmark("convolution"))
    assert counters["roofline_cycles"] == 4 * (4 * 56 * 56 * 64) * (3 * 3 * 64) // 32**2
    assert 0.6 * counters["cycles"] <= counters["roofline_cycles"] <= counters["matrix_cycles"]


def test_overlap_pays_on_a_balanced_workload():
    function, inputs = bf16_matmul(4096, 128, 128)
    assert executable_of(function).binary == executable_of(function, "npu:serial=on").binary
    overlapped, serial = (measure(function, inputs, spec)[1] for spec in ("npu", "npu:serial=on"))
    transfer = overlapped["load_cycles"] + overlapped["store_cycles"]
    assert 0.8 < transfer / overlapped["matrix_cycles"] < 1.25
    assert serial["cycles"] >= 1.4 * overlapped["cycles"]


def test_nearly_every_wait_of_the_transformer_block_is_missed_as_a_race():
    executable = executable_of(benchmark("transformer")[0])
    code, sizes = decode(executable.binary), executable.manifest.windows
    windows = list(zip(np.cumsum([0, *sizes]).tolist(), sizes))
    dram = np.zeros(sum(sizes), np.uint8)
    simulate(Config(), executable.binary, dram, windows)

    def races_without(position):
        nothing = Instruction("add", (Register(0), Register(0), 0))
        changed = encode([*code[:position], nothing, *code[position + 1 :]])
        try:
            simulate(Config(serial=position % 2 == 0), changed, dram, windows)
        except FaultError as fault:
            return fault.kind == "race"
        return False

    waits = [position for position, each in enumerate(code) if each.opcode == "wait"]
    sample = waits if FULL else random.Random(0).sample(waits, 20)
    assert sum(map(races_without, sample)) >= 0.9 * len(sample)
