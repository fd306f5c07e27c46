"""`.xlapy` files and buckets."""

import json
import sys

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support import cli
from tests.support.backends import host_backend
from tests.support.minilm import minilm_path, padded_sentences
from tests.support.programs import assert_same_bits, tangled_arguments, tangled_function
from tests.support.strict_device import COMPILES, install_strict, strict_backend
from tests.support.texts import FULL
from xlapy import Builder, XlapyError
from xlapy.backend import ArchiveError, UnsupportedError
from xlapy.codegen import JitCompiler, host_target
from xlapy.importers.model import Input, Model, Signature
from xlapy.ir import F32, Module, TensorType, ops
from xlapy.runtime import InputError
from xlapy.text.syntax import OpenTensorType

WEIGHTS = np.random.default_rng(0).integers(-2, 3, (128, 128)).astype(np.float32)
SIZES = {"rows": [2, 8]}


def open_model(body=lambda build, x: build.matmul(x, build.constant(WEIGHTS))):
    rows = OpenTensorType((None, 128), F32)
    signature = Signature((Input("x", rows, dimension_names=("rows", "")),), (rows,))
    return Model("dense", signature, lambda types, _: Module(Builder.trace(types, body, "main")))


def rows(count):
    return np.ones((count, 128), np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.xlapy"


@pytest.mark.parametrize("backend", ["cpu", "cuda:mode=emulate", "npu"])
def test_buckets_serve_every_size_from_one_copy_of_the_weights(backend, path):
    xlapy.compile(open_model(), backend, False, buckets=SIZES).save(path)
    assert path.stat().st_size < 2 * WEIGHTS.nbytes
    shipped = xlapy.load(path)
    for count in range(9):
        np.testing.assert_array_equal(shipped(x=rows(count))[0], rows(count) @ WEIGHTS, strict=True)
    assert (shipped.report.backend, shipped.report.loaded_from) == (backend, str(path))
    with pytest.raises(
        InputError, match=r"compile for f32\[9,128\].*rows is 9, and its largest capacity is 8"
    ):
        shipped(rows(9))


@pytest.mark.parametrize("backend", ["cpu", "cuda:mode=emulate", strict_backend()])
def test_loops_branches_and_fallback_survive_saving(backend, path):
    run, arguments = xlapy.compile(tangled_function(3), backend), tangled_arguments(3)
    run.save(path)
    again = xlapy.compile(xlapy.load(path), backend)
    assert_same_bits(*([np.asarray(x) for x in each(*arguments)] for each in (again, run)))
    assert again.report.fallbacks == run.report.fallbacks


def test_a_callback_must_be_given_again(path):
    def body(build, x):
        return build.apply_all(ops.CustomCall("twice", [x.type]), build.negate(x))

    calls, function = {"twice": lambda x: 2 * x}, Builder.trace([TensorType((2,), F32)], body)
    xlapy.compile(function, custom_calls=calls).save(path)
    with pytest.raises(XlapyError, match="needs custom_calls"):
        xlapy.compile(xlapy.load(path))
    assert xlapy.compile(xlapy.load(path), custom_calls=calls)([1, 2])[0].tolist() == [-2, -4]


def test_buckets_share_their_device_weights_and_can_refuse_other_shapes():
    options = {"precision": "f16", "buckets": SIZES, "padding": 0, "compile_on_call": False}
    run = xlapy.compile(open_model(), strict_backend(), **options)
    COMPILES.clear()
    for count in (1, 2, 5):
        run(rows(count))
    assert run.report.peak_device_bytes < 2 * WEIGHTS.astype(np.float16).nbytes
    with pytest.raises(InputError, match="would need a compile"):
        run(rows(9))
    assert not COMPILES


def test_a_declared_padding_reaches_no_result():
    model = open_model(lambda build, x: build.reduce_min(x, 0))
    padded = xlapy.compile(model, "reference", buckets={"x:0": [4]}, padding={"x": -3})
    exact = xlapy.compile(model, "reference", buckets={"x:0": [4]})
    assert (padded(rows(3))[0][0], exact(rows(3))[0][0]) == (1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buckets": {"row": [2]}}, "did you mean 'rows'"),
        ({"buckets": {"rows": [0]}}, "sizes from 1 up"),
        ({"buckets": {"rows": 4}}, "a list of sizes"),
        ({"buckets": {"rows": [2], "x:0": [2]}}, "same axis"),
        ({"buckets": SIZES, "padding": {"y": 0}}, "no input 'y'"),
        ({"buckets": SIZES, "padding": "zero"}, "must be f32"),
        ({"padding": 0}, "there are none"),
    ],
)
def test_bad_buckets_are_refused(options, message):
    flattened = open_model(lambda build, x: build.reshape(x, [x.type.size]))
    with pytest.raises(XlapyError, match=message):
        xlapy.compile(flattened, "reference", **options)


def test_a_model_of_fixed_sizes_has_no_buckets():
    with pytest.raises(XlapyError, match="sizes are all fixed"):
        xlapy.compile(Builder.trace([TensorType((2,), F32)], Builder.negate), buckets={"0:0": [4]})


def test_a_backend_that_cannot_serialise_writes_nothing(path):
    with pytest.raises(UnsupportedError, match="cannot be serialised"):
        xlapy.compile(open_model(), host_backend(), buckets=SIZES).save(path)
    assert not path.exists()


