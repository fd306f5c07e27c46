"""Element types and the logical types of graph values."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt
from attrs import field, frozen

from xlapy.errors import UnsupportedError
from xlapy.ir.sizes import Size

Array: TypeAlias = npt.NDArray[Any]


class Kind(enum.Flag):
    """The family of an element type. Flags, so that a type rule can name a set of them."""

    BOOL = enum.auto()
    SIGNED = enum.auto()
    UNSIGNED = enum.auto()
    FLOAT = enum.auto()
    COMPLEX = enum.auto()
    INTEGER = SIGNED | UNSIGNED
    INEXACT = FLOAT | COMPLEX
    NUMBER = INTEGER | INEXACT
    ANY = BOOL | NUMBER


@frozen(repr=False, cache_hash=True)
class ElementType:
    """One scalar type. `name` is its MLIR spelling; `bits` is its logical width."""

    name: str
    kind: Kind = field(eq=False)
    bits: int = field(eq=False)
    dtype: np.dtype[Any] = field(eq=False, converter=np.dtype)

    @property
    def itemsize(self) -> int:
        """Bytes per element in memory. Types under 8 bits take one byte each, as in NumPy."""
        return self.dtype.itemsize

    @property
    def is_bool(self) -> bool:
        return self.kind is Kind.BOOL

    @property
    def is_signed(self) -> bool:
        return self.kind is Kind.SIGNED

    @property
    def is_integer(self) -> bool:
        return self.kind is Kind.SIGNED or self.kind is Kind.UNSIGNED

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def is_complex(self) -> bool:
        return self.kind is Kind.COMPLEX

    @property
    def real(self) -> ElementType:
        """The type of each part of a complex number; any other type is its own."""
        if not self.is_complex:
            return self
        return F32 if self.bits == 64 else F64

    @property
    def integer_range(self) -> tuple[int, int]:
        """The least and greatest value of an integer or boolean type."""
        if self.is_signed:
            return -(1 << (self.bits - 1)), (1 << (self.bits - 1)) - 1
        return 0, (1 << self.bits) - 1

    def __repr__(self) -> str:
        return self.name


BOOL = ElementType("i1", Kind.BOOL, 1, np.bool_)
I2 = ElementType("i2", Kind.SIGNED, 2, ml_dtypes.int2)
I4 = ElementType("i4", Kind.SIGNED, 4, ml_dtypes.int4)
I8 = ElementType("i8", Kind.SIGNED, 8, np.int8)
I16 = ElementType("i16", Kind.SIGNED, 16, np.int16)
I32 = ElementType("i32", Kind.SIGNED, 32, np.int32)
I64 = ElementType("i64", Kind.SIGNED, 64, np.int64)
U2 = ElementType("ui2", Kind.UNSIGNED, 2, ml_dtypes.uint2)
U4 = ElementType("ui4", Kind.UNSIGNED, 4, ml_dtypes.uint4)
U8 = ElementType("ui8", Kind.UNSIGNED, 8, np.uint8)
U16 = ElementType("ui16", Kind.UNSIGNED, 16, np.uint16)
U32 = ElementType("ui32", Kind.UNSIGNED, 32, np.uint32)
U64 = ElementType("ui64", Kind.UNSIGNED, 64, np.uint64)
BF16 = ElementType("bf16", Kind.FLOAT, 16, ml_dtypes.bfloat16)
F16 = ElementType("f16", Kind.FLOAT, 16, np.float16)
F32 = ElementType("f32", Kind.FLOAT, 32, np.float32)
F64 = ElementType("f64", Kind.FLOAT, 64, np.float64)
C64 = ElementType("complex<f32>", Kind.COMPLEX, 64, np.complex64)
C128 = ElementType("complex<f64>", Kind.COMPLEX, 128, np.complex128)

HALF_FLOATS = frozenset({F16, BF16})
_MINIFLOATS = (
    ElementType("f4E2M1FN", Kind.FLOAT, 4, ml_dtypes.float4_e2m1fn),
    ElementType("f6E2M3FN", Kind.FLOAT, 6, ml_dtypes.float6_e2m3fn),
    ElementType("f6E3M2FN", Kind.FLOAT, 6, ml_dtypes.float6_e3m2fn),
    ElementType("f8E3M4", Kind.FLOAT, 8, ml_dtypes.float8_e3m4),
    ElementType("f8E4M3", Kind.FLOAT, 8, ml_dtypes.float8_e4m3),
    ElementType("f8E4M3FN", Kind.FLOAT, 8, ml_dtypes.float8_e4m3fn),
    ElementType("f8E4M3FNUZ", Kind.FLOAT, 8, ml_dtypes.float8_e4m3fnuz),
    ElementType("f8E4M3B11FNUZ", Kind.FLOAT, 8, ml_dtypes.float8_e4m3b11fnuz),
    ElementType("f8E5M2", Kind.FLOAT, 8, ml_dtypes.float8_e5m2),
    ElementType("f8E5M2FNUZ", Kind.FLOAT, 8, ml_dtypes.float8_e5m2fnuz),
    ElementType("f8E8M0FNU", Kind.FLOAT, 8, ml_dtypes.float8_e8m0fnu),
)
_INTEGERS = (I2, I4, I8, I16, I32, I64, U2, U4, U8, U16, U32, U64)

#: Every element type, by its MLIR spelling.
ELEMENT_TYPES: dict[str, ElementType] = {
    element.name: element
    for element in (BOOL, *_INTEGERS, *_MINIFLOATS, BF16, F16, F32, F64, C64, C128)
}
_BY_DTYPE = {element.dtype: element for element in ELEMENT_TYPES.values()}


def element_type(dtype: ElementType | npt.DTypeLike) -> ElementType:
    """The element type for a NumPy dtype of either byte order."""
    if isinstance(dtype, ElementType):
        return dtype
    given = np.dtype(dtype)
    found = _BY_DTYPE.get(given if given.isnative else given.newbyteorder("="))
    if found is None:
        raise UnsupportedError(f"no tensor element type matches the NumPy dtype {given}")
    return found


def integer_type(bits: int, *, signed: bool) -> ElementType:
    return ELEMENT_TYPES[f"i{bits}" if signed else f"ui{bits}"]


def int_tuple(values: Iterable[int]) -> tuple[int, ...]:
    """Plain Python integers, so that attributes hash, print and never overflow. Or open sizes."""
    return tuple([x if type(x) is int or type(x) is Size else int(x) for x in values])


@frozen(repr=False, cache_hash=True)
class TensorType:
    """A static shape and an element type. It says nothing of layout."""

    shape: tuple[int, ...] = field(converter=int_tuple)
    element: ElementType = field(converter=element_type)

    @staticmethod
    def of(array: Array) -> TensorType:
        return TensorType(array.shape, array.dtype)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.element.itemsize

    def with_shape(self, shape: Iterable[int]) -> TensorType:
        return TensorType(shape, self.element)

    def with_element(self, element: ElementType) -> TensorType:
        return TensorType(self.shape, element)

    def __repr__(self) -> str:
        return f"{self.element}[{','.join(map(str, self.shape))}]"


@frozen(repr=False)
class TokenType:
    """Orders side effects and holds no data. At run time a token is `None`."""

    def __repr__(self) -> str:
        return "token"


@frozen(repr=False)
class TupleType:
    """At run time a Python tuple. Tuples are flattened before any backend sees the graph."""

    members: tuple[Type, ...]

    def __repr__(self) -> str:
        return f"({', '.join(map(repr, self.members))})"


Type: TypeAlias = TensorType | TokenType | TupleType
