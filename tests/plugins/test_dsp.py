import itertools
import re

import numpy as np
import pytest

import xlapy
from tests.support.cli import xlapy as command
from tests.support.cross import DSP_MODES, needs_qemu, sample
from tests.support.kernel_cases import CASES, inputs_for
from xlapy.backend import OutOfMemoryError
from xlapy.ir import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    Builder,
    TensorType,
    evaluate,
    integer_type,
    ops,
)
from xlapy.runtime import Device, UnsupportedNodesError

QEMU = "dsp:mode=qemu"
NHWC = (0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)
NCHW = ((0, 1, 2, 3),) * 3


def trace(body, *types):
    return Builder.trace([TensorType(*each) for each in types], body, "main")


def extreme_inputs(function):
    """Any numbers, with the ends of the range often enough to meet each other."""
    rng, arrays = np.random.default_rng(0), []
    for each in function.parameters:
        low, high = each.element.integer_range
        anything = rng.integers(low, high, each.shape, each.type.dtype, endpoint=True)
        ends = rng.choice(np.array([low, high], each.type.dtype), each.shape)
        arrays.append(np.where(rng.random(each.shape) < 0.3, ends, anything))
    return arrays


def check(function, backend, inputs=None):
    """Both modes must give the reference's bits, and so each other's."""
    inputs = extreme_inputs(function) if inputs is None else inputs
    run = xlapy.compile(function, backend, fallback=False, poison=True)
    for actual, expected in zip(run(*inputs), evaluate(function, inputs), strict=True):
        np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def listing(function, backend=QEMU):
    stages = xlapy.compile(function, backend, lazy=True).stages()
    return stages.partitions[0].executable.listings()["assembly"]


def dot(b, x, w):
    return b.apply(ops.DotGeneral((), (), (1,), (0,), I32), x, w)


def matmul(m, k, n, lhs=I8, rhs=I8, finish=lambda b, sums: sums):
    return trace(lambda b, x, w: finish(b, dot(b, x, w)), ((m, k), lhs), ((k, n), rhs))


def convolution(image, weights, layout=NHWC, stride=1, padding=1, groups=1):
    window = (stride,) * 2, (padding,) * 2, (padding,) * 2, (1, 1), (1, 1), (0, 0)
    op = ops.Convolution(*window, *layout, groups, 1, I32)
    return trace(lambda b, x, w: b.apply(op, x, w), (image, I8), (weights, I8))


def shift_right(b, x, amount):
    return b.apply(ops.ShiftRightArithmetic(), *b.alike(x, amount))


def saturate(b, wide, element):
    low, high = element.integer_range
    return b.convert(b.minimum(b.maximum(wide, low), high), element)


def fraction_product(b, x, y):
    wide, point = integer_type(2 * x.element.bits, signed=True), x.element.bits - 1
    product = b.multiply(b.convert(x, wide), y if isinstance(y, int) else b.convert(y, wide))
    return saturate(b, shift_right(b, b.add(product, 1 << (point - 1)), point), x.element)


def requantize(b, sums):
    return saturate(b, shift_right(b, fraction_product(b, sums, 1518500250), 9), I8)


def saturating(combine, element, length=300):
    def body(b, x, y):
        wide = I64 if element.bits == 32 else I32
        return saturate(b, combine(b, b.convert(x, wide), b.convert(y, wide)), element)

    return trace(body, *[((length,), element)] * 2)


def mixed_widths(source, goal):
    def body(b, x, y, per_column):
        wide = b.multiply(b.convert(x, goal), b.broadcast_to(per_column, x.shape))
        return b.maximum(shift_right(b, wide, 3), b.negate(y))

    return trace(body, ((3, 275), source), ((3, 275), goal), ((275,), goal))


