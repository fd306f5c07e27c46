import sys

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import xlapy
from tests.support.cli import shell

WITH_PYTORCH = """
import ml_dtypes, numpy as np, torch, xlapy

for theirs, ours in {
    torch.bfloat16: ml_dtypes.bfloat16,
    torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn,
    torch.float8_e5m2: ml_dtypes.float8_e5m2,
    torch.float32: np.float32,
}.items():
    build = xlapy.Builder()
    run = xlapy.compile(build.module(build.negate(build.input((2, 2), ours))))
    x = torch.tensor([[1, 2], [3, 4]]).to(theirs).T
    for given in (x, x.clone().requires_grad_(), torch.nn.Parameter(x)):
        y = torch.from_dlpack(run(given)[0])
        assert (y.dtype, y.tolist()) == (theirs, [[-1, -3], [-2, -4]])
"""


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("backend", ["cpu", "npu"])
def test_bf16_goes_in_and_out(backend):
    build = xlapy.Builder()
    module = build.module(build.negate(build.input((3,), ml_dtypes.bfloat16)))
    (y,) = xlapy.compile(module, backend)(OnlyDLPack(jnp.array([1, 2, 1e30], jnp.bfloat16)))
    expected = -np.array([1, 2, 1e30], ml_dtypes.bfloat16)
    np.testing.assert_array_equal(np.asarray(jnp.from_dlpack(y)), expected, strict=True)


@pytest.mark.integration
def test_pytorchs_narrow_and_tracked_tensors_go_in_and_out():
    shell(sys.executable, "-c", WITH_PYTORCH)
