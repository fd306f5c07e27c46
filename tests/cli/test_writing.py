"""What the commands write, and what they must leave alone."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.cli import refusal, xlapy
from xlapy import load

pytestmark = pytest.mark.usefixtures("workspace")

SUM = """
<ir_version: 8, opset_import: ["": 18]>
g (int64[1] axis, float[2, 2] x) => (float[2] total, float[2, 2] scaled)
<float[2, 2] w = {1, 1, 1, 1}> { total = ReduceSum<keepdims = 0>(x, axis)  scaled = Mul(x, w) }
"""


@pytest.fixture
def model():
    message = onnx.parser.parse_model(SUM)
    message.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones((2, 2), "f4"), "w"))
    onnx.save(message, "m.onnx", save_as_external_data=True, location="w.npz", size_threshold=0)
    np.savez("data.npz", axis=np.array([0]), x=np.array([[1, 2], [3, 4]], np.float32))
    return "m.onnx"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused_with_nothing_changed(*command):
    before, message = contents(), refusal(*command)
    assert contents() == before
    return message


@pytest.mark.parametrize("command", [["convert"], ["quantize", "--calibration"]], ids=str)
def test_an_input_that_is_compiled_in_is_no_input_of_the_file(model, command):
    done = xlapy(command[0], model, *command[1:], "data.npz", "-o", "fixed.mlir")
    assert "input 0 (axis) decides a shape" in done.err
    assert [each.name for each in load("fixed.mlir").signature.inputs] == ["x"]
    assert "no such input" in refusal("run", "fixed.mlir", "data.npz")
    total, _ = xlapy("run", "fixed.mlir", "data.npz:x", "--json").json["outputs"]
    np.testing.assert_allclose(total["values"], [4, 6], atol=0.05)


def test_a_bundle_has_the_models_names_and_no_static_input(model):
    command = "aot", model, "data.npz", "-o", "out"
    manifest = xlapy(*command, "--donate", "1", "--json").json["manifest"]
    (x,), (total, scaled) = manifest["inputs"], manifest["outputs"]
    assert (x["name"], total["name"], scaled["name"]) == ("x", "total", "scaled")
    assert scaled["offset"] == x["offset"]
    assert '#define NET_OUTPUT_1_NAME "scaled"' in Path("out/net.h").read_text()
    assert "compiled in" in refusal(*command, "--donate", "axis")


def test_a_bundle_names_the_members_of_tuples():
    pair = "tuple<tensor<f32>, tensor<i32>>"
    Path("t.mlir").write_text(
        f'func.func @main(%a: {pair} loc("a")) -> ({pair} {{xlapy.name = "b"}}) '
        f"{{ return %a : {pair} }}"
    )
    manifest = xlapy("aot", "t.mlir", "-o", "out", "--json").json["manifest"]
    names = [each["name"] for each in manifest["inputs"] + manifest["outputs"]]
    assert names == ["a.0", "a.1", "b.0", "b.1"]


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
@pytest.mark.parametrize("victim", ["m.onnx", "w.npz", "data.npz"])
def test_no_command_writes_over_what_it_reads(model, victim, link):
    if link:
        link(victim, victim := "alias.npz")
    for command in (
        ["run", model, "data.npz", "-o"],
        ["run", model, "x=data.npz:x", "data.npz:axis", "--trace"],
        ["convert", model, "data.npz", "-o"],
        ["compile", model, "data.npz", "-o"],
        ["quantize", model, "--calibration", "data.npz", "-o"],
        ["quantize", model, "--calibration", "data.npz", "--save-profile"],
    ):
        assert "the command reads" in refused_with_nothing_changed(*command, victim)


@pytest.mark.parametrize("named", ["saved", "saved/saved_model.pb"])
def test_nor_over_any_file_of_a_saved_model(named, monkeypatch):
    monkeypatch.setattr("xlapy.importers.formats._read_saved_model", lambda *_: load("model.mlir"))
    Path("saved/assets/deep").mkdir(parents=True)
    Path("elsewhere").mkdir()
    Path("saved/variables").symlink_to("../elsewhere")
    for victim in ("saved/saved_model.pb", "saved/assets/deep/words", "elsewhere/variables.index"):
        Path(victim).write_text("mine")
        assert "reads" in refused_with_nothing_changed("convert", named, "-o", victim)
    xlapy("convert", named, "-o", "saved/new.mlir")


@pytest.mark.parametrize("report", ["--json", "--html", "--junit"])
@pytest.mark.parametrize("given", ["--known-failures", "--replay"])
def test_nor_does_a_report_of_the_kit(report, given):
    command = "conform", "cpu", given, "model.mlir", report, "./model.mlir"
    assert "the command reads" in refused_with_nothing_changed(*command)


@pytest.mark.parametrize("name", ["net.h", "net.o", "net.s", "net.manifest.json"])
def test_a_bundle_replaces_no_file_that_a_bundle_did_not_write(name):
    command = "aot", "model.mlir", "--listings", "-o"
    Path("src").mkdir()
    xlapy(*command, "earlier")
    for folder in ("src", "earlier"):
        Path(folder, name).write_text("{}")
        assert "no earlier bundle" in refused_with_nothing_changed(*command, folder)


@pytest.mark.parametrize("backend", ["cpu", "npu"])
def test_a_bundle_replaces_an_earlier_one(backend):
    for size, more in ((1, ["--listings"]), (2, []), (3, ["--listings"])):
        xlapy("aot", "open.mlir", "--shape", f"x={size}x3", "-b", backend, "-o", "out", *more)


def test_a_bundle_replaces_one_with_no_digests():
    command = "aot", "open.mlir", "--listings", "-o", "out", "--shape"
    manifest = xlapy(*command, "x=1x3", "--json").json["manifest"]
    Path("out/net.manifest.json").write_text(json.dumps(manifest))
    xlapy(*command, "x=2x3")
    assert "{2, 3}" in Path("out/net.h").read_text()


#: The last file's write stalls. With the signal masked, it is as deaf as native code.
SLOW_DISK = """
import os, signal, sys, time
from xlapy.cli import main
signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a background job.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
files, is_native = iter(range(int(sys.argv.pop(1)) - 1, -1, -1)), sys.argv.pop(1) == "True"
def fsync(_):
    if next(files) == 0:
        if is_native:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("writing", flush=True)
        time.sleep(100)
os.fsync = fsync
main()
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("files", "is_native", "number", "command"),
    [
        (1, False, signal.SIGTERM, "compile model.mlir -o m.xlapy"),
        (1, True, signal.SIGTERM, "convert model.mlir -o m.mlir"),
        (2, False, signal.SIGHUP, "run model.mlir --random -o a.npy -o b.npy"),
        (5, False, signal.SIGTERM, "aot model.mlir -o ."),
    ],
)
def test_a_signal_leaves_no_file(files, is_native, number, command):
    before = contents()
    arguments = [sys.executable, "-c", SLOW_DISK, str(files), str(is_native), *command.split()]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"writing\n"
        assert contents() != before
        process.send_signal(number)
        assert process.communicate(timeout=60)[1] == b""
    assert process.returncode in (-number, 128 + number)
    assert contents() == before
