"""Operators that make a tensor from attributes and shapes."""

from __future__ import annotations

from typing import Any

import numpy as np

from xlapy.errors import UnsupportedError
from xlapy.importers.onnx.operators.registry import Context, operator
from xlapy.importers.onnx.weights import element_of
from xlapy.importers.tracing.selection import coordinates, true_positions
from xlapy.importers.tracing.tensor import (
    Tensor,
    read_sizes,
    require,
    where,
    widened,
)
from xlapy.ir import BOOL, F32, F64, I64, Array, ops
from xlapy.ir.sizes import maximum


@operator("Constant")
def constant(*, node: Context, **attributes: Any) -> Tensor:
    require(len(attributes) == 1, "it needs exactly one value attribute")
    ((name, value),) = attributes.items()
    if "string" in name:
        raise UnsupportedError("string tensors are not supported")
    return node.constant(value, F32 if "float" in name else I64 if "int" in name else None)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None, node: Context) -> Tensor:
    fill = np.float32(0) if value is None else value.reshape(())
    return node.constant(fill).broadcast_to(read_sizes(shape))


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return x.like(x.shape[start:end], I64)


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return x.like(x.size, I64)


@operator("Range", ignored=("stash_type",))
def arange(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    wide = I64 if start.element.is_integer else F64
    step = delta.to(wide).reshape(())
    distance = limit.to(wide).reshape(()) - start.to(wide).reshape(())
    if (fixed := step.build.frame.constant(step.value)) is None:
        step.differs(0).check("delta must not be zero")
    require(fixed != 0, "delta is zero")
    if not start.element.is_integer:
        # In f64, as in ONNX Runtime and NumPy. A narrower quotient can round to a whole number.
        (count,) = read_sizes((distance / step).apply(ops.Ceil()).to(I64))
    elif fixed is None:
        (count,) = read_sizes((distance + step - step.apply(ops.Sign())) / step)
    else:
        count = -(read_sizes(distance)[0] * (-1 if fixed > 0 else 1) // abs(int(fixed)))
    # The distance from the start may not fit a type that both ends fit.
    wide = I64 if start.element.is_integer else widened(start.element)
    first, stride = start.to(wide).reshape(()), delta.to(wide).reshape(())
    return (first + first.iota(maximum(count, 0), wide) * stride).to(start.element)


@operator("EyeLike")
def eye_like(x: Tensor, *, k: int, dtype: int = 0) -> Tensor:
    require(x.rank == 2, "the input must be a matrix")
    return (x.positions(1) - x.positions(0)).equals(k).to(element_of(dtype) if dtype else x.element)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    (count,), chosen = read_sizes(depth.to(I64)), indices.to(I64).unsqueeze(axis)
    require(count > 0, f"the depth must be at least 1, not {count}")
    classes = chosen.iota(count, I64).along(chosen.axis(axis), chosen.rank)
    hot = classes.equals(where(chosen < 0, chosen + count, chosen))
    return where(hot, values.at(0, 1), values.at(0, 0))


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    x = x if x.rank else x.reshape((1,))
    return coordinates(true_positions(x.to(BOOL).flatten()), x.shape).to(I64)
