"""Half floats and packed weights stay narrow in memory, on the backends that opt in."""

import random

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.cross import FULL, backend_for, needs_qemu
from tests.support.machines import run_on, vector_machine
from tests.support.npu import measure
from tests.support.packed import packed_product
from tests.support.programs import assert_same_bits
from xlapy.backend import get_backend
from xlapy.codegen import NATIVE_ELEMENTS, JitCompiler, host_target
from xlapy.ir import BF16, F16, F32, I32, U16, Builder, OpTypeError, TensorType, evaluate, ops
from xlapy.ir.ops.packed import pack_bits, unpack_bits
from xlapy.kernels import has_kernel
from xlapy.passes import is_byte_product

SEEDS = [pytest.param(x, marks=pytest.mark.integration) for x in range(150 if FULL else 12)]
CUDA = "cuda:mode=emulate"
ARM = "cpu:target=aarch64-unknown-linux-gnu,features=+dotprod"


def run(function, backend, *inputs):
    compiled = xlapy.compile(function, backend, fallback=False, poison=True)
    results = [np.asarray(each) for each in compiled(*inputs)]
    return results, compiled.report.placements[0]


def test_integers_lie_end_to_end_with_the_lowest_bit_first():
    assert pack_bits(np.array([1, 2, 3, 15]), 4).tolist() == [0x21, 0xF3]
    packed = pack_bits(np.array([[1, 2, 7, 0, 0, 5, 0, 4]]), 3)
    assert packed.tolist() == [[0b11_010_001, 0b1_000_000_1, 0b100_000_10]]
    assert unpack_bits(packed, 3).tolist() == [[1, 2, 7, 0, 0, 5, 0, 4]]


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "bits", "group", "offsets", "rounds"),
    [
        (1, 96, 45, 4, 32, None, False),
        (1, 100, 45, 4, 64, "u1", True),
        (3, 70, 9, 2, 16, "f4", False),
        (7, 128, 17, 8, 32, None, True),
        (2, 48, 30, 6, 16, None, True),
        (1, 64, 5, 5, 32, "f4", True),
        (2, 64, 1, 7, 32, None, True),
        (9, 72, 33, 3, 24, "u1", False),
        (19, 300, 50, 4, 32, "f4", False),
        (1, 6, 3, 4, 2, None, True),
    ],
)
@pytest.mark.parametrize(
    "backend",
    [
        "reference",
        "cpu",
        *(
            pytest.param(each, marks=pytest.mark.integration)
            for each in ("cpu:vector_bits=128", CUDA, "npu", "dsp:mode=functional")
        ),
    ],
)
def test_a_packed_product_is_exact(backend, rows, depth, columns, bits, group, offsets, rounds):
    function, x, expected = packed_product(rows, depth, columns, bits, group, offsets, rounds)
    np.testing.assert_array_equal(run(function, backend, x)[0][0], expected, strict=True)


@needs_qemu
@pytest.mark.parametrize(
    ("backend", "bits"), [(ARM, 4), (ARM, 8), (backend_for("riscv64_v"), 4)], ids=str
)
def test_integer_multiplies_on_other_processors(backend, bits):
    function, x, expected = packed_product(2, 64, 9, bits, rounds=True)
    np.testing.assert_array_equal(run(function, backend, x)[0][0], expected, strict=True)


@pytest.mark.parametrize(
    ("backend", "rows", "rounds"),
    [("cpu:threads=2", 1, False), ("cpu:threads=2", 1, True), ("cpu", 12, False), (CUDA, 1, False)],
)
def test_packed_weights_are_never_expanded(backend, rows, rounds):
    function, x, expected = packed_product(rows, 256, 8192, rounds=rounds)
    (y,), placement = run(function, backend if rows == 1 else f"{backend}:threads=1", x)
    np.testing.assert_array_equal(y, expected)
    assert placement.constant_bytes == 256 * 8192 * (4 + 1) // 8
    assert placement.scratch_bytes < (1 << 14 if rows == 1 else 256 * 8192)


@pytest.mark.parametrize("rows", [1, 8])
def test_the_npu_loads_each_packed_byte_and_each_scale_once(rows):
    function, x, expected = packed_product(rows, 256, 128)
    (y,), counters = measure(function, [x])
    np.testing.assert_array_equal(y, expected)
    assert counters["load_bytes"] == 256 * 128 * (4 + 1) // 8 + x.nbytes
    assert counters["store_bytes"] == y.nbytes


@pytest.mark.parametrize("backend", ["cpu:threads=1", CUDA])
@pytest.mark.parametrize(("element", "rows"), [(BF16, 1), (F16, 3), (BF16, 20)])
def test_half_weights_are_never_widened_in_memory(backend, element, rows):
    rng, build = np.random.default_rng(0), Builder()
    x, weights = rng.integers(-9, 9, (rows, 200)), rng.integers(-9, 9, (530, 200))
    wide = build.transpose(build.convert(build.constant(weights, element), F32), (1, 0))
    function = build.finish(build.matmul(build.input(x.shape, F32), wide))
    (y,), placement = run(function, backend, x.astype("f4"))
    np.testing.assert_array_equal(y, x @ weights.T)
    assert placement.constant_bytes < 2.2 * weights.size
    assert placement.scratch_bytes < weights.size // 4


