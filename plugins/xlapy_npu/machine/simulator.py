"""Runs a program: the queues, the semaphores, the DRAM bus and the count of cycles."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from attrs import define, field, frozen

from xlapy_npu.machine import dma
from xlapy_npu.machine.assembly import show
from xlapy_npu.machine.config import BURST, QUEUE_DEPTH, SEMAPHORES, Config
from xlapy_npu.machine.control import ControlCore
from xlapy_npu.machine.encoding import decode
from xlapy_npu.machine.faults import FaultError
from xlapy_npu.machine.functions import Array
from xlapy_npu.machine.isa import ENGINE_OF, ENGINES, Instruction
from xlapy_npu.machine.memory import Memory
from xlapy_npu.machine.units import MatrixUnit, VectorUnit

_Clock = tuple[int, ...]
_decode = lru_cache(maxsize=32)(decode)


@frozen
class Activity:
    """The time for which one instruction kept its engine busy."""

    engine: str
    position: int
    opcode: str
    start: int
    cycles: int


@frozen
class Run:
    cycles: int
    #: By engine.
    busy_cycles: Mapping[str, int]
    #: The cycles that the products would take with every cell of the matrix unit in use.
    matrix_peak_cycles: float
    #: Over the bus, by the load and by the store engine.
    bytes_moved: Mapping[str, int]
    #: Empty unless asked for.
    activities: Sequence[Activity]


def simulate(
    config: Config,
    binary: bytes,
    dram: Array,
    windows: Sequence[tuple[int, int]],
    trace: bool = False,
    poll: Callable[[], None] = lambda: None,
) -> Run:
    """Run `binary` on the bytes `dram`, of which it sees each (address, size) in `windows`.

    `poll` is called whenever the control core reads data, as it does to decide on a loop. The host
    aborts the run by raising there.
    """
    code = _decode(binary)
    chip = _Chip(config, code, dram, windows, trace)
    try:
        with np.errstate(all="ignore"):
            return chip.run(poll)
    except FaultError as error:
        fault = error
    except (ArithmeticError, TypeError, ValueError) as error:
        fault = FaultError("illegal instruction", str(error))
    if fault.position is None:
        fault.position = chip.core.position if chip.current is None else chip.current
    fault.instruction = show(code[fault.position]) if code else ""
    raise fault


class _Entry(NamedTuple):
    opcode: str
    operands: tuple[Any, ...]
    position: int
    issued: int
    #: What the control core knew to be over when it issued this.
    known: _Clock


@define
class _Engine:
    name: str
    number: int
    queue: deque[_Entry] = field(factory=deque)
    clock: _Clock = (0,) * len(ENGINES)
    #: The last of the control core's clocks that it learned.
    told: _Clock = ()
    #: When it can take its next instruction, and when all that it has taken is complete.
    free: int = 0
    done: int = 0
    busy: int = 0

    def learn(self, known: _Clock) -> None:
        self.clock = tuple(map(max, self.clock, known))

    def tick(self) -> None:
        at = self.number
        self.clock = (*self.clock[:at], self.clock[at] + 1, *self.clock[at + 1 :])


@define
class _Semaphore:
    owner: str | None = None
    #: The time and the signaller's clock, for each signal so far.
    signals: list[tuple[int, _Clock]] = field(factory=list)


class _Chip:
    def __init__(
        self,
        config: Config,
        code: Sequence[Instruction],
        dram: Array,
        windows: Sequence[tuple[int, int]],
        trace: bool,
    ) -> None:
        self.config, self.core = config, ControlCore(code)
        # Whatever a program reads before it writes should not look like a plausible zero.
        self.memory = memory = Memory(np.full(config.scratchpad, 0x7F, np.uint8), dram, windows)
        self.engines = {name: _Engine(name, number) for number, name in enumerate(ENGINES)}
        *self.workers, self.control = self.engines.values()
        self.semaphores = [_Semaphore() for _ in range(SEMAPHORES)]
        vector, self.matrix = VectorUnit(config, memory), MatrixUnit(config, memory)
        self.units: dict[str, Callable[..., int]] = {
            "load": partial(dma.load, memory),
            "store": partial(dma.store, memory),
            "map": vector.map,
            "iota": vector.iota,
            "fold": vector.fold,
            "matmul": self.matrix.matmul,
            "drain": self.matrix.drain,
        }
        self.bus_free = 0
        self.bytes_moved = {"load": 0, "store": 0}
        self.activities: list[Activity] | None = [] if trace else None
        #: The position of the instruction that an engine is carrying out, if any.
        self.current: int | None = None

    def run(self, poll: Callable[[], None]) -> Run:
        core, control = self.core, self.control
        for opcode, operands in core.issue():
            if opcode == "halt":
                break
            if opcode == "read":
                poll()
                control.tick()
                self.memory.enter(control.number, control.clock, core.position)
                core.registers[operands[0]] = int(self.memory.view(operands[1], ()))
                continue
            engine = self.engines[ENGINE_OF.get(opcode) or operands[0]]
            while len(engine.queue) == QUEUE_DEPTH:
                leaves = max(engine.free, engine.queue[0].issued)
                self._step()
                if len(engine.queue) < QUEUE_DEPTH:
                    core.time = max(core.time, leaves)
            engine.queue.append(_Entry(opcode, operands, core.position, core.time, control.clock))
            if engine is control:
                self._stall()
        self._halt()
        busy = {each.name: each.busy for each in self.workers}
        peak = self.matrix.peak_cycles
        return Run(core.time, busy, peak, self.bytes_moved, self.activities or ())

    def _stall(self) -> None:
        """The control core signals or waits itself."""
        control = self.control
        while self._is_blocked(control):
            self._step()
        self._execute(control)
        self.core.time = control.free
        if not any(each.queue for each in self.workers) and not self._unawaited():
            self.memory.forget()

    def _unawaited(self) -> list[_Engine]:
        known = self.control.clock
        return [each for each in self.workers if each.clock[each.number] > known[each.number]]

    def _halt(self) -> None:
        while any(each.queue for each in self.workers):
            self._step()
        for engine in self._unawaited():
            detail = f"the host may go on while the {engine.name} engine is still at work"
            raise FaultError("race", detail)

    def _is_blocked(self, engine: _Engine) -> bool:
        entry = engine.queue[0]
        if entry.opcode != "wait":
            return False
        return bool(len(self.semaphores[entry.operands[1]].signals) < entry.operands[2])

    def _step(self) -> None:
        """Carry out the instruction that can start soonest, so the bus is taken in time order."""
        chosen, soonest = None, 0
        for engine in self.workers:
            if engine.queue and not self._is_blocked(engine):
                start = max(engine.free, engine.queue[0].issued)
                if chosen is None or start < soonest:
                    chosen, soonest = engine, start
        if chosen is None:
            raise self._deadlock()
        self._execute(chosen)

    def _deadlock(self) -> FaultError:
        stuck = [each.queue[0] for each in self.engines.values() if each.queue]
        waits = (
            f"{engine} waits at instruction {position} for semaphore {number} to go from "
            f"{len(self.semaphores[number].signals)} to {value}"
            for _, (engine, number, value), position, *_ in stuck
        )
        return FaultError("deadlock", "; ".join(waits), stuck[0].position)

    def _execute(self, engine: _Engine) -> None:
        entry = engine.queue.popleft()
        self.current = entry.position
        if entry.known is not engine.told:
            engine.told = entry.known
            engine.learn(entry.known)
        engine.free = max(engine.free, entry.issued)
        if entry.opcode == "signal":
            self._signal(engine, self.semaphores[entry.operands[1]])
        elif entry.opcode != "wait":
            self._work(engine, entry)
        elif (value := entry.operands[2]) > 0:
            time, known = self.semaphores[entry.operands[1]].signals[value - 1]
            engine.free = max(engine.free, time)
            engine.learn(known)
        self.current = None

    def _signal(self, engine: _Engine, semaphore: _Semaphore) -> None:
        # With two signallers, what a count proves would depend on which was quicker.
        if semaphore.owner not in (None, engine.name):
            raise FaultError("race", f"the {semaphore.owner} engine signals this semaphore too")
        semaphore.owner = engine.name
        semaphore.signals.append((max(engine.free, engine.done), engine.clock))

    def _work(self, engine: _Engine, entry: _Entry) -> None:
        engine.tick()
        self.memory.enter(engine.number, engine.clock, entry.position)
        cycles, start, latency = self.units[entry.opcode](*entry.operands), engine.free, 0
        if self.config.serial:
            start = max(start, *[each.done for each in self.workers])
        if engine.name in self.bytes_moved:
            moved = cycles * BURST
            self.bytes_moved[engine.name] += moved
            cycles, latency = -(-moved // self.config.bandwidth), self.config.latency
            start = max(start, self.bus_free)
            self.bus_free = start + cycles
        engine.free, engine.done = start + cycles, start + cycles + latency
        engine.busy += cycles
        if self.activities is not None:
            activity = Activity(engine.name, entry.position, entry.opcode, start, cycles)
            self.activities.append(activity)
