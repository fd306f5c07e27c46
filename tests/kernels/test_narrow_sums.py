"""A code generator that declares f16 or bf16 still keeps its running totals in f32."""

import numpy as np
import pytest

from tests.support.machines import run_on
from xlapy.ir import BF16, F16, F32, Builder, TensorType, evaluate, ops
from xlapy.kernels import GridMachine, Machine, TileMachine


def tiles(products):
    return TileMachine(64 << 10, 32, 32, 100, 32, 32, 16, 4096, products)


def check(machine, body, *inputs):
    function = Builder.trace([TensorType.of(x) for x in inputs], body, "main")
    (actual,) = run_on(machine, function, inputs)
    np.testing.assert_array_equal(actual, evaluate(function, inputs)[0], strict=True)
    return actual


@pytest.mark.parametrize(
    ("machine", "element"),
    [
        (Machine(64, 32), F16),
        (GridMachine(), F16),
        (tiles({BF16: (F32, 1)}), BF16),
        (tiles({BF16: (BF16, 1)}), BF16),
    ],
)
def test_a_product_of_ones(machine, element):
    ones = np.ones((8, 4096), element.dtype), np.ones((4096, 8), element.dtype)
    assert (check(machine, Builder.matmul, *ones) == 4096).all()


def _window(b, x, length, low):
    add = Builder.trace([TensorType((), x.element)] * 2, Builder.add)
    op = ops.ReduceWindow((length,), (1,), (1,), (1,), (low,), (0,), add)
    return b.apply(op, x, b.constant(0, x.element))


def _convolution(b, x, w, dilation=1):
    axes, pad = (0, 1, 2), (w.shape[2] - 1,)
    op = ops.Convolution((1,), pad, pad, (dilation,), (1,), (0,), axes, axes, axes, 1, 1, x.element)
    return b.apply(op, x, w)


def _scatter(b, x):
    table, indices = (
        b.constant(np.zeros((2, 1)), x.element),
        b.constant(np.zeros(x.shape[0], np.int32)),
    )
    return b.apply(ops.Put("add"), table, indices, x)


SUMS = {
    "row": (lambda b, x: b.reduce_sum(x, 1), (2, 300)),
    "column": (lambda b, x: b.reduce_sum(x, 0), (300, 20)),
    "split": (lambda b, x: b.reduce_sum(x, 0), (1500, 2)),
    "thin product": (Builder.matmul, (1, 1500), (1500, 3)),
    "convolution": (_convolution, (1, 150, 3), (8, 150, 2)),
    "transposed convolution": (lambda b, x, w: _convolution(b, x, w, 8), (1, 9, 6), (2, 9, 32)),
    "pool": (lambda b, x: _window(b, x, 300, 0), (302,)),
    "overlapping pool": (lambda b, x: _window(b, x, 300, 0), (600,)),
    "scan": (lambda b, x: _window(b, x, 300, 299), (300,)),
    "scatter": (_scatter, (300, 1)),
}


@pytest.mark.parametrize(
    ("machine", "element"), [(Machine(128, 32), F16), (GridMachine(), BF16)], ids=["vector", "grid"]
)
@pytest.mark.parametrize("name", SUMS)
def test_each_kind_of_sum_rounds_once(name, machine, element):
    """Every partial sum is exact in f32, and few are in the narrow type."""
    body, *shapes = SUMS[name]
    rng, most = np.random.default_rng(0), 200 if len(shapes) == 1 else 60
    values = [rng.integers(-most, most + 20, shape) / 4 for shape in shapes]
    check(machine, body, *[each.astype(element.dtype) for each in values])


def test_a_reduction_in_tiles_rounds_once():
    total = check(tiles({}), lambda b, x: b.reduce_sum(x, 0), np.ones((1024, 5), BF16.dtype))
    assert (total == 1024).all()


def test_a_running_product_may_leave_the_narrow_range():
    x = np.array([1024, 1024, 1 / 1024], F16.dtype)
    assert check(Machine(), lambda b, x: b.reduce(ops.Multiply(), x, 1, 0), x) == 1024
