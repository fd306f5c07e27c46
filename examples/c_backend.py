"""A backend for a vendor whose code generator is not LLVM: it runs xlapy's kernels as C.

Lowering, fusion, memory planning, tiling and the C itself are all xlapy's. What is left is a
driver, which builds the source and calls its kernels. Run it to classify the demo's digits:

    python examples/c_backend.py

It needs GCC 12 or clang, as `cc` or as the command in the environment variable CC.
"""

from __future__ import annotations

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

import xlapy
from xlapy.backend import DeviceCode, DeviceDescription, Driver, DriverExecutor, KernelLaunch
from xlapy.codegen import Dialect, SourceCompiler, Vectors
from xlapy.ir import Array, aligned_empty
from xlapy.kernels import Machine

COMPILER = shlex.split(os.environ.get("CC") or "cc")
MACHINE = Machine(vector_bytes=16)
#: C99, with the vector extensions of GCC and clang.
DIALECT = Dialect(vectors=Vectors(lanes=4))


class HostDriver(Driver):
    """Its launches block, so it needs no queue."""

    description = DeviceDescription("host")

    def allocate(self, size: int) -> Array:
        return aligned_empty((size,), np.uint8)

    def free(self, memory: Array) -> None:
        """NumPy frees it."""

    def copy_in(self, memory: Array, data: Array) -> None:
        memory[: data.size] = data

    def copy_out(self, memory: Array, offset: int, data: Array) -> None:
        data[:] = memory[offset : offset + data.size]

    def load(self, code: DeviceCode) -> ctypes.CDLL:
        with tempfile.TemporaryDirectory() as folder:
            library = str(Path(folder, "kernels.so"))
            options = [*code.options.split(), "-shared", "-fPIC", "-o", library]
            command = [*COMPILER, *options, "-x", "c", "-", "-lm"]
            done = subprocess.run(command, input=code.image, capture_output=True, check=False)
            if done.returncode:
                raise RuntimeError(done.stderr.decode(errors="replace"))
            return ctypes.CDLL(library)

    def unload(self, module: ctypes.CDLL) -> None:
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(module._handle))

    def launch(
        self,
        queue: None,
        module: ctypes.CDLL,
        launch: KernelLaunch,
        arguments: Sequence[tuple[Array, int]],
    ) -> None:
        addresses = [memory.ctypes.data + offset for memory, offset in arguments]
        operands = (ctypes.c_void_p * len(addresses))(*addresses)
        for task in range(launch.tasks):
            getattr(module, launch.kernel)(operands, ctypes.c_int64(task))

    def wait(self, queue: None) -> None:
        pass


BACKEND = xlapy.Backend(
    name="c",
    api_version=1,
    summary="Kernels rendered as C",
    make_compiler=lambda: SourceCompiler(MACHINE, DIALECT, build_options="-O1"),
    make_executor=lambda: DriverExecutor(HostDriver()),
    check_available=lambda: None if shutil.which(COMPILER[0]) else "run: sudo apt install gcc",
)


def main() -> None:
    if reason := BACKEND.unavailable_reason():
        raise SystemExit(f"there is no C compiler; {reason}")
    data = files("xlapy.cli") / "demo_data"
    run = xlapy.compile(xlapy.load(str(data / "digits.mlir")), BACKEND, fallback=False)
    with np.load(str(data / "digits.npz")) as digits:
        guesses = np.asarray(run(digits["images"])[0]).argmax(axis=1)
        print(f"accuracy on {len(guesses)} digits: {np.mean(guesses == digits['labels']):.1%}")


if __name__ == "__main__":
    main()
