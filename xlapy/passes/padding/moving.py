"""Ops that move elements along an open axis. Their offsets and limits follow its length."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from attrs import evolve

from xlapy.ir import I32, Builder, Node, Op, TensorType, Value, ops
from xlapy.ir.ops.sizes import SizeValue, map_sizes
from xlapy.ir.sizes import is_open, is_same, range_of
from xlapy.passes.padding.loops import Outcome, Rule, by_loops, loops_of, require_fixed
from xlapy.passes.padding.reshaping import reshape
from xlapy.passes.padding.scope import Scope, capacity


def _size_value(scope: Scope, node: Node, op: SizeValue, operands: list[Value]) -> Value:
    build, element = scope.build, op.type.element
    parts = [build.reshape(scope.length(size, element), (1,)) for size in op.sizes]
    return build.reshape(build.concatenate(parts, 0), op.type.shape)


def _unchanged(scope: Scope, node: Node, op: Op, operands: list[Value]) -> Outcome:
    return scope.build.apply_all(op, *operands)


def _slice(scope: Scope, node: Node, op: ops.Slice, operands: list[Value]) -> Value:
    require_fixed(*op.strides)
    (value,), starts, limits = operands, [], []
    for axis, (start, step) in enumerate(zip(op.start, op.strides)):
        extent = max((capacity(node.type.shape[axis]) - 1) * step + 1, 0)
        if is_open(start):
            marked = (
                value if value is not operands[0] else scope.mark(value, node.operands[0].shape)
            )
            value, start = scope.window(marked, axis, start, extent), 0
        starts.append(start)
        limits.append(start + extent)
    value = scope.fit(value, tuple(map(max, value.shape, limits)))
    is_whole = tuple(limits) == value.shape and not any(starts) and set(op.strides) <= {1}
    return value if is_whole else scope.build.slice(value, starts, limits, op.strides)


def _pad(scope: Scope, node: Node, op: ops.Pad, operands: list[Value]) -> Value:
    require_fixed(*op.interior)
    (value, fill), shape = operands, node.operands[0].shape
    if any(map(is_open, op.low)):
        value = scope.mark(value, shape)
    for axis, high in enumerate(op.high):
        if range_of(high)[1] > 0:
            value = scope.mask(value, axis, shape[axis], fill)
    wanted, lows, highs = map_sizes(node.type.shape, capacity), [], []
    for low, gap, held, size in zip(op.low, op.interior, value.shape, wanted):
        lows.append(0 if is_open(low) else low)
        highs.append(0 if is_open(low) else size - low - held - max(held - 1, 0) * gap)
    value = scope.build.pad(value, fill, lows, highs, op.interior)
    for axis, low in enumerate(op.low):
        if is_open(low):
            value = scope.window(value, axis, -low, wanted[axis], fill)
    return value


def _reverse(scope: Scope, node: Node, op: ops.Reverse, operands: list[Value]) -> Value:
    shape = node.type.shape
    value = scope.build.apply(op, scope.mark(operands[0], shape))
    for axis in op.axes:
        value = scope.window(value, axis, value.shape[axis] - shape[axis], value.shape[axis])
    return value


def joined_type(node: Node) -> TensorType:
    """Of a padded concatenation: each part lies at its real offset, with all its padding."""
    assert isinstance(node.op, ops.Concatenate)
    axis, shape, offset = node.op.axis, list(map_sizes(node.type.shape, capacity)), 0
    for size in (each.shape[axis] for each in node.operands):
        shape[axis], offset = max(shape[axis], capacity(offset) + capacity(size)), offset + size
    return node.type.with_shape(shape)


def _concatenate(scope: Scope, node: Node, op: ops.Concatenate, operands: list[Value]) -> Outcome:
    first, *rest = node.operands
    if not any(is_open(each.shape[op.axis]) for each in node.operands[:-1]):
        return by_loops(scope, node, op, operands, range(len(operands)))
    shape, offset = joined_type(node).shape, first.shape[op.axis]
    whole = scope.values[first]
    whole = whole if whole.shape == shape else scope.fit(scope.marked(first), shape)
    for original, part in zip(rest, operands[1:]):
        part = scope.fit(part, (*shape[: op.axis], part.shape[op.axis], *shape[op.axis + 1 :]))
        starts = [scope.length(offset * (axis == op.axis)) for axis in range(len(shape))]
        part = scope.mark(part, original.shape)
        whole = scope.build.apply(ops.DynamicUpdateSlice(), whole, part, *starts)
        offset += original.shape[op.axis]
    return whole


def _wide(scope: Scope, indices: Value) -> Value:
    return scope.build.convert(indices, I32) if indices.element.bits < 32 else indices


def _clamped_starts(
    scope: Scope, starts: Sequence[Value], shape: Sequence[int], window: Sequence[int]
) -> list[Value]:
    """So that the window fits the real elements. The op's own clamp knows only the capacity."""
    build, clamped = scope.build, []
    for start, size, extent in zip(starts, shape, window):
        start = _wide(scope, start)
        if is_same(size, extent):
            start = build.constant(0, start.element)
        elif is_open(size) or is_open(extent):
            start = build.minimum(start, scope.length(size - extent, start.element))
        clamped.append(start)
    return clamped


