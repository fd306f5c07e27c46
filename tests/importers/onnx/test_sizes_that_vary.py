"""Positions that are computed, and sizes that come from data."""

import numpy as np
import pytest

import xlapy
from tests.support.backends import remote_backend
from tests.support.onnx_models import by_onnx_runtime, node_model, parse_model
from xlapy.errors import XlapyError
from xlapy.importers.onnx import from_onnx
from xlapy.ir import TensorType

on_devices = pytest.mark.parametrize("backend", ["cpu", "npu"])


def f32(*numbers):
    return np.array(numbers, np.float32)


def compiled(text, backend="reference", **options):
    model = from_onnx(parse_model(text))
    return xlapy.compile(model, backend, fallback=False, poison=True, **options)


def compiles_for(text, calls, backend="reference"):
    """How many it takes to give ONNX Runtime's results for all these calls."""
    run = compiled(text, backend)
    for inputs in calls:
        inputs = list(map(np.asarray, inputs))
        expected = by_onnx_runtime(parse_model(text), inputs)
        for ours, theirs in zip(run(*inputs), expected, strict=True):
            np.testing.assert_allclose(np.asarray(ours), theirs, 1e-5, 1e-6, strict=True)
    return run.compilations


WINDOW = "two = Constant<value_ints=[2]>() end = Add(i, two) y = Slice(x, i, end)"


@on_devices
def test_a_slice_at_an_input_is_one_compile(backend):
    text = f"f (float[6] x, int64[1] i) => (float[N] y) {{ {WINDOW} }}"
    calls = [(np.arange(6, dtype="f4"), [i]) for i in (1, 0, 4, 3, -4, 5, 9, -1, -2)]
    assert compiles_for(text, calls, backend) == 1


@pytest.mark.parametrize("length", [8, 65])
def test_a_slice_at_the_greatest_element_is_one_compile(length):
    text = f"f (float[{length}] x) => (float[N] y) {{ i = ArgMax(x) {WINDOW} }}"
    rows = np.random.default_rng(0).random((6, length), "f4")
    assert compiles_for(text, [[x] for x in (*rows, np.sort(rows[0]))], "cpu") == 1


@pytest.mark.parametrize("ends", ["start, end", "before, start"])
def test_a_slice_at_a_loops_counter_stays_in_the_loop(ends):
    text = f"""f (float[2100] x) => (float[N, 2] y) {{
        steps = Constant<value_int=2000>() two = Constant<value_ints=[2]>()
        y = Loop(steps, "") <body = step (int64 i, bool c) => (bool again, float[2] window) {{
            again = Identity(c)
            start = Add(i, two) end = Add(start, two) before = Sub(start, two)
            window = Slice(x, {ends})
        }}>
    }}"""
    assert compiles_for(text, [[np.arange(2100, dtype="f4")]], "cpu") == 1


def test_a_crop_is_not_compiled_in():
    text = """f (float[1, 1, 9] x, float[6] roi) => (y) <int64[3] sizes = {1, 1, 4}> {
        y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(
            x, roi, , sizes)
    }"""
    x = np.arange(9, dtype="f4").reshape(1, 1, 9)
    assert compiles_for(text, [(x, f32(0, 0, at, 1, 1, at + 0.5)) for at in (0, 0.2, 0.7)]) == 1


def test_a_quantizers_scale_is_not_compiled_in():
    text = """f (float[3] x) => (y) {
        scale = ReduceMax<keepdims=0>(x) q = QuantizeLinear(x, scale) y = DequantizeLinear(q, scale)
    }"""
    assert compiles_for(text, [[f32(0, 1, top)] for top in (3, 4, 5)]) == 1


def test_related_sizes_run_on_their_buckets():
    text = """f (float[past] cache, float[seq] x, float[total] mask) => (float[total] y) {
        all = Concat<axis=0>(cache, x) y = Mul(all, mask)
    }"""
    run = compiled(text, "cpu", buckets={"past": [63], "seq": [1], "total": [64]})
    prepared = run.compilations
    for past in (5, 0, 1, 63):
        cache, mask = np.arange(past, dtype="f4"), np.full(past + 1, 2, "f4")
        assert run(cache, f32(7), mask)[0].tolist() == [*range(0, 2 * past, 2), 14]
    assert run.compilations == prepared


