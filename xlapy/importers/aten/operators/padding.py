"""Padding. Amounts come in pairs from the last axis back, and a negative one cuts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from xlapy.importers.aten.registry import aten
from xlapy.importers.tracing.arranging import split_by_sizes
from xlapy.importers.tracing.tensor import Tensor, concatenate
from xlapy.ir import ops
from xlapy.ir.sizes import is_same, maximum, minimum

#: From a tensor, an axis and the two amounts, which are not negative.
_Rule: TypeAlias = Callable[[Tensor, int, int, int], Tensor]


def _by_axis(x: Tensor, amounts: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    return zip(reversed(range(x.rank)), amounts[::2], amounts[1::2])


@aten("constant_pad_nd")
def constant_pad(x: Tensor, amounts: Sequence[int], value: Any) -> Tensor:
    every = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    pad = ops.Pad(every[::2][::-1], every[1::2][::-1], [0] * x.rank)
    return x.op(pad, x.like(value).to(x.element))


def _reflect(x: Tensor, axis: int, low: int, high: int) -> Tensor:
    last = x.shape[axis] - 1
    edges = [(1, low + 1), (last - high, last)]
    before, after = (x.slice(axis, *edge).reverse(axis) for edge in edges)
    return concatenate([before, x, after], axis)


def _fold_reflection(x: Tensor, axis: int, low: int, high: int) -> Tensor:
    length = x.shape[axis] - low - high
    before, middle, after = split_by_sizes(x, axis, [low, length, high])
    before = before.reverse(axis).pad(axis, 1, length - low - 1)
    return middle + before + after.reverse(axis).pad(axis, length - high - 1, 1)


def _replicate(x: Tensor, axis: int, low: int, high: int) -> Tensor:
    def edge(index: int, count: int) -> Tensor:
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return x.slice(axis, index, index + 1).broadcast_to(shape)

    return concatenate([edge(0, low), x, edge(x.shape[axis] - 1, high)], axis)


def _fold_replication(x: Tensor, axis: int, low: int, high: int) -> Tensor:
    length = x.shape[axis] - low - high
    before, middle, after = split_by_sizes(x, axis, [low, length, high])
    before = before.sum([axis]).pad(axis, 0, length - 1)
    return middle + before + after.sum([axis]).pad(axis, length - 1, 0)


def _register(name: str, extend: _Rule, fold: _Rule) -> None:
    @aten(*[f"{name}_pad{rank}d" for rank in (1, 2, 3)])
    def pad(x: Tensor, amounts: Sequence[int]) -> Tensor:
        for axis, low, high in _by_axis(x, amounts):
            if not (is_same(low, 0) and is_same(high, 0)):
                x = extend(x, axis, maximum(low, 0), maximum(high, 0))
                x = x.pad(axis, minimum(low, 0), minimum(high, 0))
        return x

    @aten(*[f"{name}_pad{rank}d_backward" for rank in (1, 2, 3)])
    def pad_backward(gradient: Tensor, _: Tensor, amounts: Sequence[int]) -> Tensor:
        gradient = gradient.widened()
        for axis, low, high in _by_axis(gradient, amounts):
            gradient = gradient.pad(axis, maximum(-low, 0), maximum(-high, 0))
            gradient = fold(gradient, axis, maximum(low, 0), maximum(high, 0))
        return gradient


_register("reflection", _reflect, _fold_reflection)
_register("replication", _replicate, _fold_replication)
