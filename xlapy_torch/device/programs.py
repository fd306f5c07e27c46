"""Compiles recordings, and finds the program that an earlier one has made.

Recordings whose live steps have the same forms are a family. Its first program has every size
and number compiled in. When one of those changes, a further program takes it as an input.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from xlapy.runtime.device import Device, DeviceArray
from xlapy_torch.device.program import Program, step_at_fault
from xlapy_torch.device.trimming import Entry, Output, Trimmed, trim
from xlapy_torch.options import Options
from xlapy_torch.reporting import run_reported

T = TypeVar("T")

_MAX_RECORDINGS, _MAX_FAMILIES = 32, 512


class StepError(Exception):
    """The step with this index in the recording failed, by the error that is its cause."""

    def __init__(self, index: int) -> None:
        self.index = index


def _recall(cache: OrderedDict[Any, T], key: Hashable, make: Callable[[], T], limit: int) -> T:
    found = cache.pop(key, None)
    cache[key] = found = make() if found is None else found
    if len(cache) > limit:
        cache.popitem(last=False)
    return found


class Programs:
    def __init__(self, options: Options, device: Device) -> None:
        self.options, self.device = options, device
        self._recordings: OrderedDict[Hashable, tuple[Trimmed, list[Program]]] = OrderedDict()
        self._families: OrderedDict[Hashable, list[Program]] = OrderedDict()

    def run(
        self,
        entries: Sequence[Entry],
        given: Mapping[int, Any],
        outputs: Sequence[Output],
        *,
        numbers_vary: bool = False,
    ) -> Sequence[DeviceArray]:
        """`given` has the array or the number in each slot that no step computes."""

        def look_up() -> tuple[Trimmed, list[Program]]:
            trimmed = trim(entries, outputs)
            return trimmed, _recall(self._families, trimmed.family, list, _MAX_FAMILIES)

        key = tuple(entries), tuple(outputs)
        recording, family = _recall(self._recordings, key, look_up, _MAX_RECORDINGS)
        if not recording.entries:
            return ()
        with np.errstate(all="ignore"):
            numbers = [
                np.array([given[slot] for slot in slots]).astype(element.dtype)
                for element, slots in recording.numbers.items()
            ]
        program = next((each for each in family if each.serves(recording.sizes, numbers)), None)
        if not program:
            program = Program(recording, numbers, family[-1] if family else None, numbers_vary)
            family.append(program)
        arrays = [given[slot] for slot in recording.arrays]
        try:
            return self._call(program, program.arguments(arrays, recording.sizes, numbers))
        except Exception as error:
            if (index := step_at_fault(error)) is None:
                raise
            raise StepError(recording.indices[index]) from error

    def _call(self, program: Program, arguments: Sequence[Any]) -> Sequence[DeviceArray]:
        if not program.compiled:
            program.compile(self.options, self.device, arguments)
        assert program.compiled
        return run_reported(program.compiled, arguments)
