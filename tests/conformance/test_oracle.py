"""The oracle allows every legal rounding, and little else."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from xlapy.backend import Deviation
from xlapy.diagnose.rounding.budgets import _ROWS, budget_of
from xlapy.errors import LimitError
from xlapy.ir import BF16, BOOL, F32, F64, I32, Builder, TensorType, evaluate, ops
from xlapy.ir.accuracy import ULP_BOUNDS
from xlapy_conformance.case import Case
from xlapy_conformance.oracle import Rules, assert_conforms, expect, find_mismatch
from xlapy_conformance.strategies.choices import SeededChoices
from xlapy_conformance.strategies.composition import COMMON
from xlapy_conformance.strategies.draft import Extent
from xlapy_conformance.strategies.generators import RECIPES, model_case, program_case
from xlapy_conformance.strategies.networks import MODELS

f32 = partial(np.array, dtype=np.float32)
i32 = partial(np.array, dtype=np.int32)


def case_of(formula, *arguments):
    return Case(Builder.trace(map(TensorType.of, arguments), formula, "main"), arguments)


def accepts(case, *actual, **rules):
    return find_mismatch(expect(case, Rules(**rules)), actual) is None


def sloppy_but_legal(case, random):
    """Uses every freedom: shuffled f32 sums, fused multiply-adds and each function's budget."""
    values = dict(zip(case.function.parameters, case.arguments))
    for node in case.function.nodes:
        op, given = node.op, [values[operand] for operand in node.operands]
        results = op.compute(given)
        if node.type.element == F32:
            results = [np.asarray(perturbed(node, given, values, results[0], random)), *results[1:]]
        values.update(zip(node.results, results))
    return [values[result] for result in case.function.results]


