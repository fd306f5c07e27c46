"""Ops that read or write at places which another tensor gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from attrs import field, frozen

from xlapy.ir.axes import AxisLoop
from xlapy.ir.graph import Function, Node, Value
from xlapy.ir.numerics import convert, widen
from xlapy.ir.op import MultiResultOp, Op
from xlapy.ir.ops.contraction import other_axes, pick
from xlapy.ir.ops.elementwise import Add, Maximum, Minimum
from xlapy.ir.ops.reduction import Accumulator, check_body, combiner_of, scalars_of
from xlapy.ir.ops.shape import are_distinct_axes
from xlapy.ir.ops.storage import Placeholder
from xlapy.ir.types import I32, Array, TensorType, int_tuple

if TYPE_CHECKING:
    from xlapy.ir.builder import Builder


@frozen
class Addressing:
    """How an index tensor places windows in an operand: what gather and scatter have in common.

    The windows together make one tensor, a gather's result or a scatter's update. Its
    `window_axes` run within a window, and its other axes run over the index tensor.
    """

    window_axes: tuple[int, ...]
    #: Operand axes along which a window has one element and no axis.
    dropped_axes: tuple[int, ...]
    operand_batch: tuple[int, ...]
    indices_batch: tuple[int, ...]
    #: The operand axis that each entry of an index vector is a start along.
    index_map: tuple[int, ...]
    vector_axis: int

    def kept_axes(self, operand_rank: int) -> tuple[int, ...]:
        """The operand axis behind each of `window_axes`."""
        return other_axes(operand_rank, self.dropped_axes + self.operand_batch)

    def batch_shape(self, indices_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the index tensor without its vector axis."""
        return indices_shape[: self.vector_axis] + indices_shape[self.vector_axis + 1 :]

    @property
    def batch_pairs(self) -> dict[int, int]:
        """For each batching axis of the operand, the matching axis of `batch_shape`."""
        pairs = zip(self.operand_batch, self.indices_batch)
        return {axis: other - (other > self.vector_axis) for axis, other in pairs}

    def batch_first(self, rank: int) -> tuple[int, ...]:
        """The permutation that puts the window axes last."""
        return other_axes(rank, self.window_axes) + self.window_axes

    def index_axes(self, indices_rank: int) -> list[tuple[int, int, int | None]]:
        """Each axis of the indices that runs over windows.

        With it come its place among the windows' axes, and any batching axis of the operand.
        """
        axes = other_axes(indices_rank, (self.vector_axis,))
        places = other_axes(len(axes) + len(self.window_axes), self.window_axes)
        paired = dict(zip(self.indices_batch, self.operand_batch))
        return [(axis, place, paired.get(axis)) for axis, place in zip(axes, places)]

    def check(self, op: Op, given: Sequence[TensorType], indices: TensorType, rules: str) -> None:
        """`rules` holds the op's own constraint numbers for the checks below, in their order."""
        operand, numbers = given[0], iter(rules.split())

        def require(holds: bool, problem: str) -> None:
            op.require(holds, given, next(numbers), problem)

        require(indices.element.is_integer, "the indices must be integers")
        hidden = self.dropped_axes + self.operand_batch
        problem = "window, collapsed or inserted, and batching axes must add up to the rank"
        require(len(self.window_axes) + len(hidden) == operand.rank, problem)
        require(0 <= self.vector_axis <= indices.rank, "index_vector_dim is out of range")
        width = (*indices.shape, 1)[self.vector_axis]
        require(len(self.index_map) == width, f"map each of the {width} index entries to an axis")
        rank = len(self.batch_shape(indices.shape)) + len(self.window_axes)
        for what, axes, limit in (
            ("window", self.window_axes, rank),
            ("collapsed or inserted", self.dropped_axes, operand.rank),
            ("operand batching", self.operand_batch, operand.rank),
        ):
            require(list(axes) == sorted(set(axes)), f"the {what} axes must ascend")
            require(are_distinct_axes(axes, limit), f"the {what} axes must be in range")
        require(len(set(hidden)) == len(hidden), "a batching axis is also collapsed or inserted")
        valid = are_distinct_axes(self.indices_batch, indices.rank)
        require(valid, "the batching axes of the indices must be distinct and in range")
        require(self.vector_axis not in self.indices_batch, "index_vector_dim is a batching axis")
        require(len(self.operand_batch) == len(self.indices_batch), "batching axes must pair up")
        same = pick(operand.shape, self.operand_batch) == pick(indices.shape, self.indices_batch)
        require(same, "paired batching axes must have the same size")
        valid = are_distinct_axes(self.index_map + self.operand_batch, operand.rank)
        require(valid, "the indexed and batching axes must be distinct and in range")

    def coordinates(
        self, indices: Array, sizes: Sequence[int], lowest: Sequence[int], highest: Sequence[int]
    ) -> list[Array]:
        """For each operand axis, every window element's place on it, with the window axes last.

        A window has `sizes`, and its start is clamped from `lowest` to `highest`, all by axis.
        """
        batch, kept = self.batch_shape(indices.shape), self.kept_axes(len(sizes))
        indices = widen(indices)
        if indices.dtype == np.uint64:
            indices = np.minimum(indices, np.uint64(2**63 - 1))
        if self.vector_axis == indices.ndim:
            indices = indices[..., None]
        vectors = np.moveaxis(indices.astype(np.int64), self.vector_axis, 0)
        grid = np.indices((*batch, *[sizes[axis] for axis in kept]), sparse=True)
        places = [np.zeros((), np.int64) for _ in sizes]
        for axis, start in zip(self.index_map, vectors):
            clamped = np.clip(start, lowest[axis], highest[axis])
            places[axis] = np.reshape(clamped, batch + (1,) * len(kept))
        for axis, other in self.batch_pairs.items():
            places[axis] = grid[other]
        for axis, offset in zip(kept, grid[len(batch) :]):
            places[axis] = places[axis] + offset
        return places


