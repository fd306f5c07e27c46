"""Attention on narrow floats, with a matrix unit for both of a tile's products.

The softmax stays in f32, and its weights are rounded to the narrow type, as the op allows. Every
factor is packed as [group, line, step], where a group is as many steps as the unit is deep.
"""

from __future__ import annotations

from collections.abc import Callable

from xlapy.ir import F32, ops
from xlapy.kernels.attention import AttentionKernel
from xlapy.kernels.contraction import unconverted
from xlapy.kernels.index import Axis, Index, within
from xlapy.kernels.kernel import Expr
from xlapy.kernels.lengths import steps_over
from xlapy.kernels.matrix_unit import FragmentLayout
from xlapy.kernels.routine import Memory, Register
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import ceil_div
from xlapy.kernels.unit_tile import UnitTile, as_fragment, interleaved
from xlapy.kernels.vector.attention import Reader, Tiles
from xlapy.kernels.vector.attention_sizes import TILE_HEIGHT, AttentionSizes
from xlapy.kernels.vector.running_softmax import multiply_add
from xlapy.kernels.vector.staging import transpose_square
from xlapy.kernels.writer import Lane

#: A factor by (line, step). The lanes lie along one of the two.
_Factor = Callable[[Index, Index], Register]


class UnitTiles(Tiles):
    def __init__(
        self,
        kernel: AttentionKernel,
        sizes: AttentionSizes,
        scope: Scope,
        top: Index,
        bottom: Index,
    ) -> None:
        super().__init__(kernel, sizes, scope, top, bottom)
        assert sizes.matrix_unit
        self.instruction = sizes.matrix_unit
        self.factor_element = self.instruction.lhs
        #: The steps of one vector that runs along them.
        self.grain = self.lanes * self.instruction.depth
        self.depth = self._in_grains(kernel.depth.extent)

    def _in_grains(self, steps: int) -> int:
        return ceil_div(steps, self.grain) * self.grain

    def _pack(
        self,
        factor: _Factor,
        shape: tuple[Index, Index],
        is_along_steps: bool,
        memory: Memory,
        place: Callable[[Index, Index], Index],
    ) -> None:
        """Copy (lines, steps) of a factor, with zeros in the rest of the last group."""
        writer, group, (lines, steps) = self.writer, self.instruction.depth, shape
        along = Lane(self.grain).index

        def read(line: Index, step: Index) -> Register:
            value = writer.convert(factor(line, step), memory.element)
            if is_live := writer.holds(within(steps - 1 - step, steps.high)):
                return writer.apply(ops.Select(), is_live, value, writer.constant(0, value.element))
            return value

        stride = self.grain if is_along_steps else group
        with (
            writer.loop(steps_over(writer, steps, stride)) as piece,
            writer.loop(steps_over(writer, lines, self.lanes)) as vector,
        ):
            line, step = vector * self.lanes, piece * stride
            if is_along_steps:
                square = [read(line + n, step + along) for n in range(self.lanes)]
                groups = transpose_square(writer, square, group)
            else:
                rows = [read(line + self.lane, step + n) for n in range(group)]
                groups = [interleaved(writer, rows, self.lanes, 1)]
            for number, value in enumerate(groups):
                writer.store(memory, place(line, step + number * group) + along, value)

    def _places(self, lines: int, start: Index | int = 0) -> Callable[[Index, Index], Index]:
        """Where a line's part of a group lies, by the line and the group's first step."""
        return lambda line, step: step * lines + line * self.instruction.depth + start

    def _fragment(self, memory: Memory, place: Index, layout: FragmentLayout) -> Register:
        matrix = self.writer.load(memory, place + Lane(layout.lane_count).index)
        return as_fragment(self.writer, matrix, layout)

    def _query_places(self, tile: Index) -> Callable[[Index, Index], Index]:
        rows = self.sizes.tile_rows
        return self._places(rows, tile * (self.depth * rows))

    def _stage_queries(self, tile: Index) -> None:
        kernel, rows = self.kernel, self.sizes.tile_rows

        def query(row: Index, step: Index) -> Register:
            point = self.at({kernel.depth: step}, self.top + tile * rows + row)
            return point.value(unconverted(kernel.query))

        shape = Index.of(rows), Index.of(kernel.depth.extent)
        is_along_steps = self.is_dense(kernel.query, kernel.depth)
        self._pack(query, shape, is_along_steps, self.queries, self._query_places(tile))

    def packed(self, expr: Expr, columns: Axis, first: Index, count: Index) -> Reader:
        """Its reader gives fragments. Keys are lines to the scores, and steps to the result."""
        keys, is_key = self.kernel.keys, columns is self.kernel.depth
        order = 1 if is_key else -1

        def factor(line: Index, step: Index) -> Register:
            key, column = (line, step)[::order]
            return self.at({keys: first + key, columns: column}).value(unconverted(expr))

        lines, steps = (self.sizes.block_keys, columns.extent)[::order]
        lines = self.in_vectors(lines)
        memory = self.writer.local(self.factor_element, lines * self._in_grains(steps))
        width, place = Index.of(columns.extent), self._places(lines)
        shape = (count, width) if is_key else (width, count)
        self._pack(factor, shape, self.is_dense(expr, columns if is_key else keys), memory, place)
        layout = self.instruction.lhs_layout
        return lambda *at: self._fragment(memory, place(*at[::order]), layout)

    def _product(
        self,
        steps: Index,
        height: int,
        lhs: Callable[[int, Index], Register],
        rhs: Memory,
        place: Callable[[Index, Index], Index],
    ) -> UnitTile:
        writer, unit = self.writer, self.instruction
        sums = UnitTile(writer, unit, height, self.sizes.tile_rows, writer.constant(0, F32))
        with writer.loop(steps_over(writer, steps, unit.depth)) as group:
            step = group * unit.depth
            sums.accumulate(
                lambda line: lhs(line, step),
                lambda row: self._fragment(rhs, place(Index.of(row), step), unit.rhs_layout),
            )
        return sums

    def _score(self, tile: Index, keys: Reader, count: Index) -> None:
        rows, depth = self.sizes.tile_rows, Index.of(self.kernel.depth.extent)
        with self.writer.loop(steps_over(self.writer, count, TILE_HEIGHT)) as piece:
            first = piece * TILE_HEIGHT
            sums = self._product(
                depth,
                TILE_HEIGHT,
                lambda line, step: keys(first + line, step),
                self.queries,
                self._query_places(tile),
            )
            sums.store(self.softmax.weights, lambda line, row: (first + line) * rows + row)

    def _mix(self, tile: Index, values: Reader, count: Index, factors: list[Register]) -> None:
        writer, rows = self.writer, self.sizes.tile_rows
        weights = writer.local(self.factor_element, self.sizes.block_keys * rows)
        block, place = writer.local(F32, TILE_HEIGHT * rows), self._places(rows)

        def weight(row: Index, key: Index) -> Register:
            return writer.load(self.softmax.weights, key * rows + row)

        def mix(left: Index, height: int) -> None:
            sums = self._product(
                count, height, lambda n, key: values(key, left + n), weights, place
            )
            sums.store(block, lambda line, row: line * rows + row)
            with writer.loop(height) as line:
                for column, factor in zip(self.columns, factors):
                    at = (tile * self.width + left + line) * rows + column
                    old, new = writer.load(self.sums, at), writer.load(block, line * rows + column)
                    writer.store(self.sums, at, multiply_add(writer, old, factor, new))

        self._pack(weight, (Index.of(rows), count), False, weights, place)
        for piece in self.pieces(self.kernel.width.extent, TILE_HEIGHT):
            mix(*piece)
