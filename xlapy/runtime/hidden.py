"""Supplies the inputs that a caller does not see, and reads the results that it does not."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xlapy.ir import ops
from xlapy.ir.ops.hidden import SEED_TYPE, raise_failure
from xlapy.passes.hidden import Hidden

_FRESH_SEED = ops.FreshSeed()


class RandomState:
    """Gives each call of one compiled model its state, whatever the call's shapes are."""

    def __init__(self, seed: int | Callable[[], int] | None, process: int) -> None:
        self._seed, self._process = seed, process
        self._calls = itertools.count()

    def hidden_inputs(self, hidden: Hidden) -> list[Any]:
        if not hidden.takes_seed:
            return []
        call = next(self._calls)
        if self._seed is None:
            words = _FRESH_SEED.evaluate().copy()
        elif callable(self._seed):
            words = np.random.SeedSequence(self._seed()).generate_state(SEED_TYPE.size)
        else:
            sequence = np.random.SeedSequence(self._seed, spawn_key=(self._process, call))
            words = sequence.generate_state(SEED_TYPE.size)
        if hidden.counts_calls:
            words[-1] = call % 2**32
        return [words]


def visible_results(hidden: Hidden, results: tuple[Any, ...]) -> tuple[Any, ...]:
    if not hidden.result_count:
        return results
    raise_failure(hidden.checks, results[-hidden.result_count :])
    return results[: -hidden.result_count]


def call_hiding(
    hidden: Hidden,
    state: RandomState,
    call: Callable[[Sequence[Any]], tuple[Any, ...]],
    inputs: Sequence[Any],
) -> tuple[Any, ...]:
    return visible_results(hidden, call([*inputs, *state.hidden_inputs(hidden)]))
