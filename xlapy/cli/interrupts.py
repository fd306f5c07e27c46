"""Ends a command promptly and tidily on a signal, even while native code runs."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from xlapy.files import remove_unfinished

#: What a shell reports for a process that SIGINT ended.
INTERRUPTED = 130

_PATIENCE_SECONDS = 1.0
_SHOW_CURSOR = b"\x1b[?25h"
#: A signal with any other handler is left to whoever set that.
_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    **{x: signal.SIG_DFL for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP")},
}


class _Terminated(BaseException):
    """Unwinds the command, which removes its temporary files and ends its children."""


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C raises `KeyboardInterrupt`. SIGTERM and SIGHUP unwind, and then end the process.

    If that takes too long, another thread ends it.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    noticed = threading.Event()

    def notice(number: int, _: object) -> None:
        noticed.set()
        raise KeyboardInterrupt if number == signal.SIGINT else _Terminated(number)

    # The interpreter writes each signal's number here at once, whatever the main thread is doing.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=_watch, args=(reader, notice, noticed), daemon=True).start()
    previous = signal.set_wakeup_fd(writer.fileno())
    taken = [x for x, default in _DEFAULT_HANDLERS.items() if signal.getsignal(x) is default]
    try:
        for number in taken:
            signal.signal(number, notice)
        yield
    except _Terminated as terminated:
        (number,) = terminated.args
        remove_unfinished()  # Another thread may be writing too.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        _exit_now(number, b"")  # A container's first process survives its own signal.
    finally:
        for number in taken:
            signal.signal(number, _DEFAULT_HANDLERS[number])
        signal.set_wakeup_fd(previous)
        writer.close()


def _watch(signals: socket.socket, handler: object, noticed: threading.Event) -> None:
    with signals:
        while numbers := signals.recv(64):
            for number in numbers:
                if signal.getsignal(number) is not handler:
                    continue
                if number != signal.SIGINT:
                    time.sleep(_PATIENCE_SECONDS)
                    _exit_now(number, b"")
                if not noticed.wait(_PATIENCE_SECONDS):
                    _exit_now(number, b"\ninterrupted\n")


def _exit_now(number: int, message: bytes) -> NoReturn:
    with contextlib.suppress(OSError):  # After SIGHUP there is no terminal.
        # A spinner may have hidden the cursor.
        os.write(2, (_SHOW_CURSOR if os.isatty(2) else b"") + message)
    remove_unfinished()
    os._exit(128 + number)
