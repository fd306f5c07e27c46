"""Promises about compiled programs, apart from the values of single ops."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from attrs import evolve
from hypothesis import strategies as st

import xlapy
from xlapy.archive import container
from xlapy.archive.encoding import digest_of
from xlapy.backend import DeviceBuffer, Executable, StreamExecutor, pack
from xlapy.backend.partition import Partition
from xlapy.backend.store import Store
from xlapy.compiler.sources import fingerprint
from xlapy.compiler.target import Target
from xlapy.errors import UnsupportedError, XlapyError
from xlapy.ir import I32, Array, Builder, ElementType, TensorType, Value, ops
from xlapy.runtime import Device
from xlapy.text import print_module
from xlapy_conformance.case import Case
from xlapy_conformance.interface.memory import read
from xlapy_conformance.interface.properties import Subject, require
from xlapy_conformance.oracle import Rules, expect, find_mismatch
from xlapy_conformance.strategies.values import Fill, make_tensor

_GUARD_BYTES, _GUARD = 256, 0xA5
# Each has a temporary, so that scratch memory is in play.
_FORMULAS: tuple[Callable[[Builder, Value, Value], Value], ...] = (
    lambda b, x, y: b.multiply(b.add(x, y), b.subtract(x, y)),
    lambda b, x, y: b.transpose(b.add(x, y), (1, 0)),
    lambda b, x, y: b.matmul(b.matmul(x, b.transpose(y, (1, 0))), y),
    lambda b, x, y: b.reduce_sum(b.multiply(x, y), 0),
    lambda b, x, y: b.apply(
        ops.DynamicUpdateSlice(), x, b.slice_axis(y, 0, 0, 1), *[b.constant(0, I32)] * 2
    ),
)


def _sample(number: int, shape: tuple[int, ...], element: ElementType, seed: int = 0) -> Case:
    types = [TensorType(shape, element)] * 2
    function = Builder.trace(types, _FORMULAS[number % len(_FORMULAS)], "main")
    return Case(function, tuple(make_tensor(shape, element, Fill.WHOLE, seed, n) for n in (0, 1)))


def compiled_samples(
    subject: Subject, shape: tuple[int, int] = (7, 19), device: Device | None = None
) -> Iterator[tuple[Case, Any]]:
    """Those samples that the backend runs by itself. It is unsupported if there is none."""
    refusals = []
    for number in range(len(_FORMULAS)):
        case = _sample(number, shape, subject.element)
        try:
            run = xlapy.compile(case.function, subject.backend, False, poison=True, device=device)
        except UnsupportedError as error:
            refusals.append(error)
        else:
            yield case, run
    if len(refusals) == len(_FORMULAS):
        raise refusals[0]


def require_right(subject: Subject, case: Case, outputs: Sequence[Any], moment: str) -> None:
    rules = Rules(deviations=subject.backend.deviations())
    if mismatch := find_mismatch(expect(case, rules), outputs):
        names = ", ".join(node.op.name for node in case.operations)
        require(False, f"{moment}, a program of {names} was wrong: {mismatch.message}")


def _reseeded(case: Case, seed: int) -> Case:
    first = case.function.parameters[0]
    return evolve(case, arguments=_sample(0, first.shape, first.element, seed).arguments)


def inputs_unchanged(subject: Subject) -> None:
    device = Device(subject.backend)
    for case, run in compiled_samples(subject, device=device):
        resident = [device.put(argument) for argument in case.arguments]
        run(*resident)
        for index, (held, original) in enumerate(zip(resident, case.arguments)):
            names = ", ".join(node.op.name for node in case.operations)
            require(np.array_equal(held, original), f"a program of {names} changed input {index}")


def donation(subject: Subject) -> None:
    """An output that takes over a donated input starts with that input's value."""
    device = Device(subject.backend)
    for case, _ in compiled_samples(subject, device=device):
        run = xlapy.compile(case.function, fallback=False, donate=[0], poison=True, device=device)
        require_right(subject, case, run(*map(device.put, case.arguments)), "with input 0 donated")
    # Each result takes the memory of an input that the other result still needs.
    for case, _ in compiled_samples(subject, device=device):
        crossed = Case(
            Builder.trace(case.function.parameter_types, _crossed, "main"), case.arguments
        )
        try:
            run = xlapy.compile(
                crossed.function, fallback=False, donate={0: 0, 1: 1}, device=device
            )
        except UnsupportedError:
            return
        require_right(subject, crossed, run(*map(device.put, case.arguments)), "with both donated")
        return


