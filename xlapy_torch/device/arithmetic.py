"""The ops whose Python numbers can be inputs of a program, written with tensors in their place."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from attrs import frozen

from xlapy_torch.device.internals import Op, schema_of


@frozen
class Formula:
    #: It takes the op's arguments in the schema's order, without `out`, and all in one type.
    function: Callable[..., torch.Tensor]
    #: Whether narrow floats are computed in f32.
    widens: bool = True
    #: Whether the numbers take the type of the first argument, and are not promoted with it.
    fills: bool = False

    def dtype(self, arguments: Mapping[str, Any], result: torch.dtype) -> torch.dtype:
        """That of the arithmetic, given that of the op's result if it were not in place."""
        if self.fills:
            return arguments["self"].dtype
        if result == torch.bool and not self.widens:
            return torch.result_type(*arguments.values())
        is_narrow = result.is_floating_point and result.itemsize < 4
        return torch.float32 if is_narrow and self.widens else result


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor is None else factor * x


def _fill(x: Any, value: Any) -> Any:
    return value.expand(x.shape)


FORMULAS = {
    "add": Formula(lambda x, y, alpha=None: x + _scaled(y, alpha)),
    "sub": Formula(lambda x, y, alpha=None: x - _scaled(y, alpha)),
    "rsub": Formula(lambda x, y, alpha=None: y - _scaled(x, alpha)),
    "mul": Formula(operator.mul),
    "div": Formula(operator.truediv),
    "addcmul": Formula(lambda x, y, z, value=None: x + _scaled(y, value) * z),
    "addcdiv": Formula(lambda x, y, z, value=None: x + _scaled(y, value) / z),
    "lerp": Formula(torch.lerp),
    **{
        name: Formula(getattr(torch, name), widens=False)
        for name in ("clamp", "clamp_min", "clamp_max", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "fill": Formula(_fill, fills=True),
    "masked_fill": Formula(lambda x, mask, value: torch.where(mask, value, x), fills=True),
}


@cache
def formula_of(op: Op) -> Formula | None:
    schema = schema_of(op)
    is_plain = op.namespace == "aten" and "rounding_mode" not in schema.arguments
    return FORMULAS.get(schema.name.rstrip("_")) if is_plain else None
