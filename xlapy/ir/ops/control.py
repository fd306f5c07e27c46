"""Control flow, calls and tuples."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Self

from attrs import field, frozen

from xlapy.errors import UnsupportedError
from xlapy.ir.graph import Function
from xlapy.ir.op import MultiResultOp, Op
from xlapy.ir.types import BOOL, I32, TensorType, TupleType, Type
from xlapy.stopping import raise_if_stopped


def run_region(region: Function, arguments: Sequence[Any]) -> tuple[Any, ...]:
    from xlapy.ir.interpreter import evaluate  # The interpreter imports the ops.

    return evaluate(region, arguments)


def region_result_types(op: Op, region: Function, operands: Sequence[Type]) -> tuple[Type, ...]:
    """The results of an op that hands all its operands to `region`."""
    fits = region.parameter_types == tuple(operands)
    op.require(fits, operands, "inputs", f"{region} takes {region.parameter_types}")
    return region.result_types


@frozen
class While(MultiResultOp):
    """The operands are the loop state. A captured value is state that `body` passes through."""

    region_fields = ("condition", "body")
    takes_any_type = True

    condition: Function
    body: Function

    def result_type(self, *state: Type) -> tuple[Type, ...]:
        tests = self.condition.parameter_types == state
        tests = tests and self.condition.result_types == (TensorType((), BOOL),)
        self.require(tests, state, "C1", "the condition must take the state and give one boolean")
        steps = self.body.parameter_types == state == self.body.result_types
        self.require(steps, state, "C2", "the body must take the state and give the same types")
        return state

    def evaluate(self, *state: Any) -> tuple[Any, ...]:
        while run_region(self.condition, state)[0]:
            raise_if_stopped()
            state = run_region(self.body, state)
        return state


@frozen
class Case(MultiResultOp):
    """Operands are (index, *captures). An index out of range picks the last branch."""

    takes_any_type = True

    branches: tuple[Function, ...] = field(converter=tuple[Function, ...])

    @property
    def regions(self) -> tuple[Function, ...]:
        return self.branches

    def with_regions(self, regions: Sequence[Function]) -> Self:
        return type(self)(regions)

    def result_type(self, *operands: Type) -> tuple[Type, ...]:
        indexed = operands[:1] == (TensorType((), I32),)
        self.require(indexed, operands, "I1", "the index must be an i32 scalar")
        self.require(bool(self.branches), operands, "C1", "it needs at least one branch")
        takes = all(branch.parameter_types == operands[1:] for branch in self.branches)
        self.require(takes, operands, "C2", "each branch must take all the captured values")
        gives = all(each.result_types == self.branches[0].result_types for each in self.branches)
        self.require(gives, operands, "C3", "all branches must give the same types")
        return self.branches[0].result_types

    def branch_at(self, index: int) -> Function:
        return self.branches[index if 0 <= index < len(self.branches) else -1]

    def evaluate(self, index: Any, *captures: Any) -> tuple[Any, ...]:
        return run_region(self.branch_at(int(index)), captures)


@frozen
class Call(MultiResultOp):
    dialect = "func"
    region_fields = ("callee",)
    takes_any_type = True

    callee: Function

    def result_type(self, *operands: Type) -> tuple[Type, ...]:
        return region_result_types(self, self.callee, operands)

    def evaluate(self, *operands: Any) -> tuple[Any, ...]:
        return run_region(self.callee, operands)


@frozen
class Tuple(Op):
    takes_any_type = True

    def result_type(self, *members: Type) -> TupleType:
        return TupleType(members)

    def evaluate(self, *members: Any) -> tuple[Any, ...]:
        return members


@frozen
class GetTupleElement(Op):
    arity = 1
    takes_any_type = True

    index: int

    def result_type(self, operand: Type) -> Type:
        members = operand.members if isinstance(operand, TupleType) else ()
        present = 0 <= self.index < len(members)
        self.require(present, (operand,), "C1", "the operand must be a tuple with that member")
        return members[self.index]

    def evaluate(self, operand: tuple[Any, ...]) -> Any:
        return operand[self.index]


@frozen
class OptimizationBarrier(MultiResultOp):
    """The identity. No rewrite looks through it."""

    takes_any_type = True

    def result_type(self, *operands: Type) -> tuple[Type, ...]:
        return operands

    def evaluate(self, *operands: Any) -> tuple[Any, ...]:
        return operands


@frozen
class CustomCall(MultiResultOp):
    """Calls `target`, which a backend or the host provides. `config` is passed on to it."""

    takes_any_type = True

    target: str
    result_types: tuple[Type, ...] = field(converter=tuple[Type, ...])
    has_side_effect: bool = False
    config: Hashable = ""

    @property
    def has_effects(self) -> bool:
        return self.has_side_effect

    def result_type(self, *operands: Type) -> tuple[Type, ...]:
        return self.result_types

    def evaluate(self, *operands: Any) -> tuple[Any, ...]:
        raise UnsupportedError(
            f"the custom call {self.target!r} has no meaning of its own: "
            "compile the model for a backend that provides it"
        )
