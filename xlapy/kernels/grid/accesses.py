"""Cuts a routine's vector loads and stores to the width that a thread can access at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from attrs import evolve

from xlapy.kernels.routine import For, If, Load, Register, Routine, Shuffle, Statement, Store


def narrow_accesses(routine: Routine, most_bytes: int) -> Routine:
    """One element is never cut, however wide it is."""

    def narrowed(body: Sequence[Statement]) -> Iterator[Statement]:
        for each in body:
            if isinstance(each, For | If):
                yield evolve(each, body=tuple(narrowed(each.body)))
            elif isinstance(each, Load | Store) and _is_wider(each, most_bytes):
                yield from narrowed(list(_in_halves(each)))
            else:
                yield each

    return evolve(routine, body=tuple(narrowed(routine.body)))


def _data(access: Load | Store) -> Register:
    return access.result if isinstance(access, Load) else access.value


def _is_wider(access: Load | Store, most_bytes: int) -> bool:
    data, is_contiguous = _data(access), access.address.offset.lanes == 1
    return is_contiguous and data.lanes > max(most_bytes // data.element.itemsize, 1)


def _in_halves(access: Load | Store) -> Iterator[Statement]:
    whole, address = _data(access), access.address
    half = whole.lanes // 2
    parts = [Register(whole.element, half) for _ in range(2)]
    for start, part in zip((0, half), parts):
        picks, mask = tuple(range(start, start + half)), address.mask
        if mask and mask.lanes > 1:
            vector, mask = mask, Register(mask.element, half)
            yield Shuffle(mask, (vector,), picks)
        alignment = math.gcd(address.alignment, start * whole.element.itemsize)
        place = evolve(address, shift=address.shift + start, mask=mask, alignment=alignment)
        if isinstance(access, Load):
            yield Load(part, place)
        else:
            yield from (Shuffle(part, (whole,), picks), Store(place, part))
    if isinstance(access, Store):
        return
    if half > 1:
        yield Shuffle(whole, tuple(parts), tuple(range(whole.lanes)))
        return
    # Renderers join vectors, and not scalars.
    pairs = tuple(Register(whole.element, 2) for _ in parts)
    yield from (Shuffle(pair, (part,), (0, 0)) for pair, part in zip(pairs, parts))
    yield Shuffle(whole, pairs, (0, 2))
