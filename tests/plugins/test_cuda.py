import gc
import threading

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.gpu import CUDA_MODES, GPU
from tests.support.kernel_cases import CASES, inputs_for
from xlapy.backend import DeviceBuffer, DeviceError, OutOfMemoryError, get_backend
from xlapy.backend.launching import recordings
from xlapy.codegen import launch_compiler
from xlapy.ir import I32, Builder, evaluate
from xlapy.kernels import routine as loops
from xlapy.kernels.writer import Writer
from xlapy.runtime import Device
from xlapy_cuda.driver import DriverError
from xlapy_cuda.emulator import EmulatedDriver

EMULATE = "cuda:mode=emulate"


def agrees(name, backend=EMULATE, **options):
    function = CASES[name]()
    inputs = inputs_for(function)
    (actual,) = xlapy.compile(function, backend, fallback=False, **options)(*inputs)
    return np.array_equal(np.asarray(actual), evaluate(function, inputs)[0])


def change_routines(monkeypatch, change):
    schedule = launch_compiler.schedule_grid
    monkeypatch.setattr(launch_compiler, "schedule_grid", lambda *a, **k: change(schedule(*a, **k)))


@pytest.mark.parametrize("name", ["dense67x129x131", "rows(67, 131)", "transpose(64, 64)f32"])
def test_removing_any_barrier_gives_a_wrong_result(name, monkeypatch):
    barrier, count = Writer.barrier, 0

    def all_but_one(writer):
        nonlocal count
        count += 1
        if count != dropped:
            barrier(writer)

    monkeypatch.setattr(Writer, "barrier", all_but_one)
    dropped = 0
    assert agrees(name)
    assert count
    for dropped in range(1, count + 1):  # noqa: B007
        count = 0
        assert not agrees(name)


def test_a_barrier_that_only_some_threads_reach_is_a_fault(monkeypatch):
    def diverge(routine):
        writer = Writer(routine.operands, 1, 32, narrow_indices=True)
        with writer.loop(writer.thread):
            writer.barrier()
        return writer.finish()

    change_routines(monkeypatch, diverge)
    with pytest.raises(DeviceError, match=r"CUDA_ERROR_LAUNCH_FAILED.*kernel k0_loop_maximum"):
        agrees("chain(33,)", device=Device(get_backend(EMULATE)))


def test_a_write_past_a_buffer_is_a_sticky_fault_that_names_the_kernel(monkeypatch):
    def unguarded(routine):
        *rest, store = routine.body
        unmasked = loops.Store(evolve(store.address, mask=None), store.value)
        return evolve(routine, body=(*rest, unmasked))

    device = Device(get_backend(EMULATE))
    with monkeypatch.context() as patch:
        change_routines(patch, unguarded)
        with pytest.raises(DeviceError, match=r"ILLEGAL_ADDRESS.*kernel k0_loop_maximum"):
            agrees("chain(3, 5, 130)", device=device)
    with pytest.raises(DeviceError, match="ILLEGAL_ADDRESS"):
        agrees("chain(3, 5, 130)", device=device)


def test_a_launch_past_the_limits_is_refused_by_name(monkeypatch):
    change_routines(monkeypatch, lambda routine: evolve(routine, threads=2048))
    with pytest.raises(DeviceError, match=r"INVALID_VALUE in cuLaunchKernel.*kernel k0"):
        agrees("chain(33,)", device=Device(get_backend(EMULATE)))


def test_the_emulator_wants_a_current_context_on_each_thread():
    driver, errors = EmulatedDriver(1, 1 << 20), []
    driver.push_context(driver.open_context(0))
    assert driver.allocate(16) % 256 == 0

    def allocate():
        with pytest.raises(DriverError) as caught:
            driver.allocate(16)
        errors.append(caught.value.name)

    thread = threading.Thread(target=allocate)
    thread.start()
    thread.join()
    assert errors == ["CUDA_ERROR_INVALID_CONTEXT"]


