"""Puts a backend's name on whatever goes wrong inside it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from xlapy.backend import BackendError, DeviceError, OutOfMemoryError
from xlapy.backend.errors import describe_exception
from xlapy.errors import LimitError, UnsupportedError, XlapyError


def blame(backend: str, doing: str, error: Exception, default: type[XlapyError]) -> XlapyError:
    """An error of the same broad kind as `error`, caused by it, that names the backend."""
    if isinstance(error, OutOfMemoryError):
        return OutOfMemoryError(error.needed, error.free, f"backend {backend!r}")
    kinds = (UnsupportedError, LimitError, BackendError, DeviceError)
    kind = next((kind for kind in kinds if isinstance(error, kind)), default)
    return kind(f"backend {backend!r} failed while {doing}: {describe_exception(error)}")


@contextmanager
def blaming(backend: str, doing: str, default: type[XlapyError] = BackendError) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise blame(backend, doing, error, default) from error
