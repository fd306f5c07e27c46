"""The compile pipeline for one set of input shapes. No stage needs a device."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cache, partial

from attrs import evolve

from xlapy import passes
from xlapy.backend import get_backend
from xlapy.compiler.donation import pair_donations
from xlapy.compiler.fitting import holds, plan_narrowing
from xlapy.compiler.missing import MissingOp, rank_missing_ops
from xlapy.compiler.partition import Partition
from xlapy.compiler.plan import Plan
from xlapy.compiler.planner import Exile, Planner
from xlapy.compiler.quantized import offer_groups
from xlapy.compiler.rejection import PartitionCompiler
from xlapy.compiler.report import Report, build_report
from xlapy.compiler.settings import DEFAULT_BACKEND, Settings
from xlapy.compiler.target import Target, has_only_tensors
from xlapy.errors import LimitError
from xlapy.ir import Builder, Function, Node, TensorType, TokenType, Type, Value, ops
from xlapy.lazy import lazy
from xlapy.passes.fitting.precision import Narrowing

#: No machine addresses more, and sums of such sizes still fit a code generator's 64 bits.
MAX_TENSOR_BYTES = 1 << 47


class Stages:
    """`graph`, `optimized`, `lowered`, `plan`, and then each of `partitions`, made on first use."""

    def __init__(self, graph: Function, target: Target, settings: Settings) -> None:
        _check_sizes(graph)
        self.graph = graph
        self.target = target
        self.settings = settings
        self.compile_seconds: float | None = None
        self._rejections: tuple[str, ...] = ()
        self.donations = pair_donations(graph, settings.donate)

    @lazy
    def optimized(self) -> Function:
        """From here on, tuples are flattened, in the signature too."""
        grid = self.settings.grid
        function = passes.lower_collectives(self.graph, grid, self.target.keeps_collective)
        if self.settings.optimize:
            function = passes.optimize(function, self.settings.passes)
        function = passes.flatten_tuples(function)
        if any(map(_is_call_with_tokens, function.walk())):
            function = passes.rewrite(function, [_drop_call_tokens])
        return function

    @lazy
    def narrowing(self) -> Narrowing | None:
        settings, limits = self.settings, self.target.backend.capabilities
        if settings.precision is None:
            return None
        choice = settings.precision, settings.keep_precision
        return plan_narrowing(self.graph, self.optimized, limits, *choice)

    @lazy
    def narrowed(self) -> Function:
        """`optimized`, with quantized groups, and in the precision that the user asked for."""
        limits = self.target.backend.capabilities
        function = offer_groups(self.optimized, limits, self.target.supports, self.settings.passes)
        if self.narrowing is None:
            return function
        return self.narrowing.apply(function, partial(holds, limits))

    @property
    def result_types(self) -> tuple[Type, ...]:
        return self.graph.result_types

    @lazy
    def lowered(self) -> Function:
        settings, is_narrow = self.settings, self.narrowing is not None
        return self.target.lower(
            self.narrowed, settings.passes, tidy=settings.optimize, narrowed=is_narrow
        )

    @property
    def plan(self) -> Plan:
        return self._planned[0]

    @property
    def partitions(self) -> tuple[Partition, ...]:
        return self.plan.partitions

    @property
    def report(self) -> Report:
        self.compile()
        report = build_report(self.target.name, self.graph, *self._planned, self.compile_seconds)
        return evolve(report, rejections=self._rejections)

    def missing_ops(self) -> list[MissingOp]:
        """What the backend should implement next for this model, most useful first."""
        return rank_missing_ops(self.narrowed, self.target)

    def compile(self) -> None:
        """Make every stage that is not made yet. The plan changes if a partition is rejected."""
        if self.compile_seconds is None:
            start = time.perf_counter()
            plan, exiles = self._planned
            compiler = PartitionCompiler(self.target, self._open_fallback, self.settings.passes)
            vars(self)["_planned"] = compiler.compile(plan), exiles + compiler.exiles
            self._rejections = tuple(compiler.rejections)
            self.compile_seconds = time.perf_counter() - start

    @lazy
    def _open_fallback(self) -> Callable[[], Target] | None:
        wanted = self.settings.fallback
        spec = DEFAULT_BACKEND if wanted is True else wanted
        if not spec or spec in (self.target.backend, self.target.backend.name):
            return None
        host_calls = self.target.host_calls
        return cache(lambda: Target.of(get_backend(spec), host_calls))

    @lazy
    def _planned(self) -> tuple[Plan, list[Exile]]:
        planner = Planner(self.target, self._open_fallback, self.settings.passes)
        return planner.plan(self.lowered, self.donations), planner.exiles


def _check_sizes(function: Function) -> None:
    for node in (*[parameter.node for parameter in function.parameters], *function.walk()):
        for type_ in node.result_types:
            if isinstance(type_, TensorType) and type_.nbytes > MAX_TENSOR_BYTES:
                place = f"{node.location}: " if node.location else ""
                raise LimitError(
                    f"{place}{type_} needs {type_.nbytes:,} bytes, more than any device's memory"
                )


def _is_call_with_tokens(node: Node) -> bool:
    return isinstance(node.op, ops.CustomCall) and not has_only_tensors(node)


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
