"""Turns an optimised float graph into one that computes in integers wherever it may."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

import numpy as np
from attrs import frozen

from xlapy.backend.errors import suggest
from xlapy.errors import XlapyError
from xlapy.ir import Function, Node, ops
from xlapy.passes import eliminate_dead_code
from xlapy.passes.packing import known_array
from xlapy.quantize.graph import MixedGraph
from xlapy.quantize.groups import write_group
from xlapy.quantize.keys import PRODUCTS, is_float, weights_side
from xlapy.quantize.options import QuantizeOptions
from xlapy.quantize.products import Layer, quantize_product
from xlapy.quantize.profile import Profile
from xlapy.quantize.steps import STEPS

#: These lie between a float part and an integer part, and so may run on either side.
_CONVERSIONS = (ops.UniformQuantize, ops.UniformDequantize)


@frozen(eq=False)
class Conversion:
    original: Function
    function: Function
    #: Each float product of the original: what it became, or why it stays in float.
    layers: Mapping[Node, Layer | str]
    #: What each of those is called in reports and in `keep_float`.
    names: Mapping[Node, str]


def convert(
    function: Function,
    profile: Profile,
    options: QuantizeOptions,
    accepts: Callable[[Node], bool] | None = None,
    takes_group: Callable[[Node], bool] | None = None,
) -> Conversion:
    """With `accepts`, whatever would need a node that it declines stays in float.

    Each `Quantized` op for which `takes_group` holds is written whole.
    """
    names = node_names(function)
    kept = dict.fromkeys(requested_nodes(names, options.keep_float), "on request")
    while True:
        graph = MixedGraph(function, profile, options)
        layers = _fill(graph, function, profile, kept, takes_group)
        result = eliminate_dead_code(graph.build.finish(*map(graph.real, function.results)))
        declined = {
            graph.origins[node]: f"the backend declines {node}"
            for node in result.nodes
            if accepts and node in graph.origins and not isinstance(node.op, _CONVERSIONS)
            if not any(each.is_float for each in node.elements) and not accepts(node)
        }
        if declined.keys() <= kept.keys():
            return Conversion(function, result, layers, {node: names[node] for node in layers})
        kept = declined | kept


def _is_float_product(node: Node) -> bool:
    return isinstance(node.op, PRODUCTS) and all(map(is_float, (*node.operands, *node.results)))


def _is_float_step(node: Node) -> bool:
    return type(node.op) in STEPS and len(node.results) == 1 and is_float(node.result)


def _fill(
    graph: MixedGraph,
    function: Function,
    profile: Profile,
    kept: Mapping[Node, str],
    takes_group: Callable[[Node], bool] | None,
) -> dict[Node, Layer | str]:
    layers: dict[Node, Layer | str] = {}
    swallowed = set[Node]()
    for node in function.nodes:
        if node in swallowed:
            continue
        held = None
        with graph.standing_for(node):
            if (
                takes_group
                and node not in kept
                and (group := write_group(graph, node, takes_group))
            ):
                swallowed.update(group.tail.nodes)
                if _is_float_product(node):
                    layers[node] = Layer(graph.held[group.tail.last], group.inputs)
                continue
            if _is_float_product(node):
                is_known = graph.keys[node.result] in profile.histograms
                if not is_known and weights_side(node) is not None:
                    where = node.location or node
                    raise XlapyError(f"the profile is of another model: it lacks the layer {where}")
                objection = kept.get(node) or _objection(graph, node)
                layer = layers[node] = objection or quantize_product(graph, node)
                held = layer.result if isinstance(layer, Layer) else None
            elif node not in kept and _is_float_step(node) and graph.has_range(node.result):
                held = STEPS[type(node.op)](graph, node)
        if held is None:
            graph.keep(node)
        else:
            graph.held[node.result] = held
        for region in node.op.regions:
            inner = filter(_is_float_product, region.walk())
            layers.update(dict.fromkeys(inner, f"it is inside a {node.op.name}"))
    return layers


def _objection(graph: MixedGraph, node: Node) -> str | None:
    side = weights_side(node)
    if side == 0 and isinstance(node.op, ops.Convolution):
        return "its image is a constant"
    weights = None if side is None else known_array(node.operands[side])
    if weights is not None and not np.isfinite(weights).all():
        return "its weights are not finite"
    computed = [each for index, each in enumerate(node.operands) if index != side]
    if not all(map(graph.has_range, (*computed, node.result))):
        return "its values are infinite, huge, or not in the profile"
    return None


def node_names(function: Function) -> dict[Node, str]:
    """The name in the model's file, or else the op and its number among those of its kind."""
    names, counts = {}, Counter[str]()
    for node in function.walk():
        given = node.location.name if node.location else ""
        names[node] = given or f"{node.op.name}_{counts[node.op.name]}"
        counts[node.op.name] += 1
    return names


def matching_nodes(names: Mapping[Node, str], pattern: str) -> list[Node]:
    return [
        node
        for node, name in names.items()
        if pattern in (name, node.op.name) or fnmatchcase(name, pattern)
    ]


def requested_nodes(names: Mapping[Node, str], patterns: tuple[str, ...]) -> list[Node]:
    chosen = []
    for pattern in patterns:
        if not (matches := matching_nodes(names, pattern)):
            layers = [name for node, name in names.items() if isinstance(node.op, PRODUCTS)]
            hint = suggest(pattern, [*sorted({node.op.name for node in names}), *layers])
            raise XlapyError(f"no op or node matches {pattern!r}, to be kept in float: {hint}")
        chosen += matches
    return chosen
