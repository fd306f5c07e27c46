"""`xlapy inspect`"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from xlapy.cli import options
from xlapy.cli.output import json_option, print_json, print_table, progress
from xlapy.cli.stage_text import STAGES, pass_dumper, stage_text
from xlapy.compiler.missing import MissingOp
from xlapy.passes import PASS_NAMES, PassOptions
from xlapy.runtime import compile

_PASSES_HELP = "\b\nPasses:\n" + "\n".join(f"  {k:22} {v}" for k, v in PASS_NAMES.items())


@click.command(epilog=f"{options.INPUTS_HELP}\n{_PASSES_HELP}")
@options.model_arguments
@options.backend_option
@click.option(
    "--stage",
    "-s",
    metavar="STAGE",
    help=f"Print {', '.join(STAGES)}, or a listing of the backend's, such as llvm or assembly.",
)
@click.option("--partition", type=click.IntRange(min=0), help="Print a stage of only this one.")
@click.option("--missing", is_flag=True, help="Rank the ops that the backend should add next.")
@click.option(
    "--dump-passes",
    "dump_folder",
    metavar="FOLDER",
    type=click.Path(path_type=Path),
    help="Write the graph after each pass there.",
)
@options.disable_option
@options.fallback_option
@json_option
def inspect(
    model_path: Path,
    sources: Sequence[str],
    shapes: Sequence[str],
    backend: str,
    stage: str | None,
    partition: int | None,
    missing: bool,
    dump_folder: Path | None,
    disabled: Sequence[str],
    fallback: bool,
    as_json: bool,
) -> None:
    """Show what runs where and why, or one stage of compilation. This needs no device.

    Inputs or --shape are needed only to fix open dimensions.

    \b
    Example:
      xlapy inspect model.mlir --stage instructions
      xlapy inspect model.mlir --backend acme --missing
    """
    if stage is not None and missing:
        raise click.UsageError("give --stage or --missing, not both")
    if partition is not None and stage is None:
        raise click.UsageError("--partition needs --stage")
    model, inputs = options.open_model(model_path, sources, shapes)
    passes = PassOptions(disabled, pass_dumper(dump_folder) if dump_folder else None)
    report: dict[str, Any]
    with progress(f"compiling for {backend}"):
        compiled = compile(model, backend, fallback, passes=passes, lazy=True)
        stages = compiled.stages(*inputs.types(), static_values=inputs.static_values())
        if missing:
            ranking = stages.missing_ops()
            report, text = {"missing": [each.to_json() for each in ranking]}, ""
        elif stage is not None:
            text = stage_text(stages, stage, partition, elide=sys.stdout.isatty() and not as_json)
            report = {"stage": stage, "text": text}
        else:
            report = {"signature": str(model.signature), **stages.report.to_json()}
            text = f"{model.signature}\n{stages.report}"

    if as_json:
        print_json(report)
    elif missing:
        _print_missing(ranking, backend)
    else:
        click.echo(text.rstrip("\n"))


def _print_missing(ranking: Sequence[MissingOp], backend: str) -> None:
    if not ranking:
        click.echo(f"{backend} takes every op of this model whole")
        return
    rows = []
    for each in ranking:
        fate = "falls back" if each.falls_back else "lowered"
        needs = f" (needs {'; '.join(each.needs)})" if each.needs else ""
        counts = (each.nodes, f"{each.operations:,}")
        rows.append((each.op, ", ".join(each.elements), *counts, fate + needs, each.location))
    print_table(("op", "elements", ">nodes", ">operations", "now", "first at"), rows)
