"""Classify and regress requests and replies in JSON."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from xlapy.serving.protocol import examples
from xlapy.serving.protocol.json_parts import LargeList, expand, stack
from xlapy.serving.protocol.json_tensors import row_texts, write_tensor
from xlapy.serving.protocol.json_text import dump, list_pieces
from xlapy.serving.servables.interface import SignatureDef, Tensors
from xlapy.serving.status import ServingError


def read_examples(
    document: Mapping[str, Any], signature: SignatureDef, max_bytes: int
) -> tuple[Tensors, int]:
    """The inputs, and the number of examples."""
    given, context = document.get("examples"), expand(document.get("context", {}))

    def convert(rows: Any, room: int) -> Tensors:
        found = examples.examples_from_json({"examples": rows, "context": context})
        return examples.example_inputs(*found, signature, room)

    def convert_part(part: list[Any], start: int) -> Tensors:
        assert isinstance(given, LargeList)
        try:
            return convert(list(map(expand, part)), max_bytes * len(part) // len(given))
        except ServingError as error:
            raise error.within(f"counting from example {start}") if start else error from None

    if isinstance(given, LargeList):
        return stack(given, convert_part, max_bytes), len(given)
    return convert(given, max_bytes), len(document["examples"])


def write_regressions(outputs: Tensors, count: int) -> Iterator[bytes]:
    yield b'{"results":'
    yield from write_tensor("", examples.regressions(outputs, count))
    yield b"}"


def write_classifications(outputs: Tensors, count: int) -> Iterator[bytes]:
    labels, scores = examples.classifications(outputs, count)

    def write(rows: slice) -> bytes:
        texts = iter(row_texts("", scores[rows].ravel()))
        pairs = ([b"[%b,%b]" % (dump(x), next(texts)) for x in row] for row in labels[rows])
        return b"[%b]" % b",".join(b"[%b]" % b",".join(row) for row in pairs)

    yield b'{"results":'
    yield from list_pieces(count, scores.shape[1], write)
    yield b"}"