def _room_for(shape: Sequence[int], window: Sequence[int]) -> list[int]:
    """Enough that the window's padding fits too, wherever it starts."""
    return [max(capacity(n), capacity(n - x) + capacity(x)) for n, x in zip(shape, window)]


def _dynamic_slice(scope: Scope, node: Node, op: ops.DynamicSlice, operands: list[Value]) -> Value:
    shape = node.operands[0].shape
    table = scope.fit(scope.mark(operands[0], shape), _room_for(shape, op.sizes))
    starts = _clamped_starts(scope, operands[1:], shape, op.sizes)
    return scope.build.apply(map_sizes(op, capacity), table, *starts)


def _dynamic_update(scope: Scope, node: Node, op: Op, operands: list[Value]) -> Value:
    build, shape, window = scope.build, node.type.shape, node.operands[1].shape
    table, update = scope.fit(operands[0], _room_for(shape, window)), operands[1]
    starts = _clamped_starts(scope, operands[2:], shape, window)
    update = scope.mark(update, window)
    for axis, (size, extent) in enumerate(zip(shape, window)):
        if is_open(extent) and not is_same(size, extent):
            held = build.apply(ops.DynamicSlice(update.shape), table, *starts)
            update = build.select(scope.is_real(update.shape, axis, extent), update, held)
    return build.apply(op, table, update, *starts)


def _gather(scope: Scope, node: Node, op: ops.Gather, operands: list[Value]) -> Outcome:
    build, shape, indices = scope.build, node.operands[0].shape, operands[1]
    room = _room_for(shape, op.slice_sizes)
    for axis, size in enumerate(shape):
        if axis not in op.start_index_map or is_open(
            op.slice_sizes[axis] * (axis in op.collapsed_slice_dims)
        ):
            room[axis] = max(capacity(size), capacity(op.slice_sizes[axis]))
    looped = {x.operands.get(0) for x in loops_of(scope, node)}
    table = scope.mark(operands[0], [0 if at in looped else x for at, x in enumerate(shape)])
    if any(is_open(shape[x]) or is_open(op.slice_sizes[x]) for x in op.start_index_map):
        indices, last = _wide(scope, indices), []
        for axis in op.start_index_map:
            last.append(scope.length(shape[axis] - op.slice_sizes[axis], indices.element))
        if op.index_vector_dim < indices.type.rank:
            row = build.concatenate([build.reshape(each, (1,)) for each in last], 0)
            limits = build.broadcast_in_dim(row, indices.shape, (op.index_vector_dim,))
        else:
            limits = build.broadcast_to(last[0], indices.shape)
        indices = build.minimum(indices, limits)
    return by_loops(scope, node, op, [scope.fit(table, room), indices], (0, 1))


