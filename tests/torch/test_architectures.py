"""Architectures of `transformers` agree with eager: a seeded sample, or all with XLAPY_FULL=1."""

import os
import random
import sys

import pytest

from tests.support.cli import REPOSITORY, shell
from tests.support.misses import assert_only_known_misses, read_misses
from tests.torch.architectures import NAMES, OUT_OF_SCOPE, check, outcomes_in

pytestmark = pytest.mark.integration

ROUTES = ("compile", "file")
#: Lines of a name and a route.
KNOWN = read_misses(__file__, "architecture_misses.txt")
FULL = os.environ.get("XLAPY_FULL") == "1"
#: A mixture of experts, whose routing no other test has, and others by chance.
SAMPLE = ["mixtral", *random.Random(0).sample(sorted(NAMES), 2)]


def test_architectures_agree_with_eager(tmp_path):
    if FULL:
        # In parts, since one command has only so long.
        for letters in ("[a-e]*", "[f-l]*", "[m-p]*", "[q-z]*"):
            command = "-m", "tests.torch.architectures", "--log", tmp_path / "log", letters
            shell(sys.executable, *command, cwd=REPOSITORY)
        outcomes = outcomes_in(tmp_path / "log")
    else:
        outcomes = {(name, x): (y, why) for name in SAMPLE for x, y, why in check(name, ROUTES)}
    tried = {" ".join(key): each for key, each in outcomes.items() if each[0] not in OUT_OF_SCOPE}
    assert len(tried) >= len(outcomes) / 2, f"too few were tried: {outcomes}"
    assert not {name: why for name, (outcome, why) in tried.items() if outcome == "wrong"}
    misses = {name: why for name, (outcome, why) in tried.items() if outcome != "agrees"}
    assert_only_known_misses(misses, KNOWN & tried.keys())
