"""Tells PyTorch's kinds of file apart, with no need of PyTorch. Only a `.pt2` is ever read."""

from __future__ import annotations

import zipfile
from contextlib import suppress
from pathlib import Path

from xlapy.errors import UnsupportedError, XlapyError
from xlapy.importers.lfs import refuse_lfs_pointer_at

_EXPORT = 'torch.export.save(torch.export.export(model.eval(), example_inputs), "model.pt2")'
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
#: The pickled number that a checkpoint starts with, if it is no zip file.
_OLD_CHECKPOINT = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
#: By a member that only this kind of zip file has. The first that is found decides.
_KINDS = {
    "archive_format": "pt2",
    "serialized_exported_program.json": "old export",
    "constants.pkl": "script",
    "data.pkl": "checkpoint",
}
_REFUSALS = {
    "old export": "was exported by PyTorch 2.7 or older, which pickled the weights: save it again"
    " with a newer PyTorch",
    "script": "is a TorchScript file, which holds code: export the module that it was made from",
    "checkpoint": "is a PyTorch checkpoint, which holds no graph: load it into its model in"
    " PyTorch, and export that",
}


def is_exported_program(source: object) -> bool:
    """Told by its classes' names, so that asking imports nothing."""
    return _is_instance(source, "torch.export.exported_program.ExportedProgram")


def refuse_torch_module(source: object) -> None:
    if _is_instance(source, "torch.nn.modules.module.Module"):
        raise XlapyError(
            "a PyTorch module has no graph yet: pass torch.export.export(model, example_inputs),"
            ' or use torch.compile(model, backend="xlapy")'
        )


def _is_instance(source: object, name: str) -> bool:
    return any(f"{each.__module__}.{each.__name__}" == name for each in type(source).__mro__)


def is_torch_file(path: Path) -> bool:
    return _kind_of(path) is not None


def refuse_unless_pt2(path: Path) -> None:
    refuse_lfs_pointer_at(path)
    if (kind := _kind_of(path)) in _REFUSALS:
        raise UnsupportedError(f"{path} {_REFUSALS[kind]}, by\n  {_EXPORT}")
    if not zipfile.is_zipfile(path):
        problem = "it is truncated, or torch.export.save did not write it"
        raise XlapyError(f"{path} is not a whole zip archive: {problem}")


def _kind_of(path: Path) -> str | None:
    """By its contents, and by its name where those do not tell."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"\x80") and _OLD_CHECKPOINT in start[:32]:
        return "checkpoint"
    if start.startswith(b"PK"):
        # A damaged archive is refused with its cause when it is read.
        with suppress(Exception), zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2] for name in archive.namelist()}
            return next(kind for member, kind in _KINDS.items() if member in members)
        if b"/data/weights/" in start:
            return "pt2"
    suffix = path.suffix.lower()
    return "pt2" if suffix == ".pt2" else "checkpoint" if suffix in _CHECKPOINT_SUFFIXES else None
