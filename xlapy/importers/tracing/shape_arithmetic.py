"""The ops of shape arithmetic, on arrays whose elements may be open sizes or unknown data."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from attrs import evolve, frozen

from xlapy.importers.tracing.float_sizes import Scaled, through_floats
from xlapy.ir import Array, Node, Op, Value, ops
from xlapy.ir.numerics import widen
from xlapy.ir.ops.sizes import SizeValue, open_sizes_in
from xlapy.ir.sizes import Size, maximum, minimum, range_of

#: Data may be scaled or shifted by less than this, and its size still follows from the original's.
_SMALL = 1 << 20
#: For each op that only moves elements, how many of its operands hold them. None is all.
_MOVES: dict[type[Op], int | None] = {
    **dict.fromkeys((ops.BroadcastInDim, ops.Concatenate, ops.Pad, ops.Reshape)),
    **dict.fromkeys((ops.Reverse, ops.Slice, ops.Transpose)),
    **dict.fromkeys((ops.DynamicSlice, ops.Gather), 1),
    ops.DynamicUpdateSlice: 2,
}
_ON_FLOATS = (ops.Add, ops.Ceil, ops.Convert, ops.Divide, ops.Floor, ops.Multiply, ops.Subtract)


@frozen(eq=False)
class Datum:
    """`scale * x + offset`, where `x` is an element of a value that only a run gives."""

    value: Value
    index: int
    scale: int = 1
    offset: int = 0
    #: If `x` is an element of one of the model's inputs: that input's position, and which.
    source: tuple[int, int] | None = None


def as_objects(array: Array) -> Array:
    """With Python numbers for elements, and 0 or 1 for a boolean."""
    if array.dtype == object:
        return array
    return (array.astype(int) if array.dtype == bool else widen(array)).astype(object)


def has_data(array: Array | None) -> bool:
    is_mixed = array is not None and array.dtype == object
    return array is None or (is_mixed and any(type(x) in (Datum, Scaled) for x in array.flat))


def fold(node: Node, operands: Sequence[Array]) -> Array | None:
    """The one result, as objects, with None for each element that does not follow by any rule."""
    op = node.op
    if isinstance(op, SizeValue) and op.type.element.is_float:
        steps = ((ops.Convert(op.type.element), (None,)),)
        floats = [Scaled(x, steps) if type(x) is Size else float(x) for x in op.sizes]
        return np.array(floats, object).reshape(op.type.shape)
    if isinstance(op, SizeValue):
        return np.array(op.sizes, object).reshape(op.type.shape)
    if open_sizes_in(op):
        return None
    if type(op) in _MOVES:
        held = operands[: _MOVES[type(op)]]
        if any(each.dtype == object for each in operands[len(held) :]):
            return None
        return _move(op, held, operands[len(held) :])
    if isinstance(op, _ON_FLOATS) and any(each.is_float for each in node.elements):
        each = np.frompyfunc(partial(through_floats, node), len(operands), 1)
        result = np.asarray(each(*map(as_objects, operands)), object)
        is_lost = node.type.element.is_float and any(x is None for x in result.flat)
        return None if is_lost else result
    is_whole = all(each.is_bool or (each.is_integer and each.bits >= 32) for each in node.elements)
    if not is_whole:
        return None
    given = list(map(as_objects, operands))
    if isinstance(op, ops.Reduce) and len(given) == 2 and (rule := _rule_of(op.combiner, node)):
        count = math.prod(given[0].shape[axis] for axis in op.axes)
        rows = np.moveaxis(given[0], op.axes, range(len(op.axes))).reshape(count, node.type.size)
        totals = [reduce(rule, column, given[1].item()) for column in rows.T]
        return np.array(totals, object).reshape(node.type.shape)
    rule = _rule_of(op, node)
    return rule and np.asarray(np.frompyfunc(rule, len(given), 1)(*given), object)


def _move(op: Op, held: Sequence[Array], indices: Sequence[Array]) -> Array | None:
    elements = np.concatenate([as_objects(each).ravel() for each in held])
    starts = np.cumsum([0, *[each.size for each in held]])
    numbered = [np.arange(x.size).reshape(x.shape) + start for x, start in zip(held, starts)]
    (moved,) = op.compute([*map(np.asarray, numbered), *indices])
    return np.asarray(elements[moved], object) if elements.size else None


def _is_positive(number: int) -> int:
    return minimum(maximum(number, 0), 1)


def _divide(left: int, right: int) -> int | None:
    """Toward zero."""
    if type(right) is not Size and not right:
        return None
    signs = [1 if each >= 0 else -1 for each in (left, right)]
    return signs[0] * signs[1] * (signs[0] * left // (signs[1] * right))


def _remainder(left: int, right: int) -> int | None:
    if type(right) is not Size and not right:
        return None
    return left % abs(right) if left >= 0 else -(-left % abs(right))


_COMPARISONS: dict[str, Callable[[int], int]] = {
    "GT": _is_positive,
    "GE": lambda difference: _is_positive(difference + 1),
    "LT": lambda difference: _is_positive(-difference),
    "LE": lambda difference: _is_positive(1 - difference),
    "NE": lambda difference: minimum(abs(difference), 1),
    "EQ": lambda difference: 1 - minimum(abs(difference), 1),
}
_ON_INTEGERS: dict[type[Op], Callable[..., int | None]] = {
    ops.Add: operator.add,
    ops.Subtract: operator.sub,
    ops.Multiply: operator.mul,
    ops.Divide: _divide,
    ops.Remainder: _remainder,
    ops.Negate: operator.neg,
    ops.Abs: abs,
    ops.Sign: lambda number: 1 if number > 0 else -(number < 0),
    ops.Minimum: minimum,
    ops.Maximum: maximum,
    ops.Clamp: lambda low, number, high: minimum(maximum(number, low), high),
}
_ON_BOOLEANS: dict[type[Op], Callable[..., int]] = {
    ops.And: minimum,
    ops.Or: maximum,
    ops.Xor: lambda left, right: abs(left - right),
    ops.Not: lambda holds: 1 - holds,
    ops.Convert: _COMPARISONS["NE"],
}


def _rule_of(op: Op | None, node: Node) -> Callable[..., Any] | None:
    element = node.type.element
    rule: Callable[..., Any] | None = None
    if isinstance(op, ops.Select):
        return _select
    if isinstance(op, ops.Compare):
        direction = op.direction
        rule = lambda left, right: _COMPARISONS[direction](left - right)  # noqa: E731
    elif isinstance(op, ops.Convert) and not element.is_bool:
        rule = lambda number: number  # noqa: E731
    elif op:
        rule = (_ON_BOOLEANS if element.is_bool else _ON_INTEGERS).get(type(op))

    def apply(*given: Any) -> Any:
        if any(each is None or type(each) is Datum for each in given):
            return _shifted(op, node, *given)
        assert rule
        result = rule(*given)
        low, high = range_of(0 if result is None else result)
        # A number beyond its type wraps around. No size is that large.
        least, greatest = element.integer_range
        return None if high < least or low > greatest or (low < 0 == least) else result

    return apply if rule else None


def _select(choice: Any, on_true: Any, on_false: Any) -> Any:
    if type(choice) is int:
        return on_true if choice else on_false
    if any(type(each) is Datum for each in (choice, on_true, on_false)):
        return None
    return on_false + choice * (on_true - on_false)


def _shifted(op: Op | None, node: Node, first: Any, second: Any = 0, *_: Any) -> Datum | None:
    """So that `i + 2` is known to be two more than `i`."""
    if isinstance(op, ops.Add | ops.Multiply) and type(second) is Datum:
        first, second = second, first
    is_small = type(second) is Size or (type(second) is int and abs(second) < _SMALL)
    if type(first) is not Datum or not is_small or not node.type.element.is_signed:
        return None
    if isinstance(op, ops.Add | ops.Subtract):
        return evolve(first, offset=first.offset + (second if op == ops.Add() else -second))
    if isinstance(op, ops.Multiply):
        return evolve(first, scale=first.scale * second, offset=first.offset * second)
    source = node.operands[0].element
    widens = isinstance(op, ops.Convert) and source.is_signed and source.bits <= op.element.bits
    return first if widens else None
