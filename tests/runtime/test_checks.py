"""Run-time checks and random state, from the graph to the caller."""

import json
import subprocess

import numpy as np
import pytest

import xlapy
from tests.support.backends import all_but, host_backend
from tests.support.every_backend import every_backend  # noqa: F401
from tests.support.mlir import through_mlir
from tests.support.onnx_models import parse_model
from tests.support.released import PLUGINS, old_backend
from tests.support.strict_device import strict_backend
from xlapy.errors import UnsupportedError
from xlapy.importers.onnx import from_onnx
from xlapy.ir import F32, I32, I64, Builder, Location, TensorType, ops
from xlapy.passes import optimize
from xlapy.quantize import quantize
from xlapy.runtime import compile_ahead_of_time, compile_parallel
from xlapy.runtime.diff import diff
from xlapy.text import print_module

LOOKUP = """g (int64[2] i, int32[2] d) => (float[2] y, int32[2] q)
    <float[3] table = {10, 20, 30}, int32 seven = {7}> {
      [lookup] y = Gather(table, i)
      [share] q = Div(seven, d)
    }"""
GOOD = np.int64([2, -3]), np.int32([2, 7])
BAD_INDEX = np.int64([0, 7]), np.int32([2, 7])
INDEX_ERROR = r"\(lookup\): an index must be from -3 to 2, but got 7$"

NOISE = """
func.func @main() -> tensor<3x8xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %rows = stablehlo.constant dense<0.0> : tensor<3x8xf32>
  %r:2 = stablehlo.while(%i = %zero, %x = %rows) : tensor<i32>, tensor<3x8xf32> cond {
    %n = stablehlo.constant dense<3> : tensor<i32>
    %more = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %a = stablehlo.constant dense<0.0> : tensor<f32>
    %b = stablehlo.constant dense<1.0> : tensor<f32>
    %shape = stablehlo.constant dense<[1, 8]> : tensor<2xi64>
    %row = stablehlo.rng %a, %b, %shape, distribution = UNIFORM
      : (tensor<f32>, tensor<f32>, tensor<2xi64>) -> tensor<1x8xf32>
    %y = stablehlo.dynamic_update_slice %x, %row, %i, %zero
      : (tensor<3x8xf32>, tensor<1x8xf32>, tensor<i32>, tensor<i32>) -> tensor<3x8xf32>
    %one = stablehlo.constant dense<1> : tensor<i32>
    %next = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %next, %y : tensor<i32>, tensor<3x8xf32>
  }
  return %r#1 : tensor<3x8xf32>
}"""
SCALAR = TensorType((), I32)


def lookup():
    return from_onnx(parse_model(LOOKUP))


def assert_checks(run, index_error=INDEX_ERROR):
    with pytest.raises(xlapy.CheckError, match=index_error):
        run(*BAD_INDEX)
    with pytest.raises(xlapy.CheckError, match="divisor must not be zero"):
        run(GOOD[0], np.int32([1, 0]))
    assert [each.tolist() for each in run(*GOOD)] == [[30, 10], [3, 1]]


def assert_fresh(*draws):
    rows = np.concatenate([np.reshape(each, (-1, 8)) for each in draws])
    assert len(np.unique(rows, axis=0)) == len(rows) and rows.min() >= 0 and rows.max() < 1


def below(build, x, limit):
    build.apply_all(ops.Check(f"below {limit}"), build.compare("LT", x, limit), x)


def count_checks(function):
    return sum(isinstance(node.op, ops.Check) for node in function.walk())


def test_a_call_raises_what_onnx_runtime_does(backend):
    run = xlapy.compile(lookup(), backend, fallback=False)
    assert_checks(run)
    with pytest.raises(xlapy.CheckError) as caught:  # The first to fail, with all its 64 bits.
        run(np.int64([0, 1 << 40]), np.int32([0, 0]))
    assert caught.value.value == 1 << 40


