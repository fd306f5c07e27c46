"""Where xlapy differs from ONNX Runtime on purpose, by the names in docs/onnx.md.

Each says which nodes it may touch, and gives the results that xlapy must match instead.
"""

import copy
import math
import warnings
from fractions import Fraction

import numpy as np
from onnx.reference import ReferenceEvaluator

from tests.support.onnx_drafts import is_float
from tests.support.onnx_models import by_onnx_runtime, node_model

DIFFERENCES = {}
HALF = Fraction(1, 2)


def difference(name, applies):
    def register(right_results):
        DIFFERENCES[name] = applies, right_results
        return right_results

    return register


def widened(array):
    return array.astype("f4") if is_float(array.dtype) and array.dtype.itemsize < 4 else array


def as_f32(array):
    return array.astype("f4") if is_float(array.dtype) else array


def by_reference(node, convert=widened):
    model, inputs = node.model(convert=convert)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        feeds = {each.name: x for each, x in zip(model.graph.input, inputs)}
        return ReferenceEvaluator(model).run(None, feeds)


def rewritten(node, inputs=None, **attributes):
    """ONNX Runtime's results for the node with other inputs or attributes."""
    other = copy.copy(node)
    other.inputs = inputs or node.inputs
    other.attributes = {**node.attributes, **attributes}
    return by_onnx_runtime(*other.model(convert=as_f32), optimize=False)


def given(node, attribute, default=None):
    return node.attributes.get(attribute, default)


def input_at(node, position):
    x = node.inputs[position] if position < len(node.inputs) else None
    return x if x is not None and x.size else None


difference(
    "Inverse real DFT to a given length",
    lambda n: (
        n.name == "DFT"
        and given(n, "inverse")
        and given(n, "onesided")
        and input_at(n, 1) is not None
    ),
)(by_reference)
difference(
    "Dilated Col2Im in three dimensions",
    lambda n: n.name == "Col2Im" and len(n.inputs[1]) > 2 and given(n, "dilations"),
)(by_reference)
difference(
    "Causal Attention with a cache",
    lambda n: n.name == "Attention" and given(n, "is_causal") and input_at(n, 4) is not None,
)(by_reference)
difference(
    "Masked scores that Attention returns",
    lambda n: n.name == "Attention" and given(n, "qk_matmul_output_mode") == 2,
)(by_reference)
difference(
    "SplitToSequence with split and no keepdims",
    lambda n: n.name == "SplitToSequence" and len(n.inputs) > 1 and given(n, "keepdims") == 0,
)(by_reference)


@difference("A loss whose large terms cancel", lambda n: n.name == "NegativeLogLikelihoodLoss")
def loss_in_f64(node):
    return by_reference(node, lambda x: x.astype("f8") if is_float(x.dtype) else x)


@difference("ReduceLogSumExp by the plain formula", lambda n: n.name == "ReduceLogSumExp")
def log_sum_exp(node):
    x, axes = node.inputs[0], given(node, "axes", input_at(node, 1))
    every = () if given(node, "noop_with_empty_axes") else range(x.ndim)
    axes, keep = tuple(every if axes is None else axes), bool(given(node, "keepdims", 1))
    return [np.asarray(np.logaddexp.reduce(x.astype("f8"), axes, keepdims=keep)).astype(x.dtype)]


def _is_same_padded(node):
    return "SAME" in given(node, "auto_pad", "")


def _same_pads(node):
    """The padding before and after each spatial axis."""
    kernel = given(node, "kernel_shape") or node.inputs[1].shape[2:]
    lengths = node.inputs[0].shape[2 - given(node, "channels_last", 0) :]
    strides, dilations = (given(node, name, [1] * len(kernel)) for name in ("strides", "dilations"))
    for length, size, stride, gap in zip(lengths, kernel, strides, dilations):
        total = max((math.ceil(length / stride) - 1) * stride + (size - 1) * gap + 1 - length, 0)
        halves = total // 2, total - total // 2
        yield halves if given(node, "auto_pad") == "SAME_UPPER" else halves[::-1]