PRODUCTS = {
    **{f"{a}x{b}": matmul(7, 37, 70, a, b) for a, b in itertools.product((I8, U8), repeat=2)},
    **{
        f"{shape}": matmul(*shape)
        for shape in [(1, 300, 33), (5, 2, 3), (64, 64, 160), (9, 130, 257)]
    },
    "requantized": matmul(10, 64, 45, finish=requantize),
    "float epilogue": matmul(
        6, 40, 33, finish=lambda b, sums: b.multiply(b.convert(sums, F32), 0.5)
    ),
    "widened first": trace(
        lambda b, x, w: b.matmul(b.convert(x, I32), b.convert(w, I32)),
        ((3, 9, 20), I8),
        ((3, 20, 40), U8),
    ),
    "wrapping": trace(Builder.matmul, ((6, 50), I8), ((50, 35), I8)),
    "transposed": trace(
        lambda b, x, w: b.apply(ops.DotGeneral((), (), (0,), (1,), I32), x, w),
        ((21, 6), I8),
        ((40, 21), I8),
    ),
    "3x3": convolution((2, 7, 6, 16), (3, 3, 16, 40)),
    "5x5 of 3 channels": convolution((1, 11, 12, 3), (5, 5, 3, 16), stride=2, padding=2),
    "unpadded": convolution((1, 6, 7, 6), (3, 3, 6, 32), padding=0),
    "grouped": convolution((1, 5, 5, 12), (3, 3, 4, 24), groups=3),
    "channels first": convolution((1, 8, 6, 7), (33, 8, 3, 3), NCHW),
}
SATURATING = {
    **{
        f"{name} {element}": saturating(combine, element)
        for name, combine in (("+", Builder.add), ("-", Builder.subtract))
        for element in (I8, U8, I16, U16, I32, U32)
    },
    **{f"* {each}": trace(fraction_product, *[((300,), each)] * 2) for each in (I16, I32)},
}
WIDTHS = list(itertools.product((I8, U8, I16, U16, I32, U32), (I8, I16, I32)))


@pytest.mark.parametrize("backend", DSP_MODES)
@pytest.mark.parametrize("name", PRODUCTS)
def test_int8_products(name, backend):
    check(PRODUCTS[name], backend)


@pytest.mark.parametrize("name", sample(PRODUCTS, 4))
def test_int8_products_use_vrmpy(name):
    assert "vrmpy" in listing(PRODUCTS[name])


@pytest.mark.parametrize("backend", DSP_MODES)
@pytest.mark.parametrize("name", SATURATING)
def test_saturating_arithmetic(name, backend):
    check(SATURATING[name], backend)


@pytest.mark.parametrize("name", sample(SATURATING, 4))
def test_saturating_arithmetic_uses_its_instruction(name):
    assert re.search(r"= v(add|sub|mpy).*:sat", listing(SATURATING[name]))


@pytest.mark.parametrize("bounds", [(-127, 127), (-128, 126), (-129, 127), (-128, 300)])
def test_other_bounds_are_not_taken_for_saturation(bounds):
    def body(b, x, y):
        total = b.add(b.convert(x, I32), b.convert(y, I32))
        return b.convert(b.minimum(b.maximum(total, bounds[0]), bounds[1]), I8)

    check(trace(body, *[((300,), I8)] * 2), "dsp")


@pytest.mark.parametrize("backend", DSP_MODES)
@pytest.mark.parametrize(("source", "goal"), sample(WIDTHS, 4), ids=str)
def test_integer_vectors_of_mixed_widths(source, goal, backend):
    check(mixed_widths(source, goal), backend)


@pytest.mark.parametrize("backend", DSP_MODES)
@pytest.mark.parametrize(
    "name", sample([n for n in CASES if "f64" not in n and "large" not in n], 6)
)
def test_the_shared_schedules_in_a_small_tcm(name, backend):
    function = CASES[name]()
    check(function, f"{backend},tcm=16KiB", inputs_for(function))


@pytest.mark.parametrize("depth", [300, 700])
def test_a_product_that_outgrows_the_tcm(depth):
    """Its columns are staged a block at a time; deeper still, it goes to the scalar core."""
    check(matmul(5, depth, 200), "dsp:tcm=16KiB")


