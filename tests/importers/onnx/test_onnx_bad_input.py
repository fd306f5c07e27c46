import contextlib
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest

import xlapy
from tests.support.onnx_cases import as_array, node_cases
from tests.support.onnx_models import parse_model
from xlapy.importers.onnx import from_onnx

WEIGHTS = np.array([1, 2, 3], "f4")


def scaling_model():
    model = parse_model("g (float[3] x) => (float[3] y) { y = Mul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    return model


def save_with_external_weights(folder, location):
    model = scaling_model()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, offset=4)
    model.graph.initializer[0].ClearField("raw_data")
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_weights_load_also_through_the_links_of_a_download_cache(tmp_path):
    blob = save_with_external_weights(tmp_path / "blobs", "w.bin")
    (tmp_path / "blobs/w.bin").write_bytes(b"skip" + WEIGHTS.tobytes())
    for name in ("model.onnx", "w.bin"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(blob.with_name(name))
    for path in (blob, tmp_path / "snapshot/model.onnx"):
        np.testing.assert_array_equal(xlapy.compile(xlapy.load(path))(WEIGHTS)[0], [1, 4, 9])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "'w.bin' is missing"),
        (b"short", "is truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_bad_external_weights(tmp_path, contents, message):
    path = save_with_external_weights(tmp_path, "w.bin")
    if contents:
        (tmp_path / "w.bin").write_bytes(contents)
    with pytest.raises(xlapy.XlapyError, match=f"tensor 'w'.*{message}"):
        xlapy.load(path)


@pytest.mark.parametrize("location", ["../w.bin", "..\\w.bin", "{outside}", "link"])
def test_external_weights_may_not_lie_outside_the_folder(tmp_path, location):
    outside = tmp_path / "w.bin"
    outside.write_bytes(bytes(16))
    path = save_with_external_weights(tmp_path / "model", location.format(outside=outside))
    path.with_name("link").symlink_to(outside)
    with pytest.raises(xlapy.XlapyError, match="outside the model's folder"):
        xlapy.load(path)


@pytest.mark.parametrize(
    ("location", "message"), [("a", "loop of symbolic links"), ("a/w", "missing")]
)
def test_a_loop_of_links_as_external_weights(tmp_path, location, message):
    path = save_with_external_weights(tmp_path, location)
    (tmp_path / "a").symlink_to("b")
    (tmp_path / "b").symlink_to("a")
    with pytest.raises(xlapy.XlapyError, match=f"tensor 'w'.*{message}"):
        xlapy.load(path)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    data, path = scaling_model().SerializeToString(), tmp_path / "cut.onnx"
    # The last eight bytes import a domain that the model does not use.
    for length in range(len(data) - 8):
        path.write_bytes(data[:length])
        with pytest.raises(xlapy.XlapyError, match="truncated" if length else "empty"):
            xlapy.load(path)


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(xlapy.XlapyError, match="git lfs pull"):
        xlapy.load(tmp_path / "m.onnx")


def test_all_unsupported_operators_are_listed_at_once():
    model = parse_model("""g (float[3] x, bool c) => (float[3] y) {
        [first] u = my.Secret(x)
        y = If(c) <then_branch = a () => (float[3] v) { [second] v = StringNormalizer(u) },
                   else_branch = b () => (float[3] w) { w = Neg(u) }>
    }""")
    with pytest.raises(xlapy.XlapyError) as caught:
        from_onnx(model)
    assert "my.Secret (opset 1): node 'first'" in str(caught.value)
    assert "StringNormalizer (opset 21): node 'second'" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", "input 'x': string tensors"),
        ("(seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }", "of type sequence"),
        ("(float[2, 2] x) => (int64[2, N] y) { [n] y = NonZero(x) }", r"\(n\) comes from data"),
        ("(float[2] x) => (float[2] y) { y = Add(x, z) }", "nothing defines the value 'z'"),
        ("(float[2] x) => (float[2] y) { y = Neg(z) z = Neg(y) }", "cycle"),
        ("(float[2] x) => (float[2] y) { y = Neg(x) y = Abs(x) }", "output of two nodes"),
        ("(float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }", "do not broadcast.*in Add"),
        ("(float[2] x) => (float[2] y) { y = Add(x) }", "needs at least 2"),
        ("(float[2] x) => (float[2] y) { y = Softmax<axis = 3>(x) }", "axis 3 is out of range"),
        ("(float[2] x) => (float[2] y) { y = Softmax<axis = 0.5>(x) }", "must be of type INT"),
        ("(float[2] x) => (float[2] y) { y = Relu<slope = 1>(x) }", "no attribute 'slope'"),
        ("() => (float y) <int64[2] s = {9000000, 9000000}> { y = ConstantOfShape(s) }", "memory"),
        (
            '() => (float y) { y = my.F() } <domain: "my", opset_import: ["my": 1]>'
            " F () => (z) { z = my.F() }",
            "call themselves",
        ),
    ],
)
def test_a_bad_graph_is_refused_with_its_cause(text, message):
    with pytest.raises(xlapy.XlapyError, match=f"(?s){message}"):
        from_onnx(parse_model(f"g {text}")).specialize()


def test_nodes_out_of_order_still_run():
    model = parse_model("g (float[3] x) => (float[3] y) { y = Neg(z) z = Add(x, x) }")
    np.testing.assert_array_equal(onnx_result(model, WEIGHTS), -2 * WEIGHTS)


def onnx_result(model, *inputs):
    return xlapy.compile(from_onnx(model), "reference")(*inputs)[0]


@pytest.mark.integration
def test_a_damaged_file_gives_a_model_or_an_xlapy_error(tmp_path):
    chance, path = random.Random(0), tmp_path / "damaged.onnx"
    cases = [case for name, case in sorted(node_cases().items()) if "expanded" not in name]
    for case in chance.choices(cases, k=3000):
        data = bytearray(case.model.SerializeToString())
        data[chance.randrange(len(data))] = chance.choice([0, 1, 2, 3, 7, 127, 255])
        path.write_bytes(data)
        with contextlib.suppress(xlapy.XlapyError):
            xlapy.load(path).specialize(None, dict(enumerate(arrays_of(case))))


def arrays_of(case):
    return list(map(as_array, case.data_sets[0][0]))


def test_a_missing_extra_gives_the_install_command(tmp_path):
    (tmp_path / "m.onnx").touch()
    code = "import sys, xlapy; sys.modules['onnx'] = None; xlapy.load('m.onnx')"
    ended = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert "pip install 'xlapy[onnx]'" in ended.stderr
