"""The init, run and free that every bundle has, on a CPU's bundles."""

import re
import struct
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import xlapy
from tests.support import cli
from tests.support.bundles import STRICT, Bundle, BundleError, Held, write_files
from tests.support.cross import TARGETS, needs, sample
from tests.support.pages import code_blocks
from tests.support.sized_programs import random_input, random_program
from xlapy.backend import AotCompilationOptions
from xlapy.codegen.bundles.front import OPERATIONS_IN_C
from xlapy.codegen.bundles.weights import checksum
from xlapy.ir import F32, I32, Builder, formulas, ops
from xlapy.runtime import compile_ahead_of_time

pytestmark = pytest.mark.integration("cc")
WIDTH = 32


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def assert_equal(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(one, np.asarray(other), strict=True)


def layer(seed=0):
    """Its sum over the length would show padding, and its slice has a derived length."""
    build = Builder()
    x = build.input([2, "length", WIDTH], F32, "x")
    gate = build.input(["length"], F32, "gate")
    y = build.matmul(x, build.constant(numbers(WIDTH, WIDTH, seed=seed)))
    y = build.multiply(y, build.broadcast_in_dim(gate, y.shape, [1]))
    return build.module(build.reduce_sum(y, 1), build.slice_axis(y, 1, 0, x.shape[1] // 2))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return Bundle(tmp_path_factory.mktemp("layer"), layer(), buckets={"length": [4, 9]})


def test_every_length_gives_its_exact_results(bundle):
    with bundle.open() as run:
        for length in (9, 0, 1, 2, 8, 3, 4, 5):
            x, gate = numbers(2, length, WIDTH, seed=length), numbers(length)
            y = x @ numbers(WIDTH, WIDTH) * gate[:, None]
            assert_equal(run(x, gate), [y.sum(1), y[:, : length // 2]])


def test_capacities_share_one_copy_of_the_weights(bundle):
    lengths = [gate[0] for _, gate in bundle.manifest["capacities"]]
    assert lengths == sorted(lengths) and {4, 9} <= set(lengths)
    assert bundle.manifest["constant_bytes"] < 1.5 * numbers(WIDTH, WIDTH).nbytes
    assert bundle.manifest["version"] == 2 and "offset" not in bundle.manifest["inputs"][0]


def test_a_bad_call_gives_its_error_and_does_no_harm(bundle):
    x, gate = numbers(2, 3, WIDTH), numbers(3)
    with bundle.open() as run:
        good = run(x, gate)
        for error, inputs in (
            ("CAPACITY", (numbers(2, 10, WIDTH), numbers(10))),
            ("CAPACITY", (Held((2, 1 << 62, WIDTH)), gate)),
            ("SHAPE", (x, numbers(4))),
            ("SHAPE", (numbers(1, 3, WIDTH), gate)),
            ("SHAPE", (x[0], gate)),
            ("SHAPE", (Held((2, -3, WIDTH)), Held((-3,)))),
            ("ARGUMENT", (Held(x.shape), gate)),
            ("SIZE", (x, gate.astype(np.float16))),
        ):
            with pytest.raises(BundleError, match=f"^{error}:"):
                run(*inputs)
        with pytest.raises(BundleError, match=r"^SIZE:"):
            run(x, gate, sizes={1: good[1].nbytes - 1})
        assert_equal(run(x, gate, sizes={1: good[1].nbytes}), good)


def test_init_refuses_other_weights_and_too_little_memory(bundle):
    own = bundle.files["net.weights.bin"]
    retrained = compile_ahead_of_time(layer(1), buckets={"length": [4, 9]})["net.weights.bin"]
    assert len(retrained) == len(own)
    flipped, swapped = own[:-1] + bytes([own[-1] ^ 1]), own[64:128] + own[:64] + own[128:]
    for wrong in (retrained, own[:-64], own + bytes(64), b"", flipped, swapped):
        with pytest.raises(BundleError, match=r"^WEIGHTS:"), bundle.open(wrong):
            pass
    memory = bundle.manifest["memory_bytes"] - 1
    with pytest.raises(BundleError, match=r"^MEMORY:"), bundle.open(memory=memory):
        pass


def test_the_checksum_is_fletchers_across_its_chunks():
    content, sums = np.random.default_rng(0).bytes(4 * 70_000), [0] * 4
    for (word,) in struct.iter_unpack("<I", content):
        for order in range(4):
            sums[order] = word = (sums[order] + word) % 2**64
    assert checksum(content) == sums


def test_the_example_takes_shapes(bundle):
    bundle.build("main.c", "example")
    x, gate, folder = numbers(2, 5, WIDTH), numbers(5), bundle.folder
    x.tofile(folder / "x"), gate.tofile(folder / "gate")
    cli.shell("./example", f"x:2x5x{WIDTH}", "gate:5", "total", "half", cwd=folder)
    with bundle.open() as run:
        expected = [each.tobytes() for each in run(x, gate)]
    assert [(folder / each).read_bytes() for each in ("total", "half")] == expected
    assert "NET_OUTPUT_1: 0 0" in cli.shell("./example", cwd=folder).out


def test_sizes_divide_in_c_as_in_python(tmp_path):
    grid = range(-5, 6)
    assert OPERATIONS_IN_C.keys() == formulas.OPERATIONS.keys()
    prints = "".join(f'printf("%d ", {each});' for each in OPERATIONS_IN_C.values())
    loops = "for (int a = -5; a < 6; ++a) for (int b = -5; b < 6; ++b)"
    (tmp_path / "a.c").write_text(f"#include <stdio.h>\nint main(void) {{ {loops} {{{prints}}} }}")
    cli.shell("cc", "a.c", cwd=tmp_path)
    expected = [formulas.OPERATIONS[x](a, b) for a in grid for b in grid for x in OPERATIONS_IN_C]
    assert list(map(int, cli.shell("./a.out", cwd=tmp_path).out.split())) == expected


@pytest.mark.filterwarnings("ignore:.*compiled only for")
@pytest.mark.parametrize("seed", sample(range(24), 2))
def test_random_programs_serve_what_a_saved_file_does(seed, tmp_path):
    model, buckets = random_program(seed, ["a", "b"]), {"a": [3], "b": [5]}
    ahead = xlapy.compile(model, "reference", buckets=buckets, compile_on_call=False)
    with Bundle(tmp_path, model, buckets=buckets).open() as run:
        for sizes in np.ndindex(4, 6):
            x = random_input(seed, sizes)
            try:
                (expected,) = ahead(x)
            except xlapy.XlapyError:
                with pytest.raises(BundleError):
                    run(x)
            else:
                np.testing.assert_allclose(run(x)[0], expected, atol=1e-5, strict=True)


def decoder():
    """A cache with two heads, so that its rows move when the capacity changes."""
    build = Builder()
    past, new = build.input([2, "past", 4], F32, "past"), build.input([2, "new", 4], F32, "new")
    limit = build.input([], F32, "limit")
    build.apply_all(ops.Check("the limit is negative"), build.compare("GE", limit, 0))
    present = build.concatenate([past, new], 1)
    return build.module(build.reduce_sum(present, 1), present)


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    buckets = {"past": [3, 8], "new": [1, 4]}
    return Bundle(tmp_path_factory.mktemp("decoder"), decoder(), buckets=buckets)


def test_a_cache_stays_in_the_bundle_from_one_capacity_to_another(cached):
    assert cached.manifest["states"] == [{"input": 0, "output": 1}]
    assert cached.manifest["inputs"][0]["shape"] == [2, 8, 4]
    zero = np.float32(0)
    with cached.open() as run:
        for counts in ([1, 1, 1, 1, 4, 1], [3, 1, 0, 2, 1, 4]):
            held, expected = Held((2, 0, 4)), numbers(2, 0, 4)
            for step, count in enumerate(counts):
                new = numbers(2, count, 4, seed=step)
                with pytest.raises(BundleError, match=r"^1: .*the limit is negative"):
                    run(held, new + 1, zero - 1, keep=[1])
                total, held = run(held, new, zero, keep=[1])
                expected = np.concatenate([expected, new], 1)
                assert held.shape == expected.shape
                assert_equal([total], [expected.sum(1)])
            with pytest.raises(BundleError, match=r"^CAPACITY:"):
                run(held, new, zero)
            # A shorter shape takes steps back.
            present = run(Held((2, 2, 4)), new, zero)[1]
            assert_equal([present], [np.concatenate([expected[:, :2], new], 1)])
            with pytest.raises(BundleError, match=r"^STATE:"):
                run(Held((2, present.shape[1] + 1, 4)), new, zero)
        given = numbers(2, 5, 4)
        held = run(given, new[:, :1], zero, keep=[1])[1]
        assert_equal(run(held, new, zero)[1:], [np.concatenate([given, new[:, :1], new], 1)])


@pytest.mark.parametrize("rows", [3, "rows"])
def test_donated_state_starts_as_zeros_and_is_lost_to_a_failed_check(rows, tmp_path):
    build = Builder()
    x, total = (build.input([2, rows], F32, name) for name in ("x", "total"))
    build.apply_all(ops.Check("too large"), build.compare("LT", x, 9))
    model = build.module(build.negate(x), build.add(total, x))
    buckets = {"rows": [4]} if rows == "rows" else None
    x, held = numbers(2, 3), Held((2, 3))
    with Bundle(tmp_path, model, buckets=buckets, donate={"total": 1}).open() as run:
        run(x, held, keep=[1])
        assert_equal(run(x, held), [-x, 2 * x])
        with pytest.raises(BundleError, match=r"^1: .*too large"):
            run(x + 20, held)
        with pytest.raises(BundleError, match=r"^STATE:"):
            run(x, held)
        run(x, 5 * x, keep=[1])
        assert_equal(run(x, held), [-x, 7 * x])


def onnx_model(folder, nodes, inputs, outputs):
    given, made = ([helper.make_tensor_value_info(*x) for x in each] for each in (inputs, outputs))
    graph = helper.make_graph([helper.make_node(*each) for each in nodes], "sizes", given, made)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return xlapy.load(folder / "model.onnx")


def test_an_output_has_the_size_that_the_data_gives(tmp_path):
    ports = [("x", TensorProto.FLOAT, [2, 3])], [("at", TensorProto.INT64, [2, None])]
    with Bundle(tmp_path, onnx_model(tmp_path, [("NonZero", ["x"], ["at"])], *ports)).open() as run:
        for x in (np.float32([[0, 1, 0], [2, 0, 3]]), np.zeros((2, 3), np.float32)):
            assert_equal(run(x), [np.int64(np.nonzero(x))])


@pytest.mark.parametrize("capacities", [[100], [4, 100]])
def test_a_size_from_data_past_its_capacity_is_an_error(tmp_path, capacities):
    nodes = [("ReduceMax", ["x"], ["most"]), ("Squeeze", ["most"], ["stop"])]
    nodes += [("Sub", ["stop", "stop"], ["zero"]), ("Size", ["most"], ["one"])]
    nodes += [("Range", ["zero", "stop", "one"], ["y"])]
    ports = [("x", TensorProto.INT64, [1, 2])], [("y", TensorProto.INT64, [None])]
    model = onnx_model(tmp_path, nodes, *ports)
    with Bundle(tmp_path, model, buckets={"from_data": capacities}).open() as run:
        for stop in (0, 1, 7, 100):
            assert_equal(run(np.int64([[0, stop]])), [np.arange(stop)])
        with pytest.raises(BundleError, match=r"^CAPACITY:"):
            run(np.int64([[0, 101]]))


def test_an_input_that_decides_a_shape_is_compiled_in(tmp_path):
    inputs = [("axes", TensorProto.INT64, [1]), ("x", TensorProto.FLOAT, ["n", 3])]
    nodes = [("ReduceSum", ["x", "axes"], ["y"])]
    model = onnx_model(tmp_path, nodes, inputs, [("y", TensorProto.FLOAT, None)])
    with pytest.warns(UserWarning, match=r"\(axes\) decides a shape"):
        bundle = Bundle(tmp_path, model, buckets={"n": [4]}, static_values={0: [1]})
    with bundle.open() as run:
        assert_equal(run(numbers(3, 3)), [numbers(3, 3).sum(1, keepdims=True)])


def test_each_run_draws_new_noise_from_the_same_seed(tmp_path):
    build = Builder()
    x = build.input(["n"], I32)
    bundle = Bundle(tmp_path, build.module(x, build.apply(ops.FreshSeed())), buckets={"n": [2]})
    draws = []
    for _ in range(2):
        with bundle.open() as run:
            draws.append([run(np.zeros(n, np.int32))[1].tobytes() for n in (2, 1, 2)])
    assert draws[0] == draws[1] and len(set(draws[0])) == 3


def test_the_callers_pool_shares_the_work(tmp_path):
    build, weights, x = Builder(), numbers(256, 256), numbers(200, 256, seed=1)
    rows = build.input(["rows", 256], F32)
    model = build.module(build.matmul(rows, build.constant(weights)))
    bundle = Bundle(tmp_path, model, AotCompilationOptions(threads=3), buckets={"rows": [256]})
    for pool in (False, True):
        with bundle.open(pool=pool) as run:
            assert_equal(run(x), [x @ weights])
            assert bool(run.pool_calls) == pool
    bundle.build("main.c", "example", "-fopenmp")
    x.tofile(tmp_path / "x")
    cli.shell("./example", "x:200x256", "y", cwd=tmp_path)
    assert (tmp_path / "y").read_bytes() == (x @ weights).tobytes()


@needs("clang", "nm")
def test_on_bare_metal_the_interface_needs_no_library(tmp_path):
    files = compile_ahead_of_time(
        decoder(), TARGETS["cortex_m4"], buckets={"past": [4], "new": [1]}
    )
    assert write_files(tmp_path, files)["undefined_symbols"] == []
    flags = "--target=thumbv7em-none-eabihf", "-ffreestanding", "-O2", "-std=c99", *STRICT
    (tmp_path / "front.c").write_text('#define NET_IMPLEMENTATION\n#include "net.h"\n')
    cli.shell("clang", *flags, "-fno-unwind-tables", "-c", "front.c", cwd=tmp_path)
    assert cli.shell("nm", "-uj", "front.o", cwd=tmp_path).out.split() == ["net_engine_call"]


def test_an_output_may_lie_on_an_input_and_neither_need_be_aligned(tmp_path):
    build = Builder()
    bundle = Bundle(tmp_path, build.module(build.apply(ops.Reverse([0]), build.input([999], I32))))
    (tmp_path / "same.c").write_text("""
        #define NET_IMPLEMENTATION
        #include "net.h"
        #include <stdio.h>
        #define ALIGNED __attribute__((aligned(NET_MEM_ALIGN)))
        static uint8_t weights[NET_CONSTANT_MEM_SIZE] ALIGNED, memory[NET_MEMORY_SIZE] ALIGNED;
        static int32_t numbers[1000] ALIGNED;
        int main(void) {
          net_bundle bundle;
          net_bundle_config config = {.weights = weights, .memory = memory + 1};
          config.weights_size = fread(weights, 1, sizeof weights, stdin);
          config.memory_size = sizeof memory;
          if (net_bundle_init(&bundle, &config) != NET_ERROR_MEMORY) return 1;
          if (net_bundle_run(&bundle, NULL, NULL) != NET_ERROR_ARGUMENT) return 2;
          config.memory = memory;
          if (net_bundle_init(&bundle, &config)) return 3;
          for (int32_t *data = numbers; data < numbers + 2; ++data) {
            net_bundle_tensor in = {data, NET_INPUT_0_SIZE, 1, {999}}, out = in;
            for (int at = 0; at < 999; ++at) data[at] = at;
            if (net_bundle_run(&bundle, &in, &out)) return 4;
            for (int at = 0; at < 999; ++at) if (data[at] != 998 - at) return 5;
          }
          return 0;
        }
    """)
    bundle.build("same.c", "same")
    cli.shell("sh", "-c", "./same < net.weights.bin", cwd=tmp_path)


def test_names_stay_text(tmp_path):
    name = 'a"*/\n#error injected\n/*??/\\\u00e9$name'
    build = Builder()
    x = build.input([name], F32, name)
    build.apply_all(ops.Check(name), build.compare("GE", x, 0))
    with (
        Bundle(tmp_path, build.module(x), buckets={name: [2]}).open() as run,
        pytest.raises(BundleError, match=re.escape(name)),
    ):
        run(np.float32([1, -1]))


def test_the_manuals_program_runs(cached):
    (program,) = (x for x in code_blocks(cli.REPOSITORY / "docs/bundles.md") if "main(" in x.text)
    Path(cached.folder, "manual.c").write_text(program.text)
    cached.build("manual.c", "manual")
    lines = cli.shell("./manual", cwd=cached.folder).out.splitlines()
    assert lines == [f"{step} cached, total {step}" for step in range(1, 6)]
