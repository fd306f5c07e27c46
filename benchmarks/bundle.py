"""Times a bundle, built by the C compiler, against `cpu` with as many threads.

python -m benchmarks.bundle [--threads N] [MODEL ...]

A model is a file, "demo", "minilm", or the name of a workload. By default it times the demo and
every workload. MiniLM is one bundle with three capacities, timed at a length in each.
"""

from __future__ import annotations

import ctypes
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path

import click
import numpy as np

import xlapy
from benchmarks.timing import Effort, time_interleaved
from benchmarks.workloads import aligned, workloads
from xlapy.backend import AotCompilationOptions
from xlapy.importers.model import Model
from xlapy.ir import Array
from xlapy.runtime import compile_ahead_of_time

_MINILM_BUCKETS = {"batch_size": [1], "sequence_length": [32, 128, 512]}
_MINILM_LENGTHS = 20, 128, 384


class Bundle:
    def __init__(self, made: Mapping[str, bytes]) -> None:
        self.manifest = manifest = json.loads(made["net.manifest.json"])
        caller = Path(__file__).with_name("bundle.c")
        with tempfile.TemporaryDirectory() as folder:
            for name in ("net.h", "net.o"):
                Path(folder, name).write_bytes(made[name])
            flags = "-O2", "-fopenmp", "-fPIC", "-shared", "-I."
            subprocess.run(["cc", *flags, caller, "net.o", "-o", "net.so"], cwd=folder, check=True)
            self.library = ctypes.CDLL(f"{folder}/net.so")
        self.weights = aligned(np.frombuffer(made["net.weights.bin"], np.uint8))
        self.memory = aligned(np.zeros(manifest["memory_bytes"], np.uint8))
        if code := self.library.start(self.weights.ctypes, self.memory.ctypes):
            raise RuntimeError(f"the bundle's init gave {code}")

    def call(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Callable[[], int]:
        """The arrays must outlive it."""
        ports = self.manifest["inputs"] + self.manifest["outputs"]
        rank = max(1, *(len(each["shape"]) for each in ports))
        fields = [("data", "P"), ("size", "P"), ("rank", "i"), ("shape", "q", (rank,))]

        def tensors(arrays: Sequence[Array]) -> ctypes.c_void_p:
            rows = [
                (x.ctypes.data, x.nbytes, x.ndim, (*x.shape, *[0] * rank)[:rank]) for x in arrays
            ]
            return np.array(rows, np.dtype(fields, align=True)).ctypes.data_as(ctypes.c_void_p)

        run, given, wanted = self.library.run, tensors(inputs), tensors(outputs)
        return lambda: run(given, wanted)


def open_model(name: str) -> tuple[Model, dict[str, Sequence[Array]]]:
    """With its inputs for each row of the table."""
    rng = np.random.default_rng(0)
    if workload := workloads().get(name):
        return xlapy.parse(workload.lower().as_text()), {name: workload.inputs()}
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        model = xlapy.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        sentences = (rng.integers(1000, 30000, (1, length)) for length in _MINILM_LENGTHS)
        return model, {f"minilm 1x{x.size}": (x, x * 0 + 1, x * 0) for x in sentences}
    path = str(files("xlapy.cli") / "demo_data/digits.mlir") if name == "demo" else name
    model = xlapy.load(path)
    types = [parameter.type for parameter in model.specialize().main.parameters]
    inputs = [aligned((rng.random(each.shape) / 8).astype(each.dtype)) for each in types]
    return model, {Path(name).stem: inputs}


def compare(name: str, threads: int) -> Iterator[str]:
    (model, rows), buckets = open_model(name), _MINILM_BUCKETS if name == "minilm" else None
    options = AotCompilationOptions(threads=threads)
    bundle = Bundle(compile_ahead_of_time(model, options, buckets=buckets))
    run = xlapy.compile(model, f"cpu:threads={threads}", buckets=buckets, lazy=True)
    for label, inputs in rows.items():
        expected = [np.array(each) for each in run(*inputs)]
        outputs = [aligned(np.zeros_like(each)) for each in expected]
        call = bundle.call(inputs, outputs)
        if code := call():
            raise RuntimeError(f"{label}: the bundle gave {code}")
        for actual, wanted in zip(outputs, expected):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)
        timings = time_interleaved([call, lambda x=inputs: run(*x)], Effort())
        ours, jit = (timing.median for timing in timings)
        yield f"{label:20} {ours * 1e6:12.1f} {jit * 1e6:12.1f} {ours / jit:6.2f}"


@click.command()
@click.argument("models", nargs=-1)
@click.option("--threads", default=1, help="For the bundle's pool, and for cpu.")
def main(models: Sequence[str], threads: int) -> None:
    print(f"{'model':20} {'bundle (us)':>12} {'cpu (us)':>12} {'ratio':>6}")
    for name in models or ["demo", *workloads()]:
        for line in compare(name, threads):
            print(line, flush=True)


if __name__ == "__main__":
    main()
