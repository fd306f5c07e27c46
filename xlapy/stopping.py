"""Stops a call from another thread. Only loops look: all other work ends by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from xlapy.errors import StoppedError

P = ParamSpec("P")
R = TypeVar("R")


class StopFlag:
    """Once it is set, a model that runs inside `call` raises `StoppedError` at its next loop."""

    def __init__(self) -> None:
        self.is_set = False
        self._listeners: list[Callable[[], None]] = []

    def set(self) -> None:
        self.is_set = True
        for listener in self._listeners.copy():
            listener()

    def call(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call `function` on this thread. A flag that is in force already still counts."""
        outer = current_flag.get()
        token = current_flag.set(self)
        try:
            with outer.listening(self.set) if outer else nullcontext():
                return function(*args, **kwargs)
        finally:
            current_flag.reset(token)

    @contextmanager
    def listening(self, listener: Callable[[], None]) -> Iterator[None]:
        """`listener` is called at least once if the flag is set before the block ends."""
        self._listeners.append(listener)
        try:
            if self.is_set:
                listener()
            yield
        finally:
            self._listeners.remove(listener)


current_flag: ContextVar[StopFlag | None] = ContextVar("xlapy_stop_flag", default=None)


def raise_if_stopped() -> None:
    """For each step of a loop that the host drives."""
    if (flag := current_flag.get()) is not None and flag.is_set:
        raise StoppedError("the call was stopped before its loop ended")
