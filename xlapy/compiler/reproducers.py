"""Saves what a backend failed on, and says how to see the failure again."""

from __future__ import annotations

import os
import re
import shlex
import tempfile

from xlapy.backend import Executable
from xlapy.errors import XlapyError
from xlapy.ir import Function
from xlapy.text import print_module


def save_partition(function: Function, spec: str) -> str:
    """The end of an error's message. `spec` is the backend with its options."""
    try:
        path = _save(print_module(function), "partition", "mlir")
    except (OSError, XlapyError) as error:
        return f"the partition could not be saved ({error})"
    return f"to reproduce it: {shlex.join(['xlapy', 'run', '--random', '--backend', spec, path])}"


def save_listings(executable: Executable) -> str:
    """Likewise for its code, whose lines a driver's log names. Empty if it has no listing."""
    try:
        listings = executable.listings().items()
        paths = [_save(text, "listing", re.sub(r"\W+", "_", name)) for name, text in listings]
    except Exception as error:  # It must not hide the failure that is being reported.
        return f"its code could not be saved ({error})"
    return f"its code is in {', '.join(paths)}" if paths else ""


def _save(text: str, kind: str, suffix: str) -> str:
    folder = os.environ.get("XLAPY_REPRODUCERS") or None
    if folder:
        os.makedirs(folder, exist_ok=True)
    handle, path = tempfile.mkstemp(f".{suffix}", f"xlapy-{kind}-", folder)
    with open(handle, "w", encoding="utf-8") as file:
        file.write(text)
    return path
