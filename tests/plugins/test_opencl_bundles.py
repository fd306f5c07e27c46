"""OpenCL's driver table, on PoCL."""

import re

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support import device_bundles
from tests.support.bundles import Bundle, BundleError
from tests.support.cli import shell
from tests.support.device_bundles import STEPPER_BUCKETS, SUPPORT, check_stepper, looper, stepper
from tests.support.minilm import minilm_path, padded_sentences
from tests.support.texts import FULL
from xlapy.ir import F32, Builder
from xlapy_opencl.compiler import OpenClCompiler

pytestmark = pytest.mark.integration

POCL = "opencl:platform=portable"


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path):
    # PoCL's compiler leaks when it builds. `failures` counts the objects that the table has of it.
    (tmp_path / "leaks").write_text("leak:libpocl\nleak:libLLVM\nleak:libclang\nleak:libstdc++\n")
    monkeypatch.setenv("LSAN_OPTIONS", f"suppressions={tmp_path / 'leaks'}:print_suppressions=0")
    monkeypatch.setenv("POCL_WORK_GROUP_SPECIALIZATION", "0")


def negation():
    build = Builder()
    return build.module(build.negate(build.input([3], F32)))


def test_minilm_at_three_lengths(tmp_path):
    model = xlapy.load(minilm_path())
    buckets = {"batch_size": [1], "sequence_length": [16, 64] if FULL else [64]}
    bundle = Bundle(tmp_path, model, backend=POCL, buckets=buckets)
    assert bundle.manifest["libraries"] == ["OpenCL"]
    expected = xlapy.compile(model, POCL if FULL else "cpu", buckets=buckets, fallback=False)
    with bundle.open() as run:
        for inputs in map(padded_sentences, (5, 16, 41)):
            np.testing.assert_allclose(
                run(*inputs)[0], expected(*inputs)[0], atol=1e-4, strict=True
            )
        with pytest.raises(BundleError, match=r"^CAPACITY:"):
            run(*padded_sentences(65))


@pytest.mark.parametrize("schedules", ["grid", "vector"] if FULL else ["grid"])
def test_a_model_with_state_and_control_flow(schedules, tmp_path):
    backend = f"{POCL},schedules={schedules}"
    check_stepper(Bundle(tmp_path, stepper(), backend=backend, buckets=STEPPER_BUCKETS))


def test_every_failure_is_reported_and_releases_every_object(tmp_path):
    counting = SUPPORT / "counting_opencl.c"
    wrapped = set(re.findall(r"(?<![a-z])cl[A-Z]\w+", counting.read_text()))
    flags = counting, *(f"-Wl,--wrap={each}" for each in wrapped)
    errors = device_bundles.failures(Bundle(tmp_path, looper(), backend=POCL), *flags)
    failed = {x for each in errors for x in re.findall(r" in (cl\w+)", each)}
    assert failed == {each for each in wrapped if "Release" not in each}
    assert any(re.match(r"DEVICE kernel k\d+_.* -5 in clEnqueueNDRangeKernel", x) for x in errors)


def append_to_source(monkeypatch, text):
    render = OpenClCompiler.render

    def longer(self, routines):
        code = render(self, routines)
        return evolve(code, image=code.image + text)

    monkeypatch.setattr(OpenClCompiler, "render", longer)


def test_a_kernel_that_does_not_build_gives_the_log(monkeypatch, tmp_path):
    append_to_source(monkeypatch, b"\n#error a planted fault\n")
    bundle = Bundle(tmp_path, negation(), backend=POCL)
    with pytest.raises(BundleError, match=r"(?s)^BUILD: .*clBuildProgram.*a planted fault"):
        bundle.open().__enter__()


