"""Products of a few rows with narrow weights, beside f32's and ONNX Runtime's `MatMulNBits`.

    python -m benchmarks.narrow [--threads 1] [--size 1x4096x4096 ...] [--bits 4] [--group 32]

A size is rows x depth x columns. Half floats are set against xlapy's own f32, and packed weights
against ONNX Runtime at the same accuracy level. One thread is timed in CPU time.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import xlapy
from benchmarks.timing import Effort, least_cpu_seconds, time_interleaved
from xlapy.codegen import usable_cores
from xlapy.ir import BF16, F16, F32, Array, Builder, ElementType

SIZES = ("1x4096x4096", "1x4001x4099", "3x4096x4096", "1x576x1536", "32x1536x576")


def dense(x: Array, weights: Array, element: ElementType) -> xlapy.ir.Function:
    build = Builder()
    stored = build.constant(weights, element)
    return build.finish(build.matmul(build.input(x.shape, F32), build.convert(stored, F32)))


def write_packed(path: Path, x: Array, columns: int, bits: int, group: int, level: int) -> None:
    random, depth = np.random.default_rng(0), x.shape[1]
    groups = -(-depth // group)
    packed = random.integers(0, 256, (columns, groups, group * bits // 8), np.uint8)
    scales = random.random((columns, groups), np.float32) / 2**bits
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": group, "accuracy_level": level}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **sizes)
    first = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)
    last = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, (len(x), columns))
    stored = [numpy_helper.from_array(packed, "w"), numpy_helper.from_array(scales, "s")]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "packed", [first], [last], stored)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def seconds(calls: Sequence[Callable[[], Any]], threads: int) -> list[float]:
    if threads == 1:
        return least_cpu_seconds(calls, rounds=8)
    return [each.median for each in time_interleaved(calls, Effort(5, 0.04))]


def compare(size: str, threads: int, bits: int, group: int) -> Iterator[str]:
    rows, depth, columns = map(int, size.split("x"))
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, depth), np.float32)

    def compiled(model: Any) -> xlapy.CompiledModel:
        return xlapy.compile(model, f"cpu:threads={threads}", fallback=False)

    def line(name: str, run: xlapy.CompiledModel, peer_name: str, peer: Callable[[], Any]) -> str:
        ours, theirs = seconds([lambda: run(x), peer], threads)
        wanted = np.asarray(peer()[0])
        gap = np.abs(np.asarray(run(x)[0]) - wanted).max() / np.abs(wanted).max()
        scratch = run.report.placements[0].scratch_bytes / 1024
        return (
            f"{size:13}{name:16}{ours * 1e3:7.3f}{theirs * 1e3:9.3f} {peer_name:13}"
            f"{ours / theirs:5.2f}{scratch:13.0f}{gap:12.0e}"
        )

    weights = random.random((depth, columns), np.float32) - 0.5
    wide = compiled(dense(x, weights, F32))
    for element in (BF16, F16):
        yield line(str(element), compiled(dense(x, weights, element)), "f32", lambda: wide(x))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for level in (0, 4):
        with tempfile.TemporaryDirectory() as folder:
            write_packed(path := Path(folder, "packed.onnx"), x, columns, bits, group, level)
            run, session = compiled(xlapy.load(path)), onnxruntime.InferenceSession(path, options)
        name = f"{bits} bits, level {level}"
        yield line(name, run, "ONNX Runtime", lambda peer=session: peer.run(None, {"x": x}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--size", nargs="+", default=SIZES)
    parser.add_argument("--bits", type=int, choices=(2, 4, 8), default=4)
    parser.add_argument("--group", type=int, default=32)
    given = parser.parse_args()
    print(f"{'size':13}{'weights':16}{'ms':>7}{'peer ms':>9}{'':14}ratio  scratch KiB  difference")
    for size in given.size:
        for line in compare(size, given.threads, given.bits, given.group):
            print(line, flush=True)


if __name__ == "__main__":
    main()
