"""Turns products with weights, and lookups in tables, into ops on packed integers.

It needs no ranges, and no size of an activation, so it works on a graph whose sizes are open.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import reduce
from typing import TypeAlias

import numpy as np
from attrs import define, field, frozen

from xlapy.ir import Array, Builder, Function, Node, Op, Value, ops
from xlapy.ir.mapping import evict
from xlapy.ir.ops.sizes import map_sizes, open_sizes_in
from xlapy.ir.sizes import example, is_same
from xlapy.passes import eliminate_dead_code
from xlapy.passes.inlining import inline_calls
from xlapy.passes.rebuild import Rebuilder
from xlapy.quantize.conversion import matching_nodes, node_names
from xlapy.quantize.matrices import (
    QuantizedMatrix,
    choose_group_size,
    pack_matrix,
    row_blocks,
    row_bytes,
)
from xlapy.quantize.options import QuantizeOptions
from xlapy.quantize.report import LayerReport
from xlapy.threads import fork_safe

#: A table's rows are the model's values themselves, with no sum in which errors would cancel.
_TABLE_BITS = 8
#: Narrower rows are more likely to be biases, boxes or codes than embeddings.
_MIN_TABLE_WIDTH = 32
_LOOKUPS = (ops.Gather, ops.Take)
_CONTROL = (ops.While, ops.Case)

#: The parameters of loops and branches that always equal a value outside them.
_Captures: TypeAlias = Mapping[Value, Value]


@frozen
class _Matrix:
    """A constant, rearranged so that each row is what one result sums over, or one lookup gives."""

    constant: ops.Constant
    views: tuple[Op, ...]
    shape: tuple[int, int]

    def array(self) -> Array:
        viewed = reduce(lambda array, view: view.evaluate(array), self.views, self.constant.value)
        return viewed.reshape(self.shape)

    def has_weights_of(self, other: _Matrix) -> bool:
        if self.shape != other.shape or self == other:
            return self == other
        mine, theirs = self.array(), other.array()
        return all(np.array_equal(mine[rows], theirs[rows]) for rows in row_blocks(mine))


def _matrix_of(value: Value, inner: tuple[int, ...], captures: _Captures) -> _Matrix | None:
    """With the axes `inner` along each row."""
    outer = [axis for axis in range(value.type.rank) if axis not in inner]
    shape = math.prod(value.shape[x] for x in outer), math.prod(value.shape[x] for x in inner)
    views: tuple[Op, ...] = (ops.Transpose((*outer, *inner)),)
    while not isinstance(op := value.op, ops.Constant):
        if isinstance(op, ops.Reshape | ops.Transpose):
            views = (op, *views)
        elif value not in captures and not _is_widened(value):
            return None
        value = captures.get(value) or value.operands[0]
    return None if open_sizes_in((*views, shape)) or 0 in shape else _Matrix(op, views, shape)


def _is_widened(value: Value) -> bool:
    """Weights are often stored in half floats, and widened for the product."""
    if not isinstance(value.op, ops.Convert):
        return False
    source = value.operands[0].element
    return source.is_float and source.bits < value.element.bits


def _weights(node: Node, captures: _Captures) -> tuple[int, _Matrix] | None:
    """Which operand of a product or a lookup is a constant matrix, and that matrix."""
    op, least_width = node.op, 1
    if isinstance(op, ops.DotGeneral):
        sides = {1: op.rhs_contracting, 0: op.lhs_contracting}
    elif isinstance(op, ops.Convolution):
        sides = {1: (0,)}
    elif isinstance(op, ops.Take) or (isinstance(op, ops.Gather) and _takes_rows(node, op)):
        sides, least_width = {0: (1,)}, _MIN_TABLE_WIDTH
    else:
        return None
    if all(node.operands[side].element.is_float for side in sides) and node.type.element.is_float:
        for side, inner in sides.items():
            matrix = _matrix_of(node.operands[side], inner, captures)
            if matrix and matrix.shape[1] >= least_width:
                return side, matrix
    return None


def _captures_within(node: Node, region: Function, outer: _Captures) -> _Captures:
    if not isinstance(op := node.op, ops.While):
        return {**outer, **dict(zip(region.parameters, node.operands[1:]))}
    unchanged = (a is b for a, b in zip(op.body.parameters, op.body.results))
    return {**outer, **dict(itertools.compress(zip(region.parameters, node.operands), unchanged))}


def _tables(function: Function, captures: _Captures) -> Iterator[tuple[Node, _Matrix]]:
    for node in function.nodes:
        if isinstance(node.op, _LOOKUPS) and (found := _weights(node, captures)):
            yield node, found[1]
        for region in node.op.regions if isinstance(node.op, _CONTROL) else ():
            yield from _tables(region, _captures_within(node, region, captures))


def _takes_rows(node: Node, op: ops.Gather) -> bool:
    table, rank = node.operands[0].type, node.type.rank
    return (
        table.rank == 2
        and (op.start_index_map, op.collapsed_slice_dims, op.offset_dims)
        == ((0,), (0,), (rank - 1,))
        and is_same(op.slice_sizes[0], 1)
        and is_same(op.slice_sizes[1], table.shape[1])
    )


@frozen(eq=False)
class PackedGraph:
    original: Function
    function: Function
    layers: tuple[LayerReport, ...]


@define(eq=False)
class WeightPacker:
    """It keeps the integers, so that all the shapes of a model share them."""

    _options: QuantizeOptions
    #: Whether the backend can run a node, if there is a backend to ask.
    _accepts: Callable[[Node], bool] | None = None
    _packed: dict[Hashable, QuantizedMatrix | None] = field(factory=dict)
    _tied: dict[tuple[_Matrix, _Matrix], bool] = field(factory=dict)
    _lock: threading.Lock = field(factory=lambda: fork_safe(threading.Lock()))

    def convert(self, function: Function) -> PackedGraph:
        original = eliminate_dead_code(inline_calls(function))
        names, layers = node_names(original), list[LayerReport]()
        patterns = self._options.keep_float
        kept = {x: "on request" for each in patterns for x in matching_nodes(names, each)}
        tables = [matrix for node, matrix in _tables(original, {}) if node not in kept]

        def convert_region(region: Function, captures: _Captures) -> Function:
            build = Rebuilder(region)
            for node in region.nodes:
                op = node.op
                if isinstance(op, _CONTROL):
                    inner = [
                        convert_region(x, _captures_within(node, x, captures)) for x in op.regions
                    ]
                    op = op.with_regions(inner)
                elif found := _weights(node, captures):
                    made = kept.get(node) or self._replace(build, node, *found, tables)
                    if isinstance(made, QuantizedMatrix):
                        error, bits = made.relative_error, made.bits
                        layers.append(LayerReport(names[node], op.name, "", error, bits=bits))
                        continue
                    layers.append(LayerReport(names[node], op.name, made))
                build.keep(node, build.refreshed(node, op))
            return build.done()

        with self._lock:
            converted = eliminate_dead_code(convert_region(original, {}))
        return PackedGraph(original, converted, tuple(layers))

    def _replace(
        self, build: Rebuilder, node: Node, side: int, matrix: _Matrix, tables: list[_Matrix]
    ) -> QuantizedMatrix | str:
        """Gives the weights that the node now reads, or why it stays in float."""
        if isinstance(node.op, ops.Convolution):
            return "a convolution needs calibrated ranges"
        if isinstance(node.op, ops.DotGeneral) and node.op.lhs_batch:
            return "it has a batch of matrices"
        if isinstance(packed := self._pack(matrix, tables), str):
            return packed
        sizes, zero = (packed.bits, packed.group_size), packed.zero_point
        op: Op = ops.PackedDot(*sizes, zero_point=zero, may_round_input=self._options.dynamic)
        if isinstance(node.op, _LOOKUPS):
            op = ops.PackedTake(*sizes, matrix.shape[1], zero_point=zero)
        (other,) = build.current([node.operands[1 - side]])
        if self._accepts:
            probe = Builder()
            _apply(probe, node, side, op, probe.parameter(map_sizes(other.type, example)), packed)
            if not self._accepts(made := next(x for x in probe.nodes if x.op is op)):
                return f"the backend declines {made}"
        build.location = node.location
        result = _apply(build, node, side, op, other, packed)
        build.bind(node.results, [_restored(build, node, side, result)])
        return packed

    def _pack(self, matrix: _Matrix, tables: list[_Matrix]) -> QuantizedMatrix | str:
        """A product with a table's weights shares the table, though an exporter has copied it."""
        bits = self._options.weight_bits
        for table in tables:
            if (matrix, table) not in self._tied:
                self._tied[matrix, table] = matrix.has_weights_of(table)
                evict(matrix.constant.value)
            if self._tied[matrix, table]:
                matrix, bits = table, _TABLE_BITS
                break
        width = matrix.shape[1]
        group_size = choose_group_size(width, bits, self._options.group_size)
        if row_bytes(width, bits, group_size) >= width * matrix.constant.value.itemsize:
            return "its weights would be no smaller"
        if (key := (matrix, bits)) not in self._packed:
            self._packed[key] = pack_matrix(matrix.array(), bits, group_size)
            evict(matrix.constant.value)
        return self._packed[key] or "its weights are not finite"


def _apply(
    build: Builder, node: Node, side: int, op: Op, x: Value, packed: QuantizedMatrix
) -> Value:
    """`op` on the operand `x` that is no weight, whose summed axes become one last axis."""
    if isinstance(dot := node.op, ops.DotGeneral):
        summed = dot.lhs_contracting if side else dot.rhs_contracting
        free = [axis for axis in range(x.type.rank) if axis not in summed]
        x = build.transpose(x, (*free, *summed))
        x = build.reshape(x, (*x.shape[: len(free)], math.prod(x.shape[len(free) :])))
        x = build.convert(x, dot.element) if dot.element.bits > x.element.bits else x
    else:
        x = build.reshape(x, (x.type.size,))
    return build.apply(op, x, build.constant(packed.packed), build.constant(packed.scales))


def _restored(build: Builder, node: Node, side: int, y: Value) -> Value:
    """The result of a packed op, in the type of the node that it stands for."""
    if isinstance(node.op, ops.DotGeneral) and side == 0:
        y = build.transpose(y, (y.type.rank - 1, *range(y.type.rank - 1)))
    return build.reshape(build.convert(y, node.type.element), node.type.shape)
