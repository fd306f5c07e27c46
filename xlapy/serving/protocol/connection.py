"""uvicorn's fast HTTP parser, with limits on headers and silence, and offers of HTTP/2 declined."""

from __future__ import annotations

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEAD_BYTES = 64 << 10


class _Parser(httptools.HttpRequestParser):
    """It stops after a head that offers another protocol, and keeps the rest as `unread`."""

    unread: bytes | None = None

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as stop:
            self.unread = data[stop.args[0] :]


class _Deadline:
    """Drops a connection. Closing it would wait until the client had read what is queued."""

    def __init__(self, connection: HttpToolsProtocol) -> None:
        self._connection = connection
        self._timer: asyncio.TimerHandle | None = None

    def start(self, seconds: float) -> None:
        self.stop()
        self._timer = self._connection.loop.call_later(seconds, self._connection.transport.abort)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


class HttpConnection(HttpToolsProtocol):
    """Java's client and `curl --http2` make that offer, and uvicorn would drop their bodies."""

    parser: _Parser
    _head_bytes: int | None = None
    #: The head of a request that made an offer, written again without it.
    _plain_head = b""

    def __init__(self, *arguments: Any, silence_seconds: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.parser = _Parser(self)
        self._silence = silence_seconds
        self._is_mid_message = False
        #: It runs whenever no request does, since a request has a deadline of its own.
        self._reading = _Deadline(self)
        self._writing = _Deadline(self)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._reading.start(self._silence)

    def connection_lost(self, exc: Exception | None) -> None:
        self._reading.stop()
        self._writing.stop()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        self._writing.start(self._silence)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._writing.stop()
        super().resume_writing()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._wait_for_client()

    def _wait_for_client(self) -> None:
        if self.cycle is not None and self.cycle.response_complete:
            self._reading.start(self._silence if self._is_mid_message else self.timeout_keep_alive)

    def on_message_begin(self) -> None:
        self._head_bytes, self._is_mid_message = 0, True
        self._wait_for_client()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if not self.parser.should_upgrade() or b"upgrade" not in dict(self.headers):
            self._reading.stop()
            return super().on_headers_complete()
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % each for each in self.headers if each[0] != b"upgrade"]
        self._plain_head = b"\r\n".join([*lines, b"", b""])
        return None

    def on_message_complete(self) -> None:
        if not self._plain_head:
            super().on_message_complete()
            self._is_mid_message = False
            self._wait_for_client()

    def data_received(self, data: bytes) -> None:
        is_all_head = self._head_bytes is not None
        super().data_received(data)
        while (unread := self.parser.unread) is not None:
            self.parser, head, self._plain_head = _Parser(self), self._plain_head, b""
            super().data_received(head + unread)
        if is_all_head and self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.send_400_response("The request's headers are too long.")
