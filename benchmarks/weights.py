"""Memory over the size of the weights, and a cache hit's time over a compile's.

    python -m benchmarks.weights [--mebibytes 256] [--shapes 30] [--layers 16] [--format onnx]

Each row is a new process, and its memory is the peak above that of `import xlapy`.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import xlapy
from benchmarks.jobs import peak_bytes
from xlapy.ir import F32, TensorType

FORMATS = ("onnx", "external.onnx", "mlir")


def write_model(path: Path, nbytes: int, layers: int) -> int:
    """A chain of dense layers with an open number of rows. Gives the weights' true size."""
    width = math.isqrt(nbytes // layers // 4)
    random = np.random.default_rng(0)
    weights = [random.random((width, width), np.float32) * (2 / width) for _ in range(layers)]
    (_write_text if path.suffix == ".mlir" else _write_onnx)(path, weights, width)
    return sum(each.nbytes for each in weights)


def _write_text(path: Path, weights: list[np.ndarray], width: int) -> None:
    rows, square = f"tensor<?x{width}xf32>", f"tensor<{width}x{width}xf32>"
    with path.open("w") as file:
        print(f"func.func @main(%x0: {rows}) -> {rows} {{", file=file)
        for at, each in enumerate(weights):
            print(f'%w{at} = stablehlo.constant dense<"0x{each.data.hex()}"> : {square}', file=file)
            print(
                f"%x{at + 1} = stablehlo.dot %x{at}, %w{at} : ({rows}, {square}) -> {rows}",
                file=file,
            )
        print(f"return %x{len(weights)} : {rows} }}", file=file)


def _write_onnx(path: Path, weights: list[np.ndarray], width: int) -> None:
    import onnx
    from onnx import helper, numpy_helper

    count = len(weights)
    first, last = (helper.make_tensor_value_info(f"x{at}", 1, ["rows", width]) for at in (0, count))
    nodes = [
        helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"x{at + 1}"]) for at in range(count)
    ]
    stored = [numpy_helper.from_array(each, f"w{at}") for at, each in enumerate(weights)]
    model = helper.make_model(helper.make_graph(nodes, "dense", [first], [last], stored))
    onnx.save(model, path, save_as_external_data="external" in path.name)


def measure(path: Path, shapes: int, cache: str, save_to: Path | None = None) -> dict[str, float]:
    """In a new process: the peak of bytes, and the seconds of each shape's compile."""
    command = [sys.executable, "-m", "benchmarks.weights", "--job"]
    command += map(str, (path, shapes, cache, save_to or ""))
    said = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return json.loads(said.stdout)


def _job(path: str, shapes: str, cache: str, save_to: str) -> None:
    os.environ["XLAPY_CACHE"] = cache
    bare, seconds, hits = peak_bytes(), [], 0
    run = xlapy.compile(xlapy.load(path), lazy=True)
    width = run.signature.inputs[0].type.shape[1]
    for rows in range(1, int(shapes) + 1):
        start = time.perf_counter()
        run.prepare(TensorType((rows, width), F32))
        seconds.append(time.perf_counter() - start)
        hits += run.report.loaded_from == "the compile cache"
        np.testing.assert_allclose(run(np.ones((rows, width), np.float32))[0], 1, rtol=0.3)
    if save_to:
        run.save(save_to)
    times = {"first": seconds[0], "median": statistics.median(seconds), "total": sum(seconds)}
    print(json.dumps({"bytes": peak_bytes() - bare, "hits": hits, **times}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=256)
    parser.add_argument("--shapes", type=int, default=30)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--format", choices=FORMATS, default=FORMATS[0])
    parser.add_argument("--job", nargs=4, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job:
        return _job(*given.job)
    with tempfile.TemporaryDirectory() as folder:
        model, saved = Path(folder, f"model.{given.format}"), Path(folder, "model.xlapy")
        size = write_model(model, given.mebibytes << 20, given.layers)
        rows = {
            "cache off": measure(model, given.shapes, "off"),
            "cache cold": measure(model, given.shapes, folder),
            "cache warm": measure(model, given.shapes, folder),
            "and save": measure(model, given.shapes, "off", saved),
            "saved file": measure(saved, given.shapes, "off"),
        }
    print(f"{'':12}{'memory':>8}{'hits':>6}   compile time over that with the cache off")
    for name, row in rows.items():
        times = (f"{x} {row[x] / rows['cache off'][x]:.2f}" for x in ("first", "median", "total"))
        print(f"{name:12}{row['bytes'] / size:8.2f}{row['hits']:6}   {', '.join(times)}")
    return None


if __name__ == "__main__":
    main()
