"""The body of a `dense<...>` attribute, to an array and back."""

from __future__ import annotations

import re

import numpy as np

from xlapy.errors import XlapyError
from xlapy.ir import Array, ElementType, TensorType
from xlapy.ir.numerics import convert, to_bits, widen

#: Tensors with more elements print as hex, which is exact and much faster to read.
MAX_DECIMAL_ELEMENTS = 100

_COMMENT = re.compile(r"//[^\r\n]*")
_SCALAR = re.compile(r"[^\s\[\](),]+")
_FLOAT = re.compile(r"-?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?")
_INTEGER = re.compile(r"-?(?:0x[0-9a-fA-F]{1,16}|[0-9]{1,20})")
_TRUTHS = {"true": 1, "false": 0}


def decode_bytes(data: Array, type_: TensorType) -> Array:
    """MLIR's raw little-endian form, without a copy if possible. One element means a splat."""
    element = type_.element
    if len(data) == type_.nbytes:
        shape = type_.shape
    elif element.is_bool and len(data) == -(-type_.size // 8):
        # Older versions of MLIR pack booleans eight to a byte, lowest bit first.
        data, shape = np.unpackbits(data, count=type_.size, bitorder="little"), type_.shape
    elif len(data) == element.itemsize:
        shape = ()
    else:
        raise XlapyError(f"{type_} needs {type_.nbytes} bytes of data, but has {len(data)}")
    if element.bits < 8:
        data = data & np.uint8((1 << element.bits) - 1)
    return data.view(element.dtype).reshape(shape)


def decode_text(body: str, type_: TensorType) -> Array:
    """Nested lists of scalars. A scalar outside any list is a splat, and gives rank 0."""
    if "//" in body:
        body = _COMMENT.sub("", body)
    scalars = _SCALAR.findall(body)
    outline = "".join(_SCALAR.sub("x", body).split())
    element = type_.element
    if not outline and type_.size == 0:
        return np.empty(type_.shape, type_.dtype)
    shape = type_.shape if outline.startswith("[") else ()
    if not _has_shape(outline, "(x,x)" if element.is_complex else "x", shape):
        raise XlapyError(f"the brackets and values of this constant do not match {type_}")
    if element.is_complex:
        return _decode_floats(scalars, element.real).view(element.dtype).reshape(shape)
    decode = _decode_floats if element.is_float else _decode_integers
    return decode(scalars, element).reshape(shape)


def _has_shape(outline: str, item: str, shape: tuple[int, ...]) -> bool:
    for size in reversed(shape):
        if size * len(item) > len(outline):
            return False
        item = f"[{','.join([item] * size)}]"
    return item == outline


def _integer(text: str, element: ElementType) -> int:
    if element.is_bool and text in _TRUTHS:
        return _TRUTHS[text]
    if _INTEGER.fullmatch(text):
        value = int(text, 16 if "x" in text else 10)
        # A signless type may be written as signed or as unsigned.
        lowest = -(1 << (element.bits - 1)) if element.name.startswith("i") else 0
        if lowest <= value < 1 << element.bits:
            return value & ((1 << element.bits) - 1)
    raise XlapyError(f"{text[:40]!r} is not a value of {element}")


def _decode_integers(scalars: list[str], element: ElementType) -> Array:
    bits = [_integer(scalar, element) for scalar in scalars]
    return np.array(bits, f"u{element.itemsize}").view(element.dtype)


def _decode_floats(scalars: list[str], element: ElementType) -> Array:
    """Decimals, and hex bit patterns, which is how MLIR writes infinities and NaNs."""
    patterns = {i: text for i, text in enumerate(scalars) if not _FLOAT.fullmatch(text)}
    decimals = np.array([0.0 if i in patterns else float(text) for i, text in enumerate(scalars)])
    if element.name == "f8E8M0FNU":  # It has no zero, and MLIR takes the nearest value.
        decimals = np.where(decimals == 0, 2.0**-127, decimals)
    values = np.array(convert(decimals, element))
    for index, text in patterns.items():
        if not text.startswith("0x"):
            raise XlapyError(f"{text[:40]!r} is not a value of {element}")
        values.view(f"u{element.itemsize}")[index] = _integer(text, element)
    return values


def encode(array: Array) -> str:
    """Text that decodes to the same bits. Only a rank-0 array is written as a splat."""
    type_ = TensorType.of(array)
    element = type_.element
    if array.size == 0:
        return ""
    flat = np.ascontiguousarray(array).reshape(-1)
    # Versions of MLIR disagree on the raw form of booleans, so those are always spelled out.
    if array.size > MAX_DECIMAL_ELEMENTS and not element.is_bool:
        raw = to_bits(flat) if element.bits < 8 else flat.view(np.uint8)
        return f'"0x{raw.data.hex().upper()}"'
    if element.is_complex:
        parts = _encode_floats(flat.view(element.real.dtype))
        items = [f"({real}, {imag})" for real, imag in zip(parts[::2], parts[1::2])]
    elif element.is_float:
        items = _encode_floats(flat)
    else:
        items = [str(value).lower() for value in widen(flat).tolist()]
    for size in reversed(array.shape):
        items = [f"[{', '.join(items[i : i + size])}]" for i in range(0, len(items), size)]
    return items[0]


def _encode_floats(values: Array) -> list[str]:
    texts = []
    for value, bits in zip(widen(values), to_bits(values).tolist()):
        if np.isfinite(value):
            # The shortest decimal, unless going through a double would round it elsewhere.
            text = str(value) if type(value)(float(str(value))) == value else repr(float(value))
            texts.append(text if "." in text else text.replace("e", ".0e"))
        else:
            texts.append(f"0x{bits:0{2 * values.itemsize}X}")
    return texts
