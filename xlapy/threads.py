"""Locks that survive a fork, and work that gets done even when its pool has closed."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe(lock: T) -> T:
    """A lock that is free in a forked child, where the thread that held it no longer exists."""
    _locks.add(lock)
    return lock


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # As `logging` and `threading` do with theirs.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)


def submit_or_run(pool: Executor, work: Callable[[], T]) -> Future[T]:
    """Python closes all pools when the main thread ends, while other threads and `atexit` go on."""
    outcome: Future[T] = Future()
    unclaimed = threading.Lock()

    def run() -> None:
        # A pool that fails to start a thread has queued the work already.
        if unclaimed.acquire(blocking=False):
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    with contextlib.suppress(RuntimeError):
        pool.submit(run)
        return outcome
    run()
    return outcome
