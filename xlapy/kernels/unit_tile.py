"""A tile of sums that a matrix unit adds to: the core of any schedule that multiplies with one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from attrs import evolve, frozen

from xlapy.ir import ElementType, ops
from xlapy.kernels.contraction import Contraction
from xlapy.kernels.index import Guard, Index
from xlapy.kernels.kernel import Apply, Expr, Widened
from xlapy.kernels.matrix_unit import FragmentLayout, MatrixUnit
from xlapy.kernels.routine import Memory, Register
from xlapy.kernels.scope import Scope
from xlapy.kernels.writer import Lane, Writer
from xlapy.passes.packing import KnownSmall


@frozen
class UnitProduct:
    """A product that a unit takes, with its factors as the program has them, not yet widened."""

    unit: MatrixUnit
    product: Contraction

    def factor_at(
        self, point: Scope, factor: Expr, element: ElementType, is_live: Guard = ()
    ) -> Register:
        """A factor as the unit reads it. Steps that are past the depth or not live give zero."""
        writer = point.writer
        value = writer.convert(point.value(factor), element)
        inside = writer.holds(point.inside_space(self.product.depth.axes) + is_live)
        if inside is None:
            return value
        return writer.apply(ops.Select(), inside, value, writer.constant(0, element))


def find_unit(product: Contraction, units: Sequence[MatrixUnit]) -> UnitProduct | None:
    """With the first unit that takes the types that the program gave the product's factors."""
    if not (isinstance(product.lhs, Widened) and isinstance(product.rhs, Widened)):
        return None
    (lhs,), (rhs,), total = product.lhs.operands, product.rhs.operands, product.total.element
    largest = math.inf
    if isinstance(rhs, Apply) and isinstance(rhs.op, KnownSmall):
        largest, (rhs,) = rhs.op.limit, rhs.operands
    taking = (unit for unit in units if unit.takes(lhs.element, rhs.element, total, largest))
    return next((UnitProduct(unit, evolve(product, lhs=lhs, rhs=rhs)) for unit in taking), None)


class UnitTile:
    """Sums of `rows` by `columns`, held in fragments. Both are rounded up to whole fragments."""

    def __init__(
        self, writer: Writer, unit: MatrixUnit, rows: int, columns: int, initial: Register
    ) -> None:
        self.writer, self.unit = writer, unit
        self._tops, self._lefts = range(0, rows, unit.rows), range(0, columns, unit.columns)
        self._sums = {
            (top, left): writer.variable(initial, unit.total_layout.lane_count)
            for top in self._tops
            for left in self._lefts
        }
        self._rows = rows

    def accumulate(self, lhs: Callable[[int], Register], rhs: Callable[[int], Register]) -> None:
        """Add one unit's depth. `lhs(top)` and `rhs(left)` give the fragments of the factors."""
        writer, lefts, rights = self.writer, cache(lhs), cache(rhs)
        places = list(self._sums)
        # The side with fewer fragments stays in registers, while the other passes through.
        if len(self._tops) < len(self._lefts):
            places.sort(key=lambda place: place[1])
        for top, left in places:
            total, right = self._sums[top, left], rights(left)
            added = writer.multiply_accumulate(self.unit, lefts(top), right, writer.get(total))
            writer.set(total, added)

    def runs(self) -> Iterator[tuple[Index, Index, Register]]:
        """This thread's sums, as (row, column of each lane, value), in runs along the rows."""
        writer, layout = self.writer, self.unit.total_layout
        radix, *steps = layout.lanes[0] if layout.lanes else (1, 0, 0)
        length = radix if steps == [0, 1] else 1
        for (top, left), total in self._sums.items():
            fragment = writer.get(total)
            for lane in range(0, layout.lane_count, length):
                row, column = layout.at(writer.thread, lane)
                if top + row.low < self._rows:
                    run = _lanes(writer, fragment, range(lane, lane + length))
                    yield row + top, column + left + Lane(length).index, run

    def store(self, memory: Memory, place: Callable[[Index, Index], Index]) -> None:
        """Write the sums out. `place(row, column)` is the offset of one."""
        for row, column, run in self.runs():
            self.writer.store(memory, place(row, column), run)

    def load(self, memory: Memory, place: Callable[[Index, Index], Index]) -> None:
        """The inverse of `store`, for a unit that one thread runs."""
        writer, unit = self.writer, self.unit
        for (top, left), total in self._sums.items():
            columns = Lane(unit.columns).index + left
            rows = (Index.of(min(top + row, self._rows - 1)) for row in range(unit.rows))
            whole = joined(writer, [writer.load(memory, place(row, columns)) for row in rows])
            writer.set(total, as_fragment(writer, whole, unit.total_layout))


def as_fragment(writer: Writer, matrix: Register, layout: FragmentLayout) -> Register:
    """Rearrange a matrix whose second axis moves fastest, for a unit that one thread runs."""
    first, second = layout.places[:, 0]
    return _lanes(writer, matrix, (first * (second.max() + 1) + second).tolist())


def joined(writer: Writer, parts: Sequence[Register]) -> Register:
    """A power of two of equal vectors or scalars, laid end to end."""
    while len(parts) > 1:
        width = parts[0].lanes
        picks = range(2 * width) if width > 1 else (0, 2)
        # Renderers join vectors, and not scalars.
        vectors = [writer.spread(part, max(width, 2)) for part in parts]
        parts = [writer.shuffle(pair, picks) for pair in zip(vectors[::2], vectors[1::2])]
    return parts[0]


def interleaved(writer: Writer, lines: Sequence[Register], lanes: int, piece: int) -> Register:
    """Take `piece` lanes from each of the lines in turn. Each has `lanes`, or is a scalar."""
    whole = joined(writer, [writer.spread(line, lanes) for line in lines])
    starts = [n * lanes + at for at in range(0, lanes, piece) for n in range(len(lines))]
    return _lanes(writer, whole, [start + k for start in starts for k in range(piece)])


def _lanes(writer: Writer, vector: Register, picks: Sequence[int]) -> Register:
    return vector if list(picks) == list(range(vector.lanes)) else writer.shuffle([vector], picks)
