"""Where values come from: placeholders and constants."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from attrs import field, frozen

from xlapy.ir.op import Op
from xlapy.ir.types import Array, TensorType, Type, element_type
from xlapy.ir.weights import same_bytes, sample


@frozen
class Placeholder(Op):
    """A parameter of a function. `label` is the name that callers may pass it by."""

    arity = 0

    type: Type
    label: str = ""

    def result_type(self) -> Type:
        return self.type


def _read_only(array: Array) -> Array:
    """A dense, native, read-only array. One that already is all three keeps its identity."""
    dense = np.asarray(array, element_type(array.dtype).dtype, order="C")
    if dense.flags.writeable:
        dense = dense.view()
        dense.flags.writeable = False
    return dense


@frozen(eq=False, repr=False)
class Constant(Op):
    """A known tensor. It shares `value`'s memory, and compares bit for bit."""

    arity = 0

    value: Array = field(converter=_read_only)

    def result_type(self) -> TensorType:
        return TensorType.of(self.value)

    def evaluate(self) -> Array:
        return self.value

    @cached_property
    def _hash(self) -> int:
        return hash((self.value.shape, sample(self.value)))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant):
            return False
        mine, theirs = self.value, other.value
        same_type = (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        return mine is theirs or (same_type and same_bytes(mine, theirs))

    def __repr__(self) -> str:
        return f"Constant({self.value if self.value.size == 1 else self.result_type()})"
