"""For each ONNX operator that has attributes, how to draw a valid node of ordinary size."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.onnx_drafts import code_of, dtype_of, i64, is_float

RECIPES = {}
F32 = np.dtype(np.float32)
NANS = (math.nan, -math.nan, math.inf, -math.inf)


def recipe(kinds, prefix=""):
    def register(function):
        RECIPES.update(dict.fromkeys([prefix + kind for kind in kinds.split()], function))
        return function

    return register


# Element by element


@recipe("Celu Elu Gelu HardSigmoid LeakyRelu Selu Swish ThresholdedRelu")
def activation(d):
    d.set(d.large(d.shape(0)))


@recipe("Shrink")
def shrink(d):
    whole = {} if is_float(d.dtype) else {"bias": 1.0, "lambd": d.pick(1.0, 1.5, 2.0)}
    d.set(d.data(d.shape()), **whole)


@recipe("GeGLU SwiGLU")
def gated(d):
    d.set(d.data(shape := d.shape()), d.data(shape))


@recipe("IsInf")
def is_inf(d):
    d.set(d.tied(d.shape(), *NANS))


@recipe("Clip")
def clip(d):
    low, high = (d.maybe(float(x) if d.has("min") else x) for x in (d.data(()), d.data(())))
    d.set(d.data(d.shape()), min=low, max=high)


@recipe("Mod")
def mod(d):
    shape = d.shape()
    divisor = d.data(shape[d.randrange(len(shape)) :])
    divisor[divisor == 0] = 3
    d.set(d.data(shape, spread=9), divisor, fmod=int(is_float(d.dtype) and d.opset < 28) | d.flag())


@recipe("BitShift")
def bit_shift(d):
    amounts = d.integers(shape := d.shape(), 0, 8 * d.dtype.itemsize, d.dtype)
    d.set(d.data(shape), amounts, direction=d.pick("LEFT", "RIGHT"))


@recipe("Cast CastLike")
def cast(d):
    target, x = d.type_for("T2"), d.data(d.shape(), spread=20)
    if is_float(d.dtype) and target.kind == "u":
        x = abs(x)
    d.set(x, to=code_of(target), target_type=np.zeros(1, target))


@recipe("BitCast")
def bit_cast(d):
    target = d.pick("i", "u") + str(d.dtype.itemsize)
    d.set(d.data(d.shape()), to=code_of(target))


@recipe("Dropout")
def dropout(d):
    ratio = 0.25 if d.has("ratio") else np.array(0.25, F32)
    d.set(d.data(d.shape()), ratio=d.maybe(ratio), outputs=1 + d.flag() * (d.opset >= 12))


# Made from attributes


@recipe("Constant")
def constant(d):
    values = numpy_helper.from_array(d.data([2]))
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(i64([1, 4])), [2, 3])
    forms = {
        "value": numpy_helper.from_array(d.data(d.shape(0), d.type_for("T"))),
        "sparse_value": sparse,
        "value_float": d.random(),
        "value_floats": d.data([3]).tolist(),
        "value_int": d.randint(-9, 9),
        "value_ints": d.shape(),
    }
    form = d.choice([name for name in forms if d.has(name)])
    d.after = [helper.make_node("Identity", ["y0"], ["z"])]
    d.set(**{form: forms[form]})


@recipe("ConstantOfShape")
def constant_of_shape(d):
    value = numpy_helper.from_array(d.data([1], d.type_for("T2")))
    d.set(i64(d.shape(0)), value=d.maybe(value))


@recipe("EyeLike")
def eye_like(d):
    d.set(d.data(d.sizes(2)), k=d.randint(-5, 5), dtype=d.maybe(code_of(d.type_for("T2"))))


@recipe("BlackmanWindow HammingWindow HannWindow")
def window_function(d):
    d.set(d.integers((), 2, 400, d.dtype))


@recipe("Range")
def arange(d):
    steps = (0.01, 0.1, 0.25, 0.3, 1 / 3, 1) if is_float(d.dtype) else (1, 2, 7)
    bounds = d.randint(-3, 3), d.randint(-9, 9), d.choice(steps) * d.pick(1, -1)
    d.set(*[np.array(each, d.dtype) for each in bounds])


@recipe("OneHot")
def one_hot(d):
    shape, depth = d.shape(), d.randint(1, 6)
    d.dtype = np.dtype(d.pick("i8", "i8", "i4", "f4"))
    indices = d.integers(shape, -depth * (d.opset >= 11), depth, d.dtype)
    values = d.data([2], d.pick("f4", "i8", "i4"))
    d.set(indices, np.array(depth, d.dtype), values, axis=d.maybe(d.axis(len(shape) + 1)))


@recipe("AffineGrid")
def affine_grid(d):
    rank, batch = d.pick(2, 3), d.randint(1, 3)
    d.set(d.data([batch, rank, rank + 1]), i64([batch, 2, *d.sizes(rank, 2, 120 // rank**2)]))


# Rearranging


@recipe("Shape")
def shape_of(d):
    d.set(d.data(d.shape(0)), start=d.maybe(d.randint(-5, 5)), end=d.maybe(d.randint(-5, 5)))


@recipe("Reshape")
def reshape(d):
    shape = d.shape()
    target = d.sample(shape, len(shape))
    target[d.randrange(len(shape))] = -1
    allow = d.flag() * d.has("allowzero")
    target = [0 if old == new and not allow else new for old, new in zip(shape, target)]
    d.set(d.data(shape), i64(target), allowzero=allow)


@recipe("Flatten")
def flatten(d):
    shape = d.shape()
    d.set(d.data(shape), axis=d.pick(None, len(shape), d.axis(len(shape))))


@recipe("Squeeze")
def squeeze(d):
    axes = d.axes(len(shape := d.shape()))
    for axis in axes:
        shape[axis] = 1
    d.set(d.data(shape), axes=d.maybe(axes))


@recipe("Unsqueeze")
def unsqueeze(d):
    axes = d.axes(rank := d.randint(1, 5))
    d.set(d.data(d.sizes(rank - len(axes))), axes=axes)


@recipe("Transpose")
def transpose(d):
    shape = d.shape()
    d.set(d.data(shape), perm=d.maybe(d.sample(range(len(shape)), len(shape))))


def resized(shape, axis, size):
    return [size if at == axis % len(shape) else each for at, each in enumerate(shape)]


@recipe("Concat")
def concat(d):
    axis = d.axis(len(shape := d.shape()))
    d.set(*[d.data(resized(shape, axis, n)) for n in d.sizes(d.randint(1, 3), 0)], axis=axis)


@recipe("Split")
def split(d):
    axis, count = d.axis(len(shape := d.shape())), d.randint(1, 4)
    parts = d.maybe(d.sizes(count, 0))
    even = count * d.randint(2, 5) - d.flag() * d.has("num_outputs")
    x = d.data(resized(shape, axis, sum(parts) if parts else even))
    d.set(x, split=parts, num_outputs=None if parts else count, axis=axis, outputs=count)


@recipe("Slice")
def strided_slice(d):
    axes = d.axes(len(shape := d.shape()))
    starts, ends = ([d.pick(d.randint(-7, 7), far) for _ in axes] for far in (0, 2**62))
    steps = [d.pick(1, 2, 3, -1, -2) for _ in axes]
    d.set(d.data(shape), starts=starts, ends=ends, axes=axes, steps=d.maybe(steps))


@recipe("Pad")
def pad(d):
    shape = d.sizes(d.randint(1, 4), 3, 6)
    mode = d.pick("constant", "reflect", "edge", *["wrap"] * (d.opset >= 19))
    axes = d.maybe(d.axes(len(shape))) if d.opset >= 18 else None
    pads = d.sizes(2 * len(axes or shape), -(mode == "constant"), 2 if mode == "reflect" else 7)
    fill = {"value": d.maybe(1.5), "constant_value": d.maybe(d.data(()))}
    d.set(d.data(shape), pads=pads, mode=mode, axes=axes, **fill)


@recipe("CenterCropPad")
def center_crop_pad(d):
    axes = d.maybe(d.axes(len(shape := d.shape())))
    d.set(d.data(shape), i64(d.sizes(len(axes or shape), 1, 8)), axes=axes)


@recipe("DepthToSpace SpaceToDepth")
def blocks(d):
    side = d.randint(1, 3)
    factors = (1, side**2, 1, 1) if d.name == "DepthToSpace" else (1, 1, side, side)
    d.set(d.data(np.multiply(d.sizes(4), factors)), blocksize=side, mode=d.pick(None, "DCR", "CRD"))


@recipe("Trilu")
def triangle(d):
    d.set(d.data(d.shape(2)), k=d.maybe(d.randint(-6, 6)))


@recipe("ReverseSequence")
def reverse_sequence(d):
    shape, time = d.shape(2), d.flag()
    lengths = d.integers([shape[1 - time]], 1, shape[time] + 1)
    d.set(d.data(shape), lengths, time_axis=time, batch_axis=1 - time)


@recipe("Pack Unpack")
def pack(d):
    axis, word = d.axis(len(shape := d.shape())), d.pick("uint8", "uint32")
    bits, group = d.randint(1, 8), d.randint(1, 5)
    code = d.pick({"bits": bits}, {"radix": 2**bits, "group_size": group})
    if d.name == "Pack":
        d.set(d.integers(shape, 0, 2**bits, "u1"), axis=axis, output_type=code_of(word), **code)
    else:
        codes = math.ceil(shape[axis] / (group := code.get("group_size", 1))) * group
        words = math.ceil(codes * bits / np.iinfo(word).bits)
        d.set(d.stored(resized(shape, axis, words), word), i64(shape[axis]), axis=axis, **code)


# Indexing


def indices_into(d, shape, length):
    return d.integers(shape, -length * (d.opset >= 11), length, d.pick("i4", "i8"))


@recipe("Gather")
def gather(d):
    axis = d.axis(len(shape := d.shape()))
    d.set(d.data(shape), indices_into(d, d.shape(0, 2), shape[axis]), axis=axis)


@recipe("GatherElements")
def gather_elements(d):
    axis = d.axis(len(shape := d.shape()))
    taken = resized([d.randint(1, size) for size in shape], axis, d.randint(1, 6))
    d.set(d.data(shape), indices_into(d, taken, shape[axis]), axis=axis)


@recipe("GatherND")
def gather_nd(d):
    shape = d.shape()
    batch = d.randrange(len(shape)) * d.has("batch_dims")
    lengths, grid = shape[batch : d.randint(batch + 1, len(shape))], shape[:batch] + d.shape(0, 2)
    indices = np.stack([d.integers(grid, -n, n) for n in lengths], -1)
    d.set(d.data(shape), indices, batch_dims=batch)


def scatter_reduction(d):
    since = {"none": 0, "add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}
    known = [name for name, opset in since.items() if opset <= d.opset]
    return "none" if d.dtype == bool else d.choice(known)


@recipe("Scatter ScatterElements")
def scatter_elements(d):
    axis, reduction = d.axis(len(shape := d.shape())), scatter_reduction(d)
    taken = [d.randint(1, size) for size in shape]
    distinct = d.uniform(taken, 0, 1, "f8").argsort(axis)
    indices = distinct if reduction == "none" else indices_into(d, taken, shape[axis])
    d.set(d.data(shape), indices, d.data(taken), axis=axis, reduction=reduction)


@recipe("ScatterND")
def scatter_nd(d):
    shape, reduction = d.shape(), scatter_reduction(d)
    depth = d.randint(1, len(shape))
    places = list(np.ndindex(*shape[:depth]))
    draw = d.sample if reduction == "none" else d.choices
    indices = i64(draw(places, k=d.randint(1, len(places)))) - d.flag() * i64(shape[:depth])
    d.set(d.data(shape), indices, d.data([len(indices), *shape[depth:]]), reduction=reduction)


@recipe("TensorScatter")
def tensor_scatter(d):
    axis, mode = d.randrange(1, len(shape := d.shape(2))), d.pick("linear", "circular")
    count = d.randint(1, shape[axis])
    starts = d.integers(shape[:1], 0, 9 if mode == "circular" else shape[axis] - count + 1)
    update = d.data(resized(shape, axis, count))
    d.set(d.data(shape), update, d.maybe(starts), axis=d.signed(axis, len(shape)), mode=mode)


@recipe("Compress")
def compress(d):
    axis = d.maybe(d.axis(len(shape := d.shape(1, 2))))
    length = math.prod(shape) if axis is None else shape[axis]
    d.set(d.data(shape), d.data([d.randint(1, length)], bool), axis=axis)


@recipe("Unique")
def unique(d):
    axis = d.maybe(d.axis(len(shape := d.shape(1, 3))))
    d.dtype = np.dtype(d.pick("f4", "i8", "i1"))
    d.set(d.integers(shape, -1, 2, d.dtype), axis=axis, sorted=d.flag(), outputs=4)


@recipe("NonMaxSuppression")
def non_max_suppression(d):
    batch, classes, count = *d.sizes(2, 1, 3), d.randint(1, 12)
    boxes, scores = d.uniform([batch, count, 4], 0, 4), d.data([batch, classes, count])
    limits = i64([d.randint(0, 6)]), d.uniform([1], 0, 0.6), d.maybe(d.data([1]))
    d.set(boxes, scores, *limits, center_point_box=d.flag())


# Reductions and normalisation


@recipe("L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare", prefix="Reduce")
def reduce(d):
    shape = d.shape(1, 2 if d.name == "ReduceProd" else 4)
    x = d.data(shape) if d.name == "ReduceProd" else d.large(shape)
    if d.name == "ReduceLogSum":
        x = (abs(x) + 1).astype(d.dtype)
    elif d.name == "ReduceProd" and not is_float(d.dtype):
        x = x % 2 + 1
    elif d.name in ("ReduceMean", "ReduceL2") and d.dtype == np.int32:
        x = x * d.pick(1, 2 * 10**8 if d.name == "ReduceMean" else 10**6)
    d.set(x, axes=d.maybe(d.axes(len(shape))))


@recipe("ArgMax ArgMin Hardmax")
def position_of_best(d):
    shape = d.shape()
    d.set(d.tied(shape, math.inf, -math.inf), axis=d.axis(len(shape)))


@recipe("TopK")
def top_k(d):
    axis, length = d.axis(len(shape := d.shape(1, 3))), d.pick(3, 9, 70, 600)
    k, x = d.randint(1, d.pick(2, length)), d.tied(resized(shape, axis, length), *NANS)
    d.set(x, k=k, K=[k], axis=axis, outputs=2)


@recipe("Softmax LogSoftmax LogCumSumExp LpNormalization")
def along_an_axis(d):
    shape = d.shape()
    d.set(d.large(shape), axis=d.axis(len(shape)))


@recipe("CumSum CumProd")
def running(d):
    shape = d.shape()
    x = d.large(shape) if d.name == "CumSum" else d.data(shape)
    d.set(x, np.array(d.axis(len(shape)), d.pick("i4", "i8")))


def varied(d, shape, axis):
    """Data that is far from constant along an axis, so that its variance is well conditioned."""
    ramp = np.indices(shape)[axis] - d.random()
    return ((ramp + d.uniform(shape, 0, 0.5, "f8")) * d.pick(1, 1, 1000)).astype(d.dtype)


@recipe("LayerNormalization RMSNormalization")
def layer_norm(d):
    axis = d.axis(len(shape := [*d.shape(0, 3), d.randint(2, 9)]))
    inputs = varied(d, shape, -1), d.data(shape[axis:])
    outputs = d.pick(1, len(d.schema.outputs))
    d.set(*inputs, B=d.maybe(d.data(shape[axis:])), axis=axis, outputs=outputs)


@recipe("InstanceNormalization GroupNormalization")
def group_norm(d):
    groups = d.randint(1, 3)
    shape = [d.randint(1, 3), groups * d.randint(1, 3), *d.shape(0, 2), d.randint(2, 6)]
    d.set(varied(d, shape, -1), d.data(shape[1:2]), d.data(shape[1:2]), num_groups=groups)


@recipe("MeanVarianceNormalization")
def mean_variance_norm(d):
    axes = d.axes(len(shape := d.sizes(d.pick(2, 3, 4, 4), 2)))
    given = d.maybe(axes) if len(shape) == 4 else axes
    d.set(varied(d, shape, axes[0] if given else 0), axes=given)


@recipe("BatchNormalization")
def batch_norm(d):
    shape, training = [d.randint(2, 4), *d.shape(1, 3)], d.flag() * d.has("training_mode")
    vectors = [*d.data([3, shape[1]]), d.uniform(shape[1:2], 0.1, 2)]
    d.set(varied(d, shape, 0), *vectors, training_mode=training, outputs=1 + 2 * training)


@recipe("LRN")
def local_response_norm(d):
    d.set(d.large(d.sizes(4)), size=d.pick(1, 3, 5))


@recipe("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(d):
    batch, classes, *rest = shape = d.sizes(d.randint(2, 4), 2)
    labels, ignored = d.integers([batch, *rest], 0, classes), d.pick(None, -100, 1)
    labels.flat[0], labels.flat[1] = 0, ignored or 0
    weights, reduction = d.uniform([classes], 0.5, 1), d.pick(None, "none", "sum", "mean")
    x, outputs = d.data(shape, spread=d.pick(1, 5000)), d.randint(1, len(d.schema.outputs))
    d.set(x, labels, d.maybe(weights), ignore_index=ignored, reduction=reduction, outputs=outputs)


# Products


@recipe("Gemm")
def gemm(d):
    (m, k, n), flip_a, flip_b = d.sizes(3, 1, 9), d.flag(), d.flag()
    a, b = d.data((k, m) if flip_a else (m, k)), d.data((n, k) if flip_b else (k, n))
    c = d.data(d.pick((), (n,), (m, 1), (1, n), (m, n)))
    whole = {} if is_float(d.dtype) else {"alpha": d.maybe(2.0), "beta": d.maybe(3.0)}
    d.set(a, b, c if d.opset < 11 else d.maybe(c), transA=flip_a, transB=flip_b, **whole)


@recipe("Einsum")
def einsum(d):
    d.dtype = np.dtype("i4") if d.dtype.kind in "iu" and d.dtype.itemsize < 4 else d.dtype
    sizes, batch = dict(zip("abcD", d.sizes(4))), d.shape(0, 2)
    terms = ["".join(d.choices("abcD", k=d.randint(1, 3))) for _ in range(d.randint(1, 3))]
    labels, dots = sorted(set("".join(terms))), "..." * bool(batch)
    result = f"->{dots}" + "".join(d.sample(labels, d.randint(0, len(labels))))
    equation = ",".join(dots + term for term in terms) + d.pick("", result, result)
    d.set(*[d.data(batch + [sizes[x] for x in term]) for term in terms], equation=equation)


@recipe("GroupedMatMul")
def grouped_matmul(d):
    (m, k, n, groups, picks), flip = d.sizes(5), d.flag()
    weights, chosen = (
        d.data((groups, n, k) if flip else (groups, k, n)),
        d.integers([m, picks], 0, groups),
    )
    d.set(d.data([m, k]), weights, chosen, d.maybe(d.data([groups, n])), transB=flip)


@recipe("DFT")
def dft(d):
    shape = d.sizes(d.randint(2, 3), 2, 12)
    inverse, onesided = d.flag(), d.flag()
    parts = (2 if inverse else 1) if onesided else d.pick(1, 2)
    axis, length = d.randrange(1, len(shape)), d.maybe(d.randint(2, 16))
    d.set(d.data([*shape, parts]), dft_length=length, axis=axis, inverse=inverse, onesided=onesided)


@recipe("STFT")
def stft(d):
    frame, onesided = d.randint(2, 16), d.flag()
    signal = d.data([d.randint(1, 2), frame + d.randint(0, 30), 1 if onesided else d.pick(1, 2)])
    d.set(signal, i64(d.randint(1, 9)), d.maybe(d.data([frame])), i64(frame), onesided=onesided)


# Windows


def windows(d, rank=None, auto_pad=True):
    """Spatial sizes that a window fits into, and the window's attributes."""
    rank = rank or d.pick(1, 2, 2, 3)
    kernel, most = d.sizes(rank, 1, 4), 24 // rank**2
    dilations = d.maybe(d.sizes(rank, 1, 3)) if d.has("dilations") else None
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations or [1] * rank)]
    mode = d.pick(None, "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID") if auto_pad else None
    pads = d.maybe([d.randrange(size) for size in kernel * 2]) if mode in (None, "NOTSET") else None
    named = {"strides": d.maybe(d.sizes(rank, 1, 3)), "dilations": dilations, "auto_pad": mode}
    return [n + d.randint(0, most) for n in spans], {"kernel_shape": kernel, "pads": pads, **named}


