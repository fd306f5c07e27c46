"""Emits a matrix product for a grid whose threads run a matrix unit in teams.

A block owns a square tile of the result, and each team a part of it, held in fragments. Slabs of
both factors pass through two stages of shared memory, in their narrow type: while the block
multiplies one, the next is on its way from global memory to the threads' registers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from attrs import evolve, frozen

from xlapy.kernels.grid.live import at_live, has_work, live_end, only_if
from xlapy.kernels.grid.unit_sizes import Staging, UnitGemmSizes
from xlapy.kernels.index import Index, unflatten
from xlapy.kernels.kernel import Expr, Kernel
from xlapy.kernels.lengths import steps_over
from xlapy.kernels.matrix_unit import FragmentLayout
from xlapy.kernels.reductions import fold_in_order
from xlapy.kernels.routine import Memory, Register, Routine
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import Span
from xlapy.kernels.unit_tile import UnitProduct, UnitTile, joined
from xlapy.kernels.writer import Lane, Writer

#: The bytes that all the banks of shared memory hold side by side.
_BANKS_BYTES = 128


@frozen
class _Factor:
    expr: Expr
    span: Span
    #: Where the block's part of the span starts, and where the team's starts within that.
    origin: Index
    team_start: Index
    layout: FragmentLayout
    staging: Staging
    shared: Memory


class UnitGemmEmitter:
    def __init__(
        self, found: UnitProduct, operands: Sequence[Memory], sizes: UnitGemmSizes
    ) -> None:
        unit, product, grid = found.unit, found.product, sizes.grid(found.product)
        self.found, self.product, self.sizes = found, product, sizes
        writer = self.writer = Writer(operands, math.prod(grid), sizes.threads, narrow_indices=True)
        batch, down, across = unflatten(writer.task, grid)
        self.scope = Scope(writer, fold_in_order).bind(product.batch.at(batch))
        sides = (product.rows, down), (product.columns, across)
        covered = ((span, tile * sizes.side, sizes.side) for span, tile in sides)
        self.is_live = has_work(self.scope, (product.batch, batch, 1), *covered)
        high, wide = sizes.side // sizes.teams_down, sizes.side // sizes.teams_across
        row, column = unflatten(
            writer.thread // unit.threads, (sizes.teams_down, sizes.teams_across)
        )
        self.lhs, self.rhs = (
            _Factor(expr, span, tile * sizes.side, start, layout, staging, self._stages(staging))
            for expr, span, tile, start, layout, staging in (
                (product.lhs, product.rows, down, row * high, unit.lhs_layout, sizes.lhs),
                (product.rhs, product.columns, across, column * wide, unit.rhs_layout, sizes.rhs),
            )
        )
        initial = self.scope.value(product.total.reduction.initial[0])
        self.sums = UnitTile(writer, unit, high, wide, initial)

    def _stages(self, staging: Staging) -> Memory:
        return self.writer.local(staging.element, 2 * self.sizes.stage_size(staging))

    def emit(self, kernel: Kernel) -> Routine:
        writer, product, lhs, rhs = self.writer, self.product, self.lhs, self.rhs
        end = live_end(self.scope, product.depth)
        slabs = writer.greatest(steps_over(writer, end, self.sizes.slab_depth), 1)
        self._publish(self._fetch(Index.of(0), Index.of(0)))
        with writer.loop(slabs) as slab:
            # The last round fetches its own slab again, which spares a second copy of this code.
            following = writer.least(slab + 1, slabs - 1)
            fetched = self._fetch(following, (slab + 1) % 2) if slabs.high > 1 else []
            steps = min(self.sizes.slab_depth, product.depth.extent)
            for step in range(0, steps, self.found.unit.depth):
                self.sums.accumulate(
                    *[partial(self._fragment, x, slab % 2, step) for x in (lhs, rhs)]
                )
            self._publish(fetched)
        for row, column, value in self.sums.runs():
            point = self.scope.bind(
                product.rows.at(lhs.origin + lhs.team_start + row),
                product.columns.at(rhs.origin + rhs.team_start + column),
            )
            point.provide(product.total, value)
            point.write(kernel.writes)
        return evolve(only_if(self.is_live, writer.finish()), keeps_tiles_in_registers=True)

    def _place(self, factor: _Factor, stage: Index, along: Index, step: Index) -> Index:
        line, within = (step, along) if factor.staging.transposed else (along, step)
        pitch, size = self.sizes.pitch(factor.staging), self.sizes.stage_size(factor.staging)
        return stage * size + line * pitch + within

    def _fragment(self, factor: _Factor, stage: Index, step: int, start: int) -> Register:
        corner = self._place(factor, stage, factor.team_start + start, Index.of(step))
        pitch, transposed = self.sizes.pitch(factor.staging), factor.staging.transposed
        return self.writer.load_fragment(factor.layout, factor.shared, corner, pitch, transposed)

    def _shares(self, staging: Staging) -> Iterator[tuple[Index, Index]]:
        """Where each piece of a slab that this thread brings starts: (along the span, step)."""
        side, depth, lanes = self.sizes.side, self.sizes.slab_depth, staging.lanes
        for start in range(0, side * depth // (lanes * staging.steps), self.sizes.threads):
            piece = self.writer.thread + start
            if staging.transposed:
                step, along = unflatten(piece * lanes, (depth, side))
            elif staging.by_depth:
                along, step = unflatten(piece * lanes, (side, depth))
                if 2 * depth * staging.element.itemsize == _BANKS_BYTES:
                    # Two lines are stored at once. With padding, those four apart share no bank.
                    along = along // 8 * 8 + along % 2 * 4 + along // 2 % 4
            else:
                group, step = unflatten(piece * staging.steps, (side // lanes, depth))
                along = group * lanes
            yield along, step

    def _read(self, factor: _Factor, along: Index, step: Index) -> Register:
        depth = at_live(self.scope, self.product.depth, step)
        bindings = depth, factor.span.at(factor.origin + along)
        value = self.found.factor_at(
            self.scope.bind(*bindings), factor.expr, factor.staging.element
        )
        return self.writer.spread(value, factor.staging.lanes)

    def _fetch(self, slab: Index, stage: Index) -> list[tuple[Memory, Index, Register]]:
        """This thread's share of a slab of both factors, with its places in shared memory."""
        writer, front, fetched = self.writer, slab * self.sizes.slab_depth, []
        for factor in (self.lhs, self.rhs):
            staging = factor.staging
            lanes, steps, lane = staging.lanes, staging.steps, Lane(staging.lanes).index
            for along, step in self._shares(staging):
                if staging.by_depth or staging.transposed:
                    along, step = (along, step + lane) if staging.by_depth else (along + lane, step)
                    value = self._read(factor, along, front + step)
                    fetched.append((factor.shared, self._place(factor, stage, along, step), value))
                    continue
                lines = [self._read(factor, along + lane, front + step + n) for n in range(steps)]
                block = joined(writer, lines)
                for column in range(lanes):
                    place = self._place(factor, stage, along + column, step + Lane(steps).index)
                    value = writer.shuffle([block], range(column, lanes * steps, lanes))
                    fetched.append((factor.shared, place, value))
        return fetched

    def _publish(self, fetched: Sequence[tuple[Memory, Index, Register]]) -> None:
        for shared, place, value in fetched:
            self.writer.store(shared, place, value)
        if fetched:
            self.writer.barrier()
