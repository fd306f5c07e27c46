"""Checks `Extents` that come from a file. A fault is a `ValueError`, or Python's own error."""

from __future__ import annotations

from collections.abc import Iterable

from xlapy.compiler.program import CompiledProgram
from xlapy.ir import I32, TensorType, Type
from xlapy.ir.formulas import OPERATIONS, RELATIONS, Formula
from xlapy.passes.padding.extents import Extents


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _check_formulas(formulas: Iterable[Formula], known: set[int]) -> None:
    for formula in formulas:
        for term, scale in formula:
            _require(type(scale) is int and known.issuperset(term), "a formula has an unknown part")


def check_extents(extents: Extents, input_count: int) -> None:
    types = extents.types
    are_types = len(types) == input_count and all(isinstance(each, Type) for each in types)
    _require(are_types, "its inputs are not the model's")
    for index, axis in extents.places:
        is_axis = min(index, axis) >= 0 and axis < getattr(types[index], "rank", 0)
        _require(is_axis, f"input {index} has no axis {axis}")
    for index, value in extents.values.items():
        is_whole = value.nbytes == getattr(types[index], "nbytes", None)
        _require(is_whole, f"the value of input {index} has another size")
    known = {*extents.places.values(), *extents.measures.values()}
    for number, (operation, left, right) in extents.steps:
        _require(operation in OPERATIONS, f"there is no operation {operation!r}")
        _check_formulas((left, right), known)
        known.add(number)
    for formula, relation in extents.guards:
        _require(relation in RELATIONS, f"there is no relation {relation!r}")
        _check_formulas([formula], known)
    _check_formulas([*extents.lengths, *[x for y in extents.shapes.values() for x in y]], known)


def check_program(program: CompiledProgram, input_count: int) -> None:
    """Its code reads and writes as much as its own types say, so the extents must agree."""
    if (extents := program.extents) is None:
        return
    check_extents(extents, input_count)
    expected = (*extents.types, *[TensorType((), I32)] * len(extents.lengths))
    _require(program.parameter_types == expected, "its capacities are not those of its code")
    results = program.result_types[: len(program.result_types) - len(extents.measures)]
    _require(len(extents.measures) <= len(program.result_types), "it measures too many sizes")
    for index, shape in extents.shapes.items():
        is_alike = index >= 0 and len(shape) == getattr(results[index], "rank", None)
        _require(is_alike, f"output {index} has another rank")
    for source, target in extents.appends.items():
        _require(extents.types[source] == results[target], f"output {target} cannot hold its input")
