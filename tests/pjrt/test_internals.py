import jax
import pytest
from jax._src import xla_bridge

from xlapy_jax import internals


def test_a_private_name_that_another_jax_lacks_gives_both_versions(monkeypatch):
    monkeypatch.delattr(xla_bridge, "register_backend_factory")
    monkeypatch.setattr(jax, "__version__", "9.0.0")
    with pytest.raises(RuntimeError, match=r"tested with JAX 0\.\d+.*this is 9\.0\.0"):
        internals.register_platform("xlapy_cpu", print)