def test_init_refuses_a_kernel_that_the_driver_has_built_too_narrow(monkeypatch, tmp_path):
    """PoCL 3.1 has no subgroups, so the image only names a shuffle and the answers are made up."""
    append_to_source(monkeypatch, b"\n// sub_group_shuffle\n")
    bundle = Bundle(tmp_path, negation(), backend=POCL)
    (tmp_path / "limits.c").write_text("""
        #include <stdlib.h>
        #define SIZE(name) (size_t)atoi(getenv(name))
        int __wrap_clGetKernelWorkGroupInfo(void *k, void *d, int what, size_t n, size_t *answer) {
          (void)k, (void)d, (void)n;
          *answer = what == 0x11B0 ? SIZE("MOST") : 64;  /* CL_KERNEL_WORK_GROUP_SIZE */
          return 0;
        }
        int __wrap_clGetKernelSubGroupInfo(void *k, void *d, int what, size_t m, void *threads,
                                           size_t n, size_t *answer) {
          (void)k, (void)d, (void)what, (void)m, (void)threads, (void)n;
          *answer = SIZE("SUBGROUP");
          return 0;
        }
    """)
    wrapped = (f"-Wl,--wrap=clGetKernel{each}GroupInfo" for each in ("Work", "Sub"))
    bundle.build("main.c", "example", "limits.c", *wrapped)
    shell("./example", cwd=tmp_path, MOST=64, SUBGROUP=16)
    for most, subgroup, advice in ((32, 16, "work_group=32"), (64, 4, "subgroups=false")):
        assert (
            advice in shell("./example", cwd=tmp_path, status=1, MOST=most, SUBGROUP=subgroup).err
        )


def test_init_finds_that_there_is_no_room_for_the_scratch(tmp_path):
    """As on a GPU whose driver allocates a buffer only when it is first used."""
    build = Builder()
    x = build.input([600, 2], F32)
    square = build.matmul(x, build.transpose(x, (1, 0)))
    bundle = Bundle(tmp_path, build.module(build.matmul(square, x)), backend=POCL)
    (tmp_path / "lazy.c").write_text("""
        #define CL_TARGET_OPENCL_VERSION 120
        #include <CL/cl.h>
        cl_int __wrap_clEnqueueWriteBuffer(void *queue, cl_mem buffer) {
          size_t size;
          (void)queue;
          clGetMemObjectInfo(buffer, CL_MEM_SIZE, sizeof size, &size, NULL);
          return size > 1 << 20 ? CL_MEM_OBJECT_ALLOCATION_FAILURE : CL_SUCCESS;
        }
    """)
    bundle.build(SUPPORT / "bundle_driver.c", "driver", "lazy.c", "-Wl,--wrap=clEnqueueWriteBuffer")
    with pytest.raises(BundleError, match=r"^OUT_OF_MEMORY:"), bundle.open():
        pass


def test_an_allocation_past_the_largest_gives_both_sizes(tmp_path):
    build = Builder()
    huge = build.broadcast_to(build.input([], F32), [2**29 - 1024])
    bundle = Bundle(tmp_path, build.module(huge), backend=POCL)
    bundle.build("main.c", "example")
    # In gigabytes.
    error = shell("./example", cwd=tmp_path, status=1, POCL_MEMORY_LIMIT=1).err
    assert re.search(r"allocation of 2147479552 bytes: the device's largest is \d+ bytes", error)


def test_the_caller_names_a_device(tmp_path):
    bundle = Bundle(tmp_path, negation(), backend=f"{POCL},device=cpu")
    assert bundle.manifest["driver"]["device"] == "portable,cpu"
    (tmp_path / "choose.c").write_text("""
        #include <stdio.h>
        #include "net.h"
        static char weights[NET_CONSTANT_MEM_SIZE];
        int main(int count, char **names) {
          for (int at = 1; at < count; ++at) {
            const xlapy_device device = {.name = names[at]};
            net_bundle_config config = {.weights = weights, .weights_size = sizeof weights};
            net_bundle bundle;
            config.device = &device;
            const int code = net_bundle_init(&bundle, &config);
            puts(code ? net_bundle_message(&bundle, code) : "opened");
            net_bundle_free(&bundle);
          }
          return 0;
        }
    """)
    bundle.build("choose.c", "choose")
    absent = ["99", "absent", "absent,cpu", "portable,gpu"]
    lines = shell("./choose", "", "0", "CPU", "Portable,cpu", *absent, cwd=tmp_path).out
    assert lines.splitlines()[:4] == ["opened"] * 4
    assert re.findall(r"none of the \d+ OpenCL device\(s\) is '(.+)'", lines) == absent
    (tmp_path / "none").mkdir()
    missing = shell("./choose", "", cwd=tmp_path, OCL_ICD_VENDORS=tmp_path / "none").out
    assert "there is no OpenCL device: install" in missing
