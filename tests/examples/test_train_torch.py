"""Fifty AdamW steps, compiled and on the device, against eager PyTorch."""

import re
import sys
from functools import cache

import numpy as np
import pytest

from examples.train_torch import train
from tests.support.cli import REPOSITORY, shell
from tests.support.texts import FULL

pytestmark = pytest.mark.integration

EVERY_RUN = [
    (x, y, z) for x in ("gpt", "resnet") for y in ("compile", "device") for z in ("cpu", "npu")
] + [("gpt", "compile", "opencl")]
SAMPLE = [("gpt", "device", "cpu"), ("resnet", "compile", "cpu")]


@cache
def eager_losses(model):
    losses = list(train(model, "eager", None, 50))
    assert losses[-1] < 0.8 * losses[0]
    return losses


@pytest.mark.parametrize(("model", "mode", "backend"), EVERY_RUN if FULL else SAMPLE)
def test_the_loss_follows_eagers_and_nothing_compiles_after_the_third_step(model, mode, backend):
    script = REPOSITORY / "examples" / "train_torch.py"
    done = shell(sys.executable, script, model, "--mode", mode, "--backend", backend)
    losses, counts = np.array(re.findall(r"loss (\S+), (\d+) programs", done.out), float).T
    np.testing.assert_allclose(losses, eager_losses(model), rtol=0.01)
    assert 0 < counts[2] == counts[-1]
    assert "FallbackWarning" not in done.err
