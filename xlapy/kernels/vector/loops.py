"""Emits any kernel for a SIMD processor: tasks, then loops, then vectors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from xlapy.kernels.index import Index, within
from xlapy.kernels.kernel import Kernel, Read, Reduction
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
from xlapy.kernels.vector.accesses import VectorWriter
from xlapy.kernels.vector.loop_sizes import InOrder, LoopSizes, Rows, Strips, Tiles
from xlapy.kernels.vector.order import carried_read, split_at_order
from xlapy.kernels.vector.prefetching import prefetch, streamed
from xlapy.kernels.vector.reuse import Reuse, find_reuse
from xlapy.kernels.vector.staging import stage_transposed
from xlapy.kernels.writer import Lane


class LoopEmitter:
    def __init__(self, kernel: Kernel, operands: Sequence[Memory], sizes: LoopSizes) -> None:
        self.kernel, self.nest = kernel, sizes.nest
        self.span = Span.of(kernel.axes, kernel.expressions)
        self.fold_lanes = dict(zip(kernel.reductions, sizes.fold_lanes))
        self.writer = VectorWriter(operands, self.nest.tasks, narrow_indices=sizes.narrow_indices)
        self.scope = Scope(self.writer, self._reduce)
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

    def _share(self, task: Index, tasks: int, count: int) -> tuple[Index, Index]:
        """(stop, start) of one task's share of `count` steps."""
        size = ceil_div(count, tasks)
        return self.writer.at_most(task * size + size, count), task * size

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

        share = self._share(writer.task // sizes.pieces, sizes.outer_tasks, outer.extent)
        with writer.loop(*share) as position:
            plane = self.scope.bind(outer.at(position))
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

    def _along_row(self, row: Scope, piece: Index, pieces: int) -> Iterator[Scope]:
        """The vectors of one of `pieces` parts of a row. The last part takes the ragged end."""
        writer, inner, lanes = self.writer, self.span.inner, self.nest.lanes
        whole, rest = divmod(inner.extent, lanes)
        if whole:
            with writer.loop(*self._share(piece, pieces, whole)) as step:
                yield row.bind(inner.at(step * lanes + Lane(lanes).index))
        if rest:
            with writer.when(within(piece - (pieces - 1), 1)):
                yield row.bind(inner.at(Lane(power_of_two_above(rest)).index + whole * lanes))

    def _rows(self, sizes: Rows) -> None:
        writer, outer, pieces = self.writer, self.span.outer, sizes.pieces
        if sizes.kept_size and (reuse := find_reuse(self.kernel)):
            self.kept = reuse, writer.local(reuse.first.element, sizes.kept_size)
        # A row is read in its first sweep alone, so the next one is fetched during its last.
        far = streamed(self.kernel.writes, self.span.inner, sizes.prefetched_operands)
        far = [each for each in far if isinstance(each, Read)]
        own_rows = self._share(writer.task // pieces, sizes.row_tasks, outer.extent)
        with writer.loop(*own_rows) as position:
            row = self.scope.bind(outer.at(position))
            for point in self._along_row(row, writer.task % pieces, pieces):
                if self.kept:
                    reuse, kept = self.kept
                    row.value(reuse.reduction.results[0])
                    column = point.resolve(self.kernel.axes[-1].index)
                    point.provide(reuse.again, writer.load(kept, column))
                point.write(self.kernel.writes)
                if far:
                    prefetch(point.bind(outer.at(position + 1)), far, sizes.lanes)

    def _strips(self, sizes: Strips) -> None:
        (reduction,) = self.kernel.reductions
        writer, inner, depth = self.writer, self.span.inner, span_of(reduction)
        lanes, strips, at_once = sizes.lanes, sizes.strips, sizes.rows_at_once
        width = ceil_div(inner.extent // lanes, strips) * lanes
        totals = [writer.local(each.element, width + lanes) for each in reduction.initial]
        units = self.span.outer.extent * strips
        with writer.loop(*self._share(writer.task, sizes.tasks, units)) as unit:
            row, strip = self.scope.bind(self.span.outer.at(unit // strips)), unit % strips

            def columns() -> Iterator[tuple[Scope, Index]]:
                for point in self._along_row(row, strip, strips):
                    yield point, point.resolve(inner.axes[-1].index) - strip * width

            def sweep(steps: Sequence[Index]) -> None:
                for point, slot in columns():
                    held: Sequence[Register] = [writer.load(total, slot) for total in totals]
                    for step in steps:
                        held = fold_step(point.bind(depth.at(step)), reduction, held)
                    for total, value in zip(totals, held):
                        writer.store(total, slot, value)

            for point, slot in columns():
                for total, initial in zip(totals, reduction.initial):
                    writer.store(total, slot, point.value(initial))
            groups, rest = divmod(depth.extent, at_once)
            with writer.loop(groups) as group:
                sweep([group * at_once + each for each in range(at_once)])
            if rest:
                sweep([Index.of(step) for step in range(depth.extent - rest, depth.extent)])
            for point, slot in columns():
                for result, total in zip(reduction.results, totals):
                    point.provide(result, writer.load(total, slot))
                point.write(self.kernel.writes)

    def _tiles(self, sizes: Tiles) -> None:
        writer, writes, found = self.writer, self.kernel.writes, sizes.transposition
        lanes, shape = sizes.lanes, (sizes.height, sizes.width)
        far_down = streamed(writes, found.down, sizes.prefetched_operands)
        far_across = streamed(writes, found.across, sizes.prefetched_operands)
        tiles = {x: writer.local(x.element, sizes.height * sizes.pitch) for x in found.reads}

        def place(row: Index, column: Index) -> Index:
            return row * sizes.pitch + column

        count = math.prod(found.tile_counts(*shape))
        with writer.loop(*self._share(writer.task, sizes.tasks, count)) as number:
            point = found.tile(self.scope, number, *shape)
            for read, tile in tiles.items():
                stage_transposed(writer, read, point, tile, place, shape, lanes, read in far_down)
            with writer.loop(sizes.height) as row, writer.loop(sizes.width // lanes) as step:
                column = step * lanes + Lane(lanes).index
                here = point(row, column)
                for read, tile in tiles.items():
                    here.provide(read, writer.load(tile, place(row, column)))
                here.write(writes)
                prefetch(point(row + 2, column), far_across, lanes)
