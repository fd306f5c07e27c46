from pathlib import Path

import numpy as np
import pytest

from tests.support.cli import refusal, xlapy
from xlapy import compile, load

WEIGHTS = np.random.default_rng(0).normal(size=(3, 2)).round(2)
MODEL = f"""func.func @main(%x: tensor<?x3xf32> {{xlapy.name = "x"}}) -> tensor<?x2xf32> {{
  %w = stablehlo.constant dense<{WEIGHTS.tolist()}> : tensor<3x2xf32>
  %y = stablehlo.dot %x, %w : (tensor<?x3xf32>, tensor<3x2xf32>) -> tensor<?x2xf32>
  return %y : tensor<?x2xf32>
}}"""
ROWS = np.random.default_rng(1).normal(size=(5, 3)).astype(np.float32)
COMMAND = ("quantize", "dense.mlir", "--calibration", "rows.npz")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dense.mlir").write_text(MODEL)
    np.savez("rows.npz", x=ROWS)


def test_a_saved_profile_serves_another_batch_size_and_schema():
    text = xlapy(*COMMAND, "-o", "one.mlir", "--save-profile", "p.json").out
    assert "layers in integers: 1 of 1" in text and "for inputs f32[1,3]" in text
    choices = ("--shape", "x=5x3", "--bits", 16, "--schema", "symmetric", "-b", "cpu", "--json")
    report = xlapy(
        "quantize", "dense.mlir", "--profile", "p.json", "-o", "five.mlir", *choices
    ).json
    assert report["outputs"] == [] and report["layers"][0]["kept_in_float"] == ""
    np.testing.assert_allclose(compile(load("five.mlir"))(ROWS)[0], ROWS @ WEIGHTS, atol=1e-3)


def test_bad_input_writes_nothing():
    np.savez("nan.npz", x=ROWS * np.nan)
    assert "NaN in row 0" in refusal(*COMMAND[:3], "nan.npz", "-o", "out.mlir")
    assert "give --calibration" in refusal(*COMMAND[:2], "-o", "out.mlir")
    assert "percentile must be" in refusal(*COMMAND, "--percentile", "nan", "-o", "out.mlir")
    assert "unknown backend" in refusal(*COMMAND, "-b", "nothing", "-o", "out.mlir")
    for taken in ("dense.mlir", "rows.npz"):
        assert "a file of its own" in refusal(*COMMAND, "-o", taken)
    assert not Path("out.mlir").exists() and Path("dense.mlir").read_text() == MODEL
    assert "--bits is for calibrated" in refusal(
        *COMMAND, "--dynamic", "--bits", 16, "-o", "out.mlir"
    )
    assert "--save-profile is for" in refusal(*COMMAND, "--weights", "int4", "--save-profile", "p")


def test_groups_need_no_samples_and_keep_the_sizes_that_are_not_fixed():
    done = xlapy(*COMMAND[:2], "--dynamic", "-o", "open.xgraph")
    assert "not measured" in done.out and "for inputs f32[?,3]" in done.out and not done.err
    named = xlapy(*COMMAND, "--weights", "int8", "-o", "open.mlir", "--json")
    assert named.json["outputs"][0]["top1_agreement"] == 1 and "graph file" in named.err
    xlapy(*COMMAND[:2], "--dynamic", "--shape", "x=5x3", "-o", "fixed.mlir")
    assert "xlapy.packed_dot" in Path("fixed.mlir").read_text()
    xlapy("convert", "dense.mlir", "-o", "float.xgraph")
    for name in ("open.xgraph", "open.mlir", "fixed.mlir", "float.xgraph"):
        np.testing.assert_allclose(compile(load(name))(ROWS)[0], ROWS @ WEIGHTS, atol=0.03)
        assert load(name).signature.is_open == (name != "fixed.mlir")
