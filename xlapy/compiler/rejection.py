"""Compiles a plan's partitions, and splits or moves those that the backend turns down."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from attrs import evolve, frozen

from xlapy.backend import RejectedError
from xlapy.backend.partition import Partition
from xlapy.compiler.fallback import Fallback, FallbackNode
from xlapy.compiler.plan import HostStep, LaunchStep, Plan, Step
from xlapy.compiler.subgraphs import cheap_sources, extract, with_sources
from xlapy.compiler.target import Target
from xlapy.errors import UnsupportedError
from xlapy.ir import Function, Node, Value
from xlapy.passes import PassOptions


def _kind(node: Node) -> object:
    """A compiler that rejects one node by itself is taken to reject all like it."""
    return node.op, node.operand_types, tuple(type(each.op) for each in node.operands)


@frozen
class _Span:
    """A run of the nodes of a rejected partition. With no `step` it is rejected, for `reason`."""

    start: int
    stop: int
    step: LaunchStep | None
    reason: str = ""


class _Cutter:
    """Makes launches of runs of a launch's nodes. Together they stand for the whole."""

    def __init__(self, step: LaunchStep) -> None:
        self._step, graph = step, step.partition.graph
        self._remade = cheap_sources(graph.nodes)
        self.nodes = [node for node in graph.nodes if node not in self._remade]
        if not self.nodes:
            self.nodes, self._remade = list(graph.nodes), {}
        self._places = {node: at for at, node in enumerate(self.nodes)}
        self._last_read = {x: at for at, node in enumerate(self.nodes) for x in node.operands}
        #: What the plan calls each value that it knew before the cut.
        self._outer = dict(zip(graph.results, step.outputs)) | dict(
            zip(graph.parameters, step.inputs)
        )

    def cut(
        self, start: int, stop: int, partition_of: Callable[[Function], Partition]
    ) -> LaunchStep:
        nodes, last = self.nodes[start:stop], len(self.nodes) - 1
        # Results that no node of ours makes, such as constants, come with the last run.
        results = zip(self._step.partition.graph.results, self._step.outputs)
        pairs = [pair for pair in results if start <= self._places.get(pair[0].node, last) < stop]
        crossing = (x for node in nodes for x in node.results if self._last_read.get(x, 0) >= stop)
        pairs += ((each, each) for each in crossing if each not in self._outer)
        sources = [each.node for each, _ in pairs if each.node in self._remade]
        inputs, graph = extract(
            with_sources([*sources, *nodes], self._remade), [x for x, _ in pairs]
        )
        given: list[Value] = [self._outer.get(each, each) for each in inputs]
        return LaunchStep(tuple(given), tuple(outer for _, outer in pairs), partition_of(graph))


class PartitionCompiler:
    """With `load`, each partition also goes to a driver, which may turn it down in the same way."""

    def __init__(
        self,
        target: Target,
        fallback: Fallback,
        options: PassOptions,
        load: Callable[[Partition], None] | None = None,
    ) -> None:
        self._target, self._fallback, self._load = target, fallback, load
        self._on_device = partial(target.partition, options=options)
        self._hopeless: dict[object, str] = {}
        #: One line for each partition of the plan that was rejected.
        self.rejections: list[str] = []

    def compile(self, plan: Plan) -> Plan:
        steps: list[Step] = []
        for step in plan.steps:
            if isinstance(step, HostStep):
                steps.append(evolve(step, regions=tuple(map(self.compile, step.regions))))
            elif error := self._rejection(step.partition):
                steps += self._replace(step, error)
            else:
                steps.append(step)
        return evolve(plan, steps=tuple(steps))

    def _rejection(self, partition: Partition) -> RejectedError | None:
        """Compile it."""
        try:
            _ = partition.executable
            if self._load:
                self._load(partition)
        except UnsupportedError as error:
            if isinstance(error.__cause__, RejectedError):
                return error.__cause__
            raise
        return None

    def _replace(self, step: LaunchStep, error: RejectedError) -> list[LaunchStep]:
        cutter = _Cutter(step)
        if step.partition.compiler is not self._target.compiler or not cutter.nodes:
            raise UnsupportedError(
                f"backend {step.partition.backend!r} rejects a partition: {error}"
            )
        steps, stranded = [], list[_Span]()
        for span in (*self._search(cutter, error), None):
            if span and not span.step:
                stranded.append(span)
                continue
            if stranded:
                steps.append(self._fall_back(cutter, stranded))
            steps += [span.step] if span and span.step else []
            stranded = []
        size = f"{len(cutter.nodes)} node(s), which became {len(steps)} partition(s)"
        self.rejections.append(f"{self._target.name} rejected {size}: {error}")
        return steps

    def _search(self, cutter: _Cutter, first: RejectedError) -> Iterator[_Span]:
        """Take runs from the front, halving their length after each rejection.

        If a size limit is the cause, the length that works is kept. If one node is, the search
        closes in on it, joins the short runs before it, and goes on with all that is left.
        """
        nodes, count = cutter.nodes, len(cutter.nodes)
        accepted: list[_Span] = []
        start, length = 0, count
        error: RejectedError | None = first
        while start < count:
            stop = min(start + length, count)
            hopeless = (at for at in range(start, stop) if _kind(nodes[at]) in self._hopeless)
            if (stop := next(hopeless, stop)) == start:
                yield from self._joined(cutter, accepted)
                yield _Span(start, start + 1, None, self._hopeless[_kind(nodes[start])])
                accepted, start, length = [], start + 1, count
                continue
            if (start, stop) != (0, count):
                step = cutter.cut(start, stop, self._on_device)
                if not (error := self._rejection(step.partition)):
                    accepted.append(_Span(start, stop, step))
                    start = stop
                    continue
            assert error is not None
            if culprit := _culprit(nodes[start:stop], error):
                self._hopeless[_kind(culprit)] = str(error)
            else:
                length = (stop - start + 1) // 2
        yield from accepted

    def _joined(self, cutter: _Cutter, spans: list[_Span]) -> list[_Span]:
        if len(spans) > 1:
            start, stop = spans[0].start, spans[-1].stop
            if not self._rejection((step := cutter.cut(start, stop, self._on_device)).partition):
                return [_Span(start, stop, step)]
        return spans

    def _fall_back(self, cutter: _Cutter, spans: list[_Span]) -> LaunchStep:
        moved = [
            FallbackNode(
                cutter.nodes[span.start], f"{self._target.name} rejected it: {span.reason}"
            )
            for span in spans
        ]
        if not all(self._fallback.may_take(each.node) for each in moved):
            self._fallback.refuse(moved)

        def on_fallback(graph: Function) -> Partition:
            partition, stranded = self._fallback.partition(graph)
            if stranded or self._rejection(partition):
                self._fallback.refuse(moved)
            return partition

        for each in moved:
            self._fallback.take(each.node, each.reason)
        return cutter.cut(spans[0].start, spans[-1].stop, on_fallback)


def _culprit(nodes: Sequence[Node], error: RejectedError) -> Node | None:
    """The compiler saw a copy of the graph, so its node is found again by what it does."""
    if len(nodes) == 1:
        return nodes[0]
    named = error.node
    alike = (
        x for x in nodes if named and (x.op, x.operand_types) == (named.op, named.operand_types)
    )
    return next(alike, None)