def _crossed(build: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    return build.add(x, y), build.subtract(x, y)


def repeatable_results(subject: Subject) -> None:
    """A call depends on its own inputs only, and leaves earlier outputs alone."""
    for case, run in compiled_samples(subject):
        calls = [_reseeded(case, seed) for seed in (1, 2, 1, 3)]
        outputs = [run(*call.arguments) for call in calls]
        for number, (call, given) in enumerate(zip(calls, outputs)):
            require_right(subject, call, given, f"on call {number + 1} of 4")
        noisy = [make_tensor(x.shape, subject.element, Fill.SMOOTH, 0) for x in case.arguments]
        distinct = {np.asarray(run(*noisy)[0]).tobytes() for _ in range(3)}
        require(len(distinct) == 1, "the same inputs gave results with different bits")


def no_leaks(subject: Subject) -> None:
    device = Device(subject.backend)

    def in_use_after_a_round() -> tuple[int, int]:
        for case, run in compiled_samples(subject, device=device):
            for _ in range(3):
                np.asarray(run(*map(device.put, case.arguments))[0])
        del case, run
        gc.collect()
        device.close()
        statistics = device.executor.memory_statistics()
        return statistics.bytes_in_use, statistics.live_allocations

    # The first round may fill caches that stay for good.
    first, second = in_use_after_a_round(), in_use_after_a_round()
    growth = f"{second[0] - first[0]:,} more bytes in {second[1] - first[1]} more allocations"
    require(second <= first, f"compiling and running the same programs again left {growth}")


def concurrent_calls(subject: Subject) -> None:
    def call(pair: tuple[Case, Any], seed: int) -> None:
        case = _reseeded(pair[0], seed)
        require_right(subject, case, pair[1](*case.arguments), "among concurrent calls")

    with ThreadPoolExecutor(4) as threads:
        for pair in compiled_samples(subject, (65, 129)):
            list(threads.map(call, [pair] * 2 * subject.examples, range(2 * subject.examples)))


def concurrent_compiles(subject: Subject) -> None:
    def compile_and_run(rows: int) -> None:
        for case, run in compiled_samples(subject, (rows, 9)):
            require_right(subject, case, run(*case.arguments), "among concurrent compiles")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(compile_and_run, range(2, 6)))


def _whole_executables(subject: Subject) -> Iterator[tuple[Case, Executable]]:
    """Those samples that are one launch with the program's own signature."""
    for case, run in compiled_samples(subject):
        stages = run.stages(*case.function.parameter_types)
        if len(stages.partitions) == 1:
            (partition,) = stages.partitions
            yield Case(partition.graph, case.arguments), _executable(partition, stages.target)


def _executable(partition: Partition, target: Target) -> Executable:
    """The compile cache holds whole programs, so a bare executable has an entry of its own."""
    store = Store.open()
    if store is None or (sources := fingerprint(target)) is None:
        return partition.executable
    key = repr((target.producer, sources, print_module(partition.graph)))
    name = f"{digest_of(key.encode())}.executable"
    with contextlib.suppress(XlapyError, OSError), store.read(name) as file:
        return target.compiler.load_executable(container.read(file))
    with contextlib.suppress(UnsupportedError, OSError):
        store.write(name, pack(bytes(partition.executable.serialize())))
    return partition.executable


