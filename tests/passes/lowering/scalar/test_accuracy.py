"""Each approximated function stays within its documented bound."""

import os
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from mpmath import mp

from tests.support.scalar_math import (
    all_pairs,
    assert_identical,
    function_of,
    lowered,
    reference,
    run_in_32_bits,
    run_lowered,
    run_on_cpu,
    special_values,
    ulp_errors,
    worst_error,
)
from xlapy.ir import ops
from xlapy.ir.accuracy import ULP_BOUNDS
from xlapy.ir.types import F32, F64
from xlapy.passes.lowering.scalar.double_word import PI

pytestmark = pytest.mark.integration

COUNT = 600_000 if os.environ.get("XLAPY_FULL") == "1" else 12_000
#: NumPy rounds every product. The `cpu` backend fuses products into sums where it can.
SETTINGS = [
    (F32, run_lowered),
    (F32, run_in_32_bits),
    (F64, run_lowered),
    (F32, run_on_cpu),
    (F64, run_on_cpu),
]
each_setting = pytest.mark.parametrize(
    ("element", "run"), SETTINGS, ids=lambda x: getattr(x, "name", None)
)
each_function = pytest.mark.parametrize("kind", ULP_BOUNDS)


def bound(kind, element, run):
    return ULP_BOUNDS[kind].ulps(element, has_f64=run is not run_in_32_bits)


@each_setting
@each_function
def test_error_is_within_the_bound(kind, element, run):
    error, operands = worst_error(kind, element, run, COUNT)
    assert error <= bound(kind, element, run), operands


@each_setting
@each_function
def test_zeros_infinities_and_nans_are_exact(kind, element, run):
    values = special_values(element.dtype)
    if kind in (ops.Zeta, ops.Polygamma):
        values = np.array([-2, -1.5, -1, -0.0, 0, 1, 2, 2.5, 3, np.inf, np.nan], element.dtype)
    arrays = [values] if kind.arity == 1 else all_pairs(values)
    actual, expected = run(kind(), *arrays), reference(kind(), *arrays)
    special = (expected == 0) | ~np.isfinite(expected) | ~np.isfinite(actual)
    assert_identical(actual[special], expected[special], *(array[special] for array in arrays))


def hardest_angles(dtype):
    """For each exponent, a float very close to a multiple of pi / 2, from a continued fraction."""
    info = np.finfo(dtype)
    for exponent in range(-info.nmant, info.maxexp - info.nmant):
        turns = Fraction(2) ** (exponent + 1) / PI
        yield turns.limit_denominator(2 ** (info.nmant + 1) - 1).denominator * 2.0**exponent


@each_setting
def test_angles_near_a_multiple_of_a_quarter_turn(element, run):
    angles = np.array(list(hardest_angles(element.dtype)), element.dtype)
    for kind, exact in ((ops.Sine, mp.sin), (ops.Cosine, mp.cos), (ops.Tan, mp.tan)):
        expected = np.array([float(exact(angle)) for angle in angles.tolist()], element.dtype)
        assert ulp_errors(run(kind(), angles), expected).max() <= bound(kind, element, run)


@each_setting
def test_whole_powers_and_roots_are_exact(element, run):
    base, exponent = (x.astype(element.dtype) for x in all_pairs(np.arange(-8.0, 9)))
    base, exponent = base[exponent >= 0], exponent[exponent >= 0]
    assert_identical(run(ops.Power(), base, exponent), base**exponent, base, exponent)
    roots = np.arange(-250, 250, dtype=element.dtype)
    assert_identical(run(ops.Cbrt(), roots * roots * roots), roots)


@each_setting
@pytest.mark.parametrize("kind", [ops.Tanh, ops.Erf, ops.Logistic, ops.Sine, ops.Cosine])
def test_bounded_functions_never_pass_one(kind, element, run):
    assert np.abs(run(kind(), np.linspace(-40, 40, 50_000, dtype=element.dtype))).max() <= 1


@each_setting
def test_zeta_across_zero(element, run):
    s, q = (x.astype(element.dtype).ravel() for x in np.meshgrid([2, 3, 6], np.arange(-40.3, 0)))
    errors = ulp_errors(run(ops.Zeta(), s, q), reference(ops.Zeta(), s, q))
    assert errors.max() <= bound(ops.Zeta, element, run)


@pytest.mark.parametrize(
    ("kind", "budget"),
    [(ops.Exp, 29), (ops.Log, 41), (ops.Tanh, 37), (ops.Logistic, 33), (ops.Erf, 52)],
)
def test_the_common_functions_stay_short(kind, budget):
    function = lowered(function_of(kind(), [np.zeros(8, np.float32)]))
    free = (ops.Constant, ops.BroadcastInDim, ops.Bitcast)
    assert sum(not isinstance(node.op, free) for node in function.nodes) <= budget
    assert all(F64 not in node.elements for node in function.nodes)


def test_the_manual_states_these_bounds():
    page = (Path(__file__).parents[4] / "docs/numerics.md").read_text()
    rows = re.findall(r"^\| `(\w+)`" + r" \| (\d+) \((\d+)\)" * 3, page, re.MULTILINE)
    assert {name: tuple(map(int, cells[::2])) for name, *cells in rows} == {
        kind.name: (row.f32, row.ulps(F32, has_f64=False), row.f64)
        for kind, row in ULP_BOUNDS.items()
    }
    for _, *cells in rows:
        assert all(int(seen) <= int(limit) for limit, seen in zip(cells[::2], cells[1::2]))
