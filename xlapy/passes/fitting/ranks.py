"""Does an op of too high a rank on views with merged axes. All the primitives are covered."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby

from attrs import evolve

from xlapy.ir import Builder, Node, Value, ops
from xlapy.passes.fitting.host_ops import is_pointwise, viewed
from xlapy.passes.rewrite import Replacement

Shape = tuple[int, ...]


def merge_axes(node: Node, build: Builder, max_rank: int) -> Replacement:
    op = node.op
    if op.takes_any_type or isinstance(op, ops.HostOp):
        return None
    values = (*node.operands, *node.results)
    if all(x.type.rank <= max_rank for x in values) or not all(x.type.size for x in values):
        return None
    made: Sequence[Value]
    if is_pointwise(node):
        shape = _merged(node.type.shape, max_rank)
        made = build.apply_all(op, *[viewed(build, each, shape) for each in node.operands])
    elif (rule := _RULES.get(type(op))) is None or not (made := rule(node, build, max_rank)):
        return None
    # A step that is no lower in rank would come straight back here.
    steps = (each for each in build.nodes if not isinstance(each.op, ops.HostOp))
    if any(x.type.rank > max_rank for step in steps for x in (*step.operands, *step.results)):
        return None
    return [viewed(build, new, old.shape) for new, old in zip(made, node.results)]


def _merged(shape: Shape, max_rank: int) -> Shape:
    """The smallest neighbours merge first, which keeps every size as small as it can be."""
    sizes = list(shape)
    while len(sizes) > max(max_rank, 1):
        at = min(range(len(sizes) - 1), key=lambda at: sizes[at] * sizes[at + 1])
        sizes[at : at + 2] = [sizes[at] * sizes[at + 1]]
    return tuple(sizes)


def _runs(shape: Shape, label: Callable[[int], Hashable]) -> list[tuple[Hashable, int]]:
    """The label and total size of each run of axes with one label. Axes of size 1 do not count."""
    axes = (axis for axis, size in enumerate(shape) if size != 1)
    return [(key, math.prod(shape[axis] for axis in run)) for key, run in groupby(axes, label)]


def _around(build: Builder, value: Value, axis: int) -> Value:
    """A view with `axis` in the middle of three."""
    before, after = math.prod(value.shape[:axis]), math.prod(value.shape[axis + 1 :])
    return viewed(build, value, (before, value.shape[axis], after))


def _permuted(build: Builder, value: Value, permutation: Sequence[int], max_rank: int) -> Value:
    """The transposed elements, in any shape."""
    moving = [axis for axis in permutation if value.shape[axis] != 1]
    places = {axis: at for at, axis in enumerate(moving)}
    ranks = {axis: at for at, axis in enumerate(sorted(moving))}
    # Axes that stay side by side move as one block, named by how far it shifts and where it lands.
    shape, order = [], []
    for _, run in groupby(sorted(moving), lambda axis: places[axis] - ranks[axis]):
        axes = list(run)
        shape.append(math.prod(value.shape[axis] for axis in axes))
        order.append(places[axes[0]])
    wanted = sorted(range(len(shape)), key=order.__getitem__)
    if len(shape) <= max_rank:
        return build.transpose(viewed(build, value, shape), wanted) if len(shape) > 1 else value
    current = list(range(len(shape)))
    in_order = next(at for at in range(1, len(wanted)) if wanted[at] < wanted[at - 1])
    for block in wanted[in_order:]:
        at = current.index(block)
        sizes = [shape[each] for each in current]
        three = (math.prod(sizes[:at]), sizes[at], math.prod(sizes[at + 1 :]))
        value = build.transpose(viewed(build, value, three), (0, 2, 1))
        current.append(current.pop(at))
    return value


def _reshape(node: Node, build: Builder, max_rank: int) -> Sequence[Value]:
    return node.operands


def _transpose(node: Node, build: Builder, max_rank: int) -> Sequence[Value]:
    assert isinstance(node.op, ops.Transpose)
    return [_permuted(build, node.operands[0], node.op.permutation, max_rank)]


def _stretched(build: Builder, value: Value, shape: Shape, kept: set[int], max_rank: int) -> Value:
    """`value` holds the `kept` axes of `shape`, in order. Repeat it along the others."""
    runs = _runs(shape, kept.__contains__)
    sizes, axes = [size for _, size in runs], [at for at, (old, _) in enumerate(runs) if old]
    if len(runs) <= max_rank:
        return build.broadcast_in_dim(viewed(build, value, [sizes[at] for at in axes]), sizes, axes)
    for at in (at for at in range(len(runs)) if at not in axes):
        before = math.prod(sizes[:at])
        after = value.type.size // before
        flat = viewed(build, value, (before, after))
        value = build.broadcast_in_dim(flat, (before, sizes[at], after), (0, 2))
    return value


def _broadcast(node: Node, build: Builder, max_rank: int) -> Sequence[Value]:
    op = node.op
    assert isinstance(op, ops.BroadcastInDim)
    (value,) = node.operands
    kept = {axis for axis, size in zip(op.axes, value.shape) if size != 1}
    value = _permuted(build, value, sorted(range(len(op.axes)), key=op.axes.__getitem__), max_rank)
    return [_stretched(build, value, op.shape, kept, max_rank)]


def _iota(node: Node, build: Builder, max_rank: int) -> Sequence[Value]:
    op = node.op
    assert isinstance(op, ops.Iota)
    counts = build.iota((op.type.shape[op.axis],), op.type.element)
    return [_stretched(build, counts, op.type.shape, {op.axis}, max_rank)]


def _reduce(node: Node, build: Builder, max_rank: int) -> Sequence[Value]:
    op = node.op
    assert isinstance(op, ops.Reduce)
    inputs, inits = node.operands[: len(node.results)], node.operands[len(node.results) :]
    runs = _runs(inputs[0].shape, op.axes.__contains__)
    if len(runs) > max_rank or not any(folded for folded, _ in runs):
        order = sorted(range(inputs[0].type.rank), key=op.axes.__contains__)
        runs = [(False, node.type.size), (True, inputs[0].type.size // node.type.size)]
        inputs = tuple(_permuted(build, each, order, max_rank) for each in inputs)
    views = [viewed(build, each, [size for _, size in runs]) for each in inputs]
    axes = [at for at, (folded, _) in enumerate(runs) if folded]
    return build.apply_all(evolve(op, axes=axes), *views, *inits)


def _along_axis(node: Node, build: Builder, max_rank: int) -> Sequence[Value]:
    op = node.op
    assert isinstance(op, ops.Concatenate | ops.Softmax | ops.Sort)
    views = [_around(build, each, op.axis) for each in node.operands]
    if all(each.shape[2] == 1 for each in views):
        views = [viewed(build, each, each.shape[:2]) for each in views]
    return build.apply_all(evolve(op, axis=1), *views)


def _rescale(node: Node, build: Builder, max_rank: int) -> Sequence[Value]:
    op = node.op
    assert isinstance(op, ops.Rescale)
    return build.apply_all(evolve(op, axis=1), _around(build, node.operands[0], op.axis))


def _along_last_axis(node: Node, build: Builder, max_rank: int) -> Sequence[Value]:
    (value,) = node.operands
    rows = _merged(value.shape[:-1], max_rank - 1)
    return build.apply_all(node.op, viewed(build, value, (*rows, value.shape[-1])))


def _axis_by_axis(node: Node, build: Builder, max_rank: int) -> Sequence[Value]:
    op, value = node.op, node.operands[0]
    for axis in range(value.type.rank):
        shape, view = list(value.shape), _around(build, value, axis)
        if isinstance(op, ops.Slice):
            made = build.slice_axis(view, 1, op.start[axis], op.limit[axis], op.strides[axis])
        elif isinstance(op, ops.Pad) and (op.low[axis] or op.high[axis] or op.interior[axis]):
            amounts = ((0, each[axis], 0) for each in (op.low, op.high, op.interior))
            made = build.pad(view, node.operands[1], *amounts)
        elif isinstance(op, ops.Reverse) and axis in op.axes:
            made = build.apply(ops.Reverse((1,)), view)
        else:
            continue
        shape[axis] = made.shape[1]
        value = viewed(build, made, shape)
    return [value]


_RULES: dict[type, Callable[[Node, Builder, int], Sequence[Value]]] = {
    ops.Reshape: _reshape,
    ops.Transpose: _transpose,
    ops.BroadcastInDim: _broadcast,
    ops.Iota: _iota,
    ops.Reduce: _reduce,
    ops.Rescale: _rescale,
    **dict.fromkeys((ops.Concatenate, ops.Softmax, ops.Sort), _along_axis),
    **dict.fromkeys((ops.LayerNorm, ops.RmsNorm, ops.TopK), _along_last_axis),
    **dict.fromkeys((ops.Slice, ops.Pad, ops.Reverse), _axis_by_axis),
}
