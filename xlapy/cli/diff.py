"""`xlapy diff`"""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import click

from xlapy.cli import options
from xlapy.cli.array_files import encode_npz
from xlapy.cli.destinations import check_new_folder, write_new_folder
from xlapy.cli.output import json_option, print_json, progress
from xlapy.cli.results import named_outputs
from xlapy.diagnose.findings import Reproducer
from xlapy.runtime.diff import diff as find_difference


@click.command(epilog=options.INPUTS_HELP)
@options.model_arguments
@options.backend_option
@click.option(
    "--output",
    "-o",
    "folder",
    type=click.Path(path_type=Path),
    help="A new folder for the reproducer. By default xlapy-diff-1, or the next free number.",
)
@options.seed_option
@json_option
def diff(
    model_path: Path,
    sources: Sequence[str],
    shapes: Sequence[str],
    backend: str,
    folder: Path | None,
    seed: int,
    as_json: bool,
) -> None:
    """Find the first node at which a backend departs from the reference.

    For a bad kernel or a bad pass, it writes a small reproducer and the exit status is 1.
    Missing inputs are random.

    \b
    Example:
      xlapy diff model.mlir inputs.npz --backend acme
    """
    if folder is not None:
        check_new_folder(folder)
    model, inputs = options.open_model(model_path, sources, shapes)
    inputs.fill_at_random(seed)
    model.trace(model.request(inputs.types(), inputs.static_values()))  # No shape may be random.
    with progress(f"comparing {backend} with the reference"):
        difference = inputs.pass_to(lambda given: find_difference(model, backend, given))

    if not as_json:
        click.echo(str(difference))
    replay = None
    if difference.reproducer is not None:
        folder = folder or _unused_folder()
        write_new_folder(folder, _files(difference.reproducer))
        paths = (str(folder / "model.mlir"), str(folder / "inputs.npz"))
        replay = shlex.join(["xlapy", "diff", *paths, "--backend", backend])
    if as_json:
        print_json({**difference.to_json(), "reproducer": replay and str(folder), "replay": replay})
    elif replay:
        click.echo(f"the reproducer is in {folder}; replay it with:\n  {replay}")
    if difference.is_fault:
        raise SystemExit(1)


def _unused_folder() -> Path:
    names = (f"xlapy-diff-{number}" for number in itertools.count(1))
    return Path(next(itertools.filterfalse(os.path.lexists, names)))


def _files(reproducer: Reproducer) -> dict[str, bytes]:
    tensors = [array for array in reproducer.inputs if array is not None]
    files = {
        "model.mlir": reproducer.text.encode(),
        "inputs.npz": encode_npz(named_outputs(tensors, "arr_")),
        "expected.npz": encode_npz(named_outputs(reproducer.expected)),
    }
    if reproducer.actual:
        files["actual.npz"] = encode_npz(named_outputs(reproducer.actual))
    return files
