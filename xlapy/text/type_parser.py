"""Reads types."""

from __future__ import annotations

import re
from typing import cast

from xlapy.errors import XlapyError
from xlapy.ir import (
    ELEMENT_TYPES,
    I64,
    ElementType,
    QuantizedType,
    TensorType,
    TokenType,
    TupleType,
    Type,
)
from xlapy.text.limits import MAX_NESTING, MAX_RANK, MAX_TUPLE_MEMBERS
from xlapy.text.scanner import Scanner
from xlapy.text.syntax import (
    BoundedTensorType,
    DeclaredType,
    Foreign,
    FunctionType,
    OpenTensorType,
    OpenTupleType,
    QuantizedTensor,
    SourceLimitError,
)

_PLAIN_TENSOR = re.compile(r"tensor<[\w?]*+(?:<f\d\d>)?>")
_SIZE = re.compile(r"([0-9]{1,19}|\?)\s*x")
_BOUNDS = re.compile(
    r"#(?:stablehlo|mhlo)\.(?:bounds\s*<|type_extensions\s*<\s*bounds\s*=\s*\[)([-\d?,\s]*)"
)
_TYPE_NAME = re.compile(r"!?[A-Za-z_][\w$.]*", re.ASCII)
_BUILTIN_TYPE = re.compile(r"[su]?i\d+|f\d+(E\d\w*)?|[bt]f\d\d|index|none|complex|memref|vector")
_QUANTIZED = re.compile(
    r"!quant\.uniform<(?P<sign>u|ui|i|si)(?P<bits>\d+)(?:<(?P<low>-?\d{1,19}):(?P<high>-?\d{1,19})>)?"
    r":(?P<expressed>\w+)(?:,(?P<pair>[^{},]+)|:(?P<axis>\d{1,9}),\{(?P<pairs>[^{}]*)\})>"
)
_ELEMENTS = {**ELEMENT_TYPES, "index": I64}


