"""A lookup table from strings to strings, read from a CSV file of two columns."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from xlapy.errors import XlapyError
from xlapy.files import read_text
from xlapy.serving.lifecycle.loader import Loader
from xlapy.serving.servables.interface import (
    DEFAULT_SIGNATURE,
    STRING,
    Kind,
    Servable,
    SignatureDef,
    Tensors,
    TensorSpec,
    files_with_suffix,
)
from xlapy.serving.status import invalid

#: The name under which memory on the host is counted.
HOST = "host"
_SUFFIXES = (".csv",)
#: A dictionary slot and the headers of two `bytes` objects.
_BYTES_PER_ROW = 130


class LookupTable(Servable):
    """A missing key gives an empty value, and false in `found`."""

    def __init__(self, entries: Mapping[bytes, bytes]) -> None:
        self.entries = entries
        outputs = {"values": TensorSpec(STRING), "found": TensorSpec(np.bool_)}
        self.signatures = {DEFAULT_SIGNATURE: SignatureDef({"keys": TensorSpec(STRING)}, outputs)}

    def predict(self, signature: str, inputs: Tensors) -> Tensors:
        keys = inputs["keys"]
        values = np.array([self.entries.get(key, b"") for key in keys.flat], STRING)
        found = np.array([key in self.entries for key in keys.flat], np.bool_)
        return {"values": values.reshape(keys.shape), "found": found.reshape(keys.shape)}


class TableLoader(Loader[Servable]):
    def __init__(self, path: Path) -> None:
        self._path = path

    def estimate_memory(self) -> Mapping[str, int]:
        with self._file().open("rb") as lines:
            return {HOST: sum(len(line) + _BYTES_PER_ROW for line in lines)}

    def load(self) -> LookupTable:
        path, entries = self._file(), {}
        try:
            rows = csv.reader(io.StringIO(read_text(path), newline=""), strict=True)
            for row in filter(any, rows):
                if len(row) == 1 and row[0].isspace():
                    continue
                if len(row) != 2:
                    wanted = "a key and a value, with a comma between them"
                    raise csv.Error(f"a row needs {wanted}, not {len(row)} field(s)")
                key, value = (cell.encode() for cell in row)
                if key in entries:
                    raise csv.Error(f"the key {row[0]!r} appears twice")
                entries[key] = value
        except csv.Error as error:
            raise invalid(f"{path}:{rows.line_num}: {error}") from None
        except XlapyError as error:
            raise invalid(str(error)) from None
        if not entries:
            raise invalid(f"{path} is empty")
        return LookupTable(entries)

    def _file(self) -> Path:
        found = files_with_suffix(self._path, _SUFFIXES)
        if len(found) != 1:
            raise invalid(f"{self._path} must hold one .csv file, and holds {len(found)}")
        return found[0]


TABLE_KIND = Kind(
    "lookup_table",
    lambda path, context: TableLoader(path),
    lambda path: bool(files_with_suffix(path, _SUFFIXES)),
)
