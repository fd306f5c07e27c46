"""Discrete Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from attrs import field, frozen

from xlapy.ir.axes import AxisLoop, shared_loops
from xlapy.ir.numerics import convert, widest
from xlapy.ir.op import Op
from xlapy.ir.types import C64, C128, F32, F64, Array, TensorType, int_tuple

_TRANSFORMS: dict[str, Callable[..., Array]] = {
    "FFT": np.fft.fftn,
    "IFFT": np.fft.ifftn,
    "RFFT": np.fft.rfftn,
    "IRFFT": np.fft.irfftn,
}


@frozen
class Fft(Op):
    """Transforms the last `len(fft_length)` axes. `fft_type` is FFT, IFFT, RFFT or IRFFT.

    The spectrum of a real signal keeps only the first `n // 2 + 1` entries of its last axis.
    """

    arity = 1

    fft_type: str
    fft_length: tuple[int, ...] = field(converter=int_tuple)

    def result_type(self, operand: TensorType) -> TensorType:
        given, lengths, element = (operand,), self.fft_length, operand.element
        known = self.fft_type in _TRANSFORMS
        self.require(known, given, "I2", "the type must be FFT, IFFT, RFFT or IRFFT")
        self.require(1 <= len(lengths) <= 3, given, "C3", "give one to three lengths")
        self.require(min(lengths) >= 0, given, "I3", "a length is negative")
        self.require(len(lengths) <= operand.rank, given, "C1", "there are more lengths than axes")
        allowed = (F32, F64) if self.fft_type == "RFFT" else (C64, C128)
        self.require(element in allowed, given, "C2", f"elements must be one of {allowed}")
        batch = operand.shape[: -len(lengths)]
        halved = (*lengths[:-1], lengths[-1] // 2 + 1 if lengths[-1] else 0)
        expected = halved if self.fft_type == "IRFFT" else lengths
        fits = operand.shape == (*batch, *expected)
        self.require(fits, given, "C4, C5", f"the last axes must have the sizes {expected}")
        if self.fft_type == "RFFT":
            return TensorType((*batch, *halved), C64 if element == F32 else C128)
        return TensorType((*batch, *lengths), element.real) if self.fft_type == "IRFFT" else operand

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        return shared_loops(range(operands[0].rank - len(self.fft_length)))

    def evaluate(self, operand: Array) -> Array:
        result = self.result_type(TensorType.of(operand))
        if not result.size:
            return np.zeros(result.shape, result.dtype)
        axes = range(-len(self.fft_length), 0)
        transformed = _TRANSFORMS[self.fft_type](widest(operand), self.fft_length, axes)
        return convert(transformed, result.element)