def test_the_emulator_catches_memory_freed_under_a_copy():
    driver = EmulatedDriver(1, 1 << 20)
    driver.push_context(driver.open_context(0))
    stream, target, source = driver.create_stream(), driver.allocate(8), driver.allocate_pinned(8)
    driver.copy_in(target, source, 8, stream)
    driver.free_pinned(source)
    with pytest.raises(DriverError, match="ILLEGAL_ADDRESS"):
        driver.synchronize_stream(stream)


@pytest.mark.parametrize("backend", CUDA_MODES)
@pytest.mark.parametrize("size", [0, 1, (2 << 20) + 1, (9 << 20) + 5])
def test_copies_through_the_staging_buffers(backend, size):
    executor = get_backend(backend).create_executor()
    data = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    first, second, back = executor.acquire(size), executor.acquire(size), np.empty_like(data)
    executor.copy_to_device(first, data)
    executor.copy_on_device(second, first)
    executor.copy_from_device(second, back)
    np.testing.assert_array_equal(back, data)


def test_a_bad_copy_is_named():
    executor = get_backend(EMULATE).create_executor()
    with pytest.raises(DeviceError, match=r"INVALID_VALUE.*a copy of 64 bytes to the device"):
        executor.copy_to_device(DeviceBuffer(4096, 64), np.zeros(64, np.uint8))


def test_the_pool_reuses_blocks_and_gives_them_up_under_pressure():
    executor = get_backend(f"{EMULATE},emulated_memory=1MiB").create_executor()
    first = executor.allocate(600_000)
    executor.deallocate(first)
    again = executor.allocate(599_000)
    assert again.handle == first.handle
    with pytest.raises(OutOfMemoryError):
        executor.allocate(800_000)
    executor.deallocate(again)
    assert executor.allocate(800_000).size == 800_000


def test_one_executable_runs_on_several_devices():
    backend = get_backend(f"{EMULATE},emulated_devices=2")
    for ordinal in range(2):
        device = Device(backend, ordinal)
        assert device.executor.description.name == f"emulated GPU {ordinal}"
        assert agrees("dense2x3x4", device=device)


@pytest.mark.parametrize("backend", CUDA_MODES)
def test_modules_of_collected_executables_are_unloaded_safely(backend):
    for name in ("chain(33,)", "dense2x3x4", "chain(33,)"):
        assert agrees(name, backend)
        gc.collect()


