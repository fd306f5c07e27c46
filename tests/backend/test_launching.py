"""The parts for a device that launches kernels, on a driver with only the mandatory methods."""

import gc
import itertools
import threading

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.kernel_cases import inputs_for
from xlapy.backend import (
    ArchiveError,
    Backend,
    BackendError,
    DeviceCode,
    DeviceDescription,
    DeviceError,
    Driver,
    DriverExecutor,
    LaunchBranch,
    LaunchExecutable,
    LaunchLoop,
    OutOfMemoryError,
    pack,
)
from xlapy.backend.launching import pool
from xlapy.codegen import LaunchCompiler
from xlapy.instructions import build_program
from xlapy.ir import F32, I32, Builder, TensorType, evaluate, ops
from xlapy.kernels import GridMachine, Machine, interpret_routine
from xlapy.runtime import Device
from xlapy_conformance.interface import PROPERTIES, Subject

#: An image is only a key to its routines.
ROUTINES = {}
NUMBERS = itertools.count()
VECTOR = TensorType((5,), F32)


class EagerMachine(Machine):
    """It cuts even small kernels into tasks."""

    task_work = 8


class InterpretingCompiler(LaunchCompiler):
    local_bytes = 0

    def render(self, routines):
        ROUTINES[image := b"image %d" % next(NUMBERS)] = routines
        return DeviceCode(image, routines)


class InterpretingDriver(Driver):
    """Work waits for `wait`. The interpreter refuses a race, and an access out of bounds."""

    description = DeviceDescription("interpreter", 1 << 24)
    largest_allocation = 1_000_000

    def __init__(self):
        self.pending, self.live_bytes, self.lock = [], 0, threading.Lock()

    def allocate(self, size):
        assert 0 < size <= self.largest_allocation
        self.live_bytes += size
        return np.empty(size, np.uint8)

    def free(self, memory):
        self.live_bytes -= memory.size

    def copy_in(self, memory, data):
        memory[: data.size] = data

    def copy_out(self, memory, offset, data):
        data[...] = memory[offset : offset + data.size]

    def load(self, code):
        return ROUTINES[code.image]

    def launch(self, queue, module, launch, arguments):
        routine = module[launch.kernel]
        operands = [np.zeros(each.size, each.element.dtype) for each in routine.operands]
        for number, (memory, offset) in zip(routine.used_operands(), arguments, strict=True):
            operands[number] = np.ndarray(
                operands[number].shape, operands[number].dtype, memory, offset
            )
        self.pending.append(lambda: interpret_routine(routine, operands))

    def wait(self, queue):
        with self.lock:
            while self.pending:
                self.pending.pop(0)()


def backend_of(driver=InterpretingDriver, machine=None):
    return Backend(
        name="interpreting",
        api_version=1,
        make_compiler=lambda: InterpretingCompiler(machine or Machine()),
        make_executor=lambda: DriverExecutor(driver()),
    )


def compiled(function):
    return InterpretingCompiler(Machine()).run_backend(build_program(function))


def doubling():
    return Builder.trace([VECTOR], lambda build, x: build.add(x, x))


def loop_with_a_branch():
    """Doubles and negates by turns, for `count` steps."""

    def step(build, count, x):
        negating = Builder.trace([VECTOR], Builder.negate)
        parity = build.remainder(count, 2)
        (x,) = build.apply_all(ops.Case((doubling(), negating)), parity, x)
        return build.subtract(count, 1), x

    state = [TensorType((), I32), VECTOR]
    test = Builder.trace(state, lambda build, count, _: build.compare("GT", count, 0))
    loop = ops.While(test, Builder.trace(state, step))
    return Builder.trace(state, lambda build, *given: build.apply_all(loop, *given)[1])


