from ctypes import c_int64

import jax
import pytest
from jax._src import xla_bridge

from xlapy.importers.stablehlo.catalog import STABLEHLO_VERSION
from xlapy.pjrt import calls
from xlapy_jax import internals


def test_a_private_name_that_another_jax_lacks_gives_both_versions(monkeypatch):
    monkeypatch.delattr(xla_bridge, "register_backend_factory")
    monkeypatch.setattr(jax, "__version__", "9.0.0")
    with pytest.raises(RuntimeError, match=r"tested with JAX 0\.\d+.*this is 9\.0\.0"):
        internals.register_platform("xlapy_cpu", print)


def test_the_platform_asks_for_no_newer_stablehlo_than_xlapy_reads(device, monkeypatch):
    assert tuple(device.client.stablehlo_current_version) <= STABLEHLO_VERSION
    monkeypatch.setattr(calls.stablehlo, "get_current_version", lambda: "9.0.0")
    attribute = calls._plugin_attributes.__wrapped__()
    assert tuple(calls._read(c_int64, attribute.int64_value, 3)) == STABLEHLO_VERSION
