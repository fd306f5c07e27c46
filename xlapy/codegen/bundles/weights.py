"""The weights file, and the checksum by which a bundle knows its own."""

from __future__ import annotations

import numpy as np

from xlapy.codegen.bundles.layout import Layout
from xlapy.errors import LimitError
from xlapy.ir.mapping import flat_bytes

_MAX_EMBEDDED_BYTES = 256 << 20
_CHUNK_WORDS = 1 << 16


def check_embeddable(layout: Layout) -> None:
    if layout.weight_bytes > _MAX_EMBEDDED_BYTES:
        limit = f"at most {_MAX_EMBEDDED_BYTES:,} can be embedded"
        raise LimitError(f"the weights take {layout.weight_bytes:,} bytes, and {limit}")


def weights_file(layout: Layout) -> bytes:
    pieces, end = list[bytes | memoryview](), 0
    for span, value in zip(layout.weights, layout.weight_values):
        pieces += bytes(span.offset - end), flat_bytes(value).data
        end = span.offset + span.size
    return b"".join([*pieces, bytes(layout.weight_bytes - end)])


def checksum(content: bytes) -> list[int]:
    """Fletcher's four running sums of 32-bit words. C needs no table and no product for it."""
    words = np.frombuffer(content, "<u4")
    sums = np.zeros(4, np.uint64)
    for start in range(0, words.size, _CHUNK_WORDS):
        running = words[start : start + _CHUNK_WORDS].astype(np.uint64)
        for order in range(sums.size):
            running = running.cumsum() + sums[order]
            sums[order] = running[-1]
    return [int(each) for each in sums]
