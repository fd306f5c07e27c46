"""Every use of Ray's private API. Most of it keeps a local cluster on loopback."""

from __future__ import annotations

import contextlib
import importlib
import ipaddress
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from xlapy.errors import XlapyError
from xlapy.serving.ports import LOOPBACK, reserved_ports

#: A patch of a name that Ray no longer calls fails silently, so no other version starts a cluster.
KNOWN_VERSIONS = ("2.61",)

_PRIVATE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Whatever its name says, this keeps a cluster on loopback on any system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # All of its processes share this machine, so being slow does not mean being dead.
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
}
_NODE = {
    "num_cpus": 0,
    "num_gpus": 0,
    "node_ip_address": LOOPBACK,
    "include_dashboard": False,
    "dashboard_agent_listen_port": 0,
    "no_monitor": True,
}
_UNUSED_PORTS = ("DASHBOARD_AGENT_LISTEN", "METRICS_AGENT", "METRICS_EXPORT")


def import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise XlapyError("serving on Ray needs the ray extra: pip install 'xlapy[ray]'") from error


def _unknown_version() -> str:
    version = import_extra("ray").__version__
    if ".".join(version.split(".")[:2]) in KNOWN_VERSIONS:
        return ""
    return f"xlapy knows Ray {' and '.join(KNOWN_VERSIONS)}, and this is {version}"


@contextlib.contextmanager
def _needed_to(purpose: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise XlapyError(f"cannot {purpose}: {_unknown_version() or error}") from error


@contextlib.contextmanager
def local_cluster(nodes: Sequence[Mapping[str, float]]) -> Iterator[Any]:
    """A Ray cluster on loopback, with these resources on each node, that contacts nothing else.

    It gives Ray's `Cluster`. Ray reads its settings on import, so that must not have happened.
    """
    with contextlib.ExitStack() as stack:
        # A folder of its own, or it would replace the note of where `ray start` left a cluster.
        folder = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        token = Path(folder, "token")
        token.write_text(secrets.token_hex(32))
        own = {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN_PATH": str(token)}
        stack.enter_context(mock.patch.dict(os.environ, _PRIVATE_ENVIRONMENT | own))
        if problem := _unknown_version():
            advice = "install a known version, or start a cluster yourself and give --ray_address"
            raise XlapyError(f"{problem}, on which a new cluster might leave loopback: {advice}")
        if import_extra("ray._private.ray_constants").ENABLE_RAY_CLUSTER:
            raise XlapyError("Ray was imported before, so a new cluster would not be on loopback")
        # Even with the dashboard and usage reports off, this process asks the clouds' metadata
        # services where it runs. Ray has no switch for that, and Serve does not need it.
        node_class = import_extra("ray._private.node").Node
        stack.enter_context(mock.patch.object(node_class, "start_api_server"))
        start_raylet = _without_waiting_for_agents(node_class.start_raylet)
        stack.enter_context(mock.patch.object(node_class, "start_raylet", start_raylet))
        # This gives each node Ray's minimal agent, which starts sooner and looks for no GPUs.
        stack.enter_context(mock.patch("ray._private.utils.get_dashboard_dependency_error"))
        # A count of 0 keeps Ray from detecting that kind of accelerator.
        names = import_extra("ray._private.accelerators").get_all_accelerator_resource_names()
        absent = dict.fromkeys(names - {"GPU"}, 0)
        cluster = import_extra("ray.cluster_utils").Cluster()
        stack.callback(cluster.shutdown)
        for resources, port in zip(nodes, stack.enter_context(reserved_ports(len(nodes)))):
            try:
                cluster.add_node(
                    resources=absent | dict(resources), runtime_env_agent_port=port, **_NODE
                )
            except Exception as error:
                raise XlapyError(f"Ray failed to start a node: {error}") from error
        stack.callback(
            import_extra("ray").shutdown
        )  # A node cannot be removed from under a driver.
        yield cluster


def _without_waiting_for_agents(start_raylet: Callable[..., None]) -> Callable[..., None]:
    """A node dies if an agent takes 15 s to name its ports, as it may on a loaded machine."""

    def start(node: Any, *arguments: Any, **options: Any) -> None:
        native = import_extra("ray._raylet")
        for each in _UNUSED_PORTS:
            name = getattr(native, f"{each}_PORT_NAME")
            native.persist_port(node.get_session_dir_path(), node.node_id, name, -1)
        start_raylet(node, *arguments, **options)

    return start


def keep_replica_to_loopback() -> None:
    """A replica opens a port for Ray's own use on every interface, even on a loopback node."""
    if ipaddress.ip_address(import_extra("ray.util").get_node_ip_address()).is_loopback:
        with _needed_to("keep the replica on loopback"):
            module: Any = importlib.import_module("ray.serve._private.replica")
            add_port = module.add_port_to_grpc_server
        module.add_port_to_grpc_server = lambda server, _: add_port(server, f"{LOOPBACK}:0")


def session_folder() -> Path:
    """Ray's own folder on this node, which lasts as long as the cluster."""
    with _needed_to("find the folder of Ray's session"):
        worker = importlib.import_module("ray._private.worker").global_worker
        return Path(worker.node.get_session_dir_path())


def http_address() -> tuple[str, int] | None:
    """Where Serve listens, if this version of Ray tells."""
    try:
        http = import_extra("ray.serve").context._get_global_client().http_config
        return http.host, http.port
    except AttributeError:
        return None
