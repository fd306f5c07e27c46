"""Running sums, products and extrema."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from xlapy.importers.aten.operators.conversions import convert
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.arithmetic import is_nan
from xlapy.importers.tracing.loops import repeat_while
from xlapy.importers.tracing.reductions import running
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import I32, I64, Op, extremes, ops


def _accumulating(op: Op, initial: int) -> Callable[..., Tensor]:
    def accumulate(x: Tensor, dim: int, *, node: Call) -> Tensor:
        x = convert(x, node.element).widened()
        return running(x, op, initial, dim) if x.rank else x

    return accumulate


def _tracking(op: Op, end: int) -> Callable[..., tuple[Tensor, Tensor]]:
    def track(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """Of equal elements, or of NaNs, the position is the latest one's."""
        if not x.rank:
            return x, x.like(0, I64)
        best = running(x, op, extremes(x.element)[end], dim)
        records = where(x.equals(best) | is_nan(x), x.positions(dim, I32), 0)
        return best, running(records, ops.Maximum(), extremes(I32)[0], dim)

    return track


aten("cumsum")(_accumulating(ops.Add(), 0))
aten("cumprod")(_accumulating(ops.Multiply(), 1))
aten("cummax")(_tracking(ops.Maximum(), 0))
aten("cummin")(_tracking(ops.Minimum(), 1))


@aten("logcumsumexp", "_logcumsumexp")
def running_log_sum_exp(x: Tensor, dim: int) -> Tensor:
    """Each total is relative to its own prefix's peak. A step doubles how much the totals cover."""
    if not x.rank:
        return x
    x, index = x.widened(), x.iota(x.shape[dim])
    peak = running(x.real(), ops.Maximum(), -math.inf, dim)

    def share(part: Tensor) -> Tensor:
        # Two equal infinities have no difference.
        return where(part.equals(peak.to(part.element)), 1, (part - peak.to(part.element)).exp())

    def double(step: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (totals,), earlier = state, index - (step.like(1) << step)
        joined = totals + totals.take(dim, earlier) * share(peak.take(dim, earlier)).to(x.element)
        return [where((earlier >= 0).along(x.axis(dim), x.rank), joined, totals)]

    def is_short(step: Tensor, _: Sequence[Tensor]) -> Tensor:
        return (step.like(1) << step) < x.shape[dim]

    return repeat_while(is_short, [share(x)], double)[0].log() + peak.to(x.element)
