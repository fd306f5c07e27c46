"""Convolutions, pools and resizing."""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.importers.tensorflow.graphs import Step
from xlapy.importers.tensorflow.rules.registry import rule
from xlapy.importers.tensorflow.rules.shapes import read_shape
from xlapy.importers.tracing.tensor import Tensor, require
from xlapy.importers.tracing.windows import fold_windows
from xlapy.ir import F32, I32, extremes, ops
from xlapy.ir.sizes import maximum


def _layout(step: Step) -> list[int]:
    """Where the batch, the channels and each spatial axis lie."""
    letters = step["data_format"]
    return [0, letters.index("C"), *[at for at, each in enumerate(letters) if each not in "NC"]]


def _padding(step: Step, shape: Sequence[int], spans: Sequence[int]) -> list[tuple[int, int]]:
    """Before and after each axis, for windows that reach so far along it."""
    pairs, given = [], step["explicit_paddings"] if step["padding"] == "EXPLICIT" else None
    for axis, (size, span, stride) in enumerate(zip(shape, spans, step["strides"], strict=True)):
        low, high = given[2 * axis : 2 * axis + 2] if given else (0, 0)
        if step["padding"] == "SAME":
            total = maximum(span - 1 - (size - 1) % stride, 0)
            low, high = total // 2, total - total // 2
        elif span > 1:
            require(low + size + high >= span, f"axis {axis} is shorter than the window")
        pairs.append((low, high))
    return pairs


def _spans(step: Step, kernel: Tensor) -> list[int]:
    sizes = dict(zip(_layout(step)[2:], kernel.shape))
    return [(sizes.get(axis, 1) - 1) * gap + 1 for axis, gap in enumerate(step["dilations"])]


def _convolve(
    step: Step, x: Tensor, kernel: Tensor, padding: Sequence[tuple[int, int]], is_transposed: bool
) -> Tensor:
    layout, count = _layout(step), x.rank - 2
    strides, gaps = ([step[name][axis] for axis in layout[2:]] for name in ("strides", "dilations"))
    low, high = ([padding[axis][side] for axis in layout[2:]] for side in (0, 1))
    moves, spread = ([1] * count, strides) if is_transposed else (strides, [1] * count)
    features = (count, count + 1) if is_transposed else (count + 1, count)
    groups = x.shape[layout[1]] // kernel.shape[features[1]]
    window = moves, low, high, spread, gaps, [is_transposed] * count
    axes = layout, (*features, *range(count)), layout
    return x.op(ops.Convolution(*window, *axes, groups, 1, x.element), kernel)


@rule("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _convolution(step: Step, x: Tensor, kernel: Tensor) -> Tensor:
    if step.op == "DepthwiseConv2dNative":
        require(x.shape[_layout(step)[1]] == kernel.shape[2], "the channels do not fit the kernel")
        kernel = kernel.flatten(2).unsqueeze(2)
    return _convolve(step, x, kernel, _padding(step, x.shape, _spans(step, kernel)), False)


@rule("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def _transposed_convolution(step: Step, shape: Tensor, kernel: Tensor, x: Tensor) -> Tensor | None:
    sizes, spans, (_, channels, *spatial) = read_shape(shape), _spans(step, kernel), _layout(step)
    if len(sizes) != x.rank or sizes[channels] != kernel.shape[-2]:
        return None
    padding = _padding(step, sizes, spans)
    for axis in spatial:
        (low, high), span, stride = padding[axis], spans[axis], step["strides"][axis]
        count = (low + sizes[axis] + high - span) // stride + 1
        require(count == x.shape[axis], f"axis {axis} does not fit the result's shape")
        padding[axis] = span - 1 - low, sizes[axis] + low - 1 - (x.shape[axis] - 1) * stride
    require(sizes[0] == x.shape[0], "the batch does not fit the result's shape")
    return _convolve(step, x, kernel, padding, True)


@rule("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D")
def _pool(step: Step, x: Tensor) -> Tensor:
    low, high = zip(*_padding(step, x.shape, step["ksize"]))
    window = step["ksize"], step["strides"], [1] * x.rank, low, high
    if step.op.startswith("Max"):
        return fold_windows(x, ops.Maximum(), extremes(x.element)[0], *window)
    # The padding does not count.
    wide, moving = x.widened(), [max(pair) > 1 for pair in zip(*window[:2])]
    ones = wide.like(1).broadcast_to([n if moves else 1 for n, moves in zip(x.shape, moving)])
    total, count = (fold_windows(each, ops.Add(), 0, *window) for each in (wide, ones))
    return (total / count).to(x.element)


@rule("ResizeBilinear", "ResizeNearestNeighbor")
def _resize(step: Step, x: Tensor, shape: Tensor) -> Tensor:
    """The places are worked out in f32, as TensorFlow does."""
    corners, half = step["align_corners"], 0.5 * step["half_pixel_centers"]
    for axis, count in zip((2, 1), read_shape(shape)[::-1]):
        size = x.shape[axis]
        require(size > 0 and count > 0, "an image must not be empty")
        scale = x.like(size - corners, F32) / maximum(count - corners, 1)
        places = (x.wrap(x.build.iota((count,), I32)).to(F32) + half) * scale
        if step.op == "ResizeNearestNeighbor":
            x = x.take(axis, (places + 0.5 * corners).floor().to(I32))
        else:
            before = (places - half).floor()
            near, far = (x.take(axis, before.to(I32) + each).to(F32) for each in (0, 1))
            x = near + (far - near) * (places - half - before).along(axis, x.rank)
    return x