@pytest.mark.parametrize("backend", CUDA_MODES)
def test_the_profile_times_each_kernel(backend):
    function = CASES["sum(200003,)0"]()
    first, second, last = xlapy.compile(function, backend).profile(*inputs_for(function))
    assert first.duration > 0
    assert second.start >= first.duration
    assert first.details["blocks"] > last.details["blocks"]


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that the emulator makes."""
    made, create = [], EmulatedDriver.create_graph
    monkeypatch.setattr(
        EmulatedDriver, "create_graph", lambda *given: made.append(create(*given)) or made[-1]
    )
    return made


def three_kernels(backend):
    """A device of its own, and a model on it that gives the fifth power of a matrix."""
    build, device = Builder(), Device(get_backend(backend))
    x = build.input((4, 4), I32)
    square = build.matmul(x, x)
    function = build.finish(build.matmul(build.matmul(square, square), x))
    return device, xlapy.compile(function, fallback=False, poison=True, device=device)


def is_right(run, x):
    return np.array_equal(run(x)[0], np.linalg.matrix_power(np.asarray(x), 5))


MATRICES = np.random.default_rng(0).integers(-3, 4, (12, 4, 4), np.int32)


@pytest.mark.parametrize("backend", CUDA_MODES)
def test_replays_follow_their_buffers(backend):
    device, run = three_kernels(backend)
    resident = list(map(device.put, MATRICES[:3]))
    assert all(is_right(run, x) for x in (*MATRICES, *resident * 4))


def test_a_repeated_call_is_one_graph_launch(graphs, monkeypatch):
    _, run = three_kernels(EMULATE)
    assert is_right(run, MATRICES[0]) and not graphs
    assert all(is_right(run, x) for x in MATRICES)
    count = len(graphs)
    monkeypatch.delattr(EmulatedDriver, "launch")
    assert all(is_right(run, x) for x in MATRICES)
    assert 0 < count == len(graphs)


@pytest.mark.parametrize("option", ["graphs=false", "blocking=true"])
def test_graphs_can_be_switched_off(option, graphs):
    _, run = three_kernels(f"{EMULATE},{option}")
    assert all(is_right(run, x) for x in MATRICES) and not graphs


def test_launches_that_the_driver_will_not_record_are_launched(monkeypatch):
    def refuse(*_):
        raise DriverError("CUDA_ERROR_NOT_SUPPORTED", "cuGraphCreate")

    monkeypatch.setattr(EmulatedDriver, "create_graph", refuse)
    _, run = three_kernels(EMULATE)
    assert all(is_right(run, x) for x in MATRICES)


def test_graphs_are_bounded_and_go_with_their_memory_or_code(graphs, monkeypatch):
    def live():
        return sum(graph.nodes is not None for graph in graphs)

    monkeypatch.setattr(recordings, "MAX_LAUNCHES", 4 * 32)
    device, run = three_kernels(f"{EMULATE},emulated_memory=1MiB")
    resident = list(map(device.put, MATRICES))
    assert all(is_right(run, x) for x in resident for _ in range(4))
    assert len(graphs) >= len(resident) and 0 < live() <= 4
    device.executor.deallocate(device.executor.allocate(600_000))
    device.executor.allocate(800_000)
    assert not live()
    assert all(is_right(run, resident[0]) for _ in range(4)) and live()
    del run
    gc.collect()
    device.executor.allocate(1)
    assert not live()


def test_a_fault_in_a_replay_names_its_kernels(graphs):
    _, run = three_kernels(EMULATE)
    assert all(is_right(run, x) for x in MATRICES)
    for graph in graphs:
        graph.nodes[0][0].append((graph.context.memory, 64, 1))
    with pytest.raises(DeviceError, match=r"ILLEGAL_ADDRESS.*kernel k0"):
        run(MATRICES[0])


def test_the_emulator_refuses_a_destroyed_graph_and_one_of_another_context():
    driver = EmulatedDriver(2, 1 << 20)
    driver.push_context(driver.open_context(0))
    stream, graph, destroyed = driver.create_stream(), *map(driver.create_graph, ([], []))
    driver.destroy_graph(destroyed)
    with pytest.raises(DriverError, match="INVALID_VALUE"):
        driver.launch_graph(destroyed, stream)
    driver.push_context(driver.open_context(1))
    with pytest.raises(DriverError, match="INVALID_HANDLE"):
        driver.launch_graph(graph, driver.create_stream())


@pytest.mark.parametrize("backend", [GPU])
def test_the_gpu_and_the_emulator_run_the_same_kernels(backend):
    function = CASES["dense67x129x131"]()
    x = [np.random.default_rng(0).standard_normal(p.shape, np.float32) for p in function.parameters]
    real, emulated = (np.asarray(xlapy.compile(function, b)(*x)[0]) for b in (backend, EMULATE))
    np.testing.assert_array_equal(real, emulated)


@pytest.mark.integration
def test_with_no_driver_it_is_unavailable_and_does_not_emulate(monkeypatch):
    def no_driver():
        raise DriverError("CUDA_ERROR_NO_DEVICE", "cuInit")

    monkeypatch.setattr("xlapy_cuda.nvidia.nvidia_driver", no_driver)
    statuses = {each.name: each for each in xlapy.backend.list_backends()}
    assert "CUDA_ERROR_NO_DEVICE" in statuses["cuda"].status
    assert statuses["cpu"].available
    with pytest.raises(xlapy.XlapyError, match=r"unavailable.*CUDA_ERROR_NO_DEVICE"):
        get_backend("cuda").create_executor()
