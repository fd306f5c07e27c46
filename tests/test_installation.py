"""A vendor's first day, outside the checkout: each test fills a new environment with pip."""

import os
import re
import shutil
import sys

import pytest

from tests.support.cli import REPOSITORY, shell
from tests.support.pages import code_blocks
from tests.support.texts import FULL

pytestmark = pytest.mark.integration

#: Unless XLAPY_FULL is set, a run of the whole kit is cut down to a seeded sample.
KIT_SAMPLE = "" if FULL else "--time-limit 10 --workers 1"
ONE_CHECK = "--only op --op exponential --dtype f32 --workers 1"

_DISTRIBUTED = ("xlapy", "xlapy_jax", "xlapy_torch", "plugins", "conformance")
_CLEAN = {"PYTHONPATH": "", "PIP_NO_COMPILE": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A git repository of the working tree as it is, committed or not."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in _DISTRIBUTED:
        shutil.copytree(REPOSITORY / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, folder)
    settings = ("user.name=test", "user.email=test@example.org", "commit.gpgsign=false")
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "Test"]):
        shell(*git, *command, cwd=folder)
    return folder


class Terminal:
    """Runs commands in turn, keeping the folder and the variables as one shell would."""

    def __init__(self, home, source):
        self.folder = home / "work"
        self.folder.mkdir()
        self._saved = home / "variables.sh"
        self._saved.write_text("")
        path = f"{os.path.dirname(os.path.realpath(sys.executable))}:{os.environ['PATH']}"
        self._start = _CLEAN | {"XLAPY_SOURCE": source, "SAVED": self._saved, "PATH": path}

    def run(self, commands, status=0):
        script = f'. "$SAVED"\n{commands}\nexport -p > "$SAVED"; pwd'
        options = ("-o", "errexit", "-o", "pipefail")
        out = shell(
            "bash", *options, "-c", script, status=status, cwd=self.folder, **self._start
        ).out
        if status == 0:
            self.folder /= out.splitlines()[-1]
        return out


def apply_diff(path, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != drop) for drop in "+-")
    text = path.read_text()
    assert text.count(old) == 1, f"the diff does not fit {path}"
    path.write_text(text.replace(old, new))


def follow(page, terminal):
    """Run a page's commands and apply its diffs. Gives all that was printed."""
    shown = ""
    for block in code_blocks(REPOSITORY / page):
        if block.language == "sh":
            commands = block.text.replace("acme --html", f"acme {KIT_SAMPLE} --html")
            if not FULL:
                commands = re.sub("(conform nova( --bundle)?).*", rf"\1 {ONE_CHECK}", commands)
            shown += terminal.run(commands, status=1 if block.note == "fails" else 0)
        elif block.language == "diff":
            apply_diff(terminal.folder / block.note, block.text)
    return shown


def test_the_tutorial_from_a_wheel(checkout, tmp_path):
    shell(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, checkout)
    (wheel,) = tmp_path.glob("*.whl")
    terminal = Terminal(tmp_path, wheel)
    assert "cpu      ok" in follow("docs/tutorial.md", terminal)
    assert list(terminal.folder.glob("xlapy-findings/*.mlir"))
    assert "lowered" in (terminal.folder / "report.html").read_text()


@pytest.mark.integration("cc")
def test_the_llvm_and_device_scaffolds_from_a_git_url(checkout, tmp_path):
    terminal = Terminal(tmp_path, f"git+{checkout.as_uri()}")
    terminal.run('python3 -m venv .venv; . .venv/bin/activate; pip install "$XLAPY_SOURCE"')
    assert str(tmp_path) in terminal.run("python -c 'import xlapy; print(xlapy.__file__)'")
    assert "98.9%" in terminal.run("xlapy demo")
    terminal.run("xlapy conform cpu", status=2)  # The extra is not there yet.
    terminal.run("xlapy new-backend acme --kind llvm; pip install ./xlapy-acme")
    terminal.run("xlapy demo --backend acme --no-fallback; pytest xlapy-acme")
    assert "PASSED" in terminal.run(f"xlapy conform acme {KIT_SAMPLE}")

    shown = follow("docs/new-device.md", terminal)
    results = (
        x.text for x in code_blocks(REPOSITORY / "docs/new-device.md") if x.language == "text"
    )
    assert shown.count("PASSED") == 3
    assert [each for each in results if each not in shown] == []
