"""Graphs run on the strict device, whose compiler refuses any node outside its limits."""

import numpy as np
import pytest
from attrs import evolve
from hypothesis import given, settings

import xlapy
from tests.support.minilm import minilm_path, padded_sentences
from tests.support.programs import counted_loop
from tests.support.strict_device import StrictCompiler, strict_backend
from xlapy import Builder, XlapyError
from xlapy.backend import ConvolutionLayout
from xlapy.ir import BOOL, F16, F32, I8, I32, TensorType, evaluate, ops, verify
from xlapy.text import print_module
from xlapy_conformance.strategies import assert_conforms, programs

STRICT = strict_backend()


def whole_numbers(*shapes, dtype=np.float16):
    """Small enough that every sum of their products is exact in f16, in any order."""
    random = np.random.default_rng(0)
    return [random.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def function_of(body, arrays):
    return Builder.trace(map(TensorType.of, arrays), body, "main")


def check(body, arrays, backend=STRICT, tolerance=0, **options):
    function = function_of(body, arrays)
    run = xlapy.compile(function, backend, **{"fallback": False} | options)
    for actual, expected in zip(run(*arrays), evaluate(function, arrays), strict=True):
        np.testing.assert_allclose(np.asarray(actual), expected, 0, tolerance, strict=True)
    return run


def convolve(build, image, kernel, groups=1):
    axes, ones = (0, 1, 2, 3), (1, 1)
    window = ones, ones, ones, ones, ones, (False, False)
    op = ops.Convolution(*window, axes, axes, axes, groups, 1, image.element)
    return build.apply(op, image, kernel)


def pixel_shuffle(build, x):
    cells = build.transpose(build.reshape(x, (2, 3, 2, 2, 4, 5)), (0, 1, 4, 2, 5, 3))
    return build.reshape(cells, (2, 3, 8, 10))


def window_attention(build, x):
    windows = build.transpose(build.reshape(x, (2, 2, 3, 2, 3, 2, 4)), (0, 1, 3, 5, 2, 4, 6))
    heads = build.reshape(windows, (2, 2, 2, 2, 9, 4))
    scores = build.matmul(heads, build.transpose(heads, (0, 1, 2, 3, 5, 4)))
    mixed = build.matmul(build.apply(ops.Softmax(5), build.multiply(scores, 0.5)), heads)
    cells = build.transpose(build.reshape(mixed, (2, 2, 2, 2, 3, 3, 4)), (0, 1, 4, 2, 5, 3, 6))
    return build.reshape(cells, (2, 6, 6, 8))


@pytest.mark.parametrize(
    ("body", "shapes", "tolerance"),
    [
        (pixel_shuffle, [(2, 12, 4, 5)], 0),
        (window_attention, [(2, 6, 6, 8)], 0.004),
        (lambda *parts: convolve(*parts, groups=2), [(2, 4, 5, 5), (6, 2, 3, 3)], 0),
    ],
)
def test_high_ranks_inside_a_model_stay_on_the_device(body, shapes, tolerance):
    report = check(body, whole_numbers(*shapes), tolerance=tolerance).report
    assert (len(report.placements), report.host_steps) == (1, ())


SIX = (2, 3, 1, 2, 3, 2)
HIGH_RANK = {
    "arithmetic": lambda b, x: b.multiply(b.add(x, 1), x),
    "transpose": lambda b, x: b.transpose(x, (5, 3, 0, 4, 2, 1)),
    "broadcast": lambda b, x: b.broadcast_in_dim(x, (2, 2, 2, 3, 4, 3, 2, 2), (6, 5, 4, 2, 3, 0)),
    "iota": lambda b, x: b.add(x, b.iota(SIX, F16, 4)),
    "reduce": lambda b, x: b.reduce_sum(x, (0, 3, 5)),
    "reduce one": lambda b, x: b.reduce_max(x, 2),
    "slice": lambda b, x: b.slice(x, (1, 0, 0, 0, 1, 0), SIX, (1, 2, 1, 1, 1, 1)),
    "pad": lambda b, x: b.pad(x, 7, (1, 0, 0, 0, -1, 0), (0, 0, 2, 0, 0, 0), (0, 1, 0, 0, 0, 0)),
    "reverse": lambda b, x: b.apply(ops.Reverse((1, 5)), x),
    "concatenate": lambda b, x: b.concatenate([x, b.negate(x)], 3),
    "select": lambda b, x: b.select(b.compare("LT", x, 0), x, 5),
}


@pytest.mark.parametrize("max_rank", [3, 4])
@pytest.mark.parametrize("name", HIGH_RANK)
def test_axes_merge_to_fit_the_rank(name, max_rank):
    check(HIGH_RANK[name], whole_numbers(SIX), strict_backend(max_rank=max_rank))


def test_a_long_axis_is_cut_once_and_its_pieces_stay_on_the_device():
    (weights,) = whole_numbers((6, 21))

    def network(build, x):
        hidden = build.maximum(build.matmul(x, build.constant(weights)), 0)
        return build.matmul(hidden, build.constant(weights.T)), build.reduce_sum(hidden, 1)

    run = check(network, whole_numbers((19, 6)), strict_backend(max_dimension=8))
    assert {step.op for step in run.report.host_steps} == {"host_slice", "host_join"}
    assert len(run.report.placements) == 1


def pool(build, x):
    body = Builder.trace([x.type.with_shape(())] * 2, Builder.maximum)
    ones, edges = (1, 1, 1, 1), (0, 0, 2, 1)
    op = ops.ReduceWindow((1, 1, 3, 2), (1, 1, 2, 1), ones, (1, 1, 2, 1), edges, edges, body)
    return build.apply(op, x, build.constant(-np.inf, F16))


def look_up(build, x):
    rows = build.constant([-(2**31), 0, 7, 8, 15, 16, 20, 99], I32)
    return build.apply(ops.Take(), build.reshape(x, (21, 18)), rows)


LONG_AXIS = {
    "convolution": lambda b, x: convolve(b, x, b.constant(whole_numbers((3, 2, 3, 3))[0])),
    "pool": pool,
    "slice": lambda b, x: b.slice(x, (0, 0, 2, 1), x.shape, (1, 1, 3, 1)),
    "pad": lambda b, x: b.pad(x, 7, (0, 0, 19, -2), (0, 1, 11, 0)),
    "concatenate": lambda b, x: b.negate(b.concatenate([x, b.abs(x)], 2)),
    "iota": lambda b, x: b.add(x, b.iota(x.shape, F16, 2)),
    "take": look_up,
}


@pytest.mark.parametrize("name", LONG_AXIS)
def test_an_op_is_cut_along_the_axis_that_it_works_on(name):
    check(LONG_AXIS[name], whole_numbers((1, 2, 21, 9)), strict_backend(max_dimension=8))


@pytest.mark.parametrize("start", [(1, 3), (-4, 9)])
def test_a_device_that_cannot_scatter_updates_a_slice(start):
    arrays = [*whole_numbers((4, 6), (2, 2)), *map(np.int32, start)]
    check(lambda build, *given: build.apply(ops.DynamicUpdateSlice(), *given), arrays)


class BareCompiler(StrictCompiler):
    def supports(self, node):
        whole = (ops.Composite, ops.Tanh, ops.Logistic, ops.Rsqrt, ops.Erf)
        is_simple = isinstance(node.op, ops.CompareAs | ops.SelectNonzero | ops.Take)
        return super().supports(node) and (is_simple or not isinstance(node.op, whole))


FORMULAS = (ops.Softmax(1), ops.LayerNorm(1e-12), ops.Gelu(False), ops.Expm1(), ops.Log1p())


@pytest.mark.parametrize("op", [*FORMULAS, ops.Tanh(), ops.Logistic(), ops.Rsqrt()], ids=repr)
def test_a_narrowed_model_needs_no_f32_for_formulas(op):
    sizes = np.float32([[1e-3], [0.3], [3], [2000], [0], [0]])
    x = sizes * np.random.default_rng(0).normal(size=(6, 96)).astype(np.float32)
    x[-1] = 700
    x, bare = x.astype(np.float16), evolve(STRICT, make_compiler=BareCompiler)
    function = function_of(lambda build, y: build.apply(op, y), [x])
    with pytest.raises(XlapyError, match="no lowering fits"):
        xlapy.compile(function, bare, fallback=False)
    actual = xlapy.compile(function, bare, fallback=False, precision="f16")(x)[0]
    near_zero = 2e-3 if isinstance(op, ops.LayerNorm | ops.Gelu) else 2e-5
    np.testing.assert_allclose(actual, evaluate(function, [x])[0], 8e-3, near_zero)


@pytest.mark.parametrize("count", [1, 19])
def test_a_rescale_fits_the_rank_and_the_size(count):
    op = ops.Rescale(range(9000, 9000 + 700 * count, 700), [10] * count, 3, -1, -128, 127, I8)
    sums = whole_numbers((2, 1, 2, 19, 3), dtype=np.int32)
    check(lambda build, x: build.apply(op, x), sums, strict_backend(max_dimension=8))


def test_the_start_of_a_split_sum_counts_once():
    def total(build, x):
        return build.reduce(ops.Add(), x, 5, 0)

    check(total, whole_numbers((20,)), strict_backend(max_dimension=8))


@pytest.mark.parametrize("layout", [("NHWC", "OHWI"), ("NCHW", "HWIO"), ("CHWN", "IOHW")])
def test_convolutions_get_the_declared_layout_with_their_weights_rearranged(layout):
    image, kernel = whole_numbers((1, 3, 6, 5), (3, 3, 3, 3))

    def two_layers(build, x):
        weights = build.constant(kernel)
        return convolve(build, build.maximum(convolve(build, x, weights), 0), weights)

    run = check(two_layers, [image], strict_backend(convolution_layout=ConvolutionLayout(*layout)))
    if layout[0] != "CHWN":
        assert run.report.placements[0].ops.get("transpose", 0) <= 2


def test_a_grouped_int8_convolution_keeps_its_wide_sums():
    def body(build, image, kernel):
        axes, ones = (0, 1, 2, 3), (1, 1)
        op = ops.Convolution(ones, ones, ones, ones, ones, (0, 0), axes, axes, axes, 2, 1, I32)
        return build.apply(op, image, kernel)

    check(body, [60 * x for x in whole_numbers((1, 4, 5, 5), (6, 2, 3, 3), dtype=np.int8)])


def test_booleans_are_held_as_numbers():
    def logic(build, x, flags):
        mask = build.xor(build.and_(build.compare("GT", x, 0), flags), build.not_(flags))
        some = build.reduce(ops.Or(), mask, False, 1)
        return build.select(mask, x, 9), some, build.convert(build.convert(x, bool), F16)

    x, flags = whole_numbers((3, 4), (3, 4))
    assert len(check(logic, [x, flags > 0]).report.placements) == 1


def test_what_the_device_lacks_falls_back_with_no_host_steps_around_it():
    def mixed(build, x):
        wide = build.reshape(build.convert(build.negate(x), F32), (1, 2, 1, 3, 2))
        return build.select(build.compare("LT", wide, 0), wide, 3)

    report = check(mixed, whole_numbers((3, 4)), fallback="reference").report
    assert [each.backend for each in report.placements] == ["strict", "reference"]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(programs(elements=(F16, I8, I32, BOOL), max_steps=5))
def test_random_programs_keep_their_values_under_tight_limits(case):
    run = xlapy.compile(case.function, strict_backend(max_rank=3, max_dimension=48), "reference")
    assert_conforms(case, run(*case.arguments))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(programs(max_steps=5))
def test_narrowing_keeps_any_program_well_typed(case):
    stages = xlapy.compile(case.function, STRICT, precision="f16", lazy=True).stages()
    verify(stages.narrowed)
    assert stages.narrowed.result_types == stages.optimized.result_types


def test_a_fitted_graph_prints_as_a_file_that_runs():
    arrays = whole_numbers(SIX, dtype=np.float32)
    run = check(HIGH_RANK["select"], arrays, precision="f16")
    again = xlapy.compile(xlapy.parse(print_module(run.stages().lowered)), "reference")
    np.testing.assert_array_equal(again(*arrays)[0], run(*arrays)[0])


def test_precision_narrows_loops_and_keeps_the_signature():
    def doubling(build, x):
        return counted_loop(build, 3, lambda inner, *state: [inner.add(*state[-1:] * 2)], x)[-1]

    check(doubling, whole_numbers((5,), dtype=np.float32), precision="f16")


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_a_row_that_is_wholly_masked_gives_no_nan(precision):
    def attend(build, scores, keep):
        mask = build.multiply(build.subtract(1, keep), float(np.finfo(np.float32).min))
        return build.apply(ops.Softmax(1), build.add(scores, mask))

    arrays = [np.full((2, 4), -40, np.float32), np.float32([[1, 1, 0, 0], [0, 0, 0, 0]])]
    run = check(attend, arrays, "reference", precision=precision)
    assert run.overflows(*arrays) == []


SQUARES = """func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = stablehlo.multiply %x, %x : tensor<3xf32>
  %z = stablehlo.sqrt %y : tensor<3xf32>
  return %z : tensor<3xf32>
}"""


@pytest.mark.parametrize("exempt", [["multiply", "sqrt"], ["m.mlir:2", "m.mlir:3"]])
def test_an_overflow_is_reported_and_an_exemption_cures_it(exempt):
    model, x = xlapy.parse(SQUARES, "m.mlir"), np.float32([1, -300, 2])
    run = xlapy.compile(model, STRICT, precision="f16")
    (overflow,) = run.overflows(x)
    assert (overflow.op, overflow.largest, np.isinf(run(x)[0][1])) == ("multiply", 90000, True)
    run = xlapy.compile(model, STRICT, "reference", precision="f16", keep_precision=exempt)
    assert (run.overflows(x), run(x)[0].tolist()) == ([], [1, 300, 2])


def test_an_index_that_does_not_fit_is_an_error():
    table = np.arange(8, dtype=np.float32).reshape(4, 2)
    rows = ops.Gather((1,), (0,), (), (), (0,), 1, (1, 2))

    def embed(build, at):
        return build.apply(rows, build.constant(table), at)

    run = check(embed, [np.int64([3, 0])], precision="f16")
    with pytest.raises(XlapyError, match="4294967297 does not fit the device's i32"):
        run(np.int64([2**32 + 1, 0]))


def test_64_bit_arithmetic_is_not_narrowed():
    def hashed(build, x):
        return build.remainder(build.multiply(x, 2**40 + 1), 7)

    check(hashed, [np.int64([3, 5])], fallback="reference", precision="f16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "did you mean 'f16'"),
        ({"keep_precision": ["sqrt"]}, "not given"),
        ({"precision": "f16", "keep_precision": "sqr"}, "did you mean 'sqrt'"),
    ],
)
def test_bad_choices_of_precision_are_refused(options, message):
    with pytest.raises(XlapyError, match=message):
        xlapy.compile(xlapy.parse(SQUARES), "reference", **options)


@pytest.mark.integration
def test_minilm_in_f16_runs_wholly_on_the_device():
    model, inputs = xlapy.load(minilm_path()), padded_sentences(9, 4)
    run = xlapy.compile(model, STRICT, fallback=False, precision="f16")
    actual = np.asarray(run(*inputs)[0])
    expected = np.asarray(xlapy.compile(model, "reference")(*inputs)[0])
    sizes = np.linalg.norm(actual, axis=-1) * np.linalg.norm(expected, axis=-1)
    assert ((actual * expected).sum(-1) / sizes).min() >= 0.999
    assert [each.ops["dot_general"] for each in run.report.placements] == [48]
