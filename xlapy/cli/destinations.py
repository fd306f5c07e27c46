"""Where commands write. Each place is checked before the work, and nothing is left half made."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from xlapy.cli.output import progress
from xlapy.errors import XlapyError
from xlapy.files import check_destinations, staging_for
from xlapy.importers.formats import saved_model_folder
from xlapy.importers.model import Model
from xlapy.ir import Type
from xlapy.runtime.graph_file import GRAPH_SUFFIX, write_graph_file
from xlapy.text.syntax import DeclaredType


def files_of(model: Model, path: Path) -> list[Path]:
    """Every file that belongs to the model which was read from `path`."""
    if folder := saved_model_folder(path):
        # `rglob` does not enter a link to a folder, and `variables` may be one.
        return [*folder.rglob("*"), *folder.glob("*/*")]
    return [path, *model.external_files]


def write_graph(model: Model, path: Path, types: Sequence[Type] | None) -> list[DeclaredType]:
    """Write a graph file, and give the types of its inputs."""
    with progress(f"writing {path}"):
        signature, notes = write_graph_file(model, path, types)
    if path.suffix.lower() != GRAPH_SUFFIX:
        advice = f"name it {GRAPH_SUFFIX}, or give --shape for StableHLO text"
        notes.append(f"{path} keeps open sizes, and so is a graph file of xlapy's own: {advice}")
    for note in notes:
        click.echo(f"warning: {note}", err=True)
    return [each.type for each in signature.inputs]


def check_new_folder(folder: Path) -> None:
    if os.path.lexists(folder):
        raise XlapyError(f"{folder} already exists; choose another name, or move it away")
    check_destinations([folder])


def write_new_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Make `folder` whole or not at all. One that exists is never touched."""
    check_new_folder(folder)
    try:
        with staging_for(folder) as staging:
            for path, content in files.items():
                (staging / path).parent.mkdir(parents=True, exist_ok=True)
                (staging / path).write_bytes(content)
            staging.rename(folder)
    except OSError as error:
        raise XlapyError(f"cannot write {folder}: {error.strerror or error}") from error
