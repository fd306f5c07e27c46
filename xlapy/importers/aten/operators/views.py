"""Ops that address a tensor's storage. PyTorch's fake tensors say where its elements lie."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from attrs import evolve, frozen

from xlapy.importers.aten.operators.shapes import overwrite
from xlapy.importers.aten.operators.windows import windows
from xlapy.importers.aten.registry import Call, StorageError, aten
from xlapy.importers.tracing.indexing import put
from xlapy.importers.tracing.tensor import Tensor, stack
from xlapy.ir import I32, U8, Array, ops
from xlapy.ir.sizes import are_same


@frozen(eq=False)
class _Layout:
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @staticmethod
    def of(fake: Any, node: Call) -> _Layout:
        shape, strides = (list(map(node.size, each)) for each in (fake.shape, fake.stride()))
        return _Layout(shape, strides, node.size(fake.storage_offset()))

    @property
    def order(self) -> list[int]:
        """The axes that move through storage, the outermost first."""
        moving = [x for x, size in enumerate(self.shape) if size != 1 and self.strides[x] != 0]
        return sorted(moving, key=lambda axis: -self.strides[axis])

    def span(self, axes: Sequence[int]) -> int:
        """How far these axes reach, from their first element to their last."""
        return 1 + sum((self.shape[axis] - 1) * self.strides[axis] for axis in axes)

    @property
    def is_dense(self) -> bool:
        """Whether it leaves no gap, and only an axis that is broadcast repeats an element."""
        order = self.order
        return all(self.strides[x] == self.span(order[at + 1 :]) for at, x in enumerate(order))

    def places(self) -> Array:
        """Of each element. This fixes open sizes."""
        grid = np.indices(list(map(int, self.shape)), sparse=True)
        return np.asarray(int(self.offset) + sum(x * int(y) for x, y in zip(grid, self.strides)))


def starts_storage(fake: Any, node: Call) -> bool:
    """Whether its elements are the first of its storage, with no gap between them."""
    layout = _Layout.of(fake, node)
    return layout.offset == 0 and layout.is_dense


def _stored(x: Tensor, layout: _Layout) -> Tensor:
    """The storage that a dense tensor covers."""
    order = layout.order
    still = [axis for axis in range(x.rank) if axis not in order]
    for axis in still:
        x = x.slice(axis, 0, 1)
    return x.transpose(*still, *order).flatten()


def _strided(storage: Tensor, layout: _Layout) -> Tensor:
    """Each axis cuts what the outer ones have left into windows, which seldom overlap."""
    order = layout.order
    x = storage.slice(0, layout.offset, layout.offset + layout.span(order))
    for at, axis in enumerate(order):
        x = windows(x, layout.shape[axis], layout.span(order[at + 1 :]), layout.strides[axis])
    x = x.squeeze(-1).transpose(*np.argsort(order))
    return x.op(ops.BroadcastInDim(layout.shape, sorted(order)))


def _elements_under(window: _Layout, layout: _Layout) -> Array:
    """For each element of the window, which of the layout's it is, or -1."""
    held, wanted = layout.places().ravel(), window.places()
    owners = np.full(max(held.max(initial=0), wanted.max()) + 1, -1)
    owners[held] = np.arange(held.size)
    return np.asarray(owners[wanted])


def _read(x: Tensor, layout: _Layout, window: _Layout) -> Tensor | None:
    """None, if the window has elements that are not among the tensor's."""
    if are_same(*[(each.offset, *each.shape, *each.strides) for each in (layout, window)]):
        return x
    if not layout.is_dense:
        picks = _elements_under(window, layout)
        return None if picks.min() < 0 else x.flatten().take(0, picks)
    start = window.offset - layout.offset
    if x.size == 0 or start < 0 or start + window.span(window.order) > layout.span(layout.order):
        return None
    return _strided(_stored(x, layout), evolve(window, offset=start))


