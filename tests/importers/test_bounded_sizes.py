"""StableHLO's bounded dynamism: a size that is set from data, within a static bound."""

import re

import numpy as np
import pytest

import xlapy

X = np.float32([1, 2, 3, 4, 5, 6])
#: `%n` counts the flags that are set, and `%cut` is so much of `%x`.
START = """
  %zero = stablehlo.constant dense<0> : <i32>
  %one = stablehlo.constant dense<1> : <i32>
  %none = stablehlo.constant dense<0.0> : <f32>
  %n = stablehlo.reduce(%flags init: %zero) applies stablehlo.add across dimensions = [0]
    : (<99xi32>, <i32>) -> <i32>
  %cut = stablehlo.set_dimension_size %x, %n, dim = 0 : (<6xf32>, <i32>) -> <~6xf32>
"""
SUM = "stablehlo.reduce({} init: %none) applies stablehlo.add across dimensions = [0]"

#: The ops that make `%r`, its type, and what it is for the real elements.
CASES = {
    "fixed beside open": (
        "%r = stablehlo.multiply %x, %cut : (<6xf32>, <~6xf32>) -> <~6xf32>",
        "<~6xf32>",
        lambda x: x * x,
    ),
    "product": (
        """%r = stablehlo.dot_general %cut, %x, contracting_dims = [0] x [0]
          : (<~6xf32>, <6xf32>) -> <f32>""",
        "<f32>",
        lambda x: x @ x,
    ),
    "broadcast, reshape and join": (
        """%0 = stablehlo.broadcast_in_dim %cut, dims = [0] : (<~6xf32>) -> <~6x4xf32>
        %1 = stablehlo.reshape %0 : (<~6x4xf32>) -> <1x~12x2xf32>
        %2 = stablehlo.reshape %1 : (<1x~12x2xf32>) -> <~24xf32>
        %r = stablehlo.concatenate %2, %x, dim = 0 : (<~24xf32>, <6xf32>) -> <~30xf32>""",
        "<~30xf32>",
        lambda x: np.concatenate([np.repeat(x, 4), X]),
    ),
    "slice": (
        "%r = stablehlo.slice %cut [1:5:2] : (<~6xf32>) -> <~2xf32>",
        "<~2xf32>",
        lambda x: x[1:5:2],
    ),
    "set larger again": (
        """%0 = stablehlo.negate %cut : <~6xf32>
        %1 = stablehlo.get_dimension_size %0, dim = 0 : (<~6xf32>) -> <i32>
        %five = stablehlo.constant dense<5> : <i32>
        %2 = stablehlo.maximum %1, %five : <i32>
        %r = stablehlo.set_dimension_size %0, %2, dim = 0 : (<~6xf32>, <i32>) -> <~6xf32>""",
        "<~6xf32>",
        lambda x: -X[: max(len(x), 5)],
    ),
    "push": (
        """%seven = stablehlo.constant dense<7.0> : <1xf32>
        %six = stablehlo.constant dense<6> : <i32>
        %0 = stablehlo.dynamic_update_slice %cut, %seven, %n
          : (<~6xf32>, <1xf32>, <i32>) -> <~6xf32>
        %1 = stablehlo.add %n, %one : <i32>
        %2 = stablehlo.minimum %1, %six : <i32>
        %r = stablehlo.set_dimension_size %0, %2, dim = 0 : (<~6xf32>, <i32>) -> <~6xf32>""",
        "<~6xf32>",
        lambda x: np.append(x[:5], np.float32(7)),
    ),
    "scatter": (
        """%0 = stablehlo.iota dim = 0 : <6xi32>
        %r = "stablehlo.scatter"(%x, %0, %cut) ({
        ^bb0(%a: <f32>, %b: <f32>):
          %1 = stablehlo.add %a, %b : <f32>
          stablehlo.return %1 : <f32>
        }) {scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0],
          scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}
          : (<6xf32>, <6xi32>, <~6xf32>) -> <6xf32>""",
        "<6xf32>",
        lambda x: X + np.pad(x, (0, 6 - len(x))),
    ),
    "callee": (
        "%r = call @drop_last(%cut) : (<~6xf32>) -> <~6xf32>",
        "<~6xf32>",
        lambda x: x[:-1],
    ),
    "loop that keeps the size": (
        """%i, %r = stablehlo.while(%k = %zero, %y = %cut) : <i32>, <~6xf32>
        cond {
          %0 = stablehlo.compare LT, %k, %n : (<i32>, <i32>) -> <i1>
          stablehlo.return %0 : <i1>
        } do {
          %0 = stablehlo.add %k, %one : <i32>
          %1 = stablehlo.add %y, %cut : <~6xf32>
          stablehlo.return %0, %1 : <i32>, <~6xf32>
        }""",
        "<~6xf32>",
        lambda x: x * (len(x) + 1),
    ),
    "loop that changes it": (
        f"""%total, %r = stablehlo.while(%t = %none, %y = %cut) : <f32>, <~6xf32>
        cond {{
          %0 = {SUM.format("%y")} : (<~6xf32>, <f32>) -> <f32>
          %most = stablehlo.constant dense<4.0> : <f32>
          %1 = stablehlo.compare GT, %0, %most : (<f32>, <f32>) -> <i1>
          stablehlo.return %1 : <i1>
        }} do {{
          %0 = func.call @drop_last(%y) : (<~6xf32>) -> <~6xf32>
          stablehlo.return %t, %0 : <f32>, <~6xf32>
        }}""",
        "<~6xf32>",
        lambda x: x[:2],
    ),
    "branches": (
        """%r = "stablehlo.case"(%n) ({
          stablehlo.return %x : <6xf32>
        }, {
          stablehlo.return %cut : <~6xf32>
        }, {
          %0 = func.call @drop_last(%cut) : (<~6xf32>) -> <~6xf32>
          stablehlo.return %0 : <~6xf32>
        }) : (<i32>) -> <~6xf32>""",
        "<~6xf32>",
        lambda x: [X, x, x[:-1]][min(len(x), 2)],
    ),
}
DROP_LAST = """
func.func private @drop_last(%y: <~6xf32>) -> <~6xf32> {
  %one = stablehlo.constant dense<1> : <i32>
  %0 = stablehlo.get_dimension_size %y, dim = 0 : (<~6xf32>) -> <i32>
  %1 = stablehlo.maximum %0, %one : <i32>
  %2 = stablehlo.subtract %1, %one : <i32>
  %3 = stablehlo.set_dimension_size %y, %2, dim = 0 : (<~6xf32>, <i32>) -> <~6xf32>
  return %3 : <~6xf32>
}"""