@on_devices
@pytest.mark.parametrize(
    "pick",
    ["kept = Compress(x, m)", "at = NonZero(m) places = Transpose(at) kept = GatherND(x, places)"],
)
def test_the_mean_of_the_positive_elements(backend, pick):
    text = f"""f (float[66] x) => (float y) {{
        zero = Constant<value_float=0.0>() m = Greater(x, zero) {pick}
        y = ReduceMean<keepdims=0>(kept)
    }}"""
    run, x = compiled(text, backend), np.tile(f32(1, -2, 3), 22)
    assert [run(each)[0].tolist() for each in (x, -x, abs(x) + 3)] == [2, 2, 5]
    assert run.compilations == 1


def test_one_mask_has_one_count():
    text = """f (float[N] x) => (float[M] y) {
        zero = Constant<value_float=0.0>() m = Greater(x, zero) again = Greater(x, zero)
        a = Compress(x, m) b = Compress(x, again) y = Add(a, b)
    }"""
    model = from_onnx(parse_model(text))
    symbols = model.trace(model.request([TensorType.of(f32(1, 2, 3))])).symbols
    assert (len(symbols.from_data), symbols.guards) == (1, {})


DOUBLING = """f (float x, float goal) => (float last, float[N] all) {
    limit = Constant<value_int=8>() huge = Constant<value_int=9223372036854775807>()
    go = Less(x, goal)
    last, all = Loop(LIMIT, go, x) <body = step (int64 i, bool c, float v) =>
            (bool again, float next, float seen) {
        next = Add(v, v) again = Less(next, goal) seen = Identity(next)
    }>
}"""


@on_devices
@pytest.mark.parametrize("limit", ["limit", "huge", '""'])
def test_a_loop_collects_until_it_stops(backend, limit):
    run = compiled(DOUBLING.replace("LIMIT", limit), backend)
    assert run(np.float32(1), np.float32(10))[1].tolist() == [2, 4, 8, 16]
    assert run(np.float32(1), np.float32(0))[1].tolist() == []
    assert run(np.float32(1), np.float32(2**20))[1].shape == (8 if limit == "limit" else 20,)
    assert run.compilations == 1


def test_a_loop_that_outgrows_its_room_gets_more():
    text = DOUBLING.replace("LIMIT", '""').replace("Add(v, v)", "Add(v, x)")
    calls = [f32(1, goal) for goal in (9, 5000, 9000, 3)]
    assert compiles_for(text, calls, "cpu") == 2


GROWING = """f (float[N] x, float goal) => (float[M] y, float[K] sums) {
    go = Constant<value=bool {1}>() last = Constant<value_ints=[-1]>()
    end = Constant<value_ints=[9223372036854775807]>() one = Constant<value_float=1.0>()
    y, sums = Loop("", go, x) <body = step (int64 i, bool c, float[L] held) =>
            (bool again, float[L1] longer, float sum) {
        tail = Slice(held, last, end) next = Add(tail, one) longer = Concat<axis=0>(held, next)
        sum = ReduceMean<keepdims=0>(longer) top = ReduceMax<keepdims=0>(longer)
        again = Less(top, goal)
    }>
}"""


@on_devices
def test_a_loops_state_grows(backend):
    assert compiles_for(GROWING, [(f32(0, 1), np.float32(x)) for x in (4, 0, 30)], backend) == 1


@pytest.mark.integration
def test_a_loops_state_outgrows_its_room():
    calls = [(np.zeros(n, "f4"), np.float32(goal)) for n, goal in ((2, 300), (5, 9), (7, 400))]
    assert compiles_for(GROWING, calls, "cpu") <= 4


def test_a_loops_state_is_filtered():
    text = """f (float[6] x) => (y) <int64 steps = {2}> {
        y = Loop(steps, "", x) <body = step (int64 i, bool c, float[L] held) =>
                (bool again, float[M] kept) {
            again = Identity(c) mean = ReduceMean<keepdims=0>(held)
            wanted = GreaterOrEqual(held, mean) kept = Compress(held, wanted)
        }>
    }"""
    assert compiles_for(text, [[f32(1, 2, 3, 4, 5, 9)], [f32(5, 5, 5, 5, 1, 1)]]) == 1


