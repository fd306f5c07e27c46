"""Folds a float maximum as the negated minimum of the negated elements.

With NaN and the two zeros in their right places, the LLVM emitter's minimum takes half the
instructions of its maximum.
"""

from __future__ import annotations

from xlapy.ir import Builder, Function, Node, Value, ops
from xlapy.passes.rewrite import rewrite


def negate_maxima(function: Function) -> Function:
    return rewrite(function, [_as_minimum])


def _as_minimum(node: Node, build: Builder) -> Value | None:
    op = node.op
    if not isinstance(op, ops.Reduce) or not isinstance(op.combiner, ops.Maximum):
        return None
    operand, init = node.operands
    if not operand.element.is_float or not isinstance(init.op, ops.Constant):
        return None
    return build.negate(build.reduce(ops.Minimum(), build.negate(operand), -init.op.value, op.axes))
