"""Weights are held once, and no change to a user's file or array reaches a loaded model."""

import gc
import io
import pickle
import tempfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import xlapy
from benchmarks.weights import FORMATS, measure, write_model
from tests.support import cli
from xlapy.archive import container
from xlapy.ir import F32, TensorType, derive_weights, mapping, weights
from xlapy.passes import scales
from xlapy.text import lifting
from xlapy.text.syntax import SourceError

WIDTH = 256


@pytest.fixture(params=FORMATS)
def path(request, tmp_path):
    write_model(path := tmp_path / f"model.{request.param}", 2 * 4 * WIDTH**2, layers=2)
    return path


def ones(rows):
    return np.ones((rows, WIDTH), np.float32)


def spoil(folder):
    for number, file in enumerate(folder.iterdir()):
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))
            stream.truncate(number)


def test_rewriting_a_models_files_changes_nothing_that_is_loaded(path):
    run = xlapy.compile(xlapy.load(path))
    expected = run(ones(1))[0][0]
    run.save(path.with_name("model.xlapy"))
    shipped = xlapy.load(path.with_name("model.xlapy"))
    spoil(path.parent)
    for model, rows in ((run, 1), (run, 3), (shipped, 1)):
        np.testing.assert_allclose(model(ones(rows))[0][-1], expected, rtol=1e-5)


@pytest.mark.parametrize("backend", ["cpu", "npu", "cuda:mode=emulate"])
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_every_shape_reads_one_copy(backend, precision, path):
    run = xlapy.compile(xlapy.load(path), backend, precision=precision)
    one, other = (run.stages(TensorType((n, WIDTH), F32)).partitions[0].code for n in (2, 3))
    large = [[x for x in each.constants if x.nbytes > 4096] for each in (one, other)]
    assert len(large[0]) == 2 and all(map(np.shares_memory, *large))


@pytest.mark.integration
def test_memory_grows_by_the_weights_alone(tmp_path, monkeypatch):
    """The difference of two sizes leaves out what LLVM and onnx take."""
    monkeypatch.chdir(cli.REPOSITORY)
    peaks, sizes, path = [], [], tmp_path / "model.onnx"
    for mebibytes in (16, 112):
        sizes.append(write_model(path, mebibytes << 20, layers=1))
        peaks.append(measure(path, 3, str(tmp_path), tmp_path / "model.xlapy")["bytes"])
    assert peaks[1] - peaks[0] < 1.25 * (sizes[1] - sizes[0])


def test_a_hit_after_a_miss_reads_no_weights(path, monkeypatch):
    monkeypatch.setenv("XLAPY_CACHE", str(path.parent))
    xlapy.compile(xlapy.load(path))(ones(2))
    gc.collect()
    run, sizes, read = xlapy.compile(xlapy.load(path), exact_shapes=True), [], container.read_blob
    run(ones(1))
    monkeypatch.setattr(container, "read_blob", lambda *x: sizes.append(x[1]) or read(*x))
    run(ones(2))
    assert run.report.loaded_from and max(sizes) < 4 * WIDTH**2


def test_folding_a_scale_reads_the_weights_for_one_shape_only(monkeypatch):
    matrix, reads, peaks = weights.hold(ones(WIDTH)), [], scales._peaks
    monkeypatch.setattr(scales, "_peaks", lambda *x: reads.append(1) or peaks(*x))
    for rows in (1, 2):
        build = xlapy.Builder()
        product = build.matmul(build.input((rows, WIDTH), F32), build.constant(matrix))
        run = xlapy.compile(build.finish(build.multiply(product, 3)), "reference")
        assert (run(ones(rows))[0] == 3 * WIDTH).all()
    assert reads == [1]


def test_a_constant_in_decimals_is_held_like_any_other():
    type_ = "tensor<2048xi32>"
    model = xlapy.parse(f"""func.func @main() -> {type_} {{
      %0 = stablehlo.constant dense<{list(range(2048))}> : {type_}
      return %0 : {type_} }}""")
    assert mapping.is_frozen(model.specialize().main.results[0].op.value)


def test_a_read_only_array_that_its_owner_changes_is_read_again():
    matrix, results = np.ones((WIDTH, WIDTH), np.float32), []
    for value in (1, 2):
        matrix.flags.writeable = True
        matrix[...] = value
        matrix.flags.writeable = False
        build = xlapy.Builder()
        product = build.matmul(build.input((1, WIDTH), F32), build.constant(matrix))
        results.append(xlapy.compile(build.finish(product)))
    assert [run(ones(1))[0][0, 0] for run in results] == [WIDTH, 2 * WIDTH]


