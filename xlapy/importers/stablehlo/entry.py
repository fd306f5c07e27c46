"""Makes a `Model` of one function of a parsed file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from attrs import evolve, frozen

from xlapy.errors import XlapyError
from xlapy.importers.model import Input, Model, Signature
from xlapy.importers.stablehlo.bounded import bounded_axes
from xlapy.importers.stablehlo.catalog import converter_for
from xlapy.importers.stablehlo.scope import Scope, Translator
from xlapy.importers.stablehlo.validation import validate
from xlapy.importers.trace import NeedsValueError
from xlapy.ir import Array, Location, Module, TensorType, Type, Value, ops
from xlapy.ir.sizes import example
from xlapy.text.spelling import FORMAT_VERSION
from xlapy.text.syntax import (
    OpenTensorType,
    Source,
    SourceError,
    SourceFunction,
    SourceUnsupportedError,
    Symbol,
    Variable,
    located,
    stored_type,
)

_SPECIFICATIONS = "polymorphic shapes specifications: "
_PLATFORM_INDEX = "_platform_index"
#: jax.export lowers for at most cpu, cuda, rocm and tpu.
_PLATFORM_COUNT = 4


def model_from_source(source: Source, entry: str | None = None) -> Model:
    """`entry` defaults to `main`, or else to the only public function."""
    function = _entry_function(source, entry)
    _check_module(source, function.location)
    validate(source, function)
    arguments = function.body.arguments
    platform = next(
        (
            index
            for index, argument in enumerate(arguments)
            if _argument_attribute(function, index, "jax.global_constant") == _PLATFORM_INDEX
            and isinstance(argument.type, TensorType)
        ),
        None,
    )
    names, dimensions = _argument_names(source, function), _dimension_names(function)
    inputs = tuple(
        Input(
            names[index], stored_type(argument.type), dimension_names=dimensions.get(argument, ())
        )
        for index, argument in enumerate(arguments)
        if index != platform
    )
    outputs = tuple(map(stored_type, function.result_types))
    signature = Signature(inputs, outputs, _result_names(function))
    model = Model(source.name, signature, _Entry(source, function, signature, platform).specialize)
    # With nothing open there is one module, and building it now reports type errors at once.
    if not signature.has_open_types:
        with suppress(NeedsValueError):
            trace = model.trace(model.request())
            if not trace.symbols.from_data:
                return Model.from_module(evolve(trace.module, output_names=signature.output_names))
    return model.with_static_inputs_found()


@frozen
class _Entry:
    source: Source
    function: SourceFunction
    signature: Signature
    #: The argument by which a jax.export module for several platforms picks its code.
    platform_argument: int | None

    def specialize(self, types: tuple[Type, ...], values: Mapping[int, Array]) -> Module:
        """The platforms differ only in their custom calls, so take the first that has none."""
        modules = []
        for platform in range(1 if self.platform_argument is None else _PLATFORM_COUNT):
            modules.append(self._build(types, values, platform))
            if not any(isinstance(node.op, ops.CustomCall) for node in modules[-1].main.walk()):
                return modules[-1]
        return modules[0]

    def _build(self, types: tuple[Type, ...], values: Mapping[int, Array], platform: int) -> Module:
        folds_branches = self.signature.has_open_types or self.platform_argument is not None
        scope = Scope(Translator(self.source, converter_for, folds_branches), self.function.name)
        build = scope.build
        build.location = self.function.location
        arguments = [build.parameter(t, each.name) for t, each in zip(types, self.signature.inputs)]
        scope.frame.inputs = {value: index for index, value in enumerate(arguments)}
        try:
            if self.platform_argument is not None:
                index_type = self.function.body.arguments[self.platform_argument].type
                assert isinstance(index_type, TensorType)
                arguments.insert(self.platform_argument, build.full(index_type, platform))
            self._check_bounds(arguments)
            results = scope.function_body(self.function, arguments)
        except NeedsValueError:
            raise
        except XlapyError as error:
            raise located(error, self.function.location) from error.__cause__
        return Module(build.finish(*results), self.source.name)

    def _check_bounds(self, arguments: Sequence[Value]) -> None:
        for index, (declared, value) in enumerate(zip(self.function.body.arguments, arguments)):
            for axis, bound in bounded_axes(declared.type).items():
                if (size := value.shape[axis]) > bound:
                    problem = f"has size {example(size)}, but its bound is {bound}"
                    raise XlapyError(f"axis {axis} of input {index} {problem}")


def _dimension_names(function: SourceFunction) -> dict[Variable, tuple[str, ...]]:
    """jax.export keeps them only in its assertions' messages, which list each open shape."""
    messages = (op.attributes.get("error_message") for op in function.body.operations)
    message = next((x for x in messages if isinstance(x, str) and _SPECIFICATIONS in x), "")
    shapes: list[list[str]] = []
    for listed in message.partition(_SPECIFICATIONS)[2].split(".shape = (")[1:]:
        shapes.append([""])
        depth = 0
        for letter in listed:
            depth += (letter == "(") - (letter == ")")
            if depth < 0:
                break
            if letter == "," and not depth:
                shapes[-1].append("")
            else:
                shapes[-1][-1] += letter
    arguments = [x for x in function.body.arguments if isinstance(x.type, OpenTensorType)]
    sizes = [getattr(each.type, "shape", None) or () for each in arguments]
    written = [[name.strip() for name in shape if name.strip()] for shape in shapes]
    if list(map(len, written)) != list(map(len, sizes)):
        return {}
    return {
        argument: tuple(name if size is None else "" for name, size in zip(names, shape))
        for argument, names, shape in zip(arguments, written, sizes)
    }


