"""Values that an overflow, a rounded quotient or a tie inside one operator would spoil."""

import math

import ml_dtypes
import numpy as np
import pytest

import xlapy
from tests.support.onnx_models import node_model
from xlapy.importers.onnx import from_onnx

NAN = math.nan


@pytest.fixture(params=["reference", "cpu"])
def run(request):
    def run_node(kind, *inputs, **attributes):
        model = from_onnx(node_model(kind, inputs, **attributes))
        arrays = [x for x in inputs if x is not None]
        return list(map(np.asarray, xlapy.compile(model, request.param, fallback=False)(*arrays)))

    return run_node


def typed(dtype):
    return lambda values: np.array(values, dtype)


f16, f32, f64, i16, i32, i64, u8, u64 = map(typed, ["f2", "f4", "f8", "i2", "i4", "i8", "u1", "u8"])
BIG = 2**63 - 1
# The scales of QLinearMatMul, whose product is below the least f16.
TINY, ZERO = f16(2**-13), u8(0)

OVERFLOWS = [
    ("ReduceMean", [i32([2e9, 2e9])], {}, [2e9]),
    ("ReduceMean", [i32([-2e9, -2e9 - 1])], {}, [-2e9]),
    ("ReduceMean", [i64([BIG, BIG - 3])], {}, [BIG - 2]),
    ("ReduceMean", [i64([-BIG, -BIG, 1 - BIG])], {}, [1 - BIG]),
    ("ReduceMean", [i64([-7, 2])], {}, [-2]),
    ("ReduceMean", [u64([2**64 - 1, 2**64 - 3])], {}, [2**64 - 2]),
    ("ReduceMean", [f16([40000, 40000])], {}, [40000]),
    ("ReduceL2", [i32([3e8, 4e8])], {}, [5e8]),
    ("ReduceLogSum", [i32([2e9, 2e9])], {}, [22]),
    ("Mean", [f16([40000]), f16([40000])], {}, [40000]),
    ("Sum", [f16([40000]), f16([40000]), f16([-40000])], {}, [40000]),
    ("CumSum", [f16([40000, 40000, -40000]), i64(0)], {}, [40000, math.inf, 40000]),
    ("CumSum", [f16([2048, 1, 1]), i64(0)], {}, [2048, 2048, 2050]),
    ("CumProd", [f16([512, 512, 2**-9]), i64(0)], {"opset": 26}, [512, math.inf, 512]),
    ("Gemm", [f16([[256]]), f16([[512]])], {"alpha": 0.25}, [[32768]]),
    ("Gemm", [f16([[256]]), f16([[256]]), f16([-32768])], {}, [[32768]]),
    ("Conv", [f16([[[256]]]), f16([[[256]]]), f16([-32768])], {}, [[[32768]]]),
    (
        "LayerNormalization",
        [f16([5, 0, 0, 0, 0]), f16([40000, 0, 0, 0, 0]), f16([-40000, 0, 0, 0, 0])],
        {},
        [40000, 0, 0, 0, 0],
    ),
    ("Einsum", [f16([512]), f16([512]), f16([2**-9])], {"equation": "i,i,i->i"}, [512]),
    ("Einsum", [f16([40000, 40000]), f16([0.5])], {"equation": "i,j->j"}, [40000]),
    ("ScatterND", [f16([2048]), i64([[0], [0]]), f16([1, 1])], {"reduction": "add"}, [2050]),
    (
        "ScatterND",
        [i64([BIG]), i64([[0]]), i64([BIG - 2])],
        {"reduction": "mean", "opset": 29},
        [BIG - 1],
    ),
    ("Celu", [f16(40000)], {"alpha": 0.5}, 40000),
    ("Shrink", [u8([0, 1, 5])], {"lambd": 1.5, "bias": 1.0}, [0, 0, 4]),
    ("NegativeLogLikelihoodLoss", [f16([[-40000], [-40000]]), i64([0, 0])], {}, 40000),
    ("SoftmaxCrossEntropyLoss", [f16([[0, 40000], [0, 40000]]), i64([0, 0])], {}, 40000),
    ("MeanVarianceNormalization", [f16([20000, 60000])], {"axes": [0]}, [-1, 1]),
    ("MeanVarianceNormalization", [f32([1e6, 1e6 + 2])], {"axes": [0]}, [-1, 1]),
    ("MeanVarianceNormalization", [f64([0, 2**40])], {"axes": [0]}, [-1, 1]),
    (
        "RNN",
        [f16([[[256]]]), f16([[[256]]]), f16([[[0]]]), f16([[-32768, 0]])],
        {"activations": ["Relu"]},
        [[[[32768]]]],
    ),
    ("QLinearMatMul", [u8([[128]]), TINY, ZERO] * 2 + [TINY, ZERO], {}, [[2]]),
    ("Range", [i16(-30000), i16(30000), i16(25000)], {}, [-30000, -5000, 20000]),
]


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "expected"),
    OVERFLOWS,
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_only_the_result_has_to_fit_the_type(run, kind, inputs, attributes, expected):
    (actual,) = run(kind, *inputs, **attributes)
    assert (actual.dtype, actual.tolist()) == (inputs[0].dtype, expected)


