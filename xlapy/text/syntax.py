"""The syntax tree of an MLIR file. Pretty and generic syntax give the same tree."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from attrs import field, frozen

from xlapy.errors import LimitError, UnsupportedError, XlapyError
from xlapy.ir import Array, ElementType, Location, QuantizedType, TensorType, TupleType, Type


class SourceError(XlapyError):
    """A syntax or type error, with its place in the text."""

    def __init__(self, location: Location, problem: str) -> None:
        super().__init__(location, problem)
        self.location = location
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.location}: {self.problem}"


class SourceUnsupportedError(SourceError, UnsupportedError):
    """Valid text that xlapy cannot run."""


class SourceLimitError(SourceError, LimitError):
    """Text that is past a limit of size or nesting."""


def located(error: XlapyError, location: Location) -> SourceError:
    """An error of the same kind that also says where, unless it already does."""
    if isinstance(error, SourceError):
        return error
    if isinstance(error, LimitError):
        return SourceLimitError(location, str(error))
    kind = SourceUnsupportedError if isinstance(error, UnsupportedError) else SourceError
    return kind(location, str(error))


@frozen(repr=False)
class OpenTensorType:
    """A tensor type in which some sizes are `None`, or whose whole shape is."""

    shape: tuple[int | None, ...] | None
    element: ElementType

    def __repr__(self) -> str:
        if self.shape is None:
            return f"{self.element}[...]"
        sizes = ("?" if size is None else str(size) for size in self.shape)
        return f"{self.element}[{','.join(sizes)}]"


@frozen(repr=False)
class BoundedTensorType(OpenTensorType):
    """An open type that also says how large its sizes may be."""

    #: For each axis, its size or its bound, or None if it has neither.
    bounds: tuple[int | None, ...]


@frozen(repr=False)
class QuantizedTensor:
    """A tensor of `!quant.uniform` elements. In the graph it has the type `stored`."""

    stored: TensorType | OpenTensorType
    quantized: QuantizedType

    def __repr__(self) -> str:
        return f"{self.stored} as {self.quantized}"


@frozen(repr=False)
class OpenTupleType:
    """A tuple with a member that is not a graph type."""

    members: tuple[DeclaredType, ...]

    def __repr__(self) -> str:
        return f"({', '.join(map(repr, self.members))})"


@frozen(repr=False)
class Foreign:
    """A type or attribute that xlapy gives no meaning to, kept as it was written."""

    text: str

    def __repr__(self) -> str:
        return self.text if len(self.text) < 100 else f"{self.text[:100]}..."


DeclaredType: TypeAlias = Type | OpenTensorType | OpenTupleType | QuantizedTensor | Foreign


def stored_type(declared: DeclaredType) -> DeclaredType:
    """The type with its integers in place of each quantized tensor, and with no bounds."""
    if isinstance(declared, OpenTupleType):
        members = tuple(map(stored_type, declared.members))
        closed = tuple(member for member in members if isinstance(member, Type))
        return TupleType(closed) if len(closed) == len(members) else OpenTupleType(members)
    if isinstance(declared, BoundedTensorType):
        return OpenTensorType(declared.shape, declared.element)
    return stored_type(declared.stored) if isinstance(declared, QuantizedTensor) else declared


def admits(declared: DeclaredType, actual: Type) -> bool:
    """Whether `actual` is `declared` with its open sizes filled in."""
    if isinstance(declared, QuantizedTensor):
        return admits(declared.stored, actual)
    if isinstance(declared, OpenTensorType):
        if not isinstance(actual, TensorType) or actual.element != declared.element:
            return False
        return declared.shape is None or (
            len(declared.shape) == actual.rank
            and all(
                size is None or size == given for size, given in zip(declared.shape, actual.shape)
            )
        )
    if isinstance(declared, OpenTupleType):
        return (
            isinstance(actual, TupleType)
            and len(actual.members) == len(declared.members)
            and all(map(admits, declared.members, actual.members))
        )
    return declared == actual


@frozen
class FunctionType:
    inputs: tuple[DeclaredType, ...]
    results: tuple[DeclaredType, ...]


@frozen
class Symbol:
    """A reference to a function: `@name`."""

    name: str


@frozen(eq=False)
class Dense:
    """A decoded `dense<...>`. If it gave one value for the whole tensor, `array` has rank 0."""

    type: TensorType
    array: Array


@frozen
class Resource:
    """A `dense_resource<...>`, whose data follows the module in the file."""

    type: TensorType
    name: str


#: Attribute values are bool, int, float, str (enum cases too), None (unit), tuples, dicts (the
#: members of `#stablehlo.gather<...>` too), element types, types and the classes above.
Attributes: TypeAlias = Mapping[str, Any]


@frozen(eq=False)
class Variable:
    """An SSA value. Every use of a name refers to the one object made by its definition."""

    type: DeclaredType
    #: The body of the `loc(...)` on a block argument.
    origin: str = ""


@frozen(eq=False)
class Block:
    """A region. `captures` are the variables from outside that it uses, in order of first use."""

    arguments: tuple[Variable, ...]
    operations: tuple[Operation, ...]
    captures: tuple[Variable, ...] = ()


@frozen(eq=False)
class Operation:
    """One op, with its attributes under the names that the generic syntax gives them."""

    name: str
    operands: tuple[Variable, ...]
    results: tuple[Variable, ...]
    attributes: Attributes
    regions: tuple[Block, ...]
    location: Location
    #: The body of its `loc(...)`.
    origin: str = ""


@frozen(eq=False)
class SourceFunction:
    """A `func.func`. The last operation of `body` is its return."""

    name: str
    body: Block
    result_types: tuple[DeclaredType, ...]
    attributes: Attributes
    location: Location


@frozen(eq=False)
class Source:
    """A parsed file."""

    filename: str
    name: str
    attributes: Attributes
    functions: Mapping[str, SourceFunction]
    resources: Mapping[Resource, Dense] = field(factory=dict)
    #: For each `#loc` alias and each named `loc(...)` body, the name that it gives.
    origin_names: Mapping[str, str] = field(factory=dict)
    #: The text of each `sdy.mesh`, by name.
    meshes: Mapping[str, str] = field(factory=dict)
    #: Whether any of its types is a `BoundedTensorType`.
    has_bounds: bool = False

    @property
    def is_for_xla(self) -> bool:
        """Whether JAX or another of XLA's front ends wrote it, and so expects what XLA does."""
        return any(name.startswith(("jax.", "mhlo.num_")) for name in self.attributes)


def callees(source: Source, op: Operation) -> Iterator[SourceFunction]:
    for attribute in ("callee", "decomposition", "called_computations"):
        value = op.attributes.get(attribute)
        for symbol in value if isinstance(value, tuple) else (value,):
            if isinstance(symbol, Symbol):
                if symbol.name not in source.functions:
                    raise XlapyError(f"{op.name} refers to @{symbol.name}, which is not defined")
                yield source.functions[symbol.name]


BARE_NAME = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)
