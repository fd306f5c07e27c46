import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import xlapy
from tests.support.onnx_models import parse_model
from tests.support.open_programs import open_model
from tests.support.serving import PATIENCE, adder, batching, eventually, monitoring, publish, serve
from xlapy.backend import get_backend
from xlapy.runtime import Device
from xlapy.runtime.model_file import ModelFile
from xlapy.runtime.recipe import Recipe
from xlapy.serving import BatchQueue, Scheduler
from xlapy.serving.batch_sizes import BatchingParameters
from xlapy.serving.options import ServerOptions
from xlapy.serving.servables.interface import LoadContext
from xlapy.serving.servables.model import ModelLoader

#: A batch runs only when it is full.
FOUR_ROWS = "max_batch_size { value: 4 } batch_timeout_micros { value: 1000000000 }"


def onnx_file(folder, text):
    return publish(folder, 1, parse_model(text).SerializeToString(), "m.onnx")


def together(client, *requests):
    """The replies to requests that are all sent at once."""

    def send(rows):
        with client.another() as own:
            return own.rest("default:predict", {"instances": rows})[1]

    with ThreadPoolExecutor(len(requests)) as pool:
        return [each.get("predictions", each) for each in pool.map(send, requests)]


def test_a_loader_alone_frees_what_it_took(tmp_path):
    onnx_file(tmp_path, "g (float[2] x) => (float[2] y) <float[2] w = {3, 4}> { y = Mul(x, w) }")
    device = Device("npu")
    loader = ModelLoader(tmp_path / "1", LoadContext(device))
    (estimate,) = loader.estimate_memory().values()
    assert estimate > 0 == device.executor.memory_statistics().bytes_in_use
    servable = loader.load()
    assert servable.predict("serving_default", {"x": np.ones(2, "f4")})["y"].tolist() == [3, 4]
    assert device.executor.memory_statistics().bytes_in_use > 0
    loader.unload()
    assert device.executor.memory_statistics().bytes_in_use == 0


DOUBLE = "g (float[1] x) => (float[1] y) { y = Add(x, x) }"
BRANCH = """g (float[1] x) => (float[1] y) { c = Cast<to = 9>(x)  y = If(c) <
    then_branch = t () => (float[1] a) { a = Add(x, x) },
    else_branch = e () => (float[1] b) { b = Neg(x) }> }"""


@pytest.mark.parametrize(
    ("text", "backend", "limit", "is_queued"),
    [
        (DOUBLE, "cpu", np.inf, False),
        (DOUBLE, "cpu", 0, True),
        (DOUBLE, "npu", np.inf, True),
        (BRANCH, "cpu", np.inf, True),
    ],
    ids=["quick", "slow", "on a device", "with a branch"],
)
def test_only_a_run_that_is_sure_to_be_quick_skips_the_queue(
    tmp_path, monkeypatch, text, backend, limit, is_queued
):
    monkeypatch.setattr("xlapy.serving.servables.endpoint.QUICK_SECONDS", limit)
    servable = ModelLoader(onnx_file(tmp_path, text), LoadContext(Device(backend))).load()
    queue, gate = BatchQueue(scheduler := Scheduler(1)), threading.Event()
    queue.call(gate.wait)
    reply = servable.submit(queue, "serving_default", {"x": np.ones(1, "f4")})
    was_done = reply.done()
    gate.set()
    scheduler.close()
    assert (was_done, reply.result()["y"].tolist()) == (not is_queued, [2])


def test_allowed_sizes_are_compiled_before_the_version_is_available(tmp_path, monkeypatch):
    publish(tmp_path, 1, adder(1))
    sizes = """max_batch_size { value: 16 } enable_large_batch_splitting { value: true }
        max_execution_batch_size { value: 4 } allowed_batch_sizes: [2, 4]"""
    with serve(
        model_base_path=tmp_path, **batching(tmp_path, sizes), **monitoring(tmp_path)
    ) as client:
        monkeypatch.delattr("xlapy.runtime.recipe.Recipe.program")
        rows = np.arange(33).reshape(11, 3)
        for count in (1, 3, 11):
            assert client.predict("default", rows[:count]) == (rows[:count] + 1).tolist()
        assert client.metric("xlapy_batch_size_count") == 5
        assert client.metric("xlapy_batch_padding_rows_total") == 3
        status, reply = client.rest("default:predict", {"instances": [[0, 0, 0]] * 17})
        assert status == 400 and "larger than maximum input batch size 16" in reply["error"]


