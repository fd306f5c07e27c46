"""Integer polynomials over numbered atoms, in a canonical form that is plain data.

An atom is a symbol, or a quotient, remainder, least or greatest of two formulas.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import TypeAlias

#: The atoms of one product, greatest first.
Term: TypeAlias = tuple[int, ...]
#: Each term with its coefficient, the leading one first.
Formula: TypeAlias = tuple[tuple[Term, int], ...]
#: The operation of an atom that is no symbol, and its two operands.
Definition: TypeAlias = tuple[str, Formula, Formula]
#: A formula, and how it compares with zero: a key of `RELATIONS`.
Guard: TypeAlias = tuple[Formula, str]

#: A divisor is zero only where an earlier guard fails, so any result will do.
OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}
RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
}


def total(terms: Iterable[tuple[Term, int]]) -> Formula:
    sums: dict[Term, int] = {}
    for term, coefficient in terms:
        sums[term] = sums.get(term, 0) + coefficient
    kept = [each for each in sums.items() if each[1]]
    return tuple(sorted(kept, key=lambda each: (len(each[0]), each[0]), reverse=True))


def constant(number: int) -> Formula:
    return (((), number),) if number else ()


def atom(number: int) -> Formula:
    return (((number,), 1),)


@lru_cache(maxsize=4096)
def add(left: Formula, right: Formula, scale: int = 1) -> Formula:
    """`left + scale * right`."""
    return total([*left, *[(term, scale * coefficient) for term, coefficient in right]])


def multiply(left: Formula, right: Formula) -> Formula:
    return total((tuple(sorted(a + b, reverse=True)), c * d) for a, c in left for b, d in right)


def divide_exactly(dividend: Formula, divisor: Formula) -> Formula | None:
    """Long division. None if it leaves a remainder."""
    quotient: Formula = ()
    lead, lead_coefficient = divisor[0]
    while dividend:
        term, coefficient = dividend[0]
        if Counter(lead) - Counter(term) or coefficient % lead_coefficient:
            return None
        rest = tuple((Counter(term) - Counter(lead)).elements())
        step = ((rest, coefficient // lead_coefficient),)
        quotient, dividend = add(quotient, step), add(dividend, multiply(step, divisor), -1)
    return quotient


def as_number(formula: Formula) -> int | None:
    if not formula:
        return 0
    return None if formula[0][0] else formula[0][1]


def atoms_of(formula: Formula) -> list[int]:
    return [each for term, _ in formula for each in term]


def isolate(formula: Formula, number: int) -> tuple[int, Formula] | None:
    """(c, rest) such that it is `c * atom + rest`, if that is the atom's only appearance."""
    holding = [each for each in formula if number in each[0]]
    if len(holding) != 1 or len(holding[0][0]) != 1:
        return None
    return holding[0][1], tuple(each for each in formula if number not in each[0])


def evaluate(formula: Formula, values: Mapping[int, int]) -> int:
    return sum([math.prod([values[x] for x in term], start=scale) for term, scale in formula])
