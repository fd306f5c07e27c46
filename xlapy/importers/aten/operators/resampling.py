"""Resizing, one axis at a time, by tables of positions and weights.

The tables repeat PyTorch's arithmetic step by step, since its rounding decides which pixel is read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from attrs import evolve, frozen

from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.indexing import put
from xlapy.importers.tracing.interpolation import cubic, cubic_weights
from xlapy.importers.tracing.tensor import Tensor, stack, where
from xlapy.ir import F32, F64, I32, ops
from xlapy.ir.sizes import example, is_same, maximum

#: Up to this height plus width, eager ignores a scale that keeps or doubles the size of an image.
_SMALL_IMAGE = 128
#: So many taps are added up one by one. More are an axis to reduce.
_FEW_TAPS = 4


@frozen
class _Stretch:
    #: A number in the type that places are worked out in.
    like: Tensor
    length: int
    size: int
    scale: float | None
    align_corners: bool

    @property
    def ratio(self) -> tuple[int, int]:
        if self.align_corners:
            return (self.length - 1) * (self.size > 1), maximum(self.size - 1, 1)
        return self.length, self.size

    @property
    def step(self) -> Tensor:
        """How far apart on the input two neighbours of the result lie."""
        if self.scale and not self.align_corners:
            return self.like.like(1 / self.scale)
        return Tensor.__truediv__(*map(self.like.like, self.ratio))

    @property
    def index(self) -> Tensor:
        return self.like.iota(self.size, self.like.element)

    def places(self) -> Tensor:
        index = self.index
        return index * self.step if self.align_corners else (index + 0.5) * self.step - 0.5

    def split(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """The pixel before each place, and how far past it the place lies."""
        below = places.floor().minimum(self.length - 1)
        return below.to(I32), (places - below).clip(0, 1)

    @property
    def repeats(self) -> int:
        """How many times longer the axis gets, if that is always one whole number. Else 0."""
        times = example(self.size) // max(example(self.length), 1)
        is_whole = is_same(self.size, self.length * times) and self.scale in (None, times)
        return times if is_whole else 0


#: For each tap, the position that each element of the result reads, and its weight.
_Table: TypeAlias = "tuple[Tensor, Tensor | None]"
_Mode: TypeAlias = Callable[[_Stretch], _Table]


def _nearest(stretch: _Stretch, offset: float = 0) -> _Table:
    return stretch.split((stretch.index + offset) * stretch.step)[0].unsqueeze(0), None


def _nearest_exact(stretch: _Stretch) -> _Table:
    return _nearest(stretch, 0.5)


def _linear(stretch: _Stretch) -> _Table:
    below, t = stretch.split(stretch.places().maximum(0))
    return stack([below, below + 1], 0), stack([1 - t, t], 0)


def _cubic(stretch: _Stretch) -> _Table:
    below, t = stretch.split(stretch.places())
    return below + (below.iota(4) - 1).unsqueeze(1), stack(cubic_weights(t), 0)


def _antialiased(kernel: Callable[[Tensor], Tensor], reach: int, stretch: _Stretch) -> _Table:
    """In shrinking, the kernel is widened so that every pixel counts."""
    above, below = stretch.ratio
    if stretch.scale and not stretch.align_corners:
        count = int(2 * reach / stretch.scale)
    else:
        count = int(2 * reach * above // below)
    widening, centre = stretch.step.maximum(1), (stretch.index + 0.5) * stretch.step
    first = (centre - widening * reach + 0.5).to(I32).maximum(0)
    end = (centre + widening * reach + 0.5).to(I32).minimum(stretch.length)
    taps = first + first.iota(max(count, 2 * reach) + 1).unsqueeze(1)
    distance = abs((taps.to(centre.element) - centre + 0.5) * (1 / widening))
    weights = where(taps < end, kernel(distance), 0)
    total = weights.sum([0])
    return taps.minimum(end - 1), weights / where(total.equals(0), 1, total)


def _lanczos(distance: Tensor) -> Tensor:
    angle = distance * math.pi
    waves = angle.apply(ops.Sine()) * (angle / 3).apply(ops.Sine()) * 3 / (angle * angle)
    return where(distance.equals(0), 1, where(distance < 3, waves, 0))


_NEAREST = (_nearest, _nearest_exact)
_MODES: dict[str, _Mode] = {
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _nearest_exact for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _linear),
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, lambda x: (1 - x).maximum(0), 1),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, lambda x: cubic(x, -0.5), 2),
    "_upsample_lanczos2d_aa": functools.partial(_antialiased, _lanczos, 3),
}


def _stretches(
    mode: _Mode,
    like: Tensor,
    lengths: Sequence[int],
    sizes: Sequence[int],
    settings: Sequence[Any],
    is_gradient: bool,
) -> dict[int, _Stretch]:
    """By axis, the last first. Eager's kernels differ in which scales they pass over."""
    align_corners, *scales = (False, *settings) if mode in _NEAREST else settings
    found = {}
    for axis, (length, size, scale) in enumerate(zip(lengths, sizes, scales), 2):
        stretch = _Stretch(like, length, size, scale, align_corners)
        if scale and not float(scale).is_integer():
            if mode is _nearest:
                snaps = is_gradient or (len(sizes) == 2 and sum(sizes) <= _SMALL_IMAGE)
                is_ignored = snaps and size in (length, 2 * length)
            elif mode is _cubic:
                is_ignored = is_gradient and list(sizes) == list(lengths)
            else:
                snaps = mode is _linear or not (is_gradient or mode is _nearest_exact)
                is_ignored = snaps and size == length
            stretch = evolve(stretch, scale=None) if is_ignored else stretch
        if stretch.repeats != 1:
            found[axis] = stretch
    return dict(reversed(found.items()))