def test_each_length_gets_its_own_softmax(tmp_path):
    onnx_file(tmp_path, "g (float[n, m] x) => (float[n, m] y) { y = Softmax(x) }")
    flags = batching(
        tmp_path, FOUR_ROWS + " allowed_batch_sizes: 4 pad_variable_length_inputs: true"
    )
    with serve(model_base_path=tmp_path, **flags) as client:
        short, long, bad = [[0, 0]] * 2, [[0] * 4] * 2, [0, 0]
        replies = together(client, short, long, bad, short, long)
        assert "must be float32[?,?]" in replies.pop(2)["error"]
        assert replies == [[[0.5] * 2] * 2, [[0.25] * 4] * 2] * 2


@pytest.mark.parametrize("body", ["y = Softmax<axis = 0>(x)", "y = CumSum(x, zero)"])
def test_a_model_whose_rows_interact_is_not_batched(tmp_path, body, caplog):
    onnx_file(tmp_path, f"g (float[n] x) => (float[n] y) <int64 zero = {{0}}> {{ {body} }}")
    with serve(model_base_path=tmp_path, **batching(tmp_path, FOUR_ROWS)) as client:
        assert together(client, [1], [1]) == [[1], [1]]
    assert "is not batched" in caplog.text


TIME_FIRST_RNN = """g (float[time, 1, 1] x) => (float[time, 1, 1, 1] y)
    <float[1, 1, 1] w = {1}> { [recur] y = RNN<hidden_size = 1>(x, w, w) }"""
OVER_LENGTH = """g (float[n] x) => (float[n] y)
    { n = Size(x) f = Cast<to = 1>(n) [over] y = Div(x, f) }"""
AT_ONCE = "max_batch_size { value: 4 } allowed_batch_sizes: 4"


def test_one_clients_steps_never_reach_anothers(tmp_path, caplog):
    onnx_file(tmp_path, TIME_FIRST_RNN)
    with serve(model_base_path=tmp_path, **batching(tmp_path, FOUR_ROWS)) as client:
        replies = together(client, [[[5]]], [[[5]]], [[[5]]], [[[0]]])
    assert replies[-1] == [[[[0]]]]
    assert re.search(r"is not batched: the node at .*m\.onnx \(recur\)", caplog.text)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_request_is_not_padded_if_its_length_is_a_value(tmp_path, caplog, is_compiled):
    path = onnx_file(tmp_path, OVER_LENGTH) / "m.onnx"
    if is_compiled:
        run = xlapy.compile(xlapy.load(path), buckets={"n": [3, 4]})
        run.save(path := tmp_path / "m.xlapy")
    with serve(path, **batching(tmp_path, AT_ONCE)) as client:
        assert together(client, [3, 3, 3]) == [[1, 1, 1]]
    assert re.search(r"is not batched: .* \(over\) uses an open size as a value", caplog.text)


def test_a_model_that_mixes_rows_only_at_one_width_runs_that_width_alone(tmp_path, caplog):
    text = """g (float[n, m] x) => (float[n, m] y) <int64[1] wide = {2}> {
        m = Shape<start = 1>(x) c = Equal(m, wide) y = If(c) <
        then_branch = t () => (float[n, m] a) { a = Softmax<axis = 0>(x) },
        else_branch = e () => (float[n, m] b) { b = Neg(x) }> }"""
    onnx_file(tmp_path, text)
    flags = batching(tmp_path, FOUR_ROWS + " allowed_batch_sizes: 4")
    with serve(model_base_path=tmp_path, **flags) as client:
        for _ in range(2):
            assert together(client, [[1, 2]], [[3, 4]]) == [[[1, 1]]] * 2
        assert together(client, [[1]] * 2, [[2]] * 2) == [[[-1]] * 2, [[-2]] * 2]
    assert caplog.text.count("is not batched for inputs like [f32[1,2]]") == 1


def test_a_request_that_fails_a_check_fails_alone(tmp_path):
    text = """g (int64[n] i) => (float[n] y) <float[3] table = {10, 20, 30}>
        { y = Gather(table, i) }"""
    onnx_file(tmp_path, text)
    flags = batching(tmp_path, FOUR_ROWS + " allowed_batch_sizes: 4")
    with serve(model_base_path=tmp_path, **flags) as client:
        bad, *good = together(client, [7], [0], [1, 2])
    assert good == [[10], [20, 30]] and "7" in bad["error"]


def test_a_request_with_large_tensors_waits_for_no_batch(tmp_path):
    onnx_file(tmp_path, "g (int64[n, m] x) => (int64[n, m] y) { y = Neg(x) }")
    flags = batching(tmp_path, FOUR_ROWS)
    with serve(model_base_path=tmp_path, max_request_bytes=500, **flags) as client:
        assert together(client, [[1] * 100]) == [[[-1] * 100]]


