"""What `benchmarks.lengths` has each engine do, in a process that imports no other engine."""

from __future__ import annotations

import importlib
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen

Inputs = Sequence[Any]


@frozen
class Engine:
    #: "xlapy" or "onnxruntime". It is imported before the clock starts.
    package: str
    threads: int
    counts_cpu_time: bool
    backend: str = "cpu"
    #: For ONNX Runtime: whether it may rewrite the graph.
    optimizes: bool = True


@frozen
class Outcome:
    results: list[Any]
    load_seconds: float
    #: One for each call, with any compile that it caused.
    seconds: list[float]
    #: How many there had been after each call. ONNX Runtime has none.
    compilations: list[int]
    peak_bytes: int


class _Session:
    """A model that is loaded and called in the engine's plainest way."""

    def __init__(self, engine: Engine, path: Path) -> None:
        package = importlib.import_module(engine.package)
        self.clock = time.process_time if engine.counts_cpu_time else time.perf_counter
        self.seconds: list[float] = []
        self.compilations: list[int] = []
        start = self.clock()
        if engine.package == "xlapy":
            self.run = package.compile(package.load(path), engine.backend, fallback=False)
        else:
            options = package.SessionOptions()
            options.intra_op_num_threads = engine.threads
            if not engine.optimizes:
                options.graph_optimization_level = package.GraphOptimizationLevel.ORT_DISABLE_ALL
            session = package.InferenceSession(path, options)
            names = [each.name for each in session.get_inputs()]
            self.run = lambda *inputs: session.run(None, dict(zip(names, inputs)))
        self.load_seconds = self.clock() - start

    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, list[Any]]:
        """The first result as a NumPy array, and the others as they come."""
        start = self.clock()
        first, *others = self.run(*inputs)
        first = np.asarray(first)
        self.seconds.append(self.clock() - start)
        self.compilations.append(getattr(self.run, "compilations", 0))
        return first, others

    def outcome(self, results: list[Any]) -> Outcome:
        return Outcome(results, self.load_seconds, self.seconds, self.compilations, peak_bytes())


def peak_bytes() -> int:
    """`getrusage` would count the parent's peak too."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def call_each(engine: Engine, path: Path, calls: Sequence[Inputs]) -> Outcome:
    session = _Session(engine, path)
    return session.outcome([np.array(session(inputs)[0]) for inputs in calls])


def generate(engine: Engine, path: Path, prompt: list[int], cache: Inputs, count: int) -> Outcome:
    """Greedy tokens, with each call's key-value cache handed to the next."""
    session, tokens, seen = _Session(engine, path), list(prompt), 0
    for _ in range(count):
        ids, mask = np.array([tokens[seen:]], np.int64), np.ones((1, len(tokens)), np.int64)
        positions = np.arange(seen, len(tokens), dtype=np.int64)[None]
        logits, cache = session([ids, mask, positions, *cache])
        seen = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return session.outcome(tokens[len(prompt) :])


def in_new_process(job: Callable[..., Outcome], *arguments: Any) -> Outcome:
    command = [sys.executable, "-m", "benchmarks.jobs"]
    request = pickle.dumps((job, arguments))
    return pickle.loads(
        subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout
    )


if __name__ == "__main__":
    reply, sys.stdout = sys.stdout.buffer, sys.stderr
    asked, given = pickle.load(sys.stdin.buffer)
    pickle.dump(asked(*given), reply)
