"""Small programs that between them take every path of every schedule, tile edges included."""

import itertools

import numpy as np

from xlapy.ir import BOOL, F32, F64, I8, I32, U8, Builder, TensorType, ops

CASES = {}


def case(name, *shapes, element=F32):
    def register(body):
        types = [s if isinstance(s, TensorType) else TensorType(s, element) for s in shapes]
        CASES[name] = lambda: Builder.trace(types, body, "main")

    return register


def inputs_for(function, seed=0):
    """Small whole numbers, so that every order of summing gives the same bits."""
    rng = np.random.default_rng(seed)
    return [
        np.asarray(rng.integers(-3, 4, p.shape)).astype(p.type.dtype) for p in function.parameters
    ]


def _along_rows(b, per_row, shape):
    return b.broadcast_in_dim(per_row, shape, range(len(shape) - 1))


for shape in [(), (1,), (15,), (33,), (7, 65), (3, 5, 130), (300001,), (515, 259)]:
    case(f"chain{shape}", shape, shape)(lambda b, x, y: b.maximum(b.multiply(b.add(x, y), x), 0))

for shape in [(2, 3), (17, 33), (64, 64), (259, 515), (3, 70, 45)]:
    for element in (F32, F64, U8):
        case(
            f"transpose{shape}{element}",
            shape,
            (*shape[:-2], shape[-1], shape[-2]),
            element=element,
        )(
            lambda b, x, y: b.add(
                b.transpose(x, np.arange(x.type.rank)[[*range(x.type.rank - 2), -1, -2]]), y
            )
        )

for shape, axes in [
    ((5, 3), 1),
    ((70, 131), 1),
    ((70, 131), 0),
    ((1027, 1100), 0),
    ((3, 40, 200), 1),
    ((9, 50, 7), (0, 2)),
    ((200003,), 0),
    ((1000, 2), 0),
    ((100003, 3), 0),
    ((515, 1027), (0, 1)),
    ((3, 70001), 1),
    ((4, 0), 1),
]:
    case(f"sum{shape}{axes}", shape)(lambda b, x, axes=axes: b.add(b.reduce_sum(x, axes), 1))
    case(f"max{shape}{axes}", shape, element=I32)(lambda b, x, axes=axes: b.reduce_max(x, axes))

case("any", (37, 100), element=BOOL)(lambda b, x: b.reduce(ops.And(), x, True, 1))


def _centred(b, x):
    shifted = b.subtract(x, _along_rows(b, b.reduce_max(x, -1), x.shape))
    squares = b.multiply(shifted, shifted)
    return b.add(squares, _along_rows(b, b.reduce_sum(squares, -1), x.shape))


for shape in [(1, 768), (67, 131), (2, 3, 5), (40, 4100)]:
    case(f"rows{shape}", shape)(_centred)


def _pick_greater(b, best, best_at, value, at):
    tie = b.and_(b.compare("EQ", value, best), b.compare("LT", at, best_at))
    better = b.or_(b.compare("GT", value, best), tie)
    return b.select(better, value, best), b.select(better, at, best_at)


def _argmax(b, x, axis):
    body = Builder.trace([TensorType((), F32), TensorType((), I32)] * 2, _pick_greater)
    starts = b.constant(-np.inf, F32), b.constant(0, I32)
    return b.apply_all(ops.Reduce((axis,), body), x, b.iota(x.shape, I32, axis), *starts)


for shape, axis in [((3, 1000), 1), ((50, 301), 0), ((1, 50257), 1)]:
    case(f"argmax{shape}", shape)(lambda b, x, axis=axis: _argmax(b, x, axis))


def _dense(b, x, w, bias):
    product = b.matmul(x, w)
    return b.maximum(b.add(product, b.broadcast_to(bias, product.shape)), 0)


for m, k, n in [
    (1, 300, 259),
    (2, 3, 4),
    (8, 128, 128),
    (67, 129, 131),
    (256, 64, 10),
    (130, 4099, 70),
    (300, 40, 1),
    (259, 260, 261),
]:
    case(f"dense{m}x{k}x{n}", (m, k), (k, n), (n,))(_dense)
