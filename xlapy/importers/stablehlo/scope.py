"""Walks the blocks of a syntax tree, building one closed function for each."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial

import numpy as np
from attrs import define, evolve, field

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.stablehlo import quantized
from xlapy.importers.stablehlo.site import Converter, Site
from xlapy.importers.trace import NeedsValueError
from xlapy.importers.tracing.frame import Frame
from xlapy.ir import Array, Builder, Function, Type, Value, ops
from xlapy.text.limits import check_size
from xlapy.text.syntax import (
    Block,
    DeclaredType,
    Operation,
    Source,
    SourceFunction,
    Variable,
    admits,
    located,
    stored_type,
)

#: A region gets its own copy of a captured constant up to this size, and is passed larger ones.
MAX_COPIED_ELEMENTS = 16


@define
class _Instance:
    """A function as built for some argument types, and the argument values that this relied on."""

    function: Function
    assumptions: dict[int, Array | None]


@define
class Translator:
    """What the scopes of one specialisation share."""

    source: Source
    converter_for: Callable[[str], Converter]
    #: Whether a `case` with a known index keeps only that branch. Others may not fit the shapes.
    folds_branches: bool
    instances: dict[tuple[str, str], list[_Instance]] = field(factory=dict)


class Scope:
    """One function under construction."""

    def __init__(self, translator: Translator, name: str) -> None:
        self.translator = translator
        self.build = Builder(name)
        self.frame = Frame(self.build)
        self.values: dict[Variable, Value] = {}

    def inline(self, block: Block, arguments: Sequence[Value]) -> list[Value]:
        """Add the ops of `block` here, and give what it returns."""
        declared = [argument.type for argument in block.arguments]
        _check_types("argument", declared, arguments, "the function or region")
        self.values.update(zip(block.arguments, arguments))
        outer_location = self.build.location
        for op in block.operations[:-1]:
            try:
                self._convert(op)
            except NeedsValueError:
                raise
            except XlapyError as error:
                placed = located(error, op.location)
                raise placed from (error.__cause__ if placed is error else error)
        self.build.location = outer_location
        return [self.values[operand] for operand in block.operations[-1].operands]

    def function_body(self, function: SourceFunction, arguments: Sequence[Value]) -> list[Value]:
        results = self.inline(function.body, arguments)
        try:
            _check_types("result", function.result_types, results, f"@{function.name}")
        except XlapyError as error:
            raise located(error, function.body.operations[-1].location) from None
        return results

    def _convert(self, op: Operation) -> None:
        name = self.translator.source.origin_names.get(op.origin)
        self.build.location = evolve(op.location, name=name) if name else op.location
        self.frame.trace.symbols.move_to(self.build.location)
        operands = [self.values[operand] for operand in op.operands]
        site, converter = Site(self, op), self.translator.converter_for(op.name)
        if quantized.is_quantized(site):
            converted = quantized.convert(site, operands, partial(run_converter, converter))
        else:
            converted = run_converter(converter, site, operands)
        _check_types("result", [result.type for result in op.results], converted, op.name)
        self.values.update(zip(op.results, converted))

    def instantiate(self, callee: SourceFunction, arguments: Sequence[Value]) -> Function:
        """`callee` for these arguments, built once for all calls that it is right for."""
        types = tuple([argument.any_type for argument in arguments])
        instances = self.translator.instances.setdefault((callee.name, repr(types)), [])
        for instance in (
            () if self.frame.trace.symbols.atoms or self.frame.trace.compiled_in else instances
        ):
            assumed = instance.assumptions.items()
            if all(_same(self.frame.folded(arguments[index]), value) for index, value in assumed):
                return instance.function
        inner = self._enter(callee.name, arguments, range(len(arguments)))
        parameters, asked = inner.build.parameters, inner.frame.values
        function = inner.build.finish(*inner.function_body(callee, parameters))
        assumptions = {
            index: inner.frame.folded(each)
            for index, each in enumerate(parameters)
            if each in asked
        }
        instances.append(_Instance(function, assumptions))
        return function

    def scalar_function(self, callee: SourceFunction) -> Function:
        inner = self._with_declared_parameters(callee.body, callee.name)
        return inner.build.finish(*inner.function_body(callee, inner.build.parameters))

    def scalar_region(self, block: Block) -> Function:
        """The body of a reduce, sort or the like, which can capture only constants."""
        inner = self._with_declared_parameters(block, "region")
        for variable in block.captures:
            array = self.frame.folded(self.values[variable])
            if array is None:
                raise UnsupportedError("its region uses an outside value that is not a constant")
            inner.values[variable] = inner.build.constant(array)
        return inner.build.finish(*inner.inline(block, inner.build.parameters))

    def passed_captures(self, blocks: Sequence[Block]) -> list[Variable]:
        """What `blocks` use from outside, other than the constants that they get a copy of."""
        captures = dict.fromkeys(variable for block in blocks for variable in block.captures)
        return [variable for variable in captures if not _is_copied(self.values[variable])]

    def control_region(
        self,
        block: Block,
        state: Sequence[Value],
        captures: Sequence[Variable],
        unchanging: Collection[int] = (),
    ) -> Function:
        """A function of (*state, *captures). State at `unchanging` keeps its first value."""
        operands = [*state, *[self.values[variable] for variable in captures]]
        inner = self._enter("region", operands, [*unchanging, *range(len(state), len(operands))])
        parameters = inner.build.parameters
        inner.values.update(zip(captures, parameters[len(state) :]))
        for variable in block.captures:
            if variable not in inner.values:
                inner.values[variable] = inner._copy(self.values[variable])
        with inner.frame.region():
            return inner.build.finish(*inner.inline(block, parameters[: len(state)]))

    def _enter(self, name: str, operands: Sequence[Value], bound: Collection[int]) -> Scope:
        inner = Scope(self.translator, name)
        inner.build.location = self.build.location
        parameters = [inner.build.parameter(operand.any_type) for operand in operands]
        inner.frame.bindings = {parameters[i]: (self.frame, operands[i]) for i in bound}
        return inner

    def _with_declared_parameters(self, block: Block, name: str) -> Scope:
        inner = self._enter(name, (), ())
        for argument in block.arguments:
            if not isinstance(type_ := stored_type(argument.type), Type):
                raise XlapyError(
                    f"the arguments of its region must be scalars, not {argument.type}"
                )
            inner.build.parameter(type_)
        return inner

    def _copy(self, value: Value) -> Value:
        return self.build.apply(value.op, *map(self._copy, value.operands))


def run_converter(converter: Converter, site: Site, operands: Sequence[Value]) -> Sequence[Value]:
    fixed, takes_more = _operand_count(converter)
    if len(operands) < fixed or (len(operands) > fixed and not takes_more):
        wanted = f"at least {fixed}" if takes_more else fixed
        raise XlapyError(f"{site.op.name} takes {wanted} operand(s), not {len(operands)}")
    converted = converter(site, *operands)
    return (converted,) if isinstance(converted, Value) else converted


@cache
def _operand_count(converter: Converter) -> tuple[int, bool]:
    kinds = [parameter.kind for parameter in inspect.signature(converter).parameters.values()]
    fixed = kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) - 1
    return fixed, inspect.Parameter.VAR_POSITIONAL in kinds


def _is_copied(value: Value) -> bool:
    source = value.operands[0] if isinstance(value.op, ops.BroadcastInDim) else value
    return isinstance(source.op, ops.Constant) and source.type.size <= MAX_COPIED_ELEMENTS


def _same(left: Array | None, right: Array | None) -> bool:
    if left is None or right is None:
        return left is right
    return np.asarray(left).tobytes() == np.asarray(right).tobytes()


def _check_types(
    role: str, declared: Sequence[DeclaredType], values: Sequence[Value], owner: str
) -> None:
    if len(declared) != len(values):
        raise XlapyError(f"{owner} declares {len(declared)} {role}(s), but there are {len(values)}")
    for index, (expected, value) in enumerate(zip(declared, values)):
        actual = value.any_type
        if not isinstance(expected, Type) or expected != actual:
            if not admits(expected, actual):
                problem = f"is declared as {expected}, but its type is {actual}"
                raise XlapyError(f"{role} {index} of {owner} {problem}")
            check_size(actual)
