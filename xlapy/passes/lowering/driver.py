"""Replaces what a backend declines by simpler ops, step by step, until it supports them all."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias

from xlapy.errors import XlapyError
from xlapy.ir import Builder, ElementType, Function, Node, Op, Type, Value, ops
from xlapy.ir.algebra import scatters_narrow_sums, sums_narrow_floats
from xlapy.passes.dead_code import eliminate_dead_code
from xlapy.passes.folding import fold_empty_results
from xlapy.passes.inlining import check_inlined_size
from xlapy.passes.lowering.attention import in_f32, whole_in_f32
from xlapy.passes.lowering.catalog import built_in_lowerings
from xlapy.passes.lowering.pairs import cancel_pairs, is_pair_op
from xlapy.passes.matching import RuleTable, rules_for
from xlapy.passes.pipeline import clean_up
from xlapy.passes.primitives import is_free
from xlapy.passes.rebuild import Rebuilder, map_regions
from xlapy.passes.rewrite import Replacement, Rule, rewrite
from xlapy.passes.tuples import flatten_tuples

Supports: TypeAlias = Callable[[Node], bool]
#: For each op class or base class, the rules that may lower it, best first.
Lowerings: TypeAlias = RuleTable
_Key: TypeAlias = tuple[Op, tuple[Type, ...]]

#: How many lowerings may apply one inside another before the path counts as a dead end.
MAX_LOWERING_DEPTH = 64
#: Ops that mean no more than their one region.
_WRAPPERS = (ops.Call, ops.NamedComposite, ops.Fusion)


def lower(function: Function, supports: Supports, extra: Lowerings | None = None) -> Function:
    """Lower each declined node whose whole expansion is supported, and leave the others as is.

    `extra` holds a vendor's lowerings, which are tried first. Tuples are flattened, and a declined
    call is inlined.
    """
    if any(isinstance(node.op, _WRAPPERS) for node in function.walk()):
        check_inlined_size(function)
    return _Lowerer(supports, extra or {}).lower(flatten_tuples(function), _Mode.WHAT_CAN_BE)


def expand(op: Op, operand_types: Sequence[Type], supports: Supports) -> Function | None:
    """A function of supported nodes that computes `op`, or None if there is none. Memoised."""
    return _expand(op, tuple(operand_types), supports)


@lru_cache(maxsize=4096)
def _expand(op: Op, types: tuple[Type, ...], supports: Supports) -> Function | None:
    alone = Builder.trace(types, lambda build, *operands: build.apply_all(op, *operands), op.name)
    try:
        return clean_up(_Lowerer(supports, {}).lower(alone, _Mode.WHOLLY), supports=supports)
    except _DeadEndError:
        return None


class _DeadEndError(Exception):
    """A node can be neither run nor lowered."""


class _Mode(enum.Enum):
    #: Leave a node that cannot be lowered, for another device to run.
    WHAT_CAN_BE = enum.auto()
    WHOLLY = enum.auto()


class _Lowerer:
    """A depth-first search over the lowerings, memoised per op and operand types."""

    def __init__(self, supports: Supports, extra: Lowerings) -> None:
        self.supports = supports
        self.extra = extra
        self.expansions: dict[_Key, Function] = {}
        #: In the order found, so that the newest can be forgotten.
        self.dead_ends: dict[_Key, None] = {}
        #: The searches in progress, and whether each has come back round to itself.
        self.open: dict[_Key, bool] = {}
        self.native_elements: dict[ElementType, bool] = {}

    def lower(self, function: Function, mode: _Mode) -> Function:
        lowered = self._substitute(function, mode)
        if lowered is function and not any(map(is_pair_op, function.nodes)):
            return function
        lowered = _cancel(lowered)
        if not any(map(is_pair_op, lowered.nodes)):
            return lowered
        return _cancel(self._lower_pair_ops(lowered))

    def _substitute(self, function: Function, mode: _Mode) -> Function:
        """Lower everything but the pair ops, most of which will cancel."""
        build = Rebuilder(function)
        for original in function.nodes:
            node = build.refreshed(original)
            outcome = self._resolve(node, mode)
            if isinstance(outcome, Function) and not is_pair_op(node):
                build.bind(original.results, build.inline(outcome, *node.operands))
            elif outcome is None and mode is _Mode.WHOLLY:
                raise _DeadEndError
            else:
                build.keep(original, outcome if isinstance(outcome, Node) else node)
        return build.done()

    def _lower_pair_ops(self, function: Function) -> Function:
        build = Rebuilder(function)
        for original in function.nodes:
            node = build.refreshed(original)
            if is_pair_op(node) and not self.supports(node) and (found := self._search(node)):
                build.bind(original.results, build.inline(found, *node.operands))
            else:
                build.keep(original, node)
        return build.done()

    def _resolve(self, node: Node, mode: _Mode) -> Node | Function | None:
        """A node to keep, a function to inline in its place, or None at a dead end."""
        op = node.op
        if isinstance(op, ops.While | ops.Case):
            node = _with_op(node, map_regions(op, lambda region: self.lower(region, mode)))
            if self.supports(node):
                return node
            # The host can drive it, so only a vendor's lowering is worth a try.
            return (self._search(node) if rules_for(self.extra, type(op)) else None) or node
        if op.regions and not isinstance(op, ops.Call | ops.Composite):
            inside = self._with_lowered_regions(node)
            if inside is not None and inside is not node and self.supports(inside):
                return inside
        if is_free(node) or self.supports(node):
            return node
        if isinstance(op, _WRAPPERS):
            by_vendor = self._search(node) if rules_for(self.extra, type(op)) else None
            return by_vendor or self._substitute(op.regions[0], mode)
        return self._search(node)

    def _with_lowered_regions(self, node: Node) -> Node | None:
        try:
            op = map_regions(node.op, lambda region: self.lower(region, _Mode.WHOLLY))
        except _DeadEndError:
            return None
        return _with_op(node, op)

    def _search(self, node: Node) -> Function | None:
        key = (node.op, node.operand_types)
        if key in self.expansions:
            return self.expansions[key]
        if key in self.open:
            self.open[key] = True
            return None
        if key in self.dead_ends or len(self.open) >= MAX_LOWERING_DEPTH:
            return None
        known_dead_ends = len(self.dead_ends)
        self.open[key] = False
        found = self._first_expansion(node)
        was_cyclic = self.open.pop(key)
        if found is None:
            self.dead_ends[key] = None
            return None
        # Whatever failed only because this search was still open deserves another try.
        while was_cyclic and len(self.dead_ends) > known_dead_ends:
            self.dead_ends.popitem()
        self.expansions[key] = found
        return found

    def _first_expansion(self, node: Node) -> Function | None:
        for rule in self._candidates(node):
            if (step := _trace(rule, node)) is not None:
                try:
                    return self._substitute(_cancel(step), _Mode.WHOLLY)
                except _DeadEndError:
                    continue
        return None

    def _candidates(self, node: Node) -> Iterator[Rule]:
        op, catalog = node.op, built_in_lowerings()
        yield from rules_for(self.extra, type(op))
        if op.takes_any_type:
            return
        yield fold_empty_results
        # Only if it stays whole: its products may be much faster on narrow factors.
        if isinstance(op, ops.Attention | ops.AttentionGrad) and self.supports(in_f32(node)):
            yield whole_in_f32
        emulation = catalog.get(Op, ())
        own = [rule for rule in rules_for(catalog, type(op)) if rule not in emulation]
        if hasattr(op, "decompose"):
            own.append(_decompose)
        # A window or a scatter lowers to many additions, each of which would round a narrow float.
        is_narrow_window = isinstance(op, ops.ReduceWindow) and sums_narrow_floats(op.body)
        must_widen = is_narrow_window or scatters_narrow_sums(node)
        native = not must_widen and all(map(self._is_native, node.elements))
        yield from (*own, *emulation) if native else (*emulation, *own)

    def _is_native(self, element: ElementType) -> bool:
        if element not in self.native_elements:
            operand = Builder().input((2,), element)
            self.native_elements[element] = self.supports(Node(ops.Add(), (operand, operand)))
        return self.native_elements[element]


def _with_op(node: Node, op: Op) -> Node:
    return node if op is node.op else Node(op, node.operands, node.location)


def _cancel(function: Function) -> Function:
    return eliminate_dead_code(rewrite(function, [cancel_pairs], into_regions=False))


def _trace(rule: Rule, node: Node) -> Function | None:
    """One step of lowering, as a function of the operands. The rule sees only their types."""
    build = Builder(node.op.name)
    replacement = rule(Node(node.op, tuple(map(build.parameter, node.operand_types))), build)
    if replacement is None:
        return None
    step = build.finish(*((replacement,) if isinstance(replacement, Value) else replacement))
    if step.result_types != node.result_types:
        name = getattr(rule, "__name__", repr(rule))
        raise XlapyError(f"the lowering {name} turned {node} into {step.result_types}")
    return step


def _decompose(node: Node, build: Builder) -> Replacement:
    decompose: Callable[..., Replacement] = node.op.decompose  # type: ignore[attr-defined]
    return decompose(build, *node.operands)
