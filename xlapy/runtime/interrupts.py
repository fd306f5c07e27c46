"""Notices Ctrl-C while the main thread is in native code, where Python's handlers cannot run."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from functools import cache


class _Watcher:
    """The interpreter writes each signal's number to a socket at once, and a thread reads it."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._lock = threading.Lock()
        #: What to call, and the descriptor that was getting the numbers before.
        self._armed: tuple[Callable[[], None], int] | None = None
        threading.Thread(target=self._watch, name="xlapy-ctrl-c", daemon=True).start()

    @contextlib.contextmanager
    def armed(self, stop: Callable[[], None]) -> Iterator[None]:
        if self._armed:  # A signal's handler is calling a model.
            yield
            return
        previous = -1
        try:
            with self._lock:
                previous = signal.set_wakeup_fd(self._writer.fileno())
                self._armed = stop, previous
            yield
        finally:
            try:
                signal.set_wakeup_fd(previous)
                self._deliver()
            finally:
                self._armed = None

    def _watch(self) -> None:
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        while poll.poll():
            self._deliver()

    def _deliver(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            numbers = self._reader.recv(256)
            if armed := self._armed:
                stop, previous = armed
                if signal.SIGINT in numbers:
                    stop()
                if previous >= 0:  # An event loop waits there for its signals.
                    os.write(previous, numbers)


_watcher = cache(_Watcher)
os.register_at_fork(after_in_child=_watcher.cache_clear)


def on_ctrl_c(stop: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """On the main thread, have another thread call `stop` if SIGINT comes during the block."""
    if threading.current_thread() is threading.main_thread():
        return _watcher().armed(stop)
    return contextlib.nullcontext()
