import numpy as np
import pytest

import xlapy
from xlapy.ir import F32, ops


@pytest.mark.parametrize("vector_bits", [128, 256, 512])
@pytest.mark.parametrize("run", [5, 21])
def test_a_transposed_factor_is_packed_to_a_depth_that_ends_inside_a_vector(vector_bits, run):
    random = np.random.default_rng(0)
    lhs = random.integers(9, size=(3, 20, run)).astype(np.float32)
    rhs = random.integers(9, size=(40, 3, run)).astype(np.float32)
    build = xlapy.Builder()
    inputs = [build.input(each.shape, F32) for each in (lhs, rhs)]
    product = build.apply(ops.DotGeneral((), (), (0, 2), (1, 2), F32), *inputs)
    compiled = xlapy.compile(build.finish(product), f"cpu:vector_bits={vector_bits}", poison=True)
    np.testing.assert_array_equal(compiled(lhs, rhs)[0], np.einsum("amk,nak->mn", lhs, rhs))
