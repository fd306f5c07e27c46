"""Type rules of the elementwise ops, and the results that the StableHLO spec leaves open."""

import numpy as np
import pytest
from mpmath import mp

from tests.support.scalar_math import assert_identical, reference, run_lowered, ulp_errors
from xlapy.ir import TensorType, ops
from xlapy.ir.op import OpTypeError
from xlapy.ir.types import BF16, BOOL, C64, C128, ELEMENT_TYPES, F16, F32, F64, I4, I8, I32, U8, U32

MIN, MAX = I32.integer_range
nan, inf = np.nan, np.inf


def i32(*values):
    return np.array(values, np.int32)


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("run", [reference, run_lowered])
@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        (ops.Divide(), [i32(9, MIN, -9), i32(0, -1, 2)], i32(-1, MIN, -4)),
        (ops.Remainder(), [i32(9, MIN, -9), i32(0, -1, 2)], i32(9, 0, -1)),
        (ops.ShiftRightArithmetic(), [i32(-20, 20, -20), i32(40, 32, 2)], i32(-1, 0, -5)),
        (ops.ShiftLeft(), [i32(1, 1, 1), i32(31, 32, -1)], i32(MIN, 0, 0)),
        (ops.Convert(I32), [f32(nan, 5e9, -5e9, -2.7)], i32(0, MAX, MIN, -2)),
        (ops.Convert(I4), [f32(nan, 100, -100, -2.7)], i32(0, 7, -8, -2).astype(I4.dtype)),
        (
            ops.Power(),
            [i32(2, 1, -1, -1, 0, 2), i32(-1, -5, -5, -4, 0, 64)],
            i32(0, 1, -1, 1, 1, 0),
        ),
        (ops.Power(), [f32(1, nan, -8, -0.0), f32(nan, 0, 0.5, -3)], f32(1, 1, nan, -inf)),
        (ops.Maximum(), [f32(3, nan, -0.0), f32(nan, 7, 0)], f32(nan, nan, 0)),
        (ops.Minimum(), [f32(3, nan, 0), f32(nan, 7, -0.0)], f32(nan, nan, -0.0)),
        (ops.Abs(), [i32(MIN)], i32(MIN)),
        (ops.RoundNearestAfz(), [f32(0.49999997, -0.5, 2.5, -0.2)], f32(0, -1, 3, -0.0)),
        (ops.ReducePrecision(5, 10), [f32(65505, 65520, -1e-6, nan)], f32(65504, inf, -0.0, nan)),
        (ops.ReducePrecision(5, 0), [f32(nan, 1.5, 3)], f32(inf, 2, 2)),
        (ops.Mulhi(), [i32(MIN, -1, MAX), i32(MIN, 1, 2)], i32(1 << 30, -1, 0)),
        (ops.BitcastResize(U8), [i32(0x01020304)], np.array([[4, 3, 2, 1]], np.uint8)),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_defined_results(op, operands, expected, run):
    assert_identical(run(op, *operands), expected)


def tensor(element, *shape):
    return TensorType(shape, element)


@pytest.mark.parametrize(
    ("op", "operands", "constraint"),
    [
        (ops.Add(), [tensor(F32, 2), tensor(F32, 3)], "C1"),
        (ops.Add(), [tensor(F32), tensor(F64)], "C1"),
        (ops.Add(), [tensor(F32)], "inputs"),
        (ops.Subtract(), [tensor(BOOL)] * 2, "I1"),
        (ops.Abs(), [tensor(U32)], "I1"),
        (ops.Exp(), [tensor(I32)], "I1"),
        (ops.Erf(), [tensor(C64)], "I1"),
        (ops.ShiftLeft(), [tensor(F32)] * 2, "I1"),
        (ops.Complex(), [tensor(F16)] * 2, "I1"),
        (ops.Compare("<"), [tensor(F32)] * 2, "I3"),
        (ops.Compare("LT", total_order=True), [tensor(I32)] * 2, "C3"),
        (ops.Select(), [tensor(I8), tensor(F32), tensor(F32)], "I1"),
        (ops.Bitcast(I8), [tensor(F32)], "C1"),
        (ops.Bitcast(F64), [tensor(C64)], "C2"),
        (ops.BitcastResize(I32), [tensor(I8, 3)], "C1"),
        (ops.BitcastResize(I32), [tensor(F32)], "C1"),
        (ops.BitcastResize(F32), [tensor(C128)], "C2"),
        (ops.ReducePrecision(0, 3), [tensor(BF16)], "C2"),
        (ops.ReducePrecision(3, -1), [tensor(BF16)], "C3"),
    ],
    ids=str,
)
def test_refusals_name_the_constraint(op, operands, constraint):
    with pytest.raises(OpTypeError) as refusal:
        op.infer(operands)
    assert refusal.value.constraint == constraint


def concrete_elementwise_ops():
    for kind in vars(ops).values():
        concrete = isinstance(kind, type) and issubclass(kind, ops.Elementwise)
        if concrete and not kind.__subclasses__() and not kind.__attrs_attrs__:
            yield kind()


@pytest.mark.parametrize("op", list(concrete_elementwise_ops()), ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 1)], ids=str)
def test_the_result_is_an_array_of_the_inferred_type(op, shape):
    for element in ELEMENT_TYPES.values():
        if element.kind not in op.kinds or (op == ops.Complex() and element.bits < 32):
            continue
        arrays = [np.ones(shape, element.dtype)] * op.arity
        if op == ops.Select():
            arrays[0] = np.ones(shape, bool)
        result = reference(op, *arrays)
        assert isinstance(result, np.ndarray)
        assert op.infer(list(map(TensorType.of, arrays))) == (TensorType.of(result),)


@pytest.mark.parametrize(
    ("op", "exact", "low", "high", "floor"),
    [
        (ops.ErfInv(), mp.erfinv, -1, 1, 0),
        (ops.Lgamma(), lambda x: mp.log(abs(mp.gamma(x))), -30, 30, 4),
        (ops.Digamma(), mp.digamma, -30, 30, 4),
        (ops.BesselI1e(), lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), -60, 60, 0),
        (ops.Zeta(), lambda x: mp.zeta(x, x), 1, 12, 0),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_special_functions_against_high_precision(op, exact, low, high, floor):
    x = np.random.default_rng(0).uniform(low, high, 200)
    with mp.workdps(40):
        expected = np.array([float(exact(mp.mpf(each))) for each in x])
    assert ulp_errors(reference(op, *[x] * op.arity), expected, floor).max() <= 16


def test_ulp_errors():
    largest = np.finfo(np.float32).max
    actual = f32(1 + 2**-22, nan, nan, 1, inf, inf, 3e-45)
    expected = f32(1, nan, 1, nan, inf, largest, 0)
    assert ulp_errors(actual, expected).tolist() == [2, 0, inf, inf, 0, 1, 2]
    assert ulp_errors(f32(2**-23), f32(0), floor=1).tolist() == [1]
