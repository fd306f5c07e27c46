"""Sizes that a model scales as floats and then rounds, as in `floor(length * 0.5)`."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from attrs import evolve, frozen

from xlapy.ir import Node, Op, ops
from xlapy.ir.numerics import convert
from xlapy.ir.sizes import Size, example

#: A formula is tried on every size up to at least eight times the example, within these limits.
_LEAST_TRIED, _MOST_TRIED = 1 << 20, 1 << 24
_MAX_DENOMINATOR = 1 << 14

#: An op and its operands, with None for the result of the step before.
_Step: TypeAlias = tuple[Op, tuple[float | None, ...]]


@frozen(eq=False)
class Scaled:
    """The float that `steps` make of an open size: `scale * size + offset`, but for rounding."""

    size: int
    steps: tuple[_Step, ...]
    scale: Fraction = Fraction(1)
    offset: Fraction = Fraction(0)


def through_floats(node: Node, *given: Any) -> Any:
    """One element of a node that takes or gives floats. None if it follows by no rule."""
    op, element = node.op, node.type.element
    if all(type(each) in (int, float) for each in given):
        operands = [convert(np.array(x), each.element) for x, each in zip(given, node.operands)]
        with np.errstate(all="ignore"):
            return op.compute(operands)[0].item()
    if type(given[0]) is Size and isinstance(op, ops.Convert):
        return Scaled(given[0], ((op, (None,)),))
    numbers = [each for each in given if type(each) is float and math.isfinite(each)]
    held = next((each for each in given if type(each) is Scaled), None)
    if held is None or len(numbers) != len(given) - 1:
        return None
    held = evolve(
        held, steps=(*held.steps, (op, tuple(x if x in numbers else None for x in given)))
    )
    if isinstance(op, ops.Convert):
        return held if element.is_float else _rounded(held, 1) if element.is_integer else None
    if isinstance(op, ops.Floor | ops.Ceil):
        whole = _rounded(held, 1 if isinstance(op, ops.Floor) else -1)
        return None if whole is None else Scaled(whole, ((ops.Convert(element), (None,)),))
    if not numbers:
        return None
    number, is_first = Fraction(numbers[0]), type(given[0]) is Scaled
    if isinstance(op, ops.Add) or (isinstance(op, ops.Subtract) and is_first):
        return evolve(held, offset=held.offset + (number if op == ops.Add() else -number))
    if isinstance(op, ops.Multiply) or (isinstance(op, ops.Divide) and is_first and number):
        factor = number if op == ops.Multiply() else 1 / number
        return evolve(held, scale=held.scale * factor, offset=held.offset * factor)
    return None


def _rounded(number: Scaled, sign: int) -> int | None:
    """Down, or up if `sign` is -1, as a formula. Guards keep the size to where that is exact."""
    scale, offset = (x.limit_denominator(_MAX_DENOMINATOR) for x in (number.scale, number.offset))
    divisor, size = math.lcm(scale.denominator, offset.denominator), number.size
    terms = sign, int(sign * scale * divisor), int(sign * offset * divisor), divisor
    at = example(size)
    if not 0 <= at < _MOST_TRIED or max(map(abs, terms)) >> 31:
        return None
    tried = min(max(1 << (8 * at).bit_length(), _LEAST_TRIED), _MOST_TRIED)
    misses = _misses(number.steps, terms, tried)
    after = int(np.searchsorted(misses, at))
    below, above = int(misses[after - 1]), int(misses[after])
    # With a miss close by, a size from data serves more calls than the formula would.
    if above <= 2 * at or 2 * below > at or not below < size < above:
        return None
    return _formula(size, *terms)  # type: ignore[no-any-return]


def _formula(size: Any, sign: int, factor: int, addend: int, divisor: int) -> Any:
    return sign * ((size * factor + addend) // divisor)


@lru_cache(maxsize=32)
def _misses(steps: tuple[_Step, ...], terms: tuple[int, ...], tried: int) -> Any:
    """In order, the sizes for which the floats and the formula differ, between -1 and `tried`."""
    result = sizes = np.arange(tried)
    with np.errstate(all="ignore"):
        for op, given in steps:
            operands = [result if x is None else np.full(tried, x, result.dtype) for x in given]
            (result,) = op.compute(operands)
    return np.concatenate([[-1], np.flatnonzero(result != _formula(sizes, *terms)), [tried]])