@pytest.mark.parametrize(
    "name",
    [
        "memory_operations",
        "out_of_memory",
        "events_across_streams",
        "sticky_errors",
        "launch_order_and_bounds",
        "serialisation",
        "checks_end_loops",
        "stopping",
    ],
)
def test_the_mandatory_methods_keep_the_contract(name):
    PROPERTIES[name](Subject(backend_of(), "0", 1))


@pytest.mark.parametrize("machine", [Machine(), GridMachine(block_threads=8)], ids=["simd", "grid"])
def test_loops_and_branches_are_steps_of_one_list(machine):
    function, x = loop_with_a_branch(), np.arange(5, dtype=np.float32)
    run = xlapy.compile(function, backend_of(machine=machine), fallback=False, poison=True)
    for count, factor in ((0, 1), (1, -1), (4, 4), (5, -4)):
        np.testing.assert_array_equal(run(np.int32(count), x)[0], factor * x)
    (partition,) = run.stages(*function.parameter_types).partitions
    assert {LaunchLoop, LaunchBranch} < set(map(type, partition.executable.launches.walk()))


def test_large_local_memory_comes_from_the_scratch_with_a_part_for_each_task():
    types = [TensorType((24, 9), F32), TensorType((20, 9), F32)]
    function = Builder.trace(types, lambda b, x, y: b.matmul(x, b.transpose(y, (1, 0))))
    backend, inputs = backend_of(machine=EagerMachine(threads=2)), inputs_for(function)
    run = xlapy.compile(function, backend, fallback=False, poison=True)
    np.testing.assert_array_equal(run(*inputs)[0], evaluate(function, inputs)[0])
    (partition,) = run.stages(*types).partitions
    (routine,) = ROUTINES[partition.executable.launches.code.image].values()
    assert routine.tasks > 1 and not routine.local_memories
    assert partition.executable.scratch_size > partition.program.arena.size


def test_execute_async_returns_before_the_device_has_run_anything():
    executor, executable = DriverExecutor(InterpretingDriver()), compiled(doubling())
    buffers = [executor.acquire(size) for size in (20, 20, executable.scratch_size)]
    executor.copy_to_device(buffers[0], np.ones(5, np.float32).view(np.uint8))
    executor.memset(buffers[1], 0)
    stream, result = executor.create_stream(), buffers[1].handle[:20].view(np.float32)
    executable.execute_async(stream, buffers)
    stream.host_queue.wait_until_idle()
    assert executor.driver.pending and not result.any()
    executor.synchronize()
    assert result.tolist() == [2] * 5


def test_after_a_reset_nothing_waits_for_a_stream_that_hangs():
    executor, release = DriverExecutor(InterpretingDriver()), threading.Event()
    (stream := executor.create_stream()).enqueue(lambda: release.wait(20))
    hanging = stream.record_event()
    executor.reset()
    executor.synchronize()
    assert not hanging.is_done()
    release.set()


def test_a_drivers_own_exception_names_the_kernel():
    class Faulting(InterpretingDriver):
        def launch(self, *_):
            self.pending.append(lambda: 1 / 0)

    run = xlapy.compile(doubling(), backend_of(Faulting))
    with pytest.raises(DeviceError, match=r"ZeroDivisionError.*caused by kernel k0_\w*add"):
        run(np.ones(5, np.float32))


def test_code_that_does_not_build_gives_the_log():
    class Refusing(InterpretingDriver):
        def load(self, code):
            raise RuntimeError(f"{code.kernels[1]}: no such instruction")

    executable = compiled(loop_with_a_branch())
    name = executable.launches.code.kernels[1]
    with pytest.raises(BackendError, match=f"cannot build {name}:\n.*no such instruction"):
        executable.load_on(DriverExecutor(Refusing()))


def test_a_profile_with_no_events_is_timed_on_the_host():
    run = xlapy.compile(loop_with_a_branch(), backend_of())
    short, long = (run.profile(np.int32(n), np.ones(5, np.float32)) for n in (1, 3))
    assert len(short) < len(long)
    assert all(x.duration > 0 and x.start < y.start for x, y in itertools.pairwise(long))


