"""Splits a lowered function between its backend, the fallback backend and the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from attrs import evolve, frozen

from xlapy.compiler.costs import is_unprofitable_loop, unprofitable_islands
from xlapy.compiler.grouping import Side, group_nodes
from xlapy.compiler.partition import Partition
from xlapy.compiler.plan import HostStep, LaunchStep, Plan, Step
from xlapy.compiler.subgraphs import cheap_sources, extract, with_sources
from xlapy.compiler.target import Target, has_only_tensors, is_control_flow
from xlapy.errors import UnsupportedError
from xlapy.ir import Builder, Function, Node, TensorType, Value, ops
from xlapy.lazy import lazy
from xlapy.passes import PassOptions, is_free

_LOOP_REASON = "the supported part of the loop is not worth transfers on every iteration"
_ISLAND_REASON = "supported, but too little work to be worth the transfers"


class UnsupportedNodesError(UnsupportedError):
    """Lists every node that cannot run, each with its place in the source and the reason."""

    def __init__(self, summary: str, nodes: Sequence[Node], reasons: Sequence[str]) -> None:
        lines = [
            f"  {node.location or 'unknown location'}: {node}: {reason}"
            for node, reason in zip(nodes, reasons, strict=True)
        ]
        super().__init__("\n".join([summary, *lines]))
        self.nodes = tuple(nodes)


@frozen(eq=False)
class Exile:
    """A node that does not run on the chosen backend: where it runs instead, and why."""

    node: Node
    place: str
    reason: str


def needs_host(node: Node, target: Target) -> bool:
    """Whether the host carries it out on every backend."""
    return (
        isinstance(node.op, ops.Infeed | ops.Outfeed | ops.AfterAll | ops.ProcessOp | ops.HostOp)
        or target.is_host_call(node)
        or (is_free(node) and not has_only_tensors(node))
    )


def declined_nodes(function: Function, target: Target) -> list[Node]:
    """What needs another backend, in order, looking inside loops and branches."""
    declined, pending = [], list(reversed(function.nodes))
    while pending:
        node = pending.pop()
        if is_control_flow(node):
            pending += reversed([inner for region in node.op.regions for inner in region.nodes])
        elif not needs_host(node, target) and not target.supports(node):
            declined.append(node)
    return declined


class Planner:
    """Makes one plan. The fallback backend is loaded only if some node needs it."""

    def __init__(
        self, target: Target, open_fallback: Callable[[], Target] | None, options: PassOptions
    ) -> None:
        self._target = target
        self._open_fallback = open_fallback
        self._options = options
        self._stranded: list[Node] = []
        self.exiles: list[Exile] = []

    def plan(self, function: Function, donations: Mapping[int, int | None]) -> Plan:
        """`donations` gives, for each donated parameter, the result that may take its place."""
        aliases = {to: source for source, to in donations.items() if to is not None}
        if self._open_fallback is None:
            self._refuse(declined_nodes(function, self._target), "")
        if self._fits_one_launch(function):
            partition = Partition(self._target, function, self._options, aliases)
            outputs = tuple(map(Builder().parameter, function.result_types))
            step = LaunchStep(function.parameters, outputs, partition)
            return Plan(function.parameters, (step,), outputs, frozenset(donations))
        plan = self._plan_in_steps(function)
        if self._stranded:
            self._refuse(self._stranded, f", nor can {self._fallback.name!r}")
        steps = self._update_in_place(plan, aliases)
        return evolve(plan, steps=steps, donated=frozenset(donations))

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
                old = step.partition
                new = Partition(old.target, old.graph, self._options, found[step])
                steps[at] = evolve(step, partition=new)
        return tuple(steps)

    @lazy
    def _fallback(self) -> Target:
        assert self._open_fallback is not None
        return self._open_fallback()

    def _refuse(self, nodes: list[Node], others: str) -> None:
        if nodes:
            summary = f"backend {self._target.name!r} cannot run {len(nodes)} node(s){others}:"
            raise UnsupportedNodesError(summary, nodes, list(map(self._target.why_declined, nodes)))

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
        if needs_host(node, self._target) or is_control_flow(node):
            return Side.HOST
        self._exile(node, self._target.why_declined(node))
        return Side.FALLBACK

    def _moves_whole_loop(self, loop: Node) -> bool:
        regions = loop.op.regions
        declined = [node for region in regions for node in declined_nodes(region, self._target)]
        if not (declined and is_unprofitable_loop(loop, self._target, self._fallback)):
            return False
        for node in declined:
            self._exile(node, self._target.why_declined(node))
        self._exile(loop, _LOOP_REASON)
        return True

    def _exile(self, node: Node, reason: str) -> None:
        self.exiles.append(Exile(node, self._fallback.name, reason))

    def _group(self, sides: dict[Node, Side], results: Sequence[Value]) -> list[list[Node]]:
        groups = group_nodes(sides, results)
        if Side.FALLBACK not in sides.values():
            return groups
        islands = list(unprofitable_islands(groups, sides, self._target, self._fallback))
        for node in (node for island in islands for node in island):
            sides[node] = Side.FALLBACK
            if not is_free(node):
                self._exile(node, _ISLAND_REASON)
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
            return LaunchStep(inputs, outputs, Partition(self._target, graph, self._options))
        graph = self._fallback.lower(graph, self._options)
        if not all(map(self._fallback.runs_whole, graph.nodes)):
            loops = [node for node in graph.nodes if not self._fallback.runs_whole(node)]
            self._stranded += declined_nodes(graph, self._fallback) or loops
            return None
        return LaunchStep(inputs, outputs, Partition(self._fallback, graph, self._options))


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
