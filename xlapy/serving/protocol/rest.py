"""The REST routes, as an ASGI application."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import unquote

from attrs import frozen
from google.protobuf.json_format import MessageToDict

from xlapy.serving.calls import convert, total_bytes
from xlapy.serving.core import ServerCore
from xlapy.serving.protocol import json_examples, json_tensors, json_text, prediction
from xlapy.serving.protocol.bodies import BodyTooLargeError, Receive, read_object
from xlapy.serving.servables.interface import Tensors
from xlapy.serving.status import HTTP_STATUS, Code, ServingError, as_serving_error, invalid

_Event: TypeAlias = MutableMapping[str, Any]
_Headers: TypeAlias = list[tuple[bytes, bytes]]

_MODEL = r"/v1/models/([^/:]+)(?:/versions/([0-9]+)|/labels/([^/:]+))?"
_ROUTES = {
    "POST": re.compile(f"{_MODEL}:(predict|classify|regress)", re.IGNORECASE),
    "GET": re.compile(f"{_MODEL}(?:/(metadata))?", re.IGNORECASE),
}
_CORS_HEADERS = [
    (b"access-control-allow-origin", b"*"),
    (b"access-control-allow-methods", b"POST, GET"),
    (b"access-control-allow-headers", b"Content-Type"),
]
_PAYLOAD_TOO_LARGE = 413
_EXAMPLE_WRITERS = {
    "classify": json_examples.write_classifications,
    "regress": json_examples.write_regressions,
}
#: A reply is sent in writes of about this size, so that the socket's buffer holds no copy of it.
_WRITE_BYTES = 256 << 10


@frozen
class Reply:
    status: int
    pieces: list[bytes]
    headers: _Headers


@frozen
class _Route:
    model: str = ""
    version: int | str | None = None
    method: str = ""


class RestApplication:
    def __init__(self, core: ServerCore) -> None:
        self._core, options = core, core.options
        self._timeout = options.rest_api_timeout_in_ms / 1000 or None
        self._cors = _CORS_HEADERS if options.rest_api_enable_cors_support else []

    async def __call__(
        self,
        scope: _Event,
        receive: Receive,
        send: Callable[[_Event], Awaitable[None]],
    ) -> None:
        reply = await self.answer(scope, receive)
        headers = [*reply.headers, (b"content-length", b"%d" % sum(map(len, reply.pieces)))]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        while len(reply.pieces) > 1:
            await send(
                {"type": "http.response.body", "body": reply.pieces.pop(0), "more_body": True}
            )
            await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": reply.pieces.pop()})

    async def answer(self, scope: _Event, receive: Receive) -> Reply:
        verb, path = scope["method"], scope["raw_path"].decode("latin-1").partition("?")[0]
        if path == self._core.metrics_path:
            media_type = b"text/plain; version=0.0.4; charset=utf-8"
            return Reply(200, [self._core.metrics.page()], [(b"content-type", media_type)])
        if verb == "OPTIONS" and self._cors:
            return Reply(200, [b""], self._cors)
        start, route, code, status = time.perf_counter(), _Route(), Code.OK, 200
        headers = [(b"content-type", b"application/json"), *self._cors]
        try:
            route = _route(verb, path)
            async with asyncio.timeout(self._timeout):
                body = await self._dispatch(route, dict(scope["headers"]), receive)
        except Exception as failure:
            error = self._explain(failure)
            code, body = error.code, [json_text.dump({"error": error.public})]
            too_large = isinstance(failure, BodyTooLargeError)
            status = _PAYLOAD_TOO_LARGE if too_large else HTTP_STATUS[code]
            if isinstance(failure, TimeoutError):
                headers.append((b"connection", b"close"))  # The body may never end.
        seconds = time.perf_counter() - start
        self._core.metrics.observe_request(route.model, route.method, "rest", code, seconds)
        return Reply(status, body, headers)

    def _explain(self, failure: Exception) -> ServingError:
        if isinstance(failure, TimeoutError):
            limit = f"--rest_api_timeout_in_ms, {self._core.options.rest_api_timeout_in_ms}"
            return ServingError(Code.DEADLINE_EXCEEDED, f"the request took longer than {limit}")
        return as_serving_error(failure)

    async def _dispatch(
        self, route: _Route, headers: Mapping[bytes, bytes], receive: Receive
    ) -> list[bytes]:
        if route.method == "status":
            return [json_text.dump(self._status(route))]
        if route.method == "metadata":
            return [json_text.dump(self._metadata(route))]
        limit = self._core.options.max_request_bytes
        async with read_object(headers, receive, limit, self._core.budget) as (document, size):
            outputs, write = await self._run(route, document, size)
            return await convert(total_bytes(outputs), lambda: _gather(write(outputs)))

    async def _run(
        self, route: _Route, document: dict[str, Any], size: int
    ) -> tuple[Tensors, Callable[[Tensors], Iterable[bytes]]]:
        """The outputs, and what writes them."""
        if not isinstance(name := document.get("signature_name", ""), str):
            raise invalid("'signature_name' key must be a string value.")
        with self._core.call(route.model, route.version) as call:
            signature, limit = call.signature(name), self._core.options.max_request_bytes
            if route.method == "predict":
                inputs = await convert(size, lambda: json_tensors.read_inputs(document, signature))
                write = partial(json_tensors.write_outputs, as_rows="instances" in document)
            else:
                inputs, count = await convert(
                    size, lambda: json_examples.read_examples(document, signature, limit)
                )
                write = partial(_EXAMPLE_WRITERS[route.method], count=count)
            document.clear()  # It holds the text, or lists that are larger still.
            return await call.predict(name, inputs), write

    def _status(self, route: _Route) -> dict[str, Any]:
        entries = []
        for each in self._core.status(route.model, route.version):
            error = each.error or ServingError(Code.OK, "")
            status = {"error_code": error.code.name, "error_message": error.public}
            entries.append(
                {"version": str(each.version), "state": each.state.name, "status": status}
            )
        return {"model_version_status": entries}

    def _metadata(self, route: _Route) -> dict[str, Any]:
        with self._core.call(route.model, route.version) as call:
            signatures = MessageToDict(
                prediction.signature_map(call),
                always_print_fields_with_no_presence=True,
                preserving_proto_field_name=True,
            )
        spec = {"name": call.name, "signature_name": "", "version": str(call.version)}
        return {"model_spec": spec, "metadata": {prediction.SIGNATURE_DEF: signatures}}


def _gather(pieces: Iterable[bytes]) -> list[bytes]:
    writes, pending = [], bytearray()
    for piece in pieces:
        if len(pending) >= _WRITE_BYTES:
            writes.append(bytes(pending))
            pending.clear()
        pending += piece
    return [*writes, bytes(pending)]


def _route(verb: str, path: str) -> _Route:
    if verb not in _ROUTES or not (found := _ROUTES[verb].fullmatch(path)):
        if verb == "GET" and path.lower() == "/v1/models":
            raise invalid("Missing model name in request.")
        code = Code.INVALID_ARGUMENT if path.lower().startswith("/v1/") else Code.NOT_FOUND
        raise ServingError(code, f"Malformed request: {verb} {path}")
    model, number, label, method = found.groups()
    if number and (len(number) > 64 or int(number) >= 1 << 63):
        raise invalid(f"Failed to convert version: {number} to numeric.")
    version = int(number) if number else label and unquote(label)
    return _Route(unquote(model), version, (method or "status").lower())
