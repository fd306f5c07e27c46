"""A process at the end of two pipes, which may die or hang and is never left behind."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, NoReturn

from xlapy.child import worker
from xlapy.errors import UnsupportedError, XlapyError

_MESSAGE_LIMIT = 1500
#: How long a process that has closed its pipe may take to end.
_EXIT_SECONDS = 10
#: A worker whose parent is gone ends itself this long after the timeout.
_ORPHAN_SECONDS = 10
_WARNING = re.compile(r"^(?:\S+ )?warning: .*\n?", re.MULTILINE)
_children: weakref.WeakSet[Child] = weakref.WeakSet()

#: A command, or a function for a forked copy of this process, which gives the frames of a reply.
Program = Sequence[str] | Callable[[], Sequence[bytes]]


class ChildError(XlapyError):
    """The process did not start, died or hung. It is gone."""

    def __init__(self, message: str, status: int | None = None, output: str = "") -> None:
        super().__init__(message)
        #: Negative for a signal. None if it did not end by itself.
        self.status = status
        #: The last that it wrote to standard error.
        self.output = output


class HungError(ChildError):
    """Its time ran out."""


def describe_exit(status: int, messages: str) -> str:
    if status >= 0:
        cause = f"exited with status {status}"
    else:
        cause = f"died of signal {-status} ({signal.strsignal(-status)})"
    # Warnings come first, and could fill all the room.
    said = _WARNING.sub("", messages).strip() or messages.strip()
    return f"{cause}: {said[:_MESSAGE_LIMIT]}" if said else cause


class Child:
    """`timeout` bounds, in seconds, each wait for the process to take or give the next byte."""

    def __init__(
        self,
        program: Program,
        name: str,
        timeout: float = math.inf,
        *,
        environment: Mapping[str, str] | None = None,
        shares_stderr: bool = False,
        may_dump_core: bool = False,
    ) -> None:
        if os.name != "posix":
            raise UnsupportedError(f"running {name} needs Linux, macOS or another POSIX system")
        self.name, self.timeout, self._deadline = name, timeout, math.inf
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as its:
            self._log = ours.enter_context(tempfile.TemporaryFile(buffering=0))
            stdin, self._input = _pipe(its, ours)
            self._output, stdout = _pipe(ours, its)
            watched, _lifeline = _pipe(its, ours)
            try:
                if callable(program):
                    if (pid := os.fork()) == 0:
                        _be_the_fork(program, stdout, ours)
                    # Both sides make the group, so it exists whichever of them runs first.
                    with contextlib.suppress(OSError):
                        os.setpgid(pid, pid)
                else:
                    stderr = None if shares_stderr else self._log
                    pid = _spawn(program, stdin, stdout, stderr, watched, environment)
            except (OSError, ValueError) as error:
                raise ChildError(f"cannot start {name}: {error}") from None
            self._group = _Group(pid, ours.pop_all())
            self._close = weakref.finalize(self, self._group.close)
            _children.add(self)
            _bind_to_this_process(pid, watched, may_dump_core)
        os.set_blocking(self._input.fileno(), False)

    @classmethod
    def worker(cls, job: str, *arguments: str, name: str, **options: Any) -> Child:
        """A new interpreter that answers `ask`. See `xlapy.child.worker` for what a job is."""
        # It must find the packages that this process found, however it did.
        path = json.dumps([each for each in sys.path if isinstance(each, str)])
        return cls([sys.executable, "-P", worker.__file__, path, job, *arguments], name, **options)

    @property
    def pid(self) -> int:
        return self._group.pid

    @property
    def is_open(self) -> bool:
        return self._close.alive

    @property
    def is_running(self) -> bool:
        return self.is_open and self._group.wait(0) is None

    def close(self, grace: float = 0) -> None:
        """With its input closed, it has `grace` seconds to end by itself."""
        try:
            if grace and self.is_open:
                self._input.close()
                self._group.wait(grace)
        finally:
            self._close()

    def interrupt(self) -> None:
        """Kill it from any thread. The thread that is talking to it gets the error."""
        if self.is_open:
            self._group.kill()

    def ask(self, *request: bytes, timeout: float, own_timeout: float | None = None) -> list[bytes]:
        """A worker's reply. After `own_timeout` it prints its stacks and ends itself."""
        limit = timeout + _ORPHAN_SECONDS if own_timeout is None else own_timeout
        with self._within(timeout):
            for piece in worker.encode_frames([str(limit).encode(), *request]):
                self.send(piece)
            return worker.read_frames(self.receive)

    def reply_of_fork(self, timeout: float) -> list[bytes]:
        with contextlib.closing(self), self._within(timeout):
            return worker.read_frames(self.receive)

    def finish(self, timeout: float) -> tuple[int, str]:
        """Let it run to its end, with no input. Gives its exit status and all that it said."""
        with contextlib.closing(self), self._within(timeout):
            self._input.close()
            said = bytearray()
            while piece := self._when_ready(self._output, select.POLLIN).read(1 << 16):
                said += piece
            if (status := self._group.wait(self._patience())) is None:
                raise self._hang()
            return status, said.decode(errors="replace") + self.messages()

    def send(self, data: bytes | memoryview) -> None:
        left = memoryview(data)
        while left:
            try:
                left = left[self._when_ready(self._input, select.POLLOUT).write(left) or 0 :]
            except BrokenPipeError:
                raise self._death() from None

    def receive(self, size: int) -> bytes:
        data = bytearray(size)
        self.receive_into(memoryview(data))
        return bytes(data)

    def receive_into(self, left: memoryview) -> None:
        while left:
            pipe = self._when_ready(self._output, select.POLLIN)
            if not (count := os.readv(pipe.fileno(), [left])):
                raise self._death()
            left = left[count:]

    def messages(self) -> str:
        """What it has written to standard error since the last time."""
        log = self._log.fileno()
        text = os.pread(log, os.fstat(log).st_size, 0)
        self._log.seek(0)
        self._log.truncate()
        return text.decode(errors="replace")

    @contextlib.contextmanager
    def _within(self, seconds: float) -> Iterator[None]:
        self.timeout, self._deadline = seconds, time.monotonic() + seconds
        try:
            yield
        except BaseException:
            self.close()  # After Ctrl-C too, since the two sides would be out of step.
            raise
        self._deadline = math.inf

    def _patience(self) -> float:
        return min(self.timeout, self._deadline - time.monotonic())

    def _when_ready(self, pipe: IO[bytes], event: int) -> IO[bytes]:
        poll, seconds = select.poll(), self._patience()
        poll.register(pipe, event)
        if seconds <= 0 or not poll.poll(min(seconds * 1000, 2**31 - 1)):
            raise self._hang()
        return pipe

    def _hang(self) -> HungError:
        output = self.messages()
        self.close()
        problem = f"{self.name} hung: it gave no answer in {self.timeout:g} seconds"
        return HungError(problem, output=output)

    def _death(self) -> ChildError:
        status, output = self._group.wait(_EXIT_SECONDS), self.messages()
        self.close()
        cause = "closed its pipe" if status is None else describe_exit(status, output)
        return ChildError(f"{self.name} {cause}", status, output)


