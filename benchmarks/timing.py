"""Time several engines in turn, so that a machine that drifts slows them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from attrs import frozen

from xlapy.ir import Array

T = TypeVar("T")
#: One run of an engine that is ready.
Call = Callable[[], list[Array]]

_CPU_SECONDS_PER_TURN = 0.008
_CPU_SECONDS_PER_ENGINE = 0.1


@frozen
class Timing:
    """Seconds per call."""

    median: float
    first_quartile: float
    third_quartile: float
    calls: int

    @staticmethod
    def of(samples: Sequence[float]) -> Timing:
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return Timing(median, low, high, len(samples))

    @property
    def spread(self) -> float:
        """The interquartile range as a fraction of the median."""
        return (self.third_quartile - self.first_quartile) / self.median


@frozen
class Effort:
    """Each engine gets `rounds` turns, each at least `seconds_per_turn` and two calls long."""

    rounds: int = 7
    seconds_per_turn: float = 0.1


def timed(action: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    result = action()
    return result, time.perf_counter() - start


def wait_until_idle(patience: float = 1.0) -> None:
    """Let worker threads stop spinning, or they would take cores from the next engine."""
    interval = 0.01
    for _ in range(round(patience / interval)):
        before = time.process_time()
        time.sleep(interval)
        if time.process_time() - before < interval / 10:
            return


def time_interleaved(calls: Sequence[Callable[[], Any]], effort: Effort) -> list[Timing]:
    """One timing for each of `calls`. The one that goes first changes every round."""
    samples: list[list[float]] = [[] for _ in calls]
    for round_index in range(effort.rounds):
        for turn in range(len(calls)):
            engine = (round_index + turn) % len(calls)
            samples[engine] += _take_turn(calls[engine], effort.seconds_per_turn)
    return [Timing.of(seconds) for seconds in samples]


def _take_turn(call: Callable[[], Any], seconds: float) -> list[float]:
    wait_until_idle()
    call()  # Wakes the engine's threads and refills the caches.
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < 2 or time.perf_counter() < deadline:
        samples.append(timed(call)[1])
    return samples


def least_cpu_seconds(calls: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """For work on one core. Other processes hardly change it, so a few calls are enough."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, seconds in zip(calls, samples):
            if sum(seconds) > _CPU_SECONDS_PER_ENGINE:
                continue
            turn: list[float] = []
            while sum(turn) < _CPU_SECONDS_PER_TURN:
                start = time.process_time()
                call()
                turn.append(time.process_time() - start)
            seconds += turn
    return list(map(min, samples))
