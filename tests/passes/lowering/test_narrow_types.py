"""Emulated narrow types give the reference's bits."""

import numpy as np
import pytest

from tests.support.scalar_math import (
    all_pairs,
    assert_identical,
    edge_values,
    lowered,
    on_cpu,
    random_bits,
    reference,
    run_in_32_bits,
    run_lowered,
    run_on_cpu,
    ulp_errors,
)
from xlapy.ir import Builder, TensorType, ops
from xlapy.ir.accuracy import ULP_BOUNDS
from xlapy.ir.interpreter import evaluate
from xlapy.ir.numerics import convert, from_bits, to_bits
from xlapy.ir.types import BF16, ELEMENT_TYPES, F16, F32, F64, I4, I32, I64, U16, U32, U64
from xlapy.passes import is_primitive
from xlapy.passes.lowering.narrow_conversion import is_narrow

REAL = [element for element in ELEMENT_TYPES.values() if not element.is_complex]
NARROW = [element for element in REAL if is_narrow(element)]
FLOATS = [element for element in NARROW if element.is_float]
ELEMENTWISE = [
    *(
        kind()
        for kind in (
            *(ops.Add, ops.Subtract, ops.Multiply, ops.Divide, ops.Remainder, ops.Maximum),
            *(ops.Minimum, ops.Negate, ops.Abs, ops.Sign, ops.Floor, ops.Ceil, ops.Sqrt),
            *(ops.RoundNearestAfz, ops.RoundNearestEven, ops.IsFinite, ops.IsInf, ops.NextAfter),
            *(ops.And, ops.Or, ops.Xor, ops.Not, ops.ShiftLeft, ops.ShiftRightLogical, ops.Mulhi),
            *(ops.ShiftRightArithmetic, ops.Popcnt, ops.CountLeadingZeros, ops.Square),
        )
    ),
    ops.Compare("LT"),
]


def every_value(element):
    return from_bits(np.arange(2**element.bits), element)


def operands(op, element):
    if op.arity == 1:
        return [every_value(element)]
    if element.bits <= 8:
        return all_pairs(every_value(element))
    return all_pairs(edge_values(element, 150))


def around_ties(element, source):
    """Every midpoint between two values of `element`, and its neighbours in `source`."""
    with np.errstate(invalid="ignore"):
        values = every_value(element).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    values = np.append(values, 2 * values[-1] - values[-2])
    bits = to_bits(convert((values[1:] + values[:-1]) / 2, source))
    return from_bits(np.concatenate([bits - 1, bits, bits + 1]), source)


@pytest.mark.parametrize("element", NARROW, ids=str)
def test_every_value_converts_to_every_type(element):
    values = every_value(element)
    for target in REAL:
        op = ops.Convert(target)
        assert_identical(run_lowered(op, values), reference(op, values), values)


@pytest.mark.parametrize("element", NARROW, ids=str)
def test_conversion_from_every_primitive_type(element):
    op = ops.Convert(element)
    for source in set(REAL) - set(NARROW):
        values = np.concatenate([edge_values(source, 5000), around_ties(element, source)])
        run = run_lowered if source.bits == 64 else run_in_32_bits
        assert_identical(run(op, values), reference(op, values), values)


@pytest.mark.parametrize("element", [each for each in FLOATS if each.name != "f8E8M0FNU"], ids=str)
def test_a_double_rounds_to_the_nearest_value(element):
    with np.errstate(invalid="ignore"):
        grid = np.unique(every_value(element).astype(np.float64))
    grid = grid[np.isfinite(grid)]
    ties = (grid[1:] + grid[:-1]) / 2
    for side, expected in ((-np.inf, grid[:-1]), (np.inf, grid[1:])):
        assert np.array_equal(convert(np.nextafter(ties, side), element).astype(float), expected)
    assert not np.any(to_bits(convert(ties, element)) & 1)


@pytest.mark.parametrize("source", [I32, U32, I64, U64], ids=str)
@pytest.mark.parametrize("run", [reference, run_lowered])
def test_a_wide_integer_is_rounded_once(source, run):
    power = 1 << (source.bits - 2)
    tie = power + (power >> 8)
    result = run(ops.Convert(BF16), np.array([tie - 1, tie, tie + 1], source.dtype))
    assert result.astype(float).tolist() == [power, power, power + (power >> 7)]