def run_tool(command: Sequence[str], timeout: float) -> tuple[int, str]:
    """Run a compiler or a linker to its end. Gives its exit status and all that it said."""
    return Child(command, command[0]).finish(timeout)


class IdleWorkers:
    """Workers kept for later requests. It takes no lock, which a fork might inherit held."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._keys: dict[Child, object] = {}

    def take(self, key: object = None) -> Child | None:
        for child, kept_under in self._keys.copy().items():
            if kept_under == key and self._claim(child) and child.is_running:
                return child
        return None

    def keep(self, child: Child, key: object = None) -> None:
        self._keys[child] = key
        for oldest in list(self._keys)[: -self._most]:
            if self._claim(oldest):
                oldest.close()

    def _claim(self, child: Child) -> bool:
        return self._keys.pop(child, self) is not self


class _Group:
    """The process leads a group of its own, so that any tool that it starts ends with it."""

    def __init__(self, pid: int, files: contextlib.ExitStack) -> None:
        self.pid, self._files, self._parent = pid, files, os.getpid()
        self._status: int | None = None

    def wait(self, seconds: float) -> int | None:
        """The exit status, or None if it still runs after that time."""
        deadline, pause = time.monotonic() + seconds, 0.0005
        while self._status is None:
            try:
                ended, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # This process ignores SIGCHLD, so the status is lost.
                ended, status = self.pid, 0
            if ended:
                self._status = os.waitstatus_to_exitcode(status)
            elif time.monotonic() >= deadline:
                break
            else:
                time.sleep(pause := min(2 * pause, 0.02))
        return self._status

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        with self._files:
            if os.getpid() == self._parent:
                self.kill()
                self.wait(math.inf)


def _pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[IO[bytes], ...]:
    reading, writing = os.pipe()
    return (
        reader.enter_context(os.fdopen(reading, "rb", buffering=0)),
        writer.enter_context(os.fdopen(writing, "wb", buffering=0)),
    )


def _spawn(
    command: Sequence[str],
    stdin: IO[bytes],
    stdout: IO[bytes],
    stderr: IO[bytes] | None,
    watched: IO[bytes],
    environment: Mapping[str, str] | None,
) -> int:
    process = subprocess.Popen(
        command,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        pass_fds=[watched.fileno()],
        env={**os.environ, **environment} if environment else None,
        start_new_session=True,
    )
    process.returncode = 0  # `_Group` waits for it, so Popen must not.
    return process.pid


def _be_the_fork(
    work: Callable[[], Sequence[bytes]], pipe: IO[bytes], parents_files: contextlib.ExitStack
) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)
        parents_files.close()
        with open(pipe.fileno(), "wb") as replies:
            replies.writelines(worker.encode_frames(work()))
        status = 0
    finally:
        os._exit(status)


def _bind_to_this_process(pid: int, watched: IO[bytes], may_dump_core: bool) -> None:
    """Have the kernel signal the child's group when our end of a pipe closes, even on SIGKILL.

    PR_SET_PDEATHSIG will not do: it fires when the thread that started the child ends.
    """
    if sys.platform == "linux":
        import fcntl
        import resource

        with contextlib.suppress(OSError):
            fcntl.fcntl(watched, fcntl.F_SETOWN, -pid)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
            if not may_dump_core:  # An emulator would leave its guest's in the user's folder.
                resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))


def _disown_children() -> None:
    """They belong to the parent of this fork, which goes on talking to them."""
    for child in list(_children):
        child.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_children)
