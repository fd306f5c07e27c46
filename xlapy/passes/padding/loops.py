"""Pads an op by its own rule for its axes: along a loop, padding stays padding.

An op that treats an open axis in another way has a `Rule`. That takes the operands at their
capacities, masks or moves them, and may leave the rest to `by_loops`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from xlapy.ir import Builder, Function, Node, Op, TensorType, Value, ops
from xlapy.ir.axes import AxisLoop
from xlapy.ir.ops.sizes import map_sizes, open_sizes_in
from xlapy.ir.sizes import is_open, is_same
from xlapy.passes.lowering import normalization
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
    """A rule has seen to the operands in `handled`."""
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


def require_fixed(*sizes: int) -> None:
    if any(map(is_open, sizes)):
        pin(sizes)
