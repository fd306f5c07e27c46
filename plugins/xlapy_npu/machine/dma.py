"""The load and store engines. Each instruction gives the DRAM bursts that it moved."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from xlapy_npu.machine.config import BURST
from xlapy_npu.machine.functions import FOLDS, Array
from xlapy_npu.machine.isa import DTYPES, Region
from xlapy_npu.machine.memory import Memory, Shape, grid, reach

#: (start, steps, limit): it holds where `0 <= start + sum(coordinate * step) < limit`.
Bound: TypeAlias = tuple[int, tuple[int, ...], int]


class _Walk:
    """The positions of one transfer: those that exist, and of them those that reach DRAM."""

    def __init__(
        self,
        memory: Memory,
        shape: Shape,
        index: Sequence[Region],
        pads: Sequence[Bound],
        clips: Sequence[Bound],
    ) -> None:
        self.shape = shape
        self.pads, self.clips = (
            [each for each in bounds if not _always_holds(each, shape)] for bounds in (pads, clips)
        )
        self.index: Array | None = None
        for region in index:
            own = tuple(size if step else 1 for size, step in zip(shape, region.strides))
            self.index = memory.view(region, own).astype(np.int64)
        self.is_strided = not (index or self.pads or self.clips)

    def existing(self, tile: Region) -> Array:
        return self._offsets(grid(0, tile.strides, self.shape), self._holding(self.clips))

    def moved(self, region: Region) -> Array:
        offsets, chosen = grid(0, region.strides, self.shape), self._holding(self.clips + self.pads)
        if self.index is not None:
            chosen = chosen & (self.index >= 0)
            offsets = offsets if region.window is None else offsets + self.index
        return self._offsets(offsets, chosen)

    def _holding(self, bounds: Sequence[Bound]) -> Array:
        holds = np.ones((), bool)
        for start, steps, limit in bounds:
            place = grid(start, steps, self.shape)
            holds = holds & (place >= 0) & (place < limit)
        return holds

    def _offsets(self, offsets: Array, chosen: Array) -> Array:
        return np.asarray(np.broadcast_to(offsets, self.shape)[np.broadcast_to(chosen, self.shape)])

    def bursts(self, region: Region, offsets: Array) -> int:
        """Scattered elements share the bursts that they lie in, but each index takes one."""
        touched = np.sort(offsets * DTYPES[region.element].itemsize // BURST)
        distinct = int(np.count_nonzero(np.diff(touched))) + bool(touched.size)
        return max(distinct, 0 if self.index is None else self.index.size)


def _always_holds(bound: Bound, shape: Shape) -> bool:
    low, high = reach(bound[0], bound[1], shape)
    return low >= 0 and high < bound[2]


def _strided_bursts(region: Region, shape: Shape) -> int:
    """Each contiguous run takes whole bursts."""
    run = 1
    for stride, size in sorted(zip(map(abs, region.strides), shape)):
        if stride == run:
            run *= size
    return math.prod(shape) // run * -(-run * DTYPES[region.element].itemsize // BURST)


def _require_one_type(target: Region, source: Region) -> None:
    if target.element != source.element:
        raise ValueError("a transfer cannot change the element type")


def load(memory: Memory, shape: Shape, target: Region, source: Region, *selection: Any) -> int:
    """`selection` is the index, pads and clips of a `_Walk`."""
    _require_one_type(target, source)
    walk = _Walk(memory, shape, *selection)
    if walk.is_strided:
        memory.view(target, shape, writes=True)[...] = memory.view(source, shape)
        return _strided_bursts(source, shape)
    tile, places = memory.pick(target, partial(walk.existing, target), writes=True)
    tile[places] = 0
    tile, places = memory.pick(target, partial(walk.moved, target), writes=True)
    data, offsets = memory.pick(source, partial(walk.moved, source))
    tile[places] = data[offsets]
    return walk.bursts(source, offsets)


def store(
    memory: Memory, mode: str, shape: Shape, target: Region, source: Region, *selection: Any
) -> int:
    _require_one_type(target, source)
    walk = _Walk(memory, shape, *selection)
    if walk.is_strided and mode == "move":
        memory.view(target, shape, writes=True)[...] = memory.view(source, shape)
        return _strided_bursts(target, shape)
    tile, places = memory.pick(source, partial(walk.moved, source))
    data, offsets = memory.pick(target, partial(walk.moved, target), writes=True)
    if mode == "move":
        data[offsets] = tile[places]
        return walk.bursts(target, offsets)
    FOLDS[mode].at(data, offsets, tile[places])
    return 2 * walk.bursts(target, offsets)
