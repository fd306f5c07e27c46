"""The shapes that a model is compiled for: made off the request threads, and only so many."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

from xlapy.ir import Array
from xlapy.serving.batching import NotBatchableError
from xlapy.serving.status import Code, ServingError, as_serving_error

#: Once the first shapes have used up the limit, a new one is compiled at most this often.
SECONDS_PER_EXTRA_SHAPE = 10.0

Program: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]


class Family:
    """The programs for inputs that differ only in their number of rows: a batch runner.

    A family that is not batched has one program, under the size 0. `pad` gives the size that a
    number of rows would best run at, if more sizes can be compiled.
    """

    def __init__(
        self, cache: ShapeCache, compile: Callable[[int], Program], pad: Callable[[int], int] | None
    ) -> None:
        self._cache, self.compile, self._pad = cache, compile, pad
        #: Replaced and never changed, so that it can be read without a lock.
        self.programs: dict[int, Program] = {}
        #: The compilations that are under way or have failed.
        self.attempts: dict[int, Future[None]] = {}
        self.retry_at: dict[int, float] = {}
        self.is_pinned = False

    def sizes(self, waiting_rows: int) -> Sequence[int]:
        """Never wait for a better size: ask for it, and use what there is meanwhile."""
        if self._pad and (best := self._pad(waiting_rows)) not in self.programs:
            self._cache.suggest(self, best)
        return sorted(self.programs) or [0]

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return (self.programs.get(0) or self.programs[len(arrays[0])])(arrays)

    @property
    def cost(self) -> int:
        return 0 if self.is_pinned else len(self.programs.keys() | self.attempts.keys())


class ShapeCache:
    """Keeps about `limit` programs, and drops the family that was used longest ago.

    Requests hold their family, so one that is dropped still serves those that are queued.
    """

    def __init__(self, limit: int, now: Callable[[], float] = time.monotonic) -> None:
        self._limit, self._now = limit, now
        self._compiler = ThreadPoolExecutor(1, "xlapy-compile")
        self._closed = False
        self._families: dict[Hashable, Family] = {}
        self._lock = threading.Lock()
        self._allowance, self._counted_at = float(limit), now()

    def pin(self, key: Hashable, family: Family) -> Family:
        """At load: keep `family` for good, unless `key` has one already. Returns the one kept."""
        family.is_pinned = True
        return self._families.setdefault(key, family)

    def find(
        self, key: Hashable, size: int, make: Callable[[], Family]
    ) -> tuple[Family, Future[None] | None]:
        """The family for `key`, and what to wait for if it cannot yet run `size` rows."""
        with self._lock:
            family = self._families.get(key) or make()
            attempt = None
            if max(family.programs, default=-1) < size:
                if size in family.retry_at and family.retry_at[size] <= self._now():
                    del family.retry_at[size], family.attempts[size]
                attempt = family.attempts.get(size) or self._start(family, size)
            self._families.pop(key, None)
            self._families[key] = family
            if attempt:
                self._evict(family)
            return family, attempt

    def get(self, key: Hashable) -> Family | None:
        with self._lock:
            return self._families.get(key)

    def suggest(self, family: Family, size: int) -> None:
        with self._lock:
            is_new = not (size in family.attempts or size in family.programs or self._closed)
            # Half the allowance is kept for requests that cannot run without it.
            if is_new and (family.is_pinned or self._spend(keeping=self._limit // 2)):
                family.attempts[size] = self._compiler.submit(self._compile, family, size)
                self._evict(family)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._compiler.shutdown(cancel_futures=True)
        while self._families:
            self._families.popitem()[1].programs = {}

    def _start(self, family: Family, size: int) -> Future[None]:
        if not family.is_pinned and not self._spend():
            raise ServingError(
                Code.RESOURCE_EXHAUSTED,
                f"too many different input shapes: after the first {self._limit}, this version "
                f"compiles one more every {SECONDS_PER_EXTRA_SHAPE:g} s. Pad the inputs to fewer "
                "shapes, use --enable_batching, or raise --max_compiled_shapes",
            )
        family.attempts[size] = self._compiler.submit(self._compile, family, size)
        return family.attempts[size]

    def _spend(self, keeping: int = 0) -> bool:
        now = self._now()
        earned = (now - self._counted_at) / SECONDS_PER_EXTRA_SHAPE
        self._allowance, self._counted_at = min(self._allowance + earned, self._limit), now
        if self._allowance < keeping + 1:
            return False
        self._allowance -= 1
        return True

    def _evict(self, keep: Family) -> None:
        excess = sum(family.cost for family in self._families.values()) - self._limit
        for key, family in list(self._families.items()):
            if excess > 0 and family is not keep and not family.is_pinned:
                excess -= self._families.pop(key).cost

    def _compile(self, family: Family, size: int) -> None:
        try:
            program = family.compile(size)
        except NotBatchableError as refusal:
            error: ServingError = NotBatchableError(refusal.code, refusal.message)
        except BaseException as failure:
            error = as_serving_error(failure)
        else:
            with self._lock:
                family.programs = {**family.programs, size: program}
                del family.attempts[size]
            return
        if error.code in (Code.RESOURCE_EXHAUSTED, Code.INTERNAL, Code.UNAVAILABLE):
            # The device may have room later, so this failure is not final.
            family.retry_at[size] = self._now() + SECONDS_PER_EXTRA_SHAPE
        raise error
