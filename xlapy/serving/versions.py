"""Turns a version's folder into what the server holds for it: a servable and its queue."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from attrs import frozen

from xlapy.errors import XlapyError
from xlapy.runtime import Device
from xlapy.serving.batch_sizes import BatchingParameters
from xlapy.serving.batching import BatchQueue, Scheduler
from xlapy.serving.calls import Budget, Call, Served
from xlapy.serving.config import ModelConfig, read_batching
from xlapy.serving.lifecycle.loader import Loader
from xlapy.serving.lifecycle.manager import Handle
from xlapy.serving.lifecycle.sources import revision_of
from xlapy.serving.options import ServerOptions
from xlapy.serving.plugins import Plugins
from xlapy.serving.protocol import warmup
from xlapy.serving.servables.interface import LoadContext, Servable
from xlapy.serving.status import SEE_THE_LOG, Code, ServingError, as_serving_error

_BATCHING_FILE = "batching_params.pbtxt"


@frozen
class Facilities:
    """What all versions share."""

    options: ServerOptions
    plugins: Plugins
    scheduler: Scheduler
    batching: BatchingParameters | None
    observe_batch: Callable[[str, int, int], None]


class VersionLoader(Loader[Served]):
    """Picks the kind anew at each attempt, since a half-copied folder may not show it yet."""

    def __init__(self, shared: Facilities, model: ModelConfig, device: Device, path: Path) -> None:
        self._shared, self._model, self._device, self._path = shared, model, device, path
        self._inner: Loader[Servable] | None = None
        self._batching = shared.batching
        self._files = revision_of(path)
        self.revision = self._files, device.name, model.platform or "tensorflow"

    def estimate_memory(self) -> Mapping[str, int]:
        options, own = self._shared.options, self._path / _BATCHING_FILE
        if options.enable_per_model_batching_parameters and own.exists():
            self._batching = read_batching(own)
        context = LoadContext(self._device, options, self._batching)
        with _keeping_contents_private(self._path):
            kind = self._shared.plugins.kind(self._model.platform, self._path)
            self._inner = kind.make_loader(self._path, context)
            return self._inner.estimate_memory()

    def load(self) -> Served:
        assert self._inner is not None
        shared = self._shared
        observe = partial(shared.observe_batch, self._model.name)
        limit = shared.options.max_pending_requests
        with _keeping_contents_private(self._path):
            servable = self._inner.load()
        return Served(servable, BatchQueue(shared.scheduler, self._batching, limit, observe))

    def warm_up(self, servable: Served) -> None:
        assert self._inner is not None
        with _keeping_contents_private(self._path):
            self._inner.warm_up(servable.servable)
        options, requests = self._shared.options, self._path / warmup.WARMUP_FILE
        if options.enable_model_warmup and requests.exists():
            handle = Handle(0, servable, lambda: None)
            with Call(self._model.name, handle, options, Budget(options)) as call:
                asyncio.run(warmup.replay(requests, call))
        if revision_of(self._path) != self._files:
            raise ServingError(Code.UNAVAILABLE, f"{self._path} changed while it was being loaded")

    def unload(self) -> None:
        inner, self._inner = self._inner, None
        if inner:
            inner.unload()


@contextlib.contextmanager
def _keeping_contents_private(path: Path) -> Iterator[None]:
    """A reader's error may quote the file that it could not read, so clients get only the place."""
    try:
        yield
    except XlapyError as failure:
        error = as_serving_error(failure)
        # The other codes name an op, a size or a device.
        if isinstance(failure, ServingError) or error.code is not Code.INVALID_ARGUMENT:
            raise
        place = re.search(rf"{re.escape(str(path))}(/[\w./-]+)?(:[0-9]+){{0,2}}", error.message)
        public = f"{place[0] if place else path}: this is damaged or not valid; {SEE_THE_LOG}"
        raise ServingError(error.code, error.message, public=public) from None
