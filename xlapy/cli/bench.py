"""`xlapy bench`"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
from attrs import asdict

from xlapy.backend import get_backend
from xlapy.cli import options
from xlapy.cli.output import format_seconds, json_option, print_json, print_table, progress
from xlapy.cli.results import named_outputs
from xlapy.cli.timing import time_calls
from xlapy.runtime import CompiledModel, device_put


@click.command(epilog=options.INPUTS_HELP)
@options.model_arguments
@click.option(
    "--backend",
    "-b",
    "backends",
    multiple=True,
    default=["cpu"],
    show_default=True,
    help="A backend with its options. Repeat it to compare several.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86_400),
    default=1.0,
    show_default=True,
    help="How long to time each backend.",
)
@click.option("--resident", is_flag=True, help="Upload the inputs once, outside the timing.")
@options.seed_option
@options.fallback_option
@options.disable_option
@json_option
def bench(
    model_path: Path,
    sources: Sequence[str],
    shapes: Sequence[str],
    backends: Sequence[str],
    seconds: float,
    resident: bool,
    seed: int,
    fallback: bool,
    disabled: Sequence[str],
    as_json: bool,
) -> None:
    """Time a model, from host arrays in to host arrays out. Missing inputs are random.

    A device's own counters follow, such as a simulator's cycles, bytes and roofline bound.

    \b
    Example:
      xlapy bench model.mlir -b cpu -b cpu:threads=1
    """
    for backend in backends:
        get_backend(backend)  # A misspelt one should not wait for the others to be timed.
    model, inputs = options.open_model(model_path, sources, shapes)
    inputs.fill_at_random(seed)

    def measure(compiled: CompiledModel, arguments: tuple[Any, ...]) -> dict[str, Any]:
        return _measure(
            compiled, _uploaded(arguments, compiled) if resident else arguments, seconds
        )

    entries = []
    for backend in backends:
        compiled = options.compile_to_run(model, inputs, backend, fallback, disabled)
        with progress(f"timing {backend}"):
            entries.append(inputs.pass_to(partial(measure, compiled)))

    if as_json:
        print_json({"model": str(model_path), "results": entries})
        return
    columns = {
        ">compile": "compile_seconds",
        ">first call": "first_call",
        ">median": "median",
        ">25%": "first_quartile",
        ">75%": "third_quartile",
    }
    rows = [
        (
            entry["backend"],
            *[format_seconds(entry[key]) for key in columns.values()],
            entry["calls"],
        )
        for entry in entries
    ]
    print_table(("backend", *columns, ">calls"), rows)
    for entry in entries:
        if entry["counters"]:
            click.echo()
            _print_counters(entry)


def _print_counters(entry: Mapping[str, Any]) -> None:
    rows = []
    for name, count in entry["counters"].items():
        share = entry["utilisation"].get(name)
        rows.append((name.replace("_", " "), f"{count:,}", "" if share is None else f"{share:.1%}"))
    print_table((entry["backend"], ">one call", ">of all cycles"), rows)


def _utilisation(counters: Mapping[str, float]) -> dict[str, float]:
    """A counter named `X_PART_cycles` is a part of `X_cycles`, and `PART_cycles` of `cycles`."""
    shares = {}
    for name, count in counters.items():
        *prefix, _, unit = f"_{name}".split("_")
        total = counters.get("_".join([*prefix[1:], unit]))
        if unit == "cycles" and name != unit and total:
            shares[name] = count / total
    return shares


def _uploaded(value: Any, compiled: CompiledModel) -> Any:
    if isinstance(value, tuple):
        return tuple(_uploaded(member, compiled) for member in value)
    return None if value is None else device_put(value, compiled.device)


def _measure(compiled: CompiledModel, arguments: Sequence[Any], seconds: float) -> dict[str, Any]:
    executor = compiled.device.executor
    before = dict(executor.counters())
    start = time.perf_counter()
    named_outputs(compiled(*arguments))
    first_call = time.perf_counter() - start
    counters = {name: count - before.get(name, 0) for name, count in executor.counters().items()}
    timing = time_calls(lambda: named_outputs(compiled(*arguments)), seconds, least=3)
    report = compiled.report
    return {
        "backend": compiled.backend.spec,
        "compile_seconds": report.compile_seconds,
        "first_call": first_call,
        **asdict(timing),
        "fallback_nodes": len(report.fallbacks),
        "counters": counters,
        "utilisation": _utilisation(counters),
    }
