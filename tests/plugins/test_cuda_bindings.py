"""Every call that `nvidia.py` makes goes through the real cuda-bindings, to a fake C library."""

import sys
from pathlib import Path

import pytest

from tests.support.cli import shell

pytestmark = pytest.mark.integration

CALLS = """
from xlapy_cuda.driver import DriverError
from xlapy_cuda.nvidia import nvidia_driver

driver = nvidia_driver()
print("=", driver.device_count(), driver.properties(1), flush=True)
driver.push_context(driver.open_context(1))
device, host, stream = driver.allocate(5 << 30), driver.allocate_pinned(64), driver.create_stream()
driver.copy_in(device + 1, host, 7, stream)
driver.copy_out(host, device, 7, stream)
driver.copy_within(device, device + 16, 5 << 30, stream)
driver.fill(device, 255, 9, stream)
module, (function,) = driver.load_module(b"good", ["k0"])
driver.launch(function, 70000, 256, [device, device + 16], stream)
graph = driver.create_graph([(function, n, 32 * n, [device + n, device]) for n in (1, 2, 3)])
driver.launch_graph(graph, stream)
driver.destroy_graph(graph)
event = driver.record_event(stream)
driver.wait_event(stream, event)
done = [driver.event_is_done(event) for _ in range(2)]
print("=", done, driver.seconds_between(event, event), flush=True)
for refused in (lambda: driver.load_module(b"bad", []), lambda: driver.allocate(1 << 40)):
    try:
        refused()
    except DriverError as error:
        print("=", error, flush=True)
driver.synchronize_event(event)
driver.synchronize_stream(stream)
driver.synchronize_context()
driver.destroy_event(event)
driver.destroy_stream(stream)
driver.unload_module(module)
driver.free(device)
driver.free_pinned(host)
driver.pop_context()
driver.close_context(1)
"""
RECEIVED = """\
cuInit 0
cuDeviceGetCount
cuDeviceGetName 1
cuDeviceTotalMem 1
= 2 Properties(name='Fake', memory_bytes=85899345920)
cuDevicePrimaryCtxRetain 1
cuCtxPushCurrent c0
cuMemAlloc 5368709120
cuMemHostAlloc 64 0
cuStreamCreate 1
cuMemcpyHtoDAsync 7f00000001 7e00000000 7 50
cuMemcpyDtoHAsync 7e00000000 7f00000000 7 50
cuMemcpyDtoDAsync 7f00000000 7f00000010 5368709120 50
cuMemsetD8Async 7f00000000 255 9 50
cuModuleGetFunction a0 k0
cuLaunchKernel f0 70000,1,1 256,1,1 0 50 7f00000000,7f00000010 0
cuGraphCreate 0
cuGraphAddKernelNode b0 0:0 f0 1,1,1 32,1,1 0 7f00000001,7f00000000 0
cuGraphAddKernelNode b0 1:d0 f0 2,1,1 64,1,1 0 7f00000002,7f00000000 0
cuGraphAddKernelNode b0 1:d1 f0 3,1,1 96,1,1 0 7f00000003,7f00000000 0
cuGraphInstantiateWithFlags b0 0
cuGraphDestroy b0
cuGraphLaunch b1 50
cuGraphExecDestroy b1
cuEventCreate 0
cuEventRecord e0 50
cuStreamWaitEvent 50 e0 0
cuEventElapsedTime e0 e0
= [False, True] 0.25
= CUDA_ERROR_INVALID_PTX in cuModuleLoadDataEx cannot read bad
= CUDA_ERROR_OUT_OF_MEMORY in cuMemAlloc
cuEventSynchronize e0
cuStreamSynchronize 50
cuCtxSynchronize
cuEventDestroy e0
cuStreamDestroy 50
cuModuleUnload a0
cuMemFree 7f00000000
cuMemFreeHost 7e00000000
cuCtxPopCurrent
cuDevicePrimaryCtxRelease 1
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).parents[1] / "support" / "fake_libcuda.c"
    shell("cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1")
    return lambda script, **variables: (
        shell(sys.executable, "-c", script, LD_LIBRARY_PATH=folder, **variables).out
    )


@pytest.mark.parametrize("version", [12040, 13000])
def test_the_driver_receives_what_each_call_means(run, version):
    assert run(CALLS, FAKE_DRIVER=version).replace("cuDeviceGet 1\n", "") == RECEIVED


@pytest.mark.parametrize(
    ("first", "second", "spec", "expected"),
    [
        (75, 75, "cuda", "GPU 0 is sm_75, which is older than arch=sm_80: use cuda:arch=sm_75"),
        (61, 61, "cuda", "GPU 0 is sm_61, which is older than arch=sm_80: xlapy needs sm_75"),
        (75, 75, "cuda:arch=sm_75", "None"),
        (75, 120, "cuda", "None"),
    ],
)
def test_an_old_gpu_is_not_available(run, first, second, spec, expected):
    script = f"import xlapy.backend as b; print('=', b.get_backend({spec!r}).unavailable_reason())"
    assert f"= {expected}\n" in run(script, FAKE_SM_0=first, FAKE_SM_1=second)
