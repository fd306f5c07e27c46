"""Loads and unloads the versions that sources aspire to, and hands out handles to them."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Generic, Self, TypeAlias

from xlapy.serving.lifecycle.loader import Loader, T
from xlapy.serving.lifecycle.policy import Policy, Snapshot, State, availability_preserving
from xlapy.serving.lifecycle.records import Record, Stream, VersionStatus
from xlapy.serving.status import Code, ServingError, as_serving_error, invalid, log

#: Calls a function after some seconds, and returns a function that cancels the call.
Clock: TypeAlias = Callable[[float, Callable[[], None]], Callable[[], None]]


def real_clock(seconds: float, function: Callable[[], None]) -> Callable[[], None]:
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), function)
    timer.daemon = True
    timer.start()
    return timer.cancel


class Handle(Generic[T]):
    """Keeps a version loaded until `release`, or the end of a `with` block."""

    def __init__(self, version: int, servable: T, release: Callable[[], None]) -> None:
        self.version = version
        self.servable = servable
        self._release = [release]

    def release(self) -> None:
        try:
            release = self._release.pop()
        except IndexError:
            return
        del self.servable
        release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Manager(Generic[T]):
    """Any thread may call any method. Loaders run on the executors, and never under the lock.

    Args:
        policy: The order of loads and unloads within a stream.
        capacity: The bytes that a device has, or None for no limit.
        max_retries: How often a failed load is tried again, `retry_seconds` apart.
    """

    def __init__(
        self,
        policy: Policy = availability_preserving,
        *,
        capacity: Callable[[str], int | None] = lambda device: None,
        max_retries: int = 5,
        retry_seconds: float = 60.0,
        loads: Executor | None = None,
        unloads: Executor | None = None,
        clock: Clock = real_clock,
    ) -> None:
        self._policy, self._capacity, self._clock = policy, capacity, clock
        self._max_retries, self._retry_seconds = max_retries, retry_seconds
        self._loads = loads or ThreadPoolExecutor(1, "xlapy-load")
        self._unloads = unloads or ThreadPoolExecutor(1, "xlapy-unload")
        self._streams: dict[str, Stream[T]] = {}
        self._reserved: Counter[str] = Counter()
        self._changed = threading.Condition()

    def aspire(self, name: str, loaders: Mapping[int, Loader[T]]) -> None:
        """Announce all the versions that `name` should have. The others will be unloaded."""
        with self._changed:
            self._streams.setdefault(name, Stream()).aspire(loaders)
            self._advance(name)

    def set_labels(self, name: str, labels: Mapping[str, int]) -> None:
        with self._changed:
            self._streams.setdefault(name, Stream()).labels = dict(labels)

    def acquire(self, name: str, version: int | str | None = None) -> Handle[T]:
        """A handle to the version with this number or label, or else to the latest."""
        with self._changed:
            number = self.resolve(name, version)
            stream = self._streams.get(name)
            if stream is None or (record := stream.available(number)) is None:
                which = f"Latest({name})" if number is None else f"Specific({name}, {number})"
                raise ServingError(Code.NOT_FOUND, f"Servable not found for request: {which}")
            record.handles += 1
            return Handle(record.version, record.loaded[0], partial(self._release, name, record))

    def resolve(self, name: str, version: int | str | None) -> int | None:
        """The number that a label stands for. Anything else is returned as it is."""
        if not isinstance(version, str):
            return version
        with self._changed:
            if name not in self._streams or version not in self._streams[name].labels:
                raise invalid(f"Unrecognized servable version label: {version}")
            return self._streams[name].labels[version]

    def names(self) -> list[str]:
        with self._changed:
            return list(self._streams)

    def status(self, name: str) -> list[VersionStatus]:
        with self._changed:
            return self._streams[name].statuses() if name in self._streams else []

    def failures(self, name: str) -> dict[tuple[int, Hashable], ServingError]:
        """By version and revision, the error of each aspired version whose last load failed."""
        with self._changed:
            records = self._streams[name].records if name in self._streams else []
            return {
                (each.version, each.loader.revision): each.error
                for each in records
                if each.aspired and each.error
            }

    def aspired(self, name: str) -> dict[int, Loader[T]]:
        with self._changed:
            records = self._streams[name].records if name in self._streams else []
            return {each.version: each.loader for each in records if each.aspired}

    def has_given_up(self, name: str) -> bool:
        """Whether no aspired version is available, or has an attempt under way or to come."""
        with self._changed:
            records = self._streams[name].records if name in self._streams else []
            return all(x.state is State.END and not x.cancel_retry for x in records if x.aspired)

    def reserved_memory(self) -> dict[str, int]:
        with self._changed:
            return dict(self._reserved)

    def wait_until_idle(self, timeout: float | None = None) -> bool:
        """Wait for the loads and unloads under way, but not for retries or for handles."""
        return self._wait_for_no(lambda record: record.is_busy, timeout)

    def wait_until_settled(self, timeout: float | None = None) -> bool:
        """Like `wait_until_idle`, but also wait for the handles that hold up an unload."""
        return self._wait_for_no(
            lambda record: record.state in (State.LOADING, State.UNLOADING), timeout
        )

    def close(self, timeout: float | None = None) -> bool:
        """Unload everything. False if that is not done within `timeout`."""
        with self._changed:
            for stream in self._streams.values():
                stream.aspire({})
            for name in self._streams:
                self._advance(name)
        if settled := self.wait_until_settled(timeout):
            self._loads.shutdown()
            self._unloads.shutdown()
        return settled

    def _wait_for_no(self, test: Callable[[Record[T]], bool], timeout: float | None) -> bool:
        def is_done() -> bool:
            return not any(any(map(test, each.records)) for each in self._streams.values())

        with self._changed:
            return self._changed.wait_for(is_done, timeout)

    def _advance(self, name: str) -> None:
        """Start everything that the policy allows."""
        stream = self._streams[name]
        while True:
            stream.forget_the_unwanted()
            if (record := self._choose(stream)) is None:
                break
            if record.state is State.START:
                record.state = State.LOADING
                self._loads.submit(self._load, name, record)
            else:
                record.state = State.UNLOADING
                self._unload_if_free(name, record)
        self._changed.notify_all()

    def _choose(self, stream: Stream[T]) -> Record[T] | None:
        records = {Snapshot(x.version, x.state, x.aspired): x for x in stream.records}
        chosen = self._policy(list(records))
        return records[chosen] if chosen else None

    def _load(self, name: str, record: Record[T]) -> None:
        with self._changed:
            # The stream may have changed while this waited for a thread, so ask again.
            record.state = State.START
            if self._choose(self._streams[name]) is not record:
                self._advance(name)
                return
            record.state = State.LOADING
        error = None
        try:
            self._reserve(record, record.loader.estimate_memory())
            record.loaded.append(record.loader.load())
            record.loader.warm_up(record.loaded[0])
        except BaseException as failure:
            error = as_serving_error(failure)
            log.warning("version %d of %s failed to load: %s", record.version, name, error)
        if error:
            self._free(name, record)
        with self._changed:
            record.error = error
            if error:
                self._end(record)
                self._plan_retry(name, record)
            elif record.aspired:
                record.state = State.AVAILABLE
                log.info("version %d of %s is available", record.version, name)
            else:
                record.state = State.UNLOADING
                self._unload_if_free(name, record)
            self._advance(name)
            self._retry_what_now_fits()

    def _reserve(self, record: Record[T], estimate: Mapping[str, int]) -> None:
        with self._changed:
            if problem := self._shortage(estimate):
                record.wanted = dict(estimate)
                raise ServingError(Code.RESOURCE_EXHAUSTED, problem)
            record.reserved = dict(estimate)
            self._reserved.update(estimate)

    def _shortage(self, estimate: Mapping[str, int]) -> str:
        for device, size in estimate.items():
            capacity = self._capacity(device)
            if capacity is not None and size > (free := capacity - self._reserved[device]):
                return (
                    f"it needs {size:,} bytes on {device}, where {free:,} of {capacity:,} are free"
                )
        return ""

    def _plan_retry(self, name: str, record: Record[T]) -> None:
        record.failures += 1
        if record.aspired and record.failures <= self._max_retries:
            retry = partial(self._retry, name, record, record.failures)
            record.cancel_retry = self._clock(self._retry_seconds, retry)

    def _retry(self, name: str, record: Record[T], failures: int) -> None:
        with self._changed:
            if record.state is State.END and record.aspired and record.failures == failures:
                record.stop_waiting()
                record.state = State.START
                self._advance(name)

    def _retry_what_now_fits(self) -> None:
        for name, stream in self._streams.items():
            for record in list(stream.records):
                if record.wanted is not None and not self._shortage(record.wanted):
                    self._retry(name, record, record.failures)

    def _release(self, name: str, record: Record[T]) -> None:
        with self._changed:
            record.handles -= 1
            self._unload_if_free(name, record)

    def _unload_if_free(self, name: str, record: Record[T]) -> None:
        if record.state is State.UNLOADING and not record.handles:
            self._unloads.submit(self._unload, name, record)

    def _unload(self, name: str, record: Record[T]) -> None:
        self._free(name, record)
        log.info("version %d of %s is unloaded", record.version, name)
        with self._changed:
            self._end(record)
            self._advance(name)
            self._retry_what_now_fits()

    def _free(self, name: str, record: Record[T]) -> None:
        record.loaded.clear()
        try:
            record.loader.unload()
        except BaseException as error:
            log.error("version %d of %s failed to unload: %s", record.version, name, error)

    def _end(self, record: Record[T]) -> None:
        self._reserved.subtract(record.reserved)
        record.reserved, record.state = {}, State.END
