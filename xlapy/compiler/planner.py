"""Splits a lowered function between its backend, the fallback backend and the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from attrs import evolve

from xlapy.compiler.costs import is_unprofitable_loop, unprofitable_islands
from xlapy.compiler.donation import aliases_of
from xlapy.compiler.fallback import Fallback, FallbackNode
from xlapy.compiler.grouping import Side, group_nodes
from xlapy.compiler.plan import HostStep, LaunchStep, Plan, Step
from xlapy.compiler.subgraphs import cheap_sources, extract, with_sources
from xlapy.compiler.target import Target, is_control_flow
from xlapy.ir import Builder, Function, Node, TensorType, Value, ops
from xlapy.passes import PassOptions, is_free

_LOOP_REASON = "the supported part of the loop is not worth transfers on every iteration"
_ISLAND_REASON = "supported, but too little work to be worth the transfers"


class Planner:
    def __init__(self, target: Target, fallback: Fallback, options: PassOptions) -> None:
        self._target, self._fallback, self._options = target, fallback, options
        self._stranded: list[Node] = []

    def plan(self, function: Function, donations: Mapping[int, int | None]) -> Plan:
        """`donations` gives, for each donated parameter, the result that may take its place."""
        aliases = aliases_of(donations)
        if not self._fallback.is_allowed:
            declined = self._target.declined_nodes(function)
            self._refuse([node for node in declined if not self._fallback.may_take(node)])
        if self._fits_one_launch(function):
            partition = self._target.partition(function, self._options, aliases)
            outputs = tuple(map(Builder().parameter, function.result_types))
            step = LaunchStep(function.parameters, outputs, partition)
            return Plan(function.parameters, (step,), outputs)
        plan = self._plan_in_steps(function)
        self._refuse(self._stranded)
        return evolve(plan, steps=self._update_in_place(plan, aliases))

    def _update_in_place(self, plan: Plan, aliases: Mapping[int, int]) -> tuple[Step, ...]:
        """A launch takes over a donated input if it reads it last and makes its replacement."""
        last_readers = {value: step for step in plan.steps for value in step.inputs}
        # A loop, branch or barrier may hand on the very array that it was given.
        passing = (step for step in plan.steps if isinstance(step, HostStep) and _passes_on(step))
        kept = {*plan.results, *(value for step in passing for value in step.inputs)}
        found: dict[Step, dict[int, int]] = {}
        for target, source in aliases.items():
            given, result = plan.parameters[source], plan.results[target]
            step = last_readers.get(given)
            if isinstance(step, LaunchStep) and given not in kept and result in step.outputs:
                found.setdefault(step, {})[step.outputs.index(result)] = step.inputs.index(given)
        steps = list(plan.steps)
        for at, step in enumerate(steps):
            if isinstance(step, LaunchStep) and step in found:
                steps[at] = evolve(step, partition=evolve(step.partition, donations=found[step]))
        return tuple(steps)

    def _refuse(self, nodes: list[Node]) -> None:
        if nodes:
            self._fallback.refuse([FallbackNode(x, self._target.why_declined(x)) for x in nodes])

    def _fits_one_launch(self, function: Function) -> bool:
        edges = (*function.parameter_types, *function.result_types)
        return (
            all(isinstance(type_, TensorType) for type_ in edges)
            and not function.has_effects
            and all(map(self._target.runs_whole, function.nodes))
        )

    def _plan_in_steps(self, function: Function) -> Plan:
        sides = {node: self._side(node) for node in function.nodes}
        # Each partition that reads one of these gets its own copy.
        remade = cheap_sources(node for node in sides if sides[node] is Side.DEVICE)
        # The host cannot remake a value, so those that it reads are also computed in their turn.
        read_by_host = [*function.results]
        read_by_host += (x for node in sides if sides[node] is Side.HOST for x in node.operands)
        for node in remade.keys() - {value.node for value in read_by_host}:
            del sides[node]
        for node in sides:
            if isinstance(node.op, ops.Constant):
                sides[node] = Side.HOST
        _settle_free_nodes(sides)
        groups = self._group(sides, function.results)

        homes = {node: number for number, group in enumerate(groups) for node in group}
        exported = set(read_by_host)
        for node, home in homes.items():
            outside = (x for x in node.operands if homes.get(x.node) != home)
            exported.update(x for x in outside if x.node not in remade)
        steps = [self._step(group, sides[group[0]], remade, exported) for group in groups]
        return Plan(function.parameters, tuple(filter(None, steps)), function.results)

    def _side(self, node: Node) -> Side:
        if self._target.runs_whole(node):
            return Side.DEVICE
        if isinstance(node.op, ops.While) and self._moves_whole_loop(node):
            return Side.FALLBACK
        if self._target.needs_host(node) or is_control_flow(node):
            return Side.HOST
        self._fallback.take(node, self._target.why_declined(node))
        return Side.FALLBACK

    def _moves_whole_loop(self, loop: Node) -> bool:
        if not self._fallback.is_allowed:
            return False
        regions = loop.op.regions
        declined = [node for region in regions for node in self._target.declined_nodes(region)]
        if not (declined and is_unprofitable_loop(loop, self._target, self._fallback.target)):
            return False
        for node in declined:
            self._fallback.take(node, self._target.why_declined(node))
        self._fallback.take(loop, _LOOP_REASON)
        return True

    def _group(self, sides: dict[Node, Side], results: Sequence[Value]) -> list[list[Node]]:
        groups = group_nodes(sides, results)
        if Side.FALLBACK not in sides.values() or not self._fallback.is_allowed:
            return groups
        islands = list(unprofitable_islands(groups, sides, self._target, self._fallback.target))
        for node in (node for island in islands for node in island):
            sides[node] = Side.FALLBACK
            if not is_free(node):
                self._fallback.take(node, _ISLAND_REASON)
        return group_nodes(sides, results) if islands else groups

    def _step(
        self, group: list[Node], side: Side, remade: dict[Node, int], exported: set[Value]
    ) -> Step | None:
        if side is Side.HOST:
            (node,) = group
            regions = node.op.regions if is_control_flow(node) else ()
            return HostStep(node, tuple(map(self._plan_in_steps, regions)))
        outputs = tuple(result for node in group for result in node.results if result in exported)
        if not outputs and not group[0].op.has_effects:
            return None
        inputs, graph = extract(with_sources(group, remade), outputs)
        if side is Side.DEVICE:
            return LaunchStep(inputs, outputs, self._target.partition(graph, self._options))
        partition, stranded = self._fallback.partition(graph)
        self._stranded += stranded
        return LaunchStep(inputs, outputs, partition)


def _passes_on(step: HostStep) -> bool:
    return bool(step.regions) or is_free(step.node)


def _settle_free_nodes(sides: dict[Node, Side]) -> None:
    """A view of a fallback result stays with it; one that only the fallback reads goes there."""
    readers: dict[Node, list[Node]] = {}
    for node, side in sides.items():
        for operand in node.operands:
            readers.setdefault(operand.node, []).append(node)
        sources = {sides.get(operand.node) for operand in node.operands}
        if side is Side.DEVICE and is_free(node) and sources == {Side.FALLBACK}:
            sides[node] = Side.FALLBACK
    for node in reversed(sides):
        wanted = {sides[reader] for reader in readers.get(node, ())}
        if sides[node] is Side.DEVICE and is_free(node) and wanted == {Side.FALLBACK}:
            sides[node] = Side.FALLBACK