def spelled(text, encoding="#stablehlo.bounds<{}>"):
    """`<~6x4xf32>` is short for a tensor whose first size is open, and at most 6."""

    def tensor(found):
        *sizes, element = found[1].split("x")
        shape = "x".join([*("?" if "~" in each else each for each in sizes), element])
        bounds = ", ".join(each[1:] if "~" in each else "?" for each in sizes)
        return f"tensor<{shape}, {encoding.format(bounds)}>" if "?" in shape else f"tensor<{shape}>"

    return re.sub(r"(?<!dense)<([~\dx]*[if]\d+)>", tensor, text)


def module(body, result):
    main = f"func.func @main(%x: <6xf32>, %flags: <99xi32>) -> {result} {{{START}{body}\n"
    return f"{main}return %r : {result}\n}}{DROP_LAST}"


def flags(count):
    return (np.arange(99) < count).astype(np.int32)


@pytest.mark.parametrize("name", CASES)
def test_one_program_serves_every_size(name):
    body, result, expected = CASES[name]
    run = xlapy.compile(xlapy.parse(spelled(module(body, result))), fallback=False)
    for count in (3, 0, 1, 6, 4):
        np.testing.assert_array_equal(run(X, flags(count))[0], expected(X[:count]), strict=True)
    assert run.compilations == 1


def test_a_size_beyond_its_bound_is_an_error():
    text = spelled(module(*CASES["slice"][:2]), "#mhlo.type_extensions<bounds = [{}]>")
    run = xlapy.compile(xlapy.parse(text), "reference")
    assert np.asarray(run(X, flags(2))[0]).tolist() == [2]
    with pytest.raises(xlapy.CheckError, match=r"from 0 to the bound.*got 7"):
        run(X, flags(7))


def test_an_input_may_be_any_size_up_to_its_bound():
    text = """func.func @main(%x: <~6xf32>) -> <~6xf32> {
      %0 = stablehlo.iota dim = 0 : <6xf32>
      %1 = stablehlo.add %x, %0 : (<~6xf32>, <6xf32>) -> <~6xf32>
      return %1 : <~6xf32>
    }"""
    run = xlapy.compile(xlapy.parse(spelled(text)), "reference")
    for count in (2, 5, 6, 0):
        np.testing.assert_array_equal(run(X[:count])[0], X[:count] + np.arange(count))
    with pytest.raises(xlapy.XlapyError, match="axis 0 of input 0 has size 7, but its bound is 6"):
        run(np.zeros(7, np.float32))


def test_a_slice_between_computed_places_runs_in_a_loop():
    body = f"""%i, %r = stablehlo.while(%k = %zero, %t = %none) : <i32>, <f32>
      cond {{
        %0 = stablehlo.compare LT, %k, %n : (<i32>, <i32>) -> <i1>
        stablehlo.return %0 : <i1>
      }} do {{
        %next = stablehlo.add %k, %one : <i32>
        %from = stablehlo.reshape %k : (<i32>) -> <1xi32>
        %to = stablehlo.reshape %n : (<i32>) -> <1xi32>
        %by = stablehlo.constant dense<1> : <1xi32>
        %0 = stablehlo.real_dynamic_slice %x, %from, %to, %by
          : (<6xf32>, <1xi32>, <1xi32>, <1xi32>) -> tensor<?xf32>
        %1 = {SUM.format("%0")} : (tensor<?xf32>, <f32>) -> <f32>
        %2 = stablehlo.add %t, %1 : <f32>
        stablehlo.return %next, %2 : <i32>, <f32>
      }}"""
    run = xlapy.compile(xlapy.parse(spelled(module(body, "<f32>"))), fallback=False)
    for count in (3, 0, 6):
        assert np.asarray(run(X, flags(count))[0]) == X[:count] @ X[:count]
    assert run.compilations == 1
