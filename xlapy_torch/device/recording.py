"""Gathers the ops on the device's tensors, and runs them as one program when a value is needed."""

from __future__ import annotations

import contextlib
import signal
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from xlapy.errors import CheckError, UnsupportedError, XlapyError
from xlapy.ir import Array
from xlapy.runtime.device import DeviceArray
from xlapy.threads import fork_safe
from xlapy_torch.device import internals, views
from xlapy_torch.device.layouts import Layout, flat
from xlapy_torch.device.programs import Programs, StepError
from xlapy_torch.device.steps import FAR_POSITION, POSITION, Blank, Given, Step, simple_step
from xlapy_torch.device.trimming import Entry, Output
from xlapy_torch.reporting import TorchCheckError

#: A recording with so many steps, or that holds so many uploaded bytes, is cut soon.
MAX_STEPS, MAX_UPLOADED = 4096, 256 << 20


class Memory:
    """What a storage holds. Its views share it, and it dies with the last of them."""

    __slots__ = ("__weakref__", "array", "layout", "slot")

    def __init__(self, layout: Layout) -> None:
        #: That of its value. It is dense, and whatever lies past it is unwritten.
        self.layout = layout
        #: The value before the recording: None if unwritten, or the error that it was lost to.
        self.array: DeviceArray | Exception | None = None
        #: The present value, if the recording has used or changed it.
        self.slot: int | None = None


#: The slot and the layout that each memory is to have. With no slot, it keeps its array.
_States: TypeAlias = dict[Memory, tuple[int | None, Layout]]


def allocate(layout: Layout) -> tuple[torch.Tensor, Memory]:
    tensor, storage = internals.new_tensor(layout.dtype, layout.shape, nbytes := layout.nbytes)
    if tensor.stride() != layout.strides:
        internals.set_view(tensor, storage, 0, layout.shape, layout.strides)
        layout = layout if layout.is_dense else flat(layout.dtype, nbytes)
    storage.memory = memory = Memory(layout)
    return tensor, memory


def memory_of(tensor: torch.Tensor) -> Memory:
    return tensor.untyped_storage().memory  # type: ignore[no-any-return]