@needs_qemu
@pytest.mark.parametrize(
    "function",
    [matmul(256, 256, 256), convolution((1, 16, 16, 32), (3, 3, 32, 32))],
    ids=["matmul", "convolution"],
)
def test_hvx_takes_a_tenth_of_the_packets(function):
    def counters(options):
        device = Device(xlapy.backend.get_backend(f"{QEMU},{options}"))
        run = xlapy.compile(function, device=device)
        run(*extreme_inputs(function))
        return run.report.counters

    vector, scalar = counters("hvx=true"), counters("hvx=false")
    print(vector, scalar)
    assert 0 < vector["packets"] * 10 <= scalar["packets"]
    assert vector["hvx_instructions"] > scalar["hvx_instructions"] == 0


@pytest.mark.parametrize("backend", DSP_MODES)
def test_the_demo_needs_no_fallback(backend):
    (result,) = command("demo", "-b", backend, "--no-fallback", "--json").json["results"]
    assert result["status"] == "ok"


@pytest.mark.parametrize("backend", DSP_MODES)
def test_a_comparison_and_a_select_keep_nan(backend):
    def body(b, x, y):
        return [b.select(b.compare(way, x, y), x, y) for way in ("GT", "GE", "LT", "LE")]

    inputs = np.float32([[1, np.nan, 2], [np.nan, 1, 3]])
    check(trace(body, *[((3,), F32)] * 2), backend, list(inputs))


@pytest.mark.parametrize("backend", DSP_MODES)
@pytest.mark.parametrize("element", [I16, U16, I32, U32], ids=str)
def test_each_lane_shifts_by_its_own_amount(element, backend):
    def body(b, x, amounts):
        shifts = ops.ShiftLeft(), ops.ShiftRightLogical(), ops.ShiftRightArithmetic()
        return [b.apply(shift, x, amounts) for shift in shifts]

    function = trace(body, *[((256,), element)] * 2)
    check(
        function, backend, [extreme_inputs(function)[0], np.arange(-8, 248).astype(element.dtype)]
    )


@pytest.mark.parametrize("backend", DSP_MODES)
def test_a_quantized_layer(backend):
    multipliers, shifts = range(9000, 9070), [20 + column % 5 for column in range(70)]
    rescale = ops.Rescale(multipliers, shifts, 1, -3, -128, 127, I8)
    check(matmul(9, 64, 70, finish=lambda b, sums: b.apply(rescale, sums)), backend)


@pytest.mark.parametrize("backend", DSP_MODES)
def test_a_saved_model_runs_again(backend, tmp_path):
    weights = np.arange(64 * 32).astype(np.int8).reshape(64, 32)
    function = trace(lambda b, x: dot(b, x, b.constant(weights)), ((4, 64), I8))
    xlapy.compile(function, backend).save(tmp_path / "model.xlapy")
    inputs = extreme_inputs(function)
    (actual,) = xlapy.load(tmp_path / "model.xlapy")(*inputs)
    np.testing.assert_array_equal(np.asarray(actual), evaluate(function, inputs)[0])


def test_f64_goes_to_the_host_visibly():
    function = trace(Builder.add, *[((4,), F64)] * 2)
    with pytest.raises(UnsupportedNodesError, match="no f64"):
        xlapy.compile(function, "dsp", fallback=False)
    assert xlapy.compile(function, "dsp").report.fallbacks


@pytest.mark.parametrize("backend", DSP_MODES)
def test_memory_is_bounded(backend):
    function = trace(Builder.negate, ((1 << 18,), F32))
    with pytest.raises(OutOfMemoryError):
        xlapy.compile(function, f"{backend},memory=1MiB")(*inputs_for(function))


def test_functional_mode_needs_no_tool(monkeypatch):
    monkeypatch.setenv("PATH", "")
    check(matmul(4, 8, 32), "dsp:tcm=32KiB")
    reason = xlapy.backend.get_backend(QEMU).unavailable_reason()
    assert "apt install qemu-user" in reason


@needs_qemu
def test_rows_at_fixed_distances_compile_for_hexagon():
    function = trace(Builder.matmul, ((1, 57), np.float32), ((57, 6), np.float32))
    check(function, QEMU, inputs_for(function))
