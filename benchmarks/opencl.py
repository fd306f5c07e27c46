"""Times MiniLM on `opencl` beside `cpu`, and the first result of a cold and of a warm process.

python -m benchmarks.opencl [BACKEND]

Both processes run with PoCL's own cache off. Its log tells how many kernels it builds.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

import xlapy
from benchmarks.exports import minilm
from benchmarks.timing import Effort, time_interleaved, timed
from xlapy.ir import Array

SHAPES = [(1, 16), (1, 128), (8, 128)]
_FIRST_RESULT = """
import sys, numpy as np, xlapy
tokens = np.ones((1, 128), np.int64)
run = xlapy.compile(xlapy.load(sys.argv[1]), sys.argv[2], fallback=False)
np.asarray(run(tokens, tokens, 0 * tokens)[0])
"""
_POCL_BUILT = "Built a "


def sentences(shape: tuple[int, int]) -> list[Array]:
    tokens = np.random.default_rng(0).integers(1000, 30000, shape)
    return [tokens, np.ones_like(tokens), 0 * tokens]


def compare(backend: str) -> None:
    model = xlapy.load(minilm())
    runs = [xlapy.compile(model, each, fallback=False) for each in (backend, "cpu")]
    print(f"{'MiniLM':8} {'opencl (ms)':>12} {'cpu (ms)':>10} {'ratio':>6} {'max error':>10}")
    for shape in SHAPES:
        inputs = sentences(shape)
        calls = [lambda run=run, inputs=inputs: np.asarray(run(*inputs)[0]) for run in runs]
        error = np.abs(calls[0]() - calls[1]()).max()
        ours, cpu = (timing.median for timing in time_interleaved(calls, Effort()))
        size = "x".join(map(str, shape))
        print(f"{size:8} {ours * 1e3:12.2f} {cpu * 1e3:10.2f} {ours / cpu:6.2f} {error:10.1e}")


def first_results(backend: str) -> None:
    command = [sys.executable, "-c", _FIRST_RESULT, str(minilm()), backend]
    with tempfile.TemporaryDirectory() as cache:
        variables = {"XLAPY_CACHE": cache, "POCL_KERNEL_CACHE": "0", "POCL_DEBUG": "general"}
        env = os.environ | variables
        start = partial(subprocess.run, command, env=env, capture_output=True, text=True)
        for process in ("first", "second"):
            done, seconds = timed(start)
            if done.returncode:
                sys.exit(done.stderr[-2000:])
            built = done.stderr.count(_POCL_BUILT)
            print(f"The {process} process: {seconds:.1f} s to a result, PoCL built {built} kernels")


if __name__ == "__main__":
    spec = sys.argv[1] if sys.argv[1:] else "opencl"
    compare(spec)
    first_results(spec)
