"""Prepares products for code that converts or decodes their weights in registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from xlapy.ir import F32, I8, I32, Array, Builder, Function, Node, Value, ops
from xlapy.ir.mapping import evict
from xlapy.ir.ops.contraction import pick
from xlapy.ir.ops.interleaved import InterleavedDot, RoundedDot, interleave
from xlapy.ir.types import HALF_FLOATS
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.packing import as_panels, derive_from, known_array
from xlapy.passes.rewrite import rewrite

#: So many packed bytes are rearranged at a time, which keeps the temporaries in the cache.
_BLOCK_BYTES = 1 << 16
#: The deeper a product, the fewer of its columns fit in the cache together.
_DEEP, _FEW_ROWS = 512, 8


def absorb_widening(node: Node, build: Builder) -> Value | None:
    """An f32 product reads a factor that was widened for it as it is stored."""
    if not isinstance(node.op, ops.DotGeneral | ops.Convolution) or node.elements != {F32}:
        return None
    # Only one, since two narrow factors would ask for an instruction that the program did not.
    for side in (1, 0) if isinstance(node.op, ops.DotGeneral) else (1,):
        views, value = [], node.operands[side]
        while isinstance(value.op, ops.Reshape | ops.Transpose):
            views.append(value.op)
            (value,) = value.operands
        if isinstance(value.op, ops.Convert) and value.operands[0].element in HALF_FLOATS:
            operands = list(node.operands)
            operands[side] = value.operands[0]
            for view in reversed(views):
                operands[side] = build.apply(view, operands[side])
            return build.apply(node.op, *operands)
    return None


def widen_left_factors(function: Function, spares: Callable[[Node], bool]) -> Function:
    """Widen once what a product would widen for each window, or for each block of its columns.

    It `spares` those that a matrix unit takes as they are.
    """

    def widen(node: Node, build: Builder) -> Value | None:
        op = node.op
        if not isinstance(op, ops.DotGeneral | ops.Convolution):
            return None
        lhs, rhs = node.operands
        if lhs.element not in HALF_FLOATS or known_array(lhs) is not None or spares(node):
            return None
        if isinstance(op, ops.DotGeneral):
            depth = math.prod(pick(lhs.shape, op.lhs_contracting))
            is_deep = depth > _DEEP and lhs.type.size > _FEW_ROWS * depth
            if not is_deep or known_array(rhs) is None:
                return None
        return build.apply(op, build.convert(lhs, F32), rhs)

    return rewrite(function, [widen])


def interleave_weights(function: Function, panel_width: int) -> Function:
    """Lay out the constant weights of each `PackedDot` as panels of interleaved words."""
    if not any(isinstance(node.op, ops.PackedDot) for node in function.walk()):
        return function
    # Products that share an input, as those of an attention layer do, round it once.
    rounded: dict[tuple[Value, int, int], Sequence[Value]] = {}

    def lay_out(node: Node, build: Builder) -> Value | None:
        op = node.op
        if not isinstance(op, ops.PackedDot) or known_array(node.operands[1]) is None:
            return None
        x, packed, *scaling = node.operands
        words = derive_from(packed, ("interleaved", op.bits), partial(_interleave, bits=op.bits))
        tables = [_by_columns(build, y, panel_width) for y in (build.constant(words), *scaling)]
        plain = InterleavedDot(op.bits, op.group_size, zero_point=op.zero_point)
        integer = RoundedDot(op.bits, op.group_size, zero_point=op.zero_point)
        if not op.may_round_input or integer.step < 4 or x.element.bits > 32 or not x.type.size:
            return build.apply(plain, x, *tables)
        key = x, scaling[0].shape[1] * op.group_size, integer.step
        if key not in rounded:
            rounded[key] = _round(build, *key)
        return build.convert(build.apply(integer, *rounded[key], *tables), x.element)

    return eliminate_dead_code(rewrite(function, [lay_out]))


def _interleave(packed: Array, bits: int) -> Array:
    rows = max(_BLOCK_BYTES // packed.shape[1], 1)
    words = np.empty((len(packed), interleave(packed[:1], bits).size), np.int32)
    for top in range(0, len(packed), rows):
        words[top : top + rows] = interleave(packed[top : top + rows], bits)
    evict(packed)
    return words


def _by_columns(build: Builder, table: Value, width: int) -> Value:
    """The same matrix, stored so that `width` of its rows lie side by side."""
    if known_array(table) is None:
        return table
    return build.transpose(as_panels(build, build.transpose(table, (1, 0)), width, 1), (1, 0))


def _round(build: Builder, x: Value, length: int, step: int) -> Sequence[Value]:
    """The operands that stand for `x` in a `RoundedDot` whose rows have this length."""
    *rows, depth = x.shape
    last, x = len(rows), build.convert(x, F32)
    if depth < length:
        x = build.pad(x, 0, [0] * (last + 1), [0] * last + [length - depth])
    runs = build.reshape(x, (*rows, length // step, step))
    # The bits of floats with no sign are in their order, NaN last, and integers compare faster.
    peaks = build.bitcast(build.reduce_max(build.bitcast(build.abs(runs), I32), -1), F32)
    scales = build.divide(peaks, 127)
    scaled = build.divide(runs, build.broadcast_in_dim(scales, runs.shape, range(last + 1)))
    # The sum's last place is worth 1, so its low byte is the nearest integer. That of 0 / 0 is 0.
    integers = build.convert(build.bitcast(build.add(scaled, 1.5 * 2**23), I32), I8)
    integers = build.convert(integers, I32)
    flat = build.reshape(integers, x.shape)
    words = build.shift_left(build.slice_axis(flat, last, 3, length, 4), 24)
    for place in range(3):
        byte = build.and_(build.slice_axis(flat, last, place, length, 4), 0xFF)
        words = build.or_(words, build.shift_left(byte, 8 * place))
    return words, scales, build.reduce_sum(integers, -1)
