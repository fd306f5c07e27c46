"""How the values of one tensor are spread, and the range that each calibration method takes."""

from __future__ import annotations

import numpy as np
from attrs import frozen

from xlapy.ir import Array

#: A value's bin is the top half of its f32 bits: 128 bins to each doubling, and the sign. Since
#: the bins are fixed, histograms add exactly, and so do not depend on how the data was batched.
BIN_COUNT = 1 << 16
_SIGN = BIN_COUNT // 2
_INFINITY = 0x7F80
#: Magnitudes this many bins below the largest count as zero.
_KEPT_BINS = 16 * 128
_KL_BINS = 2048
#: KL calibration never cuts off more than this share of the values.
_KL_MOST_CLIPPED = 0.01


@frozen(eq=False)
class Histogram:
    #: Infinite or NaN if any value was.
    low: float
    high: float
    bins: Array
    counts: Array

    @staticmethod
    def of(values: Array) -> Histogram:
        with np.errstate(over="ignore", invalid="ignore"):
            flat = np.ascontiguousarray(values, np.float32).reshape(-1)
            low, high = float(flat.min(initial=np.inf)), float(flat.max(initial=-np.inf))
        counts = np.bincount(flat.view(np.uint32) >> 16)
        bins = np.flatnonzero(counts)
        return Histogram(low, high, bins, counts[bins])

    def __add__(self, other: Histogram) -> Histogram:
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        bins, counts = np.append(self.bins, other.bins), np.append(self.counts, other.counts)
        return Histogram(float(low), float(high), *_merged(bins, counts))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).all())

    def trimmed(self) -> Histogram:
        """Without the detail near zero, which no quantization could keep."""
        magnitudes = self.bins % _SIGN
        is_tiny = magnitudes <= max(magnitudes.max(initial=0) - _KEPT_BINS, 0)
        bins = np.where(is_tiny | (magnitudes >= _INFINITY), 0, self.bins)
        return Histogram(self.low, self.high, *_merged(bins, self.counts))

    def percentile_range(self, percentile: float) -> tuple[float, float]:
        inner, outer = _edges(self.bins)
        order = np.argsort(inner)
        below = np.cumsum(self.counts[order])
        spare = below[-1] * (100 - percentile) / 100
        first = order[np.searchsorted(below, spare, "right")]
        last = order[np.searchsorted(below, below[-1] - spare)]
        low, high = min(inner[first], outer[first]), max(inner[last], outer[last])
        return max(self.low, float(low)), min(self.high, float(high))

    def kl_range(self, levels: int) -> tuple[float, float]:
        """Clipped where `levels` steps of magnitude lose the least information."""
        peak, nonzero = max(-self.low, self.high), self.bins > 0
        if levels >= _KL_BINS or not nonzero.any():
            return self.low, self.high
        # Zeros are left out: every range stores them exactly, and after a relu they swamp the rest.
        bins, counts = _merged(self.bins[nonzero] % _SIGN, self.counts[nonzero])
        edges = np.stack(_edges(bins), axis=1).reshape(-1)
        below = np.repeat(np.concatenate([[0], np.cumsum(counts)]), 2)[1:-1]
        mass = np.interp(np.linspace(0, peak, _KL_BINS + 1), edges, below)
        mass[-1] = below[-1]
        least = int(np.searchsorted(mass, mass[-1] * (1 - _KL_MOST_CLIPPED)))
        candidates = range(_KL_BINS, max(levels, least) - 1, -16)
        kept = min(candidates, key=lambda size: _divergence(np.diff(mass), size, levels))
        return max(self.low, -peak * kept / _KL_BINS), min(self.high, peak * kept / _KL_BINS)


def _merged(bins: Array, counts: Array) -> tuple[Array, Array]:
    distinct, places = np.unique(bins, return_inverse=True)
    return distinct, np.bincount(places, counts, len(distinct)).astype(np.int64)


def _edges(bins: Array) -> tuple[Array, Array]:
    """The end of each bin that is nearer to zero, and the other."""
    inner = bins.astype(np.uint32) << 16
    outer = np.where(bins == 0, inner, inner | 0xFFFF)
    return inner.view(np.float32).astype(np.float64), outer.view(np.float32).astype(np.float64)


def _divergence(counts: Array, size: int, levels: int) -> float:
    """Between the counts clipped to `size` bins, and those bins merged into `levels` steps."""
    clipped = counts[:size].copy()
    clipped[-1] += counts[size:].sum()
    steps, used = np.arange(size) * levels // size, clipped > 0
    evened = np.bincount(steps, counts[:size]) / np.maximum(np.bincount(steps, used), 1)
    actual, stored = clipped[used], np.maximum(evened[steps][used], 1e-9)
    actual, stored = actual / actual.sum(), stored / stored.sum()
    return float(np.sum(actual * np.log(actual / stored)))