@difference(
    "SAME padding with a stride longer than the window",
    lambda n: (
        _is_same_padded(n)
        and given(n, "strides")
        and not ("Pool" in n.name and given(n, "dilations"))
    ),
)
def with_explicit_pads(node):
    if node.name != "ConvTranspose":
        pads = np.transpose(list(_same_pads(node))).ravel().tolist()
        floor = {"ceil_mode": 0} if given(node, "ceil_mode") else {}
        return rewritten(node, auto_pad="NOTSET", pads=pads, **floor)
    x, w, *bias = node.inputs
    (y,) = rewritten(node, [x, w])
    missing = np.multiply(x.shape[2:], given(node, "strides")) - y.shape[2:]
    y = np.pad(y, [(0, 0), (0, 0), *[(0, max(count, 0)) for count in missing]])
    return [y + as_f32(bias[0]).reshape(-1, *[1] * (y.ndim - 2)) if bias else y]


@difference(
    "Dilated pools with SAME padding",
    lambda n: (
        n.name.endswith("Pool") and given(n, "dilations") and "SAME" in given(n, "auto_pad", "")
    ),
)
def padded_by_hand(node):
    x, pads = node.inputs[0], [(0, 0), (0, 0), *_same_pads(node)]

    def pooled(values, fill=0):
        padded = np.pad(values, pads, constant_values=fill)
        return rewritten(node, [padded], auto_pad="VALID", ceil_mode=0)

    if node.name == "AveragePool" and not given(node, "count_include_pad"):
        return [pooled(x)[0] / pooled(np.ones_like(x))[0]]
    if node.name != "MaxPool":
        return pooled(x)
    values, *indices = pooled(x, -100 if x.dtype.kind != "u" else 0)
    order = range(x.ndim) if not given(node, "storage_order") else [0, 1, *range(x.ndim - 1, 1, -1)]
    places = np.arange(x.size).reshape(x.transpose(order).shape).transpose(order)
    if indices and x.dtype.kind == "u":
        indices = pooled(x + 1)[1:]
    return [values, *[np.pad(places, pads).transpose(order).ravel()[at] for at in indices]]


def _meant(number):
    """The short fraction that an f32 stands for."""
    return Fraction(float(number)).limit_denominator(100)


def _blending(places, length, scale, node):
    """The weight of each input pixel in each output pixel."""
    taps = np.arange(-6 * length, 7 * length)
    squeeze = min(scale, 1) if given(node, "antialias") else 1
    t, a = (
        abs(taps - places.astype(float)[:, None]) * float(squeeze),
        given(node, "cubic_coeff_a", -0.75),
    )
    cubic = np.where(t < 1, np.polyval([a + 2, -a - 3, 0, 1], t), a * np.polyval([1, -5, 8, -4], t))
    weights = cubic * (t < 2) if given(node, "mode") == "cubic" else np.maximum(1 - t, 0)
    if given(node, "exclude_outside"):
        weights *= (taps >= 0) & (taps < length)
    weights = weights @ np.eye(length)[taps.clip(0, length - 1)]
    totals = weights.sum(1, keepdims=True)
    return weights / np.where(totals == 0, 1, totals)


def _resizes(node):
    return node.name in ("Resize", "Upsample")


def _crops(node):
    return given(node, "coordinate_transformation_mode") == "tf_crop_and_resize"


def _keeps_a_size(node):
    return np.any(np.equal(resize_in_fractions(node)[0].shape, node.inputs[0].shape)[2:])


