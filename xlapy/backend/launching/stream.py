"""Streams and events on a driver's own queues.

Drivers forbid their own calls inside host callbacks, and host work on a stream may copy. So each
stream has a host queue in front of the driver's: device work is submitted from that queue without
waiting for it, and host work first waits for the device.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from xlapy.backend.errors import DeviceError, OutOfMemoryError, describe_exception
from xlapy.backend.launching.driver import Driver, Handle
from xlapy.backend.launching.modules import Module
from xlapy.backend.stream import Event, Stream, WorkerStream
from xlapy.errors import XlapyError

if TYPE_CHECKING:
    from xlapy.backend.launching.executor import DriverExecutor

_SUSPECTS_KEPT, _SUSPECTS_SHOWN = 256, 4


@contextmanager
def suspecting(work: Iterable[str], hint: str = "") -> Iterator[None]:
    """Add to a driver's error the work that may have caused it: faults are reported late."""
    try:
        yield
    except Exception as error:
        is_fault = isinstance(error, DeviceError) or not isinstance(error, XlapyError)
        if not is_fault or isinstance(error, OutOfMemoryError):
            raise
        message, suspects = describe_exception(error), list(dict.fromkeys(reversed(list(work))))
        if len(suspects) == 1:
            message += f", caused by {suspects[0]}"
        elif suspects:
            earlier = ", and earlier work" if len(suspects) > _SUSPECTS_SHOWN else ""
            message += f", caused by one of: {', '.join(suspects[:_SUSPECTS_SHOWN])}{earlier}{hint}"
        raise DeviceError(message) from error


class DriverStream(Stream):
    executor: DriverExecutor

    def __init__(self, executor: DriverExecutor) -> None:
        self.executor, self.driver = executor, executor.driver
        self.host_queue = WorkerStream(executor)
        #: What has been submitted since the queue was last seen to be idle, and its code.
        self.unfinished: deque[str] = deque(maxlen=_SUSPECTS_KEPT)
        self.modules: set[Module] = set()
        self._is_lent = False
        with self.driver.active(), suspecting(["making a queue"]):
            executor.lifetimes.sweep()
            self.queue = self.driver.create_queue()
        destroy = partial(_destroy_queue, self.driver, self.queue, self.modules)
        self._retire = executor.lifetimes.destroy_with(self, destroy)

    def submit(self, work: Callable[[], object]) -> None:
        """Call `work` in stream order with the driver active, to put device work on `queue`."""

        def call() -> None:
            with suspecting(self.unfinished, self.executor.fault_hint), self.driver.active():
                try:
                    work()
                except Exception:
                    # A failed stream waits no more, and its caller is about to reuse the buffers.
                    with suppress(Exception):
                        self.driver.wait(self.queue)
                        self.modules.clear()
                    raise

        self.host_queue.enqueue(call)

    def drain(self) -> None:
        """Wait for the device. For use inside `submit`."""
        self.driver.wait(self.queue)
        self.unfinished.clear()
        self.modules.clear()

    def enqueue(self, work: Callable[[], object]) -> None:
        self.submit(self.drain)
        self.host_queue.enqueue(work)

    def record_event(self) -> Event:
        if self.executor.has_events:
            return DriverEvent(self)
        self.submit(self.drain)
        return self.host_queue.record_event()

    def wait_event(self, event: Event) -> None:
        if not isinstance(event, DriverEvent) or event.executor is not self.executor:
            super().wait_event(event)
            return
        # The driver has no event until it is recorded, so wait for that much on the host.
        self.host_queue.wait_event(event.recorded)
        self.submit(lambda: self._follow(event))

    def _follow(self, event: DriverEvent) -> None:
        self.unfinished.extend(event.earlier_work)
        self.driver.queue_after(self.queue, event.handle)

    def synchronize(self) -> None:
        self.run(lambda: None)

    def run(self, submit: Callable[[], object]) -> None:
        def submit_and_drain() -> None:
            submit()
            self.submit(self.drain)

        self._is_lent = True
        try:
            self.host_queue.run(submit_and_drain)
        finally:
            self._is_lent = False

    def wait_until_idle(self) -> None:
        """From any thread. A fault stays with the stream. A caller of `run` waits for its own."""
        self.host_queue.wait_until_idle()
        if self.modules and not self._is_lent:
            self.submit(self.drain)
            self.host_queue.wait_until_idle()

    def close(self) -> None:
        self._retire()


def _destroy_queue(driver: Driver, queue: Handle, modules: set[Module]) -> None:
    if modules:  # The stream was dropped with work on it.
        driver.wait(queue)
    driver.destroy_queue(queue)


class DriverEvent(Event):
    def __init__(self, stream: DriverStream) -> None:
        self.executor, driver = stream.executor, stream.driver
        self.handle: Handle = None
        self.earlier_work: Sequence[str] = ()

        def record() -> None:
            self.executor.lifetimes.sweep()
            self.earlier_work = tuple(stream.unfinished)
            self.handle = driver.record_event(stream.queue)
            self.executor.lifetimes.destroy_with(self, partial(driver.destroy_event, self.handle))

        stream.submit(record)
        self.recorded = stream.host_queue.record_event()

    def is_done(self) -> bool:
        if not self.recorded.is_done():
            return False
        driver = self.executor.driver
        with suppress(Exception), driver.active():
            return self.handle is None or driver.event_is_done(self.handle)
        return True  # It has failed.

    def synchronize(self) -> None:
        self.recorded.synchronize()
        driver = self.executor.driver
        with suspecting(self.earlier_work, self.executor.fault_hint), driver.active():
            driver.wait_for_event(self.handle)
