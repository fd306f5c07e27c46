"""Chooses the blocks, the tiles and each thread's share of a kernel on a grid."""

from __future__ import annotations

import math
from collections.abc import Sequence

from attrs import evolve, field, frozen

from xlapy.kernels.contraction import Contraction
from xlapy.kernels.kernel import Expr, Kernel, Reduction
from xlapy.kernels.machine import GridMachine
from xlapy.kernels.reductions import span_of
from xlapy.kernels.space import (
    Span,
    ceil_div,
    power_of_two_above,
    power_of_two_below,
    widest_itemsize,
)
from xlapy.kernels.transposition import Transposition, find_transposition
from xlapy.kernels.writer import LOCAL_ALIGNMENT

#: The side of a square of sums, and so the lanes of one read of shared memory.
QUAD = 4
#: Accesses that a thread starts before it waits for the first.
_IN_FLIGHT = 4
#: Neighbouring threads that it takes to use a whole line of memory.
_COALESCED_THREADS = 16
#: A shorter reduction is left to one thread.
_MIN_TEAM_WORK = 32
#: A product with fewer rows or columns runs as a reduction.
MIN_GEMM_SIDE = 8


@frozen
class Fetch:
    """A thread reads `lanes` neighbours of a factor at once, along the depth or across it."""

    by_depth: bool = True
    lanes: int = 1


@frozen
class GemmSizes:
    #: The threads form a square with this many on a side.
    threads_across: int
    #: Each thread has this many squares along each side, a whole row of threads apart.
    quads: int
    slab_depth: int
    unrolled_steps: int = 1
    lhs: Fetch = Fetch()
    rhs: Fetch = Fetch()

    @property
    def side(self) -> int:
        return self.threads_across * self.quads * QUAD

    @property
    def threads(self) -> int:
        return self.threads_across**2

    @property
    def pitch(self) -> int:
        """Padded, so that a factor stored down a column spreads over the banks."""
        return self.side + QUAD

    @property
    def staged_elements(self) -> int:
        """The shared memory of one factor: two stages of a slab."""
        return 2 * self.slab_depth * self.pitch

    def grid(self, product: Contraction) -> tuple[int, int, int]:
        down, across = (ceil_div(x.extent, self.side) for x in (product.rows, product.columns))
        return product.batch.extent, down, across


@frozen
class Points:
    """Each thread takes `lanes` neighbouring points, `repeats` times, a whole block apart."""

    threads: int
    lanes: int = 1
    repeats: int = 1


@frozen
class Tiles:
    """Each block transposes one square tile of the strided reads in shared memory."""

    transposition: Transposition
    threads: int
    side: int

    @property
    def pitch(self) -> int:
        """Odd, so that a column of the tile lies in all different banks."""
        return self.side + 1


@frozen
class Teams:
    """`size` threads share the reductions of one point of `owned`, or of `lanes` points."""

    owned: Span
    size: int
    lanes: int
    #: Whether the members are neighbouring threads, as suits a reduction along memory.
    adjacent: bool
    per_block: int
    #: The neighbouring points that a member writes at once, where a team owns a whole row.
    write_lanes: int
    #: For each reduction: the same for its inputs, or 0 if each thread computes it alone.
    fold_lanes: tuple[int, ...]
    shared_bytes: int
    in_flight: int = _IN_FLIGHT
    #: A row of up to this many steps per thread is unrolled, and so stays in registers.
    max_unrolled_steps: int = 8
    #: How many partial totals one thread folds between two barriers.
    radix: int = 8
    #: How many members fold their totals through registers, before any meet in shared memory.
    subgroup: int = field(default=1, repr=False)


_LARGE, _MEDIUM = GemmSizes(16, 2, 8), GemmSizes(16, 1, 16)
#: For a small product or a small machine, best first.
_SMALL = [GemmSizes(across, 1, depth) for across in (8, 4, 2) for depth in (16, 8, 4)]


def aligned(nbytes: int) -> int:
    """The room that an array takes in shared memory."""
    return ceil_div(nbytes, LOCAL_ALIGNMENT) * LOCAL_ALIGNMENT


def team_bytes(totals: int, itemsize: int = 8) -> int:
    """Room for so many partial totals to meet. All rounds take under twice the first one's."""
    return 2 * aligned(totals * max(itemsize, 8))