@pytest.mark.parametrize(
    ("spoil", "backend", "message"),
    [
        (lambda data: data[:-100], None, "truncated"),
        (lambda data: data[:-999] + b"?" + data[-998:], None, "altered"),
        (lambda data: data[:8] + b"\7" + data[9:], None, "format version is 7"),
        (lambda data: b"module {}", None, "not in xlapy's compiled format"),
        (bytes, None, "it needs 'strict'"),
        (bytes, "cpu", "compiled for 'strict', not 'cpu'"),
        (bytes, strict_backend("revision=b0"), "chip 'strict a0', not 'strict b0'"),
        (bytes, evolve(strict_backend(), version="2.0"), "version '1.0' of 'strict'"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(spoil, backend, message, path):
    xlapy.compile(open_model(), strict_backend(), precision="f16", buckets=SIZES).save(path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ArchiveError, match=message):
        xlapy.compile(xlapy.load(path), backend)


def test_code_runs_only_on_a_cpu_with_its_features(path):
    def jit(target):
        return xlapy.Backend(name="jit", api_version=1, make_compiler=lambda: JitCompiler(target))

    host = host_target()
    lesser = evolve(host, features="-".join(host.features.rsplit("+", 1)))
    xlapy.compile(open_model(), jit(lesser), buckets={"rows": [1]}).save(path)
    xlapy.compile(xlapy.load(path), jit(host))(rows(1))
    xlapy.compile(open_model(), jit(host), buckets={"rows": [1]}).save(path)
    with pytest.raises(ArchiveError, match="which this one lacks"):
        xlapy.compile(xlapy.load(path), jit(lesser))


def test_a_model_wholly_on_the_strict_device_runs_without_llvm(path, tmp_path):
    run = xlapy.compile(open_model(), strict_backend(), precision="f16", buckets=SIZES, padding=0)
    run.save(path)
    script = """import sys, numpy, xlapy
print(xlapy.load(sys.argv[1])(numpy.ones((3, 128), "f"))[0].sum(), "llvmlite" in sys.modules)"""
    found = install_strict(tmp_path / "site")["PYTHONPATH"]
    said = cli.shell(sys.executable, "-c", script, path, PYTHONPATH=found).out
    assert said.split() == [str(3 * WEIGHTS.sum()), "False"]


SERVE = """
import json, sys, numpy as np, xlapy
import xlapy.codegen.compiler as jit
import xlapy_cpu.pool  # It assembles the thread pool, which is no part of the model.
from tests.support.minilm import padded_sentences
jit.render_program = jit.compile_object = xlapy.compiler.stages.Stages.__init__ = None
shipped, lengths = xlapy.load(sys.argv[1]), json.loads(sys.argv[3])
np.savez(sys.argv[2], *[shipped(*padded_sentences(each))[0] for each in lengths])
"""


@pytest.mark.integration
def test_minilm_in_three_buckets_serves_any_length_with_no_compiler(path, tmp_path):
    import onnxruntime

    buckets = "--bucket", "batch_size=1", "--bucket", "sequence_length=32,64,128"
    size = cli.xlapy("compile", minilm_path(), *buckets, "-o", path, "--json").json
    assert size["bytes"] < 1.02 * 4 * 22_713_216
    lengths = list(range(1, 129)) if FULL else [1, 32, 33, 127, 128]
    served = tmp_path / "served.npz"
    cli.shell(sys.executable, "-c", SERVE, path, served, json.dumps(lengths), cwd=cli.REPOSITORY)
    peer = onnxruntime.InferenceSession(minilm_path())
    for length, actual in zip(lengths, np.load(served).values(), strict=True):
        feed = dict(zip([each.name for each in peer.get_inputs()], padded_sentences(length)))
        np.testing.assert_allclose(actual, peer.run(None, feed)[0], atol=2e-5, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--shape arg0=SIZES"),
        (["--bucket", "4"], "write it as"),
        (["--bucket", "0:0=4", "--pad", "none"], "must be a number"),
        (["--bucket", "0:0=4"], "0:1 need buckets too"),
        (["--bucket", "0:0=4", "--shape", "0=4x4"], "not both"),
    ],
)
def test_the_command_refuses_bad_shapes(arguments, message, path, tmp_path):
    source = tmp_path / "open.mlir"
    source.write_text(
        "func.func @main(%x: tensor<?x?xf32>) -> tensor<?x?xf32> { return %x : tensor<?x?xf32> }"
    )
    assert message in cli.refusal("compile", source, "-o", path, *arguments)
    assert not path.exists()


def test_a_backend_says_which_of_its_older_files_it_reads(path):
    xlapy.compile(open_model(), strict_backend(), precision="f16", buckets=SIZES).save(path)
    newer = evolve(strict_backend(), version="2.0", reads_versions=["0.9", "1.*"])
    np.testing.assert_array_equal(
        xlapy.compile(xlapy.load(path), newer)(rows(2))[0], rows(2) @ WEIGHTS
    )
    with pytest.raises(ArchiveError, match=r"version '1\.0' of 'strict'"):
        xlapy.compile(xlapy.load(path), evolve(newer, reads_versions="1.1"))


def test_code_of_another_calling_convention_is_refused(path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("xlapy.compiler.target.CALLING_CONVENTION", 2)
        xlapy.compile(open_model(), buckets={"rows": [1]}).save(path)
    with pytest.raises(ArchiveError, match="calling convention 2"):
        xlapy.compile(xlapy.load(path))
