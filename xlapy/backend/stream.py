"""Ordered queues of device work, and the events that order them against each other."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING

from xlapy.backend.errors import DeviceError, describe_exception
from xlapy.errors import XlapyError

if TYPE_CHECKING:
    from xlapy.backend.executor import StreamExecutor

#: How long a worker thread waits for more work before it ends.
_WORKER_LINGER_SECONDS = 0.2


class Event(ABC):
    """A point in one stream's work, made by `Stream.record_event`."""

    @abstractmethod
    def is_done(self) -> bool:
        """Whether the work before it has finished or failed. Never blocks."""

    @abstractmethod
    def synchronize(self) -> None:
        """Block until it is done, and raise the error of the work before it, if any."""


class Stream(ABC):
    """Runs work in order. After a failure it skips all later work, and every wait raises."""

    #: The device that it runs on.
    executor: StreamExecutor

    @abstractmethod
    def enqueue(self, work: Callable[[], object]) -> None:
        """Call `work` on the host after all earlier work, and before any later work."""

    @abstractmethod
    def record_event(self) -> Event:
        """An event that is done when all the work so far is."""

    @abstractmethod
    def synchronize(self) -> None:
        """Block until all the work so far is done, and raise the stream's error, if any."""

    def wait_event(self, event: Event) -> None:
        """Hold later work until `event` is done, without blocking. Its error spreads here."""
        self.enqueue(event.synchronize)

    def wait_stream(self, other: Stream) -> None:
        self.wait_event(other.record_event())

    def run(self, submit: Callable[[], object]) -> None:
        """Call `submit`, which puts work on this stream, and block until that is done."""
        submit()
        self.synchronize()

    def close(self) -> None:  # noqa: B027
        """Free what the driver holds for it. The stream is idle, and is not used again."""


class WorkerEvent(Event):
    def __init__(self) -> None:
        self._done = threading.Event()
        self._error: XlapyError | None = None

    def complete(self, error: XlapyError | None = None) -> None:
        self._error = error
        self._done.set()

    def is_done(self) -> bool:
        return self._done.is_set()

    def synchronize(self) -> None:
        self._done.wait()
        if self._error is not None:
            raise self._error


class WorkerStream(Stream):
    """The default stream: a queue and a thread, which exists only while there is work."""

    def __init__(self, executor: StreamExecutor) -> None:
        self.executor = executor
        self._changed = threading.Condition()
        # An entry stays until it has finished, so an empty queue means an idle stream.
        self._queue: deque[Callable[[], object] | WorkerEvent] = deque()
        self._has_worker = False
        self._inline_thread: int | None = None
        self._error: XlapyError | None = None

    def enqueue(self, work: Callable[[], object]) -> None:
        if self._inline_thread == threading.get_ident() and not self._queue:
            self._attempt(work)
        else:
            self._push(partial(copy_context().run, work))  # So that it sees the call's stop flag.

    def record_event(self) -> Event:
        event = WorkerEvent()
        if self._queue:
            self._push(event)
        else:
            event.complete(self._error)
        return event

    def wait_until_idle(self) -> None:
        if self._queue:
            with self._changed:
                self._changed.wait_for(lambda: not self._queue)

    def synchronize(self) -> None:
        self.wait_until_idle()
        if self._error is not None:
            raise self._error

    def run(self, submit: Callable[[], object]) -> None:
        # The caller would only wait, so it does the work itself and saves two thread switches.
        self._inline_thread = threading.get_ident()
        try:
            submit()
        finally:
            self._inline_thread = None
        self.synchronize()

    def _attempt(self, work: Callable[[], object]) -> None:
        if self._error is None:
            try:
                work()
            except Exception as error:
                self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, XlapyError):
            self._error = error
        else:
            self._error = DeviceError(f"work on a stream failed: {describe_exception(error)}")
            self._error.__cause__ = error

    def _push(self, entry: Callable[[], object] | WorkerEvent) -> None:
        with self._changed:
            if not self._has_worker:
                threading.Thread(target=self._serve, name="xlapy-stream", daemon=True).start()
                self._has_worker = True
            self._queue.append(entry)
            self._changed.notify_all()

    def _serve(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._queue, _WORKER_LINGER_SECONDS):
                    self._has_worker = False
                    return
            self._finish(self._queue[0])
            with self._changed:
                self._queue.popleft()
                self._changed.notify_all()

    def _finish(self, entry: Callable[[], object] | WorkerEvent) -> None:
        if isinstance(entry, WorkerEvent):
            entry.complete(self._error)
            return
        try:
            self._attempt(entry)
        except BaseException as error:  # A dead worker would leave every waiter hanging.
            self._fail(error)
