"""The ranges and histograms of a model's values, and their file."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen

from xlapy.errors import XlapyError
from xlapy.files import read_text, write_atomically
from xlapy.quantize.histogram import BIN_COUNT, Histogram

FORMAT = "xlapy-profile"
VERSION = 1
_MAX_COUNT = 1 << 53


@frozen(eq=False)
class Profile:
    """It holds for any batch size and any options. See `value_keys` for what the keys are."""

    histograms: Mapping[str, Histogram]

    def to_json(self) -> dict[str, Any]:
        values = {
            key: {
                "range": [each.low, each.high] if each.is_finite else None,
                "bins": each.bins.tolist(),
                "counts": each.counts.tolist(),
            }
            for key, each in sorted(self.histograms.items())
        }
        return {"format": FORMAT, "version": VERSION, "values": values}

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), json.dumps(self.to_json(), separators=(",", ":")) + "\n")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Profile:
        try:
            content = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise XlapyError(f"{path} is truncated, or not JSON: at {place}") from error
        except (ValueError, RecursionError) as error:
            raise XlapyError(f"{path} is not a quantization profile: it is not JSON") from error
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise XlapyError(f"{path} is not a quantization profile")
        if content.get("version") != VERSION:
            found = f"version {json.dumps(content.get('version'))[:20]}"
            raise XlapyError(f"{path} is a profile of {found}, and xlapy reads version {VERSION}")
        if not isinstance(content.get("values"), dict):
            raise XlapyError(f"the profile {path} is damaged: it has no table of values")
        histograms = {}
        for key, entry in content["values"].items():
            try:
                histograms[key] = _histogram(entry)
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                problem = f"the range or histogram of {key[:80]!r} is not valid"
                raise XlapyError(f"the profile {path} is damaged: {problem}") from error
        return Profile(histograms)


def _histogram(entry: Mapping[str, Any]) -> Histogram:
    low, high = map(float, entry["range"] or (-np.inf, np.inf))
    bins, counts = (np.array(entry[name], np.int64) for name in ("bins", "counts"))
    in_range = np.all((bins >= 0) & (bins < BIN_COUNT) & (counts > 0) & (counts < _MAX_COUNT))
    fits_f32 = entry["range"] is None or max(-low, high) <= float(np.finfo(np.float32).max)
    is_table = bins.size and bins.shape == counts.shape == (len(bins),)
    if not (low <= high and fits_f32 and in_range and is_table):
        raise ValueError(entry)
    return Histogram(low, high, bins, counts).trimmed()