class TypeParser(Scanner):
    def __init__(self, text: str, filename: str) -> None:
        super().__init__(text, filename)
        self.type_aliases: dict[str, DeclaredType] = {}
        self.has_bounds = False
        self._plain_tensors: dict[str, DeclaredType] = {}
        #: The depth and the total number of members of each tuple type, by its id.
        self._tuple_sizes: dict[int, tuple[int, int, DeclaredType]] = {}

    def type(self) -> DeclaredType:
        plain = _PLAIN_TENSOR.match(self.text, self.position)
        if plain is not None:
            if plain[0] in self._plain_tensors:
                self.move_to(plain.end())
            else:
                self._plain_tensors[plain[0]] = self._tensor()
            return self._plain_tensors[plain[0]]
        if self.sees("tensor"):
            return self._tensor()
        return self._tuple() if self.accept_word("tuple") else self._named_type()

    def _tuple(self) -> DeclaredType:
        start = self.position
        with self.nested("types"):
            members = tuple(self.enclosed("<", self.type))
        is_closed = all(isinstance(member, Type) for member in members)
        type_ = TupleType(cast(tuple[Type, ...], members)) if is_closed else OpenTupleType(members)
        # Measured here, since with aliases a short text can describe a tuple of any size.
        sizes = [self._tuple_sizes.get(id(member), (0, 1, member)) for member in members]
        depth = 1 + max((size[0] for size in sizes), default=0)
        total = 1 + sum(size[1] for size in sizes)
        if depth > MAX_NESTING or total > MAX_TUPLE_MEMBERS:
            problem = f"a tuple has over {MAX_NESTING} levels or {MAX_TUPLE_MEMBERS:,} members"
            raise SourceLimitError(self.location(start), problem)
        self._tuple_sizes[id(type_)] = depth, total, type_
        return type_

    def _named_type(self) -> DeclaredType:
        start = self.position
        name = self.read(_TYPE_NAME, "a type")[0]
        if name in self.type_aliases:
            return self.type_aliases[name]
        if name == "!stablehlo.token":
            return TokenType()
        if not (_BUILTIN_TYPE.fullmatch(name) or (name[0] == "!" and "." in name)):
            raise self.error(f"unknown type {name[:40]!r}", start)
        return Foreign(name + "".join(self.skip_brackets().split()) if self.sees("<") else name)

    def _tensor(self) -> DeclaredType:
        start = self.position
        self.expect("tensor", "<")
        ranked = not self.accept("*x")
        shape: list[int | None] = []
        while ranked and (size := self.match(_SIZE)):
            shape.append(None if size[1] == "?" else int(size[1]))
            if len(shape) > MAX_RANK:
                raise SourceLimitError(self.location(start), f"a tensor has over {MAX_RANK} axes")
        scalar = self._named_type()
        if not isinstance(scalar, Foreign):
            raise self.error("the elements of a tensor must be scalars", start)
        try:
            quantized = _quantized_type(scalar.text)
        except XlapyError as error:
            raise self.error(str(error), start) from None
        element: ElementType | None = quantized.storage if quantized else _ELEMENTS.get(scalar.text)
        bounds = None
        if self.accept(","):
            bounds = self._bounds(shape, start)
            self.position = self.text.index("<", start)
            self.skip_brackets()
        else:
            self.expect(">")
        if element is None:
            sizes = "".join(f"{'?' if size is None else size}x" for size in shape)
            return Foreign(f"tensor<{sizes}{scalar.text[:1000]}>")
        type_: TensorType | OpenTensorType
        if bounds and None in shape:
            type_, self.has_bounds = BoundedTensorType(tuple(shape), element, bounds), True
        elif not ranked or None in shape:
            type_ = OpenTensorType(tuple(shape) if ranked else None, element)
        else:
            type_ = TensorType(cast(list[int], shape), element)
        if quantized and ranked and not quantized.fits(tuple(shape)):
            raise self.error(f"{type_} needs one scale for each index of its quantized axis", start)
        return QuantizedTensor(type_, quantized) if quantized else type_

    def _bounds(self, shape: list[int | None], start: int) -> tuple[int | None, ...] | None:
        """From a tensor's encoding. Any other encoding is passed over."""
        if not (found := self.match(_BOUNDS)):
            return None
        written = [int(x) if x != "?" else None for x in re.findall(r"-?\d{1,19}|\?", found[1])]
        if len(written) != len(shape):
            raise self.error("a tensor needs one bound or ? for each axis", start)
        bounds = [None if each is None or each < 0 else each for each in written]
        return tuple(bound if size is None else size for size, bound in zip(shape, bounds))

    def result_types(self) -> list[DeclaredType]:
        return self.enclosed("(", self.type) if self.sees("(") else [self.type()]

    def function_type(self) -> FunctionType:
        inputs = self.enclosed("(", self.type)
        self.expect("->")
        return FunctionType(tuple(inputs), tuple(self.result_types()))


def _quantized_type(text: str) -> QuantizedType | None:
    """From text with no blanks. None for any other type, a blockwise quantized one included."""
    if (found := _QUANTIZED.fullmatch(text)) is None:
        return None
    storage = ELEMENT_TYPES.get(("ui" if found["sign"][0] == "u" else "i") + found["bits"])
    expressed = ELEMENT_TYPES.get(found["expressed"])
    if storage is None or expressed is None:
        return None
    pairs = [each.partition(":") for each in (found["pair"] or found["pairs"]).split(",") if each]
    try:
        scales = [float(scale) for scale, _, _ in pairs]
        zero_points = [int(zero) if colon else 0 for _, colon, zero in pairs]
    except ValueError:
        raise XlapyError("a quantized type needs a number for each scale and zero point") from None
    limits = (int(found["low"]), int(found["high"])) if found["low"] else storage.integer_range
    axis = int(found["axis"]) if found["axis"] else None
    return QuantizedType(storage, expressed, scales, zero_points, axis, limits)
