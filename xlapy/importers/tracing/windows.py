"""Folds of a window that moves over a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.importers.tracing.tensor import Tensor
from xlapy.ir import Builder, Op, ops


def fold_windows(
    x: Tensor,
    op: Op,
    initial: float,
    sizes: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    low: Sequence[int],
    high: Sequence[int],
) -> Tensor:
    scalar = x.value.type.with_shape(())
    body = Builder.trace((scalar, scalar), lambda build, a, b: build.apply(op, a, b))
    fold = ops.ReduceWindow(sizes, strides, [1] * x.rank, dilations, low, high, body)
    return x.op(fold, x.like(initial))
