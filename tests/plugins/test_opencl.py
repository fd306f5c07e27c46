"""`opencl` on PoCL. Devices that PoCL is not are stood in for by changing what it reports."""

import functools
import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import xlapy
from tests.support.cli import DEMO_MODEL, shell
from tests.support.kernel_cases import CASES, inputs_for
from tests.support.minilm import minilm_path, padded_sentences
from tests.support.texts import FULL
from xlapy.backend import BackendError, OutOfMemoryError, get_backend
from xlapy.instructions import build_program
from xlapy.ir import F16, F32, F64, I32, Builder, TensorType, evaluate
from xlapy.passes import PassOptions
from xlapy_opencl import compiler, devices, dialect
from xlapy_opencl.options import OpenClOptions

pytestmark = pytest.mark.integration

POCL = "opencl:platform=portable"
GRID = f"{POCL},schedules=grid"
FLOATS = cl.device_fp_config


def pocl():
    return devices.find_devices(OpenClOptions(platform="portable"))[0]


class Reporting:
    """PoCL's device, with some answers changed."""

    def __init__(self, **answers):
        vars(self).update(answers, _real=pocl())

    def __getattr__(self, name):
        return getattr(self._real, name)


@pytest.fixture
def reports(monkeypatch):
    """The compiler takes the device for another. The kernels still run on PoCL."""

    def change(**answers):
        monkeypatch.setattr(compiler, "find_devices", lambda options: [Reporting(**answers)])

    return change


def traced(body, *shapes, element=F32):
    return Builder.trace([TensorType(shape, element) for shape in shapes], body, "main")


def check(function, backend):
    inputs = inputs_for(function)
    run = xlapy.compile(function, backend, fallback=False, poison=True)
    for actual, expected in zip(run(*inputs), evaluate(function, inputs), strict=True):
        np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)
    return run


def launches_of(function, backend=POCL):
    made = get_backend(backend).create_compiler()
    return made.run_backend(build_program(made.run_passes(function, PassOptions()))).launches


def rows_and_a_product(b, x, y):
    return b.reduce_sum(x, 1), b.matmul(x, y), b.transpose(x, (1, 0))


@pytest.mark.parametrize("backend", [POCL, GRID])
@pytest.mark.parametrize("name", CASES if FULL else random.Random(0).sample(sorted(CASES), 3))
def test_every_schedule_gives_the_reference_values(name, backend):
    check(CASES[name](), backend)


@pytest.mark.parametrize("backend", [POCL, GRID])
def test_lengths_share_a_build(backend):
    build = Builder()
    x = build.input(("rows", "columns"), I32)
    run = xlapy.compile(build.module(build.reduce_sum(x, 1)), backend, fallback=False, poison=True)
    for shape in [(70, 131), (67, 140), (80, 129), (65, 200)]:
        given = np.random.default_rng(0).integers(-9, 9, shape, np.int32)
        np.testing.assert_array_equal(run(given)[0], given.sum(1))
    assert run.compilations == 2  # The first is for exactly its shapes.


def test_a_profile_times_each_kernel():
    function = CASES["sum(200003,)0"]()
    first, *_, last = xlapy.compile(function, POCL).profile(*inputs_for(function))
    assert 0 < first.duration <= last.start


def test_threads_share_a_kernel():
    run = xlapy.compile(traced(Builder.negate, (1000,)), POCL)

    def call(number):
        np.testing.assert_array_equal(run(np.full(1000, number, np.float32))[0], -number)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(call, range(200)))


# What the device reports


def test_a_gpu_gets_grids_within_its_limits(reports):
    reports(type=cl.device_type.GPU, max_work_group_size=48, local_mem_size=4096)
    function = traced(rows_and_a_product, (70, 130), (130, 50))
    assert 1 < max(launch.threads for launch in launches_of(function).steps) <= 48
    check(function, POCL)


def test_a_cpu_gets_vectors_of_its_width(reports):
    reports(native_vector_width_float=4, local_mem_size=1024)
    function = traced(Builder.matmul, (70, 130), (130, 50))
    launches = launches_of(function)
    assert {launch.threads for launch in launches.steps} == {1}
    assert set(re.findall(rb"float\d+|__local", launches.code.image)) == {b"float4"}
    check(function, POCL)


