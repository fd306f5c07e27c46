"""`xlapy run`"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from xlapy.cli import options, results
from xlapy.cli.destinations import files_of
from xlapy.cli.output import json_option, print_json, progress
from xlapy.cli.trace import encode_trace
from xlapy.errors import XlapyError
from xlapy.files import Content, check_destinations, write_together
from xlapy.ir import Array, TensorType, TokenType, TupleType
from xlapy.ir.numerics import widen
from xlapy.text.syntax import DeclaredType, OpenTupleType


@click.command(epilog=options.INPUTS_HELP)
@options.model_arguments
@options.backend_option
@click.option(
    "--output",
    "-o",
    "destinations",
    type=click.Path(path_type=Path),
    multiple=True,
    help="One .npz file, or one .npy file per output. Without it, the outputs are printed.",
)
@click.option("--random", is_flag=True, help="Fill the inputs that have no file at random.")
@click.option(
    "--trace",
    "trace_path",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Write where the time went, as a .json trace for Perfetto or chrome://tracing.",
)
@options.seed_option
@options.fallback_option
@options.disable_option
@json_option
def run(
    model_path: Path,
    sources: Sequence[str],
    shapes: Sequence[str],
    backend: str,
    destinations: Sequence[Path],
    random: bool,
    trace_path: Path | None,
    seed: int,
    fallback: bool,
    disabled: Sequence[str],
    as_json: bool,
) -> None:
    """Run a model on arrays from .npy and .npz files.

    \b
    Example:
      xlapy run model.mlir x.npy weights.npz -o result.npy
    """
    model, inputs = options.open_model(model_path, sources, shapes)
    read = [*files_of(model, model_path), *inputs.files]
    check_destinations([*destinations, trace_path], read)
    results.check_array_suffixes(destinations, _count_tensors(model.signature.outputs))
    # Or `--trace x.npy`, with the file's name forgotten, would overwrite an input.
    if trace_path is not None and trace_path.suffix.lower() in (".npy", ".npz"):
        raise XlapyError(f"the trace is JSON, so it cannot go in {trace_path}")
    if random:
        inputs.fill_at_random(seed)
    inputs.arguments()  # A missing input should not wait for the compile.
    compiled = options.compile_to_run(model, inputs, backend, fallback, disabled)
    with progress(f"running on {backend}"):
        given, events = inputs.pass_to(
            lambda arguments: (
                compiled.trace(*arguments) if trace_path else (compiled(*arguments), [])
            )
        )
        outputs = results.outputs_by_name(given, model.signature.output_names)
    files: dict[Path, str | Content] = dict(results.encode_arrays(destinations, outputs))
    if trace_path is not None:
        files[trace_path] = encode_trace(events, f"{model_path.name} on {backend}")
    write_together(files.items())

    if as_json:
        entries = [_describe(name, array, not destinations) for name, array in outputs.items()]
        print_json({"outputs": entries, "report": compiled.report.to_json()})
        return
    for name, array in outputs.items():
        click.echo(f"{name}: {TensorType.of(array)}")
        if not destinations:
            click.echo(np.array2string(widen(array)))


def _count_tensors(types: Sequence[DeclaredType]) -> int:
    return sum(
        _count_tensors(each.members) if isinstance(each, TupleType | OpenTupleType) else 1
        for each in types
        if not isinstance(each, TokenType)
    )


def _describe(name: str, array: Array, with_values: bool) -> dict[str, Any]:
    entry = {"name": name, "element": TensorType.of(array).element.name, "shape": array.shape}
    return entry | {"values": widen(array).tolist()} if with_values else entry
