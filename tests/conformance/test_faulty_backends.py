"""The kit catches each subtly broken backend.

Checks are independent, and the seed fixes each one's cases. So it is enough to run those checks
of `quick` that ought to find a fault, up to the first that does.
"""

import os
import random
import re
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.faulty_backends import FAULTS
from xlapy_conformance.checks import list_checks
from xlapy_conformance.judging import Judge
from xlapy_conformance.reproducers import read_reproducer
from xlapy_conformance.settings import Settings

pytestmark = pytest.mark.integration

if os.environ.get("XLAPY_FULL") == "1":
    RUNS = [(name, seed) for seed in (0, 1, 2) for name in FAULTS]
else:
    ALWAYS = ("division_overflow_traps", "fused_subtract_swaps_operands", "early_event")
    RUNS = [(name, 0) for name in sorted({*ALWAYS, *random.Random(0).sample(list(FAULTS), 7)})]


@pytest.mark.parametrize(("name", "seed"), RUNS)
def test_quick_catches(faulty_plugin, name, seed):
    fault = FAULTS[name]
    timeout = 5 if fault.outcome == "hung" else 60
    settings = Settings(backend=f"faulty:fault={name}", seed=seed, timeout=timeout)
    checks = [check for check in list_checks(settings) if re.match(fault.found_by, check.id)]
    with closing(Judge(settings)) as judge:
        finding = next((each for check in checks for each in judge.run(check).findings), None)

        assert finding is not None
        assert finding.outcome == fault.outcome, finding
        assert finding.standard in fault.standard.split("|"), finding
        if finding.standard != "interface":
            case = read_reproducer(Path(finding.path))
            assert 1 <= len(case.operations) <= 3, finding.reproducer
            assert judge.run_case("replay", name, case, shrink=False).outcome == fault.outcome
