"""Tells whether the code that does the compiling is still the same, editable installs included."""

from __future__ import annotations

import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from functools import cache

from xlapy.archive.encoding import digest_of
from xlapy.backend import get_backend
from xlapy.compiler.target import Target
from xlapy.errors import XlapyError

#: About when this process began to import things.
_STARTED_NS = time.time_ns() - time.process_time_ns()
#: These shape the code or the folded constants, and change only by being installed again.
_LIBRARIES = ("numpy", "ml_dtypes", "llvmlite")


def fingerprint(target: Target) -> str | None:
    """Changes with any file of xlapy or of the backend. None if there is no telling.

    A `Backend` that is not an installed one may differ in ways that no file shows.
    """
    backend = target.backend
    try:
        if get_backend(backend.spec) != backend:
            return None
    except XlapyError:
        return None
    parts = (*type(target.compiler).__mro__, backend.make_compiler, backend.make_transfer_manager)
    packages = {(getattr(each, "__module__", "") or "").partition(".")[0] for each in parts}
    stamps = list(map(_stamp_package, sorted(packages - sys.stdlib_module_names - {""})))
    return None if None in stamps else digest_of(repr([stamps, _stamp_libraries()]).encode())


@cache
def _stamp_package(name: str) -> str | None:
    module = sys.modules.get(name)
    roots = list(getattr(module, "__path__", ())) or [getattr(module, "__file__", None)]
    try:
        stamps = sorted(_stamp(path) for root in filter(None, roots) for path in _files(root))
    except OSError:
        return None
    # A file that changed while this process ran may not be the one that it imported.
    if not stamps or any(changed >= _STARTED_NS for *_, changed in stamps):
        return None
    return digest_of(repr(stamps).encode())


@cache
def _stamp_libraries() -> list[object]:
    specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
    return [sys.version, *(_stamp(spec.origin) for spec in specs if spec.origin)]


def _stamp(path: str) -> tuple[str, int, int, int]:
    """No edit can set the last of these, the change time, back."""
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _files(root: str) -> Iterator[str]:
    if not os.path.isdir(root):
        yield root
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__" and not name.startswith(".")]
        yield from (os.path.join(folder, name) for name in names if not name.startswith("."))