def perturbed(node, given, values, exact, random):
    op = node.op
    if isinstance(op, ops.Add) and isinstance(node.operands[0].op, ops.Multiply):
        a, b = (values[factor].astype("f8") for factor in node.operands[0].operands)
        return (a * b + given[1]).astype("f4")
    if isinstance(op, ops.Reduce) and isinstance(op.combiner, ops.Add) and given[0].size:
        rows = np.moveaxis(given[0], op.axes, range(len(op.axes))).reshape(-1, *exact.shape)
        return np.cumsum(random.permutation(rows), 0, dtype="f4")[-1] + given[1]
    if isinstance(op, ops.DotGeneral) and given[0].dtype == np.float32:
        axes = (op.lhs_contracting, op.rhs_contracting)
        return exact if op.lhs_batch else np.tensordot(*given, axes)
    if isinstance(op, ops.Transcendental):
        moved, direction = exact, random.choice(f32([-np.inf, np.inf]), exact.shape)
        for _ in range(int(budget_of(op).wide) // 2):
            moved = np.nextafter(moved, direction)
        return np.where(np.isfinite(exact) & (exact != 0), moved, exact)
    return exact


def test_legal_rounding_raises_no_alarm_and_most_results_are_pinned_down():
    names = (*COMMON, "sine", "power", "rsqrt", "sort", "gather", "clamp", "atan2", "softmax")
    recipes, pinned = [RECIPES[name] for name in names], []
    for seed in range(3000 if os.environ.get("XLAPY_FULL") == "1" else 250):
        elements = (F32, F32, F32, F32, I32, BOOL, BF16)
        case = program_case(recipes, elements, 14, Extent.TILED, SeededChoices(seed))
        with np.errstate(all="ignore"):
            actual = sloppy_but_legal(case, np.random.default_rng(seed))
        expected = expect(case)
        assert find_mismatch(expected, actual) is None, seed
        pinned += [1 - each.unknown.mean() for each in expected if each.value.size]
    assert np.mean(pinned) > 0.9


@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_is_two_percent_off_is_rejected(name):
    case = model_case(name, SeededChoices(0))
    right = evaluate(case.function, case.arguments)
    assert accepts(case, *right)
    assert not accepts(case, *right[:-1], right[-1] * np.float32(1.02))


def test_exact_ops_are_compared_bit_for_bit():
    case = case_of(Builder.add, f32([1, -0.0, np.inf]), f32([0.1, -0.0, -np.inf]))
    assert accepts(case, f32([1.1, -0.0, -np.nan]))
    assert not accepts(case, f32([np.nextafter(f32(1.1), f32(2)), -0.0, np.nan]))
    assert not accepts(case, f32([1.1, 0.0, np.nan]))
    assert not accepts(case, f32([1.1, -0.0, np.inf]))
    assert not accepts(case, np.array([1.1, -0.0, np.nan]))
    assert not accepts(case)


def test_a_poisoned_boolean_is_not_true():
    case = case_of(Builder.not_, np.array([False]))
    assert not accepts(case, np.array([0x7B], np.uint8).view(bool))


def test_one_missing_term_shows_in_a_long_sum_of_whole_numbers():
    case = case_of(lambda b, x: b.reduce_sum(x, 0), np.ones(100_000, np.float32))
    assert accepts(case, f32(100_000))
    assert not accepts(case, f32(99_999))


def test_a_comparison_is_open_only_where_rounding_can_flip_it():
    x = f32([1, 2])
    case = case_of(lambda b, x, y: b.compare("GE", b.exp(x), y), x, f32([np.e, np.e]))
    assert accepts(case, np.array([False, True])) and accepts(case, np.array([True, True]))
    assert not accepts(case, np.array([True, False]))


@pytest.mark.parametrize(
    ("formula", "arguments", "other"),
    [
        (Builder.divide, (i32([9]), i32([0])), i32([0])),
        (Builder.shift_left, (i32([1]), i32([32])), i32([1])),
        (lambda b, x: b.convert(x, I32), (f32([5e9]),), i32([-(2**31)])),
    ],
)
def test_what_the_spec_leaves_open_binds_only_as_a_convention(formula, arguments, other):
    case = case_of(formula, *arguments)
    assert not accepts(case, other)
    assert accepts(case, other, conventions=False)


def test_a_deviation_covers_only_what_it_declares():
    case = case_of(Builder.multiply, f32([1e-40, 3]), f32([1e30, 2]))
    flushing = partial(Deviation, "flushes_subnormals")
    assert not accepts(case, f32([0, 6]))
    assert accepts(case, f32([0, 6]), deviations=(flushing(),))
    assert not accepts(case, f32([0, 6.000001]), deviations=(flushing(),))
    assert not accepts(case, f32([0, 6]), deviations=(flushing(ops=["add"]),))
    assert not accepts(case, f32([0, 6]), deviations=(flushing(elements=[F64]),))
    zero = case_of(Builder.negate, f32([0]))
    assert accepts(zero, f32([0]), deviations=(Deviation("ignores_zero_sign"),))
    lossy, nan = (Deviation("loses_nans"),), case_of(Builder.negate, f32([np.nan, 1]))
    assert accepts(nan, f32([5, -1]), deviations=lossy) and not accepts(nan, f32([5, -1]))
    assert not accepts(nan, f32([5, 5]), deviations=lossy)


@pytest.mark.parametrize("kind", ULP_BOUNDS, ids=lambda kind: kind.name)
def test_the_built_in_lowerings_fit_their_budgets(kind):
    bound, budget = ULP_BOUNDS[kind], budget_of(kind())
    assert budget.wide >= max(bound.ulps(F32), bound.ulps(F32, has_f64=False), bound.ulps(F64))
    assert budget.narrow >= bound.ulps(BF16) and budget.floor >= bound.floor


def test_an_endless_loop_is_refused():
    scalar = [TensorType((), I32)]
    always = Builder.trace(scalar, lambda b, x: b.compare("EQ", x, x))
    loop = ops.While(always, Builder.trace(scalar, lambda b, x: x))
    with pytest.raises(LimitError, match="at most 1,000 times"):
        assert_conforms(case_of(lambda b, x: b.apply(loop, x), i32(0)), [i32(0)])


def budget_table():
    """The table in Markdown, as the manual shows it."""
    lines = ["| Ops | 16 bits or fewer | f32, f64 | complex |", "|---|---|---|---|"]
    for names, row in _ROWS.items():
        ops = ", ".join(f"`{name}`" for name in names)
        ops += f" (in ULPs of {row.floor:g} for smaller results)" if row.floor else ""
        ops += " (plus one ULP per unit of the operand)" if row.grows else ""
        lines.append(f"| {ops} | {row.narrow:g} | {row.wide:g} | {row.complex or '-'} |")
    return "\n".join(lines)


def test_the_manual_shows_the_budgets_in_force():
    assert budget_table() in (Path(__file__).parents[2] / "docs" / "conformance.md").read_text()


def test_narrow_attention_may_round_its_weights_before_it_divides_them():
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((1, 1, n, 4)).astype(BF16.dtype) for n in (2000, 3, 3))
    case = case_of(lambda build, *given: build.apply(ops.Attention(1), *given), q, k, v)
    scores = f32(q) @ f32(k).swapaxes(2, 3)
    weights = np.exp(scores - scores.max(3, keepdims=True))

    def mixed(rounded):
        return (rounded @ f32(v) / weights.sum(3, keepdims=True)).astype(BF16.dtype)

    assert accepts(case, mixed(f32(weights.astype(BF16.dtype))))
    assert not accepts(case, mixed(weights * f32([1.03, 1, 1])))
