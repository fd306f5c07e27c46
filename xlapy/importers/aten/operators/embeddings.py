"""Embeddings' gradients, bags of embeddings, and other reductions of consecutive segments."""

from __future__ import annotations

import math
from typing import Any

from xlapy.errors import XlapyError
from xlapy.importers.aten.operators.indexing import checked_from_either_end, embedding
from xlapy.importers.aten.operators.scatter import COMBINERS
from xlapy.importers.aten.operators.sorting import search
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.indexing import check_range, put, put_along, take_along
from xlapy.importers.tracing.selection import running_sum
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import I32, ops
from xlapy.ir.algebra import identity

_SUM, _MEAN, _MAX = range(3)
#: A write to this index is skipped.
_NOWHERE = -1


def _sums(length: int, indices: Tensor, rows: Tensor) -> Tensor:
    """A table of this length, with each row added at its index."""
    blank = rows.like(0).broadcast_to((length, *rows.shape[indices.rank :]))
    return put(blank, 0, indices, rows, ops.Add())


def _counts(length: int, indices: Tensor) -> Tensor:
    return _sums(length, indices, indices.like(1, I32).broadcast_to(indices.shape))


@aten("embedding_dense_backward")
def embedding_backward(
    gradient: Tensor, indices: Tensor, length: int, padding: int, by_frequency: bool
) -> Tensor:
    sums = _sums(length, where(indices.equals(padding), _NOWHERE, indices), gradient.widened())
    if not by_frequency:
        return sums
    return sums / _counts(length, indices).maximum(1).to(sums.element).unsqueeze(1)


@aten("embedding_renorm")
def embedding_renorm(table: Tensor, indices: Tensor, limit: float, order: float) -> Tensor:
    places = checked_from_either_end(indices.flatten(), table.shape[0])
    rows = table.take(0, places).widened()
    if math.isinf(order):
        norms = abs(rows).max([1]) if order > 0 else abs(rows).min([1])
    elif order == 0:
        norms = rows.differs(0).to(rows.element).sum([1])
    else:
        norms = abs(rows).apply(ops.Power(), order).sum([1]).apply(ops.Power(), 1 / order)
    scaled = where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return put(table, 0, places, scaled.to(table.element))


def _bag_numbers(indices: Tensor, offsets: Tensor) -> Tensor:
    return running_sum(_counts(indices.size, offsets), 0) - 1


def _greatest(count: int, bags: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """For each bag and column, the value and its first row. A NaN wins only if it comes first."""

    def least(values: Tensor) -> Tensor:
        nobody = values.like(bags.size).broadcast_to((count, *values.shape[1:]))
        return put(nobody, 0, bags, values, ops.Minimum())

    places = bags.positions(0, I32)
    is_first = least(places).take(0, bags).equals(places).unsqueeze(1)
    rows = where(rows.equals(rows) | is_first, rows, -math.inf)
    lowest = rows.like(-math.inf).broadcast_to((count, rows.shape[1]))
    best = put(lowest, 0, bags, rows, ops.Maximum())
    wins = rows.equals(best.take(0, bags)) | rows.differs(rows)
    return best, least(where(wins, places.unsqueeze(1), bags.size))


@aten("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _by_frequency: bool,
    mode: int,
    _sparse: bool,
    weights: Tensor | None,
    has_end: bool,
    padding: int,
    *,
    node: Call,
) -> list[Tensor]:
    check_range(offsets, "an offset", 0, indices.size)
    (offsets.equals(0) | (offsets.positions(0) > 0)).check("the first offset must be 0", offsets)
    if has_end and mode == _MEAN:
        # PyTorch would count the indices after it in the last bag's size, but not in its sum.
        check_range(offsets.at(0, offsets.size - 1), "the last offset", indices.size, indices.size)
    rows, numbers = embedding(table, indices).widened(), _bag_numbers(indices, offsets)
    bags = where(indices.equals(padding), _NOWHERE, numbers)
    winners = sizes = _counts(node.shape[0], bags)
    if mode == _MAX:
        best, places = _greatest(node.shape[0], bags, rows)
        is_filled = sizes.unsqueeze(1) > 0
        result, winners = where(is_filled, best, 0), where(is_filled, indices.take(0, places), 0)
    else:
        rows = rows if weights is None else rows * weights.widened().unsqueeze(1)
        result = _sums(node.shape[0], bags, rows)
        if mode == _MEAN:
            result = result / sizes.maximum(1).to(result.element).unsqueeze(1)
    # Those that the gradient does not need have whatever length PyTorch's kernel leaves them.
    extras = zip((numbers, sizes, winners), node.results[1:])
    return [result, *[x.pad(0, 0, type_.shape[0] - x.shape[0]) for x, type_ in extras]]


@aten("_embedding_bag_backward")
def embedding_bag_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _numbers: Tensor,
    sizes: Tensor,
    winners: Tensor,
    length: int,
    by_frequency: bool,
    mode: int,
    _sparse: bool,
    weights: Tensor | None,
    padding: int,
) -> Tensor:
    gradient = gradient.widened()
    sizes = sizes.slice(0, 0, gradient.shape[0]).unsqueeze(1)
    if mode == _MAX:
        blank = gradient.like(0).broadcast_to((length, gradient.shape[1]))
        return put_along(blank, 0, where(sizes > 0, winners, _NOWHERE), gradient, ops.Add())
    if mode == _MEAN:
        gradient = gradient / sizes.maximum(1).to(gradient.element)
    rows = _of_each_bag(gradient, indices, offsets)
    rows = rows if weights is None else rows * weights.widened().unsqueeze(1)
    return embedding_backward(rows, indices, length, padding, by_frequency)


