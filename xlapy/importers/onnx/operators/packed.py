"""`DequantizePacked`: the block formats of GGUF, decoded by integer ops on all blocks at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
from attrs import frozen

from xlapy.importers.onnx.operators.registry import choose, operator
from xlapy.importers.onnx.weights import element_of
from xlapy.importers.tracing.tensor import Tensor, concatenate, require, where
from xlapy.ir import F16, F32, I8, I32, U8, U16, Array, ElementType, ops

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
#: The 4-bit floats, doubled. The two tables of scales below are halved to match.
_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
_CODES = np.arange(256)
_E8M0 = np.ldexp(0.5, _CODES - 127)
_EXPONENTS, _MANTISSAS = _CODES >> 3 & 15, _CODES & 7
_E4M3 = np.ldexp(_MANTISSAS / 8 + (_EXPONENTS > 0), np.maximum(_EXPONENTS, 1) - 8) * (_CODES != 127)


@frozen
class _Blocks:
    """The bytes, with a block in each row. Every tensor in this file has such rows."""

    data: Tensor

    def bytes(self, start: int, count: int) -> Tensor:
        return self.data.slice(1, start, start + count).to(I32)

    def read(self, start: int, element: ElementType, count: int = 1) -> Tensor:
        """Little-endian numbers, as f32 or i32."""
        width = element.bits // 8
        raw = self.data.slice(1, start, start + count * width)
        if width == 1:
            return raw.op(ops.Bitcast(element)).to(I32)
        numbers = raw.reshape((raw.shape[0], count, width)).op(ops.BitcastResize(element))
        return numbers.to(F32 if element.is_float else I32)

    def half(self, start: int) -> Tensor:
        return self.read(start, F16)

    def fields(self, start: int, count: int, bits: int, run: int = 1) -> Tensor:
        """Each run of bytes gives the lowest field of all its bytes, then the next, and so on."""
        return _split(self.bytes(start, count), range(0, 8, bits), bits, run)


def _split(words: Tensor, shifts: Iterable[int], bits: int, run: int = 1) -> Tensor:
    runs = words.reshape((words.shape[0], words.shape[1] // run, 1, run))
    return (runs >> np.array(list(shifts))[:, np.newaxis] & (1 << bits) - 1).flatten(1)


def _spread(groups: Tensor, count: int) -> Tensor:
    """A value for each of `count` elements, from one for each group of neighbours."""
    return groups.unsqueeze(2).broadcast_to((*groups.shape, count // groups.shape[1])).flatten(1)


def _scaled(*factors: Tensor) -> Tensor:
    """The product of the block's scale, those of its groups, and its elements, in that order."""
    product = factors[0].to(F32)
    for factor in factors[1:]:
        product = _spread(product, factor.shape[1]) * factor.to(F32)
    return product


def _look_up(table: Array, indices: Tensor) -> Tensor:
    return indices.like(table, F32).take(0, indices).flatten(1)


def _codebook(name: str, indices: Tensor) -> Tensor:
    # The standard's tables have thousands of entries, and come with the package that defines them.
    from onnx.reference.ops._gguf_codebooks import CODEBOOKS

    width, levels, bits, digits = CODEBOOKS[f"{name}_grid"]
    packed = np.frombuffer(bytes.fromhex(digits), np.uint8)
    chosen = packed[:, np.newaxis] // 2 ** np.arange(0, 8, bits) % 2**bits
    return _look_up(np.take(levels, chosen).reshape(-1, width), indices)


def _signed(magnitudes: Tensor, signs: Tensor) -> Tensor:
    return where(_split(signs, range(8), 1), -magnitudes, magnitudes)


def _with_parity(signs: Tensor) -> Tensor:
    """Seven signs are stored. The eighth makes the number of negative ones even."""
    return signs | (signs.apply(ops.Popcnt()) & 1) << 7


def _five_bits(b: _Blocks, start: int) -> Tensor:
    return b.fields(start + 4, 16, 4, 16) | b.fields(start, 4, 1) << 4


def _q2_k(b: _Blocks) -> Tensor:
    groups = b.bytes(0, 16)
    minima = _spread(_scaled(b.half(82), groups >> 4), 256)
    return _scaled(b.half(80), groups & 15, b.fields(16, 64, 2, 32)) - minima


