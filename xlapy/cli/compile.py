"""`xlapy compile`"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from xlapy import runtime
from xlapy.cli import options
from xlapy.cli.destinations import files_of
from xlapy.cli.output import json_option, print_json, progress
from xlapy.errors import XlapyError
from xlapy.files import check_destinations
from xlapy.passes import PassOptions
from xlapy.passes.fitting.precision import PRECISIONS
from xlapy.runtime.loading import ShippedModel


@click.command(epilog=options.INPUTS_HELP)
@options.model_arguments
@options.backend_option
@click.option(
    "--output",
    "-o",
    "destination",
    type=click.Path(path_type=Path),
    required=True,
    help="The .xlapy file to write.",
)
@options.bucket_option
@click.option(
    "--pad",
    "paddings",
    metavar="[INPUT=]VALUE",
    multiple=True,
    help="What fills an input, or every input, where a dimension can have no masks. May repeat.",
)
@click.option(
    "--precision",
    type=click.Choice(list(PRECISIONS)),
    help="Compute every float in this type. Given inputs, it warns of what overflows on them.",
)
@click.option(
    "--keep-precision",
    "exempt",
    metavar="OP_OR_NODE",
    multiple=True,
    help="What --precision leaves as it is. May repeat.",
)
@options.fallback_option
@options.disable_option
@json_option
def compile(
    model_path: Path,
    sources: Sequence[str],
    shapes: Sequence[str],
    backend: str,
    destination: Path,
    buckets: Sequence[str],
    paddings: Sequence[str],
    precision: str | None,
    exempt: Sequence[str],
    fallback: bool,
    disabled: Sequence[str],
    as_json: bool,
) -> None:
    """Compile a model to a file that runs without compiling. This needs no device.

    Inputs, --shape or --bucket fix the open dimensions.

    \b
    Example:
      xlapy compile model.onnx --bucket batch=1 --bucket sequence=32,128 -o model.xlapy
    """
    capacities, has_dimensions = options.read_buckets(buckets, shapes)
    model, inputs = options.open_model(model_path, sources, shapes)
    check_destinations([destination], [*files_of(model, model_path), *inputs.files])
    if isinstance(model, ShippedModel):
        raise XlapyError(f"{model_path} is compiled already")
    with progress(f"compiling for {backend}"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        compiled = runtime.compile(
            model,
            backend,
            fallback,
            precision=precision,
            keep_precision=exempt,
            buckets=capacities,
            padding=_padding(paddings),
            passes=PassOptions(disabled=disabled),
            lazy=True,
        )
        types = () if has_dimensions else inputs.types()
        compiled.prepare(*types, static_values=inputs.static_values(), load=False)
        overflows = compiled.overflows(*inputs.arguments()) if precision and sources else []
        compiled.save(destination)
    for each in caught:
        click.echo(f"warning: {each.message}", err=True)
    for overflow in overflows:
        click.echo(f"warning: beyond {precision}: {overflow}", err=True)
    size = destination.stat().st_size
    if as_json:
        found = {"file": str(destination), "bytes": size, "overflows": list(map(str, overflows))}
        print_json(found | {"report": compiled.report.to_json()})
        return
    click.echo(compiled.report)
    if compiled.buckets:
        click.echo(f"buckets: {compiled.buckets}")
    click.echo(f"wrote {destination} ({size:,} bytes)")


def _padding(texts: Sequence[str]) -> Any:
    values = {text.rpartition("=")[0]: _number(text) for text in texts}
    if "" in values and len(texts) > 1:
        raise XlapyError("give --pad one value for every input, or one for each by its name")
    return values.get("", values or None)


def _number(text: str) -> float:
    value = text.rpartition("=")[2].lower()
    for read in (("false", "true").index, int, float):
        with suppress(ValueError):
            return read(value)
    raise XlapyError(f"--pad {text} is not valid: the value must be a number")
