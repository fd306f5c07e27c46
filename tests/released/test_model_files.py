"""The `.xlapy` files of release 0.1 still run."""

import importlib
import platform

import numpy as np
import pytest

import xlapy
from tests.support.cross import needs_qemu
from tests.support.gpu import GPU
from tests.support.released import (
    FILES,
    ROWS,
    VECTOR,
    WEIGHTS,
    assert_equal,
    check_control_flow,
    check_dense,
    old_backend,
)

x86 = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="the file holds code for x86-64 Linux",
)
MODELS = pytest.mark.parametrize(
    ("model", "check"), [("dense", check_dense), ("control_flow", check_control_flow)]
)


def load(name):
    return xlapy.load(FILES / f"{name}.xlapy")


@MODELS
@pytest.mark.parametrize(
    "backend",
    [
        "npu",
        *[pytest.param(name, marks=x86) for name in ("cpu", "dsp_functional", "cuda_emulate")],
        *[pytest.param(name, marks=needs_qemu) for name in ("cpu_aarch64", "dsp_qemu")],
        pytest.param("cuda_gpu", marks=GPU.marks),
    ],
)
def test_a_bundled_backend_runs_its_old_file(backend, model, check):
    run = load(f"{model}_{backend}")
    check(run)
    assert run.report.loaded_from == str(FILES / f"{model}_{backend}.xlapy")
    assert not run.report.fallbacks


@pytest.mark.parametrize("model", ["dense", "control_flow"])
def test_a_file_for_a_gpu_opens_without_one(model):
    run = xlapy.compile(load(f"{model}_cuda_gpu"))
    assert [each.backend.partition(":")[0] for each in run.report.placements] == ["cuda"]


@MODELS
@pytest.mark.parametrize(
    "plugin", ["old_graph", *[pytest.param(x, marks=x86) for x in ("old_llvm", "old_kernels")]]
)
def test_an_old_plugin_runs_its_old_file(plugin, model, check):
    check(xlapy.compile(load(f"{model}_{plugin}"), old_backend(plugin)))


@x86
def test_buckets_pad_with_the_stored_value_and_trim():
    run = load("buckets")
    for count in (1, 2, 5, 8):
        x = ROWS[:count] + 60
        padded = count not in (2, 8)
        least = np.full(8, 50, np.float32) if padded else x.min(0)
        assert_equal(run(x=x), [x @ WEIGHTS, least])
    with pytest.raises(xlapy.XlapyError, match=r"f32\[9,8\]"):
        run(ROWS[:9])


@x86
def test_a_fallback_partition_runs_and_is_reported():
    run, wide = load("fallback_dsp"), VECTOR.astype(np.float64) / 3
    assert_equal(run(VECTOR, wide), [2 * VECTOR, wide * wide])
    assert [note.op for note in run.report.fallbacks] == ["multiply"]


def on_the_narrow_backend(name):
    return xlapy.compile(load(name), importlib.import_module("xlapy_old_kernels").narrow_backend())


@x86
def test_a_plugin_falls_back_as_it_did():
    run, x = on_the_narrow_backend("fallback"), np.arange(4096, dtype=np.int32)
    assert_equal(run(x), [np.bitwise_count(x * x).astype(np.int32) + 1])
    assert "popcnt" in [note.op for note in run.report.fallbacks]


@x86
def test_the_host_reshapes_what_the_device_cannot_hold():
    run, x = on_the_narrow_backend("host_fitting"), np.arange(120, dtype=np.float32)
    assert_equal(run(x.reshape(2, 1, 3, 20)), [2 * x.reshape(2, 1, 3, 20)])
    assert run.report.host_steps


@x86
def test_a_narrowed_model_keeps_its_wide_inputs_and_outputs():
    check_dense(load("narrowed"))


@x86
def test_the_host_drives_a_loop_with_feeds_and_a_callback():
    calls = {"scale": lambda x, config: x * int(config)}
    run = xlapy.compile(load("host_steps"), custom_calls=calls)
    run.infeed(VECTOR)
    run.infeed(3 * VECTOR)
    assert_equal(run(VECTOR), [-65 * VECTOR])
    assert_equal([*run.outfeed(), *run.outfeed()], [10 * VECTOR, 65 * VECTOR])


@x86
def test_a_donated_input_is_used_up():
    state = xlapy.device_put(VECTOR, "cpu:threads=2")
    assert_equal(load("donation")(state, VECTOR), [2 * VECTOR])
    assert state.is_deleted


@x86
def test_each_stored_value_of_a_static_input_has_its_program():
    run = load("static_input")
    for size in (3, 5):
        assert_equal(run(size=[size]), [np.arange(size, dtype=np.int32)])
    with pytest.raises(xlapy.XlapyError, match="would need a compile"):
        run([4])


@x86
def test_tuples_go_in_and_come_out():
    ((count, pair),) = load("tuples")((VECTOR, 6))
    assert_equal([count, *pair], [np.int32(7), -VECTOR, VECTOR])
