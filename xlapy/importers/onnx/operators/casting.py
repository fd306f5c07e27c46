"""Conversions between element types."""

from __future__ import annotations

import ml_dtypes

from xlapy.importers.onnx.operators.registry import choose, operator
from xlapy.importers.onnx.weights import element_of
from xlapy.importers.tracing.tensor import Tensor, where
from xlapy.ir import F32, I32, U8, U32, ElementType, ops


def convert(x: Tensor, target: ElementType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if x.element == target:
        return x
    if target.name == "f8E8M0FNU":
        return _to_power_of_two(x, target, saturate, round_mode)
    if target.is_float and target.bits == 8 and saturate:
        largest = float(ml_dtypes.finfo(target.dtype).max)
        x = (x.widened() if x.element.is_float else x.to(F32)).clip(-largest, largest)
    if target.is_integer and target.bits < 8 and x.element.is_float:
        # The standard leaves the result open outside the range. Its reference gives zero.
        low, high = target.integer_range
        x = where((x.widened() > low - 1) & (x.widened() < high + 1), x.widened(), 0)
    if target.is_integer and target.bits in (8, 16) and x.element.is_float:
        # Open here too. ONNX Runtime, PyTorch and NumPy wrap around.
        x = x.to(I32)
    return x.to(target)


def _to_power_of_two(x: Tensor, target: ElementType, saturate: int, round_mode: str) -> Tensor:
    """The type holds only an exponent, the same one as in f32. All ones stands for NaN."""
    bias = choose("round_mode", round_mode, {"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0})
    size = abs(x.to(F32))
    exponent = (size.op(ops.Bitcast(U32)) + bias).apply(ops.ShiftRightLogical(), 23)
    undefined = size.differs(size) if saturate else ~(size >= 2.0**-127)
    exponent = where(undefined, 255, exponent.minimum(254 if saturate else 255))
    return exponent.to(U8).op(ops.Bitcast(target))


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, element_of(to), saturate, round_mode)


@operator("CastLike")
def cast_like(x: Tensor, model: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, model.element, saturate, round_mode)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    target, x = element_of(to), x.to(U8) if x.element.is_bool else x
    return x.to(target) if target.is_bool and x.element.bits == 8 else x.op(ops.Bitcast(target))
