"""Reads the JSON body of an ASGI request, and stops as soon as it is past a limit."""

from __future__ import annotations

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeAlias

from xlapy.serving.calls import Budget, convert
from xlapy.serving.protocol.json_parts import parse_object
from xlapy.serving.protocol.json_text import NestingGuard
from xlapy.serving.status import Code, ServingError, invalid

Receive: TypeAlias = Callable[[], Awaitable[Mapping[str, Any]]]

_GZIP_FORMAT = 16 + zlib.MAX_WBITS
#: How much is taken in before other requests get a turn on the event loop.
_STEP_BYTES = 256 << 10


class BodyTooLargeError(ServingError):
    def __init__(self, limit: int) -> None:
        problem = f"the request body is larger than --max_request_bytes, {limit:,}"
        super().__init__(Code.RESOURCE_EXHAUSTED, problem)


@contextlib.asynccontextmanager
async def read_object(
    headers: Mapping[bytes, bytes], receive: Receive, limit: int, budget: Budget
) -> AsyncIterator[tuple[dict[str, Any], int]]:
    """The document and the size of its text, which counts against `budget` inside the block."""
    declared = headers.get(b"content-length", b"")
    if declared.isdigit() and int(declared) > limit:
        raise BodyTooLargeError(limit)
    is_gzip = headers.get(b"content-encoding", b"").lower() == b"gzip"
    inflater = zlib.decompressobj(_GZIP_FORMAT) if is_gzip else None
    guard, text, received, size, more = NestingGuard(), bytearray(), 0, 0, True
    try:
        while more:
            event = await receive()
            if event["type"] != "http.request":
                raise invalid("the connection closed before the body was whole")
            piece, more = event.get("body", b""), event.get("more_body", False)
            received += len(piece)
            if received > limit:
                raise BodyTooLargeError(limit)
            for index, part in enumerate(_inflate(inflater, piece) if inflater else _cut(piece)):
                if index:
                    await asyncio.sleep(0)
                if size + len(part) > limit:
                    raise BodyTooLargeError(limit)
                budget.take(len(part))
                size += len(part)
                guard.feed(part, is_last=not more and part is piece)
                text += part
        document = await convert(size, lambda: parse_object(text))
        text = bytearray()
        yield document, size
    finally:
        budget.give_back(size)


def _cut(piece: bytes) -> Iterator[bytes]:
    return (piece[start : start + _STEP_BYTES] for start in range(0, len(piece), _STEP_BYTES))


def _inflate(inflater: Any, piece: bytes) -> Iterator[bytes]:
    try:
        for data in _cut(piece):
            yield inflater.decompress(data, _STEP_BYTES)
            while part := inflater.decompress(inflater.unconsumed_tail, _STEP_BYTES):
                yield part
    except zlib.error as error:
        raise invalid(f"the body is not valid gzip: {error}") from None
