import numpy as np
import pytest

import xlapy
from tests.support.mlir import through_mlir
from tests.support.texts import main_of, one_op, run_text, sample
from xlapy.errors import LimitError, UnsupportedError
from xlapy.importers.formats import parse
from xlapy.ir import ops
from xlapy.text.syntax import SourceError

rng = np.random.default_rng(0)


def whole_numbers(*shape):
    return rng.integers(-4, 5, shape).astype(np.float32)


def run_op(op, results, *arguments):
    names = {"float32": "f32", "float16": "f16", "int32": "i32", "bool": "i1"}
    names["complex64"] = "complex<f32>"
    inputs = ["x".join([*map(str, x.shape), names[x.dtype.name]]) for x in arguments]
    text = one_op(op, " ".join(inputs), results)
    through_mlir(text)
    outputs = run_text(text, *arguments)
    return outputs[0] if len(outputs) == 1 else outputs


def test_regions_get_their_captures():
    x = whole_numbers(4, 6)
    main = main_of(sample("static"))
    loop = next(node for node in main.nodes if isinstance(node.op, ops.While))
    assert len(loop.operands) == 3
    assert loop.op.body.results[2] is loop.op.body.parameters[2]
    np.testing.assert_array_equal(run_text(sample("static"), x, np.int32(0))[0], (x @ x.T).sum(1))


@pytest.mark.parametrize(("flag", "expected"), [(True, 1), (False, 2)])
def test_if_takes_its_first_region_when_true(flag, expected):
    regions = "({stablehlo.return %b : tensor<i32>}, {stablehlo.return %c : tensor<i32>})"
    text = one_op(f'"stablehlo.if"(%a) {regions}', "i1 i32 i32", "i32")
    text = text.replace("(tensor<i1>, tensor<i32>, tensor<i32>)", "(tensor<i1>)")
    assert run_text(text, np.bool_(flag), np.int32(1), np.int32(2)) == (expected,)


def adder(element, rhs="%q"):
    scalar = f"tensor<{element}>"
    add = f"%s = stablehlo.add %p, {rhs} : {scalar}"
    return f"{{ ^bb0(%p: {scalar}, %q: {scalar}): {add} stablehlo.return %s : {scalar} }}"


def test_a_body_may_be_wider_than_its_operands():
    op = f'"stablehlo.reduce"(%a, %b) ({adder("f32")}) {{dimensions = array<i64: 0>}}'
    assert run_op(op, "f32", np.full(3, 60000, np.float16), np.float16(0)) == 180000


def test_select_and_scatter_may_accumulate_in_a_wider_type():
    select = """{ ^bb0(%p: tensor<f16>, %q: tensor<f16>):
      %s = stablehlo.compare GE, %p, %q : (tensor<f16>, tensor<f16>) -> tensor<i1>
      stablehlo.return %s : tensor<i1> }"""
    op = f'"stablehlo.select_and_scatter"(%a, %b, %c) ({select}, {adder("f32")})'
    arguments = np.float16([1, 5, 2]), np.float16([6e4, 6e4]), np.float16(0)
    result = run_op(op + " {window_dimensions = array<i64: 2>}", "3xf32", *arguments)
    assert result.tolist() == [0, 120000, 0]


def test_a_scalar_body_captures_constants_only():
    op = f'"stablehlo.map"(%a, %a) ({adder("f32", "%k")}) {{dimensions = array<i64: 0>}}'
    text = one_op(op, "2xf32 2xf32", "2xf32")
    x = np.float32([1, 2])
    known = text.replace("{\n", "{\n%k = stablehlo.constant dense<5.0> : tensor<f32>\n")
    assert run_text(known, x, x)[0].tolist() == [6, 7]
    with pytest.raises(UnsupportedError, match="outside value that is not a constant"):
        parse(text.replace("%b: tensor<2xf32>", "%k: tensor<f32>"))


def test_deprecated_ops():
    a, b, v = whole_numbers(2, 3), whole_numbers(3, 4), whole_numbers(3)
    np.testing.assert_array_equal(run_op("stablehlo.dot %a, %b", "2x4xf32", a, b), a @ b)
    np.testing.assert_array_equal(run_op("stablehlo.dot %a, %b", "4xf32", v, b), v @ b)
    spread = run_op("stablehlo.broadcast %a, sizes = [2]", "2x3xf32", v)
    np.testing.assert_array_equal(spread, [v, v])


@pytest.mark.parametrize("formula", ["abc,acd->dab", "abc,dce->b", "abc,abc->", "abc->ca"])
def test_einsum(formula):
    terms = formula.partition("->")[0].split(",")
    arrays = [whole_numbers(*[2 + "abcde".index(letter) for letter in term]) for term in terms]
    expected = np.einsum(formula, *arrays)
    op = "stablehlo.einsum %a, %b" if len(terms) == 2 else "stablehlo.unary_einsum %a"
    result = "x".join([*map(str, expected.shape), "f32"])
    np.testing.assert_array_equal(run_op(f'{op}, config = "{formula}"', result, *arrays), expected)


