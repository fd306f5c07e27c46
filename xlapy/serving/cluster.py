"""The server as a Ray Serve application. It needs the `ray` extra.

Each replica is a whole `ServerCore` behind the REST routes, and holds one device of its node.
Ray places the replicas, routes to them, and replaces those that die.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from attrs import evolve

from xlapy.backend import get_backend
from xlapy.backend.errors import describe_exception
from xlapy.errors import XlapyError
from xlapy.serving import ray_internals
from xlapy.serving.options import ServerOptions
from xlapy.serving.plugins import Plugins
from xlapy.serving.ports import host_and_port, listen
from xlapy.serving.process import tune_process
from xlapy.serving.ray_internals import import_extra
from xlapy.serving.status import Code, ServingError, as_serving_error, invalid, log

if TYPE_CHECKING:
    from xlapy.serving.config import ModelConfig

APPLICATION = "xlapy"
_HEALTH_SECONDS = 2.0
_PATH_FLAGS = (
    "model_base_path",
    "model_config_file",
    "batching_parameters_file",
    "monitoring_config_file",
)


def device_resource(backend: str) -> str:
    """The custom resource by which a node says how many of a backend's devices it has."""
    return f"xlapy_{get_backend(backend).name}"


class Replica:
    def __init__(self, options: ServerOptions, model: Path | None) -> None:
        from xlapy.serving.core import ServerCore
        from xlapy.serving.protocol.rest import RestApplication

        ray_internals.keep_replica_to_loopback()
        tune_process()
        ordinal, self._claim = _claim_device(options.backend)
        self._core = ServerCore(options, model, ordinal=ordinal)
        self._rest = RestApplication(self._core)

    async def __call__(self, request: Any) -> Any:
        reply = await self._rest.answer(request.scope, request.receive)
        headers = {name.decode(): value.decode() for name, value in reply.headers}
        body = b"".join(reply.pieces)
        return import_extra("starlette.responses").Response(body, reply.status, headers)


def _claim_device(backend: str) -> tuple[int, IO[bytes] | None]:
    """Ray counts a node's devices but does not number them. A lock ends with its holder."""
    ray = import_extra("ray")
    node = ray.get_runtime_context().get_node_id()
    folder = ray_internals.session_folder()
    for ordinal in range(get_backend(backend).device_count()):
        claim = (folder / f"{device_resource(backend)}-{node}-{ordinal}.lock").open("wb")
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            claim.close()
        else:
            return ordinal, claim
    # The node declares more of the resource than it has devices, so that replicas share.
    return os.getpid() % get_backend(backend).device_count(), None


def application(options: ServerOptions, model: Path | None = None, replicas: int = 1) -> Any:
    """For `ray.serve.run`. Every node must have xlapy, and see the models at the same paths."""
    deployment = import_extra("ray.serve").deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options=_placement(options),
        max_ongoing_requests=options.max_pending_requests,
        max_queued_requests=options.max_pending_requests,
        max_constructor_retry_count=1,
        health_check_period_s=_HEALTH_SECONDS,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(*_for_other_nodes(options, model))


def _placement(options: ServerOptions) -> dict[str, Any]:
    return {
        "num_cpus": 0,
        "resources": {device_resource(options.backend): 1},
        # Ray would hide the GPUs from an actor that does not ask it for one.
        "runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
    }


def _for_other_nodes(
    options: ServerOptions, model: Path | None
) -> tuple[ServerOptions, Path | None]:
    paths: dict[str, Any] = {name: _absolute(getattr(options, name)) for name in _PATH_FLAGS}
    return evolve(options, **paths), model and model.absolute()


def _absolute(path: str) -> str:
    return os.path.abspath(path) if path and "://" not in path else path


