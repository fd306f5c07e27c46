"""Remembers who has touched each element of a memory, so that a race shows in any order of running.

To know whether anyone else has touched an element, it is enough to keep the lowest and the highest
number among those who have. Only accesses since the last barrier count among a task's threads.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from xlapy.ir import Array


@frozen
class Party:
    """The tasks of a routine, or the threads of a task, as they make one statement's accesses."""

    kind: str
    count: int
    #: For each access: who makes it, and how many barriers lie before it.
    numbers: Array
    phases: Array | int


@frozen
class Rival:
    """Access number `access` meets one that another task or thread made on `line`."""

    access: int
    kind: str
    number: int
    line: int


class AccessLog:
    """All the loads, or all the stores, of one memory, in a routine of under `lines` lines."""

    def __init__(self, size: int, lines: int) -> None:
        self._size, self._lines = size, lines
        #: The greatest (phase, rank, line) as one integer, ranking upward and then downward.
        self._extremes: dict[str, Array] = {}

    def record(self, cells: Array, parties: Sequence[Party], line: int) -> None:
        for party in parties:
            if party.kind not in self._extremes:
                self._extremes[party.kind] = np.full((2, self._size), -1, np.int64)
            for extremes, ranks in zip(self._extremes[party.kind], _ranks(party)):
                stamps = (party.phases * party.count + ranks) * self._lines + line
                np.maximum.at(extremes, cells, stamps)

    def rival(self, cells: Array, parties: Sequence[Party]) -> Rival | None:
        for party in parties:
            for downward, extremes in enumerate(self._extremes.get(party.kind, ())):
                stamps = extremes[cells]
                theirs = stamps // self._lines - party.phases * party.count
                clashes = (theirs >= 0) & (theirs != _ranks(party)[downward])
                if clashes.any():
                    access = int(clashes.argmax())
                    rank, line = int(theirs[access]), int(stamps[access] % self._lines)
                    number = party.count - 1 - rank if downward else rank
                    return Rival(access, party.kind, number, line)
        return None


def _ranks(party: Party) -> tuple[Array, Array]:
    return party.numbers, party.count - 1 - party.numbers
