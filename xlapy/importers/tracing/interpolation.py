"""The weights with which pixels are blended."""

from __future__ import annotations

from xlapy.importers.tracing.tensor import Tensor, where


def cubic_near(distance: Tensor, a: float) -> Tensor:
    """Keys's cubic kernel, up to a distance of 1."""
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def cubic_far(distance: Tensor, a: float) -> Tensor:
    """Keys's cubic kernel, at distances from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * a


def cubic(distance: Tensor, a: float) -> Tensor:
    far = where(distance < 2, cubic_far(distance, a), 0)
    return where(distance <= 1, cubic_near(distance, a), far)


def cubic_weights(t: Tensor, a: float = -0.75) -> list[Tensor]:
    """Of the four pixels around a place that lies `t` past the second."""
    return [cubic_far(t + 1, a), cubic_near(t, a), cubic_near(1 - t, a), cubic_far(2 - t, a)]
