"""A seeded sample of OpInfo, or with XLAPY_FULL=1 all of it, which takes about 40 minutes."""

import os
import random

import pytest
from attrs import evolve

from tests.torch import opinfo
from tests.torch.opinfo_misses import FORWARD, GRADIENT
from xlapy.importers.aten.registry import OPERATORS

pytestmark = pytest.mark.integration

IS_FULL = os.environ.get("XLAPY_FULL") == "1"
ENTRIES = opinfo.entries()
MISSES = FORWARD | GRADIENT
#: A miss runs all its samples. One by rounding takes long, and depends on the processor.
CHECKED = [name for name, (verdict, _) in MISSES.items() if IS_FULL or verdict != "wrong"]


def sampled(population, count):
    return (
        population if IS_FULL else random.Random(0).sample(population, min(count, len(population)))
    )


@pytest.mark.parametrize("name", sampled(sorted(ENTRIES.keys() - MISSES.keys()), 24))
def test_agrees_with_eager(name):
    record = opinfo.check(ENTRIES[name], grad=True, pick=lambda cases: sampled(cases, 2))
    assert record["forward"] in opinfo.PASSES, record
    assert record.get("grad", "agrees") in opinfo.PASSES, record


@pytest.mark.parametrize("name", sampled(sorted(CHECKED), 2))
def test_a_listed_miss_is_still_one(name):
    record = opinfo.check(ENTRIES[name], grad=name in GRADIENT)
    if name in GRADIENT:
        assert record["forward"] in opinfo.PASSES, record
        assert record["grad"] == GRADIENT[name][0], record
    else:
        assert record["forward"] == FORWARD[name][0], record


def test_the_misses_are_few_and_none_is_wrong_but_by_rounding():
    differentiable = {name for name, entry in ENTRIES.items() if opinfo.has_gradient(entry)}
    assert FORWARD.keys() <= ENTRIES.keys()
    assert GRADIENT.keys() <= differentiable - FORWARD.keys()
    assert len(FORWARD) <= 0.05 * len(ENTRIES)
    assert len(MISSES.keys() & differentiable) <= 0.1 * len(differentiable)
    assert all(verdict != "wrong" or why.startswith("rounding") for verdict, why in MISSES.values())


@pytest.mark.parametrize(
    ("name", "op", "fault", "part"),
    [
        ("sin", "sin", lambda result: result * 1.0001, "forward"),
        ("sin", "cos", lambda result: result * 1.0001, "grad"),
        ("t", "t", lambda result: -result, "forward"),
        ("exponential", "exponential", lambda result: result * 3, "forward"),
    ],
)
def test_a_fault_is_found(monkeypatch, name, op, fault, part):
    right = OPERATORS[op]
    faulty = evolve(right, function=lambda *a, **k: fault(right.function(*a, **k)))
    monkeypatch.setitem(OPERATORS, op, faulty)
    assert opinfo.check(ENTRIES[name], grad=part == "grad")[part] == "wrong"
