"""The kernels behind `fused=True` and `GradScaler`, as plain ops. The compiler fuses those."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

Tensors = Sequence[torch.Tensor]


def _gradients(
    given: Tensors, *, maximize: bool, grad_scale: Any = None, found_inf: Any = None
) -> Iterator[torch.Tensor]:
    for gradient in given:
        if grad_scale is not None:
            _update(gradient, gradient / grad_scale, found_inf=found_inf)
        yield _wide(-gradient if maximize else gradient)


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.itemsize < 4 else x


def _update(x: torch.Tensor, new: torch.Tensor, found_inf: Any = None, **_: Any) -> torch.Tensor:
    """A step whose gradients have overflowed changes nothing."""
    x.copy_(new if found_inf is None else torch.where(found_inf.squeeze() != 0, x, new))
    return new


def _decayed(gradient: torch.Tensor, weight: torch.Tensor, decay: float) -> torch.Tensor:
    return gradient + _wide(weight) * decay if decay else gradient


def _complement_of_power(base: float, exponent: torch.Tensor) -> torch.Tensor:
    """`1 - base ** exponent`, with no cancellation when the base is near 1."""
    return -(exponent * (math.log(base) if base else -math.inf)).expm1()


def _adam(
    *tensors: Tensors,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    is_decoupled: bool,
    **scaling: Any,
) -> None:
    weights, gradients, means, squares, peaks, counts = tensors
    update = partial(_update, found_inf=scaling.get("found_inf"))
    for at, (weight, given) in enumerate(zip(weights, _gradients(gradients, **scaling))):
        gradient = given if is_decoupled else _decayed(given, weight, weight_decay)
        mean = update(means[at], _wide(means[at]).lerp(gradient, 1 - beta1))
        square = update(squares[at], _wide(squares[at]).lerp(gradient * gradient, 1 - beta2))
        if amsgrad:
            square = update(peaks[at], square.maximum(peaks[at]))
        count = counts[at].to(mean.dtype)
        spread = (square / _complement_of_power(beta2, count)).sqrt() + eps
        start = _wide(weight) * (1 - lr * weight_decay) if is_decoupled else weight
        update(weight, start - mean / spread * (lr / _complement_of_power(beta1, count)))


def _sgd(
    *tensors: Tensors,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **scaling: Any,
) -> None:
    weights, gradients, velocities = tensors
    for at, (weight, gradient) in enumerate(zip(weights, _gradients(gradients, **scaling))):
        step = velocity = _decayed(gradient, weight, weight_decay)
        if velocities:
            if not is_first_step:
                velocity = _wide(velocities[at]) * momentum + step * (1 - dampening)
            _update(velocities[at], velocity, **scaling)
            step = step + velocity * momentum if nesterov else velocity
        _update(weight, weight - step * lr, **scaling)


def _adagrad(
    *tensors: Tensors, lr: Any, lr_decay: float, weight_decay: float, eps: float, **scaling: Any
) -> None:
    weights, gradients, sums, counts = tensors
    for weight, given, total, count in zip(weights, _gradients(gradients, **scaling), sums, counts):
        gradient = _decayed(given, weight, weight_decay)
        spread = _update(total, total + gradient * gradient, **scaling).sqrt() + eps
        _update(weight, weight - gradient / spread * (lr / (1 + (count - 1) * lr_decay)), **scaling)


def _unscale(gradients: Tensors, found_inf: torch.Tensor, factor: torch.Tensor) -> None:
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(factor.squeeze())


def _rescale(
    scale: Any, streak: Any, found_inf: Any, growth: float, backoff: float, interval: int
) -> Any:
    has_failed, is_due = found_inf.squeeze() != 0, streak + 1 == interval
    grown = torch.where(is_due & (scale * growth).isfinite(), scale * growth, scale)
    streak.add_(1).masked_fill_(has_failed | is_due, 0)
    return scale.copy_(torch.where(has_failed, scale * backoff, grown))


_FUSED: dict[str, Callable[..., None]] = {
    "_fused_adam_": partial(_adam, is_decoupled=False),
    "_fused_adamw_": partial(_adam, is_decoupled=True),
    "_fused_sgd_": _sgd,
    "_fused_adagrad_": _adagrad,
}
KERNELS: dict[str, Callable[..., Any]] = {
    **{name + overload: _FUSED[name] for name in _FUSED for overload in ("", ".tensor_lr")},
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "_amp_update_scale_": _rescale,
}
