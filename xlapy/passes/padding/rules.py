"""How each op treats an open axis that is none of its loops, or that it folds.

A rule takes the operands at their capacities. It masks or moves them, and may leave the rest to
`by_loops`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from attrs import evolve

from xlapy.ir import BOOL, I32, Builder, Function, Node, Op, TensorType, Value, extremes, ops
from xlapy.ir.algebra import identity
from xlapy.ir.axes import AxisLoop
from xlapy.ir.numerics import from_bits
from xlapy.ir.ops.reduction import COMMUTATIVE
from xlapy.ir.ops.sizes import SizeValue, map_sizes, open_sizes_in
from xlapy.ir.ops.window import WindowAxis, window_padding
from xlapy.ir.sizes import are_same, is_open, is_same, maximum, range_of
from xlapy.passes.lowering import normalization
from xlapy.passes.padding.reshaping import reshape
from xlapy.passes.padding.scope import Scope, capacity, pin

#: The padded results, or the node in other ops, which are then padded in their turn.
Outcome: TypeAlias = Value | Sequence[Value] | Function
Rule: TypeAlias = Callable[[Scope, Node, Any, list[Value]], Outcome]


def loops_of(scope: Scope, node: Node) -> Sequence[AxisLoop]:
    if not all(isinstance(each, TensorType) for each in (*node.operand_types, *node.result_types)):
        return ()
    with scope.symbols.assuming_nothing():
        return node.op.axis_loops(*[each.type for each in node.operands])


def by_loops(
    scope: Scope, node: Node, op: Op, operands: list[Value], handled: Collection[int] = ()
) -> Outcome:
    """Along a loop, padding stays padding. A rule has seen to the operands in `handled`."""
    loops = loops_of(scope, node)
    kept = {place for x in loops if x.result is not None for place in x.operands.items()}
    needed = [
        size
        for at, type_ in enumerate(node.operand_types)
        for axis, size in _open_axes(type_)
        if at not in handled and (at, axis) not in kept
    ]
    if not handled:
        made = [(axis, size) for type_ in node.result_types for axis, size in _open_axes(type_)]
        needed += [size for axis, size in made if all(x.result != axis for x in loops)]
        needed += [x for x in open_sizes_in(op) if not any(is_same(x, size) for _, size in made)]
    if needed and hasattr(op, "decompose"):
        return Builder.trace(node.operand_types, op.decompose)
    if needed and isinstance(op, ops.BatchNormTraining | ops.BatchNormGrad):
        (lower,) = normalization.LOWERINGS[type(op)]
        return Builder.trace(node.operand_types, lambda build, *x: lower(Node(op, x), build) or ())
    if needed:
        pin(needed)
    for loop in (each for each in loops if each.operands):
        at, axis = next(iter(loop.operands.items()))
        size = (
            node.operands[at].shape[axis] if loop.result is None else node.type.shape[loop.result]
        )
        for at, axis in loop.operands.items() if is_open(size) else ():
            operands[at] = scope.fit_axis(operands[at], axis, capacity(size))
    return scope.build.apply_all(map_sizes(op, capacity), *operands)


def _open_axes(type_: object) -> list[tuple[int, int]]:
    sizes = type_.shape if isinstance(type_, TensorType) else open_sizes_in(type_)
    return [(axis, size) for axis, size in enumerate(sizes) if is_open(size)]


def _require_fixed(*sizes: int) -> None:
    if any(map(is_open, sizes)):
        pin(sizes)


def _mask_folds(scope: Scope, node: Node, operands: list[Value], fill: Any) -> None:
    for loop in loops_of(scope, node):
        for at, axis in loop.operands.items() if loop.result is None else ():
            operands[at] = scope.mask(operands[at], axis, node.operands[at].shape[axis], fill)


def _size_value(scope: Scope, node: Node, op: SizeValue, operands: list[Value]) -> Value:
    build, element = scope.build, op.type.element
    parts = [build.reshape(scope.length(size, element), (1,)) for size in op.sizes]
    return build.reshape(build.concatenate(parts, 0), op.type.shape)


def _unchanged(scope: Scope, node: Node, op: Op, operands: list[Value]) -> Outcome:
    return scope.build.apply_all(op, *operands)


def _check(scope: Scope, node: Node, op: ops.Check, operands: list[Value]) -> Outcome:
    for axis, size in enumerate(node.operands[0].shape):
        operands[0] = scope.mask(operands[0], axis, size, True)
    blamed = [scope.mark(each, node.operands[0].shape) for each in operands[1:]]
    return scope.build.apply_all(
        op, operands[0], *[scope.fit(x, operands[0].shape) for x in blamed]
    )


def _dot(scope: Scope, node: Node, op: ops.DotGeneral, operands: list[Value]) -> Outcome:
    # Both factors, since zero times a NaN is no zero.
    _mask_folds(scope, node, operands, 0)
    return by_loops(scope, node, op, operands, (0, 1))


def identity_of(combiner: Op | None, value: Value) -> Any:
    is_ordered = isinstance(combiner, ops.Maximum | ops.Minimum)
    if not isinstance(combiner, COMMUTATIVE) or (is_ordered and value.element.is_complex):
        return None
    return identity(combiner, value.element)


def _reduce(scope: Scope, node: Node, op: ops.Reduce, operands: list[Value]) -> Outcome:
    count, shape, build = len(node.results), node.operands[0].shape, scope.build
    folded = [axis for axis in op.axes if is_open(shape[axis])]
    if not folded or (fill := identity_of(op.combiner, operands[0])) is not None:
        _mask_folds(scope, node, operands, fill if folded else 0)
        return by_loops(scope, node, op, operands, range(count))

    # The body has no known identity, so a flag says of each element whether it counts.
    def body(inner: Builder, *given: Value) -> list[Value]:
        *held, has_held = given[: count + 1]
        *new, has_new = given[count + 1 :]
        joined = inner.inline(op.body, *held, *new)
        chosen = [
            inner.select(has_new, inner.select(has_held, both, b), a)
            for a, b, both in zip(held, new, joined)
        ]
        return [*chosen, inner.or_(has_held, has_new)]

    inputs = [scope.mark(scope.fit(x, operands[0].shape), shape) for x in operands[:count]]
    flags = build.full(inputs[0].type.with_element(BOOL), True)
    for axis in folded:
        flags = scope.mask(flags, axis, shape[axis], False)
    inits = [*operands[count:], build.constant(True)]
    flagged = ops.Reduce(op.axes, Builder.trace([each.type for each in inits] * 2, body))
    return build.apply_all(flagged, *inputs, flags, *inits)[:count]


def _softmax(scope: Scope, node: Node, op: ops.Softmax, operands: list[Value]) -> Outcome:
    """Whole, for a backend that takes it so. Live extents need a mask before each reduction."""
    if scope.is_live or extremes(node.type.element)[0] != -math.inf:
        return by_loops(scope, node, op, operands)
    masked = scope.mask(operands[0], op.axis, node.type.shape[op.axis], -math.inf)
    return scope.build.apply(op, masked)


def _attention(scope: Scope, node: Node, op: ops.Attention, operands: list[Value]) -> Outcome:
    """Open keys become its `lengths`, so that a cache needs no mask and is read in place."""
    build, given, types = scope.build, op.named(operands), [each.type for each in node.operands]
    (_, heads, _, depth), key, keys = types[0].shape, types[1].shape, op.key_count(*types)
    _require_fixed(heads, depth, key[1], *(key if "pages" in given else ()))
    rows = given["query"].shape[:1]
    for name, original in op.named(node.operands).items():
        axis = 3 if name in ("mask", "bias") else 2
        if name in ("key", "value", "mask", "bias") and is_open(original.shape[axis]):
            ends = [keys * (each == axis) for each in range(4)]
            given[name] = scope.mark(scope.fit_axis(given[name], axis, capacity(keys)), ends)
    if is_open(keys):
        length = build.broadcast_to(scope.length(keys), rows)
        given["lengths"] = build.minimum(given.get("lengths", length), length)
    if is_open(op.offset):
        offset = build.broadcast_to(scope.length(op.offset), rows)
        given["offsets"] = build.add(given["offsets"], offset) if "offsets" in given else offset
        op = evolve(op, offset=0)
    return op.on(build, **given)


def _slice(scope: Scope, node: Node, op: ops.Slice, operands: list[Value]) -> Value:
    _require_fixed(*op.strides)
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
    _require_fixed(*op.interior)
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
            _require_fixed(shape[axis])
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


def _has_open_padding(window: Sequence[WindowAxis]) -> bool:
    return any(is_open(x.low) or is_open(x.high) for x in window if not is_open(x.size))


def _convolution(scope: Scope, node: Node, op: ops.Convolution, operands: list[Value]) -> Outcome:
    image, kernel = (each.shape for each in node.operands)
    window, looped = (
        op.window(kernel),
        {x for y in loops_of(scope, node) for x in y.operands.items()},
    )
    _require_fixed(
        *[image[axis] for axis in op.input_axes[:2] if (0, axis) not in looped],
        *[size for axis, size in enumerate(kernel) if (1, axis) not in looped],
        *op.window_strides,
    )
    if _has_open_padding(window):
        motions = dict(zip(op.input_axes[2:], window))
        pad = window_padding([motions.get(axis, WindowAxis(1)) for axis in range(len(image))])
        zeros, ones = [0] * len(window), [1] * len(window)
        plain = evolve(op, padding_low=zeros, padding_high=zeros, lhs_dilation=ones)
        return Builder.trace(
            node.operand_types,
            lambda b, x, w: b.apply(plain, b.apply(pad, x, b.constant(0, x.element)), w),
        )
    _mask_folds(scope, node, operands, 0)
    for axis, motion in zip(op.input_axes[2:], window):
        if motion.high > 0:
            operands[0] = scope.mask(operands[0], axis, image[axis], 0)
    return by_loops(scope, node, op, operands, (0, 1))


def is_scan(node: Node, axis: int) -> bool:
    """Or a fold of the whole axis. A longer window only folds more inits, which changes nothing."""
    op, value = node.op, node.operands[0]
    assert isinstance(op, ops.ReduceWindow)
    init, neutral = node.operands[len(node.results)].op, identity_of(op.combiner, value)
    motion, size = op.window[axis], value.shape[axis]
    sides = ((motion.size - 1, 0), (0, motion.size - 1), (0, 0))
    return (
        isinstance(init, ops.Constant)
        and neutral is not None
        and bool(init.value == neutral)
        and motion.stride == motion.base_dilation == motion.dilation == 1
        and any(is_same(motion.size, each) for each in (size, maximum(size, 1)))
        and any(are_same((motion.low, motion.high), each) for each in sides)
    )


def _reduce_window(
    scope: Scope, node: Node, op: ops.ReduceWindow, operands: list[Value]
) -> Outcome:
    count, shape, window = len(node.results), node.operands[0].shape, op.window
    _require_fixed(*op.window_strides, *op.base_dilations, *op.window_dilations)
    if _has_open_padding(window):
        zeros, pad = [0] * len(shape), window_padding(window)
        plain = evolve(op, padding_low=zeros, padding_high=zeros, base_dilations=[1] * len(shape))
        return Builder.trace(
            node.operand_types,
            lambda b, *x: b.apply_all(
                plain, *[b.apply(pad, *pair) for pair in zip(x, x[count:])], *x[count:]
            ),
        )
    for axis, (motion, size) in enumerate(zip(window, shape)):
        if is_open(motion.size) and not is_scan(node, axis):
            pin([motion.size, motion.low, motion.high])
        for at in range(count):
            operands[at] = scope.fit_axis(operands[at], axis, capacity(size))
            if range_of(motion.high)[1] > 0 or (is_open(motion.size) and not is_open(motion.low)):
                operands[at] = scope.mask(operands[at], axis, size, operands[count + at])
            elif is_open(motion.size):
                operands[at] = scope.mark(
                    operands[at], [size * (x == axis) for x in range(axis + 1)]
                )
    return by_loops(scope, node, op, operands, range(count))


def _sort(scope: Scope, node: Node, op: ops.Sort, operands: list[Value]) -> Outcome:
    shape, padded = node.type.shape, operands[0].shape
    if not is_open(shape[op.axis]):
        return by_loops(scope, node, op, operands)

    def real_first(build: Builder, a_is_real: Value, b_is_real: Value, *pairs: Value) -> Value:
        (is_before,) = build.inline(op.comparator, *pairs)
        return build.and_(a_is_real, build.or_(build.not_(b_is_real), is_before))

    flags = scope.is_real(padded, op.axis, shape[op.axis])
    types = [flags.type.with_shape(())] * 2 + list(op.comparator.parameter_types)
    rows = [scope.mark(scope.fit(each, padded), shape) for each in operands]
    return scope.build.apply_all(ops.Sort(op.axis, Builder.trace(types, real_first)), flags, *rows)[
        1:
    ]


def _top_k(scope: Scope, node: Node, op: ops.TopK, operands: list[Value]) -> Outcome:
    """Of equal elements the earlier wins, so the padding loses even to the least."""
    (value,), axis, element = operands, node.type.rank - 1, node.type.element
    least: Any = extremes(element)[0]
    if least == -math.inf:
        least = from_bits(np.asarray((1 << element.bits) - 1), element)  # The least NaN.
    value = scope.fit_axis(value, axis, max(value.shape[axis], capacity(op.k)))
    masked = scope.mask(value, axis, node.operands[0].shape[axis], least)
    return by_loops(scope, node, op, [masked], (0,))


RULES: dict[type[Op], Rule] = {
    **dict.fromkeys((ops.GetTupleElement, ops.OptimizationBarrier, ops.Tuple), _unchanged),
    SizeValue: _size_value,
    ops.Attention: _attention,
    ops.Check: _check,
    ops.Concatenate: _concatenate,
    ops.Convolution: _convolution,
    ops.DotGeneral: _dot,
    ops.DynamicSlice: _dynamic_slice,
    ops.DynamicUpdateSlice: _dynamic_update,
    ops.Gather: _gather,
    ops.Pad: _pad,
    ops.Reduce: _reduce,
    ops.ReduceWindow: _reduce_window,
    ops.Reshape: reshape,
    ops.Reverse: _reverse,
    ops.Scatter: _scatter,
    ops.Slice: _slice,
    ops.Softmax: _softmax,
    ops.Sort: _sort,
    ops.TopK: _top_k,
}
