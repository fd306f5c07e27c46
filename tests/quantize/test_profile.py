import json

import numpy as np
import pytest

from tests.support.float_networks import NETWORKS, rows_for
from xlapy import Builder, XlapyError
from xlapy.ir import F32, I32, TensorType
from xlapy.quantize import Profile, quantize
from xlapy.quantize.histogram import Histogram
from xlapy.quantize.recording import record_profile

PERCEPTRON = NETWORKS["perceptron"]


@pytest.mark.parametrize("name", ["residual", "attention"])
def test_a_profile_does_not_depend_on_the_batch_size(name):
    model = NETWORKS[name]
    one, many = (record_profile(model, rows_for(model, 6), batch_size=n).histograms for n in (1, 6))
    assert one.keys() == many.keys()
    for key, histogram in one.items():
        assert histogram.counts.sum() == many[key].counts.sum()
        assert (histogram.low, histogram.high) == pytest.approx(
            (many[key].low, many[key].high), 1e-4
        )


def test_histograms_add_exactly_and_give_percentiles():
    values = np.random.default_rng(0).normal(size=100_000)
    whole, parts = Histogram.of(values), Histogram.of(values[:7]) + Histogram.of(values[7:])
    assert np.array_equal(whole.bins, parts.bins) and np.array_equal(whole.counts, parts.counts)
    assert whole.percentile_range(99) == pytest.approx(np.percentile(values, [1, 99]), 0.01)
    assert whole.percentile_range(100) == (whole.low, whole.high)


@pytest.fixture(scope="module")
def profile():
    return record_profile(PERCEPTRON, {"x": rows_for(PERCEPTRON)})


def test_a_saved_profile_reads_back_and_fits_only_its_model(profile, tmp_path):
    profile.save(tmp_path / "p.json")
    assert Profile.load(tmp_path / "p.json").to_json() == profile.to_json()
    with pytest.raises(XlapyError, match="profile is of another model"):
        quantize(NETWORKS["attention"], profile=profile, types=[TensorType((1, 5, 8), F32)])


def entry(**fields):
    good = {"range": [0, 1], "bins": [0], "counts": [1]}
    return json.dumps({"format": "xlapy-profile", "version": 1, "values": {"k": good | fields}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (entry()[:40], "truncated.* line 1, column 41"),
        ("[]", "not a quantization profile"),
        (entry().replace('"version": 1', '"version": 2'), "version 2"),
        (entry().replace('"version": 1', '"version": "1"'), 'of version "1", and'),
        (entry().replace("values", "other"), "no table of values"),
        (entry(range=[0, None]), "the range or histogram of 'k' is not valid"),
        (entry(range=[1, 0]), "damaged"),
        (entry(range=[0, 1e300]), "damaged"),
        (entry(bins=[1 << 70]), "damaged"),
        (entry(bins=[], counts=[]), "damaged"),
        (entry(counts=[1, 2]), "damaged"),
        (entry(counts="x"), "damaged"),
    ],
)
def test_a_bad_profile_is_refused(text, message, tmp_path):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(XlapyError, match=message):
        Profile.load(tmp_path / "p.json")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"y": np.ones((2, 16))}, "holds 'y', but the inputs are 'x'"),
        ({"x": np.ones((2, 16)), "labels": np.ones(2)}, "holds 'x', 'labels'"),
        ({}, "holds no array"),
        (np.ones((2, 15)), r"shape \(2, 15\), not rows of f32\[\?,16\]"),
        (np.ones(16), "not rows of"),
        (np.ones((0, 16)), "no rows"),
        (np.array([[1.0] * 16, [np.nan] * 16]), "NaN in row 1"),
        (np.full((1, 16), 1e300), "an infinity in row 0"),
        (np.ones((2, 16), np.uint8), "holds ui8"),
        (np.full((2, 16), "a"), "not numbers"),
    ],
)
def test_bad_calibration_data_is_refused(data, message):
    with pytest.raises(XlapyError, match=message):
        record_profile(PERCEPTRON, data)


def test_rows_are_cut_to_a_fixed_batch_and_one_value_is_shared():
    build = Builder()
    x, ids, gain = build.input((4, 2), F32, "x"), build.input([4], I32), build.input((), F32)
    function = build.finish(build.multiply(x, build.broadcast_to(gain, x.shape)), ids)
    rows = np.arange(20.0).reshape(10, 2)
    histograms = record_profile(function, [rows, np.arange(10), 3.0]).histograms
    assert max(each.high for each in histograms.values()) == 57
    with pytest.raises(XlapyError, match="as many rows for each input, but x has 10, arg1 has 5"):
        record_profile(function, [rows, np.arange(5), 3.0])
