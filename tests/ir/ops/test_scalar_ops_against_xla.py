"""The reference meaning of each elementwise op, beside XLA's on the CPU."""

import jax
import numpy as np
import pytest
from jax import lax

from tests.support.scalar_math import all_pairs, assert_identical, edge_values, reference
from xlapy.ir import ops
from xlapy.ir.numerics import widen
from xlapy.ir.types import ELEMENT_TYPES, element_type

pytestmark = pytest.mark.integration

EXACT = {
    ops.Add(): lax.add,
    ops.Subtract(): lax.sub,
    ops.Multiply(): lax.mul,
    ops.Divide(): lax.div,
    ops.Remainder(): lax.rem,
    ops.Maximum(): lax.max,
    ops.Minimum(): lax.min,
    ops.Negate(): lax.neg,
    ops.Abs(): lax.abs,
    ops.Sign(): lax.sign,
    ops.Floor(): lax.floor,
    ops.Ceil(): lax.ceil,
    ops.Sqrt(): lax.sqrt,
    ops.RoundNearestAfz(): lax.round,
    ops.RoundNearestEven(): lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    ops.IsFinite(): lax.is_finite,
    ops.NextAfter(): lax.nextafter,
    ops.Compare("LT"): lax.lt,
    ops.Compare("NE"): lax.ne,
    ops.ReducePrecision(5, 10): lambda x: lax.reduce_precision(x, 5, 10),
    ops.ReducePrecision(3, 1): lambda x: lax.reduce_precision(x, 3, 1),
    ops.And(): lax.bitwise_and,
    ops.Or(): lax.bitwise_or,
    ops.Xor(): lax.bitwise_xor,
    ops.Not(): lax.bitwise_not,
    ops.ShiftLeft(): lax.shift_left,
    ops.ShiftRightLogical(): lax.shift_right_logical,
    ops.ShiftRightArithmetic(): lax.shift_right_arithmetic,
    ops.Popcnt(): lax.population_count,
    ops.CountLeadingZeros(): lax.clz,
}
APPROXIMATE = {
    ops.Exp: lax.exp,
    ops.Expm1: lax.expm1,
    ops.Log: lax.log,
    ops.Log1p: lax.log1p,
    ops.Logistic: lax.logistic,
    ops.Tanh: lax.tanh,
    ops.Rsqrt: lax.rsqrt,
    ops.Cbrt: lax.cbrt,
    ops.Power: lax.pow,
    ops.Sine: lax.sin,
    ops.Cosine: lax.cos,
    ops.Tan: lax.tan,
    ops.Atan2: lax.atan2,
    ops.Atan: lax.atan,
    ops.Asin: lax.asin,
    ops.Acos: lax.acos,
    ops.Sinh: lax.sinh,
    ops.Cosh: lax.cosh,
    ops.Asinh: lax.asinh,
    ops.Acosh: lax.acosh,
    ops.Atanh: lax.atanh,
    ops.Erf: lax.erf,
    ops.Erfc: lax.erfc,
    ops.ErfInv: lax.erf_inv,
    ops.Lgamma: lax.lgamma,
    ops.Digamma: lax.digamma,
    ops.Polygamma: lax.polygamma,
    ops.Zeta: lax.zeta,
    ops.BesselI1e: lax.bessel_i1e,
}
ELEMENTS = [ELEMENT_TYPES[name] for name in ("i8", "ui16", "i32", "ui64", "f16", "f32", "f64")]


def on_xla(function, *arrays):
    with jax.enable_x64():
        return np.asarray(jax.jit(function)(*arrays))


def is_subnormal(array):
    """XLA:CPU flushes these to zero, even one that would round up to a normal number."""
    if not element_type(array.dtype).is_float:
        return np.zeros(array.shape, bool)
    wide = widen(array)
    return (wide != 0) & (np.abs(wide) <= np.finfo(wide.dtype).smallest_normal)


def check_identical(op, function, *arrays):
    actual = reference(op, *arrays)
    keep = ~np.any([is_subnormal(array) for array in (actual, *arrays)], axis=0)
    expected = on_xla(function, *arrays)
    assert_identical(actual[keep], expected[keep], op, *(array[keep] for array in arrays))


@pytest.mark.parametrize("op", EXACT, ids=str)
def test_exact_ops(op):
    for element in ELEMENTS:
        if element.kind in op.kinds:
            values = edge_values(element, 60)
            check_identical(op, EXACT[op], *([values] if op.arity == 1 else all_pairs(values)))


@pytest.mark.parametrize("source", ELEMENTS, ids=str)
def test_convert(source):
    values = edge_values(source, 300)
    for name in ("i1", "i4", "ui4", "ui8", "i32", "i64", "ui64", "f8E4M3FN", "bf16", "f32", "f64"):
        target = ELEMENT_TYPES[name]
        check_identical(ops.Convert(target), lambda x, to=target.dtype: x.astype(to), values)


@pytest.mark.parametrize("kind", APPROXIMATE)
def test_real_functions(kind):
    values = np.array([-np.inf, -3, -1.3, -1, -0.4, 0, 1e-9, 0.7, 1, 2, 4.6, 30, np.inf, np.nan])
    arrays = [values] if kind.arity == 1 else all_pairs(values)
    if kind in (ops.Zeta, ops.Polygamma):
        arrays = all_pairs(values[np.isfinite(values)])
    expected = on_xla(APPROXIMATE[kind], *arrays)
    np.testing.assert_allclose(reference(kind(), *arrays), expected, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize(
    "kind",
    [k for k in APPROXIMATE if ELEMENT_TYPES["complex<f64>"].kind in k.kinds and k is not ops.Cbrt],
)
def test_complex_functions(kind):
    real, imag = all_pairs(np.array([-2.5, -0.6, -1e-9, 1e-12, 0.3, 1.7]))
    arrays = [real + 1j * imag, 0.3 - imag + 1.1j * real][: kind.arity]
    expected = on_xla(APPROXIMATE[kind], *arrays)
    np.testing.assert_allclose(reference(kind(), *arrays), expected, rtol=1e-11, atol=1e-15)
