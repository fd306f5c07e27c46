"""Runs a function with each op's NumPy meaning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from xlapy.errors import CheckError
from xlapy.ir.graph import Function, Value
from xlapy.ir.ops.elementwise import Elementwise
from xlapy.ir.ops.storage import Constant
from xlapy.ir.types import Array


def evaluate(function: Function, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The reference results of `function`. Intermediate arrays are freed after their last use."""
    last_use = {operand: node for node in function.nodes for operand in node.operands}
    for result in function.results:
        last_use.pop(result, None)
    values: dict[Value, Any] = dict(zip(function.parameters, arguments, strict=True))
    with np.errstate(all="ignore"):
        for node in function.nodes:
            try:
                results = node.op.compute([values[operand] for operand in node.operands])
            except CheckError as error:
                place = error.place or str(node.location or "")
                raise CheckError(error.message, error.value, place) from None
            values.update(zip(node.results, results, strict=True))
            for operand in node.operands:
                if last_use.get(operand) is node:
                    values.pop(operand, None)
    return tuple(values[result] for result in function.results)


def is_scalar_function(function: Function) -> bool:
    """Whether it holds only rank-0 constants and elementwise ops, and so applies to any shape."""
    return all(
        isinstance(node.op, Elementwise | Constant) and not node.type.shape
        for node in function.nodes
    )


def evaluate_at_each(function: Function, arguments: Sequence[Array]) -> tuple[Array, ...]:
    """Apply a function of rank-0 tensors at every position of arrays that broadcast together."""
    arguments = np.broadcast_arrays(*arguments)
    shape = arguments[0].shape
    if is_scalar_function(function):
        return tuple(np.broadcast_to(result, shape) for result in evaluate(function, arguments))
    outputs = tuple(np.empty(shape, result.type.dtype) for result in function.results)
    for position in np.ndindex(shape):
        scalars = [np.asarray(argument[position]) for argument in arguments]
        for output, result in zip(outputs, evaluate(function, scalars)):
            output[position] = result
    return outputs
