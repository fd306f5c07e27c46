import numpy as np
import pytest
from hypothesis import given

from tests.support.programs import (
    assert_same_bits,
    op_names,
    seeded,
    tangled_arguments,
    tangled_function,
    traced,
)
from xlapy.errors import LimitError, XlapyError
from xlapy.instructions import build_program, verify_program
from xlapy.ir import F32, Builder, TensorType, evaluate, ops, verify
from xlapy.passes import PASS_NAMES, PassOptions, clean_up, is_primitive, lower, optimize
from xlapy_conformance.case import Case
from xlapy_conformance.oracle import expect, find_mismatch
from xlapy_conformance.strategies import models, programs

VECTOR = TensorType((4,), F32)
GRAPH_PASSES = list(PASS_NAMES)[: list(PASS_NAMES).index("dce") + 1]


def with_constant_arguments(case):
    build = Builder()
    results = build.inline(case.function, *map(build.constant, case.arguments))
    return Case(build.finish(*results), ())


def assert_each_pass_keeps_values(case):
    expected, checked = expect(case), [case.function]

    def check(name, function):
        if function is not checked[-1]:
            checked.append(function)
            verify(function)
            mismatch = find_mismatch(expected, evaluate(function, case.arguments))
            assert mismatch is None, f"after {name}"

    optimize(case.function, PassOptions(dump=check))


@pytest.mark.integration
@seeded(250)
@given(programs())
def test_each_pass_keeps_the_values_of_random_programs(case):
    assert_each_pass_keeps_values(case)
    assert_each_pass_keeps_values(with_constant_arguments(case))


@seeded(20)
@given(models())
def test_each_pass_keeps_the_values_of_small_models(case):
    assert_each_pass_keeps_values(case)


@pytest.mark.integration
@pytest.mark.parametrize("disabled", [None, *GRAPH_PASSES])
def test_nested_control_flow_keeps_its_values_with_any_pass_off(disabled):
    options = PassOptions([disabled] if disabled else [])
    for seed in range(40 if disabled else 400):
        function, arguments = tangled_function(seed), tangled_arguments(seed)
        optimized = optimize(function, options)
        verify(optimized)
        assert_same_bits(evaluate(optimized, arguments), evaluate(function, arguments))


def test_with_every_pass_off_nothing_changes():
    function = tangled_function(7)
    assert optimize(function, PassOptions(PASS_NAMES)) is function


def test_the_dump_sees_each_pass_that_runs_and_no_other():
    seen = set()
    optimize(tangled_function(7), PassOptions({"cse"}, lambda name, function: seen.add(name)))
    # Layers are recognised only for a backend that is known to gain by it.
    assert seen == set(GRAPH_PASSES) - {"cse", "recognize_layers"}


def test_a_misspelt_pass_suggests_the_nearest():
    with pytest.raises(XlapyError, match=r"'simplfy'\. Did you mean 'simplify'"):
        PassOptions({"simplfy"})


def test_clean_up_builds_only_what_the_backend_supports():
    function = traced(lambda b, x: b.add(b.divide(x, 2), -0.0), VECTOR)
    assert op_names(clean_up(function)) == ["divide"]
    assert op_names(clean_up(function, supports=is_primitive)) == ["multiply"]


def test_calls_that_multiply_are_refused_before_they_are_inlined():
    function = traced(lambda b, x: b.exp(x), VECTOR)
    for _ in range(40):
        call = ops.Call(function)
        function = traced(lambda b, x, call=call: b.apply(call, b.apply(call, x)), VECTOR)
    for stage in (optimize, build_program, lambda each: lower(each, is_primitive)):
        with pytest.raises(LimitError, match="the limit is 500,000"):
            stage(function)


@pytest.mark.integration
def test_a_chain_of_twenty_thousand_ops_goes_through_every_stage():
    build = Builder()
    value = step = build.input((4,), np.int32)
    for _ in range(10_000):
        value = build.negate(build.add(value, step))
    lowered = clean_up(lower(optimize(build.finish(value)), is_primitive), supports=is_primitive)
    program = build_program(lowered)
    verify_program(program)
    assert len(program.body) >= 20_000
    assert program.arena.size <= 128
