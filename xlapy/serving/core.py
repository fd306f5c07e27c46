"""The server without its ports: it keeps the manager in step with the config and the sources."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from attrs import evolve, field, frozen

from xlapy.backend import get_backend
from xlapy.backend.host import host_memory_bytes
from xlapy.runtime import Device
from xlapy.serving import config
from xlapy.serving.batch_sizes import BatchingParameters
from xlapy.serving.batching import Scheduler
from xlapy.serving.calls import Budget, Call, Served
from xlapy.serving.config import ModelConfig
from xlapy.serving.lifecycle.manager import Manager
from xlapy.serving.lifecycle.policy import POLICIES, State
from xlapy.serving.lifecycle.records import VersionStatus
from xlapy.serving.lifecycle.sources import Source, Stillness, announce
from xlapy.serving.metrics import Metrics
from xlapy.serving.options import ServerOptions
from xlapy.serving.plugins import Plugins
from xlapy.serving.servables.table import HOST
from xlapy.serving.status import Code, ServingError, as_serving_error, invalid, log
from xlapy.serving.versions import Facilities, VersionLoader

#: How long files must stand still at the start or in a reload, if polls are rarer, or never.
_LONGEST_PAUSE, _PAUSE_WITHOUT_POLLS = 5.0, 1.0


@frozen
class _Watched:
    config: ModelConfig
    source: Source
    device: Device
    stillness: Stillness = field(factory=Stillness)


def initial_models(options: ServerOptions, model: Path | None) -> list[ModelConfig]:
    if model and (options.model_config_file or options.model_base_path):
        raise invalid("give MODEL, or else --model_base_path or --model_config_file, not both")
    if options.model_config_file:
        return config.read_model_configs(options.model_config_file)
    if not model and not options.model_base_path:
        raise invalid("give MODEL, --model_base_path or --model_config_file")
    path = str(model or options.model_base_path)
    return [ModelConfig(options.model_name, path, options.model_platform, is_single=bool(model))]


class ServerCore:
    """Making one waits for a version of each model. `model` is one file or folder to serve."""

    def __init__(
        self,
        options: ServerOptions,
        model: Path | None = None,
        *,
        plugins: Plugins | None = None,
        ordinal: int = 0,
    ) -> None:
        self.options, self._ordinal = options, ordinal
        self._configured = initial_models(options, model)
        self.metrics_path = config.read_metrics_path(options.monitoring_config_file)
        batching = BatchingParameters() if options.enable_batching else None
        if options.batching_parameters_file:
            batching = config.read_batching(options.batching_parameters_file)
        self.devices: dict[str, Device] = {}
        self.manager: Manager[Served] = Manager(
            POLICIES[options.version_policy],
            capacity=self._capacity,
            max_retries=options.max_num_load_retries,
            retry_seconds=max(options.load_retry_interval_micros, 0) / 1e6,
            loads=ThreadPoolExecutor(options.num_load_threads or 1, "xlapy-load"),
            unloads=ThreadPoolExecutor(options.num_unload_threads or 1, "xlapy-unload"),
        )
        self.metrics = Metrics(self.manager, self.devices)
        self.budget = Budget(options)
        threads = max(options.rest_api_num_threads, options.grpc_max_threads)
        scheduler = Scheduler(batching.num_batch_threads if batching else threads)
        self._shared = Facilities(
            options, plugins or Plugins.installed(), scheduler, batching, self.metrics.observe_batch
        )
        self._watched: Mapping[str, _Watched] = {}
        self._complaints: dict[str, str] = {}
        self._polling, self._reloading = threading.RLock(), threading.Lock()
        self._closed = threading.Event()
        self._period = max(options.file_system_poll_wait_seconds, 0)
        self._pause = min(self._period, _LONGEST_PAUSE) or _PAUSE_WITHOUT_POLLS
        try:
            self._start()
        except BaseException:
            self.close(timeout=0)
            raise

    def call(self, name: str, version: int | str | None = None) -> Call:
        return Call(name, self.manager.acquire(name, version), self.options, self.budget)

    def status(self, name: str, version: int | str | None = None) -> list[VersionStatus]:
        number = self.manager.resolve(name, version)
        found = [each for each in self.manager.status(name) if number in (None, each.version)]
        if not found:
            which = "any versions" if number is None else f"version {number}"
            raise ServingError(Code.NOT_FOUND, f"Could not find {which} of model {name}")
        return found

    def poll(self, hurried: Collection[str] = ()) -> dict[str, set[int]]:
        """Look for versions now. Returns those that are aspired.

        New files must stand still for a poll period, or for a pause if their model is `hurried`.
        """
        aspired = {}
        with self._polling:
            for name, each in self._watched.items():
                make_loader = partial(VersionLoader, self._shared, each.config, each.device)
                choice, still = each.config.choice, each.stillness
                still.seconds = self._pause if name in hurried else max(self._period, self._pause)
                with self._reporting(f"the versions of {name} stay as they are"):
                    aspired[name] = announce(
                        self.manager, name, each.source, choice, make_loader, stillness=still
                    )
        return aspired

    def reload_for_client(self, models: Sequence[ModelConfig]) -> None:
        """A client may use only the folders and backends that the operator has named."""
        roots = self.options.model_root or [each.base_path for each in self._configured]
        backends = {"", self.options.backend, *[each.backend for each in self._configured]}
        for each in models:
            if not any(_is_under(each.base_path, root) for root in roots):
                problem = f"{each.base_path} is outside the server's roots; see --model_root"
                raise ServingError(Code.PERMISSION_DENIED, f"model {each.name}: {problem}")
            if each.backend not in backends:
                problem = f"the server was not configured with the backend {each.backend!r}"
                raise ServingError(Code.PERMISSION_DENIED, f"model {each.name}: {problem}")
        self.reload(models)

    def reload(self, models: Sequence[ModelConfig]) -> None:
        """Serve exactly these models, or else raise and go on with the present ones."""
        with self._reloading:
            old, new = self._watched, self._watch(models, is_reload=True)
            for each in models:
                self._check_labels(each, old[each.name].config.labels if each.name in old else {})
            added = new.keys() - old.keys()
            changed = {x for x in new if x in added or _origin(new[x]) != _origin(old[x])}
            try:
                # Try the new models first, so that no old one has left if they fail.
                self._apply({**new, **old}, added)
                self._require_loaded(added, excusing=Code.RESOURCE_EXHAUSTED)
                self._apply(new, changed)
                self._require_loaded(changed)
            except ServingError:
                self._apply(old, changed - added)
                raise

    def close(self, timeout: float | None = None) -> bool:
        """Unload everything. False if a load or a request is still running after `timeout`."""
        self._closed.set()
        with self._polling:
            self._watched = {}
        if is_closed := self.manager.close(timeout):
            self._shared.scheduler.close()
        return is_closed

    def _start(self) -> None:
        self._device("")
        watched = self._watch(self._configured, is_reload=False)
        self._apply(watched, watched)
        while missing := [x for x in self._configured if not self._available(x.name)]:
            for each in missing:
                self._wait_or_give_up(each)
            time.sleep(self._pause)
            self._settle([each.name for each in missing])
        for each in self._configured:
            self._check_labels(each, {})
        self._repeat(self.poll, self.options.file_system_poll_wait_seconds)
        if self.options.model_config_file:
            self._repeat(self._read_config, self.options.model_config_file_poll_wait_seconds)

    def _wait_or_give_up(self, model: ModelConfig) -> None:
        """As in TensorFlow Serving, wait for a version to appear, and for its retries."""
        name, awaited = model.name, f"a version in {model.base_path}"
        if self.manager.failures(name):
            if model.is_single or self.manager.has_given_up(name):
                self._require_loaded([name])
            awaited = "another attempt to load it; see --max_num_load_retries"
        elif not self._period and not self.manager.aspired(name):
            raise _no_version(model)
        with self._reporting(f"the ports stay shut until {name} is available"):
            raise ServingError(Code.UNAVAILABLE, f"waiting for {awaited}")

    def _repeat(self, function: Callable[[], object], seconds: float) -> None:
        def loop() -> None:
            while not self._closed.wait(seconds):
                function()

        if seconds > 0:
            threading.Thread(target=loop, name="xlapy-poll", daemon=True).start()

    def _read_config(self) -> None:
        with self._reporting("the config stays as it was"):
            models = config.read_model_configs(self.options.model_config_file, warn=False)
            if models != self._configured:
                self.reload(models)
                self._configured = models
                log.info("reloaded %s", self.options.model_config_file)

    @contextlib.contextmanager
    def _reporting(self, outcome: str) -> Iterator[None]:
        """Log an error that comes back at every poll only once."""
        try:
            yield
            self._complaints.pop(outcome, None)
        except Exception as error:
            if self._complaints.get(outcome) != repr(error):
                log.warning("%s: %s", outcome, as_serving_error(error))
            self._complaints[outcome] = repr(error)

    def _watch(self, models: Sequence[ModelConfig], is_reload: bool) -> dict[str, _Watched]:
        """Check what can be checked without loading anything."""
        plugins, watched = self._shared.plugins, {}
        for each in models:
            plugins.check_platform(each.platform)
            source = each.source(plugins)
            watched[each.name] = _Watched(each, source, self._device(each.backend))
            if each.name not in self._watched or self._watched[each.name].config != each:
                versions = source.versions().keys()
                if is_reload and not (each.choice.specific or versions) & versions:
                    raise _no_version(each)
        return watched

    def _apply(self, watched: Mapping[str, _Watched], awaited: Collection[str]) -> None:
        with self._polling:
            self._require_open()
            for name in self._watched.keys() - watched.keys():
                self.manager.set_labels(name, {})
                self.manager.aspire(name, {})
            for name, each in watched.items():
                self.manager.set_labels(name, each.config.labels)
            self._watched = watched
        self._settle(awaited)

    def _settle(self, awaited: Collection[str]) -> None:
        """Load what is wanted, and wait for the files that the `awaited` models depend on."""
        has_paused = False
        while True:
            # A version that fails makes an older one aspired, at the next poll.
            before, aspired = None, self.poll(awaited)
            while aspired != before:
                self.manager.wait_until_settled()
                before, aspired = aspired, self.poll(awaited)
            self.manager.wait_until_settled()
            with self._polling:
                self._require_open()
                waiting = [x for x in awaited if self._needs_moving_files(x, has_paused)]
            if not waiting:
                return
            if has_paused:
                with self._reporting("some files are still being written"):
                    raise ServingError(Code.UNAVAILABLE, f"waiting for {', '.join(waiting)}")
            time.sleep(self._pause)
            has_paused = True

    def _needs_moving_files(self, name: str, has_paused: bool) -> bool:
        """A long copy holds up no model that has another version to serve until a later poll."""
        moving, model = self._watched[name].stillness.moving, self._watched[name].config
        others = self._available(name) & self.manager.aspired(name).keys() - moving
        can_do_without = has_paused and self._period and moving.isdisjoint(model.labels.values())
        return bool(moving) and not (others and can_do_without)

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise ServingError(Code.UNAVAILABLE, "the server is shutting down")

    def _require_loaded(self, names: Collection[str], excusing: Code = Code.OK) -> None:
        for name in names:
            failures = self.manager.failures(name)
            if failures and len(failures) >= len(self.manager.aspired(name)):
                error = next(iter(failures.values()))
                if error.code is not excusing:
                    raise error.within(f"model {name} failed to load")

    def _available(self, name: str) -> set[int]:
        return {x.version for x in self.manager.status(name) if x.state is State.AVAILABLE}

    def _check_labels(self, model: ModelConfig, before: Mapping[str, int]) -> None:
        available = self._available(model.name)
        for label, version in model.labels.items():
            excused = self.options.allow_version_labels_for_unavailable_models
            if before.get(label) == version or (excused and label not in before):
                continue
            if version not in available:
                raise ServingError(
                    Code.FAILED_PRECONDITION,
                    f"Request to assign label {label!r} to version {version} of model "
                    f"{model.name}, which is not currently available for inference",
                )

    def _device(self, spec: str) -> Device:
        backend = get_backend(spec or self.options.backend)
        if backend.spec not in self.devices:
            is_default = backend.name == get_backend(self.options.backend).name
            self.devices[backend.spec] = Device(backend, self._ordinal if is_default else 0)
        return self.devices[backend.spec]

    def _capacity(self, name: str) -> int | None:
        descriptions = [device.executor.description for device in list(self.devices.values())]
        sizes = [each.memory_bytes for each in descriptions if each.name == name]
        sizes += [self.options.device_memory_bytes, host_memory_bytes() if name == HOST else 0]
        return min(filter(None, sizes), default=None)


def _no_version(model: ModelConfig) -> ServingError:
    problem = f"model {model.name} would have no version to serve in {model.base_path}"
    return ServingError(Code.NOT_FOUND, problem)


def _origin(watched: _Watched) -> ModelConfig:
    return evolve(watched.config, labels={})


def _is_under(path: str, root: str) -> bool:
    if "://" in path or "://" in root:
        return ".." not in path.split("/") and f"{path}/".startswith(f"{root.rstrip('/')}/")
    return "\0" not in path and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))
