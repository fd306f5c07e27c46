"""The compile pipeline for one set of input shapes. No stage needs a device."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from attrs import evolve

from xlapy import passes
from xlapy.backend.partition import Partition
from xlapy.compiler.donation import pair_donations
from xlapy.compiler.fallback import Fallback
from xlapy.compiler.fitting import holds, plan_narrowing
from xlapy.compiler.missing import MissingOp, rank_missing_ops
from xlapy.compiler.own_passes import check_disabled
from xlapy.compiler.plan import Plan
from xlapy.compiler.planner import Planner
from xlapy.compiler.program import CompiledProgram, as_function
from xlapy.compiler.quantized import offer_groups
from xlapy.compiler.rejection import PartitionCompiler
from xlapy.compiler.report import Report, build_report
from xlapy.compiler.settings import Settings
from xlapy.compiler.target import Target, has_only_tensors
from xlapy.errors import LimitError
from xlapy.ir import Builder, Function, Node, TensorType, TokenType, Value, ops
from xlapy.lazy import lazy
from xlapy.passes.fitting.precision import Narrowing
from xlapy.passes.hidden import Hidden, expose_hidden
from xlapy.passes.layers import recognize_layers
from xlapy.passes.pipeline import optimizations

#: No machine addresses more, and sums of such sizes still fit a code generator's 64 bits.
MAX_TENSOR_BYTES = 1 << 47


class Stages:
    """From `graph` through `optimized`, `lowered` and `plan` to `program`, made on first use."""

    def __init__(self, graph: Function, target: Target, settings: Settings) -> None:
        _check_sizes(graph)
        self.graph = graph
        self.target = target
        self.settings = settings
        self.donations = pair_donations(graph, settings.donate)
        self._fallback = Fallback(target, settings)

    @lazy
    def optimized(self) -> Function:
        """From here on, tuples are flattened, in the signature too."""
        settings, keeps = self.settings, self.target.keeps_collective
        waits = settings.keep_precision or (settings.precision and not self._keeps_excess)
        return settings.passes.run_stage(
            "optimize",
            self.graph,
            collectives=partial(passes.lower_collectives, grid=settings.grid, keeps=keeps),
            **(optimizations(settings.passes) if settings.optimize else {}),
            recognize_layers=None if waits else self._recognize_layers,
            tensors_only=_tensors_only,
        )

    def _recognize_layers(self, function: Function) -> Function:
        """With `precision=` it waits for the types that the backend will be asked about."""
        if not self.settings.optimize or "recognize" in self.settings.passes.disabled:
            return function
        return recognize_layers(function, self.target.gains_by)

    @property
    def _keeps_excess(self) -> bool:
        """Not for f16, which would then overflow elsewhere than `overflows` says."""
        return self.settings.precision == "bf16" and self.target.compiler.excess_precision

    @lazy
    def narrowing(self) -> Narrowing | None:
        settings, limits = self.settings, self.target.backend.capabilities
        if settings.precision is None:
            return None
        choice = settings.precision, settings.keep_precision
        return plan_narrowing(self.graph, self.optimized, limits, *choice)

    def _narrow_floats(self, narrowing: Narrowing, function: Function) -> Function:
        limits = self.target.backend.capabilities
        return narrowing.apply(function, partial(holds, limits), self._keeps_excess)

    @lazy
    def narrowed(self) -> Function:
        """`optimized`, with quantized groups, and in the precision that the user asked for."""
        limits, options = self.target.backend.capabilities, self.settings.passes
        narrowing, supports = self.narrowing, self.target.supports
        return options.run_stage(
            "narrow",
            self.optimized,
            group_quantized=lambda function: offer_groups(function, limits, supports, options),
            precision=partial(self._narrow_floats, narrowing) if narrowing else None,
            recognize_layers=self._recognize_layers if narrowing else None,
        )

    @lazy
    def _exposed(self) -> tuple[Function, Hidden]:
        exposed, hidden = expose_hidden(self.narrowed)
        return self.settings.passes.run_stage(
            "expose", self.narrowed, hidden=lambda _: exposed
        ), hidden

    @property
    def hidden(self) -> Hidden:
        """What `lowered` and `plan` have after the parameters and results of `graph`."""
        return self._exposed[1]

    @lazy
    def lowered(self) -> Function:
        settings, is_narrow = self.settings, self.narrowing is not None
        return self.target.lower(
            self._exposed[0], settings.passes, tidy=settings.optimize, narrowed=is_narrow
        )

    @lazy
    def plan(self) -> Plan:
        """Making `program` changes it, if the backend rejects a partition."""
        planner = Planner(self.target, self._fallback, self.settings.passes)
        plan = planner.plan(self.lowered, self.donations)
        check_disabled(self.settings.passes, plan.partitions)
        return plan

    @property
    def partitions(self) -> tuple[Partition, ...]:
        return self.plan.partitions

    @lazy
    def program(self) -> CompiledProgram:
        return self._compile(None)

    def _compile(self, load: Callable[[Partition], None] | None) -> CompiledProgram:
        start, target, graph = time.perf_counter(), self.target, self.graph
        compiler = PartitionCompiler(target, self._fallback, self.settings.passes, load)
        plan = vars(self)["plan"] = compiler.compile(self.plan)
        seconds, rejections = time.perf_counter() - start, tuple(compiler.rejections)
        report = build_report(target.name, graph, plan, self._fallback)
        falls_back = any(each.compiler is not target.compiler for each in plan.partitions)
        return CompiledProgram(
            graph.parameter_types,
            graph.result_types,
            as_function(plan, target),
            frozenset(self.donations),
            evolve(report, compile_seconds=seconds, rejections=rejections),
            target.producer,
            self._fallback.target.producer if falls_back else None,
            hidden=self.hidden,
        )

    @property
    def report(self) -> Report:
        return self.program.report

    def missing_ops(self) -> list[MissingOp]:
        """What the backend should implement next for this model, most useful first."""
        return rank_missing_ops(self._exposed[0], self.target)


def compile_loading(stages: Stages, load: Callable[[Partition], None]) -> CompiledProgram:
    """`stages.program`, but each partition is passed to `load`, which may reject it."""
    return stages._compile(load)


def _check_sizes(function: Function) -> None:
    for node in (*[parameter.node for parameter in function.parameters], *function.walk()):
        for type_ in node.result_types:
            if isinstance(type_, TensorType) and type_.nbytes > MAX_TENSOR_BYTES:
                place = f"{node.location}: " if node.location else ""
                raise LimitError(
                    f"{place}{type_} needs {type_.nbytes:,} bytes, more than any device's memory"
                )


def _tensors_only(function: Function) -> Function:
    function = passes.flatten_tuples(function)
    calls = (node for node in function.walk() if isinstance(node.op, ops.CustomCall))
    if all(map(has_only_tensors, calls)):
        return function
    return passes.rewrite(function, [_drop_call_tokens])


def _drop_call_tokens(node: Node, build: Builder) -> list[Value] | None:
    """Effects keep their order anyway, so no backend or callback needs to see a token."""
    if not isinstance(node.op, ops.CustomCall) or has_only_tensors(node):
        return None
    tensors = [each for each in node.result_types if isinstance(each, TensorType)]
    call = evolve(node.op, result_types=tuple(tensors), has_side_effect=True)
    data = [each for each in node.operands if isinstance(each.any_type, TensorType)]
    results = iter(build.apply_all(call, *data))
    return [
        build.apply(ops.AfterAll()) if isinstance(each, TokenType) else next(results)
        for each in node.result_types
    ]
