"""Finds the steps that lead from a product of queries and keys to a product with values."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator

from attrs import frozen

from xlapy.ir import Value, ops
from xlapy.passes.matching import number_of
from xlapy.passes.patterns import (
    Pattern,
    anything,
    binary,
    either,
    number,
    reduced,
    repeated,
    unary,
)
from xlapy.passes.recognition import spelt_out_softmax

_MAX_STEPS = 24
#: Either side of a sum may be the scores, so each doubles the search.
_MAX_BIASES = 4


class Kind(enum.Enum):
    #: A transpose, a reshape or a conversion.
    MOVE = enum.auto()
    SCALE = enum.auto()
    TANH = enum.auto()
    BIAS = enum.auto()
    MASK = enum.auto()
    SOFTMAX = enum.auto()
    #: Zeros in place of the weights that are NaN, or of a row whose scores are all minus infinity.
    ZERO_NANS = enum.auto()
    ZERO_MASKED_ROWS = enum.auto()


@frozen
class Step:
    kind: Kind
    source: Value
    result: Value
    #: A scale, or a mask's fill.
    number: float = 0
    #: A softmax's axis of `source`, or the operand of a bias or a mask that `source` is.
    place: int = 0
    #: What masks a softmax's maximum and its total, in a padded graph.
    masks: tuple[Value, ...] = ()


def chains_to(value: Value, later: tuple[Step, ...] = ()) -> Iterator[tuple[Step, ...]]:
    """Each run of steps from a dot, through one softmax, to `value`."""
    has_softmax = any(step.kind is Kind.SOFTMAX for step in later)
    biases = sum(step.kind is Kind.BIAS for step in later)
    if isinstance(value.op, ops.DotGeneral) and has_softmax:
        yield later
    elif len(later) < _MAX_STEPS and biases <= _MAX_BIASES and value.element.is_float:
        for step in (*_moves(value), *(_of_scores if has_softmax else _of_weights)(value)):
            yield from chains_to(step.source, (step, *later))


def scaling(value: Value) -> Step | None:
    """The step that multiplies by a number to give `value`, if that is how it is made."""
    op = value.op
    for side in (1, 0) if isinstance(op, ops.Multiply) else (1,) * isinstance(op, ops.Divide):
        if (found := number_of(value.operands[side])) and math.isfinite(found):
            factor = found if isinstance(op, ops.Multiply) else 1 / found
            return Step(Kind.SCALE, value.operands[1 - side], value, factor)
    return None


def _moves(value: Value) -> Iterator[Step]:
    if isinstance(value.op, ops.Transpose | ops.Reshape | ops.Convert | ops.Live):
        yield Step(Kind.MOVE, value.operands[0], value)


def _masks(value: Value) -> Iterator[Step]:
    if isinstance(value.op, ops.Select):
        for place in (1, 2):
            if (fill := number_of(value.operands[3 - place])) is not None:
                yield Step(Kind.MASK, value.operands[place], value, fill, place)
    elif isinstance(value.op, ops.Mask) and (fill := number_of(value.operands[2])) is not None:
        yield Step(Kind.MASK, value.operands[0], value, fill)


def _of_scores(value: Value) -> Iterator[Step]:
    if step := scaling(value):
        yield step
    elif isinstance(value.op, ops.Tanh):
        yield Step(Kind.TANH, value.operands[0], value)
    elif isinstance(value.op, ops.Add):
        yield from (Step(Kind.BIAS, value.operands[at], value, place=at) for at in (0, 1))
    yield from _masks(value)


def _of_weights(value: Value) -> Iterator[Step]:
    if found := _softmax(value):
        yield found
    for step in _masks(value):
        if step.number != 0:
            continue
        condition = value.operands[0]
        is_nan = condition.op == ops.Compare("NE") and set(condition.operands) == {step.source}
        if step.place == 2 and is_nan:
            yield Step(Kind.ZERO_NANS, step.source, value)
        elif step.place == 2 and _finds_masked_rows(condition, step.source):
            yield Step(Kind.ZERO_MASKED_ROWS, step.source, value)
        else:
            yield step


def _softmax(value: Value) -> Step | None:
    op = value.op
    if isinstance(op, ops.Softmax):
        return Step(Kind.SOFTMAX, value.operands[0], value, place=op.axis)
    if isinstance(op, ops.NamedComposite) and len(value.operands) == 1:
        # Whatever its name, the body says what it is.
        inner = _softmax(op.body.results[value.index])
        if inner is None or inner.masks or inner.source is not op.body.parameters[0]:
            return None
        return Step(Kind.SOFTMAX, value.operands[0], value, place=inner.place)
    found = spelt_out_softmax(value) if isinstance(op, ops.Divide) else None
    return found and Step(Kind.SOFTMAX, found[0], value, place=found[1], masks=found[2])


def _equals_minus_infinity(of: Pattern) -> Pattern:
    compared = binary(ops.Compare, of, number(-math.inf))
    equal = ops.Compare("EQ")
    return lambda value, bindings: (
        compared(value, bindings) if _bare_op(value) == equal else iter(())
    )


def _bare_op(value: Value) -> object:
    return value.operands[0].op if isinstance(value.op, ops.Reshape) else value.op


_IS_MASKED = _equals_minus_infinity(anything("x"))
_ALL_MASKED = repeated(
    either(
        reduced(ops.And, True, _IS_MASKED),
        unary(ops.Not, reduced(ops.Or, False, unary(ops.Not, _IS_MASKED))),
        _equals_minus_infinity(reduced(ops.Maximum, -math.inf, anything("x"))),
    )
)


def _finds_masked_rows(condition: Value, weights: Value) -> bool:
    if (softmax := _softmax(weights)) is None:
        return False
    shape, axis = softmax.source.shape, softmax.place
    along = {"axis": (sum(size != 1 for size in shape[:axis]), shape[axis])}
    return any(
        any(_ALL_MASKED(condition, bindings)) for bindings in anything("x")(softmax.source, along)
    )
