"""For the device's tests, which `test_device.py` runs. Importing this registers the device."""

import contextlib

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import xlapy_torch

BACKEND = "cpu:threads=1"


@pytest.fixture(autouse=True)
def on_device():
    xlapy_torch.use(BACKEND, fallback=False)
    torch.manual_seed(0)
    yield
    torch.xlapy.synchronize()


def on_cpu(nested):
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), nested)


def agree(function, **tolerances):
    """`function(device)` gives the same on both devices."""
    results = []
    for device in ("cpu", "xlapy"):
        torch.manual_seed(0)
        results.append(function(device))
    assert_close(on_cpu(results[1]), on_cpu(results[0]), equal_nan=True, **tolerances)


def noise(*shape, device):
    return torch.randn(shape).to(device)


@contextlib.contextmanager
def compiles(at_most):
    torch.xlapy.synchronize()
    before = xlapy_torch.compilations()
    yield
    torch.xlapy.synchronize()
    assert xlapy_torch.compilations() - before <= at_most
