"""Picks out the elements where a condition holds. How many there are is a size from data."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from xlapy.importers.tracing.tensor import Tensor, stack, where
from xlapy.ir import BOOL, I32, Builder, TensorType, ops
from xlapy.ir.sizes import maximum

_INDEX = TensorType((), I32)


def running_count(holds: Tensor) -> Tensor:
    """For each element of a vector, how many are true up to and including it."""
    window = maximum(holds.size, 1)
    add = Builder.trace((_INDEX, _INDEX), lambda inner, a, b: inner.add(a, b))
    scan = ops.ReduceWindow((window,), (1,), (1,), (1,), (window - 1,), (0,), add)
    return holds.to(I32).op(scan, holds.like(0, I32))


def true_positions(holds: Tensor) -> Tensor:
    """The i32 indices at which a vector is true, in order."""
    build, length = holds.build, holds.size
    if (known := build.frame.folded(holds.value)) is not None and known.dtype != object:
        return holds.like(np.flatnonzero(known), I32)
    holds, zero = holds.to(BOOL), holds.like(0, I32)
    ones = holds.to(I32)
    count = build.frame.count(ones.sum([0], keep=False).value, length)
    # A place beyond the table is skipped.
    places = where(holds, running_count(holds) - 1, length)
    replace = Builder.trace((_INDEX, _INDEX), lambda _, held, new: new)
    scatter = ops.Scatter((), (0,), (), (), (0,), 1, replace)
    return (
        zero.broadcast_to((length,)).op(scatter, places, holds.positions(0, I32)).slice(0, 0, count)
    )


def coordinates(positions: Tensor, shape: Sequence[int], axis: int = 0) -> Tensor:
    """For flat positions in a tensor of this shape, their indices, stacked along `axis`."""
    rows = []
    for at, size in enumerate(shape):
        steps = positions / maximum(math.prod(shape[at + 1 :]), 1)
        rows.append(steps.apply(ops.Remainder(), maximum(size, 1)) if at else steps)
    return stack(rows, axis)
