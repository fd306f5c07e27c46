"""One compiled specialisation as plain data, and back again with no compiling."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import metadata

from attrs import evolve, frozen

from xlapy.backend import ArchiveError, get_backend
from xlapy.compiler.blame import blaming
from xlapy.compiler.partition import Partition
from xlapy.compiler.plan import HostStep, LaunchStep, Plan, Step
from xlapy.compiler.report import NodeNote, Placement, Report
from xlapy.compiler.restored import restore_executable
from xlapy.compiler.settings import Settings
from xlapy.compiler.stages import Stages
from xlapy.compiler.target import Target
from xlapy.errors import XlapyError
from xlapy.ir import Array, Builder, Function, MultiResultOp, TensorType, Type, Value, ops


@cache
def _own_version() -> str:
    return f"xlapy {metadata.version('xlapy')}"


@frozen
class Maker:
    """The backend that made some code. One with no version of its own goes by xlapy's."""

    spec: str
    version: str
    chip: str

    @staticmethod
    def of(target: Target) -> Maker:
        with blaming(target.name, "describing its chip"):
            chip = target.compiler.describe_chip()
        return Maker(target.name, target.backend.version or _own_version(), chip)

    @property
    def name(self) -> str:
        return self.spec.partition(":")[0]

    def check(self, target: Target) -> None:
        """Refuse a target that cannot run this maker's code."""
        if target.backend.name != self.name:
            raise ArchiveError(f"it was compiled for {self.spec!r}, not {target.name!r}")
        if (version := Maker.of(target).version) != self.version:
            versions = f"version {self.version!r} of {self.name!r}, and this is {version!r}"
            raise ArchiveError(f"it was compiled by {versions}")
        with blaming(target.name, "checking a chip"):
            objection = target.compiler.chip_objection(self.chip)
        if objection:
            raise ArchiveError(objection)


@frozen(eq=False)
class SavedLaunch(MultiResultOp):
    """A launch as a node, so that a whole plan is stored as a function."""

    on_fallback: bool
    code: bytes
    constants: tuple[Array, ...]
    scratch_size: int
    largest_tensor_bytes: int
    aliases: Mapping[int, int]
    outputs: tuple[TensorType, ...]

    def result_type(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.outputs


@frozen(eq=False)
class SavedProgram:
    parameter_types: tuple[Type, ...]
    result_types: tuple[Type, ...]
    steps: Function
    donated: frozenset[int]
    report: Report
    maker: Maker
    fallback: Maker | None

    @staticmethod
    def of(stages: Stages) -> SavedProgram:
        report, plan, graph, target = stages.report, stages.plan, stages.graph, stages.target
        others = (Maker.of(each.target) for each in plan.partitions if each.target is not target)
        steps = _as_function(plan, target)
        types = graph.parameter_types, graph.result_types
        return SavedProgram(
            *types, steps, plan.donated, report, Maker.of(target), next(others, None)
        )

    def open_fallback(self, settings: Settings) -> Target | None:
        """The backend for its fallback partitions: the caller's, if that has the right name."""
        if self.fallback is None:
            return None
        if not settings.fallback:
            raise XlapyError(f"part of it runs on {self.fallback.spec!r}, but fallback is off")
        named = settings.fallback is not True
        return Target.of(get_backend(settings.fallback if named else self.fallback.spec))  # type: ignore[arg-type]


#: What `unpack` needs to be told of.
PROGRAM_CLASSES = (Maker, SavedLaunch, SavedProgram, Report, Placement, NodeNote)


def _as_function(plan: Plan, target: Target) -> Function:
    build = Builder()
    values = {each: build.parameter(each.any_type) for each in plan.parameters}
    for step in plan.steps:
        if isinstance(step, LaunchStep):
            op, build.location = _saved_launch(step.partition, target), None
        else:
            op, build.location = step.node.op, step.node.location  # type: ignore[assignment]
            if step.regions:
                op = op.with_regions([_as_function(each, target) for each in step.regions])
        values.update(zip(step.outputs, build.apply_all(op, *map(values.__getitem__, step.inputs))))
    return build.finish(*map(values.__getitem__, plan.results))


def _saved_launch(partition: Partition, target: Target) -> SavedLaunch:
    executable = partition.executable
    with blaming(partition.backend, "serialising"):
        code = bytes(executable.serialize_code())
    return SavedLaunch(
        partition.target is not target,
        code,
        tuple(executable.constants),
        executable.scratch_size,
        partition.largest_tensor_bytes,
        partition.aliases,
        partition.output_types,
    )


class _RestoredPartition(Partition):
    """It has an executable and no graph."""

    def __init__(self, saved: SavedLaunch, inputs: Sequence[Value], target: Target) -> None:
        self.target, self.aliases = target, dict(saved.aliases)
        self.input_types, self.output_types = tuple(x.type for x in inputs), saved.outputs
        self._largest_tensor_bytes = saved.largest_tensor_bytes
        parts = saved.code, saved.constants, saved.scratch_size
        vars(self)["executable"] = restore_executable(target, *parts)

    @property
    def largest_tensor_bytes(self) -> int:
        return self._largest_tensor_bytes


class RestoredProgram:
    """Stands in for compiled `Stages`. `origin` says where it was loaded from."""

    def __init__(
        self, saved: SavedProgram, target: Target, fallback: Target | None, origin: str
    ) -> None:
        start = time.perf_counter()
        saved.maker.check(target)
        if saved.fallback and fallback:
            saved.fallback.check(fallback)
        self.saved, self.result_types = saved, saved.result_types
        plan = _as_plan(saved.steps, lambda launch: (launch.on_fallback and fallback) or target)
        self.plan = evolve(plan, donated=saved.donated)
        seconds = time.perf_counter() - start
        self.report = evolve(saved.report, compile_seconds=seconds, loaded_from=origin)


def _as_plan(steps: Function, target_of: Callable[[SavedLaunch], Target]) -> Plan:
    restored: list[Step] = []
    for node in steps.nodes:
        if isinstance(op := node.op, SavedLaunch):
            partition = _RestoredPartition(op, node.operands, target_of(op))
            restored.append(LaunchStep(node.operands, node.results, partition))
        else:
            regions = op.regions if isinstance(op, ops.While | ops.Case) else ()
            restored.append(HostStep(node, tuple(_as_plan(each, target_of) for each in regions)))
    return Plan(steps.parameters, tuple(restored), steps.results)
