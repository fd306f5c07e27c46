import pytest

from tests.support.cli import refusal, xlapy

OPEN_MODEL = """
func.func @main(%x: tensor<?x3xf32> loc("x")) -> tensor<?x3xf32> {
  %y = stablehlo.tanh %x : tensor<?x3xf32>
  return %y : tensor<?x3xf32>
}
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.mlir").write_text(OPEN_MODEL)
    return "aot", "model.mlir", "--shape", "x=2x3", "-o", "out/bundle"


def test_it_writes_a_bundle(command, tmp_path):
    report = xlapy(*command, "--name", "kws", "--target", "thumbv7em-none-eabihf", "--json").json
    names = {path.name for path in (tmp_path / "out/bundle").iterdir()}
    assert names == {"kws.o", "kws.h", "kws.weights.bin", "kws.manifest.json", "main.c"}
    described = {"name": "x", "type": "f32", "shape": [2, 3], "offset": 0, "bytes": 24}
    assert report["manifest"]["inputs"] == [described]
    assert "#define KWS_OUTPUT_0_SHAPE {2, 3}" in (tmp_path / "out/bundle/kws.h").read_text()


def test_the_example_is_replaced_only_while_unedited(command, tmp_path):
    example = tmp_path / "out/bundle/main.c"
    xlapy(*command, "--name", "first")
    xlapy(*command, "--name", "second")
    assert "second.h" in example.read_text()
    example.write_text(edited := example.read_text() + "/* mine */\n")
    assert "kept your own" in xlapy(*command).err
    assert example.read_text() == edited


def test_a_backend_brings_its_own_target(command):
    manifest = xlapy(*command, "--backend", "dsp", "--json").json["manifest"]
    assert (manifest["target"]["cpu"], manifest["alignment"]) == ("hexagonv66", 128)


def test_buckets_threads_and_state(command):
    sized = "aot", "model.mlir", "--bucket", "x:0=2,8", "-o", "out"
    done = xlapy(*sized, "--threads", "2", "--donate", "x=0")
    assert "state: x becomes output 0" in done.out
    manifest = xlapy(*sized, "--json").json["manifest"]
    assert manifest["capacities"][-2:] == [[[2, 3]], [[8, 3]]]
    assert "cannot ship several capacities" in refusal(*sized, "--backend", "npu")


def test_a_backend_with_no_bundles_says_what_it_wrote_and_lacks(command):
    done = xlapy(*command, "--backend", "npu")
    assert "net.bin is its serialised executable" in done.err and "driver table" in done.err


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--name", "../net"], "not a C identifier"),
        (["--target", "riscv46-linux-gnu"], "riscv64-unknown-linux-gnu"),
        (["-o", "model.mlir/bundle"], "is not a folder"),
        (["--bucket", "x:0=4"], "--shape or --bucket"),
        (["--threads", "0"], "threads must be from 1"),
        (["--donate", "x=y"], "no output has it"),
        (["--backend", "reference", "--threads", "2"], "cannot ship a thread pool"),
        (["--backend", "reference", "--target", "aarch64-linux-gnu"], "another machine"),
    ],
)
def test_bad_input_writes_nothing(command, more, message, tmp_path):
    assert message in refusal(*command, *more)
    assert [path.name for path in tmp_path.iterdir()] == ["model.mlir"]
