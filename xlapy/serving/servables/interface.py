"""What the server needs of a servable: named tensors in, named tensors out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from attrs import field, frozen

from xlapy.ir import Array
from xlapy.runtime import Device
from xlapy.serving.batch_sizes import BatchingParameters
from xlapy.serving.batching import BatchQueue
from xlapy.serving.lifecycle.loader import Loader
from xlapy.serving.options import ServerOptions
from xlapy.serving.status import invalid

DEFAULT_SIGNATURE = "serving_default"
#: A string tensor is an array of `bytes` objects.
STRING = np.dtype(object)

Tensors: TypeAlias = Mapping[str, Array]


def describe(dtype: np.dtype[Any], shape: tuple[int | None, ...] | None) -> str:
    sizes = "..." if shape is None else ",".join("?" if x is None else str(x) for x in shape)
    return f"{'string' if dtype == STRING else dtype.name}[{sizes}]"


def _as_dtype(given: npt.DTypeLike) -> np.dtype[Any]:
    return np.dtype(given)


@frozen
class TensorSpec:
    """An open size is None, and so is a shape of open rank."""

    dtype: np.dtype[Any] = field(converter=_as_dtype)
    shape: tuple[int | None, ...] | None = None

    def admits(self, array: Array) -> bool:
        if self.shape is None:
            return bool(array.dtype == self.dtype)
        return (
            array.dtype == self.dtype
            and array.ndim == len(self.shape)
            and all(size in (None, given) for size, given in zip(self.shape, array.shape))
        )

    def __str__(self) -> str:
        return describe(self.dtype, self.shape)


@frozen
class SignatureDef:
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    #: The value of each input that a gRPC request may leave out.
    defaults: Tensors = field(factory=dict, kw_only=True, eq=False)
    #: If not, the server checks only the types of the inputs.
    checks_shapes: bool = field(default=True, kw_only=True)
    #: A serialized `SignatureDef` of TensorFlow, to give as metadata in place of these specs.
    metadata: bytes = field(default=b"", kw_only=True, repr=False)

    def check_names(self, given: Mapping[str, object]) -> None:
        if set(given) != self.inputs.keys():
            extra = ",".join(sorted(given.keys() - self.inputs.keys()))
            missing = ",".join(sorted(self.inputs.keys() - given.keys()))
            raise invalid(
                "input does not match signature. "
                f"Sent extra: {{{extra}}}. Missing but required: {{{missing}}}."
            )

    def check(self, inputs: Tensors) -> None:
        self.check_names(inputs)
        for name, spec in self.inputs.items():
            wanted = spec if self.checks_shapes else TensorSpec(spec.dtype)
            if not wanted.admits(array := inputs[name]):
                found = describe(array.dtype, array.shape)
                raise invalid(f"input {name!r} must be {spec}, not {found}")


class Servable(ABC):
    """The server checks each request against `signatures` first, and calls from many threads."""

    signatures: Mapping[str, SignatureDef]

    @abstractmethod
    def predict(self, signature: str, inputs: Tensors) -> Tensors: ...

    def submit(self, queue: BatchQueue, signature: str, inputs: Tensors) -> Future[Tensors]:
        """Start a request without blocking. Override this to batch, with `queue.submit`."""
        return queue.call(partial(self.predict, signature, inputs))


@frozen
class LoadContext:
    """Where and how a version is to run."""

    device: Device
    options: ServerOptions = field(factory=ServerOptions)
    batching: BatchingParameters | None = None


@frozen
class Kind:
    """A kind of servable, which a config names as `model_platform`."""

    platform: str
    #: Takes the version's file or folder.
    make_loader: Callable[[Path, LoadContext], Loader[Servable]]
    #: Whether a file or folder is of this kind, for a model whose config does not say.
    recognises: Callable[[Path], bool] = lambda path: False


def files_with_suffix(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Those in a folder, or `path` itself. Hidden files are what copying tools leave behind."""
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    return [x for x in candidates if x.suffix.lower() in suffixes and not x.name.startswith(".")]
