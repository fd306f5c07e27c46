"""Chooses the loop order, the vectors and the tasks of a kernel that is no matrix product."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from attrs import field, frozen

from xlapy.kernels.index import Axis
from xlapy.kernels.kernel import Expr, Kernel, Read, Reduction, Write, walk
from xlapy.kernels.machine import Machine
from xlapy.kernels.reductions import span_of
from xlapy.kernels.routine import Memory
from xlapy.kernels.space import Span, ceil_div, widest_itemsize
from xlapy.kernels.transposition import Transposition, find_transposition
from xlapy.kernels.vector.order import carried_read, split_at_order
from xlapy.kernels.vector.prefetching import LINE_BYTES, far_operands, streamed
from xlapy.kernels.vector.reuse import find_reuse, is_costly

#: Independent running totals, enough to hide the latency of an addition.
_CHAINS = 4
#: A reduction down at least this many rows keeps a strip of totals in local memory.
_MIN_STRIP_DEPTH = 32
_MIN_SHARED_DEPTH = 128
_MAX_ROWS_TOGETHER = 49
#: A point of fewer instructions than this is unrolled over two vectors.
_MAX_UNROLLED_COST = 100

#: Threads that write shorter pieces of the same rows would take cache lines from each other.
_MIN_PIECE = 256


@frozen
class Rows:
    """The rows are dealt out to `row_tasks` tasks, and each row is cut into `pieces` more."""

    lanes: int
    row_tasks: int = 1
    pieces: int = 1
    #: The local memory, in elements, that keeps a row's costly values for its second sweep.
    kept_size: int = 0
    prefetched_operands: frozenset[int] = frozenset()

    @property
    def tasks(self) -> int:
        return self.row_tasks * self.pieces


@frozen
class InOrder:
    """The axes before the first ordered one are dealt out, and each row is cut into `pieces`."""

    lanes: int
    outer_tasks: int
    pieces: int
    #: Whether each vector of a row is taken down the ordered axis alone, its total in a register.
    carries_total: bool

    @property
    def tasks(self) -> int:
        return self.outer_tasks * self.pieces


@frozen
class Strips:
    """Whole rows of a reduction's input are swept into a strip of totals, in memory's order."""

    lanes: int
    tasks: int
    strips: int
    rows_at_once: int
    #: How many rows of the result are swept together, because they read the same input.
    together: int = field(default=1, repr=False)


@frozen
class Tiles:
    """Strided reads are transposed into tiles of local memory, whose rows lie `pitch` apart."""

    transposition: Transposition
    lanes: int
    tasks: int
    height: int
    width: int
    pitch: int
    prefetched_operands: frozenset[int]


@frozen
class LoopSizes:
    nest: Rows | InOrder | Strips | Tiles
    #: For each reduction: the lanes to spread it over if its result is a scalar, or 0 for none.
    fold_lanes: tuple[int, ...]
    narrow_indices: bool
    #: With lengths, each call uses as many of these tasks as its work repays.
    most_tasks: int = field(default=1, repr=False)
    task_work: int = field(default=1, repr=False)


def choose_loops(kernel: Kernel, operands: Sequence[Memory], machine: Machine) -> LoopSizes:
    chooser = _Chooser(kernel, operands, machine)
    fold_lanes = tuple(map(chooser.fold_lanes, kernel.reductions))
    return LoopSizes(
        chooser.nest(), fold_lanes, machine.narrow_indices, chooser.tasks, machine.task_work
    )


def work_of(kernel: Kernel) -> Iterator[tuple[int, Sequence[Axis]]]:
    """For the writes and for each reduction: the cost of a point, and the axes of the points."""
    yield _cost(kernel.writes), kernel.axes
    inner = [axis for reduction in kernel.reductions for axis in reduction.axes]
    for reduction in kernel.reductions:
        free = [axis for axis in (*kernel.axes, *inner) if axis in reduction.free_axes]
        yield _cost(reduction.inputs), (*free, *reduction.axes)


def _cost(roots: Iterable[Expr], into_reductions: bool = False) -> int:
    """Roughly how many instructions one point takes."""
    return sum(16 if is_costly(x) else 1 for x in walk(roots, into_reductions=into_reductions))


def _is_dense(reduction: Reduction) -> bool:
    return span_of(reduction).is_dense_for(reduction.inputs)


class _Chooser:
    def __init__(self, kernel: Kernel, operands: Sequence[Memory], machine: Machine) -> None:
        self.kernel, self.machine, self.far = kernel, machine, far_operands(operands, machine)
        self.span = Span.of(kernel.axes, kernel.expressions)
        self.lanes = machine.lanes(widest_itemsize(kernel.expressions))
        #: A gather or a scatter is code for each lane, which wider vectors would only repeat.
        self.gather_lanes = min(self.lanes, machine.lanes(4))
        self.point_cost = _cost(kernel.writes)
        work = sum(cost * math.prod(x.extent for x in axes) for cost, axes in work_of(kernel))
        self.tasks = machine.task_count(work)
        last = self.span.inner.axes
        #: The reductions that vary along the innermost axis, and those that stay put.
        self.moving = [each for each in kernel.reductions if not each.free_axes.isdisjoint(last)]
        self.per_row = [each for each in kernel.reductions if each not in self.moving]
        self.is_ordered = any(axis.ordered for axis in kernel.axes)
        self.kept, self.kept_size = self._kept_row()

    def nest(self) -> Rows | InOrder | Strips | Tiles:
        if self.is_ordered:
            return self._in_order()
        if not self.span.runs or any(map(self._prefers_own_lanes, self.moving)):
            return self._rows(1)
        is_single = len(self.kernel.reductions) == len(self.moving) == 1
        if is_single and (self._is_deep(self.moving[0]) or self._rows_together() > 1):
            return self._strips(self.moving[0])
        if self.lanes > 1 and (found := find_transposition(self.kernel, self.span, self.lanes)):
            return self._tiles(found)
        accesses = (each for each in self.kernel.expressions if isinstance(each, Read | Write))
        if any(self.span.stride(access) not in (0, 1) for access in accesses):
            return self._rows(self.gather_lanes)
        if self.moving:
            return self._rows(_CHAINS * self.lanes)
        unrolls = self.point_cost < _MAX_UNROLLED_COST and self.lanes > 1
        return self._rows(2 * self.lanes if unrolls else self.lanes)

    def fold_lanes(self, reduction: Reduction) -> int:
        if reduction is self.kept:
            return _CHAINS * self.lanes
        if not reduction.combiner or span_of(reduction).inner.extent < 4:
            return 0
        return _CHAINS * self.lanes if _is_dense(reduction) else self.gather_lanes

    def _kept_row(self) -> tuple[Reduction | None, int]:
        """The reduction that leaves a row of values for the writes, and the room that they take."""
        sweeps_rows = self.span.runs and self.per_row and not (self.moving or self.is_ordered)
        reuse, length = find_reuse(self.kernel) if sweeps_rows else None, self.span.inner.extent
        if reuse and reuse.reduction.combiner and reuse.reduction.axes[0].extent == length:
            # The last vectors of the sweep may run past the row's end.
            size = length + _CHAINS * self.lanes
            fits = size * reuse.first.element.itemsize <= self.machine.l2_bytes // 2
            if fits and length >= self.lanes:
                return reuse.reduction, size
        return None, 0

    def _prefers_own_lanes(self, reduction: Reduction) -> bool:
        """Whether vectors should run along the reduction rather than across its results."""
        length, results = span_of(reduction).inner.extent, self.span.inner.extent
        if length < 8 or not reduction.combiner:
            return False
        if self.span.is_dense_for(reduction.inputs):
            return results < min(length, self.lanes // 2) and _is_dense(reduction)
        return _is_dense(reduction) or results < self.lanes // 2

    def _is_deep(self, reduction: Reduction) -> bool:
        wide = self.span.inner.extent > _CHAINS * self.lanes
        return wide and span_of(reduction).extent >= _MIN_STRIP_DEPTH

    def _rows_together(self) -> int:
        """All of them, if they are few and share a long read: the taps of a depthwise gradient."""
        outer, (reduction,) = self.span.outer, self.moving
        depth = span_of(reduction)
        if len(depth.runs) < 2:
            return 1
        reads = (each for each in walk(reduction.inputs) if isinstance(each, Read))
        shares = any(x.axes.isdisjoint(outer.axes) and depth.axes[0] in x.axes for x in reads)
        is_long = depth.extent >= _MIN_SHARED_DEPTH and self.span.inner.extent >= self.lanes
        fits = outer.extent <= _MAX_ROWS_TOGETHER and not self.kernel.has_lengths
        return outer.extent if is_long and fits and shares else 1

    def _rows(self, lanes: int) -> Rows:
        row_tasks = _evened(self.span.outer.extent, self.tasks)
        # Each piece of a row would compute the row's reductions again.
        most_pieces = 1 if self.per_row else self.tasks // row_tasks
        pieces = _evened(max(self.span.inner.extent // lanes, 1), most_pieces)
        prefetched = self.far if self.per_row and lanes > 1 else frozenset()
        return Rows(lanes, row_tasks, pieces, self.kept_size, prefetched)

    def _in_order(self) -> InOrder:
        outer, _, row = split_at_order(self.span)
        outer_tasks = _evened(outer.extent, self.tasks)
        threads_per_row = min(self.tasks, self.machine.threads) // outer_tasks
        pieces = _evened(
            max(row.extent // self.lanes, 1), min(threads_per_row, row.extent // _MIN_PIECE)
        )
        is_narrow = row.extent <= _CHAINS * self.lanes
        return InOrder(
            self.lanes,
            outer_tasks,
            pieces,
            is_narrow and bool(carried_read(self.kernel, self.span)),
        )

    def _strips(self, reduction: Reduction) -> Strips:
        machine, length, together = self.machine, self.span.inner.extent, self._rows_together()
        rows = self.span.outer.extent // together
        # A strip takes a quarter of L1 at most, and the threads on a row get equally many.
        vectors = ceil_div(length, self.lanes)
        fewest = ceil_div(together * vectors * machine.vector_bytes, max(machine.l1_bytes // 4, 1))
        threads_per_row = ceil_div(min(self.tasks, machine.threads), rows)
        strips = _evened(vectors, ceil_div(fewest, threads_per_row) * threads_per_row)
        # The ragged end joins the last strip, so only whole vectors are dealt out.
        strips = _evened(length // self.lanes, strips)
        rows_at_once = 8 if _cost(reduction.inputs, into_reductions=True) <= 4 else 4
        if together > 1:
            # Steps that lie in one run share the work of finding their place.
            run = span_of(reduction).inner.extent
            rows_at_once = next((n for n in (8, 7, 6, 5, 4) if run % n == 0), rows_at_once)
        tasks = _evened(rows * strips, self.tasks)
        return Strips(self.lanes, tasks, strips, rows_at_once, together)

    def _tiles(self, found: Transposition) -> Tiles:
        """A tile is made of squares of `lanes` by `lanes`, each transposed in registers."""
        lanes = min(self.lanes, 16)
        # From far memory, both sides must be long, or each line would cost its whole latency.
        is_far = streamed(self.kernel.writes, found.down, self.far)
        room = (self.machine.l2_bytes if is_far else self.machine.l1_bytes) // 2
        square_bytes = lanes**2 * sum(read.element.itemsize for read in found.reads)
        most_squares = max(room // square_bytes, 1)
        planes, down, across = found.tile_counts(lanes, lanes)
        tile_across = _evened(across, max(math.isqrt(most_squares), most_squares // down))
        tasks_per_column = ceil_div(self.tasks, planes * ceil_div(across, tile_across))
        most_down = min(most_squares // tile_across, ceil_div(down, tasks_per_column))
        height, width = lanes * _evened(down, most_down), lanes * tile_across
        tasks = _evened(math.prod(found.tile_counts(height, width)), self.tasks)
        # An odd number of lines keeps long rows out of each other's cache sets. Short ones would
        # be mostly padding.
        line = max(LINE_BYTES // widest_itemsize(found.reads), lanes)
        pitch = (ceil_div(width, line) | 1) * line if width >= 4 * line else width
        return Tiles(found, lanes, tasks, height, width, pitch, self.far)


def _evened(steps: int, most: int) -> int:
    """At most `most`: how many equal parts to cut the steps into, or how long to make each.

    Either way no part is empty.
    """
    return ceil_div(steps, ceil_div(steps, max(min(most, steps), 1)))
