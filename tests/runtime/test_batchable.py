"""Which models may be batched."""

import re

import numpy as np
import pytest
from attrs import frozen

import xlapy
from tests.support import open_programs
from tests.support.onnx_models import parse_model
from tests.support.open_programs import WIDTH, objection, open_model, random_model
from tests.support.texts import FULL
from xlapy import XlapyError
from xlapy.errors import CheckError
from xlapy.importers.onnx import from_onnx
from xlapy.ir import F32, I32, TensorType, evaluate, ops

SEEDS = 2000 if FULL else 60


def answer(model, x):
    return evaluate(model.specialize([TensorType.of(x)]).main, [x])[0]


def assert_batches_give_the_answers_alone(model, random):
    requests = [random.integers(-9, 10, (rows, WIDTH)).astype("f") for rows in (1, 2, 3, 1)]
    alone = [answer(model, each) for each in requests]
    for count, size in ((2, 3), (2, 4), (4, 8)):
        joined = np.concatenate([*requests[:count], np.repeat(requests[0], size, 0)])[:size]
        expected = np.concatenate(alone[:count])
        np.testing.assert_array_equal(answer(model, joined)[: len(expected)], expected)


def test_a_random_program_is_batched_only_if_each_request_gets_its_own_answer():
    batched = 0
    for seed in range(SEEDS):
        model, is_apart = random_model(seed)
        problem = objection(model, largest=8)
        assert not (problem and is_apart), f"seed {seed}: {problem}"
        if not problem:
            assert_batches_give_the_answers_alone(model, np.random.default_rng(seed))
            batched += 1
    assert 0.4 * SEEDS < batched < 0.8 * SEEDS


@pytest.mark.parametrize("step", open_programs.STEPS, ids=lambda step: step.__name__)
def test_each_step_is_batched_along_its_features_and_not_along_its_rows(step):
    assert objection(open_model(lambda b, x: step(b, x, 1, 0))) is None
    for seed in (0, 1):
        assert objection(open_model(lambda b, x, seed=seed: step(b, x, 0, seed)))


@frozen
class Centre(ops.Composite):
    dialect = "rows_test"
    axis: int

    def result_type(self, x):
        return x

    def decompose(self, build, x):
        return open_programs.total(build, x, self.axis, 0)


def test_a_vendors_composite_is_judged_by_its_decomposition():
    assert objection(open_model(lambda b, x: b.apply(Centre(1), x))) is None
    assert "is a composite in which" in objection(open_model(lambda b, x: b.apply(Centre(0), x)))


def test_what_the_graph_does_not_show_is_taken_to_mix_rows():
    def noise(b, x):
        word = b.reshape(b.slice_axis(b.apply(ops.FreshSeed()), 0, 0, 1), ())
        return b.add(x, b.broadcast_to(b.convert(word, F32), x.shape))

    assert "draws random numbers" in objection(open_model(noise))
    assert objection(open_model(lambda b, x: b.apply(ops.CustomCall("f", [x.type]), x)))


def onnx_model(body, output="float[n, 4] y"):
    constants = """int64 zero = {0}, int64 one = {1}, int64 last = {-1}, int64 three = {3},
        int64 eight = {8}, int64[1] first = {0}, int64[1] second = {1}, int64[1] rest = {-1},
        int64[1] two = {2}, int64[1] up_to_8 = {8}, float[1] unit = {1}"""
    sizes = "s = Shape(x) n = Gather(s, zero) ns = Unsqueeze(n, first)"
    text = f"g (float[n, 4] x) => ({output}) <{constants}> {{ {sizes} {body} }}"
    return from_onnx(parse_model(text))


def times(number):
    return f"f = Cast<to = 1>({number}) [culprit] y = Mul(x, f)"


SIZES_AS_VALUES = {
    "a factor": times("n"),
    "the count of elements": "c = Size(x) " + times("c"),
    "a limited size": "c = Min(n, three) " + times("c"),
    "a test that holds for one size": "c = Equal(n, three) " + times("c"),
    "a test for a single row": "c = Greater(n, one) " + times("c"),
    "a remainder": "c = Mod(n, three) " + times("c"),
    "the size of a slice": "p = Slice(x, first, up_to_8) c = Size(p) " + times("c"),
    "a mean": "m = ReduceMean(x, first) y = Sub(x, m)",
    "the last row": "m = Gather(x, last) y = Sub(x, m)",
    "a list with the last row": "m = Gather(x, rest) y = Sub(x, m)",
    "a squeeze of every axis": "p = Squeeze(x) y = Neg(p)",
    "an end that is clamped": """p = Slice(x, first, ns, second)
        m = ReduceSum(p, second) y = Add(x, m)""",
    "a branch": """c = Equal(n, three) y = If(c) <
        then_branch = t () => (float[n, 4] a) { a = Neg(x) },
        else_branch = e () => (float[n, 4] b) { b = Abs(x) }>""",
    "a trip count": """y = Loop(n, "", x) <body = b (int64 i, bool c, float[n, 4] h)
        => (bool d, float[n, 4] k) { d = Identity(c) k = Add(h, h) }>""",
    "inside a loop": """y = Loop(three, "", x) <body = b (int64 i, bool c, float[n, 4] h)
        => (bool d, float[n, 4] k) { d = Identity(c) f = Cast<to = 1>(n) k = Add(h, f) }>""",
}


