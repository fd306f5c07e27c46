"""Orders a function's nodes into few runs that each stay on one side."""

from __future__ import annotations

import enum
import heapq
from collections.abc import Collection, Iterable, Mapping

from xlapy.ir import Node, TensorType, Value


class Side(enum.Enum):
    DEVICE = enum.auto()
    FALLBACK = enum.auto()
    #: A step of its own, between launches.
    HOST = enum.auto()


def total_bytes(values: Iterable[Value]) -> int:
    return sum(value.type.nbytes for value in values if isinstance(value.any_type, TensorType))


def group_nodes(sides: Mapping[Node, Side], results: Collection[Value]) -> list[list[Node]]:
    """Groups in an order that can run. `sides` lists the nodes in their original order.

    A node with effects is alone in its group, and keeps its order among other such nodes.
    """
    nodes = list(sides)
    followers = _followers(nodes)
    # Staying on a side until nothing there is ready gives the fewest switches for that start.
    starts = (Side.DEVICE, Side.FALLBACK)
    groups = min((_greedy_groups(nodes, sides, followers, side) for side in starts), key=len)
    return _move_toward_users(groups, sides, followers, set(results))


def _is_alone(node: Node, side: Side) -> bool:
    return side is Side.HOST or node.op.has_effects


def _followers(nodes: list[Node]) -> dict[Node, list[Node]]:
    followers: dict[Node, list[Node]] = {node: [] for node in nodes}
    last_effect = None
    for node in nodes:
        for source in {operand.node for operand in node.operands}:
            if source in followers:
                followers[source].append(node)
        if node.op.has_effects:
            if last_effect is not None:
                followers[last_effect].append(node)
            last_effect = node
    return followers


def _greedy_groups(
    nodes: list[Node], sides: Mapping[Node, Side], followers: Mapping[Node, list[Node]], side: Side
) -> list[list[Node]]:
    positions = {node: position for position, node in enumerate(nodes)}
    waiting = dict.fromkeys(nodes, 0)
    for later in followers.values():
        for node in later:
            waiting[node] += 1
    ready: dict[Side, list[int]] = {each: [] for each in Side}

    def offer(node: Node) -> None:
        queue = Side.HOST if _is_alone(node, sides[node]) else sides[node]
        heapq.heappush(ready[queue], positions[node])

    def drain(queue: Side) -> list[Node]:
        taken = []
        while ready[queue]:
            taken.append(nodes[heapq.heappop(ready[queue])])
            for follower in followers[taken[-1]]:
                waiting[follower] -= 1
                if not waiting[follower]:
                    offer(follower)
        return taken

    for node in nodes:
        if not waiting[node]:
            offer(node)
    groups: list[list[Node]] = []
    while any(ready.values()):
        groups += ([node] for node in drain(Side.HOST))
        if group := drain(side):
            groups.append(group)
        side = Side.FALLBACK if side is Side.DEVICE else Side.DEVICE
    return groups


def _move_toward_users(
    groups: list[list[Node]],
    sides: Mapping[Node, Side],
    followers: Mapping[Node, list[Node]],
    results: set[Value],
) -> list[list[Node]]:
    """The greedy order runs everything early. Delay a node where fewer bytes then cross over."""
    home = {node: number for number, group in enumerate(groups) for node in group}
    for node in reversed(list(sides)):
        if not followers[node] or _is_alone(node, sides[node]):
            continue
        first_use = min(home[follower] for follower in followers[node])
        host = groups[first_use][0]
        if sides[host] is not sides[node] or _is_alone(host, sides[host]):
            continue
        made_beside = {each for each in node.operands if home.get(each.node) == home[node]}
        if total_bytes(made_beside) <= total_bytes(set(node.results) - results):
            home[node] = first_use
    moved: list[list[Node]] = [[] for _ in groups]
    for node in sides:
        moved[home[node]].append(node)
    return [group for group in moved if group]
