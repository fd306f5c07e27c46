"""Folds along an axis that are more than one op."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.importers.tracing.windows import fold_windows
from xlapy.ir import I32, I64, Op, ops
from xlapy.ir.sizes import maximum


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    """For an `x` whose peak is 0. The peak's term is kept apart, or it would swamp small ones."""
    peaks = x.equals(0).to(x.element).sum(axes)
    rest = where(x.equals(0), 0, x.exp()).sum(axes)
    return where(peaks > 0, (peaks - 1 + rest).apply(ops.Log1p()), rest.log())


def shifted_log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = x.max(axes)
    peak = where(abs(peak) < math.inf, peak, 0)
    return log_sum_exp(x - peak, axes) + peak


def position_of(best: Tensor, x: Tensor, axis: int, keepdims: int = 1, last: int = 0) -> Tensor:
    """As in NumPy, a NaN wins."""
    found, positions, keep = x.equals(best) | x.differs(x), x.positions(axis, I32), bool(keepdims)
    if last:
        return where(found, positions, 0).max([axis], keep).to(I64)
    return where(found, positions, x.shape[axis]).min([axis], keep).to(I64)


def running(x: Tensor, op: Op, initial: float, axis: int, *, reverse: bool = False) -> Tensor:
    """Each element folded with all before it along the axis, or with all after it.

    An open length stays open only if `initial` is the op's identity.
    """
    axis = x.axis(axis)
    sizes = [maximum(size, 1) if each == axis else 1 for each, size in enumerate(x.shape)]
    ones, none, reach = [1] * x.rank, [0] * x.rank, [size - 1 for size in sizes]
    low, high = (none, reach) if reverse else (reach, none)
    return fold_windows(x, op, initial, sizes, ones, ones, low, high)
