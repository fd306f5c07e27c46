"""Emits any kernel for a SIMD processor: tasks, then loops, then vectors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from xlapy.kernels.index import Index, within
from xlapy.kernels.kernel import Kernel, Read, Reduction
from xlapy.kernels.lengths import (
    live_at,
    live_points,
    live_share,
    live_tasks,
    split_position,
    steps_over,
)
from xlapy.kernels.reductions import (
    each_point,
    fold_across_lanes,
    fold_in_order,
    fold_step,
    span_of,
)
from xlapy.kernels.routine import Memory, Register, Routine
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import Span, ceil_div, power_of_two_above
from xlapy.kernels.transposition import TilePoint
from xlapy.kernels.vector.accesses import VectorWriter
from xlapy.kernels.vector.loop_sizes import InOrder, LoopSizes, Rows, Strips, Tiles, work_of
from xlapy.kernels.vector.order import carried_read, split_at_order
from xlapy.kernels.vector.prefetching import prefetch, streamed
from xlapy.kernels.vector.reuse import Reuse, find_reuse
from xlapy.kernels.vector.staging import stage_transposed
from xlapy.kernels.writer import Lane

_ROWS_AHEAD = 4


class LoopEmitter:
    def __init__(self, kernel: Kernel, operands: Sequence[Memory], sizes: LoopSizes) -> None:
        self.kernel, self.nest = kernel, sizes.nest
        self.span = Span.of(kernel.axes, kernel.expressions)
        self.fold_lanes = dict(zip(kernel.reductions, sizes.fold_lanes))
        # Points in order keep the tasks that they have at full length.
        follows = kernel.has_lengths and not isinstance(self.nest, InOrder)
        tasks = sizes.most_tasks if follows else self.nest.tasks
        self.writer = VectorWriter(operands, tasks, narrow_indices=sizes.narrow_indices)
        self.scope = Scope(self.writer, self._reduce)
        #: How many tasks share the work, if the lengths decide that.
        self.live_tasks: Index | None = None
        if follows:
            costs = (live_points(self.scope, axes) * cost for cost, axes in work_of(kernel))
            self.live_tasks = live_tasks(self.writer, sum(costs, Index.of(0)), sizes.task_work)
        #: A row of values that a reduction leaves in local memory for the writes.
        self.kept: tuple[Reuse, Memory] | None = None

    def emit(self) -> Routine:
        match self.nest:
            case InOrder():
                self._in_order(self.nest)
            case Rows():
                self._rows(self.nest)
            case Strips():
                self._strips(self.nest)
            case Tiles():
                self._tiles(self.nest)
        return self.writer.finish()

    def _reduce(self, scope: Scope, reduction: Reduction) -> Sequence[Register]:
        lanes = self.fold_lanes[reduction]
        if self.kept and self.kept[0].reduction is reduction:
            return fold_across_lanes(scope, reduction, lanes, self._keep)
        if lanes and scope.lanes(reduction.free_axes) == 1:
            return fold_across_lanes(scope, reduction, lanes)
        return fold_in_order(scope, reduction)

    def _keep(self, point: Scope) -> None:
        assert self.kept
        reuse, row = self.kept
        column = point.resolve(reuse.reduction.axes[0].index)
        self.writer.store(row, column, point.value(reuse.first))

    def _count(self, span: Span) -> Index:
        return live_points(self.scope, span.axes)

    def _at(self, scope: Scope, span: Span, position: Index) -> Scope:
        return scope.bind(live_at(scope, span, position))

    def _share(self, task: Index, tasks: Index | int, count: Index) -> tuple[Index, Index]:
        """(stop, start) of one task's share of `count` steps."""
        if isinstance(tasks, Index):
            return live_share(self.writer, task, tasks, count)
        size = ceil_div(count.high, tasks)
        return self.writer.least(task * size + size, count), task * size

    def _in_order(self, sizes: InOrder) -> None:
        writer, writes, (outer, steps, row) = (
            self.writer,
            self.kernel.writes,
            split_at_order(self.span),
        )
        carried = carried_read(self.kernel, self.span) if sizes.carries_total else None

        def vectors(scope: Scope) -> Iterable[Scope]:
            piece = writer.task % sizes.pieces
            return self._along_row(scope, piece, sizes.pieces) if row.runs else [scope]

        share = self._share(writer.task // sizes.pieces, sizes.outer_tasks, self._count(outer))
        with writer.loop(*share) as position:
            plane = self._at(self.scope, outer, position)
            if not carried:
                for step in each_point(plane, steps):
                    for point in vectors(step):
                        point.write(writes)
                return
            for column in vectors(plane):
                total = writer.variable(writer.constant(0, carried.element), column.lanes(row.axes))
                for point in each_point(column, steps):
                    point.provide(carried, writer.get(total))
                    point.write(writes)
                    writer.set(total, point.value(writes[0].value))

    def _along_row(self, row: Scope, piece: Index, pieces: Index | int) -> Iterator[Scope]:
        """The vectors of one of `pieces` parts of a row. The last part takes the ragged end.

        The last live vector is written whole, since nothing needs the padding.
        """
        writer, inner, lanes = self.writer, self.span.inner, self.nest.lanes
        whole, rest = divmod(inner.extent, lanes)
        vectors = steps_over(writer, self._count(inner), lanes)
        if whole:
            with writer.loop(*self._share(piece, pieces, writer.at_most(vectors, whole))) as step:
                yield row.bind(inner.at(step * lanes + Lane(lanes).index))
        if rest:
            with writer.when(within(piece - pieces + 1, 1) + within(vectors - whole - 1, 1)):
                yield row.bind(inner.at(Lane(power_of_two_above(rest)).index + whole * lanes))

    def _rows(self, sizes: Rows) -> None:
        writer, outer = self.writer, self.span.outer
        row_tasks, pieces = (
            self._live_cut(self.live_tasks) if self.live_tasks else (sizes.row_tasks, sizes.pieces)
        )
        if sizes.kept_size and (reuse := find_reuse(self.kernel)):
            self.kept = reuse, writer.local(reuse.first.element, sizes.kept_size)
        # A row is read in its first sweep alone, so the next one is fetched during its last.
        far = streamed(self.kernel.writes, self.span.inner, sizes.prefetched_operands)
        # Padding between rows breaks the streams that a processor follows, of writes too.
        has_gaps = bool(outer.runs) and self.span.inner.has_lengths
        far = [each for each in far if isinstance(each, Read) or has_gaps]
        row_task, piece = writer.divide(writer.task, Index.of(pieces))
        with writer.loop(*self._share(row_task, row_tasks, self._count(outer))) as position:
            row = self._at(self.scope, outer, position)
            for point in self._along_row(row, piece, pieces):
                if self.kept:
                    reuse, kept = self.kept
                    row.value(reuse.reduction.results[0])
                    column = point.resolve(self.kernel.axes[-1].index)
                    point.provide(reuse.again, writer.load(kept, column))
                point.write(self.kernel.writes)
                if far:
                    prefetch(
                        self._at(point, outer, position + (_ROWS_AHEAD if has_gaps else 1)),
                        far,
                        sizes.lanes,
                    )

    def _live_cut(self, tasks: Index) -> tuple[Index | int, Index | int]:
        """How many tasks the rows are dealt out to, and how many pieces each row is cut into."""
        writer, row = self.writer, self.span.inner.axes
        # Each piece of a row would compute the row's reductions again.
        if not row or any(each.free_axes.isdisjoint(row) for each in self.kernel.reductions):
            return tasks, 1
        row_tasks = writer.greatest(writer.least(tasks, self._count(self.span.outer)), 1)
        return row_tasks, writer.greatest(writer.divide(tasks, row_tasks)[0], 1)

    def _strips(self, sizes: Strips) -> None:
        (reduction,) = self.kernel.reductions
        writer, inner, depth = self.writer, self.span.inner, span_of(reduction)
        lanes, strips, at_once = sizes.lanes, sizes.strips, sizes.rows_at_once
        width = ceil_div(inner.extent // lanes, strips) * lanes
        pitch, together = width + lanes, sizes.together
        totals = [writer.local(each.element, together * pitch) for each in reduction.initial]
        units = self._count(self.span.outer) // together * strips
        with writer.loop(*self._share(writer.task, self.live_tasks or sizes.tasks, units)) as unit:
            first, strip = unit // strips * together, unit % strips

            def columns() -> Iterator[tuple[Scope, Index]]:
                with writer.loop(together) as number:
                    row = self._at(self.scope, self.span.outer, first + number)
                    for point in self._along_row(row, strip, strips):
                        column = point.resolve(inner.axes[-1].index) - strip * width
                        yield point, number * pitch + column

            def sweep(steps: Sequence[Index]) -> None:
                for point, slot in columns():
                    held: Sequence[Register] = [writer.load(total, slot) for total in totals]
                    for step in steps:
                        held = fold_step(self._at(point, depth, step), reduction, held)
                    for total, value in zip(totals, held):
                        writer.store(total, slot, value)

            for point, slot in columns():
                for total, initial in zip(totals, reduction.initial):
                    writer.store(total, slot, point.value(initial))
            count, rest = self._count(depth), depth.extent % at_once
            with writer.loop(count // at_once) as group:
                sweep([group * at_once + each for each in range(at_once)])
            if depth.has_lengths:
                with writer.loop(count, count // at_once * at_once) as step:
                    sweep([step])
            elif rest:
                sweep([Index.of(step) for step in range(depth.extent - rest, depth.extent)])
            for point, slot in columns():
                for result, total in zip(reduction.results, totals):
                    point.provide(result, writer.load(total, slot))
                point.write(self.kernel.writes)

    def _each_tile(self, sizes: Tiles) -> Iterator[tuple[TilePoint, tuple[Index, Index]]]:
        """This task's tiles, each with its live height and width in whole vectors."""
        writer, found, lanes = self.writer, sizes.transposition, sizes.lanes
        sides = (self._count(found.down), sizes.height), (self._count(found.across), sizes.width)
        counts = [self._count(found.others), *[steps_over(writer, *side) for side in sides]]
        count = reduce(writer.times, counts)
        with writer.loop(
            *self._share(writer.task, self.live_tasks or sizes.tasks, count)
        ) as number:
            other, down, across = split_position(writer, number, counts)
            plane = self._at(self.scope, found.others, other)

            def part(place: Index, length: Index, size: int) -> Index:
                if not length.terms:
                    return Index.of(size)
                rest = writer.at_most(writer.greatest(length - place * size, 0), size)
                return steps_over(writer, rest, lanes) * lanes

            point = found.tile_at(plane, down * sizes.height, across * sizes.width)
            yield point, (part(down, *sides[0]), part(across, *sides[1]))

    def _tiles(self, sizes: Tiles) -> None:
        writer, writes, found = self.writer, self.kernel.writes, sizes.transposition
        lanes = sizes.lanes
        far_down = streamed(writes, found.down, sizes.prefetched_operands)
        far_across = streamed(writes, found.across, sizes.prefetched_operands)
        tiles = {x: writer.local(x.element, sizes.height * sizes.pitch) for x in found.reads}

        def place(row: Index, column: Index) -> Index:
            return row * sizes.pitch + column

        for point, shape in self._each_tile(sizes):
            for read, tile in tiles.items():
                stage_transposed(writer, read, point, tile, place, shape, lanes, read in far_down)
            with writer.loop(shape[0]) as row, writer.loop(shape[1] // lanes) as step:
                column = step * lanes + Lane(lanes).index
                here = point(row, column)
                for read, tile in tiles.items():
                    here.provide(read, writer.load(tile, place(row, column)))
                here.write(writes)
                prefetch(point(row + 2, column), far_across, lanes)