@frozen
class Gather(Op):
    """Operands are (operand, start indices). Starts are clamped so that each slice fits.

    As in XLA, slices that hold nothing read as zeros.
    """

    arity = 2

    offset_dims: tuple[int, ...] = field(converter=int_tuple)
    collapsed_slice_dims: tuple[int, ...] = field(converter=int_tuple)
    operand_batching_dims: tuple[int, ...] = field(converter=int_tuple)
    start_indices_batching_dims: tuple[int, ...] = field(converter=int_tuple)
    start_index_map: tuple[int, ...] = field(converter=int_tuple)
    index_vector_dim: int
    slice_sizes: tuple[int, ...] = field(converter=int_tuple)

    @property
    def addressing(self) -> Addressing:
        return Addressing(
            self.offset_dims,
            self.collapsed_slice_dims,
            self.operand_batching_dims,
            self.start_indices_batching_dims,
            self.start_index_map,
            self.index_vector_dim,
        )

    def result_type(self, operand: TensorType, indices: TensorType) -> TensorType:
        given, sizes, addressing = (operand, indices), self.slice_sizes, self.addressing
        rules = "I2 C1 C2 C3 C4 C5 C7 C8 C10 C11 C6 C13,C14 C15 C16 C17 C18,C19"
        addressing.check(self, given, indices, rules)
        self.require(len(sizes) == operand.rank, given, "C20", "give one slice size per axis")
        fits = all(0 <= size <= extent for size, extent in zip(sizes, operand.shape))
        self.require(fits, given, "C21", "the slice must fit in the operand")
        for axes, rule in ((self.collapsed_slice_dims, "C9"), (self.operand_batching_dims, "C12")):
            thin = all(size <= 1 for size in pick(sizes, axes))
            self.require(thin, given, rule, f"the slice size along axes {axes} must be at most 1")
        shape = list(addressing.batch_shape(indices.shape))
        for position, axis in zip(self.offset_dims, addressing.kept_axes(operand.rank)):
            shape.insert(position, sizes[axis])
        return operand.with_shape(shape)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        (operand, indices), addressing = operands, self.addressing
        loops = [
            AxisLoop({1: axis} if paired is None else {0: paired, 1: axis}, place)
            for axis, place, paired in addressing.index_axes(indices.rank)
        ]
        windows = zip(addressing.kept_axes(operand.rank), self.offset_dims)
        whole = [(x, place) for x, place in windows if self.slice_sizes[x] == operand.shape[x]]
        return loops + [AxisLoop({0: axis}, place) for axis, place in whole]

    def evaluate(self, operand: Array, indices: Array) -> Array:
        result = self.result_type(TensorType.of(operand), TensorType.of(indices))
        if 0 in self.slice_sizes:
            return convert(np.zeros(result.shape), result.element)
        last_starts = [extent - size for extent, size in zip(operand.shape, self.slice_sizes)]
        places = self.addressing.coordinates(
            indices, self.slice_sizes, [0] * operand.ndim, last_starts
        )
        gathered = np.empty(result.shape, result.dtype)
        gathered.transpose(self.addressing.batch_first(result.rank))[...] = operand[tuple(places)]
        return gathered


