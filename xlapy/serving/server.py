"""The whole server in one process: a core, and its ports on an event loop of their own."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any, Self

import xlapy.serving.protocol  # noqa: F401  It names the extra if that is missing.

# isort: split
import uvicorn

from xlapy.serving.core import ServerCore
from xlapy.serving.options import IDLE_SECONDS, ServerOptions
from xlapy.serving.plugins import Plugins
from xlapy.serving.ports import host_and_port, listen
from xlapy.serving.protocol import rpc
from xlapy.serving.protocol.connection import HttpConnection
from xlapy.serving.protocol.rest import RestApplication
from xlapy.serving.status import invalid, log

#: How long requests in progress may take to finish, once the server is told to stop.
DRAIN_SECONDS = 30
_UNLOAD_SECONDS = 5.0


class ModelServer:
    """Waits for a version of each model, then listens until `stop` or the end of a `with` block."""

    def __init__(
        self, options: ServerOptions, model: Path | None = None, plugins: Plugins | None = None
    ) -> None:
        if not (options.port or options.grpc_socket_path or options.rest_api_port):
            raise invalid("there is nothing to listen on: set --port or --rest_api_port")
        credentials = rpc.read_credentials(options.ssl_config_file)
        rpc.channel_arguments(options)
        # Loading takes long, so a port that is taken should be found out first.
        for port in filter(None, (options.port, options.rest_api_port)):
            listen(options.host, port).close()
        self.core = ServerCore(options, model, plugins=plugins)
        self._rpc: rpc.RpcServer | None = None
        self._http: uvicorn.Server | None = None
        self._http_task: asyncio.Task[None] | None = None
        self._loop = _new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="xlapy-io", daemon=True)
        self._thread.start()
        try:
            self._run(self._open_ports(credentials))
        except BaseException:
            self.stop()
            raise

    def stop(self) -> bool:
        """Refuse new requests, finish the others and unload. False if some work is stuck."""
        if not self._loop.is_closed():
            self._run(self._close_ports())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
        return self.core.close(_UNLOAD_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _open_ports(self, credentials: Any) -> None:
        options = self.core.options
        if options.port or options.grpc_socket_path:
            self._rpc = rpc.RpcServer(self.core, credentials)
            await self._rpc.start()
            log.info("gRPC is at %s", " and ".join(self._rpc.addresses))
        if options.rest_api_port:
            if credentials:
                log.warning("--ssl_config_file covers only gRPC: the REST port has no TLS")
            connection: Any = partial(HttpConnection, silence_seconds=options.silence_seconds)
            config = uvicorn.Config(
                RestApplication(self.core),
                interface="asgi3",
                http=connection,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="error",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=IDLE_SECONDS,
                timeout_graceful_shutdown=DRAIN_SECONDS,
            )
            listener = listen(options.host, options.rest_api_port)
            self._http = uvicorn.Server(config)
            self._http_task = asyncio.create_task(self._http.serve([listener]))
            while not self._http.started and not self._http_task.done():
                await asyncio.sleep(0.001)
            address = host_and_port(options.host, options.rest_api_port)
            for name in self.core.manager.names():
                log.info("REST is at http://%s/v1/models/%s", address, name)

    async def _close_ports(self) -> None:
        if self._http:
            self._http.should_exit = True
        if self._rpc:
            await self._rpc.stop(DRAIN_SECONDS)
        if self._http_task:
            await self._http_task


def _new_event_loop() -> asyncio.AbstractEventLoop:
    with contextlib.suppress(ImportError):
        import uvloop

        return uvloop.new_event_loop()
    return asyncio.new_event_loop()