def _entry_function(source: Source, entry: str | None) -> SourceFunction:
    functions = source.functions
    if (entry or "main") in functions:
        return functions[entry or "main"]
    public = [f for f in functions.values() if f.attributes.get("sym_visibility") != "private"]
    if entry is None and len(public) == 1:
        return public[0]
    names = ", ".join(f"@{name}" for name in list(functions)[:10]) or "no function"
    problem = f"there is no @{entry or 'main'} to run; the module defines {names}"
    raise SourceError(Location(source.filename, 1, 1), problem)


def _check_module(source: Source, location: Location) -> None:
    version = source.attributes.get("xlapy.format_version", FORMAT_VERSION)
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        found = version if isinstance(version, int) else "unreadable"
        problem = f"the format version is {found}, and this xlapy reads up to {FORMAT_VERSION}"
        raise SourceUnsupportedError(location, f"{problem}: upgrade xlapy")


def _argument_attribute(function: SourceFunction, index: int, name: str) -> Any:
    table = function.attributes.get("arg_attrs")
    present = isinstance(table, tuple) and index < len(table) and isinstance(table[index], dict)
    return table[index].get(name) if present and table else None


def _result_names(function: SourceFunction) -> tuple[str, ...]:
    table = function.attributes.get("res_attrs")
    entries = table if isinstance(table, tuple) else ()
    names = [each.get("xlapy.name") for each in entries if isinstance(each, dict)]
    given = tuple(name for name in names if isinstance(name, str))
    return given if len(given) == len(function.result_types) else ()


def _argument_name(source: Source, function: SourceFunction, index: int) -> str:
    for attribute in ("xlapy.name", "jax.arg_info", "jax.global_constant"):
        if isinstance(name := _argument_attribute(function, index, attribute), str):
            return name
    return source.origin_names.get(function.body.arguments[index].origin, "")


def _argument_names(source: Source, function: SourceFunction) -> list[str]:
    """A name that several arguments share identifies none of them, and is dropped."""
    arguments = function.body.arguments
    names = {each: _argument_name(source, function, i) for i, each in enumerate(arguments)}
    # jax.export wraps the real function in a main that has lost the names.
    for op in function.body.operations:
        if op.attributes.get("callee") == Symbol("_wrapped_jax_export_main"):
            wrapped = source.functions.get("_wrapped_jax_export_main")
            for index, operand in enumerate(op.operands):
                if wrapped and index < len(wrapped.body.arguments) and names.get(operand) == "":
                    names[operand] = _argument_name(source, wrapped, index)
    counts = Counter(names.values())
    return [names[each] if counts[names[each]] == 1 else "" for each in arguments]
