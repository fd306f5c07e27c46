import numpy as np
import pytest

import xlapy
from tests.support.mlir import as_bytecode, through_mlir
from tests.support.texts import main_of
from xlapy.ir import ops
from xlapy.text import print_module
from xlapy.text.syntax import SourceError


def q(shape, parameters, storage="i8"):
    return f"tensor<{shape}!quant.uniform<{storage}:f32{parameters}>>"


def program(inputs, op, result):
    arguments = ", ".join(f"%{name}: {type_}" for name, type_ in zip("abc", inputs))
    return f"""func.func @main({arguments}) -> {result} {{
      %r = {op} : ({", ".join(inputs)}) -> {result}
      return %r : {result}
    }}"""


def results(text, *arguments):
    """The same on the reference, on cpu, and after printing."""
    function = main_of(text)
    through_mlir(print_module(function))
    assert main_of(print_module(function)) == function
    found = [xlapy.compile(function, each, False)(*arguments)[0] for each in ("reference", "cpu")]
    np.testing.assert_array_equal(*map(np.asarray, found))
    return np.asarray(found[0]).tolist()


def i8(*values):
    return np.array(values, np.int8)


DOT = "stablehlo.dot_general %a, %b, contracting_dims = [1] x [0]"


def test_a_dot_sums_in_i32_with_a_scale_for_each_column():
    types = [q("1x2x", ", 0.5:-1"), q("2x2x", ":1, {0.25, 2.0}")]
    text = program(types, DOT, q("1x2x", ":1, {0.125, 1.0}", "i32"))
    assert main_of(text).results[0].node.op.gives_sum
    assert results(text, i8([127, 1]), i8([127, 1], [3, -4])) == [[128 * 127 + 6, 120]]
    narrow = program(types, DOT, q("1x2x", ", 16.0:3"))
    assert results(narrow, i8([127, 1]), i8([127, 1], [3, -4])) == [[127, 10]]


def test_a_scale_that_varies_along_the_sum_and_a_float_factor_go_through_floats():
    weights = q("2x1x", ":0, {1.0, 10.0}")
    text = program([q("1x2x", ", 1.0"), weights], DOT, q("1x1x", ", 1.0"))
    assert main_of(text).nodes[-1].op.quantized.scales == (1.0,)
    hybrid = program(["tensor<1x2xf32>", weights], DOT, "tensor<1x1xf32>")
    assert results(hybrid, np.array([[0.5, 2]], "f4"), i8([1], [3])) == [[60.5]]
    assert results(text, i8([1, 2]), i8([1], [3])) == [[61]]


def test_a_convolution_pads_with_the_zero_point():
    op = """stablehlo.convolution(%a, %b) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f],
      window = {pad = [[1, 1]]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64}"""
    types = [q("1x2x1x", ", 1.0:100", "u8"), q("2x1x1x", ", 1.0")]
    text = program(types, op, q("1x3x1x", ", 1.0", "i32"))
    image = np.array([[[101], [103]]], np.uint8)
    assert results(text, image, i8([[1]], [[10]])) == [[[10], [31], [3]]]


def test_other_ops_dequantize_compute_and_quantize():
    types = [q("2x", ", 0.5:10"), q("2x", ", 2.0")]
    text = program(types, "stablehlo.maximum %a, %b", q("2x", ", 0.25:-100", "i8<-127:100>"))
    assert results(text, i8(20, 0), i8(1, 90)) == [-80, 100]
    compare = program(types, "stablehlo.compare GT, %a, %b", "tensor<2xi1>")
    assert results(compare, i8(20, 20), i8(2, 3)) == [True, False]


def test_moving_ops_keep_the_integers():
    types = q("1x2x", ":1, {0.1:1, 0.2:2}"), q("2x1x", ":0, {0.1:1, 0.2:2}")
    text = program(types[:1], "stablehlo.transpose %a, dims = [1, 0]", types[1])
    assert [type(node.op) for node in main_of(text).nodes] == [ops.Transpose]
    assert results(text, i8([5, 6])) == [[5], [6]]


def test_constants_calls_and_a_reduction_in_a_wider_type():
    narrow, wide = ", 0.5:1", q("", ", 0.25", "i32")
    text = f"""
    func.func @sum(%x: {q("3x", narrow)}) -> {wide} {{
      %z = "stablehlo.constant"() {{value = dense<1> : tensor<i8>}} : () -> {q("", narrow)}
      %r = "stablehlo.reduce"(%x, %z) ({{
        ^bb0(%p: {wide}, %s: {wide}):
          %t = stablehlo.add %p, %s : {wide}
          stablehlo.return %t : {wide}
      }}) {{dimensions = array<i64: 0>}} : ({q("3x", narrow)}, {q("", narrow)}) -> {wide}
      return %r : {wide}
    }}
    func.func @main(%a: {q("3x", narrow)}) -> {wide} {{
      %r = call @sum(%a) : ({q("3x", narrow)}) -> {wide}
      return %r : {wide}
    }}"""
    assert results(text, i8(101, 101, 101)) == 600


def test_bytecode():
    text = program(["tensor<2xf32>"], "stablehlo.uniform_quantize %a", q("2x", ", 0.1:8"))
    assert main_of(as_bytecode(text)) == main_of(text)


def test_open_sizes():
    text = program(["tensor<?xf32>"], "stablehlo.uniform_quantize %a", q("?x", ", 0.5:8", "u4"))
    (stored,) = xlapy.compile(xlapy.parse(text))(np.array([-9, 1, 9], "f4"))
    assert np.asarray(stored).astype(int).tolist() == [0, 10, 15]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (q("2x", ", 0.0"), "scale must be positive"),
        (q("2x", ", 1e99"), "finite in f32"),
        (q("2x", ", x"), "needs a number"),
        (q("2x", ", 1.0:200"), "zero point must lie within -128:127"),
        (q("2x", ":0, {1.0}"), "one scale for each index"),
        (q("2x", ":1, {1.0, 1.0}"), "one scale for each index"),
        (q("2x", ", 1.0", "i8<5:1>"), "not a range"),
        (q("2x", ":{0:1}, {1.0, 1.0}"), "per tensor or axis"),
        (q("3x", ", 1.0"), "declared as"),
        ("tensor<2xi8>", "needs a quantized type"),
    ],
)
def test_a_bad_type_is_refused_with_its_place(result, message):
    with pytest.raises(SourceError, match=f"<text>:[12]:.*{message}"):
        xlapy.parse(program(["tensor<2xf32>"], "stablehlo.uniform_quantize %a", result))
