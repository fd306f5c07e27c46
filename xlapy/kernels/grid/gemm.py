"""Emits a matrix product for a grid of thread blocks.

A block owns a square tile of the result, and each thread a few 4 by 4 squares of it, held in
registers. Slabs of both factors pass through two stages of shared memory: while the block
multiplies one, its threads fetch the next from global memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from attrs import evolve, frozen

from xlapy.ir import ops
from xlapy.kernels.contraction import Contraction
from xlapy.kernels.grid.live import at_live, has_work, live_end, only_if
from xlapy.kernels.grid.sizes import QUAD, Fetch, GemmSizes
from xlapy.kernels.index import Index, unflatten
from xlapy.kernels.kernel import Expr, Kernel
from xlapy.kernels.lengths import steps_over
from xlapy.kernels.reductions import fold_in_order
from xlapy.kernels.routine import Memory, Register, Routine
from xlapy.kernels.scalar import FusibleProduct
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import Span
from xlapy.kernels.writer import Lane, Writer


@frozen
class _Factor:
    """One factor's part in a block. `shared` holds two stages of [depth, side]."""

    expr: Expr
    span: Span
    origin: Index
    shared: Memory
    fetch: Fetch


class GemmEmitter:
    def __init__(self, product: Contraction, operands: Sequence[Memory], sizes: GemmSizes) -> None:
        self.product, self.sizes, grid = product, sizes, sizes.grid(product)
        writer = self.writer = Writer(operands, math.prod(grid), sizes.threads, narrow_indices=True)
        batch, down, across = unflatten(writer.task, grid)
        self.scope = Scope(writer, fold_in_order).bind(product.batch.at(batch))
        sides = (product.rows, down), (product.columns, across)
        covered = ((span, tile * sizes.side, sizes.side) for span, tile in sides)
        self.is_live = has_work(self.scope, (product.batch, batch, 1), *covered)

        def factor(expr: Expr, span: Span, tile: Index, fetch: Fetch) -> _Factor:
            shared = writer.local(expr.element, sizes.staged_elements)
            return _Factor(expr, span, tile * sizes.side, shared, fetch)

        self.lhs = factor(product.lhs, product.rows, down, sizes.lhs)
        self.rhs = factor(product.rhs, product.columns, across, sizes.rhs)
        # A warp covers 4 by 8 threads, so that each of its reads of shared memory is one line.
        side = sizes.threads_across
        high, wide = min(side, 4), min(side, 8)
        warp_row, warp_column, row, column = unflatten(
            writer.thread, (side // high, side // wide, high, wide)
        )
        starts = range(0, sizes.side, sizes.threads_across * QUAD)
        self.tops = [(warp_row * high + row) * QUAD + start for start in starts]
        self.lefts = [(warp_column * wide + column) * QUAD + start for start in starts]
        initial = self.scope.value(product.total.reduction.initial[0])
        self.sums = {
            (top + each, left): writer.variable(initial, QUAD)
            for top, each, left in itertools.product(self.tops, range(QUAD), self.lefts)
        }

    def emit(self, kernel: Kernel) -> Routine:
        writer, product = self.writer, self.product
        slab_depth, end = self.sizes.slab_depth, live_end(self.scope, product.depth)
        last = writer.greatest(steps_over(writer, end, slab_depth), 1) - 1
        self._publish(self._fetch(Index.of(0)))
        if last.high:
            with writer.loop(last) as slab:
                fetched = self._fetch(slab + 1)
                self._multiply(slab, slab_depth, self.sizes.unrolled_steps)
                self._publish(fetched)
        # Past the live depth, both factors are zero.
        self._multiply(last, min(end.high - last.low * slab_depth, slab_depth), 1)
        for (row, left), total in self.sums.items():
            column = self.rhs.origin + left + Lane(QUAD).index
            point = self.scope.bind(
                product.rows.at(self.lhs.origin + row), product.columns.at(column)
            )
            point.provide(product.total, writer.get(total))
            point.write(kernel.writes)
        return evolve(only_if(self.is_live, writer.finish()), keeps_tiles_in_registers=True)

    def _place(self, slab: Index, step: Index, along: Index) -> Index:
        return (slab % 2 * self.sizes.slab_depth + step) * self.sizes.pitch + along

    def _fetch(self, slab: Index) -> list[tuple[Memory, Index, Register]]:
        """This thread's share of a slab of both factors, with its places in shared memory."""
        writer, sizes, depth = self.writer, self.sizes, self.product.depth
        fetched = []
        for factor in (self.lhs, self.rhs):
            by_depth, lanes = factor.fetch.by_depth, factor.fetch.lanes
            for start in range(0, sizes.side * sizes.slab_depth, sizes.threads * lanes):
                first = writer.thread * lanes + start
                if by_depth:
                    along, step = unflatten(first, (sizes.side, sizes.slab_depth))
                else:
                    step, along = unflatten(first, (sizes.slab_depth, sizes.side))
                lane, still = Lane(lanes).index, Index.of(0)
                down, across = (lane, still) if by_depth else (still, lane)
                point = self.scope.bind(
                    at_live(self.scope, depth, slab * sizes.slab_depth + step + down),
                    factor.span.at(factor.origin + along + across),
                )
                value = point.value(factor.expr)
                if inside := writer.holds(point.inside_space(depth.axes)):
                    value = writer.apply(
                        ops.Select(), inside, value, writer.constant(0, value.element)
                    )
                fetched.append(
                    (factor.shared, self._place(slab, step + down, along + across), value)
                )
        return fetched

    def _publish(self, fetched: Sequence[tuple[Memory, Index, Register]]) -> None:
        for shared, place, value in fetched:
            self.writer.store(shared, place, value)
        self.writer.barrier()

    def _multiply(self, slab: Index, steps: int, at_once: int) -> None:
        with self.writer.loop(steps // at_once) as group:
            for each in range(at_once):
                self._outer_product(slab, group * at_once + each)

    def _outer_product(self, slab: Index, step: Index) -> None:
        writer, lane = self.writer, Lane(QUAD).index
        downs, acrosses = (
            [(at, writer.load(factor.shared, self._place(slab, step, at + lane))) for at in starts]
            for factor, starts in ((self.lhs, self.tops), (self.rhs, self.lefts))
        )
        for (top, down), each, (left, across) in itertools.product(downs, range(QUAD), acrosses):
            total = self.sums[top + each, left]
            term = writer.apply(FusibleProduct(), writer.shuffle([down], [each] * QUAD), across)
            writer.set(total, writer.apply(ops.Add(), writer.get(total), term))
