"""Decides whether a few supported nodes between fallback nodes are worth a trip to the device."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from xlapy.backend.errors import blaming
from xlapy.compiler.grouping import Side, total_bytes
from xlapy.compiler.target import Target, is_control_flow
from xlapy.ir import Node, Value, ops
from xlapy.ir.ops.quantized_group import computed_by
from xlapy.passes import is_free

#: Operations a second, assumed for a backend whose `estimate_cost` has no answer.
NOMINAL_DEVICE_RATE = 1e11
NOMINAL_FALLBACK_RATE = 1e10


def operation_count(node: Node) -> int:
    """Roughly how many scalar operations a node takes. A loop's body counts once."""
    op = computed_by(node.op)
    if is_free(node) or isinstance(op, ops.Reshape):
        return 0
    if isinstance(op, ops.DotGeneral):
        depth = math.prod(node.operands[0].shape[axis] for axis in op.lhs_contracting)
        return 2 * node.type.size * depth
    if isinstance(op, ops.Convolution):
        kernel = node.operands[1].shape
        return 2 * node.type.size * math.prod(kernel[axis] for axis in op.kernel_axes[1:])
    values = (*node.operands, *node.results)
    size = max((each.type.size for each in values if total_bytes([each])), default=0)
    if isinstance(op, ops.ReduceWindow):
        return node.type.size * math.prod(op.window_dimensions)
    inside = (operation_count(inner) for region in op.regions for inner in region.nodes)
    return size + sum(inside)


def unprofitable_islands(
    groups: Sequence[Sequence[Node]], sides: Mapping[Node, Side], device: Target, fallback: Target
) -> Iterator[list[Node]]:
    """Connected device nodes that lie between fallback nodes, and would finish sooner with them."""
    users: dict[Value, list[Node]] = {}
    for node in sides:
        for operand in node.operands:
            users.setdefault(operand, []).append(node)
    for group in groups:
        if sides[group[0]] is Side.DEVICE:
            for island in _connected_parts(group, users):
                if _is_unprofitable(island, sides, users, device, fallback):
                    yield island


def _connected_parts(
    group: Sequence[Node], users: Mapping[Value, list[Node]]
) -> Iterator[list[Node]]:
    unseen = set(group)
    for start in group:
        if start in unseen:
            unseen.remove(start)
            part = [start]
            for node in part:
                sources = [operand.node for operand in node.operands]
                readers = [user for result in node.results for user in users.get(result, ())]
                for neighbour in sources + readers:
                    if neighbour in unseen:
                        unseen.remove(neighbour)
                        part.append(neighbour)
            yield part


def _is_unprofitable(
    island: list[Node],
    sides: Mapping[Node, Side],
    users: Mapping[Value, list[Node]],
    device: Target,
    fallback: Target,
) -> bool:
    inside = set(island)

    def inputs_from(side: Side) -> set[Value]:
        operands = (each for node in island for each in node.operands)
        return {
            each for each in operands if each.node not in inside and sides.get(each.node) is side
        }

    def outputs_to(side: Side) -> set[Value]:
        uses = (
            (each, user) for node in island for each in node.results for user in users.get(each, ())
        )
        return {each for each, user in uses if user not in inside and sides[user] is side}

    arriving, leaving = inputs_from(Side.FALLBACK), outputs_to(Side.FALLBACK)
    if not (arriving and leaving and all(map(_can_move, island))):
        return False
    if any(map(is_control_flow, island)):  # Nothing says how often its body runs.
        return False
    staying = _transfer_seconds(arriving | leaving, device)
    staying += _seconds(island, device, NOMINAL_DEVICE_RATE)
    moving = _transfer_seconds(inputs_from(Side.DEVICE) | outputs_to(Side.DEVICE), device)
    return moving + _seconds(island, fallback, NOMINAL_FALLBACK_RATE) < staying


def is_unprofitable_loop(loop: Node, device: Target, fallback: Target) -> bool:
    """Whether a loop that needs the fallback anyway would finish sooner wholly there."""
    if not (_can_move(loop) and fallback.supports(loop)):
        return False
    inside = [node for region in loop.op.regions for node in region.walk()]
    inside = [node for node in inside if not is_free(node) and not is_control_flow(node)]
    supported = dict.fromkeys(filter(device.supports, inside))
    declined = (node for node in inside if node not in supported)
    crossing = {value for node in declined for value in (*node.operands, *node.results)}
    crossing &= {value for node in supported for value in (*node.operands, *node.results)}
    # The condition's result crosses on every iteration too.
    staying = _transfer_seconds([*crossing, *loop.op.regions[0].results], device)
    staying += _seconds(supported, device, NOMINAL_DEVICE_RATE)
    return _seconds(supported, fallback, NOMINAL_FALLBACK_RATE) < staying


def _transfer_seconds(values: Iterable[Value], device: Target) -> float:
    with blaming(device.name, "estimating a transfer's cost"):
        return sum(device.compiler.estimate_transfer_cost(total_bytes([each])) for each in values)


def _can_move(node: Node) -> bool:
    """Nothing in it has effects, or is understood only by its own backend."""
    inside = (inner for region in node.op.regions for inner in region.walk())
    return all(
        not (each.op.has_effects or isinstance(each.op, ops.CustomCall))
        and (each.op.dialect in ("stablehlo", "chlo", "func") or hasattr(each.op, "decompose"))
        for each in (node, *inside)
    )


def _seconds(nodes: Iterable[Node], target: Target, nominal_rate: float) -> float:
    total = 0.0
    for node in nodes:
        known = not is_free(node) and target.supports(node)
        with blaming(target.name, f"estimating the cost of {node}"):
            estimate = target.compiler.estimate_cost(node) if known else None
        total += operation_count(node) / nominal_rate if estimate is None else estimate
    return total
