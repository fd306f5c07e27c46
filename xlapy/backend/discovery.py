"""Finds backends by entry point, one at a time, so that a broken plugin harms no other."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from contextlib import closing
from functools import cache, lru_cache
from importlib import metadata
from importlib.util import find_spec

import pluggy
from attrs import evolve, frozen

from xlapy.backend.errors import BackendError, describe_exception, suggest
from xlapy.backend.record import Backend
from xlapy.child.supervisor import Child, ChildError
from xlapy.errors import UnsupportedError

ENTRY_POINT_GROUP = "xlapy"
_PROBE_SECONDS = 60

hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)
_hookspec = pluggy.HookspecMarker(ENTRY_POINT_GROUP)


class _Hooks:
    @_hookspec(firstresult=True)
    def xlapy_backend(self) -> Backend | None:
        """Describe the plugin's backend, without opening a device."""


@frozen
class BackendStatus:
    """One installed plugin. `backend` is None if the plugin is broken."""

    name: str
    #: The distribution that it came from, with its version.
    package: str
    backend: Backend | None = None
    #: Why it cannot be used, or "".
    problem: str = ""

    @property
    def available(self) -> bool:
        return not self.problem

    @property
    def status(self) -> str:
        if self.available:
            return "available"
        return f"{'unavailable' if self.backend else 'broken'}: {self.problem}"


def get_backend(spec: str | Backend) -> Backend:
    """The backend that a string such as `cpu:threads=1` names. Imports no other plugin."""
    if isinstance(spec, Backend):
        spec.validate()
        return spec
    if not isinstance(spec, str):
        raise BackendError(f"a backend is a name such as 'cpu', or a Backend; got {spec!r}")
    name, _, options = spec.partition(":")
    backend = _find(name.strip())
    return backend.with_options(options) if options else backend


def list_backends() -> tuple[BackendStatus, ...]:
    """Every installed plugin, with the cause if it cannot be used. Opens no device."""
    owners: dict[str, BackendStatus] = {}
    statuses = []
    for status in _load_all():
        if status.backend is not None:
            owner = owners.setdefault(status.name, status)
            if owner is status:
                probe = _probe_in_child if _would_load_driver(status.backend) else _probe
                status = probe(status, status.backend)
            else:
                taken = f"the name {status.name!r} is already taken by {owner.package}"
                status = evolve(status, backend=None, problem=taken)
        statuses.append(status)
    return tuple(sorted(statuses, key=lambda status: status.name))


def _probe(status: BackendStatus, backend: Backend) -> BackendStatus:
    if reason := backend.unavailable_reason():
        return evolve(status, problem=reason)
    try:
        backend.create_compiler()
        backend.create_transfer_manager()
    except BackendError as error:
        return evolve(status, backend=None, problem=str(error))
    return status


def _would_load_driver(backend: Backend) -> bool:
    module = backend.driver_module
    try:
        return bool(module and module not in sys.modules and find_spec(module))
    except ImportError:
        return False


def _probe_in_child(status: BackendStatus, backend: Backend) -> BackendStatus:
    try:
        with closing(Child.worker(__name__, name="the check of its driver")) as child:
            (reply,) = child.ask(backend.name.encode(), timeout=_PROBE_SECONDS)
    except UnsupportedError:  # This system has no workers.
        return _probe(status, backend)
    except ChildError as error:
        return evolve(status, problem=str(error))
    is_broken, problem = json.loads(reply)
    return evolve(status, backend=None if is_broken else backend, problem=problem)


def start() -> Callable[[bytes], list[bytes]]:
    """The job of `_probe_in_child`'s worker."""

    def answer(name: bytes) -> list[bytes]:
        backend = _find(name.decode())
        status = _probe(BackendStatus(backend.name, "", backend), backend)
        return [json.dumps([status.backend is None, status.problem]).encode()]

    return answer


def _find(name: str) -> Backend:
    entries = _entry_points(tuple(sys.path))
    for entry in entries:
        if entry.name == name and (backend := _load(entry).backend) and backend.name == name:
            return backend
    # An entry point need not be named after its backend, so look further before giving up.
    statuses = _load_all()
    matching = [status for status in statuses if status.name == name]
    for status in matching:
        if status.backend is not None:
            return status.backend
    if matching:
        raise BackendError(
            f"the plugin {name!r} from {matching[0].package} is {matching[0].status}"
        )
    names = {status.name for status in statuses}
    raise BackendError(f"unknown backend {name!r}: {suggest(name, names)}")


def _load_all() -> list[BackendStatus]:
    """In order of their claim to a name: first those whose entry point has it too."""
    entries = _entry_points(tuple(sys.path))
    return [_load(entry) for entry in sorted(entries, key=lambda e: _load(e).name != e.name)]


@frozen
class _Entry:
    name: str
    module: str
    package: str


@lru_cache(maxsize=1)
def _entry_points(search_path: tuple[str, ...]) -> tuple[_Entry, ...]:
    """Read again when the search path changes. Ours come first, so none can be displaced."""
    entries = [
        _Entry(point.name, point.value, f"{point.dist.name} {point.dist.version}")
        for point in metadata.entry_points(group=ENTRY_POINT_GROUP)
        if point.dist is not None
    ]
    return tuple(sorted(entries, key=lambda e: (not e.package.startswith("xlapy "), e.package)))


@cache
def _load(entry: _Entry) -> BackendStatus:
    try:
        plugin = metadata.EntryPoint(entry.name, entry.module, ENTRY_POINT_GROUP).load()
    except (Exception, SystemExit) as error:
        problem = f"cannot import {entry.module}: {describe_exception(error)}"
        return BackendStatus(entry.name, entry.package, problem=problem)
    try:
        backend = _call_hook(plugin, entry.module)
    except (Exception, SystemExit) as error:
        return BackendStatus(entry.name, entry.package, problem=describe_exception(error))
    return BackendStatus(backend.name, entry.package, backend)


def _call_hook(plugin: object, module: str) -> Backend:
    manager = pluggy.PluginManager(ENTRY_POINT_GROUP)
    manager.add_hookspecs(_Hooks)
    manager.register(plugin, module)
    manager.check_pending()
    if not manager.hook.xlapy_backend.get_hookimpls():
        raise BackendError(f"{module} has no function xlapy_backend marked with @hookimpl")
    backend = manager.hook.xlapy_backend()
    if not isinstance(backend, Backend):
        raise BackendError(f"xlapy_backend in {module} must return a Backend, not {backend!r}")
    backend.validate()
    return backend
