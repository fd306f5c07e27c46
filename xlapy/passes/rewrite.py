"""The driver that applies rewrite rules to a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from xlapy.errors import XlapyError
from xlapy.ir import Builder, Function, Node, Value
from xlapy.ir.graph import copy_node

Replacement: TypeAlias = Value | Sequence[Value] | None
#: A pure function from a node to the values that replace its results, or None to leave it.
Rule: TypeAlias = Callable[[Node, Builder], Replacement]

#: How many times in a row a rule's output may be rewritten again.
MAX_REWRITE_DEPTH = 200


def rewrite(function: Function, rules: Sequence[Rule], *, into_regions: bool = True) -> Function:
    """Offer each node to the rules in order, operands first, and then whatever they build.

    A rule sees a node whose operands and regions are already rewritten. Nodes that fall out of use
    stay until dead code is removed. If nothing changes, the result is `function` itself.
    """
    return _Rewriter(rules, into_regions).run(function)


class _Rewriter:
    def __init__(self, rules: Sequence[Rule], into_regions: bool) -> None:
        self.rules = rules
        self.into_regions = into_regions
        # Holding the original keeps its id from being reused.
        self.finished: dict[int, tuple[Function, Function]] = {}

    def run(self, function: Function) -> Function:
        if id(function) not in self.finished:
            self.finished[id(function)] = (function, self._rewrite_body(function))
        return self.finished[id(function)][1]

    def _rewrite_body(self, function: Function) -> Function:
        current: dict[Value, Value] = {}
        build = Builder()
        kept: list[Node] = []
        # An entry with a replacement binds the node's results, once its new nodes are done.
        pending: list[tuple[Node, int, Sequence[Value] | None]]
        pending = [(node, 0, None) for node in reversed(function.nodes)]
        while pending:
            original, depth, replacement = pending.pop()
            if replacement is not None:
                for result, value in zip(original.results, replacement):
                    current[result] = current.get(value, value)
                continue
            node = self._refresh(original, current)
            found = self._first_match(node, depth, build)
            if found is None:
                kept.append(node)
                if node is not original:
                    current.update(zip(original.results, node.results))
            else:
                pending.append((original, depth, found[0]))
                pending.extend((new, depth + 1, None) for new in reversed(found[1]))
        if not current and tuple(kept) == function.nodes:
            return function
        results = tuple(current.get(result, result) for result in function.results)
        return Function(function.name, function.parameters, tuple(kept), results)

    def _refresh(self, node: Node, current: dict[Value, Value]) -> Node:
        op = node.op
        if self.into_regions and (regions := op.regions):
            rewritten = [self.run(region) for region in regions]
            if any(new is not old for new, old in zip(rewritten, regions)):
                op = op.with_regions(rewritten)
        operands = tuple(map(current.get, node.operands, node.operands))
        if op is not node.op:
            return Node(op, operands, node.location)
        return node if operands == node.operands else copy_node(node, operands, node.location)

    def _first_match(
        self, node: Node, depth: int, build: Builder
    ) -> tuple[Sequence[Value], list[Node]] | None:
        build.location, build.nodes = node.location, []
        for rule in self.rules:
            replacement = rule(node, build)
            if replacement is None:
                build.nodes.clear()
                continue
            values = (replacement,) if isinstance(replacement, Value) else tuple(replacement)
            name = getattr(rule, "__name__", repr(rule))
            types = tuple(value.any_type for value in values)
            if types != node.result_types:
                raise XlapyError(f"the rewrite {name} turned {node} into {types}")
            if depth >= MAX_REWRITE_DEPTH:
                raise XlapyError(f"rewriting never settles: {name} keeps applying to {node}")
            return values, build.nodes
        return None
