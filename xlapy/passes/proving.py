"""Drops the checks that cannot fail, from the least and the greatest value of each integer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from xlapy.ir import Function, Node, TensorType, Value, ops
from xlapy.passes.rebuild import Rebuilder, bottom_up

#: The least and the greatest element. A boolean counts as 0 or 1.
Bounds: TypeAlias = tuple[int, int]

#: Each element of the result is an element of the first operand.
_MOVES = (
    ops.BroadcastInDim,
    ops.Convert,
    ops.DynamicSlice,
    ops.Gather,
    ops.Reshape,
    ops.Reverse,
    ops.Slice,
    ops.Transpose,
)


def drop_proven_checks(function: Function) -> Function:
    """Also those that repeat an earlier one. What they read is left for dead code elimination."""
    return bottom_up(function, _drop_here) if function.has_effects else function


def _drop_here(function: Function) -> Function:
    checks = {node for node in function.nodes if isinstance(node.op, ops.Check)}
    if not checks:
        return function
    # Only what the conditions depend on, so that no weight is read.
    needed = {node.operands[0] for node in checks}
    for node in reversed(function.nodes):
        if any(each in needed and _is_whole(each) for each in node.results):
            needed.update(node.operands[:1] if isinstance(node.op, _MOVES) else node.operands)
    bounds: dict[Value, Bounds] = {}
    build, tested = Rebuilder(function), set[Value]()
    for node in function.nodes:
        if node in checks:
            holds = node.operands[0]
            if not holds.type.size or bounds.get(holds) == (1, 1) or holds in tested:
                continue
            tested.add(holds)
        elif not needed.isdisjoint(node.results) and (found := _result_bounds(node, bounds)):
            bounds[node.result] = found
        build.keep(node)
    return build.done()


def _is_whole(value: Value) -> bool:
    type_ = value.any_type
    return isinstance(type_, TensorType) and (type_.element.is_integer or type_.element.is_bool)


def _type_bounds(value: Value) -> Bounds:
    return (0, 1) if value.element.is_bool else value.element.integer_range


def _result_bounds(node: Node, known: dict[Value, Bounds]) -> Bounds | None:
    values = (*node.operands, *node.results)
    if len(node.results) != 1 or not all(_is_whole(each) and each.type.size for each in values):
        return None
    found = _exact_bounds(node, [known.get(each) or _type_bounds(each) for each in node.operands])
    least, greatest = _type_bounds(node.result)
    # Beyond its type, a result has wrapped around.
    return found if found and least <= found[0] and found[1] <= greatest else None


def _exact_bounds(node: Node, operands: Sequence[Bounds]) -> Bounds | None:
    op, is_bool = node.op, node.type.element.is_bool
    lows, highs = [low for low, _ in operands], [high for _, high in operands]
    match op:
        case ops.Constant():
            return int(op.value.min()), int(op.value.max())
        case ops.Iota():
            return 0, op.type.shape[op.axis] - 1
        case ops.Concatenate() | ops.Pad():
            return min(lows), max(highs)
        case ops.Select():
            return min(lows[1:]), max(highs[1:])
        case ops.Add():
            return sum(lows), sum(highs)
        case ops.Subtract():
            return lows[0] - highs[1], highs[0] - lows[1]
        case ops.Multiply():
            corners = [a * b for a in operands[0] for b in operands[1]]
            return min(corners), max(corners)
        case ops.Maximum() | ops.Or() if is_bool or isinstance(op, ops.Maximum):
            return max(lows), max(highs)
        case ops.Minimum() | ops.And() if is_bool or isinstance(op, ops.Minimum):
            return min(lows), min(highs)
        case ops.Not() if is_bool:
            return 1 - highs[0], 1 - lows[0]
        case ops.Clamp():
            return min(max(lows[:2]), lows[2]), min(max(highs[:2]), highs[2])
        case ops.Remainder() if lows[1] > 0:
            return 0 if lows[0] >= 0 else 1 - highs[1], highs[1] - 1
        case ops.Compare():
            return (1, 1) if _always(op.direction, *operands) else None
    return operands[0] if isinstance(op, _MOVES) else None


def _always(direction: str, lhs: Bounds, rhs: Bounds) -> bool:
    below, above = lhs[1] < rhs[0], lhs[0] > rhs[1]
    at_most, at_least = lhs[1] <= rhs[0], lhs[0] >= rhs[1]
    verdicts = {"LT": below, "GT": above, "LE": at_most, "GE": at_least}
    return (verdicts | {"NE": below or above, "EQ": at_most and at_least})[direction]