def _of_each_bag(gradient: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """For each index, its bag's row. One after the end of the last bag has zeros."""
    return gradient.pad(0, 0, 1).take(0, _bag_numbers(indices, offsets))


@aten("_embedding_bag_per_sample_weights_backward")
def bag_weights_backward(
    gradient: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _numbers: Tensor,
    _mode: int,
    padding: int,
) -> Tensor:
    terms = _of_each_bag(gradient.widened(), indices, offsets) * table.take(0, indices).widened()
    return where(indices.equals(padding), 0, terms.sum([1], keep=False))


def _segments(
    x: Tensor, axis: int, lengths: Tensor | None, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each element's segment, and each segment's length. Both have the rank of `x`."""
    if offsets is None:
        assert lengths is not None
        offsets = running_sum(lengths, axis).pad(axis, 1, 0)
    else:
        count = offsets.shape[axis] - 1
        lengths = offsets.slice(axis, 1, count + 1) - offsets.slice(axis, 0, count)
    (lengths >= 0).check("a segment's length must not be negative", lengths)
    places = offsets.wrap(x.build.iota(x.shape[: axis + 1], offsets.element, axis))
    numbers, ones = search(offsets, places, right=True) - 1, [1] * (x.rank - 1 - axis)
    numbers = numbers.reshape([*numbers.shape, *ones]).broadcast_to(x.shape)
    return numbers, lengths.reshape([*lengths.shape, *ones])


@aten("segment_reduce")
def segment_reduce(
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: Any,
    node: Call,
) -> Tensor:
    x, axis, combine = x.widened(), x.axis(axis), COMBINERS.get(reduce)
    if combine is None:
        raise XlapyError(f"there is no reduction '{reduce}'")
    if offsets is None and lengths is not None and not unsafe:
        total = lengths.sum([axis])
        total.equals(x.shape[axis]).check(f"the lengths must add up to {x.shape[axis]}", total)
    numbers, sizes = _segments(x, axis, lengths, offsets)
    start = x.like(identity(combine, x.element) if initial is None else initial).to(x.element)
    result = put_along(start.broadcast_to(node.shape), axis, numbers, x, combine)
    if reduce != "mean":
        return result
    return result / (sizes if initial is None else sizes.maximum(1)).to(x.element)


@aten("_segment_reduce_backward")
def segment_reduce_backward(
    gradient: Tensor,
    result: Tensor,
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    initial: Any,
) -> Tensor:
    gradient, result, x, axis = gradient.widened(), result.widened(), x.widened(), x.axis(axis)
    numbers, sizes = _segments(x, axis, lengths, offsets)

    def of_segment(values: Tensor) -> Tensor:
        return take_along(values.broadcast_to(result.shape), axis, numbers)

    def over_segment(values: Tensor, combine: ops.Add | ops.Multiply) -> Tensor:
        start = values.like(identity(combine, values.element)).broadcast_to(result.shape)
        return of_segment(put_along(start, axis, numbers, values, combine))

    share = of_segment(gradient / sizes.to(x.element) if reduce == "mean" else gradient)
    if reduce in ("max", "min"):
        wins = x.equals(of_segment(result)) | x.differs(x)
        # PyTorch shares only a positive gradient among ties.
        ties = over_segment(wins.to(x.element), ops.Add())
        share = where(wins, where(share > 0, share / ties, share), 0)
    elif reduce == "prod":
        # A zero or a NaN cannot be divided out of the product.
        is_zero, is_nan = x.equals(0), x.differs(x)
        others = over_segment(where(is_zero | is_nan, 1, x), ops.Multiply())
        for is_special, factor in ((is_zero, 0), (is_nan, math.nan)):
            own = is_special.to(I32)
            others = where(over_segment(own, ops.Add()) > own, others * factor, others)
        others = others * x.like(1 if initial is None else initial).to(x.element)
        share = share * where(is_zero | is_nan, others, of_segment(result) / x)
    return where((numbers >= 0) & (numbers < result.shape[axis]), share, 0)
