"""Ops that apply a body of scalars across whole tensors, and what all such ops share."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from attrs import field, frozen

from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.graph import Function
from xlapy.ir.interpreter import evaluate_at_each
from xlapy.ir.numerics import convert, widest
from xlapy.ir.op import MultiResultOp, Op
from xlapy.ir.ops.bitwise import And, Or, Xor
from xlapy.ir.ops.contraction import other_axes, pick
from xlapy.ir.ops.elementwise import Add, Binary, Maximum, Minimum, Multiply
from xlapy.ir.types import Array, TensorType, int_tuple

#: The binary ops whose operands may come in either order.
COMMUTATIVE = (Add, Multiply, Maximum, Minimum, And, Or, Xor)


def combiner_of(body: Function) -> Op | None:
    """The op, if `body(a, b)` is just `op(a, b)`."""
    if len(body.nodes) != 1 or body.results != body.nodes[0].results:
        return None
    op, operands = body.nodes[0].op, body.nodes[0].operands
    swapped = isinstance(op, COMMUTATIVE) and operands[::-1] == body.parameters
    return op if isinstance(op, Binary) and (operands == body.parameters or swapped) else None


def scalars_of(types: Sequence[TensorType]) -> tuple[TensorType, ...]:
    return tuple(type_.with_shape(()) for type_ in types)


def check_body(
    op: Op,
    operands: Sequence[TensorType],
    constraint: str,
    body: Function,
    parameters: tuple[TensorType, ...],
    results: tuple[TensorType, ...],
) -> None:
    if (body.parameter_types, body.result_types) != (parameters, results):
        actual = f"{list(body.parameter_types)} to {list(body.result_types)}"
        problem = f"the region must map {list(parameters)} to {list(results)}, not {actual}"
        op.require(False, operands, constraint, problem)


def check_fold(
    op: Op, operands: Sequence[TensorType], body: Function, constraints: tuple[str, str, str, str]
) -> Sequence[TensorType]:
    """Check operands of the form (*inputs, *inits), and give the inputs."""
    count_rule, shape_rule, init_rule, body_rule = constraints
    count = len(operands) // 2
    paired = count > 0 and len(operands) == 2 * count
    op.require(paired, operands, count_rule, "give one or more inputs and one init for each")
    inputs, inits = operands[:count], tuple(operands[count:])
    same = all(each.shape == inputs[0].shape for each in inputs)
    op.require(same, operands, shape_rule, "the inputs must have one shape")
    problem = "each init must be a scalar of its input's type"
    op.require(inits == scalars_of(inputs), operands, init_rule, problem)
    check_body(op, operands, body_rule, body, inits + inits, inits)
    return inputs


@frozen
class Accumulator:
    """Applies a body to whole arrays. Float sums and products stay in double precision."""

    body: Function

    @property
    def _wide_op(self) -> Op | None:
        op = combiner_of(self.body)
        element = self.body.results[0].element
        inexact = element.is_float or element.is_complex
        return op if inexact and isinstance(op, Add | Multiply) else None

    def enter(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return [widest(array) for array in arrays] if self._wide_op else arrays

    def combine(self, left: Sequence[Array], right: Sequence[Array]) -> Sequence[Array]:
        op = self._wide_op
        return op.compute((*left, *right)) if op else evaluate_at_each(self.body, (*left, *right))

    def leave(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(convert(x, result.element) for x, result in zip(arrays, self.body.results))


@frozen
class Reduce(MultiResultOp):
    """Operands are (*inputs, *inits). Folds the init, then the elements in row-major order.

    The body is taken to be associative, so any bracketing is right. It need not commute.
    """

    region_fields = ("body",)

    axes: tuple[int, ...] = field(converter=int_tuple)
    body: Function

    @property
    def combiner(self) -> Op | None:
        """The op, if the body is one binary op of its two parameters."""
        return combiner_of(self.body)

    def result_type(self, *operands: TensorType) -> tuple[TensorType, ...]:
        inputs = check_fold(self, operands, self.body, ("C3", "C1", "C2", "C6"))
        rank = inputs[0].rank
        inside = all(0 <= axis < rank for axis in self.axes)
        self.require(inside, operands, "C4", "an axis is out of range")
        self.require(len(set(self.axes)) == len(self.axes), operands, "C5", "an axis repeats")
        shape = pick(inputs[0].shape, other_axes(rank, self.axes))
        return tuple(each.with_shape(shape) for each in inputs)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        inputs, kept = range(len(operands) // 2), other_axes(operands[0].rank, self.axes)
        loops = [AxisLoop(dict.fromkeys(inputs, source), axis) for axis, source in enumerate(kept)]
        return loops + [AxisLoop(dict.fromkeys(inputs, x), None, self.combiner) for x in self.axes]

    def evaluate(self, *operands: Array) -> tuple[Array, ...]:
        fold, count = Accumulator(self.body), len(operands) // 2
        shape, axes = operands[0].shape, tuple(sorted(self.axes))
        kept = other_axes(len(shape), axes)
        length = math.prod(pick(shape, axes))
        wide = fold.enter(operands)
        rest = [x.transpose(kept + axes).reshape(*pick(shape, kept), length) for x in wide[:count]]
        total: Sequence[Array] = [np.broadcast_to(x, pick(shape, kept)) for x in wide[count:]]
        # Neighbours pair up level by level. The first of an odd number joins the total instead.
        while length:
            odd = length % 2
            if odd:
                total = fold.combine(total, [x[..., 0] for x in rest])
            pairs = [x[..., odd::2] for x in rest], [x[..., odd + 1 :: 2] for x in rest]
            rest, length = list(fold.combine(*pairs)), length // 2
        return fold.leave(total)


@frozen
class Map(Op):
    """Applies `body` at each position of its operands."""

    region_fields = ("body",)

    body: Function

    def result_type(self, *operands: TensorType) -> TensorType:
        self.require(bool(operands), operands, "C2", "it needs at least one operand")
        same = all(operand.shape == operands[0].shape for operand in operands)
        self.require(same, operands, "C1", "the operands must have one shape")
        results = [type_ for type_ in self.body.result_types if isinstance(type_, TensorType)]
        self.require(len(results) == 1, operands, "C4", "the body must give one tensor")
        check_body(self, operands, "C4", self.body, scalars_of(operands), scalars_of(results))
        return results[0].with_shape(operands[0].shape)

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(operands[0].rank), len(operands))

    def evaluate(self, *operands: Array) -> Array:
        return evaluate_at_each(self.body, operands)[0]
