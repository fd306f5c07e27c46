"""Fourier transforms and mel filters. A last axis of size 1 or 2 holds real or complex numbers."""

from __future__ import annotations

from xlapy.importers.onnx.operators.registry import operator
from xlapy.importers.onnx.weights import element_of
from xlapy.importers.tracing.tensor import Tensor, integer, require, stack, where
from xlapy.ir import F64, I32, ops
from xlapy.ir.sizes import maximum

#: Far below the rounding of any sum, but a normal f32.
_ABOVE_ZERO = 2.0**-120


@operator("DFT")
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    along = x.axis(-2 if axis is None else integer(axis))
    require(along < x.rank - 1 and x.shape[-1] in (1, 2), "the last axis must hold 1 or 2 parts")
    given, to_real = x.shape[along], inverse and onesided
    count = integer(length) if length is not None else 2 * (given - 1) if to_real else given
    wide = x.to(F64).pad(along, 0, (count // 2 + 1 if to_real else count) - given)
    wide = wide.pad(-1, 0, 2 - x.shape[-1]).move_axis(along, -2)
    kind = "IRFFT" if to_real else "IFFT" if inverse else "FFT"
    y = wide.at(-1, 0).apply(ops.Complex(), wide.at(-1, 1)).op(ops.Fft(kind, (count,)))
    y = y.slice(-1, 0, count // 2 + 1) if onesided and not inverse else y
    parts = [y] if to_real else [y.apply(ops.Real()), y.apply(ops.Imag())]
    return stack(parts, -1).move_axis(-2, along).to(x.element)


@operator("STFT")
def stft(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    x = x.unsqueeze(-1) if x.rank == 2 else x
    size = integer(length) if length is not None else x.shape[1] if window is None else window.size
    stride = integer(step)
    require(stride > 0, f"frame_step must be at least 1, not {stride}")
    starts = x.iota(maximum((x.shape[1] - size) // stride + 1, 0)) * stride
    frames = x.take(1, starts.unsqueeze(1) + x.iota(size))
    frames = frames if window is None else frames.widened() * window.widened().unsqueeze(-1)
    y = dft(frames, onesided=onesided).to(x.element)
    return y if x.shape[-1] == 2 else _with_phases(y)


def _with_phases(spectra: Tensor) -> Tensor:
    """Move exact zeros off the two points at which an exported atan2 is not the framework's.

    Exporters write it with `imaginary / real` and `imaginary > 0`, and get by on rounding noise.
    Without that, a bin that cancels has the phase NaN, and a negative sum has -pi in place of pi.
    """
    total, is_real = spectra.slice(2, 0, 1).slice(3, 0, 1), spectra.positions(3, I32).equals(0)
    cancels = spectra.slice(3, 0, 1).equals(0) & spectra.slice(3, 1, 2).equals(0) & total.differs(0)
    is_negative_sum = spectra.positions(2, I32).equals(0) & (total < 0)
    return where((is_real & cancels) | (~is_real & is_negative_sum), _ABOVE_ZERO, spectra)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    bands: Tensor, length: Tensor, rate: Tensor, low: Tensor, high: Tensor, *, output_datatype: int
) -> Tensor:
    """Triangles whose corners are evenly spaced in mels, and then rounded down to whole bins."""
    count, points = integer(bands), integer(length)
    require(min(count, points) >= 0, "num_mel_bins and dft_length must not be negative")
    rate, low, high = (each.to(F64).reshape(()) for each in (rate, low, high))

    def bin_of(hertz: Tensor) -> Tensor:
        return (hertz * (points + 1) / rate).floor()

    for edge in (low, high):
        is_inside = (bin_of(edge) >= 0) & (bin_of(edge) <= points // 2)
        is_inside.check("an edge must be from 0 to half the sample rate", edge)
    # Mels are proportional to log(1 + hertz / 700).
    first, last = (low / 700).log1p(), (high / 700).log1p()
    steps = rate.iota(count + 2, F64)
    hertz = (first + steps * ((last - first) / (count + 2))).apply(ops.Expm1()) * 700
    corners = bin_of(where(steps.equals(0), low, hertz))
    left, peak, right = (corners.slice(0, at, at + count) for at in range(3))
    bins = rate.wrap(rate.build.iota((points // 2 + 1, count), F64))
    slope = where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = where(bins.equals(peak), 1, where((bins > left) & (bins < right), slope, 0))
    return weights.to(element_of(output_datatype))
