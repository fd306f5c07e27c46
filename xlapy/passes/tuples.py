"""Replaces each tuple by the tensors and tokens in it."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from attrs import evolve

from xlapy.ir import Builder, Function, Node, TupleType, Type, Value, ops
from xlapy.passes.rebuild import innermost_first, map_regions


def leaf_types(types: Iterable[Type]) -> tuple[Type, ...]:
    """The tensors and tokens among `types` and inside their tuples, from left to right."""
    leaves, pending = [], list(types)[::-1]
    while pending:
        type_ = pending.pop()
        if isinstance(type_, TupleType):
            pending.extend(reversed(type_.members))
        else:
            leaves.append(type_)
    return tuple(leaves)


def leaf_names(name: str, type_: Type) -> list[str]:
    """For each of its `leaf_types`: the members of a tuple `t` are `t.0`, `t.1` and so on."""
    if not name or not isinstance(type_, TupleType):
        return [name] * len(leaf_types([type_]))
    return [x for at, each in enumerate(type_.members) for x in leaf_names(f"{name}.{at}", each)]


def flatten_tuples(function: Function) -> Function:
    """A tuple parameter or result becomes its leaves too, in `function` and in its regions."""
    regions = (region for node in function.walk() for region in node.op.regions)
    if not any(map(_has_tuples, (function, *regions))):
        return function
    finished: dict[int, Function] = {}
    for each in innermost_first(function):
        finished[id(each)] = _flatten_body(each, finished)
    return finished[id(function)]


def _has_tuples(function: Function) -> bool:
    values = (*function.parameters, *(value for node in function.nodes for value in node.results))
    return any(isinstance(value.any_type, TupleType) for value in values)


def _flatten_body(function: Function, finished: dict[int, Function]) -> Function:
    build = Builder(function.name)
    leaves: dict[Value, list[Value]] = {}
    for parameter in function.parameters:
        if isinstance(parameter.any_type, TupleType):
            label = parameter.op.label if isinstance(parameter.op, ops.Placeholder) else ""
            types, labels = leaf_types([parameter.any_type]), leaf_names(label, parameter.any_type)
            leaves[parameter] = list(map(build.parameter, types, labels))
        else:
            leaves[parameter] = [parameter]
            build.parameters.append(parameter)
    for node in function.nodes:
        build.location = node.location
        operands = [leaf for operand in node.operands for leaf in leaves[operand]]
        results = iter(_flat_results(node, operands, build, finished))
        for result in node.results:
            leaves[result] = list(islice(results, len(leaf_types([result.any_type]))))
    return build.finish(*[leaf for result in function.results for leaf in leaves[result]])


def _flat_results(
    node: Node, operands: list[Value], build: Builder, finished: dict[int, Function]
) -> Iterable[Value]:
    op = map_regions(node.op, lambda region: finished[id(region)])
    if isinstance(op, ops.Tuple):
        return operands
    if isinstance(op, ops.GetTupleElement):
        (whole,) = node.operand_types
        assert isinstance(whole, TupleType)
        return operands[len(leaf_types(whole.members[: op.index])) :]
    if isinstance(op, ops.CustomCall):
        op = evolve(op, result_types=leaf_types(op.result_types))
    return build.apply_all(op, *operands)
