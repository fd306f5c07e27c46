"""A file, or a model that may not compile, serves every size up to its capacities."""

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.onnx_models import parse_model
from tests.support.open_programs import WIDTH, open_model
from xlapy import XlapyError
from xlapy.backend import ArchiveError
from xlapy.importers.onnx import from_onnx
from xlapy.ir import F32, TensorType, ops
from xlapy.runtime import InputError
from xlapy.runtime.buckets import Buckets, Dimension


@pytest.fixture
def ship(tmp_path):
    def ship(model, **options):
        xlapy.compile(model, "npu", **options).save(tmp_path / "m.xlapy")
        return xlapy.load(tmp_path / "m.xlapy")

    return ship


def rows(count):
    return np.arange(count * WIDTH, dtype="f").reshape(count, WIDTH)


def test_small_sizes_and_each_parity_get_programs(ship):
    def body(b, x):
        count = x.shape[0]
        return b.add(x, 100 if count < 2 else 1 if count % 2 else 2)

    run = ship(open_model(body), buckets={"x:0": [4, 16]})
    assert len(run.file.programs) <= 6
    for count in range(17):
        added = 100 if count < 2 else 1 if count % 2 else 2
        np.testing.assert_array_equal(run(rows(count))[0], rows(count) + added)
    with pytest.raises(InputError, match="x:0 is 17, and its largest capacity is 16"):
        run(rows(17))


def test_sizes_that_the_model_does_not_take_are_left_out(ship):
    run = ship(open_model(lambda b, x: b.slice_axis(x, 0, 0, 300)), buckets={"x:0": [512]})
    assert len(run.file.programs) == 1 and run(rows(300))[0].shape == (300, WIDTH)
    with pytest.raises(XlapyError, match="start <= limit"):
        ship(open_model(lambda b, x: b.slice_axis(x, 0, 0, 300)), buckets={"x:0": [64]})


def test_capacities_that_calls_led_to_are_covered_too(tmp_path):
    run = xlapy.compile(open_model(lambda b, x: b.add(x, 1 if x.shape[0] % 2 else 2)), "npu")
    run(rows(3)), run(rows(10))
    run.save(tmp_path / "m.xlapy")
    shipped = xlapy.load(tmp_path / "m.xlapy")
    assert [shipped(rows(count))[0][0, 0] for count in range(1, 17)] == [1, 2] * 8


RELATED = """g (float[past] cache, float[seq] x, float[total] mask) => (float[total] y)
    { joined = Concat<axis = 0>(cache, x) y = Mul(joined, mask) }"""


@pytest.mark.parametrize("total", [{}, {"total": [64]}, {"total": [5, 128]}], ids=str)
def test_a_size_that_follows_from_others_needs_no_buckets(ship, total):
    run = ship(from_onnx(parse_model(RELATED)), buckets={"past": [63], "seq": [1], **total})
    for past in (0, 1, 10, 63):
        cache, mask = np.arange(past, dtype="f"), np.full(past + 1, 2, "f")
        assert run(cache, np.float32([7]), mask)[0].tolist() == [*(2 * cache), 14]


def test_a_model_that_may_not_compile_is_ready_though_a_derived_size_has_no_buckets():
    model, buckets = from_onnx(parse_model(RELATED)), {"past": [8], "seq": [4]}
    run = xlapy.compile(model, "reference", buckets=buckets, compile_on_call=False)
    assert run(np.ones(8, "f"), np.ones(3, "f"), np.ones(11, "f"))[0].tolist() == [1] * 11
    with pytest.raises(InputError, match="past is 9, and its largest capacity is 8"):
        run(np.ones(9, "f"), np.ones(1, "f"), np.ones(10, "f"))


