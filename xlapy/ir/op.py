"""What every op provides: attributes, a type rule, effects and a NumPy meaning."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self

from attrs import evolve, frozen

from xlapy.errors import XlapyError
from xlapy.ir.axes import AxisLoop
from xlapy.ir.types import TensorType, Type

if TYPE_CHECKING:
    from xlapy.ir.graph import Function


class OpTypeError(XlapyError):
    """An op was given operands or attributes that break a StableHLO constraint."""

    def __init__(self, op: Op, operands: Sequence[Type], constraint: str, problem: str) -> None:
        super().__init__(op, tuple(operands), constraint, problem)
        self.op = op
        self.operands = tuple(operands)
        self.constraint = constraint
        self.problem = problem

    def __str__(self) -> str:
        operands = ", ".join(map(str, self.operands)) or "no operands"
        return f"cannot apply {self.op} to {operands}: {self.problem} ({self.constraint})"


@frozen
class Op:
    """An operation with its attributes. Ops are values: equal ops compute the same thing.

    An op with one result defines `result_type(*operand_types)` and `evaluate(*arrays)`. One with
    any other number derives from `MultiResultOp`.
    """

    #: The name in StableHLO text, without the dialect. By default the class name in snake case.
    name: ClassVar[str]
    dialect: ClassVar[str] = "stablehlo"
    #: How many operands it takes, or None if the type rule checks that itself.
    arity: ClassVar[int | None] = None
    #: The attributes that hold a `Function`, in StableHLO's region order.
    region_fields: ClassVar[tuple[str, ...]] = ()
    #: Whether operands may be tokens and tuples as well as tensors.
    takes_any_type: ClassVar[bool] = False

    result_type: ClassVar[Callable[..., Any]]
    evaluate: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        if "name" not in cls.__dict__:
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def infer(self, operands: Sequence[Type]) -> tuple[Type, ...]:
        """Check the operands and give the type of each result."""
        self._check_operand_kinds(operands)
        return (self.result_type(*operands),)

    def compute(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        """The reference value of each result. Never modifies an operand, but may return a view."""
        return (self.evaluate(*operands),)

    @property
    def regions(self) -> tuple[Function, ...]:
        names = self.region_fields
        return tuple([getattr(self, name) for name in names]) if names else ()

    def with_regions(self, regions: Sequence[Function]) -> Self:
        return evolve(self, **dict(zip(self.region_fields, regions, strict=True)))

    @property
    def has_effects(self) -> bool:
        """Whether it must run even if unused, and in its order among other such ops."""
        regions = self.regions
        return bool(regions) and any(region.has_effects for region in regions)

    def updated_operands(self, operand_count: int) -> tuple[int, ...]:
        """For an op that changes part of a tensor: the operand that each result starts as."""
        return ()

    def axis_loops(self, *operands: TensorType) -> Sequence[AxisLoop]:
        """Which axes of the operands and results are one loop. With none, it may mix them all."""
        return ()

    def require(self, holds: bool, operands: Sequence[Type], constraint: str, problem: str) -> None:
        if not holds:
            raise OpTypeError(self, operands, constraint, problem)

    def _check_operand_kinds(self, operands: Sequence[Type]) -> None:
        if self.arity is not None and len(operands) != self.arity:
            raise OpTypeError(self, operands, "inputs", f"it takes {self.arity} operand(s)")
        if not self.takes_any_type:
            for operand in operands:
                if not isinstance(operand, TensorType):
                    raise OpTypeError(self, operands, "inputs", "operands must be tensors")


@frozen
class MultiResultOp(Op):
    """An op whose `result_type` and `evaluate` return a tuple with one entry per result."""

    def infer(self, operands: Sequence[Type]) -> tuple[Type, ...]:
        self._check_operand_kinds(operands)
        return tuple(self.result_type(*operands))

    def compute(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(self.evaluate(*operands))


@cache
def admit_op_class(kind: type) -> None:
    """Ops are merged, printed and cached by their attrs fields, so any other state is lost."""
    maker, comparer = (
        next(base for base in kind.__mro__ if method in vars(base))
        for method in ("__init__", "__eq__")
    )
    if "__attrs_attrs__" not in vars(maker):
        advice = "put @attrs.frozen on it, with a field for each attribute"
        raise XlapyError(f"the op {maker.__qualname__} is not an attrs class: {advice}")
    if not issubclass(comparer, maker) and _field_names(maker) - _field_names(comparer):
        # `eq=False` asks for identity, but would inherit a comparison that ignores its fields.
        for method in ("__eq__", "__ne__", "__hash__"):
            setattr(maker, method, getattr(object, method))


def _field_names(kind: type) -> set[str]:
    return {field.name for field in getattr(kind, "__attrs_attrs__", ())}
