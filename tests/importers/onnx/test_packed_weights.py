"""Weights that are quantized by blocks reach the backend packed."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import xlapy
from tests.support.onnx_models import by_onnx_runtime
from xlapy.importers.onnx import from_onnx

RANDOM = np.random.default_rng(0)
X, ROWS = RANDOM.standard_normal((2, 72), "f4"), np.array([[3, -1], [70, 0]])


def model_of(nodes, x, **constants):
    first = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    stored = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    last = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "test", [first], [last], stored)
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def blocks(dtype, axis, has_zeros):
    """A matrix of 72 by 72, in blocks of 32 along `axis`."""
    limits, shape = ml_dtypes.iinfo(dtype), (72, 3) if axis else (3, 72)

    def integers(shape):
        return RANDOM.integers(limits.min, limits.max + 1, shape).astype(dtype)

    zeros = {"z": integers(shape)} if has_zeros else {}
    return {"w": integers((72, 72)), "s": RANDOM.random(shape, "f4") / limits.max, **zeros}


def assert_packed(model, x, op):
    imported = from_onnx(model)
    names = [node.op.name for node in xlapy.passes.optimize(imported.specialize().main).nodes]
    assert names.count(op) == 1 and not {"dot_general", "gather", "iota"} & set(names)
    (expected,) = by_onnx_runtime(model, [x], optimize=False)
    (actual,) = xlapy.compile(imported, "reference")(x)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-5, atol=2e-5, strict=True)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(
    ("reader", "axis", "x", "op"),
    [
        (helper.make_node("MatMul", ["x", "d"], ["y"]), 0, X, "packed_dot"),
        (helper.make_node("Gemm", ["x", "d"], ["y"], transB=1, alpha=0.5), 1, X, "packed_dot"),
        (helper.make_node("Gather", ["d", "x"], ["y"]), 1, ROWS, "packed_take"),
    ],
    ids=["MatMul", "Gemm", "Gather"],
)
def test_a_blocked_dequantize(reader, axis, x, op, dtype, has_zeros):
    tables = blocks(dtype, axis, has_zeros)
    first = helper.make_node("DequantizeLinear", list(tables), ["d"], axis=axis, block_size=32)
    assert_packed(model_of([first, reader], x, **tables), x, op)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_a_gather_of_4_bit_integers(dtype, has_zeros):
    tables = blocks(dtype, 1, has_zeros)
    inputs = ["w", "x", *list(tables)[1:]]
    node = helper.make_node("GatherBlockQuantized", inputs, ["y"], "", "", "com.microsoft")
    node.attribute.append(helper.make_attribute("block_size", 32))
    assert_packed(model_of([node], ROWS, **tables), ROWS, "packed_take")


def n_bits(level=0, **changed):
    tables = {"w": RANDOM.integers(0, 256, (80, 3, 16), "u1"), "s": RANDOM.random((80, 3), "f4")}
    tables |= changed
    sizes = {"K": 72, "N": 80, "block_size": 32, "accuracy_level": level}
    node = helper.make_node(
        "MatMulNBits", ["x", *tables], ["y"], "proj", "", "com.microsoft", **sizes
    )
    return model_of([node], X, **tables)


def test_zero_points_that_are_floats():
    assert_packed(
        n_bits(z=RANDOM.random((80, 3), "f4") * 15, s=np.full((80, 3), 0.1, "f4")), X, "packed_dot"
    )


@pytest.mark.parametrize("level", range(5))
def test_only_level_4_lets_the_input_be_rounded(level):
    (result,) = from_onnx(n_bits(level)).specialize().main.results
    assert result.op.may_round_input == (level == 4)


@pytest.mark.parametrize(
    ("name", "array", "problem"),
    [
        ("w", np.zeros((80, 3, 15), "u1"), r"the packed data has shape \[80, 3, 15\].*\[80, 48\]"),
        ("w", np.zeros((80, 3, 16), "i1"), "must be a matrix of ui8"),
        ("s", np.zeros((80, 2), "f4"), r"scales has shape \[80, 2\].*\[80, 3\]"),
        ("z", np.zeros((80, 3), "u1"), r"zero_points has shape \[80, 3\].*\[80, 2\]"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_with_the_nodes_name(name, array, problem):
    with pytest.raises(xlapy.XlapyError, match=rf"(?s){problem}.*MatMulNBits.*'proj'"):
        from_onnx(n_bits(**{name: array})).specialize()


def test_one_program_serves_every_number_of_rows():
    model = n_bits(level=4)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    run = xlapy.compile(from_onnx(model), fallback=False, buckets={"rows": [16]})
    for rows in (9, 2, 16):
        x = RANDOM.standard_normal((rows, 72), "f4")
        (expected,) = by_onnx_runtime(model, [x])
        # Each side rounds the input, by up to 1/254 of a group's largest element.
        np.testing.assert_allclose(np.asarray(run(x)[0]), expected, atol=np.ptp(expected) / 127)
    assert run.compilations == 1
