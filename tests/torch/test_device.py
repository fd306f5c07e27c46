"""The device "xlapy". Registering it changes PyTorch for good, so its tests have a process."""

import sys
from pathlib import Path

import pytest

from tests.support.cli import REPOSITORY, shell

pytestmark = pytest.mark.integration


def test_importing_torch_imports_nothing_of_ours():
    script = """
import sys, torch
assert not [name for name in sys.modules if name.startswith("xlapy")]
import xlapy_torch
assert not hasattr(torch, "xlapy")
"""
    shell(sys.executable, "-c", script)


def test_the_device():
    files = sorted(Path(__file__).with_name("device").glob("*_cases.py"))
    shell(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, cwd=REPOSITORY)
