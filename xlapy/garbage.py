"""Keeps Python's cycle collector from running all the time while graphs are built."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

#: New objects between two collections. Python's 700 costs a tenth of a compile.
_THRESHOLD = 30_000


@contextmanager
def collecting_less() -> Iterator[None]:
    """The collector still runs, since other threads go on, and a dead graph is all cycles."""
    young, *older = gc.get_threshold()
    if not 0 < young < _THRESHOLD:
        yield
        return
    gc.set_threshold(_THRESHOLD, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
