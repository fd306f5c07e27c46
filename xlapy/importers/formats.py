"""Picks the reader for a file."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.files import decode_text
from xlapy.garbage import collecting_less
from xlapy.importers import bytecode, torch_files
from xlapy.importers.lfs import refuse_lfs_pointer
from xlapy.importers.model import Model
from xlapy.importers.stablehlo.entry import model_from_source
from xlapy.ir import Location
from xlapy.text.lifting import lift_literals
from xlapy.text.parser import parse_source
from xlapy.text.syntax import SourceError

_SNIFFED_BYTES = 4096
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


def parse(text: str | bytes, filename: str = "<text>") -> Model:
    """A model from StableHLO text, or from the bytes of a text or bytecode file."""
    if isinstance(text, bytes | bytearray | memoryview):
        text = _as_text(bytes(text), filename)
    if not isinstance(text, str):
        raise XlapyError(f"StableHLO must be given as str or bytes, not {type(text).__name__}")
    return model_from_source(parse_source(text, filename))


@collecting_less()
def load(path: str | os.PathLike[str] | Any, signature: str | None = None) -> Model:
    """A model from a file or folder. StableHLO is recognised by its contents, whatever its name.

    `signature` picks one of a SavedModel's or a `.pt2` file's. A `tf.function`, a Keras model or
    an `ExportedProgram` may stand for `path`.
    """
    torch_files.refuse_torch_module(path)
    if torch_files.is_exported_program(path):
        from xlapy.importers.aten.exported import from_exported_program

        return from_exported_program(path)
    if is_tensorflow_object(path):
        from xlapy.importers.tensorflow import from_tensorflow

        return from_tensorflow(path)
    if not isinstance(path, str | os.PathLike):
        raise XlapyError(f"a model is loaded from a path, not a {type(path).__name__}")
    place = Path(path)
    try:
        if folder := saved_model_folder(place):
            return _read_saved_model(folder, signature)
        if torch_files.is_torch_file(place):
            return _read_pt2(place, signature)
        if signature is not None:
            raise XlapyError(f"{place} is not a SavedModel, so it has no signature {signature!r}")
        return next(read for recognises, read in _READERS if recognises(place))(place)
    except OSError as error:
        raise XlapyError(f"cannot read {place}: {error.strerror or error}") from error


def saved_model_folder(path: Path) -> Path | None:
    """The SavedModel that `path` stands for, if it can stand for one."""
    if path.is_dir():
        return path
    return path.parent if path.name == _SAVED_MODEL_FILES[0] else None


def _as_text(data: bytes, filename: str) -> str:
    if data.startswith(bytecode.MAGIC):
        return bytecode.to_text(data, filename)
    if b"\0" in data[:_SNIFFED_BYTES]:
        raise SourceError(Location(filename, 1, 1), "this is neither UTF-8 text nor MLIR bytecode")
    return decode_text(data, filename)


def _read_stablehlo(path: Path) -> Model:
    with path.open("rb") as file:
        is_bytecode = file.peek().startswith(bytecode.MAGIC)
        data, lifted = (file.read(), {}) if is_bytecode else lift_literals(file)
    refuse_lfs_pointer(data, path)
    return model_from_source(parse_source(_as_text(data, str(path)), str(path), lifted=lifted))


def _read_onnx(path: Path) -> Model:
    from xlapy.importers.onnx import load_onnx  # It needs an extra.

    return load_onnx(path)


def _read_pt2(path: Path, signature: str | None) -> Model:
    torch_files.refuse_unless_pt2(path)
    from xlapy.importers.aten.exported import load_pt2  # It needs an extra.

    return load_pt2(path, signature)


def is_tensorflow_object(source: object) -> bool:
    """Told by its classes' names, so that asking imports nothing."""
    packages = {base.__module__.partition(".")[0] for base in type(source).__mro__}
    return callable(source) and not packages.isdisjoint({"tensorflow", "keras", "tf_keras"})


def _read_saved_model(folder: Path, signature: str | None) -> Model:
    if not any((folder / name).is_file() for name in _SAVED_MODEL_FILES):
        inner = next(folder.glob(f"*/{_SAVED_MODEL_FILES[0]}"), None)
        hint = f"; did you mean {inner.parent}?" if inner else ""
        raise UnsupportedError(f"{folder} is a folder with no {_SAVED_MODEL_FILES[0]}{hint}")
    from xlapy.importers.tensorflow import load_saved_model  # It needs an extra.

    return load_saved_model(folder, signature)


def _refuse_keras_file(path: Path) -> Model:
    advice = "load it with Keras and pass the model, or write a SavedModel with model.export"
    raise UnsupportedError(f"{path} is a Keras file, which may hold Python code: {advice}")


#: A test and a reader for each kind of file. The first whose test holds is used.
_READERS: tuple[tuple[Callable[[Path], bool], Callable[[Path], Model]], ...] = (
    (lambda path: path.suffix.lower() in (".keras", ".h5") and path.exists(), _refuse_keras_file),
    (lambda path: path.suffix.lower() == ".onnx" and path.exists(), _read_onnx),
    (lambda path: True, _read_stablehlo),
)
