"""The shipped backends and the released scaffolds, as a fixture."""

import pytest

from tests.support.released import PLUGINS, old_backend

SHIPPED = ["cpu", "reference", "npu", "cuda:mode=emulate", "dsp:mode=functional"]


@pytest.fixture(name="backend", params=[*SHIPPED, "old_python", "old_graph", "old_llvm"])
def every_backend(request, monkeypatch):
    monkeypatch.syspath_prepend(PLUGINS)
    return request.param if request.param in SHIPPED else old_backend(request.param)
