"""Arguments, results and the cache of specialisations."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.backends import KernelExecutable, host_backend, reference_kernel, remote_backend
from tests.support.programs import traced
from xlapy.backend import BackendUnavailableError
from xlapy.importers.model import Input, Model, Signature
from xlapy.ir import F32, I32, Builder, Module, TensorType, TokenType, TupleType, ops
from xlapy.passes import PassOptions
from xlapy.runtime import InputError

BACKENDS = pytest.mark.parametrize(
    "backend", ["reference", "cpu", pytest.param(remote_backend(), id="remote")]
)
MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
OPEN_MODEL = """
func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %0 = stablehlo.add %x, %x : tensor<?xf32>
  return %0 : tensor<?xf32>
}
"""


def scaled():
    build = Builder()
    x, scale = build.input((2, 3), F32, "x"), build.input((), F32, "scale")
    return build.finish(build.multiply(x, build.broadcast_to(scale, (2, 3))))


def counting_backend(compiled):
    def run_backend(program):
        compiled.append(program.inputs[0].type.shape)
        return KernelExecutable(program, reference_kernel)

    return host_backend(run_backend=run_backend)


def awkward_forms():
    misaligned = np.zeros(25, np.uint8)[1:].view(np.float32).reshape(2, 3)
    misaligned[...] = MATRIX
    return [
        np.asfortranarray(MATRIX),
        np.repeat(MATRIX, 2, axis=1)[:, ::2],
        MATRIX[::-1].copy()[::-1],
        np.frombuffer(MATRIX.tobytes(), np.float32).reshape(2, 3),
        MATRIX.astype(">f4"),
        misaligned,
        jnp.asarray(MATRIX),
        MATRIX.tolist(),
        xlapy.device_put(MATRIX, "reference"),
        xlapy.device_put(MATRIX, remote_backend()),
    ]


@BACKENDS
def test_any_form_of_array_works_and_is_left_alone(backend):
    run = xlapy.compile(scaled(), backend)
    for given in awkward_forms():
        # The later calls take the route for shapes that were seen before.
        for scale in (2, 2.0, np.float32(2), np.array(2, np.float32), np.array(2, np.float32)):
            np.testing.assert_array_equal(run(given, scale)[0], MATRIX * 2, strict=True)
        np.testing.assert_array_equal(given, MATRIX)


def test_inputs_may_be_named():
    run = xlapy.compile(scaled(), "reference")
    assert run(scale=3, x=MATRIX)[0].tolist() == run(MATRIX, scale=3)[0].tolist()
    assert run(scale=3, x=MATRIX)[0][1, 2] == 15


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        ((MATRIX,), {}, r"takes 2 input\(s\), but was given 1; missing input 1 \(scale\): f32\[\]"),
        ((MATRIX, 1, 1), {}, "takes 2 input.*given 3"),
        ((MATRIX.T, 1), {}, r"input 0 \(x\) must be f32\[2,3\], not f32\[3,2\]"),
        ((MATRIX.astype(float), 1), {}, r"must be f32\[2,3\], not f64\[2,3\]"),
        ((MATRIX, "one"), {}, r"input 1 \(scale\) must be f32\[\], not 'one'"),
        ((MATRIX, None), {}, "not None"),
        ((MATRIX, 1j), {}, "not a Python complex"),
        (([[1], [2, 3]], 1), {}, r"input 0 \(x\) must be"),
        ((MATRIX.astype(str), 1), {}, "not an array of <U"),
        ((MATRIX,), {"scael": 1}, "no input named 'scael': did you mean 'scale'"),
        ((MATRIX,), {"x": MATRIX}, r"input 0 \(x\) is given twice"),
    ],
)
def test_a_bad_input_is_named_with_what_was_expected(arrays, named, message):
    run = xlapy.compile(scaled(), "reference")
    run(MATRIX, np.ones((), np.float32))
    with pytest.raises(InputError, match=message):
        run(*arrays, **named)


@pytest.mark.parametrize(("given", "message"), [(1.5, "Python float"), (1 << 31, "cannot hold")])
def test_a_python_number_is_never_truncated(given, message):
    run = xlapy.compile(traced(Builder.negate, TensorType((), I32)), "reference")
    assert int(run(-5)[0]) == 5
    with pytest.raises(InputError, match=message):
        run(given)


@BACKENDS
def test_outputs_share_no_memory_with_inputs_constants_or_later_calls(backend):
    function = traced(lambda b, x: (x, b.constant(MATRIX), b.negate(x)), TensorType.of(MATRIX))
    run, given = xlapy.compile(function, backend), MATRIX.copy()
    rows = [np.asarray(output)[1] for output in run(given)]
    for output in run(given + 7):
        np.asarray(output)[...] = 99
    given[...] = 0
    assert [row.tolist() for row in rows] == [[3, 4, 5], [3, 4, 5], [-3, -4, -5]]
    np.testing.assert_array_equal(run(given)[1], MATRIX)


@BACKENDS
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.int4, np.bool_, np.complex64])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_results_keep_their_type(backend, dtype, shape):
    given = np.ones(shape, dtype)
    (output,) = xlapy.compile(traced(lambda b, x: x, TensorType.of(given)), backend)(given)
    assert (output.shape, output.dtype) == (shape, dtype)
    np.testing.assert_array_equal(np.asarray(output), given, strict=True)


@BACKENDS
def test_dlpack_and_copies(backend):
    (output,) = xlapy.compile(scaled(), backend)(MATRIX, 1)
    for made in (np.from_dlpack(output), jnp.from_dlpack(output), copy.deepcopy(output)):
        np.testing.assert_array_equal(made, MATRIX)
    assert not np.shares_memory(np.array(output), np.asarray(output))
    if isinstance(backend, str):
        assert np.shares_memory(np.from_dlpack(output), np.asarray(output))


@BACKENDS
@pytest.mark.parametrize("optimize", [True, False])
def test_tuples_and_tokens_at_the_boundary(backend, optimize):
    def body(build, pair, token):
        first, inner = (build.apply(ops.GetTupleElement(index), pair) for index in (0, 1))
        return build.apply(ops.Tuple(), inner, build.negate(first)), token

    scalar = TensorType((), I32)
    function = traced(body, TupleType((scalar, TupleType((scalar,)))), TokenType())
    run = xlapy.compile(function, backend, optimize=optimize)
    for arguments in ([(1, (2,)), None], [(1, (2,))]):
        ((inner,), negated), token = run(*arguments)
        assert (int(inner), int(negated), token) == (2, -1, None)
    with pytest.raises(InputError, match="pass a tuple of 2"):
        run(1, None)


def test_each_shape_compiles_once_until_it_is_the_least_recently_used():
    compiled = []
    backend = counting_backend(compiled)
    run = xlapy.compile(xlapy.parse(OPEN_MODEL), backend, exact_shapes=True, cache_size=2)
    assert "nothing is compiled" in str(run.report)
    for size in (1, 2, 1, 3, 1, 2):
        assert run(np.ones(size, np.float32))[0].tolist() == [2] * size
    assert compiled == [(1,), (2,), (3,), (2,)]
    assert run.report.inputs == ("f32[2]",)


def test_an_input_that_decides_a_shape_is_specialised_by_value():
    def build(types, values):
        return Module(traced(lambda b, size: b.iota([int(values[0])], I32), *types))

    signature = Signature((Input("size", TensorType((), I32), is_static=True),), ())
    run = xlapy.compile(Model("iota", signature, build), "reference")
    assert [run(np.array(size, np.int32))[0].shape for size in (2, 3, 2)] == [(2,), (3,), (2,)]


@pytest.mark.parametrize("name", ["cpu", "counting"])
def test_many_threads_call_one_model(name):
    compiled = []
    backend = counting_backend(compiled) if name == "counting" else name
    run = xlapy.compile(xlapy.parse(OPEN_MODEL), backend)

    def call(number):
        given = np.full(1000 + number % 3, number, np.float32)
        return np.asarray(run(given)[0])

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(call, range(600)))
    assert all((result == 2 * number).all() for number, result in enumerate(results))
    assert len(compiled) == (2 if name == "counting" else 0)


def test_compiles_do_not_wait_for_each_other():
    both_compiling = threading.Barrier(2, timeout=30)

    def run_backend(program):
        both_compiling.wait()
        return KernelExecutable(program, reference_kernel)

    run = xlapy.compile(xlapy.parse(OPEN_MODEL), host_backend(run_backend=run_backend))
    with ThreadPoolExecutor(2) as pool:
        assert [x.tolist() for (x,) in pool.map(run, [[1], [1, 2]])] == [[2], [2, 4]]


@BACKENDS
def test_operators_on_a_result_act_on_its_values(backend):
    (output,) = xlapy.compile(scaled(), backend)(MATRIX, 1)
    total = output
    total += 1
    assert (output == MATRIX).all() and (total - output == 1).all()


def test_every_stage_is_there_without_a_device():
    backend = evolve(host_backend(), check_available=lambda: "no board")
    run = xlapy.compile(scaled(), backend)
    stages = run.stages()
    (partition,) = stages.partitions
    assert stages.graph == scaled() and partition.graph is stages.lowered
    assert partition.executable.program is partition.program
    assert run.report.placements[0].ops["multiply"] == 1
    with pytest.raises(BackendUnavailableError, match="no board"):
        run(MATRIX, 1)


def test_the_reference_can_run_a_graph_that_no_pass_has_touched():
    function = traced(lambda b, x: b.real(b.complex(b.add(x, x), b.add(x, x))), TensorType((), F32))
    dumps = []
    options = PassOptions(dump=lambda name, _: dumps.append(name))
    run = xlapy.compile(function, "reference", optimize=False, passes=options)
    assert run.stages().partitions[0].executable.function is function
    assert (float(run(2)[0]), dumps) == (4, [])


def test_a_path_is_not_a_model():
    with pytest.raises(xlapy.XlapyError, match=r"xlapy\.load"):
        xlapy.compile("model.mlir")


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_chain_of_twenty_thousand_ops(backend):
    def chain(build, x, y):
        for _ in range(10_000):
            x, y = build.add(x, y), build.xor(y, x)
        return x

    x, y = given = np.arange(8, dtype=np.int32).reshape(2, 4)
    for _ in range(10_000):
        x, y = x + y, y ^ x
    run = xlapy.compile(traced(chain, *map(TensorType.of, given)), backend)
    np.testing.assert_array_equal(run(*given)[0], x)
