"""The form of a step that is one of PyTorch's ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from attrs import field, frozen

from xlapy.importers.tracing.tensor import Tensor
from xlapy_torch.device.arithmetic import FORMULAS
from xlapy_torch.device.internals import Op, Schema, leaves, map_leaves, schema_of
from xlapy_torch.device.steps import StepBuilder, Traced


@frozen
class Operand:
    index: int


@frozen
class Size:
    index: int


@frozen
class Constant:
    """Compared by its spelling, which tells 1 from 1.0, and 0.0 from -0.0."""

    value: Any = field(eq=repr)


@frozen(cache_hash=True)
class Call(Traced):
    """It gives the new values of the arguments that the op writes, and then its new tensors."""

    op: Op
    #: By name. A tuple stands for a list.
    arguments: tuple[tuple[str, Any], ...]
    default_dtype: torch.dtype
    #: If its numbers are operands: the type of the arithmetic, and that of the result.
    dtypes: tuple[torch.dtype, torch.dtype] | None = None
    is_measured: bool = False
    #: Whether the op must see that its matrix is not contiguous, as operands otherwise are.
    is_strided: bool = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return str(self.op)

    def build(self, build: StepBuilder, sizes: Sequence[int], *operands: Tensor) -> list[Tensor]:
        """With the default type that it was recorded with, which gave its results theirs."""
        present = torch.get_default_dtype()
        if present == self.default_dtype:
            return super().build(build, sizes, *operands)
        torch.set_default_dtype(self.default_dtype)
        try:
            return super().build(build, sizes, *operands)
        finally:
            torch.set_default_dtype(present)

    def run(self, sizes: Sequence[Any], *operands: torch.Tensor) -> list[torch.Tensor]:
        def fill(held: Any) -> Any:
            if isinstance(held, tuple):
                return list(map(fill, held))
            if isinstance(held, Constant):
                return held.value
            return (operands if isinstance(held, Operand) else sizes)[held.index]

        schema, arguments = schema_of(self.op), {name: fill(x) for name, x in self.arguments}
        if self.dtypes:
            given = [
                x.to(self.dtypes[0]) if isinstance(x, torch.Tensor) and name != "mask" else x
                for name, x in arguments.items()
                if name not in schema.outs
            ]
            return [FORMULAS[schema.name.rstrip("_")].function(*given).to(self.dtypes[1])]
        for name in schema.written & arguments.keys():
            arguments[name] = map_leaves(lambda x: x if x is None else x.clone(), arguments[name])
        if self.is_strided:
            arguments["A"] = arguments["A"].mT.contiguous().mT
        results = self.op(**arguments)
        return written_by(schema, arguments) + tensors_in(new_among(schema, results))


def tensors_in(nested: Any) -> list[torch.Tensor]:
    return [x for x in leaves(nested) if isinstance(x, torch.Tensor)]


def written_by(schema: Schema, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
    return tensors_in([x for name, x in arguments.items() if name in schema.written])


def new_among(schema: Schema, results: Any) -> list[Any]:
    results = [results] if len(schema.results) == 1 else results or ()
    return [each for each, alias in zip(results, schema.results) if not alias]