@pytest.mark.parametrize("element", [F16, BF16])
@pytest.mark.parametrize(
    "backend", ["cpu", "cpu:vector_bits=128", pytest.param(ARM, marks=needs_qemu)]
)
def test_every_half_converts_and_each_op_rounds(backend, element):
    every = np.arange(1 << 16, dtype=np.uint16).view(element.dtype)
    wide = every.astype("f4")
    with np.errstate(all="ignore"):
        ties = (wide.astype("f8") + np.roll(wide, 1)).astype("f4") / 2
    build = Builder()
    x, y = build.input(every.shape, element), build.input(every.shape, F32)
    square = build.multiply(x, x)
    steps = build.convert(x, F32), build.convert(y, element), build.subtract(square, x)
    function = build.finish(*steps, build.bitcast(build.apply(ops.Reverse([0]), x), U16))
    assert_same_bits(run(function, backend, every, ties)[0], evaluate(function, [every, ties]))


def test_a_long_sum_of_halves_does_not_drift():
    build, x = Builder(), np.full((1 << 17, 2), 0.1, "f2")
    total = build.reduce_sum(build.input(x.shape, F16), 0)
    (y,), _ = run(build.finish(total), "cpu", x)
    np.testing.assert_array_equal(y, x.sum(0, "f8").astype("f2"))


def test_a_code_generator_that_does_not_opt_in_sees_only_what_it_knows():
    class Strict(JitCompiler):
        def run_passes(self, function, options):
            for node in function.nodes:
                if not isinstance(node.op, ops.Constant | ops.Reinterpret):
                    assert node.elements <= NATIVE_ELEMENTS, node
                    assert has_kernel(node) or is_byte_product(node), node
            return super().run_passes(function, options)

    backend = evolve(
        get_backend("cpu"), name="strict", make_compiler=lambda _: Strict(host_target())
    )
    product, x, expected = packed_product(2, 64, 80, rounds=True)
    build = Builder()
    y = build.convert(*build.inline(product, build.input(x.shape, F32)), BF16)
    (actual,), _ = run(build.finish(build.add(y, y)), backend, x)
    assert_same_bits([actual], [(2 * expected).astype(BF16.dtype)])


@pytest.mark.parametrize(
    ("op", "packed", "scales", "problem"),
    [
        (ops.PackedDot(4, 32), (5, 31), (5, 2), "a row of 40 weights .* is 32 bytes"),
        (ops.PackedDot(4, 32), (5, 32), (5, 1), r"scales must be floats of shape \[5, 2\]"),
        (ops.PackedDot(3, 20), (5, 15), (5, 2), "must fill whole bytes"),
        (ops.PackedDot(9, 8), (5, 45), (5, 5), "from 2 to 8 bits"),
        (ops.PackedDot(4, 32, zero_point=16), (5, 32), (5, 2), "from 0 to 15"),
    ],
)
def test_sizes_must_fit_the_bits_and_groups(op, packed, scales, problem):
    with pytest.raises(OpTypeError, match=problem):
        op.infer([TensorType((1, 40), F32), TensorType(packed, "u1"), TensorType(scales, F32)])


@pytest.mark.parametrize(("capacity", "rounds"), [(4, False), (24, False), (24, True)])
def test_rows_stop_at_a_live_length(capacity, rounds):
    product, x, expected = packed_product(capacity, 64, 2000, rounds=rounds)
    build = Builder()
    (y,) = build.inline(product, build.input(x.shape, F32))
    function = build.finish(build.apply(ops.Live(0), build.negate(y), build.input((), I32)))
    compiled = xlapy.compile(function, "cpu:threads=2", fallback=False, poison=0xFF)
    for length in (0, 3, capacity):
        actual = np.asarray(compiled(x, np.int32(length))[0])
        np.testing.assert_array_equal(actual[:length], -expected[:length])
        assert np.isnan(actual[length:]).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_any_vector_machine_decodes_within_its_limits(seed):
    rng = random.Random(seed)
    rows, depth, columns = rng.choice([1, 1, 2, 4, 5, 11]), rng.randint(1, 100), rng.randint(1, 25)
    form = rng.randint(2, 8), rng.choice([8, 16, 24, 32, 64]), rng.choice([None, "u1", "f4"])
    product, x, expected = packed_product(rows, depth, 2 * columns, *form, rng.random() < 0.5)
    build, shape = Builder(), (rows, 2, columns)
    (y,) = build.inline(product, build.input(x.shape, F32))
    # An epilogue that cuts the columns into heads, and one half-float product after it.
    y = build.add(build.reshape(y, shape), build.iota(shape, F32, 2))
    weights = build.convert(build.constant(np.eye(columns, 70), rng.choice([F16, BF16])), F32)
    machine = evolve(vector_machine(rng), narrow_storage=True)
    (actual,) = run_on(machine, build.finish(build.matmul(y, weights)), [x])
    expected = (expected.reshape(shape) + np.arange(columns)) @ np.eye(columns, 70)
    np.testing.assert_array_equal(actual, expected)


def test_rounding_the_input_keeps_zeros_and_spreads_no_nan_to_other_rows():
    function, x, expected = packed_product(4, 64, 9, offsets="f4", rounds=True)
    x[1], x[2, 5], x[3, 40] = 0, np.nan, np.inf
    (y,), _ = run(function, "cpu", x)
    np.testing.assert_array_equal(y[:2], [expected[0], np.zeros(9)])
    assert np.isnan(y[2:]).all()
