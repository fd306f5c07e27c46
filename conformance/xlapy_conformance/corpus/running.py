"""Runs one case on a backend, once with its data as arguments and once with it as constants."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
from attrs import frozen

import xlapy
from xlapy.backend import Backend
from xlapy.errors import UnsupportedError
from xlapy.ir import Array, Function, evaluate
from xlapy.text.parser import parse_source
from xlapy_conformance.case import with_results
from xlapy_conformance.corpus.cases import CorpusCase
from xlapy_conformance.corpus.checks import reorders_sums
from xlapy_conformance.corpus.programs import (
    CheckedProgram,
    LeftOut,
    checked_program,
    lift_inputs,
)

Execute: TypeAlias = Callable[[Function, Sequence[Array]], Sequence[Array]]


class Status(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    #: The backend declines the program, and fallback is off.
    UNSUPPORTED = "unsupported"
    #: The case is out of scope, or upstream disables it and it does not pass here either.
    LEFT_OUT = "left out"


@frozen
class Outcome:
    case: CorpusCase
    status: Status
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.case.name}: {self.status}" + (f": {self.detail}" if self.detail else "")


def run_case(
    case: CorpusCase,
    backend: str | Backend,
    *,
    fallback: bool = False,
    execute: Execute | None = None,
) -> Outcome:
    """Whatever the backend raises becomes part of the outcome. `execute` replaces the runtime."""
    text = case.text()
    try:
        program = checked_program(parse_source(text, str(case.path)))
        in_runtime = partial(_execute, program=program, backend=backend, fallback=fallback)
        problem = _first_problem(program, execute or in_runtime)
        status, detail = (Status.FAILED, problem) if problem else (Status.PASSED, "")
    except LeftOut as reason:
        status, detail = Status.LEFT_OUT, str(reason)
    except UnsupportedError as error:
        status, detail = Status.UNSUPPORTED, str(error)
    except Exception as error:
        status, detail = Status.FAILED, f"{type(error).__name__}: {error}"
    if status is Status.FAILED and "RUN-DISABLED" in text:
        status, detail = Status.LEFT_OUT, f"upstream disables it, and {detail}"
    return Outcome(case, status, detail)


def _first_problem(program: CheckedProgram, execute: Execute) -> str | None:
    whole = program.function
    function = with_results(whole, whole.results[::2])
    pure = Function(whole.name, (), tuple(n for n in whole.nodes if not n.op.has_effects), ())
    expected = evaluate(with_results(pure, whole.results[1::2]), ())
    reorders = reorders_sums(function)
    runs = {"arguments": lift_inputs(function), "constants": (function, [])}
    for form, (variant, arguments) in runs.items():
        outputs = execute(variant, arguments)
        for check, actual, wanted in zip(program.checks, outputs, expected, strict=True):
            if mismatch := check.mismatch(actual, np.asarray(wanted), reorders):
                return f"with the inputs as {form}, at line {check.location.line}: {mismatch}"
    return None


def _execute(
    function: Function,
    arguments: Sequence[Array],
    program: CheckedProgram,
    backend: str | Backend,
    fallback: bool,
) -> list[Array]:
    calls = {k: partial(call.run, backend, fallback) for k, call in program.parallel_calls.items()}
    run = xlapy.compile(function, backend=backend, fallback=fallback, custom_calls=calls)
    for arrays in program.infeed:
        run.infeed(*arrays)
    return [np.asarray(output) for output in run(*arguments)]
