"""Which ops the chip runs, and by which of its functions."""

from __future__ import annotations

from attrs import evolve

from xlapy.ir import BF16, ELEMENT_TYPES, F32, F64, I8, I32, U8, Builder, Node, Op, Value, ops
from xlapy.kernels import has_kernel
from xlapy_npu.machine.functions import FOLDS
from xlapy_npu.machine.isa import DTYPES

ELEMENTS = frozenset(ELEMENT_TYPES[name] for name in DTYPES)
#: The type in which the matrix unit sums each type of factor.
SUM_TYPES = {I8: I32, BF16: F32, F32: F32}

_FUNCTIONS: dict[type[Op], str] = {
    ops.Convert: "move",
    ops.Add: "add",
    ops.Subtract: "sub",
    ops.Multiply: "mul",
    ops.Divide: "div",
    ops.Remainder: "rem",
    ops.Maximum: "max",
    ops.Minimum: "min",
    ops.Negate: "neg",
    ops.Abs: "abs",
    ops.Floor: "floor",
    ops.Ceil: "ceil",
    ops.RoundNearestEven: "round",
    ops.And: "and",
    ops.Or: "or",
    ops.Xor: "xor",
    ops.Not: "not",
    ops.ShiftLeft: "shl",
    ops.ShiftRightLogical: "shr",
    ops.ShiftRightArithmetic: "sra",
    ops.Select: "select",
    ops.Sqrt: "sqrt",
    ops.Rsqrt: "rsqrt",
    ops.Exp: "exp",
    ops.Log: "log",
    ops.Tanh: "tanh",
}


def function_of(op: Op | None) -> str | None:
    """The vector unit's name for an elementwise op."""
    if isinstance(op, ops.Compare):
        return None if op.total_order else op.direction.lower()
    return next((_FUNCTIONS[kind] for kind in type(op).__mro__ if kind in _FUNCTIONS), None)


def supports(node: Node) -> bool:
    """bf16 is stored, converted and multiplied on the matrix unit. xlapy widens it for the rest."""
    op, elements = node.op, node.elements
    if isinstance(op, ops.While | ops.Case | ops.Bitcast | ops.Select):
        return True
    if isinstance(op, ops.DotGeneral | ops.Convolution):
        lhs, rhs = (operand.element for operand in node.operands)
        # Types that the matrix unit lacks are multiplied and summed on the vector unit.
        if lhs != rhs or SUM_TYPES.get(lhs, lhs) != op.element:
            return False
        return has_kernel(Node(evolve(op, element=lhs), node.operands))
    if isinstance(op, ops.PackedDot):
        # The vector unit decodes each tile of weights in the scratchpad.
        return elements <= {F32, U8}
    if isinstance(op, ops.Convert):
        return BF16 not in elements or elements <= {BF16, F32}
    if isinstance(op, ops.Rsqrt | ops.Exp | ops.Log | ops.Tanh):
        return elements == {F32}
    if isinstance(op, ops.Elementwise):
        return BF16 not in elements and function_of(op) is not None
    if isinstance(op, ops.Reduce | ops.ReduceWindow):
        return BF16 not in elements and function_of(op.combiner) in FOLDS and has_kernel(node)
    if isinstance(op, ops.Put):
        # An accumulating store does not order the two zeros as a float maximum must.
        element = node.type.element
        sums = op.combine == "add" and element in (F32, F64)
        return op.combine == "replace" or sums or not element.is_float
    if isinstance(op, ops.Iota):
        return BF16 not in elements
    return not isinstance(op, ops.Scatter) and has_kernel(node)


def sum_in_accumulators(node: Node, build: Builder) -> Value | None:
    """A product of narrow factors with a narrow result is summed wide, and rounded once."""
    op, (lhs, rhs) = node.op, node.operands
    assert isinstance(op, ops.DotGeneral | ops.Convolution)
    if not lhs.element == rhs.element == op.element or op.element not in SUM_TYPES:
        return None
    wide = evolve(op, element=SUM_TYPES[op.element])
    return build.convert(build.apply(wide, lhs, rhs), op.element)
