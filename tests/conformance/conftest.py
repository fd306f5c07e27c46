import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLUGINS = """[xlapy]
faulty = tests.support.faulty_backends
strict = tests.support.strict_device
board = tests.support.strict_boards
misbundled = tests.support.faulty_bundles
"""


@pytest.fixture
def faulty_plugin(tmp_path, monkeypatch):
    """Installs the test backends for this test and its subprocesses, in an empty folder."""
    record = tmp_path / "site" / "faulty-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(PLUGINS)
    monkeypatch.syspath_prepend(record.parent)
    monkeypatch.setenv("PYTHONPATH", f"{record.parent}{os.pathsep}{ROOT}", prepend=os.pathsep)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def conform(faulty_plugin):
    """Runs `xlapy conform`, and gives the finished process with its JSON report as `report`."""

    def run(*arguments):
        report = Path("report.json")
        report.unlink(missing_ok=True)
        command = [sys.executable, "-c", "from xlapy.cli import main; main()", "conform"]
        command += ["-n1", "--json", str(report), *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        done.report = json.loads(report.read_text()) if report.exists() else None
        return done

    return run
