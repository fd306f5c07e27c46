"""Operators keep open sizes open: one padded program gives what exact ones give."""

import io
import os

import numpy as np
import pytest
from PIL import Image

import xlapy
from tests.support import onnx_fused_recipes  # noqa: F401
from tests.support.onnx_drafts import Draft
from tests.support.onnx_models import by_onnx_runtime, parse_model
from tests.support.onnx_recipes import RECIPES
from xlapy.errors import CheckError
from xlapy.importers.onnx import from_onnx

pytestmark = pytest.mark.integration

IS_FULL = os.environ.get("XLAPY_FULL") == "1"
WEIGHTS = """<
    float[1, 8, 3] w = {1,0,2,1,1,0,2,1,0,1,1,2,0,1,1,1,0,2,0,0,1,2,1,1},
    float[1, 8, 2] r = {1,0,0,1,1,1,0,0,1,0,1,1,0,1,0,1},
    float[2, 2, 3] k = {1,2,3,4,5,6,7,8,9,0,1,2},
    int64 one = {1}, int64 two = {2}, int64 four = {4}, int64[1] first = {0}, int64[1] last = {-1},
    int64[1] back = {-3}, int64[1] end = {9999999999}, float third = {0.33333334}, float five = {5},
    float[3] thrice = {1, 1, 3}, float[3] shrink = {1, 1, 0.6}, float[3] grow = {1, 1, 1.7},
    int64[3] fixed = {1, 2, 5}, int64[3] reps = {1, 2, 3}, float[2] pair = {0, 1},
    int64[6] pads = {0, 0, 2, 0, 0, 1}, int64[6] grown = {0, 0, 0, 0, 0, 1}
>"""
LENGTH = "n = Shape<start=2>(x) "
CROPPED = LENGTH + "f = Cast<to=1>(n) {} m = Cast<to=7>(h) y = Slice(x, first, m, last)"
TURNED = "s = Transpose<perm=[2, 0, 1]>(x) "
NEGATING = "body=b (float[1, 2] v) => (float[1, 2] u) { u = Neg(v) }"
RESIZE = 'y = Resize<mode="{}", coordinate_transformation_mode="{}">(x, , {})'

#: The least length that ONNX Runtime takes, and nodes from `x`, of shape [1, 2, N], to `y`.
CASES = [
    (0, "y = CumSum<exclusive=1, reverse=1>(x, two)"),
    (0, "y = Hardmax(x)"),
    (0, "y = Tile(x, reps)"),
    (0, "y = Trilu(x, one)"),
    (0, "y = Slice(x, back, end, last)"),
    (0, 'y = Einsum<equation="bci,bcj->ij">(x, x)'),
    (0, "y = Pad(x, pads)"),
    (0, "m = Cast<to=9>(x) y = NonZero(m)"),
    (0, CROPPED.format("g = Mul(f, third) h = Floor(g)")),
    (0, CROPPED.format("g = Div(f, five) h = Ceil(g)")),
    (1, LENGTH + "y = OneHot(first, n, pair)"),
    (3, 'y = Pad<mode="reflect">(x, pads)'),
    (5, "a, b, y = Split<axis=2, num_outputs=3>(x)"),
    (1, 'y = Conv<auto_pad="SAME_UPPER", strides=[2]>(x, k)'),
    (1, "y = ConvTranspose<strides=[2]>(x, k)"),
    (1, 'y = MaxPool<kernel_shape=[3], auto_pad="SAME_LOWER", strides=[2]>(x)'),
    (1, "y = AveragePool<kernel_shape=[3], pads=[1, 1], strides=[2], ceil_mode=1>(x)"),
    (2, "y = AveragePool<kernel_shape=[2], pads=[1, 1], strides=[3], ceil_mode=1>(x)"),
    (1, RESIZE.format("nearest", "asymmetric", "thrice")),
    (1, RESIZE.format("linear", "half_pixel", "grow")),
    (2, RESIZE.format("linear", "pytorch_half_pixel", "shrink")),
    (1, RESIZE.format("linear", "align_corners", ", fixed")),
    (4, "s = Transpose<perm=[1, 2, 0]>(x) y = STFT(s, two, , four)"),
    (1, TURNED + 't = Pad(s, grown) y = LSTM<direction="reverse", hidden_size=2>(t, w, r)'),
    (0, TURNED + f"y = Scan<num_scan_inputs=1, {NEGATING}>(s)"),
    (1, "t = Transpose<perm=[0, 2, 1]>(x) q = Unsqueeze(t, first) y = Attention(q, q, q)"),
]


@pytest.mark.parametrize(("least", "nodes"), CASES)
def test_one_program_runs_every_length(least, nodes):
    model = parse_model(f"f (float[1, 2, N] x) => (y) {WEIGHTS} {{ {nodes} }}", 23)
    random = np.random.default_rng(0)
    backend = "cpu" if IS_FULL else "reference"
    options = {"buckets": {"N": [16]}, "poison": True, "compile_on_call": False}
    run = xlapy.compile(from_onnx(model), backend, fallback=False, **options)
    exact = xlapy.compile(from_onnx(model), "reference", exact_shapes=True)
    for length in sorted({least, least + 1, 6, 7, 11, 16}):
        x = random.standard_normal((1, 2, length), "f4")
        (expected,) = by_onnx_runtime(model, [x]) if length else map(np.asarray, exact(x))
        np.testing.assert_allclose(np.asarray(run(x)[0]), expected, 1e-4, 1e-5, strict=True)
    assert run.report.specialized == ()


