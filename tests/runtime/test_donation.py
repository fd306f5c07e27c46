import numpy as np
import pytest
from attrs import evolve
from hypothesis import HealthCheck, given, settings

import xlapy
from tests.support.backends import host_backend
from xlapy.backend import Executable, as_host, get_backend
from xlapy.instructions import Copy, print_program, verify_program, walk
from xlapy.ir import F32, I32, Builder, TensorType, ops
from xlapy.runtime import DeletedArrayError
from xlapy_conformance.interface import execution
from xlapy_conformance.interface.properties import Subject
from xlapy_conformance.strategies import programs

STATE = TensorType((4, 8), F32)
START = np.arange(32, dtype=np.float32).reshape(4, 8)


def write_row(build, cache, row):
    return build.apply(ops.DynamicUpdateSlice(), cache, row, *[build.constant(1, I32)] * 2)


def traced(body, *types):
    return Builder.trace(types or [STATE, STATE], body, "main")


def address(array):
    return as_host(array.buffer).address


def test_an_update_happens_in_place_with_no_copy():
    run = xlapy.compile(traced(write_row, STATE, STATE.with_shape((1, 8))), donate=[0])
    program = run.stages().partitions[0].program
    assert not any(isinstance(step, Copy) for step in walk(program.body))
    assert "%output0 takes over %input0" in print_program(program)
    cache = xlapy.device_put(START)
    before = address(cache)
    (updated,) = run(cache, np.zeros((1, 8), np.float32))
    assert address(updated) == before
    np.testing.assert_array_equal(updated, START * [[1], [0], [1], [1]])
    for use in (np.asarray, lambda old: run(old, START[:1])):
        with pytest.raises(DeletedArrayError, match="donated"):
            use(cache)


BODIES = {
    "swap": lambda b, x, y: (y, x),
    "unchanged": lambda b, x, y: (x, x),
    "read after the update": lambda b, x, y: (b.add(x, y), b.subtract(x, y)),
    "reversed": lambda b, x, y: (b.apply(ops.Reverse((0, 1)), x), b.multiply(x, y)),
    "product": lambda b, x, y: (b.matmul(b.matmul(x, b.transpose(y, (1, 0))), x), y),
    "unused": lambda b, x, y: (b.full(STATE, 2), b.reduce_sum(y, 0)),
    "host step": lambda b, x, y: (
        b.add(x, b.apply(ops.CustomCall("negate", [STATE]), b.add(x, y))),
        y,
    ),
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize(
    "backend", ["cpu", "reference", "npu", "cuda:mode=emulate", host_backend()]
)
def test_results_do_not_depend_on_donation(name, backend):
    function, options = traced(BODIES[name]), {"custom_calls": {"negate": np.negative}}
    expected = xlapy.compile(function, "reference", **options)(START, START + 5)
    run = xlapy.compile(function, backend, donate=[0, 1], poison=True, **options)
    for partition in run.stages().partitions:
        if partition.program is not None:
            verify_program(partition.program)
    inputs = [run.device.put(START), run.device.put(START + 5)]
    for actual, wanted in zip(run(*inputs), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)
    assert all(each.is_deleted for each in inputs)


def test_the_last_launch_of_several_updates_in_place():
    run = xlapy.compile(
        traced(BODIES["host step"]), donate={0: 0}, custom_calls={"negate": np.negative}
    )
    state = xlapy.device_put(START)
    before = address(state)
    assert address(run(state, START)[0]) == before


def test_memory_that_anything_else_shows_is_never_overwritten():
    run = xlapy.compile(traced(BODIES["read after the update"]), donate=[0])
    plain, viewed, twice = START.copy(), xlapy.device_put(START), xlapy.device_put(START)
    view = np.asarray(viewed)
    for arguments in ((plain, START), (viewed, START), (twice, twice)):
        total, difference = run(*arguments)
        np.testing.assert_array_equal(total, 2 * START)
        assert not np.any(difference)
    assert viewed.is_deleted and twice.is_deleted
    np.testing.assert_array_equal([plain, view], [START, START])


def test_inputs_may_be_named():
    build = Builder()
    step, state = (build.parameter(STATE, name) for name in ("step", "state"))
    run = xlapy.compile(build.module(build.add(state, step)), donate=["state"])
    assert run.stages().partitions[0].aliases == {0: 1}


@pytest.mark.parametrize(
    ("donate", "message"),
    [
        ([2], "cannot donate input 2"),
        (["cache"], "cannot donate 'cache'"),
        ({0: 5}, "cannot donate to output 5"),
        ({0: 0, 1: 0}, "two inputs to output 0"),
        ({0: 1}, r"input 0 is f32\[4,8\], but output 1 is f32\[8\]"),
    ],
)
def test_a_bad_donation_is_refused(donate, message):
    with pytest.raises(xlapy.XlapyError, match=message):
        xlapy.compile(traced(BODIES["unused"]), donate=donate)


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(programs(elements=[F32, I32]))
def test_any_program_may_have_all_its_inputs_donated(case):
    function = case.function
    # Also return values from inside it, so that many inputs find an output of their type.
    inside = [
        x for node in function.nodes for x in node.results if x.any_type in function.parameter_types
    ]
    function = evolve(function, results=(*inside[::-1], *function.results))
    plain = xlapy.compile(function, host_backend())
    run = xlapy.compile(function, host_backend(), donate=range(len(case.arguments)), poison=True)
    for partition in run.stages().partitions:
        verify_program(partition.program)
    for actual, wanted in zip(run(*map(run.device.put, case.arguments)), plain(*case.arguments)):
        np.testing.assert_array_equal(actual, wanted)


def test_a_graph_compiler_that_asks_for_aliases_gets_a_cache_to_append_to():
    told, reference = [], type(get_backend("reference").create_compiler())

    class InPlace(reference):
        def compile_in_place(self, function, aliases):
            told.append(dict(aliases))
            return self.compile(function)

    build = Builder()
    past, new = build.input(("past",), F32), build.input((1,), F32)
    backend = xlapy.Backend(name="in_place", api_version=1, make_compiler=InPlace)
    run = xlapy.compile(build.finish(build.concatenate([past, new], 0)), backend)
    cache, buffers = np.float32([0, 1]), []
    for step in range(2, 12):
        (cache,) = run(cache, np.float32([step]))
        buffers.append(cache.buffer)
    assert cache.tolist() == list(range(12)) and {0: 0} in told
    assert buffers[-1] is buffers[-2] is buffers[-3]


def test_the_kit_finds_a_graph_compiler_that_overwrites_what_it_still_needs():
    reference = get_backend("reference").create_compiler()

    class Hasty(Executable):
        def __init__(self, function):
            self.function = function

        def execute_async(self, stream, buffers):
            count = len(self.function.parameters)
            for result, buffer in zip(self.function.results, buffers[count:]):
                one = reference.compile(evolve(self.function, results=(result,)))
                one.execute_async(stream, [*buffers[:count], buffer])

    class InPlace(type(reference)):
        def compile_in_place(self, function, aliases):
            return Hasty(function)

    backend = xlapy.Backend(name="hasty", api_version=1, make_compiler=InPlace)
    with pytest.raises(Exception, match="with both donated"):
        execution.donation(Subject(backend, "0", 1))
