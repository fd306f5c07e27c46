"""Keeps a call from overwriting a donated array that something else still reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from xlapy.runtime.device import DeviceArray


def separate(inputs: Sequence[Any], donated: Collection[int]) -> Sequence[Any]:
    """`inputs`, with a copy in place of a donated array that another input also reads."""
    if len(set(map(id, inputs))) == len(inputs):
        return inputs
    uses = Counter(map(id, inputs))
    return [
        x.copy() if at in donated and isinstance(x, DeviceArray) and uses[id(x)] > 1 else x
        for at, x in enumerate(inputs)
    ]


def consume(inputs: Sequence[Any], donated: Collection[int]) -> None:
    """Delete the donated arrays, so that a caller never depends on which ones were reused."""
    for position in donated:
        if isinstance(inputs[position], DeviceArray):
            inputs[position].delete()
