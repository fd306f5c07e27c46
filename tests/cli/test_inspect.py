from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.cli import DEMO_MODEL, refusal, xlapy
from xlapy import compile, load
from xlapy.cli.stage_text import stage_text

pytestmark = pytest.mark.usefixtures("workspace")


def results_of(model):
    outputs = xlapy("run", model, "x.npy", "y.npy", "-b", "reference", "--json").json["outputs"]
    return [output["values"] for output in outputs]


@pytest.mark.parametrize("stage", ["graph", "optimized", "lowered", "fused"])
def test_each_graph_stage_is_a_model_with_the_same_results(stage):
    Path("stage.mlir").write_text(xlapy("inspect", "model.mlir", "--stage", stage).out)
    np.testing.assert_allclose(results_of("stage.mlir"), results_of("model.mlir"), rtol=1e-6)


@pytest.mark.parametrize(
    ("stage", "mark"),
    [("instructions", "@out"), ("memory", "arena:"), ("llvm", "define "), ("assembly", "text")],
)
def test_the_lower_stages(stage, mark):
    assert mark in xlapy("inspect", "model.mlir", "--stage", stage, "--json").json["text"]


def test_the_memory_table_fits_its_arena():
    lines = xlapy("inspect", DEMO_MODEL, "--stage", "memory").out.splitlines()
    arena = int(lines[3].split()[1].replace(",", ""))
    rows = [list(map(int, line.split()[2:6])) for line in lines if line.startswith("%")]
    assert len(rows) > 2
    assert all(offset + size <= arena and first <= last for offset, size, first, last in rows)


def test_placement_says_what_fell_back_and_where(plugins):
    command = ("inspect", "model.mlir", "-b", "noexp")
    assert "model.mlir:6:" in xlapy(*command).out
    report = xlapy(*command, "--json").json
    assert "exponential" in [note["op"] for note in report["fallbacks"]]
    assert "cpu" in [placement["backend"] for placement in report["placements"]]


def test_a_stage_of_one_partition_or_of_all(plugins):
    command = ("inspect", DEMO_MODEL, "-b", "noexp", "--stage", "instructions")
    whole, first = xlapy(*command).out, xlapy(*command, "--partition", 0).out
    assert whole.startswith(f"// partition 0, on noexp\n{first}\n// partition 1, on cpu\n")
    assert "no partition 9" in refusal(*command, "--partition", 9)


def test_missing_ops_are_ranked(plugins):
    command = ("inspect", DEMO_MODEL, "-b", "noexp", "--missing")
    ranking = xlapy(*command, "--json").json["missing"]
    fates = [(entry["op"], entry["falls_back"]) for entry in ranking[:2]]
    assert fates == [("softmax", True), ("convolution", False)]
    assert "falls back (needs exponential on f32)" in xlapy(*command).out
    assert "takes every op" in xlapy("inspect", DEMO_MODEL, "-b", "reference", "--missing").out


def test_open_dimensions_come_from_a_shape_or_a_file():
    assert "--shape x=SIZES" in refusal("inspect", "open.mlir")
    assert "7x3xf32" in xlapy("inspect", "open.mlir", "--shape", "x=7,3", "-s", "graph").out
    assert "2x3xf32" in xlapy("inspect", "open.mlir", "x.npy", "-s", "graph").out


def test_passes_are_dumped_and_disabled():
    def dumped(folder, *options):
        xlapy("inspect", "model.mlir", "--dump-passes", folder, *options)
        return sorted(Path(folder).iterdir())

    files = dumped("all")
    assert files[0].name == "001-inline.mlir"
    assert any("fuse" in file.name for file in files)
    assert not any("fuse" in file.name for file in dumped("some", "--disable-pass", "fuse"))
    np.testing.assert_allclose(results_of(files[-1]), results_of("model.mlir"), rtol=1e-6)
    assert "already holds a dump" in refusal("inspect", "model.mlir", "--dump-passes", "all")
    assert "cannot write in x.npy" in refusal("inspect", "model.mlir", "--dump-passes", "x.npy")


def test_a_stage_that_the_backend_lacks():
    assert "did you mean 'llvm'" in refusal("inspect", "model.mlir", "-s", "lvm")
    assert "no memory stage" in refusal("inspect", "model.mlir", "-s", "memory", "-b", "reference")
    assert "not both" in refusal("inspect", "model.mlir", "-s", "graph", "--missing")


def test_convert_keeps_the_results_and_the_names():
    xlapy("convert", "model.mlir", "-o", "plain.mlir")
    assert Path("plain.mlir").read_text() == xlapy("convert", "model.mlir").out
    assert results_of("plain.mlir") == results_of("model.mlir")
    xlapy("run", "plain.mlir", "y=y.npy", "x=x.npy", "-b", "reference")


def test_convert_specialises_and_optimises():
    assert "5x3xf32" in xlapy("convert", "open.mlir", "--shape", "x=5x3").out
    assert "@relu" in xlapy("convert", DEMO_MODEL).out
    assert "@relu" not in xlapy("convert", DEMO_MODEL, "--optimize").out


def test_convert_never_replaces_its_model():
    assert "the command reads" in refusal("convert", "model.mlir", "-o", "./model.mlir")


def test_weights_are_left_out_for_a_terminal():
    stages = compile(load(DEMO_MODEL), lazy=True).stages()
    brief, whole = (stage_text(stages, "graph", None, elide) for elide in (True, False))
    assert brief.count("\n") == whole.count("\n")
    assert len(brief) < len(whole) - 10_000


def test_convert_from_onnx_with_an_input_that_decides_a_shape(workspace):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        main (float[N, 3] x, int64[2] shape) => (float[A, B] y) { y = Reshape(x, shape) }"""
    onnx.save(onnx.parser.parse_model(text), "reshape.onnx")
    np.save("shape.npy", np.int64([3, 2]))
    for command in ("convert", "bench", "diff"):
        assert "(shape) decides a shape" in refusal(command, "reshape.onnx", "x.npy")
    xlapy("convert", "reshape.onnx", "x.npy", "shape.npy", "-o", "reshape.mlir")
    xlapy("run", "reshape.mlir", "x=x.npy", "-o", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), workspace[0].reshape(3, 2))
