"""The ops of optimisers and of gradient clipping, which apply one op to each tensor of a list."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from attrs import evolve

from xlapy.importers.aten.operators import activations, conversions, elementwise, factories  # noqa: F401
from xlapy.importers.aten.operators.reductions import vector_norm
from xlapy.importers.aten.promotion import promoted
from xlapy.importers.aten.registry import OPERATORS, Call, aten
from xlapy.importers.tracing.tensor import Tensor

_SAME_NAME = """acos asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1
floor frac lerp lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt
sigmoid sign sin sinh sqrt tan tanh trunc zero"""


def _for_each(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def apply(*arguments: Any, alpha: Any = None, node: Call) -> list[Tensor]:
        """A list has one item for each result, and any other argument is shared."""
        results = []
        for index, fake in enumerate(node.fakes):
            items = [x[index] if isinstance(x, list | tuple) else x for x in arguments]
            one = evolve(node, fx=SimpleNamespace(meta={"val": fake}))
            results.append(function(*items, *[alpha] * (alpha is not None), node=one))
        return results

    return apply


def _with_factor(formula: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def one(x: Tensor, a: Tensor, b: Tensor, factor: Any, *, node: Call) -> Tensor:
        return formula(*promoted(node, x, a, b), value=factor)

    def apply(x: Any, a: Any, b: Any, factors: Any, *, node: Call) -> list[Tensor]:
        """A vector has one factor for each result."""
        if isinstance(factors, Tensor) and factors.rank:
            factors = [factors.at(0, index) for index in range(len(x))]
        return _for_each(one)(x, a, b, factors, node=node)

    return apply


for _name in _SAME_NAME.split():
    aten(f"_foreach_{_name}")(_for_each(OPERATORS[_name].function))
for _name in ("add", "sub"):
    aten(f"_foreach_{_name}")(_for_each(OPERATORS[f"{_name}.Scalar"].function))
aten("_foreach_abs")(_for_each(lambda x, node: OPERATORS["abs"].function(x)))
aten("_foreach_max")(_for_each(OPERATORS["amax"].function))
aten("_foreach_norm")(_for_each(lambda x, order, _, node: vector_norm(x, order, node=node)))
aten("_foreach_addcmul")(_with_factor(elementwise.add_product))
aten("_foreach_addcdiv")(_with_factor(elementwise.add_quotient))