@pytest.mark.parametrize("body", SIZES_AS_VALUES.values(), ids=SIZES_AS_VALUES)
def test_a_size_that_becomes_a_value_stops_batching_but_not_buckets(body):
    model = onnx_model(body)
    assert re.search("uses an open size as a value|mixes rows", objection(model))
    run = xlapy.compile(model, "reference", buckets={"n": [4]}, padding=0, compile_on_call=False)
    for rows in (2, 3, 4):
        x = np.arange(rows * 4, dtype="f").reshape(rows, 4)
        np.testing.assert_allclose(run(x)[0], answer(model, x), rtol=1e-6)


@pytest.mark.parametrize(
    ("index", "is_own"),
    [
        ("a = Mul(i, m) k = Add(a, j)", True),
        ("a = Mul(j, n) k = Add(a, i)", False),
        ("a = Mul(i, three) k = Add(a, j)", False),
        ("a = Mul(i, m) b = Add(a, j) k = Sub(b, one)", False),
    ],
)
def test_a_flattened_tensor_may_be_read_at_each_elements_own_place(index, is_own):
    model = onnx_model(f"""m = Gather(s, one) r = Range(zero, n, one) i = Unsqueeze(r, second)
        j = Range(zero, m, one) {index} flat = Reshape(x, rest) y = Gather(flat, k)""")
    assert (objection(model) is None) == is_own


def test_the_objection_names_the_node():
    assert "(culprit)" in objection(onnx_model(times("n")))


@pytest.mark.parametrize(
    "body",
    [
        "r = Range(zero, n, one) c = Unsqueeze(r, second) " + times("c"),
        "c = Expand(unit, ns) m = ReduceSum(c) y = Mul(x, m)",
        "r = Range(zero, n, one) q = Div(r, three) i = Unsqueeze(q, second) y = GatherND(x, i)",
        "k = Min(ns, up_to_8) c = Expand(unit, k) m = ReduceSum(c) y = Mul(x, m)",
        "y = Slice(x, first, up_to_8)",
        "r = Range(zero, n, eight) c = ReduceSum(r) " + times("c"),
        "k = Sub(three, n) r = Range(zero, k, one) c = ReduceSum(r) " + times("c"),
        "k = Sub(two, ns) p = Slice(unit, first, k) c = ReduceSum(p) y = Add(x, c)",
        "w = Tile(up_to_8, up_to_8) t = Tile(w, up_to_8) p = Slice(t, first, ns, first, up_to_8) "
        "c = ReduceSum(p) " + times("c"),
        "t = Concat<axis = 0>(two, rest) p = Reshape(x, t) q = Softmax(p) y = Reshape(q, s)",
    ],
)
def test_a_size_that_shapes_what_is_then_counted_or_cut_stops_batching(body):
    assert objection(onnx_model(body))


@pytest.mark.parametrize(
    "body",
    [
        "c = Gather(s, one) " + times("c"),
        "t = Concat<axis = 0>(rest, two) p = Reshape(x, t) q = Softmax(p) y = Reshape(q, s)",
        "k = Mul(ns, two) t = Concat<axis = 0>(k, two) p = Reshape(x, t) y = Reshape(p, s)",
        "e = Equal(s, rest) t = Where(e, second, s) c = Expand(unit, t) y = Add(x, c)",
        "y = Slice(x, first, ns)",
        "t = Concat<axis = 0>(rest, second, two, two) p = Reshape(x, t) q = GridSample(p, p) "
        "y = Flatten(q)",
        "r = Range(zero, n, one) i = Unsqueeze(r, second) y = GatherND(x, i)",
        "r = Range(zero, n, one) a = Unsqueeze(r, second) p = Slice(x, first, second, second) "
        "b = Cast<to = 7>(p) i = Concat<axis = 1>(a, b) g = GatherND(x, i) "
        "c = Unsqueeze(g, second) y = Add(x, c)",
        "i = Cast<to = 7>(x) y = GatherElements<axis = 1>(x, i)",
        "i = Cast<to = 7>(x) y = ScatterElements<axis = 1>(x, i, x)",
    ],
)
def test_a_size_that_only_shapes_tensors_allows_both(body):
    model = onnx_model(body)
    assert objection(model) is None
    run = xlapy.compile(model, "reference", buckets={"n": [16]}, padding=0)
    x = np.arange(12, dtype="f").reshape(3, 4) % 4
    np.testing.assert_allclose(run(x)[0], answer(model, x), rtol=1e-6)


