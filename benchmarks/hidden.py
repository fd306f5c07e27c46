"""What run-time checks cost MiniLM, and what stoppable loops cost the `rnn_scan` row.

    python -m benchmarks.hidden [--rounds 300]

Each model is compiled with and without the feature, and the two are called in turn.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from attrs import evolve
from huggingface_hub import hf_hub_download

import xlapy
from benchmarks.timing import timed
from benchmarks.workloads import workloads
from xlapy.backend import get_backend
from xlapy.ir import I64, TensorType
from xlapy.passes.hidden import drop_checks

_BACKEND = "cpu:threads=1"
_Pair = tuple[Callable[[], Any], Callable[[], Any]]


def minilm(tokens: int) -> _Pair:
    model = xlapy.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    graph = model.specialize([TensorType((1, tokens), I64)] * 3).main
    ids = np.random.default_rng(0).integers(1000, 30000, (1, tokens))
    checked, plain = (xlapy.compile(each, _BACKEND) for each in (graph, drop_checks(graph)))
    inputs = ids, np.ones_like(ids), np.zeros_like(ids)
    return partial(checked, *inputs), partial(plain, *inputs)


def rnn_scan(is_stoppable: bool) -> _Pair:
    """Both share one device and so one pool: where the buffers lie can alone be worth 5%."""
    workload, cpu = workloads()["rnn_scan"], get_backend(_BACKEND)
    compiler = cpu.create_compiler()
    backend, inputs = evolve(cpu, make_compiler=lambda: compiler), workload.inputs()
    model = xlapy.parse(workload.lower().as_text())

    def call(reads_stop_flag: bool) -> Callable[[], Any]:
        compiler.reads_stop_flag = reads_stop_flag
        return partial(xlapy.compile(model, backend), *inputs)

    return call(is_stoppable), call(False)


def report(name: str, pair: _Pair, rounds: int) -> None:
    """The median ratio of neighbouring calls, which a drifting machine moves least."""
    ratios, times = [], []
    for turn in range(rounds):
        order = 1 if turn % 2 else -1
        with_it, without = [timed(call)[1] for call in pair[::order]][::order]
        ratios.append(with_it / without)
        times.append(without)
    cost, seconds = statistics.median(ratios) - 1, statistics.median(times)
    print(f"{name}: {cost:+.2%} of {seconds * 1e3:.2f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    rounds = parser.parse_args().rounds
    report("the noise: rnn_scan against a second compile of itself", rnn_scan(False), rounds)
    report("stoppable loops, rnn_scan", rnn_scan(True), rounds)
    for tokens in (16, 128):
        report(f"checks, MiniLM on {tokens} tokens", minilm(tokens), rounds)


if __name__ == "__main__":
    main()
