"""Cuts a function of its own out of a larger graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from xlapy.ir import Builder, Function, Node, Value, ops

_CHEAP_OPS = (ops.Constant, ops.Iota, ops.BroadcastInDim, ops.Reshape, ops.Reinterpret)


def extract(nodes: Iterable[Node], outputs: Sequence[Value]) -> tuple[tuple[Value, ...], Function]:
    """The values that `nodes` read from outside, and a function of them that gives `outputs`."""
    build = Builder("main")
    inputs: list[Value] = []
    copies: dict[Value, Value] = {}
    for node in nodes:
        build.location = node.location
        for operand in node.operands:
            if operand not in copies:
                inputs.append(operand)
                copies[operand] = build.parameter(operand.any_type)
        results = build.apply_all(node.op, *[copies[operand] for operand in node.operands])
        copies.update(zip(node.results, results))
    for output in outputs:
        if output not in copies:
            inputs.append(output)
            copies[output] = build.parameter(output.any_type)
    return tuple(inputs), build.finish(*[copies[output] for output in outputs])


def cheap_sources(nodes: Iterable[Node]) -> dict[Node, int]:
    """Those that depend on no input and cost less to make again than to move, with their order."""
    cheap: dict[Node, int] = {}
    for node in nodes:
        if isinstance(node.op, _CHEAP_OPS) and all(each.node in cheap for each in node.operands):
            cheap[node] = len(cheap)
    return cheap


def with_sources(nodes: Sequence[Node], cheap: Mapping[Node, int]) -> list[Node]:
    """`nodes`, after those of `cheap_sources` that they need."""
    needed = {node for node in nodes if node in cheap}
    pending = list(nodes)
    while pending:
        for operand in pending.pop().operands:
            if operand.node in cheap and operand.node not in needed:
                needed.add(operand.node)
                pending.append(operand.node)
    return sorted(needed, key=cheap.__getitem__) + [node for node in nodes if node not in cheap]
