"""A backend as the compile pipeline sees it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from functools import partial

from attrs import frozen

from xlapy import passes
from xlapy.backend import ArchiveError, Backend, BackendError, Collectives, Compiler
from xlapy.backend.errors import blame, blaming
from xlapy.backend.partition import Partition
from xlapy.compiler.fitting import apply_layout, holds, lower_within
from xlapy.compiler.graph_compiler import compile_graph
from xlapy.compiler.quantized import integer_lowerings
from xlapy.ir import F32, Builder, Function, Node, Op, TensorType, ops
from xlapy.lazy import lazy
from xlapy.passes import PassOptions, Replacement, Rule
from xlapy.passes.long_sums import sum_in_pieces
from xlapy.passes.lowering.attention import in_blocks, in_f32
from xlapy.passes.pipeline import clean_ups

_HOST_OPS = (ops.Infeed, ops.Outfeed, ops.AfterAll, ops.ProcessOp, ops.HostOp, ops.RaiseFailure)
_LAYERS = (ops.Attention, ops.AttentionGrad, ops.RmsNorm, ops.RotaryEmbedding)
#: Attention of fewer blocks saves too little memory to be worth rewriting.
_MIN_BLOCKS = 4


def is_control_flow(node: Node) -> bool:
    return isinstance(node.op, ops.While | ops.Case)


def has_only_tensors(node: Node) -> bool:
    return all(isinstance(value.any_type, TensorType) for value in (*node.operands, *node.results))


#: Rises only if code that is stored could no longer be launched as it was: see `docs/shipping.md`.
CALLING_CONVENTION = 1


@frozen
class Producer:
    """The backend that made some code."""

    spec: str
    version: str
    chip: str
    calling_convention: int

    def check(self, target: Target) -> None:
        """Refuse a target that cannot run the code."""
        backend, name = target.backend, self.spec.partition(":")[0]
        if backend.name != name:
            raise ArchiveError(f"it was compiled for {self.spec!r}, not {target.name!r}")
        if self.calling_convention != CALLING_CONVENTION:
            conventions = f"{self.calling_convention}, and this xlapy has {CALLING_CONVENTION}"
            raise ArchiveError(f"its code has the calling convention {conventions}")
        is_read = any(fnmatchcase(self.version, each) for each in backend.reads_versions)
        if self.version != backend.version and not is_read:
            versions = f"version {self.version!r} of {name!r}, and this is {backend.version!r}"
            raise ArchiveError(f"it was compiled by {versions}")
        with blaming(target.name, "checking a chip"):
            objection = target.compiler.chip_objection(self.chip)
        if objection:
            raise ArchiveError(objection)


@frozen(eq=False, slots=False)
class Target:
    """A backend's compiler, with its capabilities and the runtime's own rules applied."""

    backend: Backend
    name: str
    compiler: Compiler
    #: Custom-call targets that the user provides on the host, in preference to the backend.
    host_calls: frozenset[str]

    @staticmethod
    def of(backend: Backend, host_calls: Collection[str] = ()) -> Target:
        return Target(backend, backend.spec, backend.create_compiler(), frozenset(host_calls))

    @lazy
    def producer(self) -> Producer:
        with blaming(self.name, "describing its chip"):
            chip = self.compiler.describe_chip()
        return Producer(self.name, self.backend.version, chip, CALLING_CONVENTION)

    def partition(
        self, graph: Function, options: PassOptions, donations: Mapping[int, int] | None = None
    ) -> Partition:
        guarded = partial(compile_graph, self.backend, self.compiler)
        return Partition(
            self.compiler, graph, options, donations or {}, self.name, guarded, may_stop=True
        )

    @property
    def collectives(self) -> Collectives:
        return self.backend.create_collectives()

    def keeps_collective(self, node: Node) -> bool:
        with blaming(self.name, f"asked whether it supports {node}"):
            return bool(self.collectives.supports(node))

    def is_host_call(self, node: Node) -> bool:
        return isinstance(node.op, ops.CustomCall) and node.op.target in self.host_calls

    def supports(self, node: Node) -> bool:
        """Whether the backend takes this node itself, whatever a loop or branch holds."""
        op = node.op
        if not has_only_tensors(node) or self.is_host_call(node):
            return False
        if isinstance(op, ops.HostOp):
            return False
        if op.has_effects and not isinstance(op, ops.CustomCall):
            return False
        if passes.is_free(node):
            return True
        if self.backend.capabilities.objection(node):
            return False
        try:
            return bool(self.compiler.supports(node))
        except Exception as error:
            doing = f"asked whether it supports {node}"
            raise blame(self.name, doing, error, BackendError) from error

    def runs_whole(self, node: Node) -> bool:
        """Whether it can be part of one launch, with everything inside it."""
        pending = [node]
        while pending:
            each = pending.pop()
            if not self.supports(each):
                return False
            if is_control_flow(each):
                pending.extend(inner for region in each.op.regions for inner in region.nodes)
        return True

    def needs_host(self, node: Node) -> bool:
        """Whether the host carries it out on every backend."""
        return (
            isinstance(node.op, _HOST_OPS)
            or self.is_host_call(node)
            or (passes.is_free(node) and not has_only_tensors(node))
        )

    def declined_nodes(self, function: Function) -> list[Node]:
        """What needs another backend, in order, looking inside loops and branches."""
        declined, pending = [], list(reversed(function.nodes))
        while pending:
            node = pending.pop()
            if is_control_flow(node):
                pending += reversed([inner for region in node.op.regions for inner in region.nodes])
            elif not self.needs_host(node) and not self.supports(node):
                declined.append(node)
        return declined

    def why_declined(self, node: Node) -> str:
        if isinstance(node.op, ops.CustomCall):
            return f"{self.name} does not provide the custom call {node.op.target!r}"
        objection = self.backend.capabilities.objection(node)
        what = f"a quantized {node.op.op.name}" if isinstance(node.op, ops.Quantized) else "it"
        return f"{objection or f'{self.name} declines {what}'}, and no lowering fits"

    def takes_layer(self, node: Node) -> bool:
        """Whether it supports the composite, at least in f32, or has its own rewrite of it."""
        if self.supports(node) or self.supports(in_f32(node)):
            return True
        with blaming(self.name, "applying its patterns"):
            claimed = any(rule(node, Builder()) is not None for rule in self.compiler.patterns())
            return claimed or type(node.op) in self.compiler.lowerings()

    def gains_by(self, node: Node) -> bool:
        """Whether it takes the composite, or can run a lowering that needs less memory."""
        if self.takes_layer(node):
            return True
        op, types = node.op, [operand.type for operand in node.operands]
        if not isinstance(op, ops.Attention):
            return False
        scores = math.prod(node.type.shape[:3]) * op.key_count(*types)
        is_large = scores >= _MIN_BLOCKS * self.compiler.attention_block_scores
        return is_large and passes.expand(op, types, self.supports) is not None

    def apply_patterns(self, function: Function) -> Function:
        def open_declined(node: Node, build: Builder) -> Replacement:
            """So that the patterns can claim the products and sums inside."""
            if not isinstance(node.op, _LAYERS) or self.takes_layer(node):
                return None
            holds_f32 = holds(self.backend.capabilities, F32)
            if not isinstance(node.op, ops.RmsNorm):
                return node.op.decompose(build, *node.operands, widens=holds_f32)
            return node.op.decompose(build, *node.operands) if holds_f32 else None

        with blaming(self.name, "applying its patterns"):
            patterns = self.compiler.patterns()
            rewritten = (
                passes.rewrite(function, [*patterns, open_declined]) if patterns else function
            )
        return function if rewritten is function else passes.eliminate_dead_code(rewritten)

    def lower(
        self, function: Function, options: PassOptions, *, tidy: bool = True, narrowed: bool = False
    ) -> Function:
        """Its patterns, then lowering. Without `tidy`, a graph that it supports stays untouched."""
        limits = self.backend.capabilities

        def lower_declined(function: Function) -> Function:
            if not tidy and all(map(self.supports, function.walk())):
                return function
            return lower_within(function, limits, self.supports, self.lowerings(), narrowed)

        relayout = partial(apply_layout, limits=limits, options=options)
        return options.run_stage(
            "lower",
            function,
            declared_layout=relayout if limits.convolution_layout else None,
            patterns=self.apply_patterns,
            lower=lower_declined,
            sum_in_pieces=partial(sum_in_pieces, supports=self.supports) if tidy else None,
            **(clean_ups(options, self.supports) if tidy else {}),
        )

    def lowerings(self) -> dict[type[Op], list[Rule]]:
        with blaming(self.name, "listing its lowerings"):
            targets = self.compiler.custom_call_targets()
            given = {kind: list(rules) for kind, rules in self.compiler.lowerings().items()}

        def expand_custom_call(node: Node, build: Builder) -> Replacement:
            assert isinstance(node.op, ops.CustomCall)
            rule = targets.get(node.op.target)
            return rule(node, build) if rule and not self.is_host_call(node) else None

        given.setdefault(ops.CustomCall, []).append(expand_custom_call)
        table = {kind: list(map(self._blamed, rules)) for kind, rules in given.items()}
        table.setdefault(ops.Quantized, []).extend(integer_lowerings(self.backend.capabilities))
        if (scores := self.compiler.attention_block_scores) != Compiler.attention_block_scores:
            for kind in (ops.Attention, ops.AttentionGrad):
                table.setdefault(kind, []).append(partial(in_blocks, scores))
        return table

    def _blamed(self, rule: Rule) -> Rule:
        def guarded(node: Node, build: Builder) -> Replacement:
            with blaming(self.name, f"lowering {node}"):
                return rule(node, build)

        guarded.__name__ = f"{getattr(rule, '__name__', 'rule')} of backend {self.name!r}"
        return guarded
