"""Emits a matrix product for a SIMD processor: packed, cache-blocked, register-tiled.

A task owns a block of rows and columns. It packs its columns of the right factor into panels
that stay in L2, then runs a tile of rows, which stays in L1, against each panel in turn.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xlapy.ir import ops
from xlapy.kernels.contraction import Contraction, unconverted
from xlapy.kernels.index import Index, within
from xlapy.kernels.kernel import Kernel, Read
from xlapy.kernels.lengths import live_at, live_points, steps_over
from xlapy.kernels.reductions import fold_in_order
from xlapy.kernels.routine import Memory, Register, Routine
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import Bindings, ceil_div, power_of_two_above
from xlapy.kernels.vector.accesses import VectorWriter
from xlapy.kernels.vector.gemm_blocks import Block, live_blocks, own_block, task_count
from xlapy.kernels.vector.gemm_sizes import Blocking
from xlapy.kernels.vector.prefetching import LINE_BYTES, prefetch, streamed
from xlapy.kernels.vector.staging import stage_transposed
from xlapy.kernels.writer import Lane

#: How far ahead of the row being packed the right factor is fetched.
_ROWS_AHEAD = 12
_MAX_UNROLLED_RUN = 3
_LOW_TILE = 2


class GemmEmitter:
    def __init__(
        self, kernel: Kernel, product: Contraction, operands: Sequence[Memory], blocking: Blocking
    ) -> None:
        self.far_rhs = streamed([product.rhs], product.columns, blocking.prefetched_operands)
        self.far_lhs = streamed([product.lhs], product.rows, blocking.prefetched_operands)
        self.kernel, self.product, self.blocking = kernel, product, blocking
        self.tiles = ceil_div(product.rows.extent, blocking.tile_rows)
        self.panels = ceil_div(product.columns.extent, blocking.panel_width)
        self.slabs = ceil_div(product.depth.extent, blocking.slab_depth)
        tasks = blocking.most_tasks if kernel.has_lengths else task_count(product, blocking)
        writer = self.writer = VectorWriter(operands, tasks, narrow_indices=blocking.narrow_indices)
        self.scope = Scope(writer, fold_in_order)
        self.rows, self.depth = (
            live_points(self.scope, x.axes) for x in (product.rows, product.depth)
        )
        self.lane = Lane(blocking.lanes).index
        self.step_lanes = power_of_two_above(blocking.tile_rows)

        element = product.total.element
        self.tile_size = blocking.tile_rows * blocking.panel_width
        live_tiles = blocking.tiles_per_task * blocking.panels_per_task if self.slabs > 1 else 1
        self.sums = writer.local(element, live_tiles * self.tile_size + blocking.panel_width)
        rhs_size = blocking.panels_per_task * blocking.slab_depth * blocking.panel_width
        self.packed_lhs = self._room_for_lhs() if blocking.packs_lhs else None
        self.packed_rhs = self._room_for_rhs(rhs_size) if blocking.packs_rhs else None

    def _room_for_lhs(self) -> Memory:
        blocking = self.blocking
        size = blocking.tile_rows * blocking.lhs_pitch
        size = self.step_lanes * blocking.slab_depth if blocking.lhs_by_steps else size
        return self.writer.local(self.product.total.element, size)

    def _room_for_rhs(self, size: int) -> Memory:
        return self.writer.local(self.product.total.element, size)

    def emit(self) -> Routine:
        blocks = live_blocks if self.kernel.has_lengths else own_block
        for block in blocks(self.scope, self.product, self.blocking):
            self._block(block)
        return self.writer.finish()

    def _block(self, block: Block) -> None:
        writer, blocking, product = self.writer, self.blocking, self.product
        self.scope, self.first_tile, last_tile, self.first_panel, last_panel = block
        # With no depth at all, one empty slab still gives the results.
        slabs = steps_over(writer, writer.greatest(self.depth, 1), blocking.slab_depth)
        with writer.loop(slabs) as slab:
            front = slab * blocking.slab_depth
            back = writer.least(front + blocking.slab_depth, self.depth)
            if self.packed_rhs:
                self._pack_rhs(self.packed_rhs, front, back, last_panel)
            with writer.loop(last_tile, self.first_tile) as tile:
                # The last tile steps back to stay whole, and skips the rows that it repeats.
                fresh = tile * blocking.tile_rows
                top = writer.at_most(fresh, product.rows.extent - blocking.tile_rows)
                if self.packed_lhs:
                    self._pack_lhs(self.packed_lhs, top, front, back)
                with writer.loop(last_panel, self.first_panel) as panel:
                    number = (tile - self.first_tile) * blocking.panels_per_task
                    slot = (number + panel - self.first_panel) * self.tile_size
                    slot = slot if self.slabs > 1 else Index.of(0)
                    for height in self._heights(top):
                        self._multiply(tile, top, height, panel, slab, back, slot)
                    with writer.when(within(slab - slabs + 1, 1)):
                        self._epilogue(top, fresh, panel, slot)

    def _heights(self, top: Index) -> Iterator[int]:
        """A tile with few live rows gets a lower microkernel, since weights often meet one row."""
        writer, full = self.writer, self.blocking.tile_rows
        if not (self.rows.terms and self.blocking.rhs_is_panels and full >= 2 * _LOW_TILE):
            yield full
            return
        with writer.when(within(self.rows - top - 1, _LOW_TILE)):
            yield _LOW_TILE
        with writer.when(within(self.rows - top - 1 - _LOW_TILE, self.rows.high)):
            yield full

    def _row(self, row: Index) -> Bindings:
        return live_at(self.scope, self.product.rows, row)

    def _packed_depth(self, front: Index, back: Index, grain: int) -> Index:
        """How much of a slab to pack, in whole grains."""
        if not self.depth.terms:
            return Index.of(self.blocking.slab_depth)
        depth = self.writer.at_most(self.writer.greatest(back - front, 0), self.blocking.slab_depth)
        return steps_over(self.writer, depth, grain) * grain

    def _rhs_at(self, step: Index, column: Index) -> Scope:
        return self.scope.bind(self.product.depth.at(step), self.product.columns.at(column))

    def _panel_place(self, panel: Index, step: Index, column: Index) -> Index:
        row = (panel - self.first_panel) * self.blocking.slab_depth + step
        return row * self.blocking.panel_width + column

    def _pack_rhs(self, packed: Memory, front: Index, back: Index, last_panel: Index) -> None:
        writer, blocking, product = self.writer, self.blocking, self.product
        width, rhs = blocking.panel_width, product.rhs
        transposed = product.depth.is_dense_for([rhs]) and not product.columns.is_dense_for([rhs])
        # Transposing goes by whole squares, and a slab of whole runs may end inside one.
        if transposed and blocking.slab_depth % blocking.lanes == 0:
            with writer.loop(last_panel, self.first_panel) as panel:
                stage_transposed(
                    writer,
                    rhs,
                    lambda step, column: self._rhs_at(front + step, panel * width + column),
                    packed,
                    lambda step, column: self._panel_place(panel, step, column),
                    (self._packed_depth(front, back, blocking.lanes), width),
                    blocking.lanes,
                )
            return
        with writer.loop(back, front) as step, writer.loop(last_panel, self.first_panel) as panel:
            prefetch(self._rhs_at(step + _ROWS_AHEAD, panel * width), self.far_rhs, width)
            for vector in range(blocking.panel_vectors):
                column = self.lane + vector * blocking.lanes
                value = self._rhs_at(step, panel * width + column).value(rhs)
                writer.store(packed, self._panel_place(panel, step - front, column), value)

    def _pack_lhs(self, packed: Memory, top: Index, front: Index, back: Index) -> None:
        writer, blocking, product = self.writer, self.blocking, self.product
        if blocking.lhs_by_steps:
            self._pack_steps(packed, top, front, back)
            return
        lanes, run = blocking.lanes, product.depth.inner.extent
        # Whole vectors of one run share their window position, and so their guard.
        vectors = (
            run // lanes if self.slabs == 1 and run % lanes == 0 and not self.depth.terms else 1
        )
        with (
            writer.loop(blocking.tile_rows) as row,
            writer.loop(self._packed_depth(front, back, lanes) // (vectors * lanes)) as group,
            writer.loop(vectors) as vector,
        ):
            step = (group * vectors + vector) * lanes + self.lane
            point = self.scope.bind(self._row(top + row), product.depth.at(front + step))
            writer.store(packed, row * blocking.lhs_pitch + step, point.value(product.lhs))

    def _pack_steps(self, packed: Memory, top: Index, front: Index, back: Index) -> None:
        """The rows of a tile lie side by side, so each step is one vector."""
        writer, product, lane = self.writer, self.product, Lane(self.step_lanes).index
        first, axis = product.rows.at(top), product.rows.axes[-1]
        start, guard = first[axis]
        tile = first | {axis: (start + lane, guard + within(lane, self.blocking.tile_rows))}
        next_line = first | {axis: (start + LINE_BYTES // product.lhs.element.itemsize, ())}
        with writer.loop(back, front) as step:
            here = self.scope.bind(product.depth.at(step))
            place = (step - front) * self.step_lanes + lane
            writer.store(packed, place, here.bind(tile).value(product.lhs))
            prefetch(here.bind(next_line), self.far_lhs, 1)

    def _lhs(self, top: Index, row: int, front: Index, step: Index) -> Register:
        if self.packed_lhs and self.blocking.lhs_by_steps:
            return self.writer.load(self.packed_lhs, (step - front) * self.step_lanes + row)
        if self.packed_lhs:
            return self.writer.load(self.packed_lhs, step - front + row * self.blocking.lhs_pitch)
        point = self.scope.bind(self._row(top + row), self.product.depth.at(step))
        return point.value(self.product.lhs)

    def _rhs(self, panel: Index, column: Index, front: Index, step: Index) -> Register:
        if self.packed_rhs:
            return self.writer.load(self.packed_rhs, self._panel_place(panel, step - front, column))
        return self._rhs_at(step, self._left(panel) + column).value(self.product.rhs)

    def _left(self, panel: Index) -> Index:
        """A last panel that is read in place steps back to stay whole, as masks take registers."""
        blocking, columns = self.blocking, self.product.columns.extent
        left = panel * blocking.panel_width
        if not blocking.reads_rhs_by_rows or columns < blocking.panel_width:
            return left
        return self.writer.at_most(left, columns - blocking.panel_width)

    def _multiply(
        self,
        tile: Index,
        top: Index,
        height: int,
        panel: Index,
        slab: Index,
        back: Index,
        slot: Index,
    ) -> None:
        """The microkernel: one tile of sums, held in registers across the depth."""
        writer, blocking, front = self.writer, self.blocking, slab * self.blocking.slab_depth
        initial = self.scope.value(self.product.total.reduction.initial[0])
        columns = [self.lane + each * blocking.lanes for each in range(blocking.panel_vectors)]
        places = [
            [slot + column + row * blocking.panel_width for column in columns]
            for row in range(height)
        ]
        sums = {place: writer.variable(initial, blocking.lanes) for row in places for place in row}
        if self.slabs > 1:
            with writer.when(within(slab - 1, self.slabs)):
                for place, total in sums.items():
                    writer.set(total, writer.load(self.sums, place))
        for step in self._steps(slab, front, back):
            self._prefetch(tile, panel, step)
            factors = [self._rhs(panel, column, front, step) for column in columns]
            for row, row_places in enumerate(places):
                scale = self._lhs(top, row, front, step)
                for place, factor in zip(row_places, factors):
                    term = writer.apply(self.product.multiply, scale, factor)
                    writer.set(sums[place], writer.apply(ops.Add(), writer.get(sums[place]), term))
        for place, total in sums.items():
            writer.store(self.sums, place, writer.get(total))

    def _steps(self, slab: Index, front: Index, back: Index) -> Iterator[Index]:
        """Open the loops over a slab's depth. A window is walked one contiguous run at a time."""
        writer, depth = self.writer, self.product.depth
        run = depth.inner.extent
        if self.packed_lhs or run == depth.extent:
            with writer.loop(back, front) as step:
                yield step
            return
        if self.slabs == 1 and self.blocking.reads_rhs_by_rows and len(depth.runs) == 3:
            # A loop for each run spares every step a division.
            taps = depth.outer.inner.extent
            with writer.loop(self.depth // (taps * run)) as plane, writer.loop(taps) as row:
                if run <= _MAX_UNROLLED_RUN:
                    yield from ((plane * taps + row) * run + inner for inner in range(run))
                    return
                with writer.loop(run) as inner:
                    yield (plane * taps + row) * run + inner
            return
        runs = self.blocking.slab_depth // run
        last = writer.least(slab * runs + runs, self.depth // run)
        with writer.loop(last, slab * runs) as outer, writer.loop(run) as inner:
            yield outer * run + inner

    def _prefetch(self, tile: Index, panel: Index, step: Index) -> None:
        """Fetch the next slab or the next task's stored panels, a little in each step."""
        blocking, rhs, depth = self.blocking, self.product.rhs, self.product.depth.extent
        if blocking.reads_rhs_by_rows and self.slabs > 1:
            width = blocking.panel_width
            prefetch(self._rhs_at(step + blocking.slab_depth, panel * width), self.far_rhs, width)
        several = blocking.panels_per_task < self.panels and blocking.tiles_per_task == self.tiles
        if not (blocking.rhs_is_panels and several and self.tiles >= 4 and self.slabs == 1):
            return
        rhs = unconverted(rhs)
        assert isinstance(rhs, Read)
        following = (self.first_panel + blocking.panels_per_task) * depth * blocking.panel_width
        visit = tile * blocking.panels_per_task + panel - self.first_panel
        tiles = steps_over(self.writer, self.rows, blocking.tile_rows)
        pace = steps_over(self.writer, Index.of(blocking.panel_width), tiles)
        ahead = self.writer.times(visit * depth + step, pace)
        self.writer.prefetch(self.writer.operands[rhs.operand], following + ahead)

    def _epilogue(self, top: Index, fresh: Index, panel: Index, slot: Index) -> None:
        writer, blocking, product = self.writer, self.blocking, self.product
        slot += panel * blocking.panel_width - self._left(panel)
        stop = writer.least(fresh + blocking.tile_rows, self.rows)
        with writer.loop(stop, fresh) as row:
            line = self.scope.bind(self._row(row))
            for vector in self._vectors():
                column = vector * blocking.lanes + self.lane
                point = line.bind(product.columns.at(panel * blocking.panel_width + column))
                place = slot + (row - top) * blocking.panel_width + column
                point.provide(product.total, writer.load(self.sums, place))
                point.write(self.kernel.writes)

    def _vectors(self) -> Iterator[Index]:
        count = self.blocking.panel_vectors
        if self.blocking.unrolls_epilogue:
            yield from map(Index.of, range(count))
        else:
            with self.writer.loop(count) as vector:
                yield vector