def test_a_released_file_has_no_verdict_and_is_not_batched(tmp_path, caplog):
    source = onnx_file(tmp_path, "g (float[n] x) => (float[n] y) { y = Neg(x) }") / "m.onnx"
    xlapy.compile(xlapy.load(source), buckets={"n": [4]}, padding=0).save(tmp_path / "m.xlapy")
    new = xlapy.load(tmp_path / "m.xlapy").file
    ModelFile(new.name, new.signature, new.buckets, new.programs, has_masks=True).write(
        tmp_path / "m.xlapy"
    )
    with serve(tmp_path / "m.xlapy", **batching(tmp_path, FOUR_ROWS)) as client:
        assert together(client, [1]) == [[-1]]
    assert "compile it again" in caplog.text


def test_a_versions_own_batching_parameters(tmp_path):
    (publish(tmp_path, 1, adder(1)) / "batching_params.pbtxt").write_text(
        "max_batch_size { value: 1 }"
    )
    flags = {"enable_batching": True, "enable_per_model_batching_parameters": True}
    with serve(model_base_path=tmp_path, **flags) as client:
        assert "batch size 1" in together(client, [[0, 0, 0]] * 2)[0]["error"]


def test_sizes_from_a_request_need_few_compiles_and_cannot_be_huge(tmp_path, monkeypatch):
    monkeypatch.setattr("xlapy.serving.servables.compiles.SECONDS_PER_EXTRA_SHAPE", 1e9)
    onnx_file(tmp_path, "g (float[1] x, int64[1] size) => (float[n] y) { y = Expand(x, size) }")
    with serve(model_base_path=tmp_path, max_compiled_shapes=8) as client:

        def expand(size):
            return client.rest("default:predict", {"inputs": {"x": [7], "size": [size]}})

        assert "--max_request_memory_bytes" in expand(1 << 30)[1]["error"]
        for size in range(1, 30):
            assert expand(size) == (200, {"outputs": [7] * size})


def test_clients_cannot_force_endless_compiles(tmp_path, monkeypatch):
    monkeypatch.setattr("xlapy.serving.servables.compiles.SECONDS_PER_EXTRA_SHAPE", 1e9)
    onnx_file(tmp_path, "g (float[n] x) => (float[n, 2] y) { y = Neg(x) }")
    model = open_model(lambda b, x: b.add(x, len(range(x.shape[0]))))
    monkeypatch.setattr("xlapy.serving.servables.model.load", lambda _: model)
    with serve(model_base_path=tmp_path, max_compiled_shapes=2) as client:

        def ask(rows):
            return client.rest("default:predict", {"inputs": [[0] * 4] * rows})

        assert [ask(rows)[0] for rows in range(1, 6)] == [200, 200, 200, 429, 429]
        assert ask(2) == (200, {"outputs": [[2] * 4] * 2})


MEAN = """g (float[n, m] x) => (float[n, m] y) <int64[1] last = {1}>
    { m = ReduceMean(x, last) y = Sub(x, m) }"""


@pytest.mark.parametrize("is_compiled", [False, True])
def test_different_lengths_share_a_batch_and_each_gets_its_own_answer(tmp_path, is_compiled):
    path = onnx_file(tmp_path, MEAN) / "m.onnx"
    if is_compiled:
        run = xlapy.compile(xlapy.load(path), buckets={"n": [4], "m": [64]})
        run.save(path := tmp_path / "m.xlapy")
    flags = batching(tmp_path, FOUR_ROWS) | monitoring(tmp_path)
    with serve(path, max_compiled_shapes=8, **flags) as client:

        def count_batches(longest):
            before, lengths = client.metric("xlapy_batch_size_count") or 0, (2, 3, 5, longest)
            replies = together(client, *[[list(range(size))] for size in lengths])
            for size, reply in zip(lengths, replies):
                np.testing.assert_allclose(reply, [np.arange(size) - (size - 1) / 2], atol=1e-5)
            return client.metric("xlapy_batch_size_count") - before

        eventually(lambda: count_batches(40) == 1)
        assert [count_batches(longest) for longest in range(6, 26)] == [1] * 20


def test_lengths_that_cannot_be_joined_share_only_with_their_like(tmp_path, caplog):
    text = """g (float[n, m] x) => (float[n, m] y) <int64[1] last = {-1}, int64[1] end = {-999},
        int64[1] axis = {1}> { y = Slice(x, last, end, axis, last) }"""
    onnx_file(tmp_path, text)
    with serve(model_base_path=tmp_path, **batching(tmp_path, FOUR_ROWS)) as client:
        short, long = [[1, 2]] * 2, [[1, 2, 3]] * 2
        assert together(client, short, long, short, long) == [[[2, 1]] * 2, [[3, 2, 1]] * 2] * 2
    assert "batches only requests of one shape" in caplog.text


