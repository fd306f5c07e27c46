"""Helpers for passes that walk a whole function rather than apply local rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from xlapy.ir import Builder, Function, Node, Op, Value
from xlapy.ir.graph import copy_node


class Rebuilder(Builder):
    """Makes a changed copy of a function. Each old node is kept, replaced or left out, in order."""

    def __init__(self, function: Function) -> None:
        super().__init__(function.name)
        self.original = function
        self.parameters = list(function.parameters)
        self._current: dict[Value, Value] = {}

    def current(self, values: Iterable[Value]) -> tuple[Value, ...]:
        """What now stands for each of these old values."""
        values = tuple(values)
        return tuple(map(self._current.get, values, values))

    def refreshed(self, node: Node, op: Op | None = None) -> Node:
        """`node` on its current operands, perhaps with another op. It is not yet added."""
        self.location = node.location
        operands = self.current(node.operands) if self._current else node.operands
        if op is not None and op is not node.op:
            return Node(op, operands, node.location)
        return node if operands == node.operands else copy_node(node, operands, node.location)

    def keep(self, node: Node, refreshed: Node | None = None) -> None:
        refreshed = refreshed or self.refreshed(node)
        self.nodes.append(refreshed)
        if refreshed is not node:
            self.bind(node.results, refreshed.results)

    def bind(self, old: Iterable[Value], new: Iterable[Value]) -> None:
        self._current.update(zip(old, new, strict=True))

    def done(self) -> Function:
        """The copy, or the original itself if nothing changed."""
        if not self._current and tuple(self.nodes) == self.original.nodes:
            return self.original
        return self.finish(*self.current(self.original.results))


def map_regions(op: Op, change: Callable[[Function], Function]) -> Op:
    """`op` with `change` applied to each region; `op` itself if none changed."""
    if not (regions := op.regions):
        return op
    changed = [change(region) for region in regions]
    same = all(new is old for new, old in zip(changed, regions))
    return op if same else op.with_regions(changed)


def bottom_up(function: Function, change: Callable[[Function], Function]) -> Function:
    """Apply `change` once to every region, innermost first, and then to `function`."""
    finished: dict[int, Function] = {}
    for each in innermost_first(function):
        copy = each
        inner = (region for node in each.nodes for region in node.op.regions)
        if any(finished[id(region)] is not region for region in inner):
            build = Rebuilder(each)
            for node in each.nodes:
                op = map_regions(node.op, lambda region: finished[id(region)])
                build.keep(node, build.refreshed(node, op))
            copy = build.done()
        finished[id(each)] = change(copy)
    return finished[id(function)]


def innermost_first(function: Function) -> list[Function]:
    """`function` and all its regions, each once and after those it holds."""
    regions = {id(region): region for node in function.walk() for region in node.op.regions}
    return [*sorted(regions.values(), key=lambda region: region.depth), function]


def with_signature(
    function: Function, parameters: Sequence[Value], results: Sequence[Value]
) -> Function:
    if (tuple(parameters), tuple(results)) == (function.parameters, function.results):
        return function
    return Function(function.name, tuple(parameters), function.nodes, tuple(results))
