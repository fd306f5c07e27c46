"""The matrix product of `gemm.py`, with a matrix unit for its microkernel.

Both factors are read in groups of as many steps as the unit is deep. A panel of the right factor
is laid out as [group, column, step], and a tile of the left one as [fragment, group, row, step].
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from xlapy.ir import ElementType
from xlapy.kernels.index import Index, within
from xlapy.kernels.kernel import Expr, Kernel, Read
from xlapy.kernels.lengths import steps_over
from xlapy.kernels.routine import Memory, Register
from xlapy.kernels.space import Bindings, ceil_div, power_of_two_below
from xlapy.kernels.unit_tile import UnitProduct, UnitTile, as_fragment, interleaved
from xlapy.kernels.vector.gemm import GemmEmitter
from xlapy.kernels.vector.gemm_sizes import Blocking
from xlapy.kernels.vector.staging import transpose_square
from xlapy.kernels.writer import Lane


class UnitGemmEmitter(GemmEmitter):
    def __init__(
        self, kernel: Kernel, found: UnitProduct, operands: Sequence[Memory], blocking: Blocking
    ) -> None:
        self.found, self.unit = found, found.unit
        #: The steps that packing takes at once.
        self.grain = blocking.lanes * self.unit.depth
        # An odd number of grains keeps the rows of a tile out of each other's cache sets.
        self.lhs_pitch = (blocking.slab_depth // self.grain | 1) * self.grain
        super().__init__(kernel, found.product, operands, blocking)

    def _room_for_lhs(self) -> Memory:
        rows = ceil_div(self.blocking.tile_rows, self.unit.rows) * self.unit.rows
        return self.writer.local(self.unit.lhs, rows * self.lhs_pitch)

    def _room_for_rhs(self, size: int) -> Memory:
        return self.writer.local(self.unit.rhs, size)

    def _groups(self, steps: Index) -> Index:
        return (steps + self.unit.depth - 1) // self.unit.depth

    def _factor(self, factor: Expr, element: ElementType, line: Bindings, step: Index) -> Register:
        depth = self.product.depth
        is_live = within(self.depth - 1 - step, depth.extent) if depth.has_lengths else ()
        return self.found.factor_at(self.scope.bind(depth.at(step), line), factor, element, is_live)

    def _group_place(self, panel: Index, step: Index, column: Index | int) -> Index:
        return self._panel_place(panel, step, Index.of(column) * self.unit.depth)

    def _pack_rhs(self, packed: Memory, front: Index, back: Index, last_panel: Index) -> None:
        writer, blocking, product, unit = self.writer, self.blocking, self.product, self.unit
        lanes, rhs = blocking.lanes, product.rhs
        along = Lane(self.grain).index

        def read(step: Index, panel: Index, column: Index) -> Register:
            line = product.columns.at(panel * blocking.panel_width + column)
            return self._factor(rhs, unit.rhs, line, step)

        by_depth = product.depth.is_dense_for([rhs]) and not product.columns.is_dense_for([rhs])
        if by_depth and blocking.slab_depth % self.grain == 0:
            with (
                writer.loop(last_panel, self.first_panel) as panel,
                writer.loop(blocking.panel_vectors) as vector,
                writer.loop(self._packed_depth(front, back, self.grain) // self.grain) as grain,
            ):
                step, left = grain * self.grain, vector * lanes
                square = [read(front + step + along, panel, left + each) for each in range(lanes)]
                for number, value in enumerate(transpose_square(writer, square, unit.depth)):
                    place = self._group_place(panel, step + number * unit.depth, left)
                    writer.store(packed, place + along, value)
            return
        with (
            writer.loop(self._groups(back), front // unit.depth) as group,
            writer.loop(last_panel, self.first_panel) as panel,
            writer.loop(blocking.panel_vectors) as vector,
        ):
            step, left = group * unit.depth, vector * lanes
            lines = [read(step + each, panel, left + self.lane) for each in range(unit.depth)]
            place = self._group_place(panel, step - front, left) + along
            writer.store(packed, place, interleaved(writer, lines, lanes, 1))

    def _pack_lhs(self, packed: Memory, top: Index, front: Index, back: Index) -> None:
        writer, height, unit = self.writer, self.blocking.tile_rows, self.unit
        with writer.loop(ceil_div(height, unit.rows)) as fragment:
            first = fragment * unit.rows
            rows = [
                self._row(top + writer.at_most(first + n, height - 1)) for n in range(unit.rows)
            ]
            for step, lanes in self._lhs_vectors(front, back):
                along = front + step + Lane(lanes).index
                lines = [self._factor(self.product.lhs, unit.lhs, row, along) for row in rows]
                place = first * self.lhs_pitch + step * unit.rows + Lane(lanes * unit.rows).index
                writer.store(packed, place, interleaved(writer, lines, lanes, unit.depth))

    def _lhs_vectors(self, front: Index, back: Index) -> Iterator[tuple[Index, int]]:
        """Open the loops over a slab. Gives a vector's first step in it, and its lanes."""
        writer, depth, lanes = self.writer, self.product.depth, self.grain
        run = depth.inner.extent
        # A vector that stays within one run of a window is contiguous.
        if run < depth.extent and run % self.unit.depth == 0:
            if self.slabs == 1 and not depth.has_lengths:
                lanes = min(lanes, power_of_two_below(run))
                with (
                    writer.loop(depth.extent // run) as outer,
                    writer.loop(ceil_div(run, lanes)) as n,
                ):
                    yield outer * run + writer.at_most(n * lanes, run - lanes), lanes
                return
            lanes = math.gcd(lanes, run)
        steps = writer.at_most(self._packed_depth(front, back, lanes), depth.extent)
        with writer.loop(steps_over(writer, steps, lanes)) as vector:
            yield vector * lanes, lanes

    def _lhs(self, top: Index, row: int, front: Index, step: Index) -> Register:
        unit, lane = self.unit, Lane(self.unit.lhs_layout.lane_count).index
        if self.packed_lhs:
            place = (step - front) * unit.rows + row * self.lhs_pitch + lane
            matrix = self.writer.load(self.packed_lhs, place)
        else:
            matrix = super()._lhs(top, row, front, step + lane)
        return as_fragment(self.writer, matrix, unit.lhs_layout)

    def _rhs(self, panel: Index, column: Index | int, front: Index, step: Index) -> Register:
        writer, unit, rhs = self.writer, self.unit, self.product.rhs
        lane = Lane(unit.rhs_layout.lane_count).index
        if self.packed_rhs:
            matrix = writer.load(
                self.packed_rhs, self._group_place(panel, step - front, column) + lane
            )
        else:
            assert isinstance(rhs, Read)
            line = (panel * self.product.depth.extent + step) * self.blocking.panel_width
            stored = writer.load(writer.operands[rhs.operand], line + lane + column * unit.depth)
            matrix = writer.convert(stored, unit.rhs)
        return as_fragment(writer, matrix, unit.rhs_layout)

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
        writer, blocking, front = self.writer, self.blocking, slab * self.blocking.slab_depth
        initial = self.scope.value(self.product.total.reduction.initial[0])
        sums = UnitTile(writer, self.unit, height, blocking.panel_width, initial)

        def place(row: Index, column: Index) -> Index:
            return slot + row * blocking.panel_width + column

        if self.slabs > 1:
            with writer.when(within(slab - 1, self.slabs)):
                sums.load(self.sums, place)
        for step in self._steps(slab, front, back):
            self._prefetch(tile, panel, step)
            sums.accumulate(
                partial(self._lhs, top, front=front, step=step),
                partial(self._rhs, panel, front=front, step=step),
            )
        sums.store(self.sums, place)

    def _steps(self, slab: Index, front: Index, back: Index) -> Iterator[Index]:
        """The first step of each group."""
        writer, depth, group_depth = self.writer, self.product.depth, self.unit.depth
        run = depth.inner.extent
        if self.packed_lhs or run == depth.extent:
            with writer.loop(self._groups(back), front // group_depth) as group:
                yield group * group_depth
            return
        runs = self.blocking.slab_depth // run
        last = writer.at_most(slab * runs + runs, depth.extent // run)
        with writer.loop(last, slab * runs) as outer, writer.loop(run // group_depth) as group:
            yield outer * run + group * group_depth
