"""ONNX's own node cases: each gives the right value, or is named here with its reason."""

import os
import random

import numpy as np
import pytest

from tests.support.onnx_cases import check_case, node_cases
from xlapy import onnx_backend
from xlapy.errors import XlapyError

pytestmark = pytest.mark.integration

#: ONNX makes their expected values with NumPy's f32 transform, whose error exceeds their tolerance.
NOISY = ("test_dft_inverse", "test_dft_inverse_opset19")
#: Their expected values are NumPy's own random draws, which no other generator gives.
DRAWN = (
    *(f"test_bernoulli{a}{b}" for a in ("", "_double", "_seed") for b in ("", "_expanded")),
    *(f"test_training_dropout{a}{b}" for a in ("", "_default") for b in ("", "_mask")),
)


def test_each_other_case_passes_on_cpu():
    names = sorted(node_cases().keys() - {*NOISY, *DRAWN})
    if os.environ.get("XLAPY_FULL") != "1":
        names = random.Random(0).sample(names, 200)
    failed = {}
    for name in names:
        try:
            check_case(node_cases()[name], "cpu")
        except (AssertionError, XlapyError) as error:
            failed[name] = str(error)
    assert not failed


@pytest.mark.parametrize("name", NOISY)
def test_noisy_cases_match_double_precision(name):
    case = node_cases()[name]
    inputs = case.data_sets[0][0]
    (actual,) = onnx_backend.run_model(case.model, inputs)
    exact = np.fft.ifft(inputs[0].astype("f8").view("c16"), axis=1).view("f8")
    np.testing.assert_allclose(actual.astype("f8"), exact, case.rtol, case.atol)


@pytest.mark.parametrize("name", DRAWN)
def test_drawn_cases_give_values_that_could_be_drawn(name):
    case = node_cases()[name]
    inputs, expected = case.data_sets[0]
    results = onnx_backend.run_model(case.model, list(map(np.asarray, inputs)), backend="reference")
    assert [(y.dtype, y.shape) for y in results] == [(y.dtype, y.shape) for y in expected]
    kept = inputs[0] / (1 - inputs[1]) if "dropout" in name else 1
    np.testing.assert_allclose(results[0], np.where(results[0], kept, 0), case.rtol)


@pytest.mark.parametrize("suffix", ["", "_expanded"])
def test_softmax_in_f16_rounds_where_the_standard_does(suffix):
    check_case(node_cases()[f"test_attention_4d_causal_fp16{suffix}"], "cpu")