@pytest.mark.parametrize("element", NARROW, ids=str)
def test_exact_elementwise_ops(element):
    extra = ops.Compare("LE", total_order=True) if element.is_float else ops.Power()
    for op in (*ELEMENTWISE, extra):
        if element.kind in op.kinds:
            arrays = operands(op, element)
            assert_identical(run_in_32_bits(op, *arrays), reference(op, *arrays), op, *arrays)


@pytest.mark.parametrize("element", FLOATS, ids=str)
def test_reduce_precision(element):
    values = every_value(element)
    for bits in [(1, 0), (2, 1), (3, 2), (4, 3), (5, 0), (5, 2), (5, 10), (8, 7), (11, 52)]:
        op = ops.ReducePrecision(*bits)
        assert_identical(run_in_32_bits(op, values), reference(op, values), op, values)


@pytest.mark.parametrize("element", [F16, BF16], ids=str)
@pytest.mark.parametrize("kind", [kind for kind in ULP_BOUNDS if kind.arity == 1])
def test_functions_of_every_half_precision_value(kind, element):
    values = every_value(element)
    actual, expected = run_in_32_bits(kind(), values), reference(kind(), values)
    errors = ulp_errors(actual, expected, ULP_BOUNDS[kind].floor)
    assert errors.max() <= ULP_BOUNDS[kind].ulps(element)


def run_body(body, *arrays, supports=is_primitive):
    function = Builder.trace([TensorType.of(array) for array in arrays], body)
    return evaluate(lowered(function, supports), arrays), evaluate(function, arrays)


@pytest.mark.parametrize("element", NARROW, ids=str)
def test_moving_keeps_every_bit(element):
    def body(build, x, fill, index):
        padded = build.pad(build.transpose(x, (1, 0)), fill, (1, 0), (0, 2))
        return build.apply(ops.DynamicSlice((3, 8)), padded, index, index)

    x = random_bits(element, 600, np.random.default_rng(0)).reshape(20, 30)
    (actual,), (expected,) = run_body(body, x, x[0, 0, ...], np.array(5, I4.dtype))
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("element", [F16, BF16], ids=str)
def test_sums_and_dots_accumulate_in_f32(element):
    def body(build, x):
        wide = build.apply(ops.DotGeneral((), (), (0,), (0,), F32), x, x)
        return build.reduce_sum(x, 0), build.matmul(x, x), wide

    actual, _ = run_body(body, np.ones(4096, element.dtype))
    assert [float(total) for total in actual] == [4096] * 3


@pytest.mark.parametrize("element", NARROW, ids=str)
def test_ops_with_regions(element):
    def body(build, x):
        scalar = x.type.with_shape(())
        less = Builder.trace(
            (scalar, scalar), lambda b, p, q: b.apply(ops.Compare("LT", element.is_float), p, q)
        )
        double = Builder.trace((scalar,), lambda b, p: b.divide(b.add(p, p), 1))
        return (
            build.apply(ops.Sort(0, less), x),
            build.apply(ops.Map(double), x),
            build.reduce_max(x, 0),
            build.iota((20,), element),
            *build.apply_all(ops.TopK(3), x),
        )

    for actual, expected in zip(
        *run_body(body, random_bits(element, 24, np.random.default_rng(1)))
    ):
        assert_identical(actual, expected)


def test_a_backend_that_only_converts_is_left_to_convert():
    def supports(node):
        return isinstance(node.op, ops.Convert) or (is_primitive(node) and U16 not in node.elements)

    def body(build, x):
        return build.convert(build.reshape(build.add(x, x), (2, 2)), F64)

    function = lowered(Builder.trace([TensorType((4,), BF16)], body), supports)
    assert {type(node.op) for node in function.nodes} == {ops.Convert, ops.Add, ops.Reshape}


@pytest.mark.parametrize("element", NARROW, ids=str)
def test_conversions_and_arithmetic_on_the_cpu(element):
    def body(build, x, y):
        # The product must be rounded to the narrow type, not fused into the sum.
        return build.convert(x, F32), build.add(build.multiply(x, y), x), build.maximum(x, y)

    arrays = operands(ops.Add(), element)
    function = Builder.trace(map(TensorType.of, arrays), body)
    for actual, expected in zip(on_cpu(function, *arrays), evaluate(function, arrays)):
        assert_identical(actual, expected, *arrays)
    op, doubles = ops.Convert(element), around_ties(element, F64)
    assert_identical(run_on_cpu(op, doubles), reference(op, doubles), doubles)
