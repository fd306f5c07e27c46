"""Ops that pick and place elements. `Replay` has already checked their computed indices."""

from __future__ import annotations

from xlapy.importers.tensorflow.graphs import Step
from xlapy.importers.tensorflow.rules.numbers import running
from xlapy.importers.tensorflow.rules.registry import rule
from xlapy.importers.tensorflow.rules.shapes import read_shape
from xlapy.importers.tracing.selection import coordinates, true_positions
from xlapy.importers.tracing.tensor import Tensor, integer, ints, read_sizes, require, where
from xlapy.ir import I32, I64, Builder, Op, extremes, ops
from xlapy.ir.sizes import is_same, maximum, minimum

_COMBINERS: dict[str, Op | None] = {
    "Add": ops.Add(),
    "Sub": ops.Subtract(),
    "Min": ops.Minimum(),
    "Max": ops.Maximum(),
    "Update": None,
}


@rule("Slice")
def _slice(_: Step, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    sizes = read_sizes(size)
    if -1 not in sizes and x.build.frame.folded(begin.value) is None:
        return x.op(ops.DynamicSlice(sizes), *[begin.at(0, axis) for axis in range(x.rank)])
    for axis, (start, count) in enumerate(zip(read_sizes(begin, are_positions=True), sizes)):
        x = x.slice(axis, start, x.shape[axis] if count == -1 else start + count)
    return x


@rule("StridedSlice")
def _strided_slice(step: Step, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    def has(mask: str, at: int) -> bool:
        return bool(step[f"{mask}_mask"] >> at & 1)

    axis, steps = 0, ints(strides)
    for at, stride in enumerate(steps):
        if has("ellipsis", at):
            axis = x.rank - sum(not has("new_axis", each) for each in range(at + 1, len(steps)))
        elif has("new_axis", at):
            x, axis = x.unsqueeze(axis), axis + 1
        elif has("shrink_axis", at):
            x = _indexed(x, x.axis(axis), begin.at(0, at))
        else:
            first, last = (
                None if has(mask, at) else read_sizes(bounds.at(0, at), are_positions=True)[0]
                for mask, bounds in (("begin", begin), ("end", end))
            )
            x, axis = _ranged(x, x.axis(axis), first, last, stride), axis + 1
    return x


def _indexed(x: Tensor, axis: int, index: Tensor) -> Tensor:
    size = x.shape[axis]
    if x.build.frame.folded(index.value) is None:
        return x.take(axis, where(index < 0, index + size, index))
    (number,) = read_sizes(index)
    require(-size <= number < size, f"the index {number} is out of range for {size} elements")
    return x.at(axis, number + size if number < 0 else number)


def _ranged(x: Tensor, axis: int, first: int | None, last: int | None, stride: int) -> Tensor:
    """As a Python slice: an end may count from the back, and is clamped."""
    require(stride != 0, "a stride is zero")
    size, is_reversed = x.shape[axis], stride < 0

    def place(end: int | None, default: int) -> int:
        if end is None:
            return default
        end += size * minimum(maximum(-end, 0), 1)
        return minimum(maximum(size - 1 - end if is_reversed else end, 0), size)

    start = place(first, 0)
    x = x.reverse(axis) if is_reversed else x
    return x.slice(axis, start, maximum(place(last, size), start), abs(stride))


@rule("Gather", "GatherV2", "ResourceGather")
def _gather(step: Step, x: Tensor, indices: Tensor, along: Tensor | None = None) -> Tensor:
    batch = 0 if step.op == "Gather" else step["batch_dims"]
    batch += indices.rank * (batch < 0)
    axis = batch if along is None else x.axis(integer(along))
    picked = indices.rank - batch
    offsets = [*range(batch, axis), *range(axis + picked, x.rank - 1 + picked)]
    sizes = [minimum(n, 1) if at < batch or at == axis else n for at, n in enumerate(x.shape)]
    shared = range(batch)
    return x.op(ops.Gather(offsets, (axis,), shared, shared, (axis,), indices.rank, sizes), indices)


@rule("GatherNd")
def _gather_points(step: Step, x: Tensor, indices: Tensor) -> Tensor | None:
    last, indexed = indices.rank - 1, range(indices.shape[-1])
    if _ignores_bad_indices(step) or not indexed:
        return None
    sizes = [minimum(size, 1) if axis in indexed else size for axis, size in enumerate(x.shape)]
    offsets = range(last, last + x.rank - len(indexed))
    return x.op(ops.Gather(offsets, indexed, (), (), indexed, last, sizes), indices)


def _ignores_bad_indices(step: Step) -> bool:
    return "bad_indices_policy" in step.attributes and step["bad_indices_policy"] == "IGNORE"


def _scatter(x: Tensor, points: Tensor, updates: Tensor, combine: Op | None) -> Tensor:
    points = points.unsqueeze(1) if points.rank == 1 else points
    indexed, last, scalar = range(points.shape[-1]), points.rank - 1, x.value.type.with_shape(())
    body = Builder.trace(
        (scalar, scalar), lambda build, old, new: build.apply(combine, old, new) if combine else new
    )
    op = ops.Scatter(range(last, updates.rank), indexed, (), (), indexed, last, body)
    return x.op(op, points, updates)


@rule(*[f"TensorScatter{name}" for name in _COMBINERS])
def _tensor_scatter(step: Step, x: Tensor, points: Tensor, updates: Tensor) -> Tensor:
    return _scatter(x, points, updates, _COMBINERS[step.op.removeprefix("TensorScatter")])


@rule("ScatterNd")
def _scatter_points(_: Step, points: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return _scatter(updates.like(0).broadcast_to(read_shape(shape)), points, updates, ops.Add())


@rule("UnsortedSegmentSum")
def _segment_sum(_: Step, x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    zeros = x.like(0).broadcast_to((*read_shape(count), *x.shape[ids.rank :]))
    points = ids.unsqueeze(-1) if ids.rank else ids.reshape((1, 1))
    return _scatter(zeros, points, x if ids.rank else x.unsqueeze(0), ops.Add())


@rule("OneHot")
def _one_hot(step: Step, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    axis, shape = indices.axis(step["axis"], extra=1), indices.shape
    wide = indices.to(I64 if indices.element == I64 else I32).unsqueeze(axis)
    wide = wide.broadcast_to((*shape[:axis], *read_shape(depth), *shape[axis:]))
    return where(wide.equals(wide.positions(axis, wide.element)), on, off)


@rule("MatrixBandPart")
def _band(_: Step, x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    below = x.positions(-2, lower.element) - x.positions(-1, lower.element)
    return where(((lower < 0) | (below <= lower)) & ((upper < 0) | (-below <= upper)), x, 0)


@rule("MatrixDiagV2", "MatrixDiagV3")
def _diagonal(
    _: Step, x: Tensor, k: Tensor, rows: Tensor, columns: Tensor, fill: Tensor
) -> Tensor | None:
    if not (k.is_constant(0) and rows.is_constant(-1) and columns.is_constant(-1)):
        return None
    square = x.unsqueeze(-1).broadcast_to((*x.shape, x.shape[-1]))
    return where(square.positions(-1, I32).equals(square.positions(-2, I32)), square, fill)


@rule("ReverseSequence")
def _reverse_sequence(step: Step, x: Tensor, lengths: Tensor) -> Tensor:
    axis, batch = x.axis(step["seq_dim"]), x.axis(step["batch_dim"])
    require(lengths.shape == (x.shape[batch],), "it needs one length for each sequence")
    places, ends = x.positions(axis, I32), lengths.to(I32).along(batch, x.rank)
    others, sizes = [at for at in range(x.rank) if at != axis], [minimum(n, 1) for n in x.shape]
    pick = ops.Gather((), (axis,), others, others, (axis,), x.rank, sizes)
    return x.op(pick, where(places < ends, ends - 1 - places, places))


@rule("Where")
def _where(_: Step, x: Tensor) -> Tensor:
    positions = true_positions(x.differs(0).flatten())
    if not x.rank:
        return x.like(0, I64).broadcast_to((positions.size, 0))
    return coordinates(positions, x.shape).transpose(1, 0).to(I64)


@rule("TopKV2")
def _top_k(step: Step, x: Tensor, k: Tensor) -> list[Tensor]:
    values, indices = _largest(x, *read_shape(k))
    return [values, indices.to(step["index_type"])]


def _largest(x: Tensor, count: int) -> list[Tensor]:
    return list(map(x.wrap, x.build.apply_all(ops.TopK(count), x.value)))


@rule("Unique", "UniqueWithCounts")
def _unique(step: Step, x: Tensor) -> list[Tensor]:
    """The values in the order of their first appearance. No NaN equals another."""
    require(x.rank == 1, "it takes a vector")
    size, places = x.size, x.positions(0, I32)
    if is_same(size, 0):
        return [x, *[places.to(step["out_idx"])] * 2]
    ordered, order = _largest(where(x.equals(0), 0, x), size)
    is_new = places.equals(0) | ordered.differs(ordered.pad(0, 1, -1))
    # The sort is stable, so each run of equal values starts with their first appearance.
    starts = order.take(0, running(where(is_new, places, 0), ops.Maximum(), extremes(I32)[0], 0))
    firsts = _scatter(places, order, starts, None)
    is_first = firsts.equals(places)
    kept = true_positions(is_first)
    indices = (running(is_first.to(I32), ops.Add(), 0, 0) - 1).take(0, firsts)
    zeros, ones = (places.like(each).broadcast_to((size,)) for each in (0, 1))
    counts = _scatter(zeros, firsts, ones, ops.Add()).take(0, kept)
    return [x.take(0, kept), indices.to(step["out_idx"]), counts.to(step["out_idx"])]
