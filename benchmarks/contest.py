"""One row of a benchmark: several engines compile the same thing, and then take turns."""

from __future__ import annotations

import ctypes
import gc
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from attrs import frozen

from benchmarks.timing import Call, Effort, Timing, time_interleaved, timed
from xlapy.ir import Array

OURS = "xlapy"
#: Results may differ by this fraction of their largest value, which covers reordered f32 sums.
TOLERANCE = 1e-4


@frozen
class Entry:
    timing: Timing
    compile_seconds: float
    #: How far this process's memory rose while the engine compiled and first ran. Linux only.
    peak_bytes: int | None
    #: Against the row's reference, or else the first peer's results.
    error: float
    #: From the file or text to the first result.
    first_seconds: float


@frozen
class Row:
    name: str
    size: str
    entries: Mapping[str, Entry]
    #: The least time that the machine's measured ceilings allow, and which of them decides it.
    roofline_seconds: float | None = None
    bound: str = ""
    tolerance: float = TOLERANCE

    @property
    def peers(self) -> list[str]:
        return [name for name in self.entries if name != OURS]

    def ratio(self, peers: Sequence[str] = ()) -> float:
        """Our median time over that of the fastest of the peers."""
        best = min(self.entries[name].timing.median for name in peers or self.peers)
        return self.entries[OURS].timing.median / best


def hold_contest(
    entrants: Mapping[str, Callable[[], Call]],
    effort: Effort,
    optional: Sequence[str] = (),
    reference: Callable[[], Call] | None = None,
) -> dict[str, Entry]:
    """An `optional` peer that is missing or cannot compile the program is left out, aloud."""
    calls, outputs, costs, firsts = {}, {}, {}, {}
    for name, prepare in entrants.items():
        before = _reset_peak_memory()
        try:
            calls[name], seconds = timed(prepare)
        except Exception as error:
            if name not in optional:
                raise
            print(f"{name} is left out: {type(error).__name__}: {str(error).strip()[:120]!r}")
            continue
        results, first_call_seconds = timed(calls[name])
        outputs[name], firsts[name] = list(map(np.array, results)), seconds + first_call_seconds
        costs[name] = seconds, None if before is None else _memory("VmHWM") - before
    first_peer = next(name for name in outputs if name != OURS)
    expected = reference()() if reference else outputs[first_peer]
    timings = time_interleaved(list(calls.values()), effort)
    return {
        name: Entry(timing, *costs[name], relative_error(outputs[name], expected), firsts[name])
        for name, timing in zip(calls, timings)
    }


def _memory(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def _reset_peak_memory() -> int | None:
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return None
    return _memory("VmRSS")


def relative_error(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """The worst difference in any result, over that result's largest value. NaN spreads."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return float("inf")
    errors = [np.abs(a - e).max() / np.abs(e).max() for a, e in zip(actual, expected)]
    return float(np.max(errors))


def geometric_mean(ratios: Sequence[float], floor: float = 0.0) -> float:
    return statistics.geometric_mean(max(ratio, floor) for ratio in ratios)
