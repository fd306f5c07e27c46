"""Attention on `cpu`, beside PyTorch's `scaled_dot_product_attention` and the spelt-out form.

python -m benchmarks.attention [--threads N] [--cpu-time] [NAME...]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from attrs import frozen

import xlapy
from benchmarks.timing import Effort, least_cpu_seconds, time_interleaved
from xlapy.codegen import usable_cores
from xlapy.ir import F32, I32, Builder, TensorType, Value, ops
from xlapy.passes import PassOptions


@frozen
class Problem:
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    depth: int
    causal: bool = False

    def arguments(self) -> list[np.ndarray[Any, Any]]:
        key = (self.batch, self.key_heads, self.keys, self.depth)
        shapes = ((self.batch, self.heads, self.queries, self.depth), key, key)
        random = np.random.default_rng(0)
        return [random.standard_normal(shape, np.float32) for shape in shapes]

    def spelt_out(self, build: Builder, query: Value, key: Value, value: Value) -> Value:
        """As an exporter writes it, so that the compiler has to find it."""
        group = (self.batch, self.key_heads, self.heads // self.key_heads, self.keys, self.depth)
        key, value = (
            build.reshape(
                build.broadcast_in_dim(each, group, (0, 1, 3, 4)),
                (self.batch, self.heads, self.keys, self.depth),
            )
            for each in (key, value)
        )
        products = build.matmul(query, build.transpose(key, (0, 1, 3, 2)))
        scores = build.multiply(products, self.depth**-0.5)
        if self.causal:
            rows, columns = (build.iota(scores.shape, I32, axis) for axis in (2, 3))
            scores = build.select(build.compare("GE", rows, columns), scores, -np.inf)
        return build.matmul(build.apply(ops.Softmax(3), scores), value)


PROBLEMS = {
    "8x2048x64": Problem(1, 8, 8, 2048, 2048, 64),
    "8x2048x64-causal": Problem(1, 8, 8, 2048, 2048, 64, causal=True),
    "7x1531x72": Problem(1, 7, 7, 1531, 1531, 72),
    "7x1531x72-causal": Problem(1, 7, 7, 1531, 1531, 72, causal=True),
    "grouped-777x128-causal": Problem(1, 8, 2, 777, 777, 128, causal=True),
    "minilm-16": Problem(1, 12, 12, 16, 16, 32),
    "minilm-128": Problem(1, 12, 12, 128, 128, 32),
    "dinov2-257": Problem(2, 6, 6, 257, 257, 64),
    "whisper-1500": Problem(1, 6, 6, 1500, 1500, 64),
    "decode-4001": Problem(1, 8, 8, 1, 4001, 64),
    "decode-grouped-4001": Problem(1, 9, 3, 1, 4001, 64),
}


def measure(problem: Problem, threads: int, cpu_time: bool) -> tuple[list[float], int]:
    """The seconds of xlapy, PyTorch and the spelt-out form, and xlapy's bytes of scratch."""
    import torch

    torch.set_num_threads(threads)
    arguments = problem.arguments()
    types = [TensorType(each.shape, F32) for each in arguments]
    function, backend = Builder.trace(types, problem.spelt_out), f"cpu:threads={threads}"
    whole = xlapy.compile(function, backend, fallback=False)
    apart = xlapy.compile(function, backend, passes=PassOptions(disabled={"recognize_layers"}))
    calls: list[Callable[[], Any]] = [
        partial(whole, *arguments),
        partial(
            torch.nn.functional.scaled_dot_product_attention,
            *map(torch.from_numpy, arguments),
            is_causal=problem.causal,
            enable_gqa=problem.heads != problem.key_heads,
        ),
        partial(apart, *arguments),
    ]
    np.testing.assert_allclose(calls[0]()[0], calls[1]().numpy(), atol=1e-5)
    scratch = sum(each.executable.scratch_size for each in whole.stages().partitions)
    if cpu_time:
        passes = [least_cpu_seconds(calls, 5) for _ in range(3)]
        return list(map(min, zip(*passes))), scratch
    return [each.median for each in time_interleaved(calls, Effort(5, 0.05))], scratch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the rows whose names hold one of these")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--cpu-time", action="store_true", help="one thread's, on a busy machine")
    options = parser.parse_args()
    print(
        "| Attention | xlapy, ms | To PyTorch | To spelt out | Scratch, MB |\n|---|--:|--:|--:|--:|"
    )
    for name, problem in PROBLEMS.items():
        if any(part in name for part in options.names or [""]):
            threads = 1 if options.cpu_time else options.threads
            (ours, peer, apart), scratch = measure(problem, threads, options.cpu_time)
            figures = f"{ours * 1e3:.3f} | {ours / peer:.2f} | {ours / apart:.2f}"
            print(f"| {name} | {figures} | {scratch / 1e6:.2f} |", flush=True)


if __name__ == "__main__":
    main()
