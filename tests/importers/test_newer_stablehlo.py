"""What JAX emits since StableHLO 1.17, written out so that any jaxlib can test it."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import xlapy
from tests.support.scalar_math import ulp_errors
from tests.support.texts import main_of, one_op, run_text
from xlapy.ir import element_type, ops


def apply(name, *arrays, backend="cpu"):
    type_ = f"{arrays[0].size}x{element_type(arrays[0].dtype)}"
    operands = ", ".join(["%a", "%b", "%c"][: len(arrays)])
    text = one_op(f"stablehlo.{name} {operands}", f"{type_} " * len(arrays), type_)
    return np.asarray(xlapy.compile(xlapy.parse(text), backend, fallback=False)(*arrays)[0])


def rounded_once(a, b, c, dtype):
    info, exact = ml_dtypes.finfo(dtype), Fraction(a) * Fraction(b) + Fraction(c)
    if not exact:
        return 0.0 if c else a * b + c
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = round(abs(exact) / unit) * unit
    return (np.inf if size > float(info.max) else float(size)) * (1 if exact > 0 else -1)


def hard_triples(dtype, count):
    """Cancellations, ties and near ties, with products from below subnormal to past overflow."""
    info, random = ml_dtypes.finfo(dtype), np.random.default_rng(0)
    lowest, digits = info.minexp - info.nmant, info.nmant + 1

    def numbers(exponents):
        bits = random.choice([1, digits // 2, digits // 2 + 1, digits], count)
        whole = random.integers(1 << (bits - 1), 1 << bits) | 1
        whole = np.where(random.random(count) < 0.1, (1 << bits) - 1, whole)
        scale = np.clip(exponents, lowest - 1, info.maxexp - 1) - bits + 1
        return np.ldexp(whole * random.choice([-1.0, 1.0], count), scale).astype(dtype)

    centres = random.choice([lowest, info.minexp, info.minexp + digits, 0, info.maxexp], count)
    product = centres + random.integers(-digits, digits, count) // random.choice([1, 8], count)
    first = random.integers(lowest, info.maxexp + digits, count)
    a, b = numbers(first), numbers(product - first)
    gaps = random.integers(-2 * digits, 2 * digits, count) * random.choice([1, 1, 40], count)
    with np.errstate(all="ignore"):
        c = np.where(random.random(count) < 0.2, -(a * b), numbers(product + gaps))
    return a, b, np.where(np.isfinite(c), c, info.max).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [(np.float32, "cpu"), (np.float64, "cpu"), (np.float16, "cpu"), (np.float32, "npu")],
)
def test_fma_rounds_once(dtype, backend):
    triples = hard_triples(dtype, 4000)
    expected = [rounded_once(*each, dtype) for each in zip(*[x.tolist() for x in triples])]
    actual = apply("fma", *triples, backend=backend)
    np.testing.assert_array_equal(actual, np.array(expected, dtype))
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))


def test_fma_of_infinities():
    inf, nan = np.inf, np.nan
    rows = [(inf, 0, 1, nan), (inf, 1, -inf, nan), (1e38, 1e38, -inf, -inf), (-inf, 2, 1, -inf)]
    *operands, expected = np.array([*rows, (1, 1, nan, nan)], np.float32).T
    np.testing.assert_array_equal(apply("fma", *operands), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_exp2_and_log2_are_exact_at_powers_of_two_and_close_elsewhere(dtype):
    info = ml_dtypes.finfo(dtype)
    whole = np.arange(info.minexp - info.nmant, info.maxexp)
    others = np.concatenate([np.linspace(-100, 100, 999), [0, np.inf, -np.inf, np.nan]])
    for name, exact, exactly, ulps in (
        ("exp2", whole, np.ldexp(1.0, whole), 2),
        ("log2", np.ldexp(1.0, whole), whole, 3),
    ):
        given = np.concatenate([exact, others]).astype(dtype)
        actual = apply(name, given)
        np.testing.assert_array_equal(actual[: whole.size].astype(float), exactly)
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(given.astype(float)).astype(dtype)
        assert ulp_errors(actual, expected).max() <= ulps


@pytest.mark.parametrize("name", ["exp2", "log2"])
def test_exp2_and_log2_of_complex_numbers(name):
    z = np.array([1 + 2j, -3 + 0.5j], np.complex64)
    np.testing.assert_allclose(apply(name, z, backend="reference"), getattr(np, name)(z), 1e-6)


@pytest.mark.parametrize(("name", "expected"), [("lgamma", np.log(2)), ("digamma", 0.92278434)])
def test_the_gamma_functions_as_custom_calls(name, expected):
    call = f"stablehlo.custom_call @cpu_{name}_ffi(%a) {{mhlo.backend_config = {{}}}}"
    assert run_text(one_op(call, "f32", "f32"), np.float32(3))[0] == pytest.approx(expected)


INLINE_MESH = (
    '#stablehlo.mesh<axes=[<name = "a", size = 2>, <name = "b", size = 4>], '
    "device_ids=dense<[7, 6, 5, 4, 3, 2, 1, 0]> : tensor<8xi64>>"
)


def groups_of(mesh, *axes):
    listed = ", ".join(f"#stablehlo.axis_ref<name = {each}>" for each in axes)
    groups = f"#stablehlo.replica_group_mesh_axes<mesh = {mesh}, axes = [{listed}]>"
    op = f'"stablehlo.collective_broadcast"(%a) <{{replica_groups = {groups}}}>'
    main = main_of(f'module {{ sdy.mesh @m = <["a"=2, "b"=4]>\n{one_op(op, "f32", "f32")}}}')
    (op,) = (x.op for x in main.nodes if isinstance(x.op, ops.CollectiveBroadcast))
    return list(map(list, op.replica_groups))


def test_replica_groups_by_the_axes_of_a_mesh():
    assert groups_of("@m", '"a"') == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert groups_of("@m", '"b"', '"a"') == [[0, 4, 1, 5, 2, 6, 3, 7]]
    assert groups_of("@m", '"b", sub_axis_info = (1)2') == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert groups_of(INLINE_MESH, '"b"') == [[7, 6, 5, 4], [3, 2, 1, 0]]
    for axes in (['"c"'], ['"a"', '"a"'], ['"b", sub_axis_info = (1)3']):
        with pytest.raises(xlapy.XlapyError, match="distinct axes"):
            groups_of("@m", *axes)


def test_a_block_scaled_product_is_refused_rather_than_left_unscaled():
    numbers = "#stablehlo.dot<lhs_contracting_dimensions = [0], rhs_contracting_dimensions = [0]>"
    op = f'"stablehlo.dot_general"(%a, %b, %c) <{{dot_dimension_numbers = {numbers}}}>'
    with pytest.raises(xlapy.XlapyError, match="2 operand"):
        run_text(one_op(op, "2xf32 2xf32 1xf32", "f32"), *np.ones((2, 2), "f4"), np.ones(1, "f4"))
