"""What can be checked before any size is known: names, types, returns, recursion and limits."""

from __future__ import annotations

from functools import cache

from xlapy.errors import LimitError, UnsupportedError, XlapyError
from xlapy.importers.stablehlo.catalog import converter_for
from xlapy.ir import Location, Type
from xlapy.text.limits import MAX_NESTING, MAX_OPERATIONS, check_size
from xlapy.text.syntax import (
    Block,
    DeclaredType,
    Foreign,
    OpenTupleType,
    Source,
    SourceFunction,
    callees,
    located,
    stored_type,
)

_RETURNS = ("func.return", "stablehlo.return", "sdy.return")


def validate(source: Source, entry: SourceFunction) -> None:
    """Check `entry` and all that it calls. Later walks rely on this to be finite and shallow."""
    _Validator(source).function(entry, 0)


def _check_type(type_: DeclaredType) -> None:
    type_ = stored_type(type_)
    if isinstance(type_, Foreign):
        if "!quant." in type_.text:
            raise UnsupportedError(f"quantized types must be uniform, per tensor or axis: {type_}")
        raise UnsupportedError(f"the type {type_} is not supported")
    if isinstance(type_, OpenTupleType):
        for member in type_.members:
            _check_type(member)
    elif isinstance(type_, Type):
        check_size(type_)


class _Validator:
    """Each walk gives the height of the nesting below it, and its size once calls are inlined."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.finished: dict[str, tuple[int, int]] = {}
        self.active: list[str] = []
        self.check_type = cache(_check_type)

    def function(self, function: SourceFunction, depth: int) -> tuple[int, int]:
        name = function.name
        if name in self.active:
            cycle = " calls ".join(f"@{each}" for each in self.active[self.active.index(name) :])
            raise UnsupportedError(f"recursion is not supported: {cycle} calls @{name}")
        if name not in self.finished:
            self.active.append(name)
            self.finished[name] = self.block(function.body, depth, function.location)
            self.active.pop()
        _check_depth(depth + self.finished[name][0])
        return self.finished[name]

    def block(self, block: Block, depth: int, location: Location) -> tuple[int, int]:
        height = size = 0
        try:
            _check_depth(depth + 1)
            for argument in block.arguments:
                self.check_type(argument.type)
            if not block.operations or block.operations[-1].name not in _RETURNS:
                raise XlapyError("a function or region must end with a return")
            for op in block.operations[:-1]:
                location = op.location
                if op.name in _RETURNS:
                    raise XlapyError("a return must be the last op of its function or region")
                converter_for(op.name)
                for result in op.results:
                    self.check_type(result.type)
                inner = [self.block(region, depth + 1, location) for region in op.regions]
                inner += [self.function(each, depth + 1) for each in callees(self.source, op)]
                height = max([height, *(each for each, _ in inner)])
                size += 1 + sum(each for _, each in inner)
                if size > MAX_OPERATIONS:
                    raise LimitError(f"with calls inlined, there are over {MAX_OPERATIONS:,} ops")
        except XlapyError as error:
            raise located(error, location) from None
        return height + 1, size


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"calls and regions nest more than {MAX_NESTING} deep")
