"""Bounded dynamism, with XLA's meaning.

XLA holds a tensor at its bounds, and passes its sizes along. Here a value has its real sizes. So
where the text speaks of a bound, as a result's shape or a slice's limit, the real size is put in.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TypeAlias

from attrs import evolve

from xlapy.errors import UnsupportedError
from xlapy.importers.stablehlo.site import Site
from xlapy.ir import I32, Builder, TensorType, Value, ops
from xlapy.ir.sizes import is_same, minimum
from xlapy.text.spelling import native_ops
from xlapy.text.syntax import BoundedTensorType, DeclaredType, OpenTensorType, Variable

#: The position of an operand, and one of its axes.
_Axis: TypeAlias = tuple[int, int]

#: Besides the elementwise ops, those whose operands go together axis by axis.
_ALIGNED = ("clamp", "compare", "concatenate", "map", "reduce", "reduce_window", "select", "sort")
#: What lies beyond a size is recovered through so many ops.
_MAX_RECOVERY_DEPTH = 64


def bounds_of(declared: DeclaredType, value: Value) -> tuple[int, ...]:
    """An axis that the type gives no number for is its own bound."""
    written = _written(declared) or (None,) * value.type.rank
    return tuple(size if bound is None else bound for bound, size in zip(written, value.shape))


def _written(declared: DeclaredType) -> tuple[int | None, ...] | None:
    if isinstance(declared, BoundedTensorType):
        return declared.bounds
    return declared.shape if isinstance(declared, TensorType | OpenTensorType) else None


def bounded_axes(declared: DeclaredType) -> dict[int, int]:
    """The bound of each axis whose size is open and has one."""
    if not isinstance(declared, BoundedTensorType):
        return {}
    pairs = enumerate(zip(declared.shape or (), declared.bounds))
    return {axis: bound for axis, (size, bound) in pairs if size is None and bound is not None}


def at_bound(build: Builder, value: Value, axis: int, bound: int) -> Value:
    """With the elements that were cut off the axis, as far as they can be traced, or else zeros."""
    found: dict[Value, Value] = {}

    def recovered(x: Value, depth: int) -> Value:
        if x in found or is_same(x.shape[axis], bound):
            return found.get(x, x)
        op = x.op
        if depth and isinstance(op, ops.Slice) and _keeps_front(op, axis):
            (source,) = x.operands
            is_enough = is_same(minimum(source.shape[axis], bound), bound)
            whole = source if is_enough else recovered(source, depth - 1)
            limit = (*op.limit[:axis], bound, *op.limit[axis + 1 :])
            found[x] = build.slice(whole, op.start, limit, op.strides)
        elif depth and isinstance(op, ops.Elementwise):
            found[x] = build.apply(op, *[recovered(each, depth - 1) for each in x.operands])
        else:
            high = [(bound - size) * (each == axis) for each, size in enumerate(x.shape)]
            found[x] = build.pad(x, 0, [0] * len(high), high)
        return found[x]

    return recovered(value, _MAX_RECOVERY_DEPTH)


def _keeps_front(op: ops.Slice, axis: int) -> bool:
    return is_same(op.start[axis], 0) and op.strides[axis] == 1


def dynamic_update_slice(site: Site, operand: Value, update: Value, *starts: Value) -> Value:
    """The window is clamped to the bound, so it may lie past the size, as in a push."""
    build, whole = site.build, operand
    bounds = bounded_axes(site.op.operands[0].type)
    for axis, bound in bounds.items():
        whole = at_bound(build, whole, axis, bound)
    whole = build.apply(ops.DynamicUpdateSlice(), whole, update, *starts)
    for axis in bounds:
        whole = build.slice_axis(whole, axis, 0, operand.shape[axis])
    return whole


def set_dimension_size(site: Site, operand: Value, size: Value) -> Value:
    build, frame, axis = site.build, site.scope.frame, site.axis_of(operand)
    site.require(size.type.size == 1 and size.element.is_integer, "the size must be one integer")
    bound = bounds_of(site.op.operands[0].type, operand)[axis]
    if frame.follows_from_inputs(size):
        (count,) = frame.sizes(size)
    else:
        given = build.reshape(size, ())
        kept = build.minimum(build.maximum(given, 0), bound)
        message = "the size must be from 0 to the bound of its axis"
        build.apply_all(ops.Check(message), build.compare("EQ", given, kept), given)
        count = frame.count(build.convert(kept, I32), bound)
    return build.slice_axis(at_bound(build, operand, axis, bound), axis, 0, count)


def with_real_sizes(site: Site, operands: Sequence[Value]) -> tuple[Site, list[Value]]:
    """The op as it would be written for the real sizes of its operands."""
    name, given = site.op.name.removeprefix("stablehlo."), list(operands)
    if not all(isinstance(each.any_type, TensorType) for each in given):
        return site, given
    bounds = [bounds_of(each.type, value) for each, value in zip(site.op.operands, given)]
    for group in _same_axes(site, name, given):
        short = [(at, x) for at, x in group if not is_same(given[at].shape[x], bounds[at][x])]
        for at, axis in (each for each in group if short and each not in short):
            first, along = short[0]
            if is_same(bounds[at][axis], bounds[first][along]):
                given[at] = site.build.slice_axis(given[at], axis, 0, given[first].shape[along])
    if name == "iota" and bounded_axes(site.declared):
        return _giving(site, _result_bounds(site)), given
    if not given or not site.op.results or _written(site.declared) is None:
        return site, given
    if name == "broadcast_in_dim" and None not in (_written(site.declared) or ()):
        shape, axes = _result_bounds(site), site.ints("broadcast_dimensions")
        for axis, size, bound in zip(axes, given[0].shape, bounds[0]):
            if 0 <= axis < len(shape) and is_same(shape[axis], bound):
                shape[axis] = size
        return _giving(site, shape), given
    if name == "reshape" and bounded_axes(site.declared):
        return _giving(site, _reshaped(site, given[0], bounds[0])), given
    if name in ("slice", "dynamic_slice", "gather"):
        site, given[0] = _windowed(site, name, given[0], bounds[0])
    return site, given


def _same_axes(site: Site, name: str, operands: Sequence[Value]) -> list[list[_Axis]]:
    """Of the axes in one group, those that are at their bounds take the size of another."""
    ranks = [each.type.rank for each in operands]
    if name == "dot_general" and len(operands) == 2:
        lhs, rhs = (
            [
                axis
                for kind in ("batching", "contracting")
                for axis in site.ints(f"dot_dimension_numbers.{side}_{kind}_dimensions", ())
            ]
            for side in ("lhs", "rhs")
        )
        pairs = zip(lhs, rhs)
        return [[(0, a), (1, b)] for a, b in pairs if 0 <= a < ranks[0] and 0 <= b < ranks[1]]
    if name == "scatter" and len(operands) >= 3:
        count, numbers = len(operands) // 2, "scatter_dimension_numbers"
        vector = site.get(f"{numbers}.index_vector_dim", int, 0)
        window = site.ints(f"{numbers}.update_window_dims", ())
        points = [axis for axis in range(ranks[count]) if axis != vector]
        rows = [axis for axis in range(min(ranks[count + 1 :])) if axis not in window]
        updates = range(count + 1, len(operands))
        return [[(count, a), *[(at, b) for at in updates]] for a, b in zip(points, rows)]
    if name not in _ALIGNED and not issubclass(
        native_ops().get(site.op.name, object), ops.Elementwise
    ):
        return []
    rank, joined = (
        max(ranks, default=0),
        site.get("dimension", int) if name == "concatenate" else -1,
    )
    full = [at for at, each in enumerate(ranks) if each == rank]
    return [[(at, axis) for at in full] for axis in range(rank) if axis != joined]


def _result_bounds(site: Site) -> list[int]:
    written = _written(site.declared) or ()
    site.require(None not in written, f"each open size of {site.declared} needs a bound")
    return [each for each in written if each is not None]


def _giving(site: Site, shape: Sequence[int]) -> Site:
    result = Variable(TensorType(shape, site.result_element))
    return Site(site.scope, evolve(site.op, results=(result,)))


def _reshaped(site: Site, operand: Value, bounds: Sequence[int]) -> list[int]:
    """Axes with the same elements at the bounds form a group, which may give one open size."""
    shape, open_axes = _result_bounds(site), bounded_axes(site.declared)
    site.require(math.prod(shape) == math.prod(bounds), "the bounds must have as many elements")
    wanted, source, target = list(shape), 0, 0
    while target < len(shape):
        held, made = range(source, source), range(target, target + 1)
        while True:
            have, need = math.prod(bounds[x] for x in held), math.prod(wanted[x] for x in made)
            # A size of at most 1 may be 0, so it is matched like any other.
            lacks_source = not held and made[0] in open_axes
            if (have < need or lacks_source) and held.stop < len(bounds):
                held = range(source, held.stop + 1)
            elif have > need and made.stop < len(shape):
                made = range(target, made.stop + 1)
            else:
                break
        real, free = math.prod(operand.shape[x] for x in held), [x for x in made if x in open_axes]
        if free and not is_same(real, have):
            if len(free) > 1:
                raise UnsupportedError(f"{site.op.name} splits an open size in two unknown ways")
            shape[free[0]] = real // (math.prod(wanted[x] for x in made if x not in free) or 1)
        source, target = held.stop, made.stop
    return shape


def _windowed(site: Site, name: str, operand: Value, bounds: Sequence[int]) -> tuple[Site, Value]:
    """A window that is open ends with the real elements. A fixed one may reach to the bound."""
    short = [x for x, size in enumerate(operand.shape) if not is_same(size, bounds[x])]
    kept: Collection[int] = bounded_axes(site.declared)
    sizes = list(site.ints(key := "limit_indices" if name == "slice" else "slice_sizes"))
    if not short or len(sizes) != len(bounds):
        return site, operand
    if name == "gather":
        kept = [axis for axis in short if is_same(sizes[axis], bounds[axis])]
    changed = {key: sizes}
    for axis in short:
        if axis in kept:
            sizes[axis] = minimum(sizes[axis], operand.shape[axis])
        else:
            operand = at_bound(site.build, operand, axis, bounds[axis])
    if name == "slice":
        changed["start_indices"] = list(map(minimum, site.ints("start_indices"), sizes))
    lists = {each: tuple(numbers) for each, numbers in changed.items()}
    return site.with_attributes({**site.op.attributes, **lists}), operand
