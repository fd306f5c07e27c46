"""Products with zero points are exact, and reach the backend as products of bytes."""

import itertools

import numpy as np
import pytest

import xlapy
from tests.support.onnx_drafts import Draft
from tests.support.onnx_models import by_onnx_runtime, node_model, parse_model
from xlapy.importers.onnx import from_onnx
from xlapy.ir import ops

SIGNS = list(itertools.product(("u1", "i1"), repeat=2))


def computed(node, constants, backend="reference"):
    model, inputs = node.model(constants)
    imported = from_onnx(model)
    products = ops.DotGeneral | ops.Convolution
    nodes = [x for x in imported.specialize().main.nodes if isinstance(x.op, products)]
    assert {factor.element.bits for each in nodes for factor in each.operands} == {8}
    return np.asarray(xlapy.compile(imported, backend, fallback=False)(*inputs)[0])


@pytest.mark.parametrize(("left", "right"), SIGNS)
@pytest.mark.parametrize(
    "shapes",
    [
        ([2, 5, 7], [7, 3], [], [3]),
        ([5, 7], [7, 3], [5], []),
        ([2, 5, 7], [2, 7, 3], [2, 5, 1], [2, 1, 3]),
        ([5, 7], [2, 7, 3], None, [1]),
        ([7], [2, 7, 3], [], None),
        ([5, 7], [7], [], []),
        ([7], [7], [], []),
    ],
    ids=str,
)
def test_a_matrix_product(shapes, left, right):
    node = Draft("MatMulInteger", f"{shapes} {left} {right}")
    types = left, right, left, right
    a, b, y, z = (None if x is None else node.stored(x, each) for x, each in zip(shapes, types))
    node.set(a, b, y, z)
    y, z = (np.array(0) if each is None else each.astype(int) for each in (y, z))
    expected = (a - (y[:, None] if y.ndim == 1 else y)) @ (b - z)
    for constants in ((), (1,), (1, 2, 3)):
        np.testing.assert_array_equal(computed(node, constants), expected.astype("i4"), strict=True)


@pytest.mark.parametrize(("low", "high", "zero"), [(-128, 127, 0), (-64, 64, 0), (0, 255, 128)])
def test_extreme_factors_do_not_saturate(low, high, zero):
    node, storage = Draft("MatMulInteger", 0), "i1" if low else "u1"
    a = node.numbers.choice([255, 255, 0], (9, 70)).astype("u1")
    b = node.numbers.choice([low, high], (70, 37)).astype(storage)
    node.set(a, b, np.array(3, "u1"), np.array(zero, storage))
    expected = (a.astype(int) - 3) @ (b.astype(int) - zero)
    np.testing.assert_array_equal(computed(node, (1, 3), "cpu"), expected)


@pytest.mark.parametrize(("group", "backend"), [(1, "cpu"), (2, "reference"), (8, "reference")])
@pytest.mark.parametrize(("left", "right"), SIGNS[:2])
def test_a_padded_convolution_with_a_zero_point_for_each_channel(left, right, group, backend):
    node = Draft("ConvInteger", group)
    x, w = node.stored([2, 8, 6, 5], left), node.stored([8, 8 // group, 3, 2], right)
    y, z = node.stored([], left), node.stored([8], right)
    window = {"group": group, "pads": [1, 2, 0, 1], "strides": [2, 1], "dilations": [1, 2]}
    node.set(x, w, y, z, **window)
    centred = [x.astype("f4") - y, w.astype("f4") - z.reshape(-1, 1, 1, 1)]
    (expected,) = by_onnx_runtime(node_model("Conv", centred, **window), centred)
    np.testing.assert_array_equal(computed(node, (1, 3), backend), expected)


@pytest.mark.parametrize(
    ("zero", "message"),
    [(np.ones((3, 1), "i1"), r"shape \[3, 1\] do not fit"), (np.ones((), "u1"), "cannot be ui8")],
)
def test_zero_points_that_do_not_fit_are_refused(zero, message):
    inputs = [np.ones((2, 3), "u1"), np.ones((3, 3), "i1"), None, zero]
    with pytest.raises(xlapy.XlapyError, match=message):
        from_onnx(node_model("MatMulInteger", inputs)).specialize()


def test_dynamic_quantization_takes_its_range_from_real_elements_only():
    model = parse_model("""g (float[B, N, 4] x) => (int32[B, N, 2] y, float scale)
        <int8[4, 2] w = {1, -2, 3, -4, 5, -6, 7, 8}> {
        stored, scale, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(stored, w, zero) }""")
    run = xlapy.compile(from_onnx(model), "reference")
    for shape in ((2, 3, 4), (3, 5, 4), (4, 6, 4), (3, 7, 4)):
        x = np.random.default_rng(shape).standard_normal(shape, "f4")
        for ours, theirs in zip(run(x), by_onnx_runtime(model, [x]), strict=True):
            np.testing.assert_array_equal(np.asarray(ours), theirs)
    assert run.compilations == 2
