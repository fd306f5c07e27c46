"""Where commands write. Each place is checked before the work, and nothing is left half made."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from xlapy.errors import XlapyError
from xlapy.files import check_destinations, staging_for
from xlapy.importers.formats import saved_model_folder
from xlapy.importers.model import Model


def files_of(model: Model, path: Path) -> list[Path]:
    """Every file that belongs to the model which was read from `path`."""
    if folder := saved_model_folder(path):
        # `rglob` does not enter a link to a folder, and `variables` may be one.
        return [*folder.rglob("*"), *folder.glob("*/*")]
    return [path, *model.external_files]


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