def _q3_k(b: _Blocks) -> Tensor:
    scales = b.fields(96, 8, 4, 8) | b.fields(104, 4, 2, 4) << 4
    levels = b.fields(32, 64, 2, 32) | b.fields(0, 32, 1, 32) << 2
    return _scaled(b.half(108), scales - 32, levels - 4)


def _with_six_bit_scales(b: _Blocks, levels: Tensor) -> Tensor:
    def six_bits(start: int, nibbles: Tensor) -> Tensor:
        return concatenate([b.bytes(start, 4) & 63, nibbles | b.bytes(start, 4) >> 6 << 4], 1)

    scales, minima = six_bits(4, b.bytes(12, 4) & 15), six_bits(8, b.bytes(12, 4) >> 4)
    return _scaled(b.half(0), scales, levels) - _spread(_scaled(b.half(2), minima), 256)


def _q6_k(b: _Blocks) -> Tensor:
    levels = b.fields(0, 128, 4, 64) | b.fields(128, 64, 2, 32) << 4
    return _scaled(b.half(208), b.read(192, I8, 16), levels - 32)


def _iq4_xs(b: _Blocks) -> Tensor:
    scales = b.fields(4, 4, 4) | b.fields(2, 2, 2) << 4
    return _scaled(b.half(0), scales - 32, _look_up(_NONLINEAR, b.fields(8, 128, 4, 16)))


def _tq1_0(b: _Blocks) -> Tensor:
    """A byte is a fraction of 256, whose digits in base 3 are the elements."""
    runs = [
        (b.bytes(start, count).unsqueeze(1) * 3 ** np.arange(digits)[:, np.newaxis]).flatten(1)
        for start, count, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4))
    ]
    return _scaled(b.half(52), ((concatenate(runs, 1) & 255) * 3 >> 8) - 1)


def _odd_multiples(b: _Blocks, unit: float, scales: Tensor, levels: Tensor) -> Tensor:
    return _scaled(b.half(0) * unit, 2 * scales + 1, levels)


def _with_sign_words(b: _Blocks, unit: float, words: Tensor, magnitudes: Tensor) -> Tensor:
    """Each word has four times seven signs, and then a scale."""
    signs = _with_parity(_split(words, range(0, 28, 7), 7))
    return _odd_multiples(b, unit, words >> 28, _signed(magnitudes, signs))


def _iq2_xxs(b: _Blocks) -> Tensor:
    words = b.read(2, I32, 16)
    indices = _split(words.slice(1, 0, 16, 2), range(0, 32, 8), 8)
    return _with_sign_words(b, 1 / 8, words.slice(1, 1, 16, 2), _codebook("iq2xxs", indices))


def _iq2_xs(b: _Blocks) -> Tensor:
    words = b.read(2, U16, 32)
    levels = _signed(_codebook("iq2xs", words & 511), _with_parity(words >> 9))
    return _odd_multiples(b, 1 / 8, b.fields(66, 8, 4), levels)


def _iq2_s(b: _Blocks) -> Tensor:
    magnitudes = _codebook("iq2s", b.bytes(2, 32) | b.fields(66, 8, 2) << 8)
    return _odd_multiples(b, 1 / 8, b.fields(74, 8, 4), _signed(magnitudes, b.bytes(34, 32)))


def _iq3_xxs(b: _Blocks) -> Tensor:
    return _with_sign_words(b, 1 / 4, b.read(66, I32, 8), _codebook("iq3xxs", b.bytes(2, 64)))


def _iq3_s(b: _Blocks) -> Tensor:
    magnitudes = _codebook("iq3s", b.bytes(2, 64) | b.fields(66, 8, 1) << 8)
    return _odd_multiples(b, 1, b.fields(106, 4, 4), _signed(magnitudes, b.bytes(74, 32)))


def _shifted_ternary(indices: Tensor, is_lowered: Tensor) -> Tensor:
    return _codebook("iq1s", indices) + _spread(0.125 - is_lowered.to(F32) / 4, 256)