def _launch(
    subject: Subject, case: Case, executable: Executable, executor: StreamExecutor | None = None
) -> list[Array]:
    """Run on a stream behind slow uploads, in buffers that have guard bytes after them."""
    executor = executor or subject.backend.create_executor()
    transfers = subject.backend.create_transfer_manager()
    results = [result.type for result in case.function.results]
    inputs = [executor.acquire(transfers.byte_size(TensorType.of(x))) for x in case.arguments]
    constants = [transfers.upload(executor, array) for array in executable.constants]
    sizes = [*map(transfers.byte_size, results), executable.scratch_size]
    *outputs, scratch = written = [executor.acquire(size + _GUARD_BYTES) for size in sizes]
    for buffer in (*inputs, *written):
        executor.memset(buffer, _GUARD)
    stream = executor.create_stream()
    stream.enqueue(lambda: time.sleep(0.02))
    for array, buffer in zip(case.arguments, inputs):
        transfers.to_device_async(stream, array, buffer)
    buffers: list[DeviceBuffer] = [*inputs, *outputs, *constants, scratch]
    executable.execute_async(stream, buffers)
    arriving = [transfers.from_device_async(stream, *pair) for pair in zip(outputs, results)]
    arrays = [wait() for wait in arriving]
    stream.synchronize()
    stream.close()
    for buffer, size in zip(written, sizes):
        untouched = (read(executor, buffer, size + _GUARD_BYTES)[size:] == _GUARD).all()
        role = "scratch" if buffer is scratch else "output"
        require(untouched, f"a program wrote past the {size} bytes of its {role} buffer")
    for buffer in buffers:
        executor.release(buffer)
    return arrays


def launch_order_and_bounds(subject: Subject) -> None:
    for case, executable in _whole_executables(subject):
        require_right(subject, case, _launch(subject, case, executable), "behind slow uploads")


def serialisation(subject: Subject) -> None:
    for case, executable in _whole_executables(subject):
        loaded = subject.backend.create_compiler().load_executable(executable.serialize())
        require_right(subject, case, _launch(subject, case, loaded), "once saved and loaded")


def load_step(subject: Subject) -> None:
    """Loading may be repeated and concurrent, and ties an executable to no one device."""
    for case, executable in _whole_executables(subject):
        if type(executable).load_on is Executable.load_on:
            raise UnsupportedError("its code needs no building on a device: see Executable.load_on")
        first, second = (subject.backend.create_executor() for _ in range(2))
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(executable.load_on, [first] * 3))
        require_right(subject, case, _launch(subject, case, executable, first), "once loaded")
        executable.load_on(second)
        for executor in (second, first):
            outputs = _launch(subject, case, executable, executor)
            require_right(subject, case, outputs, "once loaded for a second executor")


def infeed_and_outfeed(subject: Subject) -> None:
    element, build = subject.element, Builder()
    types = TensorType((5,), element), TensorType((), element)
    token = build.apply(ops.AfterAll())
    for _ in range(2):
        vector, scalar, token = build.apply_all(ops.Infeed(types), token)
        token = build.apply(ops.Outfeed(), build.add(vector, vector), scalar, token)
    run = xlapy.compile(build.finish(scalar), subject.backend, False)

    @subject.for_all(st.lists(st.integers(-60, 60), min_size=4, max_size=4, unique=True))
    def first_in_first_out(numbers: list[int]) -> None:
        staging = np.empty(5, element.dtype)
        for number in numbers:
            staging.fill(number)  # The feed must have taken a copy.
            run.infeed(staging, np.array(-number, element.dtype))
        for _ in range(2):
            run()
        arrived = [[np.asarray(x).tolist() for x in run.outfeed(timeout=30)] for _ in numbers]
        require(arrived == [[[2 * n] * 5, -n] for n in numbers], f"the outfeed held {arrived}")