def _base_of(view: Any) -> torch.fx.Node | None:
    """The node whose storage it shares, and reads in the same way."""
    made = view.args[0] if view.target is operator.getitem else view
    if not getattr(made.target, "is_view", False):
        return None
    fakes = view.meta["val"], made.args[0].meta["val"]
    kinds = {(each.dtype, each.is_conj(), each.is_neg()) for each in fakes}
    return made.args[0] if len(kinds) == 1 and torch._C._is_alias_of(*fakes) else None


@aten("as_strided", "as_strided_copy", "prims.as_strided.default")
def as_strided(
    x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None, *, node: Call
) -> Tensor:
    if 0 in shape:
        return x.like(0).broadcast_to(shape)
    source = node.fx.args[0]
    offset = _Layout.of(source.meta["val"], node).offset if offset is None else offset
    # The first base holds all that its views do, and is the likeliest to be dense.
    while base := _base_of(source):
        source = base
    window = _Layout(shape, strides, offset)
    found = _read(node.value_of(source), _Layout.of(source.meta["val"], node), window)
    if found is None:
        raise StorageError("it reads storage outside the elements of the graph's tensors")
    return found


@aten("as_strided_scatter", "prims.as_strided_scatter")
def as_strided_scatter(
    x: Tensor,
    values: Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int | None,
    *,
    node: Call,
) -> Tensor:
    if 0 in shape or x.size == 0:
        return x
    layout, values = _Layout.of(node.fakes[0], node), values.to(x.element)
    window = _Layout(shape, strides, layout.offset if offset is None else offset)
    if not layout.is_dense:
        picks = x.like(_elements_under(window, layout), I32)
        return put(x.flatten(), 0, picks, values).reshape(x.shape)
    storage, start = _stored(x, layout), window.offset - layout.offset
    if window.is_dense and 0 <= start <= storage.size - window.span(window.order):
        storage = overwrite(storage, 0, start, _stored(values, window))
    else:
        steps = [values.positions(axis, I32) * stride for axis, stride in enumerate(strides)]
        storage = put(storage, 0, sum(steps, x.like(start, I32)), values)
    return _strided(storage, evolve(layout, offset=0))


@aten("resize", "resize_as")
def resize(x: Tensor, _: Any, *, node: Call) -> Tensor:
    """The storage keeps its order. What it gains is undefined in PyTorch, and zero here."""
    size, layout = math.prod(node.shape), _Layout.of(node.fx.args[0].meta["val"], node)
    if size == 0 or x.size == 0:
        return x.like(0).broadcast_to(node.shape)
    if not layout.is_dense:
        raise StorageError("a tensor with gaps between its elements cannot be resized")
    storage = _stored(x, layout)
    window = evolve(_Layout.of(node.fakes[0], node), offset=0)
    return _strided(storage.pad(0, 0, size - storage.size), window)


@aten("set.source_Tensor")
def set_source(_: Tensor, source: Tensor) -> Tensor:
    return source


@aten("view_as_real", "view_as_real_copy")
def view_as_real(x: Tensor) -> Tensor:
    return stack([x.real(), x.imag()], -1)


@aten("view_as_complex", "view_as_complex_copy")
def view_as_complex(x: Tensor) -> Tensor:
    return x.at(-1, 0).op(ops.Complex(), x.at(-1, 1))


@aten("view.dtype", "view_copy.dtype", "prims.view_of_dtype")
def view_as_type(x: Tensor, _: Any, *, node: Call) -> Tensor:
    """The same bytes. A change of width changes the size of the last axis."""
    target, shape = node.element, node.shape
    if target == x.element:
        return x
    x = view_as_real(x) if x.element.is_complex else x.to(U8) if x.element.is_bool else x
    real = U8 if target.is_bool else target.real if target.is_complex else target
    shape = (*shape, 2) if target.is_complex else shape
    if real.bits > x.element.bits:
        x = x.reshape((*shape, real.bits // x.element.bits))
    x = x.op(ops.Bitcast(real) if real.bits == x.element.bits else ops.BitcastResize(real))
    return view_as_complex(x.reshape(shape)) if target.is_complex else x.reshape(shape)
