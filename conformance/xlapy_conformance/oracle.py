"""Judges results: the reference's value, give or take what rounding may legally change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import frozen

from xlapy.diagnose.rounding.budgets import Rules
from xlapy.diagnose.rounding.estimate import Estimate
from xlapy.diagnose.rounding.propagation import Oracle
from xlapy.ir import Array, TensorType, Value
from xlapy_conformance.case import Case

__all__ = ["Estimate", "Mismatch", "Rules", "assert_conforms", "expect", "find_mismatch", "trace"]

_STRICTEST = Rules()


@frozen
class Mismatch:
    result: int
    #: The first wrong element, or None if the result has the wrong type.
    position: tuple[int, ...] | None
    message: str


def trace(case: Case, rules: Rules = _STRICTEST) -> dict[Value, Any]:
    """An `Estimate` of every value in the case's function."""
    arguments = [Estimate.of(argument) for argument in case.arguments]
    return Oracle(rules).trace(case.function, arguments, nested=False)


def expect(case: Case, rules: Rules = _STRICTEST) -> list[Estimate]:
    values = trace(case, rules)
    return [values[result] for result in case.function.results]


def find_mismatch(expected: Sequence[Estimate], actual: Sequence[Any]) -> Mismatch | None:
    if len(actual) != len(expected):
        return Mismatch(0, None, f"expected {len(expected)} results, got {len(actual)}")
    for index, (estimate, given) in enumerate(zip(expected, actual)):
        array: Array = np.asarray(given)
        wanted, got = TensorType.of(estimate.value), TensorType.of(array)
        if wanted != got:
            return Mismatch(index, None, f"result {index} should be {wanted}, but is {got}")
        wrong = estimate.rejects(array)
        if wrong.any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            slack = f" within {estimate.slack[at]:.3g}" if estimate.slack[at] > 1e-320 else ""
            message = (
                f"result {index} ({wanted}) at {list(at)}: expected {estimate.value[at]!s}{slack}, "
                f"got {array[at]!s} ({wrong.sum():,} of {wrong.size:,} elements wrong)"
            )
            return Mismatch(index, at, message)
    return None


def assert_conforms(case: Case, actual: Sequence[Any], rules: Rules = _STRICTEST) -> None:
    """Fail unless `actual` is something that a correct compiler could give for `case`."""
    if mismatch := find_mismatch(expect(case, rules), actual):
        raise AssertionError(mismatch.message)