class Recorder:
    """There is one for the process. Hold `lock` from an op's first read to its last write."""

    programs: Programs

    def __init__(self) -> None:
        self.lock = fork_safe(threading.RLock())
        #: Set during an optimiser's step, whose numbers are sure to change.
        self.numbers_vary = False
        #: The error of a run that nobody was waiting for.
        self._failure: Exception | None = None
        #: The steps before which long recordings are cut.
        self._cut_points: weakref.WeakSet[Step] = weakref.WeakSet()
        self._start()

    def _start(self) -> None:
        self._entries: list[Entry] = []
        self._slot_count = self._uploaded = 0
        self._given: dict[int, Any] = {}
        #: Each change of a memory's slot, with the slot and the layout that it had before.
        self._changes: list[tuple[weakref.ref[Memory], int | None, Layout]] = []
        self._has_backward = self._seeks_cut = False

    def add(self, step: Step, operands: Iterable[int] = ()) -> int:
        """The slot of its first result."""
        entry, first = (step, tuple(operands)), self._slot_count
        # Ctrl-C strikes as a call returns. In this order it cannot come between the two changes.
        self._slot_count += step.result_count
        self._entries.append(entry)
        return first

    def number(self, step: Step, value: Any) -> int:
        slot = self.add(step)
        self._given[slot] = value
        return slot

    def given(self, array: DeviceArray, dtype: torch.dtype) -> int:
        return self.number(simple_step(Given(dtype), array.shape), array)

    def upload(self, array: Array) -> DeviceArray:
        if self._entries:
            self._uploaded += array.nbytes
        return self.programs.device.put(array)

    def read(self, memory: Memory, view: Layout) -> int:
        slot, base = memory.slot, memory.layout
        if slot is not None and view == base:
            return slot
        if not view.size or (slot is None and memory.array is None):
            return self.add(simple_step(Blank(view.dtype), view.shape))
        slot = self._value(memory)
        if view == base:
            return slot
        if recast := views.recast(base, view):
            slot, base = self.add(recast[0], [slot]), recast[1]
        return self._access(views.access(base, view), slot)

    def write(self, memory: Memory, view: Layout, slot: int) -> None:
        base = memory.layout
        if view == base or views.covers(base, view):
            self.assign(memory, slot, view)
        elif view.size:
            if view.dtype == torch.bool != base.dtype:
                # As booleans, the other bytes would lose their values.
                slot, view = self.add(views.AS_BYTES, [slot]), view._replace(dtype=torch.uint8)
            whole = self._value(memory)
            if recast := views.recast(base, view):
                whole, base = self.add(recast[0], [whole]), recast[1]
            access = views.access(base, view, writes=True)
            self.assign(memory, self._access(access, whole, slot), base)

    def assign(self, memory: Memory, slot: int, layout: Layout) -> None:
        self._changes.append((weakref.ref(memory), memory.slot, memory.layout))
        memory.slot, memory.layout = slot, layout

    def _access(self, access: views.Access, *operands: int) -> int:
        step = POSITION if max(access.positions, default=0) < 2**31 else FAR_POSITION
        positions = [self.number(step, each) for each in access.positions]
        return self.add(access.step, [*operands, *positions])

    def _value(self, memory: Memory) -> int:
        if memory.slot is not None:
            return memory.slot
        array, layout = self._array(memory), memory.layout
        if array is None:
            return self.add(simple_step(Blank(layout.dtype), layout.shape))
        if array.device is not self.programs.device:  # Or each program would copy it again.
            array = memory.array = self.upload(array.numpy())
        self.assign(memory, slot := self.given(array, layout.dtype), layout)
        return slot

    def _array(self, memory: Memory) -> DeviceArray | None:
        if isinstance(memory.array, Exception):
            self.raise_failure()
            raise _copy(memory.array)
        return memory.array

    def fetch(self, memory: Memory) -> DeviceArray | None:
        """Its value, now. None if nothing has written it."""
        with self.lock:
            if memory.slot is not None and memory.slot not in self._given:
                self.flush()
            self.raise_failure()
            return self._array(memory) if memory.slot is None else self._given[memory.slot]

    def cut_before(self, step: Step) -> None:
        """Flush if this is a good place: one that the next pass of the user's loop has too."""
        if internals.backward_pass() >= 0:
            self._has_backward = True
        elif self._has_backward:
            self.flush()
        fullness = max(len(self._entries) / MAX_STEPS, self._uploaded / MAX_UPLOADED)
        if fullness < 1:
            return
        if not self._seeks_cut:
            self._seeks_cut = True
            steps = (x for x, _ in self._entries[len(self._entries) // 2 :])
            counts = Counter(x for x in steps if x.place)
            if self._cut_points.isdisjoint(counts):
                # The rarest that repeats is the likeliest to come just once in each pass.
                repeated = [each for each, count in counts.items() if count > 1]
                self._cut_points.add(min(repeated, key=counts.__getitem__, default=step))
        if step in self._cut_points or fullness >= 2:
            self.flush()

    def synchronize(self) -> None:
        with self.lock:
            self.flush()
            self.raise_failure()

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise _copy(failure)

    def flush(self, programs: Programs | None = None) -> None:
        """Run the recording. If a step fails, whatever does not depend on it still runs."""
        if not self._entries:
            return
        memories = (reference() for reference, _, _ in self._changes)
        states: _States = {x: (x.slot, x.layout) for x in memories if x and x.slot is not None}
        entries, lost, failure = self._entries, set[int](), None
        with _interrupt_deferred():
            while True:
                try:
                    arrays = self._run(programs or self.programs, entries, states)
                    break
                except Exception as error:
                    failure = failure or _explained(error, entries)
                    failed = error.index if isinstance(error, StepError) else None
                    entries = self._without(entries, failed, lost)
                    self._undo(states, lost)
            for memory, (slot, layout) in states.items():
                if slot is not None:
                    memory.array = arrays[slot]
                elif memory.array is None:
                    memory.array = failure
                memory.slot, memory.layout = None, layout
            self._failure = self._failure or failure
            self._start()

    def _run(
        self, programs: Programs, entries: Sequence[Entry], states: _States
    ) -> dict[int, DeviceArray]:
        """The array of each slot that a memory has."""
        slots = {id(array): slot for slot, array in self._given.items()}
        outputs = [
            Output(slot, slots.get(id(memory.array)))
            for memory, (slot, _) in states.items()
            if slot is not None and slot not in self._given
        ]
        arrays = programs.run(entries, self._given, outputs, numbers_vary=self.numbers_vary)
        return self._given | {output.slot: array for output, array in zip(outputs, arrays)}

    def _without(self, entries: Sequence[Entry], failed: int | None, lost: set[int]) -> list[Entry]:
        """Adds to `lost` the slots that depend on a step, or on any, and drops their assertions."""
        kept, end = [], 0
        for index, (step, operands) in enumerate(entries):
            slots, end = range(end, end + step.result_count), end + step.result_count
            is_lost = failed in (None, index) or not lost.isdisjoint(operands)
            if is_lost:
                lost.update(x for x in slots if x not in self._given)
            if slots or not is_lost:
                kept.append((step, operands))
        return kept

    def _undo(self, states: _States, lost: set[int]) -> None:
        """Each memory goes back to its last value that is not lost."""
        for reference, slot, layout in reversed(self._changes):
            if (memory := reference()) in states and states[memory][0] in lost:
                states[memory] = slot, layout


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Ctrl-C waits, unless it comes twice: a run may have used up the tensors' old values."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
        yield
        return
    was_pressed = False

    def put_off(*_: Any) -> None:
        nonlocal was_pressed
        was_pressed = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, put_off)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if was_pressed:
        raise KeyboardInterrupt


def _explained(error: Exception, entries: Sequence[Entry]) -> Exception:
    if not isinstance(error, StepError):
        return _copy(error)
    name, cause = entries[error.index][0].form.name, error.__cause__
    if isinstance(cause, CheckError):
        return TorchCheckError(cause.message, cause.value, name)
    kind = UnsupportedError if isinstance(cause, UnsupportedError) else XlapyError
    explained = kind(f"{name}: {cause}")
    if not isinstance(cause, XlapyError):
        explained.__cause__ = cause
    return explained


def _copy(error: Exception) -> Exception:
    """With no traceback, whose frames would keep tensors alive."""
    copied = type(error).__new__(type(error))
    copied.args, copied.__cause__ = error.args, error.__cause__
    vars(copied).update(vars(error))
    return copied


recorder = Recorder()
