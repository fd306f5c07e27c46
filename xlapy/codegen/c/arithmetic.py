"""Elementwise ops and shuffles in C, with no undefined behaviour for any operand.

It relies on two things that C leaves to the compiler, and on which all agree: a conversion to a
signed integer keeps the low bits, and `>>` of a negative number copies the sign.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from attrs import evolve

from xlapy.codegen.c.dialect import find_function
from xlapy.codegen.c.text import Term, Text, bracketed, held_as, word
from xlapy.errors import UnsupportedError
from xlapy.ir import BOOL, F32, I32, U32, ElementType, Op, ops
from xlapy.ir.types import HALF_FLOATS
from xlapy.kernels.scalar import FusibleProduct, result_element, trace_scalar_function

_ARITHMETIC = {ops.Add: "+", ops.Subtract: "-", ops.Multiply: "*"}
_BITWISE = {ops.And: "&", ops.Or: "|", ops.Xor: "^"}
_ON_BOOLS = _BITWISE | {ops.Add: "|", ops.Maximum: "|", ops.Multiply: "&", ops.Minimum: "&"}
_RELATIONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}


class Arithmetic:
    def __init__(self, text: Text) -> None:
        self.text, self.dialect = text, text.dialect

    def calculate(self, op: Op, *operands: Term) -> Term:
        first, element, kind = operands[0], operands[-1].element, type(op)
        if isinstance(op, ops.Bitcast | ops.Reinterpret):
            return first if element.is_bool else self._named(self.text.bitcast(first, op.element))
        known = [x.known for x in operands if x.known is not None and not x.element.is_float]
        if len(known) == len(operands):
            # Lane numbers give masks, and a mask that is known needs no test.
            with np.errstate(all="ignore"):
                return self.text.constant(np.asarray(op.evaluate(*known)))
        if kind is FusibleProduct:
            return evolve(self.calculate(ops.Multiply(), *operands), factors=operands)
        if kind in (ops.Add, ops.Subtract) and (fused := self._multiply_add(op, *operands)):
            return fused
        if result := self._function(op, operands):
            return result
        if isinstance(op, ops.Select):
            return self.select(*operands)
        if isinstance(op, ops.Convert):
            return self._convert(first, op.element)
        if element not in HALF_FLOATS and (result := self._with_operators(op, operands)):
            return result
        return self._expand(op, operands)

    def _with_operators(self, op: Op, operands: Sequence[Term]) -> Term | None:
        element, kind = operands[0].element, type(op)
        if element.is_bool and kind in _ON_BOOLS:
            return self.binary(_ON_BOOLS[kind], *operands)
        if kind in _BITWISE:
            return self.binary(_BITWISE[kind], *operands)
        if kind in _ARITHMETIC:
            combine = self.binary if element.is_float else self._wrapping
            return combine(_ARITHMETIC[kind], *operands)
        match op:
            case ops.Compare(total_order=False):
                return self.compare(_RELATIONS[op.direction], *operands)
            case ops.Maximum() | ops.Minimum():
                return self._extreme(">" if isinstance(op, ops.Maximum) else "<", *operands)
            case ops.Divide() if element.is_float:
                return self.binary("/", *operands)
            case ops.Divide() | ops.Remainder() if element.is_integer:
                return self._divide("/" if isinstance(op, ops.Divide) else "%", *operands)
            case ops.ShiftLeft() | ops.ShiftRightLogical() | ops.ShiftRightArithmetic():
                return self._shift(op, *operands)
        return None

    def _expand(self, op: Op, operands: Sequence[Term]) -> Term:
        recipe = self.dialect.recipes.find(op, tuple(each.element for each in operands))
        if recipe is None:
            raise UnsupportedError(f"no C is known for {op.name} on {operands[-1].element}")
        lanes = operands[0].lanes
        return trace_scalar_function(
            recipe,
            operands,
            lambda x: self.text.constant(x.reshape(1).repeat(lanes)),
            self.calculate,
        )[0]

    def _named(self, term: Term) -> Term:
        return term if term.known is not None or term.text.isidentifier() else self.text.copy(term)

    # The dialect's own functions

    def _function(self, op: Op, operands: Sequence[Term]) -> Term | None:
        element, vectors = operands[-1].element, self.dialect.vectors
        scalar = find_function(self.dialect.functions, op, element)
        vector = find_function(vectors.functions, op, element) if vectors else None
        if not (scalar or vector):
            return None
        goal = result_element(op, [each.element for each in operands])
        if BOOL in (goal, operands[0].element):
            raise UnsupportedError(f"a dialect's function cannot take or give bools: {op.name}")
        return self._call(scalar, vector, goal, operands)

    def _multiply_add(self, op: Op, lhs: Term, rhs: Term) -> Term | None:
        element, vectors = lhs.element, self.dialect.vectors
        product, other = (lhs, rhs) if lhs.factors else (rhs, lhs)
        if not product.factors:
            return None
        terms = [*product.factors, other]
        if isinstance(op, ops.Subtract):
            place = 2 if product is lhs else 0
            terms[place] = evolve(terms[place].raw, text=f"(-{terms[place].text})")
        vector = vectors.multiply_add.get(element) if vectors else None
        return self._call(self.dialect.multiply_add.get(element), vector, element, terms)

    def _call(
        self, scalar: str | None, vector: str | None, goal: ElementType, operands: Sequence[Term]
    ) -> Term | None:
        text, lanes = self.text, operands[0].lanes
        if template := vector if lanes > 1 else scalar:
            return text.call(template, goal, lanes, *operands)
        if not scalar:
            return None
        columns = ([text.lane(each, lane) for each in operands] for lane in range(lanes))
        results = [text.call(scalar, goal, 1, *column).text for column in columns]
        held = held_as(goal)
        return text.define(Term("", goal, lanes, held), text.build(held, results))

    # Operators

    def binary(self, symbol: str, lhs: Term, rhs: Term) -> Term:
        """For operands on which the operator is defined."""
        if lhs.element.is_bool:
            lhs, rhs = self._same_masks(lhs, rhs)
        expression = f"{lhs.text} {symbol} {rhs.text}"
        if lhs.lanes == 1 and lhs.held.bits < 32:
            expression = f"({self.text.type(lhs.held)})({expression})"
        return self.text.define(lhs, expression)

    def _wrapping(self, symbol: str, lhs: Term, rhs: Term) -> Term:
        # Only unsigned numbers wrap, and C would promote a narrow scalar to a signed int.
        text = self.text
        wide = U32 if lhs.lanes == 1 and lhs.held.bits < 32 else word(lhs.held)
        expression = f"({text.cast(lhs, wide).text} {symbol} {text.cast(rhs, wide).text})"
        return text.define(lhs, text.cast(Term(expression, wide, lhs.lanes, wide), lhs.held).text)

    def _same_masks(self, one: Term, other: Term) -> tuple[Term, Term]:
        held = other.held if one.known is not None else one.held
        return self.text.mask(one, held), self.text.mask(other, held)

    def compare(self, symbol: str, lhs: Term, rhs: Term) -> Term:
        text, lanes = self.text, lhs.lanes
        if lhs.element.is_bool and lanes > 1:
            # As unsigned numbers, so that true is the greater.
            lhs, rhs = (text.cast(x.raw, word(x.held)) for x in self._same_masks(lhs, rhs))
        if not lhs.element.is_float:
            # Compilers warn of a comparison whose answer they can see.
            rhs = text.copy(rhs) if rhs.text == lhs.text or _is_extreme(rhs) else rhs
            lhs = text.copy(lhs) if _is_extreme(lhs) else lhs
        expression = f"{lhs.text} {symbol} {rhs.text}"
        if lanes == 1:
            return text.define(Term("", BOOL, 1, I32), expression)
        # Its type is the compiler's choice among integers of that width.
        held = word(lhs.held, signed=True)
        mask = Term(f"({expression})", BOOL, lanes, held)
        source = text.type(held, lanes)
        return text.define(mask, text.spell(text.vectors.bitcast, held, lanes, mask, source=source))

    def select(self, condition: Term, yes: Term, no: Term) -> Term:
        text = self.text
        if condition.known is not None and len(set(condition.known)) == 1:
            return evolve(yes if condition.known[0] else no, factors=())
        if yes.lanes == 1:
            return text.define(yes, f"{condition.text} ? {yes.text} : {no.text}")
        if yes.element.is_bool:
            yes, no = self._same_masks(yes, no)
        mask = text.mask(condition, yes.held)
        if template := text.vectors.select:
            return text.define(yes, text.spell(template, yes.held, yes.lanes, mask, yes, no))
        kept, other = (text.bitcast(each.raw, mask.held).text for each in (yes, no))
        bits = evolve(mask.raw, text=f"(({mask.text} & {kept}) | (~{mask.text} & {other}))")
        return text.define(yes, text.bitcast(bits, yes.held).text)

    def _extreme(self, beats: str, lhs: Term, rhs: Term) -> Term:
        if not lhs.element.is_float:
            return self.select(self.compare(beats, lhs, rhs), lhs, rhs)
        fixed, other = (lhs, rhs) if lhs.known is not None else (rhs, lhs)
        if fixed.known is not None and len(set(fixed.known.view(word(lhs.held).dtype))) == 1:
            value = fixed.known[0]
            if not np.isnan(value):
                # One test is enough: a NaN fails it, and which zero wins a tie is known.
                wins_ties = value == 0 and bool(np.signbit(value)) == (beats == "<")
                wins = self.compare(f"{beats}=" if wins_ties else beats, fixed, other)
                if value == 0 and np.signbit(value) and not wins_ties:
                    return self._only_sign(wins, other)
                return self.select(wins, fixed, other)
        # The two orders differ only on a tie or a NaN. Or-ing their bits keeps a NaN, and gives -0
        # for two zeros. And-ing them gives +0.
        orders = (self.select(self.compare(beats, x, y), x, y) for x, y in ((lhs, rhs), (rhs, lhs)))
        words = [self.text.bitcast(each, word(lhs.held)) for each in orders]
        either, both = (self.text.bitcast(self.binary(x, *words), lhs.element) for x in "|&")
        if beats == "<":
            return self._named(either)
        return self.select(self.compare("==", lhs, rhs), both, either)

    def _only_sign(self, condition: Term, value: Term) -> Term:
        """Where `value < 0`, -0. clang 14 would turn the plain select's `<` into `<=`."""
        bits = self.text.bitcast(value, word(value.held))
        sign, every = (
            self.text.like(bits, x) for x in (1 << bits.held.bits - 1, bits.held.integer_range[1])
        )
        kept = self.binary("&", bits, self.select(condition, sign, every))
        return self._named(self.text.bitcast(kept, value.element))

    def _divide(self, symbol: str, lhs: Term, rhs: Term) -> Term:
        like = self.text.like
        if rhs.known is not None and {0, -1}.isdisjoint(rhs.known.tolist()):
            return self.binary(symbol, lhs, rhs)
        low, high = lhs.element.integer_range
        by_zero = unsafe = self.compare("==", rhs, like(rhs, 0))
        if lhs.element.is_signed:
            is_least = self.compare("==", lhs, like(lhs, low))
            overflows = self.binary("&", is_least, self.compare("==", rhs, like(rhs, -1)))
            unsafe = self.binary("|", by_zero, overflows)
        result = self.binary(symbol, lhs, self.select(unsafe, like(rhs, 1), rhs))
        all_ones = like(lhs, -1 if lhs.element.is_signed else high)
        return self.select(by_zero, all_ones if symbol == "/" else lhs, result)

    def _shift(self, op: Op, value: Term, amount: Term) -> Term:
        text, bits = self.text, value.element.bits
        copies_sign = isinstance(op, ops.ShiftRightArithmetic)
        amount, fits = text.cast(amount, word(amount.held)), None
        if amount.known is None or amount.known.max() >= bits:
            fits = self.compare("<", amount, text.like(amount, bits))
            amount = self.select(fits, amount, text.like(amount, bits - 1))
        held = word(value.held, signed=copies_sign)
        pair = text.cast(value, held), text.cast(amount, held)
        is_left = isinstance(op, ops.ShiftLeft)
        shifted = self._wrapping("<<", *pair) if is_left else self.binary(">>", *pair)
        result = self._named(text.cast(shifted, value.held))
        return (
            self.select(fits, result, text.like(value, 0)) if fits and not copies_sign else result
        )

    def _convert(self, value: Term, goal: ElementType) -> Term:
        text, source = self.text, value.element
        if source == goal:
            return value
        if source in HALF_FLOATS and goal != F32:
            return self.calculate(ops.Convert(goal), self.calculate(ops.Convert(F32), value))
        if not HALF_FLOATS.isdisjoint((source, goal)):
            return self._expand(ops.Convert(goal), [value])
        if goal.is_bool:
            return self.compare("!=", value, text.like(value, 0))
        if source.is_bool:
            model = Term("", goal, value.lanes, goal)
            return self.select(value, text.like(model, 1), text.like(model, 0))
        if source.is_float and goal.is_integer:
            return self._saturate(value, goal)
        return self._named(text.cast(value, goal))

    def _saturate(self, value: Term, goal: ElementType) -> Term:
        like, (low, high) = self.text.like, goal.integer_range
        floor, ceiling = like(value, float(low)), like(value, float(high + 1))
        fits = self.binary("&", self.compare(">", value, floor), self.compare("<", value, ceiling))
        result = self.text.cast(self.select(fits, value, like(value, 0)), goal)
        if goal.is_signed:
            result = self.select(self.compare("<=", value, floor), like(result, low), result)
        return self.select(self.compare(">=", value, ceiling), like(result, high), result)

    # Lanes

    def gather_lanes(self, picks: Sequence[tuple[Term, int]]) -> Term:
        """A term whose lanes are those lanes of those terms."""
        text, first = self.text, picks[0][0]
        if len(picks) == first.lanes and list(picks) == [(first, n) for n in range(first.lanes)]:
            return first
        known = [term.known[lane : lane + 1] for term, lane in picks if term.known is not None]
        if len(known) == len(picks):
            return text.constant(np.concatenate(known))
        if first.element.is_bool:
            return self._gather_bools(picks)
        sources, count = list(dict.fromkeys(term for term, _ in picks)), len(picks)
        model = Term("", first.element, count, first.held)
        if count == 1:
            return text.copy(text.lane(*picks[0]))
        is_pair = len(sources) <= 2 and first.lanes == sources[-1].lanes > 1
        if not (is_pair and text.vectors.shuffle):
            lanes = [text.lane(*pick).text for pick in picks]
            return text.define(model, text.build(first.held, lanes))
        numbers = ", ".join(str(sources.index(term) * first.lanes + lane) for term, lane in picks)
        fields = {"picks": numbers, "unsigned": text.type(word(first.held), count)}
        template = text.vectors.shuffle
        return text.define(
            model, text.spell(template, first.held, count, first, sources[-1], **fields)
        )

    def _gather_bools(self, picks: Sequence[tuple[Term, int]]) -> Term:
        held = picks[0][0].held
        masks = {
            term: self.text.mask(term, held).raw
            if term.lanes > 1
            else self.text.cast(evolve(term.raw, text=bracketed(f"-{term.text}")), held)
            for term, _ in picks
        }
        result = self.gather_lanes([(masks[term], lane) for term, lane in picks])
        if result.lanes > 1:
            return evolve(result, element=BOOL)
        return self.text.define(Term("", BOOL, 1, I32), f"{result.text} != 0")


def _is_extreme(term: Term) -> bool:
    return (
        term.known is not None and term.lanes == 1 and term.known.item() in term.held.integer_range
    )
