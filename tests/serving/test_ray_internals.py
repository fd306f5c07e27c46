"""Ray is a stub with only a version, so no cluster can start."""

import os
import sys
from types import SimpleNamespace

import pytest

from xlapy import XlapyError
from xlapy.serving import ray_internals


@pytest.fixture
def ray(monkeypatch):
    for name in [each for each in sys.modules if each.startswith("ray.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "ray", stub := SimpleNamespace())
    return stub


@pytest.mark.parametrize("version", ["2.60.0", "2.62.0", "2.610.0", "3.0.0.dev0"])
def test_an_unknown_ray_starts_no_local_cluster(ray, version):
    ray.__version__, before = version, dict(os.environ)
    with pytest.raises(XlapyError, match=f"this is {version}.*leave loopback.*--ray_address"):
        ray_internals.local_cluster([{}]).__enter__()
    assert os.environ == before


def test_a_replica_that_cannot_be_kept_on_loopback_does_not_start(ray, monkeypatch):
    ray.__version__ = "9.0.0"
    util = SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1")
    monkeypatch.setitem(sys.modules, "ray.util", util)
    with pytest.raises(XlapyError, match=r"cannot keep the replica on loopback.*this is 9\.0\.0"):
        ray_internals.keep_replica_to_loopback()
