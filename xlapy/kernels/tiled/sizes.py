"""Chooses how much of each axis goes into a tile, by a beam search over a cost model."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from attrs import frozen

from xlapy.kernels.contraction import Contraction
from xlapy.kernels.index import Axis, Index
from xlapy.kernels.kernel import Expr, Kernel, Literal, Read, Reduced, Write, walk
from xlapy.kernels.space import ceil_div
from xlapy.kernels.tile_work import TileMachine
from xlapy.kernels.tiled.access import divided_axes, sliding_pairs

_BEAM = 10
#: Smaller tiles mean more instructions, so they must promise at least this gain.
_WORTHWHILE = 0.88
#: Cycles that any instruction costs, and the temporaries of one shape that are alive at once.
_ISSUE_CYCLES, _LIVE_TEMPORARIES = 8, 3
#: The DMA and the matrix unit overlap, and still this share of the lesser's time counts, so that
#: of two tilings with the same bottleneck the one with less other work wins.
_HIDDEN_SHARE = 1 / 64
#: The bytes of a sum or of a temporary.
_WORD = 4

_Sizes: TypeAlias = tuple[int, ...]
_Numbers: TypeAlias = tuple[int, ...]


@frozen
class Tiling:
    #: A tile's extent along each axis, in the order in which their loops nest.
    sizes: Mapping[Axis, int]
    double_buffer: bool


@frozen
class _Place:
    """A step varies with `axes`, and sits as far out in the loops over `around` as it can."""

    axes: _Numbers
    around: _Numbers

    def trips(self, counts: _Sizes) -> int:
        last = max([axis for axis in self.axes if counts[axis] > 1], default=-1)
        return math.prod([counts[axis] for axis in self.around if axis <= last])

    def elements(self, sizes: _Sizes) -> int:
        return math.prod([sizes[axis] for axis in self.axes])


@frozen
class _Transfer:
    operand: int
    place: _Place
    itemsize: int
    #: The axes along which memory is contiguous.
    run: _Numbers
    windows: tuple[tuple[int, int, int], ...]


class TileSearch:
    """`offsets` says where each read and write lies once the operands' layouts are applied."""

    def __init__(
        self,
        kernel: Kernel,
        offsets: Mapping[Expr, Index],
        product: Contraction | None,
        machine: TileMachine,
    ) -> None:
        self._kernel, self._machine, self._product = kernel, machine, product
        self.axes = [*kernel.axes, *[axis for each in kernel.reductions for axis in each.axes]]
        self._numbers = {axis: number for number, axis in enumerate(self.axes)}
        blocks: dict[Axis, set[int]] = {axis: set() for axis in self.axes}
        for axis, block in divided_axes(list(offsets.values())):
            blocks[axis].add(block)
        side = max(machine.array, 1)
        self._ladders = [_ladder(axis.extent, blocks[axis], side) for axis in self.axes]
        self._transfers = list(dict.fromkeys(map(self._transfer, offsets, offsets.values())))
        spans = (product.batch, product.rows, product.columns, product.depth) if product else ()
        self._product_axes = [self._numbered(span.axes) for span in spans]
        in_unit = (
            set(walk([product.total])) - set(walk([product.lhs, product.rhs])) if product else ()
        )
        self._steps: Counter[_Place] = Counter()
        for expr in kernel.expressions:
            if not isinstance(expr, Literal | Read | Write) and expr not in in_unit:
                axes = expr.reduction.axes if isinstance(expr, Reduced) else ()
                self._steps[self._place(expr.axes.union(axes))] += 1

    def best(self, budget: float) -> Tiling | None:
        """The quickest sizes whose estimated footprint is within `budget` bytes."""
        beam = [(0,) * len(self.axes)]
        chosen: _Sizes | None = None
        least, idle_rounds = math.inf, 0
        while beam and idle_rounds < 3:
            ranked = []
            for rungs in beam:
                sizes = tuple([ladder[rung] for ladder, rung in zip(self._ladders, rungs)])
                cycles, fullness = self._estimate(sizes, budget)
                # Halving a product's footprint costs it about the root of 2 in traffic.
                ranked.append((cycles * max(fullness, 1) ** 0.5, fullness, rungs, sizes))
            ranked.sort()
            cycles, _, _, sizes = next((x for x in ranked if x[1] <= 1), (math.inf, 0, (), ()))
            if cycles < least * _WORTHWHILE:
                chosen, least, idle_rounds = sizes, cycles, 0
            elif chosen is not None:
                idle_rounds += 1
            if least < 2 * self._machine.latency:
                break
            beam = list(dict.fromkeys(x for each in ranked[:_BEAM] for x in self._smaller(each[2])))
        return None if chosen is None else Tiling(dict(zip(self.axes, chosen)), double_buffer=True)

    def smallest(self) -> list[Tiling]:
        """The last resorts, for when the search finds nothing that fits."""
        single = dict.fromkeys(self.axes, 1)
        # Rows that fit an aligned word or two are cheaper whole, since their sweeps share buffers.
        row_axes = self.axes[max(len(self._kernel.axes) - 1, 0) :]
        whole_rows = single | {axis: axis.extent for axis in row_axes}
        choices = [single] if self._product else [single, whole_rows]
        return [Tiling(sizes, double_buffer=False) for sizes in choices]

    def _smaller(self, rungs: _Numbers) -> Iterable[_Numbers]:
        for axis, rung in enumerate(rungs):
            if rung + 1 < len(self._ladders[axis]):
                yield (*rungs[:axis], rung + 1, *rungs[axis + 1 :])

    def _numbered(self, axes: Iterable[Axis]) -> _Numbers:
        return tuple(sorted(self._numbers[axis] for axis in axes))

    def _place(self, axes: frozenset[Axis]) -> _Place:
        inside = [each for each in self._kernel.reductions if axes.intersection(each.axes)]
        around = [x for each in inside for x in (*each.axes, *each.free_axes)] or self._kernel.axes
        return _Place(self._numbered(axes), self._numbered(axes.union(around)))

    def _transfer(self, expr: Expr, offset: Index) -> _Transfer:
        assert isinstance(expr, Read | Write)
        run, length = [], 1
        strided = [(abs(w), x) for x, w in expr.offset.terms.items() if isinstance(x, Axis)]
        for weight, axis in sorted(strided, key=lambda pair: pair[0]):
            if weight == length:
                run.append(self._numbers[axis])
                length *= axis.extent
        windows, used = [], set[Axis]()
        for coarse, ratio, fine in sliding_pairs([offset, *[each.index for each in expr.guard]]):
            if used.isdisjoint((coarse, fine)):
                used.update((coarse, fine))
                windows.append((self._numbers[coarse], ratio, self._numbers[fine]))
        axes = frozenset(self._kernel.axes) if isinstance(expr, Write) else expr.axes
        itemsize = expr.element.itemsize
        return _Transfer(expr.operand, self._place(axes), itemsize, tuple(run), tuple(windows))

    def _estimate(self, sizes: _Sizes, budget: float) -> tuple[float, float]:
        """The cycles, and the footprint as a share of what there is."""
        machine = self._machine
        counts = tuple([ceil_div(axis.extent, size) for axis, size in zip(self.axes, sizes)])
        # Engines overlap, except while the first tile goes through them all.
        dma = vector = matrix = first_tile = footprint = sums = 0.0
        most_trips = 1
        for trips, nbytes, cycles in self._transfer_costs(sizes, counts):
            dma, first_tile = dma + trips * cycles, first_tile + cycles
            footprint += nbytes * min(trips, 2)
            most_trips = max(most_trips, trips)
        for place, count in self._steps.items():
            elements = place.elements(sizes)
            cycles = count * (elements / machine.lanes + _ISSUE_CYCLES)
            vector, first_tile = vector + place.trips(counts) * cycles, first_tile + cycles
            footprint += _WORD * elements * min(count - 1 or 1, _LIVE_TEMPORARIES)
        if product := self._product:
            b, m, n, k = (math.prod([sizes[axis] for axis in each]) for each in self._product_axes)
            side, rate = machine.array, machine.products[product.lhs.element][1]
            # Each square of the right factor meets all the rows, or waits for the next to load.
            squares, fill_and_drain = b * ceil_div(k, side) * ceil_div(n, side), 2 * side
            cycles = squares * max(m * rate, side) + fill_and_drain
            sums = b * m * n
            matrix = math.prod(counts) * cycles + self._kernel_trips(counts) * sums / side
            # An epilogue reads the drained sums; with none, the store's buffer is the drain's.
            footprint += _WORD * sums * min(self._kernel_trips(counts), 2) * bool(self._steps)
        # With two buffers, two transfers wait out their latency together.
        waiting = most_trips * machine.latency / 2
        overlapped = max(dma, matrix) + min(dma, matrix) * _HIDDEN_SHARE
        total = max(overlapped, vector, waiting) + first_tile
        return total, max(footprint / budget, sums / max(machine.accumulators, 1))

    def _kernel_trips(self, counts: _Sizes) -> int:
        return math.prod(counts[: len(self._kernel.axes)])

    def _transfer_costs(self, sizes: _Sizes, counts: _Sizes) -> Iterable[tuple[int, int, float]]:
        """For each distinct transfer: how often it runs, its bytes and its cycles."""
        costs = {}
        for each in self._transfers:
            nbytes = each.place.elements(sizes) * each.itemsize
            for coarse, ratio, fine in each.windows:
                apart = sizes[coarse] * sizes[fine]
                nbytes = nbytes // apart * min(apart, ratio * (sizes[coarse] - 1) + sizes[fine])
            run = each.itemsize
            for axis in each.run:
                run *= sizes[axis]
                if counts[axis] > 1:
                    break
            waste = ceil_div(run, self._machine.burst) * self._machine.burst / run
            cycles = nbytes * waste / self._machine.bandwidth + _ISSUE_CYCLES
            # Sweeps over the same whole rows, as in a softmax, share one load.
            looped = tuple([axis for axis in each.place.axes if counts[axis] > 1])
            costs[each.operand, looped, nbytes] = each.place.trips(counts), nbytes, cycles
        return costs.values()


def _ladder(extent: int, blocks: set[int], array: int) -> Sequence[int]:
    """Sizes that roughly halve: whole blocks for as long as possible, then parts of a block."""
    unit = math.lcm(*blocks) if blocks else array if extent >= 2 * array else 1
    if blocks and unit >= extent:
        unit = min(blocks)
    sizes, units = [extent], ceil_div(extent, unit)
    while units > 1:
        units = ceil_div(units, 2)
        sizes.append(units * unit)
    while (size := sizes[-1]) > 1:
        factor = next((each for each in (2, 3, 5, 7) if size % each == 0), 2)
        sizes.append(ceil_div(size, factor))
    return sizes
