"""Arithmetic on open sizes agrees with Python's, wherever the guards that it recorded hold."""

import itertools
import operator
import random

import pytest

from xlapy.ir import formulas
from xlapy.ir.sizes import formula_of, is_same, maximum, minimum, range_of, size_of
from xlapy.ir.symbols import Symbols

STEPS = [
    *(operator.add, operator.sub, operator.mul, minimum, maximum),
    lambda a, b: a // maximum(b, 1),
    lambda a, b: a % maximum(b, 1),
    lambda a, b: a // -3 + b % 4,
    lambda a, b: a if a < b else b + 1,
    lambda a, b: a + 1 if a == b else b,
    lambda a, b: a if minimum(maximum(a - b, 0), 1) else 2 * b,
]


def compute(seed, sizes):
    choose, values = random.Random(seed), [*sizes, 1, 2, 5]
    for _ in range(6):
        values.append(choose.choice(STEPS)(choose.choice(values), choose.choice(values[::-1][:5])))
    return values


def open_sizes(symbols, *examples):
    return [
        size_of(formulas.atom(symbols.new(f"s{at}", x)), symbols) for at, x in enumerate(examples)
    ]


@pytest.mark.parametrize("block", range(4))
def test_formulas_ranges_and_guards_are_right_at_every_size(block):
    compared = 0
    for seed in range(block * 100, block * 100 + 100):
        symbols = Symbols()
        results = compute(seed, open_sizes(symbols, seed % 5, seed % 7))
        normal = [symbols.normal(formula_of(size, symbols)) for size in results]
        ranges = list(map(range_of, results))
        for point in itertools.product(range(8), repeat=2):
            values = dict(enumerate(point))
            for number, atom in enumerate(symbols.atoms[2:], 2):
                operation, *operands = atom.definition
                values[number] = formulas.OPERATIONS[operation](
                    *[formulas.evaluate(each, values) for each in operands]
                )
            verdicts = [
                formulas.RELATIONS[r](formulas.evaluate(f, values), 0) for f, r in symbols.guards
            ]
            assert all(verdicts) or point != (seed % 5, seed % 7)
            for formula, (low, high), expected in (
                zip(normal, ranges, compute(seed, point)) if all(verdicts) else ()
            ):
                assert low <= formulas.evaluate(formula, values) == expected <= high, (seed, point)
                compared += 1
    assert compared > 20_000


def test_related_sizes_are_derived():
    symbols = Symbols()
    new, total, past = open_sizes(symbols, 1, 8, 7)
    assert past + new == total
    assert is_same(total - past, new) and str(total) == "s0 + s2"
    assert is_same(past * new * 12 // (4 * new), 3 * past) and len(symbols.guards) == 1


def test_reading_a_size_as_a_number_fixes_it_and_says_where():
    symbols = Symbols()
    rows, columns = open_sizes(symbols, 3, 4)
    symbols.move_to("a node")
    assert list(range(rows)) == [0, 1, 2] and str(rows * columns) == "3 * s1"
    assert symbols.pinned == {0: "a node"}
