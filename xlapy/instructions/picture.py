"""A picture in text of who holds which part of a memory, and when."""

from __future__ import annotations

import string
from collections.abc import Sequence

from attrs import frozen

_WIDTH, _MAX_HEIGHT = 64, 48
_SYMBOLS = string.ascii_uppercase + string.ascii_lowercase


@frozen
class Tenancy:
    """A live range: `size` bytes at `offset`, from step `first` to step `last`, both included."""

    name: str
    offset: int
    size: int
    first: int
    last: int


def symbol(number: int) -> str:
    """The letter that `draw_memory` gives to the live range with this number."""
    return _SYMBOLS[number % len(_SYMBOLS)]


def draw_memory(tenancies: Sequence[Tenancy], size: int) -> str:
    """Addresses run to the right and time runs down. A long program has several steps to a row."""
    if not size or not tenancies:
        return ""
    end = max(each.last for each in tenancies) + 1
    per_row = -(-end // _MAX_HEIGHT)
    rows = [["."] * _WIDTH for _ in range(0, end, per_row)]
    # The largest last, since a cell shows only one of those that touch it.
    for number, each in sorted(enumerate(tenancies), key=lambda pair: pair[1].size):
        low, high = each.offset * _WIDTH // size, -(-(each.offset + each.size) * _WIDTH // size)
        for row in rows[each.first // per_row : each.last // per_row + 1] if each.size else ():
            row[low:high] = symbol(number) * (high - low)
    lines = [f"{'step':>6}  0{f'{size:,} bytes':>{_WIDTH - 1}}"]
    for number, row in enumerate(rows):
        if not number or row != rows[number - 1]:
            lines.append(f"{number * per_row:6} |{''.join(row)}|")
    return "\n".join([*lines, ""])