def test_a_loop_that_constants_stop_has_a_static_module():
    text = DOUBLING.replace("LIMIT", '""').replace("(float x, float goal)", "()")
    text = text.replace("go =", "x = Constant<value_float=1.0>() goal = Cast<to=1>(limit) go =")
    assert from_onnx(parse_model(text)).specialize().main.result_types[1].shape == (3,)


@on_devices
@pytest.mark.parametrize("other", ["Concat<axis=0>(x, x)", "Compress(x, m)", "Slice(x, i, end)"])
def test_branches_differ_in_shape(backend, other):
    text = f"""f (float[N] x) => (float[M] y, float mean) {{
        zero = Constant<value_float=0.0>() sum = ReduceSum<keepdims=0>(x) c = Greater(sum, zero)
        end = Shape(x) y = If(c) <
            then_branch = a () => (float[A] r) {{
                m = Greater(x, zero) i = ArgMax(x) r = {other}
            }},
            else_branch = b () => (float[B] s) {{ s = ReduceMin(x) }}
        >
        mean = ReduceMean<keepdims=0>(y)
    }}"""
    assert compiles_for(text, [[f32(1, -1, 3)], [f32(1, -9, 3)], [f32(1, 2, 3)]], backend) == 1
    assert compiles_for(text, [[f32(1, 2)], [f32(1, -9, 3)], [f32(4, -2, 3, 1)]]) == 2


@on_devices
def test_suppression_keeps_the_best_of_overlapping_boxes(backend):
    boxes = f32([[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]])
    inputs = [boxes, f32([[0.9, 0.8, 0.7]]), np.array([3]), f32(0.5)]
    model = from_onnx(node_model("NonMaxSuppression", inputs))
    run = xlapy.compile(model, backend, fallback=False)
    assert run(*inputs)[0].tolist() == [[0, 0, 0], [0, 0, 2]]
    with pytest.raises(XlapyError, match=r"iou_threshold must be from 0 to 1, but got 1\.5"):
        run(*inputs[:3], f32(1.5))


@pytest.mark.integration
@pytest.mark.parametrize("is_centred", [0, 1])
def test_suppression_at_any_number_of_boxes(is_centred):
    text = f"""f (float[B, N, 4] boxes, float[B, 3, N] scores, int64 most, float least) =>
            (int64[M, 3] y) {{
        overlap = Constant<value_float=0.3>()
        y = NonMaxSuppression<center_point_box={is_centred}>(boxes, scores, most, overlap, least)
    }}"""
    random = np.random.default_rng(0)
    calls = [
        # Coarse numbers give ties, and boxes with no area.
        (random.integers(0, 8, (b, n, 4)).astype("f4"), random.random((b, 3, n), "f4").round(1), *x)
        for b, n in ((3, 9), (2, 40), (3, 0), (1, 1), (4, 33))
        for x in ((5, np.float32(0.2)), (2**62, np.float32(-1)), (-1, np.float32(0)))
    ]
    assert compiles_for(text, calls, "cpu") == 2


@pytest.mark.integration
@pytest.mark.parametrize(
    ("attributes", "backend"),
    [
        ("sorted=1", "cpu"),
        ("sorted=0", "npu"),
        ("axis=0", "reference"),
        ("axis=1, sorted=0", "cpu"),
    ],
)
def test_unique_at_any_length(attributes, backend):
    shape = "N, 2" if "axis" in attributes else "N"
    text = f"""f (float[{shape}] x) => (float[] y, int64[M] first, int64[L] group, int64[M] n) {{
        y, first, group, n = Unique<{attributes}>(x)
    }}"""
    random, rest = np.random.default_rng(0), (2,) * ("axis" in attributes)
    calls = [[random.integers(-2, 2, (n, *rest)).astype("f4")] for n in (5, 12, 1, 16, 2)]
    assert compiles_for(text, calls, backend) == 2


def test_unique_joins_the_zeros_and_the_nans():
    x = f32(np.nan, 0, -np.nan, -0.0, -1)
    model = from_onnx(node_model("Unique", [x], outputs=4))
    y, _, _, counts = xlapy.compile(model, "reference")(x)
    np.testing.assert_array_equal(y, [-1, 0, np.nan])
    assert counts.tolist() == [1, 2, 2]


