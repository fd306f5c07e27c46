"""The files that hold failures: one StableHLO reproducer each, and the list of known ones."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from attrs import fields_dict, frozen

from xlapy.backend.errors import suggest
from xlapy.errors import XlapyError
from xlapy.files import read_text, write_atomically
from xlapy.ir import Array, TensorType
from xlapy.ir.numerics import widen
from xlapy_conformance.case import Case
from xlapy_conformance.encoding import Json, decode_case, encode_arrays, encode_case
from xlapy_conformance.outcomes import Finding, Standard

VERSION = 1
DATA_MARK = "// xlapy-conformance: "


def reproducer_text(
    case: Case, heading: str, expected: Sequence[Array], actual: Sequence[Array]
) -> str:
    """Plain StableHLO. Comments show the values, and the last line holds them exactly."""
    encoded, lines = encode_case(case), heading.splitlines()
    for label, arrays in (("input", case.arguments), ("expected", expected), ("actual", actual)):
        for index, array in enumerate(arrays):
            shown = np.array2string(
                widen(array), sys.maxsize, separator=", ", threshold=64, floatmode="unique"
            )
            lines.append(f"{label} {index}: {TensorType.of(array)} = {' '.join(shown.split())}")
    data = {
        "version": VERSION,
        "inputs": encoded["inputs"],
        "expected": encode_arrays(expected),
        "actual": encode_arrays(actual),
    }
    comments = "".join(f"// {line}\n" for line in lines)
    return f"{comments}{encoded['program'].rstrip()}\n{DATA_MARK}{json.dumps(data)}\n"


def parse_reproducer(text: str, place: str) -> Case:
    program, mark, data = text.rpartition(DATA_MARK)
    if not mark:
        raise XlapyError(f"{place} is not a reproducer: it has no line {DATA_MARK.strip()!r}")
    stored = _versioned(data, place) | {"program": program}
    try:
        return decode_case(stored, place)
    except XlapyError as error:
        raise XlapyError(f"cannot replay {place}: {error}") from None


def read_reproducer(path: Path) -> Case:
    return parse_reproducer(read_text(path), str(path))


@frozen
class KnownFailure:
    key: str
    #: For the vendor to fill in. It starts as the finding's message.
    reason: str
    #: The shrunk case; or empty, and `check` is the name of the check to run again.
    reproducer: str = ""
    check: str = ""

    @staticmethod
    def of(finding: Finding) -> KnownFailure:
        reason = finding.message.splitlines()[0]
        if finding.reproducer:
            return KnownFailure(finding.key, reason, finding.reproducer)
        group = "interface" if finding.standard is Standard.INTERFACE else "corpus"
        return KnownFailure(finding.key, reason, check=f"{group}[{finding.subjects[0]}]")


def read_known_failures(path: Path) -> dict[str, KnownFailure]:
    failures = _versioned(read_text(path), str(path)).get("failures")
    problem = f"{path} is not a known-failures file"
    if not isinstance(failures, list):
        raise XlapyError(f'{problem}: it needs a list named "failures"')
    entries = (_entry(each, f"{problem}: entry {at}") for at, each in enumerate(failures, 1))
    return {entry.key: entry for entry in entries}


def _entry(entry: object, place: str) -> KnownFailure:
    if not isinstance(entry, dict):
        raise XlapyError(f"{place} must be an object")
    names = list(fields_dict(KnownFailure))
    for name in entry:
        if name not in names:
            raise XlapyError(f"{place} has the unknown key {name!r}: {suggest(name, names)}")
    entry = dict[str, Any](check="", reproducer=[]) | entry
    for name in ("key", "reason", "check"):
        if not isinstance(entry.get(name), str):
            raise XlapyError(f"{place} needs a string for {name!r}")
    lines = entry["reproducer"]
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise XlapyError(f"{place} needs a list of lines for 'reproducer'")
    return KnownFailure(entry["key"], entry["reason"], "\n".join(lines), entry["check"])


def write_known_failures(path: Path, entries: Iterable[KnownFailure]) -> None:
    failures = [
        {"key": entry.key, "reason": entry.reason}
        | ({"check": entry.check} if entry.check else {"reproducer": entry.reproducer.splitlines()})
        for entry in sorted(entries, key=lambda entry: entry.key)
    ]
    write_atomically(path, json.dumps({"version": VERSION, "failures": failures}, indent=2) + "\n")


def _versioned(text: str, place: str) -> Json:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise XlapyError(f"{place} holds damaged JSON: {error}") from None
    version = data.get("version") if isinstance(data, dict) else None
    if version != VERSION:
        raise XlapyError(f"{place} has version {version!r}, but this kit reads version {VERSION}")
    return dict(data)
