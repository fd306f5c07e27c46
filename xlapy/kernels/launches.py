"""The routines of a program, each scheduled once however many instructions share it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from attrs import frozen

from xlapy.instructions.program import Compute, Copy, View
from xlapy.ir import Op, TensorType, integer_type, ops
from xlapy.kernels.describe import describe
from xlapy.kernels.kernel import Kernel
from xlapy.kernels.routine import Memory, Routine

Schedule: TypeAlias = Callable[[Kernel, Sequence[Memory]], Routine]


@frozen
class Launch:
    """Run the routine called `name`, with one view for each of its operands."""

    name: str
    routine: Routine
    views: tuple[View, ...]


class RoutineTable:
    """`alignment` is what every buffer's address is a multiple of, if more than its itemsize."""

    def __init__(self, schedule: Schedule, alignment: int = 1) -> None:
        #: By name. A name is a valid identifier in C, LLVM and PTX.
        self.routines: dict[str, Routine] = {}
        self._schedule = schedule
        self._alignment = alignment
        self._names: dict[Hashable, list[str]] = {}

    def launches(self, instruction: Compute | Copy) -> list[Launch]:
        if isinstance(instruction, Copy):
            sizes = (x.type.element.itemsize for x in (instruction.source, instruction.target))
            instruction = as_reshape(instruction, math.gcd(4, *sizes))
        op, views = instruction.op, (*instruction.inputs, *instruction.outputs)
        alignments = [
            max(math.gcd(view.offset, self._alignment), view.type.element.itemsize)
            for view in views
        ]
        key = (op, *[view.type for view in views], *alignments)
        if key not in self._names:
            memories = [Memory(v.type.element, v.type.size, a) for v, a in zip(views, alignments)]
            kernels = describe(op, [view.type for view in instruction.inputs])
            self._names[key] = [self._add(op, self._schedule(each, memories)) for each in kernels]
        return [Launch(name, self.routines[name], views) for name in self._names[key]]

    def _add(self, op: Op, routine: Routine) -> str:
        label = f"{op.kind}_{op.body.results[0].op.name}" if isinstance(op, ops.Fusion) else op.name
        name = f"k{len(self.routines)}_{re.sub(r'[^A-Za-z0-9]', '_', label)}"
        self.routines[name] = routine
        return name


def as_reshape(copy: Copy, word_bytes: int, rows: int = 1) -> Compute:
    """A copy, as a reshape of plain words."""
    views, columns = (copy.source, copy.target), copy.source.type.nbytes // word_bytes // rows
    words = TensorType((rows, columns), integer_type(8 * word_bytes, signed=False))
    source, target = (View(view.buffer, words, view.offset) for view in views)
    return Compute(ops.Reshape(words.shape), (source,), (target,))
