"""Copies that are avoided, memory that is reused, and failures that leave the device usable."""

import gc
import sys
import threading

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.backends import (
    InvertingTransferManager,
    KernelExecutable,
    RemoteExecutor,
    host_backend,
    reference_kernel,
    remote_backend,
)
from tests.support.cli import shell
from tests.support.programs import traced
from xlapy.backend import BackendError, DeviceError, OutOfMemoryError
from xlapy.errors import LimitError
from xlapy.importers.model import Input, Model, Signature
from xlapy.ir import F32, Builder, Module, TensorType
from xlapy.runtime import Device
from xlapy.runtime.pool import BufferPool
from xlapy.text.syntax import OpenTensorType

WEIGHTS = np.arange(2048, dtype=np.float32)
WEIGHTS.flags.writeable = False
VECTOR = TensorType.of(WEIGHTS)
ADD_WEIGHTS = traced(lambda b, x: b.add(x, b.constant(WEIGHTS)), VECTOR)


def test_host_memory_is_used_where_it_lies_on_the_calling_thread():
    seen = []

    class Spy(KernelExecutable):
        def execute_async(self, stream, buffers):
            addresses = [buffer.address for buffer in buffers[:3]]
            stream.enqueue(lambda: seen.append((threading.get_ident(), *addresses)))

    run = xlapy.compile(ADD_WEIGHTS, host_backend(run_backend=lambda p: Spy(p, None)))
    given = WEIGHTS.copy()
    addresses = [each.ctypes.data for each in (given, np.asarray(run(given)[0]), WEIGHTS)]
    run(given)
    assert seen == [(threading.get_ident(), *addresses)] * 2


def test_arrays_stay_on_the_device_between_calls_and_models():
    backend = remote_backend()
    add = xlapy.compile(ADD_WEIGHTS, backend)
    negate = xlapy.compile(traced(Builder.negate, VECTOR), backend)
    state = xlapy.device_put(np.zeros_like(WEIGHTS), backend)
    for _ in range(20):
        (state,) = add(*negate(*negate(state)))
    np.testing.assert_array_equal(state, WEIGHTS * 20)
    counts = add.report.counters
    assert (counts["uploads"], counts["downloads"]) == (2, 1)
    assert counts["allocations"] <= 6


def test_specialisations_share_even_constants_that_each_computes_afresh():
    def build(types, _):
        return Module(traced(lambda b, x: b.concatenate([x, b.constant(WEIGHTS + 1)], 0), *types))

    model = Model("", Signature((Input("x", OpenTensorType((None,), F32)),), ()), build)
    run = xlapy.compile(model, remote_backend(), exact_shapes=True)
    for size in (1, 2, 3):
        assert run(np.zeros(size, np.float32))[0][-1] == 2048
    assert run.report.counters["uploads"] == 3 + 1
    first, second = (run.stages(TensorType((n,), F32)).partitions[0].executable for n in (4, 5))
    assert np.shares_memory(first.constants[0], second.constants[0])


def test_all_memory_comes_back():
    device = Device(remote_backend())
    outputs = xlapy.compile(ADD_WEIGHTS, device=device)(WEIGHTS)
    device.close()
    assert len(device.executor.memory) == len(outputs)
    executor = device.executor
    del outputs, device
    gc.collect()
    assert executor.memory == {}


def test_idle_memory_is_bounded():
    pool = BufferPool(executor := RemoteExecutor())
    pool.idle_limit = 1000
    for size in range(100, 200):
        pool.give_back(size, pool.take(size))
    assert executor.memory_statistics().peak_bytes_in_use <= 1200


def test_a_program_too_large_for_the_device_is_refused_before_any_allocation():
    run = xlapy.compile(ADD_WEIGHTS, remote_backend(memory_bytes=20_000))
    with pytest.raises(OutOfMemoryError, match="'remote': 24,600 bytes needed, 20,000 free"):
        run(WEIGHTS)
    assert run.report.counters == {}


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("size", [1 << 42, 1 << 70])
def test_a_tensor_larger_than_memory_is_refused(backend, size):
    function = traced(lambda b, x: b.broadcast_to(x, (size,)), TensorType((), F32))
    with pytest.raises((OutOfMemoryError, LimitError), match="memory"):
        xlapy.compile(function, backend)(1)


def test_the_device_recovers_from_running_out_of_memory():
    run = xlapy.compile(ADD_WEIGHTS, remote_backend(memory_bytes=40_000))
    held = [run(WEIGHTS), run(WEIGHTS)]
    with pytest.raises(OutOfMemoryError, match="8,200 bytes needed, 7,200 free"):
        run(WEIGHTS)
    held.clear()
    assert xlapy.device_put(np.ones(7000, np.float32), run.device).shape == (7000,)
    np.testing.assert_array_equal(run(WEIGHTS)[0], WEIGHTS * 2)


def test_a_fault_fails_its_own_call_only():
    def kernel(op, x, y):
        if x[0] < 0:
            raise RuntimeError("parity error")
        return x + y

    run = xlapy.compile(ADD_WEIGHTS, remote_backend(kernel=kernel))
    with pytest.raises(DeviceError, match=r"backend 'remote' failed while running.*parity error"):
        run(WEIGHTS - 1)
    np.testing.assert_array_equal(run(WEIGHTS)[0], WEIGHTS * 2)


def test_poison_shows_an_output_that_was_never_written():
    class Idle(KernelExecutable):
        def execute_async(self, stream, buffers):
            pass

    backend = host_backend(run_backend=lambda program: Idle(program, None))
    assert np.isnan(xlapy.compile(ADD_WEIGHTS, backend, poison=0xFF)(WEIGHTS)[0]).all()


class Flattening(InvertingTransferManager):
    def from_device(self, executor, buffer, type_):
        return super().from_device(executor, buffer, type_)[:1]


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (host_backend(kernel=lambda op, x, y: x[:1]), r"kernel for add gave float32\[1\] where"),
        (host_backend(kernel=lambda op, x, y: x.astype(float)), r"gave float64\[2048\] where"),
        (evolve(remote_backend(), make_transfer_manager=Flattening), "from_device gave"),
        (host_backend(run_passes=lambda f, _: evolve(f, results=())), "run_passes turned"),
        (host_backend(run_backend=lambda program: None), "not an Executable"),
        (host_backend(run_backend=lambda program: 1 / 0), "compiling: ZeroDivisionError"),
        (host_backend(lambda node: node.missing), "whether it supports add"),
    ],
)
def test_a_backend_that_breaks_the_contract_is_blamed_by_name(backend, message):
    with pytest.raises(BackendError, match=f"backend '{backend.name}' failed .*{message}"):
        np.asarray(xlapy.compile(ADD_WEIGHTS, backend)(WEIGHTS)[0])


def test_a_profile_has_each_launch_in_order():
    backend = host_backend(lambda node: node.op.name == "add", reference_kernel)
    function = traced(lambda b, x: b.sqrt(b.add(x, x)), VECTOR)
    first, second = xlapy.compile(function, backend, "reference").profile(WEIGHTS)
    assert first.start + first.duration <= second.start


def test_a_program_exits_though_a_stopped_thread_holds_the_pool():
    program = """if True:
        import signal, threading, numpy, xlapy
        signal.alarm(300)
        array = xlapy.device_put(numpy.zeros(4), "reference")
        holder = threading.Thread(target=array.device.pool._lock.acquire)
        holder.start()
        holder.join()
    """
    shell(sys.executable, "-c", program)