def test_torch_index_select():
    table, index = whole_numbers(2, 3, 4, 5), np.int32([[3, 0], [1, 1]])
    op = '"stablehlo.torch_index_select"(%a, %b) {dim = 2 : i64, batch_dims = 1 : i64}'
    expected = [np.take(each, picks, axis=1) for each, picks in zip(table, index)]
    np.testing.assert_array_equal(run_op(op, "2x3x2x5xf32", table, index), expected)


@pytest.mark.parametrize(
    ("distribution", "low", "high", "mean", "deviation"),
    [
        ("UNIFORM", np.float32(2), np.float32(5), 3.5, 0.866),
        ("UNIFORM", np.int32(-2), np.int32(2), -0.5, 1.118),
        ("NORMAL", np.float32(2), np.float32(0.5), 2, 0.5),
    ],
)
def test_rng(distribution, low, high, mean, deviation):
    result = "20000xf32" if low.dtype == np.float32 else "20000xi32"
    op = f"stablehlo.rng %a, %b, %c, distribution = {distribution}"
    drawn = run_op(op, result, low, high, np.int32([20000]))
    np.testing.assert_allclose([drawn.mean(), drawn.std()], [mean, deviation], atol=0.03)
    assert distribution == "NORMAL" or low <= drawn.min() <= drawn.max() < high


def test_chlo_broadcasts():
    matrix, row, column = whole_numbers(2, 3), whole_numbers(3), whole_numbers(2)
    result = run_op("chlo.broadcast_subtract %a, %b", "2x3xf32", column[:, None], row)
    np.testing.assert_array_equal(result, column[:, None] - row)
    direction = "comparison_direction = #chlo<comparison_direction LT>"
    placed = f"{{broadcast_dimensions = array<i64: 0>, {direction}}}"
    result = run_op(f"chlo.broadcast_compare %a, %b {placed}", "2x3xi1", matrix, column)
    np.testing.assert_array_equal(result, matrix < column[:, None])
    result = run_op("chlo.broadcast_select %a, %b, %c", "2x3xf32", row > 0, matrix, np.float32(9))
    np.testing.assert_array_equal(result, np.where(row > 0, matrix, 9))


def test_constant_like():
    op = '"chlo.constant_like"(%a) {{value = {}}}'.format
    assert run_op(op("0xFF800000 : f32"), "2xf32", whole_numbers(2)).tolist() == [-np.inf] * 2
    text = one_op(op("#complex.number<:f32 1.5, -2.0> : complex<f32>"), "2xf32", "2xcomplex<f32>")
    assert run_text(text, whole_numbers(2))[0].tolist() == [1.5 - 2j] * 2


def test_the_asin_acos_kernel_gives_asin():
    z = np.complex64([0.3 + 0.1j, -4 + 2j, 2 - 7j])
    kernel = run_op('"chlo._asin_acos_kernel"(%a)', "3xcomplex<f32>", z)
    asin = np.arctan2(z.real, kernel.real) + 1j * np.copysign(kernel.imag, z.imag)
    np.testing.assert_allclose(asin, np.arcsin(z), rtol=1e-6)


def ragged_dot(**numbers):
    members = ", ".join(f"{name}_dimensions = {axes}" for name, axes in numbers.items())
    attribute = f"ragged_dot_dimension_numbers = #chlo.ragged_dot<{members}>"
    return f'"chlo.ragged_dot"(%a, %b, %c) {{{attribute}}}'


def test_ragged_dot_on_rows_leaves_the_rest_zero():
    lhs, rhs = whole_numbers(6, 3), whole_numbers(3, 3, 2)
    rhs[1] = np.nan  # An empty group must not leak into the others.
    op = ragged_dot(lhs_contracting=[1], rhs_contracting=[1], lhs_ragged=[0], rhs_group=[0])
    expected = np.concatenate([lhs[:2] @ rhs[0], lhs[2:5] @ rhs[2], np.zeros((1, 2))])
    np.testing.assert_array_equal(run_op(op, "6x2xf32", lhs, rhs, np.int32([2, 0, 3])), expected)


def test_ragged_dot_on_the_contracted_axis_with_a_batch():
    lhs, rhs, sizes = whole_numbers(2, 3, 5), whole_numbers(2, 5, 4), np.int32([[2, 3], [1, 2]])
    op = ragged_dot(
        lhs_batching=[0], rhs_batching=[0], lhs_contracting=[2], rhs_contracting=[1], lhs_ragged=[2]
    )
    stretches = [[slice(0, 2), slice(0, 1)], [slice(2, 5), slice(1, 3)]]
    expected = [[lhs[b, :, k] @ rhs[b, k] for b, k in enumerate(group)] for group in stretches]
    np.testing.assert_array_equal(run_op(op, "2x2x3x4xf32", lhs, rhs, sizes), expected)