def choose_gemm(product: Contraction, machine: GridMachine) -> GemmSizes | None:
    """The largest tile that still gives every multiprocessor a block, if any fits a block."""
    depth, narrowest = product.depth, min(product.rows.extent, product.columns.extent)
    itemsize = product.total.element.itemsize

    def fits(tile: GemmSizes) -> bool:
        shared_bytes = 2 * aligned(tile.staged_elements * itemsize)
        return tile.threads <= machine.block_threads and shared_bytes <= machine.shared_bytes

    def is_filled(tile: GemmSizes) -> bool:
        blocks = math.prod(tile.grid(product))
        return 2 * narrowest > tile.side and blocks >= machine.resident_blocks

    # With 8-byte elements the sums of a large tile would not fit in registers.
    larger = (_LARGE, _MEDIUM) if itemsize <= 4 else (_MEDIUM,)
    tile = next(filter(fits, [*filter(is_filled, larger), *_SMALL]), None)
    if tile is None or narrowest < MIN_GEMM_SIDE:
        return None
    thread_share = tile.side * tile.slab_depth // tile.threads

    def fetch(factor: Expr, span: Span) -> Fetch:
        by_depth = depth.is_dense_for([factor]) or not span.is_dense_for([factor])
        lanes = _access_lanes(depth if by_depth else span, [factor], machine)
        return Fetch(by_depth, min(lanes, thread_share))

    # Two slabs make no loop, and unrolled outside one, loads are hoisted until registers spill.
    unrolled_steps = tile.slab_depth if depth.extent > 2 * tile.slab_depth else 1
    lhs, rhs = fetch(product.lhs, product.rows), fetch(product.rhs, product.columns)
    return evolve(tile, unrolled_steps=unrolled_steps, lhs=lhs, rhs=rhs)


def choose_loops(kernel: Kernel, machine: GridMachine) -> Points | Tiles | Teams:
    span = Span.of(kernel.axes, kernel.expressions)
    if teams := _choose_teams(kernel, span, machine):
        return teams
    lanes = repeats = 1
    if not any(axis.ordered for axis in kernel.axes):
        transposition = find_transposition(kernel, span, _COALESCED_THREADS)
        if transposition and (tiles := _choose_tiles(transposition, machine)):
            return tiles
        # A thread takes several points only if there are enough to keep the device busy.
        if span.extent >= machine.busy_threads:
            lanes = _access_lanes(span, kernel.writes, machine)
            repeats = 1 if kernel.reductions else _IN_FLIGHT // lanes
    free_points = math.prod(axis.extent for axis in kernel.axes if not axis.ordered)
    all_threads = ceil_div(free_points, lanes * repeats)
    return Points(min(machine.block_threads, power_of_two_above(all_threads)), lanes, repeats)


def _choose_tiles(transposition: Transposition, machine: GridMachine) -> Tiles | None:
    """The largest tile that fits. The threads cover whole rows of it, and each equally many."""
    for side in (32, 16, 8):
        tiles = Tiles(transposition, min(power_of_two_below(machine.block_threads), side**2), side)
        sizes = (side * tiles.pitch * read.element.itemsize for read in transposition.reads)
        if side <= tiles.threads and sum(map(aligned, sizes)) <= machine.shared_bytes:
            return tiles
    return None


def _choose_teams(kernel: Kernel, span: Span, machine: GridMachine) -> Teams | None:
    shared = [r for r in kernel.reductions if r.combiner and span_of(r).extent >= _MIN_TEAM_WORK]
    # Partial totals are folded by halves, and each thread may bring a vector of them.
    threads = power_of_two_below(machine.block_threads)
    while threads > 1 and team_bytes(threads * QUAD) > machine.shared_bytes:
        threads //= 2
    if not shared or threads == 1:
        return None
    per_row = [each for each in shared if each.free_axes.isdisjoint(span.inner.axes)]
    longest = max(per_row or shared, key=lambda each: span_of(each).extent)
    depth, owned = span_of(longest), span.outer if per_row else span
    points_coalesce = span.is_dense_for(longest.inputs) and span.extent >= _COALESCED_THREADS
    adjacent = bool(per_row) or not points_coalesce
    if adjacent:
        # Four rounds of accesses for each member, but enough members to read a whole line.
        fewest = _COALESCED_THREADS // _access_lanes(depth, longest.inputs, machine)
        wanted = power_of_two_above(depth.extent) // (4 * _IN_FLIGHT)
        lanes, size = 1, min(max(wanted, fewest), threads)
    else:
        # Enough members to keep the device busy, but enough teams in a block to read a whole line.
        lanes = _access_lanes(span, kernel.writes, machine)
        wanted = ceil_div(machine.busy_threads * lanes, span.extent)
        most = min(depth.extent // _IN_FLIGHT, threads // _COALESCED_THREADS)
        size = power_of_two_above(min(wanted, most))
        if size == 1:
            return None

    def fold_lanes(reduction: Reduction) -> int:
        if reduction not in shared or not reduction.free_axes <= set(owned.axes):
            return 0
        return _access_lanes(span_of(reduction), reduction.inputs, machine) if adjacent else 1

    per_block = min(threads // size, power_of_two_above(owned.extent // lanes))
    write_lanes = _access_lanes(span.inner, [write.value for write in kernel.writes], machine)
    folds = tuple(map(fold_lanes, kernel.reductions))
    teams = Teams(owned, size, lanes, adjacent, per_block, write_lanes, folds, machine.shared_bytes)
    return evolve(teams, subgroup=min(size, machine.subgroup_threads)) if adjacent else teams


def _access_lanes(span: Span, roots: Sequence[Expr], machine: GridMachine) -> int:
    """How many neighbouring points a thread takes: as many as one aligned access brings."""
    lanes = min(max(machine.access_bytes // max(widest_itemsize(roots), 4), 1), QUAD)
    return lanes if span.inner.extent % lanes == 0 and span.is_dense_for(roots) else 1
