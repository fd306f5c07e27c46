"""Finds the cases in a copy of StableHLO's test vectors."""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from attrs import frozen

from xlapy import XlapyError
from xlapy.files import read_text

_FOLDERS = ("testdata", "testdata/quantized", "interpret", "interpret/chlo")
_SEPARATOR = re.compile(r"^// -----[ \t\r]*$", re.MULTILINE)


@frozen
class CorpusCase:
    """One file, or one of the chunks that `// -----` lines split it into."""

    #: Such as `testdata/add_int8_20_20` or `interpret/add:3`.
    name: str
    path: Path
    chunk: int = 0

    def text(self) -> str:
        """The chunk, after enough blank lines that errors give its lines in the file."""
        chunks = _SEPARATOR.split(read_text(self.path))
        skipped = sum(earlier.count("\n") for earlier in chunks[: self.chunk])
        return "\n" * skipped + chunks[self.chunk]


def find_cases(root: str | os.PathLike[str], pattern: str = "*") -> list[CorpusCase]:
    """The cases whose name, with or without its folder, matches the glob `pattern`.

    `root` holds `testdata/` and `interpret/`, or is itself a folder of cases.
    """
    top = Path(root)
    folders = [top / name for name in _FOLDERS if (top / name).is_dir()] or [top]
    paths = [path for folder in folders for path in sorted(folder.glob("*.mlir"))]
    if not paths:
        raise XlapyError(f"{top} holds no test vectors: expected testdata/ or interpret/ in it")
    cases = []
    for path in paths:
        name = path.relative_to(top).with_suffix("").as_posix()
        chunks = _SEPARATOR.split(read_text(path))
        for index, chunk in enumerate(chunks):
            label = f"{name}:{index}" if len(chunks) > 1 else name
            spellings = (label, name, label.rpartition("/")[2], path.stem)
            if "func.func" in chunk and any(fnmatchcase(each, pattern) for each in spellings):
                cases.append(CorpusCase(label, path, index))
    return cases
