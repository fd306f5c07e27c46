"""Promises about allocation, raw copies and transfers."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from xlapy.backend import Backend, DeviceBuffer, HostBuffer, OutOfMemoryError, StreamExecutor
from xlapy.ir import ELEMENT_TYPES, F32, Array, ElementType, TensorType, TupleType
from xlapy_conformance.interface.properties import Subject, raises, require
from xlapy_conformance.strategies.values import Fill, make_tensor

_SIZES = (0, 1, 3, 63, 64, 65, 1000, 4096, 4097)
_PICK = st.integers(0, 7)
_SHAPES = ((), (0,), (3, 0), (1,), (2, 3), (4099,), (17, 33), (2, 3, 4, 5))
#: A device with no more memory than this is filled to the brim.
_FILLABLE_BYTES = 1 << 30


def read(executor: StreamExecutor, buffer: DeviceBuffer, size: int) -> Array:
    data = np.full(size, 0xEE, np.uint8)
    executor.copy_from_device(buffer, data)
    return data


class MemoryMachine(RuleBasedStateMachine):
    """Keeps a copy on the host of what every live buffer should hold."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self.executor = backend.create_executor()
        self.before = self.executor.memory_statistics()
        self.live: list[tuple[DeviceBuffer, Array]] = []
        self.random = np.random.default_rng(0)

    def pick(self, number: int) -> tuple[DeviceBuffer, Array]:
        return self.live[number % len(self.live)]

    @rule(size=st.sampled_from(_SIZES))
    def allocate(self, size: int) -> None:
        buffer = self.executor.acquire(size)
        require(buffer.size >= size, f"a buffer of {size} bytes has size {buffer.size}")
        contents = self.random.integers(256, size=buffer.size, dtype=np.uint8)
        self.live.append((buffer, contents))
        self.executor.copy_to_device(buffer, contents.copy())

    @precondition(lambda self: self.live)
    @rule(number=_PICK)
    def release(self, number: int) -> None:
        self.executor.release(self.live.pop(number % len(self.live))[0])

    @precondition(lambda self: self.live)
    @rule(number=_PICK, length=st.sampled_from(_SIZES))
    def write_start(self, number: int, length: int) -> None:
        buffer, contents = self.pick(number)
        data = self.random.integers(256, size=min(length, contents.size), dtype=np.uint8)
        contents[: data.size] = data
        self.executor.copy_to_device(buffer, data)
        data.fill(0)  # The copy is complete, so this must change nothing.

    @precondition(lambda self: self.live)
    @rule(number=_PICK, byte=st.integers(0, 255))
    def memset(self, number: int, byte: int) -> None:
        buffer, contents = self.pick(number)
        self.executor.memset(buffer, byte)
        contents.fill(byte)

    @precondition(lambda self: len(self.live) > 1)
    @rule(number=_PICK)
    def copy_on_device(self, number: int) -> None:
        source, target = sorted((self.pick(number), self.pick(number + 1)), key=lambda x: x[0].size)
        self.executor.copy_on_device(target[0], source[0])
        target[1][: source[1].size] = source[1]

    @invariant()
    def buffers_hold_what_was_written(self) -> None:
        for buffer, contents in self.live:
            same = np.array_equal(read(self.executor, buffer, contents.size), contents)
            require(same, f"a buffer of {buffer.size} bytes does not hold what was last written")

    @invariant()
    def freed_memory_is_returned(self) -> None:
        now = self.executor.memory_statistics()
        extra = now.live_allocations - self.before.live_allocations
        require(extra <= len(self.live), f"{extra} allocations are live, not {len(self.live)}")

    def teardown(self) -> None:
        for buffer, _ in self.live:
            self.executor.release(buffer)


def memory_operations(subject: Subject) -> None:
    # Each operation at each size first, since a short random walk leaves some out.
    for size in _SIZES:
        machine = MemoryMachine(subject.backend)
        for step in (
            partial(machine.allocate, size=size),
            partial(machine.allocate, size=size + 5),
            partial(machine.copy_on_device, number=0),
            partial(machine.write_start, number=1, length=size),
            partial(machine.memset, number=0, byte=0xC3),
            partial(machine.release, number=0),
        ):
            step()
            machine.buffers_hold_what_was_written()
            machine.freed_memory_is_returned()
        machine.teardown()
    subject.explore(MemoryMachine, shrink=True)


