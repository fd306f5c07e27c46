"""Lowers a product of packed weights to an integer product, where it may round its input."""

from __future__ import annotations

import math
from functools import reduce
from typing import cast

import numpy as np

from xlapy.ir import F32, I8, I32, Builder, Node, Op, Value, ops
from xlapy.ir.ops.packed import unpacked
from xlapy.passes.packing import derive_from, known_array
from xlapy.passes.rewrite import Replacement, Rule

#: Each group has sums of its own until they are scaled. This many are held at a time, or one group.
_MAX_PARTIAL_SUMS = 1 << 22
#: No sum of so many products of bytes leaves i32.
_MAX_GROUP_SIZE = 1 << 16


def multiply_packed_bytes(node: Node, build: Builder) -> Replacement:
    """A pattern for a backend that takes `PackedDot` whole, but decodes its weights to floats.

    Constant 8-bit weights need no decoding, so an input that may be rounded meets them as integers.
    """
    is_bytes = isinstance(node.op, ops.PackedDot) and node.op.bits == 8
    is_constant = is_bytes and known_array(node.operands[1]) is not None
    return multiply_integers_by_groups(node, build) if is_constant else None


def _signed(build: Builder, op: ops.PackedDot, packed: Value) -> Value:
    if op.bits == 8 and known_array(packed) is not None:
        return build.constant(derive_from(packed, "signed", lambda x: (x ^ 128).view(np.int8)))
    return build.convert(build.subtract(unpacked(build, packed, op.bits), op.zero_point), I8)


def multiply_integers_by_groups(node: Node, build: Builder) -> Replacement:
    op, (x, packed, scales, *offsets) = cast(ops.PackedDot, node.op), node.operands
    fits_bytes = op.bits < 8 or op.zero_point == 128
    if not op.may_round_input or offsets or not fits_bytes or x.element.bits > 32:
        return None
    if op.group_size > _MAX_GROUP_SIZE or not x.type.size:
        return None
    (columns, groups), size, depth = scales.shape, op.group_size, x.shape[-1]
    rows = math.prod(x.shape[:-1])
    runs = build.reshape(build.convert(x, F32), (rows, depth))
    if depth < groups * size:
        runs = build.pad(runs, 0, (0, 0), (0, groups * size - depth))
    runs = build.reshape(runs, (rows, groups, size))
    steps = build.divide(build.reduce_max(build.abs(runs), -1), 127)
    divisors = build.broadcast_in_dim(build.maximum(steps, 2.0**-126), runs.shape, (0, 1))
    left = build.convert(build.apply(ops.RoundNearestEven(), build.divide(runs, divisors)), I8)
    right = build.reshape(_signed(build, op, packed), (columns, groups, size))

    def slab(first: int, last: int) -> Value:
        a, b, *factors = (build.slice_axis(x, 1, first, last) for x in (left, right, scales, steps))
        terms = build.convert(build.apply(ops.DotGeneral((1,), (1,), (2,), (2,), I32), a, b), F32)
        for factor, axis in zip(factors, (2, 1)):
            by_group = build.transpose(build.convert(factor, F32), (1, 0))
            terms = build.multiply(terms, build.broadcast_in_dim(by_group, terms.shape, (0, axis)))
        return build.reduce_sum(terms, 0)

    count = max(_MAX_PARTIAL_SUMS // (rows * columns), 1)
    total = reduce(build.add, [slab(x, min(x + count, groups)) for x in range(0, groups, count)])
    return build.convert(build.reshape(total, node.type.shape), x.element)


LOWERINGS: dict[type[Op], tuple[Rule, ...]] = {ops.PackedDot: (multiply_integers_by_groups,)}
