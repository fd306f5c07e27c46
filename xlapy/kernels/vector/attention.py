"""Emits attention for a SIMD processor: blocks of keys, and a running softmax.

With many rows, a vector's lanes are rows. The softmax then needs no step across lanes, and both
products keep a tile of sums in registers. With few, as in decoding, the lanes lie along one row,
and keys and values are read once, in place. Blocks that no row sees are skipped.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from xlapy.ir import F32, I32, ops
from xlapy.kernels.attention import AttentionKernel
from xlapy.kernels.index import Axis, Index, within
from xlapy.kernels.kernel import Expr
from xlapy.kernels.lengths import live_points, live_tasks, split_position, steps_over
from xlapy.kernels.reductions import fold_in_order
from xlapy.kernels.routine import Memory, Register, Routine, Variable
from xlapy.kernels.scope import Scope
from xlapy.kernels.space import Span, ceil_div
from xlapy.kernels.vector.accesses import VectorWriter
from xlapy.kernels.vector.attention_sizes import TILE_HEIGHT, AttentionSizes
from xlapy.kernels.vector.running_softmax import RunningSoftmax, multiply_add
from xlapy.kernels.vector.staging import stage_transposed, transpose_square
from xlapy.kernels.writer import Lane

#: An element, or a vector, of a block's keys or values: by the key's number in it, and a column.
Reader = Callable[[Index, Index], Register]


def emit_attention(
    kernel: AttentionKernel, operands: Sequence[Memory], sizes: AttentionSizes, tiles: type[Tiles]
) -> Routine:
    writer = VectorWriter(operands, sizes.tasks, narrow_indices=sizes.narrow_indices)
    root, heads = Scope(writer, fold_in_order), kernel.key_head.extent
    batch = live_points(root, [kernel.batch])
    rows = live_points(root, [kernel.queries, kernel.group])
    # The first row of the batch stands for all in the estimate.
    keys = root.bind({kernel.batch: (Index.of(0), ())}).resolve(kernel.length)
    scores = writer.times(writer.times(batch, keys), writer.greatest(rows, sizes.few_rows))
    work = scores * (heads * (kernel.depth.extent + kernel.width.extent))
    tasks = live_tasks(writer, work, sizes.task_work) if work.terms else Index.of(sizes.tasks)

    def emit(kind: type[Tiles | _Rows], grain: int, most_rows: int) -> None:
        grains = steps_over(writer, rows, grain)
        wanted = steps_over(writer, Index.of(sizes.least_units), batch * heads)
        parts = writer.greatest(
            steps_over(writer, grains, most_rows // grain), writer.least(wanted, grains)
        )
        unit_rows = writer.at_most(steps_over(writer, grains, parts), most_rows // grain) * grain
        units = writer.times(batch * heads, parts)
        # Dealt out in turn, since later rows of a causal head are more work.
        turns = steps_over(writer, writer.greatest(units - writer.task, 0), tasks)
        is_busy = within(tasks - writer.task - 1, sizes.tasks)
        with writer.when(is_busy), writer.loop(turns) as turn:
            unit = writer.least(
                writer.times(turn, tasks) + writer.task, writer.greatest(units - 1, 0)
            )
            row, head, part = split_position(writer, unit, [batch, Index.of(heads), parts])
            scope = root.bind({kernel.batch: (row, ()), kernel.key_head: (head, ())})
            top = writer.least(writer.times(part, unit_rows), rows)
            kind(kernel, sizes, scope, top, writer.least(top + unit_rows, rows)).emit()

    if rows.low <= sizes.few_rows and sizes.few_rows:
        with writer.when(within(rows, sizes.few_rows + 1)):
            emit(_Rows, 1, sizes.few_rows)
    if rows.high > sizes.few_rows:
        with writer.when(within(rows - sizes.few_rows - 1, rows.high)):
            emit(tiles, sizes.tile_rows, sizes.unit_rows)
    return writer.finish()


class _Unit:
    """The rows from `top` up to `bottom`, which share one head of keys and values."""

    def __init__(
        self,
        kernel: AttentionKernel,
        sizes: AttentionSizes,
        scope: Scope,
        top: Index,
        bottom: Index,
    ) -> None:
        self.kernel, self.sizes, self.scope, self.op = kernel, sizes, scope, kernel.op
        self.writer, self.lanes, self.lane = scope.writer, sizes.lanes, Lane(sizes.lanes).index
        self.top, self.bottom = top, bottom
        self.length, self.offset = scope.resolve(kernel.length), scope.resolve(kernel.offset)
        self.depth, self.width = (self.in_vectors(x.extent) for x in (kernel.depth, kernel.width))
        self.zero = self.writer.constant(0, F32, self.lanes)

    def count(self, amount: Index, most: int) -> Index:
        return self.writer.at_most(self.writer.greatest(amount, 0), most)

    def in_vectors(self, count: int) -> int:
        return ceil_div(count, self.lanes) * self.lanes

    def at(self, places: dict[Axis, Index], row: Index | None = None) -> Scope:
        """A row past the last repeats it."""
        kernel, group = self.kernel, self.kernel.group.extent
        if row is not None:
            row = self.writer.at_most(row, kernel.queries.extent * group - 1)
            places = places | {kernel.queries: row // group, kernel.group: row % group}
        return self.scope.bind({x: (at, within(at, x.extent)) for x, at in places.items()})

    def key(self, key: Index) -> dict[Axis, Index]:
        return {self.kernel.keys: self.writer.at_most(key, self.kernel.keys.extent - 1)}

    def position(self, row: Index) -> Index:
        return self.offset + row // self.kernel.group.extent

    def seen_keys(self, top: Index, bottom: Index) -> tuple[Index, Index]:
        """The span of keys that these rows may see."""
        front, back = Index.of(0), self.length
        if self.op.left_window is not None:
            front = self.writer.greatest(self.position(top) - self.op.left_window, 0)
        if self.op.lookahead is not None:
            last = self.position(self.writer.greatest(bottom - 1, 0)) + self.op.lookahead
            back = self.writer.greatest(self.writer.least(back, last + 1), 0)
        return front, back

    def blocks(self) -> Iterator[tuple[Index, Index]]:
        """Open the loop over the blocks that the unit sees. Gives a first key and a count."""
        size, (front, back) = self.sizes.block_keys, self.seen_keys(self.top, self.bottom)
        first = self.writer.at_most(front, self.kernel.keys.extent - 1) // size
        with self.writer.loop((back + size - 1) // size, first) as block:
            yield block * size, self.count(back - block * size, size)

    def is_dense(self, expr: Expr, axis: Axis) -> bool:
        return Span(((axis,),)).is_dense_for([expr])

    def packed(self, expr: Expr, columns: Axis, first: Index, count: Index) -> Reader:
        """Copy a block of keys or values, so that a tile finds them close together in f32."""
        writer, keys, width = self.writer, self.kernel.keys, self.in_vectors(columns.extent)
        # Rows that lie a large power of two apart would share a few sets of the cache.
        pitch = width + (self.lanes if width % 128 == 0 else 0)
        block = writer.local(F32, self.sizes.block_keys * pitch)
        if self.is_dense(expr, keys) and not self.is_dense(expr, columns):
            stage_transposed(
                writer,
                expr,
                lambda key, column: self.at({keys: first + key, columns: column}),
                block,
                lambda key, column: key * pitch + column,
                (count + self.lanes - 1, width),
                self.lanes,
            )
        else:
            with writer.loop(count) as key, writer.loop(width // self.lanes) as vector:
                column = vector * self.lanes + self.lane
                value = self.at(self.key(first + key) | {columns: column}).value(expr)
                writer.store(block, key * pitch + column, value)
        return lambda key, column: writer.load(block, key * pitch + column)

    def scores(
        self, products: Register, table: Callable[[Expr], Register], row: Index, key: Index
    ) -> Register:
        """`table` reads the bias or the mask. The lanes lie along `row` or along `key`."""
        writer, kernel, op, apply = self.writer, self.kernel, self.op, self.writer.apply
        number = partial(writer.constant, element=F32)
        scores = products if op.scale == 1 else apply(ops.Multiply(), products, number(op.scale))
        if op.soft_cap:
            bounded = apply(ops.Tanh(), apply(ops.Divide(), scores, number(op.soft_cap)))
            scores = apply(ops.Multiply(), bounded, number(op.soft_cap))
        if kernel.mask:
            holds = apply(
                ops.Compare("GT"), writer.spread(table(kernel.mask), self.lanes), self.zero
            )
            scores = apply(ops.Select(), holds, scores, number(op.fill_in(F32)))
        if kernel.bias:
            scores = apply(ops.Add(), scores, table(kernel.bias))
        if op.lookahead is not None:
            scores = self.only_if(key, self.position(row) + op.lookahead, scores)
        if op.left_window is not None:
            scores = self.only_if(self.position(row) - op.left_window, key, scores)
        return scores

    def only_if(self, lower: Index, upper: Index, scores: Register) -> Register:
        """The scores where `lower <= upper`, and minus infinity elsewhere."""
        writer = self.writer
        holds = writer.apply(ops.Compare("LE"), writer.index(lower, I32), writer.index(upper, I32))
        return writer.apply(ops.Select(), holds, scores, writer.constant(-math.inf, F32))

    def accumulate(self, total: Variable, lhs: Register, rhs: Register) -> None:
        self.writer.set(total, multiply_add(self.writer, lhs, rhs, self.writer.get(total)))

    def add_block(self, sums: Memory, place: Index, factor: Register, total: Variable) -> None:
        writer = self.writer
        joined = multiply_add(writer, writer.load(sums, place), factor, writer.get(total))
        writer.store(sums, place, joined)

    def clear(self, sums: Memory, vectors: Index) -> None:
        with self.writer.loop(vectors) as vector:
            self.writer.store(sums, vector * self.lanes + self.lane, self.zero)

    def write(self, row: Index, column: Index, value: Register) -> None:
        point = self.at({self.kernel.width: column}, row)
        if has_keys := self.writer.holds(within(self.length - 1, self.kernel.keys.extent)):
            value = self.writer.apply(ops.Select(), has_keys, value, self.zero)
        point.provide(self.kernel.result, value)
        point.write(self.kernel.writes)

    def pieces(self, count: int, size: int) -> Iterator[tuple[Index, int]]:
        """Open a loop over whole pieces, and then give the rest. Each is a start and a size."""
        if count >= size:
            with self.writer.loop(count // size) as piece:
                yield piece * size, size
        if count % size:
            yield Index.of(count - count % size), count % size


class Tiles(_Unit):
    """Queries and sums are held transposed, in tiles of a few vectors of rows."""

    factor_element = F32

    def emit(self) -> None:
        writer, kernel, sizes = self.writer, self.kernel, self.sizes
        rows, vectors = sizes.tile_rows, sizes.tile_vectors
        tiles = (self.count(self.bottom - self.top, sizes.unit_rows) + rows - 1) // rows
        self.columns = [self.lane + each * self.lanes for each in range(vectors)]
        self.queries = writer.local(self.factor_element, sizes.unit_rows * self.depth)
        self.sums = writer.local(F32, sizes.unit_rows * self.width)
        slots = sizes.unit_rows // self.lanes
        self.softmax = RunningSoftmax(writer, self.lanes, slots, sizes.block_keys * rows)
        with writer.loop(tiles) as tile:
            self._stage_queries(tile)
            for slot in range(vectors):
                self.softmax.start(tile * vectors + slot)
        self.clear(self.sums, tiles * (vectors * self.width))
        for first, count in self.blocks():
            whole_tiles = (count + TILE_HEIGHT - 1) // TILE_HEIGHT * TILE_HEIGHT
            keys = self.packed(kernel.key, kernel.depth, first, whole_tiles)
            values = self.packed(kernel.value, kernel.width, first, count)
            with writer.loop(tiles) as tile:
                top = self.top + tile * rows
                front, back = self.seen_keys(top, writer.least(top + rows, self.bottom))
                seen = self.writer.greatest(writer.least(back - first, count), 0)
                needed = seen - self.writer.greatest(front - first, 0)
                with writer.when(within(needed - 1, sizes.block_keys)):
                    self._score(tile, keys, seen)
                    self._mix(tile, values, seen, self._weigh(tile, first, seen))
        with writer.loop(tiles) as tile, writer.loop(vectors) as vector:
            self._finish(tile, vector)

    def _stage_queries(self, tile: Index) -> None:
        rows, depth = self.sizes.tile_rows, self.kernel.depth
        stage_transposed(
            self.writer,
            self.kernel.query,
            lambda step, row: self.at({depth: step}, self.top + tile * rows + row),
            self.queries,
            lambda step, row: (tile * self.depth + step) * rows + row,
            (self.depth, rows),
            self.lanes,
        )

    def _multiply(
        self,
        steps: Index | int,
        height: int,
        scalar: Callable[[Index, int], Register],
        panel: Memory,
        start: Index,
    ) -> list[list[Variable]]:
        """The microkernel: `height` rows of scalars times a panel, summed in registers."""
        writer, rows = self.writer, self.sizes.tile_rows
        sums = [[writer.variable(self.zero) for _ in self.columns] for _ in range(height)]
        with writer.loop(steps) as step:
            factors = [writer.load(panel, start + step * rows + each) for each in self.columns]
            for line, totals in enumerate(sums):
                scale = scalar(step, line)
                for total, factor in zip(totals, factors):
                    self.accumulate(total, scale, factor)
        return sums

    def _score(self, tile: Index, keys: Reader, count: Index) -> None:
        writer, rows = self.writer, self.sizes.tile_rows
        with writer.loop((count + TILE_HEIGHT - 1) // TILE_HEIGHT) as piece:
            sums = self._multiply(
                self.kernel.depth.extent,
                TILE_HEIGHT,
                lambda step, line: keys(piece * TILE_HEIGHT + line, step),
                self.queries,
                tile * (self.depth * rows),
            )
            for line, totals in enumerate(sums):
                for column, total in zip(self.columns, totals):
                    place = (piece * TILE_HEIGHT + line) * rows + column
                    writer.store(self.softmax.weights, place, writer.get(total))

    def _weigh(self, tile: Index, first: Index, count: Index) -> list[Register]:
        writer, kernel, rows = self.writer, self.kernel, self.sizes.tile_rows
        top, vectors = self.top + tile * rows, self.sizes.tile_vectors
        staged: dict[Expr, Memory] = {}
        for expr in filter(None, (kernel.bias, kernel.mask)):
            if not expr.axes.isdisjoint((kernel.queries, kernel.group)):
                staged[expr] = writer.local(F32, self.sizes.block_keys * rows)
                stage_transposed(
                    writer,
                    expr,
                    lambda key, row: self.at({kernel.keys: first + key}, top + row),
                    staged[expr],
                    lambda key, row: key * rows + row,
                    (count + self.lanes - 1, rows),
                    self.lanes,
                )

        def score(key: Index, vector: int, products: Register) -> Register:
            def table(expr: Expr) -> Register:
                if expr in staged:
                    return writer.load(staged[expr], key * rows + self.columns[vector])
                return self.at(self.key(first + key)).value(expr)

            return self.scores(products, table, top + self.columns[vector], first + key)

        slots = [tile * vectors + vector for vector in range(vectors)]
        return self.softmax.weigh(slots, count, score, lanes_are_keys=False)

    def _mix(self, tile: Index, values: Reader, count: Index, factors: list[Register]) -> None:
        def mix(left: Index, height: int) -> None:
            sums = self._multiply(
                count,
                height,
                lambda key, line: values(key, left + line),
                self.softmax.weights,
                Index.of(0),
            )
            for line, totals in enumerate(sums):
                start = (tile * self.width + left + line) * self.sizes.tile_rows
                for column, factor, total in zip(self.columns, factors, totals):
                    self.add_block(self.sums, start + column, factor, total)

        for piece in self.pieces(self.kernel.width.extent, TILE_HEIGHT):
            mix(*piece)

    def _finish(self, tile: Index, vector: Index) -> None:
        writer, rows, lanes = self.writer, self.sizes.tile_rows, self.lanes
        slot = tile * self.sizes.tile_vectors + vector
        normalised = self.softmax.normaliser(slot, self.op, lanes_are_keys=False)
        results = writer.local(F32, lanes * self.width)
        with writer.loop(self.width // lanes) as piece:
            start = (tile * self.width + piece * lanes) * rows + vector * lanes + self.lane
            square = [writer.load(self.sums, start + line * rows) for line in range(lanes)]
            for line, result in enumerate(transpose_square(writer, [*map(normalised, square)])):
                writer.store(results, piece * lanes + self.lane + line * self.width, result)
        top = self.top + slot * lanes
        with writer.loop(self.count(self.bottom - top, lanes)) as row:
            for left, _ in self.pieces(self.kernel.width.extent, lanes):
                result = writer.load(results, row * self.width + left + self.lane)
                self.write(top + row, left + self.lane, result)


class _Rows(_Unit):
    """Each row in turn works through a block, which stays in the cache for the next."""

    def emit(self) -> None:
        writer, kernel, lanes = self.writer, self.kernel, self.lanes
        most_rows = self.sizes.few_rows
        rows = self.count(self.bottom - self.top, most_rows)
        self.sums = writer.local(F32, most_rows * self.width)
        self.softmax = RunningSoftmax(writer, lanes, most_rows, self.sizes.block_keys)
        with writer.loop(rows) as row:
            self.softmax.start(row)
        self.clear(self.sums, rows * (self.width // lanes))
        for first, count in self.blocks():
            keys = self._reader(kernel.key, kernel.depth, first, count)
            values = self._reader(kernel.value, kernel.width, first, count)
            with writer.loop(rows) as row:
                self._score(row, keys, count)
                self._mix(row, values, count, self._weigh(row, first, count))
        with writer.loop(rows) as row:
            normalised = self.softmax.normaliser(row, self.op, lanes_are_keys=True)
            for left, _ in self.pieces(kernel.width.extent, lanes):
                total = writer.load(self.sums, row * self.width + left + self.lane)
                self.write(self.top + row, left + self.lane, normalised(total))

    def _reader(self, expr: Expr, columns: Axis, first: Index, count: Index) -> Reader:
        if not self.is_dense(expr, columns):
            whole_vectors = (count + self.lanes - 1) // self.lanes * self.lanes
            return self.packed(expr, columns, first, whole_vectors)
        return lambda key, column: self.at(self.key(first + key) | {columns: column}).value(expr)

    def _score(self, row: Index, keys: Reader, count: Index) -> None:
        writer, kernel, lanes = self.writer, self.kernel, self.lanes
        with writer.loop((count + lanes - 1) // lanes) as piece:
            sums = [writer.variable(self.zero) for _ in range(lanes)]
            for left, _ in self.pieces(kernel.depth.extent, lanes):
                column = left + self.lane
                query = self.at({kernel.depth: column}, self.top + row).value(kernel.query)
                inside = writer.holds(within(column, kernel.depth.extent))
                for line, total in enumerate(sums):
                    pair = [query, keys(piece * lanes + line, column)]
                    if inside:
                        pair = [writer.apply(ops.Select(), inside, x, self.zero) for x in pair]
                    self.accumulate(total, *pair)
            # Adding neighbouring lanes halves the vectors, until one has a lane for each key.
            totals, halves = list(map(writer.get, sums)), [range(x, 2 * lanes, 2) for x in (0, 1)]
            while len(totals) > 1:
                totals = [
                    writer.apply(ops.Add(), *[writer.shuffle(two, half) for half in halves])
                    for two in zip(totals[::2], totals[1::2])
                ]
            writer.store(self.softmax.weights, piece * lanes + self.lane, totals[0])

    def _weigh(self, row: Index, first: Index, count: Index) -> Register:
        def score(piece: Index, _: int, products: Register) -> Register:
            key = piece * self.lanes + self.lane
            point = self.at({self.kernel.keys: first + key}, self.top + row)
            scores = self.scores(products, point.value, self.top + row, first + key)
            return self.only_if(key, count - 1, scores)

        steps = (count + self.lanes - 1) // self.lanes
        return self.softmax.weigh([row], steps, score, lanes_are_keys=True)[0]

    def _mix(self, row: Index, values: Reader, count: Index, factor: Register) -> None:
        writer, lanes = self.writer, self.lanes
        for left, vectors in self.pieces(self.width // lanes, self.sizes.row_vectors):
            columns = [(left + each) * lanes + self.lane for each in range(vectors)]
            sums = [writer.variable(self.zero) for _ in columns]
            with writer.loop(count) as key:
                weight = writer.load(self.softmax.weights, key)
                for column, total in zip(columns, sums):
                    self.accumulate(total, weight, values(key, column))
            for column, total in zip(columns, sums):
                self.add_block(self.sums, row * self.width + column, factor, total)
