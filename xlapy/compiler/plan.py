"""A plan: the launches and host steps that run a function, in order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from attrs import frozen

from xlapy.backend.partition import Partition
from xlapy.ir import Node, Value


@frozen(eq=False)
class LaunchStep:
    """Inputs that lie elsewhere are first moved to the partition's device."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    partition: Partition


@frozen(eq=False)
class HostStep:
    """The host carries out `node`: a feed, a callback, or a loop or branch over `regions`."""

    node: Node
    regions: tuple[Plan, ...] = ()

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.node.operands

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.node.results


Step: TypeAlias = LaunchStep | HostStep


@frozen(eq=False)
class Plan:
    parameters: tuple[Value, ...]
    steps: tuple[Step, ...]
    results: tuple[Value, ...]

    def walk(self) -> Iterator[Step]:
        """Every step in order, with those of loops and branches."""
        pending = list(reversed(self.steps))
        while pending:
            yield (step := pending.pop())
            if isinstance(step, HostStep):
                pending += reversed([inner for plan in step.regions for inner in plan.steps])

    @property
    def partitions(self) -> tuple[Partition, ...]:
        return tuple(step.partition for step in self.walk() if isinstance(step, LaunchStep))
