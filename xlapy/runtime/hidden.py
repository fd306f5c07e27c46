"""Supplies the inputs that a caller does not see, and reads the results that it does not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xlapy.ir import ops
from xlapy.ir.ops.hidden import raise_failure
from xlapy.passes.hidden import Hidden

_FRESH_SEED = ops.FreshSeed()


def hidden_inputs(hidden: Hidden) -> list[Any]:
    return [_FRESH_SEED.evaluate()] if hidden.takes_seed else []


def visible_results(hidden: Hidden, results: tuple[Any, ...]) -> tuple[Any, ...]:
    if not hidden.result_count:
        return results
    raise_failure(hidden.checks, results[-hidden.result_count :])
    return results[: -hidden.result_count]


def call_hiding(
    hidden: Hidden, call: Callable[[Sequence[Any]], tuple[Any, ...]], inputs: Sequence[Any]
) -> tuple[Any, ...]:
    return visible_results(hidden, call([*inputs, *hidden_inputs(hidden)]))
