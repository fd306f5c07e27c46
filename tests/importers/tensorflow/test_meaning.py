"""A model means what plain TensorFlow says, where the bridge to XLA would say something else."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import xlapy

pytestmark = pytest.mark.integration

v1 = tf.compat.v1
ROW = np.array([10, 20, 30], np.float32)
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
VARIABLE = tf.Variable(GRID)
EMBEDDING = keras.Sequential([keras.Input((2,), dtype="int32"), keras.layers.Embedding(3, 2)])


def as_array(given):
    array = np.asarray(given)
    return array.astype({"i": np.int32, "f": np.float32}.get(array.dtype.kind, array.dtype))


def traced(body, example, **options):
    spec = tf.TensorSpec.from_tensor(tf.constant(example))
    return tf.function(body, input_signature=[spec], autograph=False, **options)


def assert_same(actual, expected):
    for ours, theirs in zip(actual, tf.nest.flatten(expected), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind in "iub":
            np.testing.assert_array_equal(ours, theirs)
        else:
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 1e-5, 1e-6)


def after(check):
    def body(x):
        check(x)
        return x + 1

    return body


def sum_of_rows(stop):
    return tf.while_loop(
        lambda i, _: i < stop, lambda i, total: (i + 1, total + tf.gather(ROW, i)), (0, 0.0)
    )[1]


def filled_array(count, size=3):
    array = tf.TensorArray(tf.int32, size=size, dynamic_size=True)

    def step(i, array):
        return (i + 1, array.write(i, 2 * i + 2))

    return tf.while_loop(lambda i, _: i < count, step, (0, array))[1].stack()


def cross_entropy(labels):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, GRID)


#: The function, an input that it takes, those that it refuses, and what our error says of the last.
ERRORS = {
    "gather": (lambda i: tf.gather(ROW, i), [2], [[-1], [7]], r"GatherV2.*\[0, 3\), but got 7"),
    "axis": (lambda i: tf.gather(GRID, i, axis=-1), [2], [[3]], "got 3"),
    "batch": (lambda i: tf.gather(GRID, i, batch_dims=1), [2, 0], [[0, 3]], "got 3"),
    "variable": (lambda i: tf.gather(VARIABLE, i), [1], [[2]], "Gather.*got 2"),
    "embedding": (EMBEDDING, [[0, 2]], [[[0, 7]]], "embedding.*got 7"),
    "points": (lambda i: tf.gather_nd(GRID, i), [[1, 2]], [[[2, 1]]], "GatherNd.*got 2"),
    "scatter": (lambda i: tf.scatter_nd(i, [1.0], [3]), [[2]], [[[3]]], "ScatterNd.*got 3"),
    "update": (lambda i: tf.tensor_scatter_nd_add(ROW, i, [1.0]), [[0]], [[[-1]]], "got -1"),
    "labels": (cross_entropy, [0, 2], [[-1, 0], [0, 3]], "a label must be .* got 3"),
    "segments": (lambda i: tf.math.unsorted_segment_sum(ROW, i, 2), [-1, 0, 1], [[0, 1, 2]], "2"),
    "slice": (lambda i: tf.slice(ROW, i, [2]), [1], [[-1], [2]], "Slice.*got 2"),
    "index": (lambda i: tf.constant(ROW)[i], -3, [3, -4], "strided_slice.*got -4"),
    "ellipsis": (lambda i: tf.constant(GRID)[None, ..., i], 2, [3], "got 3"),
    "array": (lambda i: tf.TensorArray(tf.float32, 3).unstack(ROW).read(i), 2, [3], "got 3"),
    "lengths": (lambda n: tf.reverse_sequence(GRID, n, 1, 0), [3, 2], [[4, 0]], "got 4"),
    "permutation": (tf.math.invert_permutation, [1, 2, 0], [[0, 1, 3], [1, 1, 0]], "repeat"),
    "band": (lambda n: tf.linalg.band_part(GRID, n, 0), -1, [3], "diagonals.*got 3"),
    "floor division": (lambda n: 7 // n, -2, [0], "floordiv.*zero"),
    "modulo": (lambda n: 7 % n, -2, [0], "mod.*zero"),
    "power": (lambda n: 2**n, 3, [-1], "got -1"),
    "singular": (tf.linalg.inv, [[0.0, 2], [3, 4]], [[[1.0, 2], [2, 4]]], "invertible"),
    "positive": (after(tf.debugging.assert_positive), [1.0, 4], [[9.0, -4]], "x > 0.*got -4"),
    "less": (after(lambda x: tf.debugging.assert_less(x, 5, "mine")), 4, [5], "mine.*got 5"),
    "assert": (after(lambda x: tf.Assert(x < 5, ["too large", x])), 4, [6], "too large.*got 6"),
    "numerics": (
        lambda x: tf.debugging.check_numerics(x, "hm"),
        1.0,
        [np.nan, -np.inf],
        "hm.*-inf",
    ),
    "loop": (sum_of_rows, 3, [2**30], "got 3"),
    "branch": (
        lambda i: tf.cond(i < 5, lambda: tf.function(tf.gather)(ROW, i), lambda: 0.0),
        9,
        [4],
        "got 4",
    ),
    "case": (
        lambda i: tf.switch_case(i, [lambda: 1 // (i + 1), lambda: 1 // (i - 1), lambda: i]),
        7,
        [1],
        "zero",
    ),
}


@pytest.mark.parametrize("name", ERRORS)
def test_what_tensorflow_raises_on_is_an_error(name):
    body, good, refused, message = ERRORS[name]
    function = traced(lambda x: body(x), good := as_array(good))
    run = xlapy.compile(function, fallback=False)
    for bad in map(as_array, refused):
        with pytest.raises(tf.errors.InvalidArgumentError):
            function(bad)
        with pytest.raises(xlapy.CheckError) as caught:
            run(bad)
    caught.match(message)
    assert_same(run(good), function(good))


def test_a_compiled_function_keeps_xlas_meaning_as_it_does_in_tensorflow():
    def body(i):
        return tf.gather(ROW, i), tf.random.stateless_uniform([2], i)

    function = traced(body, seed := as_array([1, 7]), jit_compile=True)
    assert_same(xlapy.compile(function)(seed), function(seed))


def test_an_array_that_grows_is_refused_by_name():
    with pytest.raises(xlapy.XlapyError, match="the TensorArray 'TensorArrayV2' grows"):
        xlapy.compile(traced(lambda n: filled_array(n, size=0), 3))
    run = xlapy.compile(traced(filled_array, 3))
    assert np.asarray(run(np.int32(3))[0]).tolist() == [2, 4, 6]
    with pytest.raises(xlapy.CheckError, match=r"cannot grow a TensorArray.*got 3"):
        run(np.int32(4))


def test_edge_values_are_tensorflows():
    def body(x):
        counts, boxes = tf.cast(x[4:7], tf.int32), [[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]]
        return (
            tf.math.top_k(x[:4], 2).indices,
            tf.bitwise.left_shift(1, counts),
            tf.bitwise.right_shift(-8, counts),
            tf.cast(x[:7], tf.uint8),
            tf.raw_ops.Bucketize(input=x, boundaries=[0, 1]),
            *tf.raw_ops.NonMaxSuppressionV4(
                boxes=boxes,
                scores=x[4:7],
                max_output_size=3,
                iou_threshold=0.5,
                score_threshold=-9.0,
                pad_to_max_output_size=True,
            ),
        )

    function = traced(body, x := as_array([-0.0, 0, -0.0, 0, 300, 32, -1, np.nan]))
    assert_same(xlapy.compile(function)(x), function(x))


def test_nans_and_infinities_are_tensorflows():
    def body(x):
        labels = tf.one_hot([0, 0, 1], 3)
        loss = tf.nn.softmax_cross_entropy_with_logits(labels, x)
        return tf.argmax(x, 1), tf.argmin(x, 1), x**0.5, x**-0.5, loss

    function = traced(body, x := as_array([[4, 3, np.nan], [1, -np.inf, 2], [1, 3, 2]]))
    assert_same(xlapy.compile(function)(x), function(x))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_ranges_beside_a_computed_index(dtype):
    def body(i):
        x = tf.reshape(tf.range(60), [3, 4, 5])
        plain = x[i, 1:], x[i, ::-1], x[i, ::2], x[i, 1:3, i], x[1:, i, 3:0:-2], x[-1, i, -2:]
        return *plain, x[None, i, ..., None, 1:], x[1:, ..., i], x[i, tf.shape(x, i.dtype)[0] - 1 :]

    function = traced(body, dtype(1))
    run = xlapy.compile(function)
    for index in map(dtype, (1, -1)):
        assert_same(run(index), function(index))


def test_an_op_that_no_output_needs_cannot_fail():
    def both(i):
        return tf.gather(ROW, i), i + 1

    def body(i):
        looped = tf.while_loop(lambda _, j: j < i, lambda _, j: both(j), (0.0, 0))
        chosen = tf.cond(i > 0, lambda: both(i), lambda: both(-i))
        return tf.function(both, autograph=False)(i)[1], looped[1], chosen[1]

    function = traced(body, index := np.int32(7))
    assert_same(xlapy.compile(function)(index), function(index))


def test_a_list_that_grows_is_refused():
    def body(x):
        raw, kind = tf.raw_ops, {"element_shape": [2], "element_dtype": tf.float32}
        empty = raw.EmptyTensorList(max_num_elements=3, **kind)
        pushed = raw.TensorListPushBack(input_handle=empty, tensor=x)
        return raw.TensorListStack(input_handle=pushed, **kind)

    with pytest.raises(xlapy.XlapyError, match="reads a list that grows"):
        xlapy.compile(traced(body, [1.0, 2.0]))


NOISE = {
    "uniform": lambda s: [
        tf.random.stateless_uniform([3, 3], s, dtype=x) for x in ("float32", "float64", "float16")
    ],
    "normal": lambda s: [
        tf.random.stateless_normal([7], s, dtype=x) for x in ("float32", "float64")
    ],
    "truncated": lambda s: [
        tf.random.stateless_truncated_normal([101], s, dtype=x) for x in ("float32", "float64")
    ],
    "integers": lambda s: [
        tf.random.stateless_uniform([5], s, -9, 2**31 - 1, tf.int32),
        tf.random.stateless_uniform([5], tf.cast(s, tf.int64), -9, 2**40, tf.int64),
        tf.random.split(s),
    ],
    "categorical": lambda s: tf.random.stateless_categorical(GRID / 4, 9, s),
    "named algorithm": lambda s: tf.random.stateless_uniform([2], s, alg="philox"),
}


@pytest.mark.parametrize("name", NOISE)
def test_stateless_noise_is_tensorflows(name):
    function = traced(NOISE[name], as_array([1, 2]))
    run = xlapy.compile(function)
    for seed in as_array([[1, 2], [-5, 2**31 - 1]]):
        assert_same(run(seed), function(seed))


def test_other_noise_is_fresh_in_each_call_and_each_step():
    def body(x):
        def step(i, rows):
            return (i + 1, rows.write(i, tf.random.uniform([], seed=1)))

        steps = tf.while_loop(lambda i, _: i < 8, step, (0, tf.TensorArray(tf.float32, 8)))[1]
        return (
            x + tf.random.normal([500]),
            x + tf.random.normal([500]),
            tf.random.truncated_normal([500], seed=3),
            tf.random.uniform([500], 2, 5, tf.int64),
            tf.random.shuffle(tf.range(500)),
            tf.random.categorical([[0.0, -np.inf, 0.0]], 500),
            tf.nn.dropout(tf.ones(500), 0.5),
            steps.stack(),
        )

    run = xlapy.compile(traced(body, 0.0))
    first, second = ([np.array(each) for each in run(np.float32(0))] for _ in range(2))
    assert not any(np.array_equal(*pair) for pair in zip(first, second))
    normal, other, truncated, integers, shuffled, classes, dropped, steps = first
    assert abs(np.corrcoef(normal, other)[0, 1]) < 0.3 and 0.75 < normal.std() < 1.25
    assert 1 < np.abs(truncated).max() <= 2
    assert (set(integers), set(classes[0]), set(dropped)) == ({2, 3, 4}, {0, 2}, {0, 2})
    assert sorted(shuffled) == list(range(500)) and len(set(steps)) > 6


def test_arguments_and_results_keep_their_places(tmp_path):
    module, specs = tf.Module(), [tf.TensorSpec([])] * 2
    module.f = tf.function(lambda x, b: [x - b + i for i in range(12)], input_signature=specs)
    tf.saved_model.save(module, str(tmp_path), module.f)
    loaded = tf.saved_model.load(str(tmp_path))
    for source in (tmp_path, loaded.signatures["serving_default"]):
        results = xlapy.compile(xlapy.load(source))(np.float32(5), np.float32(1))
        assert [float(np.asarray(each)) for each in results] == list(range(4, 16))


def test_a_write_that_could_be_seen_is_refused(tmp_path):
    module = tf.Module()
    module.level, module.calls = tf.Variable(1.0, name="level"), tf.Variable(0)

    def write_in_branch(x):
        return tf.cond(x > 0, lambda: (module.level.assign(x), x)[1], lambda: x)

    signatures = {
        "write": traced(after(module.level.assign), 0.0),
        "branch": traced(write_in_branch, 0.0),
        "read": traced(lambda x: (module.calls.assign_add(1), x * module.level)[1], 0.0),
    }
    tf.saved_model.save(module, str(tmp_path), signatures)
    for name in ("write", "branch"):
        with pytest.raises(xlapy.XlapyError, match="variable 'level:0', which 'read' reads"):
            xlapy.load(tmp_path, name)
        with pytest.raises(xlapy.XlapyError, match=r"assigns to a variable.*'level:0'"):
            xlapy.load(signatures[name])
    assert np.asarray(xlapy.compile(xlapy.load(tmp_path, "read"))(np.float32(3))[0]) == 3


def save_tensorflow_1_model(session, folder, rows):
    """Returns its results for each count."""
    x, count = v1.placeholder(tf.float32, [None, 2]), v1.placeholder(tf.int32, [])
    weights = v1.Variable(GRID, use_resource=False)
    # Only the init op gives this one its value.
    bias = v1.Variable(ROW, collections=[v1.GraphKeys.LOCAL_VARIABLES], use_resource=False)
    is_training = v1.placeholder_with_default(False, [])
    y = tf.cond(is_training, lambda: tf.random.normal([1, 3]), lambda: x @ weights + bias)

    def step(i, total):
        inner = v1.while_loop(lambda j: j < i, lambda j: j + 2, [0])
        return i + 1, tf.cond(
            i % 2 > 0, lambda: total + tf.cast(inner, "float32"), lambda: total * 2
        )

    with tf.control_dependencies([v1.assert_positive(count)]):
        looped = v1.while_loop(lambda i, _: i < count, step, [0, y])[1]
    picked = tf.cond(count < 5, lambda: tf.gather(bias, count), lambda: tf.constant(-1.0))
    outputs = {"looped": looped, "picked": picked, "rows": v1.map_fn(tf.reduce_sum, y)}
    session.run([weights.initializer, bias.initializer])
    inputs = {"x": x, "count": count}
    v1.saved_model.simple_save(session, str(folder), inputs, outputs, bias.initializer)
    return {n: session.run(outputs, {x: rows, count: n}) for n in (2, 6)}


def test_a_tensorflow_1_model_with_reference_variables_loops_and_branches(tmp_path):
    rows = as_array([[1.0, 2], [3, 4]])
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            expected = save_tensorflow_1_model(session, tmp_path / "saved", rows)
    finally:
        v1.enable_control_flow_v2()
    run = xlapy.compile(xlapy.load(tmp_path / "saved"))
    for count, results in expected.items():
        assert_same(run(rows, np.int32(count)), results)
    for count, message in ((0, "x > 0"), (4, "got 4")):
        with pytest.raises(xlapy.CheckError, match=message):
            run(rows, np.int32(count))
