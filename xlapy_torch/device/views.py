"""Reads and writes through views, as steps on the value of a whole storage.

That value has the shape of the tensor that last filled the storage, and `base` is that tensor's
layout. So most ops need no step here, and most views are a slice and a transpose of the value.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from attrs import frozen

from xlapy.importers.aten.elements import tensor_of
from xlapy.importers.tracing.indexing import put
from xlapy.importers.tracing.tensor import Tensor
from xlapy.ir import I32, I64, U8, Array, ops
from xlapy.ir.sizes import is_same
from xlapy_torch.device.layouts import Layout, flat
from xlapy_torch.device.steps import CACHE_SIZE, Form, Step, StepBuilder, Traced, simple_step
from xlapy_torch.layouts import inverse


class Access(NamedTuple):
    """Its step takes the storage's value, then the new part if it writes, then the positions."""

    step: Step
    positions: tuple[int, ...]


@frozen
class _Window(Form):
    """The storage as a grid, of which the view is a slice.

    The sizes are the grid's, the slice's and the view's.
    """

    base_order: tuple[int, ...]
    #: The view's axes that lie along the grid's, from the outermost in.
    axes: tuple[int, ...]
    steps: tuple[int, ...]
    #: The grid's axes that it does not have the whole of.
    sliced: tuple[int, ...]

    def parts(
        self, sizes: Sequence[int], base: Tensor, positions: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[int], Sequence[int], list[Tensor]]:
        rank, given = len(self.steps), dict(zip(self.sliced, positions))
        grid = base.transpose(*self.base_order).reshape(sizes[:rank])
        zero = base.like(0, positions[0].element if positions else I32)
        starts = [given.get(axis, zero) for axis in range(rank)]
        return grid, sizes[rank : 2 * rank], sizes[2 * rank :], starts


@frozen
class _Read(_Window):
    def build(self, build: StepBuilder, sizes: Sequence[int], *operands: Tensor) -> list[Tensor]:
        part, counts, shape, starts = self.parts(sizes, operands[0], operands[1:])
        spans = [(count - 1) * step + 1 for count, step in zip(counts, self.steps)]
        if not all(isinstance(start.value.op, ops.Constant) for start in starts):
            part, starts = (
                part.op(ops.DynamicSlice(spans), *starts),
                [part.like(0, I32)] * len(spans),
            )
        for axis in self.sliced:
            start = int(starts[axis].known())
            part = part.slice(axis, start, start + spans[axis], self.steps[axis])
        part = part.reshape(shape[axis] for axis in self.axes)
        part = part.transpose(*map(self.axes.index, sorted(self.axes)))
        return [part.wrap(build.broadcast_in_dim(part.value, shape, sorted(self.axes)))]


@frozen
class _Write(_Window):
    def build(self, build: StepBuilder, sizes: Sequence[int], *operands: Tensor) -> list[Tensor]:
        base, part, *positions = operands
        grid, counts, _, starts = self.parts(sizes, base, positions)
        others = [axis for axis in range(part.rank) if axis not in self.axes]
        for axis in others:
            part = part if is_same(part.shape[axis], 1) else part.slice(axis, 0, 1)
        part = part.transpose(*others, *self.axes).reshape(counts)
        grid = grid.op(ops.DynamicUpdateSlice(), part, *starts) if self.sliced else part
        ordered = grid.reshape(base.shape[axis] for axis in self.base_order)
        return [ordered.transpose(*inverse(self.base_order))]


@frozen
class _Strided(Form):
    """For a view that is no slice: each element is found by its index.

    The sizes are the view's shape and strides.
    """

    base_order: tuple[int, ...]

    def build(self, build: StepBuilder, sizes: Sequence[int], *operands: Tensor) -> list[Tensor]:
        base, *part, offset = operands
        ordered, rank = base.transpose(*self.base_order), len(sizes) // 2
        elements, indices = ordered.flatten(), offset.to(I64).broadcast_to(sizes[:rank])
        for axis, stride in enumerate(sizes[rank:]):
            indices = indices + indices.positions(axis) * stride
        if not part:
            return [elements.take(0, indices)]
        elements = put(elements, 0, indices, part[0])
        return [elements.reshape(ordered.shape).transpose(*inverse(self.base_order))]


