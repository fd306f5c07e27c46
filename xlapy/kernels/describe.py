"""From one instruction's op to the kernels that compute it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from xlapy.ir import F32, Builder, Function, Node, Op, TensorType, Value, is_scalar_function, ops
from xlapy.ir.algebra import scatters_narrow_sums, sums_narrow_floats
from xlapy.ir.ops.interleaved import INTERLEAVED_DOTS, ByteDots
from xlapy.kernels.attention import describe_attention
from xlapy.kernels.elemental import (
    Elements,
    Position,
    apply,
    clamped_starts,
    fold,
    indices_of,
    literal,
    live_axis,
    skips_holes,
    window_element,
)
from xlapy.kernels.index import Axis, Index, flatten, within
from xlapy.kernels.kernel import Holds, Kernel, Read, Write
from xlapy.kernels.scalar import mark_fusible_products, trace_scalar_function
from xlapy.passes import rewrite
from xlapy.passes.lowering.overlap_add import is_mostly_zeros
from xlapy.passes.lowering.window import has_wide_tiles
from xlapy.passes.scans import MIN_SHARED_WORK, is_recurrence, scanned_axis

_MOVES = (
    ops.Iota,
    ops.BroadcastInDim,
    ops.Reshape,
    ops.Transpose,
    ops.Reverse,
    ops.Slice,
    ops.Concatenate,
    ops.Pad,
    ops.DynamicSlice,
    ops.DynamicUpdateSlice,
    ops.Gather,
    ops.Take,
    ops.Put,
)
#: A kernel folds every window afresh. Past this much overlap, a lowering that shares work wins.
_MAX_WINDOW_OVERLAP = 16
#: A larger window is lowered to a reduction, which is added up in pieces.
_MAX_SUMMED_WINDOW = 4096


def has_kernel(node: Node) -> bool:
    """Whether `describe` can express the node. Scalar ops and types are the renderer's affair."""
    op = node.op
    if scatters_narrow_sums(node):
        return False
    if isinstance(op, ops.DotGeneral | ops.Convolution):
        return len(node.elements) == 1 and not _multiplies_zeros(node)
    if isinstance(op, ops.ReduceWindow) and _is_better_lowered(node, op):
        return False
    if isinstance(op, ops.Reduce | ops.ReduceWindow | ops.Scatter):
        return is_scalar_function(op.body)
    return isinstance(op, (ops.Elementwise, *_MOVES))


def _is_better_lowered(node: Node, op: ops.ReduceWindow) -> bool:
    window = math.prod(op.window_dimensions)
    work, shared_work = node.type.size * window, _MAX_WINDOW_OVERLAP * node.operands[0].type.size
    drifts = isinstance(op.combiner, ops.Add) and window > _MAX_SUMMED_WINDOW
    overlaps = work > max(shared_work, MIN_SHARED_WORK)
    return drifts or overlaps or has_wide_tiles(node) or scanned_axis(node) is not None


def _multiplies_zeros(node: Node) -> bool:
    return (
        isinstance(node.op, ops.Convolution)
        and is_mostly_zeros(node)
        and not skips_holes(node.op, node.operands[1].shape)
    )


def describe(op: Op, operand_types: Sequence[TensorType]) -> tuple[Kernel, ...]:
    """The kernels of a fusion, or of one op that `has_kernel`. They may run in any order.

    It takes a `PackedDot` too, whose factor then decodes the weights.
    """
    if isinstance(op, ops.Fusion):
        function = op.body
    else:
        function = Builder.trace(operand_types, lambda build, *given: build.apply_all(op, *given))
    function = rewrite(function, [_spelt_out], into_regions=False)
    # Those who choose f64 want the same roundings as everywhere else more than they want speed.
    function = mark_fusible_products(function, {F32})
    root, elements = _without_lengths(function.results[0])[0].node, Elements(function)
    output = len(function.parameters)
    if isinstance(root.op, ops.Attention):
        return (
            describe_attention(root, _axes_over(function.results[0], elements), elements, output),
        )
    kernels: Iterable[tuple[Sequence[Axis], Sequence[Write]]]
    match root.op:
        case ops.Concatenate(axis=axis):
            kernels = _concatenate(root, axis, elements, output)
        case ops.DynamicUpdateSlice():
            kernels = _update_slice(root, elements, output)
        case ops.Scatter():
            kernels = _scatter(root, root.op, elements, output)
        case ops.ReduceWindow() if is_recurrence(root) and not sums_narrow_floats(root.op.body):
            kernels = _recurrence(function.results[0], root.op, elements, output)
        case _:
            kernels = _whole_results(function, elements, output)
    return tuple(
        Kernel(tuple(axis for axis in axes if axis.extent > 1), tuple(writes))
        for axes, writes in kernels
    )


_Parts = Iterator[tuple[Sequence[Axis], Sequence[Write]]]


def _spelt_out(node: Node, build: Builder) -> Value | Sequence[Value] | None:
    if isinstance(node.op, (ops.Take, ops.Put, ops.PackedDot, *INTERLEAVED_DOTS)):
        return node.op.decompose(build, *node.operands)
    return None


def _without_lengths(value: Value) -> tuple[Value, dict[int, Value]]:
    """What lies under some `Live` ops, and their lengths by axis."""
    lengths = {}
    while isinstance(op := value.op, ops.Live):
        value, lengths[op.axis] = value.operands
    return value, lengths


def _axes_over(value: Value, elements: Elements) -> list[Axis]:
    lengths = _without_lengths(value)[1]
    return [elements.run(live_axis(n, lengths.get(axis))) for axis, n in enumerate(value.shape)]


