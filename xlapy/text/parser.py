"""Reads a file of MLIR text into a syntax tree, resolving each use of a value to its definition."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from xlapy.ir import Array, Location
from xlapy.text.attribute_parser import ATTRIBUTE_NAME, AttributeParser
from xlapy.text.lifting import RESOURCE_HEADER
from xlapy.text.pretty import Parts, read_pretty
from xlapy.text.syntax import (
    Block,
    DeclaredType,
    Foreign,
    FunctionType,
    Operation,
    Source,
    SourceError,
    SourceFunction,
    Variable,
)

Argument: TypeAlias = tuple[str, Variable]

_VALUE_NAME = re.compile(r"%[\w$.-]+", re.ASCII)
_USE = re.compile(r"(%[\w$.-]+)(?:#([0-9]{1,9}))?", re.ASCII)
_BLOCK_LABEL = re.compile(r"\^[\w$.-]+")
_TYPE_ALIAS = re.compile(r"![\w$.-]+")
_SHORT_NAMES = {"module": "builtin.module", "return": "func.return", "call": "func.call"}
_OWN_DIALECTS = ("builtin.", "func.", "stablehlo.", "chlo.")


def parse_source(
    text: str,
    filename: str = "<text>",
    places: Mapping[str, Location] | None = None,
    lifted: Mapping[str, Array] | None = None,
) -> Source:
    """An op whose `loc` alias is in `places` has that location, not its own in the text."""
    return Parser(text, filename, places or {}, lifted or {}).file()


class Parser(AttributeParser):
    def __init__(
        self, text: str, filename: str, places: Mapping[str, Location], lifted: Mapping[str, Array]
    ) -> None:
        super().__init__(text, filename)
        self._places, self.lifted = places, lifted
        #: For each visible name: how many regions enclose its definition, and its values.
        self._visible: dict[str, tuple[int, tuple[Variable, ...]]] = {}
        #: For each open region, what it uses from outside.
        self._captures: list[dict[Variable, None]] = []
        self._blobs: dict[str, Array] = {}

    def file(self) -> Source:
        operations: list[Operation] = []
        while not self.at_end:
            if self.accept("{-#"):
                self.separated(self._metadata)
                self.expect("#-}")
            elif alias := self.match(ATTRIBUTE_NAME):
                self.expect("=")
                self._define_alias(alias[0])
            elif alias := self.match(_TYPE_ALIAS):
                self.expect("=")
                self.type_aliases[alias[0]] = self.type()
            else:
                operations.append(self._operation())
        attributes: dict[str, Any] = {}
        while len(operations) == 1 and operations[0].name == "builtin.module":
            attributes.update(operations[0].attributes)
            operations = [op for region in operations[0].regions for op in region.operations]
        resources = {
            resource: self._decode(self._blobs[resource.name], resource.type, position)
            for resource, position in self.resource_uses.items()
            if resource.name in self._blobs
        }
        name = attributes.get("sym_name")
        name = name if isinstance(name, str) else ""
        functions = _functions(operations)
        meshes = {
            str(op.attributes.get("sym_name")): mesh.text
            for op in operations
            if op.name == "sdy.mesh" and isinstance(mesh := op.attributes.get("mesh"), Foreign)
        }
        names = self.origin_names
        return Source(
            self.filename, name, attributes, functions, resources, names, meshes, self.has_bounds
        )

    def _define_alias(self, name: str) -> None:
        if self.sees("loc("):
            self.aliases[name] = origin = self.origin()
            if origin in self.origin_names:
                self.origin_names[name] = self.origin_names[origin]
        else:
            self.aliases[name] = self.attribute()

    def _metadata(self) -> None:
        key = self.name()
        self.expect(":")
        if self.sees("{"):
            with self.nested("attributes"):
                self.enclosed("{", self._metadata)
        elif self.sees('"0x'):
            self._blobs[key] = self.hex_string(skip=RESOURCE_HEADER)
        else:
            self.plain_value()

    def new_name(self) -> str:
        return self.read(_VALUE_NAME, "a value name such as %0")[0]

    def use(self) -> Variable:
        use = self.read(_USE, "a value such as %0")
        if use[1] not in self._visible:
            raise self.error(f"{use[1]} is not defined here", use.start())
        depth, variables = self._visible[use[1]]
        index = int(use[2] or 0)
        if index >= len(variables):
            raise self.error(f"{use[1]} has only {len(variables)} result(s)", use.start())
        for captures in self._captures[depth:]:
            captures[variables[index]] = None
        return variables[index]

    def _define(self, name: str, variables: Sequence[Variable], position: int) -> None:
        if name in self._visible:
            raise self.error(f"{name} is defined twice", position)
        self._visible[name] = len(self._captures), tuple(variables)

    def argument(self, attributes: list[dict[str, Any]] | None = None) -> Argument:
        name = self.new_name()
        self.expect(":")
        type_ = self.type()
        if attributes is not None:
            attributes.append(self.optional_dictionary())
        return name, Variable(type_, self.origin())

    def region(self, arguments: Sequence[Argument] = ()) -> Block:
        """A region of one block. Its arguments are given, or come from the block's label."""
        start, outer_count = self.position, len(self._visible)
        self.expect("{")
        if not arguments and self.match(_BLOCK_LABEL):
            arguments = self.enclosed("(", self.argument) if self.sees("(") else ()
            self.expect(":")
        self._captures.append({})
        for name, variable in arguments:
            self._define(name, (variable,), start)
        operations = []
        with self.nested("regions", uncounted=1):  # The module is no part of the program's depth.
            while not self.accept("}"):
                operations.append(self._operation())
        while len(self._visible) > outer_count:
            self._visible.popitem()
        variables = tuple(variable for _, variable in arguments)
        return Block(variables, tuple(operations), tuple(self._captures.pop()))

    def _result_group(self) -> tuple[str, int]:
        return self.new_name(), self.integer() if self.accept(":") else 1

    def _operation(self) -> Operation:
        start, location = self.position, self.location()
        groups = []
        if self.sees("%"):
            groups = self.separated(self._result_group)
            self.expect("=")
        op = self._generic() if self.sees('"') else self._pretty()
        self._check_operand_types(op, start)
        results = tuple([Variable(type_) for type_ in op.result_types])
        counts = [count for _, count in groups]
        if groups and (sum(counts) != len(results) or min(counts) < 1):
            problem = f"{op.name} has {len(results)} result(s), but {sum(counts)} are named"
            raise self.error(problem, start)
        first = 0
        for name, count in groups:
            self._define(name, results[first : first + count], start)
            first += count
        operands, regions = tuple(op.operands), tuple(op.regions)
        origin = self.origin()
        location = self._places.get(origin, location)
        return Operation(op.name, operands, results, op.attributes, regions, location, origin)

    def _check_operand_types(self, op: Parts, start: int) -> None:
        if op.operand_types is None:
            return
        if len(op.operand_types) != len(op.operands):
            counts = f"{len(op.operands)} operand(s) but {len(op.operand_types)} operand type(s)"
            raise self.error(f"{op.name} has {counts}", start)
        for index, (operand, type_) in enumerate(zip(op.operands, op.operand_types)):
            if operand.type is not type_ and operand.type != type_:
                problem = f"is declared as {type_}, but its value has type {operand.type}"
                raise self.error(f"operand {index} of {op.name} {problem}", start)

    def _generic(self) -> Parts:
        op = Parts(self.string(), self.enclosed("(", self.use))
        if self.accept("<"):
            op.attributes.update(self.dictionary())
            self.expect(">")
        if self.sees("("):
            op.regions = self.enclosed("(", self.region)
        op.attributes.update(self.optional_dictionary())
        self.expect(":")
        op.set_types(self.function_type())
        return op

    def _pretty(self) -> Parts:
        start, name = self.position, self.word("an operation or '}'")
        op = Parts(_SHORT_NAMES.get(name, name))
        try:
            if op.name == "builtin.module":
                self._module(op)
            elif op.name == "func.func":
                self._function(op)
            else:
                read_pretty(self, op)
        except SourceError:
            if op.name.startswith(_OWN_DIALECTS):
                raise
            raise self.error(f"unknown op {name[:80]!r}", start) from None
        return op

    def _module(self, op: Parts) -> None:
        if self.sees("@"):
            op.attributes["sym_name"] = self.symbol().name
        if self.accept_word("attributes"):
            op.attributes.update(self.dictionary())
        op.regions = [self.region()]

    def _function(self, op: Parts) -> None:
        result_attributes: list[dict[str, Any]] = []

        def result() -> DeclaredType:
            type_ = self.type()
            result_attributes.append(self.optional_dictionary())
            return type_

        def argument() -> Argument:
            if self.sees("%"):
                return self.argument(argument_attributes)
            return "", Variable(result())  # A declaration without a body gives types only.

        if not self.sees("@"):
            op.attributes["sym_visibility"] = self.word("a function name such as @main")
        op.attributes["sym_name"] = self.symbol().name
        argument_attributes: list[dict[str, Any]] = []
        arguments = self.enclosed("(", argument)
        results = []
        if self.accept("->"):
            results = self.enclosed("(", result) if self.sees("(") else [self.type()]
        if self.accept_word("attributes"):
            op.attributes.update(self.dictionary())
        inputs = tuple(variable.type for _, variable in arguments)
        op.attributes["function_type"] = FunctionType(inputs, tuple(results))
        op.attributes["arg_attrs"] = tuple(argument_attributes)
        op.attributes["res_attrs"] = tuple(result_attributes)
        if self.sees("{") and not self.sees("{-#"):
            op.regions = [self.region(arguments)]


def _functions(operations: Sequence[Operation]) -> dict[str, SourceFunction]:
    """The functions that have a body."""
    functions = {}
    for op in operations:
        if op.name == "sdy.mesh":
            continue
        if op.name != "func.func":
            raise SourceError(op.location, f"a module holds functions only, not {op.name}")
        name, type_ = op.attributes.get("sym_name"), op.attributes.get("function_type")
        if not isinstance(name, str) or not isinstance(type_, FunctionType):
            raise SourceError(op.location, "a function needs a sym_name and a function_type")
        if name in functions:
            raise SourceError(op.location, f"@{name} is defined twice")
        if not op.regions or not (op.regions[0].operations or op.regions[0].arguments):
            continue
        body = op.regions[0]
        if tuple(argument.type for argument in body.arguments) != type_.inputs:
            raise SourceError(op.location, f"the arguments of @{name} do not match its type")
        functions[name] = SourceFunction(name, body, type_.results, op.attributes, op.location)
    return functions
