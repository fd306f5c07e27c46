"""Look for speed cliffs in single ops: `python -m benchmarks.sweep [PATTERN ...]`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import click
import jax
import numpy as np
import onnx
from attrs import frozen
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import engines
from benchmarks.contest import TOLERANCE, geometric_mean, relative_error
from benchmarks.reporting import describe_machine
from benchmarks.sweep_cases import Case, cases
from benchmarks.timing import least_cpu_seconds
from benchmarks.workloads import aligned
from xlapy.ir import Array

BACKEND = "cpu:threads=1"
#: Each of our two routes, and the peer that is given the same program.
PEER_OF = {"from ONNX": "ONNX Runtime", "from JAX": "XLA"}
#: Under this, a peer's time is mostly the cost of a call.
MIN_PEER_SECONDS = 50e-6
CLIFF_RATIO = 3


@frozen
class Result:
    name: str
    case: Case
    seconds: Mapping[str, float]
    error: float

    @property
    def peer_seconds(self) -> float:
        return min(time for engine, time in self.seconds.items() if engine not in PEER_OF)

    @property
    def ratio(self) -> float:
        """Our slower route against the faster peer."""
        peer_of_jax = self.seconds["XLA"] if self.case.differs_in_jax else self.peer_seconds
        from_onnx = self.seconds.get("from ONNX", 0) / self.peer_seconds
        return max(from_onnx, self.seconds["from JAX"] / peer_of_jax)


def _write_onnx(case: Case, arrays: Sequence[Array], results: int, path: Path) -> None:
    helper, inputs, constants, names = onnx.helper, [], [], []
    varies = [not operand.is_weight for operand in case.operands] + [False] * len(case.settings)
    for number, (value, is_input) in enumerate(zip((*arrays, *case.settings), varies)):
        names.append("" if value is None else f"x{number}")
        if is_input:
            element = helper.np_dtype_to_tensor_dtype(value.dtype)
            inputs.append(helper.make_tensor_value_info(names[-1], element, value.shape))
        elif value is not None:
            constants.append(onnx.numpy_helper.from_array(np.asarray(value), names[-1]))
    outputs = [helper.make_empty_tensor_value_info(f"y{number}") for number in range(results)]
    node = helper.make_node(case.op_type, names, [y.name for y in outputs], **case.attributes)
    graph = helper.make_graph([node], case.name, inputs, outputs, constants)
    onnx.save(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 19)]), path
    )


def prepare(case: Case, folder: Path) -> dict[str, engines.Call]:
    random = np.random.default_rng(0)
    arrays = [operand.draw(random) for operand in case.operands]
    inputs = [array for array, operand in zip(arrays, case.operands) if not operand.is_weight]
    # JAX's indices are 32 bits wide. Weights come last.
    narrow = [aligned(x.astype(np.int32)) if x.dtype == np.int64 else x for x in inputs]
    program = jax.jit(lambda *given: case.function(*given, *arrays[len(given) :]), keep_unused=True)
    lowered = program.lower(*narrow)
    calls = {
        "from JAX": engines.on_xlapy(lowered.as_text(), narrow, BACKEND),
        "XLA": engines.on_xla(lowered, narrow),
    }
    if case.op_type:
        path = Path(tempfile.mkdtemp(dir=folder), "model.onnx")
        _write_onnx(case, arrays, len(jax.tree.leaves(lowered.out_info)), path)
        calls["from ONNX"] = engines.on_xlapy(path, inputs, BACKEND)
        calls["ONNX Runtime"] = engines.on_onnx_runtime(path, inputs, threads=1)
    return calls


def measure(name: str, case: Case, rounds: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        calls = prepare(case, Path(folder))
        pairs = [(calls[ours], calls[peer]) for ours, peer in PEER_OF.items() if ours in calls]
        error = float(np.max([relative_error(ours(), peer()) for ours, peer in pairs]))
        return Result(
            name, case, dict(zip(calls, least_cpu_seconds(list(calls.values()), rounds))), error
        )


def print_results(results: Sequence[Result]) -> None:
    columns = (*PEER_OF, *PEER_OF.values())
    table = Table("row", box=box.MARKDOWN)
    for title in (*[f"{engine} µs" for engine in columns], "ratio", "error"):
        table.add_column(title, justify="right")
    for result in sorted(results, key=lambda result: -result.ratio):
        times = [f"{result.seconds[x] * 1e6:,.0f}" if x in result.seconds else "" for x in columns]
        table.add_row(result.name, *times, f"{result.ratio:.2f}", f"{result.error:.0e}")
    Console(width=190).print(table)
    counted = [result for result in results if result.peer_seconds > MIN_PEER_SECONDS]
    cliffs = [result.name for result in counted if result.ratio > CLIFF_RATIO]
    mean = geometric_mean([result.ratio for result in results])
    click.echo(f"our slower route against the faster peer: geometric mean {mean:.2f}")
    click.echo(
        f"over {CLIFF_RATIO} times, of the {len(counted)} rows that take the peer over "
        f"{MIN_PEER_SECONDS * 1e6:.0f} µs: {', '.join(cliffs) or 'none'}"
    )


@click.command()
@click.argument("patterns", nargs=-1, metavar="[PATTERN]...")
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
def main(patterns: Sequence[str], rounds: int) -> None:
    """Time the rows whose `family/name` holds any PATTERN, or all, and print the worst first.

    A time is the least CPU time of a call, on one core. The exit status is 1 if a result differs
    from the peer's.
    """
    # XLA sizes its pool of threads by the affinity that it finds when it starts.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    jax.config.update("jax_platforms", "cpu")
    chosen = {name: x for name, x in cases().items() if any(p in name for p in patterns or [""])}
    if not chosen:
        raise click.UsageError(f"no row matches. The rows are: {', '.join(cases())}")
    click.echo(", ".join(f"{key}: {value}" for key, value in describe_machine().items()))
    results = [measure(name, case, rounds) for name, case in chosen.items()]
    print_results(results)
    if wrong := [result.name for result in results if not result.error <= TOLERANCE]:
        raise click.ClickException(f"too far from the peer's results: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
