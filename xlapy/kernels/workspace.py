"""Moves a routine's local memories into device memory, where a device's own are too small."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from attrs import evolve

from xlapy.errors import UnsupportedError
from xlapy.ir import ElementType, Op, ops
from xlapy.kernels import routine as loops
from xlapy.kernels.routine import Address, Memory, Register, Routine, Statement

#: Tasks that wrote to one cache line would slow each other.
_LINE_BYTES = 64


def locals_as_operands(routine: Routine) -> Routine:
    """Each local memory becomes one more operand, after the others, with a part for every task."""
    mover = _Mover(routine)
    body = mover.block(routine.body)
    operands = (*routine.operands, *mover.operands.values())
    return evolve(routine, operands=operands, local_memories=(), body=(*mover.prologue, *body))


class _Mover:
    def __init__(self, routine: Routine) -> None:
        self._routine = routine
        self.operands: dict[Memory, Memory] = {}
        for memory in routine.local_memories:
            grain = max(memory.alignment, _LINE_BYTES) // memory.element.itemsize
            part = memory.size + -memory.size % grain
            self.operands[memory] = evolve(memory, size=part * routine.tasks)
        #: Calculates where this task's parts start.
        self.prologue: list[Statement] = []
        self._starts: dict[tuple[Memory, ElementType, int], Register] = {}

    def block(self, body: Sequence[Statement]) -> tuple[Statement, ...]:
        return tuple(part for statement in body for part in self._move(statement))

    def _move(self, each: Statement) -> Iterator[Statement]:
        if isinstance(each, loops.For | loops.If):
            yield evolve(each, body=self.block(each.body))
        elif (
            isinstance(each, loops.Load | loops.Store | loops.Prefetch)
            and each.address.memory in self.operands
        ):
            address: Address = evolve(each.address, memory=self.operands[each.address.memory])
            if self._routine.tasks > 1:
                within = address.offset
                start = self._start(address.memory, within.element, within.lanes)
                address = evolve(address, offset=Register(within.element, within.lanes))
                yield loops.Calculate(address.offset, ops.Add(), (start, within))
            yield evolve(each, address=address)
        else:
            yield each

    def _start(self, operand: Memory, element: ElementType, lanes: int) -> Register:
        key = operand, element, lanes
        if key in self._starts:
            return self._starts[key]
        if operand.size > element.integer_range[1]:
            raise UnsupportedError(f"a workspace of {operand.size:,} elements is past an {element}")
        if lanes > 1:
            scalar, start = self._start(operand, element, 1), Register(element, lanes)
            self.prologue.append(loops.Shuffle(start, (scalar,), (0,) * lanes))
        else:
            task, part = self._routine.task, operand.size // self._routine.tasks
            if task.element != element:
                task = self._apply(ops.Convert(element), element, task)
            size = Register(element, 1, np.asarray(part, element.dtype))
            start = self._apply(ops.Multiply(), element, task, size)
        self._starts[key] = start
        return start

    def _apply(self, op: Op, element: ElementType, *operands: Register) -> Register:
        self.prologue.append(loops.Calculate(result := Register(element), op, operands))
        return result
