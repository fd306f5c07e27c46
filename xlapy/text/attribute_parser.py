"""Reads attributes, and passes over those of other dialects."""

from __future__ import annotations

import binascii
import re
from collections.abc import Mapping
from typing import Any

from xlapy.errors import LimitError, XlapyError
from xlapy.ir import ELEMENT_TYPES, Array, TensorType
from xlapy.ir.mapping import store
from xlapy.ir.weights import hold
from xlapy.text import literals
from xlapy.text.lifting import restore_literals
from xlapy.text.limits import check_size
from xlapy.text.scanner import STRING, unescape
from xlapy.text.syntax import (
    BARE_NAME,
    DeclaredType,
    Dense,
    Foreign,
    Resource,
    Symbol,
    located,
    stored_type,
)
from xlapy.text.type_parser import TypeParser

_DECIMAL = re.compile(r"-?[0-9]+(?:\.[0-9]*(?:[eE][-+]?[0-9]+)?|[eE][-+]?[0-9]+)")
_ENUM = re.compile(r"#(?:stablehlo|chlo)<\s*\w+\s+(\w+)\s*>")
_RECORD = re.compile(r"#(?:stablehlo\.(?:dot|gather|scatter)|chlo\.ragged_dot)(?=\s*<)")
ATTRIBUTE_NAME = re.compile(r"#[A-Za-z_][\w$.-]*", re.ASCII)
_DENSE_BODY = re.compile(rf'(?:[^>/"]++|//[^\r\n]*+|{STRING.pattern})*+')
_AXIS_LABEL = re.compile(r"[0-9]{1,2}\b|[bfio]\b")
_ORIGIN_NAME = re.compile(rf"{STRING.pattern}(?!\s*:)")
_ORIGIN_ALIAS = re.compile(r"loc\((#[\w$.-]+|unknown)\)")
_WORDS = {"true": True, "false": False, "unit": None}
_BUILTIN_ATTRIBUTES = ("affine_map", "distinct", "loc", "sparse", "strided")
#: For the input, kernel and output of a convolution: the labels of its two non-spatial axes.
CONVOLUTION_LABELS = {"input": "bf", "kernel": "oi", "output": "bf"}
_LONG_LABELS = {"b": "batch", "f": "feature", "o": "output_feature", "i": "input_feature"}


