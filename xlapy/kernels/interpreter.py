"""Runs a kernel or a routine with NumPy, and reports what real hardware would let pass.

Many tasks and all their threads take each statement together. A register is an array with a row
for each thread, or one row if all agree, and a column for each lane.

A schedule may round a tile up and load lanes that nobody wrote. So such a load only marks what it
gives, the mark follows the value, and the fault is a marked result, address or condition.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import reduce
from typing import NoReturn

import numpy as np
from attrs import define, evolve

from xlapy.errors import XlapyError
from xlapy.ir import Array, element_type, ops
from xlapy.kernels import routine as loops
from xlapy.kernels.kernel import Kernel, Read, Write
from xlapy.kernels.printer import RoutineText
from xlapy.kernels.races import AccessLog, Party
from xlapy.kernels.reductions import each_point, fold_in_order
from xlapy.kernels.routine import Memory, Register, Routine, Statement, Variable, all_statements
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import Span
from xlapy.kernels.writer import Writer

#: Tasks run together until their threads and elements of local memory come to this many.
_BATCH = 1 << 18
#: A mark is 0 on a sound value, and otherwise `line * _PLACES + place` of the load that made it.
_PLACES = 1 << 40
#: In place of a mark, on an element that nothing has been stored in.
_UNWRITTEN = -1

_Access = loops.Load | loops.Store | loops.LoadFragment


class RoutineError(XlapyError):
    """A routine broke a rule. The message gives the line of `print_routine`, and the place."""


def interpret_routine(
    routine: Routine, operands: Sequence[Array], *, unwritten: Collection[int] = ()
) -> None:
    """Run every task on `operands`, which are dense arrays and are changed in place.

    It raises a `RoutineError` for an access that is out of bounds or less aligned than it claims,
    a use of unwritten memory, a race, and a barrier that only some threads reach. Local memory
    starts unwritten, as do the operands whose numbers are in `unwritten`.
    """
    if len(operands) != len(routine.operands):
        raise XlapyError(f"the routine has {len(routine.operands)} operands, not {len(operands)}")
    interpreter = _Interpreter(routine)
    interpreter.bind(operands, unwritten)
    task_size = routine.threads + sum(each.size for each in routine.local_memories)
    batch = max(_BATCH // task_size, 1)
    with np.errstate(all="ignore"):
        for first in range(0, routine.tasks, batch):
            interpreter.run(range(first, min(first + batch, routine.tasks)))


def interpret_kernel(
    kernel: Kernel, operands: Sequence[Array], *, unwritten: Collection[int] = ()
) -> None:
    """`interpret_routine` on the plainest schedule: a task for each point, in row-major order.

    Each task walks the ordered axes, if there are any.
    """
    free, ordered = (
        Span.of([axis for axis in kernel.axes if axis.ordered == wanted], kernel.expressions)
        for wanted in (False, True)
    )
    memories = [Memory(element_type(x.dtype), x.size, x.itemsize) for x in operands]
    for access in (each for each in kernel.expressions if isinstance(each, Read | Write)):
        if access.operand >= len(operands) or memories[access.operand].element != access.element:
            raise XlapyError(
                f"the kernel needs an array of {access.element} as operand {access.operand}"
            )
    writer = Writer(memories, free.extent)
    for point in each_point(Scope(writer, fold_in_order).bind(free.at(writer.task)), ordered):
        point.write(kernel.writes)
    interpret_routine(writer.finish(), operands, unwritten=unwritten)


@define
class _Cells:
    """A memory's elements, with their history. A local one has a copy for each task."""

    values: Array
    is_local: bool
    #: These are None for a memory that needs no watching.
    marks: Array | None = None
    logs: tuple[AccessLog, AccessLog] | None = None


