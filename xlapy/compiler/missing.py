"""Ranks the ops that a backend should implement next, for one model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import asdict, evolve, frozen

from xlapy import passes
from xlapy.compiler.costs import operation_count
from xlapy.compiler.report import op_label
from xlapy.compiler.subgraphs import extract
from xlapy.compiler.target import Target
from xlapy.ir import Function, Node, Op, Type
from xlapy.passes import Rule


@frozen
class MissingOp:
    """All the model's nodes of one op and element types that the backend does not take whole."""

    op: str
    elements: tuple[str, ...]
    #: True if they leave the device; False if they stay, as a lowering.
    falls_back: bool
    nodes: int
    #: Roughly how many scalar operations they take as things stand.
    operations: int
    #: Primitives that would keep them on the device, as an alternative to the op itself.
    needs: tuple[str, ...]
    #: Where the first is in the source.
    location: str

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def rank_missing_ops(function: Function, target: Target) -> list[MissingOp]:
    """Those that fall back come first, and within each kind those with the most work."""
    lowerings = target.lowerings()
    examined: dict[tuple[Op, tuple[Type, ...]], MissingOp] = {}
    totals: dict[tuple[str, tuple[str, ...], bool], MissingOp] = {}
    for node in target.declined_nodes(target.apply_patterns(function)):
        key = (node.op, node.operand_types)
        if key not in examined:
            examined[key] = _examine(node, target, lowerings)
        one = examined[key]
        kind = (one.op, one.elements, one.falls_back)
        if (total := totals.get(kind)) is not None:
            needs = tuple(sorted({*total.needs, *one.needs}))
            operations = total.operations + one.operations
            one = evolve(total, nodes=total.nodes + 1, operations=operations, needs=needs)
        totals[kind] = one
    return sorted(totals.values(), key=lambda each: (not each.falls_back, -each.operations))


def _examine(node: Node, target: Target, lowerings: Mapping[type[Op], Sequence[Rule]]) -> MissingOp:
    _, alone = extract([node], node.results)
    lowered = passes.lower(alone, target.supports, lowerings)
    falls_back = bool(target.declined_nodes(lowered))
    needs: set[str] = set()
    if falls_back:
        ideal = passes.lower(
            alone, lambda each: target.supports(each) or passes.is_primitive(each), lowerings
        )
        lacking = filter(passes.is_primitive, target.declined_nodes(ideal))
        needs = {f"{each.op.name} on {', '.join(_elements(each))}" for each in lacking}
    return MissingOp(
        op_label(node.op),
        _elements(node),
        falls_back,
        1,
        sum(map(operation_count, lowered.nodes)),
        tuple(sorted(needs)),
        str(node.location or ""),
    )


def _elements(node: Node) -> tuple[str, ...]:
    return tuple(sorted(element.name for element in node.elements))