def _whole_results(function: Function, elements: Elements, output: int) -> _Parts:
    root = _without_lengths(function.results[0])[0].node
    if not root.type.size:
        return
    axes = _iteration_axes(function, elements)
    position = Position(indices_of(axes), tuple(axis.extent for axis in axes))
    if isinstance(root.op, ops.Reduce | ops.ReduceWindow):
        values = elements.run(fold(root.op, root.operands, position.in_shape(root.type.shape), ()))
    else:
        values = [elements.at(result, position) for result in function.results]
    numbered = enumerate(values, output)
    yield axes, [Write(value.element, number, position.offset, value) for number, value in numbered]


def _iteration_axes(function: Function, elements: Elements) -> list[Axis]:
    """Those of the results, or of the contraction whose epilogue reshapes it into them."""
    outermost = {_without_lengths(x)[0]: x for node in function.nodes for x in node.results}
    for value, bounded in outermost.items():
        op = value.op
        sums_bytes = isinstance(op, ops.Reduce) and any(
            isinstance(node.op, ByteDots) for node in function.nodes
        )
        if isinstance(op, ops.DotGeneral) or sums_bytes:
            return _axes_over(bounded, elements)
        if isinstance(op, ops.Convolution):
            # With the group as an axis of its own, each group is a plain matrix product.
            axes, at = _axes_over(bounded, elements), op.output_axes[1]
            if (groups := op.feature_group_count * op.batch_group_count) > 1:
                axes[at : at + 1] = Axis(groups), Axis(axes[at].extent // groups)
            return axes
    return _axes_over(function.results[0], elements)


def _copy_into(
    source: Value, starts: Sequence[Index], target: Node, elements: Elements, output: int
) -> _Parts:
    if source.type.size:
        axes = _axes_over(source, elements)
        value = elements.at(source, Position(indices_of(axes), source.shape))
        place = [axis.index + start for axis, start in zip(axes, starts)]
        yield axes, [Write(value.element, output, flatten(place, target.type.shape), value)]


def _concatenate(root: Node, axis: int, elements: Elements, output: int) -> _Parts:
    starts = [Index.of(0)] * root.type.rank
    for operand in root.operands:
        yield from _copy_into(operand, starts, root, elements, output)
        starts[axis] += operand.shape[axis]


def _update_slice(root: Node, elements: Elements, output: int) -> _Parts:
    _, update, *starts = root.operands
    corner = elements.run(clamped_starts(starts, root.type.shape, update.shape))
    return _copy_into(update, corner, root, elements, output)


def _recurrence(result: Value, op: ops.ReduceWindow, elements: Elements, output: int) -> _Parts:
    """A scan that reads each result back for the next."""
    root = _without_lengths(result)[0].node
    (operand, init), shape, along = root.operands, root.type.shape, scanned_axis(root)
    assert along is not None
    axes = _axes_over(result, elements)
    # A scan from the far end needs all its steps.
    length = None if any(op.padding_high) else axes[along].length
    axes[along] = Axis(shape[along], ordered=True, length=length)

    def position(step: Index) -> Position:
        at = list(indices_of(axes))
        at[along] = Index.of(shape[along] - 1) - step if any(op.padding_high) else step
        return Position(tuple(at), shape)

    step, moving = axes[along].index, tuple(axis for axis in axes if axis.extent > 1)
    has_begun = within(step - 1, shape[along])
    previous = Read(operand.element, output, position(step - 1).offset, has_begun, moving)
    held = apply(ops.Select(), Holds(has_begun), previous, elements.at(init, Position((), ())))
    new = elements.at(operand, position(step))
    (total,) = trace_scalar_function(op.body, [held, new], literal, apply)
    yield axes, [Write(total.element, output, position(step).offset, total)]


def _scatter(root: Node, op: ops.Scatter, elements: Elements, output: int) -> _Parts:
    count, addressing, shape = len(root.results), op.addressing, root.type.shape
    indices, *updates = root.operands[count:]
    if not updates[0].type.size or not root.type.size:
        return
    extents = updates[0].shape
    ordered = _colliding_axes(op, extents, len(shape))
    axes = [Axis(extent, number in ordered) for number, extent in enumerate(extents)]
    at = indices_of(axes)
    # A window that starts further out than this is wholly outside all the same.
    ranges = [(-size, n) for size, n in zip(op.window_sizes(len(shape), extents), shape)]
    place = elements.run(window_element(addressing, indices, at, (), ranges))
    guard = tuple(bound for index, size in zip(place, shape) for bound in within(index, size))
    offset, moving = flatten(place, shape), tuple(axis for axis in axes if axis.extent > 1)
    held = [Read(u.element, n, offset, guard, moving) for n, u in enumerate(updates, output)]
    new = [elements.at(update, Position(at, extents)) for update in updates]
    joined = trace_scalar_function(op.body, [*held, *new], literal, apply)
    writes = [Write(v.element, n, offset, v, guard) for n, v in enumerate(joined, output)]
    yield [axes[number] for number in addressing.batch_first(len(axes))], writes


def _colliding_axes(op: ops.Scatter, extents: Sequence[int], operand_rank: int) -> set[int]:
    """The axes of the update along which two elements may land on the same place."""
    addressing = op.addressing
    batch = [axis for axis in range(len(extents)) if axis not in addressing.window_axes]
    separate = {batch[other] for other in addressing.batch_pairs.values()}
    colliding = {axis for axis in batch if axis not in separate and extents[axis] > 1}
    if op.unique_indices or not colliding:
        return set()
    window = zip(addressing.window_axes, addressing.kept_axes(operand_rank))
    return colliding | {axis for axis, target in window if target in addressing.index_map}
