"""Driver objects whose lives end with Python objects."""

from __future__ import annotations

import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from xlapy.backend.launching.driver import Driver


class Lifetimes:
    """Destroys each object some time after its owner is collected, or else with the device.

    Not at once: the collector may run on any thread, in the middle of another driver call.
    """

    def __init__(self, driver: Driver) -> None:
        self._destroyers: dict[int, Callable[[], object]] = {}
        self._numbers = itertools.count()
        self._due: deque[int] = deque()
        closing = weakref.finalize(self, _close, driver, self._destroyers, os.getpid())
        closing.atexit = False  # At exit the driver frees everything, and may already have.

    def destroy_with(self, owner: object, destroy: Callable[[], object]) -> Callable[[], object]:
        """`destroy` must refer neither to `owner` nor to this. Call the result to make it due."""
        number = next(self._numbers)
        self._destroyers[number] = destroy
        finalizer = weakref.finalize(owner, self._due.append, number)
        finalizer.atexit = False
        return finalizer

    def sweep(self) -> None:
        """Destroy what is due. The driver must be active."""
        while self._due:
            # Another thread may take the last one first, and a faulted device refuses everything.
            with suppress(Exception):
                self._destroyers.pop(self._due.popleft())()


def _close(driver: Driver, destroyers: dict[int, Callable[[], object]], process: int) -> None:
    if os.getpid() != process:  # A driver's threads do not survive a fork, so it would hang.
        return
    with suppress(Exception), driver.active():
        while destroyers:
            with suppress(Exception):
                destroyers.popitem()[1]()  # The newest first, since it may need the older.
