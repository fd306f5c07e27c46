"""Carries out a plan: launches, transfers, feeds, callbacks and host-driven control flow."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from attrs import evolve, frozen

from xlapy.backend import BackendError, DeviceError, Feed, ProfileEvent
from xlapy.backend.errors import describe_exception
from xlapy.backend.host import check_result
from xlapy.compiler.program import CompiledProgram, Launch
from xlapy.compiler.settings import Settings
from xlapy.errors import XlapyError
from xlapy.ir import Array, Function, Node, Value, ops
from xlapy.passes.hidden import Hidden
from xlapy.runtime.device import Device, DeviceArray, shared_device
from xlapy.runtime.donation import consume, separate
from xlapy.runtime.hidden import RandomState, call_hiding, visible_results
from xlapy.runtime.launch import Launcher, StoppableLauncher
from xlapy.runtime.rendezvous import Process, Rendezvous
from xlapy.stopping import raise_if_stopped


@frozen
class Environment:
    """What a compiled model lends to each of its plans."""

    device: Device
    infeed: Feed
    outfeed: Feed
    settings: Settings
    random_state: RandomState
    #: Its number in a parallel run.
    process: int = 0

    @staticmethod
    def on(device: Device, settings: Settings, process: int = 0) -> Environment:
        create_feed = device.transfer_manager.create_feed
        infeed, outfeed = create_feed(device.executor), create_feed(device.executor)
        random_state = RandomState(settings.seed, process)
        return Environment(device, infeed, outfeed, settings, random_state, process)


class _Cell:
    """A value during one call. It moves to each device at most once, however often it is read."""

    __slots__ = ("_copies", "_is_constant", "held")

    def __init__(self, held: Array | DeviceArray | None, is_constant: bool = False) -> None:
        self.held = held
        self._is_constant = is_constant
        self._copies: dict[Device, DeviceArray] = {}

    def on(self, device: Device) -> DeviceArray:
        if isinstance(self.held, DeviceArray) and self.held.device is device:
            return self.held
        if device not in self._copies:
            move = device.constant if self._is_constant else device.share
            self._copies[device] = move(self.on_host())
        return self._copies[device]

    def on_host(self) -> Array:
        array = np.asarray(self.held).view()
        array.flags.writeable = False
        return array


_Cells: TypeAlias = Generator[Rendezvous, Any, list[_Cell]]


class _Trace:
    """Puts the events of successive launches on one time line."""

    def __init__(self, events: list[ProfileEvent]) -> None:
        self._events = events
        self._start = time.perf_counter()

    def run(self, launcher: Launcher, inputs: Sequence[DeviceArray]) -> tuple[DeviceArray, ...]:
        # A simulated device's clock may run ahead of the host's.
        ends = [event.start + event.duration for event in self._events[-1:]]
        offset = max([time.perf_counter() - self._start, *ends])
        fresh: list[ProfileEvent] = []
        outputs = launcher.run(inputs, fresh)
        fresh.sort(key=lambda event: event.start + event.duration)
        self._events += (evolve(event, start=event.start + offset) for event in fresh)
        return outputs


class Runner:
    """A compiled program on its devices. It may run on many threads at once."""

    def __init__(self, program: CompiledProgram, environment: Environment) -> None:
        self._plan, self._donated, self._environment = program.plan, program.donated, environment
        self._hidden = program.hidden
        self._launchers: dict[Node, Launcher] = {}
        self._constants: dict[Node, _Cell] = {}
        self._last_uses: dict[Node, list[Value]] = {}
        self._find_last_uses(program.plan)
        settings = environment.settings
        for node in program.plan.walk():
            if isinstance(node.op, Launch):
                device = environment.device
                if node.op.on_fallback and program.fallback:
                    device = shared_device(settings.fallback_backend(program.fallback.spec))
                kind = StoppableLauncher if node.op.takes_stop_flag else Launcher
                self._launchers[node] = kind(node, device, settings.poison_byte)
            elif isinstance(node.op, ops.Constant):
                self._constants[node] = _Cell(node.op.value, is_constant=True)
            elif isinstance(node.op, ops.While | ops.Case):
                for region in node.op.regions:
                    self._find_last_uses(region)

    def entry_point(self) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        """`run`, or something faster that does the same."""
        plan = self._plan
        for node, launcher in self._launchers.items():
            if (plan.nodes, plan.parameters, plan.results) == (
                (node,),
                node.operands,
                node.results,
            ):
                run = partial(self._launch_donating, launcher) if self._donated else launcher.run
                if self._hidden == Hidden():
                    return run
                return partial(call_hiding, self._hidden, self._environment.random_state, run)
        return self.run

    def _launch_donating(
        self, launcher: Launcher, inputs: Sequence[Any]
    ) -> tuple[DeviceArray, ...]:
        outputs = launcher.run(separate(inputs, self._donated))
        consume(inputs, self._donated)
        return outputs

    def _find_last_uses(self, plan: Function) -> None:
        later = set(plan.results)
        for node in reversed(plan.nodes):
            self._last_uses[node] = list({*node.operands, *node.results} - later)
            later.update(node.operands)

    def run(
        self, inputs: Sequence[Any], events: list[ProfileEvent] | None = None
    ) -> tuple[DeviceArray | None, ...]:
        """Takes and gives flat sequences: tensors, and None for each token."""
        try:
            rendezvous = next(self.start(inputs, events))
        except StopIteration as end:
            return tuple(end.value)
        raise AssertionError(f"a single process has no one to meet at {rendezvous.node}")

    def start(self, inputs: Sequence[Any], events: list[ProfileEvent] | None = None) -> Process:
        """`run` as one process of several: it yields wherever it needs the others."""
        trace, donated = None if events is None else _Trace(events), self._donated
        inputs = [*inputs, *self._environment.random_state.hidden_inputs(self._hidden)]
        given = separate(inputs, donated) if donated else inputs
        cells = yield from self._run_plan(self._plan, list(map(_Cell, given)), trace)
        taken = {id(each) for at, each in enumerate(given) if at not in donated}
        outputs = [self._hand_out(cell, taken) for cell in cells]
        donors = {id(inputs[position]) for position in donated}
        results = tuple(x.move() if x is not None and id(x) in donors else x for x in outputs)
        consume(inputs, donated)
        return visible_results(self._hidden, results)

    def _hand_out(self, cell: _Cell, taken: set[int]) -> DeviceArray | None:
        """A device array that is no input, constant or other output."""
        held = cell.held
        if held is None:
            return None
        if not isinstance(held, DeviceArray):
            return self._environment.device.put(np.asarray(held))
        if id(held) in taken or not held.owns_memory:
            return held.copy()
        taken.add(id(held))
        return held

    def _run_plan(self, plan: Function, arguments: list[_Cell], trace: _Trace | None) -> _Cells:
        cells = dict(zip(plan.parameters, arguments, strict=True))
        for node in plan.nodes:
            inputs = [cells[value] for value in node.operands]
            if launcher := self._launchers.get(node):
                outputs = self._launch(launcher, inputs, trace)
            else:
                outputs = yield from self._run_on_host(node, inputs, trace)
            cells.update(zip(node.results, outputs, strict=True))
            del inputs, outputs
            for value in self._last_uses[node]:
                del cells[value]
        return [cells[result] for result in plan.results]

    def _launch(self, launcher: Launcher, inputs: list[_Cell], trace: _Trace | None) -> list[_Cell]:
        arrays = [cell.on(launcher.device) for cell in inputs]
        return list(map(_Cell, trace.run(launcher, arrays) if trace else launcher.run(arrays)))

    def _run_on_host(self, node: Node, cells: list[_Cell], trace: _Trace | None) -> _Cells:
        environment = self._environment
        match node.op:
            case ops.Constant():
                return [self._constants[node]]
            case ops.While(condition=condition, body=body):
                while (yield from self._run_plan(condition, cells, trace))[0].on_host():
                    raise_if_stopped()
                    cells = yield from self._run_plan(body, cells, trace)
                return cells
            case ops.Case(branches=branches):
                index = int(cells[0].on_host())
                branch = branches[index if 0 <= index < len(branches) else -1]
                return (yield from self._run_plan(branch, cells[1:], trace))
            case ops.CustomCall() as call:
                callback = environment.settings.custom_calls[call.target]
                arrays = _call_back(node, call, callback, [cell.on_host() for cell in cells])
                return list(map(_Cell, arrays))
            case ops.HostOp():
                return [_Cell(np.array(node.op.evaluate(*[cell.on_host() for cell in cells])))]
            case ops.Infeed():
                return [*map(_Cell, _receive(node, environment)), _Cell(None)]
            case ops.Outfeed():
                environment.outfeed.put([cell.on_host() for cell in cells[:-1]])
                return [_Cell(None)]
            case ops.ReplicaId() | ops.PartitionId():
                replica, part = divmod(environment.process, environment.settings.grid.partitions)
                number = replica if isinstance(node.op, ops.ReplicaId) else part
                return [_Cell(np.array(number, np.uint32))]
            case ops.ProcessOp():
                tensors = [cell.on(environment.device) for cell in cells if cell.held is not None]
                received = list(map(_Cell, (yield Rendezvous(node, tensors))))
                return received + [_Cell(None)] * (len(node.results) - len(received))
            case ops.RaiseFailure():
                node.op.evaluate(*[cell.on_host() for cell in cells])
                return []
            case ops.AfterAll():
                return [_Cell(None)]
        assert isinstance(node.op, ops.OptimizationBarrier), node
        return cells


def _place(node: Node) -> str:
    return f" at {node.location}" if node.location else ""


def _check_arrays(arrays: Sequence[Any], wanted: Sequence[Value], producer: str) -> None:
    if len(arrays) != len(wanted):
        raise XlapyError(
            f"{producer} gave {len(arrays)} array(s) where {len(wanted)} were expected"
        )
    try:
        for array, value in zip(arrays, wanted):
            check_result(array, value.shape, value.type.dtype, producer)
    except BackendError as error:  # The user's fault, not the backend's.
        raise XlapyError(str(error)) from None


def _receive(node: Node, environment: Environment) -> Sequence[Array]:
    try:
        arrays = environment.infeed.get(environment.settings.feed_timeout)
    except DeviceError as error:
        advice = "give it data with run.infeed(...)"
        raise DeviceError(f"the infeed{_place(node)} is empty: {error}; {advice}") from None
    _check_arrays(arrays, node.results[:-1], f"the infeed{_place(node)}")
    return arrays


def _call_back(
    node: Node, call: ops.CustomCall, callback: Callable[..., Any], arrays: list[Array]
) -> Sequence[Array]:
    subject = f"the callback for the custom call {call.target!r}{_place(node)}"
    named = {"config": call.config} if _takes_config(callback) else {}
    try:
        given = callback(*arrays, **named)
    except Exception as error:
        raise XlapyError(f"{subject} failed: {describe_exception(error)}") from error
    results = () if given is None else given if isinstance(given, tuple | list) else (given,)
    # Copied, since the callback may reuse its arrays.
    copies = [np.array(np.asarray(result)) for result in results]
    _check_arrays(copies, node.results, subject)
    return copies


def _takes_config(callback: Callable[..., Any]) -> bool:
    try:
        return "config" in inspect.signature(callback).parameters
    except (TypeError, ValueError):  # NumPy's own functions have no signature.
        return False