@difference("Resize of an axis that keeps its size", lambda n: _resizes(n) and _keeps_a_size(n))
@difference(
    "Blending Resize of integers", lambda n: _resizes(n) and not is_float(n.inputs[0].dtype)
)
@difference(
    "Resize that keeps the aspect ratio of negative axes",
    lambda n: given(n, "keep_aspect_ratio_policy") and min(given(n, "axes")) < 0,
)
@difference(
    "Resize on the edge of a pixel",
    lambda n: _resizes(n) and (given(n, "mode") == "nearest" or _crops(n)),
)
def resize_in_fractions(node):
    x, modern = node.inputs[0], node.opset >= 11
    axes = [axis % x.ndim for axis in given(node, "axes", range(x.ndim))]
    lengths = [x.shape[axis] for axis in axes]
    if (sizes := input_at(node, 3)) is None:
        scales = [_meant(each) for each in node.inputs[1 + modern]]
        sizes = (np.float32(lengths) * node.inputs[1 + modern]).astype(int).tolist()
    else:
        scales = list(map(Fraction, sizes.tolist(), lengths))
        policy = given(node, "keep_aspect_ratio_policy")
        if pick := {"not_larger": min, "not_smaller": max}.get(policy):
            scales = [pick(scales)] * len(axes)
        sizes = [math.floor(n * scale + HALF) for n, scale in zip(lengths, scales)]
    mode = given(node, "coordinate_transformation_mode", "half_pixel" if modern else "asymmetric")
    roi = node.inputs[1] if mode == "tf_crop_and_resize" else [0] * len(axes) + [1] * len(axes)
    outside = np.zeros([1] * x.ndim, bool)
    for at, (axis, length, size, scale) in enumerate(zip(axes, lengths, sizes, scales)):
        start, end = _meant(roi[at]), _meant(roi[at + len(axes)])
        if (scale, start, end) == (1, 0, 1):
            continue
        i, steps = np.array(list(map(Fraction, range(size)))), max(size - 1, 1)
        centred, along = (i + HALF) / scale - HALF, i / steps if size > 1 else i + HALF
        places = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + (length - size / scale) / 2,
            "pytorch_half_pixel": centred * (size > 1),
            "align_corners": i * (length - 1) / steps,
            "asymmetric": i / scale,
            "tf_half_pixel_for_nn": centred + HALF,
            "tf_crop_and_resize": (start + along * (end - start)) * (length - 1),
        }[mode]
        usual = "round_prefer_floor" if modern else "ceil" if scale < 1 else "floor"
        chosen = {
            "floor": places // 1,
            "ceil": -(-places // 1),
            "round_prefer_ceil": (places + HALF) // 1,
            "round_prefer_floor": -((HALF - places) // 1),
        }[given(node, "nearest_mode", usual)]
        if given(node, "mode") == "nearest":
            x = x.take(chosen.astype(int), axis, mode="clip")
        else:
            weights = _blending(places, length, scale, node)
            x = np.moveaxis(np.tensordot(weights, x.astype("f8"), (1, axis)), 0, axis)
        beyond = ((places < 0) | (places > length - 1)) & (mode == "tf_crop_and_resize")
        outside = outside | beyond.reshape(-1, *[1] * (x.ndim - 1 - axis))
    return [np.where(outside, x.dtype.type(given(node, "extrapolation_value", 0)), x)]


@difference(
    "Products of uint8 and int8",
    lambda n: (
        n.name in ("QLinearConv", "com.microsoft.QGemm")
        and (n.inputs[0].dtype, n.inputs[3].dtype) == ("u1", "i1")
    ),
)
def with_unsigned_weights(node):
    inputs = list(node.inputs)
    for at in (3, 5):  # The weights and their zero point.
        inputs[at] = np.asarray(inputs[at].astype(int) + 128, "u1")
    return rewritten(node, inputs)


@difference(
    "QLinearAveragePool whose last window overhangs",
    lambda n: (
        "QLinearAveragePool" in n.name and given(n, "ceil_mode") and given(n, "count_include_pad")
    ),
)
def as_the_float_pool(node):
    x, x_scale, x_zero, scale, zero = node.inputs
    window = {**node.attributes, "ceil_mode": int(not _is_same_padded(node))}
    if _is_same_padded(node):
        window |= {"auto_pad": "NOTSET", "pads": np.transpose([*_same_pads(node)]).ravel().tolist()}
    channels = -1 if window.pop("channels_last") else 1
    x = np.moveaxis((x.astype("f4") - x_zero) * x_scale, channels, 1).copy()
    (y,) = by_onnx_runtime(node_model("AveragePool", [x], **window), [x])
    limits = np.iinfo(zero.dtype)
    y = np.clip(np.rint(y / scale) + zero, limits.min, limits.max)
    return [np.moveaxis(y, 1, channels).astype(zero.dtype)]


@difference(
    "Nearest GridSample on a tie outside the image",
    lambda n: (given(n, "mode"), given(n, "padding_mode")) == ("nearest", "reflection"),
)
def reflected_by_hand(node):
    x, grid = map(as_f32, node.inputs)
    return rewritten(node, [x, 1 - abs((grid + 1) % 4 - 2)], padding_mode="border")


@difference("LRN after a large channel", lambda n: n.name == "LRN" and abs(n.inputs[0]).max() > 100)
def with_fresh_sums(node):
    x, size = node.inputs[0].astype("f8"), given(node, "size")
    near = abs(np.subtract.outer(*[range(x.shape[1])] * 2)) <= size // 2
    energy = np.einsum("dc,nchw->ndhw", near, x * x) * given(node, "alpha", 1e-4) / size
    return [x / (given(node, "bias", 1) + energy) ** given(node, "beta", 0.75)]
