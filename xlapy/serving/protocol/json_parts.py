"""Reads a large JSON document in parts.

Parsed whole, its numbers would take twenty times their text as Python objects, and the parser
would keep every other thread waiting. So its lists stay as text, cut between their items.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
from attrs import define, field

from xlapy.ir import Array
from xlapy.ir.alignment import aligned_empty
from xlapy.serving.protocol.json_text import DEPTH_STEPS, ESCAPE, as_object, parse
from xlapy.serving.status import ServingError, invalid

#: Up to this size a document is parsed whole.
WHOLE_BYTES = 1 << 20
#: How much text is searched for the end of a part: a little first, since many lists are short.
WINDOWS = (1 << 10, 1 << 16)
#: The keys of the objects that are not inside a part. Each costs far more than its text.
MAX_KEYS = 250_000

_START = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*")
_SPACE = re.compile(rb"[ \t\r\n]*")
_SCALAR = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[^ \t\r\n,:\]}]+')
_IS_MARK = np.zeros(256, np.bool_)
_IS_MARK[list(b'"[]{},')] = True


@define(repr=False)
class LargeList:
    """A part is a slice of the text that holds whole items, or a list of one large item."""

    text: bytes | bytearray
    length: int = 0
    _parts: list[slice | list[Any]] = field(factory=list)

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        return f"[{self.length} item(s)]"

    def add(self, part: slice | list[Any]) -> None:
        self.length += len(self._items(part))
        self._parts.append(part)

    def parts(self) -> Iterator[list[Any]]:
        return map(self._items, self._parts)

    def _items(self, part: slice | list[Any]) -> list[Any]:
        if isinstance(part, list):
            return part
        items: list[Any] = parse(b"[" + self.text[part] + b"]", part.start - 1)
        return items


def parse_object(text: bytes | bytearray) -> dict[str, Any]:
    """A list in the result may be a `LargeList`."""
    if not text:
        raise invalid("JSON Parse error: The document is empty")
    return as_object(parse(text) if len(text) <= WHOLE_BYTES else _Reader(text).document())


def expand(value: Any) -> Any:
    """The value with plain lists."""
    if isinstance(value, LargeList):
        return [expand(item) for part in value.parts() for item in part]
    if isinstance(value, dict):
        return {key: expand(item) for key, item in value.items()}
    return value


def stack(
    items: LargeList,
    convert: Callable[[list[Any], int], Mapping[str, Array]],
    most_elements: int,
) -> dict[str, Array]:
    """Arrays with a row for each item. `convert` takes a part, and the index of its first item."""
    whole: dict[str, Array] = {}
    start = 0
    for part in items.parts():
        arrays = convert(part, start)
        if len(part) == len(items):
            return dict(arrays)
        for name, rows in arrays.items():
            if not start:
                if len(items) * rows[:1].size > most_elements:
                    raise _ragged(name, rows)
                # A device in host memory reads an aligned array with no copy.
                empty: Any = np.empty if rows.dtype.hasobject else aligned_empty
                whole[name] = empty((len(items), *rows.shape[1:]), rows.dtype)
            if rows.shape[1:] != whole[name].shape[1:]:
                raise _ragged(name, whole[name])
            whole[name][start : start + len(part)] = rows
        start += len(part)
    return whole


def _ragged(name: str, rows: Array) -> ServingError:
    first = list(rows.shape[1:])
    return invalid(f"input {name!r} is ragged: not every item has the first one's shape, {first}")


class _Reader:
    def __init__(self, text: bytes | bytearray) -> None:
        self._text, self._at, self._keys = text, 0, 0

    def document(self) -> Any:
        self._skip(_START)
        value = self._value()
        if self._at < len(self._text):
            self._fail("Extra data")
        return value

    def _value(self) -> Any:
        if self._take(b"{"):
            return self._object()
        if self._take(b"["):
            return self._list()
        start = self._at
        if not (token := self._skip(_SCALAR)):
            self._fail("Expecting value")
        self._skip(_SPACE)
        return parse(self._text[start : start + token], start)

    def _object(self) -> dict[str, Any]:
        members: dict[str, Any] = {}
        while not self._take(b"}"):
            if members:
                self._expect(b",")
            if (keys := self._keys + 1) > MAX_KEYS:
                self._fail(f"more than {MAX_KEYS:,} keys outside lists of small items")
            if not self._text.startswith(b'"', self._at):
                self._fail("Expecting property name enclosed in double quotes")
            self._keys, key = keys, self._value()
            self._expect(b":")
            members[key] = self._value()
        return members

    def _list(self) -> LargeList | list[Any]:
        items = LargeList(self._text)
        while not self._take(b"]"):
            if items:
                self._expect(b",")
            sizes = WINDOWS[-1:] if items else WINDOWS
            # With no item that ends in the window, the next one is large, or is missing.
            if length := next(filter(None, map(self._length_of_whole_items, sizes)), 0):
                items.add(slice(self._at, self._at + length))
                self._at += length
            else:
                items.add([self._value()])
        return items or []

    def _length_of_whole_items(self, size: int) -> int:
        """The distance to the end of this list if it is within `size`, or else to a last comma."""
        window = ESCAPE.sub(b"__", self._text[self._at : self._at + size])
        codes = np.frombuffer(window, np.uint8)
        places = np.flatnonzero(_IS_MARK.take(codes))
        marks = codes[places]
        if b'"' in window:
            is_outside = ~np.logical_xor.accumulate(marks == ord('"'))
            places, marks = places[is_outside], marks[is_outside]
        depths = np.cumsum(DEPTH_STEPS.take(marks), dtype=np.int32)
        if (ends := places[depths < 0]).size:
            return int(ends[0])
        commas = places[(depths == 0) & (marks == ord(","))]
        return int(commas[-1]) if commas.size else 0

    def _skip(self, pattern: re.Pattern[bytes]) -> int:
        found = pattern.match(self._text, self._at)
        length = found.end() - self._at if found else 0
        self._at += length
        return length

    def _take(self, mark: bytes) -> bool:
        if is_there := self._text.startswith(mark, self._at):
            self._at += 1
            self._skip(_SPACE)
        return is_there

    def _expect(self, mark: bytes) -> None:
        if not self._take(mark):
            self._fail(f"Expecting '{mark.decode()}' delimiter")

    def _fail(self, problem: str) -> NoReturn:
        raise invalid(f"JSON Parse error: {problem} at offset: {self._at}")