@frozen
class _Recast(Traced):
    """The storage as a vector of another type. The size is how many elements to add first."""

    base_order: tuple[int, ...]
    dtype: torch.dtype

    def run(self, sizes: Sequence[int], *operands: torch.Tensor) -> list[torch.Tensor]:
        elements = operands[0].permute(self.base_order).reshape(-1)
        if sizes[0]:
            elements = torch.cat([elements, elements.new_zeros(sizes)])
        if elements.is_complex() and elements.dtype != self.dtype:
            elements = torch.view_as_real(elements).reshape(-1)
        if self.dtype.is_complex and elements.dtype != self.dtype:
            return [torch.view_as_complex(elements.view(self.dtype.to_real()).reshape(-1, 2))]
        return [elements if elements.dtype == self.dtype else elements.view(self.dtype)]


@frozen
class _AsBytes(Form):
    def build(self, build: StepBuilder, sizes: Sequence[int], *operands: Tensor) -> list[Tensor]:
        return [operands[0].to(U8)]


AS_BYTES = Step(_AsBytes())


@lru_cache(CACHE_SIZE)
def recast(base: Layout, view: Layout) -> tuple[Step, Layout] | None:
    """If the view has another type than the value, or reaches past it: what mends that."""
    if base.dtype == view.dtype and view.nbytes <= base.nbytes:
        return None
    unit = max(base.dtype.itemsize, view.dtype.itemsize)
    nbytes = -(-max(base.nbytes, view.nbytes) // unit) * unit
    added = (nbytes - base.nbytes) // base.dtype.itemsize
    return simple_step(_Recast(base.order, view.dtype), (added,)), flat(view.dtype, nbytes)


@lru_cache(CACHE_SIZE)
def covers(base: Layout, view: Layout) -> bool:
    """Whether a write through the view leaves nothing of the value."""
    return view.is_dense and view.nbytes >= base.nbytes


@lru_cache(CACHE_SIZE)
def access(base: Layout, view: Layout, *, writes: bool = False) -> Access:
    """For a view that is not empty, and that needs no `recast`."""
    moving = [x for x in view.order if view.shape[x] > 1 and view.strides[x]]
    own = {view.strides[axis] for axis in moving}
    natural = {stride for size, stride in zip(base.shape, base.strides) if size > 1}
    spans = [range(view.strides[x] + 1, view.strides[x] * view.shape[x]) for x in moving]
    uncut = {stride for stride in natural if not any(stride in span for span in spans)}
    # The closer the grid is to the value's own shape, the less is left to reshape.
    for strides in (natural, own | uncut, own):
        found = _window(base, view, moving, sorted(strides | {1}, reverse=True), writes)
        if found:
            return found
    step = simple_step(_Strided(base.order), (*view.shape, *view.strides))
    return Access(step, (view.offset,))


def _window(
    base: Layout, view: Layout, moving: Sequence[int], strides: Sequence[int], writes: bool
) -> Access | None:
    """The view as a slice of the grid that has these strides, if it is one."""
    nesting = list(pairwise([base.size, *strides]))
    if any(outer % inner for outer, inner in nesting):
        return None
    grid = [outer // inner for outer, inner in nesting]
    starts = [view.offset % outer // inner for outer, inner in nesting]
    counts, steps = [1] * len(grid), [1] * len(grid)
    for axis in moving:
        along = next(at for at, stride in enumerate(strides) if stride <= view.strides[axis])
        steps[along], remainder = divmod(view.strides[axis], strides[along])
        last = starts[along] + (view.shape[axis] - 1) * steps[along]
        if remainder or counts[along] > 1 or last >= grid[along] or (writes and steps[along] > 1):
            return None
        counts[along] = view.shape[axis]
    sliced = tuple(axis for axis, size in enumerate(grid) if counts[axis] < size)
    form = (_Write if writes else _Read)(base.order, tuple(moving), tuple(steps), sliced)
    step = simple_step(form, (*grid, *counts, *view.shape))
    return Access(step, tuple(starts[axis] for axis in sliced))


def on_host(array: Array, base: Layout, view: Layout) -> torch.Tensor:
    """A CPU tensor with the view's elements, which may be on the array's memory."""
    value = tensor_of(array)
    if view == base:
        return value
    data = value.permute(base.order).contiguous().view(-1).view(torch.uint8)
    if view.nbytes > len(data):
        data = torch.cat([data, data.new_zeros(view.nbytes - len(data))])
    return data[: view.nbytes].view(view.dtype).as_strided(view.shape, view.strides, view.offset)