def _scatter(scope: Scope, node: Node, op: ops.Scatter, operands: list[Value]) -> Outcome:
    count, loops = len(node.results), loops_of(scope, node)
    looped = {x.operands.get(count + 1) for x in loops}
    for place, size in enumerate(node.operands[-1].shape):
        if is_open(size) and place not in looped:
            return Builder.trace(node.operand_types, partial(_indexed_window, op, place))
    # An update that starts beyond the table is skipped.
    beyond, shape = max(operands[0].shape, default=0), node.operands[count].shape
    for axis in (x.operands[count] for x in loops if x.result is None):
        if not op.scatter_dims_to_operand_dims:
            require_fixed(shape[axis])
        if is_open(shape[axis]):
            operands[count] = scope.mask(_wide(scope, operands[count]), axis, shape[axis], beyond)
    for at in range(count + 1, len(operands)):
        operands[at] = scope.mark(operands[at], node.operands[at].shape)
    return by_loops(scope, node, op, operands, range(len(operands)))


def _indexed_window(op: ops.Scatter, place: int, build: Builder, *given: Value) -> Sequence[Value]:
    """With an index for each position along one axis of the windows, so that a mask can skip it."""
    count, vector = len(given) // 2, op.index_vector_dim
    tables, indices, updates = given[:count], given[count], given[count + 1 :]
    axis = op.addressing.kept_axes(tables[0].type.rank)[op.update_window_dims.index(place)]
    batch, size = op.addressing.batch_shape(indices.shape), updates[0].shape[place]
    if vector == indices.type.rank:
        indices = build.reshape(indices, (*batch, 1))
    # The new axis is the last of the indices' own, which keeps the order of the windows.
    shape, columns = (*batch, size, 1), {}
    for entry, along in enumerate(op.scatter_dims_to_operand_dims):
        start = build.reshape(build.slice_axis(indices, vector, entry, entry + 1), batch)
        start = build.convert(start, I32) if start.element.bits < 32 else start
        # So that it fits, and the sum below cannot wrap around.
        start = build.minimum(start, tables[0].shape[along])
        start = build.maximum(start, I32.integer_range[0]) if start.element.is_signed else start
        columns[along] = build.broadcast_in_dim(build.convert(start, I32), shape, range(len(batch)))
    steps = build.iota(shape, I32, len(batch))
    columns[axis] = build.add(columns[axis], steps) if axis in columns else steps
    order = [*[x for x in range(updates[0].type.rank) if x != place], place]
    indexed = evolve(
        op,
        update_window_dims=[order.index(x) for x in op.update_window_dims if x != place],
        inserted_window_dims=sorted([*op.inserted_window_dims, axis]),
        scatter_indices_batching_dims=[x - (x > vector) for x in op.scatter_indices_batching_dims],
        scatter_dims_to_operand_dims=list(columns),
        index_vector_dim=len(batch) + 1,
    )
    indices = build.concatenate(list(columns.values()), len(batch) + 1)
    return build.apply_all(indexed, *tables, indices, *[build.transpose(x, order) for x in updates])


RULES: dict[type[Op], Rule] = {
    **dict.fromkeys((ops.GetTupleElement, ops.OptimizationBarrier, ops.Tuple), _unchanged),
    SizeValue: _size_value,
    ops.Concatenate: _concatenate,
    ops.DynamicSlice: _dynamic_slice,
    ops.DynamicUpdateSlice: _dynamic_update,
    ops.Gather: _gather,
    ops.Pad: _pad,
    ops.Reshape: reshape,
    ops.Reverse: _reverse,
    ops.Scatter: _scatter,
    ops.Slice: _slice,
}
