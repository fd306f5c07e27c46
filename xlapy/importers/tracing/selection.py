"""Picks out the elements where a condition holds. How many there are is a size from data."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from xlapy.importers.tracing.indexing import put
from xlapy.importers.tracing.reductions import running
from xlapy.importers.tracing.tensor import Tensor, stack, where
from xlapy.ir import BOOL, I32, ops
from xlapy.ir.sizes import maximum


def running_sum(x: Tensor, axis: int) -> Tensor:
    return running(x, ops.Add(), 0, axis)


def running_count(holds: Tensor) -> Tensor:
    """For each element of a vector, how many are true up to and including it."""
    return running_sum(holds.to(I32), 0)


def packed(holds: Tensor, values: Tensor, table: Tensor) -> Tensor:
    """The values at which a vector is true, written to the start of a table, as many as fit."""
    return put(table, 0, where(holds, running_count(holds) - 1, -1), values)


def true_positions(holds: Tensor) -> Tensor:
    """The i32 indices at which a vector is true, in order."""
    build, length = holds.build, holds.size
    if (known := build.frame.folded(holds.value)) is not None and known.dtype != object:
        return holds.like(np.flatnonzero(known), I32)
    holds = holds.to(BOOL)
    count = build.frame.count(holds.to(I32).sum([0], keep=False).value, length)
    blank = holds.like(0, I32).broadcast_to((length,))
    return packed(holds, holds.positions(0, I32), blank).slice(0, 0, count)


def coordinates(positions: Tensor, shape: Sequence[int], axis: int = 0) -> Tensor:
    """For flat positions in a tensor of this shape, their indices, stacked along `axis`."""
    rows = []
    for at, size in enumerate(shape):
        steps = positions / maximum(math.prod(shape[at + 1 :]), 1)
        rows.append(steps.apply(ops.Remainder(), maximum(size, 1)) if at else steps)
    return stack(rows, axis)