def test_an_unpickled_array_is_copied_like_any_other():
    matrix = pickle.loads(pickle.dumps(np.ones((WIDTH, WIDTH), np.float32), protocol=4))
    constant = xlapy.Builder().constant(matrix)
    matrix[...] = 2
    assert (constant.op.value == 1).all()


def test_deriving_leaves_a_users_array_theirs():
    mine = np.zeros(1 << 12)
    derived = derive_weights(mine, "rows", lambda: mine.reshape(2, -1), resident=True)
    mine[...] = 1
    assert not derived.any()


def test_two_backends_may_choose_one_word():
    source = weights.hold(np.arange(1 << 12))
    makes = lambda: source + 1, lambda: source + 2
    makes[1].__module__ = "xlapy_acme"
    derived = [derive_weights(source, "tiled", make) for make in makes]
    assert [each[0] for each in derived] == [1, 2]


def test_a_derived_array_is_made_once_and_freed_with_its_last_user():
    source, made = weights.hold(np.arange(1 << 16)), []

    def negated():
        return derive_weights(source, "negated", lambda: made.append(1) or -source)

    gc.collect()
    before = len(mapping._mappings)
    first, second = negated(), negated()
    assert np.shares_memory(first, second) and made == [1] and (first == -source).all()
    del first, second
    assert len(mapping._mappings) == before


def test_with_no_temporary_folder_weights_stay_in_memory(path, monkeypatch):
    expected = xlapy.compile(xlapy.load(path), "reference")(ones(1))[0]
    monkeypatch.setattr(tempfile, "tempdir", str(path.with_name("missing")))
    np.testing.assert_array_equal(
        xlapy.compile(xlapy.load(path), "reference")(ones(1))[0], expected
    )


@pytest.mark.parametrize("is_raw", [True, False])
def test_a_large_tensor_in_a_subgraph_is_lifted_out_whole(is_raw, tmp_path):
    values = np.arange(1 << 15, dtype=np.float32)
    tensor = helper.make_tensor("", 1, values.shape, values)
    value = numpy_helper.from_array(values) if is_raw else tensor
    outputs = [helper.make_tensor_value_info(name, 1, values.shape) for name in "yz"]
    branch = helper.make_graph(
        [helper.make_node("Constant", [], ["y"], value=value)], "b", [], outputs[:1]
    )
    node = helper.make_node("If", ["c"], ["z"], then_branch=branch, else_branch=branch)
    graph = helper.make_graph([node], "g", [helper.make_tensor_value_info("c", 9, [])], outputs[1:])
    onnx.save(helper.make_model(graph), path := tmp_path / "if.onnx")
    np.testing.assert_array_equal(xlapy.compile(xlapy.load(path), "reference")(True)[0], values)


def test_a_large_resource_and_a_bad_digit_in_a_large_constant(tmp_path):
    values, path = np.arange(1 << 14, dtype=np.float64), tmp_path / "model.mlir"
    type_ = f"tensor<{values.size}xf64>"
    text = f"""func.func @main() -> {type_} {{
      %0 = stablehlo.constant dense_resource<w> : {type_}
      return %0 : {type_} }}
    {{-# dialect_resources: {{ builtin: {{ w: "0x08000000{values.data.hex()}" }} }} #-}}"""
    path.write_text(text)
    np.testing.assert_array_equal(xlapy.compile(xlapy.load(path), "reference")()[0], values)
    path.write_text(text[:-99] + "g" + text[-98:])
    with pytest.raises(SourceError, match=r":4:\d+: hex data"):
        xlapy.load(path)


@pytest.mark.parametrize("before", range(0, 600_000, 40_000))
def test_a_large_constant_is_lifted_wherever_it_starts(before):
    text, lifted = lifting.lift_literals(
        io.BytesIO(b" " * before + b'dense<"0x%s">' % (b"2A" * 40_000))
    )
    assert text == b" " * before + b'dense<"0x#0">'
    assert lifted["#0"].tobytes() == b"*" * 40_000


@pytest.mark.parametrize("form", ['#acme.table<dense<"0x{}">>', '#acme.table<data: "0x{}">'])
def test_a_vendors_own_attribute_keeps_its_digits(form, tmp_path):
    attribute, path = form.format("0123ABCD" * 20_000), tmp_path / "model.mlir"
    path.write_text(f"""func.func @main(%x: tensor<f32>) -> tensor<f32> {{
      %0 = stablehlo.custom_call @look_up(%x) {{backend_config = {{table = {attribute}}},
        api_version = 4 : i32}} : (tensor<f32>) -> tensor<f32>
      return %0 : tensor<f32> }}""")
    (read,), (parsed,) = (
        each.specialize().main.nodes for each in (xlapy.load(path), xlapy.parse(path.read_text()))
    )
    assert read.op.config == parsed.op.config
