"""The executor, the transfers, the serialised form, and the commands that look into a run."""

import json
import random
import sys
from itertools import pairwise

import numpy as np
import pytest

import xlapy
from tests.support import cli
from tests.support.npu import executable_of
from tests.support.programs import traced
from xlapy.backend import BackendError, DeviceError, OutOfMemoryError, get_backend
from xlapy.ir import F32, TensorType
from xlapy.runtime import Device
from xlapy_npu.allocator import Allocator
from xlapy_npu.executable import NpuExecutable
from xlapy_npu.machine import assemble

WEIGHTS = np.float32(np.arange(40 * 50).reshape(40, 50) % 7)
DENSE = traced(lambda b, x: b.matmul(x, b.constant(WEIGHTS)), TensorType((3, 40), F32))


@pytest.mark.integration
def test_the_kits_interface_checks_pass(tmp_path):
    cli.xlapy("conform", "npu:memory=64MiB", "--only", "interface", "-n", 1, "--out", tmp_path)


def test_the_allocator_never_overlaps_and_merges_what_is_freed():
    allocator, rng, held = Allocator(1 << 16, "test"), random.Random(0), {}
    for _ in range(2000):
        if len(held) > 20 or (held and rng.random() < 0.4):
            allocator.give_back(address := rng.choice(sorted(held)))
            del held[address]
        else:
            size = rng.randrange(1000)
            held[allocator.take(size)] = size
        assert all(a + held[a] <= b and b % 64 == 0 for a, b in pairwise(sorted(held)))
    for address in held:
        allocator.give_back(address)
    assert allocator.take(1 << 16) == 0
    allocator.give_back(0)
    with pytest.raises(DeviceError, match="nothing is allocated"):
        allocator.give_back(0)


def test_an_array_lies_in_padded_panels():
    device, array = Device("npu"), np.arange(2 * 33, dtype=np.uint8).reshape(2, 33)
    placed, raw = device.put(array), np.empty(128, np.uint8)
    device.executor.copy_from_device(placed.buffer, raw)
    assert raw.tolist() == [*range(32), *range(33, 65), 32, *[0] * 31, 65, *[0] * 31]
    assert np.array_equal(placed, array)


def test_each_device_has_its_own_memory():
    first, second = (Device("npu:devices=2,memory=1MiB", ordinal) for ordinal in range(2))
    held = first.put(np.zeros(900_000, np.uint8))
    assert np.array_equal(second.put(np.zeros(900_000, np.uint8)), held)
    with pytest.raises(BackendError, match="has 2 device"):
        Device("npu:devices=2", 2)


def test_a_device_may_have_more_memory_than_the_host():
    x = np.ones((3, 40), np.float32)
    assert np.array_equal(xlapy.compile(DENSE, "npu:memory=64GiB")(x)[0], x @ WEIGHTS)


def test_a_model_too_large_says_so_and_the_device_goes_on():
    device = Device("npu:memory=1MiB")
    large = traced(lambda b, x: b.negate(x), TensorType((200_000,), F32))
    with pytest.raises(OutOfMemoryError, match="1,600,000 bytes needed, 1,048,576 free"):
        xlapy.compile(large, device.backend, device=device)(np.zeros(200_000, np.float32))
    x = np.ones((3, 40), np.float32)
    assert np.array_equal(xlapy.compile(DENSE, device.backend, device=device)(x)[0], x @ WEIGHTS)


def test_a_fault_sticks_to_its_stream_and_no_other():
    executor, manifest = get_backend("npu").create_executor(), executable_of(DENSE).manifest
    buffers = [executor.acquire(size) for size in manifest.windows]
    broken = assemble("load (9999), f32@0[1], f32@w0+0[1], (), (), ()\nhalt")
    failing, healthy = executor.create_stream(), executor.create_stream()
    NpuExecutable(broken, manifest, ()).execute_async(failing, buffers)
    for _ in range(2):
        with pytest.raises(DeviceError, match="in k0_dot_general: out of range at instruction 0"):
            failing.synchronize()
    executable_of(DENSE).execute(healthy, buffers)