FLOORED = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


@pytest.mark.parametrize(
    ("length", "outputs", "inputs"), [(6, 1, 3), (50, 3, 5), (50, 6, 5), (70, 1, 7), (60, 23, 10)]
)
def test_nearest_resize_reads_a_scale_as_the_fraction_that_was_meant(run, length, outputs, inputs):
    x, scale = f32(range(length)), f32([outputs / inputs])
    expected = [i * inputs // outputs for i in range(length * outputs // inputs)]
    assert run("Resize", x, None, scale, **FLOORED)[0].tolist() == expected
    if outputs > inputs:
        assert run("Upsample", x, scale, opset=9)[0].tolist() == expected


@pytest.mark.parametrize(("length", "size"), [(14, 18), (26, 64), (300, 21), (3, 999_999)])
def test_nearest_resize_to_a_size_is_exact(run, length, size):
    inputs, i = (f32(range(length)), None, None, i64([size])), np.arange(size)
    np.testing.assert_array_equal(run("Resize", *inputs, **FLOORED)[0], i * length // size)
    (centred,) = run("Resize", *inputs, nearest_mode="round_prefer_ceil")
    np.testing.assert_array_equal(centred, (2 * i + 1) * length // (2 * size))


def test_resize_rounds_half_a_pixel_up_to_keep_the_aspect_ratio(run):
    x = np.zeros((22, 11), "f4")
    (y,) = run("Resize", x, None, None, i64([15, 99]), keep_aspect_ratio_policy="not_larger")
    assert y.shape == (15, 8)


def test_resize_keeps_every_digit_of_an_int32(run):
    (y,) = run("Resize", i32([2**30 + 1] * 2), None, f32([2]), mode="linear")
    assert y.tolist() == [2**30 + 1] * 4


@pytest.mark.parametrize(
    ("bounds", "count"), [((0, 1, 0.01), 101), ((1, 0, -0.01), 101), ((0, 1, 0.1), 10)]
)
def test_range_counts_in_double_precision(run, bounds, count):
    assert run("Range", *map(f32, bounds))[0].shape == (count,)


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("values", "largest", "indices"),
    [
        ([-0.0, 0, -0.0, 0], 1, [0, 1]),
        ([0, -0.0, 0, -0.0], 0, [0, 1]),
        ([2, -NAN, 1], 1, [1]),
        ([-NAN, math.inf, NAN], 1, [0, 2, 1]),
        ([-NAN, math.inf, NAN, 1], 0, [3, 1, 0, 2]),
        ([-1] * 600 + [-0.0, 0, -NAN], 1, [602, 600]),
    ],
)
def test_top_k_ties_the_zeros_and_ranks_any_nan_highest(run, dtype, values, largest, indices):
    x = np.array(values, dtype)
    best, places = run("TopK", x, i64([len(indices)]), largest=largest, outputs=2, opset=24)
    assert places.tolist() == indices
    assert best.tobytes() == x[indices].tobytes()


def test_the_first_of_two_zeros_or_nans_is_the_extreme(run):
    x = f32([[-0.0, 0, -0.0], [0, -0.0, 0], [2, -NAN, NAN], [2, NAN, 3]])
    for kind in ("ArgMax", "ArgMin"):
        assert run(kind, x, axis=1, keepdims=0)[0].tolist() == [0, 0, 1, 1]
    assert run("Hardmax", x)[0].argmax(1).tolist() == [0, 0, 1, 1]
    values, places = run("MaxPool", x[None], kernel_shape=[3], outputs=2)
    assert places.ravel().tolist() == [0, 3, 7, 10]
    pooled = run("MaxPool", x[None], kernel_shape=[3])
    for result in (values, *pooled, *run("ReduceMax", x, i64([1])), *run("Max", *x.T.copy())):
        np.testing.assert_array_equal(result.ravel(), [0, 0, NAN, NAN])


def test_compress_ignores_a_condition_beyond_the_axis(run):
    assert run("Compress", f32([1, 2]), np.array([True, False, True]))[0].tolist() == [1]


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("ArgMin", [np.zeros((0, 2), "f4")], "axis 0 is empty"),
        ("Resize", [f32([1, 2]), None, f32([0])], "must be above 0"),
        ("ScatterElements", [f32([[1]]), i64([[0, 0]]), f32([[1, 2]])], "do not fit in"),
        ("Unsqueeze", [f32([1]), i64([0, -3])], "repeat"),
    ],
)
def test_what_has_no_right_value_is_refused(run, kind, inputs, message):
    with pytest.raises(xlapy.XlapyError, match=message):
        run(kind, *inputs)


def test_a_float_wraps_around_in_a_narrow_integer(run):
    assert run("Cast", f32([300, -1, 7.9]), to=2)[0].tolist() == [44, 255, 7]