class _Interpreter:
    def __init__(self, routine: Routine) -> None:
        self.routine, self.text = routine, RoutineText(routine)
        self.memories: dict[Memory, _Cells] = {}
        self.values: dict[Register | Variable, Array] = {}
        self.marks: dict[Register | Variable, Array] = {}

    def bind(self, operands: Sequence[Array], unwritten: Collection[int]) -> None:
        stores = (x for x in all_statements(self.routine.body) if isinstance(x, loops.Store))
        stored = {each.address.memory for each in stores}
        # An output that takes over an input's array shares its history.
        sharers: dict[tuple[int, int, int], list[int]] = {}
        for number, (memory, array) in enumerate(zip(self.routine.operands, operands)):
            itemsize = memory.element.itemsize
            nbytes = memory.size * itemsize
            if array.nbytes < nbytes or not array.flags.c_contiguous:
                raise XlapyError(f"operand {number} must be a dense array of {nbytes} bytes")
            # A schedule may see bytes as words, so bytes may stand for any type.
            if array.dtype != memory.element.dtype and array.itemsize > 1:
                raise XlapyError(f"operand {number} must hold {memory.element}, not {array.dtype}")
            if memory in stored and not array.flags.writeable:
                raise XlapyError(f"operand {number} is stored to, but its array is read-only")
            values = array.reshape(-1).view(np.uint8)[:nbytes].view(memory.element.dtype)
            self.memories[memory] = _Cells(values, is_local=False)
            sharers.setdefault((array.ctypes.data, memory.size, itemsize), []).append(number)
        for (_, size, _), numbers in sharers.items():
            memories = [self.routine.operands[number] for number in numbers]
            marks = np.full(size, _UNWRITTEN) if all(n in unwritten for n in numbers) else None
            logs = self._new_logs(size) if stored.intersection(memories) else None
            for memory in memories:
                self.memories[memory] = evolve(self.memories[memory], marks=marks, logs=logs)

    def _new_logs(self, size: int) -> tuple[AccessLog, AccessLog]:
        lines = len(self.text.lines)
        return AccessLog(size, lines), AccessLog(size, lines)

    def run(self, tasks: range) -> None:
        routine = self.routine
        self.first_task = tasks.start
        #: For each row: its task among these, its thread, and the barriers that it has passed.
        self.tasks, self.threads = np.divmod(
            np.arange(len(tasks) * routine.threads), routine.threads
        )
        self.phases = np.zeros_like(self.tasks)
        self.values, self.marks = {}, {}
        for register, numbers in (
            (routine.task, self.tasks + tasks.start),
            (routine.thread, self.threads),
        ):
            self.values[register] = numbers.astype(register.element.dtype)[:, None]
        for memory in routine.local_memories:
            size = len(tasks) * memory.size
            values, marks = np.zeros(size, memory.element.dtype), np.full(size, _UNWRITTEN)
            self.memories[memory] = _Cells(values, True, marks, self._new_logs(size))
        self._block(routine.body, np.ones((len(self.tasks), 1), bool))

    def _block(self, body: Sequence[Statement], active: Array) -> None:
        for each in body:
            self.statement = each
            match each:
                case loops.Calculate():
                    self._calculate(each)
                case loops.Load():
                    self._load(each, active)
                case loops.Get():
                    self._define(
                        each.result, self._value(each.variable), self.marks.get(each.variable)
                    )
                case loops.Set():
                    self._set(each, active)
                case loops.Shuffle():
                    self._shuffle(each)
                case loops.Store():
                    self._store(each, active)
                case loops.LaneNumbers():
                    self._define(each.result, np.arange(each.result.lanes, dtype=np.int32)[None])
                case loops.For():
                    self._loop(each, active)
                case loops.If():
                    if (taken := active & self._sound(each.condition, active, "condition")).any():
                        self._block(each.body, taken)
                case loops.Barrier():
                    self._barrier(active)
                case loops.Exchange():
                    self._exchange(each, active)
                case loops.MultiplyAccumulate():
                    self._multiply_accumulate(each, active)
                case loops.LoadFragment():
                    self._load(each, active)

    # Values

    def _value(self, name: Register | Variable) -> Array:
        if name not in self.values:
            if not isinstance(name, Register) or name.constant is None:
                self._fail(None, f"{self.text.name(name)} has no value yet")
            self.values[name] = np.full((1, name.lanes), name.constant, name.element.dtype)
        return self.values[name]

    def _marks(self, name: Register | Variable) -> Array:
        return self.marks[name] if name in self.marks else np.zeros((1, name.lanes), np.int64)

    def _define(self, name: Register | Variable, value: Array, marks: Array | None = None) -> None:
        self.values[name] = value
        if marks is not None and marks.any():
            self.marks[name] = marks
        else:
            self.marks.pop(name, None)

    def _is_marked(self, *names: Register | Variable) -> bool:
        return bool(self.marks) and any(name in self.marks for name in names)

    def _sound(self, register: Register, used: Array, role: str) -> Array:
        """The register's value, which must not come from unwritten memory where it is `used`."""
        if register in self.marks and (marks := self.marks[register] * used).any():
            row, lane = np.argwhere(marks)[0]
            line, place = divmod(int(marks[row, lane]), _PLACES)
            load = next(x for x, number in self.text.numbers.items() if number == line)
            assert isinstance(load, loops.Load | loops.LoadFragment)
            element = f"{self.text.memories[load.address.memory]}[{place}]"
            origin = f"{self._quote(line)} read {element} before anything wrote it"
            self._fail(row, f"unwritten memory: {origin}, and the {role} here depends on that")
        return self._value(register)

    def _calculate(self, each: loops.Calculate) -> None:
        op, operands = each.op, [self._value(operand) for operand in each.operands]
        assert isinstance(op, ops.Elementwise)
        marks = None
        if self._is_marked(*each.operands):
            sources = [self._marks(operand) for operand in each.operands]
            if isinstance(op, ops.Select):
                sources = [sources[0], np.where(operands[0], *sources[1:])]
            marks = reduce(np.maximum, sources)
        # Most statements are these, on types that need none of `evaluate`'s conversions.
        is_plain = isinstance(op, ops.Add | ops.Multiply) and each.result.element.bits >= 32
        self._define(each.result, (op.formula if is_plain else op.evaluate)(*operands), marks)

    def _shuffle(self, each: loops.Shuffle) -> None:
        def pick(sources: Sequence[Array]) -> Array:
            joined = np.hstack(np.broadcast_arrays(*sources)) if sources[1:] else sources[0]
            return joined.take(each.picks, axis=1, mode="wrap")

        marked = self._is_marked(*each.sources)
        marks = pick([self._marks(source) for source in each.sources]) if marked else None
        self._define(each.result, pick([self._value(source) for source in each.sources]), marks)

    def _set(self, each: loops.Set, active: Array) -> None:
        variable, value, marks = each.variable, self._value(each.value), None
        if self._is_marked(variable, each.value):
            marks = np.where(active, self._marks(each.value), self._marks(variable))
        self._define(variable, np.where(active, value, self.values.get(variable, value)), marks)

    # Threads that work together

    def _by_team(self, value: Array, threads: int) -> Array:
        """A register as [team, thread, lane], where a team is the threads that run a unit."""
        rows = np.broadcast_to(value, (len(self.tasks), value.shape[1]))
        return rows.reshape(-1, threads, value.shape[1])

    def _require_whole_teams(self, threads: int, active: Array) -> None:
        if self.routine.threads % threads:
            self._fail(None, f"a task's threads do not make whole teams of {threads}")
        teams = self._by_team(active, threads)
        if (absent := teams.any(axis=1, keepdims=True) & ~teams).any():
            self._fail(int(absent.argmax()), f"it skips what {threads} threads must do together")

    def _exchange(self, each: loops.Exchange, active: Array) -> None:
        self._require_whole_teams(2 * each.distance, active)
        partners = np.arange(len(self.tasks)) ^ each.distance
        parts = self._value(each.value), self._marks(each.value)
        self._define(each.result, *[self._by_team(part, 1)[partners, 0] for part in parts])

    def _multiply_accumulate(self, each: loops.MultiplyAccumulate, active: Array) -> None:
        unit, operands, lanes = each.unit, (each.lhs, each.rhs, each.total), each.result.lanes
        self._require_whole_teams(unit.threads, active)
        value = unit.evaluate(*[self._by_team(self._value(x), unit.threads) for x in operands])
        marks = None
        if self._is_marked(*operands):
            lhs, rhs, marks = (self._by_team(self._marks(x), unit.threads) for x in operands)
            # A sum depends on one row of the left factor, and on one column of the right.
            factors = (lhs, unit.lhs_layout), (rhs, unit.rhs_layout)
            for (factor, layout), lines in zip(factors, unit.total_layout.places):
                meets = lines[:, :, None, None] == layout.places[0]
                marks = np.maximum(marks, (factor[:, None, None] * meets).max(axis=(-2, -1)))
            marks = marks.reshape(-1, lanes)
        self._define(each.result, value.reshape(-1, lanes), marks)

    def _fragment_offsets(self, load: loops.LoadFragment, active: Array) -> Array:
        """How far from the matrix's first element each thread's lanes lie."""
        threads, address = load.layout.thread_count, load.address
        self._require_whole_teams(threads, active)
        corners = self._by_team(self._value(address.offset) * active, threads)
        if (differs := corners != corners[:, :1]).any():
            self._fail(int(differs.argmax()), f"the {threads} threads must give one address")
        if load.pitch * address.memory.element.itemsize % address.alignment:
            self._fail(None, f"misaligned: lines are {load.pitch} elements apart")
        lines, along = load.layout.places[::-1] if load.transposed else load.layout.places
        return np.asarray((lines * load.pitch + along)[self.threads % threads])

    # Control flow

    def _loop(self, loop: loops.For, active: Array) -> None:
        counter, stop = (self._sound(each, active, "bound") for each in (loop.start, loop.stop))
        while (active := active & (counter < stop)).any():
            self.values[loop.counter] = counter
            self._block(loop.body, active)
            counter = counter + 1

    def _barrier(self, active: Array) -> None:
        by_task = active.reshape(-1, self.routine.threads)
        if (absent := by_task.any(axis=1, keepdims=True) & ~by_task).any():
            self._fail(int(absent.argmax()), "it skips a barrier at which other threads wait")
        self.phases += active[:, 0]

    # Memory

    def _load(self, load: loops.Load | loops.LoadFragment, active: Array) -> None:
        memory, used, places, cells = self._access(load, load.result.lanes, active)
        value, marks = np.zeros(used.shape, memory.values.dtype), None
        value[used] = memory.values[cells]
        if memory.marks is not None and (found := memory.marks[cells]).any():
            marks, own = np.zeros(used.shape, np.int64), self.text.numbers[load] * _PLACES + places
            marks[used] = np.where(found == _UNWRITTEN, own, found)
        self._define(load.result, value, marks)

    def _store(self, store: loops.Store, active: Array) -> None:
        memory, used, _, cells = self._access(store, store.value.lanes, active)
        if not memory.is_local:
            self._sound(store.value, used, "stored value")
        memory.values[cells] = _at(self._value(store.value), used)
        if memory.marks is not None:
            memory.marks[cells] = (
                _at(self.marks[store.value], used) if store.value in self.marks else 0
            )

    def _access(
        self, access: _Access, lanes: int, active: Array
    ) -> tuple[_Cells, Array, Array, Array]:
        """Check it. Gives the memory, the lanes that touch it, and each one's place and cell."""
        address, size = access.address, access.address.memory.size
        if address.memory not in self.memories:
            self._fail(None, "the memory is neither an operand nor a local one of this routine")
        memory, name = self.memories[address.memory], self.text.memories[address.memory]
        used = active.repeat(lanes, axis=1)
        if address.mask:
            used &= self._sound(address.mask, active, "mask")
        rows, columns = used.nonzero()
        offsets = _at(self._sound(address.offset, used, "address"), used)
        starts = offsets.astype(np.int64) + address.shift
        if isinstance(access, loops.LoadFragment):
            places = starts + self._fragment_offsets(access, active)[used]
        else:
            places = starts if address.offset.lanes > 1 else starts + columns
        # A negative place is a huge unsigned one.
        if (outside := places.view(np.uint64) >= size).any():
            at = outside.argmax()
            self._fail(rows[at], f"out of bounds: {name}[{places[at]}], of {size} elements")
        itemsize = address.memory.element.itemsize
        if address.alignment > itemsize:
            known = np.gcd(starts * itemsize, address.memory.alignment)
            if (misaligned := known % address.alignment != 0).any():
                at = misaligned.argmax()
                self._fail(rows[at], f"misaligned: {name}[{starts[at]}] is aligned to {known[at]}")
        cells = self.tasks[rows] * size + places if memory.is_local else places
        if memory.logs:
            self._check_races(access, memory, rows, cells)
        return memory, used, places, cells

    def _check_races(self, access: _Access, memory: _Cells, rows: Array, cells: Array) -> None:
        assert memory.logs
        routine, (loads, stores), parties = self.routine, memory.logs, []
        if routine.tasks > 1 and not memory.is_local:
            parties.append(Party("task", routine.tasks, self.tasks[rows] + self.first_task, 0))
        if routine.threads > 1:
            parties.append(Party("thread", routine.threads, self.threads[rows], self.phases[rows]))
        is_store = isinstance(access, loops.Store)
        (stores if is_store else loads).record(cells, parties, self.text.numbers[access])
        for verb, log in [("stores", stores), ("loads", loads)][: 1 + is_store]:
            if rival := log.rival(cells, parties):
                target = access.address.memory
                element = f"{self.text.memories[target]}[{cells[rival.access] % target.size}]"
                other = f"{rival.kind} {rival.number} {verb} it on {self._quote(rival.line)}"
                unordered = ", with no barrier between" if rival.kind == "thread" else ""
                self._fail(rows[rival.access], f"race on {element}: {other}{unordered}")

    # Reports

    def _quote(self, line: int) -> str:
        return f"line {line} (`{self.text.lines[line - 1].strip()}`)"

    def _fail(self, row: int | None, problem: str) -> NoReturn:
        place = self._quote(self.text.numbers[self.statement])
        if row is not None:
            place += f", task {self.first_task + self.tasks[row]}"
            place += f", thread {self.threads[row]}" if self.routine.threads > 1 else ""
        raise RoutineError(f"{place}: {problem}")


def _at(value: Array, used: Array) -> Array:
    """The elements of a register in the lanes that are `used`, in row-major order."""
    if value.shape != used.shape:
        value, narrow = np.empty(used.shape, value.dtype), value
        value[...] = narrow
    return np.asarray(value[used])
