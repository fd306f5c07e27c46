"""One model, compiled for one set of shapes, as plain data. Fresh or loaded, it is the same."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

from attrs import evolve, field, frozen

from xlapy.backend import ArchiveError, Executable
from xlapy.backend.errors import blaming
from xlapy.backend.partition import checked_executable
from xlapy.compiler.fallback import CHECK_REASON
from xlapy.compiler.plan import LaunchStep, Plan
from xlapy.compiler.report import NodeNote, Placement, Report
from xlapy.compiler.target import Producer, Target
from xlapy.ir import Array, Builder, Function, MultiResultOp, Node, TensorType, Type, Value
from xlapy.passes import rewrite
from xlapy.passes.hidden import Hidden
from xlapy.passes.padding.extents import Extents


@frozen(eq=False)
class Launch(MultiResultOp):
    """One run of an executable. Operands that lie elsewhere are first moved to its device."""

    on_fallback: bool
    #: In a file or a cache entry, what `serialize_code` gave.
    code: Executable | bytes
    constants: tuple[Array, ...]
    scratch_size: int
    largest_tensor_bytes: int
    aliases: Mapping[int, int]
    outputs: tuple[TensorType, ...]
    #: Whether the executable has one more input, after the operands: see `Program.stop_flag`.
    takes_stop_flag: bool = field(default=False, kw_only=True)

    def result_type(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.outputs


@frozen(eq=False)
class CompiledProgram:
    parameter_types: tuple[Type, ...]
    result_types: tuple[Type, ...]
    #: Each node is a `Launch`, or an op for the host: a feed, a callback, a loop or a branch.
    plan: Function
    #: The positions of the plan's parameters that a call uses up.
    donated: frozenset[int]
    report: Report
    producer: Producer
    #: What made the launches that are `on_fallback`, if there are any.
    fallback: Producer | None
    #: What the plan has after the parameters and results of the model.
    hidden: Hidden = field(factory=Hidden, kw_only=True)
    #: Which calls it serves, unless that is just those with its `parameter_types`.
    extents: Extents | None = field(default=None, kw_only=True)
    #: Whether its backend has live extents, and so leaves most padding unread.
    is_live: bool = field(default=False, kw_only=True)

    @property
    def needs_fallback(self) -> bool:
        """Whether more than its checks runs on the fallback backend."""
        return any(note.reason != CHECK_REASON for note in self.report.fallbacks)

    def serialized(self) -> CompiledProgram:
        """With bytes for each executable, so that it can be stored."""

        def serialize(launch: Launch) -> bytes:
            if isinstance(launch.code, bytes):
                return launch.code
            producer = (launch.on_fallback and self.fallback) or self.producer
            with blaming(producer.spec, "serialising"):
                return bytes(launch.code.serialize_code())

        return self._with_code(serialize)

    def loaded(self, target: Target, fallback: Target | None, origin: str) -> CompiledProgram:
        """The inverse of `serialized`. The report then says that it came from `origin`."""
        start = time.perf_counter()
        self.producer.check(target)
        if self.fallback and fallback:
            self.fallback.check(fallback)

        def load(launch: Launch) -> Executable:
            if not isinstance(launch.code, bytes):
                return launch.code
            loader = (launch.on_fallback and fallback) or target
            with blaming(loader.name, "loading an executable", ArchiveError):
                return checked_executable(loader.compiler.load_executable(launch.code))

        program, seconds = self._with_code(load), time.perf_counter() - start
        return evolve(
            program, report=evolve(self.report, compile_seconds=seconds, loaded_from=origin)
        )

    def _with_code(self, convert: Callable[[Launch], Executable | bytes]) -> CompiledProgram:
        def replace(node: Node, build: Builder) -> tuple[Value, ...] | None:
            if not isinstance(op := node.op, Launch) or (code := convert(op)) is op.code:
                return None
            return build.apply_all(evolve(op, code=code), *node.operands)

        return evolve(self, plan=rewrite(self.plan, [replace]))


#: What `unpack` needs to be told of.
PROGRAM_CLASSES = (Producer, Launch, CompiledProgram, Report, Placement, NodeNote, Hidden, Extents)


def as_function(plan: Plan, target: Target) -> Function:
    """A plan whose partitions are compiled, without their graphs."""
    build = Builder()
    values = {each: build.parameter(each.any_type) for each in plan.parameters}
    for step in plan.steps:
        if isinstance(step, LaunchStep):
            op, build.location = _launch(step, target), None
        else:
            op, build.location = step.node.op, step.node.location  # type: ignore[assignment]
            if step.regions:
                op = op.with_regions([as_function(each, target) for each in step.regions])
        values.update(zip(step.outputs, build.apply_all(op, *map(values.__getitem__, step.inputs))))
    return build.finish(*map(values.__getitem__, plan.results))


def _launch(step: LaunchStep, target: Target) -> Launch:
    partition = step.partition
    return Launch(
        partition.compiler is not target.compiler,
        partition.executable,
        tuple(partition.code.constants),
        partition.code.scratch_size,
        partition.largest_tensor_bytes,
        partition.aliases,
        tuple(result.type for result in partition.graph.results),
        takes_stop_flag=bool(partition.program and partition.program.stop_flag),
    )
