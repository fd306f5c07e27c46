"""8-bit dots and convolutions on `vrmpy`, with both factors staged in the tightly coupled memory.

A strip is up to four vectors of columns. As many strips as fit are packed, four steps of depth to
a word. Then a few rows at a time are copied in, and run against each strip.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from attrs import evolve, frozen

from xlapy.ir import I8, I32, U8, Builder, Node, Value, ops
from xlapy.kernels import (
    Contraction,
    Index,
    Kernel,
    Lane,
    Memory,
    Routine,
    Scope,
    Writer,
    find_contraction,
    fold_in_order,
)
from xlapy.kernels.kernel import Apply, Expr, Read, Write, walk
from xlapy.kernels.routine import Calculate, Register
from xlapy.passes import is_byte_product
from xlapy_dsp.hvx import DotOfFours
from xlapy_dsp.options import VECTOR_BYTES, WORDS
from xlapy_dsp.vectors import suits_hvx

#: Sixteen vectors of sums leave half the registers for the factors.
_TILE_ROWS = 4
_STRIP_VECTORS = 4
#: The widest scalar load.
_COPY_BYTES = 8
_MAX_UNROLLED_TAPS = 9


def recognise_int8_product(node: Node, build: Builder) -> Value | None:
    """A product of bytes, however they were widened, sums in i32. Narrower sums wrap the same."""
    if not isinstance(node.op, ops.DotGeneral | ops.Convolution) or is_byte_product(node):
        return None
    if not all(each.is_integer and each.bits <= 32 for each in node.elements):
        return None
    factors = [x.operands[0] if _widens_bytes(x) else x for x in node.operands]
    if not {factor.element for factor in factors} <= {I8, U8}:
        return None
    return build.convert(build.apply(evolve(node.op, element=I32), *factors), node.type.element)


def _widens_bytes(value: Value) -> bool:
    if not isinstance(value.op, ops.Convert) or value.operands[0].element not in (I8, U8):
        return False
    keeps_sign = value.element.is_signed or value.operands[0].element == U8
    return value.element.bits > 8 and keeps_sign


def _bytes_of(factor: Expr) -> Expr | None:
    widens = isinstance(factor, Apply) and isinstance(factor.op, ops.Convert)
    return factor.needs[0] if widens and factor.needs[0].element in (I8, U8) else None


def _ceil_div(amount: int, step: int) -> int:
    return -(-amount // step)


@frozen
class _Tiles:
    rows: int
    vectors: int
    strips_per_block: int
    #: Steps of depth, in fours.
    groups: int

    @property
    def width(self) -> int:
        return self.vectors * WORDS

    @property
    def row_pitch(self) -> int:
        return _ceil_div(4 * self.groups, _COPY_BYTES) * _COPY_BYTES


def _choose_tiles(product: Contraction, tcm_bytes: int) -> _Tiles | None:
    rows, groups = min(product.rows.extent, _TILE_ROWS), _ceil_div(product.depth.extent, 4)
    panels = _ceil_div(product.columns.extent, WORDS)
    for most in range(_STRIP_VECTORS, 0, -1):
        strips = _ceil_div(panels, most)
        tiles = _Tiles(rows, _ceil_div(panels, strips), strips, groups)
        room = tcm_bytes - rows * (tiles.row_pitch + 4 * tiles.width)
        if (fitting := room // (4 * groups * tiles.width)) > 0:
            return evolve(tiles, strips_per_block=min(fitting, strips))
    return None


def schedule_product(kernel: Kernel, operands: Sequence[Memory], tcm_bytes: int) -> Routine | None:
    """None if the kernel is no int8 dot product, or one vector of columns is too deep to stage."""
    product = find_contraction(kernel, needs_rows=False)
    if product is None or product.total.element != I32:
        return None
    lhs, rhs = _bytes_of(product.lhs), _bytes_of(product.rhs)
    tiles = _choose_tiles(product, tcm_bytes)
    if lhs is None or rhs is None or tiles is None:
        return None
    return _Product(kernel, evolve(product, lhs=lhs, rhs=rhs), operands, tiles).schedule()


class _Product:
    def __init__(
        self, kernel: Kernel, product: Contraction, operands: Sequence[Memory], tiles: _Tiles
    ) -> None:
        self.kernel, self.product, self.tiles = kernel, product, tiles
        writer = self.writer = Writer(operands, product.batch.extent, narrow_indices=True)
        self.scope = Scope(writer, fold_in_order).bind(product.batch.at(writer.task))
        words = tiles.strips_per_block * tiles.groups * tiles.width
        self.columns = writer.local(I32, words, VECTOR_BYTES)
        self.sums = writer.local(I32, tiles.rows * tiles.width, VECTOR_BYTES)
        self.rows = writer.local(product.lhs.element, tiles.rows * tiles.row_pitch, VECTOR_BYTES)

    def schedule(self) -> Routine:
        writer, tiles, product = self.writer, self.tiles, self.product
        strips = _ceil_div(product.columns.extent, tiles.width)
        # Zeros fill the last group of each row, so what the columns hold there does not matter.
        for row in range(tiles.rows):
            for step in range(product.depth.extent, 4 * tiles.groups):
                zero = writer.constant(0, self.rows.element)
                writer.store(self.rows, Index.of(row * tiles.row_pitch + step), zero)
        with writer.loop(_ceil_div(strips, tiles.strips_per_block)) as block:
            first = block * tiles.strips_per_block
            last = writer.at_most(first + tiles.strips_per_block, strips)
            with writer.loop(last, first) as strip:
                self._stage_columns(strip, strip - first)
            with writer.loop(_ceil_div(product.rows.extent, tiles.rows)) as tile:
                # The last tile steps back to stay whole, and writes a few rows again.
                top = writer.at_most(tile * tiles.rows, product.rows.extent - tiles.rows)
                self._stage_rows(top)
                with writer.loop(last, first) as strip:
                    self._multiply(strip - first)
                    self._finish(top, strip)
        return writer.finish()

    def _across(self, strip: Index, roots: Sequence[Expr]) -> Iterator[tuple[Index, Index]]:
        """Open loops along a strip that suit `roots`. Gives the place in it, and the column."""
        writer, columns, width = self.writer, self.product.columns, self.tiles.width
        expressions = list(walk(roots, into_reductions=False))
        vectors = 0
        if len(columns.runs) == 1 and suits_hvx(expressions, columns):
            # Only an access that fills a register can be masked cheaply.
            masks = all(x.element.bits == 32 for x in expressions if isinstance(x, Read | Write))
            vectors = _ceil_div(columns.extent, WORDS) if masks else columns.extent // WORDS
        if vectors:
            start = strip * self.tiles.vectors
            with writer.loop(writer.at_most(start + self.tiles.vectors, vectors), start) as step:
                column = step * WORDS + Lane(WORDS).index
                yield column - strip * width, column
        if vectors * WORDS < columns.extent:
            start = Index.of(vectors * WORDS) if vectors else strip * width
            with writer.loop(
                writer.at_most(strip * width + width, columns.extent), start
            ) as column:
                yield column - strip * width, column

    def _stage_columns(self, strip: Index, slot: Index) -> None:
        writer, tiles, product = self.writer, self.tiles, self.product
        with writer.loop(tiles.groups) as group:
            for place, column in self._across(strip, [product.rhs]):
                word = None
                for byte in range(4):
                    point = self.scope.bind(
                        product.depth.at(group * 4 + byte), product.columns.at(column)
                    )
                    part = writer.convert(writer.convert(point.value(product.rhs), U8), I32)
                    part = writer.apply(ops.ShiftLeft(), part, writer.constant(8 * byte, I32))
                    word = writer.apply(ops.Or(), word, part) if word else part
                assert word
                writer.store(
                    self.columns, (slot * tiles.groups + group) * tiles.width + place, word
                )

    def _stage_rows(self, top: Index) -> None:
        """For a convolution, each tap of the window is a run of channels."""
        writer, product, depth = self.writer, self.product, self.product.depth
        length = depth.inner.extent
        is_dense = isinstance(product.lhs, Read) and depth.is_dense_for([product.lhs])
        lanes = math.gcd(length, _COPY_BYTES) if is_dense else 1
        with writer.loop(self.tiles.rows) as row:
            line = self.scope.bind(product.rows.at(top + row))
            for tap in self._taps(depth.outer.extent):
                with writer.loop(length // lanes) as piece:
                    step = piece * lanes + Lane(lanes).index
                    value = line.bind(depth.outer.at(tap), depth.inner.at(step)).value(product.lhs)
                    writer.store(self.rows, row * self.tiles.row_pitch + tap * length + step, value)

    def _taps(self, count: int) -> Iterator[Index]:
        if count <= _MAX_UNROLLED_TAPS:
            yield from map(Index.of, range(count))
        else:
            with self.writer.loop(count) as tap:
                yield tap

    def _multiply(self, slot: Index) -> None:
        writer, tiles = self.writer, self.tiles
        initial = self.scope.value(self.product.total.reduction.initial[0])
        places = [Lane(WORDS).index + vector * WORDS for vector in range(tiles.vectors)]
        sums = [[writer.variable(initial, WORDS) for _ in places] for _ in range(tiles.rows)]
        op = DotOfFours(self.product.rhs.element)
        with writer.loop(tiles.groups) as group:
            start = (slot * tiles.groups + group) * tiles.width
            columns = [writer.load(self.columns, start + place) for place in places]
            for row, totals in enumerate(sums):
                four = writer.load(self.rows, group * 4 + Lane(4).index + row * tiles.row_pitch)
                for total, words in zip(totals, columns):
                    # Not `writer.apply`, since the operands differ in their number of lanes.
                    step = Calculate(Register(I32, WORDS), op, (writer.get(total), four, words))
                    writer.block.statements.append(step)
                    writer.set(total, step.result)
        for row, totals in enumerate(sums):
            for place, total in zip(places, totals):
                writer.store(self.sums, place + row * tiles.width, writer.get(total))

    def _finish(self, top: Index, strip: Index) -> None:
        """All that was fused after the product: on vectors, unless it has floats."""
        writer, product = self.writer, self.product
        with writer.loop(self.tiles.rows) as row:
            line = self.scope.bind(product.rows.at(top + row))
            for place, column in self._across(strip, self.kernel.writes):
                point = line.bind(product.columns.at(column))
                point.provide(product.total, writer.load(self.sums, row * self.tiles.width + place))
                point.write(self.kernel.writes)
