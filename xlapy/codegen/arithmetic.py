"""Elementwise ops as LLVM instructions that never trap and never give poison."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xlapy.codegen.recipes import Recipes
from xlapy.codegen.text import Body, Pointer, Term, constant, shuffle, vector_type
from xlapy.errors import UnsupportedError
from xlapy.ir import (
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    ElementType,
    Function,
    Node,
    Op,
    element_type,
    integer_type,
    ops,
)
from xlapy.ir.types import HALF_FLOATS
from xlapy.kernels import MatrixUnit
from xlapy.kernels.routine import LoadFragment
from xlapy.kernels.scalar import FusibleProduct, trace_scalar_function

#: The element types that generated code holds in registers. The SDK emulates the rest.
NATIVE_ELEMENTS = frozenset({BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F32, F64})

_FLOAT_BINARY = {
    ops.Add: "fadd contract",
    ops.Subtract: "fsub contract",
    ops.Multiply: "fmul",
    FusibleProduct: "fmul contract",
    ops.Divide: "fdiv",
}
_INTEGER_BINARY = {
    ops.Add: "add",
    ops.Subtract: "sub",
    ops.Multiply: "mul",
    FusibleProduct: "mul",
    ops.And: "and",
    ops.Or: "or",
    ops.Xor: "xor",
}
_BOOL_BINARY = {
    ops.Add: "or",
    ops.Maximum: "or",
    ops.Multiply: "and",
    FusibleProduct: "and",
    ops.Minimum: "and",
}
_FLOAT_INTRINSICS = {
    ops.Abs: "fabs",
    ops.Sqrt: "sqrt",
    ops.Floor: "floor",
    ops.Ceil: "ceil",
    ops.RoundNearestEven: "rint",
}
_SHIFTS = {ops.ShiftLeft: "shl", ops.ShiftRightLogical: "lshr", ops.ShiftRightArithmetic: "ashr"}
_OTHERS = (
    ops.Maximum,
    ops.Minimum,
    ops.Negate,
    ops.Not,
    ops.Select,
    ops.Convert,
    ops.Bitcast,
    ops.Popcnt,
    ops.CountLeadingZeros,
)
_INSTRUCTIONS = frozenset(
    {*_FLOAT_BINARY, *_INTEGER_BINARY, *_FLOAT_INTRINSICS, *_SHIFTS, *_OTHERS}
)


def is_instruction(node: Node) -> bool:
    """Whether the node is an elementwise op that needs no expansion."""
    op = node.op
    if not node.elements <= NATIVE_ELEMENTS:
        return False
    if isinstance(op, ops.Compare):
        return not op.total_order
    if isinstance(op, ops.Remainder):
        return node.type.element.is_integer
    return type(op) in _INSTRUCTIONS


_RECIPES = Recipes(is_instruction)


def can_calculate(node: Node, held: frozenset[ElementType] = NATIVE_ELEMENTS) -> bool:
    """Whether an elementwise node is an instruction, or has a recipe made of instructions."""
    return node.elements <= held and _RECIPES.can_calculate(node)


class Arithmetic:
    """Emits elementwise ops. Override `calculate` to use an instruction that a target has."""

    #: Whether the target converts between f16 and f32 in an instruction.
    converts_f16 = False

    def __init__(self, body: Body) -> None:
        self.body = body

    def calculate(self, op: Op, *operands: Term) -> Term:
        first, kind = operands[0], type(op)
        element = first.element
        if element in HALF_FLOATS and kind not in (ops.Convert, ops.Bitcast, ops.Reinterpret):
            return self._expand(op, operands)
        if element.is_float and kind in _FLOAT_BINARY:
            return self.binary(_FLOAT_BINARY[kind], *operands)
        if element.is_float and kind in _FLOAT_INTRINSICS:
            return self.intrinsic(_FLOAT_INTRINSICS[kind], first)
        if element.is_bool and kind in _BOOL_BINARY:
            return self.binary(_BOOL_BINARY[kind], *operands)
        if kind in _INTEGER_BINARY:
            return self.binary(_INTEGER_BINARY[kind], *operands)
        if kind in _SHIFTS:
            return self._shift(_SHIFTS[kind], *operands)
        match op:
            case ops.Select():
                return self.select(*operands)
            case ops.Compare(total_order=False):
                return self._compare(op.direction, *operands)
            case ops.Convert():
                return self.convert(first, op.element)
            case ops.Bitcast() | ops.Reinterpret():
                return self._cast("bitcast", first, op.element)
            case ops.Maximum() | ops.Minimum():
                return self._extreme(isinstance(op, ops.Maximum), *operands)
            case ops.Divide() | ops.Remainder() if element.is_integer:
                return self._divide(isinstance(op, ops.Divide), *operands)
            case ops.Negate() if element.is_float:
                return self.body.term(element, first.lanes, f"fneg {first}")
            case ops.Negate():
                return self.binary("sub", _like(first, 0), first)
            case ops.Not():
                return self.binary("xor", first, _like(first, ~np.zeros((), element.dtype)))
            case ops.Abs() | ops.CountLeadingZeros():
                name = "abs" if isinstance(op, ops.Abs) else "ctlz"
                return self.intrinsic(name, first, constant(False, BOOL))
            case ops.Popcnt():
                return self.intrinsic("ctpop", first)
        return self._expand(op, operands)

    def multiply_accumulate(self, unit: MatrixUnit, lhs: Term, rhs: Term, total: Term) -> Term:
        """A unit's plain meaning, on fragments. Override it to use the instruction."""
        if unit.threads > 1:
            raise UnsupportedError(f"no code is known for the matrix unit {unit.name}")
        factors = []
        sides = (lhs, unit.lhs_layout), (rhs, unit.rhs_layout)
        for (factor, layout), lines in zip(sides, unit.total_layout.places[:, 0]):
            lanes = {(line, step): n for n, (line, step) in enumerate(layout.places[:, 0].T)}
            picks = [lanes[line, step] for line in lines for step in range(unit.depth)]
            factors.append(self.convert(self.pick_lanes(factor, picks), unit.total))
        terms = self.calculate(FusibleProduct(), *factors)
        while terms.lanes > total.lanes:
            evens, odds = (self.pick_lanes(terms, range(n, terms.lanes, 2)) for n in (0, 1))
            terms = self.calculate(ops.Add(), evens, odds)
        return self.calculate(ops.Add(), total, terms)

    def load_fragment(self, load: LoadFragment, corner: Pointer, thread: Term) -> Term:
        """This thread's fragment. Override it for a `GridMachine` that lists a matrix unit."""
        raise UnsupportedError("no code is known to load a fragment of a matrix")

    def _expand(self, op: Op, operands: tuple[Term, ...]) -> Term:
        recipe = _RECIPES.find(op, tuple(each.element for each in operands))
        if recipe is None:
            raise UnsupportedError(f"no code is known for {op.name} on {operands[0].element}")
        return self.inline(recipe, operands)

    def inline(self, function: Function, operands: Sequence[Term]) -> Term:
        """Emit a scalar function of the graph IR on every lane."""
        lanes = operands[0].lanes
        return trace_scalar_function(
            function, operands, lambda x: constant(x, element_type(x.dtype), lanes), self.calculate
        )[0]

    def binary(self, instruction: str, lhs: Term, rhs: Term) -> Term:
        return self.body.term(lhs.element, lhs.lanes, f"{instruction} {lhs}, {rhs.text}")

    def intrinsic(self, name: str, first: Term, *rest: Term) -> Term:
        return self.call_like(first, f"llvm.{name}.{first.suffix}", first, *rest)

    def call_like(self, model: Term, name: str, *operands: Term) -> Term:
        """Call the intrinsic with this full name, whose result has the type of `model`."""
        call = self.body.call(model.type, name, *[(each.type, each.text) for each in operands])
        return self.body.term(model.element, model.lanes, call)

    def reinterpret(self, value: Term, element: ElementType) -> Term:
        """The same bits, as more or fewer lanes of another type."""
        goal = Term("", element, value.lanes * value.element.bits // element.bits)
        return self.body.term(element, goal.lanes, f"bitcast {value} to {goal.type}")

    def pick_lanes(self, vector: Term, lanes: Sequence[int]) -> Term:
        """From a vector, or from a scalar, which has only lane 0."""
        source: Term | str = vector
        if vector.lanes == 1:
            single = f"<1 x {vector.type}>"
            lifted = self.body.assign(f"insertelement {single} poison, {vector}, i32 0")
            source = f"{single} {lifted}"
        return self.body.term(vector.element, len(lanes), shuffle(source, source, lanes))

    def select(self, condition: Term, yes: Term, no: Term) -> Term:
        return self.body.term(yes.element, yes.lanes, f"select {condition}, {yes}, {no}")

    def test(self, predicate: str, lhs: Term, rhs: Term) -> Term:
        instruction = "fcmp" if lhs.element.is_float else "icmp"
        return self.body.term(BOOL, lhs.lanes, f"{instruction} {predicate} {lhs}, {rhs.text}")

    def _cast(self, instruction: str, value: Term, element: ElementType) -> Term:
        target = Term(value.text, element, value.lanes)
        if target.type == value.type:
            return target
        return self.body.term(element, value.lanes, f"{instruction} {value} to {target.type}")

    def _compare(self, direction: str, lhs: Term, rhs: Term) -> Term:
        if lhs.element.is_float:
            prefix = "u" if direction == "NE" else "o"
        else:
            prefix = "" if direction in ("EQ", "NE") else "s" if lhs.element.is_signed else "u"
        return self.test(prefix + direction.lower(), lhs, rhs)

    def _extreme(self, greatest: bool, lhs: Term, rhs: Term) -> Term:
        if not lhs.element.is_float:
            sign = "s" if lhs.element.is_signed else "u"
            return self.intrinsic(sign + ("max" if greatest else "min"), lhs, rhs)
        beats = "gt" if greatest else "lt"
        fixed, other = (lhs, rhs) if lhs.known is not None else (rhs, lhs)
        if fixed.known is not None and not np.isnan(fixed.known):
            # One test is enough: a NaN fails it, and which zero wins a tie is known.
            wins_ties = fixed.known == 0 and bool(np.signbit(fixed.known)) != greatest
            predicate = f"o{beats[0]}e" if wins_ties else f"o{beats}"
            return self.select(self.test(predicate, fixed, other), fixed, other)
        # Each order gives its second operand on a tie or a NaN, as x86's instructions do.
        one = self.select(self.test(f"o{beats}", lhs, rhs), lhs, rhs)
        two = self.select(self.test(f"o{beats}", rhs, lhs), rhs, lhs)
        bits = integer_type(lhs.element.bits, signed=False)
        words = [self._cast("bitcast", each, bits) for each in (one, two)]
        either = self._cast("bitcast", self.binary("or", *words), lhs.element)
        if not greatest:
            return either
        both = self._cast("bitcast", self.binary("and", *words), lhs.element)
        return self.select(self.test("uno", lhs, rhs), either, both)

    def _divide(self, quotient: bool, lhs: Term, rhs: Term) -> Term:
        signed = lhs.element.is_signed
        instruction = ("s" if signed else "u") + ("div" if quotient else "rem")
        if rhs.known is not None and int(rhs.known) not in (0, -1):
            return self.binary(instruction, lhs, rhs)
        by_zero = unsafe = self.test("eq", rhs, _like(rhs, 0))
        if signed:
            least = self.test("eq", lhs, _like(lhs, lhs.element.integer_range[0]))
            overflows = self.binary("and", least, self.test("eq", rhs, _like(rhs, -1)))
            unsafe = self.binary("or", by_zero, overflows)
        result = self.binary(instruction, lhs, self.select(unsafe, _like(rhs, 1), rhs))
        all_ones = _like(lhs, ~np.zeros((), lhs.element.dtype))
        return self.select(by_zero, all_ones if quotient else lhs, result)

    def _shift(self, instruction: str, value: Term, amount: Term) -> Term:
        last = _like(amount, value.element.bits - 1)
        if amount.known is not None and 0 <= int(amount.known) < value.element.bits:
            return self.binary(instruction, value, amount)
        if instruction == "ashr":
            return self.binary(instruction, value, self.intrinsic("umin", amount, last))
        shifted = self.binary(instruction, value, amount)
        return self.select(self.test("ule", amount, last), shifted, _like(value, 0))

    def convert(self, value: Term, target: ElementType) -> Term:
        source = value.element
        if source != target and not HALF_FLOATS.isdisjoint((source, target)):
            return self._convert_halves(value, target)
        if target.is_bool and not source.is_bool:
            return self._compare("NE", value, _like(value, 0))
        if source.is_float and target.is_integer:
            return self._saturate(value, target)
        if source.is_float:
            instruction = "fpext" if target.bits > source.bits else "fptrunc"
        elif target.is_float:
            instruction = "sitofp" if source.is_signed else "uitofp"
        elif target.bits < source.bits:
            instruction = "trunc"
        else:
            instruction = "sext" if source.is_signed else "zext"
        return self._cast(instruction, value, target)

    def _convert_halves(self, value: Term, target: ElementType) -> Term:
        source, lanes = value.element, value.lanes
        if source in HALF_FLOATS and target != F32:
            return self.convert(self.convert(value, F32), target)
        if target == F32 and value.known is not None:
            return constant(value.known.astype(np.float32), F32, lanes)
        if not self.converts_f16 or {source, target} != {F16, F32}:
            return self._expand(ops.Convert(target), (value,))
        first, second = ("bitcast", "fpext") if source == F16 else ("fptrunc", "bitcast")
        halves, goal = vector_type("half", lanes), Term("", target, lanes).type
        half = self.body.assign(f"{first} {value} to {halves}")
        return self.body.term(target, lanes, f"{second} {halves} {half} to {goal}")

    def _saturate(self, value: Term, target: ElementType) -> Term:
        # Not llvm.fptosi.sat, which most targets run one lane at a time.
        low, high = target.integer_range
        result = self._cast("fptosi" if target.is_signed else "fptoui", value, target)
        for predicate, bound, answer in (("ole", low, low), ("oge", high + 1, high), ("uno", 0, 0)):
            outside = self.test(predicate, value, _like(value, float(bound)))
            result = self.select(outside, _like(result, answer), result)
        return result


def _like(model: Term, value: np.ndarray | float) -> Term:
    return constant(value, model.element, model.lanes)
