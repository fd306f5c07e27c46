import numpy as np
import pytest

import xlapy
from examples import train_digits
from tests.support.cli import DEMO_MODEL

pytestmark = pytest.mark.integration


def test_a_short_training_gives_a_model_that_xlapy_runs(tmp_path):
    train_digits.main([str(tmp_path), "--steps", "200"])
    held_out = np.load(tmp_path / "digits.npz")
    (scores,) = xlapy.compile(xlapy.load(tmp_path / "digits.mlir"))(held_out["images"])
    assert np.mean(np.argmax(np.asarray(scores), axis=1) == held_out["labels"]) > 0.9
    shipped = np.load(DEMO_MODEL.with_suffix(".npz"))
    for name in ("images", "labels"):
        np.testing.assert_array_equal(shipped[name], held_out[name])
