"""`Unique`: a stable sort brings equal items together, with the earliest of them first."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xlapy.importers.onnx.operators.indexing import scatter
from xlapy.importers.onnx.operators.registry import operator
from xlapy.importers.tracing.loops import repeat, row
from xlapy.importers.tracing.selection import running_count, true_positions
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import I32, I64, Builder, ops
from xlapy.ir.sizes import is_same
from xlapy.passes.lowering.sort import total_order_rank


@operator("Unique")
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> tuple[Tensor, ...]:
    x, axis = (x.flatten(), 0) if axis is None else (x, x.axis(axis))
    length, places = x.shape[axis], x.iota(x.shape[axis])
    keys = _keys(x.move_axis(axis, 0).flatten(1)).transpose(1, 0)
    order = _lexical_order(keys, places)
    in_order = keys.take(1, order)
    is_new = in_order.differs(in_order.take(1, places - 1)).reduce(ops.Or(), False, [0], keep=False)
    is_new = is_new | places.equals(0)
    starts = true_positions(is_new)
    firsts, counts = order.take(0, starts), starts.pad(0, -1, 1, length) - starts
    groups = _placed(order, running_count(is_new) - 1)
    if not sorted:
        numbers = starts.positions(0, I32)
        by_first = _sorted_by(firsts, numbers)
        firsts, counts = firsts.take(0, by_first), counts.take(0, by_first)
        groups = _placed(by_first, numbers).take(0, groups)
    return x.take(axis, firsts), firsts.to(I64), groups.to(I64), counts.to(I64)


def _keys(x: Tensor) -> Tensor:
    """Integers in the same order. As in NumPy, the zeros are equal, and so are NaNs, at the end."""
    if not x.element.is_float:
        return x.to(I32) if x.element.bits < 32 else x
    x = x.widened()
    x = where(x.differs(x), math.nan, where(x.equals(0), 0, x))
    return x.wrap(total_order_rank(x.build, x.value))


def _lexical_order(keys: Tensor, places: Tensor) -> Tensor:
    """Of the columns. It sorts by each row in turn, from the last."""
    count = keys.shape[0]

    def by_row(step: Tensor, held: Sequence[Tensor]) -> list[Tensor]:
        return [_sorted_by(row(keys, count - 1 - step).take(0, held[0]), held[0])]

    if is_same(count, 1):
        return _sorted_by(keys.squeeze(0), places)
    return places if is_same(count, 0) else repeat(count, [places], by_row)[0]


def _sorted_by(keys: Tensor, values: Tensor) -> Tensor:
    scalars = [each.value.type.with_shape(()) for each in (keys, keys, values, values)]
    less = Builder.trace(scalars, lambda build, a, b, *_: build.compare("LT", a, b))
    return keys.wrap(keys.build.apply_all(ops.Sort(0, less), keys.value, values.value)[1])


def _placed(permutation: Tensor, values: Tensor) -> Tensor:
    return scatter(values, permutation.unsqueeze(1), values, "none")
