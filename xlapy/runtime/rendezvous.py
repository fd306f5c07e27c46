"""Advances the processes of a parallel run, and carries out a collective when its group is there.

A process is a generator that yields where it needs others. So no thread ever waits for another
process, and a run that can never finish is an error instead of a hang.
"""

from __future__ import annotations

import os
from collections import defaultdict, deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from typing import Any, TypeAlias

from attrs import frozen

from xlapy.backend import Collectives, DeviceError, Participant
from xlapy.backend.errors import blaming
from xlapy.errors import XlapyError
from xlapy.ir import Node, ProcessGrid, ops
from xlapy.runtime.device import Device, DeviceArray
from xlapy.threads import submit_or_run

#: Threads start only when none is idle, so this bounds only the processes that run at once.
_MAX_THREADS = 256


@frozen
class Rendezvous:
    """A process has reached `node`, and waits for its tensor results."""

    node: Node
    operands: Sequence[DeviceArray]


Process: TypeAlias = Generator[Rendezvous, Any, tuple[Any, ...]]


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, "xlapy-process")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.cache_clear)


class ParallelRun:
    def __init__(
        self, grid: ProcessGrid, devices: Sequence[Device], collectives: Collectives
    ) -> None:
        self._grid, self._devices, self._collectives = grid, devices, collectives
        self._waiting: dict[int, Rendezvous] = {}
        self._finished: dict[int, tuple[Any, ...]] = {}
        self._channels: dict[int, deque[Sequence[DeviceArray]]] = defaultdict(deque)

    def run(self, processes: Sequence[Process]) -> list[tuple[Any, ...]]:
        answers: dict[int, Any] = dict.fromkeys(range(len(processes)))
        try:
            while answers:
                self._advance_all(processes, answers)
                answers = self._hold_rendezvous()
            if self._waiting:
                raise XlapyError(self._describe_deadlock())
            return [self._finished[number] for number in range(len(processes))]
        finally:
            # A traceback holds this object, and must not hold device memory with it.
            for held in (answers, self._waiting, self._finished, self._channels):
                held.clear()

    def _advance_all(self, processes: Sequence[Process], answers: dict[int, Any]) -> None:
        def advance(number: int) -> None:
            try:
                self._waiting[number] = processes[number].send(answers.pop(number))
            except StopIteration as end:
                self._finished[number] = end.value

        first, *others = answers
        futures = [submit_or_run(_threads(), partial(advance, number)) for number in others]
        try:
            advance(first)
        finally:
            wait(futures)
        for future in futures:
            future.result()

    def _hold_rendezvous(self) -> dict[int, Any]:
        answers: dict[int, Any] = {}
        for number, rendezvous in sorted(self._waiting.items()):
            op = rendezvous.node.op
            if isinstance(op, ops.Send):
                self._channels[op.channel_id].append([each.copy() for each in rendezvous.operands])
                answers[number] = ()
            elif isinstance(op, ops.Recv):
                if self._channels[op.channel_id]:
                    answers[number] = self._receive(rendezvous.node, op, number)
            elif isinstance(op, ops.Collective) and number not in answers:
                groups = op.process_groups(self._grid)
                group = next((group for group in groups if number in group), (number,))
                if all(self._is_at(member, rendezvous.node) for member in group):
                    answers.update(zip(group, self._run_group(rendezvous.node, group)))
        for number in answers:
            del self._waiting[number]
        return answers

    def _is_at(self, process: int, node: Node) -> bool:
        other = self._waiting[process].node if process in self._waiting else None
        return other is node or (
            other is not None and (other.op, other.operand_types) == (node.op, node.operand_types)
        )

    def _receive(self, node: Node, op: ops.Recv, number: int) -> list[DeviceArray]:
        arrays = self._channels[op.channel_id].popleft()
        if (sent := tuple(each.type for each in arrays)) != op.types:
            raise XlapyError(f"{node.location}: recv expects {op.types}, but {sent} was sent")
        return [self._devices[number].put(each.numpy()) for each in arrays]

    def _run_group(self, node: Node, group: Sequence[int]) -> list[list[DeviceArray]]:
        devices = [self._devices[number] for number in group]
        outputs = [[device.empty(each.type) for each in node.results] for device in devices]
        members = [
            Participant(
                number,
                device.take_stream(),
                [each.buffer for each in self._waiting[number].operands],
                [each.buffer for each in results],
            )
            for number, device, results in zip(group, devices, outputs)
        ]
        try:
            with blaming(devices[0].name, f"running a collective at {node.location}", DeviceError):
                self._collectives.run(node, members)
                for member in members:
                    member.stream.synchronize()
        except BaseException:
            for device, member in zip(devices, members):
                device.discard_stream(member.stream)
            outputs.clear()
            raise
        for device, member in zip(devices, members):
            device.idle_streams.append(member.stream)
        return outputs

    def _describe_deadlock(self) -> str:
        lines = [f"process {number} has finished" for number in self._finished]
        for number, rendezvous in self._waiting.items():
            place = rendezvous.node.location or "an unknown location"
            lines.append(f"process {number} waits at {place} ({rendezvous.node.op.name})")
        return "\n  ".join(["the processes can never all meet:", *sorted(lines)])
