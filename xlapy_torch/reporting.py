"""Runs a program, and tells the user of it in PyTorch's ways: warnings, a log and errors."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from xlapy import CompiledModel
from xlapy.errors import CheckError, XlapyError
from xlapy_torch.fallback import HostOpError, warn_of_fallback

_log = logging.getLogger("xlapy.torch")
_compilations = 0


class TorchCheckError(CheckError, IndexError, RuntimeError):
    """Eager PyTorch raises one or the other of those two, depending on the op."""


def compilations() -> int:
    """How many programs this process has compiled for PyTorch."""
    return _compilations


def run_reported(program: CompiledModel, arrays: Sequence[Any]) -> tuple[Any, ...]:
    before = program.compilations
    try:
        return program(*arrays)
    except CheckError as error:
        raise TorchCheckError(*error.args) from None
    except XlapyError as error:
        if isinstance(error.__cause__, HostOpError):
            raise error.__cause__.original from None
        raise
    finally:
        if program.compilations != before:
            _announce(program, program.compilations - before)


def prepare_reported(program: CompiledModel) -> None:
    """Compile for its fixed shapes now. A warning that is made an error then stops no run."""
    program.prepare()
    _announce(program, program.compilations)


def _announce(program: CompiledModel, count: int) -> None:
    global _compilations
    _compilations += count
    report = program.report
    _log.info("%s: %s", program.model.name, report)
    for note in report.fallbacks:
        warn_of_fallback(note.op, note.location, note.reason, where=f"on {note.backend}")