LOADER = """
import sys
import numpy as np
from xlapy.backend import get_backend
from xlapy.ir import F32, TensorType

npu = get_backend("npu")
executable = npu.create_compiler().load_executable(open(sys.argv[1], "rb").read())
executor, transfers = npu.create_executor(), npu.create_transfer_manager()
arrays = np.ones((3, 40), np.float32), np.zeros((3, 50), np.float32), *executable.constants
buffers = [*transfers.upload(executor, arrays), executor.acquire(executable.scratch_size)]
executable.execute(executor.create_stream(), buffers)
print(transfers.from_device(executor, buffers[1], TensorType((3, 50), F32)).tolist())
import xlapy
xlapy.compile(xlapy.load(sys.argv[2]), "npu")
assert not [name for name in sys.modules if name.startswith("llvmlite")]
"""


def test_another_process_loads_an_executable_and_never_imports_llvm(tmp_path):
    (tmp_path / "dense.npu").write_bytes(executable_of(DENSE).serialize())
    result = cli.shell(sys.executable, "-c", LOADER, tmp_path / "dense.npu", cli.DEMO_MODEL)
    assert result.json == (np.ones((3, 40)) @ WEIGHTS).tolist()


def test_a_bad_executable_is_refused():
    data, compiler = executable_of(DENSE).serialize(), get_backend("npu").create_compiler()
    for bad, problem in [
        (b"", "not an npu executable"),
        (b"\x7fELF" + data[4:], "not an npu executable"),
        (data[:12], "truncated"),
        (data[:-1], "truncated"),
        (data + b"\0", "damaged"),
        (data[:-1] + b"\xff", "damaged"),
        (data[:8] + b"\2" + data[9:], "has version 2"),
        (data[:24] + b"\1" + data[25:], "malformed"),
    ]:
        with pytest.raises(BackendError, match=problem):
            compiler.load_executable(bad)
    with pytest.raises(BackendError, match="bytes of scratchpad; this device has 256"):
        get_backend("npu:scratchpad=256").create_compiler().load_executable(data)


def lanes_of_trace(backend, path):
    cli.xlapy("run", cli.DEMO_MODEL, "-b", backend, "--random", "--trace", path)
    events = json.loads(path.read_text())["traceEvents"]
    names = {x["tid"]: x["args"]["name"] for x in events if x["name"] == "thread_name"}
    lanes = {
        name: [x for x in events if x["ph"] == "X" and x["tid"] == tid]
        for tid, name in names.items()
    }
    for lane in lanes.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(lane))
    return lanes


def test_the_trace_has_a_lane_for_each_engine_and_agrees_with_bench(tmp_path):
    lanes = lanes_of_trace("npu", tmp_path / "trace.json")
    arguments = "bench", cli.DEMO_MODEL, "-b", "npu", "--seconds", 0
    (entry,) = cli.xlapy(*arguments, "--json").json["results"]
    counters = entry["counters"]
    assert len(lanes) == 4
    for engine in ("load", "store", "vector", "matrix"):
        busy = sum(event["args"]["cycles"] for event in lanes[f"{engine} (simulated)"])
        assert busy == counters[name := f"simulated_{engine}_cycles"]
        assert entry["utilisation"][name] == busy / counters["simulated_cycles"]
    assert f"{counters['simulated_roofline_cycles']:,}" in cli.xlapy(*arguments).out


def test_the_trace_on_cpu_has_each_kernel(tmp_path):
    (kernels,) = lanes_of_trace("cpu", tmp_path / "trace.json").values()
    assert sum("contraction" in event["name"] for event in kernels) == 3
    assert "JSON" in cli.refusal("run", cli.DEMO_MODEL, "--random", "--trace", tmp_path / "x.npy")


@pytest.mark.parametrize(
    ("stage", "shown"),
    [
        ("assembly", "matmul ("),
        ("tiles", "wait matrix for load"),
        ("scratchpad", "|AAA"),
        ("memory", "BBB"),
        ("layouts", "constant f32[64,10]"),
    ],
)
def test_inspect(stage, shown):
    assert shown in cli.xlapy("inspect", cli.DEMO_MODEL, "-b", "npu", "--stage", stage).out