def test_an_allocation_past_the_largest_gives_both_sizes():
    device = Device(backend_of())
    device.empty(TensorType((250_000,), F32))  # The pool may not round this up.
    with pytest.raises(OutOfMemoryError, match=r"1,000,004 bytes needed.*largest.*1,000,000"):
        device.empty(TensorType((250_001,), F32))


def test_closing_a_device_gives_its_idle_memory_back_to_the_driver():
    run = xlapy.compile(doubling(), backend_of())
    (kept,) = run(*run(np.ones(5, np.float32)))
    run.device.close()
    assert run.device.executor.driver.live_bytes == 256  # The smallest block.
    assert run(kept)[0].tolist() == [8] * 5


def test_spare_blocks_are_bounded_and_go_with_the_device(monkeypatch):
    monkeypatch.setattr(pool, "SPARE_LIMIT", 100_000)
    executor = DriverExecutor(driver := InterpretingDriver())
    for size in range(1024, 65536, 1024):
        executor.release(executor.acquire(size))
        assert driver.live_bytes <= 100_000 + 65536
    del executor
    gc.collect()
    assert not driver.live_bytes


def test_equal_code_is_loaded_once_and_outlives_its_queued_launches():
    class Unloading(InterpretingDriver):
        unloads = 0

        def unload(self, module):
            assert not self.pending
            self.unloads += 1

    executor, executable = DriverExecutor(Unloading()), compiled(doubling())
    LaunchExecutable.load(executable.serialize()).load_on(executor)
    stream = executor.create_stream()
    twin = LaunchExecutable.load(executable.serialize())
    executable.load_on(executor)
    twin.execute_async(stream, [executor.acquire(20) for _ in range(3)])
    stream.host_queue.wait_until_idle()
    del executable, twin
    gc.collect()
    executor.acquire(1)
    assert (executor.counters()["modules_built"], executor.driver.unloads) == (2, 1)
    stream.synchronize()
    executor.acquire(1)
    assert executor.driver.unloads == 2


class CachingDriver(InterpretingDriver):
    def load(self, code):
        return code.image

    def binary(self, module):
        return b"built " + module

    def load_binary(self, code, binary):
        assert binary == b"built " + code.image
        return code.image


class NewerDriver(CachingDriver):
    def load_binary(self, code, binary):
        raise RuntimeError("this binary is of no use")


def test_built_binaries_are_kept_on_disk(tmp_path, monkeypatch):
    executable = compiled(doubling())

    def builds(executable=executable, kind=CachingDriver, **changes):
        executor = DriverExecutor(driver := kind())
        vars(driver).update(changes)
        executable.load_on(executor)
        return executor.counters()["modules_built"]

    assert [builds(), builds()] == [1, 1]  # The cache is off.
    monkeypatch.setenv("XLAPY_CACHE", str(tmp_path))
    assert [builds(), builds()] == [1, 0]
    (entry,) = tmp_path.glob("*/*.binary")
    entry.write_bytes(entry.read_bytes().replace(b"built", b"spilt"))
    assert [builds(), builds()] == [1, 0]
    code = evolve(executable.launches.code, options="-O0")
    assert builds(LaunchExecutable(evolve(executable.launches, code=code)))
    assert builds(version="2") and builds(description=DeviceDescription("another"))
    assert [builds(kind=NewerDriver), builds(kind=NewerDriver)] == [1, 1]
    entry.parent.chmod(0o777)
    assert builds()


def test_a_launch_list_of_a_later_version_is_refused():
    executable = compiled(loop_with_a_branch())
    assert LaunchExecutable.load(executable.serialize()).launches == executable.launches
    with pytest.raises(ArchiveError, match="has version 2, and this xlapy reads up to 1"):
        LaunchExecutable.load(pack((2, "anything")))
    with pytest.raises(ArchiveError, match="no launch list"):
        LaunchExecutable.load(pack("anything"))