def test_a_file_with_no_masks_may_pad_with_copies_of_a_row(ship, tmp_path):
    def body(b, x):
        b.apply_all(ops.Check("it must be positive"), b.compare("GT", x, 0), x)
        return b.negate(x)

    run = xlapy.compile(open_model(body), "npu")
    run.prepare(TensorType((4, WIDTH), F32))
    run.save(path := tmp_path / "m.xlapy")
    dimension = Dimension("n", (4,), ((0, 0),), ((0, 0),), repeats_a_row=True)
    buckets = Buckets((dimension,), {0: np.zeros((), "f")})
    evolve(xlapy.load(path).file, buckets=buckets, has_masks=False).write(path)
    np.testing.assert_array_equal(xlapy.load(path)(rows(3) + 1)[0], -rows(3) - 1)


def pinned(finish):
    return open_model(lambda b, x: finish(b, x, len(range(x.shape[0]))))


def test_a_size_that_is_needed_as_a_number_gets_a_program_for_each_if_they_are_few(ship):
    run = ship(pinned(lambda b, x, count: b.add(x, count)), buckets={"x:0": [4]})
    assert [run(rows(count))[0][0, 0] for count in range(1, 5)] == [1, 2, 3, 4]


def test_otherwise_it_is_named_and_only_the_users_padding_makes_up_for_it(ship):
    model, buckets = pinned(lambda b, x, _: b.negate(x)), {"x:0": [8, 64]}
    with pytest.warns(
        UserWarning, match="x:0 is compiled only for 8, 64: .* needs x:0 as a number"
    ):
        run = ship(model, buckets=buckets)
    with pytest.raises(InputError, match="needs x:0 as a number"):
        run(rows(20))
    with pytest.warns(UserWarning, match="is padded up to those with no masks"):
        run = ship(model, buckets=buckets, padding=0)
    for count in (1, 8, 20):
        np.testing.assert_array_equal(run(rows(count))[0], -rows(count))
    with pytest.warns(UserWarning, match="cannot be padded: the model uses its size as a value"):
        ship(pinned(lambda b, x, count: b.divide(x, count)), buckets=buckets, padding=0)


def test_a_count_from_data_has_every_value_up_to_its_bound(ship):
    text = """g (float[n] x) => (float[k] y) <float zero = {0}>
        { keep = Greater(x, zero) y = Compress(x, keep) }"""
    run = ship(from_onnx(parse_model(text)), buckets={"n": [8]})
    for x in ([], [-1], [3], [-1, -2, -3], [1, -2, 3], [1] * 8):
        assert run(np.float32(x))[0].tolist() == [each for each in x if each > 0]


def test_the_user_chooses_the_capacity_of_a_size_from_data(ship):
    text = """g (int32[100] x) => (int32[k] y) <int32 zero = {0}, int32 one = {1}>
        { end = ReduceSum<keepdims = 0>(x) y = Range(zero, end, one) }"""
    run = ship(from_onnx(parse_model(text)), buckets={"from_data": [1000]})
    for each in (0, 1, 10):
        assert run(np.full(100, each, np.int32))[0].tolist() == list(range(100 * each))
    with pytest.raises(XlapyError, match=r"is 1100, and its capacity is 1000: .* 'from_data'"):
        run(np.full(100, 11, np.int32))


@pytest.mark.parametrize(
    "damage",
    [
        {"places": {(0, 5): 0}},
        {"places": {(3, 0): 0}},
        {"guards": (((((9,), 1),), ">="),)},
        {"guards": (((), "<>"),)},
        {"steps": ((7, ("power", (), ())),)},
        {"lengths": ("x",)},
        {"shapes": {0: ()}},
        {"types": ()},
        {"measures": 5},
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_a_damaged_record_of_sizes_is_refused(ship, tmp_path, damage):
    file = ship(open_model(lambda b, x: b.negate(x)), buckets={"x:0": [4]}).file
    programs = {
        key: evolve(x, extents=evolve(x.extents, **damage)) for key, x in file.programs.items()
    }
    evolve(file, programs=programs).write(tmp_path / "m.xlapy")
    with pytest.raises(ArchiveError, match="its record of sizes is damaged"):
        xlapy.load(tmp_path / "m.xlapy")