class RayServer:
    """Runs the application until `stop`, on the cluster at `address` or else on a new one."""

    def __init__(
        self,
        options: ServerOptions,
        model: Path | None = None,
        address: str | None = None,
        replicas: int | None = None,
    ) -> None:
        from xlapy.serving.core import initial_models

        if not options.rest_api_port:
            raise invalid("on Ray there is only REST, so --rest_api_port cannot be 0")
        for flag in ("ssl_config_file", "grpc_socket_path"):
            if getattr(options, flag):
                raise invalid(f"on Ray there is only REST over plain TCP, so --{flag} is refused")
        models = initial_models(options, model)
        for each in models:
            if each.backend and device_resource(each.backend) != device_resource(options.backend):
                raise invalid(f"on Ray, model {each.name} must use the kind of device in --backend")
        on_sigterm = signal.getsignal(signal.SIGTERM)
        with contextlib.ExitStack() as stack:
            if not address:
                _check_locally(options, models)
                log.info("starting a Ray cluster on this machine")
                count = replicas or get_backend(options.backend).device_count()
                nodes = [{device_resource(options.backend): count}]
                address = stack.enter_context(ray_internals.local_cluster(nodes)).address
            _connect(stack, address)
            if signal.getsignal(signal.SIGTERM) is not on_sigterm:
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler reports a failure.
            _deploy(stack, options, model, replicas)
            self._stack = stack.pop_all()

    def stop(self) -> bool:
        self._stack.close()
        return True


def _check_locally(options: ServerOptions, models: Sequence[ModelConfig]) -> None:
    """A cluster is slow to start, so first find the mistakes that show without one."""
    listen(options.host, options.rest_api_port).close()
    plugins = Plugins.installed()
    for each in models:
        each.source(plugins).versions()


def _connect(stack: contextlib.ExitStack, address: str) -> None:
    ray = import_extra("ray")
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        problem = f"cannot join a Ray cluster at {address}: {describe_exception(error)}"
        raise ServingError(Code.UNAVAILABLE, problem) from None
    stack.callback(ray.shutdown)


def _deploy(
    stack: contextlib.ExitStack, options: ServerOptions, model: Path | None, replicas: int | None
) -> None:
    serve, resource = import_extra("ray.serve"), device_resource(options.backend)
    devices = int(import_extra("ray").cluster_resources().get(resource, 0))
    if devices < (replicas or 1):
        advice = f"""start nodes with --resources='{{"{resource}": N}}'"""
        raise invalid(
            f"the cluster has {devices} of {resource}, and needs {replicas or 1}: {advice}"
        )
    try:
        # Ray's proxy listens, and calls itself healthy, before any replica has loaded anything.
        if APPLICATION not in serve.status().applications:
            _wait_for_models(options, model)
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": options.host, "port": options.rest_api_port},
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )
        stack.callback(_withdraw)
        serve.run(application(options, model, replicas or devices), name=APPLICATION)
    except ServingError:
        raise
    except Exception as error:
        # The text is an actor's traceback, whose last line is the cause.
        cause = describe_exception(error).strip().splitlines()[-1]
        raise invalid(f"Ray Serve failed to start: {cause}") from None
    # A Serve that was running already keeps the address that it has.
    if address := ray_internals.http_address():
        log.info("REST is at http://%s/v1/models", host_and_port(*address))


def _wait_for_models(options: ServerOptions, model: Path | None) -> None:
    ray = import_extra("ray")
    task = ray.remote(max_calls=1, max_retries=0, **_placement(options))(_load_once)
    trial = task.remote(*_for_other_nodes(options, model))
    try:
        # Not `ray.get`, in which an error from a signal's handler can abort the process.
        refusal = trial.future().result()
    finally:
        ray.cancel(trial, force=True)
    if refusal:
        raise refusal


def _load_once(options: ServerOptions, model: Path | None) -> ServingError | None:
    """Waits for the models as a replica would, and gives the error that would end it."""
    from xlapy.serving.core import ServerCore

    try:
        ordinal, _claim = _claim_device(options.backend)
        ServerCore(options, model, ordinal=ordinal).close()
    except XlapyError as error:
        return as_serving_error(error)
    return None


def _withdraw() -> None:
    """Drain our replicas. Serve itself stays if the cluster has other applications."""
    serve = import_extra("ray.serve")
    serve.delete(APPLICATION)
    if not serve.status().applications:
        serve.shutdown()
