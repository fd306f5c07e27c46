"""A program together with the arguments to run it on."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import evolve, frozen

from xlapy.ir import Array, Function, Module, Node, Value, ops


@frozen(eq=False, repr=False)
class Case:
    function: Function
    arguments: tuple[Array, ...]

    @property
    def module(self) -> Module:
        return Module(self.function)

    @property
    def operations(self) -> list[Node]:
        """The nodes that do work: all but constants, with loops and calls counted in full."""
        found, pending = [], [self.function]
        while pending:
            for node in pending.pop().nodes:
                if not is_literal(node):
                    found.append(node)
                if isinstance(node.op, ops.While | ops.Case | ops.Call):
                    pending.extend(node.op.regions)
        return found

    def pruned(self) -> Case:
        """Without the nodes and arguments that no result depends on."""
        function = with_results(self.function, self.function.results)
        used = {*function.results, *(value for node in function.nodes for value in node.operands)}
        kept = {p: array for p, array in zip(function.parameters, self.arguments) if p in used}
        return Case(evolve(function, parameters=tuple(kept)), tuple(kept.values()))

    def __repr__(self) -> str:
        return f"Case({'; '.join(map(repr, self.function.nodes))}, arguments={self.arguments})"


def is_literal(node: Node) -> bool:
    """Whether it is a constant, or a scalar constant spread over a shape."""
    if isinstance(node.op, ops.BroadcastInDim):
        return isinstance(node.operands[0].op, ops.Constant) and not node.operands[0].shape
    return isinstance(node.op, ops.Constant)


def with_results(function: Function, results: Sequence[Value]) -> Function:
    """The part of `function` that computes `results` or has effects."""
    # Not the optimiser's pass: that is among the things being tested.
    live, kept = set(results), []
    for node in reversed(function.nodes):
        if node.op.has_effects or not live.isdisjoint(node.results):
            kept.append(node)
            live.update(node.operands)
    return evolve(function, nodes=tuple(reversed(kept)), results=tuple(results))