for element in (F64, I32, I8, BOOL):
    case(f"matmul{element}", (35, 50), (50, 70), element=element)(Builder.matmul)
case("batched", (3, 40, 33), (3, 33, 50))(Builder.matmul)
case("rhs_transposed", (2, 45, 70), (2, 100, 70))(
    lambda b, x, y: b.apply(ops.DotGeneral((0,), (0,), (2,), (2,), F32), x, y)
)
case("lhs_transposed", (70, 45), (70, 100))(
    lambda b, x, y: b.apply(ops.DotGeneral((), (), (0,), (0,), F32), x, y)
)
case("two_depths", (5, 19, 6), (6, 5, 37))(
    lambda b, x, y: b.apply(ops.DotGeneral((), (), (0, 2), (1, 0), F32), x, y)
)
case("reshaped_epilogue", (24, 16), (16, 48), (4, 6, 3, 16))(
    lambda b, x, w, y: b.add(b.reshape(b.matmul(x, w), y.shape), y)
)

_NHWC = (0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)
_NCHW = ((0, 1, 2, 3),) * 3
for name, image, weights, layout, stride, dilation, groups in [
    ("plain", (2, 9, 11, 32), (3, 3, 32, 40), _NHWC, 1, 1, 1),
    ("few_channels", (1, 20, 19, 3), (5, 5, 3, 16), _NHWC, 2, 1, 1),
    ("transposed", (1, 5, 6, 4), (3, 3, 4, 5), _NHWC, 1, 2, 1),
    ("grouped", (2, 8, 8, 12), (3, 3, 4, 24), _NHWC, 1, 1, 3),
    ("depthwise", (2, 9, 10, 70), (3, 3, 1, 70), _NHWC, 1, 1, 70),
    ("channels_first", (2, 5, 12, 13), (7, 5, 3, 3), _NCHW, 1, 1, 1),
]:
    op = ops.Convolution(
        (stride,) * 2, (1, 2), (1, 0), (dilation,) * 2, (1, 1), (0, 0), *layout, groups, 1, F32
    )
    case(f"convolution_{name}", image, weights)(
        lambda b, x, w, op=op: b.maximum(b.apply(op, x, w), 0)
    )

_SCALARS = [TensorType((), F32)] * 2
_POOL = ops.ReduceWindow(
    (1, 3, 3, 1),
    (1, 2, 2, 1),
    (1,) * 4,
    (1,) * 4,
    (0, 1, 1, 0),
    (0, 1, 1, 0),
    Builder.trace(_SCALARS, Builder.maximum),
)
case("pool", (2, 9, 9, 21))(lambda b, x: b.apply(_POOL, x, b.constant(-np.inf, F32)))
_SUM = Builder.trace([TensorType((), F64)] * 2, Builder.add)
_MOSTLY_PADDING = ops.ReduceWindow((4, 2), (2, 1), (1, 1), (1, 2), (2, 2), (2, 1), _SUM)
case("half_empty_masks_f64", (3, 4), element=F64)(
    lambda b, x: b.apply(_MOSTLY_PADDING, x, b.constant(0, F64))
)
case("half_full_masks", (2, 4111), element=I32)(lambda b, x: b.reduce(ops.Add(), x, 0, ()))
case("pad", (9, 40))(lambda b, x: b.pad(b.negate(x), 7, (-1, 3), (2, -5), (1, 0)))
case("reverse", (9, 40))(
    lambda b, x: b.apply(ops.Reverse((1,)), b.slice(x, (1, 2), (9, 39), (3, 2)))
)
case("concatenate", (9, 40), (9, 3))(lambda b, x, y: b.concatenate([x, b.negate(y), x], 1))
case("take", (3, 70), TensorType((50,), I32))(lambda b, x, i: b.apply(ops.Take(), x, i))
case("take_scalars", (3, 1), TensorType((50,), I32))(lambda b, x, i: b.apply(ops.Take(), x, i))
for width in (1, 70):
    case(f"put{width}", (3, width), TensorType((50,), I32), (50, width))(
        lambda b, x, i, rows: b.apply(ops.Put("add"), x, i, rows)
    )
