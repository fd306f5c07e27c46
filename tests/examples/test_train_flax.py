"""The unchanged script, on each platform, against JAX's own CPU."""

import re
import sys

import numpy as np
import pytest

from tests.support.cli import REPOSITORY, install_plugin, shell, xlapy
from tests.support.texts import FULL

pytestmark = pytest.mark.integration

STEPS = 200 if FULL else 20


def train(platform, **variables):
    script = REPOSITORY / "examples" / "train_flax.py"
    done = shell(sys.executable, script, "--steps", STEPS, JAX_PLATFORMS=platform, **variables)
    assert f"training on {platform}" in done.out
    assert "FallbackWarning" not in done.err
    return [float(loss) for loss in re.findall(r"loss (\S+)", done.out)]


@pytest.fixture(scope="module")
def expected():
    losses = train("cpu")
    assert len(losses) == 10 and losses[-1] < 0.8 * losses[0]
    return losses


@pytest.mark.parametrize("platform", ["xlapy_cpu", "xlapy_npu", *["xlapy_opencl"] * FULL])
def test_the_loss_follows_jaxs(platform, expected):
    np.testing.assert_allclose(train(platform), expected, rtol=0.01)


def test_so_it_does_on_a_fresh_backend(expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    xlapy("new-backend", "acme")
    package = tmp_path / "xlapy-acme"
    install_plugin(package, "acme", "")  # Its record. The package hides the empty module.
    np.testing.assert_allclose(train("xlapy_acme", PYTHONPATH=package), expected, rtol=0.01)
