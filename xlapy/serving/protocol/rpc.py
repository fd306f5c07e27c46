"""PredictionService, ModelService and the standard health service, over gRPC."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from xlapy.serving.calls import Call
from xlapy.serving.config import model_configs
from xlapy.serving.core import ServerCore
from xlapy.serving.options import IDLE_SECONDS, ServerOptions
from xlapy.serving.ports import host_and_port
from xlapy.serving.protocol import prediction
from xlapy.serving.protocol.messages import PACKAGE, TYPES, Message, read_text
from xlapy.serving.status import Code, ServingError, as_serving_error, invalid

_PREDICTION_SERVICE, _MODEL_SERVICE = f"{PACKAGE}.PredictionService", f"{PACKAGE}.ModelService"
#: The whole server, TensorFlow Serving's names for its services, and their full names.
_HEALTH_NAMES = ("", "PredictionService", "ModelService", _PREDICTION_SERVICE, _MODEL_SERVICE)
_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_STATUS_CODES = {each.value[0]: each for each in grpc.StatusCode}
#: An idle client may look at its connection only every 5 s.
_SHORTEST_PING_MS = 10_000
_NO_SPEC = TYPES["ModelSpec"]()
#: Takes the model's spec, and the whole request.
_Answer: TypeAlias = Callable[[Message, Message], Awaitable[Message]]
#: For each method: its request, its name in the metrics, and what answers it.
_PREDICTION_METHODS = {
    "Predict": ("PredictRequest", "predict", prediction.predict),
    "Classify": ("ClassificationRequest", "classify", prediction.classify),
    "Regress": ("RegressionRequest", "regress", prediction.regress),
    "MultiInference": ("MultiInferenceRequest", "multi_inference", prediction.multi_inference),
    "GetModelMetadata": ("GetModelMetadataRequest", "metadata", prediction.model_metadata),
}


class RpcServer:
    """Must be made and used on one event loop."""

    def __init__(self, core: ServerCore, credentials: grpc.ServerCredentials | None) -> None:
        self._core, options = core, core.options
        self._draining = asyncio.Event()
        self._reloads = ThreadPoolExecutor(1, "xlapy-reload")
        self._server = grpc.aio.server(options=channel_arguments(options))
        for service, methods in self._services().items():
            handler = grpc.method_handlers_generic_handler(service, methods)
            self._server.add_generic_rpc_handlers([handler])
        self.addresses = [host_and_port(options.host, options.port)] if options.port else []
        if options.grpc_socket_path:
            self.addresses.append(f"unix:{options.grpc_socket_path}")
        for address in self.addresses:
            try:
                if credentials:
                    self._server.add_secure_port(address, credentials)
                else:
                    self._server.add_insecure_port(address)
            except RuntimeError:
                causes = "it is taken, or the TLS key and certificate do not match"
                problem = causes if credentials else "it is taken, or is not on this machine"
                raise invalid(f"cannot listen for gRPC on {address}: {problem}") from None

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace: float) -> None:
        self._draining.set()
        await self._server.stop(grace)
        self._reloads.shutdown(wait=False)

    def _services(self) -> dict[str, dict[str, Any]]:
        services = {
            _PREDICTION_SERVICE: {
                name: self._unary(request, label, partial(self._with_version, answer))
                for name, (request, label, answer) in _PREDICTION_METHODS.items()
            },
            _MODEL_SERVICE: {
                "GetModelStatus": self._unary("GetModelStatusRequest", "status", self._status),
                "HandleReloadConfigRequest": self._unary(
                    "ReloadConfigRequest", "reload", self._reload
                ),
            },
        }
        if self._core.options.enable_grpc_healthcheck_service:
            services["grpc.health.v1.Health"] = {
                "Check": grpc.stream_unary_rpc_method_handler(self._check_health),
                "Watch": grpc.stream_stream_rpc_method_handler(self._watch_health),
            }
        return services

    def _unary(self, request_type: str, label: str, answer: _Answer) -> Any:
        observe, loop = self._core.metrics.observe_request, asyncio.get_running_loop()

        async def handle(_: Any, context: Any) -> Any:
            start, model, code = time.perf_counter(), "", Code.DEADLINE_EXCEEDED
            try:
                request = await self._receive(request_type, context)
                spec = _NO_SPEC if label == "reload" else prediction.common_spec(request)
                model = spec.name
                reply = (await answer(spec, request)).SerializeToString()
                code = Code.OK
                return reply
            except Exception as failure:
                error = as_serving_error(failure)
                code = error.code
                # `abort` would raise, and its traceback would keep the request alive.
                context.set_code(_STATUS_CODES[code])
                context.set_details(error.public)
                return b""
            finally:
                # The reply goes first.
                loop.call_soon(observe, model, label, "grpc", code, time.perf_counter() - start)

        return grpc.stream_unary_rpc_method_handler(handle)

    async def _receive(self, type_name: str, context: Any) -> Message:
        """Requests are read as streams, since gRPC would wait for a unary one without end."""
        seconds = self._core.options.silence_seconds if context.time_remaining() is None else None
        try:
            async with asyncio.timeout(seconds):
                data = await context.read()
        except TimeoutError:
            problem = f"the request has no deadline, and was not whole after {seconds:g} s"
            raise ServingError(Code.DEADLINE_EXCEEDED, problem) from None
        if data is grpc.aio.EOF:
            raise invalid(f"the call ended with no {type_name}")
        return _parse(type_name, data)

    async def _with_version(
        self, answer: Callable[[Call, Message], Awaitable[Message]], spec: Message, request: Message
    ) -> Message:
        with self._core.call(spec.name, prediction.version_of(spec)) as call:
            return await answer(call, request)

    async def _status(self, spec: Message, request: Message) -> Message:
        reply = TYPES["GetModelStatusResponse"]()
        for each in self._core.status(spec.name, prediction.version_of(spec)):
            status = reply.model_version_status.add(version=each.version, state=each.state).status
            status.SetInParent()
            if each.error:
                status.error_code, status.error_message = each.error.code, each.error.public
        return reply

    async def _reload(self, spec: Message, request: Message) -> Message:
        models = model_configs(request.config)
        await asyncio.wrap_future(self._reloads.submit(self._core.reload_for_client, models))
        return TYPES["ReloadConfigResponse"](status={})

    async def _health(self, context: Any) -> int:
        try:
            request = await self._receive("HealthCheckRequest", context)
        except ServingError as error:
            await context.abort(_STATUS_CODES[error.code], error.public)
        if request.service not in _HEALTH_NAMES:
            return _SERVICE_UNKNOWN
        return _NOT_SERVING if self._draining.is_set() else _SERVING

    async def _check_health(self, _: Any, context: Any) -> bytes:
        if (status := await self._health(context)) == _SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return _health_reply(status)

    async def _watch_health(self, _: Any, context: Any) -> AsyncIterator[bytes]:
        yield _health_reply(await self._health(context))
        await self._draining.wait()
        yield _health_reply(_NOT_SERVING)


def _health_reply(status: int) -> bytes:
    return bytes(TYPES["HealthCheckResponse"](status=status).SerializeToString())


def _parse(type_name: str, data: bytes) -> Message:
    try:
        return TYPES[type_name].FromString(data)
    except DecodeError:
        raise invalid(f"the request is not a valid {type_name}") from None


def channel_arguments(options: ServerOptions) -> list[tuple[str, int | str]]:
    silence_ms = min(round(1000 * options.silence_seconds), (1 << 31) - 1)
    # With SO_REUSEPORT, a second server on a port would silently take half the connections.
    arguments: dict[str, int | str] = {
        "grpc.so_reuseport": 0,
        # Its statistics cost time at each call, and no service here shows them.
        "grpc.enable_channelz": 0,
        "grpc.max_receive_message_length": options.max_request_bytes,
        "grpc.server_handshake_timeout_ms": silence_ms,
        # A client that has stopped in the middle of a frame cannot answer a ping.
        "grpc.keepalive_time_ms": silence_ms,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.ping_timeout_ms": max(silence_ms, _SHORTEST_PING_MS),
        "grpc.max_connection_idle_ms": 1000 * IDLE_SECONDS,
    }
    for item in filter(None, options.grpc_channel_arguments.split(",")):
        key, separator, value = item.partition("=")
        if not separator:
            raise invalid(f"--grpc_channel_arguments takes KEY=VALUE items, not {item!r}")
        is_number = value.removeprefix("-").isdecimal() and len(value) < 12
        arguments[key] = int(value) if is_number and abs(int(value)) < 1 << 31 else value
    return list(arguments.items())


def read_credentials(path: str) -> grpc.ServerCredentials | None:
    if not path:
        return None
    config = read_text("SSLConfig", path)
    if not config.server_key or not config.server_cert:
        raise invalid(f"{path} needs a server_key and a server_cert, as PEM text")
    if config.client_verify and not config.custom_ca:
        raise invalid(f"{path} sets client_verify, which needs a custom_ca")
    return grpc.ssl_server_credentials(
        [(config.server_key.encode(), config.server_cert.encode())],
        root_certificates=config.custom_ca.encode() or None,
        require_client_auth=config.client_verify,
    )
