import pytest

from tests.support.jax_harnesses import harnesses, outcome
from tests.support.texts import FULL

pytestmark = pytest.mark.integration


def test_97_percent_of_jaxs_own_harnesses_agree():
    outcomes = {
        h.fullname: outcome(h, "xlapy_cpu") for h in harnesses(sample=None if FULL else 150)
    }
    misses = {name: why for name, (status, why) in outcomes.items() if status == "misses"}
    agreeing = sum(status == "agrees" for status, _ in outcomes.values())
    assert agreeing > len(outcomes) / 2
    assert agreeing >= 0.97 * (agreeing + len(misses)), misses
