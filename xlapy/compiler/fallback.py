"""Runs on a second backend what the first declines or rejects, and records why."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from attrs import evolve, frozen

from xlapy.backend.partition import Partition
from xlapy.compiler.settings import Settings
from xlapy.compiler.target import Target
from xlapy.errors import UnsupportedError
from xlapy.ir import Function, Node
from xlapy.lazy import lazy
from xlapy.passes.hidden import is_for_checks

CHECK_REASON = "part of a run-time check, which the host makes if the backend does not"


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
class FallbackNode:
    """A node that does not run on the chosen backend, and why."""

    node: Node
    reason: str


class Fallback:
    """For one compile. Its backend is loaded only if some node needs it."""

    def __init__(self, primary: Target, settings: Settings) -> None:
        self._primary, self._settings = primary, settings
        self.is_allowed = settings.fallback_choice not in (
            None,
            primary.backend,
            primary.backend.name,
        )
        self.nodes: list[FallbackNode] = []

    @lazy
    def target(self) -> Target:
        settings = self._settings if self.is_allowed else evolve(self._settings, fallback=True)
        return Target.of(settings.fallback_backend(), self._primary.host_calls)

    def may_take(self, node: Node) -> bool:
        return self.is_allowed or is_for_checks(node)

    def take(self, node: Node, reason: str) -> None:
        self.nodes.append(FallbackNode(node, CHECK_REASON if is_for_checks(node) else reason))

    def partition(self, graph: Function) -> tuple[Partition, list[Node]]:
        """`graph` lowered for the fallback backend, and the nodes that it cannot run either."""
        target, options = self.target, self._settings.passes
        lowered = target.lower(graph, options)
        unfit = [node for node in lowered.nodes if not target.runs_whole(node)]
        return target.partition(lowered, options), target.declined_nodes(lowered) or unfit

    def refuse(self, nodes: Sequence[FallbackNode]) -> NoReturn:
        others = f", nor can {self.target.name!r}" if self.is_allowed else ""
        summary = f"backend {self._primary.name!r} cannot run {len(nodes)} node(s){others}:"
        raise UnsupportedNodesError(summary, [x.node for x in nodes], [x.reason for x in nodes])