@pytest.mark.parametrize("in_condition", [False, True])
def test_a_failure_ends_the_loops_around_it(backend, in_condition):
    def inner_test(build, count, step):
        if in_condition:
            below(build, count, 9)
        return build.compare("NE", count, 6)

    def inner_step(build, count, step):
        checked = Builder.trace([SCALAR], lambda b, x: (below(b, x, 9), x)[1:])
        branches = ops.Case([checked, Builder.trace([SCALAR], lambda b, x: x)])
        index = build.convert(build.compare("EQ", step, 0), I32)
        (count,) = [count] if in_condition else build.apply_all(branches, index, count)
        return build.add(count, step), step

    def loop(test, step):
        op = ops.While(*[Builder.trace([SCALAR] * 2, each) for each in (test, step)])
        return lambda build, *state: build.apply_all(op, *state)

    outer = loop(lambda b, count, _: b.compare("NE", count, 6), loop(inner_test, inner_step))
    run = xlapy.compile(Builder.trace([SCALAR] * 2, outer), backend, fallback=False)
    with pytest.raises(xlapy.CheckError, match=r"below 9, but got 10$"):
        run(np.int32(0), np.int32(5))
    assert [int(each) for each in run(np.int32(0), np.int32(2))] == [6, 2]


def test_noise_is_fresh_in_each_call_and_step(backend):
    run = xlapy.compile(xlapy.parse(NOISE), backend, fallback=False)
    assert_fresh(run()[0], run()[0])


def test_a_declined_check_runs_on_the_host_and_nothing_else_does(tmp_path):
    backend = host_backend(all_but(ops.Compare, ops.Select, ops.Reduce, ops.Sine))
    build = Builder(location=Location("model", name="guard"))
    x = build.input((4,), F32)
    below(build, x, 5)
    run = xlapy.compile(build.finish(build.add(x, x)), backend, fallback=False)
    assert run(np.float32([1, 2, 3, 4]))[0].tolist() == [2, 4, 6, 8]
    assert {(x.backend, "check" in x.reason) for x in run.report.fallbacks} == {("cpu", True)}
    assert [x.ops for x in run.report.placements if x.backend == "toy" and "add" in x.ops]
    with pytest.raises(xlapy.CheckError, match=r"model \(guard\): below 5, but got 6.5"):
        run(np.float32([1, 6.5, 3, 4]))
    with pytest.raises(UnsupportedError, match="cannot run 1 node"):
        xlapy.compile(build.finish(build.compare("GT", x, 0)), backend, fallback=False)


def test_no_effect_follows_a_failure():
    build, seen = Builder(), []
    x = build.parameter(SCALAR)
    below(build, x, 5)
    build.apply_all(ops.CustomCall("log", (), has_side_effect=True), x)
    run = xlapy.compile(build.finish(x), custom_calls={"log": lambda x: seen.append(int(x))})
    run(np.int32(4))
    with pytest.raises(xlapy.CheckError):
        run(np.int32(5))
    assert seen == [4]


@pytest.mark.parametrize(
    ("index", "is_proven"),
    [
        (lambda b, x: b.iota((5000,), I64), True),
        (lambda b, x: b.add(b.iota((5000,), I64), 1), False),
        (lambda b, x: b.minimum(x, 4999), True),
        (lambda b, x: b.remainder(x, 5000), True),
        (lambda b, x: b.convert(b.convert(x, "uint8"), I64), True),
        (lambda b, x: b.subtract(b.minimum(x, 0), 1), False),  # It can wrap around.
        (lambda b, x: b.select(b.compare("LT", x, 0), 7, b.minimum(x, 5000)), False),
    ],
)
def test_a_check_that_cannot_fail_is_dropped(index, is_proven):
    build = Builder()
    value = index(build, build.input((5000,), I64))
    below(build, value, 5000)
    assert count_checks(optimize(build.finish(value))) == (not is_proven)


def test_a_model_with_nothing_hidden_is_launched_directly():
    run = xlapy.compile(Builder.trace([SCALAR], lambda b, x: b.add(x, x)), "reference")
    assert run.entry_point().__qualname__ == "Launcher.run"


