"""One op of the text as its converter sees it, with checked access to its attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import attrs
import numpy as np

from xlapy.errors import XlapyError
from xlapy.ir import Array, Builder, ElementType, Function, Op, TensorType, Type, Value
from xlapy.ir.numerics import widen
from xlapy.ir.sizes import Size, are_sizes
from xlapy.text.limits import check_size
from xlapy.text.spelling import FROM_RESULT, attribute_name
from xlapy.text.syntax import (
    Attributes,
    Block,
    DeclaredType,
    Dense,
    OpenTensorType,
    Operation,
    Resource,
    SourceFunction,
    Symbol,
)

if TYPE_CHECKING:
    from xlapy.importers.stablehlo.scope import Scope

T = TypeVar("T")
OpT = TypeVar("OpT", bound=Op)
Converted: TypeAlias = Value | Sequence[Value]
#: Called as `converter(site, *operands)`. Its own signature says how many operands it takes.
Converter: TypeAlias = Callable[..., Converted]

REQUIRED: Any = object()
_FIELD_KINDS: dict[str, type] = {
    kind.__name__: kind for kind in (int, float, bool, str, ElementType, TensorType)
}
#: No list of axes or sizes is longer, and a splat must not be spread to any length it likes.
_MAX_LIST = 4096


@attrs.frozen
class Site:
    scope: Scope
    op: Operation

    @property
    def build(self) -> Builder:
        return self.scope.build

    def with_attributes(self, attributes: Attributes) -> Site:
        return Site(self.scope, attrs.evolve(self.op, attributes=attributes))

    def require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise XlapyError(f"{self.op.name}: {problem}")

    def _find(self, name: str, default: Any) -> Any:
        attributes = self.op.attributes
        record, dot, member = name.partition(".")
        if dot and isinstance(attributes.get(record), dict):
            attributes, name = attributes[record], member
        value = attributes.get(name, default)
        self.require(value is not REQUIRED, f"the attribute {name} is missing")
        return value

    def get(self, name: str, kind: type[T], default: Any = REQUIRED) -> T:
        value = self._find(name, default)
        if kind in (float, bool) and type(value) is int:
            value = kind(value)  # type: ignore[call-arg]
        if not isinstance(value, kind):
            raise XlapyError(
                f"{self.op.name}: the attribute {name} must be of type {kind.__name__}"
            )
        return value

    def ints(self, name: str, default: Any = REQUIRED) -> tuple[int, ...]:
        value = self._find(name, default)
        if isinstance(value, Dense) and value.type.size <= _MAX_LIST:
            value = tuple(np.broadcast_to(widen(value.array), value.type.shape).ravel().tolist())
        valid = isinstance(value, tuple) and all(isinstance(each, int | Size) for each in value)
        self.require(valid, f"the attribute {name} must be a list of integers")
        return tuple(each if type(each) is Size else int(each) for each in value)

    def axis_of(self, operand: Value) -> int:
        axis = self.get("dimension", int)
        self.require(0 <= axis < operand.type.rank, f"{operand.type} has no axis {axis} (C1)")
        return axis

    def padding(self, rank: int) -> dict[str, tuple[int, ...]]:
        """The `padding` attribute, as the two fields that ops hold it in."""
        value = self._find("padding", ((0, 0),) * rank)
        if isinstance(value, tuple) and all(isinstance(p, tuple) and len(p) == 2 for p in value):
            value = tuple(side for pair in value for side in pair)
        return self.split_padding(self.with_attributes({"padding": value}).ints("padding"), rank)

    def split_padding(self, flat: Sequence[int], rank: int) -> dict[str, tuple[int, ...]]:
        self.require(len(flat) == 2 * rank, f"the padding must be {rank} pairs of low and high")
        return {"padding_low": tuple(flat[::2]), "padding_high": tuple(flat[1::2])}

    def dense(self, name: str) -> Dense:
        value = self._find(name, REQUIRED)
        if isinstance(value, Resource):
            resources = self.scope.translator.source.resources
            problem = f"the file holds no data for dense_resource<{value.name}>"
            self.require(value in resources, f"{problem}; write it again without eliding constants")
            return resources[value]
        return self.get(name, Dense)

    def callee(self, name: str) -> SourceFunction:
        value = self._find(name, REQUIRED)
        symbol = value[0] if isinstance(value, tuple) and len(value) == 1 else value
        self.require(isinstance(symbol, Symbol), f"the attribute {name} must name one function")
        return self.scope.translator.source.functions[symbol.name]

    def blocks(self, count: int) -> tuple[Block, ...]:
        given = len(self.op.regions)
        self.require(given == count, f"it takes {count} region(s), not {given}")
        return self.op.regions

    def body(self) -> Function:
        return self.scope.scalar_region(self.blocks(1)[0])

    @property
    def declared(self) -> DeclaredType:
        """The type written for the last result."""
        self.require(bool(self.op.results), "it must have a result")
        return self.op.results[-1].type

    @property
    def result_element(self) -> ElementType:
        if not isinstance(self.declared, TensorType | OpenTensorType):
            raise XlapyError(f"{self.op.name}: the result must be a tensor, not {self.declared}")
        return self.declared.element

    @property
    def result_type(self) -> TensorType:
        if not isinstance(self.declared, TensorType):
            problem = f"the result must be a tensor of known shape, not {self.declared}"
            raise XlapyError(f"{self.op.name}: {problem}")
        return self.declared

    def result_types(self) -> list[Type]:
        types = [result.type for result in self.op.results if isinstance(result.type, Type)]
        self.require(len(types) == len(self.op.results), "its results must have known shapes")
        return types

    def known(self, value: Value) -> Array | None:
        return self.scope.frame.folded(value)

    def known_ints(self, value: Value, what: str) -> tuple[int, ...]:
        """Numbers such as strides. The program is compiled again for each value of them."""
        self.require(value.element.is_integer, f"{what} must be integers, not {value.type}")
        return tuple(widen(np.asarray(self.scope.frame.known(value))).ravel().tolist())

    def sizes(self, value: Value, what: str, *, are_positions: bool = False) -> list[int]:
        self.require(value.element.is_integer, f"{what} must be integers, not {value.type}")
        return self.scope.frame.sizes(value, are_positions=are_positions)

    def type_with_shape(self, shape: Value) -> TensorType:
        """The result type of an op that is given its shape as an operand."""
        if isinstance(self.declared, TensorType) and self.known(shape) is None:
            return self.declared
        sizes = self.sizes(shape, "the result's shape")
        self.require(are_sizes(sizes), f"the shape {list(sizes)} has a negative size")
        type_ = TensorType(sizes, self.result_element)
        check_size(type_)
        return type_

    def make(
        self,
        op_class: type[OpT],
        naming: Callable[[type[Op], str], str] = attribute_name,
        /,
        **given: Any,
    ) -> OpT:
        """An op with the fields in `given`, and the others read from the attributes.

        `naming` gives the attribute that holds each field.
        """
        for field in attrs.fields(op_class):
            name = naming(op_class, field.name)
            written = name.partition(".")[0] in self.op.attributes
            is_needed = written or field.default is attrs.NOTHING
            if field.init and field.name not in given and is_needed:
                given[field.alias] = self._field(name, field)
        try:
            return op_class(**given)
        except (TypeError, ValueError) as error:  # From the converters of a vendor's fields.
            raise XlapyError(f"{self.op.name}: an attribute is invalid: {error}") from None

    def _field(self, name: str, field: attrs.Attribute[Any]) -> Any:
        if name == FROM_RESULT:
            if field.name == "element":
                return self.result_element
            return self.result_type.shape if field.name == "shape" else self.result_type
        # MLIR leaves out the members of a record that are empty or zero.
        is_member = "." in name and name.partition(".")[0] in self.op.attributes
        kind = field.type.__name__ if isinstance(field.type, type) else str(field.type)
        if kind == "tuple[int, ...]":
            return self.ints(name, () if is_member else REQUIRED)
        if kind in _FIELD_KINDS:
            return self.get(name, _FIELD_KINDS[kind], 0 if is_member else REQUIRED)
        return self._find(name, REQUIRED)
