import ml_dtypes
import numpy as np
import pytest

import xlapy
from tests.support.programs import assert_same_bits
from xlapy.ir import Builder, TensorType, evaluate, ops
from xlapy.passes import lower


def awkward_rows(dtype, length):
    """Many ties, a row of nothing but the lowest value, and the best values in the last block."""
    rng, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    rows = rng.integers(0, 256, (4, length * size), np.uint8).view(dtype)
    rows[1] = rng.integers(0, 3, length)
    lowest_float = np.array(-1, f"i{size}").view(dtype)
    rows[2] = np.iinfo(dtype).min if np.issubdtype(dtype, np.integer) else lowest_float
    rows[3] = np.arange(length) >= length - 2
    return rows


def top_k(rows, k):
    return Builder.trace([TensorType.of(rows)], lambda b, x: b.apply_all(ops.TopK(k), x))


@pytest.mark.parametrize(("length", "k"), [(256, 1), (1283, 5), (333, 40), (1283, 9), (1300, 600)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16, np.int8, np.uint32])
def test_long_rows_keep_their_order_of_ties(dtype, length, k):
    rows = awkward_rows(dtype, length)
    function = top_k(rows, k)
    lowered = lower(function, lambda node: not isinstance(node.op, ops.TopK))
    sorted_sizes = [n.type.shape[1] for n in lowered.nodes if isinstance(n.op, ops.Sort)]
    assert sum(sorted_sizes) <= k
    assert_same_bits(evaluate(lowered, [rows]), evaluate(function, [rows]))


@pytest.mark.parametrize("k", [5, 12])
@pytest.mark.parametrize("backend", ["cpu", "npu"])
def test_a_long_row_on_a_backend(backend, k):
    rows = awkward_rows(np.float32, 1283)
    function = top_k(rows, k)
    actual = xlapy.compile(function, backend, fallback=False)(rows)
    assert_same_bits(actual, evaluate(function, [rows]))