@pytest.mark.parametrize("backend", ["cpu", "npu"])
def test_saved_files_keep_both(backend, tmp_path):
    for name, model in (("lookup", lookup()), ("noise", xlapy.parse(NOISE))):
        xlapy.compile(model, backend, fallback=False).save(tmp_path / f"{name}.xlapy")
    assert_checks(xlapy.compile(xlapy.load(tmp_path / "lookup.xlapy"), fallback=False))
    loaded = [xlapy.compile(xlapy.load(tmp_path / "noise.xlapy")) for _ in range(2)]
    assert_fresh(*[run()[0] for run in loaded * 2])


def test_the_cache_keeps_checks(tmp_path, monkeypatch):
    monkeypatch.setenv("XLAPY_CACHE", str(tmp_path))
    xlapy.compile(lookup())
    run = xlapy.compile(lookup())
    assert run.report.loaded_from
    assert_checks(run)


@pytest.mark.parametrize(
    "options",
    [
        {"donate": ["d"]},
        {"optimize": False},
        {"precision": "f16"},
        {"precision": "f16", "backend": strict_backend()},
    ],
)
def test_options_keep_checks(options):
    assert_checks(xlapy.compile(lookup(), **options))


def test_padding_fails_no_check():
    text = "g (int32[N] a, int32[N] b) => (int32[1] y) { q = Div(a, b) y = ReduceMax(q) }"
    run = xlapy.compile(from_onnx(parse_model(text)), buckets={"N": [4]}, padding=0)
    assert run(np.int32([4]), np.int32([2]))[0].tolist() == [2]
    with pytest.raises(xlapy.CheckError):
        run(np.int32([4]), np.int32([0]))


def test_tuples_and_calls():
    def callee(build, pair):
        below(build, build.apply(ops.GetTupleElement(1), pair), 5)
        return pair

    build = Builder()
    pair = build.apply(ops.Tuple(), build.parameter(SCALAR), build.parameter(SCALAR))
    function = build.finish(
        *build.apply_all(ops.Call(Builder.trace([pair.any_type], callee)), pair)
    )
    run = xlapy.compile(function, optimize=False)
    assert [[int(x) for x in each] for each in run(np.int32(9), np.int32(4))] == [[9, 4]]
    with pytest.raises(xlapy.CheckError):
        run(np.int32(4), np.int32(9))


def test_a_quantized_model_keeps_checks():
    text = """g (int64[1] i) => (float[1,2] y)
        <float[3,2] table = {1, 2, 3, 4, 5, 6}, float[2,2] w = {1, 2, 3, 4}> {
          [lookup] row = Gather(table, i)
          y = MatMul(row, w)
        }"""
    run = xlapy.compile(quantize(from_onnx(parse_model(text)), {"i": np.int64([0, 1, 2])}).model)
    np.testing.assert_allclose(run(np.int64([1]))[0], [[15, 22]], atol=0.5)
    with pytest.raises(xlapy.CheckError, match=INDEX_ERROR):
        run(np.int64([7]))


def test_diff():
    assert diff(lookup(), "npu", GOOD).verdict == "agrees"
    assert diff(xlapy.parse(NOISE), "reference").verdict == "agrees"
    with pytest.raises(xlapy.CheckError, match=INDEX_ERROR):
        diff(lookup(), "npu", BAD_INDEX)


def test_several_processes():
    run = compile_parallel(lookup(), "cpu:devices=2", replicas=2)
    assert [len(outputs) for outputs in run(GOOD, GOOD)] == [2, 2]
    with pytest.raises(xlapy.CheckError, match=INDEX_ERROR):
        run(GOOD, BAD_INDEX)
    noisy = compile_parallel(xlapy.parse(NOISE), "cpu:devices=2", replicas=2)
    assert_fresh(*[outputs[0] for outputs in noisy([], [])])


def test_printed_text_reads_back():
    for model in (lookup(), xlapy.parse(NOISE)):
        module = model.specialize()
        assert xlapy.parse(print_module(module)).specialize().main == module.main
    run = xlapy.compile(xlapy.parse(print_module(lookup().specialize())), "reference")
    assert_checks(run, "from -3 to 2, but got 7")


