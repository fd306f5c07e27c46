"""Sequences and optional values inside a graph. They exist only while it is built."""

from __future__ import annotations

from typing import Any

from xlapy.importers.onnx.graph import Graph
from xlapy.importers.onnx.operators.registry import Context, operator
from xlapy.importers.tracing.arranging import split_by_sizes
from xlapy.importers.tracing.tensor import Tensor, concatenate, integer, ints, require, stack
from xlapy.ir import I64


def _position(items: list[Tensor], position: Tensor | None, spare: int = 0) -> int:
    """By default the last one. `spare` allows places past the end."""
    at = len(items) - 1 + spare if position is None else integer(position)
    require(-len(items) <= at < len(items) + spare, f"position {at} is outside the sequence")
    return at + len(items) if at < 0 else at


@operator("SequenceEmpty", ignored=("dtype",))
def empty() -> list[Tensor]:
    return []


@operator("SequenceConstruct")
def construct(*items: Tensor) -> list[Tensor]:
    return list(items)


@operator("SequenceAt")
def item_at(items: list[Tensor], position: Tensor) -> Tensor:
    return items[_position(items, position)]


@operator("SequenceInsert")
def insert(items: list[Tensor], item: Tensor, position: Tensor | None = None) -> list[Tensor]:
    at = _position(items, position, spare=1)
    return [*items[:at], item, *items[at:]]


@operator("SequenceErase")
def erase(items: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    at = _position(items, position)
    return items[:at] + items[at + 1 :]


@operator("SequenceLength")
def length(items: list[Tensor], *, node: Context) -> Tensor:
    return node.constant(len(items), I64)


@operator("SequenceMap")
def map_over(items: list[Tensor], *others: Any, body: Graph, node: Context) -> tuple[Any, ...]:
    columns = [other if isinstance(other, list) else [other] * len(items) for other in others]
    results = [node.run(body, inputs) for inputs in zip(items, *columns, strict=True)]
    return tuple([result[at] for result in results] for at in range(len(body.outputs)))


@operator("ConcatFromSequence")
def join(items: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    require(items, "the sequence is empty")
    return stack(items, axis) if new_axis else concatenate(items, axis)


@operator("SplitToSequence")
def split(x: Tensor, sizes: Tensor | None = None, *, axis: int, keepdims: int) -> list[Tensor]:
    if sizes is not None and sizes.rank:
        return split_by_sizes(x, axis, ints(sizes))
    total, step = x.shape[x.axis(axis)], 1 if sizes is None else integer(sizes)
    parts = split_by_sizes(x, axis, [min(step, total - at) for at in range(0, total, step)])
    return parts if keepdims or sizes is not None else [part.squeeze(axis) for part in parts]


@operator("Optional", ignored=("type",))
def optional(value: Any = None) -> Any:
    return value


@operator("OptionalHasElement")
def has_element(value: Any = None, *, node: Context) -> Tensor:
    return node.constant(value is not None)


@operator("OptionalGetElement")
def get_element(value: Any) -> Any:
    require(value is not None, "the optional value is empty")
    return value