PAIRS = "p = Slice(x, first, big, first, two) q = Concat<axis = 0>(p, p) "
BIG = "big = Constant<value = int64[1] {1000}>() "


@pytest.mark.parametrize(
    "body",
    [
        BIG + PAIRS + "y = Neg(q)",
        "y = Slice(x, first, up_to_8)",
        "e = Equal(ns, up_to_8) k = Where(e, two, ns) y = Slice(x, first, k)",
    ],
    ids=["rounded up to even", "at most 8", "other at 8 alone"],
)
def test_an_output_whose_size_does_not_follow_is_trimmed_by_a_call_and_not_by_pad(body):
    model = onnx_model(body)
    run = xlapy.compile(
        model, "reference", buckets={"n": [4, 16]}, padding=0, compile_on_call=False
    )
    for x in (np.arange(4.0 * rows, dtype="f").reshape(rows, 4) for rows in (1, 5, 8, 9)):
        np.testing.assert_array_equal(run(x)[0], answer(model, x), strict=True)
    with pytest.raises(XlapyError, match=r"cannot pad n: .* output 0 .* not known how to trim"):
        run.buckets.pad([x])


def test_an_output_that_follows_through_a_stride_is_padded():
    model = onnx_model(BIG + PAIRS + "y = Slice(q, first, ns)")
    run = xlapy.compile(model, "reference", buckets={"n": [4, 16]}, padding=0)
    assert [len(run(np.ones((n, 4), "f"))[0]) for n in range(1, 17)] == list(range(1, 17))
    padded, trim = run.buckets.pad([np.ones((5, 4), "f")])
    assert (len(padded[0]), len(trim(run(*padded))[0])) == (16, 5)


def test_positions_along_a_padded_axis_are_right():
    model = onnx_model("r = Range(zero, n, one) c = Unsqueeze(r, second) " + times("c"))
    run = xlapy.compile(model, "reference", buckets={"n": [16]}, padding=0)
    assert run(np.ones((3, 4), "f"))[0][:, 0].tolist() == [0, 1, 2]


def test_padding_cannot_fail_a_check(tmp_path):
    def body(b, x):
        b.apply_all(ops.Check("it must be positive"), b.compare("GT", x, 0), x)
        return b.sqrt(x)

    assert objection(open_model(body)) is None
    xlapy.compile(open_model(body), buckets={"x:0": [4]}, padding=0).save(tmp_path / "m.xlapy")
    run = xlapy.load(tmp_path / "m.xlapy")
    assert run(np.full((3, 4), 4, "f"))[0].tolist() == [[2] * 4] * 3
    with pytest.raises(CheckError, match="must be positive"):
        run(np.full((3, 4), -4, "f"))


def test_a_check_must_judge_each_row_alone():
    def checked(fold, start):
        def body(b, x):
            holds = b.reduce(fold, b.compare("GT", x, 0), start, (0, 1))
            b.apply_all(ops.Check("it must be positive"), holds)
            return x

        return open_model(body)

    assert objection(checked(ops.And(), True)) is None
    assert "mixes rows" in objection(checked(ops.Or(), False))


def test_a_file_holds_every_shape_that_the_cache_has_dropped(tmp_path):
    run = xlapy.compile(open_model(lambda b, x: b.convert(x, I32)), "npu")
    for rows in range(1, 41):
        run.prepare(TensorType((rows, WIDTH), F32))
    run.save(tmp_path / "m.xlapy")
    loaded = xlapy.load(tmp_path / "m.xlapy")
    assert len(loaded.file.programs) == 40
    assert loaded(np.ones((1, WIDTH), "f"))[0].tolist() == [[1] * WIDTH]


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_a_batch_major_lstm_is_batched(direction):
    ways = 1 + (direction == "bidirectional")
    weights = f"float[{ways}, 4, 1] w = {{{', '.join(['1'] * 4 * ways)}}}"
    lstm = f'LSTM<hidden_size = 1, layout = 1, direction = "{direction}">(x, w, w, "", lengths)'
    text = f"""g (float[n, t, 1] x, int32[n] lengths) => (float[n, t, {ways}, 1] y) <{weights}>
        {{ y = {lstm} }}"""
    assert objection(from_onnx(parse_model(text))) is None
    assert objection(from_onnx(parse_model(text.replace("layout = 1", "layout = 0"))))