def test_the_vector_schedules_suit_a_device_with_no_vectors(reports):
    reports(type=cl.device_type.GPU, native_vector_width_float=1)
    check(traced(rows_and_a_product, (7, 13), (13, 5)), f"{POCL},schedules=vector")


def test_kernels_stay_within_the_size_of_their_arguments(reports):
    chain = traced(lambda b, *terms: functools.reduce(b.add, terms), *[(5,)] * 20)
    reports(max_parameter_size=256)
    assert max(len(launch.slots) for launch in launches_of(chain).steps) <= 16
    check(chain, POCL)


def test_with_no_fp64_no_kernel_has_a_double(reports):
    function = traced(Builder.power, (5,), (5,))
    assert b"double" in launches_of(function).code.image
    reports(extensions="")
    assert b"double" not in launches_of(function).code.image
    x = np.array([0.5, 2, 3, 7.25, 100], np.float32)
    (actual,) = xlapy.compile(function, POCL, fallback=False)(x, x / 8)
    np.testing.assert_array_max_ulp(np.asarray(actual), evaluate(function, [x, x / 8])[0], 2)
    with pytest.raises(xlapy.XlapyError, match="f64"):
        xlapy.compile(traced(Builder.add, (5,), (5,), element=F64), POCL, fallback=False)


@pytest.mark.integration("clang")
def test_fp16_and_subgroups_are_used_only_where_they_exist(reports, tmp_path):
    """PoCL 3.1 has neither, so clang checks that source."""
    function = traced(lambda b, x: b.reduce_sum(b.convert(x, F32), 1), (9, 512), element=F16)

    def used(backend):
        code = launches_of(function, backend).code
        (source := tmp_path / "kernels.cl").write_bytes(code.image)
        shell("clang", "-target", "spir64", "-fsyntax-only", *code.options.split(), source)
        return set(re.findall("as_half|sub_group_shuffle", code.image.decode()))

    reports(extensions="")
    assert used(GRID) == set()
    reports(extensions="cl_khr_fp16 cl_khr_subgroup_shuffle", half_fp_config=FLOATS.DENORM)
    assert used(GRID) == {"as_half", "sub_group_shuffle"}
    assert used(f"{GRID},fp16=false,subgroups=false") == set()


def test_deviations_are_those_that_the_device_reports(reports):
    assert get_backend(POCL).deviations() == ()
    reports(single_fp_config=FLOATS.ROUND_TO_NEAREST | FLOATS.INF_NAN)
    assert [x.kind for x in get_backend(POCL).deviations()] == ["flushes_subnormals", "accuracy"]
    code = launches_of(traced(Builder.matmul, (9, 9), (9, 9))).code
    assert "correctly-rounded" not in code.options
    assert b"fma(" not in code.image


def test_devices_are_chosen_by_option(monkeypatch):
    def platform(name, *named):
        made = SimpleNamespace(name=name)
        found = [Reporting(name=x, type=kind, platform=made, **more) for x, kind, more in named]
        made.get_devices = lambda: found
        return made

    cpu, gpu = cl.device_type.CPU, cl.device_type.GPU
    platforms = [
        platform("First", ("Core", cpu, {}), ("Old", gpu, {"version": "OpenCL 1.1 old"})),
        platform("Second", ("Big", gpu, {}), ("Small", gpu, {}), ("Big", gpu, {})),
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)

    def chosen(options):
        return [x.name for x in devices.find_devices(get_backend(f"opencl:{options}").options)]

    assert chosen("") == chosen("device=gpu") == ["Big", "Big"]
    assert chosen("device=cpu") == chosen("platform=first") == chosen("device=3") == ["Core"]
    assert chosen("device=SMA") == ["Small"]
    reason = get_backend("opencl:device=old").unavailable_reason()
    assert "0: Big (gpu, Second)" in reason and "3: Core (cpu, First)" in reason
    platforms[:] = [platform("Empty")]
    assert "pocl-opencl-icd" in get_backend("opencl").unavailable_reason()


# Bad input


def test_with_no_driver_the_listing_says_what_to_install(tmp_path):
    listing = shell(sys.executable, "-m", "xlapy", "backends", "--json", OCL_ICD_VENDORS=tmp_path)
    (entry,) = [each for each in listing.json["backends"] if each["name"] == "opencl"]
    assert entry["status"] == "unavailable"
    assert re.search("no OpenCL driver.*pocl-opencl-icd", entry["problem"])


