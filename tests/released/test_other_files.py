"""The archives and text files of release 0.1 still open, and mean the same."""

import importlib
import json

import numpy as np
import pytest
from attrs import evolve

import xlapy
from tests.support.bundles import STRICT, write_files
from tests.support.cli import shell
from tests.support.released import (
    FILES,
    ROWS,
    VECTOR,
    WEIGHTS,
    assert_equal,
    check_control_flow,
    check_dense,
    dense,
)
from xlapy import ir
from xlapy.backend import AotCompilationOptions, get_backend, unpack
from xlapy.ir import BF16, F32, I8, TensorType, evaluate, ops
from xlapy.quantize import Profile, quantize
from xlapy.runtime import compile_ahead_of_time
from xlapy_conformance.reproducers import parse_reproducer, read_known_failures, read_reproducer
from xlapy_conformance.strategies import Case, assert_conforms

BYTE = ir.QuantizedType(I8, F32, scales=[0.5], zero_points=[-3])
TIES = np.float32([0.5, 1.5, 2.5, -0.5])


def unpacked(name, *classes):
    return unpack((FILES / name).read_bytes(), classes)


def on_reference(model):
    return xlapy.compile(model, "reference")


def printed(name):
    return xlapy.load(FILES / f"{name}.mlir")


def check_int8(run):
    """Half a step of the inputs, times the weights' magnitudes, and a step of the result."""
    bound = 3 / 255 * np.abs(WEIGHTS).sum(0).max() + 2 * dense(ROWS).max() / 255
    np.testing.assert_allclose(np.asarray(run(ROWS[:3])[0]), dense(ROWS[:3]), atol=bound)


GRAPHS = pytest.mark.parametrize(
    ("name", "check"),
    [
        ("dense", check_dense),
        ("fused", check_dense),
        ("control_flow", check_control_flow),
        ("int8", check_int8),
    ],
)


@GRAPHS
def test_a_packed_graph(name, check):
    check(on_reference(unpacked("graphs.pack")[name]))


@GRAPHS
def test_a_printed_module(name, check):
    check(on_reference(printed(name)))


def test_a_printed_composite_reads_back_as_its_class():
    model = printed("softmax")
    assert model.specialize().main.results[0].op == ops.Softmax(axis=1)
    powers = np.exp(ROWS[:3] @ WEIGHTS)
    (actual,) = on_reference(model)(x=ROWS[:3])
    np.testing.assert_allclose(np.asarray(actual), powers / powers.sum(1, keepdims=True), 1e-5)


def test_a_packed_quantized_op():
    x = (np.arange(16).reshape(4, 4) % 5 * 2 - 7).astype(np.int8)
    real = (x + 3) * 0.5
    expected = (real @ real / 0.5 - 3).astype(np.int8)
    assert_equal(evaluate(unpacked("graphs.pack")["quantized"], [x]), [expected])


def test_a_packed_composite_keeps_its_name_and_attributes():
    function = unpacked("graphs.pack")["named"]
    assert_equal(evaluate(function, [VECTOR]), [VECTOR[::-1]])
    op = function.results[0].op
    attributes = dict(op.attributes)
    assert op.label == "acme.flip"
    assert set(attributes) == {"n", "gain", "mode", "on", "sizes", "type", "table", "axes", "inner"}
    assert attributes["mode"] == "fast"


def test_a_packed_use_of_each_op_gives_what_it_gave():
    cases = unpacked("ops.pack")
    assert len(cases) > 100
    for function, arguments, results in cases.values():
        assert_conforms(Case(function, arguments), results)


def test_packed_values_and_a_vendors_classes():
    vendor = importlib.import_module("vendor_values")
    values = unpacked("values.pack", vendor.Tile, vendor.Precision)
    plain = None, True, -(2**70), 0.1, -np.inf, "é", b"\0\xff", frozenset({1, 2}), {(1, 2): (3,)}
    assert values["plain"] == plain
    others = np.array([True, False]), np.zeros((0, 2), np.int8), np.array(1 + 2j, np.complex64)
    assert_equal(values["arrays"], [WEIGHTS, WEIGHTS.astype(BF16.dtype), *others])

    outer, inner = values["vendor"], values["vendor"].inner
    assert (outer.name, outer.shape, outer.precision) == ("a", (8, 4), vendor.Precision.HALF)
    assert (inner.name, inner.precision, inner.inner) == ("b", vendor.Precision.FULL, None)
    assert_equal([outer._weights, inner._weights], [WEIGHTS, WEIGHTS[0]])

    rows = TensorType((3, 8), F32)
    types = ir.Kind.INTEGER, BF16, ir.TupleType((rows, ir.TokenType()))
    assert values["ir"] == (*types, ir.Location("m.mlir", 7, 3, "n"), ir.ProcessGrid(2, 3), BYTE)
    add = ir.Builder.trace([TensorType((), F32)] * 2, ir.Builder.add)
    assert values["collectives"] == (
        ops.AllGather(axis=0, count=2),
        ops.AllReduce(body=add),
        ops.CollectivePermute(pairs=((0, 1),)),
        ops.Send(3),
        ops.Recv(3, [rows]),
    )


def test_an_npu_executable():
    npu = get_backend("npu")
    stored = npu.create_compiler().load_executable((FILES / "dense.npu").read_bytes())

    class Replaying(type(npu.create_compiler())):
        def run_backend(self, program):
            return stored

    check_dense(xlapy.compile(printed("dense"), evolve(npu, make_compiler=Replaying), False))


def test_a_quantization_profile_still_fits_its_model():
    result = quantize(printed("dense"), profile=Profile.load(FILES / "profile.json"))
    check_int8(on_reference(result.model))


def check_rounding_case(case):
    assert_equal(case.arguments, [TIES])
    assert_equal(evaluate(case.function, case.arguments), [np.rint(TIES)])


def test_a_reproducer():
    check_rounding_case(read_reproducer(FILES / "reproducer.mlir"))
    assert_equal(on_reference(printed("reproducer"))(TIES), [np.rint(TIES)])


def test_known_failures():
    known = read_known_failures(FILES / "known_failures.json")
    assert known["out_of_memory-wrong"].check == "interface[out_of_memory]"
    rounding = known["round_nearest_even-f32-wrong"]
    assert rounding.reason == "ties round up"
    check_rounding_case(parse_reproducer(rounding.reproducer, "known"))


def test_a_reader_of_the_old_bundle_manifest_can_read_todays():
    old = json.loads((FILES / "dense.manifest.json").read_text())
    options = AotCompilationOptions("thumbv7em-none-eabihf", "cortex-m4", entry_point="dense")
    new = json.loads(compile_ahead_of_time(printed("dense"), options)["dense.manifest.json"])
    assert old.keys() <= new.keys() and old["target"].keys() <= new["target"].keys()
    for key in ("version", "name", "inputs", "outputs"):
        assert new[key] == old[key]


@pytest.mark.integration("cc")
def test_a_c_program_for_the_old_bundle_builds_and_runs(tmp_path):
    model, x = printed("dense"), np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 8)
    write_files(tmp_path, compile_ahead_of_time(model, AotCompilationOptions(entry_point="dense")))
    shell("cc", *STRICT, "-I.", FILES / "dense_main.c", "dense.o", "-o", "dense", cwd=tmp_path)
    x.tofile(tmp_path / "x")
    shell("./dense", "x", "y", cwd=tmp_path)
    (expected,) = on_reference(model)(x)
    actual = np.fromfile(tmp_path / "y", np.float32).reshape(expected.shape)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
