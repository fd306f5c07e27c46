"""Tiled kernels against the reference. The simulator checks each run for races as well."""

import random
import re

import numpy as np
import pytest

import xlapy
from tests.support.kernel_cases import CASES, inputs_for
from tests.support.npu import bf16_matmul, executable_of, measure
from tests.support.programs import tangled_arguments, tangled_function, traced
from tests.support.texts import FULL
from xlapy.ir import F32, F64, I8, I32, Builder, TensorType, evaluate, ops
from xlapy.kernels import LocalMemoryError
from xlapy.runtime import UnsupportedNodesError
from xlapy_conformance.checks import list_checks
from xlapy_conformance.settings import Settings
from xlapy_conformance.strategies import assert_conforms
from xlapy_npu.support import ELEMENTS

SMALL = "npu:scratchpad=8KiB,accumulators=1KiB,array=8"


def assert_exact(function, inputs, backend):
    outputs, counters = measure(function, inputs, backend)
    for got, wanted in zip(outputs, evaluate(function, inputs), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
    return counters


def is_small(name):
    function = CASES[name]()
    return sum(each.type.size for each in (*function.parameters, *function.results)) < 40_000


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "npu") for name in CASES] + [(name, SMALL) for name in CASES if FULL or is_small(name)],
)
def test_kernel(name, backend):
    function = CASES[name]()
    assert_exact(function, inputs_for(function), backend)


@pytest.mark.parametrize("seed", range(60 if FULL else 8))
def test_loops_branches_and_updates_in_place(seed):
    assert_exact(tangled_function(seed), tangled_arguments(seed), "npu")


def _sampled_checks():
    checks = list_checks(Settings(backend="npu", elements=("f32", "i32", "bf16", "i8")))
    checks = [each for each in checks if each.generator_for]
    # One sort in small tiles takes the simulator a minute.
    quick = [each for each in checks if "sort" not in each.id and "top_k" not in each.id]
    return checks if FULL else random.Random(0).sample(quick, 24)


@pytest.mark.integration
@pytest.mark.parametrize("check", _sampled_checks(), ids=lambda check: check.id)
def test_the_kits_programs_in_many_small_tiles(check):
    generator = check.generator_for(sorted(ELEMENTS, key=str))
    for case, _ in check.cases(generator, 0):
        if FULL or sum(each.size for each in case.arguments) < 5000:
            run = xlapy.compile(case.function, SMALL, fallback="reference", poison=True)
            assert_conforms(case, [np.asarray(each) for each in run(*case.arguments)])


def test_a_tiled_array_is_carried_through_a_loop_and_reshaped():
    def body(build, x):
        types = [TensorType((), I32), x.type]
        condition = Builder.trace(types, lambda b, i, _: b.compare("LT", i, 3))
        step = Builder.trace(types, lambda b, i, y: (b.add(i, 1), b.add(y, y)))
        _, y = build.apply_all(ops.While(condition, step), build.constant(0, I32), x)
        return y, build.reshape(y, (35, 45)), build.negate(build.reshape(x, (7, 225))), x

    function = traced(body, TensorType((21, 75), F32))
    for backend in ("npu", SMALL):
        assert_exact(function, inputs_for(function), backend)


def test_narrow_factors_are_summed_wide_on_the_matrix_unit():
    types = TensorType((64, 600), I8), TensorType((600, 64), I8)
    op = ops.DotGeneral((), (), (1,), (0,), I32)
    function = traced(lambda b, x, y: b.apply(op, x, y), *types)
    inputs = [np.full(each.shape, -128, np.int8) for each in types]
    assert assert_exact(function, inputs, "npu")["matrix_cycles"] > 0
    assert "i8@" in re.search("matmul.*", executable_of(function).listings()["assembly"])[0]
    assert assert_exact(*bf16_matmul(70, 600, 90), "npu")["matrix_cycles"] > 0


def test_bias_and_activation_never_leave_the_chip():
    function = CASES["dense8x128x128"]()
    assert assert_exact(function, inputs_for(function), "npu")["store_bytes"] == 8 * 128 * 4


def test_softmax_and_overlapping_windows_load_their_input_about_once():
    x = np.zeros((512, 1024), np.float32)
    softmax = traced(lambda b, x: b.apply(ops.Softmax(1), x), TensorType.of(x))
    assert measure(softmax, [x])[1]["load_bytes"] == x.nbytes
    function = CASES["convolution_depthwise"]()
    inputs = inputs_for(function)
    assert measure(function, inputs)[1]["load_bytes"] < 2 * sum(x.nbytes for x in inputs)


def test_an_embedding_lookup_moves_only_its_rows():
    table, rows = np.float32(np.arange(5000 * 96).reshape(5000, 96)), np.int32([7, 2500, -3, 9000])
    function = traced(lambda b, *x: b.apply(ops.Take(), *x), *map(TensorType.of, (table, rows)))
    assert assert_exact(function, [table, rows], "npu")["load_bytes"] == 32 + 4 * 96 * 4


def test_constants_are_packed_when_compiled():
    weights = np.float32(np.arange(3 * 40).reshape(3, 40))
    function = traced(lambda b, x: b.matmul(x, b.constant(weights)), TensorType((5, 3), F32))
    (packed,) = executable_of(function).constants
    panels = np.pad(weights, ((0, 0), (0, 24))).reshape(3, 2, 32).swapaxes(0, 1)
    assert packed.tobytes() == panels.tobytes()


@pytest.mark.parametrize("name", ["dense2x3x4", "rows(2, 3, 5)", "put1"])
def test_a_scratchpad_that_is_too_small_names_the_least_that_works(name):
    function = CASES[name]()
    with pytest.raises(xlapy.XlapyError, match="16 bytes is too small for any tiling") as caught:
        xlapy.compile(function, "npu:scratchpad=16")
    least = int(re.search(r"the minimum is (\d+) bytes", str(caught.value))[1])
    assert_exact(function, inputs_for(function), f"npu:scratchpad={least}")
    with pytest.raises(xlapy.XlapyError, match=str(LocalMemoryError(least, least - 1))):
        xlapy.compile(function, f"npu:scratchpad={least - 1}")


def test_without_f64_it_falls_back_visibly():
    function = traced(lambda b, x: b.multiply(x, x), TensorType((3,), F64))
    (fallback,) = xlapy.compile(function, "npu:f64=off", fallback="reference").report.fallbacks
    assert (fallback.op, fallback.backend) == ("multiply", "reference")
    with pytest.raises(UnsupportedNodesError):
        xlapy.compile(function, "npu:f64=off", fallback=False)
