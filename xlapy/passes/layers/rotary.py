"""Makes one `RotaryEmbedding` of the products and sums that turn pairs of elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from xlapy.ir import Builder, Function, Node, Value, ops
from xlapy.passes.matching import broadcast_of
from xlapy.passes.patterns import Bindings, Pattern, binary
from xlapy.passes.rewrite import rewrite

_MAX_TABLE_DEPTH = 12


def _exactly(name: str) -> Pattern:
    """Unlike `anything`, it keeps axes of size 1."""

    def match(value: Value, bindings: Bindings) -> Iterator[Bindings]:
        if bindings.get(name, value) is value:
            yield {**bindings, name: value}

    return match


_times = partial(binary, ops.Multiply)
_COS, _SIN, _FIRST, _SECOND = map(_exactly, ("cos", "sin", "first", "second"))
_REAL = binary(ops.Subtract, _times(_FIRST, _COS), _times(_SECOND, _SIN))
_IMAGINARY = binary(ops.Add, _times(_SECOND, _COS), _times(_FIRST, _SIN))
#: As transformers has it: `x * cos + concatenate(-second, first) * sin`.
_WHOLE_ROWS = binary(ops.Add, _times(_exactly("x"), _COS), _times(_exactly("turned"), _SIN))


def find_rotary_embeddings(function: Function, wanted: Callable[[Node], bool]) -> Function:
    if not any(isinstance(node.op, ops.Concatenate) for node in function.nodes):
        return function

    def recognize(node: Node, build: Builder) -> Value | None:
        if not isinstance(node.op, ops.Add | ops.Concatenate) or not node.type.element.is_float:
            return None
        find = _of_whole_rows if isinstance(node.op, ops.Add) else _of_pairs
        whole = find(node, build) if node.type.size else None
        return build.reshape(whole, node.type.shape) if whole and wanted(whole.node) else None

    return rewrite(function, [recognize], into_regions=False)


def _of_whole_rows(node: Node, build: Builder) -> Value | None:
    for found in _WHOLE_ROWS(node.result, {}):
        x, turned = found["x"], found["turned"]
        last = x.type.rank - 1
        if turned.op != ops.Concatenate(last) or len(turned.operands) != 2:
            continue
        negated, first = turned.operands
        if not isinstance(negated.op, ops.Negate) or _pairs(first, negated.operands[0]) != (
            x,
            False,
        ):
            continue
        tables = found["cos"], found["sin"]
        if all(_has_equal_halves(each, last, 0) for each in tables):
            halves = [
                build.slice_axis(x, last, 0, first.shape[last]) for x in _tables(build, *tables)
            ]
            return build.apply(ops.RotaryEmbedding(), x, *halves)
    return None


def _of_pairs(node: Node, build: Builder) -> Value | None:
    """`concatenate(real, imaginary)`, along the last axis or along a new one after it."""
    if node.op != ops.Concatenate(node.type.rank - 1) or len(node.operands) != 2:
        return None
    real, imaginary = node.operands
    for found in (each for start in _REAL(real, {}) for each in _IMAGINARY(imaginary, start)):
        first = found["first"]
        if pairs := _pairs(first, found["second"]):
            x, interleaved = pairs
            if real.shape == ((*first.shape, 1) if interleaved else first.shape):
                tables = _tables(build, found["cos"], found["sin"])
                return build.apply(ops.RotaryEmbedding(interleaved), x, *tables)
    return None


def _pairs(first: Value, second: Value) -> tuple[Value, bool] | None:
    """The tensor that these are the two halves of, and whether they are interleaved in it."""
    if not (isinstance(first.op, ops.Slice) and isinstance(second.op, ops.Slice)):
        return None
    (x,), (*rows, count) = first.operands, first.shape
    if second.operands != (x,) or first.shape != second.shape or x.shape != (*rows, 2 * count):
        return None
    steps = {first.op.strides[-1], second.op.strides[-1]} if count > 1 else {1}
    layout = (first.op.start[-1], second.op.start[-1], steps)
    return (x, steps == {2}) if layout in ((0, count, {1}), (0, 1, {2})) else None


def _tables(build: Builder, *tables: Value) -> list[Value]:
    """Without the axes that both only repeat along."""
    sources = [broadcast_of(each) or (each, tuple(range(each.type.rank))) for each in tables]
    *rows, last = tables[0].shape
    varying = {axis for x, axes in sources for axis, size in zip(axes, x.shape) if size != 1}
    shape = [*[size if axis in varying else 1 for axis, size in enumerate(rows)], last]
    return [build.broadcast_in_dim(source, shape, axes) for source, axes in sources]


def _has_equal_halves(table: Value, axis: int, depth: int) -> bool:
    op, operands, size = table.op, table.operands, table.shape[axis]
    deeper = partial(_has_equal_halves, depth=depth + 1)
    if depth > _MAX_TABLE_DEPTH:
        return False
    if isinstance(op, ops.Constant):
        front, back = np.split(op.value, 2, axis)
        return front.tobytes() == back.tobytes()
    if op == ops.Concatenate(axis):
        return len(operands) == 2 and operands[0] is operands[1]
    if isinstance(op, ops.Elementwise):
        return all(not each.shape or deeper(each, axis) for each in operands)
    if isinstance(op, ops.Transpose):
        return deeper(operands[0], op.permutation[axis])
    if isinstance(op, ops.BroadcastInDim):
        if axis not in op.axes or operands[0].shape[op.axes.index(axis)] == 1:
            return True
        return deeper(operands[0], op.axes.index(axis))
    # These pick or rearrange whole rows of a longer table.
    keeps_rows = isinstance(op, ops.Reshape | ops.Slice | ops.DynamicSlice | ops.Take) or (
        isinstance(op, ops.Gather) and op.offset_dims[-1:] == (axis,) and op.slice_sizes[-1] == size
    )
    if keeps_rows and axis == table.type.rank - 1 and operands[0].shape[-1:] == (size,):
        return deeper(operands[0], operands[0].type.rank - 1)
    return False
