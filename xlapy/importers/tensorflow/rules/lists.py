"""A `TensorArray` of fixed length is a tensor with a row for each item."""

from __future__ import annotations

from attrs import frozen

from xlapy.importers.tensorflow.graphs import Step
from xlapy.importers.tensorflow.rules.registry import rule
from xlapy.importers.tensorflow.rules.shapes import read_shape
from xlapy.importers.tracing.loops import row, with_row
from xlapy.importers.tracing.tensor import Tensor, require
from xlapy.ir import I32


@frozen(eq=False)
class Unfilled:
    """A list that nothing has been written to, so that its items have no shape yet."""

    zero: Tensor
    length: int
    #: The items' shape as declared, with -1 for what it leaves open.
    declared: Tensor

    def filled(self, item_shape: tuple[int, ...]) -> Tensor:
        return self.zero.broadcast_to((self.length, *item_shape))


def _table(items: Tensor | Unfilled) -> Tensor:
    return items if isinstance(items, Tensor) else items.filled(tuple(read_shape(items.declared)))


@rule("TensorListReserve")
def _reserve(step: Step, shape: Tensor, length: Tensor) -> list[Unfilled]:
    return [Unfilled(shape.like(0, step["element_dtype"]), read_shape(length)[0], shape)]


@rule("TensorListFromTensor")
def _from_tensor(_: Step, x: Tensor, shape: Tensor) -> Tensor:
    return x


@rule("TensorListStack")
def _stack(step: Step, items: Tensor | Unfilled, shape: Tensor) -> Tensor:
    table, count = _table(items), step["num_elements"]
    require(count < 0 or count == table.shape[0], f"the list must have {count} items")
    return table


@rule("TensorListLength")
def _length(_: Step, items: Tensor | Unfilled) -> Tensor:
    if isinstance(items, Unfilled):
        return items.zero.like(items.length, I32)
    return items.like(items.shape[0], I32)


@rule("TensorListGetItem")
def _get(_: Step, items: Tensor | Unfilled, index: Tensor, shape: Tensor) -> Tensor:
    return row(_table(items), index)


@rule("TensorListGather")
def _gather(_: Step, items: Tensor | Unfilled, indices: Tensor, shape: Tensor) -> Tensor:
    return _table(items).take(0, indices)


@rule("TensorListSetItem")
def _set(_: Step, items: Tensor | Unfilled, index: Tensor, item: Tensor) -> Tensor:
    table = items.filled(item.shape) if isinstance(items, Unfilled) else items
    require(table.shape[1:] == item.shape, "the items of a list must have one shape")
    return with_row(table, index, item)
