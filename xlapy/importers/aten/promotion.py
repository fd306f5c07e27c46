"""PyTorch's type promotion, for ops that work element by element."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from xlapy.importers.aten.elements import element_of
from xlapy.importers.aten.registry import Call, F, aten
from xlapy.importers.tracing.tensor import Tensor, widened
from xlapy.ir import ElementType


def promoted(node: Call, *operands: Any) -> list[Tensor]:
    """Tensors and numbers in the type that the result is computed in: f32 for a narrow float."""
    element = node.element
    # A scalar is not rounded to the narrow type on its way.
    rounded = [x.to(element) if isinstance(x, Tensor) and x.rank else x for x in operands]
    return [node.constant(x, widened(element)) for x in rounded]


def common_element(node: Call) -> ElementType:
    """Of the first two arguments. Numbers count least, and then tensors of rank 0."""
    fakes = torch.fx.map_arg(node.fx.args[:2], lambda argument: argument.meta["val"])
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return element_of(elementwise_dtypes(*fakes, type_promotion_kind=kind)[1])


def pointwise(*names: str) -> Callable[[F], F]:
    """Like `aten`, but the function's positional arguments arrive `promoted`, unless None."""

    def register(formula: F) -> F:
        def apply(*operands: Any, node: Call, **keywords: Any) -> Any:
            given = [x if x is None else promoted(node, x)[0] for x in operands]
            return formula(*given, **keywords)

        taken = {**inspect.signature(formula).parameters}
        taken["node"] = inspect.signature(apply).parameters["node"]
        apply.__signature__ = inspect.Signature([*taken.values()])  # type: ignore[attr-defined]
        aten(*names)(apply)
        return formula

    return register
