"""The XNNPACK example, a separate package on the graph route."""

import importlib
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import xlapy
from benchmarks.vision_models import mobilenet_v2
from tests.support.cli import REPOSITORY, shell
from tests.support.pages import code_blocks
from tests.support.texts import FULL, main_of
from xlapy.ir import F32, evaluate, ops
from xlapy.text import print_module

pytestmark = pytest.mark.integration

PACKAGE = REPOSITORY / "examples/xlapy-xnnpack"
RANDOM = np.random.default_rng(0)


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.syspath_prepend(PACKAGE)
    found = importlib.import_module("xlapy_xnnpack").xlapy_backend()
    if (reason := found.unavailable_reason()) and not os.environ.get("CI"):
        pytest.skip(reason)
    return found


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def test_it_is_at_most_500_lines():
    assert sum(path.read_text().count("\n") for path in PACKAGE.rglob("*.py")) <= 500


def test_mobilenet_has_every_convolution_in_xnnpack(backend, tmp_path):
    message, image = mobilenet_v2(), normal(1, 3, 224, 224)
    (tmp_path / "m.onnx").write_bytes(message.SerializeToString())
    run = xlapy.compile(xlapy.load(tmp_path / "m.onnx"), backend)
    peer = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (expected,) = peer.run(None, {peer.get_inputs()[0].name: image})
    np.testing.assert_allclose(run(image)[0], expected, atol=1e-4)
    convolutions = sum(node.op_type == "Conv" for node in message.graph.node)
    assert max(each.ops.get("layer", 0) for each in run.report.placements) == convolutions
    assert "convolution" not in {each.op for each in run.report.fallbacks}


@pytest.mark.parametrize(("groups", "outputs"), [(1, 5), (2, 6), (4, 4), (4, 8)])
def test_a_convolution_its_bias_and_its_clamp_are_one_layer(groups, outputs, backend, tmp_path):
    build, axes, image = xlapy.Builder(), (0, 1, 2, 3), normal(2, 4, 9, 7)
    window = (2, 1), (1, 0), (2, 1), (1, 1), (1, 2), (False, False)
    op = ops.Convolution(*window, axes, axes, axes, groups, 1, F32)
    weights = build.constant(normal(outputs, 4 // groups, 3, 2))
    plain = build.apply(op, build.input(image.shape, F32), weights)
    bias = build.broadcast_in_dim(build.constant(normal(outputs)), plain.shape, (1,))
    model = build.finish(build.minimum(build.maximum(build.add(plain, bias), -1), 2))
    xlapy.compile(model, backend).save(tmp_path / "m.xlapy")
    run = xlapy.compile(xlapy.load(tmp_path / "m.xlapy"), backend)
    np.testing.assert_allclose(run(image)[0], evaluate(model, [image])[0], atol=1e-5)
    assert [x.ops for x in run.report.placements if x.backend == "xnnpack"] == [{"layer": 1}]
    claimed = xlapy.compile(model, backend, lazy=True).stages().lowered
    assert main_of(print_module(claimed)) == claimed  # So a reproducer holds the vendor's op.


def test_the_guides_wheel_carries_the_library(backend, tmp_path):
    project = shutil.copytree(PACKAGE, tmp_path / "project")
    blocks = {x.language: x.text for x in code_blocks(REPOSITORY / "docs/graph-route.md")}
    start = (project / "pyproject.toml").read_text().partition("[tool.hatch")[0]
    (project / "pyproject.toml").write_text(start + blocks["toml"].replace("acme", "xnnpack"))
    (project / "hatch_build.py").write_text(blocks["text"])
    (project / ".gitignore").write_text("*.so\n")
    (project / "xlapy_xnnpack/lib").mkdir()
    (loaded,) = {x for x in Path("/proc/self/maps").read_text().split() if "libXNNPACK" in x}
    shutil.copy(loaded, project / "xlapy_xnnpack/lib/libXNNPACK.so")

    pip = sys.executable, "-m", "pip", "-q"
    shell(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, project)
    (wheel,) = tmp_path.glob("*-py3-none-linux_*.whl")
    shell(*pip, "install", "--no-deps", "--target", tmp_path / "site", wheel)
    script = "import xlapy_xnnpack; print(xlapy_xnnpack.library.load())"
    said = shell(sys.executable, "-c", script, PYTHONPATH=tmp_path / "site").out
    assert str(tmp_path / "site/xlapy_xnnpack/lib/libXNNPACK.so") in said


def test_it_passes_the_kit_which_finds_a_fault_in_its_convolution(backend, tmp_path):
    pip = sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"
    shell(*pip, "--target", tmp_path / "site", PACKAGE)
    command = sys.executable, "-m", "xlapy", "conform", "xnnpack", "-n", 1, "--lease", "lease"
    sample = () if FULL else ("-k", "layer-f32 or add-f32 or sqrt-f32")
    shell(*command, *sample, cwd=tmp_path, PYTHONPATH=tmp_path / "site")

    source = tmp_path / "site/xlapy_xnnpack/subgraph.py"
    source.write_text(source.read_text().replace("= top, right, bottom", "= bottom, right, top"))
    with pytest.raises(AssertionError, match=r"convolution\S*-f32-wrong"):
        shell(*command, "-k", "layer-f32", cwd=tmp_path, PYTHONPATH=tmp_path / "site")