def test_a_compile_holds_up_no_other_request(tmp_path, monkeypatch):
    onnx_file(tmp_path, "g (float[n] x) => (float[n] y) { y = Neg(x) }")
    servable = ModelLoader(tmp_path / "1", LoadContext(Device("cpu"))).load()
    queue, gate, program = BatchQueue(scheduler := Scheduler(1)), threading.Event(), Recipe.program
    monkeypatch.setattr(Recipe, "program", lambda recipe: gate.wait() and program(recipe))
    monkeypatch.setattr("xlapy.serving.servables.endpoint.QUICK_SECONDS", 0)
    new, known = (servable.submit(queue, "serving_default", {"x": np.ones(n, "f")}) for n in (5, 1))
    answer, was_done = known.result(PATIENCE), new.done()
    gate.set()
    assert (answer["y"].tolist(), was_done, new.result()["y"].tolist()) == ([-1], False, [-1] * 5)
    scheduler.close()


def test_overload_is_shed(tmp_path):
    publish(tmp_path, 1, adder(1))
    flags = batching(tmp_path, FOUR_ROWS + " max_enqueued_batches { value: 1 }")
    with (
        serve(model_base_path=tmp_path, **flags, **monitoring(tmp_path)) as client,
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(together, client, [[0, 0, 0]])
        eventually(lambda: client.metric("xlapy_queue_depth") == 1)
        assert client.rest("default:predict", {"instances": [[0, 0, 0]] * 4})[0] == 503
        assert client.predict("default", [[1, 1, 1]] * 3) == [[2, 2, 2]] * 3
        assert waiting.result() == [[[1, 1, 1]]]


@pytest.mark.parametrize("batched", [False, True])
def test_a_compiled_file_mixes_lengths_through_its_buckets(tmp_path, batched):
    source = onnx_file(tmp_path, "g (float[n, m] x) => (float[n, m] y) { y = Softmax(x) }")
    compile = partial(xlapy.compile, buckets={"n": [1, 4], "m": [4, 8]})
    compile(xlapy.load(source / "m.onnx")).save(tmp_path / "m.xlapy")
    flags = batching(tmp_path, FOUR_ROWS) if batched else {}
    with serve(tmp_path / "m.xlapy", **flags, **monitoring(tmp_path)) as client:
        replies = together(client, [[0]], [[0, 0]] * 2, [[0] * 4])
        replies += together(client, [[0] * 9] * 4)
        assert "m is 9, and its largest capacity is 8" in replies.pop()["error"]
        assert replies == [[[1]], [[0.5] * 2] * 2, [[0.25] * 4]]
        assert client.metric("xlapy_batch_size_count") == batched


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("func.func @main(%x: tuple<>) -> tuple<> { return %x : tuple<> }", "only tensors"),
        (
            """func.func @main() -> tensor<f32> {
              %t = stablehlo.after_all : !stablehlo.token
              %r:2 = "stablehlo.infeed"(%t) : (!stablehlo.token) -> (tensor<f32>, !stablehlo.token)
              return %r#0 : tensor<f32> }""",
            "has an infeed",
        ),
    ],
)
def test_a_model_that_no_request_can_run_is_refused(tmp_path, text, cause):
    with pytest.raises(xlapy.XlapyError, match=cause):
        ModelLoader(publish(tmp_path, 1, text), LoadContext(Device("cpu"))).load()


def test_a_backend_that_declines_masks_batches_requests_of_one_shape(tmp_path, caplog):
    def compiler():
        made = get_backend("reference").create_compiler()
        return type("NoSelect", (type(made),), {"supports": lambda _, x: x.op.name != "select"})()

    device = Device(xlapy.Backend(name="plain", api_version=1, make_compiler=compiler))
    text = "g (float[n, m] x) => (float[n, 1] y) <int64[1] last = {1}> { y = ReduceSum(x, last) }"
    parameters = BatchingParameters(max_batch_size=4)
    context = LoadContext(device, ServerOptions(fallback=False), parameters)
    servable = ModelLoader(onnx_file(tmp_path, text), context).load()
    queue = BatchQueue(scheduler := Scheduler(1), parameters)
    replies = [
        servable.submit(queue, "serving_default", {"x": np.ones((3, n), "f")}) for n in (2, 5)
    ]
    assert [each.result(PATIENCE)["y"].tolist() for each in replies] == [[[2]] * 3, [[5]] * 3]
    scheduler.close()
    assert "one shape: the backend declines the masks" in caplog.text
