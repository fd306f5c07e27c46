"""What can go wrong with a backend or its device."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from xlapy.errors import LimitError, UnsupportedError, XlapyError
from xlapy.ir import Node


class BackendError(XlapyError):
    """A backend is unknown, badly configured, or broke the contract."""


class BackendUnavailableError(BackendError):
    """The backend is sound, but this machine lacks its device or driver."""


class RejectedError(UnsupportedError):
    """Raised by `Compiler.compile` to turn down a partition. xlapy splits it or falls back.

    Naming the `node` at fault, if there is one, saves the compiles that would search for it.
    """

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.node = node


class DeviceError(XlapyError):
    """Work on a device failed. It sticks to the stream that ran the work."""


class OutOfMemoryError(DeviceError):
    """An allocation did not fit. The device stays usable."""

    def __init__(
        self,
        needed: int,
        free: int | None = None,
        device: str = "the device",
        *,
        largest: int | None = None,
    ) -> None:
        super().__init__(needed, free, device)
        self.needed = needed
        self.free = free
        self.device = device
        #: The most that one allocation may be, if that is the limit that it met.
        self.largest = largest

    def __str__(self) -> str:
        free = "" if self.free is None else f", {self.free:,} free"
        limit = "" if self.largest is None else f", and its largest allocation is {self.largest:,}"
        return f"out of memory on {self.device}: {self.needed:,} bytes needed{free}{limit}"


def describe_exception(error: BaseException) -> str:
    """Our own errors explain themselves; anyone else's need their type too."""
    return str(error) if isinstance(error, XlapyError) else f"{type(error).__name__}: {error}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a misspelt `word`: the nearest choice, and all of them."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.5)
    guess = f"did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}(choices: {', '.join(known) or 'none'})"


def blame(backend: str, doing: str, error: Exception, default: type[XlapyError]) -> XlapyError:
    """An error of the same broad kind as `error`, caused by it, that names the backend."""
    if isinstance(error, OutOfMemoryError):
        device = f"backend {backend!r}"
        return OutOfMemoryError(error.needed, error.free, device, largest=error.largest)
    kinds = (UnsupportedError, LimitError, BackendError, DeviceError)
    kind = next((kind for kind in kinds if isinstance(error, kind)), default)
    return kind(f"backend {backend!r} failed while {doing}: {describe_exception(error)}")


@contextmanager
def blaming(backend: str, doing: str, default: type[XlapyError] = BackendError) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise blame(backend, doing, error, default) from error
