"""`Unique`: a stable sort brings equal items together, with the earliest of them first."""

from __future__ import annotations

from xlapy.importers.onnx.operators.registry import operator
from xlapy.importers.tracing.indexing import put
from xlapy.importers.tracing.sorting import equal_runs, lexical_order, sort_keys, sorted_by
from xlapy.importers.tracing.tensor import Tensor
from xlapy.ir import I32, I64


@operator("Unique")
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> tuple[Tensor, ...]:
    x, axis = (x.flatten(), 0) if axis is None else (x, x.axis(axis))
    keys = sort_keys(x.move_axis(axis, 0).flatten(1)).transpose(1, 0)
    firsts, groups, counts = equal_runs(keys, lexical_order(keys))
    if not sorted:
        numbers = firsts.positions(0, I32)
        (by_first,) = sorted_by(firsts, numbers)
        firsts, counts = firsts.take(0, by_first), counts.take(0, by_first)
        groups = put(numbers, 0, by_first, numbers).take(0, groups)
    return x.take(axis, firsts), firsts.to(I64), groups.to(I64), counts.to(I64)
