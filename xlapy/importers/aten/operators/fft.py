"""Fourier transforms. The spectrum of a real signal is halved along the last axis listed."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xlapy.importers.aten.registry import aten
from xlapy.importers.tracing.tensor import Tensor
from xlapy.ir import ops


def _along(x: Tensor, axis: int, kind: str, length: int) -> Tensor:
    return x.move_axis(axis, -1).op(ops.Fft(kind, (int(length),))).move_axis(-1, axis)


def _along_each(x: Tensor, axes: Sequence[int], kind: str) -> Tensor:
    for axis in axes:
        x = _along(x, axis, kind, x.shape[axis])
    return x


def _normalized(y: Tensor, lengths: Sequence[int], normalization: int, forward: bool) -> Tensor:
    """Modes 0, 1 and 2 divide by 1, the root of the size, and the size, as our inverses have."""
    factor: float = math.prod(map(int, lengths)) ** (int(not forward) - normalization / 2)
    if factor == 1:
        return y
    if y.element.is_complex:
        return (y.real() * factor).apply(ops.Complex(), y.imag() * factor)
    return y * factor


@aten("_fft_c2c")
def complex_to_complex(x: Tensor, dim: Sequence[int], normalization: int, forward: bool) -> Tensor:
    y = _along_each(x, dim, "FFT" if forward else "IFFT")
    return _normalized(y, [x.shape[axis] for axis in dim], normalization, forward)


@aten("_fft_r2c")
def real_to_complex(x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    x, (*others, last) = x.widened(), dim
    if not onesided:
        return complex_to_complex(x.apply(ops.Complex(), 0), dim, normalization, forward=True)
    y = _along_each(_along(x, last, "RFFT", x.shape[last]), others, "FFT")
    return _normalized(y, [x.shape[axis] for axis in dim], normalization, forward=True)


@aten("_fft_c2r")
def complex_to_real(x: Tensor, dim: Sequence[int], normalization: int, length: int) -> Tensor:
    *others, last = dim
    y = _along(
        _along_each(x.slice(last, 0, length // 2 + 1), others, "IFFT"), last, "IRFFT", length
    )
    return _normalized(y, [y.shape[axis] for axis in dim], normalization, forward=False)