def scatter_in_order(
    body: Function, inputs: Sequence[Array], targets: Array, updates: Sequence[Array]
) -> tuple[Array, ...]:
    """Join `updates[k][i]` into `inputs[k].flat[targets[i]]` with `body`, for each `i` in turn."""
    fold = Accumulator(body)
    results = [x.flatten() for x in fold.enter(inputs)]
    updates = fold.enter(updates)
    if isinstance(combiner_of(body), Add) and results[0].dtype.kind in "biufc":
        np.add.at(results[0], targets, updates[0])
    else:
        # Round r applies the r-th update of every target, so no round has a target twice.
        by_target = np.argsort(targets, kind="stable")
        rounds = np.arange(targets.size) - np.searchsorted(targets[by_target], targets[by_target])
        by_round = by_target[np.argsort(rounds, kind="stable")]
        for chosen in np.split(by_round, np.cumsum(np.bincount(rounds))[:-1]):
            at = targets[chosen]
            joined = fold.combine([x[at] for x in results], [x[chosen] for x in updates])
            for result, values in zip(results, joined):
                result[at] = values
    return fold.leave([result.reshape(inputs[0].shape) for result in results])


@frozen
class Scatter(MultiResultOp):
    """Operands are (*inputs, indices, *updates), joined by `body(*held, *new)`.

    Windows apply in row-major order of the indices. An element that lands outside the input is
    skipped. `unique_indices` is a promise that no two elements land on the same place.
    """

    region_fields = ("body",)

    update_window_dims: tuple[int, ...] = field(converter=int_tuple)
    inserted_window_dims: tuple[int, ...] = field(converter=int_tuple)
    input_batching_dims: tuple[int, ...] = field(converter=int_tuple)
    scatter_indices_batching_dims: tuple[int, ...] = field(converter=int_tuple)
    scatter_dims_to_operand_dims: tuple[int, ...] = field(converter=int_tuple)
    index_vector_dim: int
    body: Function
    unique_indices: bool = False

    @property
    def addressing(self) -> Addressing:
        return Addressing(
            self.update_window_dims,
            self.inserted_window_dims,
            self.input_batching_dims,
            self.scatter_indices_batching_dims,
            self.scatter_dims_to_operand_dims,
            self.index_vector_dim,
        )

    @property
    def combiner(self) -> Op | None:
        """The op, if the body is one binary op of its two parameters."""
        return combiner_of(self.body)

    def window_sizes(self, input_rank: int, update_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The size of one window along each axis of the input."""
        kept = self.addressing.kept_axes(input_rank)
        sizes = dict(zip(kept, pick(update_shape, self.update_window_dims)))
        return tuple(sizes.get(axis, 1) for axis in range(input_rank))

    def updated_operands(self, operand_count: int) -> tuple[int, ...]:
        return tuple(range(operand_count // 2))

    def result_type(self, *operands: TensorType) -> tuple[TensorType, ...]:
        count, addressing = len(operands) // 2, self.addressing
        paired = count > 0 and len(operands) % 2 == 1
        self.require(paired, operands, "C5", "give inputs, the indices, and one update per input")
        inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
        for group, rule, what in ((inputs, "C1", "inputs"), (updates, "C3", "updates")):
            same = all(each.shape == group[0].shape for each in group)
            self.require(same, operands, rule, f"the {what} must have one shape")
        scalars = scalars_of(inputs)
        self.require(scalars == scalars_of(updates), operands, "C6", "element types must match")
        rules = "I2 C2 C22 C19 C7 C8 C10 C11 C12 C13 C9 C14,C15 C16 C17 C18 C20,C21"
        addressing.check(self, operands, indices, rules)
        update, batch = updates[0], addressing.batch_shape(indices.shape)
        fits = update.rank == len(batch) + len(self.update_window_dims)
        fits = (
            fits and pick(update.shape, other_axes(update.rank, self.update_window_dims)) == batch
        )
        self.require(fits, operands, "C4", f"an update needs its window axes and the axes {batch}")
        room = pick(inputs[0].shape, addressing.kept_axes(inputs[0].rank))
        fits = all(a <= b for a, b in zip(pick(update.shape, self.update_window_dims), room))
        self.require(fits, operands, "C4", "the window must fit in the input")
        check_body(self, operands, "C23", self.body, scalars + scalars, scalars)
        return inputs

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        count, addressing, loops = len(operands) // 2, self.addressing, []
        inputs, updates = range(count), range(count + 1, len(operands))
        for axis, place, paired in addressing.index_axes(operands[count].rank):
            written = {} if paired is None else dict.fromkeys(inputs, paired)
            axes = written | {count: axis} | dict.fromkeys(updates, place)
            loops.append(AxisLoop(axes, paired, self.combiner if paired is None else None))
        for axis, place in zip(addressing.kept_axes(operands[0].rank), self.update_window_dims):
            is_whole = operands[-1].shape[place] == operands[0].shape[axis]
            if is_whole and axis not in addressing.index_map:
                axes = dict.fromkeys(inputs, axis) | dict.fromkeys(updates, place)
                loops.append(AxisLoop(axes, axis))
        return loops

    def evaluate(self, *operands: Array) -> tuple[Array, ...]:
        count = len(operands) // 2
        inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
        shape = inputs[0].shape
        sizes = self.window_sizes(len(shape), updates[0].shape)
        # A window that starts further out than this is wholly outside all the same.
        places = self.addressing.coordinates(indices, sizes, [-size for size in sizes], shape)
        ordered = [x.transpose(self.addressing.batch_first(x.ndim)) for x in updates]
        inside, targets = np.ones(ordered[0].shape, bool), np.zeros(ordered[0].shape, np.int64)
        for place, extent in zip(places, shape):
            inside &= (place >= 0) & (place < extent)
            targets *= extent
            targets += place
        return scatter_in_order(self.body, inputs, targets[inside], [x[inside] for x in ordered])


def _check_rows(op: Op, given: Sequence[TensorType]) -> None:
    table, indices = given[:2]
    op.require(table.rank == 2, given, "table", "the table must have rank 2")
    vector = indices.rank == 1 and indices.element == I32
    op.require(vector, given, "indices", "the indices must be a vector of i32")


@frozen
class Take(Op):
    """The simple gather, of (table[N, W], indices[M]): row `i` is `table[clamp(indices[i])]`."""

    dialect = "xlapy"
    arity = 2

    def result_type(self, table: TensorType, indices: TensorType) -> TensorType:
        _check_rows(self, (table, indices))
        self.require(table.shape[0] > 0, (table, indices), "table", "the table has no rows")
        return table.with_shape((indices.size, table.shape[1]))

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return AxisLoop({1: 0}, 0), AxisLoop({0: 1}, 1)

    def evaluate(self, table: Array, indices: Array) -> Array:
        return np.asarray(table[np.clip(indices, 0, len(table) - 1)])

    def decompose(self, build: Builder, table: Value, indices: Value) -> Value:
        return build.apply(Gather((1,), (0,), (), (), (0,), 1, (1, table.shape[1])), table, indices)


#: The ways in which `Put` can join a new element to the one held.
PUT_COMBINERS: dict[str, Op | None] = {
    "replace": None,
    "add": Add(),
    "max": Maximum(),
    "min": Minimum(),
}


@frozen
class Put(Op):
    """The simple scatter, of (table[N, W], indices[M], rows[M, W]).

    For each `i` in order, `rows[i]` replaces or is combined with row `indices[i]` of the table.
    An index outside `0 <= index < N` is skipped.
    """

    dialect = "xlapy"
    arity = 3

    combine: str = "replace"

    def result_type(self, table: TensorType, indices: TensorType, rows: TensorType) -> TensorType:
        given = (table, indices, rows)
        known = self.combine in PUT_COMBINERS
        self.require(known, given, "combine", f"combine must be one of {', '.join(PUT_COMBINERS)}")
        _check_rows(self, given)
        expected = table.with_shape((indices.size, table.shape[1]))
        self.require(rows == expected, given, "rows", f"the rows must be {expected}")
        return table

    def updated_operands(self, operand_count: int) -> tuple[int, ...]:
        return (0,)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return [
            AxisLoop({0: 1, 2: 1}, 1),
            AxisLoop({1: 0, 2: 0}, None, PUT_COMBINERS[self.combine]),
        ]

    def evaluate(self, table: Array, indices: Array, rows: Array) -> Array:
        return self._as_scatter(TensorType.of(table)).evaluate(table, indices, rows)[0]

    def decompose(self, build: Builder, table: Value, indices: Value, rows: Value) -> Value:
        return build.apply(self._as_scatter(table.type), table, indices, rows)

    def _as_scatter(self, table: TensorType) -> Scatter:
        held, new = (Node(Placeholder(table.with_shape(()))).result for _ in range(2))
        op = PUT_COMBINERS[self.combine]
        nodes = (Node(op, (held, new)),) if op else ()
        body = Function("region", (held, new), nodes, nodes[0].results if nodes else (new,))
        return Scatter((1,), (0,), (), (), (0,), 1, body)