class AttributeParser(TypeParser):
    def __init__(self, text: str, filename: str) -> None:
        super().__init__(text, filename)
        self.aliases: dict[str, Any] = {}
        self.origin_names: dict[str, str] = {}
        #: What `lift_literals` took out of the text.
        self.lifted: Mapping[str, Array] = {}
        #: Where each resource was first used.
        self.resource_uses: dict[Resource, int] = {}

    def attribute(self) -> Any:
        first = self.text[self.position : self.position + 1]
        if first == "[":
            with self.nested("attributes"):
                return tuple(self.enclosed("[", self.attribute))
        if first == "{":
            return self.dictionary()
        if first == '"':
            text = self.string()
            if self.accept(":"):
                self.type()
            return text
        if first == "@":
            return self.symbol()
        if first == "#":
            return self._dialect_attribute()
        if first == "(":
            return self.function_type()
        if first and first in "-0123456789":
            return self._typed_number()
        return self._builtin_attribute()

    def dictionary(self) -> dict[str, Any]:
        start = self.position
        with self.nested("attributes"):
            entries = self.enclosed("{", self._entry)
        if len(result := dict(entries)) != len(entries):
            raise self.error("an attribute is given twice in this dictionary", start)
        return result

    def optional_dictionary(self) -> dict[str, Any]:
        return self.dictionary() if self.sees("{") and not self.sees("{-#") else {}

    def _entry(self) -> tuple[str, Any]:
        return self.name(), self.attribute() if self.accept("=") else None

    def symbol(self) -> Symbol:
        self.expect("@")
        name = self.name()
        while self.accept("::@"):
            name += f"::{self.name()}"
        return Symbol(name)

    def plain_value(self) -> Any:
        """A value as pretty syntax writes it: with no type after it, and enum cases bare."""
        if self.sees("["):
            with self.nested("attributes"):
                return tuple(self.enclosed("[", self.plain_value))
        if self.sees("<"):
            return Foreign(self.skip_brackets())
        if self.sees('"'):
            return self.string()
        if word := self.match(BARE_NAME):
            return _WORDS.get(word[0], word[0])
        decimal = self.match(_DECIMAL)
        return float(decimal[0]) if decimal else self.integer()

    def _typed_number(self) -> int | float:
        start = self.position
        value: int | float = self.plain_value()
        text = self.text[start : self.position]
        element = ELEMENT_TYPES.get(str(self.type())) if self.accept(":") else None
        if element is not None and element.is_float:
            return float(self._decode(text, TensorType((), element), start).array)
        return bool(value) if element is not None and element.is_bool else value

    def _builtin_attribute(self) -> Any:
        for word, value in _WORDS.items():
            if self.accept_word(word):
                return value
        if self.accept_word("dense"):
            return self._dense()
        if self.accept_word("dense_resource"):
            return self._resource()
        if self.accept_word("array"):
            self.expect("<")
            self.type()
            values = self.separated(self.plain_value) if self.accept(":") else []
            self.expect(">")
            return tuple(values)
        if self.sees(_BUILTIN_ATTRIBUTES):
            return self._foreign(self.word())
        if not self.sees("!") and not BARE_NAME.match(self.text, self.position):
            raise self.unexpected("an attribute")
        type_ = self.type()
        return ELEMENT_TYPES.get(type_.text, type_) if isinstance(type_, Foreign) else type_

    def _foreign(self, text: str) -> Foreign:
        while self.sees(("<", "(", "[")):
            text += self.skip_brackets()
        if self.accept(":"):
            self.type()
        return Foreign(text)

    def _dialect_attribute(self) -> Any:
        if case := self.match(_ENUM):
            return case[1]
        if self.match(_RECORD):
            return dict(self.enclosed("<", self._member))
        start = self.position
        name = self.read(ATTRIBUTE_NAME, "an attribute")[0]
        if name == "#stablehlo.conv":
            self.expect("<")
            axes = self._raw_convolution_axes() if self.accept("raw") else self.convolution_axes()
            self.expect(">")
            return axes
        if self.sees("<") or "." in name:
            return self._foreign(name)
        if name not in self.aliases:
            raise self.error(f"the alias {name} is not defined", start)
        return self.aliases[name]

    def _member(self) -> tuple[str, Any]:
        name = self.word()
        self.expect("=")
        return name, self.plain_value()

    def convolution_axes(self) -> dict[str, tuple[int, ...]]:
        """`[b, 0, f]x[0, i, o]->[b, 0, f]` as the axis orders of `ops.Convolution`."""
        axes = {}
        for (role, letters), before in zip(CONVOLUTION_LABELS.items(), ("", "x", "->")):
            self.expect(before)
            start = self.position
            labels = self.enclosed("[", lambda: self.read(_AXIS_LABEL, "an axis label")[0])
            wanted = [*letters, *map(str, range(len(labels) - 2))]
            if sorted(labels) != sorted(wanted):
                raise self.error(f"the {role} axes must be {', '.join(wanted)}, each once", start)
            axes[role] = tuple(map(labels.index, wanted))
        return axes

    def _raw_convolution_axes(self) -> dict[str, Any]:
        members = dict(self.separated(self._member))
        axes = {}
        for role, letters in CONVOLUTION_LABELS.items():
            named = [members.get(f"{role}_{_LONG_LABELS[each]}_dimension", 0) for each in letters]
            spatial = members.get(f"{role}_spatial_dimensions", ())
            axes[role] = (*named, *spatial) if isinstance(spatial, tuple) else spatial
        return axes

    def skip_brackets(self) -> str:
        text = super().skip_brackets()
        return restore_literals(text, self.lifted) if self.lifted else text

    def hex_string(self, skip: int = 0) -> Array:
        """The bytes of a `"0x..."` string, less the first `skip`."""
        start = self.position
        end = self.text.find('"', start + 1)
        if not self.sees('"0x') or end < 0:
            raise self.unexpected("a string of hex digits that starts with 0x")
        digits = self.text[start + 3 + 2 * skip : end]
        if (data := self.lifted.get(digits[:20])) is None:
            try:
                data = store(len(raw := binascii.unhexlify(digits)), [raw])
            except ValueError:
                raise self.error("hex data must be pairs of the digits 0-9 and A-F") from None
        self.move_to(end + 1)
        return data

    def _dense(self) -> Dense | Foreign:
        self.expect("<")
        start = self.position
        body = self.hex_string() if self.sees('"0x') else self.read(_DENSE_BODY, "values")[0]
        self.expect(">", ":")
        type_ = self._constant_type()
        if isinstance(type_, TensorType):
            return self._decode(body, type_, start)
        return Foreign(f"dense<...> : {type_}")

    def _resource(self) -> Resource | Foreign:
        self.expect("<")
        start, name = self.position, self.name()
        self.expect(">", ":")
        type_ = self._constant_type()
        if not isinstance(type_, TensorType):
            return Foreign(f"dense_resource<{name}> : {type_}")
        self.resource_uses.setdefault(Resource(type_, name), start)
        return Resource(type_, name)

    def _constant_type(self) -> DeclaredType:
        start = self.position
        type_ = stored_type(self.type())
        if not isinstance(type_, TensorType | Foreign):
            raise self.error(f"a constant needs a tensor type of known shape, not {type_}", start)
        if isinstance(type_, TensorType):
            try:
                check_size(type_)
            except LimitError as error:
                raise located(error, self.location(start)) from None
        return type_

    def _decode(self, body: str | Array, type_: TensorType, position: int) -> Dense:
        try:
            if not isinstance(body, str):
                array = literals.decode_bytes(body, type_)
            else:
                array = literals.decode_text(body, type_)
        except XlapyError as error:
            raise self.error(str(error), position) from None
        return Dense(type_, hold(array))

    def origin(self) -> str:
        """The body of a `loc(...)` if one is here. Its name, if any, goes in `origin_names`."""
        if not self.sees("loc("):
            return ""
        if alias := self.match(_ORIGIN_ALIAS):
            return alias[1]
        self.expect("loc")
        body = self.skip_brackets()[1:-1]
        if named := _ORIGIN_NAME.match(body):
            self.origin_names[body] = unescape(named[1])
        return body
