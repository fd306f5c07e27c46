import numpy as np
import pytest

from tests.support.mlir import through_mlir
from tests.support.texts import one_op, run_text, sample, specialize_for
from xlapy import XlapyError
from xlapy.errors import UnsupportedError
from xlapy.importers.formats import parse
from xlapy.importers.model import Model
from xlapy.ir import F32, I32, TensorType, ops

SCALAR = TensorType((), I32)


def test_the_signature_says_what_is_open():
    signature = parse(sample("derived")).signature
    assert str(signature) == "(i32[], f32[?,4]) -> (f32[?,4], f32[?])"
    assert [each.is_static for each in signature.inputs] == [True, False]
    assert signature.is_open
    assert not parse(sample("static")).signature.is_open


@pytest.mark.parametrize(("taken", "rows"), [(2, 3), (5, 5), (0, 1)])
@pytest.mark.parametrize("generic", [False, True])
def test_each_shape_gets_its_own_module(taken, rows, generic):
    text = through_mlir(sample("derived"), generic=generic)
    x = np.arange(4 * rows, dtype=np.float32).reshape(rows, 4)
    scaled, suffix_sums = run_text(text, np.int32(taken), x)
    np.testing.assert_array_equal(scaled, x[:taken] / 4)
    np.testing.assert_array_equal(suffix_sums, np.cumsum(x[:taken].ravel()[::-1])[::-1])


@pytest.mark.parametrize(
    ("types", "values", "message"),
    [
        (None, None, r"input 1 is f32\[\?,4\]: give the inputs' shapes"),
        ([SCALAR], None, "takes 2 input"),
        ([SCALAR, TensorType((3, 5), F32)], {0: 1}, r"input 1 must be f32\[\?,4\], not f32\[3,5\]"),
        ([SCALAR, TensorType((3, 4), F32)], None, "input 0 decides a shape"),
        ([SCALAR, TensorType((3, 4), F32)], {0: 7}, "<text>:10:3: 7 rows of 3"),
    ],
)
def test_bad_specialisations(types, values, message):
    with pytest.raises(XlapyError, match=message):
        parse(sample("derived")).specialize(types, values)


def test_constants_are_shared_between_specialisations():
    text = """
    func.func @main(%x: tensor<*xf32>) -> tensor<3xf32> {
      %0 = stablehlo.constant dense<"0x0000803F0000004000004040"> : tensor<3xf32>
      return %0 : tensor<3xf32>
    }"""
    model = parse(text)
    first, second = (specialize_for(model, np.zeros(n, np.float32)).nodes[0] for n in (1, (2, 2)))
    assert first.op.value is second.op.value


def test_a_callee_is_built_again_for_each_value_that_it_depends_on():
    text = """
    func.func @main(%a: tensor<1xi32>, %b: tensor<1xi32>) -> (tensor<?xi32>, tensor<?xi32>) {
      %0 = call @count(%a) : (tensor<1xi32>) -> tensor<?xi32>
      %1 = call @count(%b) : (tensor<1xi32>) -> tensor<?xi32>
      return %0, %1 : tensor<?xi32>, tensor<?xi32>
    }
    func.func private @count(%n: tensor<1xi32>) -> tensor<?xi32> {
      %0 = stablehlo.dynamic_iota %n, dim = 0 : (tensor<1xi32>) -> tensor<?xi32>
      return %0 : tensor<?xi32>
    }"""
    results = run_text(text, np.int32([2]), np.int32([3]))
    assert [each.tolist() for each in results] == [[0, 1], [0, 1, 2]]


def test_a_static_result_needs_no_value():
    text = one_op("stablehlo.dynamic_reshape %a, %b", "6xf32 2xi32", "2x3xf32")
    assert parse(text).specialize().main.nodes[0].op == ops.Reshape((2, 3))


def test_a_shape_that_only_running_could_give_is_in_no_static_module():
    size = "%s = stablehlo.custom_call @size() : () -> tensor<1xi32>"
    text = one_op("stablehlo.dynamic_iota %s, dim = 0", "1xi32", "?xf32")
    with pytest.raises(UnsupportedError, match="comes from data, so no static module has it"):
        parse(text.replace("{\n", f"{{\n{size}\n")).specialize()


def test_a_model_from_a_module_checks_its_inputs():
    module = parse(sample("static")).specialize()
    model = Model.from_module(module)
    assert model.specialize() is module
    with pytest.raises(XlapyError, match=r"input 0 \(x\) must be f32\[4,6\]"):
        model.specialize([SCALAR, SCALAR])
