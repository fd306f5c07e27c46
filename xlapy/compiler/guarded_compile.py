"""Runs a vendor's graph compiler in another process, where it may crash or hang.

That is a new interpreter, kept for later compiles. A forked copy of a process with threads, such
as JAX's or a server's, may inherit a lock that nobody will release. So only a backend that a new
interpreter cannot load is forked.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import IO, Any, NoReturn

from xlapy.archive.container import assemble
from xlapy.archive.encoding import Encoder
from xlapy.backend import BackendError, Compiler, RejectedError, get_backend, pack, unpack
from xlapy.backend.errors import describe_exception
from xlapy.compiler.target import Target
from xlapy.errors import UnsupportedError, XlapyError
from xlapy.ir import Function

#: What happened, as a word, and then its details. See `outcome_of`.
Outcome = tuple[Any, ...]

#: Loading the backend counts against this, and not against its `compile_timeout`.
_START_SECONDS = 300
#: A worker whose parent is gone ends itself this long after the timeout.
_GRACE_SECONDS = 10


def outcome_of(compiler: Compiler, function: Function) -> Outcome:
    try:
        made = compiler.compile(function)
        return "compiled", bytes(made.serialize_code()), tuple(made.constants), made.scratch_size
    except RejectedError as error:
        places = (at for at, node in enumerate(function.nodes) if node is error.node)
        return "rejected", str(error), next(places, None)
    except Exception as error:
        kind = "unsupported" if isinstance(error, UnsupportedError) else "failed"
        return kind, describe_exception(error)


def compile_elsewhere(target: Target, function: Function, timeout: float) -> Outcome | None:
    """None if there is no way to make such a process."""
    if outcome := _ask_a_worker(target, function, timeout):
        return outcome
    return _ask_a_fork(target, function, timeout) if hasattr(os, "fork") else None


def _send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8, "little"))
    pipe.write(data)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    """Empty if the other end is gone."""
    size = int.from_bytes(pipe.read(8), "little")
    data = pipe.read(size)
    return data if len(data) == size else b""


def _kill(pid: int) -> None:
    """It leads a group of its own, so any tool that it started ends too."""
    for kill in filter(None, (getattr(os, "killpg", None), os.kill)):
        with contextlib.suppress(OSError):
            kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))


@contextlib.contextmanager
def _watched(pid: int, seconds: float) -> Iterator[None]:
    """Ends the process after that time, which closes its pipes, or if the caller is interrupted."""
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        _kill(pid)

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), expire)
    timer.daemon = True
    timer.start()
    try:
        yield
    except BaseException:
        _kill(pid)
        raise
    finally:
        timer.cancel()
    if expired.is_set():
        raise BackendError(f"its compiler hung, and was stopped after {seconds:g} s")


def _death(status: int) -> BackendError:
    if status < 0:
        return BackendError(f"its compiler crashed ({signal.strsignal(-status)})")
    return BackendError(f"its compiler ended its process, with status {status}")


class _Worker:
    def __init__(self, spec: str) -> None:
        # It must find the packages that this process found, however it did.
        path = [each for each in sys.path if isinstance(each, str)]
        start = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m.serve()"
        command, pipe = [sys.executable, "-c", start, spec, *path], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, seconds: float, *request: bytes) -> Outcome:
        process, answer = self._process, b""
        assert process.stdin and process.stdout
        try:
            with _watched(process.pid, seconds):
                with contextlib.suppress(OSError):  # It died, and its status says how.
                    for frame in request:
                        _send(process.stdin, frame)
                    answer = _receive(process.stdout)
                status = None if answer else process.wait()
            if status is not None:
                raise _death(status)
        except BaseException:
            self.close()
            raise
        return tuple(unpack(answer))

    def close(self) -> None:
        if self.is_running:
            _kill(self._process.pid)
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()
        self._process.wait()


#: Each idle worker, after the backend and the surroundings that it started with.
_idle: list[tuple[object, _Worker]] = []
_idle_lock = threading.Lock()
_MAX_IDLE = 4


def _take(key: object) -> _Worker | None:
    with _idle_lock:
        found = next((pair for pair in _idle if pair[0] == key and pair[1].is_running), None)
        if found:
            _idle.remove(found)
    return found[1] if found else None


def _keep(key: object, worker: _Worker) -> None:
    with _idle_lock:
        _idle.append((key, worker))
        while len(_idle) > _MAX_IDLE:
            _idle.pop(0)[1].close()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop()[1].close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _ask_a_worker(target: Target, function: Function, timeout: float) -> Outcome | None:
    """None unless the backend is an installed plugin, and the graph's classes can be imported."""
    spec, encoder = target.backend.spec, Encoder()
    try:
        if get_backend(spec) != target.backend:
            return None
        graph = assemble(encoder.encode(function), encoder.blobs)
        key = spec, os.getcwd(), dict(os.environ), list(sys.path)
        if (worker := _take(key)) is None:
            worker = _Worker(spec)
            worker.ask(_START_SECONDS)
    except (XlapyError, OSError):
        return None
    classes = [f"{each.__module__}:{each.__qualname__}" for each in encoder.classes]
    outcome = worker.ask(timeout, pack((float(timeout), classes)), graph)
    if outcome[0] == "failed":
        worker.close()  # Whatever state the failure left must not reach the next compile.
    else:
        _keep(key, worker)
    return None if outcome[0] == "unreadable" else outcome


def serve() -> None:
    # Whatever the compiler prints or reads, the conversation stays out of its way.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        compiler = get_backend(sys.argv[1]).create_compiler()
    except XlapyError:
        sys.exit(1)
    _send(replies, pack(["ready"]))
    while header := _receive(requests):
        timeout, names = unpack(header)
        faulthandler.dump_traceback_later(min(timeout + _GRACE_SECONDS, 1e8), exit=True)
        _send(replies, pack(_answer(compiler, _receive(requests), names)))
        faulthandler.cancel_dump_traceback_later()


def _answer(compiler: Compiler, graph: bytes, class_names: list[str]) -> Outcome:
    try:
        function = unpack(graph, [pkgutil.resolve_name(each) for each in class_names])
    except (XlapyError, ImportError, AttributeError, ValueError):
        return ("unreadable",)
    return outcome_of(compiler, function)


def _ask_a_fork(target: Target, function: Function, timeout: float) -> Outcome:
    reading, writing = os.pipe()
    with open(reading, "rb") as answers:
        with open(writing, "wb") as pipe:
            if (child := os.fork()) == 0:
                _be_the_fork(target.compiler, function, pipe)
        status = None
        try:
            with _watched(child, timeout):
                answer = _receive(answers)
                status = os.waitpid(child, 0)[1]
        finally:
            if status is None:
                os.waitpid(child, 0)
    if not answer:
        raise _death(os.waitstatus_to_exitcode(status))
    return tuple(unpack(answer))


def _be_the_fork(compiler: Compiler, function: Function, pipe: IO[bytes]) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)
        _send(pipe, pack(outcome_of(compiler, function)))
        status = 0
    finally:
        os._exit(status)
