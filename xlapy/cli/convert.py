"""`xlapy convert`"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click
from attrs import evolve

from xlapy.cli import options
from xlapy.cli.destinations import files_of, write_graph
from xlapy.cli.output import progress
from xlapy.files import check_destinations, write_atomically
from xlapy.passes import PassOptions, optimize
from xlapy.runtime.graph_file import GRAPH_SUFFIX
from xlapy.runtime.variants import with_fixed_axes
from xlapy.text import print_module


@click.command(epilog=options.INPUTS_HELP)
@options.model_arguments
@click.option(
    "--output",
    "-o",
    "destination",
    type=click.Path(path_type=Path),
    help="The file to write. Without it, the text is printed.",
)
@click.option("--optimize", "optimized", is_flag=True, help="Run the passes that suit any backend.")
def convert(
    model_path: Path,
    sources: Sequence[str],
    shapes: Sequence[str],
    destination: Path | None,
    optimized: bool,
) -> None:
    """Write any model that xlapy reads as StableHLO text with static shapes.

    Inputs or --shape are needed only to fix open dimensions. A file named .xgraph is in
    xlapy's own format, and keeps open the dimensions that they do not fix.

    \b
    Example:
      xlapy convert model.onnx --shape images=1x3x224x224 -o model.mlir
    """
    model, inputs = options.open_model(model_path, sources, shapes)
    check_destinations([destination], [*files_of(model, model_path), *inputs.files])
    if destination and destination.suffix.lower() == GRAPH_SUFFIX:
        if optimized:
            raise click.UsageError(f"--optimize is for StableHLO text, not a {GRAPH_SUFFIX} file")
        types = inputs.types() if inputs.are_fixed else None
        write_graph(with_fixed_axes(model, inputs.fixed_axes()), destination, types)
        return
    with progress(f"converting {model_path}"):
        module = model.standalone(inputs.types(), inputs.static_values())
        if optimized:
            module = evolve(module, main=optimize(module.main, PassOptions()))
        text = print_module(module)
    options.warn_of_static_inputs(model, inputs.types(), inputs.static_values())
    if destination is None:
        click.echo(text, nl=False)
    else:
        write_atomically(destination, text)
