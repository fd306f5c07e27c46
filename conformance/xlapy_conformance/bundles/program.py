"""A bundle, linked with the kit's C harness, and run in a process that has no Python."""

from __future__ import annotations

import io
import json
import os
import shlex
import signal
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from attrs import frozen

from xlapy.backend import AotCompilationOptions, Backend, BackendError, DeviceError
from xlapy.compiler.settings import POISON_BYTE
from xlapy.errors import XlapyError
from xlapy.ir import ELEMENT_TYPES, Array
from xlapy.runtime import compile_ahead_of_time
from xlapy_conformance.encoding import Json
from xlapy_conformance.interface.properties import require

_NAME = "net"
_GUARD = bytes([POISON_BYTE]) * 256
_LOG_LINES = 14

#: A shape stands for state of that shape, which goes on from the run before.
Input: TypeAlias = Array | tuple[int, ...]


class NoBundleError(BackendError):
    """The backend wrote files, but they are not a bundle."""


class InitError(DeviceError):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"the bundle's init returned {code}: {message}")
        self.code = code


class DiedError(DeviceError):
    """The C program did not end well."""


@frozen
class Run:
    code: int
    message: str
    #: None of them, unless the code is 0.
    outputs: Sequence[Array] = ()

    def results(self) -> Sequence[Array]:
        if self.code:
            raise DeviceError(f"the bundle's run returned {self.code}: {self.message}")
        return self.outputs


class BundleProgram:
    def __init__(self, model: Any, backend: Backend, threads: int = 1, **options: Any) -> None:
        """`options` are those of `compile_ahead_of_time`."""
        chosen = AotCompilationOptions(entry_point=_NAME, threads=threads)
        files = compile_ahead_of_time(model, chosen, backend, **options)
        self.manifest: Json = json.loads(files.get(f"{_NAME}.manifest.json", b"{}"))
        if "sources" not in self.manifest:
            raise NoBundleError(f"it wrote only {', '.join(files)}")
        if "driver" in self.manifest and not self.manifest["driver"]["table"]:
            raise BackendError("its bundles have no driver table: set the compiler's driver_table")
        self.weights = files[f"{_NAME}.weights.bin"]
        self._executable = _link(files, self.manifest)

    def call_twice(self, inputs: Sequence[Array]) -> list[Sequence[Array]]:
        """The outputs of two runs, and of two more on a pool of threads if it can use one."""
        pools = (False, True) if self.manifest["threads"] > 1 else (False,)
        return [x.results() for pool in pools for x in self.run([inputs] * 2, has_pool=pool)]

    def run(
        self,
        calls: Sequence[Sequence[Input]],
        *,
        weights: bytes | None = None,
        has_pool: bool = False,
    ) -> list[Run]:
        """One init, a run for each call, and a free."""
        request = [_block(self.weights if weights is None else weights), _numbers(len(calls))]
        for inputs in calls:
            request += map(_input, inputs)
            for size in (port["bytes"] for port in self.manifest["outputs"]):
                request.append(_numbers(size, 0) + _block(_GUARD[:1] * size + _GUARD))
        with _folder({"harness": self._executable, "request": b"".join(request)}) as folder:
            (folder / "harness").chmod(0o700)
            command = [str(folder / "harness"), "request", "reply", *["pool"] * has_pool]
            if problem := _failure_of(command, folder):
                raise DiedError(f"the bundle's program {problem}")
            reply = _Reply((folder / "reply").read_bytes())
        code, message = reply.outcome()
        if code:
            raise InitError(code, message)
        return [self._read_run(reply, inputs) for inputs in calls]

    def _read_run(self, reply: _Reply, inputs: Sequence[Input]) -> Run:
        code, message = reply.outcome()
        for index, given in enumerate(inputs):
            _, data = reply.tensor()
            is_same = isinstance(given, tuple) or data == given.tobytes() + _GUARD
            require(is_same, f"the bundle wrote to its input {index}")
        outputs = []
        for index, port in enumerate(self.manifest["outputs"]):
            shape, data = reply.tensor()
            require(data.endswith(_GUARD), f"the bundle wrote past the end of its output {index}")
            if not code:
                outputs.append(np.ndarray(shape, ELEMENT_TYPES[port["type"]].dtype, data))
        require(reply.block() == _GUARD, "the bundle wrote past the end of its memory")
        return Run(code, message, outputs)


def _link(files: Mapping[str, bytes], manifest: Json) -> bytes:
    harness = resources.files(__package__).joinpath("harness.c").read_bytes()
    command = [
        *(_words("CC") or ["cc"]),
        *("-std=c99", "-pthread", f"-DGUARD_BYTES={len(_GUARD)}", f"-DPOISON_BYTE={POISON_BYTE}"),
        *_words("CFLAGS"),
        *("-o", "harness", "xlapy_harness.c", *manifest["sources"]),
        *_words("LDFLAGS"),
        *[f"-l{each}" for each in manifest["libraries"]],
    ]
    with _folder({**files, "xlapy_harness.c": harness}) as folder:
        if problem := _failure_of(command, folder):
            subject = f"the bundle for {target_of(manifest)} cannot be built here"
            raise XlapyError(f"{subject}: `{shlex.join(command)}` {problem}")
        return (folder / "harness").read_bytes()


def target_of(manifest: Json) -> str:
    """The first entry says the most: a triple, or a driver."""
    return str(next(iter(manifest["target"].values()), "its target"))


def _words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


@contextmanager
def _folder(files: Mapping[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="xlapy-bundle-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        yield Path(folder)


def _failure_of(command: Sequence[str], folder: Path) -> str:
    """It needs no timeout: the kit ends a worker that hangs, together with what that started."""
    try:
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        return f"cannot start: {error.strerror}"
    if not (status := done.returncode):
        return ""
    cause = f"died: {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"
    log = (done.stdout + done.stderr).decode(errors="replace").splitlines()
    return "\n".join([cause, *log[:_LOG_LINES]])


def _numbers(*values: int) -> bytes:
    return struct.pack(f"={len(values)}q", *values)


def _block(data: bytes) -> bytes:
    return _numbers(len(data)) + data


def _input(given: Input) -> bytes:
    if isinstance(given, tuple):
        return _numbers(-1, len(given), *given) + _block(b"")
    return _numbers(given.nbytes, given.ndim, *given.shape) + _block(given.tobytes() + _GUARD)


class _Reply(io.BytesIO):
    def number(self) -> int:
        return int(struct.unpack("=q", self.read(8))[0])

    def block(self) -> bytes:
        return self.read(self.number())

    def outcome(self) -> tuple[int, str]:
        return self.number(), self.block().decode(errors="replace")

    def tensor(self) -> tuple[list[int], bytes]:
        return [self.number() for _ in range(self.number())], self.block()