def _fixed(table: Tensor) -> Tensor:
    """Worked out now if it can be, so that the device needs none of the arithmetic."""
    known = table.build.frame.constant(table.value)
    return table if known is None else table.like(known)


def _table(mode: _Mode, stretch: _Stretch) -> _Table:
    taps, weights = mode(stretch)
    return _fixed(taps.clip(0, stretch.length - 1)), None if weights is None else _fixed(weights)


def _blend(x: Tensor, axis: int, taps: Tensor, weights: Tensor) -> Tensor:
    if taps.shape[0] > _FEW_TAPS:
        table = weights.reshape((*weights.shape, *[1] * (x.rank - 1 - axis)))
        return (x.take(axis, taps) * table).sum([axis], keep=False)
    terms = [
        x.take(axis, taps.at(0, tap)) * weights.at(0, tap).along(axis, x.rank)
        for tap in range(taps.shape[0])
    ]
    return functools.reduce(Tensor.__add__, terms)


def _blend_bytes(x: Tensor, axis: int, taps: Tensor, weights: Tensor) -> Tensor:
    """In fixed point, with as many bits as let the greatest weight fit an i16."""
    powers = weights.like([2 << bits for bits in range(22)])
    fits = weights.max([0, 1], keep=False) * powers + 0.5 < 1 << 15
    bits = _fixed(fits.to(I32).sum([0], keep=False))
    one = bits.like(1) << bits
    whole = _fixed((weights * one.to(F64)).apply(ops.RoundNearestAfz()).to(I32))
    total = _blend(x.to(I32), axis, taps, whole) + one / 2
    return (total.maximum(0) >> bits).minimum(255).to(x.element)


def _resize(mode: _Mode, x: Tensor, sizes: Sequence[int], *settings: Any, node: Call) -> Tensor:
    is_float = x.element.is_float
    like = x.like(0, F64 if x.element == F64 or not (is_float or mode in _NEAREST) else F32)
    y = x if mode in _NEAREST else x.widened()
    for axis, each in _stretches(mode, like, x.shape[2:], node.shape[2:], settings, False).items():
        if mode in _NEAREST and each.repeats:
            before, after = y.shape[:axis], y.shape[axis + 1 :]
            copies = y.unsqueeze(axis + 1).broadcast_to(
                (*before, each.length, each.repeats, *after)
            )
            y = copies.reshape((*before, each.size, *after))
            continue
        taps, weights = _table(mode, each)
        if weights is None:
            y = y.take(axis, taps.squeeze(0))
        else:
            y = (_blend if is_float else _blend_bytes)(y, axis, taps, weights)
    return y


def _resize_backward(
    mode: _Mode, gradient: Tensor, sizes: Sequence[int], shape: Sequence[int], *settings: Any
) -> Tensor:
    y = gradient.widened()
    for axis, each in _stretches(mode, y.like(0), shape[2:], y.shape[2:], settings, True).items():
        before, after = y.shape[:axis], y.shape[axis + 1 :]
        if mode in _NEAREST and each.repeats:
            y = y.reshape((*before, each.length, each.repeats, *after)).sum([axis + 1], keep=False)
            continue
        (taps, weights), shares = _table(mode, each), y.unsqueeze(axis)
        if weights is not None:
            shares *= weights.reshape((*weights.shape, *[1] * len(after)))
        blank = y.like(0).broadcast_to((*before, each.length, *after))
        y = put(blank, axis, taps, shares, ops.Add())
    return y


for _name, _mode in _MODES.items():
    aten(f"{_name}.default")(functools.partial(_resize, _mode))
    aten(f"{_name}_backward")(functools.partial(_resize_backward, _mode))
