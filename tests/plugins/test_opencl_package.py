"""What holds of `opencl` with no pyopencl."""

import sys

import pytest

import xlapy
from tests.support.cli import REPOSITORY
from xlapy.backend import BackendUnavailableError


def test_the_plugin_is_at_most_400_lines():
    files = (REPOSITORY / "plugins/xlapy_opencl").glob("*.py")
    assert 0 < sum(len(path.read_text().splitlines()) for path in files) <= 400


def test_with_no_pyopencl_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    monkeypatch.delitem(sys.modules, "xlapy_opencl.devices", raising=False)
    (status,) = [each.status for each in xlapy.backends() if each.name == "opencl"]
    assert status == "unavailable: pyopencl is not installed; run: pip install 'xlapy[opencl]'"
    build = xlapy.Builder()
    with pytest.raises(BackendUnavailableError, match=r"xlapy\[opencl\]"):
        xlapy.compile(build.module(build.negate(build.input((), "int32"))), "opencl")
