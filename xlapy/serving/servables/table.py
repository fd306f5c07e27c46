"""A lookup table from strings to strings, read from a CSV file of two columns."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Mapping
from functools import partial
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
_SEPARATORS = {",": "a comma", ";": "a semicolon", "\t": "a tab"}
#: The first line by which Excel is told the separator.
_DECLARATION = re.compile(r'("?)sep=([^"\r\n])\1\2?(?=[\r\n]|$)', re.IGNORECASE)
_QUOTED_CELL = re.compile(r'(?<![^,;\t\r\n])"(?:[^"]++|"")*+"')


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
        path = self._file()
        try:
            text = read_text(path)
        except XlapyError as error:
            raise invalid(str(error)) from None
        entries: dict[bytes, bytes] = {}
        # Any client can read these errors in the model's status, so they quote no cell.
        for line, key, value in _rows(text, path):
            if key in entries:
                first = next(number for number, other, _ in _rows(text, path) if other == key)
                what = "the key" if key else "an empty key"
                raise invalid(f"{path}:{line}: {what} appears twice, first on line {first}")
            entries[key] = value
        if not entries:
            raise invalid(f"{path} is empty")
        return LookupTable(entries)

    def _file(self) -> Path:
        found = files_with_suffix(self._path, _SUFFIXES)
        if len(found) != 1:
            raise invalid(f"{self._path} must hold one .csv file, and holds {len(found)}")
        return found[0]


def _rows(text: str, path: Path) -> Iterator[tuple[int, bytes, bytes]]:
    """The line, the key and the value of each row that is not blank."""
    if declared := _DECLARATION.match(text):
        separator, text = declared[2], text[declared.end() :]
    else:
        separator = _separator(text, path)
    read = partial(csv.reader, delimiter=separator)
    rows = read(io.StringIO(text, newline=""))
    try:
        # A space after every separator is layout. After only some, it is part of those values.
        is_spaced = all(row[1][0] == " " for row in rows if any(row[1:2]))
        rows = read(io.StringIO(text, newline=""), skipinitialspace=is_spaced, strict=True)
        for row in filter(any, rows):
            if len(row) == 1 and row[0].isspace():
                continue
            # A spreadsheet also saves empty columns that once held something.
            if len(row) < 2 or any(row[2:]):
                between = _SEPARATORS.get(separator, "the separator")
                wanted = f"a key and a value, with {between} between them"
                raise csv.Error(f"a row needs {wanted}, not {len(row)} field(s)")
            yield rows.line_num, row[0].encode(), row[1].encode()
    except csv.Error as error:
        raise invalid(f"{path}:{rows.line_num}: {error}") from None


def _separator(text: str, path: Path) -> str:
    """The one that every row has outside quotes. With two, `apple;1,5` could mean either table."""
    common, first_row = list(_SEPARATORS), 0
    for number, line in enumerate(io.StringIO(_QUOTED_CELL.sub("_", text), newline=""), 1):
        if line.strip(",; \t\r\n"):
            # If a row has none of them, the reader will name its line.
            common = [each for each in common if each in line] or common[:1]
            first_row = first_row or number
            if len(common) == 1:
                break
    if first_row and len(common) > 1:
        found = " and ".join(_SEPARATORS[each] for each in common)
        advice = "name the separator in a first line such as sep=; or sep=,"
        raise invalid(f"{path}:{first_row}: every row has {found}, so {advice}")
    return common[0]


TABLE_KIND = Kind(
    "lookup_table",
    lambda path, context: TableLoader(path),
    lambda path: bool(files_with_suffix(path, _SUFFIXES)),
)
