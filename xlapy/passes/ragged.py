"""Gives each row of a batch lengths of its own, so that requests of different lengths can share it.

The batch has the sizes of its longest row. A row's real elements are a prefix of each axis, and
the rest may hold anything, so whatever combines the positions of an axis gets a mask for each row.
The result is a graph with open sizes like any other, which takes the lengths as further inputs.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from xlapy.ir import I32, Builder, Function, Node, Op, TensorType, Value, extremes, formulas, ops
from xlapy.ir.axes import AxisLoop
from xlapy.ir.formulas import Formula
from xlapy.ir.ops.sizes import SizeValue, open_sizes_in
from xlapy.ir.sizes import are_same, formula_of, is_same, range_of, size_of
from xlapy.ir.symbols import Symbols
from xlapy.passes.padding.folding import identity_of, is_scan
from xlapy.passes.padding.reshaping import regrouping
from xlapy.passes.rewrite import Replacement, rewrite
from xlapy.passes.rows import NotProvenError, Rows, decomposed, flattened, prove_rows, symbols_in

_NEEDS_ONE = "needs one length for all rows"


def with_row_lengths(
    function: Function, symbols: Symbols, symbol: int
) -> tuple[Function, list[Formula]]:
    """Of a `flattened` function whose rows have `symbol`. Every other symbol becomes a length.

    Gives the function with an i32 vector after its inputs for each formula that it also gives.
    With none, the positions are independent as they are. Raises `NotProvenError`.
    """
    masker = _Masker(symbols, symbol)
    function = rewrite(function, [masker.open_composite, masker.gather_from_end])
    masked = masker.run(function, prove_rows(function, symbols, symbol))
    # A mask makes a tensor that was the same in all rows differ between them.
    prove_rows(masked, symbols, symbol)
    return masked, list(masker.lengths)


class _Masker:
    def __init__(self, symbols: Symbols, symbol: int) -> None:
        self._symbols, self._symbol = symbols, symbol
        self._rows = size_of(formulas.atom(symbol), symbols)
        self._build = Builder()
        self.lengths: dict[Formula, Value] = {}
        self._states: Mapping[Value, Rows] = {}
        self._values: dict[Value, Value] = {}
        #: The values that come from a length and have no rows. They get those as a first axis.
        self._lifted: set[Value] = set()
        #: The sizes that a reshape has merged into an axis, if its real elements are no prefix.
        self._merged: dict[tuple[Value, int], Sequence[int]] = {}

    def _varies(self, held: Any) -> bool:
        return any(symbols_in(each) - {self._symbol} for each in open_sizes_in(held))

    def _grows(self, formula: Formula) -> bool:
        """Whether it is never less for a longer row."""
        for term, scale in formula:
            for atom in (self._symbols.atoms[each] for each in term):
                operation, left, right = atom.definition or ("max", (), ())
                is_quotient = operation == "floordiv" and (formulas.as_number(right) or 0) > 0
                is_choice = operation in ("min", "max") and self._grows(right)
                if scale < 0 or not ((is_quotient or is_choice) and self._grows(left)):
                    return False
        return True

    def _loops(self, node: Node) -> Sequence[AxisLoop]:
        with self._symbols.assuming_nothing():
            return node.op.axis_loops(*[each.type for each in node.operands])

    def _unlooped(self, node: Node) -> list[tuple[int, int]]:
        """The operands' axes that have a length, and whose positions it may combine."""
        kept = {
            place for x in self._loops(node) if x.result is not None for place in x.operands.items()
        }
        return [
            (at, axis)
            for at, operand in enumerate(node.operands)
            for axis, size in enumerate(operand.shape)
            if self._varies(size) and (at, axis) not in kept
        ]

    def open_composite(self, node: Node, build: Builder) -> Replacement:
        if not isinstance(node.op, ops.Composite) or _masks_whole(node) or not self._unlooped(node):
            return None
        return build.inline(flattened(decomposed(node)), *node.operands)

    def gather_from_end(self, node: Node, build: Builder) -> Replacement:
        """A slice or a reversal that starts at a row's own length takes indices for each row."""
        op = node.op
        if not isinstance(op, ops.Slice | ops.Reverse):
            return None
        (source,), shape = node.operands, node.type.shape
        if isinstance(op, ops.Slice):
            runs = dict(enumerate(zip(op.start, op.strides)))
        else:
            runs = {axis: (shape[axis] - 1, -1) for axis in op.axes}
        axis = next((x for x, (start, _) in runs.items() if self._varies(start)), None)
        rows = next((x for x, size in enumerate(source.shape) if is_same(size, self._rows)), None)
        if axis is None or rows is None or rows == axis or range_of(source.shape[axis])[0] < 1:
            return None
        (start, step), pair = runs[axis], sorted((rows, axis))
        grid = [self._rows if x == rows else shape[x] for x in pair]
        steps = build.multiply(build.iota(grid, I32, pair.index(axis)), step)
        indices = build.add(build.broadcast_to(build.constant(start, I32), grid), steps)
        others = [x for x in range(len(shape)) if x not in pair]
        sizes = [1 if x in pair else size for x, size in enumerate(source.shape)]
        gather = ops.Gather(others, (axis,), (rows,), (pair.index(rows),), (axis,), 2, sizes)
        if isinstance(op, ops.Reverse):
            rest: Op = ops.Reverse([x for x in op.axes if x != axis])
        else:
            bounds = zip((op.start, op.limit, op.strides), (0, shape[axis], 1))
            rest = ops.Slice(*[(*old[:axis], new, *old[axis + 1 :]) for old, new in bounds])
        gathered = build.apply(gather, source, indices)
        return gathered if rest == ops.Reverse(()) else build.apply(rest, gathered)

    def run(self, function: Function, states: Mapping[Value, Rows]) -> Function:
        build, values, self._states = self._build, self._values, states
        for each in function.parameters:
            values[each] = build.parameter(each.any_type, getattr(each.op, "label", ""))
        for node in function.nodes:
            build.location = node.location
            self._symbols.move_to(node.location or node.op.name)
            values.update(zip(node.results, self._node(node), strict=True))
        for result in function.results:
            if any(self._layout(result, axis) for axis in range(result.type.rank)):
                raise NotProvenError(result.node, _NEEDS_ONE)
        return build.finish(*map(values.__getitem__, function.results))

    def _node(self, node: Node) -> Sequence[Value]:
        op, build = node.op, self._build
        operands = [self._values[each] for each in node.operands]
        inside = tuple(each.op for region in op.regions for each in region.walk())
        if self._lifted.intersection(node.operands) or (
            isinstance(op, SizeValue) and self._varies(op)
        ):
            return self._with_rows(node, operands)
        if not self._varies((op, inside, node.operand_types, node.result_types)):
            return build.apply_all(op, *operands)
        if isinstance(op, ops.While | ops.Case) or self._varies(inside):
            raise NotProvenError(node, _NEEDS_ONE)
        if not all(self._grows(self._formula(x)) for x in open_sizes_in(node.result_types)):
            raise NotProvenError(node, _NEEDS_ONE)
        if isinstance(op, ops.Reshape):
            self._reshape(node)
            return build.apply_all(op, *operands)
        unlooped = self._unlooped(node)
        if any(self._layout(node.operands[at], axis) for at, axis in unlooped):
            raise NotProvenError(node, _NEEDS_ONE)
        self._follow_loops(node)
        for at, axis, fill in self._masks(node, unlooped, operands):
            real = self._is_real(node, at, axis)
            scalar = fill if isinstance(fill, Value) else build.constant(fill, operands[at].element)
            operands[at] = build.select(real, operands[at], build.broadcast_to(scalar, real.shape))
        return build.apply_all(op, *operands)

    def _masks(
        self, node: Node, unlooped: list[tuple[int, int]], operands: list[Value]
    ) -> Collection[tuple[int, int, Any]]:
        """What fills the padding of each such axis. Attributes may only give a result's sizes."""
        op = node.op
        fill: Any = None
        others: Any = None
        if isinstance(op, ops.Slice) and not self._varies((op.start, op.strides)):
            return ()
        if isinstance(op, ops.Concatenate):
            if not self._varies(tuple(each.shape[op.axis] for each in node.operands[:-1])):
                return ()
        elif isinstance(op, ops.Gather):
            return self._clamp_indices(node, op, unlooped, operands)
        elif isinstance(op, ops.Check):
            has_rows = self._states[node.operands[0]].axis is not None
            return [(0, axis, True) for at, axis in unlooped if at == 0 and has_rows]
        elif isinstance(op, ops.DotGeneral):
            fill = 0
        elif isinstance(op, ops.Reduce):
            fill = identity_of(op.combiner, operands[0])
        elif _masks_whole(node):
            fill = -math.inf
        elif isinstance(op, ops.Pad):
            fill, others = operands[1], (op.low, op.interior)
        elif isinstance(op, ops.Convolution) and all(
            at == 0 and axis in op.input_axes[2:] for at, axis in unlooped
        ):
            fill, others = 0, (op.padding_low, op.window_strides, op.lhs_dilation, op.rhs_dilation)
        elif isinstance(op, ops.ReduceWindow) and len(operands) == 2:
            fill, others = (
                operands[1],
                tuple(
                    (x.size, x.stride, x.low, x.base_dilation, x.dilation)
                    for axis, x in enumerate(op.window)
                    if not is_scan(node, axis)
                ),
            )
        elif not unlooped and isinstance(op, ops.BroadcastInDim | ops.Iota):
            return ()
        if self._varies(op if others is None else others) or (unlooped and fill is None):
            raise NotProvenError(node, _NEEDS_ONE)
        made = [at for x in node.results for at, size in enumerate(x.shape) if self._varies(size)]
        if fill is None and not {each.result for each in self._loops(node)} >= set(made):
            raise NotProvenError(node, _NEEDS_ONE)
        return [(at, axis, fill) for at, axis in unlooped]

    def _clamp_indices(
        self, node: Node, op: ops.Gather, unlooped: list[tuple[int, int]], operands: list[Value]
    ) -> tuple[()]:
        """The op's own clamp knows only the longest row."""
        build, table, indices = self._build, node.operands[0].shape, operands[1]
        for at, axis in unlooped:
            if at or axis not in op.start_index_map or self._varies(op.slice_sizes[axis]):
                raise NotProvenError(node, _NEEDS_ONE)
        for axis, size in enumerate(op.slice_sizes):
            if self._varies(size) and not is_same(size, table[axis]):
                raise NotProvenError(node, _NEEDS_ONE)
        if unlooped:
            if indices.element.bits < 32:
                raise NotProvenError(node, _NEEDS_ONE)
            vector, columns = op.index_vector_dim, []
            for entry, axis in enumerate(op.start_index_map):
                is_listed = vector < indices.type.rank
                column = (
                    build.slice_axis(indices, vector, entry, entry + 1) if is_listed else indices
                )
                if (0, axis) in unlooped:
                    last = self._spread(node, 1, table[axis] - op.slice_sizes[axis], column.shape)
                    column = build.minimum(column, build.convert(last, column.element))
                columns.append(column)
            operands[1] = build.concatenate(columns, vector) if columns[1:] else columns[0]
        return ()

    def _formula(self, size: int) -> Formula:
        return self._symbols.normal(formula_of(size, self._symbols))

    def _length(self, node: Node, size: int) -> Value:
        if self._symbol in symbols_in(size):
            raise NotProvenError(node, _NEEDS_ONE)
        if (formula := self._formula(size)) not in self.lengths:
            self.lengths[formula] = self._build.parameter(TensorType((self._rows,), I32))
        return self.lengths[formula]

    def _spread(self, node: Node, at: int, size: int, shape: Sequence[int]) -> Value:
        """Each row's own value of `size`, laid out as the rows of an operand are."""
        build, state = self._build, self._states[node.operands[at]]
        if state.axis is None:
            raise NotProvenError(node, _NEEDS_ONE)
        lengths, total = self._length(node, size), shape[state.axis]
        if not is_same(total, self._rows):
            run = total // self._rows if state.run is None else state.run
            split = (total // (self._rows * run), self._rows, run)
            lengths = build.reshape(build.broadcast_in_dim(lengths, split, (1,)), (total,))
        return build.broadcast_in_dim(lengths, shape, (state.axis,))

    def _is_real(self, node: Node, at: int, axis: int) -> Value:
        shape = node.operands[at].shape
        limit = self._spread(node, at, shape[axis], shape)
        return self._build.compare("LT", self._build.iota(shape, I32, axis), limit)

    def _with_rows(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        """Arithmetic on a length, such as a mean's divisor, until it is spread over the rows."""
        op, build, rows = node.op, self._build, self._rows
        if isinstance(op, SizeValue):
            parts = [
                build.convert(self._length(node, x), op.type.element)
                if self._varies(x)
                else build.broadcast_to(build.constant(x, op.type.element), (rows,))
                for x in op.sizes
            ]
            stacked = build.concatenate([build.reshape(each, (rows, 1)) for each in parts], 1)
            self._lifted.add(node.result)
            return [build.reshape(stacked, (rows, *op.type.shape))]
        for at, (old, new) in enumerate(zip(node.operands, operands)):
            if self._states[old].axis is not None or any(x is old for x, _ in self._merged):
                raise NotProvenError(node, _NEEDS_ONE)
            if old not in self._lifted:
                operands[at] = build.broadcast_to(new, (rows, *new.shape))
        if isinstance(op, ops.BroadcastInDim):
            axis = self._states[node.result].axis
            if axis is not None and is_same(op.shape[axis], rows) and axis not in op.axes:
                return [build.broadcast_in_dim(operands[0], op.shape, (axis, *op.axes))]
            if axis is not None and is_same(op.shape[axis], rows):
                rest = [x for x in range(len(op.axes)) if op.axes[x] != axis]
                flat = build.reshape(
                    operands[0], (rows, *[node.operands[0].shape[x] for x in rest])
                )
                return [build.broadcast_in_dim(flat, op.shape, (axis, *[op.axes[x] for x in rest]))]
            op = ops.BroadcastInDim((rows, *op.shape), (0, *[each + 1 for each in op.axes]))
        elif isinstance(op, ops.Reshape) and not self._varies(op):
            op = ops.Reshape((rows, *op.shape))
        elif isinstance(op, ops.Slice) and not self._varies(op):
            op = ops.Slice((0, *op.start), (rows, *op.limit), (1, *op.strides))
        elif not isinstance(op, ops.Elementwise | ops.Check):
            raise NotProvenError(node, _NEEDS_ONE)
        self._lifted.update(node.results)
        return build.apply_all(op, *operands)

    def _layout(self, value: Value, axis: int) -> Sequence[int]:
        return self._merged.get((value, axis), ())

    def _follow_loops(self, node: Node) -> None:
        """Along a loop, the real elements must lie in the same places in every operand."""
        for loop in self._loops(node):
            layouts = [
                self._layout(node.operands[at], axis)
                for at, axis in loop.operands.items()
                if not _is_uniform(node.operands[at], axis)
            ]
            if not all(are_same(each, layouts[0]) for each in layouts):
                raise NotProvenError(node, _NEEDS_ONE)
            if layouts and layouts[0] and loop.result is not None:
                self._merged.update({(each, loop.result): layouts[0] for each in node.results})

    def _reshape(self, node: Node) -> None:
        (source,), shape, start = node.operands, node.type.shape, 0
        parts = [
            x for at, size in enumerate(source.shape) for x in self._layout(source, at) or [size]
        ]
        for old, new in regrouping(parts, shape):
            before, after = ([x for x in side if not is_same(x, 1)] for side in (old, new))
            is_prefix = not self._varies((*before[1:], *after[1:]))
            if not (is_prefix or are_same(before, after)):
                if len(after) != 1:
                    raise NotProvenError(node, _NEEDS_ONE)
                axis = start + next(at for at, x in enumerate(new) if not is_same(x, 1))
                self._merged[node.result, axis] = before
            start += len(new)


def _masks_whole(node: Node) -> bool:
    return isinstance(node.op, ops.Softmax) and extremes(node.type.element)[0] == -math.inf


def _is_uniform(value: Value, axis: int) -> bool:
    return isinstance(value.op, ops.BroadcastInDim) and axis not in value.op.axes
