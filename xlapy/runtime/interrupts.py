"""Notices Ctrl-C while the main thread is in native code, where Python's handlers cannot run."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import threading
from collections.abc import Callable
from functools import cache
from typing import TypeVar

R = TypeVar("R")


class _Watcher:
    """The interpreter writes each signal's number to a socket at once, and a thread reads it."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._lock = threading.Lock()
        self._stop: Callable[[], None] | None = None
        #: The descriptor that was getting the numbers before, such as an event loop's.
        self._previous = -1
        threading.Thread(target=self._watch, name="xlapy-ctrl-c", daemon=True).start()

    def call(self, stop: Callable[[], None], work: Callable[[], R]) -> R:
        if self._stop:  # A signal's handler is calling a model.
            return work()
        is_quiet = False
        try:
            with self._lock:
                self._previous = signal.set_wakeup_fd(self._writer.fileno())
                self._stop = stop
            result = work()
            is_quiet = self._previous < 0
            return result
        finally:
            try:
                signal.set_wakeup_fd(self._previous)
                if not is_quiet:  # A number that is left would be lost, or stop the next call.
                    self._deliver()
            finally:
                self._stop, self._previous = None, -1

    def _watch(self) -> None:
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        while poll.poll():
            self._deliver()

    def _deliver(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            numbers, stop, previous = self._reader.recv(256), self._stop, self._previous
            if stop and signal.SIGINT in numbers:
                stop()
            if previous >= 0:
                os.write(previous, numbers)


_watcher = cache(_Watcher)
os.register_at_fork(after_in_child=_watcher.cache_clear)


def call_heeding_ctrl_c(stop: Callable[[], None], work: Callable[[], R]) -> R:
    """On the main thread, have another thread call `stop` if SIGINT comes during `work`."""
    is_main = threading.get_ident() == threading.main_thread().ident
    return _watcher().call(stop, work) if is_main else work()
