"""A function that `Builder` made with open sizes, built again for the sizes of one trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from xlapy.errors import XlapyError
from xlapy.importers.trace import current_trace
from xlapy.ir import Builder, Function, Op, Type, formulas, ops
from xlapy.ir.formulas import RELATIONS, Formula
from xlapy.ir.ops.sizes import SizeValue, map_sizes, open_sizes_in
from xlapy.ir.sizes import Size, maximum, minimum
from xlapy.passes.rebuild import map_regions

#: `formulas.OPERATIONS`, for operands that may be open.
SIZE_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "min": minimum,
    "max": maximum,
}


def with_sizes(function: Function, types: Sequence[Type]) -> Function:
    declared, given = (_axes(each) for each in (function.parameter_types, types))
    symbols = open_sizes_in(function.parameter_types)[0].symbols
    values: dict[int, int] = {}
    for old, new in zip(declared, given):
        if type(old) is Size and old.formula == formulas.atom(number := old.formula[0][0][0]):
            values.setdefault(number, new)

    def evaluate(formula: Formula) -> int:
        for number in symbols.closure([formula]):
            if number not in values and (definition := symbols.atoms[number].definition):
                operands = [formulas.evaluate(each, values) for each in definition[1:]]
                values[number] = SIZE_OPERATIONS[definition[0]](*operands)
        return formulas.evaluate(formula, values)

    def explain(formula: Formula) -> str:
        names = {symbols.atoms[x].name: values[x] for x in sorted(symbols.symbols_of(formula))}
        return " and ".join(f"{name} is {value}" for name, value in names.items())

    for old, new in zip(declared, given):
        if type(old) is Size and evaluate(old.formula) != new:
            size = symbols.spell(old.formula)
            raise XlapyError(f"an axis of size {size} has {new}, but {explain(old.formula)}")
    for formula, relation in symbols.guards:
        left = tuple(each for each in formula if each[1] > 0)
        right = formulas.add(left, formula, -1)
        if not RELATIONS[relation](evaluate(left), evaluate(right)):
            rule = f"{symbols.spell(left)} {relation} {symbols.spell(right)}"
            raise XlapyError(f"the model was built for {rule}, but {explain(formula)}")
    return _rebuilt(function, partial(map_sizes, change=lambda size: evaluate(size.formula)))


def _axes(types: Sequence[Type]) -> list[int]:
    return [size for type_ in types for size in getattr(type_, "shape", ())]


def _rebuilt(function: Function, resized: Callable[[Op], Any]) -> Function:
    build, symbols = Builder(function.name), current_trace().symbols
    values = {}
    for parameter in function.parameters:
        build.location, op = parameter.node.location, resized(parameter.op)
        values[parameter] = build.parameter(op.type, op.label)
    for node in function.nodes:
        build.location = node.location
        symbols.move_to(node.location or node.op.name)
        op = map_regions(resized(node.op), lambda region: _rebuilt(region, resized))
        if isinstance(op, SizeValue) and not open_sizes_in(op):
            op = ops.Constant(op.evaluate())
        values.update(zip(node.results, build.apply_all(op, *[values[x] for x in node.operands])))
    return build.finish(*[values[result] for result in function.results])
