import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import DEMO_MODEL, refusal, shell, xlapy
from xlapy.cli.entry import COMMANDS

XLAPY = [sys.executable, "-m", "xlapy"]

ENDLESS_LOOP = """
func.func @main(%x: tensor<i32>) -> tensor<i32> {
  %y = stablehlo.while(%i = %x) : tensor<i32> cond {
    %go = stablehlo.compare GE, %i, %x : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %same = stablehlo.abs %i : tensor<i32>
    stablehlo.return %same : tensor<i32>
  }
  return %y : tensor<i32>
}
"""


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_listed_and_has_an_example(command):
    assert f"  {command} " in xlapy("--help").out
    assert f"xlapy {command}" in xlapy(command, "--help").out.partition("Example")[2]


def test_misspellings_get_the_nearest_name(workspace):
    assert "did you mean 'inspect'" in refusal("inspekt")
    assert "--backend" in refusal("run", "model.mlir", "--bakend", "cpu")
    assert "did you mean 'cpu'" in refusal("run", "model.mlir", "--random", "-b", "cpuu")
    assert "did you mean 'threads'" in refusal("bench", "model.mlir", "-b", "cpu:thread=1")
    assert "'fuse'" in refusal("inspect", "model.mlir", "--disable-pass", "fuze")


@pytest.mark.parametrize("command", ["run", "convert", "inspect", "bench", "diff"])
def test_a_bad_model_is_named(workspace, command):
    assert "[/red]absent.mlir: No such file" in refusal(command, "[/red]absent.mlir")
    Path("bad.mlir").write_text("func.func @main() {\n  %x = stablehlo.add ?\n}")
    assert "bad.mlir:2:" in refusal(command, "bad.mlir")
    assert "x.npy" in refusal(command, "x.npy")


def test_commands_are_imported_lazily():
    script = "import sys, xlapy.cli; assert not {'llvmlite', 'rich', 'jax'} & set(sys.modules)"
    shell(sys.executable, "-c", script)


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*XLAPY, "convert", DEMO_MODEL], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_reported_once():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*XLAPY, "convert", DEMO_MODEL], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (2, b"error: [Errno 28] No space left on device\n")


def test_a_name_that_is_not_utf_8(tmp_path):
    name = "caf\udce9"
    (tmp_path / name).mkdir()
    command = [*XLAPY, "new-backend", "acme", "--directory", name]
    assert "xlapy-acme" in shell(*command, cwd=tmp_path, PYTHONIOENCODING="utf-8:strict").out


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_ctrl_c_on_a_terminal_ends_an_endless_model(tmp_path, backend):
    (tmp_path / "loop.mlir").write_text(ENDLESS_LOOP)
    screen, terminal = os.openpty()
    process = subprocess.Popen(
        [*XLAPY, "run", "loop.mlir", "--random", "-b", backend],
        cwd=tmp_path,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    try:
        shown = b""
        # By the third frame of the spinner, the model is surely running.
        while shown.count(b"running on") < 3:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == 130
        rest = os.read(screen, 1 << 16)
    finally:
        process.kill()
        os.close(screen)
    assert b"interrupted" in rest
    assert b"Traceback" not in rest
    assert b"\x1b[?25h" in rest, "the cursor stays hidden"
