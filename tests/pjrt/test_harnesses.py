import pytest

from tests.support.jax_harnesses import harnesses, outcome
from tests.support.misses import assert_only_known_misses, read_misses
from tests.support.texts import FULL

pytestmark = pytest.mark.integration


def test_jaxs_own_harnesses_agree_but_for_the_known_misses():
    known = read_misses(__file__, "harness_misses.txt")
    chosen = {h.fullname: h for h in (*harnesses(sample=None if FULL else 150), *harnesses(known))}
    outcomes = {name: outcome(harness, "xlapy_cpu") for name, harness in chosen.items()}
    misses = {name: why for name, (status, why) in outcomes.items() if status == "misses"}
    assert_only_known_misses(misses, known)
    # A harness that fails on JAX itself is no miss, so a broken JAX would pass unseen.
    assert sum(status == "agrees" for status, _ in outcomes.values()) > len(outcomes) / 2
