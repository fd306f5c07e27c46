"""Schedules a product whose right factor is stored narrow or packed, as panels of columns.

With few rows, each vector of weights is decoded in registers and used at once. With many, a task
decodes a slab of its columns into the panels of the ordinary product, which widens half floats by
itself. Integer multiplies are fast enough to repay decoding in registers for any number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from attrs import evolve

from xlapy.ir import F32, ops
from xlapy.ir.ops.interleaved import CHUNK, ByteDots
from xlapy.kernels.contraction import Contraction, find_contraction
from xlapy.kernels.index import Index, Modulo, Quotient
from xlapy.kernels.kernel import Apply, Expr, IndexValue, Kernel, Read, walk
from xlapy.kernels.machine import Machine
from xlapy.kernels.reductions import span_of
from xlapy.kernels.routine import Memory, Routine
from xlapy.kernels.space import Span, ceil_div
from xlapy.kernels.vector.gemm import GemmEmitter
from xlapy.kernels.vector.gemm_sizes import Blocking, choose_blocking

#: With more rows, decoding once into a panel costs less than decoding for each tile.
_MAX_FEW_ROWS = 4
#: Enough sums in flight to hide the latency of adding, with registers left to decode in.
_SUMS = 9
#: More vectors draw on more streams of memory, but each one's decoding is written out again.
_MAX_UNROLLED_VECTORS = 4
#: A step of integers is a run of 32, which takes as long as about this many steps of floats.
_INTEGER_STEP_COST = 16


def schedule_decoding(
    kernel: Kernel, operands: Sequence[Memory], machine: Machine
) -> Routine | None:
    """None for any other kernel, and where the ordinary product does as well."""
    integer = _find_integer_product(kernel)
    product = integer or find_contraction(kernel, needs_rows=False)
    if product is None or not (integer or _is_decoded_from_panels(product, machine)):
        return None
    blocking = choose_blocking(kernel, product, operands, machine)
    if integer or product.rows.extent <= _MAX_FEW_ROWS:
        sizes = _in_registers(kernel, product, blocking, machine)
        return _RegisterEmitter(kernel, product, operands, sizes).emit()
    if not blocking.packs_rhs or _period(product.rhs) == 1:
        return None
    whole_chunks = ceil_div(blocking.slab_depth, CHUNK) * CHUNK
    sizes = evolve(blocking, slab_depth=whole_chunks)
    return _PanelEmitter(kernel, product, operands, sizes).emit()


def _find_integer_product(kernel: Kernel) -> Contraction | None:
    """For a sum of scaled `ByteDots`. A word of each side stands for its factor."""
    dots = (x for x in kernel.expressions if isinstance(x, Apply) and isinstance(x.op, ByteDots))
    found = next(dots, None)
    if found is None or len(kernel.reductions) != 1:
        return None
    (reduction,), rhs, lhs = kernel.reductions, found.operands[0], found.operands[-1]
    columns, rows = (
        Span.of([axis for axis in kernel.axes if (axis in rhs.axes) == side], kernel.expressions)
        for side in (True, False)
    )
    if not columns.runs or not reduction.axes:
        return None
    depth = span_of(reduction)
    return Contraction(reduction.results[0], lhs, rhs, Span(()), rows, columns, depth, found.op)


def _is_decoded_from_panels(product: Contraction, machine: Machine) -> bool:
    if not isinstance(product.rhs, Apply) or len(product.columns.axes) != 1:
        return False
    (axis,), lanes = product.columns.axes, machine.lanes(4)

    def lies_in_panels(read: Read) -> bool:
        widths = (x.divisor for x in read.offset.terms if isinstance(x, Modulo))
        steps = (read.offset.terms.get(Modulo(axis.index, x)) for x in widths if x % lanes == 0)
        return not read.guard and (1 in steps or product.columns.stride(read) in (0, 1))

    reads = (each for each in walk([product.rhs]) if isinstance(each, Read))
    is_plain = len(product.depth.axes) == 1 and product.total.element == F32
    return is_plain and not product.depth.has_lengths and all(map(lies_in_panels, reads))


def _in_registers(
    kernel: Kernel, product: Contraction, blocking: Blocking, machine: Machine
) -> Blocking:
    is_integer = isinstance(product.multiply, ByteDots)
    rows, columns, lanes = product.rows.extent, product.columns.extent, blocking.lanes
    # A run of integers takes 8 registers by itself, on whichever side is used again.
    sums = min(_SUMS, machine.vector_registers - 2)
    sums = max(sums // 2 if is_integer else sums, 1)
    tile_rows = ceil_div(rows, ceil_div(rows, sums))
    vectors = min(sums // tile_rows, ceil_div(columns, lanes))
    if _period(product.rhs) > 1:
        vectors = min(vectors, _MAX_UNROLLED_VECTORS)
    tiles, panels = ceil_div(rows, tile_rows), ceil_div(columns, vectors * lanes)
    step_cost = _INTEGER_STEP_COST if is_integer else 1
    work_per_column = product.depth.extent * step_cost
    tasks = machine.task_count((rows + 4) * columns * work_per_column // 2)
    block = panels if kernel.has_lengths else ceil_div(panels, tasks)
    if tiles > 1:
        # Each tile of rows passes over all of a block's weights, which should then stay in L2.
        block = min(block, max(machine.l2_bytes // (4 * work_per_column * vectors * lanes), 1))
    return evolve(
        blocking,
        tile_rows=tile_rows,
        panel_vectors=vectors,
        slab_depth=ceil_div(product.depth.extent, lanes) * lanes,
        tiles_per_task=tiles,
        panels_per_task=block,
        packs_lhs=blocking.packs_lhs and not is_integer,
        packs_rhs=False,
        rhs_is_panels=True,
        unrolls_epilogue=False,
        most_tasks=tasks,
        task_work=ceil_div(machine.task_work, step_cost),
    )


def _period(term: Expr) -> int:
    """After how many steps of depth the shifts that decode the weights repeat."""
    shifts = (each.index for each in walk([term]) if isinstance(each, IndexValue))
    return math.gcd(max(map(_longest_division, shifts), default=1), CHUNK)


def _longest_division(index: Index) -> int:
    atoms = (each for each in index.terms if isinstance(each, Modulo | Quotient))
    return max((each.divisor * _longest_division(each.base) for each in atoms), default=1)


class _DecodingEmitter(GemmEmitter):
    def _column(self, vector: Index) -> Index:
        """A vector past the last one repeats it, so that no load needs a mask."""
        last = ceil_div(self.product.columns.extent, self.blocking.lanes) - 1
        return self.writer.at_most(vector, last) * self.blocking.lanes + self.lane


class _RegisterEmitter(_DecodingEmitter):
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
        writer, blocking, product = self.writer, self.blocking, self.product
        reduction, vectors = product.total.reduction, range(blocking.panel_vectors)
        initial, (term,) = self.scope.value(reduction.initial[0]), reduction.inputs
        columns = [self._column(panel * len(vectors) + vector) for vector in vectors]
        sums = [[writer.variable(initial, blocking.lanes) for _ in range(height)] for _ in vectors]
        for step in self._unrolled(_period(term)):
            for column, totals in zip(columns, sums):
                weights = self._rhs_at(step, column)
                for row, total in enumerate(totals):
                    point = weights.bind(self._row(top + row))
                    if self.packed_lhs:
                        point.provide(product.lhs, self._lhs(top, row, Index.of(0), step))
                    writer.set(total, writer.apply(ops.Add(), writer.get(total), point.value(term)))
        for vector, totals in enumerate(sums):
            for row, total in enumerate(totals):
                place = slot + row * blocking.panel_width + vector * blocking.lanes + self.lane
                writer.store(self.sums, place, writer.get(total))

    def _unrolled(self, period: int) -> Iterator[Index]:
        whole, rest = divmod(self.product.depth.extent, period)
        if whole:
            with self.writer.loop(whole) as run:
                yield from (run * period + step for step in range(period))
        yield from (Index.of(whole * period + step) for step in range(rest))


class _PanelEmitter(_DecodingEmitter):
    def _pack_rhs(self, packed: Memory, front: Index, back: Index, last_panel: Index) -> None:
        writer, blocking, rhs = self.writer, self.blocking, self.product.rhs
        period = _period(rhs)
        # A slab is whole chunks, so it has room for a last period that runs past the depth.
        first, stop = front // period, (back + period - 1) // period
        with (
            writer.loop(last_panel, self.first_panel) as panel,
            writer.loop(blocking.panel_vectors) as vector,
        ):
            column = self._column(panel * blocking.panel_vectors + vector)
            with writer.loop(stop, first) as run:
                for step in (run * period + each for each in range(period)):
                    place = self._panel_place(panel, step - front, vector * blocking.lanes)
                    writer.store(packed, place + self.lane, self._rhs_at(step, column).value(rhs))
