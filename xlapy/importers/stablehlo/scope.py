"""Walks the blocks of a syntax tree, building one closed function for each."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial

from attrs import define, evolve, field

from xlapy.errors import LimitError, UnsupportedError, XlapyError
from xlapy.importers.stablehlo import bounded, quantized
from xlapy.importers.stablehlo.carried import Carried
from xlapy.importers.stablehlo.site import Converter, Site
from xlapy.importers.trace import NeedsValueError
from xlapy.importers.tracing.frame import Frame
from xlapy.ir import Builder, Function, TensorType, Type, Value, ops
from xlapy.ir.ops.sizes import DataSize, open_sizes_in
from xlapy.ir.sizes import Size, is_open, settled
from xlapy.passes.inlining import MAX_INLINED_NODES
from xlapy.text.limits import check_size
from xlapy.text.syntax import (
    Block,
    BoundedTensorType,
    DeclaredType,
    Operation,
    Source,
    SourceFunction,
    Variable,
    admits,
    callees,
    located,
    stored_type,
)

#: A region gets its own copy of a captured constant up to this size, and is passed larger ones.
MAX_COPIED_ELEMENTS = 16
#: The ops and custom calls that read numbers from their operands when the graph is built.
_SIZED_OP = re.compile(
    r"stablehlo\.(dynamic_(?!slice|update_slice)\w+|real_dynamic_slice|set_dimension_size|rng)"
    r"|shape_assertion"
)


@define
class Translator:
    """What the scopes of one specialisation share."""

    source: Source
    converter_for: Callable[[str], Converter]
    #: Whether a `case` with a known index keeps only that branch. Others may not fit the shapes.
    folds_branches: bool
    #: The functions that need nothing of their callers, by name and argument types.
    instances: dict[tuple[str, tuple[Type, ...]], Function] = field(factory=dict)
    #: How many ops have been converted inside calls that were inlined.
    inlined: int = 0
    _reads_sizes: dict[Block, bool] = field(factory=dict)

    def reads_sizes(self, block: Block) -> bool:
        """Whether what it becomes may depend on the values that it is given."""
        if block not in self._reads_sizes:
            self._reads_sizes[block] = any(map(self._op_reads_sizes, block.operations))
        return self._reads_sizes[block]

    def _op_reads_sizes(self, op: Operation) -> bool:
        name = op.attributes.get("call_target_name", op.name)
        if _SIZED_OP.fullmatch(str(name)) or "indices_of_shape_operands" in op.attributes:
            return True
        if self.folds_branches and op.name in ("stablehlo.case", "stablehlo.if"):
            return True
        inner = (*op.regions, *[each.body for each in callees(self.source, op)])
        return any(map(self.reads_sizes, inner))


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
        self._check_types("argument", declared, arguments, "the function or region")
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
            self._check_types("result", function.result_types, results, f"@{function.name}")
        except XlapyError as error:
            raise located(error, function.body.operations[-1].location) from None
        return results

    def _convert(self, op: Operation) -> None:
        name = self.translator.source.origin_names.get(op.origin)
        self.build.location = evolve(op.location, name=name) if name else op.location
        self.frame.trace.symbols.move_to(self.build.location)
        operands = [self.values[operand] for operand in op.operands]
        site, converter = Site(self, op), self.translator.converter_for(op.name)
        if self.translator.source.has_bounds:
            site, operands = bounded.with_real_sizes(site, operands)
        if quantized.is_quantized(site):
            converted = quantized.convert(site, operands, partial(run_converter, converter))
        else:
            converted = run_converter(converter, site, operands)
        self._check_types("result", [result.type for result in op.results], converted, op.name)
        self.values.update(zip(op.results, converted))

    def needs_caller(self, callee: SourceFunction, arguments: Sequence[Value]) -> bool:
        """Whether it has to do with sizes, so that it cannot be built once for all its calls."""
        if open_sizes_in(tuple(each.any_type for each in arguments)):
            return True
        # Arithmetic on sizes is a function of scalars, and is best seen whole.
        is_arithmetic = bool(self.frame.trace.symbols.atoms) and all(
            isinstance(each, TensorType) and not each.shape and not each.element.is_float
            for each in callee.result_types
        )
        return is_arithmetic or self.translator.reads_sizes(callee.body)

    def call(self, callee: SourceFunction, arguments: Sequence[Value]) -> Sequence[Value]:
        """One that needs its caller is inlined, so that the two share their sizes."""
        if not self.needs_caller(callee, arguments):
            return self.build.apply_all(ops.Call(self.instantiate(callee, arguments)), *arguments)
        self.translator.inlined += len(callee.body.operations)
        if self.translator.inlined > MAX_INLINED_NODES:
            raise LimitError(f"with calls inlined, there are over {MAX_INLINED_NODES:,} ops")
        return self.function_body(callee, arguments)

    def instantiate(self, callee: SourceFunction, arguments: Sequence[Value]) -> Function:
        """`callee` for these arguments, built once for all calls that it is right for."""
        if self.needs_caller(callee, arguments):
            inner = self._enter(callee.name, arguments, range(len(arguments)))
            with inner.frame.region():
                results = inner.function_body(callee, inner.build.parameters)
            return with_outer_sizes(inner.build.finish(*results))
        key, instances = (
            (callee.name, tuple([x.any_type for x in arguments])),
            self.translator.instances,
        )
        if key not in instances:
            inner = self._enter(callee.name, arguments, ())
            instances[key] = inner.build.finish(
                *inner.function_body(callee, inner.build.parameters)
            )
        return instances[key]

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
        carried: Carried = Carried(),  # noqa: B008
    ) -> Function:
        """A function of (*state, *captures). State at `unchanging` keeps its first value.

        The state is packed as `carried` says. The results are not.
        """
        operands = [*state, *[self.values[variable] for variable in captures]]
        inner = self._enter("region", operands, [*unchanging, *range(len(state), len(operands))])
        parameters = inner.build.parameters
        inner.values.update(zip(captures, parameters[len(state) :]))
        for variable in block.captures:
            if variable not in inner.values:
                inner.values[variable] = inner._copy(self.values[variable])
        with inner.frame.region():
            arguments = carried.unpack(inner.frame, parameters[: len(state)])
            return inner.build.finish(*inner.inline(block, arguments))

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

    def _check_types(
        self, role: str, declared: Sequence[DeclaredType], values: Sequence[Value], owner: str
    ) -> None:
        if len(declared) != len(values):
            raise XlapyError(
                f"{owner} declares {len(declared)} {role}(s), but there are {len(values)}"
            )
        for index, (expected, value) in enumerate(zip(declared, values)):
            actual = value.any_type
            if self.translator.source.has_bounds and _is_within(actual, expected):
                continue
            if not isinstance(expected, Type) or expected != actual:
                if not admits(expected, actual):
                    problem = f"is declared as {expected}, but its type is {actual}"
                    raise XlapyError(f"{role} {index} of {owner} {problem}")
                check_size(actual)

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


def _is_within(actual: Type, declared: DeclaredType) -> bool:
    """XLA may write the bound of an open size as if it were the size."""
    if not isinstance(actual, TensorType) or not isinstance(
        declared, TensorType | BoundedTensorType
    ):
        return False
    shape = declared.shape or ()
    if (actual.rank, actual.element) != (len(shape), declared.element):
        return False
    return all(
        n is None or (size <= n if is_open(size) else size == n)
        for n, size in zip(shape, actual.shape)
    )


def is_read_inside(region: Function, size: int) -> bool:
    """Whether it comes from data that the region reads, so that it means nothing outside."""
    read = {node.op.symbol for node in region.nodes if isinstance(node.op, DataSize)}
    size = settled(size)
    return type(size) is Size and not read.isdisjoint(size.symbols.symbols_of(size.formula))


def with_outer_sizes(region: Function) -> Function:
    if any(is_read_inside(region, size) for size in open_sizes_in(region.result_types)):
        problem = "a result's size comes from data inside its region, and has no bound"
        raise UnsupportedError(problem)
    return region
