from pathlib import Path

import numpy as np
import pytest

from tests.support.cli import refusal, xlapy
from tests.support.onnx_models import parse_model
from xlapy.ir import ELEMENT_TYPES

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize(
    "sources",
    [
        "x.npy y.npy",
        "y=y.npy x=x.npy",
        "y.npy x=x.npy",
        "1=y.npy 0=x.npy",
        "named.npz",
        "ordered.npz",
        "named.npz:x y=ordered.npz:arr_1",
        "fortran.npy a=b:c.npy",
    ],
)
def test_each_way_to_give_inputs(workspace, sources):
    x, y = workspace
    np.savez("named.npz", y=y, x=x)
    np.savez_compressed("ordered.npz", x, y)
    np.save("fortran.npy", np.asfortranarray(x.astype(">f4")))
    np.save("a=b:c.npy", y)
    xlapy("run", "model.mlir", *sources.split(), "-b", "reference", "-o", "out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["output0"], x - y)


def test_one_file_per_output(workspace):
    x, y = workspace
    printed = xlapy("run", "model.mlir", "x.npy", "y.npy", "-o", "a.npy", "-o", "b.npy").out
    assert printed == "output0: f32[2,3]\noutput1: f32[2,3]\n"
    np.testing.assert_array_equal(np.load("a.npy"), x - y)
    np.testing.assert_allclose(np.load("b.npy"), np.exp((x - y) ** 2), rtol=1e-6)


@pytest.mark.parametrize(
    ("second", "names"), [("/head/1", ["scores", "/head/1"]), ("scores", ["output0", "output1"])]
)
def test_outputs_keep_the_models_names_if_they_differ(second, names):
    results = ", ".join(f'tensor<f32> {{xlapy.name = "{name}"}}' for name in ("scores", second))
    Path("named.mlir").write_text(f"""
      func.func @main(%x: tensor<f32>) -> ({results}) {{
        %y = stablehlo.negate %x : tensor<f32>
        return %x, %y : tensor<f32>, tensor<f32>
      }}""")
    np.save("two.npy", np.float32(2))
    printed = xlapy("run", "named.mlir", "two.npy", "-b", "reference", "-o", "out.npz").out
    assert printed == "".join(f"{name}: f32[]\n" for name in names)
    assert dict(np.load("out.npz")) == dict(zip(names, (2, -2)))


def test_json_holds_the_values_even_if_they_are_not_finite():
    np.save("odd.npy", np.array([[np.nan, np.inf, 1.5]], np.float32))
    report = xlapy("run", "open.mlir", "odd.npy", "--json").json
    values = [["NaN", "-Infinity", -1.5]]
    assert report["outputs"] == [
        {"name": "output0", "element": "f32", "shape": [1, 3], "values": values}
    ]
    assert (report["version"], report["report"]["backend"]) == (1, "cpu")


@pytest.mark.parametrize("element", ELEMENT_TYPES.values(), ids=str)
def test_every_element_type_goes_in_and_out(element):
    type_ = f"tensor<3x{element}>"
    Path("reverse.mlir").write_text(
        f"func.func @main(%x: {type_}) -> {type_} {{\n"
        f"  %y = stablehlo.reverse %x, dims = [0] : {type_}\n  return %y : {type_}\n}}"
    )
    array = np.array([1, 1, 0]).astype(element.dtype)
    np.save("in.npy", array)
    command = ("run", "reverse.mlir", "-b", "reference")
    xlapy(*command, "in.npy", "-o", "out.npy")
    assert np.load("out.npy").tobytes() == array[::-1].tobytes()
    assert xlapy(*command, "out.npy").out.startswith(f"output0: {element}[3]\n[")
    assert len(xlapy(*command, "--random", "--json").json["outputs"][0]["values"]) == 3


def test_tuples_are_flattened_and_tokens_left_out(workspace):
    x, y = workspace
    pair = "tuple<tensor<2x3xf32>, tuple<tensor<2x3xf32>>>"
    Path("tuple.mlir").write_text(
        f"func.func @main(%k: !stablehlo.token, %t: {pair}) -> (!stablehlo.token, {pair}) {{\n"
        f"  return %k, %t : !stablehlo.token, {pair}\n}}"
    )
    xlapy("run", "tuple.mlir", "x.npy", "y.npy", "-o", "out.npz")
    outputs = np.load("out.npz")
    assert list(outputs) == ["output1.0", "output1.1.0"]
    np.testing.assert_array_equal(list(outputs.values()), [x, y])


def test_random_inputs_follow_the_seed_and_the_shape():
    def values(seed):
        command = ("run", "open.mlir", "--random", "--shape", "x=4x3", "--json", "--seed", seed)
        return xlapy(*command, "-b", "reference").json["outputs"][0]["values"]

    assert np.shape(values(1)) == (4, 3)
    assert values(1) == values(1) != values(2)


def test_fallback_is_reported_or_refused(plugins):
    command = ("run", "model.mlir", "--random", "-b", "noexp")
    assert "fell back to cpu" in xlapy(*command).err
    assert "model.mlir:6:" in refusal(*command, "--no-fallback")


def test_a_feed_is_refused_instead_of_waited_for():
    Path("feed.mlir").write_text("""
        func.func @main(%x: tensor<f32>, %t: !stablehlo.token) -> !stablehlo.token {
          %u = "stablehlo.outfeed"(%x, %t) : (tensor<f32>, !stablehlo.token) -> !stablehlo.token
          return %u : !stablehlo.token
        }""")
    assert "cannot serve outfeed" in refusal("run", "feed.mlir", "--random")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.mlir x.npy", "missing input(s) y: f32[2,3]"),
        ("model.mlir x.npy y.npy double.npy", "so double.npy is too many"),
        ("model.mlir x.npy double.npy", "input y must be f32[2,3], but double.npy gives f64[2,3]"),
        ("model.mlir x.npy raw.npy", "raw.npy holds raw 2-byte elements"),
        ("model.mlir x=x.npy x=y.npy", "input x is given twice"),
        ("model.mlir xx=x.npy", "did you mean 'x'"),
        ("model.mlir other.npz", "other.npz names 'weights'"),
        ("model.mlir x=other.npz", "pick one, as in x=other.npz:weights"),
        ("model.mlir other.npz:weight", "did you mean 'weights'"),
        ("model.mlir x.npy:a", "holds one array"),
        ("model.mlir x=absent.npy", "cannot read absent.npy: No such file"),
        ("model.mlir .", "Is a directory"),
        ("model.mlir model.mlir", "not an .npy or .npz"),
        ("open.mlir --random", "give its file, or --shape x=SIZES"),
        ("open.mlir --random --shape x=4x4", "input x must be f32[?,3]"),
        ("open.mlir --random --shape x=-1x3", "NAME=SIZES"),
        ("open.mlir --random --shape x=99999999999999x3", "more than this machine's"),
        ("open.mlir x.npy --shape x=4x3", "must be f32[4,3], but x.npy gives f32[2,3]"),
        ("model.mlir --random -o a.npy", "has 2 output(s)"),
        ("model.mlir --random -o a.txt", "one .npz file"),
        ("model.mlir --random -o a.npy -o ./a.npy", "a file of its own"),
        ("model.mlir --random -o absent/a.npz", "there is no folder absent"),
        ("model.mlir --random -o x.npy/a.npz", "there is no folder x.npy"),
        ("model.mlir --random -o .", "it is a folder"),
        (f"model.mlir --random -o {'a' * 300}.npz", "too long"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_arguments_are_refused_and_write_nothing(arguments, message):
    np.save("double.npy", np.zeros((2, 3)))
    np.save("raw.npy", np.zeros((2, 3), "V2"))
    np.savez("other.npz", weights=np.zeros(2))
    before = set(Path().iterdir())
    assert message in refusal("run", *arguments.split())
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("command", ["run --random", "bench --seconds 0.01", "diff"])
def test_random_inputs_give_way_to_a_models_checks(command):
    text = "g (int64[40] i) => (float[40] y) <float[2] table = {1, 2}> { y = Gather(table, i) }"
    Path("lookup.onnx").write_bytes(parse_model(text).SerializeToString())
    assert xlapy(*command.split(), "lookup.onnx", "-b", "reference").out
    np.save("i.npy", np.full(40, 7))
    assert "but got 7" in refusal(*command.split(), "lookup.onnx", "i.npy", "-b", "reference")


COUNTED = """g (float[n] x) => (float[k] y, int64[m] r)
    <float zero = {0}, int64 from = {0}, int64 one = {1}> {
    keep = Greater(x, zero) y = Compress(x, keep)
    total = ReduceSum<keepdims = 0>(y) end = Cast<to = 7>(total) r = Range(from, end, one) }"""


@pytest.mark.integration
def test_each_command_takes_sizes_from_data_or_says_why_not(workspace):
    Path("m.onnx").write_bytes(parse_model(COUNTED).SerializeToString())
    np.save("v.npy", np.float32([700, -2, 3]))
    xlapy("compile", "m.onnx", "--bucket", "n=4", "--bucket", "from_data=800", "-o", "m.xlapy")
    for model in ("m.onnx", "m.xlapy"):
        outputs = xlapy("run", model, "v.npy", "--json").json["outputs"]
        assert [each["values"] for each in outputs] == [[700, 3], list(range(703))]
    assert xlapy("bench", "m.onnx", "v.npy", "--seconds", 0, "--json").json["results"][0]["calls"]
    assert "f32[?]" in xlapy("inspect", "m.onnx", "v.npy").out
    assert not xlapy("diff", "m.onnx", "v.npy", "--json").json["reproducer"]
    bundle = xlapy("aot", "m.onnx", "v.npy", "--bucket", "from_data=800", "-o", "bundle", "--json")
    assert [each["shape"] for each in bundle.json["manifest"]["outputs"]] == [[3], [800]]
    for command in (["convert", "v.npy"], ["quantize", "--calibration", "v.npy"]):
        assert "comes from data" in refusal(command[0], "m.onnx", *command[1:])
