"""Random ops that need a loop: the gamma distribution, and the counts that are drawn from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xlapy.importers.aten.operators.noise import draw_exponential, seed_of
from xlapy.importers.aten.promotion import promoted
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.loops import repeat_while_any
from xlapy.importers.tracing.noise import draw_normal, fork
from xlapy.importers.tracing.tensor import Tensor, broadcast, where


def _draw_gamma(seed: Tensor, shape: Tensor) -> Tensor:
    """Marsaglia and Tsang's rejection method, for a shape parameter of at least 1."""
    centre = shape - 1 / 3

    def propose(step: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        is_pending, drawn = state
        normal = draw_normal(fork(seed, 2 * step), shape.shape, shape.element)
        wait = draw_exponential(fork(seed, 2 * step + 1), shape.shape, shape.element)
        offset = normal / (9 * centre).sqrt()
        excess = offset * (3 + offset * (3 + offset))
        log_chance = normal * normal / 2 + centre * (3 * offset.log1p() - excess)
        is_rejected = (offset <= -1) | (log_chance < -wait)
        return [is_pending & is_rejected, where(is_pending, centre + centre * excess, drawn)]

    return repeat_while_any([(shape >= 1) & (shape < math.inf), shape], propose)[1]


def _draw_binomial(seed: Tensor, trials: Tensor, chance: Tensor) -> Tensor:
    """Counts uniform numbers below `chance`. Their median is a beta draw, and settles half."""

    def halve(step: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        is_pending, count, trials, chance = state
        rank = ((trials + 1) / 2).floor()
        low = _draw_gamma(fork(seed, 2 * step), rank)
        median = low / (low + _draw_gamma(fork(seed, 2 * step + 1), trials + 1 - rank))
        is_below = is_pending & ((median < chance) | (chance >= 1))
        trials = where(is_below, trials - rank, rank - 1)
        chance = where(is_below, (chance - median) / (1 - median), chance / median)
        return [is_pending & (trials >= 1), where(is_below, count + rank, count), trials, chance]

    is_pending = (trials >= 1) & (trials < math.inf)
    return repeat_while_any(broadcast(is_pending, trials.like(0), trials, chance), halve)[1]


@aten("_standard_gamma")
def gamma(shape: Tensor, generator: Any, *, node: Call) -> Tensor:
    seed, shape = seed_of(node, generator), shape.widened()
    drawn = _draw_gamma(fork(seed, 0), where(shape < 1, shape + 1, shape))
    shrink = (-draw_exponential(fork(seed, 1), shape.shape, shape.element) / shape).exp()
    return where(shape < 1, drawn * shrink, drawn).maximum(
        float(np.finfo(shape.element.dtype).tiny)
    )


@aten("_sample_dirichlet")
def dirichlet(concentration: Tensor, generator: Any, *, node: Call) -> Tensor:
    drawn, limits = gamma(concentration, generator, node=node), np.finfo(node.element.dtype)
    return (drawn / drawn.sum([-1])).clip(float(limits.tiny), float(1 - limits.epsneg))


@aten("binomial")
def binomial(trials: Tensor, chance: Tensor, generator: Any, *, node: Call) -> Tensor:
    return _draw_binomial(seed_of(node, generator), *promoted(node, trials, chance))


@aten("poisson")
def poisson(rate: Tensor, generator: Any, *, node: Call) -> Tensor:
    """Counts arrivals within the time `rate`. The time that many of them take is a gamma draw."""
    seed, rate = seed_of(node, generator), rate.widened()
    (rate >= 0).check("the rate must not be negative", rate)

    def advance(step: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        is_pending, count, left, arrivals, taken = state
        arrivals = where(is_pending, (left * 0.875).floor().maximum(1), arrivals)
        taken = where(is_pending, _draw_gamma(fork(seed, step + 1), arrivals), taken)
        fits = is_pending & (taken < left)
        count, left = where(fits, count + arrivals, count), where(fits, left - taken, left)
        return [fits, count, left, arrivals, taken]

    start = broadcast(rate < math.inf, rate.like(0), rate, rate.like(1), rate.like(1))
    _, count, left, arrivals, taken = repeat_while_any(start, advance)
    # The last of the final group came too late. The others are uniform over the time it took.
    return count + _draw_binomial(fork(seed, 0), arrivals - 1, left / taken)
