"""Finds the reads that are contiguous along another axis than the kernel's writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import evolve, frozen

from xlapy.kernels.index import Index, unflatten
from xlapy.kernels.kernel import Kernel, Read, Write
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import Span, ceil_div

#: The scope at a row and a column of the tile.
TilePoint = Callable[[Index, Index], Scope]

#: Each takes a tile of local memory.
_MAX_READS = 4
#: A side of fewer squares than this wastes much of its last, and of each line that it touches.
_SHORT_SIDE = 2


@frozen
class Transposition:
    """Reads that are contiguous `down` one run of a kernel whose writes go `across` another."""

    reads: tuple[Read, ...]
    down: Span
    across: Span
    others: Span

    def tile_counts(self, height: int, width: int) -> tuple[int, int, int]:
        tiles = ceil_div(self.down.extent, height), ceil_div(self.across.extent, width)
        return self.others.extent, *tiles

    def tile(self, scope: Scope, number: Index, height: int, width: int) -> TilePoint:
        other, down, across = unflatten(number, self.tile_counts(height, width))
        return self.tile_at(scope.bind(self.others.at(other)), down * height, across * width)

    def tile_at(self, plane: Scope, top: Index, left: Index) -> TilePoint:
        return lambda row, column: plane.bind(
            self.down.at(top + row), self.across.at(left + column)
        )


def find_transposition(kernel: Kernel, span: Span, min_side: int) -> Transposition | None:
    if kernel.reductions or span.inner.extent < min_side:
        return None
    reads = [each for each in kernel.expressions if isinstance(each, Read)]
    strided = [read for read in reads if span.stride(read) not in (0, 1, -1, None)]
    runs = span.outer.runs
    for number, run in enumerate(runs):
        down, others = Span((run,)), Span(runs[:number] + runs[number + 1 :])
        transposed = tuple(read for read in strided if down.stride(read) == 1)[:_MAX_READS]
        if transposed and down.extent >= min_side:
            found = Transposition(transposed, down, span.inner, others)
            return found if kernel.has_lengths else _lengthened(found, kernel, min_side)
    return None


def _lengthened(found: Transposition, kernel: Kernel, min_side: int) -> Transposition:
    """A short side, as the taps of a convolution's weights are, takes in the run that goes on."""
    accesses = [each for each in kernel.expressions if isinstance(each, Read | Write)]
    sides = {"down": found.reads, "across": [x for x in accesses if x not in found.reads]}
    for name, along in sides.items():
        side = getattr(found, name)
        if side.extent >= _SHORT_SIDE * min_side or any(each.guard for each in accesses):
            continue
        for run in found.others.runs:
            if all(side.stride(x) == 1 and Span((run,)).stride(x) == side.extent for x in along):
                others = Span(tuple(each for each in found.others.runs if each is not run))
                longer: dict[str, Any] = {name: Span((run, *side.runs))}
                return evolve(found, others=others, **longer)
    return found
