"""Runs a vendor's graph compiler in another process, where it may crash or hang.

That is a new interpreter, kept for later compiles. A forked copy of a process with threads, such
as JAX's or a server's, may inherit a lock that nobody will release. So only a backend that a new
interpreter cannot load is forked.
"""

from __future__ import annotations

import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Any

from xlapy.archive.container import pieces
from xlapy.archive.encoding import Encoder
from xlapy.backend import Backend, BackendError, Compiler, RejectedError, get_backend, pack, unpack
from xlapy.backend.compiler import compile_whole
from xlapy.backend.errors import describe_exception
from xlapy.child.supervisor import Child, ChildError, HungError, IdleWorkers
from xlapy.errors import UnsupportedError, XlapyError
from xlapy.ir import Function

#: What happened, as a word, and then its details. See `outcome_of`.
Outcome = tuple[Any, ...]
#: A partition and its aliases.
Job = tuple[Function, Mapping[int, int]]

#: Loading the backend counts against this, and not against its `compile_timeout`.
_START_SECONDS = 300
_NAME = "its compiler"
#: Each is kept under the backend and the surroundings that it started with.
_idle = IdleWorkers(most=4)


def outcome_of(compiler: Compiler, job: Job) -> Outcome:
    try:
        made = compile_whole(compiler, *job)
        return "compiled", bytes(made.serialize_code()), tuple(made.constants), made.scratch_size
    except RejectedError as error:
        places = (at for at, node in enumerate(job[0].nodes) if node is error.node)
        return "rejected", str(error), next(places, None)
    except Exception as error:
        kind = "unsupported" if isinstance(error, UnsupportedError) else "failed"
        return kind, describe_exception(error)


def compile_elsewhere(
    backend: Backend, compiler: Compiler, job: Job, timeout: float
) -> Outcome | None:
    """None if there is no way to make such a process."""
    try:
        if outcome := _ask_a_worker(backend, job, timeout):
            return outcome
        return _ask_a_fork(compiler, job, timeout) if hasattr(os, "fork") else None
    except HungError:
        raise BackendError(f"{_NAME} hung, and was stopped after {timeout:g} s") from None
    except ChildError as error:
        if error.status is not None and error.status < 0:
            raise BackendError(f"{_NAME} crashed ({signal.strsignal(-error.status)})") from None
        raise BackendError(str(error)) from None


def _ask_a_worker(backend: Backend, job: Job, timeout: float) -> Outcome | None:
    """None unless the backend is an installed plugin, and the graph's classes can be imported."""
    spec, encoder = backend.spec, Encoder()
    try:
        if get_backend(spec) != backend:
            return None
        graph = b"".join(pieces(encoder.encode(job), encoder.blobs))
        key = spec, os.getcwd(), dict(os.environ), list(sys.path)
        if (worker := _idle.take(key)) is None:
            worker = Child.worker(
                __name__, spec, name=_NAME, shares_stderr=True, may_dump_core=True
            )
            worker.ask(timeout=_START_SECONDS)
    except (XlapyError, OSError):
        return None
    classes = [f"{each.__module__}:{each.__qualname__}" for each in encoder.classes]
    (reply,) = worker.ask(pack(classes), graph, timeout=timeout)
    outcome = tuple(unpack(reply))
    if outcome[0] == "failed":
        worker.close()  # Whatever state the failure left must not reach the next compile.
    else:
        _idle.keep(worker, key)
    return None if outcome[0] == "unreadable" else outcome


def start(spec: str) -> Callable[..., list[bytes]]:
    """The worker's job. A request with no frames only shows that the backend has loaded."""
    try:
        compiler = get_backend(spec).create_compiler()
    except XlapyError:
        sys.exit(1)

    def answer(*request: bytes) -> list[bytes]:
        return [pack(_answer(compiler, request[1], unpack(request[0])))] if request else []

    return answer


def _answer(compiler: Compiler, graph: bytes, class_names: list[str]) -> Outcome:
    try:
        job = unpack(graph, [pkgutil.resolve_name(each) for each in class_names])
    except (XlapyError, ImportError, AttributeError, ValueError):
        return ("unreadable",)
    return outcome_of(compiler, job)


def _ask_a_fork(compiler: Compiler, job: Job, timeout: float) -> Outcome:
    fork = Child(lambda: [pack(outcome_of(compiler, job))], _NAME, may_dump_core=True)
    return tuple(unpack(fork.reply_of_fork(timeout)[0]))