def alignment(subject: Subject) -> None:
    executor = subject.backend.create_executor()
    declared = executor.description.alignment
    require(
        declared > 0 and declared.bit_count() == 1, f"the alignment {declared} is no power of 2"
    )
    buffers = [executor.acquire(size) for size in _SIZES[1:] * 2]
    for buffer in buffers:
        # Any other handle is opaque.
        aligned = not isinstance(buffer, HostBuffer) or buffer.address % declared == 0
        require(aligned, f"a buffer of {buffer.size} bytes is not aligned to {declared}")
        executor.release(buffer)


def out_of_memory(subject: Subject) -> None:
    executor = subject.backend.create_executor()
    kept, contents = executor.acquire(100), np.arange(100, dtype=np.uint8)
    executor.copy_to_device(kept, contents)
    refused = raises(OutOfMemoryError, lambda: executor.allocate(1 << 60))
    require(refused, "allocating 2**60 bytes must raise OutOfMemoryError")
    capacity = executor.description.memory_bytes
    if capacity is not None and capacity <= _FILLABLE_BYTES:
        block = min(capacity // 8, _largest_allocation(executor) or capacity)
        first, second = (_fill(executor, block) for _ in range(2))
        require(
            0 < first <= second, f"{first} blocks fitted, but only {second} once they were freed"
        )
    require(np.array_equal(read(executor, kept, 100), contents), "running out changed a buffer")
    executor.release(executor.acquire(1000))
    executor.release(kept)


def _largest_allocation(executor: StreamExecutor) -> int | None:
    try:
        executor.deallocate(executor.allocate(1 << 60))
    except OutOfMemoryError as error:
        return error.largest
    return None


def _fill(executor: StreamExecutor, block: int) -> int:
    held: list[DeviceBuffer] = []
    with contextlib.suppress(OutOfMemoryError):
        while len(held) < 8:
            held.append(executor.acquire(block))
    for buffer in held:
        executor.release(buffer)
    return len(held)


def _require_same(given: Array, wanted: Array, how: str) -> None:
    type_ = TensorType.of(wanted)
    require(TensorType.of(given) == type_, f"{type_} came back {how} as {TensorType.of(given)}")
    require(given.tobytes() == wanted.tobytes(), f"{type_} came back {how} with other values")


def _device_elements(backend: Backend) -> list[ElementType]:
    declared = backend.capabilities.elements
    return [each for each in ELEMENT_TYPES.values() if declared is None or each in declared]


def transfer_round_trip(subject: Subject) -> None:
    """Every element type and each telling shape, so nothing is left to chance."""
    backend = subject.backend
    executor, transfers = backend.create_executor(), backend.create_transfer_manager()
    stream, limit = executor.create_stream(), backend.capabilities.max_rank
    for element in _device_elements(backend):
        for shape in (each for each in _SHAPES if limit is None or len(each) <= limit):
            first, second = (make_tensor(shape, element, Fill.EDGES, seed) for seed in (1, 2))
            type_, original = TensorType.of(first), first.copy()
            buffer = transfers.upload(executor, first)
            arrived = transfers.from_device(executor, buffer, type_)
            _require_same(arrived, original, "from the device")
            transfers.to_device_async(stream, second, buffer)
            _require_same(
                transfers.from_device_async(stream, buffer, type_)(), second, "on a stream"
            )
            _require_same(arrived, original, "and then changed with its buffer")
            _require_same(first, original, "changed by its own upload")
            executor.release(buffer)
    stream.close()


def tuple_round_trip(subject: Subject) -> None:
    backend = subject.backend
    executor, transfers = backend.create_executor(), backend.create_transfer_manager()
    elements = st.sampled_from(_device_elements(backend) or [F32])
    shapes = st.sampled_from(_SHAPES[:5])
    leaves = st.builds(make_tensor, shapes, elements, st.just(Fill.EDGES), st.integers(0, 9))

    def type_of(value: Any) -> Any:
        if isinstance(value, tuple):
            return TupleType(tuple(map(type_of, value)))
        return TensorType.of(value)

    def compare_and_release(given: Any, wanted: Any, held: Any) -> None:
        if isinstance(wanted, tuple):
            for members in zip(given, wanted, held, strict=True):
                compare_and_release(*members)
        else:
            _require_same(given, wanted, "in a tuple")
            executor.release(held)

    @subject.for_all(
        st.recursive(leaves, lambda x: st.lists(x, max_size=3).map(tuple), max_leaves=5)
    )
    def round_trip(value: Any) -> None:
        held = transfers.upload(executor, value)
        compare_and_release(transfers.download(executor, held, type_of(value)), value, held)
