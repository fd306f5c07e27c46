"""Copies, changes of type, and the parts of complex numbers."""

from __future__ import annotations

import math
from typing import Any

from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.arithmetic import is_nan
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import F32, I32, ElementType, ops


def convert(x: Tensor, element: ElementType) -> Tensor:
    if x.element.is_complex and element.is_bool:
        return x.differs(0)
    if element.is_integer and element.bits < 32 and (x.element.is_float or x.element.is_complex):
        x = x.to(I32)  # Eager wraps around where our op would saturate.
    if element.dtype.name == "float8_e4m3fn" and x.element != element:
        x = x.to(F32).clip(-448, 448)  # Eager saturates where our op would give NaN.
    return x.to(element)


@aten("_to_copy", "clone", "prims.clone", "prims.convert_element_type", "prims.device_put")
def to_copy(x: Any, *_: Any, node: Call) -> Tensor:
    return convert(x, node.element) if isinstance(x, Tensor) else node.constant(x)


@aten("copy")
def copy(target: Tensor, source: Any, *_: Any, node: Call) -> Tensor:
    values = to_copy(source, node=node)
    # As in assignment, the source may have further leading axes of size 1.
    kept = values.shape[max(values.rank - target.rank, 0) :]
    return values.reshape(kept).broadcast_to(target.shape)


@aten("complex")
def from_parts(real: Tensor, imag: Tensor) -> Tensor:
    return real.apply(ops.Complex(), imag)


@aten("polar")
def polar(length: Tensor, angle: Tensor) -> Tensor:
    return from_parts(length * angle.apply(ops.Cosine()), length * angle.apply(ops.Sine()))


@aten("angle")
def angle(x: Tensor, *, node: Call) -> Tensor:
    if x.element.is_complex:
        return x.imag().apply(ops.Atan2(), x.real())
    x = x.to(node.element)
    return where(is_nan(x), x, where(x < 0, x.like(math.pi), 0))


@aten("_conj", "_conj_copy", "_conj_physical", "conj_physical", "prims.conj", "prims.conj_physical")
def conjugate(x: Tensor) -> Tensor:
    return x.conj() if x.element.is_complex else x


aten("_neg_view", "_neg_view_copy")(Tensor.__neg__)
aten("prims.real")(Tensor.real)
aten("prims.imag")(Tensor.imag)