COMPUTED = {
    "Range": "r = Range(one, n, one) y = Cast<to=1>(r)",
    "Range by steps": "r = Range(one, forty, n) y = Cast<to=1>(r)",
    "Range of floats": "y = Range(step, top_, step)",
    "Expand": "y = Expand(top_, ns)",
    "ConstantOfShape": "y = ConstantOfShape(ns)",
    "TopK": "y, at = TopK(x, ns)",
    "Tile": "y = Tile(x, ns)",
    "OneHot": "r = OneHot(axes, n, pair) y = Squeeze(r, axes)",
}


def of_computed_size(name):
    return f"""f (float[12] x) => (float[N] y)
    <int64 one = {{1}}, int64 forty = {{40}}, float step = {{0.75}}, float[2] pair = {{0, 1}}> {{
        top_ = ReduceMax<keepdims=0>(x) n = Cast<to=7>(top_)
        axes = Constant<value_ints=[0]>() ns = Unsqueeze(n, axes) {COMPUTED[name]}
    }}"""


@pytest.mark.integration
@on_devices
@pytest.mark.parametrize("name", COMPUTED)
def test_a_computed_size(name, backend):
    """The first guess is too large for `TopK`, so its first program only measures `k`."""
    calls = [[np.linspace(0, top, 12, dtype="f4")] for top in (9, 3, 12, 2, 5)]
    assert compiles_for(of_computed_size(name), calls, backend) == 1 + (name == "TopK")


@pytest.mark.parametrize("name", ["Expand", "ConstantOfShape", "TopK", "Tile"])
@pytest.mark.parametrize("size", [-3, 1e15, 1e30])
def test_an_impossible_size_is_refused_with_its_node(name, size):
    run = compiled(of_computed_size(name))
    good = np.full(12, 4, "f4")
    before = run(good)[0].tolist()
    with pytest.raises(XlapyError, match=f"in {name} "):
        run(np.full(12, size, "f4"))
    assert run(good)[0].tolist() == before


def test_noise_is_fresh_in_each_call_and_repeats_with_a_seed():
    text = "f (float[N] x) => (float[N] y) { y = RandomNormalLike(x) }"
    first, second = (compiled(text, "cpu", seed=7) for _ in range(2))
    drawn = [[run(np.zeros(n, "f4"))[0].tolist() for n in (4, 4, 6)] for run in (first, second)]
    assert drawn[0] == drawn[1]
    assert drawn[0][0] != drawn[0][1]


@pytest.mark.parametrize(("size", "shown"), [(-3, "-3$"), (1e15, r"\d+ or beyond")])
def test_an_impossible_size_is_shown(size, shown):
    with pytest.raises(XlapyError, match=f"where size 1 of .* is {shown}"):
        compiled(of_computed_size("ConstantOfShape"))(np.full(12, size, "f4"))


def test_a_size_from_data_that_fits_the_device_runs_though_its_capacity_would_not():
    run = compiled(of_computed_size("ConstantOfShape"), remote_backend(memory_bytes=6000))
    for size in (3, 1100, 1100, 5):
        assert run(np.full(12, size, "f4"))[0].shape == (size,)
    with pytest.raises(XlapyError, match="memory"):
        run(np.full(12, 2000, "f4"))


def test_a_loop_that_is_unrolled_may_take_no_steps():
    text = """f (float[N] x) => (int64[M] y) <int64 zero = {0}, int64 one = {1}> {
        steps = Size(x)
        y = Loop(steps, "") <body = step (int64 i, bool c) => (bool again, int64 total) {
            again = Identity(c) r = Range(zero, i, one) total = ReduceSum<keepdims=0>(r)
        }>
    }"""
    compiles_for(text, [[np.ones(n, "f4")] for n in (4, 0)])


@on_devices
def test_a_loop_does_not_run_on_a_size_that_has_outgrown_its_capacity(backend):
    """With the range cut short, its last element is never found."""
    text = """f (float[1] x) => (int64 y) <int64 zero = {0}, int64 one = {1}, bool go = {1}> {
        top = ReduceMax<keepdims=0>(x) n = Cast<to=7>(top)
        r = Range(zero, n, one) last = ReduceMax<keepdims=0>(r) end = Add(last, one)
        y = Loop("", go, zero) <body = step (int64 i, bool c, int64 a) => (bool again, int64 b) {
            b = Add(a, one) found = Equal(end, n) again = Not(found)
        }>
    }"""
    run = compiled(text, backend)
    assert [run(f32(n))[0].item() for n in (3, 5, 3000)] == [1, 1, 1]