def test_a_listing_leaves_the_process_as_it_was():
    """PoCL takes over signals, sets variables and starts threads, which a fork would not have."""
    script = """
import os, xlapy
def state():
    caught = [x for x in open("/proc/self/status") if x.startswith(("SigCgt", "SigIgn"))]
    return caught, os.popen("env").read()
before = state()
assert [x.status for x in xlapy.backends() if x.name == "opencl"] == ["available"]
assert state() == before
if os.fork() == 0:
    print(xlapy.backend.get_backend("opencl").unavailable_reason())
else:
    os.wait()
"""
    assert shell(sys.executable, "-c", script).out.split() == ["None"]


def test_a_command_that_failed_is_a_fault_of_the_wait(monkeypatch):
    driver = get_backend(POCL).create_executor().driver
    failed = cl.UserEvent((queue := driver.create_queue()).context)
    failed.set_status(-5)
    monkeypatch.setattr(cl, "enqueue_marker", lambda queue: failed)
    with pytest.raises(cl.Error):
        driver.wait(queue)


def test_a_kernel_that_does_not_build_gives_the_log_and_a_reproducer(monkeypatch):
    monkeypatch.setattr(dialect, "_KERNEL", dialect._KERNEL.replace("{body}", "{body} oops;"))
    with pytest.raises(BackendError, match="undeclared identifier 'oops'") as raised:
        xlapy.compile(traced(Builder.negate, (3,)), POCL).prepare()
    source, graph = re.findall(r"\S*xlapy-(?:listing|partition)\S*", str(raised.value))
    assert "oops" in Path(source).read_text()
    assert "negate" in Path(graph).read_text()


def test_a_built_kernel_that_allows_too_few_threads_names_the_option(monkeypatch):
    def limited(kernel, what, device, ask=cl.Kernel.get_work_group_info):
        is_limit = what == cl.kernel_work_group_info.WORK_GROUP_SIZE
        return 64 if is_limit else ask(kernel, what, device)

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", limited)
    function = traced(Builder.negate, (999,))
    with pytest.raises(BackendError, match="opencl:work_group=64"):
        xlapy.compile(function, GRID).prepare()
    check(function, f"{GRID},work_group=64")


def test_an_allocation_past_the_largest_is_refused_with_both_sizes():
    largest = pocl().max_mem_alloc_size
    with pytest.raises(OutOfMemoryError, match=f"{largest + 1:,}.*{largest:,}"):
        get_backend(POCL).create_executor().allocate(largest + 1)


def test_a_forked_child_is_refused_and_does_not_hang():
    script = f"""
import os, signal, numpy as np, xlapy
build = xlapy.Builder()
run = xlapy.compile(build.module(build.negate(build.input((3,), np.int32))), {POCL!r})
run(np.ones(3, np.int32))
if os.fork() == 0:
    signal.alarm(60)
    try:
        run(np.ones(3, np.int32))
    except xlapy.XlapyError as error:
        print(error)
else:
    assert os.wait()[1] == 0
"""
    assert "does not survive a fork" in shell(sys.executable, "-c", script).out


# Whole programs


def test_a_second_process_builds_no_kernel(tmp_path):
    command = (sys.executable, "-m", "xlapy", "run", DEMO_MODEL, "--random", "-b", POCL)
    variables = {"XLAPY_CACHE": tmp_path, "POCL_KERNEL_CACHE": 0, "POCL_DEBUG": "general"}
    first, second = (shell(*command, **variables).err for _ in range(2))
    assert "Built a " in first
    assert "Built a " not in second


def test_minilm():
    model = xlapy.load(minilm_path())
    ours, cpu = (xlapy.compile(model, each, fallback=False) for each in (POCL, "cpu"))
    for lengths in [(33, 20), (9, 4), (5,)][: 3 if FULL else 1]:
        inputs = padded_sentences(*lengths)
        np.testing.assert_allclose(ours(*inputs)[0], cpu(*inputs)[0], atol=1e-4)


def test_the_kit(tmp_path):
    options = ("--profile", "full", "--pack", "yes") if FULL else ("--time-limit", 5)
    command = ("conform", POCL, "-n", 1, "--timeout", 300, "--json", "report.json", *options)
    shell(sys.executable, "-m", "xlapy", *command, cwd=tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["passed"]
