"""Ops that make a tensor from sizes and numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from xlapy.importers.aten.operators.conversions import to_copy
from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.tensor import Tensor, where, widened
from xlapy.ir import F64, I32, I64, ElementType, ops
from xlapy.ir.sizes import is_open, maximum
from xlapy.passes.folding import MAX_FOLDED_ELEMENTS


def _filled(value: Any, node: Call) -> Tensor:
    return to_copy(value, node=node).broadcast_to(node.shape)


@aten("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
@aten("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
@aten("prims.empty", "prims.empty_strided", "prims.empty_permuted")
def zeros(*_: Any, requires_grad: bool = False, node: Call) -> Tensor:
    return _filled(0, node)


@aten("ones", "ones_like", "new_ones")
def ones(*_: Any, node: Call) -> Tensor:
    return _filled(1, node)


@aten("full", "full_like", "new_full", "fill", "scalar_tensor")
@aten("prims.full", "prims.full_like", "prims.fill", "prims.scalar_tensor")
def full(*arguments: Any, requires_grad: bool = False, node: Call) -> Tensor:
    return _filled(arguments[-1], node)


@aten("eye")
def eye(*_: int, node: Call) -> Tensor:
    matrix = _filled(0, node)
    return matrix.positions(0, I32).equals(matrix.positions(1, I32))


def _counting(node: Call, element: ElementType) -> Tensor:
    """0, 1, 2 and so on, as long as the result."""
    return Tensor(node.build, node.build.iota(node.shape, element))


def _precise(node: Call, *numbers: Any) -> ElementType:
    """Double precision, as in eager, if the result is then a constant that the compiler folds."""
    is_constant = not any(isinstance(x, Tensor) or is_open(x) for x in (*numbers, *node.shape))
    is_folded = is_constant and math.prod(node.shape) <= MAX_FOLDED_ELEMENTS
    if node.element.is_complex or (node.element.is_float and not is_folded):
        return widened(node.element)
    return F64


@aten("arange", "range")
def arange(*numbers: Any, node: Call) -> Tensor:
    start, _, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    element = _precise(node, start, step)
    if node.element.is_integer:
        is_whole = not any(isinstance(x, float) for x in (start, step))
        element = node.element if is_whole or node.element == I64 else F64
    first, stride = node.constant(start, element), node.constant(step, element)
    return first + _counting(node, element) * stride


@aten("prims.iota")
def iota(length: int, *, start: int, step: int, requires_grad: bool, node: Call) -> Tensor:
    return arange(start, None, step, node=node)


@aten("linspace")
def linspace(start: Any, end: Any, steps: int, *, node: Call) -> Tensor:
    if node.element.is_integer:
        start, end = (node.constant(x) for x in (start, end))
    return _spaced(start, end, steps, node)


@aten("logspace")
def logspace(start: Any, end: Any, steps: int, base: float, *, node: Call) -> Tensor:
    exponents = _spaced(start, end, steps, node)
    return exponents.like(base).apply(ops.Power(), exponents)


def _spaced(start: Any, end: Any, steps: int, node: Call) -> Tensor:
    """Each half counts from its own end, so that both ends are exact."""
    element = _precise(node, start, end)
    first, last = (node.constant(x, element).reshape(()) for x in (start, end))
    step, index = (last - first) / maximum(steps - 1, 1), _counting(node, I32)
    rising, falling = (
        first + step * index.to(element),
        last - step * (steps - 1 - index).to(element),
    )
    return where(index < maximum(steps // 2, 1), rising, falling)


def window(name: str) -> Callable[[Callable[..., Tensor]], None]:
    """The formula takes positions from -1 to 1, and the op's arguments after `periodic`."""

    def register(formula: Callable[..., Tensor]) -> None:
        @aten(f"{name}_window")
        def build(length: int, periodic: bool = True, *parameters: float, node: Call) -> Tensor:
            index = _counting(node, _precise(node))
            position = index * 2 / maximum(length - (not periodic), 1) - 1
            return where(index.like(length, I32) > 1, formula(position, *parameters), 1)

    return register


def _cosines(x: Tensor, *weights: float) -> Tensor:
    waves = ((x * (math.pi * k)).apply(ops.Cosine()) * w for k, w in enumerate(weights[1:], 1))
    return sum(waves, x.like(weights[0]))


window("bartlett")(lambda x: 1 - abs(x))
window("blackman")(lambda x: _cosines(x, 0.42, 0.5, 0.08))
window("hamming")(lambda x, alpha=0.54, beta=0.46: _cosines(x, alpha, beta))
window("hann")(lambda x: _cosines(x, 0.5, 0.5))