def test_a_lone_process_is_number_zero():
    for name in ("replica_id", "partition_id"):
        model = xlapy.parse(one_op(f'"stablehlo.{name}"()', "", "ui32"))
        assert xlapy.compile(model, "reference")()[0].item() == 0


@pytest.mark.parametrize(
    ("op", "results", "expected"),
    [
        ("stablehlo.custom_call @mhlo.erf(%a) {mhlo.attributes = {}}", "3xf32", [ops.Erf()]),
        ("stablehlo.custom_call @mhlo.tan(%a)", "3xf32", [ops.Tan()]),
        (
            "stablehlo.custom_call @mhlo.topk(%a) {mhlo.attributes = {k = 2}}",
            "2xf32 2xi32",
            [ops.TopK(2)],
        ),
        ("stablehlo.custom_call @Sharding(%a)", "3xf32", []),
    ],
)
def test_known_custom_calls(op, results, expected):
    assert [node.op for node in main_of(one_op(op, "3xf32", results)).nodes] == expected


def test_an_unknown_custom_call_keeps_its_name_and_configuration():
    attributes = '{backend_config = {b = 2, a = "x"}, has_side_effect = true}'
    op = f'stablehlo.custom_call @"my op"(%a) {attributes}'
    (node,) = main_of(one_op(op, "3xf32", "i32")).nodes
    assert node.op == ops.CustomCall("my op", node.result_types, True, (("a", "x"), ("b", 2)))


@pytest.mark.parametrize(
    ("op", "inputs", "results", "kind", "message"),
    [
        ("stablehlo.frobnicate %a", "f32", "f32", UnsupportedError, "unknown op 'stablehlo.frob"),
        ('"acme.relu"(%a)', "f32", "f32", UnsupportedError, "unknown op 'acme.relu'"),
        ('"stablehlo.async_start"(%a)', "f32", "f32", UnsupportedError, "asynchronous"),
        (
            "stablehlo.convert %a",
            "f32",
            "!quant.any<i8:f32>",
            UnsupportedError,
            "quantized",
        ),
        ("stablehlo.convert %a", "f32", "i7", UnsupportedError, "type tensor<i7> is not"),
        ("stablehlo.add %a, %b", "2xf32 3xf32", "2xf32", SourceError, r"same type \(C1\)"),
        (
            "stablehlo.abs %a",
            "2xf32",
            "3xf32",
            SourceError,
            r"declared as f32\[3\], but .* f32\[2\]",
        ),
        ("stablehlo.select %a", "i1", "i1", SourceError, "takes 3 operand"),
        ('"stablehlo.transpose"(%a)', "f32", "f32", SourceError, "permutation is missing"),
        ("stablehlo.transpose %a, dims = 0", "f32", "f32", SourceError, "list of integers"),
        ("stablehlo.compare LT, %a, %b, UNSIGNED", "i8 i8", "i1", SourceError, "as SIGNED"),
        ("call @missing(%a)", "f32", "f32", SourceError, "@missing, which is not defined"),
        ("call @main(%a)", "f32", "f32", UnsupportedError, "recursion .* @main calls @main"),
        ("stablehlo.iota dim = 0", "", "1000000x1000000x1000xf32", LimitError, "bytes of memory"),
    ],
)
def test_errors_give_the_place_and_the_cause(op, inputs, results, kind, message):
    with pytest.raises(kind, match=f"^m.mlir:2:3: .*{message}"):
        parse(one_op(op, inputs, results), "m.mlir")


def test_a_return_must_match_the_signature():
    text = "func.func @main(%a: tensor<f32>) -> tensor<i32> {\n  return %a : tensor<f32>\n}"
    with pytest.raises(SourceError, match=r":2:3: result 0 of @main is declared as i32"):
        parse(text)


@pytest.mark.parametrize("text", ["", "module {}", "func.func private @f(tensor<f32>)"])
def test_a_module_needs_an_entry(text):
    with pytest.raises(SourceError, match="there is no @main"):
        parse(text)


def call_chain(length, calls):
    functions = ["func.func private @f0() { return }"]
    for level in range(1, length):
        functions.append(f"func.func private @f{level}() {{")
        functions += [f"call @f{level - 1}() : () -> ()"] * calls + ["return }"]
    return "\n".join(functions).replace(f"private @f{length - 1}(", "@main(")


def test_calls_are_limited_in_depth_and_in_inlined_size():
    assert main_of(call_chain(64, 1)).depth == 64
    for length in (65, 5000):
        with pytest.raises(LimitError, match="nest more than 64 deep"):
            parse(call_chain(length, 1))
    first, second = main_of(call_chain(20, 2)).nodes
    assert first.op.callee is second.op.callee
    with pytest.raises(LimitError, match="with calls inlined"):
        parse(call_chain(40, 2))
