"""Replays straight runs of launches, where the driver can record them."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import suppress

from attrs import define, frozen

from xlapy.backend.launching.driver import Arguments, Driver, Handle
from xlapy.backend.launching.launch_list import KernelLaunch
from xlapy.lazy import lazy
from xlapy.threads import fork_safe

#: The most launches that one device remembers, recorded or only seen.
MAX_LAUNCHES = 1 << 15
#: A recording has a cost of its own, so a short one counts as this many launches.
_MIN_WEIGHT = 32


@frozen(eq=False, slots=False)
class Run:
    """Launches with no loop or branch between them."""

    launches: tuple[KernelLaunch, ...]

    @lazy
    def buffers(self) -> Sequence[int]:
        return sorted({number for launch in self.launches for number, _ in launch.slots})

    @lazy
    def labels(self) -> Sequence[str]:
        return [launch.label for launch in self.launches]


def arguments_of(launch: KernelLaunch, memories: Sequence[Handle]) -> Arguments:
    return [(memories[number], offset) for number, offset in launch.slots]


@define
class _Entry:
    module: Handle
    weight: int
    was_offered: bool = False
    recording: Handle | None = None


class Recordings:
    """A recording holds its arguments, so a run has one for each set of blocks that it meets.

    Pools hand out the same few sets again and again. A set is recorded the second time that it is
    seen, so one that never returns costs nothing. Those used longest ago are forgotten first.
    The driver must be active for each method.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._weight = 0
        self._lock = fork_safe(threading.Lock())

    def replay(self, queue: Handle, module: Handle, run: Run, memories: Sequence[Handle]) -> bool:
        """Put the run on the queue, or say that the caller must launch it."""
        key = run, *[memories[number] for number in run.buffers]
        with self._lock:  # Or another thread could destroy the recording before it is queued.
            if (entry := self._entries.get(key)) is None:
                self._entries[key] = entry = _Entry(module, max(len(run.launches), _MIN_WEIGHT))
                self._weight += entry.weight
                while self._weight > MAX_LAUNCHES:
                    self._drop(next(iter(self._entries)))
                return False
            self._entries.move_to_end(key)
            if not entry.was_offered:
                entry.was_offered = True
                launches = [(each, arguments_of(each, memories)) for each in run.launches]
                with suppress(Exception):  # If the launches are at fault, they will say so.
                    entry.recording = self._driver.record(module, launches)
            if entry.recording is None:
                return False
            self._driver.replay(queue, entry.recording)
            return True

    def forget(self, module: Handle | None = None) -> None:
        """Those of one module, or all."""
        with self._lock:
            for key, entry in list(self._entries.items()):
                if module is None or entry.module is module:
                    self._drop(key)

    def _drop(self, key: Hashable) -> None:
        entry = self._entries.pop(key)
        self._weight -= entry.weight
        if entry.recording is not None:
            self._driver.destroy_recording(entry.recording)