@pytest.mark.integration
def test_mlir_accepts_the_printed_text():
    for model in (lookup(), xlapy.parse(NOISE)):
        assert "composite" in through_mlir(print_module(model.specialize()))


def build_bundle(model, folder, main=None):
    for name, content in (files := compile_ahead_of_time(model)).items():
        (folder / name).write_bytes(main.encode() if main and name == "main.c" else content)
    flags = ["-std=c99", "-Wall", "-Werror", "-pedantic"]
    subprocess.run(["cc", *flags, "main.c", "net.o", "-o", "net"], cwd=folder, check=True)
    return json.loads(files["net.manifest.json"])


@pytest.mark.integration("cc")
def test_a_bundle_returns_the_code_of_a_check(tmp_path):
    manifest = build_bundle(lookup(), tmp_path)
    assert [len(manifest[key]) for key in ("inputs", "outputs")] == [2, 2]
    assert [(x["code"], x["location"]) for x in manifest["checks"]] == [
        (1, "<onnx> (lookup)"),
        (2, "<onnx> (share)"),
    ]
    for inputs, expected in (
        (GOOD, "30 10"),
        (BAD_INDEX, "(lookup): an index must be from -3 to 2"),
        ((GOOD[0], np.int32([0, 1])), "(share): an integer divisor"),
    ):
        for name, array in zip("id", inputs):
            array.tofile(tmp_path / name)
        done = subprocess.run(["./net", "i", "d"], cwd=tmp_path, capture_output=True, text=True)
        assert expected in done.stdout + done.stderr and done.returncode == (inputs is not GOOD)


@pytest.mark.integration("cc")
def test_a_bundle_advances_its_random_state(tmp_path):
    main = """#include <stdio.h>
    #include "net.h"
    #define ALIGNED __attribute__((aligned(NET_MEM_ALIGN)))
    static uint8_t weights[NET_CONSTANT_MEM_SIZE] ALIGNED, io[NET_MUTABLE_MEM_SIZE] ALIGNED,
        scratch[NET_ACTIVATIONS_MEM_SIZE] ALIGNED;
    int main(int argc, char **argv) {
      if (!fread(weights, 1, sizeof weights, fopen("net.weights.bin", "rb"))) return 1;
      io[NET_RANDOM_STATE] = argv[1][0];
      for (int call = 0; call < 3; ++call) {
        if (net(weights, io, scratch)) return 1;
        fwrite(io + NET_OUTPUT_0, 1, NET_OUTPUT_0_SIZE, stdout);
      }
      return 0;
    }
    """
    assert build_bundle(xlapy.parse(NOISE), tmp_path, main)["inputs"] == []
    first, again, other = (subprocess.check_output(["./net", x], cwd=tmp_path) for x in "aab")
    assert first == again
    assert_fresh(np.frombuffer(first + other, np.float32))


def test_a_vendors_bundle_keeps_the_models_signature(monkeypatch):
    def bundle(function, options):
        given.append(function)
        return {"net.txt": repr((function.parameter_types, function.result_types)).encode()}

    given, main = [], lookup().specialize().main
    backend = host_backend(compile_ahead_of_time=bundle)
    assert compile_ahead_of_time(lookup(), backend=backend) == bundle(main, None)
    run = xlapy.compile(given[0], "reference")
    assert [each.tolist() for each in run(*GOOD)] == [[30, 10], [3, 1]]
    rows, shares = run(*BAD_INDEX)
    assert np.isnan(rows).all() and shares.tolist() == [-(2**31)] * 2
    backend = host_backend(all_but(ops.Compare, ops.Select), compile_ahead_of_time=bundle)
    main = Builder.trace([SCALAR], lambda b, x: (below(b, x, 5), b.add(x, x))[1:])
    with pytest.warns(UserWarning, match="cannot make the model's 1 run-time check"):
        assert compile_ahead_of_time(main, backend=backend) == bundle(main, None)
    monkeypatch.syspath_prepend(PLUGINS)
    with pytest.raises(UnsupportedError, match="every call would draw the same numbers"):
        compile_ahead_of_time(xlapy.parse(NOISE), backend=old_backend("old_llvm"))
