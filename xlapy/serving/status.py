"""The canonical status codes, and the error that carries one to a client."""

from __future__ import annotations

import enum
import logging

from xlapy.backend.errors import BackendError, DeviceError, OutOfMemoryError, describe_exception
from xlapy.errors import LimitError, StoppedError, UnsupportedError, XlapyError

log = logging.getLogger("xlapy.serving")

_LONGEST_MESSAGE = 2000
SEE_THE_LOG = "the server's log has the cause"


class Code(enum.IntEnum):
    """Numbered as in gRPC."""

    OK = 0
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14


HTTP_STATUS = {
    Code.OK: 200,
    Code.INVALID_ARGUMENT: 400,
    Code.DEADLINE_EXCEEDED: 504,
    Code.NOT_FOUND: 404,
    Code.PERMISSION_DENIED: 403,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.FAILED_PRECONDITION: 400,
    Code.UNIMPLEMENTED: 501,
    Code.INTERNAL: 500,
    Code.UNAVAILABLE: 503,
}


class ServingError(XlapyError):
    """A client reads `public`, which is the message unless that may quote the operator's data."""

    def __init__(self, code: Code, message: str, *, public: str | None = None) -> None:
        self.code, self.message = code, _sendable(message)
        self.public = self.message if public is None else _sendable(public)
        super().__init__(code, self.message)

    def __str__(self) -> str:
        return self.message

    def within(self, place: str) -> ServingError:
        return ServingError(self.code, f"{place}: {self}", public=f"{place}: {self.public}")


def _sendable(message: str) -> str:
    """A message may quote a client, so it is cut to fit a gRPC trailer and made valid UTF-8."""
    data = message.encode(errors="backslashreplace")
    if len(data) > _LONGEST_MESSAGE:
        data = data[:_LONGEST_MESSAGE] + b"..."
    return data.decode(errors="ignore")


def invalid(message: str) -> ServingError:
    return ServingError(Code.INVALID_ARGUMENT, message)


_CODES: tuple[tuple[type[BaseException], Code], ...] = (
    (OutOfMemoryError, Code.RESOURCE_EXHAUSTED),
    (MemoryError, Code.RESOURCE_EXHAUSTED),
    (LimitError, Code.RESOURCE_EXHAUSTED),
    (UnsupportedError, Code.UNIMPLEMENTED),
    (StoppedError, Code.DEADLINE_EXCEEDED),
    (DeviceError, Code.INTERNAL),
    (BackendError, Code.INTERNAL),
    (XlapyError, Code.INVALID_ARGUMENT),
    (FileNotFoundError, Code.NOT_FOUND),
    (OSError, Code.UNAVAILABLE),
)


def as_serving_error(error: BaseException) -> ServingError:
    """A new error with no traceback, whose frames would keep a servable's memory alive."""
    if isinstance(error, ServingError):
        return ServingError(error.code, error.message, public=error.public)
    for kind, code in _CODES:
        if isinstance(error, kind):
            lines = [str(error) or type(error).__name__, *getattr(error, "__notes__", ())]
            return ServingError(code, "\n".join(lines))
    log.error("unexpected error", exc_info=error)
    public = f"{type(error).__name__}: {SEE_THE_LOG}"
    return ServingError(Code.INTERNAL, describe_exception(error), public=public)