case("update", (9, 70), (2, 40), TensorType((), I32))(
    lambda b, x, u, i: b.apply(ops.DynamicUpdateSlice(), x, b.negate(u), i, b.abs(i))
)

# Large enough for the grid's wide accesses, big tiles and two-stage sums.
case("large_chain", (512, 512), (512,))(lambda b, x, y: b.add(x, b.broadcast_to(y, x.shape)))
case("large_dense", (1540, 20), (20, 1412), (1412,))(_dense)
case("medium_dense", (770, 33), (33, 701), (701,))(_dense)
case("deep_matvec", (2, 4099), (4099, 64), (64,))(_dense)
case("long_dot", (70001,), (70001,))(Builder.matmul)
case("rows_in_registers", (40, 1024))(_centred)


def _weights(build, *shape):
    return build.constant(np.random.default_rng(1).integers(-3, 4, shape), F32)


for m, k, n in [
    (1, 70, 259),
    (5, 64, 64),
    (50, 40, 1100),
    (300, 129, 20),
    (13, 4099, 70),
    (40, 600, 2),
]:
    case(f"packed{m}x{k}x{n}", (m, k))(lambda b, x, k=k, n=n: b.matmul(x, _weights(b, k, n)))
case("packed_transposed", (2, 9, 70))(
    lambda b, x: b.apply(ops.DotGeneral((), (), (2,), (1,), F32), x, _weights(b, 131, 70))
)
case("wide_skinny", (3, 70), (70, 9001))(Builder.matmul)
case("far_transpose", (1031, 700))(lambda b, x: b.transpose(x, (1, 0)))
case("skinny", (4, 700), (700, 515), (515,))(_dense)


def _residual_block(b, x, skip):
    """Channels first, as ONNX has it, with ops between the convolutions that must follow suit."""

    def convolve(image, features, groups=1):
        op = ops.Convolution((1, 1), (1, 1), (1, 1), (1, 1), (1, 1), (0, 0), *_NCHW, groups, 1, F32)
        return b.apply(op, image, _weights(b, features, image.shape[1] // groups, 3, 3))

    y = b.add(b.minimum(b.maximum(convolve(x, 260), 0), 3), skip)
    y = b.minimum(b.maximum(convolve(b.pad(y, 1, (0, 0, 1, 0), (0, 0, 0, 2)), 260, 260), -3), 3)
    y = convolve(b.concatenate([y, b.slice_axis(y, 1, 3, 9)], 1), 70)
    return b.reduce_sum(y, (2, 3)), b.reduce_max(y, 0), b.transpose(y, (2, 0, 3, 1)), y


case("residual_block", (2, 3, 5, 6), (2, 260, 5, 6))(_residual_block)


def _int8_product(b, op, x, *shape):
    """With every byte value, so that a saturating or wrongly signed instruction shows."""
    weights = b.constant(np.random.default_rng(1).integers(-128, 128, shape), I8)
    return b.add(b.apply(op, b.multiply(x, 43), weights), 1)


for element, (m, k, n) in itertools.product(
    (I8, U8), [(1, 64, 70), (29, 131, 200), (7, 8, 5), (9, 8400, 64)]
):
    case(f"bytes{m}x{k}x{n}{element}", (m, k), element=element)(
        lambda b, x, k=k, n=n: _int8_product(b, ops.DotGeneral((), (), (1,), (0,), I32), x, k, n)
    )
for depth, groups in [(3, 1), (32, 1), (40, 40)]:
    op = ops.Convolution((2, 1), (1, 1), (1, 1), (1, 1), (1, 1), (0, 0), *_NCHW, groups, 1, I32)
    case(f"bytes_convolution{depth}", (2, depth, 9, 8), element=I8)(
        lambda b, x, op=op: _int8_product(b, op, x, 40, x.shape[1] // op.feature_group_count, 3, 3)
    )
