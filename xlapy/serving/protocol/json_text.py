"""JSON text with bare NaN and Infinity, and a limit on its nesting."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import orjson

from xlapy.ir import Array
from xlapy.serving.status import invalid

MAX_NESTING = 32
#: About how many values are written at once. Between such pieces, other threads get their turn.
PIECE_VALUES = 1 << 14

ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
DEPTH_STEPS = np.zeros(256, np.int32)
DEPTH_STEPS[list(b"[{")], DEPTH_STEPS[list(b"]}")] = 1, -1


class NestingGuard:
    """Follows the depth of a document that arrives in pieces."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._in_escape = False

    def feed(self, piece: bytes, is_last: bool = False) -> None:
        if self._in_escape and piece:
            piece, self._in_escape = piece[1:], False
        if b"\\" in piece:
            piece = ESCAPE.sub(b"", piece)
            self._in_escape = piece.endswith(b"\\")
        marks = np.frombuffer(piece.translate(None, _NOT_STRUCTURE), np.uint8)
        if not marks.size or (is_last and self._depth + marks.size <= MAX_NESTING):
            return
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ self._in_string
        depths = self._depth + np.cumsum(np.where(quoted, 0, DEPTH_STEPS[marks]))
        if depths.max() > MAX_NESTING:
            raise invalid(f"JSON Parse error: nested deeper than {MAX_NESTING} levels")
        self._depth, self._in_string = max(int(depths[-1]), 0), bool(quoted[-1])


def parse(text: bytes | bytearray, offset: int = 0) -> Any:
    """`offset` is where the text starts in its document."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        # The slower parser knows NaN and Infinity.
        try:
            return json.loads(text.decode("utf-8" if offset else "utf-8-sig"))
        except json.JSONDecodeError as error:
            problem = f"{error.msg} at offset: {offset + error.pos}"
            raise invalid(f"JSON Parse error: {problem}") from None
        except (ValueError, RecursionError) as error:
            raise invalid(f"JSON Parse error: {error}") from None


def as_object(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise invalid(f"JSON Value: {excerpt(document)} Is not object")
    return document


def excerpt(value: Any) -> str:
    """The start of a value, at a cost that does not depend on its size."""
    text = ""
    for piece in json.JSONEncoder(default=repr).iterencode(value):
        text += piece[:100]
        if len(text) > 80:
            return f"{text[:80]}..."
    return text


def numbers(array: Array) -> orjson.Fragment:
    """Nested lists, with each float in the fewest digits that read back exactly."""
    if array.dtype.kind not in "biu" and array.dtype not in (np.float32, np.float64):
        array = array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    if not array.size:
        return orjson.Fragment(dump(array.tolist()))
    text = orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY)
    if b"null" in text:
        names = [json.dumps(x).encode() for x in array[~np.isfinite(array)].tolist()]
        text = b"".join(x for pair in zip(text.split(b"null"), [*names, b""]) for x in pair)
    return orjson.Fragment(text if array.ndim else text[1:-1])


def dump(document: Any) -> bytes:
    return orjson.dumps(document)


def list_pieces(
    length: int,
    item_values: int,
    write_some: Callable[[slice], bytes],
    write_large: Callable[[int], Iterable[bytes]] | None = None,
) -> Iterator[bytes]:
    """The text of a list. `write_some` gives a list of some items, and `write_large` one item."""
    step = PIECE_VALUES // max(item_values, 1)
    yield b"["
    for start in range(0, length, step or 1):
        if start:
            yield b","
        if write_large and not step:
            yield from write_large(start)
        else:
            yield write_some(slice(start, start + (step or 1)))[1:-1]
    yield b"]"