def _iq1_s(b: _Blocks) -> Tensor:
    words = b.read(34, U16, 8)
    indices = b.bytes(2, 32) | _split(words, range(0, 12, 3), 3) << 8
    return _odd_multiples(b, 1, words >> 12 & 7, _shifted_ternary(indices, words >> 15))


def _iq1_m(b: _Blocks) -> Tensor:
    words, nibbles = b.read(48, U16, 4), b.fields(32, 16, 4)
    # The block's own scale is spread over the top bits of the four words.
    scale = (words >> 12 << np.arange(0, 16, 4)).sum([1]).to(U16).op(ops.Bitcast(F16))
    levels = _shifted_ternary(b.bytes(0, 32) | (nibbles & 7) << 8, nibbles >> 3)
    return _scaled(scale, 2 * _split(words, range(0, 12, 3), 3) + 1, levels)


def _fp4(b: _Blocks, scales: Array, groups: int, run: int) -> Tensor:
    levels = _look_up(_FP4, b.fields(groups, groups * run, 4, run))
    return _scaled(_look_up(scales, b.bytes(0, groups)), levels)


#: The elements in a block, its bytes, and how to decode it.
_Format: TypeAlias = tuple[int, int, Callable[[_Blocks], Tensor]]
FORMATS: dict[str, _Format] = {
    "gguf:q1_0": (128, 18, lambda b: _scaled(b.half(0), 2 * b.fields(2, 16, 1) - 1)),
    "gguf:q2_0": (64, 18, lambda b: _scaled(b.half(0), b.fields(2, 16, 2) - 1)),
    "gguf:q4_0": (32, 18, lambda b: _scaled(b.half(0), b.fields(2, 16, 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda b: _scaled(b.half(0), b.fields(4, 16, 4, 16)) + b.half(2)),
    "gguf:q5_0": (32, 22, lambda b: _scaled(b.half(0), _five_bits(b, 2) - 16)),
    "gguf:q5_1": (32, 24, lambda b: _scaled(b.half(0), _five_bits(b, 4)) + b.half(2)),
    "gguf:q8_0": (32, 34, lambda b: _scaled(b.half(0), b.read(2, I8, 32))),
    "gguf:q8_1": (32, 36, lambda b: _scaled(b.half(0), b.read(4, I8, 32))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b: _with_six_bit_scales(b, b.fields(16, 128, 4, 32))),
    "gguf:q5_k": (
        256,
        176,
        lambda b: _with_six_bit_scales(b, b.fields(48, 128, 4, 32) | b.fields(16, 32, 1, 32) << 4),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b: _scaled(b.read(0, F32), b.read(4, I8, 256))),
    "gguf:iq1_s": (256, 50, _iq1_s),
    "gguf:iq1_m": (256, 56, _iq1_m),
    "gguf:iq2_xxs": (256, 66, _iq2_xxs),
    "gguf:iq2_xs": (256, 74, _iq2_xs),
    "gguf:iq2_s": (256, 82, _iq2_s),
    "gguf:iq3_xxs": (256, 98, _iq3_xxs),
    "gguf:iq3_s": (256, 110, _iq3_s),
    "gguf:iq4_nl": (
        32,
        18,
        lambda b: _scaled(b.half(0), _look_up(_NONLINEAR, b.fields(2, 16, 4, 16))),
    ),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b: _scaled(b.half(64), b.fields(0, 64, 2, 32) - 1)),
    "gguf:mxfp4": (32, 17, lambda b: _fp4(b, _E8M0, groups=1, run=16)),
    "gguf:nvfp4": (64, 36, lambda b: _fp4(b, _E4M3, groups=4, run=8)),
}


@operator("DequantizePacked")
def dequantize_packed(x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int) -> Tensor:
    elements, size, decode = choose("format", format, FORMATS)
    require(shape and min(shape) >= 0, "the shape must have one or more sizes, none negative")
    require(shape[-1] % elements == 0, f"the last size must be a multiple of {elements}")
    count = math.prod(shape) // elements
    fits = x.element == U8 and x.shape == (count * size,)
    require(fits, f"the input must be a vector of {count * size} bytes, not {x.value.type}")
    require(element_of(output_dtype).is_float, "output_dtype must be a type of float")
    return decode(_Blocks(x.reshape((count, size)))).reshape(shape).to(element_of(output_dtype))
