"""The kit on the backends that ship with xlapy: all of `quick` on cpu, a sample on the others."""

import json
import os
import sys

import pytest

from tests.support.cli import REPOSITORY, shell
from tools.conformance_matrix import as_markdown

pytestmark = pytest.mark.integration

FULL = os.environ.get("XLAPY_FULL") == "1"


def conform(backend, folder, *options):
    report = folder / "report.json"
    command = ("conform", backend, "-n", 1, "--timeout", 300, "--json", report, *options)
    shell(sys.executable, "-m", "xlapy", *command, cwd=folder)
    return json.loads(report.read_text())


def test_cpu_passes_as_the_readme_shows(tmp_path):
    report = conform("cpu", tmp_path)
    assert report["passed"]
    assert not report["not_run"]
    advice = "regenerate it with tools/conformance_matrix.py"
    assert as_markdown(report) in (REPOSITORY / "README.md").read_text("utf-8"), advice


@pytest.mark.parametrize("backend", ["reference", "cuda:mode=emulate", "dsp", "npu"])
def test_each_other_backend_passes(backend, tmp_path):
    options = ("--profile", "full") if FULL else ("--time-limit", 30)
    assert conform(backend, tmp_path, *options)["passed"]