def test_attention_starts_from_an_empty_cache():
    text = """f (float[1, 2, S, 4] q, float[1, 1, S, 4] k, float[1, 1, P, 4] past) =>
            (y, keys, values) {
        y, keys, values = Attention(q, k, k, , past, past)
    }"""
    model, random = parse_model(text, 23), np.random.default_rng(0)
    options = {"buckets": {"S": [4], "P": [8]}, "poison": True, "compile_on_call": False}
    run = xlapy.compile(from_onnx(model), "reference", **options)
    for new, past in ((3, 0), (1, 3), (1, 1), (4, 8)):
        shapes = (1, 2, new, 4), (1, 1, new, 4), (1, 1, past, 4)
        inputs = [random.standard_normal(shape, "f4") for shape in shapes]
        for ours, theirs in zip(run(*inputs), by_onnx_runtime(model, inputs), strict=True):
            np.testing.assert_allclose(np.asarray(ours), theirs, 1e-4, 1e-5, strict=True)


def test_a_check_names_the_open_size_and_not_the_capacity():
    model = from_onnx(parse_model("f (float[N] x, int64[1] i) => (y) { y = Gather(x, i) }"))
    run = xlapy.compile(model, "reference", buckets={"N": [16]})
    with pytest.raises(CheckError, match="an index must be from -N to N - 1, but got 7"):
        run(np.zeros(3, "f4"), [7])


@pytest.mark.parametrize("seed", range(12 if IS_FULL else 1))
def test_generated_nodes_give_the_same_with_their_first_input_padded(seed):
    for name, recipe in RECIPES.items():
        recipe(node := Draft(name, seed))
        model, inputs = node.model(range(1, len(node.inputs)))
        if not inputs or not inputs[0].ndim:
            continue
        expected = xlapy.compile(from_onnx(model), "reference")(*inputs)
        for axis, each in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
            each.dim_param = f"n{axis}"
        buckets = {f"n{axis}": [size + 3] for axis, size in enumerate(inputs[0].shape)}
        run = xlapy.compile(from_onnx(model), "reference", buckets=buckets, poison=True, lazy=True)
        for ours, theirs in zip(run(*inputs), map(np.asarray, expected), strict=True):
            ours, is_narrow = np.asarray(ours), theirs.dtype.itemsize < 4
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), node
            error = 1e-2 if is_narrow and theirs.dtype.kind not in "biu" else 1e-5
            np.testing.assert_allclose(
                ours.astype("f8"), theirs.astype("f8"), error, 1e-6, err_msg=str(node)
            )
        assert not any("fails" in reason for reason in run.report.specialized), run.report


def test_images_of_any_size_are_decoded():
    model = parse_model("f (uint8[N] file) => (uint8[H, W, 3] y) { y = ImageDecoder(file) }")
    run, random = xlapy.compile(from_onnx(model), poison=True), np.random.default_rng(0)
    for shape in ((5, 9), (40, 3), (17, 20), (700, 600)):
        pixels, file = random.integers(0, 256, (*shape, 3), np.uint8), io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        np.testing.assert_array_equal(run(np.frombuffer(file.getvalue(), "u1"))[0], pixels)
    for broken in (b"no image", file.getvalue()[:5000]):
        assert run(np.frombuffer(broken, "u1"))[0].shape == (0, 0, 3)


def test_a_constant_frame_has_phases_that_an_exported_atan2_can_read():
    text = """f (float[1, 20, 1] x) => (y) <int64 step = {5}, int64 size = {20}> {
        y = STFT(x, step, , size)
    }"""
    model, x = parse_model(text), np.full((1, 20, 1), -0.5, "f4")
    ours = np.asarray(xlapy.compile(from_onnx(model), "reference")(x)[0])
    assert 0 < ours[0, 0, 0, 1] < 1e-15
    assert ours.any(axis=-1).all()
    assert by_onnx_runtime(model, [x])[0][0, 0, 0, 1] > 0


def test_arithmetic_on_an_input_that_gives_sizes_is_exact_until_it_varies():
    text = "f (float[3, 2, 2] x, int64[3] shape) => (y) { y = CenterCropPad(x, shape) }"
    run, x = xlapy.compile(from_onnx(parse_model(text))), np.ones((3, 2, 2), "f4")
    assert run(x, [5, 1, 4])[0].shape == (5, 1, 4)
    assert run.report.placements[0].scratch_bytes < 1024
    for shape in ([2, 2, 2], [4, 3, 1], [1, 5, 5]):
        assert run(x, shape)[0].shape == tuple(shape)
    assert run.compilations == 2
