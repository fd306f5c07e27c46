"""CUDA's driver table: against NVIDIA's header, on a mock of the driver, and on a GPU."""

import re
from importlib.metadata import files
from pathlib import Path

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support import cli, device_bundles
from tests.support.bundles import SANITIZED, Bundle
from tests.support.cli import DEMO_MODEL, shell
from tests.support.device_bundles import STEPPER_BUCKETS, SUPPORT, check_stepper, looper, stepper
from tests.support.gpu import GPU
from tests.support.minilm import minilm_path, padded_sentences
from xlapy_cuda.compiler import CudaCompiler

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def headers():
    (header,) = (each for each in files("nvidia-cuda-runtime") if each.name == "cuda.h")
    return str(Path(header.locate()).parent)


@pytest.fixture(scope="module")
def library(tmp_path_factory, headers):
    folder = tmp_path_factory.mktemp("mock")
    flags = "-shared", "-fPIC", "-Wall", "-Werror", "-isystem", headers, *SANITIZED
    shell("cc", *flags, SUPPORT / "mock_libcuda.c", "-o", folder / "libcuda.so")
    return folder


@pytest.fixture
def mock(library, headers, monkeypatch, tmp_path):
    """Each image also names the emulator's build of its kernels, for the mock to run."""
    monkeypatch.setenv("C_INCLUDE_PATH", headers)
    monkeypatch.setenv("LIBRARY_PATH", str(library))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library))
    render = CudaCompiler.render

    def render_both(self, routines):
        twin = tmp_path / f"twin{len(list(tmp_path.glob('twin*.so')))}.so"
        emulating = CudaCompiler(evolve(self.options, mode="emulate"))
        twin.with_suffix(".o").write_bytes(render(emulating, routines).image)
        shell("cc", "-shared", twin.with_suffix(".o"), "-o", twin)
        code = render(self, routines)
        return evolve(code, image=code.image + f"\n// {twin}".encode())

    monkeypatch.setattr(CudaCompiler, "render", render_both)


def test_on_the_mock_a_model_with_state_and_control_flow(mock, tmp_path):
    check_stepper(Bundle(tmp_path, stepper(), backend="cuda", buckets=STEPPER_BUCKETS))


def test_on_the_mock_every_failure_is_reported_and_leaks_nothing(mock, tmp_path):
    errors = device_bundles.failures(Bundle(tmp_path, looper(), backend="cuda:mode=emulate"))
    assert {x for each in errors for x in re.findall(r" in (cu\w+)", each)} == {
        *("cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuStreamCreate", "cuMemAlloc"),
        *("cuModuleLoadDataEx", "cuModuleGetFunction", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"),
        *("cuLaunchKernel", "cuStreamSynchronize", "cuStreamBeginCapture", "cuStreamEndCapture"),
        *("cuGraphInstantiateWithFlags", "cuGraphLaunch"),
    }
    assert {
        "BUILD building the kernels: CUDA_ERROR_INVALID_PTX in cuModuleLoadDataEx:\n"
        "ptxas: the mock's log",
        "OUT_OF_MEMORY an allocation of 64 bytes: CUDA_ERROR_OUT_OF_MEMORY in cuMemAlloc",
        "OUT_OF_MEMORY opening the device: the host is out of memory",
    } <= errors
    assert any(re.match(r"DEVICE kernel k\d+_\w*dot.* in cuLaunchKernel", x) for x in errors)


def test_the_command_needs_no_gpu(tmp_path):
    result = cli.xlapy("aot", DEMO_MODEL, "--backend", "cuda:arch=sm_90", "-o", tmp_path)
    assert "xlapy_cuda.c" in result.out and not result.err
    assert ".target sm_90" in (tmp_path / "net.c").read_text()
    assert "net.c xlapy_cuda.c -lcuda" in (tmp_path / "main.c").read_text()


@pytest.fixture
def real_driver(headers, monkeypatch, tmp_path):
    """A driver may come with no libcuda.so for the linker, which a script stands in for."""
    (tmp_path / "libcuda.so").write_text("INPUT(-l:libcuda.so.1)\n")
    monkeypatch.setenv("LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("C_INCLUDE_PATH", headers)
    # The driver maps memory where the sanitizer keeps a gap, and holds some until the process ends.
    monkeypatch.setenv("ASAN_OPTIONS", "protect_shadow_gap=0:detect_leaks=0")


@pytest.mark.parametrize("backend", [GPU])
def test_on_a_gpu_a_model_with_state_and_control_flow(backend, real_driver, tmp_path):
    check_stepper(Bundle(tmp_path, stepper(), backend=backend, buckets=STEPPER_BUCKETS))


@pytest.mark.parametrize("backend", [GPU])
def test_on_a_gpu_minilm_at_three_lengths(backend, real_driver, tmp_path):
    model, buckets = xlapy.load(minilm_path()), {"batch_size": [1], "sequence_length": [16, 64]}
    expected = xlapy.compile(model, "cpu")
    with Bundle(tmp_path, model, backend=backend, buckets=buckets).open() as run:
        for inputs in map(padded_sentences, (5, 16, 41)):
            np.testing.assert_allclose(run(*inputs)[0], expected(*inputs)[0], atol=1e-4)
