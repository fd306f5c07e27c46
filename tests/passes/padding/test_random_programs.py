"""A program that is compiled for capacities gives what an exact compile gives."""

import os

import numpy as np
import pytest

import xlapy
from tests.support.every_backend import every_backend  # noqa: F401
from tests.support.sized_programs import STEPS, random_input, random_program
from xlapy.ir import evaluate

CAPACITIES = {"n": [6], "m": [9]}
SIZES = [(6, 9), (5, 4), (2, 7), (1, 1), (3, 0), (0, 2)]
COUNT = int(os.environ.get("XLAPY_PROGRAMS", "0"))


def check(seed, backend, steps=None):
    model = random_program(seed, ("n", "m"), steps)
    # The byte makes NaN of a float, and -1 of an index.
    run = xlapy.compile(model, backend, buckets=CAPACITIES, poison=0xFF, lazy=True)
    for sizes in SIZES:
        x, exact = random_input(seed, sizes), random_program(seed, sizes, steps).main
        rounds = any(node.op.name in ("softmax", "layer_norm") for node in exact.nodes)
        (expected,), (actual,) = evaluate(exact, [x]), run(x)
        np.testing.assert_allclose(
            np.asarray(actual),
            expected,
            rtol=0,
            atol=1e-5 * rounds,
            strict=True,
            err_msg=str(sizes),
        )
        assert not run.report.specialized
    assert run.compilations == 1


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.__name__)
def test_each_step(step):
    for seed in range(COUNT // 10 or 6):
        check(seed, "reference", [step])


@pytest.mark.parametrize("seed", range(COUNT or 30))
def test_programs_on_the_reference(seed):
    check(seed, "reference")


@pytest.mark.integration
@pytest.mark.parametrize("seed", range(100, 100 + (COUNT // 10 or 4)))
def test_programs_on_every_backend(seed, backend):
    check(seed, backend)
