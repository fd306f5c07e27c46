"""The cases that every run has catch their faults under any seed, and pass the reference."""

import os

import pytest

from tests.support import faults_in_kernels as wrong
from xlapy.ir import evaluate
from xlapy_conformance.checks import list_checks
from xlapy_conformance.oracle import expect, find_mismatch
from xlapy_conformance.settings import Settings
from xlapy_conformance.strategies.choices import SeededChoices

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("softmax", wrong.softmax_keeps_stale_total),
        ("softmax", wrong.long_softmax_is_3_percent_off),
        ("dot_general", wrong.full_tiles_round_factors),
        ("attention", wrong.attention_forgets_to_rescale),
        ("attention", wrong.attention_window_is_one_short),
        ("attention", wrong.attention_weighs_unseen_values),
    ],
)
@pytest.mark.parametrize("seed", range(5 if os.environ.get("XLAPY_FULL") == "1" else 1))
def test_a_probe_catches(name, fault, seed):
    (check,) = list_checks(Settings(backend="cpu", ops=(name,), elements=("f32",), groups=("op",)))
    caught = False
    for probe in check.probes:
        case = probe(SeededChoices(seed))
        expected, node = expect(case), case.function.results[0].node
        assert find_mismatch(expected, evaluate(case.function, case.arguments)) is None
        given = iter(case.arguments)
        result = fault(
            node.op,
            *[x.op.value if x.op.name == "constant" else next(given) for x in node.operands],
        )
        caught |= result is not None and find_mismatch(expected, [result]) is not None
    assert caught
