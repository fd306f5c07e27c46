"""The order of a tensor's axes in memory. A tensor crosses in that order, and so with no copy."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch

#: The axes from the outermost to the innermost, or None if that is their own order.
Order: TypeAlias = tuple[int, ...] | None


def memory_order(fake: Any) -> Order:
    """Axes of size 1 keep their places. So do all those of an expanded tensor."""
    if not isinstance(fake, torch.Tensor):
        return None
    strides = [x.node.hint if isinstance(x, torch.SymInt) else x for x in fake.stride()]
    long = [axis for axis, size in enumerate(fake.shape) if type(size) is not int or size > 1]
    if not all(strides[axis] for axis in long):
        return None
    moved = dict(zip(long, sorted(long, key=lambda axis: -strides[axis])))
    order = tuple(moved.get(axis, axis) for axis in range(fake.ndim))
    return None if order == tuple(range(fake.ndim)) else order


def inverse(order: tuple[int, ...]) -> list[int]:
    return list(map(order.index, range(len(order))))
