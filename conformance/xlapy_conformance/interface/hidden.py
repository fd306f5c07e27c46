"""Promises about what a call has besides its arguments: checks, and the flag that stops it."""

from __future__ import annotations

import threading
from collections.abc import Callable

import numpy as np

import xlapy
from xlapy.errors import UnsupportedError
from xlapy.ir import I32, Builder, Function, TensorType, Value, ops
from xlapy_conformance.interface.properties import Subject, raises, require

_COUNTER = TensorType((), I32)
#: Long enough for a call to be well inside its loop.
_RUNNING_SECONDS = 0.2


def _counting(check: Callable[[Builder, Value], object] = lambda *_: None) -> Function:
    """Counts by its input for as long as the count is not 6."""

    def advance(build: Builder, count: Value, step: Value) -> tuple[Value, Value]:
        check(build, count)
        return build.add(count, step), step

    test = Builder.trace([_COUNTER] * 2, lambda build, count, _: build.compare("NE", count, 6))
    loop, build = ops.While(test, Builder.trace([_COUNTER] * 2, advance)), Builder()
    return build.finish(build.apply_all(loop, build.constant(0, I32), build.parameter(_COUNTER))[0])


def _blamed(call: Callable[[], object]) -> object:
    try:
        call()
    except xlapy.CheckError as error:
        return error.message, error.value
    return "no error"


def run_time_checks(subject: Subject) -> None:
    """The first check to fail is reported with its value, and the next call is not affected."""
    build = Builder()
    x = build.input((300,), subject.element)
    for limit in (50, 20):
        build.apply_all(ops.Check(f"below {limit}"), build.compare("LT", x, limit), x)
    run = xlapy.compile(build.finish(build.add(x, x)), subject.backend, False, poison=True)
    for place, value, expected in (
        (299, 30, ("below 20", 30)),
        (0, 60, ("below 50", 60)),
        (7, 19, "no error"),
    ):
        given = np.where(np.arange(300) == place, value, 1).astype(subject.element.dtype)
        blamed = _blamed(lambda given=given: run(given))  # type: ignore[misc]
        require(blamed == expected, f"{value} at index {place} gave {blamed}, not {expected}")
    require(np.array_equal(run(given)[0], given + given), "checks changed a program's result")


def checks_end_loops(subject: Subject) -> None:
    def check(build: Builder, count: Value) -> None:
        build.apply_all(ops.Check("below 9"), build.compare("LT", count, 9), count)

    run = xlapy.compile(_counting(check), subject.backend, False, poison=True)
    blamed = _blamed(lambda: run(np.int32(5)))
    require(blamed == ("below 9", 10), f"a loop that passes 9 at 10 gave {blamed}")
    require(int(run(np.int32(2))[0]) == 6, "a loop was wrong after a failed check")


def stopping(subject: Subject) -> None:
    """A loop that never ends is stopped from another thread. Code that ignores its flag hangs."""
    run = xlapy.compile(_counting(), subject.backend, False, poison=True)
    early, late = xlapy.StopFlag(), xlapy.StopFlag()
    early.set()
    if not raises(xlapy.StoppedError, lambda: early.call(run, np.int32(1))):
        raise UnsupportedError("its loops cannot be stopped: see Compiler.reads_stop_flag")
    threading.Timer(_RUNNING_SECONDS, late.set).start()
    stopped = raises(xlapy.StoppedError, lambda: late.call(run, np.int32(0)))
    require(stopped, "a loop that never ends gave a result")
    require(int(run(np.int32(2))[0]) == 6, "a loop was wrong after another was stopped")
