"""What one trace of a model knows of its open sizes, and what it has assumed of them.

Each symbol has an example value. A question that the symbols' ranges do not settle is answered
for the examples, and the answer becomes a guard: the trace is right wherever its guards hold.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

from attrs import define

from xlapy.errors import XlapyError
from xlapy.ir import formulas
from xlapy.ir.formulas import OPERATIONS, RELATIONS, Definition, Formula, Guard, add, as_number

#: The least and the greatest value. Either may be infinite.
Range: TypeAlias = tuple[float, float]

#: How many minima and maxima deep a bound is sought, by trying each side of them.
_MAX_CASE_DEPTH = 4
_MAX_SPELLING = 200


@define
class Atom:
    name: str
    example: int
    low: float = -math.inf
    high: float = math.inf
    #: None for a symbol.
    definition: Definition | None = None
    #: The symbols that it is made of.
    symbols: frozenset[int] = frozenset()
    #: For a symbol whose value comes from data: a size that it never exceeds.
    bound: Formula | None = None


class Symbols:
    def __init__(self, *, has_examples: bool = True) -> None:
        #: Without them, sizes are taken to be large, and equal wherever they can be made so.
        self.has_examples = has_examples
        self.atoms: list[Atom] = []
        #: The symbols whose values come from data, and not from the inputs' shapes.
        self.from_data: set[int] = set()
        #: Each with the place that assumed it.
        self.guards: dict[Guard, str] = {}
        #: The symbols that were read as numbers, each with the place that did so.
        self.pinned: dict[int, str] = {}
        #: The last two sizes that were found to differ at the present place.
        self.mismatch: tuple[Formula, Formula] | None = None
        self.place = ""
        self._is_asking = False
        self._numbers: dict[Definition, int] = {}
        self._replacements: dict[int, Formula] = {}
        self._normal: dict[Formula, Formula] = {}
        self._bounds = Bounds(self, {})

    def move_to(self, place: object) -> None:
        self.place, self.mismatch = str(place or ""), None

    @contextmanager
    def assuming_nothing(self) -> Iterator[None]:
        """Meanwhile sizes are equal only if they always are, and no guard is recorded."""
        self._is_asking = True
        try:
            yield
        finally:
            self._is_asking = False

    def new(self, name: str, example: int, low: float = 0, high: float = math.inf) -> int:
        number = len(self.atoms)
        self.atoms.append(Atom(name, example, low, high, symbols=frozenset([number])))
        return number

    def apply(self, operation: str, left: Formula, right: Formula) -> Formula:
        """One of `OPERATIONS`, simplified as far as the ranges allow. It assumes nothing."""
        left, right = self.normal(left), self.normal(right)
        a, b = as_number(left), as_number(right)
        if a is not None and b is not None:
            return formulas.constant(OPERATIONS[operation](a, b))
        if operation in ("min", "max"):
            for lesser, greater in ((left, right), (right, left)):
                if self._bounds.lowest(add(greater, lesser, -1)) >= 0:
                    return lesser if operation == "min" else greater
            return self._atom((operation, min(left, right), max(left, right)))
        whole = formulas.divide_exactly(left, right) if right else ()
        if whole is not None:
            return whole if operation == "floordiv" else ()
        whole = (
            formulas.total((term, c // b) for term, c in left if not (term and c % b)) if b else ()
        )
        rest = add(left, formulas.multiply(whole, right), -1)
        if min(self._bounds.lowest(rest), self._bounds.lowest(add(right, rest, -1)) - 1) >= 0:
            return whole if operation == "floordiv" else rest
        return add(self._atom((operation, rest, right)), whole if operation == "floordiv" else ())

    def _atom(self, definition: Definition) -> Formula:
        if definition not in self._numbers:
            operation, left, right = definition
            name = f"{operation}({self.spell(left)}, {self.spell(right)})"
            example = OPERATIONS[operation](self.example(left), self.example(right))
            symbols = self.symbols_of(left) | self.symbols_of(right)
            self._numbers[definition] = len(self.atoms)
            self.atoms.append(
                Atom(name[:_MAX_SPELLING], example, definition=definition, symbols=symbols)
            )
        number = self._numbers[definition]
        if number in self._replacements:
            return self.normal(self._replacements[number])
        return formulas.atom(number)

    def normal(self, formula: Formula) -> Formula:
        """With each atom replaced that is known to equal something simpler."""
        if not self._replacements:
            return formula
        if formula not in self._normal:
            # Atoms are made of earlier ones, so this order keeps the recursion shallow.
            for number in self.closure([formula], self._normal):
                self._normal[formulas.atom(number)] = self._normal_atom(number)
            result: Formula = ()
            for term, coefficient in formula:
                product = formulas.constant(coefficient)
                for number in term:
                    product = formulas.multiply(product, self._normal[formulas.atom(number)])
                result = add(result, product)
            self._normal[formula] = result
        return self._normal[formula]

    def _normal_atom(self, number: int) -> Formula:
        if number in self._replacements:
            return self.normal(self._replacements[number])
        definition = self.atoms[number].definition
        if definition and any(self.normal(each) != each for each in definition[1:]):
            return self.apply(*definition)
        return formulas.atom(number)

    def closure(
        self, roots: Iterable[Formula], skipping: Mapping[Formula, object] = {}
    ) -> list[int]:
        """The atoms that these formulas need, each after its own operands."""
        found: set[int] = set()
        pending = [number for root in roots for number in formulas.atoms_of(root)]
        while pending:
            if (number := pending.pop()) not in found and formulas.atom(number) not in skipping:
                found.add(number)
                if definition := self.atoms[number].definition:
                    pending += formulas.atoms_of(definition[1]) + formulas.atoms_of(definition[2])
        return sorted(found)

    def symbols_of(self, formula: Formula) -> frozenset[int]:
        return frozenset[int]().union(*[self.atoms[x].symbols for x in formulas.atoms_of(formula)])

    def last_from_data(self, formula: Formula) -> int:
        """The symbol that must wait longest for its value, or -1 if the inputs' shapes give all."""
        return max(self.symbols_of(formula) & self.from_data, default=-1)

    def example(self, formula: Formula) -> int:
        values = {number: self.atoms[number].example for number in formulas.atoms_of(formula)}
        return formulas.evaluate(formula, values)

    def range_of(self, formula: Formula) -> Range:
        return self._bounds.of(formula)

    def decide(self, left: Formula, right: Formula, relation: str) -> bool:
        """Whether `left == right` or `left >= right`."""
        difference = self.normal(add(left, right, -1))
        low, high = self.range_of(difference)
        if self._is_asking:
            return low == high == 0 if relation == "==" else self.example(difference) >= 0
        if relation == ">=":
            holds = low >= 0 or (high >= 0 and self.example(difference) >= 0)
            if low < 0 <= high:
                self._assume(
                    difference if holds else add(formulas.constant(-1), difference, -1), ">="
                )
            return holds
        if low == high == 0:
            return True
        if low <= 0 <= high:
            if self.example(difference) == 0 or self._may_equate(left, right, difference):
                self._assume(difference, "==")
                return True
            self._assume(difference, "!=")
        self.mismatch = left, right
        return False

    def _may_equate(self, left: Formula, right: Formula, difference: Formula) -> bool:
        are_open = as_number(left) is None and as_number(right) is None
        return not self.has_examples and are_open and self.solve(difference) is not None

    def pin(self, formula: Formula) -> int:
        """Its value, which the trace is then right for alone."""
        if as_number(formula := self.normal(formula)) is None and not self.has_examples:
            raise XlapyError(f"the size {self.spell(formula)} is open, so it is no Python number")
        value = self.example(formula)
        low, high = self.range_of(formula)
        if self.last_from_data(formula) >= 0 or high - low <= 1:
            self.decide(formula, formulas.constant(value), "==")
        for number in sorted(self.symbols_of(self.normal(formula))):
            self.pinned.setdefault(number, self.place)
            self.decide(formulas.atom(number), formulas.constant(self.atoms[number].example), "==")
        return value

    def _assume(self, formula: Formula, relation: str) -> None:
        if (formula, relation) in self.guards:
            return
        assert not self.has_examples or RELATIONS[relation](self.example(formula), 0)
        self.guards[formula, relation] = self.place
        if relation == "==" and (solution := self.solve(formula)):
            self._replace(*solution)
        elif len(numbers := formulas.atoms_of(formula)) == 1:
            self._narrow(numbers[0], formula, relation)
        else:
            return
        self._normal, self._bounds = {}, Bounds(self, {})

    def solve(self, formula: Formula) -> tuple[int, Formula] | None:
        """An atom, and what it is where the formula is zero. A sum is better than a difference."""
        solutions, latest = [], self.last_from_data(formula)
        for number in formulas.atoms_of(formula):
            scale, rest = formulas.isolate(formula, number) or (0, formula)
            value = formulas.divide_exactly(rest, formulas.constant(-scale)) if scale else None
            is_latest = self.last_from_data(formulas.atom(number)) == latest
            if value is not None and is_latest and number not in self.closure([value]):
                is_sum = all(coefficient > 0 for term, coefficient in value if term)
                solutions.append((is_sum, number, value))
        return max(solutions)[1:] if solutions else None

    def _replace(self, number: int, value: Formula) -> None:
        atom = self.atoms[number]
        if atom.definition and atom.definition[0] in ("min", "max"):
            # To be the lesser of two sizes is to be at most both, which may limit a capacity.
            for side in atom.definition[1:]:
                self.decide(
                    *((side, value) if atom.definition[0] == "min" else (value, side)), ">="
                )
        if not atom.definition and as_number(value) is not None:
            self.pinned.setdefault(number, self.place)
        self._replacements[number] = value

    def _narrow(self, number: int, formula: Formula, relation: str) -> None:
        atom, (scale, rest) = self.atoms[number], formulas.isolate(formula, number) or (1, ())
        offset = as_number(rest) or 0
        atom.low, atom.high = self.range_of(formulas.atom(number))
        if relation == "!=":
            atom.low += scale * atom.low + offset == 0
            atom.high -= scale * atom.high + offset == 0
        elif scale > 0:
            atom.low = max(atom.low, -(offset // scale))
        else:
            atom.high = min(atom.high, offset // -scale)
        if atom.definition and atom.definition[0] in ("min", "max"):
            self._narrow_operands(*atom.definition, atom.low, atom.high)

    def _narrow_operands(
        self, operation: str, left: Formula, right: Formula, low: float, high: float
    ) -> None:
        """A comparison in shape arithmetic is a minimum, so this narrows what it compared."""
        for side, other in ((left, right), (right, left)):
            other_low, other_high = self.range_of(other)
            if low > -math.inf and (operation == "min" or other_high < low):
                self.decide(side, formulas.constant(int(low)), ">=")
            if high < math.inf and (operation == "max" or other_low > high):
                self.decide(formulas.constant(int(high)), side, ">=")

    def spell(self, formula: Formula) -> str:
        words = []
        for term, coefficient in sorted(formula, key=lambda each: (not each[0], each[0])):
            factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not term else []
            factors += [self.atoms[number].name for number in reversed(term)]
            words += ["-" if coefficient < 0 else "+", " * ".join(factors)]
        text = " ".join(words).removeprefix("+ ") or "0"
        return "-" + text[2:] if text.startswith("- ") else text


class Bounds:
    """Safe bounds of formulas, where each symbol in `limits` is at most that."""

    def __init__(self, symbols: Symbols, limits: Mapping[int, int]) -> None:
        self._symbols, self._limits = symbols, limits
        self._atoms: dict[Formula, Range] = {}
        self._lowest: dict[tuple[Formula, int], float] = {}

    def of(self, formula: Formula) -> Range:
        return self.lowest(formula), -self.lowest(add((), formula, -1))

    def lowest(self, formula: Formula, depth: int = _MAX_CASE_DEPTH) -> float:
        if (formula, depth) not in self._lowest:
            for number in self._symbols.closure([formula], self._atoms):
                self._atoms[formulas.atom(number)] = self._of_atom(number)
            plain = sum(self._of_term(term, coefficient)[0] for term, coefficient in formula)
            cases = self._by_cases(formula, depth - 1) if depth and len(formula) > 1 else -math.inf
            self._lowest[formula, depth] = max(plain, cases)
        return self._lowest[formula, depth]

    def _by_cases(self, formula: Formula, depth: int) -> float:
        """Ranges alone cannot tell that `n - min(n, m)` is never negative."""
        for number in sorted(formulas.atoms_of(formula), reverse=True):
            atom, (scale, rest) = (
                self._symbols.atoms[number],
                formulas.isolate(formula, number) or (0, ()),
            )
            if scale < 0 and atom.bound is not None:
                return self.lowest(add(rest, self._symbols.normal(atom.bound), scale), depth)
            if scale and atom.definition and atom.definition[0] in ("min", "max"):
                sides = [self.lowest(add(rest, x, scale), depth) for x in atom.definition[1:]]
                return max(sides) if (scale > 0) == (atom.definition[0] == "max") else min(sides)
        return -math.inf

    def _of_term(self, term: formulas.Term, coefficient: int) -> Range:
        ends: list[float] = [coefficient]
        for number in term:
            ends = [
                a * b if a and b else 0 for a in ends for b in self._atoms[formulas.atom(number)]
            ]
            ends = [min(ends), max(ends)]
        return ends[0], ends[-1]

    def _of_atom(self, number: int) -> Range:
        atom = self._symbols.atoms[number]
        low, high = -math.inf, self._limits.get(number, math.inf)
        if atom.bound is not None:
            high = min(high, self.of(self._symbols.normal(atom.bound))[1])
        if atom.definition:
            low, high = _combine(atom.definition[0], *map(self.of, atom.definition[1:]))
        return max(low, atom.low), min(high, atom.high)


def _combine(operation: str, left: Range, right: Range) -> Range:
    if operation in ("min", "max"):
        pick = min if operation == "min" else max
        return pick(left[0], right[0]), pick(left[1], right[1])
    if right[0] < 0:
        return -math.inf, math.inf
    if operation == "mod":
        return 0, max(min(right[1] - 1, left[1] if left[0] >= 0 else math.inf), 0)
    ends = [
        a if math.isinf(a) else a // b for a in left for b in (max(right[0], 1), max(right[1], 1))
    ]
    ends = [each if math.isinf(each) else int(each) for each in ends] + [0] * (right[0] == 0)
    return min(ends), max(ends)
