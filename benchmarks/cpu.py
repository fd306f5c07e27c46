"""Time the cpu backend beside its peers: `python -m benchmarks.cpu [ROW ...] [--odd]`."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import click
import jax

import xlapy
from benchmarks import engines, measurements, reporting, roofline
from benchmarks.contest import OURS, Row, geometric_mean, hold_contest
from benchmarks.models import MODEL_GROUPS, MODELS
from benchmarks.timing import Effort
from benchmarks.workloads import ODD_OFFSET, Workload, workloads
from xlapy.codegen import Target, host_target, usable_cores
from xlapy.files import write_atomically
from xlapy.ir import Array, TensorType

EXTRAS = ("threads", "chain", "arena", "call")
#: XLA is very slow on a few rows. With this floor they cannot hide slow rows of ours.
RATIO_FLOOR = 0.5


@attrs.frozen
class Setup:
    backend: str
    target: Target
    iree_cpu: str | None
    offset: int
    effort: Effort

    def roofline(self, model: xlapy.Model, inputs: Sequence[Array]) -> tuple[float | None, str]:
        stages = xlapy.compile(model, lazy=True).stages(*map(TensorType.of, inputs))
        return roofline.least_seconds(stages.optimized, self.target)

    def workload_row(self, workload: Workload) -> Row:
        lowered, inputs = workload.lower(), workload.inputs()
        text = lowered.as_text()
        entrants = {
            OURS: partial(engines.on_xlapy, text, inputs, self.backend),
            "XLA": partial(engines.on_xla, lowered, inputs),
        }
        if self.iree_cpu:
            entrants["IREE"] = partial(engines.on_iree, text, inputs, self.iree_cpu)
        entries = hold_contest(entrants, self.effort, optional=["IREE"])
        return Row(workload.name, workload.size, entries, *self.roofline(xlapy.parse(text), inputs))

    def model_row(self, name: str, folder: Path) -> Row:
        model = MODELS[name](self.offset, self.backend, folder)
        # OpenVINO may be missing, unless it is the only peer.
        optional = ["OpenVINO"] if len(model.entrants) > 2 else []
        entries = hold_contest(model.entrants, self.effort, optional, model.reference)
        row = Row(name, model.size, entries, tolerance=model.tolerance)
        if model.source is None:
            return row
        seconds, bound = self.roofline(xlapy.load(model.source[0]), model.source[1])
        return attrs.evolve(row, roofline_seconds=seconds, bound=bound)


@click.command()
@click.argument(
    "names",
    nargs=-1,
    type=click.Choice([*workloads(), *MODELS, *MODEL_GROUPS, *EXTRAS, "workloads", "models"]),
    metavar="[ROW]...",
)
@click.option("--odd", is_flag=True, help=f"Add {ODD_OFFSET} to batch, row and column sizes.")
@click.option("--avx2", is_flag=True, help="Keep xlapy, XLA and IREE to AVX2.")
@click.option("--iree/--no-iree", default=True, help="Whether IREE takes part, if installed.")
@click.option("--backend", default="cpu", show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=Effort().rounds, show_default=True)
@click.option("--json", "json_path", type=click.Path(path_type=Path), help="Also write JSON here.")
@click.option("--chart", type=click.Path(path_type=Path), help="Also draw an SVG here.")
def main(
    names: Sequence[str],
    odd: bool,
    avx2: bool,
    iree: bool,
    backend: str,
    rounds: int,
    json_path: Path | None,
    chart: Path | None,
) -> None:
    """Run the named rows, or all. The exit status is 1 if a result differs from the peer's.

    `workloads` and `models` name their whole groups, and `f32`, `bf16`, `narrow` and `distilgpt2`
    parts of the latter. There are also `threads` (the matmul on two threads against one), `chain`
    (compile time for 2,000 and 20,000 ops), `arena` (the transformer block's memory plan) and
    `call` (a tiny program). Every engine uses all the cores that the process may: choose them with
    `taskset`.
    """
    jax.config.update("jax_platforms", "cpu")
    os.environ["XLAPY_CACHE"] = "off"
    if avx2:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2"
        backend += f"{',' if ':' in backend else ':'}vector_bits=256"
    target = host_target(usable_cores(), 256 if avx2 else None)
    iree_cpu = ("x86-64-v3" if avx2 else "host") if iree else None
    setup = Setup(backend, target, iree_cpu, ODD_OFFSET * odd, Effort(rounds))
    table = workloads(setup.offset)
    groups = {"workloads": list(table), "models": list(MODELS)}
    names = [each for name in names or (*groups, *EXTRAS) for each in groups.get(name, [name])]
    names = [each for name in names for each in MODEL_GROUPS.get(name, [name])]
    machine = reporting.describe_machine() | {
        "peak GFLOP/s": round(roofline.peak_flops(target) / 1e9)
    }
    click.echo(", ".join(f"{key}: {value}" for key, value in machine.items()))
    measurements.warm_up(backend)

    rows = [setup.workload_row(table[name]) for name in names if name in table]
    if rows:
        reporting.print_rows(rows)
        _print_against_xla(rows)
    with tempfile.TemporaryDirectory() as folder:
        if MODELS.keys() & names:
            measurements.warm_up_onnx(backend, Path(folder))
        for group in MODEL_GROUPS.values():
            if models := [setup.model_row(name, Path(folder)) for name in names if name in group]:
                reporting.print_rows(models)
                _print_first_results(models)
                rows += models
    _print_f16_against_f32(rows)
    results: dict[str, Any] = {"version": 1, "machine": machine, "backend": backend, "odd": odd}
    results |= {"rows": rows} | _extras(names, table, setup)

    if json_path is not None:
        write_atomically(json_path, json.dumps(results, default=attrs.asdict, indent=2).encode())
    if chart is not None:
        write_atomically(chart, reporting.draw_chart(rows).encode())
    if wrong := [row.name for row in rows if not row.entries[OURS].error <= row.tolerance]:
        raise click.ClickException(f"too far from the peer's results: {', '.join(wrong)}")


def _print_against_xla(rows: Sequence[Row]) -> None:
    ratios = [row.ratio(["XLA"]) for row in rows]
    mean = f"{geometric_mean(ratios, RATIO_FLOOR):.2f} with none counted under {RATIO_FLOOR}"
    click.echo(f"against XLA alone: geometric mean {mean}, worst {max(ratios):.2f}")
    compiles = [r.entries[OURS].compile_seconds / r.entries["XLA"].compile_seconds for r in rows]
    click.echo(f"compile time against XLA's: geometric mean {geometric_mean(compiles):.2f}")


def _print_first_results(rows: Sequence[Row]) -> None:
    peer = rows[0].peers[0]
    ratios = [r.entries[OURS].first_seconds / r.entries[peer].first_seconds for r in rows]
    mean = f"geometric mean {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}"
    click.echo(f"time to the first result against {peer}'s: {mean}")


def _print_f16_against_f32(rows: Sequence[Row]) -> None:
    ours = {row.name: row.entries[OURS] for row in rows}
    if (f16 := ours.get("minilm_f16")) and (f32 := ours.get("minilm_1")):
        compiles = f16.compile_seconds / f32.compile_seconds
        runs = f16.timing.median / f32.timing.median
        click.echo(f"MiniLM in f16 against f32: {compiles:.2f} to compile, {runs:.2f} to run")


def _extras(names: Sequence[str], table: dict[str, Workload], setup: Setup) -> dict[str, Any]:
    results: dict[str, Any] = {}
    if "threads" in names:
        threads = measurements.measure_thread_scaling(table["matmul"], setup.effort)
        one, two = map(reporting.milliseconds, (threads.one_thread, threads.two_threads))
        click.echo(
            f"matmul: {one} ms on one thread, {two} on two: {threads.speedup:.2f} times as fast"
        )
        results["threads"] = threads
    if "chain" in names:
        results["chain"] = chain = measurements.measure_compile_scaling(setup.backend)
        times = ", ".join(f"{n:,} ops {s:.2f} s" for n, s in zip(chain.lengths, chain.seconds))
        click.echo(f"compiling a chain: {times}: {chain.ratio:.1f} times as long")
    if "arena" in names:
        results["arena"] = arena = measurements.measure_arena(table["transformer"], setup.backend)
        sizes = f"{arena.arena_bytes:,} bytes for {arena.peak_live_bytes:,} live at the peak"
        workspace = f"kernels use {arena.workspace_bytes:,} more as workspace"
        click.echo(f"transformer arena: {sizes}: {arena.ratio:.2f} times; {workspace}")
    if "call" in names:
        results["call"] = ours, theirs = measurements.measure_tiny_call(setup.backend, setup.effort)
        click.echo(f"a tiny call: {ours.median * 1e6:.1f} us, and {theirs.median * 1e6:.1f} in JAX")
    return results


if __name__ == "__main__":
    try:
        main()
    except xlapy.XlapyError as error:
        sys.exit(f"error: {error}")