def window_counts(lengths, window):
    rank = len(lengths)
    strides, dilations = (i64(window[name] or [1] * rank) for name in ("strides", "dilations"))
    padded = lengths + i64(window["pads"] or [0] * 2 * rank).reshape(2, rank).sum(0)
    return ((padded - (i64(window["kernel_shape"]) - 1) * dilations - 1) // strides + 1).tolist()


def convolved(d, **options):
    """The shapes of the input and the weights, and the attributes."""
    (lengths, window), (batch, group, inputs, outputs) = windows(d, **options), d.sizes(4, 1, 3)
    weights = [group * outputs, inputs, *window["kernel_shape"]]
    return [batch, group * inputs, *lengths], weights, {**window, "group": group}


@recipe("Conv")
def conv(d):
    x, w, window = convolved(d)
    window["kernel_shape"] = d.maybe(w[2:])
    d.set(d.data(x), d.data(w), d.maybe(d.data(w[:1])), **window)


@recipe("ConvTranspose")
def conv_transpose(d):
    x, w, window = convolved(d)
    x[1], rank = w[0], len(x) - 2
    strides, dilations = (i64(window[name] or [1] * rank) for name in ("strides", "dilations"))
    extra = d.maybe([d.randrange(stride) for stride in strides])
    full = (i64(x[2:]) - 1) * strides + (i64(w[2:]) - 1) * dilations + 1 + (extra or 0)
    cut = [int(size) - d.randrange(kernel) for size, kernel in zip(full, w[2:])]
    bias, shape = d.data([w[1] * window["group"]]), None if window["pads"] else d.maybe(cut)
    d.set(d.data(x), d.data(w), d.maybe(bias), output_padding=extra, output_shape=shape, **window)


@recipe("DeformConv")
def deformable_conv(d):
    x, w, window = convolved(d, rank=2, auto_pad=False)
    groups, grid = d.pick(1, x[1], window["group"]), window_counts(x[2:], window)
    taps = groups * w[2] * w[3]
    offsets, mask = d.data([x[0], 2 * taps, *grid]), d.maybe(d.data([x[0], taps, *grid]))
    d.set(
        d.data(x), d.data(w), offsets, d.maybe(d.data(w[:1])), mask, offset_group=groups, **window
    )


@recipe("CausalConvWithState")
def causal_conv(d):
    batch, channels, length, kernel = d.sizes(4)
    dilation = d.randint(1, 3) if d.has("dilation") else 1
    past = d.maybe(d.data([batch, channels, (kernel - 1) * dilation]))
    x, w = d.data([batch, channels, length]), d.data([channels, 1, kernel])
    d.set(x, w, d.maybe(d.data([channels])), past, dilation=dilation, outputs=2)


@recipe("AveragePool LpPool MaxPool")
def pool(d):
    lengths, window = windows(d)
    shape = d.sizes(2, 1, 3) + lengths
    if window["dilations"] and d.attributes.get("count_include_pad"):
        window["ceil_mode"] = 0  # The manual lists this difference.
    x = d.tied(shape) if d.name == "MaxPool" else d.large(shape)
    d.set(x, outputs=d.randint(1, len(d.schema.outputs)), **window)


@recipe("GlobalLpPool")
def global_pool(d):
    d.set(d.large(d.shape(3, 5)), p=d.pick(None, 1, 2, 3))


@recipe("MaxUnpool")
def max_unpool(d):
    lengths, window = windows(d, auto_pad=False)
    window["strides"], leading = window["kernel_shape"], d.sizes(2, 1, 2)
    counts, pads = window_counts(lengths, window), i64(window["pads"] or [0] * 2 * len(lengths))
    sizes = i64(counts) * window["strides"] - pads.reshape(2, -1).sum(0)
    if (sizes < counts).any():
        window["pads"], sizes = None, i64(counts) * window["strides"]
    shape, whole = leading + counts, [*leading, *sizes]
    places = i64(d.sample(range(math.prod(whole)), math.prod(shape))).reshape(shape)
    d.set(d.data(shape), places, d.maybe(i64(whole)), **window)


@recipe("Col2Im")
def columns_to_image(d):
    lengths, window = windows(d, rank=d.pick(2, 3), auto_pad=False)
    block, count = window["kernel_shape"], math.prod(window_counts(lengths, window))
    x = d.data([d.randint(1, 2), d.randint(1, 2) * math.prod(block), count])
    d.set(x, i64(lengths), i64(block), **window)


# Resampling

SCALES = (1 / 3, 0.3, 0.5, 0.6, 2 / 3, 0.75, 1, 1.1, 1.2, 1.5, 1.7, 2, 2.5, 3)


@recipe("Resize Upsample")
def resize(d):
    modern = d.opset >= 11
    mode = d.pick("nearest", "nearest", "linear", *["cubic"] * modern)
    if d.dtype == bool or (mode != "nearest" and not is_float(d.dtype) and d.flag()):
        d.dtype = F32
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    transforms += ["tf_half_pixel_for_nn"] * (d.opset < 13) + ["tf_crop_and_resize"]
    transform = d.pick(None, *transforms, *["half_pixel_symmetric"] * (d.opset >= 19))
    shape, axes = d.sizes(2, 1, 2) + d.sizes(2, 4, 30), d.pick(None, [2, 3], [-1, -2])
    axes = axes if d.has("axes") else None
    kept, named = 0 if axes else 2, {"roi": np.zeros(0, F32) if d.opset < 13 else None}
    if transform == "tf_crop_and_resize":
        starts, ends = (d.choices(x, k=2) for x in ((0, 0.1, 0.25, -0.2), (0.6, 0.75, 1, 1.3)))
        named["roi"] = np.array([0] * kept + starts + [1] * kept + ends, F32)
    if modern and (d.flag() or transform == "tf_crop_and_resize"):
        named["sizes"] = shape[:kept] + d.sizes(2, 1, 40)
        named["scales"] = np.zeros(0, F32) if d.opset < 13 else None
        named["keep_aspect_ratio_policy"] = axes and d.pick("stretch", "not_larger", "not_smaller")
    else:
        scales = [x for x in SCALES if x >= 1 or d.name == "Resize"]
        named["scales"] = np.array([1] * kept + d.choices(scales, k=2), F32)
    named["antialias"] = antialias = d.flag() * (mode != "nearest") * d.has("antialias")
    named["exclude_outside"] = d.flag() * (mode == "cubic" or antialias)
    d.set(d.data(shape), mode=mode, coordinate_transformation_mode=transform, axes=axes, **named)


@recipe("GridSample")
def grid_sample(d):
    d.dtype, rank = d.dtype if is_float(d.dtype) else F32, d.pick(2, 2, 2 + (d.opset >= 20))
    mode = d.pick("nearest", "linear", "cubic" if rank == 2 else "linear")
    mode = mode if d.opset >= 20 or mode == "nearest" else "bi" + mode
    shape = d.sizes(2, 1, 2) + d.sizes(rank, 1, 8)
    # These places are exact in every type, so each side rounds the same number to a pixel.
    grid = (d.integers([shape[0], *d.sizes(rank), rank], -100, 100) / 64).astype(d.dtype)
    d.set(d.data(shape), grid, mode=mode)


@recipe("RoiAlign")
def roi_align(d):
    shape, count = d.sizes(2, 1, 3) + d.sizes(2, 8, 16), d.randint(1, 4)
    boxes = np.sort(d.uniform([count, 2, 2], 0, 8), 1).reshape(count, 4)
    named = dict(zip(("output_height", "output_width", "sampling_ratio"), d.sizes(3, 1, 3)))
    named["coordinate_transformation_mode"] = d.pick(None, "half_pixel", "output_half_pixel")
    named |= {"mode": d.pick(None, "avg", "max")} | d.pick({}, {"sampling_ratio": None})
    d.set(d.data(shape), boxes, d.integers([count], 0, shape[0]), **named)


@recipe("MaxRoiPool")
def roi_pool(d):
    shape, count = d.sizes(2, 1, 3) + d.sizes(2, 4, 12), d.randint(1, 4)
    boxes = np.hstack([d.integers([count, 1], 0, shape[0]), d.integers([count, 4], -4, 20)])
    d.set(d.data(shape), boxes.astype(d.dtype), pooled_shape=d.sizes(2, 1, 4))


@recipe("MelWeightMatrix")
def mel_weights(d):
    sizes = d.randint(1, 40), d.pick(16, 400, 512), d.pick(8000, 16000, 22050)
    edges = d.pick(0, 20, 125.5), d.pick(3000, 3800, sizes[2] / 2)
    d.set(*[np.array(x, d.dtype) for x in sizes], *[np.array(x, F32) for x in edges])


@recipe("TfIdfVectorizer")
def tf_idf(d):
    pools = [d.sample(list(np.ndindex(*[3] * size)), d.randint(size == 2, 3)) for size in (1, 2, 3)]
    tokens, count = [np.ravel(pool).tolist() for pool in pools], sum(map(len, pools))
    d.set(
        d.integers(d.sizes(d.flag()) + d.sizes(1, 1, 12), 0, 4, d.dtype),
        mode=d.pick("TF", "IDF", "TFIDF"),
        min_gram_length=d.randint(1, 2),
        max_gram_length=d.randint(2, 3),
        max_skip_count=d.pick(0, 1, 20),
        ngram_counts=[0, len(tokens[0]), len(tokens[0] + tokens[1])],
        ngram_indexes=d.sample(range(count), count),
        pool_int64s=tokens[0] + tokens[1] + tokens[2],
        weights=d.maybe(d.uniform([count], 0, 2, F32).tolist()),
    )


# Sequence models


@recipe("RNN GRU LSTM")
def recurrent(d):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[d.name]
    direction = d.pick(None, "forward", "reverse", "bidirectional")
    (steps, batch, width, hidden), ways = d.sizes(4), 1 + (direction == "bidirectional")
    layout, rows = d.has("layout") and d.random() < 0.2, gates * hidden
    named = {"hidden_size": hidden, "direction": direction, "layout": int(layout)}
    state = [batch, ways, hidden] if layout else [ways, batch, hidden]
    if layout:
        # ONNX Runtime refuses this layout, and ONNX's reference has none of the options.
        named |= {"clip": None, "input_forget": None, "direction": None}
        ways, state = 1, [batch, 1, hidden]
    else:
        named["sequence_lens"] = d.maybe(d.integers([batch], 1, steps + 1, "i4"))
        named["P"] = d.maybe(d.data([ways, 3 * hidden]))
        names = ("Sigmoid", "Tanh", "Softsign", "HardSigmoid", "ScaledTanh")
        if chosen := d.maybe(d.choices(names, k=ways * functions)):
            count = sum(name in names[3:] for name in chosen)
            for name in ("activation_alpha", "activation_beta"):
                named[name] = d.choices((0.25, 0.5, 0.75), k=count) or None
        named["activations"] = chosen
    named |= {name: d.maybe(d.data(state)) for name in ("initial_h", "initial_c")}
    x = d.data([batch, steps, width] if layout else [steps, batch, width])
    weights = [d.data([ways, *rest], spread=0.5) for rest in ([rows, width], [rows, hidden])]
    d.set(x, *weights, d.maybe(d.data([ways, 2 * rows])), outputs=len(d.schema.outputs), **named)


@recipe("Attention")
def attention(d):
    batch, shared, queries, keys, width, value_width = d.sizes(6, 1, 4)
    heads, past, packed = shared * d.pick(1, 2), d.pick(0, 0, 3), d.flag()
    shapes = (heads, queries, width), (shared, keys, width), (shared, keys, value_width)
    inputs = [d.data([batch, n, h * w] if packed else [batch, h, n, w]) for h, n, w in shapes]
    mask = d.data(
        [*d.pick([], [batch, 1], [batch, heads]), queries, past + keys], d.pick(None, bool)
    )
    mask[..., 0] = 1
    inputs += [d.maybe(mask), *[d.data([batch, shared, past, w]) for *_, w in shapes[1:] if past]]
    named = {"q_num_heads": heads, "kv_num_heads": shared} if packed else {}
    named |= {name: d.maybe(d.randint(0, 4)) for name in ("left_window_size", "right_window_size")}
    d.set(*inputs, softmax_precision=d.maybe(1), outputs=d.pick(3, 4) if past else 1, **named)


@recipe("LinearAttention")
def linear_attention(d):
    batch, steps, heads, width, value_width = d.sizes(5, 1, 3)
    rule, more = d.pick("linear", "gated", "delta", "gated_delta"), heads * d.pick(1, 2)
    named = {"q_num_heads": more, "kv_num_heads": heads, "update_rule": rule, "outputs": 2}
    if d.has("v_num_heads") and d.flag():
        named |= {"q_num_heads": heads, "v_num_heads": more}
    states = named.get("v_num_heads", heads)
    widths = named["q_num_heads"] * width, heads * width, states * value_width
    past = d.maybe(d.data([batch, states, width, value_width]))
    decay = d.uniform([batch, steps, states * d.pick(1, width)], -1, 0) if "gated" in rule else None
    rate = d.uniform([batch, steps, d.pick(1, states)], 0, 1) if "delta" in rule else None
    d.set(*[d.data([batch, steps, n], spread=0.5) for n in widths], past, decay, rate, **named)


@recipe("RotaryEmbedding")
def rotary_embedding(d):
    (batch, heads, steps, half), packed = d.sizes(4), d.flag()
    turned = d.maybe(d.randint(1, half))
    x = d.data([batch, steps, heads * 2 * half] if packed else [batch, heads, steps, 2 * half])
    places = d.maybe(d.integers([batch, steps], 0, 9))
    table = [*([batch, steps] if places is None else [9]), turned or half]
    named = {"num_heads": heads if packed else None, "rotary_embedding_dim": turned and 2 * turned}
    d.set(x, d.data(table), d.data(table), places, **named)


# Quantized operators


def scale_and_zero(d, dtype, shape=()):
    return d.uniform(shape, 0.02, 0.1, F32), d.stored(shape, dtype)


def quantized(d, shape, dtype):
    return d.stored(shape, dtype), *scale_and_zero(d, dtype)


@recipe("QuantizeLinear DequantizeLinear")
@recipe("QuantizeLinear DequantizeLinear", prefix="com.microsoft.")
def quantize(d):
    axis = d.axis(len(shape := d.shape(2)))
    storage = dtype_of(d.pick("INT8", "UINT8", *["INT16", "UINT16"] * (d.opset >= 21)))
    block = d.pick(0, 0, 2, 3) * d.has("block_size")
    per_axis = [shape[axis]] * d.flag() * (d.opset >= 13)
    grid = resized(shape, axis, math.ceil(shape[axis] / block)) if block else per_axis
    (scale, zero), named = scale_and_zero(d, storage, grid), {"block_size": block or None}
    if "Dequantize" in d.name:
        x, result = d.stored(shape, storage), F32
    else:
        x, result = d.data(shape, F32, spread=5), storage
        named["precision"] = d.maybe(code_of(F32)) if d.schema else None
    typed = d.has("output_dtype") and d.flag()
    named["output_dtype"] = code_of(result) if typed else None
    d.set(x, scale, d.maybe(zero) if typed else zero, axis=axis, **named)


@recipe("ConvInteger QLinearConv")
def quantized_conv(d):
    x, w, window = convolved(d)
    (x, x_scale, x_zero), storage = quantized(d, x, d.dtype), d.pick(d.dtype, "i1")
    weights, w_scale, w_zero = quantized(d, w, storage)
    if d.name == "ConvInteger":
        d.set(x, weights, d.maybe(x_zero), d.maybe(w_zero), **window)
    else:
        w_scale, bias = d.pick(w_scale, d.uniform(w[:1], 0.02, 0.1, F32)), d.data(w[:1], "i4") * 99
        result = np.array(d.pick(0.7, 3), F32), x_zero
        d.set(x, x_scale, x_zero, weights, w_scale, w_zero, *result, d.maybe(bias), **window)


def microsoft(kinds):
    return recipe(kinds, prefix="com.microsoft.")


@microsoft("QLinearLeakyRelu QLinearSoftmax QLinearGlobalAveragePool QLinearAveragePool")
def quantized_unary(d):
    (lengths, window), storage, last = windows(d), d.pick("i1", "u1"), d.flag()
    shape = [2, *lengths, 3] if last else [2, 3, *lengths]
    scale, zero = scale_and_zero(d, storage)
    if "Softmax" in d.name:
        scale, zero = np.array(1 / 256, F32), np.array(np.iinfo(storage).min, storage)
        named = {"axis": d.axis(len(shape)), "opset": d.pick(11, 13)}
    elif "Relu" in d.name:
        named = {"alpha": d.maybe(0.2)}
    elif "Global" in d.name:
        named = {"channels_last": last}
    else:
        named = {
            "channels_last": last,
            "count_include_pad": d.flag(),
            "ceil_mode": d.flag(),
            **window,
        }
    d.set(*quantized(d, shape, storage), scale, zero, **named)


@microsoft("QLinearConcat")
def quantized_concat(d):
    axis, storage = d.axis(len(shape := d.shape())), d.pick("i1", "u1")
    parts = [x for n in d.sizes(2) for x in quantized(d, resized(shape, axis, n), storage)]
    d.set(*scale_and_zero(d, storage), *parts, axis=axis)


@microsoft("QGemm")
def quantized_gemm(d):
    (m, k, n), flip_a, flip_b, storage = d.sizes(3, 1, 9), d.flag(), d.flag(), d.pick("i1", "u1")
    a = quantized(d, (k, m) if flip_a else (m, k), storage)
    b = d.stored((n, k) if flip_b else (k, n), "i1"), *scale_and_zero(d, "i1", d.pick([], [n]))
    result = d.pick((), (np.array(0.7, F32), a[2]))
    named = {"alpha": d.maybe(0.5), "transA": flip_a, "transB": flip_b}
    d.set(*a, *b, d.maybe(d.data([n], "i4") * 99), *result, **named)


@microsoft("MatMulNBits")
def packed_matmul(d):
    k, n, bits, block = d.randint(1, 80), d.randint(1, 9), d.pick(2, 4, 8), d.pick(16, 32)
    count = math.ceil(k / block)
    packed = d.stored([n, count, block * bits // 8], "u1")
    # With these scales the weights are exact in every float type.
    scales = (0.5 ** d.integers([n, count], 3, 8)).astype(d.dtype)
    zeros = d.maybe(d.stored([n, math.ceil(count * bits / 8)], "u1"))
    inputs = d.data([*d.shape(1, 2), k]), packed, scales, zeros, None, d.maybe(d.data([n]))
    d.set(*inputs, K=k, N=n, bits=bits, block_size=block, accuracy_level=d.pick(0, 1))


@microsoft("GatherBlockQuantized")
def packed_gather(d):
    rows, bits, block, count = d.randint(1, 9), d.pick(2, 4, 8), d.pick(16, 32), d.randint(1, 3)
    outer = [rows, *d.pick([], [], [2])]
    data = d.stored([*outer, count * block * bits // 8], "u1")
    scales = (0.5 ** d.integers([*outer, count], 3, 8)).astype(d.dtype)
    zeros = d.maybe(d.stored([*outer, math.ceil(count * bits / 8)], "u1"))
    inputs = data, d.integers(d.shape(1, 2), -rows - 1, rows + 1), scales, zeros
    d.set(*inputs, bits=bits, block_size=block, gather_axis=0, quantize_axis=len(outer))


# Subgraphs and sequences


def graph(text):
    return onnx.parser.parse_graph(text)


@recipe("If")
def branch(d):
    d.dtype, shape = F32, d.shape()
    d.before = [helper.make_node("Identity", ["x0"], ["condition"])]
    yes, no = (
        graph(f"g () => (float{shape} {kind}_) {{ {kind}_ = {kind}(x1, x2) }}")
        for kind in d.sample(("Add", "Mul", "Sub"), 2)
    )
    d.set(d.data((), bool), d.data(shape), d.data(shape), then_branch=yes, else_branch=no)


@recipe("Loop")
def loop(d):
    d.dtype, shape, stacks = F32, d.shape(), d.flag()
    body = graph(f"""g (int64 i, bool c, float{shape} s)
        => (bool d, float{shape} t {f", float{shape} row" * stacks})
        {{ d = Identity(c)  n = Cast<to = 1>(i)  t = Sub(n, s)  row = Neg(s) }}""")
    going = d.maybe(np.array(d.random() < 0.8))
    d.set(i64(d.randint(0, 5)), going, d.data(shape), body=body, outputs=1 + stacks)


@recipe("Scan")
def scan(d):
    d.dtype, shape, steps = F32, d.shape(1, 2), d.randint(1, 5)
    row = f"float{shape}"
    body = graph(f"""g ({row} s, {row} a, {row} b) => ({row} t, {row} u)
        {{ t = Sub(a, s)  u = Mul(t, b) }}""")
    axes = d.maybe([d.axis(len(shape) + 1) for _ in range(2)])
    tables = [np.moveaxis(d.data([steps, *shape]), 0, axis).copy() for axis in axes or (0, 0)]
    named = {
        "scan_input_axes": axes,
        "scan_input_directions": d.maybe([d.flag(), d.flag()]),
        "scan_output_axes": d.maybe([d.axis(len(shape) + 1)]),
        "scan_output_directions": d.maybe([d.flag()]),
    }
    d.set(d.data(shape), *tables, body=body, num_scan_inputs=2, outputs=2, **named)


@recipe("ConcatFromSequence SequenceMap")
def from_sequence(d):
    shape, new = d.shape(), d.flag()
    d.before = [helper.make_node("SequenceConstruct", ["x0", "x1"], ["items"])]
    if d.name == "SequenceMap":
        d.dtype, d.after = F32, [helper.make_node("ConcatFromSequence", ["y0"], ["z"], axis=0)]
    body = graph(f"g (float{shape} a) => (float{shape} b) {{ b = Neg(a) }}")
    d.set(d.data(shape), d.data(shape), axis=d.axis(len(shape) + new), new_axis=new, body=body)


@recipe("SplitToSequence")
def to_sequence(d):
    axis, parts = d.axis(len(shape := d.shape())), d.sizes(2)
    last = helper.make_node("Constant", [], ["last"], value=numpy_helper.from_array(i64(-1)))
    d.after = [last, helper.make_node("SequenceAt", ["y0", "last"], ["z"])]
    d.set(d.data(resized(shape, axis, sum(parts))), split=d.pick(None, parts, parts[0]), axis=axis)


@recipe("SequenceEmpty")
def empty_sequence(d):
    d.after = [helper.make_node("SequenceLength", ["y0"], ["z"])]
    d.set(dtype=d.maybe(code_of(d.pick("f4", "i8"))))


@recipe("Optional")
def optional(d):
    d.after = [helper.make_node("OptionalHasElement", ["y0"], ["z"])]
    x, type_ = d.maybe(d.data([2])), helper.make_tensor_type_proto(code_of(d.dtype), [2])
    d.set(x, type=type_ if x is None else None)
