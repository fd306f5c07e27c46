"""One step of an optimiser. After the rate and the step's number come all the weights, then all
their gradients, then all of each kind of state. The results are grouped in the same way."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from xlapy.importers.onnx.operators.registry import choose, operator
from xlapy.importers.tracing.tensor import Tensor, require, where
from xlapy.ir import ops


def _update_each(
    update: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], states: int, decay: float
) -> tuple[Tensor, ...]:
    """`update` takes the rate, the step, a weight, its gradient with the decay, and its states."""
    rate, step, *tensors = inputs
    count, extra = divmod(len(tensors), 2 + states)
    require(count and not extra, f"it needs {2 + states} inputs for each tensor that it updates")
    results = []
    for x, gradient, *state in (tensors[at::count] for at in range(count)):
        scalars = (each.reshape(()).to(x.element) for each in (rate, step))
        results.append(update(*scalars, x, x * decay + gradient, *state))
    return tuple(itertools.chain(*zip(*results)))


@operator("ai.onnx.preview.training.Adagrad")
def adagrad(
    *inputs: Tensor, decay_factor: float, epsilon: float, norm_coefficient: float
) -> tuple[Tensor, ...]:
    def update(rate: Tensor, step: Tensor, x: Tensor, g: Tensor, squares: Tensor) -> list[Tensor]:
        squares = squares + g * g
        return [x - rate / (1 + step * decay_factor) * g / (squares.sqrt() + epsilon), squares]

    return _update_each(update, inputs, 1, norm_coefficient)


@operator("ai.onnx.preview.training.Adam")
def adam(
    *inputs: Tensor,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> tuple[Tensor, ...]:
    def update(
        rate: Tensor, step: Tensor, x: Tensor, g: Tensor, mean: Tensor, squares: Tensor
    ) -> list[Tensor]:
        mean, squares = alpha * mean + (1 - alpha) * g, beta * squares + (1 - beta) * (g * g)
        first, second = (1 - x.like(each).apply(ops.Power(), step) for each in (alpha, beta))
        rate = where(step > 0, rate * second.sqrt() / first, rate)
        moved = x - rate * (mean / (squares.sqrt() + epsilon))
        return [(1 - norm_coefficient_post) * moved, mean, squares]

    return _update_each(update, inputs, 2, norm_coefficient)


@operator("ai.onnx.preview.training.Momentum")
def momentum(
    *inputs: Tensor, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Tensor, ...]:
    looks_ahead = choose("mode", mode, {"standard": False, "nesterov": True})

    def update(rate: Tensor, step: Tensor, x: Tensor, g: Tensor, velocity: Tensor) -> list[Tensor]:
        velocity = alpha * velocity + where(step > 0, beta * g, g)
        return [x - rate * (g + alpha * velocity if looks_ahead else velocity), velocity]

    return _update_each(update, inputs, 1, norm_coefficient)
