"""`xlapy.load`, which reads compiled files as well as models."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from xlapy.compiler.report import Report
from xlapy.errors import XlapyError
from xlapy.importers import formats
from xlapy.importers.model import Model
from xlapy.lazy import lazy
from xlapy.runtime.api import compile
from xlapy.runtime.compiled import CompiledModel
from xlapy.runtime.model_file import Precompiled, is_model_file


class ShippedModel(Precompiled):
    """From a `.xlapy` file. Call it, or pass it to `xlapy.compile` to choose how it runs."""

    @lazy
    def _compiled(self) -> CompiledModel:
        return compile(self)

    def __call__(self, /, *arrays: Any, **named_arrays: Any) -> tuple[Any, ...]:
        return self._compiled(*arrays, **named_arrays)

    @property
    def report(self) -> Report:
        return self._compiled.report


def load(path: str | os.PathLike[str] | Any, signature: str | None = None) -> Model:
    """A model from a file or folder. A `.xlapy` file holds code: trust it as you do a program.

    `signature` picks one of a SavedModel's or a `.pt2` file's. A `tf.function`, a Keras model or
    an `ExportedProgram` may stand for `path`.
    """
    if isinstance(path, str | os.PathLike) and is_model_file(Path(path)):
        if signature is not None:
            raise XlapyError(f"{path} is a file of xlapy's own, and has only one signature")
        return ShippedModel.read(Path(path))
    return formats.load(path, signature)
