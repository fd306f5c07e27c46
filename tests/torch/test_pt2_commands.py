"""Every command takes a `.pt2` file, with its names and its open sizes."""

import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import xlapy
from tests.cli.conftest import plugins  # noqa: F401
from tests.support import cli, serving

pytestmark = pytest.mark.integration

CPU = ("--backend", "cpu:threads=1")
X = np.random.default_rng(0).standard_normal((5, 64), np.float32)


class Squash(nn.Module):
    def forward(self, x):
        return x.exp() / 4


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.squash = nn.Linear(64, 64), Squash()

    def forward(self, features):
        return {"scores": self.squash(self.dense(features))}


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return Classifier().requires_grad_(False)


@pytest.fixture(scope="module")
def file(module, tmp_path_factory):
    program = export(module, (torch.tensor(X),), dynamic_shapes=({0: Dim("rows", max=100)},))
    torch.export.save(program, path := tmp_path_factory.mktemp("file") / "model.pt2")
    return path


@pytest.fixture(autouse=True)
def _workspace(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(file, "model.pt2")
    np.savez("inputs.npz", features=X)


@pytest.fixture
def check(module):
    def check(scores, tolerance=1e-5):
        expected = module(torch.tensor(X[: len(scores)]))["scores"]
        np.testing.assert_allclose(np.asarray(scores), expected, rtol=tolerance)

    return check


def test_run_inspect_and_bench(check):
    cli.xlapy("run", "model.pt2", "inputs.npz", *CPU, "-o", "out.npz")
    check(np.load("out.npz")["scores"])
    report = cli.xlapy("inspect", "model.pt2", "--shape", "features=2x64", *CPU, "--json").json
    assert report["signature"] == "(features: f32[?,64]) -> (f32[?,64])"
    assert cli.xlapy("bench", "model.pt2", "inputs.npz", *CPU, "--seconds", "0.01", "--json").json
    assert "from 0 to 100" in cli.refusal("inspect", "model.pt2", "--shape", "features=101x64")


@pytest.mark.parametrize(
    ("command", "options", "result", "tolerance"),
    [
        ("compile", ("--bucket", "features:0=8", *CPU), "model.xlapy", 1e-5),
        ("convert", (), "model.xgraph", 1e-5),
        ("quantize", ("--dynamic",), "model.xgraph", 0.05),
    ],
)
def test_files_that_are_made_of_it_keep_its_open_size(check, command, options, result, tolerance):
    cli.xlapy(command, "model.pt2", *options, "-o", result)
    Path("model.pt2").unlink()
    compiled = xlapy.compile(xlapy.load(result), "cpu:threads=1")
    assert compiled.signature.output_names == ("scores",)
    for rows in (5, 1):
        check(*compiled(features=X[:rows]), tolerance)


def test_quantize_with_samples(check):
    cli.xlapy(
        "quantize",
        "model.pt2",
        "--calibration",
        "inputs.npz",
        "--shape",
        "features=5x64",
        "-o",
        "int8.mlir",
    )
    assert "i8" in Path("int8.mlir").read_text()
    check(*xlapy.compile(xlapy.load("int8.mlir"), "reference")(X), 0.2)


def test_aot():
    cli.xlapy("aot", "model.pt2", "--shape", "features=2x64", "-o", "bundle")
    header = Path("bundle/net.h").read_text()
    assert "features" in header and "scores" in header


@pytest.mark.usefixtures("plugins")
def test_diff_names_the_module_and_the_line():
    report = cli.xlapy("diff", "model.pt2", "inputs.npz", "--backend", "badexp", status=1).out
    line = inspect.getsourcelines(Squash.forward)[1] + 1
    assert f"{__file__}:{line} (squash)" in report


def test_a_model_repository_serves_it(check, tmp_path):
    serving.publish(tmp_path / "models", 1, Path("model.pt2").read_bytes(), "Model.PT2")
    with serving.serve(model_base_path=tmp_path / "models") as client:
        serving.eventually(client.serving)
        for rows in (5, 1):
            check(client.predict_rpc({"name": "default"}, features=X[:rows])[1]["scores"])
        status, reply = client.rest("default:predict", {"instances": [[0] * 64] * 101})
        assert status == 400 and "from 0 to 100" in reply["error"]
