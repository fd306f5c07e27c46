"""Drops the steps of a recording that nothing needs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from attrs import frozen

from xlapy.importers.aten.elements import element_of
from xlapy.ir import Array, ElementType
from xlapy_torch.device.steps import Given, Number, Step

#: A step and its operands. The results of all steps are numbered in order, as slots.
Entry: TypeAlias = tuple[Step, tuple[int, ...]]


class Output(NamedTuple):
    slot: int
    #: The slot of the array that it replaces, which nothing needs afterwards.
    replaces: int | None = None


@frozen(eq=False)
class Trimmed:
    """A recording without its dead steps, and with its slots numbered again."""

    entries: list[Entry]
    outputs: tuple[Output, ...]
    #: Each step's index in the recording.
    indices: list[int]
    #: The recording's slots of the arrays, and of the numbers of each type.
    arrays: list[int]
    numbers: dict[ElementType, list[int]]
    #: Those of all steps, in order.
    sizes: Array

    @property
    def family(self) -> Hashable:
        forms = tuple((x.form, len(x.sizes), operands) for x, operands in self.entries)
        return forms, self.outputs


def trim(entries: Sequence[Entry], outputs: Sequence[Output]) -> Trimmed:
    needed, live = {output.slot for output in outputs}, []
    end = sum(step.result_count for step, _ in entries)
    for index in reversed(range(len(entries))):
        step, operands = entries[index]
        slots, end = range(end - step.result_count, end), end - step.result_count
        # A step with no results is an assertion.
        if not slots or not needed.isdisjoint(slots):
            needed.update(operands)
            live.append((index, slots))
    kept, arrays, numbers = [], [], dict[ElementType, list[int]]()
    renamed: dict[int | None, int] = {}
    for index, slots in reversed(live):
        step, operands = entries[index]
        kept.append((step, tuple(map(renamed.__getitem__, operands))))
        for slot in slots:
            renamed[slot] = len(renamed)
        if isinstance(step.form, Given):
            arrays.append(slots[0])
        elif isinstance(step.form, Number):
            numbers.setdefault(element_of(step.form.dtype), []).append(slots[0])
    results = tuple(Output(renamed[x.slot], renamed.get(x.replaces)) for x in outputs)
    sizes = np.array([size for step, _ in kept for size in step.sizes], np.int64)
    return Trimmed(kept, results, [index for index, _ in reversed(live)], arrays, numbers, sizes)
