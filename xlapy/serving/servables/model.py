"""A model in any format that `xlapy.load` reads, compiled for a backend."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from xlapy.errors import XlapyError
from xlapy.runtime import load
from xlapy.serving.batching import BatchQueue
from xlapy.serving.lifecycle.loader import Loader
from xlapy.serving.process import return_freed_memory
from xlapy.serving.servables.endpoint import Endpoint
from xlapy.serving.servables.interface import (
    DEFAULT_SIGNATURE,
    Kind,
    LoadContext,
    Servable,
    Tensors,
    files_with_suffix,
)
from xlapy.serving.status import invalid, log

if TYPE_CHECKING:
    from xlapy.serving.servables.saved_model import SavedModelEndpoint

_Endpoint: TypeAlias = "Endpoint | SavedModelEndpoint"
_SUFFIXES = (".mlir", ".mlirbc", ".onnx", ".pt2", ".xgraph", ".xlapy")
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


class ModelServable(Servable):
    def __init__(self, endpoints: Mapping[str, _Endpoint]) -> None:
        self._endpoints = endpoints
        self.signatures = {name: each.signature for name, each in endpoints.items()}

    def predict(self, signature: str, inputs: Tensors) -> Tensors:
        return self._endpoints[signature].predict(inputs)

    def submit(self, queue: BatchQueue, signature: str, inputs: Tensors) -> Future[Tensors]:
        return self._endpoints[signature].submit(queue, inputs)


class ModelLoader(Loader[Servable]):
    """Compiling needs no device, so the estimate comes from the compiled program itself."""

    def __init__(self, path: Path, context: LoadContext) -> None:
        self._path, self._context = path, context
        self._endpoints: dict[str, _Endpoint] = {}

    def estimate_memory(self) -> Mapping[str, int]:
        estimates = [each.estimate_memory() for each in self._read().values()]
        if None in estimates:
            files = self._path.rglob("*") if self._path.is_dir() else [self._path]
            estimates.append(sum(file.stat().st_size for file in files if file.is_file()))
        return {
            self._context.device.executor.description.name: max(each or 0 for each in estimates)
        }

    def load(self) -> ModelServable:
        for endpoint in self._read().values():
            endpoint.warm_up()
        return ModelServable(self._endpoints)

    def unload(self) -> None:
        while self._endpoints:
            self._endpoints.popitem()[1].close()
        gc.collect()
        self._context.device.close()
        return_freed_memory()

    def _read(self) -> Mapping[str, _Endpoint]:
        if not self._endpoints:
            makers = _signatures(_model_file(self._path), self._context)
            for name, make in makers.items():
                try:
                    self._endpoints[name] = make()
                except XlapyError as error:
                    # SavedModels often have a second signature that computes on strings.
                    is_last_hope = not self._endpoints and name == next(reversed(makers))
                    if name == DEFAULT_SIGNATURE or is_last_hope:
                        raise
                    log.warning("%s: the signature %s is left out: %s", self._path, name, error)
        return self._endpoints


def _signatures(path: Path, context: LoadContext) -> dict[str, Callable[[], _Endpoint]]:
    if not path.is_dir():
        return {DEFAULT_SIGNATURE: lambda: Endpoint(load(path), context)}
    from xlapy.importers.tensorflow import load_signatures  # These need an extra.
    from xlapy.serving.servables.saved_model import SavedModelEndpoint

    readers = load_signatures(path)

    def make(name: str) -> _Endpoint:
        return SavedModelEndpoint(readers[name](), context)

    return {name: partial(make, name) for name in readers}


def _is_saved_model(path: Path) -> bool:
    return any((path / name).exists() for name in _SAVED_MODEL_FILES)


def _model_file(path: Path) -> Path:
    if not path.is_dir() or _is_saved_model(path):
        return path
    found = files_with_suffix(path, _SUFFIXES)
    if len(found) != 1:
        wanted = f"a SavedModel or one {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]} file"
        names = ", ".join(each.name for each in found) or "none"
        raise invalid(f"{path} must hold {wanted}, and holds {names}")
    return found[0]


MODEL_KIND = Kind(
    "xlapy",
    ModelLoader,
    lambda path: _is_saved_model(path) or bool(files_with_suffix(path, _SUFFIXES)),
)
