"""A reshape with open sizes. Where it merges or splits them, the real elements must move."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xlapy.ir import I32, Node, Value, ops
from xlapy.ir.sizes import is_open, is_same, maximum
from xlapy.passes.padding.scope import Scope, capacity


def reshape(scope: Scope, node: Node, op: ops.Reshape, operands: list[Value]) -> Value:
    build, (value,), source = scope.build, operands, node.operands[0].shape
    wanted, groups = tuple(map(capacity, op.shape)), regrouping(source, op.shape)
    if not math.prod(wanted) or not value.type.size:
        return build.full(value.type.with_shape(wanted), 0)
    held, needed = ([math.prod(map(capacity, x)) for x in side] for side in zip(*groups))
    moving = [at for at, pair in enumerate(groups) if not all(map(_is_dense, pair))]
    if moving:
        value = scope.mark(value, source)
    elif held == needed:
        return build.reshape(value, wanted)
    value = build.reshape(value, held)
    for at in moving:
        places = _places(scope, *groups[at])
        rank, last = value.type.rank, places.type.rank
        offsets = [*range(at), *range(at + last, rank - 1 + last)]
        sizes = [1 if axis == at else size for axis, size in enumerate(value.shape)]
        value = build.apply(ops.Gather(offsets, (at,), (), (), (at,), last, sizes), value, places)
        value = build.reshape(value, [*sizes[:at], needed[at], *sizes[at + 1 :]])
    return build.reshape(scope.fit(value, needed), wanted)


def regrouping(
    source: Sequence[int], result: Sequence[int]
) -> list[tuple[Sequence[int], Sequence[int]]]:
    """The shortest runs of axes that hold the same elements on both sides, in order."""
    groups, source_end, result_end = [], len(source), len(result)
    for cut in range(len(source) - 1, 0, -1):
        for other in range(result_end - 1, 0, -1):
            old, new = source[cut:source_end], result[other:result_end]
            if is_same(math.prod(old), math.prod(new)):
                groups.append((old, new))
                source_end, result_end = cut, other
                break
    return [(source[:source_end], result[:result_end]), *reversed(groups)]


def _is_dense(sizes: Sequence[int]) -> bool:
    """Whether the real elements of these axes come before all their padding."""
    wide = [size for size in sizes if not is_same(size, 1)]
    return not any(map(is_open, wide[1:]))


def _places(scope: Scope, source: Sequence[int], result: Sequence[int]) -> Value:
    """For each position in the padded result, its offset in the padded source."""
    build = scope.build
    result = [math.prod(result)] if _is_dense(result) else result
    shape = list(map(capacity, result))

    def spread(size: int) -> Value:
        return build.broadcast_to(scope.length(size), shape)

    number = build.iota(shape, I32, 0)
    for axis, size in enumerate(result[1:], 1):
        number = build.add(build.multiply(number, spread(size)), build.iota(shape, I32, axis))
    # Each step along an axis skips the padding of the axes after it.
    offset = number
    for axis in range(1, len(source)):
        inner = source[axis + 1 :]
        skipped = (capacity(source[axis]) - source[axis]) * math.prod(map(capacity, inner))
        if is_open(source[axis]):
            steps = build.divide(number, spread(maximum(math.prod(source[axis:]), 1)))
            offset = build.add(offset, build.multiply(steps, spread(skipped)))
    return offset
