"""Ops between tensors and the numbers of a graph, and the assertions on those."""

from __future__ import annotations

from typing import Any

from xlapy.importers.aten.registry import Call, aten
from xlapy.importers.tracing.tensor import Tensor
from xlapy.ir import BOOL, I64


@aten("sym_size.int")
def size(x: Tensor, dim: int) -> int:
    return x.shape[dim]


@aten("sym_numel")
def count(x: Tensor) -> int:
    return x.size


@aten("sym_stride.int")
def stride(*_: Any, node: Call) -> int:
    return node.size(node.fakes[0])


@aten("_local_scalar_dense")
def item(x: Tensor) -> Tensor:
    return (x.to(I64) if x.element.is_integer else x).reshape(())


@aten("_assert_scalar")
def assert_scalar(holds: Tensor | bool, message: str, *, node: Call) -> None:
    if isinstance(holds, Tensor) or not holds:
        node.constant(holds, BOOL).check(message)


@aten("sym_constrain_range", "sym_constrain_range_for_size")
def constrain(size: Any, *, min: int | None, max: int | None, node: Call) -> None:
    value = node.constant(size, I64)
    if min is not None:
        (value >= min).check(f"a size must be at least {min}", value)
    if max is not None:
        (value <= max).check(f"a size must be at most {max}", value)


@aten("_assert_tensor_metadata")
def assert_metadata(*_: Any) -> None:
    """It held for the fake tensor, and an input's type is checked in each call."""
