"""A model's outputs as named host arrays, and as files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xlapy.cli.array_files import encode_npy, encode_npz
from xlapy.errors import XlapyError
from xlapy.files import Content
from xlapy.ir import Array


def named_outputs(outputs: Sequence[Any], prefix: str = "output") -> dict[str, Array]:
    """`output0`, `output1`; `output2.0` for a member of a tuple; nothing for a token."""
    return dict(_leaves(outputs, prefix))


def outputs_by_name(outputs: Sequence[Any], names: Sequence[str]) -> dict[str, Array]:
    """Under the model's own names, if those tell all its outputs apart. Otherwise numbered."""
    numbered = named_outputs(outputs)
    usable = {name for name in names if name and name.isprintable()}
    is_flat = not any(isinstance(each, tuple) for each in outputs)
    if is_flat and len(usable) == len(names) == len(numbered):
        return dict(zip(names, numbered.values()))
    return numbered


def _leaves(values: Sequence[Any], prefix: str) -> Iterator[tuple[str, Array]]:
    for index, value in enumerate(values):
        if isinstance(value, tuple):
            yield from _leaves(value, f"{prefix}{index}.")
        elif value is not None:
            yield f"{prefix}{index}", np.asarray(value)


def check_array_suffixes(paths: Sequence[Path], count: int) -> None:
    """Allow one .npz file, or as many .npy files as there are arrays."""
    if [path.suffix.lower() for path in paths] not in ([], [".npz"], [".npy"] * count):
        raise XlapyError(
            f"the model has {count} output(s): give -o one .npz file, or one .npy file for each"
        )


def encode_arrays(paths: Sequence[Path], arrays: Mapping[str, Array]) -> dict[Path, Content]:
    if paths and paths[0].suffix.lower() == ".npz":
        return {paths[0]: encode_npz(arrays)}
    return {path: encode_npy(array) for path, array in zip(paths, arrays.values())}
