"""Builds a bundle of any kind under the sanitizers, and calls it through its C interface."""

import contextlib
import json
import math
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.cli import shell
from xlapy.ir import ELEMENT_TYPES
from xlapy.runtime import compile_ahead_of_time

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_DTYPES = {str(each): each.dtype for each in ELEMENT_TYPES.values()}


class Held(NamedTuple):
    """A tensor with no data: state that stays in the bundle."""

    shape: tuple[int, ...]


class BundleError(Exception):
    """Its text is the error's name, or the check's code, and then the bundle's message."""


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return json.loads(next(y for x, y in files.items() if x.endswith(".manifest.json")))


class Bundle:
    """The arguments after the folder are those of `compile_ahead_of_time`."""

    def __init__(self, folder, *arguments, **keywords):
        self.folder, self.files = folder, compile_ahead_of_time(*arguments, **keywords)
        self.manifest = write_files(folder, self.files)
        self.build(Path(__file__).with_name("bundle_driver.c"), "driver", "-pthread")

    def build(self, source, name, *flags):
        linked = [*self.manifest["sources"], *(f"-l{x}" for x in self.manifest["libraries"])]
        flags = "-std=c99", "-I.", *STRICT, *SANITIZED, *flags
        shell("cc", *flags, source, *linked, "-o", name, cwd=self.folder)

    @contextlib.contextmanager
    def open(self, weights=None, memory=None, pool=False):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([self.folder / "driver"], **pipes) as process:
            instance = Instance(process, self.manifest)
            instance.send_bytes(self.files["net.weights.bin"] if weights is None else weights)
            instance.send(self.manifest["memory_bytes"] if memory is None else memory, pool)
            instance.raise_for(*instance.outcome())
            yield instance
        assert process.returncode == 0


class Instance:
    def __init__(self, process, manifest):
        self.process, self.manifest, self.pool_calls = process, manifest, 0

    def send(self, *numbers):
        self.process.stdin.write(np.int64(numbers).tobytes())

    def send_bytes(self, content):
        self.send(len(content))
        self.process.stdin.write(content)

    def number(self):
        content = self.process.stdout.read(8)
        assert len(content) == 8, "the driver died"
        return int.from_bytes(content, "little", signed=True)

    def outcome(self):
        self.process.stdin.flush()
        return self.number(), self.process.stdout.read(self.number()).decode()

    def raise_for(self, code, message):
        if code:
            names = {number: name for name, number in self.manifest["errors"].items()}
            raise BundleError(f"{names.get(code, code)}: {message}")

    def __call__(self, *inputs, keep=(), sizes=None):
        """The outputs in `keep` are not read. `sizes` has other buffer sizes, by output."""
        ports = self.manifest["outputs"]
        room = [
            -1 if at in keep else (sizes or {}).get(at, x["bytes"]) for at, x in enumerate(ports)
        ]
        self.send(1)
        for each in inputs:
            self.send(len(each.shape), *each.shape)
            if isinstance(each, Held):
                self.send(-1)
            else:
                self.send_bytes(each.tobytes())
        self.send(*room)
        outcome, self.pool_calls = self.outcome(), self.number()
        self.raise_for(*outcome)
        return [self.output(size, _DTYPES[port["type"]]) for size, port in zip(room, ports)]

    def output(self, size, dtype):
        shape = tuple(self.number() for _ in range(self.number()))
        if size < 0:
            return Held(shape)
        return np.frombuffer(self.process.stdout.read(size), dtype, math.prod(shape)).reshape(shape)
