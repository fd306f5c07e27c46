"""Finds the gathers that only put a flattened tensor back in shape, in a graph with open sizes.

PyTorch exports `mask[arange(n)[:, None], arange(m)]` as `flat[i * m + j]`, which hides from a proof
that each row reads only itself. So integer tensors are followed as formulas of their own positions.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from xlapy.ir import Array, Builder, Function, Node, Value, formulas, ops
from xlapy.ir.ops.sizes import SizeValue
from xlapy.ir.sizes import example, formula_of, is_open, is_same, range_of, size_of
from xlapy.ir.symbols import Range, Symbols
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.rewrite import Replacement, rewrite
from xlapy.passes.rows import settle

#: Index arithmetic is short. The limit keeps the search out of the model's own computation.
_MAX_DEPTH = 32


def undo_flat_indices(function: Function, symbols: Symbols) -> Function:
    """It also drops the checks that such indices always pass. It may add guards."""
    guards = len(symbols.guards)
    function = eliminate_dead_code(rewrite(function, [_Positions(symbols).simplify]))
    # A gather's guard may settle the check that came before it.
    return function if len(symbols.guards) == guards else undo_flat_indices(function, symbols)


def _agree(left: int, right: int) -> bool:
    """A model need not say that a mask is as long as its keys. If it is now, that is assumed."""
    return example(left) == example(right) and left == right


class _Positions:
    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        #: The symbol that stands for an element's position along each axis.
        self._atoms: dict[int, int] = {}
        self._known: dict[Value, int | None] = {}

    def simplify(self, node: Node, build: Builder) -> Replacement:
        op = node.op
        if isinstance(op, ops.Check):
            holds = self._formula(node.operands[0])
            return () if type(holds) is int and holds else None
        if not isinstance(op, ops.Gather) or not isinstance(node.operands[0].op, ops.Reshape):
            return None
        (table, indices), (source,) = node.operands, node.operands[0].operands
        is_flat = op.start_index_map == op.collapsed_slice_dims == (0,)
        is_flat = (
            is_flat and not op.operand_batching_dims and is_same(table.type.size, table.shape[0])
        )
        if not is_flat or (parts := self._parts(self._formula(indices))) is None:
            return None
        steps, start = parts
        read = [x for x in range(indices.type.rank) if x != op.index_vector_dim]
        targets = dict(zip(read, (x for x in range(node.type.rank) if x not in op.offset_dims)))
        sizes, axes = [size for size in source.shape if not is_same(size, 1)], []
        for at, size in enumerate(sizes):
            stride = math.prod(sizes[at + 1 :])
            found = (
                x for x in steps if is_same(steps[x], stride) and _agree(indices.shape[x], size)
            )
            axes.append(targets.get(next(found, -1), -1))
        if not is_same(start, 0) or len(steps) != len(axes) or -1 in axes:
            return None
        return build.broadcast_in_dim(build.reshape(source, sizes), node.type.shape, axes)

    def _position(self, axis: int) -> int:
        if axis not in self._atoms:
            self._atoms[axis] = self._symbols.new(f"position {axis}", 0)
        return size_of(formulas.atom(self._atoms[axis]), self._symbols)

    def _parts(self, size: int | None) -> tuple[dict[int, int], int] | None:
        """If it is linear: its step along each axis, and its value at the first position."""
        if size is None:
            return None
        axes = {atom: axis for axis, atom in self._atoms.items()}
        steps, start = dict[int, int](), 0
        for term, scale in self._symbols.normal(formula_of(size, self._symbols)):
            held = [axes[each] for each in term if each in axes]
            rest = size_of(((tuple(x for x in term if x not in axes), scale),), self._symbols)
            if held[1:]:
                return None
            if held:
                steps[held[0]] = steps.get(held[0], 0) + rest
            else:
                start += rest
        return steps, start

    def _range(self, size: int, shape: tuple[int, ...]) -> Range:
        if (parts := self._parts(size)) is None:
            return -math.inf, math.inf
        least = most = parts[1]
        for axis, step in parts[0].items():
            if range_of(step)[0] >= 0:
                most += step * (shape[axis] - 1)
            elif range_of(step)[1] <= 0:
                least += step * (shape[axis] - 1)
            else:
                return -math.inf, math.inf
        return range_of(least)[0], range_of(most)[1]

    def _formula(self, value: Value, depth: int = 0) -> int | None:
        if value not in self._known:
            element = value.element
            is_whole = element.is_bool or (element.is_integer and element.bits >= 32)
            is_near = is_whole and depth < _MAX_DEPTH
            self._known[value] = self._work_out(value, depth + 1) if is_near else None
        return self._known[value]

    def _work_out(self, value: Value, depth: int) -> int | None:
        op, is_one = value.op, is_same(value.type.size, 1)
        if isinstance(op, ops.Constant):
            return self._progression(op.value)
        if isinstance(op, SizeValue):
            return op.sizes[0] if is_one and not value.element.is_bool else None
        if isinstance(op, ops.Iota):
            return 0 if is_same(value.shape[op.axis], 1) else self._position(op.axis)
        if isinstance(op, ops.Gather | ops.Slice):
            return self._one_size(value, depth) if is_one else None
        if not isinstance(op, ops.Elementwise | ops.BroadcastInDim | ops.Reshape | ops.Transpose):
            return None
        given = [x for each in value.operands if (x := self._formula(each, depth)) is not None]
        if len(given) < len(value.operands) or isinstance(
            op, ops.Minimum | ops.Maximum | ops.Clamp
        ):
            return None
        if isinstance(op, ops.Select):
            return None if is_open(given[0]) else given[1 if given[0] else 2]
        if isinstance(op, ops.Elementwise):
            return settle(op, value, given, lambda size: self._range(size, value.shape))
        with self._symbols.assuming_nothing():
            loops = op.axis_loops(value.operands[0].type)
        return self._moved(given[0], {x.operands[0]: x.result for x in loops if x.operands})

    def _one_size(self, value: Value, depth: int) -> int | None:
        """Of a shape."""
        op, shape = value.op, value.operands[0].op
        if not isinstance(shape, SizeValue) or shape.type.rank != 1 or value.element.is_bool:
            return None
        at = op.start[0] if isinstance(op, ops.Slice) else self._formula(value.operands[1], depth)
        return shape.sizes[at] if type(at) is int and 0 <= at < len(shape.sizes) else None

    def _progression(self, array: Array) -> int | None:
        """One number, or a vector with even steps."""
        if not array.size or array.size != max(array.shape, default=1):
            return None
        first, *rest = map(int, array.flat)
        step = rest[0] - first if rest else 0
        if any(each != first + step * at for at, each in enumerate(rest, 1)):
            return None
        return first + step * self._position(array.shape.index(array.size)) if step else first

    def _moved(self, size: int, axes: Mapping[int, int | None]) -> int | None:
        if (parts := self._parts(size)) is None:
            return None
        total = parts[1]
        for axis, step in parts[0].items():
            if (target := axes.get(axis)) is None:
                return None
            total += step * self._position(target)
        return total
