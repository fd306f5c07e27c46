"""Times a bundle, linked by the C compiler, against `cpu:threads=1` on the same models.

python -m benchmarks.bundle [MODEL ...]

A model is a file, "demo", or the name of a workload. By default it times the demo and them all.
"""

from __future__ import annotations

import ctypes
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

import xlapy
from benchmarks.timing import Effort, time_interleaved
from benchmarks.workloads import aligned, workloads
from xlapy.importers.model import Model
from xlapy.ir import Array
from xlapy.runtime import compile_ahead_of_time


def load_bundle(model: Model, inputs: Sequence[Array]) -> Callable[[], object]:
    made = compile_ahead_of_time(model)
    manifest = json.loads(made["net.manifest.json"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "net.o").write_bytes(made["net.o"])
        subprocess.run(["cc", "-shared", "net.o", "-o", "net.so"], cwd=folder, check=True)
        entry = ctypes.CDLL(f"{folder}/net.so").net
    weights = aligned(np.frombuffer(made["net.weights.bin"], np.uint8))
    io, scratch = (
        aligned(np.zeros(manifest[x], np.uint8)) for x in ("mutable_bytes", "activation_bytes")
    )
    for port, array in zip(manifest["inputs"], inputs):
        io[port["offset"] :][: port["bytes"]] = array.reshape(-1).view(np.uint8)
    # Each pointer keeps its array alive.
    regions = [each.ctypes.data_as(ctypes.c_void_p) for each in (weights, io, scratch)]
    return lambda: entry(*regions)


def open_model(name: str) -> tuple[Model, Sequence[Array]]:
    if workload := workloads().get(name):
        return xlapy.parse(workload.lower().as_text()), workload.inputs()
    path = str(files("xlapy.cli") / "demo_data/digits.mlir") if name == "demo" else name
    model, rng = xlapy.load(path), np.random.default_rng(0)
    types = [parameter.type for parameter in model.specialize().main.parameters]
    return model, [aligned((rng.random(each.shape) / 8).astype(each.dtype)) for each in types]


def compare(name: str) -> str:
    model, inputs = open_model(name)
    run = xlapy.compile(model, "cpu:threads=1")
    calls = [load_bundle(model, inputs), lambda: run(*inputs)]
    bundle, jit = (timing.median for timing in time_interleaved(calls, Effort()))
    return f"{Path(name).stem:20} {bundle * 1e6:12.1f} {jit * 1e6:14.1f} {bundle / jit:6.2f}"


if __name__ == "__main__":
    print(f"{'model':20} {'bundle (us)':>12} {'threads=1 (us)':>14} {'ratio':>6}")
    for given in sys.argv[1:] or ["demo", *workloads()]:
        print(compare(given), flush=True)
