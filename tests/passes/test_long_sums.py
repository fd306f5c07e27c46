import numpy as np
import pytest

import xlapy
from xlapy.ir import F32, Builder, TensorType, ops

LONG = 1 << 21
BACKENDS = ["reference", "cpu", "cuda:mode=emulate", "dsp", "npu"]


def summing(*axes):
    return lambda b, x: b.reduce_sum(x, axes)


def run(body, arrays, backend):
    function = Builder.trace([TensorType.of(array) for array in arrays], body)
    return np.asarray(xlapy.compile(function, backend, fallback=False)(*arrays)[0])


SUMS = {
    "rows": ((3, LONG), (1,)),
    "rows of a prime length": ((2, 200_003), (1,)),
    "columns": ((100_003, 3), (0,)),
    "short columns": ((5000, 40), (0,)),
    "all axes": ((3, 700, 100), (0, 1, 2)),
    "axes apart": ((9000, 2, 30), (0, 2)),
}
DOTS = {
    "vectors": ((200_003,), (200_003,)),
    "a matrix and a vector": ((3, 1 << 16), (1 << 16,)),
    "matrices": ((9, 20_000), (20_000, 9)),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_does_not_drift(name, backend):
    shape, axes = SUMS[name]
    total = run(summing(*axes), [np.full(shape, 0.1, np.float32)], backend)
    np.testing.assert_allclose(total / (np.prod(shape) / total.size), 0.1, rtol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", DOTS)
def test_a_long_dot_does_not_drift(name, backend):
    lhs, rhs = DOTS[name]
    factors = [np.full(lhs, 0.1, np.float32), np.ones(rhs, np.float32)]
    np.testing.assert_allclose(run(Builder.matmul, factors, backend) / rhs[0], 0.1, rtol=1e-5)


def test_a_large_window_does_not_drift():
    add = Builder.trace([TensorType((), F32)] * 2, Builder.add)
    pool = ops.ReduceWindow((300, 300, 1), (300, 300, 1), *[(1, 1, 1)] * 2, *[(0, 0, 0)] * 2, add)
    tenths = np.full((300, 600, 2), 0.1, np.float32)
    total = run(lambda b, x: b.apply(pool, x, b.constant(0, F32)), [tenths], "cpu")
    np.testing.assert_allclose(total / 300**2, 0.1, rtol=1e-5)


def test_the_pieces_cover_every_term_once():
    rng = np.random.default_rng(0)
    lhs, rhs = (rng.integers(-3, 4, s).astype(np.float32) for s in ((71, 2, 3, 83), (83, 5, 71, 2)))
    dot = ops.DotGeneral((1,), (3,), (3, 0), (0, 2), F32)
    product = run(lambda b, x, y: b.apply(dot, x, y), [lhs, rhs], "cpu")
    np.testing.assert_array_equal(product, np.einsum("ibmj,jnib->bmn", lhs, rhs))
    terms = rng.integers(-3, 4, (3, 2, 1031, 2)).astype(np.float32)
    total = run(lambda b, x: b.reduce(ops.Add(), x, 5, (0, 2)), [terms], "cpu")
    np.testing.assert_array_equal(total, terms.sum((0, 2)) + 5)


@pytest.mark.parametrize("body", [summing(1), lambda b, x: b.matmul(x, b.transpose(x, (1, 0)))])
def test_the_number_of_threads_changes_no_bit(body):
    terms = np.random.default_rng(0).standard_normal((3, 300_001), np.float32)
    one, three = (run(body, [terms], f"cpu:threads={count}") for count in (1, 3))
    assert one.tobytes() == three.tobytes()
