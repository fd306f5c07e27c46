"""Locks that survive a fork, and work for threads that gets done even when its pool has closed."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
Item = TypeVar("Item")

#: Copying is bound by memory, which a few threads saturate. Less than this repays none.
_MAX_COPYING_THREADS, _MIN_BYTES_FOR_THREADS = 4, 1 << 23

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


def usable_cores() -> int:
    """The number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_copies(copy: Callable[[Item], T], items: Sequence[Item], nbytes: int) -> list[T]:
    """`map`, on several threads, for work that moves `nbytes` in all while the GIL is released."""
    count = min(usable_cores(), _MAX_COPYING_THREADS, len(items))
    if count < 2 or nbytes < _MIN_BYTES_FOR_THREADS:
        return list(map(copy, items))
    pool = ThreadPoolExecutor(count, "xlapy-weights")
    try:
        outcomes = [submit_or_run(pool, partial(copy, item)) for item in items]
        return [each.result() for each in outcomes]
    finally:
        pool.shutdown(cancel_futures=True)
